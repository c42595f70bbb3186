"""Detection of true triples that a split could never hold out.

The absence of such triples from the held-out set is an artifact of the split, and not a property of
the graph. It must not be learned, or a user's new triples with the same pattern would get a
probability near 0.
"""

from typing import Any, NamedTuple

import numpy as np

from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import build_answer_triples, compute_pair_keys, expand_ranges, is_in

MAX_LINKED_FRACTION = 0.01  # of the held-out triples
EXCLUDED_PAIR_PENALTY = 30  # greater than the range of a query's logits
MIN_LINKED_DEFICIT = 10  # the factor by which a random split would have more linked triples


class LinkedPairs(NamedTuple):
    """The pairs of entities that training triples link, in either direction."""

    sorted_keys: np.ndarray
    adjacency: CsrGraph

    def demote_answers(self, scores: Any, queries: np.ndarray, known: CsrGraph) -> None:
        """Lower the (queries, entities) `scores` of linked answers that `known` lacks.

        `scores` is an array or a tensor, and is modified in place.
        """
        heads, adjacency = queries[:, 0], self.adjacency
        starts, stops = (adjacency.indptr[adjacency.group_indptr[heads + step]] for step in (0, 1))
        rows, edges = expand_ranges(starts, stops - starts)
        known_positions = known.find_answers(queries)
        known_scores = scores[known_positions]
        scores[rows, adjacency.indices[edges]] -= EXCLUDED_PAIR_PENALTY
        scores[known_positions] = known_scores

    def contains(self, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return a mask of the (queries, n) candidates that are linked to their query's entity."""
        keys = compute_pair_keys(build_answer_triples(queries, candidates).reshape(-1, 3))
        positions = np.searchsorted(self.sorted_keys, keys).clip(max=len(self.sorted_keys) - 1)
        return (self.sorted_keys[positions] == keys).reshape(candidates.shape)


def find_excluded_pairs(
    graph: KnowledgeGraph, train: np.ndarray, held_out: np.ndarray
) -> LinkedPairs | None:
    """Return the pairs of `train` if the user's split removed them from `held_out`, else None.

    FB15k-237 was made in this way.
    """
    if graph.split_by_hash:
        return None
    keys = compute_pair_keys(train)
    linked_count = is_in(compute_pair_keys(held_out), keys).sum()
    if linked_count >= MAX_LINKED_FRACTION * len(held_out):
        return None
    # Equivalent triples that are held out together link each other, but never across the split.
    is_distinct = graph.equivalences.find_representatives(train) == np.arange(len(train))
    _, pair_indices, pair_counts = np.unique(
        keys[is_distinct], return_inverse=True, return_counts=True
    )
    relations, relation_count = train[is_distinct, 1], graph.num_directed_relations
    triple_counts = np.bincount(relations, minlength=relation_count).clip(min=1)
    linked_fractions = (
        np.bincount(relations, pair_counts[pair_indices] > 1, relation_count) / triple_counts
    )
    expected_count = linked_fractions[held_out[:, 1]].sum()
    if expected_count <= MIN_LINKED_DEFICIT * (linked_count + 1):
        return None
    return LinkedPairs(np.sort(keys), graph.build_adjacency(train))


class UnobservableAnswers:
    """Marks the candidates that could not be in `held_out` even if they were true."""

    def __init__(
        self, graph: KnowledgeGraph, context: np.ndarray, adjacency: CsrGraph, held_out: np.ndarray
    ) -> None:
        """`adjacency` is the CSR graph of `context`, the triples that the model reads."""
        self._adjacency = adjacency
        self._equivalences = graph.equivalences.keep_jointly_held_out(context, held_out)
        self._excluded_pairs = find_excluded_pairs(graph, context, held_out)

    def __call__(self, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return a mask with the shape of `candidates`, (queries, n)."""
        mask = np.zeros(candidates.shape, bool)
        for rows, relations in self._equivalences.iterate_equivalents(queries[:, 1]):
            equivalent_queries = np.stack([queries[rows, 0], relations], 1)
            mask[rows] |= self._adjacency.has_answers(equivalent_queries, candidates[rows])
        if self._excluded_pairs:
            mask |= self._excluded_pairs.contains(queries, candidates)
        return mask
