"""Inverse and synonymous relations are split, held out and listed together."""

import random
from itertools import product

import graphs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cabkgc_hf
from cabkgc_hf.data.equivalence import (
    MIN_SHARED_PAIRS,
    infer_equivalences,
    label_equivalence_classes,
)

SKOS = "http://www.w3.org/2004/02/skos/core#"
PAIRS = list(
    {
        frozenset((h, t)): (h, t) for h, _, t in graphs.make_random_triples(300, 1, 900) if h != t
    }.values()
)


def make_triples(relation, equivalent, is_inverse, fraction=1.0):
    """Link random pairs by `relation`, and the first `fraction` of them by `equivalent` too."""
    step, count = -1 if is_inverse else 1, round(fraction * len(PAIRS))
    triples = [(head, relation, tail) for head, tail in PAIRS]
    return triples + [(head, equivalent, tail)[::step] for head, tail in PAIRS[:count]]


def count_leaked_pairs(splits):
    train, test = (
        {frozenset((row["head"], row["tail"])) for row in splits[name].to_pylist()}
        for name in ("train", "test")
    )
    assert len(test) > 40
    return len(train & test)


@given(st.integers(0, 10_000))
def test_inferred_equivalences_match_reference_implementation(seed):
    generator = random.Random(seed)
    base_pairs = [
        (generator.randrange(7), generator.randrange(7)) for _ in range(generator.randrange(1, 30))
    ]
    triples = [
        (head, relation, tail)[::step]
        for relation in range(4)
        for step in generator.choice([(1,), (-1,), (1, -1), (1, 1)])
        for head, tail in base_pairs
        if generator.random() < 0.9
    ] + [(0, 0, 0)]
    pairs = [
        {
            (head, tail)[::step]
            for head, triple_relation, tail in triples
            if triple_relation == relation and head != tail
        }
        for relation, step in product(range(4), (1, -1))
    ]
    expected = [
        (first, second)
        for first in range(0, 8, 2)
        for second in range(first + 1, 8)
        if (shared_count := len(pairs[first] & pairs[second]))
        >= 0.8 * max(len(pairs[first]), len(pairs[second]))
        and shared_count >= (1 if second == first + 1 else MIN_SHARED_PAIRS)
    ]
    actual = infer_equivalences(*np.array(triples, np.int32).T, 4)
    assert (label_equivalence_classes(actual, 8) == label_equivalence_classes(expected, 8)).all()


def test_many_copies_of_a_relation_need_one_equivalence_each():
    triples = [(head, relation, head + 1) for relation in range(2000) for head in range(5)]
    assert len(infer_equivalences(*np.array(triples, np.int32).T, 2000)) == 1999


@pytest.mark.parametrize(
    "triples",
    [
        make_triples("parent_of", "child_of", True),
        make_triples("employs", "pays", False, 0.85),
        make_triples(f"{SKOS}broader", f"{SKOS}narrower", True, 0.4),
        make_triples("skos:related", "skos:related", True, 0.4),
    ],
    ids=["inverse", "synonym", "partial SKOS inverse", "partial SKOS symmetry"],
)
def test_random_pairs_score_at_random_baseline(triples):
    assert count_leaked_pairs(cabkgc_hf.load_data(triples)) == 0
    assert cabkgc_hf.evaluate(triples, name_encoder=None)["both"]["mrr"] < 0.06


def test_relations_below_overlap_threshold_are_split_independently():
    assert count_leaked_pairs(cabkgc_hf.load_data(make_triples("a", "b", True, 0.75))) > 40


def test_split_is_invariant_to_row_order_and_added_rows():
    triples = make_triples("parent_of", "child_of", True)
    subset = random.Random(0).sample(triples, round(0.95 * len(triples)))
    subset_test_rows, full_test_rows = (
        cabkgc_hf.load_data(rows)["test"].to_pylist() for rows in (subset, triples)
    )
    assert subset_test_rows and all(row in full_test_rows for row in subset_test_rows)


@pytest.mark.parametrize(
    "options", [{"target_relation": "parent_of"}, {"split_by": "head"}, {"split_by": "tail"}]
)
def test_relation_and_entity_splits_leak_no_equivalent_triples(options):
    triples = make_triples("parent_of", "child_of", True)
    report = cabkgc_hf.evaluate(triples, name_encoder=None, **options)
    assert report["protocol"]["linked"] == 0 and report["both"]["mrr"] < 0.06


def test_user_provided_split_is_preserved():
    triples = make_triples("parent_of", "child_of", True)
    data = {"train": triples[100:], "validation": triples[:50], "test": triples[50:100]}
    report = cabkgc_hf.evaluate(data, name_encoder=None)
    assert report["protocol"]["linked"] == 50 and report["both"]["mrr"] > 0.9


def test_trained_model_scores_at_random_baseline_and_infers_missing_inverse(train_quickly):
    model = cabkgc_hf.load(train_quickly(make_triples("parent_of", "child_of", True, 0.9)))
    assert model.evaluate()["both"]["mrr"] < 0.06
    queries = [(tail, "child_of") for _, tail in PAIRS[-40:]]
    missing_pairs = {(tail, head) for head, tail in PAIRS[-90:]}
    top_pairs = [
        (row["head"], row["answers"][0]["entity"]) for row in model.predict(queries, top_k=1)
    ]
    assert sum(pair in missing_pairs for pair in top_pairs) >= 36


def test_complete_lists_equivalent_triples_once():
    people_triples = graphs.make_people_triples()
    triples = people_triples + [
        (tail, "spoken_by", head) for head, r, tail in people_triples if r == "speaks"
    ]
    missing_people = {f"p{index}" for index in range(10)}
    input_triples = [
        triple
        for triple in triples
        if triple[1] not in ("speaks", "spoken_by") or not missing_people & set(triple)
    ]
    rows = cabkgc_hf.complete(
        input_triples, relations=["speaks", "spoken_by"], top=30, name_encoder=None
    )
    pairs = [frozenset((row["head"], row["tail"])) for row in rows["facts"]]
    assert len(set(pairs)) == 30 and set().union(*pairs[:10]) >= missing_people
