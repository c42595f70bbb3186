"""Degree features: how many triples of a relation an entity has, and is expected to have.

These counts alone also give a rough probability that a query has a missing answer. It is cheap
enough to compute for every (entity, relation) pair. It selects the queries worth running, and is
the prior from which probabilities are calibrated.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cabkgc_hf.features.base import FeatureExtractor, FeatureGraph
from cabkgc_hf.features.schema import FeatureGroup
from cabkgc_hf.graph.csr import CsrGraph, get_entity_edge_range
from cabkgc_hf.runtime.arrays import Arrays, check_array
from cabkgc_hf.runtime.kernels import kernel, kernel_helper

MAX_MODELED_RELATIONS = 1024  # directed; the cost of the regression is cubic in this number

_DEGREE_FEATURE_NAMES = (
    *("count", "has"),  # the log count of its triples of the relation, and whether it has any
    *("expected_count", "expected_has"),  # the same, predicted from its other relations
    *("degree", "relations"),  # the log counts of all its triples, and of their relations
)
HEAD_DEGREE_FEATURES = FeatureGroup("head", _DEGREE_FEATURE_NAMES)
CANDIDATE_DEGREE_FEATURES = FeatureGroup("candidate", _DEGREE_FEATURE_NAMES)
(
    LOG_COUNT,
    HAS_RELATION,
    EXPECTED_LOG_COUNT,
    EXPECTED_HAS_RELATION,
    LOG_DEGREE,
    LOG_RELATION_COUNT,
) = HEAD_DEGREE_FEATURES.get_indices(*_DEGREE_FEATURE_NAMES)
NUM_DEGREE_FEATURES = len(_DEGREE_FEATURE_NAMES)


MISSING_TRIPLE_FRACTION = 0.1  # of all true triples
PAIRS_PER_BLOCK = 2**20


# The checkpoint key of each field of `DegreeRegression`.
_SAVED_KEYS = {"relation_indices": "slot", "weights": "weights"}


class DegreeRegression(NamedTuple):
    """Ridge regressions of each relation's log count and presence on an entity's other relations.

    Attributes:
        relation_indices: Shape (relations,). Each relation's row and column in `weights`, or -1 if
            it is too rare to be modeled.
        weights: Shape (n + 1, n + 1, 2) for n modeled relations, indexed by target, predictor and
            regression. The last predictor is the intercept.
    """

    relation_indices: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "DegreeRegression":
        """Restore the result of `to_arrays`."""
        return cls(**{name: arrays[key] for name, key in _SAVED_KEYS.items()})

    def to_arrays(self) -> Arrays:
        """Return the arrays by their keys in a checkpoint."""
        return {key: getattr(self, name) for name, key in _SAVED_KEYS.items()}


class DegreeExtractor(FeatureExtractor):
    """Observed and expected degree features of the head and the candidate."""

    name, feature_groups = "counts", (HEAD_DEGREE_FEATURES, CANDIDATE_DEGREE_FEATURES)

    @staticmethod
    def fit_statistics(graph: FeatureGraph) -> Arrays:
        """Fit the `DegreeRegression` of `graph`."""
        return fit_degree_regression(graph).to_arrays()

    @staticmethod
    def validate_state(state: Arrays, num_entities: int, num_relations: int) -> None:
        """Validate the type, shape and range of the saved `DegreeRegression` arrays."""
        relation_indices, weights = DegreeRegression.from_arrays(state)
        size, name = len(weights), "the degree regression"
        check_array(name, weights, np.float32, (max(size, 1), size, 2))
        check_array(name, relation_indices, np.int64, (num_relations,), -1, size - 1)


def fit_degree_regression(feature_graph: FeatureGraph) -> DegreeRegression:
    """Fit the regressions of the `MAX_MODELED_RELATIONS` most frequent directed relations."""
    graph, num_relations = feature_graph.triples, feature_graph.num_relations
    entity_counts = np.bincount(graph.group_relations, minlength=num_relations)
    modeled_relations = np.argsort(-entity_counts, kind="stable")[:MAX_MODELED_RELATIONS]
    relation_indices = np.full(num_relations, -1)
    relation_indices[modeled_relations] = np.arange(len(modeled_relations))
    identity = np.eye(len(modeled_relations) + 1)
    gram = np.stack([feature_graph.settings.degree_ridge_penalty * identity] * 2)
    _accumulate_gram_matrices(graph, relation_indices, gram)
    # One matrix inverse gives the regression of every column on all the others.
    precision = np.linalg.inv(gram)
    weights = identity - precision / precision.diagonal(0, 1, 2)[:, :, None]
    return DegreeRegression(
        relation_indices, np.ascontiguousarray(weights.transpose(1, 2, 0), np.float32)
    )


@kernel
def _accumulate_gram_matrices(
    graph: CsrGraph, relation_indices: np.ndarray, gram: np.ndarray
) -> None:
    columns, log_counts = np.empty(gram.shape[1], np.int64), np.empty(gram.shape[1])
    columns[0], log_counts[0] = len(columns) - 1, 1
    for entity in range(len(graph.group_indptr) - 1):
        count = 1
        for group in range(graph.group_indptr[entity], graph.group_indptr[entity + 1]):
            if relation_indices[graph.group_relations[group]] >= 0:
                columns[count] = relation_indices[graph.group_relations[group]]
                log_counts[count] = np.log1p(graph.indptr[group + 1] - graph.indptr[group])
                count += 1
        for i in range(count if count > 1 else 0):
            for j in range(count):
                gram[0, columns[i], columns[j]] += log_counts[i] * log_counts[j]
                gram[1, columns[i], columns[j]] += 1


@kernel_helper
def write_degree_features(
    graph: CsrGraph,
    log_sizes: np.ndarray,
    regression: DegreeRegression,
    entity: int,
    relation: int,
    ignored_count: int,
    features: np.ndarray,
) -> None:
    """Write the degree features of one entity.

    Args:
        graph: The index of the triples.
        log_sizes: The lookup table `FeatureGraph.log_sizes`.
        regression: The fitted weights.
        entity: The head or the candidate.
        relation: The directed relation, as seen from `entity`.
        ignored_count: The number of the entity's triples of `relation` to treat as absent.
        features: The output. Its first `NUM_DEGREE_FEATURES` items are written.
    """
    relation_indices, weights = regression
    target, count, expected_count, expected_has = relation_indices[relation], 0, 0.0, 0.0
    if target >= 0:
        expected_count, expected_has = weights[target, -1, 0], weights[target, -1, 1]
    groups = range(graph.group_indptr[entity], graph.group_indptr[entity + 1])
    for group in groups:
        predictor = relation_indices[graph.group_relations[group]]
        size = graph.indptr[group + 1] - graph.indptr[group]
        if graph.group_relations[group] == relation:
            count = size - ignored_count
        elif target >= 0 and predictor >= 0:
            # Clamped, because the id of an unseen entity may repeat within a group.
            log_size = log_sizes[min(size, len(log_sizes) - 1)]
            expected_count += weights[target, predictor, 0] * log_size
            expected_has += weights[target, predictor, 1]
    start, stop = get_entity_edge_range(graph, entity)
    features[LOG_COUNT], features[HAS_RELATION] = np.log(1.0 + count), count > 0
    features[EXPECTED_LOG_COUNT], features[EXPECTED_HAS_RELATION] = expected_count, expected_has
    features[LOG_DEGREE] = np.log(1.0 + stop - start - ignored_count)
    features[LOG_RELATION_COUNT] = np.log(1.0 + len(groups) - (ignored_count > 0 and count == 0))


class MissingAnswerPrior:
    """Estimates the probability that a query has a missing answer, from degree features alone.

    Args:
        graph: The known triples.
        regression: The fitted model of expected degrees.
    """

    def __init__(self, graph: FeatureGraph, regression: DegreeRegression) -> None:
        self.graph, self.regression, self._log_sizes = graph.triples, regression, graph.log_sizes
        entity_counts, multi_answer_counts = _count_entities_per_relation(
            graph.triples, graph.num_relations
        )
        # For each relation: the fraction of entities that have it, and the fraction of those that
        # have several answers.
        self._fractions = np.stack(
            [
                (entity_counts + 1) / (graph.num_entities + 1),
                (multi_answer_counts + 0.1) / (entity_counts + 1),
            ],
            1,
        )

    def __call__(self, queries: np.ndarray, ignored_count: int = 0) -> np.ndarray:
        """Estimate the probability of a missing answer for each query.

        Args:
            queries: Shape (queries, 2 or more), starting with (entity, relation).
            ignored_count: The number of each query's known answers to treat as absent.

        Returns:
            Probabilities of shape (queries,).
        """
        queries = np.ascontiguousarray(queries[:, :2], np.int64)
        arrays = self.graph, self._log_sizes, self.regression, self._fractions
        return _estimate_missing_probabilities(*arrays, queries, ignored_count)

    def estimate_all_pairs(
        self, entities: np.ndarray, relations: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (queries, probabilities) blocks for `entities` x `relations`, entity by entity."""
        entities_per_block = max(PAIRS_PER_BLOCK // len(relations), 1)
        for start in range(0, len(entities), entities_per_block):
            grid = np.meshgrid(
                entities[start : start + entities_per_block], relations, indexing="ij"
            )
            queries = np.stack(grid, 2).reshape(-1, 2)
            yield queries, self(queries)


@kernel
def _count_entities_per_relation(graph: CsrGraph, num_relations: int) -> np.ndarray:
    """Count the entities with any answer and with several answers. The shape is (2, relations)."""
    entity_counts = np.zeros((2, num_relations), np.int64)
    for group, relation in enumerate(graph.group_relations):
        entity_counts[0, relation] += 1
        entity_counts[1, relation] += graph.indptr[group + 1] - graph.indptr[group] > 1
    return entity_counts


@kernel
def _estimate_missing_probabilities(
    graph: CsrGraph,
    log_sizes: np.ndarray,
    regression: DegreeRegression,
    fractions: np.ndarray,
    queries: np.ndarray,
    ignored_count: int,
) -> np.ndarray:
    probabilities = np.empty(len(queries), np.float32)
    features = np.empty(NUM_DEGREE_FEATURES, np.float32)
    for i in range(len(queries)):
        entity, relation = queries[i, 0], queries[i, 1]
        write_degree_features(
            graph, log_sizes, regression, entity, relation, ignored_count, features
        )
        log_count, has_relation = features[LOG_COUNT], features[HAS_RELATION]
        expected_count, expected_has = features[EXPECTED_LOG_COUNT], features[EXPECTED_HAS_RELATION]
        entity_fraction, multi_answer_fraction = fractions[relation, 0], fractions[relation, 1]
        if has_relation:
            deficit = 3 * max(expected_count - log_count, 0) ** 2
            expected_missing = (multi_answer_fraction + min(deficit, 1)) * (
                np.expm1(log_count) + deficit
            )
        else:
            # The regression is linear, so values near 0 are mostly noise.
            expected_missing = 5 * max(expected_has, 0) ** 1.5 + 0.1 * entity_fraction
        probabilities[i] = -np.expm1(-MISSING_TRIPLE_FRACTION * expected_missing)
    return probabilities
