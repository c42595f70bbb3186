"""Per-relation statistics as features.

- Answer frequency: how often each entity is an answer of the query's relation.
- Relation statistics: properties of the query's relation that are comparable across graphs.
"""

from functools import cached_property
from typing import Any

import numpy as np

from cabkgc_hf.features.base import FeatureExtractor, FeatureGraph, RetrievedCandidates
from cabkgc_hf.features.schema import FeatureGroup, FeatureTable
from cabkgc_hf.graph.csr import CsrGraph, find_edge_range, get_entity_edge_range
from cabkgc_hf.graph.triples import invert_relation
from cabkgc_hf.runtime.arrays import Arrays, check_array
from cabkgc_hf.runtime.kernels import kernel, unsigned_index
from cabkgc_hf.runtime.top_k import insert_top_k

# More answers are stored than candidates are generated, because some may be known answers.
STORED_ANSWERS_PER_CANDIDATE = 4


# For the head and the tail: the number of distinct entities, the fraction of triples that are their
# entity's only one, the mean log answer count, and the mean log degree.
_ENDPOINT_FEATURE_NAMES = ("entities", "single", "answers", "degree")
RELATION_FEATURES = FeatureGroup(
    "relation",
    (
        "facts",
        *(
            f"{endpoint}_{name}"
            for endpoint in ("head", "tail")
            for name in _ENDPOINT_FEATURE_NAMES
        ),
        *("mirrored", "linked", "loops"),  # fractions of the relation's triples
    ),
)
# The columns of the per-relation sums.
(
    TRIPLE_COUNT,
    ENTITY_COUNT,
    SINGLE_ANSWER_COUNT,
    LOG_ANSWER_SUM,
    LOG_DEGREE_SUM,
    REVERSED_COUNT,
    LINKED_COUNT,
    SELF_LOOP_COUNT,
) = range(8)


class AnswerFrequencyExtractor(FeatureExtractor):
    """The fraction of the relation's triples that have the candidate as their answer."""

    name, feature_groups = "popular", (FeatureGroup("popular", ("log_share",)),)

    def __init__(self, graph: FeatureGraph, state: Arrays) -> None:
        super().__init__(graph, state)
        stored_count = STORED_ANSWERS_PER_CANDIDATE * graph.settings.frequent_candidate_count
        self._top_answers = np.full((graph.num_relations, stored_count), -1, np.int32)
        self._triple_counts = _find_most_frequent_answers(
            graph.triples, self._top_answers, np.zeros_like(self._top_answers)
        )

    def generate_candidates(self, queries: np.ndarray) -> RetrievedCandidates:
        """Return each relation's most frequent answers, except the query's known answers."""
        candidates = np.full((len(queries), self.graph.settings.frequent_candidate_count), -1)
        _select_new_answers(self.graph.triples, queries, self._top_answers, candidates)
        return RetrievedCandidates(candidates)

    def extract_features(
        self, queries: np.ndarray, candidates: np.ndarray, cache: Any, features: FeatureTable
    ) -> None:
        """Write the smoothed log fraction, derived from the candidate's degree features."""
        answer_counts = np.expm1(features["candidate.count"])
        fraction = (answer_counts + 0.1) / (self._triple_counts[queries[:, 1:]] + 1)
        features["popular.log_share"] = np.log(fraction) / 4


class AnswerFrequencyScorer:
    """Scores all entities by their frequency as an answer, for models without a retriever."""

    def __init__(self, triples: CsrGraph) -> None:
        self._triples = triples

    def __call__(self, relations: np.ndarray) -> np.ndarray:
        """Return logits of shape (len(relations), entities). An entity's degree breaks ties."""
        groups, group_entities, sorted_relations, tie_breaks = self._relation_index
        logits = np.empty((len(relations), len(tie_breaks)), np.float32)
        for relation in np.unique(relations):
            relation_groups = groups[
                slice(*np.searchsorted(sorted_relations, invert_relation(relation) + np.r_[0, 1]))
            ]
            row = tie_breaks.copy()
            row[group_entities[relation_groups]] += 1 + np.log(
                self._triples.indptr[relation_groups + 1] - self._triples.indptr[relation_groups]
            )
            logits[relations == relation] = row
        return logits

    @cached_property
    def _relation_index(self) -> tuple[np.ndarray, ...]:
        triples = self._triples
        groups = np.argsort(triples.group_relations, kind="stable").astype(np.int32)
        tie_breaks = 0.01 * np.log1p(triples.compute_degrees(), dtype=np.float32)
        group_entities = np.repeat(
            np.arange(len(tie_breaks), dtype=np.int32), np.diff(triples.group_indptr)
        )
        return groups, group_entities, triples.group_relations[groups], tie_breaks


@kernel
def _select_new_answers(
    graph: CsrGraph, queries: np.ndarray, top_answers: np.ndarray, candidates: np.ndarray
) -> None:
    """Fill each row of `candidates` with the first `top_answers` that are not known answers."""
    for i in range(len(queries)):
        start, stop = find_edge_range(graph, queries[i, 0], queries[i, 1])
        answers, count = graph.indices[start:stop], 0
        for entity in top_answers[queries[i, 1]]:
            matches = 0
            for position in range(len(answers)):  # vectorized, because there is no early exit
                matches += answers[position] == entity
            if not matches and count < candidates.shape[1]:
                candidates[i, count] = entity
                count += 1


@kernel
def _find_most_frequent_answers(
    graph: CsrGraph, top_answers: np.ndarray, top_counts: np.ndarray
) -> np.ndarray:
    """Fill each relation's `top_answers` and `top_counts`, and return its number of triples."""
    triple_counts = np.zeros(len(top_answers), np.int64)
    for entity in range(len(graph.group_indptr) - 1):
        for group in range(graph.group_indptr[entity], graph.group_indptr[entity + 1]):
            relation = invert_relation(graph.group_relations[group])
            size = graph.indptr[group + 1] - graph.indptr[group]
            triple_counts[relation] += size
            if size > top_counts[relation, -1]:
                insert_top_k(top_answers[relation], top_counts[relation], entity, size)
    return triple_counts


class RelationStatisticsExtractor(FeatureExtractor):
    """Statistics of the query's relation, which are the same for all its candidates."""

    name, feature_groups = "relation_traits", (RELATION_FEATURES,)

    @staticmethod
    def fit_statistics(graph: FeatureGraph) -> Arrays:
        """Compute the statistics of each directed relation, with shape (relations, features)."""
        sums = np.zeros((graph.num_relations, SELF_LOOP_COUNT + 1))
        _accumulate_relation_sums(graph.triples, *np.zeros((2, graph.num_entities), np.int32), sums)
        means, log_sums = (sums / sums[:, [TRIPLE_COUNT]].clip(min=1)).T, np.log1p(sums).T / 4
        head_statistics = np.stack(
            [
                log_sums[ENTITY_COUNT],
                means[SINGLE_ANSWER_COUNT],
                means[LOG_ANSWER_SUM] / 2,
                means[LOG_DEGREE_SUM] / 2,
            ],
            1,
        )
        tail_statistics = head_statistics[invert_relation(np.arange(graph.num_relations))]
        statistics = np.column_stack(
            [
                log_sums[TRIPLE_COUNT],
                head_statistics,
                tail_statistics,
                *means[[REVERSED_COUNT, LINKED_COUNT, SELF_LOOP_COUNT]],
            ]
        )
        return {"traits": statistics.astype(np.float32)}

    @staticmethod
    def validate_state(state: Arrays, num_entities: int, num_relations: int) -> None:
        """Validate the type and shape of the saved statistics."""
        check_array(
            "the relation statistics",
            state["traits"],
            np.float32,
            (num_relations, len(RELATION_FEATURES)),
        )

    def extract_features(
        self, queries: np.ndarray, candidates: np.ndarray, cache: Any, features: FeatureTable
    ) -> None:
        """Write the statistics of each query's relation for all its candidates."""
        features["relation"] = self.state["traits"][queries[:, 1:]]


@kernel
def _accumulate_relation_sums(
    graph: CsrGraph, link_counts: np.ndarray, reverse_marks: np.ndarray, sums: np.ndarray
) -> None:
    """Accumulate the per-relation `sums`, of shape (relations, 8).

    The two buffers are zeroed arrays of shape (entities,). `link_counts` counts the current
    entity's edges to each neighbor. `reverse_marks` holds a group index plus 1 for each neighbor
    that has the reverse of that group's triple.
    """
    for entity in range(len(link_counts)):
        start, stop = get_entity_edge_range(graph, entity)
        for edge in range(start, stop):
            link_counts[unsigned_index(graph.indices[edge])] += 1
        for group in range(graph.group_indptr[entity], graph.group_indptr[entity + 1]):
            relation = graph.group_relations[group]
            inverse_start, inverse_stop = find_edge_range(graph, entity, invert_relation(relation))
            for edge in range(inverse_start, inverse_stop):
                reverse_marks[unsigned_index(graph.indices[edge])] = group + 1
            size = graph.indptr[group + 1] - graph.indptr[group]
            sums[relation, TRIPLE_COUNT] += size
            sums[relation, ENTITY_COUNT] += 1
            sums[relation, SINGLE_ANSWER_COUNT] += size == 1
            sums[relation, LOG_ANSWER_SUM] += size * np.log(size)
            sums[relation, LOG_DEGREE_SUM] += size * np.log(stop - start)
            for edge in range(graph.indptr[group], graph.indptr[group + 1]):
                neighbor = unsigned_index(graph.indices[edge])
                has_reverse = reverse_marks[neighbor] == group + 1
                sums[relation, REVERSED_COUNT] += has_reverse
                sums[relation, LINKED_COUNT] += link_counts[neighbor] > 1 + has_reverse
                sums[relation, SELF_LOOP_COUNT] += neighbor == entity
        for edge in range(start, stop):
            link_counts[unsigned_index(graph.indices[edge])] = 0
