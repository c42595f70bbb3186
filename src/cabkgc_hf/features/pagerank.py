"""Personalized PageRank features: how often a random walk that restarts at h visits a candidate.

PageRank reaches further than the enumerated paths, and needs no rules. It is approximated by
forward push (Andersen, Chung and Lang, 2006, "Local Graph Partitioning using PageRank Vectors").
"""

from typing import Any, NamedTuple

import numpy as np

from cabkgc_hf.features.base import FeatureExtractor, FeatureGraph, RetrievedCandidates
from cabkgc_hf.features.schema import FeatureGroup, FeatureTable
from cabkgc_hf.graph.csr import CsrGraph, find_edge_range, get_entity_edge_range
from cabkgc_hf.runtime.arrays import Arrays
from cabkgc_hf.runtime.kernels import kernel, kernel_helper, unsigned_index
from cabkgc_hf.runtime.parallel import BufferPool, map_even_slices
from cabkgc_hf.runtime.top_k import insert_top_k

MAX_PUSH_ROUNDS = 10
MAX_RETURN_EDGES = 32

_PAGERANK_FEATURE_NAMES = ("visits", "visits_per_edge")
PAGERANK_FEATURES = FeatureGroup(
    "nearby",
    _PAGERANK_FEATURE_NAMES,
    lambda values: np.log1p(values) / 4,
    {"path": _PAGERANK_FEATURE_NAMES},
)


class _PageRankBuffers(NamedTuple):
    """One thread's arrays, each of shape (entities + 1,). All but `reached` are left zeroed.

    Attributes:
        visits: The expected number of visits to each entity.
        residuals: The visits that have not yet been pushed to neighbors.
        is_known: Whether the entity is a known answer.
        reached: The entities that have visits.
    """

    visits: np.ndarray
    residuals: np.ndarray
    is_known: np.ndarray
    reached: np.ndarray


class PageRankExtractor(FeatureExtractor):
    """Personalized PageRank of the candidate, with the head as the restart node."""

    name, feature_groups = "nearby", (PAGERANK_FEATURES,)

    def __init__(self, graph: FeatureGraph, state: Arrays) -> None:
        super().__init__(graph, state)
        size, dtypes = graph.num_entities + 1, (np.float32, np.float32, np.bool_, np.int32)
        self._buffer_pool = BufferPool(
            lambda: _PageRankBuffers(*(np.zeros(size, dtype) for dtype in dtypes))
        )
        # The first edge of each entity.
        self._entity_indptr = graph.triples.indptr[graph.triples.group_indptr]

    def generate_candidates(self, queries: np.ndarray) -> RetrievedCandidates:
        """Return the entities with the highest PageRank, except the head and its known answers."""
        triples, settings = self.graph.triples, self.graph.settings
        candidates = np.full((len(queries), settings.pagerank_candidate_count), -1)

        def process_slice(rows: slice) -> tuple[slice, tuple[np.ndarray, ...]]:
            with self._buffer_pool.acquire_buffer() as buffers:
                return rows, _compute_pagerank_batch(
                    triples,
                    self._entity_indptr,
                    settings.pagerank_restart_probability,
                    settings.pagerank_tolerance,
                    queries[rows],
                    buffers,
                    candidates[rows],
                )

        return RetrievedCandidates(candidates, map_even_slices(process_slice, len(queries)))

    def extract_features(
        self, queries: np.ndarray, candidates: np.ndarray, cache: Any, features: FeatureTable
    ) -> None:
        """Write each candidate's cached PageRank, both as it is and divided by its degree."""
        restart_probability = self.graph.settings.pagerank_restart_probability
        visits, degrees = np.zeros((2, *candidates.shape), np.float32)
        with self._buffer_pool.acquire_buffer() as buffers:
            for rows, pagerank_results in cache:
                outputs = visits[rows], degrees[rows]
                _gather_candidate_visits(
                    self.graph.triples,
                    restart_probability,
                    queries[rows],
                    candidates[rows],
                    *pagerank_results,
                    buffers,
                    *outputs,
                )
        features["nearby.visits"] = 1e5 * restart_probability * visits
        features["nearby.visits_per_edge"] = (
            1e6 * restart_probability * visits / degrees.clip(min=1)
        )


@kernel_helper
def _push_pagerank(
    indptr: np.ndarray,
    indices: np.ndarray,
    restart_probability: float,
    tolerance: float,
    head: int,
    buffers: _PageRankBuffers,
) -> int:
    """Fill `buffers.visits` by forward push from `head`, and return the reached entity count."""
    visits, residuals, reached, count = buffers.visits, buffers.residuals, buffers.reached, 1
    reached[0], visits[head], residuals[head] = head, 1, 1
    for _ in range(MAX_PUSH_ROUNDS):
        has_pushed = False
        for position in range(count):
            entity = unsigned_index(reached[position])
            if residuals[entity] <= tolerance:  # true for most entities; saves the edge lookup
                continue
            start, stop = indptr[entity], indptr[entity + 1]
            if start < stop and residuals[entity] > tolerance * (stop - start):
                flow = np.float32((1 - restart_probability) * residuals[entity] / (stop - start))
                residuals[entity], has_pushed = 0, True
                for edge in range(start, stop):
                    neighbor = unsigned_index(indices[unsigned_index(edge)])
                    reached[unsigned_index(count)] = neighbor
                    count += visits[neighbor] == 0
                    visits[neighbor] += flow
                    residuals[neighbor] += flow
        if not has_pushed:
            break
    return count


@kernel_helper
def _mark_known_answers(
    graph: CsrGraph, head: int, relation: int, is_known: bool, buffers: _PageRankBuffers
) -> None:
    start, stop = find_edge_range(graph, head, relation)
    for edge in range(start, stop):
        buffers.is_known[graph.indices[edge]] = is_known


@kernel
def _compute_pagerank_batch(
    graph: CsrGraph,
    indptr: np.ndarray,
    restart_probability: float,
    tolerance: float,
    queries: np.ndarray,
    buffers: _PageRankBuffers,
    candidates: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute PageRank for each query, and fill `candidates` with the top entities.

    Returns:
        (ranges, entities, visits). `ranges` has shape (queries, 2), and holds each query's start
        and stop in the other two arrays.
    """
    ranges = np.zeros((len(queries), 2), np.int64)
    scores = np.empty(candidates.shape[1], np.float32)
    max_reached = min(
        len(buffers.reached),
        int(1 / ((1 - restart_probability) * restart_probability * tolerance)),
    )
    # Memory pages that are never written are never committed, so overallocation is free.
    entities = np.empty(len(queries) * max_reached, np.int32)
    visits, start, stop = np.empty(len(queries) * max_reached, np.float32), 0, 0
    for i in range(len(queries)):
        head = queries[i, 0]
        if i == 0 or head != queries[i - 1, 0]:
            start = stop
            reached_count = _push_pagerank(
                indptr, graph.indices, restart_probability, tolerance, head, buffers
            )
            for position in range(reached_count):
                entity = buffers.reached[position]
                entities[stop], visits[stop] = entity, buffers.visits[unsigned_index(entity)]
                buffers.visits[unsigned_index(entity)] = 0
                buffers.residuals[unsigned_index(entity)] = 0
                stop += 1
        ranges[i, 0], ranges[i, 1] = start, stop
        for position in range(len(scores)):
            scores[position] = 0
        _mark_known_answers(graph, head, queries[i, 1], True, buffers)
        for position in range(start + 1, stop):
            if visits[position] >= scores[-1] and not buffers.is_known[entities[position]]:
                insert_top_k(candidates[i], scores, entities[position], visits[position])
        _mark_known_answers(graph, head, queries[i, 1], False, buffers)
    return ranges, entities, visits


@kernel_helper
def _estimate_triple_contribution(
    graph: CsrGraph, restart_probability: float, head: int, answer: int, head_visits: float
) -> float:
    """Estimate the visits to a known answer that are due to its triple with `head`.

    They comprise the direct step, and the walks that then leave the answer and return to it.
    """
    head_start, head_stop = get_entity_edge_range(graph, head)
    answer_start, answer_stop = get_entity_edge_range(graph, answer)
    return_probability, sample_size = 0.0, min(answer_stop - answer_start, MAX_RETURN_EDGES)
    for edge in range(answer_start, answer_start + sample_size):
        if graph.indices[edge] != head:
            start, stop = get_entity_edge_range(graph, graph.indices[edge])
            return_probability += (1 - restart_probability) ** 2 / (
                sample_size * max(stop - start, 1)
            )
    return (
        (1 - restart_probability)
        * head_visits
        / (head_stop - head_start)
        / (1 - return_probability)
    )


@kernel
def _gather_candidate_visits(
    graph: CsrGraph,
    restart_probability: float,
    queries: np.ndarray,
    candidates: np.ndarray,
    ranges: np.ndarray,
    entities: np.ndarray,
    all_visits: np.ndarray,
    buffers: _PageRankBuffers,
    visits: np.ndarray,
    degrees: np.ndarray,
) -> None:
    for i in range(len(queries)):
        head = queries[i, 0]
        for position in range(ranges[i, 0], ranges[i, 1]):
            buffers.visits[unsigned_index(entities[position])] = all_visits[position]
        _mark_known_answers(graph, head, queries[i, 1], True, buffers)
        for row, entity in enumerate(candidates[i]):
            if entity >= 0:
                start, stop = get_entity_edge_range(graph, entity)
                visits[i, row], degrees[i, row] = buffers.visits[entity], stop - start
                if buffers.is_known[entity] and entity != head:
                    contribution = _estimate_triple_contribution(
                        graph, restart_probability, head, entity, buffers.visits[head]
                    )
                    visits[i, row] = max(visits[i, row] - contribution, 0)
                    degrees[i, row] = stop - start - 1
        _mark_known_answers(graph, head, queries[i, 1], False, buffers)
        for position in range(ranges[i, 0], ranges[i, 1]):
            buffers.visits[unsigned_index(entities[position])] = 0
