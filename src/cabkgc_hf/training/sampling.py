"""Samples queries for reranker training and calibration, with and without a held-out answer."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cabkgc_hf.graph.triples import find_unique_queries, is_inverse
from cabkgc_hf.models.context.snapshot import GraphSnapshot

MAX_CANDIDATE_QUERIES = 2**22  # (head, relation) pairs from which unanswered queries are sampled
MIN_UNANSWERED_QUERIES = 400
MIN_NON_TARGET_QUERIES = 6000  # from them the reranker learns what all relations have in common
MAX_QUERY_REPEATS = 8


class QuerySample(NamedTuple):
    """A weighted sample of queries.

    Attributes:
        queries: (queries, 2), sorted rows of (head, directed relation).
        weights: (queries,), the number of the graph's queries that each represents.
        repeats: The number of times that each query occurs in a reranker epoch.
    """

    queries: np.ndarray
    weights: np.ndarray
    repeats: int


def sample_training_queries(
    snapshot: GraphSnapshot, triples: np.ndarray, max_answered: int, max_unanswered: int, seed: int
) -> Iterator[QuerySample]:
    """Sample up to `max_answered` queries of `triples`, and up to about `max_unanswered` others.

    A target relation is sampled separately, and repeated until it is about a third of the total.
    """
    graph = snapshot.graph
    queries = find_unique_queries(snapshot.build_queries(triples).reshape(-1, 3))[0]
    relations = np.arange(graph.num_directed_relations)
    relations = relations[snapshot.settings.both_directions | ~is_inverse(relations)]
    is_target = graph.has_target_relation(np.stack([relations, relations], 1))
    target_queries = queries[graph.has_target_relation(queries)]
    other_queries = queries[~graph.has_target_relation(queries)]
    other_count = min(
        max(2 * len(target_queries), MIN_NON_TARGET_QUERIES), max_answered, len(other_queries)
    )
    repeats = int(np.clip(other_count // (2 * len(target_queries) + 1), 1, MAX_QUERY_REPEATS))
    yield from sample_queries(
        snapshot, target_queries, relations[is_target], max_answered, max_unanswered, seed, repeats
    )
    yield from sample_queries(
        snapshot, other_queries, relations[~is_target], other_count, max_unanswered, seed
    )


def sample_queries(
    snapshot: GraphSnapshot,
    queries: np.ndarray,
    relations: np.ndarray,
    max_answered: int,
    max_unanswered: int,
    seed: int,
    repeats: int = 1,
    is_eligible: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[QuerySample]:
    """Yield a sample of answered queries, then one of unanswered queries.

    Args:
        snapshot: Estimates the probability that a query has a missing answer.
        queries: (queries, 2), the queries with a held-out answer. If empty, nothing is yielded.
        relations: The directed relation ids of the unanswered queries.
        max_answered: The maximum size of the first sample.
        max_unanswered: The maximum expected size of the second sample, unless it is below
            `MIN_UNANSWERED_QUERIES`.
        seed: The random seed.
        repeats: The `repeats` of the first sample. That of the second is 0.
        is_eligible: Maps (queries, 2) rows to a mask of those allowed in the second sample.
    """
    if not len(queries):
        return
    rng, entity_count = np.random.default_rng(seed), len(snapshot.graph.entities)
    answered = queries[np.sort(rng.permutation(len(queries))[:max_answered])]
    heads = np.sort(
        rng.permutation(entity_count)[: max(MAX_CANDIDATE_QUERIES // len(relations), 1)]
    )
    pairs, missing_probabilities = map(
        np.concatenate,
        zip(*snapshot.missing_answer_estimator.estimate_all_pairs(heads, relations), strict=True),
    )
    expected_count = max(min(max_unanswered, len(answered) // 2), MIN_UNANSWERED_QUERIES)
    importance = missing_probabilities**0.7  # flattened, since users also ask implausible queries
    importance = importance if is_eligible is None else importance * is_eligible(pairs)
    rates = np.minimum(expected_count * importance / max(importance.sum(dtype=float), 1e-30), 1)
    sampled = np.flatnonzero(rng.random(len(pairs)) < rates)
    keys, answered_keys = (rows[:, 0] << 32 | rows[:, 1] for rows in (pairs[sampled], queries))
    sampled = sampled[~np.isin(keys, answered_keys)]
    yield QuerySample(answered, np.full(len(answered), len(queries) / len(answered)), repeats)
    yield QuerySample(pairs[sampled], entity_count / len(heads) / rates[sampled], 0)
