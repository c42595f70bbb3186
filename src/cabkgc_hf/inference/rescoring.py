"""Rescore a query's top-k answers with both query directions.

The query's direction ranks all entities. Its rescoring candidates are then permuted among their
positions, by their fused log-odds. They are its `RESCORING_TOP_K` best answers and, if known
answers are ranked too, as many best new answers. So the new answers have the same order with and
without the known ones.

`select_top_answers` and `rescore_answers` define that list. `predict` prints it, and `evaluate`
reads ranks from it with `prepare_rescoring` and `rescore_ranks`.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.triples import build_answer_triples, find_unique_queries
from cabkgc_hf.inference.direction_scores import (
    DirectionScoreCache,
    DirectionScorer,
    cache_direction_scores,
)
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.inference.triple_scoring import compute_log_odds_bounds, score_triples
from cabkgc_hf.models.candidates import CandidateSet
from cabkgc_hf.runtime.top_k import select_top_k

RESCORING_TOP_K = 10
# Evaluation caches the best candidates, since a query is also the reverse query of others' answers.
CACHED_CANDIDATES_PER_QUERY = 48


def select_top_answers(
    scores: Tensor, queries: np.ndarray, known: CsrGraph | None, top_k: int = RESCORING_TOP_K
) -> tuple[np.ndarray, np.ndarray]:
    """Select the `top_k` best entities, followed by any other rescoring candidates.

    Args:
        scores: Shape (queries, entities), from one query direction.
        queries: Shape (queries, 2).
        known: The known triples if `scores` ranks their answers too, otherwise None.
        top_k: The length of the list that the caller needs.

    Returns:
        Entity ids by descending score, padded with -1, and a mask of the rescoring candidates
        among them. Both have shape (queries, n).
    """
    entities = select_top_k(scores, max(top_k, RESCORING_TOP_K))
    is_rescored = (np.arange(entities.shape[1]) < RESCORING_TOP_K) & (entities >= 0)
    if known is None:
        return entities, is_rescored
    filtered_scores = scores.clone()
    filtered_scores[known.find_answers(queries)] = -np.inf
    top_new = select_top_k(filtered_scores, RESCORING_TOP_K)
    is_same = top_new[:, :, None] == entities[:, None]
    is_rescored |= is_same.any(1) & (entities >= 0)
    others = np.where(is_same.any(2), -1, top_new)
    others = np.take_along_axis(others, np.argsort(others < 0, 1, kind="stable"), 1)
    return np.hstack([entities, others]), np.hstack([is_rescored, others >= 0])


def rescore_answers(
    direction_scorer: DirectionScorer,
    queries: np.ndarray,
    entities: np.ndarray,
    is_rescored: np.ndarray,
    is_required: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Sort the `is_rescored` entities among their positions, by descending fused log-odds.

    Args:
        direction_scorer: Runs each distinct reverse query that its cache lacks.
        queries: Shape (queries, 2).
        entities: Shape (queries, n), from `select_top_answers`.
        is_rescored: Shape (queries, n). All other positions stay fixed.
        is_required: Shape (queries, n), the entities whose log-odds and position must be exact.
            Any other is scored only if it could outrank one of them, and otherwise gets -inf.

    Returns:
        The permuted `entities` and their log-odds, both of shape (queries, n).
    """
    scorer, triples = direction_scorer.scorer, build_answer_triples(queries, entities)
    log_odds = np.full(entities.shape, -np.inf, np.float32)
    log_odds[is_required] = score_triples(scorer, triples[is_required], direction_scorer).log_odds
    may_outrank = is_rescored & ~is_required & is_required.any(1, keepdims=True)
    if may_outrank.any():
        thresholds = log_odds.min(1, initial=np.inf, where=is_required)[may_outrank.nonzero()[0]]
        upper_bounds = compute_log_odds_bounds(scorer, triples[may_outrank], direction_scorer)
        may_outrank[may_outrank] = upper_bounds >= thresholds
        log_odds[may_outrank] = score_triples(
            scorer, triples[may_outrank], direction_scorer
        ).log_odds
    row, position = np.nonzero(is_rescored)
    order = np.tile(np.arange(entities.shape[1]), (len(entities), 1))
    order[row, position] = position[np.lexsort((-log_odds[row, position], row))]
    return np.take_along_axis(entities, order, 1), np.take_along_axis(log_odds, order, 1)


def build_descending_scores(log_odds: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return (queries, n) scores that descend along each ranked list.

    The first `RESCORING_TOP_K` are `log_odds`. The rest are `logits`, shifted to lie below them.
    """
    top_scores = log_odds[:, :RESCORING_TOP_K].astype(float)
    remaining = logits[:, RESCORING_TOP_K:].astype(float)
    if not remaining.size:
        return top_scores
    return np.hstack(
        [top_scores, remaining - np.nan_to_num(remaining[:, :1]) + top_scores[:, -1:] - 1]
    )


class RescoringBatch(NamedTuple):
    """The rescoring state of a batch of evaluation queries.

    Attributes:
        entities: Shape (queries, n), the rescoring candidates, padded with -1.
        positions: Shape (queries, n), their positions in the list of all entities, from 0.
        cache: The direction scores that were computed with the batch.
    """

    entities: np.ndarray
    positions: np.ndarray
    cache: DirectionScoreCache


def prepare_rescoring(
    scorer: Scorer,
    candidate_set: CandidateSet,
    logits: np.ndarray,
    scores: Tensor,
    is_raw: bool,
) -> RescoringBatch:
    """Select the rescoring candidates of a batch, and set their top-k `scores` to inf in place.

    The change reflects that an entity which ties with one of the top k can never outrank it.

    Args:
        scorer: The scorer that produced `candidate_set`.
        candidate_set: The candidates of the batch.
        logits: Shape (queries, candidates).
        scores: Shape (queries, entities).
        is_raw: Whether known answers are ranked too.
    """
    known = scorer.snapshot.adjacency if is_raw else None
    entities, is_rescored = select_top_answers(scores, candidate_set.queries, known)
    positions = np.tile(np.arange(entities.shape[1]), (len(entities), 1))
    for row, column in np.argwhere(is_rescored & (positions >= RESCORING_TOP_K)):
        entity, row_scores = entities[row, column], scores[row]
        tie_count = (row_scores[:entity] == row_scores[entity]).sum()  # ties go to the lower id
        positions[row, column] = int((row_scores > row_scores[entity]).sum() + tie_count)
    row, column = np.nonzero(is_rescored[:, :RESCORING_TOP_K])
    scores[row, entities[row, column]] = np.inf
    to_cache = np.take_along_axis(
        candidate_set.candidates, np.argsort(-logits, 1)[:, :CACHED_CANDIDATES_PER_QUERY], 1
    )
    return RescoringBatch(
        entities, positions, cache_direction_scores(scorer, candidate_set, logits, to_cache)
    )


def rescore_ranks(
    scorer: Scorer,
    batches: list[RescoringBatch],
    triples: np.ndarray,
    known: CsrGraph | None,
    ranks: np.ndarray,
    distributed: bool,
) -> None:
    """Update `ranks` in place for the `triples` whose answers are rescoring candidates.

    Args:
        scorer: The scorer that produced `batches`.
        batches: The state of the distinct queries of `triples`, in sorted order.
        triples: Shape (triples, 3): entity, directed relation and answer.
        known: The triples to filter out, or None for raw ranks.
        ranks: Shape (triples,), the single-direction ranks.
        distributed: Whether to divide the reverse queries among the processes.
    """
    queries, query_indices = find_unique_queries(triples)
    entity_batches, position_batches, caches = zip(*batches, strict=True)
    entities, positions = np.concatenate(entity_batches), np.concatenate(position_batches)

    def is_competing(candidates: np.ndarray) -> np.ndarray:
        return (candidates >= 0) & (known is None or ~known.has_answers(queries, candidates))

    row, column = np.nonzero(entities[query_indices] == triples[:, 2:])
    query_rows, is_target = query_indices[row], np.zeros(entities.shape, bool)
    is_target[query_rows, column] = True
    direction_scorer = DirectionScorer.from_caches(scorer, caches, distributed)
    entities, log_odds = rescore_answers(
        direction_scorer, queries, entities, is_target | is_competing(entities), is_target
    )
    is_answer = entities[query_rows] == triples[row, 2:]
    answer_log_odds = log_odds[query_rows][is_answer][:, None]
    competing_log_odds = np.where(
        is_competing(entities)[query_rows] & ~is_answer, log_odds[query_rows], -np.inf
    )
    higher_counts = (competing_log_odds > answer_log_odds).sum(1)
    tie_counts = (competing_log_odds == answer_log_odds).sum(1)
    ranks[row] = 1 + positions[query_rows, higher_counts] + tie_counts / 2
