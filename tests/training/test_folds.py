"""Tests for fold sampling."""

import numpy as np
import pytest

from cabkgc_hf import load_data
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.equivalence import RelationEquivalences
from cabkgc_hf.graph.triples import compute_pair_keys, deduplicate_triples, is_in
from cabkgc_hf.training.folds import NUM_FOLDS, create_folds, sample_folds

NO_EQUIVALENCES = RelationEquivalences((), 4)


def generate_triples(count, relation=0, seed=0):
    heads, tails = np.random.default_rng(seed).integers(100_000, size=(2, count))
    return deduplicate_triples(
        np.stack([heads, np.full(count, relation), tails], 1).astype(np.int32)
    )


def test_folds_partition_triples_into_seeded_tenths():
    train = generate_triples(5000)
    folds = np.array(sample_folds(train, NUM_FOLDS, seed=0, equivalences=NO_EQUIVALENCES))
    assert (folds.sum(0) == 1).all()
    assert folds.mean(1) == pytest.approx([0.1] * NUM_FOLDS, abs=0.02)
    assert np.array_equal(sample_folds(train, 2, seed=0, equivalences=NO_EQUIVALENCES), folds[:2])
    assert not np.array_equal(
        sample_folds(train, 2, seed=1, equivalences=NO_EQUIVALENCES), folds[:2]
    )


def test_fold_contains_one_fifth_of_target_relation():
    train = np.concatenate([generate_triples(3000), generate_triples(3000, 2, seed=1)])
    [fold] = sample_folds(train, 1, seed=0, equivalences=NO_EQUIVALENCES, target=2)
    assert (fold[:3000].mean(), fold[3000:].mean()) == pytest.approx((0.1, 0.2), abs=0.025)


def test_bulk_queries_have_answers_held_out_together():
    train = generate_triples(10_000)
    train[:, 0] = np.arange(len(train)) // 20
    folds = np.array(sample_folds(train, NUM_FOLDS, seed=0, equivalences=NO_EQUIVALENCES))
    max_held_out_fraction = folds.reshape(NUM_FOLDS, -1, 20).mean(2).max(0)
    assert (max_held_out_fraction > 0.6).mean() == pytest.approx(0.1, abs=0.04)


def test_folds_are_nonempty_proper_subsets():
    assert sample_folds(generate_triples(1), 4, seed=0, equivalences=NO_EQUIVALENCES) == []
    assert [
        fold.sum()
        for fold in sample_folds(generate_triples(2), 4, seed=0, equivalences=NO_EQUIVALENCES)
    ] == [1, 1]


@pytest.mark.parametrize("equivalent_relation", ["r", "inverse of r"])
@pytest.mark.parametrize("held_out", ["in pairs", "one by one", "nothing"])
def test_folds_group_equivalent_triples_like_validation_split(held_out, equivalent_relation):
    triples = [
        triple
        for index in range(2000)
        for triple in (
            (f"a{index}", "r", f"b{index}"),
            (f"b{index}", equivalent_relation, f"a{index}"),
        )
    ]
    rows = {"in pairs": np.s_[:400], "one by one": np.s_[:800:2], "nothing": np.s_[:0]}[held_out]
    validation = triples[rows]
    train = sorted(set(triples) - set(validation))
    graph = build_graph(load_data({"train": train, "validation": validation}))
    [fold] = create_folds(graph, graph.splits["validation"], 1, seed=0)
    assert fold.mean() == pytest.approx(0.1, abs=0.025)
    keys = compute_pair_keys(graph.splits["train"])
    leaked_fraction = is_in(keys[fold], keys[~fold]).mean()
    assert leaked_fraction > 0.7 if held_out == "one by one" else leaked_fraction == 0


def build_clique_triples(relation, clique_count=100):
    return [
        (f"{clique}-{head}", relation, f"{clique}-{tail}")
        for clique in range(clique_count)
        for head in range(5)
        for tail in range(head)
    ]


@pytest.mark.parametrize("validation_has_unseen", [False, True])
def test_folds_isolate_entities_only_if_validation_does(validation_has_unseen):
    cliques = build_clique_triples("r")
    leaves = [(f"leaf{index}", "r", f"{index % 100}-0") for index in range(1000)]
    validation = cliques[::20] + leaves[::20] * validation_has_unseen
    train = sorted({*cliques, *leaves} - set(validation))
    graph = build_graph(load_data({"train": train, "validation": validation}))
    [fold] = create_folds(graph, graph.splits["validation"], 1, seed=0)
    entities = graph.splits["train"][:, ::2]
    isolated_fraction = (~np.isin(entities[fold], entities[~fold])).any(1).mean()
    assert isolated_fraction > 0.3 if validation_has_unseen else isolated_fraction == 0


def test_folds_hold_out_implied_triples_together_without_validation():
    implying = build_clique_triples("part of")[::2]
    implied = [(tail, "has", head) for head, _, tail in build_clique_triples("part of")]
    graph = build_graph(load_data({"train": implying + implied, "validation": []}))
    assert not graph.equivalences.pairs
    [fold] = create_folds(graph, graph.splits["validation"], 1, seed=0)
    keys = compute_pair_keys(graph.splits["train"])
    assert fold.sum() > 100 and not is_in(keys[fold], keys[~fold]).any()
