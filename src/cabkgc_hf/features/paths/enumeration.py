"""Budgeted breadth-first enumeration of the simple paths that start at an entity."""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.features.text.knn_edges import NUM_KNN_EDGE_TYPES
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.triples import is_inverse, to_directed_relation
from cabkgc_hf.runtime.kernels import inline, kernel, prefetch, unsigned_index

# The columns of `PathBuffer.rows`. `PATH_SIGNATURE` is a hash of the path's relations, and
# `PATH_TYPE` also hashes a coarse bucket of its fan-out.
(
    PATH_END,
    PATH_PARENT,
    PATH_LENGTH,
    PATH_FIRST_RELATION,
    PATH_FAN_OUT,
    PATH_TEXT_EDGES,
    PATH_SIGNATURE,
    PATH_TYPE,
) = range(8)
PATH_TYPE_BITS = 42
MAX_TEXT_EDGES_PER_PATH = 2


class PathBuffer(NamedTuple):
    """The paths enumerated from one head. Row 0 is the empty path.

    Attributes:
        rows: Shape (paths, 8), with the columns `PATH_END` to `PATH_TYPE`.
        probabilities: Shape (paths,). The probability that a random walk takes the path.
        last_relation: Shape (paths,). The relation of the path's last edge.
        rule_indices: Shape (paths,). The path's rule for the current query, or -1.
        hops: The maximum path length.
        budget: The approximate number of paths of each length.
    """

    rows: np.ndarray
    probabilities: np.ndarray
    last_relation: np.ndarray
    rule_indices: np.ndarray
    hops: int
    budget: int


def allocate_path_buffer(hops: int, budget: int) -> PathBuffer:
    """Allocate a buffer for about `budget` paths of each length up to `hops`."""
    capacity = (hops + 1) * budget
    last_relation, rule_indices = np.zeros((2, capacity), np.int32)
    return PathBuffer(
        np.zeros((capacity, 8), np.int64),
        np.zeros(capacity),
        last_relation,
        rule_indices,
        hops,
        budget,
    )


@inline
def _mix_hash(value: int) -> int:
    value = (value ^ value >> 29) * 0x2545F4914F6CDD1D
    return value ^ value >> 32


@inline
def _extend_signature(signature: int, relation: int) -> int:
    return _mix_hash(signature + relation + 1)


@inline
def _hash_path_type(signature: int, fan_out: int) -> int:
    bucket = 0 + (fan_out > 1) + (fan_out > 4) + (fan_out > 24) + (fan_out > 200)
    # Shift instead of multiplying: the compiler may assume that a product does not overflow.
    return _mix_hash((signature << 3) + bucket) & (1 << PATH_TYPE_BITS) - 1


@kernel
def compute_path_types(relations: np.ndarray, fan_outs: np.ndarray) -> np.ndarray:
    """Return the `PATH_TYPE` of paths with `relations`, (paths, length), and `fan_outs`."""
    path_types = np.empty(len(relations), np.int64)
    for path in range(len(relations)):
        signature = 0
        for step in range(relations.shape[1]):
            signature = _extend_signature(signature, relations[path, step])
        path_types[path] = _hash_path_type(signature, fan_outs[path])
    return path_types


@inline
def _prefetch_edges(graph: CsrGraph, rows: np.ndarray, order: np.ndarray, position: int) -> None:
    """Prefetch the edges of the paths that follow `position` in `order`."""
    last = len(order) - 1
    prefetch(graph.group_indptr, rows[order[min(position + 6, last)], PATH_END])
    group = graph.group_indptr[rows[order[min(position + 4, last)], PATH_END]]
    prefetch(graph.indptr, group)
    prefetch(graph.group_relations, group)
    group = graph.group_indptr[rows[order[min(position + 2, last)], PATH_END]]
    prefetch(graph.indices, graph.indptr[group])


@kernel
def enumerate_paths(graph: CsrGraph, head: int, num_relations: int, paths: PathBuffer) -> int:
    """Enumerate simple paths from `head`, breadth-first, within the budget of `paths`.

    A path's budget for extensions is proportional to its probability, and is split among the
    relations of its end entity. The least probable paths are extended first, so that their unused
    budget passes to the more probable ones.

    Args:
        graph: The index of the triples and the text k-NN edges.
        head: The start entity.
        num_relations: The number of directed relations. Ids from this value up are text edges.
        paths: The output buffer.

    Returns:
        The number of paths, including the empty path.
    """
    rows, probabilities = paths.rows, paths.probabilities
    rows[0] = 0
    rows[0, PATH_END] = head
    rows[0, PATH_PARENT] = -1
    rows[0, PATH_FAN_OUT] = 1
    probabilities[0] = 1.0
    level_start, count = 0, 1
    for length in range(1, paths.hops + 1):
        level_stop, remaining_budget, remaining_probability = count, float(paths.budget), 0.0
        for parent in range(level_start, level_stop):
            remaining_probability += probabilities[parent]
        order = level_start + np.argsort(probabilities[level_start:level_stop])
        for position, parent in enumerate(order):
            _prefetch_edges(graph, rows, order, position)
            initial_count = count
            parent_budget = (
                remaining_budget
                * probabilities[parent]
                / max(remaining_probability, probabilities[parent])
            )
            remaining_probability -= probabilities[parent]
            first_group = graph.group_indptr[rows[parent, PATH_END]]
            group_count = graph.group_indptr[rows[parent, PATH_END] + 1] - first_group
            for group_offset in range(group_count):
                unused_budget = parent_budget - (count - initial_count)
                if unused_budget < 0.5:
                    break
                group = unsigned_index(
                    first_group
                    + unsigned_index(group_offset + parent) % unsigned_index(group_count)
                )
                relation = graph.group_relations[group]
                text_edge_type = relation - num_relations
                text_edge_count = rows[parent, PATH_TEXT_EDGES] + (text_edge_type >= 0)
                # The k-NN relation is mostly symmetric, so inverse edges would repeat paths.
                is_inverse_knn_edge = 0 <= text_edge_type < to_directed_relation(
                    NUM_KNN_EDGE_TYPES
                ) and is_inverse(relation)
                if text_edge_count > MAX_TEXT_EDGES_PER_PATH or is_inverse_knn_edge:
                    continue
                first_edge = graph.indptr[group]
                size = graph.indptr[group + 1] - first_edge
                # The first hop's fan-out is excluded: it would leak whether a triple is held out.
                fan_out = min(rows[parent, PATH_FAN_OUT] * size, 1 << 20) if parent else 1
                signature = _extend_signature(rows[parent, PATH_SIGNATURE], relation)
                path_type = _hash_path_type(signature, fan_out)
                rotation = unsigned_index(7 * head) % unsigned_index(size)
                path_probability = probabilities[parent] / (group_count * size)
                for step in range(
                    min(size, int(2 * unused_budget / (group_count - group_offset + 1)) + 1)
                ):
                    edge = first_edge + rotation + step - size * (rotation + step >= size)
                    end, ancestor = graph.indices[unsigned_index(edge)], parent
                    while ancestor >= 0 and rows[unsigned_index(ancestor), PATH_END] != end:
                        ancestor = rows[unsigned_index(ancestor), PATH_PARENT]
                    if ancestor >= 0 or count == len(rows):
                        continue
                    rows[count, PATH_END] = end
                    rows[count, PATH_PARENT] = parent
                    rows[count, PATH_LENGTH] = length
                    rows[count, PATH_FIRST_RELATION] = (
                        rows[parent, PATH_FIRST_RELATION] if parent else relation
                    )
                    rows[count, PATH_FAN_OUT] = fan_out
                    rows[count, PATH_TEXT_EDGES] = text_edge_count
                    rows[count, PATH_SIGNATURE], rows[count, PATH_TYPE] = signature, path_type
                    probabilities[count] = path_probability
                    paths.last_relation[count] = relation
                    count += 1
            remaining_budget -= count - initial_count
        level_start = level_stop
    return count
