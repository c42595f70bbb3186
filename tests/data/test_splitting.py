"""Compare the hash split and triple indexing with reference implementations."""

import random
from hashlib import blake2b

import pyarrow as pa

from cabkgc_hf.data.loading import load_data
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.triples import to_directed_relation


def test_splits_and_indices_match_reference_implementation():
    random_index = random.Random(0).randrange
    triples = [
        (f"é{random_index(300)}", f"r{random_index(3)}", f"é{random_index(300)}")
        for _ in range(6000)
    ]
    triples += [triple[::-1] for triple in triples if triple[1] == "r0"] + triples[:500]
    triples += [("a\tb", "r1", "c"), ("a", "b\tr1", "c")]  # two triples with the same hash
    expected = {"train": [], "validation": [], "test": []}
    for triple in dict.fromkeys(triples):
        line = "\t".join(min(triple, triple[::-1]) if triple[1] == "r0" else triple)
        bucket = int.from_bytes(blake2b(line.encode(), digest_size=8).digest(), "little") % 10
        expected[{8: "validation", 9: "test"}.get(bucket, "train")].append(triple)

    table = pa.table(list(zip(*triples, strict=True)), ["head", "relation", "tail"])
    data = load_data(pa.Table.from_batches(table.to_batches(700)))
    assert data.repeats_dropped == len(triples) - len(set(triples))
    graph = build_graph(data, ["alone"])
    entities = sorted({"alone", *(entity_id for triple in triples for entity_id in triple[::2])})
    assert list(graph.entities.ids) == entities
    entity_indices, relation_indices = graph.entities.id_to_index, graph.relations.id_to_index
    for split, rows in expected.items():
        assert [tuple(row.values()) for row in data[split].to_pylist()] == rows
        indexed_triples = [
            [entity_indices[h], to_directed_relation(relation_indices[r]), entity_indices[t]]
            for h, r, t in rows
        ]
        assert sorted(graph.splits[split].tolist()) == sorted(indexed_triples)
