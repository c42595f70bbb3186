"""For a symmetric relation, completions and explanations contain each entity pair once."""

from itertools import permutations

import pytest

from cabkgc_hf import add, complete, score, train

FAMILIES = [[f"{name}{index}" for name in "abcd"] for index in range(40)]
ALL_TRIPLES = [
    (head, "sibling", tail) for family in FAMILIES for head, tail in permutations(family, 2)
]
MISSING_PAIRS = [frozenset(family[:2]) for family in FAMILIES[:10]]
MISSING_REVERSE_TRIPLE = ("a20", "sibling", "b20")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    triples = [
        triple
        for triple in ALL_TRIPLES
        if set(triple[::2]) not in MISSING_PAIRS and triple != MISSING_REVERSE_TRIPLE
    ]
    output = tmp_path_factory.mktemp("mirrored") / "model"
    settings = {"name_encoder": None, "epochs": 4, "folds": 2, "product_width": 16}
    return train({"train": triples}, output, **settings)["output"]


def get_completed_pairs(model, **options):
    rows = complete(model, explain=False, **options)["facts"]
    return [frozenset((row["head"], row["tail"])) for row in rows]


@pytest.mark.parametrize("entities", [None, ["a0", "b0", "a20"]])
def test_complete_returns_top_distinct_pairs(model, entities):
    completed_pairs = get_completed_pairs(model, top=30, entities=entities)
    assert len(set(completed_pairs)) == 30 and {MISSING_PAIRS[0], frozenset(("a20", "b20"))} <= set(
        completed_pairs
    )


def test_complete_excludes_reverse_of_reviewed_triples(model, tmp_path):
    accepted, rejected = ("a0", "sibling", "b0"), ("a1", "sibling", "b1")
    add(model, [accepted], tmp_path / "reviewed", false_facts=[rejected])
    completed_pairs = set(get_completed_pairs(tmp_path / "reviewed", top=30))
    assert completed_pairs & set(MISSING_PAIRS) == set(MISSING_PAIRS[2:])


def test_explanations_cite_distinct_pairs(model):
    triples = [(f"a{index}", "sibling", f"b{index}") for index in range(10)]
    for result in score(model, triples, explain=True):
        cited_pairs = [
            [frozenset(triple[::2]) for triple in reason["facts"]] for reason in result["reasons"]
        ]
        assert all(pairs and len(set(pairs)) == len(pairs) for pairs in cited_pairs)
        assert len(set(map(frozenset, cited_pairs))) == len(cited_pairs)


def test_rejection_removes_both_directions_unless_one_is_accepted(model, tmp_path):
    verdicts = [("a30", "b30", "reject"), ("a31", "b31", "reject"), ("b31", "a31", "accept")]
    rows = [{"head": h, "relation": "sibling", "tail": t, "verdict": v} for h, t, v in verdicts]
    add(model, rows, tmp_path / "reviewed")
    pairs = [("a30", "b30"), ("b30", "a30"), ("a31", "b31"), ("b31", "a31"), ("a30", "c30")]
    results = score(tmp_path / "reviewed", [(h, "sibling", t) for h, t in pairs])
    assert [result["known"] for result in results] == [False, False, False, True, True]
