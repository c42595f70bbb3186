"""Score triples from one query direction.

(h, r, t) answers both (h, r, ?) and (t, inverse of r, ?). Each is a directed triple: an entity, a
directed relation and an answer. Running its query gives its direction score, a record of
`DIRECTION_SCORE_DTYPE`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from cabkgc_hf.graph.triples import (
    build_answer_triples,
    expand_ranges,
    find_unique_queries,
    hash_triples,
)
from cabkgc_hf.inference.probabilities import DIRECTION_SCORE_DTYPE, calibrate_candidates
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.candidates import CandidateSet
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.parallel import map_batches
from cabkgc_hf.runtime.progress import Progress
from cabkgc_hf.runtime.top_k import select_top_k

Result = TypeVar("Result")

# A batch is padded to its query with the most requested answers, so queries are bucketed by that
# count. A query that exceeds the last bucket is repeated.
ANSWER_COUNT_BUCKETS = (4, 24, 128)


class ScoredBatch(NamedTuple):
    """A scored batch of queries, with the location of the triples that were requested.

    Attributes:
        logits: Shape (queries, candidates).
        positions: Shape (queries, n), each answer's position among the candidates, padded with -1.
        triple_indices: Shape (queries, n), each triple's index in the input, padded with -1.
    """

    candidate_set: CandidateSet
    logits: np.ndarray
    positions: np.ndarray
    triple_indices: np.ndarray


def map_scored_batches(
    scorer: Scorer,
    triples: np.ndarray,
    callback: Callable[[ScoredBatch], Result],
    distributed: bool = False,
) -> list[Result]:
    """Score directed `triples` in batches, and return the result of `callback` for each batch.

    `callback` may run on another thread. Triples with the same query share its computation.
    """
    queries, query_indices = find_unique_queries(triples)
    order = np.argsort(query_indices, kind="stable")
    counts = np.bincount(query_indices)
    max_count = ANSWER_COUNT_BUCKETS[-1]
    chunk_queries, chunk_indices = expand_ranges(np.zeros_like(counts), -(-counts // max_count))
    starts = (counts.cumsum() - counts)[chunk_queries] + chunk_indices * max_count
    counts = (counts[chunk_queries] - chunk_indices * max_count).clip(max=max_count)
    bucket_order = np.argsort(np.searchsorted(ANSWER_COUNT_BUCKETS, counts), kind="stable")
    queries = queries[chunk_queries][bucket_order]
    starts = starts[bucket_order]
    counts = counts[bucket_order]

    def score_batch(batch: slice) -> Result:
        columns = np.arange(counts[batch].max())
        is_valid = columns < counts[batch, None]
        triple_indices = np.where(is_valid, order[(starts[batch, None] + columns) * is_valid], -1)
        answers = np.where(is_valid, triples[triple_indices, 2], -1).astype(np.int64)
        candidate_set, logits = scorer(queries[batch], answers)
        progress.update(int(is_valid.sum()))
        return callback(
            ScoredBatch(
                candidate_set, logits, candidate_set.find_positions(answers), triple_indices
            )
        )

    with Progress("Scoring", len(triples), "answers") as progress:
        return map_query_batches(score_batch, scorer.iter_batches(queries), distributed)


def map_query_batches(
    function: Callable[[slice], Result], batches: Iterable[slice], distributed: bool
) -> list[Result]:
    """Apply `function` to each batch.

    With `distributed`, the batches are divided among the processes, and each gets all results.
    """
    is_multiprocess = distributed and process_group.get_world_size() > 1
    return (process_group.map_distributed if is_multiprocess else map_batches)(
        function, list(batches)
    )


class DirectionScoreCache(NamedTuple):
    """Direction scores from queries that have already run, with the keys of their triples."""

    keys: np.ndarray
    scores: np.ndarray


def cache_direction_scores(
    scorer: Scorer, candidate_set: CandidateSet, logits: np.ndarray, entities: np.ndarray
) -> DirectionScoreCache:
    """Return a cache for those of the (queries, n) `entities` that are in `candidate_set`."""
    positions = candidate_set.find_positions(entities)
    scores = calibrate_candidates(scorer, candidate_set, logits, positions.clip(min=0))
    is_present = positions >= 0
    return DirectionScoreCache(
        hash_triples(build_answer_triples(candidate_set.queries, entities)[is_present]),
        scores[is_present],
    )


def find_top_answers(
    scorer: Scorer, queries: np.ndarray, top_k: int
) -> tuple[np.ndarray, list[DirectionScoreCache]]:
    """Find each query's best candidates from its direction alone.

    Returns:
        Entity ids of shape (queries, top_k), padded with -1, and each batch's cache of them.
    """

    def score_batch(batch: slice) -> tuple[np.ndarray, DirectionScoreCache]:
        candidate_set, logits = scorer(queries[batch])
        positions = select_top_k(np.where(candidate_set.candidates >= 0, logits, -np.inf), top_k)
        entities = np.where(
            positions >= 0, np.take_along_axis(candidate_set.candidates, positions, 1), -1
        )
        return entities, cache_direction_scores(scorer, candidate_set, logits, entities)

    answers, caches = zip(
        *map_query_batches(score_batch, scorer.iter_batches(queries), False), strict=True
    )
    return np.concatenate(answers), list(caches)


@dataclass(frozen=True)
class DirectionScorer:
    """Compute the direction scores of directed triples. Only cache misses run a query."""

    scorer: Scorer
    cache: DirectionScoreCache  # sorted by key
    distributed: bool

    @classmethod
    def from_caches(
        cls, scorer: Scorer, caches: Iterable[DirectionScoreCache] = (), distributed: bool = False
    ) -> "DirectionScorer":
        """Create an instance whose cache is the union of `caches`."""
        empty_cache = DirectionScoreCache(
            np.empty(0, np.uint64), np.empty(0, DIRECTION_SCORE_DTYPE)
        )
        keys, scores = map(np.concatenate, zip(empty_cache, *caches, strict=True))
        order = np.argsort(keys)
        return cls(scorer, DirectionScoreCache(keys[order], scores[order]), distributed)

    def __call__(self, triples: np.ndarray) -> np.ndarray:
        """Return one `DIRECTION_SCORE_DTYPE` record for each row of `triples`."""
        keys, first_indices, inverse_indices = np.unique(
            hash_triples(triples), return_index=True, return_inverse=True
        )
        low, high = (np.searchsorted(self.cache.keys, keys, side) for side in ("left", "right"))
        scores, misses = np.empty(len(keys), DIRECTION_SCORE_DTYPE), np.flatnonzero(low == high)
        scores[low < high] = self.cache.scores[low[low < high]]
        if len(misses):
            batches = map_scored_batches(
                self.scorer, triples[first_indices[misses]], self._extract_scores, self.distributed
            )
            for triple_indices, batch_scores in batches:
                scores[misses[triple_indices]] = batch_scores
        return scores[inverse_indices]

    def _extract_scores(self, batch: ScoredBatch) -> tuple[np.ndarray, np.ndarray]:
        scores = calibrate_candidates(
            self.scorer, batch.candidate_set, batch.logits, batch.positions.clip(min=0)
        )
        return batch.triple_indices[batch.triple_indices >= 0], scores[batch.triple_indices >= 0]
