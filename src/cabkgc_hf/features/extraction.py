"""Candidate selection and graph feature extraction on one set of triples."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

import numpy as np

from cabkgc_hf.features.base import (
    FEATURE_EXTRACTORS,
    FeatureGraph,
    GraphStatistics,
    get_default_sources,
)
from cabkgc_hf.features.buffers import KernelBuffers, allocate_kernel_buffers, build_group_table
from cabkgc_hf.features.degrees import DegreeRegression
from cabkgc_hf.features.ease import EaseModel
from cabkgc_hf.features.fused_kernel import (
    FUSED_FEATURE_GROUPS,
    NUM_ACCUMULATED_FEATURES,
    KernelInputs,
    run_fused_kernel,
)
from cabkgc_hf.features.paths.enumeration import PathBuffer, allocate_path_buffer
from cabkgc_hf.features.paths.extractor import PathRuleExtractor
from cabkgc_hf.features.paths.rules import build_rule_index
from cabkgc_hf.features.schema import FeatureGroup, FeatureSchema, FeatureTable, get_scaling_slices
from cabkgc_hf.graph.csr import build_csr_graph
from cabkgc_hf.graph.sizing import DEFAULT_CANDIDATE_COUNT, DENSE_CANDIDATE_COUNT
from cabkgc_hf.runtime.arrays import Arrays
from cabkgc_hf.runtime.kernels import wait_for_precompilation
from cabkgc_hf.runtime.parallel import (
    MAX_SMALL_BATCH_SIZE,
    BufferPool,
    compute_slice_size,
    get_available_threads,
    map_even_slices,
    map_slices,
)

QUERIES_PER_SLICE = 32
SINGLE_CORE_QUERIES_PER_SLICE = 256  # without parallelism, larger slices have less overhead


def get_feature_groups(sources: Iterable[str]) -> list[FeatureGroup]:
    """Return the fused kernel's feature groups, then those of the other extractors in `sources`."""
    declared = (
        group
        for extractor in FEATURE_EXTRACTORS.get_by_names(sources)
        for group in extractor.feature_groups
    )
    return [
        *FUSED_FEATURE_GROUPS,
        *(group for group in declared if group not in FUSED_FEATURE_GROUPS),
    ]


@dataclass(frozen=True)
class CandidateFeatures:
    """The candidates of a batch of queries, with their graph features.

    Attributes:
        candidates: Shape (queries, candidates). The candidate set, then the requested entities,
            padded with -1.
        features: Shape (queries, candidates, features).
    """

    candidates: np.ndarray
    features: np.ndarray


class FeaturePipeline:
    """Selects each query's candidates and runs all feature extractors on them.

    Args:
        graph: The triples to read.
        statistics: The fitted state of the extractors to run.
        candidate_count: The size of a candidate set, capped at the number of entities.
    """

    def __init__(
        self, graph: FeatureGraph, statistics: GraphStatistics, candidate_count: int
    ) -> None:
        wait_for_precompilation()
        states = statistics.states
        self.graph, self.candidate_count = graph, min(candidate_count, graph.num_entities)
        # The fraction of the extractors' candidates kept beside a retriever's. A small candidate
        # set keeps fewer, leaving capacity for the entities with the best graph features.
        self._generated_fraction = np.interp(
            candidate_count, (DENSE_CANDIDATE_COUNT, DEFAULT_CANDIDATE_COUNT), (0.25, 1)
        )
        self.feature_groups = get_feature_groups(states)
        self.schema = FeatureSchema.from_groups(self.feature_groups)
        self._scaling_slices = get_scaling_slices(self.feature_groups)
        self.extractors = [
            extractor(graph, states[extractor.name])
            for extractor in FEATURE_EXTRACTORS.get_by_names(states)
        ]
        self.kernel_inputs = KernelInputs(
            graph.triples,
            graph.with_text_edges,
            build_group_table(graph.with_text_edges, graph.num_relations),
            graph.log_sizes,
            build_rule_index(states["paths"]["keys"], states["paths"]["counts"]),
            EaseModel.from_arrays(states["peers"]),
            DegreeRegression.from_arrays(states["counts"]),
            graph.num_relations,
            graph.max_sampled_edges,
            graph.settings.rule_pseudocount,
            graph.settings.similarity_pseudocount,
            graph.settings.nearest_head_count,
        )
        # Pooled, so that no query allocates memory proportional to the graph.
        self._buffer_pool = BufferPool(self._allocate_buffers)

    def get_explained_features(self) -> dict[str, list[str]]:
        """Map each explanation type to the features whose supporting triples it cites."""
        explained: dict[str, list[str]] = {}
        for group in self.feature_groups:
            for explanation_type, names in group.explained_features.items():
                explained.setdefault(explanation_type, []).extend(group.get_qualified_names(names))
        return explained

    def __call__(
        self,
        queries: np.ndarray,
        retrieved: np.ndarray,
        requested: np.ndarray,
        allowed: np.ndarray | None = None,
    ) -> CandidateFeatures:
        """Select candidates and extract their features.

        Args:
            queries: Shape (queries, 2 or more), starting with (head, relation). Consecutive queries
                with the same head share a path enumeration, so sorted queries are fastest.
            retrieved: Shape (queries, n), padded with -1. Entities to include in the candidate set.
            requested: Shape (queries, m), padded with -1. Entities that get features without
                joining the candidate set.
            allowed: An optional mask of shape (queries, entities). If given, a second candidate set
                of allowed entities follows the first.

        Returns:
            The candidates and their scaled features.
        """
        queries = np.ascontiguousarray(queries[:, :2], np.int64)
        set_count = 1 if allowed is None else 2
        masks = np.empty((len(queries), 0), bool) if allowed is None else allowed
        candidates = np.hstack(
            [np.full((len(queries), set_count * self.candidate_count), -1), requested]
        )
        features = np.zeros((*candidates.shape, len(self.schema)), np.float32)

        def process_slice(rows: slice) -> None:
            self._process_slice(
                queries[rows], retrieved[rows], masks[rows], candidates[rows], features[rows]
            )

        slice_size = (
            QUERIES_PER_SLICE if get_available_threads() > 1 else SINGLE_CORE_QUERIES_PER_SLICE
        )
        map_slices(
            process_slice,
            len(queries),
            compute_slice_size(len(queries), MAX_SMALL_BATCH_SIZE, slice_size),
        )
        return CandidateFeatures(candidates, features)

    def _process_slice(
        self,
        queries: np.ndarray,
        retrieved: np.ndarray,
        allowed: np.ndarray,
        candidates: np.ndarray,
        features: np.ndarray,
    ) -> None:
        generated = [extractor.generate_candidates(queries) for extractor in self.extractors]
        fraction = self._generated_fraction if retrieved.shape[1] else 1
        truncated = (
            result.entities[:, : ceil(fraction * result.entities.shape[1])] for result in generated
        )
        retrieved = np.hstack([retrieved, *truncated])

        def run_kernel(rows: slice) -> None:
            with self._buffer_pool.acquire_buffer() as buffers:
                query_arguments = (
                    queries[rows],
                    retrieved[rows],
                    allowed[rows],
                    self.candidate_count,
                )
                run_fused_kernel(
                    self.kernel_inputs, *query_arguments, *buffers, candidates[rows], features[rows]
                )

        # A small batch parallelizes only the kernel, because Python code contends for the GIL.
        map_even_slices(run_kernel, len(queries))
        table = FeatureTable(self.schema, features)
        for extractor, result in zip(self.extractors, generated, strict=True):
            extractor.extract_features(queries, candidates, result.cache, table)
        for scale, feature_slice in self._scaling_slices:
            features[:, :, feature_slice] = scale(features[:, :, feature_slice])

    def _allocate_buffers(self) -> tuple[PathBuffer, KernelBuffers]:
        paths = allocate_path_buffer(self.graph.hops, self.graph.path_budget)
        return paths, allocate_kernel_buffers(
            self.graph.with_text_edges, self.candidate_count, NUM_ACCUMULATED_FEATURES
        )


def compile_kernels() -> None:
    """Compile the inference kernels by running queries on a tiny graph.

    The graph is given no path rules, so the rule-counting kernels are not compiled.
    """
    triples = build_csr_graph(np.array([[0, 0, 1]]), 2)
    graph = FeatureGraph(triples, triples, num_relations=2, hops=1, path_budget=1)
    sources = set(get_default_sources()) - {PathRuleExtractor.name}
    states = GraphStatistics.fit(graph, sources).states
    empty_rules: Arrays = {"keys": np.empty(0, np.int64), "counts": np.empty((0, 2, 3), np.float32)}
    pipeline = FeaturePipeline(
        graph, GraphStatistics({**states, PathRuleExtractor.name: empty_rules}), candidate_count=2
    )
    queries, no_entities = np.array([[0, 0], [1, 1]]), np.empty((2, 0), np.int64)
    pipeline(queries, no_entities, no_entities)
