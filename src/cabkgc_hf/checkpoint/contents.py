"""The processor's state in a checkpoint, and its conversion to and from named arrays."""

from dataclasses import dataclass
from typing import Any

from cabkgc_hf.checkpoint.format import FORMAT_VERSION
from cabkgc_hf.checkpoint.migrations import add_rejections
from cabkgc_hf.features.base import GraphStatistics
from cabkgc_hf.features.text.knn_edges import NUM_TEXT_EDGE_TYPES
from cabkgc_hf.features.text.name_embeddings import NameEmbeddings, NameEncoderSpec
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.serialization import (
    deserialize_csr_graph,
    deserialize_graph,
    get_graph_metadata,
    serialize_csr_graph,
    serialize_graph,
)
from cabkgc_hf.graph.triples import to_directed_relation
from cabkgc_hf.runtime.arrays import Arrays, add_prefix, select_by_prefix


@dataclass(frozen=True)
class ProcessorState:
    """The data that a processor saves.

    Attributes:
        graph: The knowledge graph.
        name_embeddings: The embeddings of the entity names, or None without a name encoder.
        statistics: The fitted state of the feature extractors, if any.
        with_text_edges: The CSR index of the triples visible at prediction time plus the text k-NN
            edges. If it is None, no index is saved.
    """

    graph: KnowledgeGraph
    name_embeddings: NameEmbeddings | None
    statistics: GraphStatistics | None
    with_text_edges: CsrGraph | None

    def build_manifest(self) -> dict[str, Any]:
        """Return the JSON metadata that `from_arrays` needs."""
        encoder = self.name_embeddings.encoder if self.name_embeddings else NameEncoderSpec("")
        return get_graph_metadata(self.graph) | {
            "format_version": FORMAT_VERSION,
            "name_encoder_revision": encoder.revision,
            "names_mean_pooled": encoder.mean_pooled,
            "has_statistics": self.statistics is not None,
            "has_indexes": self.with_text_edges is not None,
        }

    def to_arrays(self) -> Arrays:
        """Return all arrays, keyed by their names in the graph file."""
        graph = self.graph
        arrays = serialize_graph(graph)
        for prefix, component in (("names", self.name_embeddings), ("statistics", self.statistics)):
            arrays |= add_prefix(prefix, component.to_arrays()) if component else {}
        if self.with_text_edges is not None:
            indexes = {"known": graph.known_adjacency}
            if not graph.split_by_hash:
                indexes["prediction"] = graph.prediction_adjacency
            if self.name_embeddings and self.name_embeddings.edges is not None:
                indexes["with_name_edges"] = self.with_text_edges
            for name, index in indexes.items():
                arrays |= add_prefix(f"index.{name}", serialize_csr_graph(index))
        return arrays

    @classmethod
    def from_arrays(
        cls, arrays: Arrays, manifest: dict[str, Any], settings: Any
    ) -> "ProcessorState":
        """Validate every array and rebuild the state.

        Args:
            arrays: The result of `to_arrays`.
            manifest: The result of `build_manifest`.
            settings: The processor's `ContextSettings`.
        """
        if manifest["format_version"] < 3:
            arrays = add_rejections(arrays)
        graph, name_embeddings, statistics, augmented_index = (
            deserialize_graph(arrays, manifest),
            None,
            None,
            None,
        )
        num_entities, num_relations = len(graph.entities), graph.num_directed_relations
        if settings.name_encoder:
            encoder = NameEncoderSpec(
                settings.name_encoder,
                manifest["name_encoder_revision"],
                settings.static_names,
                manifest["names_mean_pooled"],
            )
            name_embeddings = NameEmbeddings.from_arrays(
                select_by_prefix("names", arrays), encoder, num_entities, settings.evidence
            )
        if manifest["has_statistics"]:
            statistics_arrays = select_by_prefix("statistics", arrays)
            statistics = GraphStatistics.from_arrays(
                statistics_arrays, settings.sources, num_entities, num_relations
            )

        def load_index(name: str, num_relations: int = num_relations) -> CsrGraph:
            return deserialize_csr_graph(
                select_by_prefix(f"index.{name}", arrays), num_entities, num_relations
            )

        if manifest["has_indexes"]:
            known = load_index("known")
            augmented_index = prediction = (
                known if graph.split_by_hash else load_index("prediction")
            )
            graph = graph.with_adjacencies(known, prediction)
            if name_embeddings and name_embeddings.edges is not None:
                augmented_index = load_index(
                    "with_name_edges", num_relations + to_directed_relation(NUM_TEXT_EDGE_TYPES)
                )
        return cls(graph, name_embeddings, statistics, augmented_index)
