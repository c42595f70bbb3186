"""An indexed set of triples, which is all of the graph that the model can read."""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any, ClassVar
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import torch

from cabkgc_hf.features.base import FeatureGraph, GraphStatistics
from cabkgc_hf.features.degrees import DegreeExtractor, DegreeRegression, MissingAnswerPrior
from cabkgc_hf.features.extraction import FeaturePipeline
from cabkgc_hf.features.statistics import AnswerFrequencyScorer
from cabkgc_hf.features.text.name_embeddings import NameEmbeddings
from cabkgc_hf.graph.csr import CsrGraph, find_self_loop_relations, merge_csr_graphs
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.ontology import OntologyChecker
from cabkgc_hf.graph.triples import invert_triples
from cabkgc_hf.models.context.pooled import PooledContextBuilder, collect_neighbor_answers
from cabkgc_hf.models.context.settings import ContextSettings
from cabkgc_hf.models.context.word_pieces import TextContextBuilder, TokenizedNames
from cabkgc_hf.runtime.devices import DeviceTable


class GraphSnapshot:
    """Builds contexts and graph features from one set of triples and from no other triple."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        settings: ContextSettings,
        name_embeddings: NameEmbeddings | None,
        statistics: GraphStatistics | Callable[[], GraphStatistics],
        tokenized_names: TokenizedNames | None,
        triples: np.ndarray | None = None,
        with_knn_edges: CsrGraph | None = None,
    ) -> None:
        """Index `triples`.

        Args:
            graph: The knowledge graph.
            settings: The processor's settings.
            name_embeddings: The embeddings of the entity names, if names are used.
            statistics: The feature extractors' statistics, or a function that fits them on demand.
            tokenized_names: The token ids of the names, for the paper recipe.
            triples: (n, 3). The default is the graph's prediction context.
            with_knn_edges: A stored adjacency of `triples` and the text k-NN edges.
        """
        self.graph = graph
        self.settings = settings
        self.name_embeddings = name_embeddings
        self._statistics = statistics
        self._tokenized_names = tokenized_names
        self._triples = triples
        self._with_knn_edges = with_knn_edges
        self.adjacency = (
            graph.prediction_adjacency if triples is None else graph.build_adjacency(triples)
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the feature pipeline, whose buffers and functions belong to this process."""
        return {name: value for name, value in vars(self).items() if name != "feature_pipeline"}

    @cached_property
    def triples(self) -> np.ndarray:
        """The (n, 3) triples.

        They are computed lazily, since queries need only `adjacency` and collecting the triples
        sorts the whole graph.
        """
        return self.graph.prediction_context if self._triples is None else self._triples

    def build_queries(self, triples: np.ndarray) -> np.ndarray:
        """Return each triple's tail query and, with `both_directions`, its head query.

        Returns:
            A (triples, directions, 3) array of entity, directed relation and answer.
        """
        directions = (
            [triples, invert_triples(triples)] if self.settings.both_directions else [triples]
        )
        return np.stack(directions, 1).astype(np.int64)

    def build_inputs(
        self, queries: np.ndarray, for_bi_encoder: bool = True, include_contexts: bool = True
    ) -> dict[str, Any]:
        """Build the model's inputs.

        Args:
            queries: Rows of (head, directed relation). An optional third column has the targets to
                mask.
            for_bi_encoder: Include the known answers that the text bi-encoder reads.
            include_contexts: Include H_c and R_c.
        """
        queries = queries.astype(np.int64, copy=False)
        arrays = {"head": queries[:, 0], "relation": queries[:, 1]}
        if include_contexts:
            arrays |= self._context_builder(queries)
        if for_bi_encoder and self._uses_neighbors:
            arrays |= collect_neighbor_answers(self.feature_graph, queries)
        tensors = {
            name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()
        }
        return tensors | self._name_tables

    def fit_statistics(self) -> GraphStatistics:
        """Fit the feature extractors' statistics on this snapshot."""
        return GraphStatistics.fit(self.feature_graph, self.settings.sources)

    def with_statistics(self, statistics: GraphStatistics) -> "GraphSnapshot":
        """Return a snapshot with new `statistics` that shares this one's triples and indexes."""
        snapshot = copy(self)
        snapshot._statistics = statistics
        for cached_name in ("feature_pipeline", "missing_answer_estimator"):
            vars(snapshot).pop(cached_name, None)
        return snapshot

    @cached_property
    def feature_pipeline(self) -> FeaturePipeline:
        """The pipeline that generates candidates and extracts their features."""
        if callable(self._statistics):
            self._statistics = self._statistics()
        return FeaturePipeline(self.feature_graph, self._statistics, self.settings.shortlist)

    @cached_property
    def missing_answer_estimator(self) -> MissingAnswerPrior:
        """The estimator of the probability that a query has a missing answer."""
        graph, statistics = self.feature_graph, self._statistics
        count_statistics = (
            DegreeExtractor.fit_statistics(graph)
            if callable(statistics)
            else statistics.states[DegreeExtractor.name]
        )
        return MissingAnswerPrior(graph, DegreeRegression.from_arrays(count_statistics))

    @cached_property
    def ontology_checker(self) -> OntologyChecker | None:
        """The ontology checker for this snapshot's triples, or None without axioms."""
        return OntologyChecker(self.graph, self.triples) if self.graph.axioms else None

    def get_known_triples_checker(self) -> OntologyChecker:
        """Return an ontology checker for all known triples, including any held-out ones."""
        known_triples = self.graph.known_triples
        has_all_triples = len(self.triples) == len(known_triples)
        return (
            self.ontology_checker
            if self.ontology_checker and has_all_triples
            else OntologyChecker(self.graph, known_triples)
        )

    @cached_property
    def answer_counts(self) -> AnswerFrequencyScorer:
        """The frequency of each entity as an answer of each relation."""
        return AnswerFrequencyScorer(self.adjacency)

    @cached_property
    def relations_with_loops(self) -> np.ndarray:
        """A boolean mask of the directed relations that have a self-loop."""
        return find_self_loop_relations(self.adjacency, self.graph.num_directed_relations)

    @cached_property
    def feature_graph(self) -> FeatureGraph:
        """The adjacencies and limits that the feature extractors use."""
        num_relations, combined = self.graph.num_directed_relations, self._with_knn_edges
        if (
            combined is None
            and self.name_embeddings is not None
            and self.name_embeddings.edges is not None
        ):
            edges = self.name_embeddings.edges + np.array([0, num_relations, 0], np.int32)
            combined = merge_csr_graphs(self.adjacency, self.graph.build_adjacency(edges))
        settings = self.settings
        limits = settings.hops, settings.path_budget, settings.rule_heads, settings.most_peers
        return FeatureGraph(
            self.adjacency,
            combined or self.adjacency,
            num_relations,
            *limits,
            settings.polled_edges,
            settings,
        )

    @property
    def _uses_neighbors(self) -> bool:
        """Whether the inputs include the neighbor data that the text bi-encoder reads."""
        return (
            self.name_embeddings is not None
            and self.settings.head_context
            and not self.settings.encoder
        )

    @cached_property
    def _name_tables(self) -> dict[str, DeviceTable]:
        if self.name_embeddings is None:
            return {}
        tables = {"names": self.name_embeddings.device_table}
        if self._uses_neighbors:
            tables["neighbour_names"] = DeviceTable(
                partial(self.name_embeddings.sum_neighbor_embeddings, self.adjacency)
            )
        return tables

    @cached_property
    def _context_builder(self) -> PooledContextBuilder | TextContextBuilder:
        if self._tokenized_names:
            return TextContextBuilder(
                self.triples, self.adjacency, self._tokenized_names, self.settings
            )
        return PooledContextBuilder(
            self.adjacency, self.graph.num_directed_relations, self.settings
        )


class SnapshotReference:
    """The `graph` input of the model. It is pickled as a key, without the graph.

    So a data loader's worker can return it in each batch, and the main process resolves it.

    Args:
        get_snapshot: Returns the current snapshot.
        key: Identifies the reference across processes. The default is a new key.
    """

    _instances: ClassVar[WeakValueDictionary[str, "SnapshotReference"]] = WeakValueDictionary()

    def __init__(self, get_snapshot: Callable[[], GraphSnapshot], key: str | None = None) -> None:
        self.get_snapshot, self.key = get_snapshot, key or uuid4().hex
        self._instances.setdefault(self.key, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotReference._find_instance, (self.key,)

    @staticmethod
    def _find_instance(key: str) -> "SnapshotReference | None":
        return SnapshotReference._instances.get(key)
