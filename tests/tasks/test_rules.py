import json

import graphs
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf import load, rules
from cabkgc_hf.features.paths.instances import RuleCounter
from cabkgc_hf.graph.csr import build_csr_graph

TRIPLES = [
    *((f"p{n}", "born in", f"town {n}") for n in range(60)),
    *((f"town {n}", "in", f"land {n % 20}") for n in range(60)),
    *((f"p{n}", "citizen of", f"land {(n + (n >= 41)) % 20}") for n in range(53)),
]


@given(graphs.draw_integer_graph(), st.data())
def test_rule_counts_match_brute_force_enumeration(graph, data):
    triples, num_entities, num_relations = graph
    edges, relation_ids = graphs.get_directed_edges(triples), st.integers(0, num_relations - 1)
    relation, path = (
        data.draw(relation_ids),
        tuple(data.draw(st.lists(relation_ids, min_size=1, max_size=3))),
    )
    heads = sorted({head for head, edge_relation, _ in edges if edge_relation == relation})
    entity_paths = [(head,) for head in heads]
    for step in path:
        entity_paths = [
            (*prefix, t)
            for prefix in entity_paths
            for h, r, t in edges
            if (h, r) == (prefix[-1], step) and t not in prefix
        ]
    instances = {(entity_path[0], relation, entity_path[-1]) for entity_path in entity_paths}
    counter = RuleCounter(build_csr_graph(triples, num_entities))
    record, _, example_entities = counter.find_instances(relation, path)
    assert record == (len(instances & edges), len(instances), False)
    assert not instances & edges or tuple(example_entities) in entity_paths


def test_planted_rule_is_reported_with_text_and_counts(cabkgc, tmp_path):
    triples_file = graphs.write_tsv(tmp_path / "facts.tsv", TRIPLES)
    status, stdout, _ = cabkgc("rules", triples_file, "--relation", "citizen of", "--json")
    assert status == 0 and json.loads(stdout.splitlines()[0]) == {
        "relation": "citizen of",
        "path": [{"relation": "born in", "inverse": False}, {"relation": "in", "inverse": False}],
        "hits": 41,
        "cases": 53,
        "confidence": 41 / 53,
        "text": "born in, then in, gives citizen of: 41 of 53",
    }
    assert (
        "born in (backwards), then citizen of, gives in: 41 of 53"
        in cabkgc("rules", triples_file)[1]
    )


def test_rules_redundant_through_inverse_or_cycle_are_removed():
    inverses = [(tail, "has", head) for head, relation, tail in TRIPLES if relation == "in"]
    capitals = [(f"land {n}", "ruled from", f"seat {n}") for n in range(20)]
    capitals += [(f"seat {n}", "rules", f"land {n}") for n in range(20)]
    (rule,) = rules(TRIPLES + inverses + capitals, relations="citizen of")
    assert (len(rule["path"]), rule["hits"]) == (2, 41)


def test_random_graph_has_no_rules_and_saved_model_uses_its_triples(cabkgc, tmp_path, people_model):
    noise_file = graphs.write_tsv(tmp_path / "noise.tsv", graphs.make_random_triples(300, 4, 1500))
    status, stdout, stderr = cabkgc("rules", noise_file)
    assert (status, stdout) == (0, "") and "No rule" in stderr
    top_rule = rules(people_model, relations="speaks")[0]
    assert top_rule["text"] == "born_in, then located_in, then language, gives speaks: 85 of 85"


def test_explanations_report_the_counts_of_rules_in_both_query_directions():
    """Towns have several paths to one land, and the model's statistics omit held-out triples."""
    triples = [
        *TRIPLES,
        *((f"p{n}", "born in", f"town {(n + 20) % 60}") for n in range(0, 50, 2)),
        *((f"p{n}", "citizen of", f"land {20 + n}") for n in range(8)),
    ]
    model = load(triples, name_encoder=None)
    rule = model.rules(relations="citizen of")[0]
    assert rule["text"] == "born in, then in, gives citizen of: 41 of 53"
    queries = [("p55", "citizen of", "?"), ("?", "citizen of", "land 15")]
    for prediction in model.predict(queries, top_k=3, explain=True):
        records = {
            (reason["hits"], reason["cases"])
            for answer in prediction["answers"]
            for reason in answer["reasons"]
            if sorted(triple[1] for triple in reason["facts"]) == ["born in", "in"]
        }
        assert records == {(41, 53)}
