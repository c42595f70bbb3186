"""Rank a correct answer among all entities: from 1, higher scores first, ties averaged.

A filtered rank excludes the query's other known answers. The query of a high-degree entity has
thousands of them and occurs in thousands of triples, so they are never materialized per triple.
"""

import numpy as np

from cabkgc_hf.errors import DivergedError
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.triples import find_unique_queries, is_in
from cabkgc_hf.runtime.kernels import kernel

TIE_RULE = "ties get the mean of their ranks"
MIN_ANSWERS_FOR_SORTING = 32  # per query; for fewer answers, counting is faster


def check_scores(scores: np.ndarray) -> None:
    """Raise `DivergedError` if any of `scores` is NaN."""
    if np.isnan(scores.max(initial=0)):
        raise DivergedError(
            "A score is NaN, so the answers cannot be ranked. "
            "If training diverged, train again with a lower learning rate."
        )


def rank_answers(
    scores: np.ndarray, answers: np.ndarray, known: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Return the rank of `answers[i]` in `scores[i]`, where `scores` is (queries, entities).

    `known` holds the (query, entity) positions to filter out, as two arrays. They may include
    the answer that is ranked. Without `known`, the ranks are raw.
    """
    check_scores(scores)
    query_indices, entities = np.empty((2, 0), np.int64) if known is None else known
    groups = _group_indices(query_indices, len(scores))
    ranks = [
        _rank_in_row(row, answers[[index]], entities[groups[index]])[0]
        for index, row in enumerate(scores)
    ]
    return np.array(ranks)


def rank_triples(
    scores: np.ndarray,
    triples: np.ndarray,
    known: CsrGraph | None,
    score_rows: np.ndarray | None = None,
) -> np.ndarray:
    """Return the rank of each triple's answer.

    Args:
        scores: Shape (rows, entities).
        triples: Shape (triples, 3): head, relation and answer.
        known: The triples to filter out, or None for raw ranks.
        score_rows: The row of `scores` for each triple. Defaults to the triple's index. Only
            triples of the same query may share a row.
    """
    check_scores(scores)
    score_rows = np.arange(len(triples)) if score_rows is None else score_rows
    starts, counts = (
        known.find_answer_ranges(triples) if known else np.zeros((2, len(triples)), np.int64)
    )
    neighbors = known.indices if known else np.empty(0, np.int32)
    ranks, group_sizes = np.empty(len(triples)), np.bincount(score_rows, minlength=len(scores))
    small_groups = np.flatnonzero(group_sizes[score_rows] < MIN_ANSWERS_FOR_SORTING)
    arrays = (
        np.ascontiguousarray(array[small_groups], np.int64)
        for array in (score_rows, triples[:, 2], starts, counts)
    )
    ranks[small_groups] = _rank_by_counting(scores, neighbors, *arrays)
    for row in np.flatnonzero(group_sizes >= MIN_ANSWERS_FOR_SORTING):
        indices = np.flatnonzero(score_rows == row)
        filtered = neighbors[starts[indices[0]] :][: counts[indices[0]]]
        ranks[indices] = _rank_in_row(scores[row], triples[indices, 2], filtered)
    return ranks


@kernel
def _rank_by_counting(
    scores: np.ndarray,
    neighbors: np.ndarray,
    rows: np.ndarray,
    answers: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    ranks = np.empty(len(rows))
    for i in range(len(rows)):
        row, answer = scores[rows[i]], answers[i]
        answer_score, doubled_rank = row[answer], 1  # the answer's tie with itself adds another 1
        for entity in range(len(row)):
            doubled_rank += int(row[entity] > answer_score) + int(row[entity] >= answer_score)
        for entity in neighbors[starts[i] : starts[i] + counts[i]]:
            if entity != answer:
                doubled_rank -= int(row[entity] > answer_score) + int(row[entity] >= answer_score)
        ranks[i] = doubled_rank / 2
    return ranks


def rank_with_shared_scores(
    scores: np.ndarray, triples: np.ndarray, known: CsrGraph | None
) -> np.ndarray:
    """Rank as `rank_triples` does, with one (entities,) array of `scores` for all queries."""
    sorted_scores, answers = np.sort(scores), triples[:, 2]
    ranks = len(scores) - _count_below(sorted_scores, scores[answers]) + 0.5
    if known is None:
        return ranks
    queries, query_indices = find_unique_queries(triples)
    known_queries, known_entities = known.find_answers(queries)
    # One sort makes each query's known answers contiguous, in the order of their scores.
    keys = np.sort(known_queries << 32 | np.searchsorted(sorted_scores, scores[known_entities]))
    answer_keys = query_indices << 32 | np.searchsorted(sorted_scores, scores[answers])
    known_higher_counts = np.searchsorted(keys, query_indices + 1 << 32) - _count_below(
        keys, answer_keys
    )
    return (
        ranks
        - known_higher_counts
        + 0.5 * is_in(query_indices << 32 | answers, known_queries << 32 | known_entities)
    )


def _rank_in_row(scores: np.ndarray, answers: np.ndarray, filtered: np.ndarray) -> np.ndarray:
    answer_scores = scores[answers]
    competing_scores = scores.astype(np.result_type(scores, np.float32))
    # NaN is neither greater than nor equal to any score, and sorts last.
    competing_scores[filtered] = np.nan
    if len(answers) < MIN_ANSWERS_FOR_SORTING:
        counts = [
            np.count_nonzero(competing_scores > score) + np.count_nonzero(competing_scores >= score)
            for score in answer_scores
        ]
        higher_counts = np.array(counts) / 2
    else:
        higher_counts = np.count_nonzero(~np.isnan(competing_scores)) - _count_below(
            np.sort(competing_scores), answer_scores
        )
    # An answer that is not filtered out has already added 0.5 for its tie with itself.
    return higher_counts + np.where(np.isnan(competing_scores[answers]), 1, 0.5)


def _count_below(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Count the `sorted_values` below each of `values`. An equal one counts as 0.5."""
    return (
        np.searchsorted(sorted_values, values, "left")
        + np.searchsorted(sorted_values, values, "right")
    ) / 2


def _group_indices(labels: np.ndarray, label_count: int) -> list[np.ndarray]:
    """Return the indices of each label from 0 to `label_count - 1`."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, label_count)))[:label_count]
