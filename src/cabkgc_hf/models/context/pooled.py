"""Fixed-size samples of entity ids that the default retrievers pool into vectors.

`PooledContextBuilder` samples H_c and R_c for the context encoder. `collect_neighbor_answers`
samples known answers for the text bi-encoder.
"""

import numpy as np

from cabkgc_hf.features.base import FeatureGraph
from cabkgc_hf.features.text.knn_edges import TEXT_EDGE_WEIGHTS
from cabkgc_hf.graph.csr import (
    CsrGraph,
    find_edge_range,
    get_edge_relation,
    sample_edges_round_robin,
)
from cabkgc_hf.graph.triples import hash_triple, invert_relation
from cabkgc_hf.models.context.settings import ContextSettings
from cabkgc_hf.runtime.kernels import kernel
from cabkgc_hf.runtime.top_k import insert_top_k

MAX_HEAD_ANSWERS, MAX_ANSWERS_PER_NEIGHBOR, MAX_NEIGHBORS_PER_EDGE_TYPE = 16, 4, 12
MAX_POOLED_ANSWERS = 64


def collect_neighbor_answers(graph: FeatureGraph, queries: np.ndarray) -> dict[str, np.ndarray]:
    """Sample the known answers of each query and of its head's text k-NN neighbors.

    Args:
        graph: The triples and the text k-NN edges.
        queries: (queries, 2 or more), rows that start with the head and the directed relation.

    Returns:
        The fields `answers_nearby` and `answer_weights` of `RetrieverInputs`, each (queries, 2,
        MAX_POOLED_ANSWERS).
    """
    answers = np.full((len(queries), 2, MAX_POOLED_ANSWERS), -1)
    weights = np.ones(answers.shape, np.float32)
    queries = np.ascontiguousarray(queries[:, :2])
    answers[:, 0, :MAX_HEAD_ANSWERS] = graph.triples.sample_answers(queries, MAX_HEAD_ANSWERS)
    graph_arguments = graph.triples, graph.with_text_edges, graph.num_relations
    _fill_text_neighbor_answers(
        *graph_arguments, np.array(TEXT_EDGE_WEIGHTS), queries, answers, weights
    )
    return {"answers_nearby": answers, "answer_weights": weights}


@kernel
def _fill_text_neighbor_answers(
    triples: CsrGraph,
    with_knn_edges: CsrGraph,
    num_relations: int,
    edge_type_weights: np.ndarray,
    queries: np.ndarray,
    answers: np.ndarray,
    weights: np.ndarray,
) -> None:
    for i in range(len(queries)):
        head, relation, answer_count = queries[i, 0], queries[i, 1], 0
        # Iterate backward: k-NN edges are stored after the triples, with the most similar edge
        # types last.
        for group in range(
            with_knn_edges.group_indptr[head + 1] - 1, with_knn_edges.group_indptr[head] - 1, -1
        ):
            edge_type = with_knn_edges.group_relations[group] - num_relations
            start = with_knn_edges.indptr[group]
            if edge_type < 0:
                break
            neighbor_count = min(
                with_knn_edges.indptr[group + 1] - start, MAX_NEIGHBORS_PER_EDGE_TYPE
            )
            for knn_edge in range(
                start, start + neighbor_count * (edge_type_weights[edge_type] > 0)
            ):
                edge_start, edge_end = find_edge_range(
                    triples, with_knn_edges.indices[knn_edge], relation
                )
                sample_size = min(
                    edge_end - edge_start,
                    MAX_ANSWERS_PER_NEIGHBOR,
                    MAX_POOLED_ANSWERS - answer_count,
                )
                for edge in range(edge_start, edge_start + sample_size):
                    answers[i, 1, answer_count] = triples.indices[edge]
                    weights[i, 1, answer_count] = edge_type_weights[edge_type] / np.sqrt(
                        sample_size
                    )
                    answer_count += 1


class PooledContextBuilder:
    """Samples H_c and R_c. Neither contains a triple that answers (h, r), so no target leaks."""

    def __init__(self, graph: CsrGraph, num_relations: int, settings: ContextSettings) -> None:
        self.graph = graph
        self.head_edge_count = settings.head_context_size * settings.head_context
        self.relation_triple_count = settings.relation_context_size * settings.relation_context
        # For each relation, one triple for each of a few heads. The extra sample replaces a triple
        # whose head is the query's.
        self.samples = np.full((num_relations, self.relation_triple_count + 1, 2), -1)
        _sample_relation_triples(graph, self.samples)

    def __call__(self, queries: np.ndarray) -> dict[str, np.ndarray]:
        """Build the contexts for rows of (head, directed relation).

        Returns:
            `head_context`, (queries, edges, 2) pairs of relation and neighbor, and
            `relation_context`, (queries, n) entity ids. Both are padded with -1.
        """
        samples = self.samples[queries[:, 1]]
        is_query_head = samples[:, :-1, :1] == queries[:, None, :1]
        entity_pairs = np.where(is_query_head, samples[:, -1:], samples[:, :-1])
        head_context = np.full((len(queries), self.head_edge_count, 2), -1)
        _fill_head_context(self.graph, np.ascontiguousarray(queries[:, :2]), head_context)
        return {
            "head_context": head_context,
            "relation_context": entity_pairs.reshape(len(queries), -1),
        }


@kernel
def _sample_relation_triples(graph: CsrGraph, samples: np.ndarray) -> None:
    """Sample the heads with the highest hashes: a random choice in one sequential pass."""
    heads, hashes = np.full(samples.shape[:2], -1), np.zeros(samples.shape[:2], np.uint64)
    for head in range(len(graph.group_indptr) - 1):
        for group in range(graph.group_indptr[head], graph.group_indptr[head + 1]):
            relation = graph.group_relations[group]
            key = hash_triple(head, relation, 0)
            if key > hashes[relation, -1]:
                insert_top_k(heads[relation], hashes[relation], head, key)  # type: ignore[arg-type]
    for relation in range(len(samples)):
        for position, head in enumerate(heads[relation]):
            if head >= 0:
                samples[relation, position, 0] = head
                samples[relation, position, 1] = graph.indices[
                    find_edge_range(graph, head, relation)[0]
                ]


@kernel
def _fill_head_context(graph: CsrGraph, queries: np.ndarray, context: np.ndarray) -> None:
    edges = np.empty(context.shape[1], np.int64)
    for i in range(len(queries)):
        head, relation = queries[i, 0], queries[i, 1]
        for position in range(sample_edges_round_robin(graph, head, relation, edges)):
            edge_type = get_edge_relation(graph, edges[position])
            neighbor = graph.indices[edges[position]]
            # A self-loop is its own inverse.
            if neighbor != head or edge_type != invert_relation(relation):
                context[i, position, 0], context[i, position, 1] = edge_type, neighbor
