import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.ranks import rank_answers, rank_triples, rank_with_shared_scores
from cabkgc_hf.graph.csr import build_csr_graph
from cabkgc_hf.graph.triples import find_unique_queries


def compute_reference_rank(row, answer, known):
    filtered_scores = [
        score for entity, score in enumerate(row) if entity == answer or entity not in known
    ]
    tied_positions = [
        position
        for position, score in enumerate(sorted(filtered_scores, reverse=True), 1)
        if score == row[answer]
    ]
    return sum(tied_positions) / len(tied_positions)


ENTITY = st.integers(0, 5)
ROW = st.lists(st.sampled_from([-np.inf, -1.0, 0.0, 0.5, np.inf]), min_size=6, max_size=6)


@given(st.lists(st.tuples(ROW, ENTITY, st.sets(ENTITY)), min_size=1, max_size=5))
def test_ranks_match_sorting(queries):
    rows, answers, known = zip(*queries, strict=True)
    pairs = [(query, entity) for query, entities in enumerate(known) for entity in entities]
    positions = tuple(np.array(pairs, dtype=int).reshape(-1, 2).T)
    scores, answers = np.array(rows, dtype=np.float32), np.array(answers)
    assert list(rank_answers(scores, answers, positions)) == [
        compute_reference_rank(*query) for query in queries
    ]
    assert list(rank_answers(scores, answers)) == [
        compute_reference_rank(*query[:2], ()) for query in queries
    ]


def test_five_equal_scores_give_rank_three():
    assert list(rank_answers(np.zeros((1, 5)), np.array([0]))) == [3]


@pytest.mark.parametrize("row", [[np.nan, 1, 2], [np.nan] * 3, [2, np.nan, 1]])
def test_nan_score_raises_error(row):
    with pytest.raises(CabKgcError, match="NaN"):
        rank_answers(np.array([row]), np.array([0]))


@given(st.integers(0, 1000), st.sampled_from([3, 200]), st.booleans())
def test_ranks_with_shared_score_rows_match_sorting(seed, count, is_filtered):
    rng = np.random.default_rng(seed)
    known_triples = np.unique(rng.integers([3, 1, 9], size=(12, 3)), axis=0)
    triples = rng.integers([4, 1, 9], size=(count, 3))
    known = build_csr_graph(known_triples, 9) if is_filtered else None
    queries, score_rows = find_unique_queries(triples)
    scores = rng.choice([-np.inf, 0, 1, 2, np.inf], (len(queries), 9)).astype(np.float32)

    def compute_expected_ranks(rows):
        return [
            compute_reference_rank(
                row, tail, known_triples[(known_triples[:, 0] == head) & is_filtered, 2]
            )
            for row, (head, _, tail) in zip(rows, triples, strict=True)
        ]

    assert rank_triples(scores, triples, known, score_rows).tolist() == compute_expected_ranks(
        scores[score_rows]
    )
    assert rank_triples(scores[score_rows], triples, known).tolist() == compute_expected_ranks(
        scores[score_rows]
    )
    assert rank_with_shared_scores(scores[0], triples, known).tolist() == compute_expected_ranks(
        [scores[0]] * count
    )


def test_filtered_ranking_memory_is_linear_in_degree():
    star_graph = np.stack([np.zeros(50_000, int), np.zeros(50_000, int), np.arange(1, 50_001)], 1)
    known, triples, scores = (
        build_csr_graph(star_graph, 50_001),
        star_graph[:500],
        np.arange(50_001.0),
    )
    known.find_answer_ranges(triples)  # triggers JIT compilation
    tracemalloc.start()
    ranks = rank_triples(scores[None], triples, known, np.zeros(500, int))
    shared_score_ranks, is_known = (
        rank_with_shared_scores(scores, triples, known),
        known.has_answers(triples, triples[:, 2:]),
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (ranks == 1).all() and (shared_score_ranks == 1).all() and is_known.all()
    assert peak_bytes < 10 * 2**20  # one list per triple would take 400 MB
