"""Symmetric relations, whose triples are stored in both directions."""

from dataclasses import replace
from hashlib import blake2b

import graphs
import pytest

from cabkgc_hf import load_data
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.merging import add_context_triples, add_training_triples
from cabkgc_hf.inference.held_out import select_evaluation_triples


def build_chain_triples(relation, triple_count, reversed_fraction):
    triples = [(f"e{i}", relation, f"e{i + 1}") for i in range(triple_count)]
    return triples + [triple[::-1] for triple in triples[: round(triple_count * reversed_fraction)]]


def find_symmetric_relations(graph):
    ids = enumerate(graph.relations.ids)
    return [
        relation
        for index, relation in ids
        if graph.equivalences.get_equivalents(2 * index) == [2 * index + 1]
    ]


def test_symmetric_relations_are_detected():
    self_loops = [(f"e{i}", "loops", f"e{i}") for i in range(50)]
    triples = (
        build_chain_triples("always", 5000, 1)
        + build_chain_triples("nearly", 60, 0.9)
        + build_chain_triples("half", 3000, 0.5)
    )
    graph = build_graph(load_data(triples + self_loops + graphs.make_random_triples(50, 1, 100)))
    assert find_symmetric_relations(graph) == ["always", "nearly"]


def test_symmetry_detection_ignores_user_test_split():
    triples = build_chain_triples("r", 50, 1)
    for split, expected in (("test", []), ("validation", ["r"])):
        graph = build_graph(load_data({"train": triples[:50], split: triples[50:]}))
        assert find_symmetric_relations(graph) == expected


def map_triples_to_splits(data):
    tables = data.splits.items()
    return {tuple(row.values()): name for name, table in tables for row in table.to_pylist()}


def compute_hash_split(triple):
    digest = blake2b("\t".join(triple).encode(), digest_size=8).digest()
    return {8: "validation", 9: "test"}.get(int.from_bytes(digest, "little") % 10, "train")


def decode_triples(graph, triples):
    return {tuple(graph.get_triple_ids(triple).values()) for triple in triples}


def test_hash_split_groups_reverse_triples_of_symmetric_relations_only():
    symmetric, asymmetric = (
        build_chain_triples("both", 300, 0.9),
        build_chain_triples("half", 300, 0.5),
    )
    split = map_triples_to_splits(load_data(symmetric + asymmetric))
    assert all(split[triple] == split.get(triple[::-1], split[triple]) for triple in symmetric)
    assert 30 < sum(split[triple] == "test" for triple in symmetric) < 90
    assert all(split[triple] == compute_hash_split(triple) for triple in asymmetric)
    extended_splits = map_triples_to_splits(
        load_data([*build_chain_triples("both", 600, 1)[::-1], *asymmetric, *asymmetric[:200] * 9])
    )
    assert split.items() <= extended_splits.items()


def test_saved_splits_with_separated_reverse_triples_are_preserved(caplog):
    triples = build_chain_triples("r", 200, 1)
    splits = {"train": [], "validation": [], "test": []}
    for triple in triples:
        splits[compute_hash_split(triple)].append(triple)
    old, unsplit_data = (
        build_graph(replace(load_data(splits), split_by_hash=True)),
        load_data(triples),
    )
    assert decode_triples(old, select_evaluation_triples(old, unsplit_data, "test").triples) == set(
        splits["test"]
    )
    assert "have an equivalent in the model's training split" in caplog.text
    for should_replace in (False, True):
        new = add_training_triples(old, unsplit_data, should_replace)
        assert all(decode_triples(new, new.splits[name]) == set(splits[name]) for name in splits)


@pytest.mark.parametrize("has_user_split", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        [],
        [add_context_triples],
        [add_training_triples],
        [add_context_triples, add_training_triples],
    ],
)
def test_added_reverse_triples_do_not_leak_held_out_triples(steps, has_user_split):
    triples = build_chain_triples("r", 200, 1)
    one_way, unsplit_data = triples[:200], load_data(triples)
    data = {"train": one_way[20:], "test": one_way[:20]} if has_user_split else one_way
    graph = build_graph(load_data(data))
    held_out = decode_triples(graph, graph.splits["test"])
    for step in steps:
        graph = step(graph, unsplit_data, replace=False)
        assert decode_triples(graph, graph.prediction_context) >= set(triples) - held_out
    for source in (None,) if has_user_split else (None, unsplit_data):
        selection = select_evaluation_triples(graph, source, "test")
        scored = decode_triples(graph, selection.triples)
        context = decode_triples(graph, graph.evaluation_context) - decode_triples(
            graph, selection.leaking_triples
        )
        assert scored >= held_out and not {triple[::-1] for triple in scored} & context
