"""The triples that support a candidate's graph features, recovered for use in explanations.

The kernels keep only aggregates. This module calls their enumeration, rule lookup and co-neighbor
search for one query, and keeps the individual paths and shared edges.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from cabkgc_hf.features.base import FeatureGraph
from cabkgc_hf.features.extraction import FeaturePipeline
from cabkgc_hf.features.neighborhood import find_similar_heads
from cabkgc_hf.features.paths.enumeration import (
    PATH_END,
    PATH_LENGTH,
    PATH_PARENT,
    PATH_SIGNATURE,
    PATH_TEXT_EDGES,
    PATH_TYPE,
    allocate_path_buffer,
    compute_path_types,
    enumerate_paths,
)
from cabkgc_hf.features.paths.extractor import compute_path_confidences
from cabkgc_hf.features.paths.instances import RuleRecord
from cabkgc_hf.graph.csr import sample_edges_round_robin
from cabkgc_hf.graph.triples import (
    EncodedTriple,
    expand_ranges,
    invert_relation,
    to_forward_relation,
)

MAX_SUPPORTS_PER_GROUP = 3  # for each explanation type
# A longer path has more alternatives, so its individual triples matter less. A text edge is
# discounted once more.
HOP_DISCOUNT = 0.7
# An entity above this degree connects many unrelated entities, so its support is discounted.
HUB_DEGREE_THRESHOLD, HUB_DISCOUNT_EXPONENT = 20, 0.25
MIN_STRONG_HITS, MIN_STRONG_INSTANCES = 3, 5
# Tiers: triples that meet both minimums, triples that do not, and supports with a text k-NN edge.
STRONG_TIER, WEAK_TIER, TEXT_TIER = range(3)


class ConnectingPaths(NamedTuple):
    """Paths between two entities.

    Attributes:
        sources: Shape (paths, hops), padded with -1. The entity that each edge starts at.
        relations: Shape (paths, hops), padded with -1. The directed relation of each edge.
        path_types: Shape (paths,). The `PATH_TYPE` of each path.
    """

    sources: np.ndarray
    relations: np.ndarray
    path_types: np.ndarray


class ConnectingPathFinder:
    """Finds the paths from `head` to other entities.

    It covers the paths that feature extraction enumerates, and all two-hop paths of triples, which
    the budgeted enumeration may miss at a hub.
    """

    def __init__(self, graph: FeatureGraph, head: int) -> None:
        self._triples, self._head, self._hops = graph.triples, head, max(graph.hops, 2)
        self._paths = allocate_path_buffer(graph.hops, graph.path_budget)
        path_count = enumerate_paths(graph.with_text_edges, head, graph.num_relations, self._paths)
        self._rows = self._paths.rows[:path_count]
        neighbors, relations = graph.triples.get_edges(head)
        order = np.argsort(neighbors, kind="stable")
        self._head_edges = neighbors[order], relations[order]

    def find_paths_to(self, end: int) -> ConnectingPaths:
        """Return one path to the entity `end` for each relation sequence."""
        parts = self._find_enumerated_paths(end), self._find_two_hop_paths(end)
        return ConnectingPaths(*map(np.concatenate, zip(*parts, strict=True)))

    def _find_enumerated_paths(self, end: int) -> ConnectingPaths:
        """Return each relation sequence's most probable path, except two-hop paths of triples."""
        rows = self._rows
        paths = 1 + np.flatnonzero(rows[1:, PATH_END] == end)
        paths = paths[(rows[paths, PATH_LENGTH] != 2) | (rows[paths, PATH_TEXT_EDGES] > 0)]
        paths = paths[np.argsort(-self._paths.probabilities[paths], kind="stable")]
        paths = paths[np.unique(rows[paths, PATH_SIGNATURE], return_index=True)[1]]
        sources, relations = np.full((2, len(paths), self._hops), -1)
        prefixes = paths.copy()
        while len(pending := np.flatnonzero(prefixes)):
            children = prefixes[pending]
            steps, prefixes[pending] = rows[children, PATH_LENGTH] - 1, rows[children, PATH_PARENT]
            sources[pending, steps] = rows[prefixes[pending], PATH_END]
            relations[pending, steps] = self._paths.last_relation[children]
        return ConnectingPaths(sources, relations, rows[paths, PATH_TYPE])

    def _find_two_hop_paths(self, end: int) -> ConnectingPaths:
        """Return, for each pair of relations, the path through the lowest-degree intermediate."""
        triples, head = self._triples, self._head
        neighbors, head_relations = self._head_edges
        intermediates, end_relations = triples.get_edges(end)
        low, high = (np.searchsorted(neighbors, intermediates, side) for side in ("left", "right"))
        is_simple = (intermediates != head) & (intermediates != end) & (end != head)
        end_edges, head_edges = expand_ranges(low, (high - low) * is_simple)
        order = np.argsort(triples.gather_degrees(intermediates[end_edges]), kind="stable")
        keys = head_relations[head_edges].astype(np.int64) << 32 | end_relations[end_edges]
        selected = order[np.unique(keys[order], return_index=True)[1]]
        sources, relations = np.full((2, len(selected), self._hops), -1)
        sources[:, 0], sources[:, 1] = head, intermediates[end_edges[selected]]
        relations[:, 0] = head_relations[head_edges[selected]]
        relations[:, 1] = invert_relation(end_relations[end_edges[selected]])
        fan_outs = triples.find_answer_ranges(np.stack([sources[:, 1], relations[:, 1]], 1))[1]
        path_types = compute_path_types(relations[:, :2].copy(), fan_outs)
        return ConnectingPaths(sources, relations, path_types)


@dataclass
class Support:
    """A path or a shared edge that supports a candidate.

    Attributes:
        explanation_type: A key of `FeatureGroup.explained_features`.
        edges: A path's edges. For a similar entity: the shared edge of the explained entity, the
            same edge of the similar entity, and the similar entity's answer.
        score: The smoothed confidence, discounted for length, hubs and text edges.
        uses_text_edges: Whether one of `edges` is a text k-NN edge.
        count_instances: Computes `record`.
        is_direct: Whether it is a path of one or two triples of other relations.
        conditional_confidence: The confidence that the model estimates for a path, given its
            fan-out and `is_linked`.
        is_linked: Whether a triple that is not this path links its ends, under another relation.
    """

    explanation_type: str
    edges: list[EncodedTriple]
    score: float
    uses_text_edges: bool
    count_instances: Callable[[], RuleRecord]
    is_direct: bool = False
    conditional_confidence: float = 0.0
    is_linked: bool = False

    @cached_property
    def record(self) -> RuleRecord:
        """How often this pattern holds. It is counted on first use, which traverses the graph."""
        return self.count_instances()

    @property
    def hit_rate(self) -> float:
        """The confidence of `record`, or the conditional one if that is higher."""
        return max(self.record.confidence, self.conditional_confidence)

    @property
    def tier(self) -> int:
        """`STRONG_TIER`, `WEAK_TIER` or `TEXT_TIER`."""
        if self.uses_text_edges:
            return TEXT_TIER
        return STRONG_TIER if _is_strong(self.record.hits, self.record.instances) else WEAK_TIER


class SupportFinder:
    """Finds the supports of candidates for the query (head, relation, ?).

    Text k-NN edges count as edges, as they do in feature extraction.
    """

    def __init__(self, pipeline: FeaturePipeline, head: int, relation: int) -> None:
        self._graph, self._kernel_inputs = pipeline.graph, pipeline.kernel_inputs
        self._head, self._relation = head, relation
        self._path_finder = ConnectingPathFinder(pipeline.graph, head)

    def __call__(self, answer: int) -> list[Support]:
        """Return the top supports of `answer` for each explanation type."""
        return [
            *self._find_path_supports(answer),
            *self._find_shared_edge_supports("heads", self._head, self._relation, answer),
            *self._find_shared_edge_supports(
                "answers", answer, invert_relation(self._relation), self._head
            ),
        ]

    def _find_path_supports(self, answer: int) -> list[Support]:
        """Return the best paths with and without text edges, and the best direct path."""
        graph, relation = self._graph, self._relation
        sources, relations, path_types = self._path_finder.find_paths_to(answer)
        if not len(path_types):
            return []
        is_linked = bool(set(graph.triples.find_linking_relations(self._head, answer)) - {relation})
        confidences = compute_path_confidences(
            self._kernel_inputs.rules,
            path_types,
            relation,
            is_linked,
            graph.settings.rule_pseudocount,
        )
        hop_counts = (relations >= 0).sum(1)
        text_hop_counts = (relations >= graph.num_relations).sum(1)
        scores = confidences * HOP_DISCOUNT ** (hop_counts + text_hop_counts)
        scores *= np.where(sources >= 0, self._compute_hub_discount(sources), 1)[:, 1:].prod(1)
        uses_text_edges = text_hop_counts > 0
        is_direct = (hop_counts <= 2) & ~uses_text_edges
        is_direct &= (to_forward_relation(relations) != to_forward_relation(relation)).all(1)
        selected = {
            *_select_top_supports(scores, ~uses_text_edges, uses_text_edges),
            *_select_top_supports(scores, is_direct)[:1],
        }
        supports = []
        for i in sorted(selected):
            path = tuple(relations[i, : hop_counts[i]].tolist())
            entities = [*sources[i, : hop_counts[i]].tolist(), answer]
            edges = list(zip(entities, path, entities[1:], strict=False))
            count_instances = partial(graph.rule_counter.get_record, relation, path)
            supports.append(
                Support(
                    "path",
                    edges,
                    scores[i],
                    uses_text_edges[i],
                    count_instances,
                    is_direct[i],
                    confidences[i],
                    is_linked and (len(path) > 1 or uses_text_edges[i]),
                )
            )
        return supports

    def _find_shared_edge_supports(
        self, explanation_type: str, entity: int, relation: int, end: int
    ) -> list[Support]:
        """Score each edge of `entity` by how many of its co-neighbors have (relation, end)."""
        graph = self._graph.with_text_edges
        edges = np.empty(self._graph.max_sampled_edges, np.int64)
        edges = edges[: sample_edges_round_robin(graph, entity, -1, edges)]
        relations = invert_relation(graph.group_relations[graph.reverse_groups[edges]])
        neighbors = graph.indices[edges]
        instances, co_neighbors = find_similar_heads(
            graph, self._kernel_inputs.group_table, edges, entity, relation
        )
        edge_indices = np.repeat(np.arange(len(edges)), instances)
        queries = np.stack([co_neighbors, np.full_like(co_neighbors, relation)], 1)
        is_hit = graph.has_answers(queries, np.array([[end]]))[:, 0]
        hits = np.bincount(edge_indices[is_hit], minlength=len(edges))
        hits[(relations == relation) & (neighbors == end)] = 0  # a triple must not support itself
        is_text_edge, is_strong = (
            relations >= self._graph.num_relations,
            _is_strong(hits, instances),
        )
        scores = hits / (instances + self._graph.settings.similarity_pseudocount)
        scores *= self._compute_hub_discount(neighbors)
        scores[is_text_edge] *= HOP_DISCOUNT
        tier_masks = is_strong & ~is_text_edge, ~is_strong & ~is_text_edge, is_text_edge
        supports = []
        for i in _select_top_supports(scores, *tier_masks):
            co_neighbor = int(co_neighbors[is_hit & (edge_indices == i)][0])
            shared_edge = int(relations[i]), int(neighbors[i])
            cited_edges = [
                (entity, *shared_edge),
                (co_neighbor, *shared_edge),
                (co_neighbor, relation, end),
            ]
            count_instances = partial(RuleRecord, int(hits[i]), int(instances[i]))
            supports.append(
                Support(explanation_type, cited_edges, scores[i], is_text_edge[i], count_instances)
            )
        return supports

    def _compute_hub_discount(self, entities: np.ndarray) -> np.ndarray:
        degrees = self._graph.triples.gather_degrees(entities)
        discount_base = HUB_DEGREE_THRESHOLD / degrees.clip(min=HUB_DEGREE_THRESHOLD)
        return discount_base**HUB_DISCOUNT_EXPONENT


def _is_strong(hits: np.ndarray | int, instances: np.ndarray | int) -> np.ndarray:
    return np.logical_and(hits >= MIN_STRONG_HITS, instances >= MIN_STRONG_INSTANCES)


def _select_top_supports(scores: np.ndarray, *group_masks: np.ndarray) -> list[int]:
    """Return the indices of the best positive `scores` within each of `group_masks`."""
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] > 0]
    return [i for mask in group_masks for i in order[mask[order]][:MAX_SUPPORTS_PER_GROUP]]
