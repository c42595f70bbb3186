"""Per-thread buffers of the feature kernels, and a lookup table for an entity's edges.

Kernels leave the buffers zeroed, and touch only the rows that they use.

The group table finds an entity's edges of one relation in a single lookup, if a table of all
(relation, entity) pairs is small enough. A query needs this for thousands of entities, and a binary
search stalls on memory at each step.
"""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.graph.csr import CsrGraph, find_edge_range
from cabkgc_hf.graph.sizing import MAX_SAMPLED_EDGES
from cabkgc_hf.runtime.kernels import inline, kernel, unsigned_index

MAX_GROUP_TABLE_ENTRIES = 2**24  # 64 MB


class KernelBuffers(NamedTuple):
    """The working memory of one thread.

    Attributes:
        features: Shape (entities, features). The accumulated EASE, path and similar-head features.
        is_reached: Shape (entities,). Whether the entity's row of `features` is in use.
        reached: Shape (entities + 2,). The rows of `features` in use. The last item is their count.
        link_counts: Shape (entities,). The number of triples that link each entity to the head.
        is_known: Shape (entities,). Whether the entity is a known answer.
        is_selected: Shape (entities,). Whether the entity is a candidate.
        similarities: Shape (entities,). Each entity's similarity to the head.
        edge_ranges: Shape (entities + 1, 2). The query relation's edges of the entities in the
            third queue.
        counters: One counter for each entity or group.
        queues: Shape (3, entities + 1). The entities whose similarity, counter or edge range is in
            use.
        list_items: Shape (3, n), where n covers both the sampled edges and the candidates. Storage
            for short lists, which need not be cleared after use.
        list_scores: Shape (3, n). The scores of `list_items`.
        selection_scores: Shape (4, entities). The scores that select the candidates, in the order
            of `reached`.
    """

    features: np.ndarray
    is_reached: np.ndarray
    reached: np.ndarray
    link_counts: np.ndarray
    is_known: np.ndarray
    is_selected: np.ndarray
    similarities: np.ndarray
    edge_ranges: np.ndarray
    counters: np.ndarray
    queues: np.ndarray
    list_items: np.ndarray
    list_scores: np.ndarray
    selection_scores: np.ndarray


def allocate_kernel_buffers(
    graph: CsrGraph, candidate_count: int, feature_count: int
) -> KernelBuffers:
    """Allocate zeroed buffers for one thread.

    Args:
        graph: The index of the triples and the text k-NN edges.
        candidate_count: The size of a candidate set.
        feature_count: The number of features accumulated for each reached entity.
    """
    num_entities = len(graph.group_indptr) - 1
    return KernelBuffers(
        features=np.zeros((num_entities, feature_count), np.float32),
        is_reached=np.zeros(num_entities, np.bool_),
        reached=np.zeros(num_entities + 2, np.int32),
        link_counts=np.zeros(num_entities, np.int32),
        is_known=np.zeros(num_entities, np.bool_),
        is_selected=np.zeros(num_entities, np.bool_),
        similarities=np.zeros(num_entities),
        edge_ranges=np.zeros((num_entities + 1, 2), np.int32),
        counters=np.zeros(max(num_entities, len(graph.group_relations)), np.int32),
        queues=np.zeros((3, num_entities + 1), np.int32),
        list_items=np.zeros((3, max(candidate_count, MAX_SAMPLED_EDGES)), np.int64),
        list_scores=np.zeros((3, max(candidate_count, MAX_SAMPLED_EDGES))),
        selection_scores=np.zeros((4, num_entities)),
    )


@inline
def reset_top_k_list(
    buffers: KernelBuffers, list_index: int, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (items, scores) of an empty top-k list, which accepts only scores above 0."""
    for position in range(length):
        buffers.list_items[list_index, position], buffers.list_scores[list_index, position] = -1, 0
    return buffers.list_items[list_index, :length], buffers.list_scores[list_index, :length]


@inline
def mark_reached(is_reached: np.ndarray, reached: np.ndarray, entity: int) -> None:
    """Append `entity` to `reached` unless it is already marked in `is_reached`."""
    # Branch-free, because a branch here would be mispredicted half the time.
    count = reached[-1]
    reached[unsigned_index(count)] = entity
    reached[-1] = count + 1 - is_reached[unsigned_index(entity)]
    is_reached[unsigned_index(entity)] = True


@inline
def insert_top_value(
    table: np.ndarray, row: int, column: int, column_count: int, value: float
) -> None:
    """Insert `value` into the descending `table[row, column : column + column_count]`, branch-free.

    A duplicate value is dropped, because it is taken to come from the same rule.
    """
    new_value = np.float32(value)
    for position in range(column, column + column_count):
        old_value = table[row, position]
        table[row, position] = max(old_value, new_value)
        new_value = min(old_value, new_value) * np.float32(old_value != new_value)


def build_group_table(graph: CsrGraph, num_relations: int) -> np.ndarray:
    """Build the lookup table from (relation, entity) to its group in `graph`.

    Returns:
        Shape (num_relations, entities): the group index plus 1, or 0 if there is no such group. The
        shape is (num_relations, 0) if the table would exceed `MAX_GROUP_TABLE_ENTRIES`.
    """
    num_entities = len(graph.group_indptr) - 1
    is_within_limit = num_relations * num_entities <= MAX_GROUP_TABLE_ENTRIES
    table = np.zeros((num_relations, num_entities * is_within_limit), np.int32)
    if table.size:
        _fill_group_table(graph, table)
    return table


@kernel
def _fill_group_table(graph: CsrGraph, table: np.ndarray) -> None:
    for entity in range(table.shape[1]):
        for group in range(graph.group_indptr[entity], graph.group_indptr[entity + 1]):
            if graph.group_relations[group] < len(table):
                table[graph.group_relations[group], entity] = group + 1


@inline
def lookup_edge_range(
    graph: CsrGraph, table: np.ndarray, entity: int, relation: int
) -> tuple[int, int]:
    """Return the edge range of (entity, relation), by binary search if `table` is empty."""
    if not table.shape[1]:
        return find_edge_range(graph, entity, relation)
    next_group = table[unsigned_index(relation), unsigned_index(entity)]
    start = graph.indptr[unsigned_index(next_group - (next_group > 0))]
    return start, graph.indptr[unsigned_index(next_group)]
