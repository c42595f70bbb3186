"""Neighborhood features of a candidate for the query (h, r, ?).

- Links: whether a triple already connects h and the candidate.
- Similar heads: entities that share an edge with h vote for their answers of r.
- Similar answers: whether the candidate shares edges with the known answers of (h, r).

The *co-neighbors* of an edge (relation, neighbor) are all entities that have this edge. The fused
kernel computes all three feature groups.
"""

import numpy as np

from cabkgc_hf.features.base import FeatureExtractor, apply_log_scale
from cabkgc_hf.features.buffers import (
    KernelBuffers,
    insert_top_value,
    lookup_edge_range,
    mark_reached,
    reset_top_k_list,
)
from cabkgc_hf.features.schema import FeatureGroup
from cabkgc_hf.graph.csr import (
    CsrGraph,
    find_edge_range,
    get_edge_relation,
    get_entity_edge_range,
    sample_edges_round_robin,
)
from cabkgc_hf.graph.triples import invert_relation
from cabkgc_hf.runtime.kernels import inline, kernel, kernel_helper, unsigned_index
from cabkgc_hf.runtime.top_k import insert_top_k

# The number of triples of other relations between the head and the candidate; whether the reverse
# triple exists; and whether the candidate is the head.
LINK_FEATURES = FeatureGroup(
    "link", ("any", "inverse", "self"), apply_log_scale, {"path": ("any", "inverse")}
)
LINK_ANY, LINK_INVERSE, LINK_SELF = LINK_FEATURES.get_indices("any", "inverse", "self")


MAX_CO_NEIGHBORS_PER_EDGE = 200
MAX_VOTES_PER_EDGE = 300
MAX_VOTES_PER_HEAD = 500

_SIMILAR_HEAD_FEATURE_NAMES = (
    *("best", "second", "sum"),  # per edge of h: fraction of co-neighbors with this answer
    *("vote", "nearest", "voters"),  # over the most similar heads that have this answer
)
SIMILAR_HEAD_FEATURES = FeatureGroup(
    "heads", _SIMILAR_HEAD_FEATURE_NAMES, apply_log_scale, {"heads": _SIMILAR_HEAD_FEATURE_NAMES}
)
HEADS_BEST, HEADS_SUM, HEADS_VOTE, HEADS_NEAREST, HEADS_VOTERS = SIMILAR_HEAD_FEATURES.get_indices(
    "best", "sum", "vote", "nearest", "voters"
)


MAX_COMPARED_ANSWERS = 400
MAX_ANSWER_EDGES = 40_000  # in total, over the compared answers
MAX_CANDIDATE_EDGES = 200

_SIMILAR_ANSWER_FEATURE_NAMES = (
    *("best", "second", "sum", "mean"),  # per edge: fraction of co-neighbors that are answers
    *("overlap", "shared"),  # shared edges: weighted by rarity, and as a fraction of all edges
)
SIMILAR_ANSWER_FEATURES = FeatureGroup(
    "answers",
    _SIMILAR_ANSWER_FEATURE_NAMES,
    apply_log_scale,
    {"answers": _SIMILAR_ANSWER_FEATURE_NAMES},
)
ANSWERS_BEST, ANSWERS_SUM, ANSWERS_MEAN, ANSWERS_OVERLAP, ANSWERS_SHARED = (
    SIMILAR_ANSWER_FEATURES.get_indices("best", "sum", "mean", "overlap", "shared")
)


class LinkExtractor(FeatureExtractor):
    """Features of the existing links between the head and the candidate."""

    name, feature_groups = "links", (LINK_FEATURES,)


@kernel_helper
def mark_neighbors(
    graph: CsrGraph, head: int, relation: int, increment: int, buffers: KernelBuffers
) -> None:
    """Update `buffers.is_known` and `buffers.link_counts` for the neighbors of `head`.

    Triples of `relation` do not count as links, so a known answer looks like a missing one. An
    `increment` of 1 sets the marks, and -1 clears them.
    """
    for group in range(graph.group_indptr[head], graph.group_indptr[head + 1]):
        for edge in range(graph.indptr[group], graph.indptr[group + 1]):
            if graph.group_relations[group] == relation:
                buffers.is_known[graph.indices[edge]] = increment > 0
            else:
                buffers.link_counts[graph.indices[edge]] += increment


@kernel_helper
def write_link_features(
    graph: CsrGraph,
    head: int,
    relation: int,
    candidates: np.ndarray,
    buffers: KernelBuffers,
    features: np.ndarray,
    offset: int,
) -> None:
    """Write the link features of one query. `mark_neighbors` must have run first.

    Args:
        graph: The index of the triples.
        head: The query's entity.
        relation: The query's directed relation.
        candidates: Shape (candidates,), padded with -1.
        buffers: The calling thread's buffers.
        features: The output, of shape (candidates, features).
        offset: The first column of `LINK_FEATURES`.
    """
    start, stop = find_edge_range(graph, head, invert_relation(relation))
    for edge in range(start, stop):
        buffers.is_selected[graph.indices[edge]] = True
    for row, entity in enumerate(candidates):
        if entity >= 0:
            features[row, offset + LINK_ANY] = buffers.link_counts[entity]
            features[row, offset + LINK_INVERSE] = buffers.is_selected[entity]
            features[row, offset + LINK_SELF] = entity == head
    for edge in range(start, stop):
        buffers.is_selected[graph.indices[edge]] = False


class SimilarHeadExtractor(FeatureExtractor):
    """Features from the answers of entities that share an edge with the head."""

    name, feature_groups = "similar_heads", (SIMILAR_HEAD_FEATURES,)


@inline
def _collect_eligible_co_neighbors(
    graph: CsrGraph,
    group_table: np.ndarray,
    edge: int,
    head: int,
    relation: int,
    eligible: np.ndarray,
    ranges: np.ndarray,
) -> int:
    """Collect the co-neighbors of `edge` other than `head` that have an answer of `relation`.

    They are written to `eligible`, and the edge ranges of their answers to `ranges`. Their number
    is returned.
    """
    group, count = graph.reverse_groups[edge], 0
    start, stop = graph.indptr[group], graph.indptr[group + 1]
    # The loop is branch-free, so that its memory accesses overlap.
    for i in range(start, min(stop, start + MAX_CO_NEIGHBORS_PER_EDGE)):
        co_neighbor = graph.indices[unsigned_index(i)]
        low, high = lookup_edge_range(graph, group_table, co_neighbor, relation)
        eligible[unsigned_index(count)] = co_neighbor
        ranges[unsigned_index(count), 0], ranges[unsigned_index(count), 1] = low, high
        count += (low < high) & (co_neighbor != head)
    return count


@kernel
def find_similar_heads(
    graph: CsrGraph, group_table: np.ndarray, edges: np.ndarray, head: int, relation: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the entities that share each of the `edges` of `head` and have an answer of `relation`.

    Returns:
        Their number for each edge, of shape (edges,), and the entities in the order of the edges.
    """
    counts, stop = np.empty(len(edges), np.int64), 0
    similar_heads = np.empty(len(edges) * MAX_CO_NEIGHBORS_PER_EDGE, np.int32)
    ranges = np.empty((MAX_CO_NEIGHBORS_PER_EDGE, 2), np.int32)
    for i, edge in enumerate(edges):
        counts[i] = _collect_eligible_co_neighbors(
            graph, group_table, edge, head, relation, similar_heads[stop:], ranges
        )
        stop += counts[i]
    return counts, similar_heads[:stop]


@kernel_helper
def accumulate_similar_head_features(
    graph: CsrGraph,
    group_table: np.ndarray,
    max_edges: int,
    nearest_head_count: int,
    pseudocount: float,
    head: int,
    relation: int,
    buffers: KernelBuffers,
    offset: int,
) -> None:
    """Accumulate the similar-head features of one query in `buffers.features`.

    First each edge of the head acts as a separate rule. Then the heads that are most similar
    overall vote for their answers.

    Args:
        graph: The index of the triples and the text k-NN edges.
        group_table: The result of `build_group_table` for `graph`.
        max_edges: The maximum number of the head's edges to use.
        nearest_head_count: The number of most similar heads that vote.
        pseudocount: Added to an edge's number of voters, and to a similar head's degree.
        head: The query's entity.
        relation: The query's directed relation.
        buffers: The calling thread's buffers.
        offset: The first column of `SIMILAR_HEAD_FEATURES`.
    """
    features = buffers.features
    similarities = buffers.similarities
    vote_counts = buffers.counters
    ranges = buffers.edge_ranges
    similar_heads = buffers.queues[0]
    voted = buffers.queues[1]
    eligible = buffers.queues[2]
    num_similar = 0
    indptr, indices = graph.indptr, graph.indices
    edges = buffers.list_items[0, :max_edges]
    for edge in edges[: sample_edges_round_robin(graph, head, -1, edges)]:
        start, stop = indptr[graph.reverse_groups[edge]], indptr[graph.reverse_groups[edge] + 1]
        weight, num_voters, num_votes, num_voted = 1 / np.sqrt(stop - start), 0, 0, 0
        num_eligible = _collect_eligible_co_neighbors(
            graph, group_table, edge, head, relation, eligible, ranges
        )
        for i in range(num_eligible):
            similar_head = unsigned_index(eligible[i])
            similar_heads[unsigned_index(num_similar)] = similar_head
            num_similar += similarities[similar_head] == 0
            similarities[similar_head] += weight
        for i in range(num_eligible):
            low, high = ranges[i, 0], ranges[i, 1]
            if num_votes >= MAX_VOTES_PER_EDGE:
                break
            if high - low < MAX_VOTES_PER_EDGE:
                num_voters, num_votes = num_voters + 1, num_votes + high - low
                for answer_edge in range(low, high):
                    voted_answer = unsigned_index(indices[unsigned_index(answer_edge)])
                    voted[unsigned_index(num_voted)] = voted_answer
                    num_voted += vote_counts[voted_answer] == 0
                    vote_counts[voted_answer] += 1
        # A known triple must not support itself.
        excluded_answer = indices[edge] if get_edge_relation(graph, edge) == relation else -1
        for i in range(num_voted):
            answer = unsigned_index(voted[i])
            if answer != excluded_answer:
                mark_reached(buffers.is_reached, buffers.reached, answer)
                fraction = vote_counts[answer] / (num_voters + pseudocount)
                insert_top_value(features, answer, offset + HEADS_BEST, 2, fraction)
                features[answer, offset + HEADS_SUM] += fraction
            vote_counts[answer] = 0

    nearest, weights = reset_top_k_list(buffers, 0, nearest_head_count)
    for i in range(num_similar):
        other_head = unsigned_index(similar_heads[i])
        # Most heads would miss the top k even with degree 1, which saves the degree lookup.
        if similarities[other_head] ** 2 >= weights[-1] * (1 + pseudocount):
            low, high = get_entity_edge_range(graph, other_head)
            insert_top_k(
                nearest,
                weights,
                similar_heads[i],
                similarities[other_head] ** 2 / (high - low + pseudocount),
            )
        similarities[other_head] = 0
    total_weight = weights.sum()
    for i in range(nearest_head_count):
        if nearest[i] < 0:
            break
        weight = weights[i]
        low, high = lookup_edge_range(graph, group_table, nearest[i], relation)
        fraction = weight / total_weight
        for answer_edge in range(low, min(high, low + MAX_VOTES_PER_HEAD)):
            answer = unsigned_index(indices[unsigned_index(answer_edge)])
            mark_reached(buffers.is_reached, buffers.reached, answer)
            features[answer, offset + HEADS_VOTE] += fraction
            features[answer, offset + HEADS_NEAREST] = max(
                features[answer, offset + HEADS_NEAREST], weight
            )
            features[answer, offset + HEADS_VOTERS] += 1


class SimilarAnswerExtractor(FeatureExtractor):
    """Features from the edges that a candidate shares with the known answers."""

    name, feature_groups = "similar_answers", (SIMILAR_ANSWER_FEATURES,)


@inline
def _sample_strided_edges(graph: CsrGraph, entity: int, max_edges: int) -> range:
    start, stop = get_entity_edge_range(graph, entity)
    return range(start, stop, (stop - start) // max_edges + 1)


@kernel_helper
def _update_group_counts(
    graph: CsrGraph, answers: np.ndarray, max_edges: int, increment: int, group_counts: np.ndarray
) -> None:
    for answer in answers:
        for edge in _sample_strided_edges(graph, answer, max_edges):
            group_counts[unsigned_index(graph.reverse_groups[unsigned_index(edge)])] += increment


@kernel_helper
def write_similar_answer_features(
    graph: CsrGraph,
    pseudocount: float,
    head: int,
    relation: int,
    candidates: np.ndarray,
    buffers: KernelBuffers,
    features: np.ndarray,
    offset: int,
) -> None:
    """Write the similar-answer features of one query.

    The confidence of a candidate's edge is the fraction of its co-neighbors that are known answers.

    Args:
        graph: The index of the triples and the text k-NN edges.
        pseudocount: Added to an edge's number of co-neighbors.
        head: The query's entity.
        relation: The query's directed relation.
        candidates: Shape (candidates,), padded with -1.
        buffers: The calling thread's buffers.
        features: The output, of shape (candidates, features).
        offset: The first column of `SIMILAR_ANSWER_FEATURES`.
    """
    start, stop = find_edge_range(graph, head, relation)
    if start == stop:
        return
    answers = graph.indices[start : min(stop, start + MAX_COMPARED_ANSWERS)]
    group_counts = buffers.counters
    max_edges, scale = MAX_ANSWER_EDGES // len(answers), (stop - start) / len(answers)
    _update_group_counts(graph, answers, max_edges, 1, group_counts)
    for row, candidate in enumerate(candidates):
        if candidate < 0:
            continue
        # A known answer is compared only with the other answers, and not through the query's
        # triple.
        excluded_answers, excluded_group_start = answers[:0], -1
        if buffers.is_known[candidate]:
            excluded_group_start = start
            for i in range(len(answers)):
                if answers[i] == candidate:
                    excluded_answers = answers[i : i + 1]
            _update_group_counts(graph, excluded_answers, max_edges, -1, group_counts)
        edges = _sample_strided_edges(graph, candidate, MAX_CANDIDATE_EDGES)
        other_answer_count = len(answers) - len(excluded_answers)
        for edge in edges:
            group = unsigned_index(graph.reverse_groups[unsigned_index(edge)])
            shared_count = group_counts[group]
            if shared_count and graph.indptr[group] != excluded_group_start:
                co_neighbor_count = graph.indptr[group + 1] - graph.indptr[group]
                confidence = min(shared_count * scale, co_neighbor_count) / (
                    co_neighbor_count + pseudocount
                )
                insert_top_value(features, row, offset + ANSWERS_BEST, 2, confidence)
                features[row, offset + ANSWERS_SUM] += confidence
                features[row, offset + ANSWERS_OVERLAP] += shared_count / (
                    other_answer_count * np.sqrt(co_neighbor_count)
                )
                features[row, offset + ANSWERS_SHARED] += 1
        features[row, offset + ANSWERS_SHARED] /= max(len(edges), 1)
        features[row, offset + ANSWERS_MEAN] = features[row, offset + ANSWERS_SUM] / max(
            len(edges), 1
        )
        if len(excluded_answers):
            _update_group_counts(graph, excluded_answers, max_edges, 1, group_counts)
    _update_group_counts(graph, answers, max_edges, -1, group_counts)
