"""A compressed sparse row (CSR) adjacency structure, including inverse edges, and its construction.

It maps an entity to its relations, and each (entity, relation) pair to its neighbors. On a large
graph, construction time is dominated by memory latency.
"""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.graph.triples import expand_ranges, hash_triple
from cabkgc_hf.runtime.kernels import inline, kernel, kernel_helper, unsigned_index

# Scanning this many edges is faster than looking up the edge range of the other endpoint.
MAX_LINEAR_SCAN_EDGES = 64


EDGE_HASH_BITS = 42
# The columns of the edge table. SORT_KEY packs the relation (high bits) and part of the edge's
# hash. PAYLOAD packs the neighbor (high bits) and the edge id: edge 2i is triple i, and edge 2i + 1
# is its inverse.
SORT_KEY, PAYLOAD = range(2)


class CsrGraph(NamedTuple):
    """A two-level CSR adjacency structure whose size is linear in the number of triples.

    A *group* is a CSR row: the edges of one entity under one directed relation. An entity's groups
    are sorted by relation. A group's neighbors are in a fixed pseudorandom order, so any contiguous
    slice of them is an unbiased sample.

    Attributes:
        group_indptr: (entities + 1,) The offset of each entity's first group.
        group_relations: (groups,) The directed relation of each group.
        indptr: (groups + 1,) The offset of each group's first edge.
        indices: (edges,) The neighbor to which each edge leads.
        reverse_groups: (edges,) The neighbor's group that contains the inverse edge.
    """

    group_indptr: np.ndarray
    group_relations: np.ndarray
    indptr: np.ndarray
    indices: np.ndarray
    reverse_groups: np.ndarray

    def compute_degrees(self) -> np.ndarray:
        """Return the degree of every entity."""
        return np.diff(self.indptr[self.group_indptr])

    def gather_degrees(self, entities: np.ndarray) -> np.ndarray:
        """Return the degree of each of `entities`."""
        return (
            self.indptr[self.group_indptr[entities + 1]] - self.indptr[self.group_indptr[entities]]
        )

    def get_edges(self, entity: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the neighbor and the directed relation of each edge of `entity`."""
        groups = slice(*self.group_indptr[entity : entity + 2])
        group_sizes = np.diff(self.indptr[groups.start : groups.stop + 1])
        return self.get_neighbors(entity), self.group_relations[groups].repeat(group_sizes)

    def get_group_queries(self) -> np.ndarray:
        """Return the (entity, relation) query of each group, with shape (groups, 2)."""
        entities = np.repeat(np.arange(len(self.group_indptr) - 1), np.diff(self.group_indptr))
        return np.stack([entities, self.group_relations], 1)

    def find_answer_ranges(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset in `indices` and the number of the answers of each query."""
        return _find_answer_ranges(self, np.ascontiguousarray(queries[:, :2], np.int64))

    def find_answers(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the query index and the entity of every answer of every query, as two arrays."""
        query_indices, edges = expand_ranges(*self.find_answer_ranges(queries))
        return query_indices, self.indices[edges].astype(np.int64)

    def get_neighbors(self, entity: int) -> np.ndarray:
        """Return the neighbor of each edge of `entity`. Neighbors may repeat."""
        return self.indices[slice(*self.indptr[self.group_indptr[entity : entity + 2]])]

    def find_linking_relations(self, entity: int, neighbor: int) -> list[int]:
        """Return the directed relations that lead from `entity` to `neighbor`."""
        start, stop = self.indptr[self.group_indptr[entity : entity + 2]]
        neighbor_start, neighbor_stop = self.indptr[self.group_indptr[neighbor : neighbor + 2]]
        if neighbor_stop - neighbor_start < stop - start:  # scan the endpoint with the lower degree
            return sorted(
                relation ^ 1 for relation in self.find_linking_relations(neighbor, entity)
            )
        edges = start + np.flatnonzero(self.indices[start:stop] == neighbor)
        return (self.group_relations[self.reverse_groups[edges]] ^ 1).tolist()

    def has_answers(self, queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
        """Test whether entities are answers of their queries.

        Args:
            queries: (queries, 2 or more) Rows that begin with an entity and a directed relation.
            entities: (queries, n), or (1, n) to test the same entities for all queries.

        Returns:
            A mask of shape (queries, n).
        """
        shape = len(queries), entities.shape[1]
        entities = np.broadcast_to(entities, shape).astype(np.int64, "C")
        return _has_answers(self, queries[:, :2].astype(np.int64, "C"), entities)

    def sample_answers(self, queries: np.ndarray, limit: int) -> np.ndarray:
        """Return the first `limit` answers of each query, as (queries, limit) padded with -1."""
        return _sample_answers(self, np.ascontiguousarray(queries[:, :2], np.int64), limit)


@inline
def lower_bound(values: np.ndarray, low: int, high: int, target: int) -> int:
    """Return the first index in the sorted `values[low:high]` whose value is at least `target`."""
    count = high - low
    while count > 0:  # branchless, since the branch would often be mispredicted
        low += (values[unsigned_index(low + (count >> 1))] < target) * ((count + 1) >> 1)
        count >>= 1
    return low


@kernel_helper
def find_edge_range(graph: CsrGraph, entity: int, relation: int) -> tuple[int, int]:
    """Return the (start, stop) edge range of (`entity`, `relation`), which may be empty."""
    group_stop = graph.group_indptr[entity + 1]
    group = lower_bound(graph.group_relations, graph.group_indptr[entity], group_stop, relation)
    has_group = group < group_stop and graph.group_relations[group] == relation
    return graph.indptr[group], graph.indptr[group + has_group]


@inline
def get_entity_edge_range(graph: CsrGraph, entity: int) -> tuple[int, int]:
    """Return the (start, stop) range of all edges of `entity`."""
    group_indptr = graph.group_indptr
    return graph.indptr[group_indptr[entity]], graph.indptr[group_indptr[entity + 1]]


@kernel
def sample_edges_round_robin(
    graph: CsrGraph, entity: int, excluded_relation: int, edges: np.ndarray
) -> int:
    """Fill `edges` with edges of `entity`, round-robin over its relations.

    Round-robin order prevents a relation with many edges from displacing the others.

    Args:
        graph: The adjacency structure.
        entity: The entity whose edges are sampled.
        excluded_relation: A directed relation whose edges are skipped.
        edges: The output buffer for edge indices. Its length is the maximum sample size.

    Returns:
        The number of edges written.
    """
    edge_count = 0
    for offset in range(len(edges)):
        previous_count = edge_count
        for group in range(graph.group_indptr[entity], graph.group_indptr[entity + 1]):
            edge = graph.indptr[group] + offset
            if edge < graph.indptr[group + 1] and graph.group_relations[group] != excluded_relation:
                edges[edge_count] = edge
                edge_count += 1
                if edge_count == len(edges):
                    return edge_count
        if edge_count == previous_count:
            break
    return edge_count


@inline
def get_edge_relation(graph: CsrGraph, edge: int) -> int:
    """Return the directed relation of `edge`."""
    return graph.group_relations[graph.reverse_groups[edge]] ^ 1


@kernel
def find_self_loop_relations(graph: CsrGraph, num_directed_relations: int) -> np.ndarray:
    """Return a mask of the directed relations that have at least one self-loop."""
    has_self_loop = np.zeros(num_directed_relations, np.bool_)
    for entity in range(len(graph.group_indptr) - 1):
        start, stop = get_entity_edge_range(graph, entity)
        for edge in range(start, stop):
            if graph.indices[unsigned_index(edge)] == entity:
                has_self_loop[get_edge_relation(graph, edge)] = True
    return has_self_loop


@kernel
def _find_answer_ranges(graph: CsrGraph, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts, lengths = np.empty(len(queries), np.int64), np.empty(len(queries), np.int64)
    for i in range(len(queries)):
        low, high = find_edge_range(graph, queries[i, 0], queries[i, 1])
        starts[i], lengths[i] = low, high - low
    return starts, lengths


@kernel
def _sample_answers(graph: CsrGraph, queries: np.ndarray, limit: int) -> np.ndarray:
    answers = np.full((len(queries), limit), -1)
    for i in range(len(queries)):
        low, high = find_edge_range(graph, queries[i, 0], queries[i, 1])
        for column in range(min(high - low, limit)):
            answers[i, column] = graph.indices[low + column]
    return answers


@kernel
def _has_answers(graph: CsrGraph, queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
    """Test each triple by scanning its endpoint with the smaller group, so that hubs stay cheap."""
    is_answer = np.zeros(entities.shape, np.bool_)
    for i in range(len(queries)):
        head, relation = queries[i, 0], queries[i, 1]
        low, high = find_edge_range(graph, max(head, 0), relation)
        for column in range(entities.shape[1] if head >= 0 and low < high else 0):
            target, scan_start, scan_stop = entities[i, column], low, high
            if target >= 0 and high - low > MAX_LINEAR_SCAN_EDGES:
                inverse_start, inverse_stop = find_edge_range(graph, target, relation ^ 1)
                if inverse_stop - inverse_start < high - low:
                    target, scan_start, scan_stop = head, inverse_start, inverse_stop
            match_count = 0
            # The loop has no early exit, so that it is vectorized.
            for edge in range(scan_start, scan_stop):
                match_count += graph.indices[unsigned_index(edge)] == target
            is_answer[i, column] = match_count > 0
    return is_answer


def build_csr_graph(triples: np.ndarray, num_entities: int) -> CsrGraph:
    """Index unique triples by a counting sort on the entity, then a sort of each entity's edges."""
    triples = np.ascontiguousarray(triples, np.int32)
    edges = np.empty((2 * len(triples), 2), np.int64)
    starts = _bucket_edges(triples, num_entities, edges)
    _sort_buckets(edges, starts)
    graph = _allocate_csr_graph(num_entities, len(edges), len(edges))
    group_count = _group_edges(edges, starts, np.empty(len(edges), np.int32), graph)
    return graph._replace(
        group_relations=graph.group_relations[:group_count], indptr=graph.indptr[: group_count + 1]
    )


def merge_csr_graphs(low: CsrGraph, high: CsrGraph) -> CsrGraph:
    """Return the union of two graphs. Every relation id of `high` must exceed those of `low`."""
    group_count = len(low.group_relations) + len(high.group_relations)
    edge_count = len(low.reverse_groups) + len(high.reverse_groups)
    graph = _allocate_csr_graph(len(low.group_indptr) - 1, group_count, edge_count)
    np.add(low.group_indptr, high.group_indptr, out=graph.group_indptr)
    _copy_groups(low, high.group_indptr[:-1], high.indptr, graph)
    _copy_groups(high, low.group_indptr[1:], low.indptr, graph)
    graph.indptr[-1] = edge_count
    return graph


def _allocate_csr_graph(num_entities: int, group_count: int, edge_count: int) -> CsrGraph:
    """Allocate the arrays with NumPy, which requests huge pages, whereas Numba does not."""
    sizes = num_entities + 1, group_count, group_count + 1, edge_count, edge_count
    return CsrGraph(*(np.zeros(size, np.int32) for size in sizes))


@kernel
def _bucket_edges(triples: np.ndarray, num_entities: int, edges: np.ndarray) -> np.ndarray:
    """Fill `edges`, bucketed by source entity, and return the offset of each entity's bucket."""
    starts = np.zeros(num_entities + 1, np.int32)
    for edge in range(len(edges)):
        starts[unsigned_index(triples[edge >> 1, 2 * (edge & 1)])] += 1
    for entity in range(num_entities):
        starts[entity + 1] += starts[entity]
    for edge in range(len(edges) - 1, -1, -1):
        row, direction = edge >> 1, edge & 1
        source, neighbor = triples[row, 2 * direction], triples[row, 2 - 2 * direction]
        relation = triples[row, 1] ^ direction
        edge_hash = np.int64(
            hash_triple(source, relation, neighbor) >> np.uint64(64 - EDGE_HASH_BITS)
        )
        starts[unsigned_index(source)] -= 1
        position = unsigned_index(starts[unsigned_index(source)])
        edges[position, SORT_KEY] = relation << EDGE_HASH_BITS | edge_hash
        edges[position, PAYLOAD] = np.int64(neighbor) << 32 | edge
    return starts


@kernel
def _sort_buckets(edges: np.ndarray, starts: np.ndarray) -> None:
    """Sort each bucket by Shell sort, which is in-place and suits the mostly short buckets."""
    for bucket in range(len(starts) - 1):
        start, stop, gap = starts[bucket], starts[bucket + 1], 1
        while 8 * gap < stop - start:
            gap = 3 * gap + 1
        while gap:
            for position in range(start + gap, stop):
                key = edges[unsigned_index(position), SORT_KEY]
                payload = edges[unsigned_index(position), PAYLOAD]
                slot = position
                while slot - gap >= start and edges[unsigned_index(slot - gap), SORT_KEY] > key:
                    for column in (SORT_KEY, PAYLOAD):
                        edges[unsigned_index(slot), column] = edges[
                            unsigned_index(slot - gap), column
                        ]
                    slot -= gap
                edges[unsigned_index(slot), SORT_KEY] = key
                edges[unsigned_index(slot), PAYLOAD] = payload
            gap //= 3


@kernel
def _group_edges(
    edges: np.ndarray, starts: np.ndarray, edge_groups: np.ndarray, graph: CsrGraph
) -> int:
    """Fill `graph` and return its group count. `edge_groups` is a scratch buffer, (edges,)."""
    group_indptr, group_relations, indptr, indices, reverse_groups = graph
    group_count = 0
    for entity in range(len(starts) - 1):
        previous_relation = -1
        for position in range(starts[entity], starts[entity + 1]):
            # Branchless: an entry that starts no group is overwritten by the next one that does.
            relation = edges[unsigned_index(position), SORT_KEY] >> EDGE_HASH_BITS
            group_relations[unsigned_index(group_count)] = relation
            indptr[unsigned_index(group_count)] = position
            group_count, previous_relation = group_count + (relation != previous_relation), relation
            # Until the last loop, `reverse_groups` holds each edge's own group.
            reverse_groups[unsigned_index(position)] = group_count - 1
        group_indptr[entity + 1] = group_count
    indptr[group_count] = len(edges)
    for position in range(len(edges)):
        edge_groups[unsigned_index(edges[position, PAYLOAD] & 0xFFFFFFFF)] = reverse_groups[
            position
        ]
    for position in range(len(edges)):
        payload = edges[position, PAYLOAD]
        indices[position] = payload >> 32
        reverse_groups[position] = edge_groups[unsigned_index(payload & 0xFFFFFFFF ^ 1)]
    return group_count


@kernel
def _copy_groups(
    source: CsrGraph, group_offsets: np.ndarray, other_indptr: np.ndarray, merged: CsrGraph
) -> None:
    """Copy the groups of `source` into `merged`.

    `group_offsets[entity]` is the number of the other graph's groups that precede the groups of
    `entity` in `source`. `other_indptr` is the other graph's `indptr`.
    """
    for entity in range(len(group_offsets)):
        edge_offset = other_indptr[group_offsets[entity]]
        start, stop = source.group_indptr[entity], source.group_indptr[entity + 1]
        for group in range(start, stop):
            merged.group_relations[unsigned_index(group + group_offsets[entity])] = (
                source.group_relations[unsigned_index(group)]
            )
            merged.indptr[unsigned_index(group + group_offsets[entity])] = (
                source.indptr[unsigned_index(group)] + edge_offset
            )
        for edge in range(source.indptr[start], source.indptr[stop]):
            neighbor = source.indices[unsigned_index(edge)]
            merged.indices[unsigned_index(edge + edge_offset)] = neighbor
            merged.reverse_groups[unsigned_index(edge + edge_offset)] = (
                source.reverse_groups[unsigned_index(edge)]
                + group_offsets[unsigned_index(neighbor)]
            )
