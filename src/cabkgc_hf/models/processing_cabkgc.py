"""The processor, which holds the graph, builds model inputs and chooses the default config.

The default config includes the text bi-encoder only if name similarity finds answers that the graph
structure does not (`should_use_bi_encoder`).
"""

import json
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, BatchFeature, ProcessorMixin

from cabkgc_hf.checkpoint.contents import ProcessorState
from cabkgc_hf.checkpoint.files import select_hub_options
from cabkgc_hf.checkpoint.format import MODEL_TYPE
from cabkgc_hf.checkpoint.graph_file import open_graph_file, write_graph_file
from cabkgc_hf.checkpoint.pretrained_weights import load_pretrained_feature_names
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.features.base import GraphStatistics
from cabkgc_hf.features.extraction import get_feature_groups
from cabkgc_hf.features.schema import FeatureSchema
from cabkgc_hf.features.text.knn_edges import find_nearest_neighbors
from cabkgc_hf.features.text.name_embeddings import NameEmbeddings, NameEncoderSpec
from cabkgc_hf.features.text.pretrained import (
    get_max_sequence_length,
    load_encoder_config,
    load_tokenizer,
    load_tokenizer_cache_first,
)
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.serialization import get_graph_metadata, serialize_graph
from cabkgc_hf.graph.sizing import COMPLEX_ONLY_CANDIDATE_FRACTION
from cabkgc_hf.graph.triples import EncodedTriple, is_inverse, subtract_triples
from cabkgc_hf.models.context.queries import (
    OPEN_SLOT,
    QUERY_SLOTS,
    Query,
    encode_query,
    to_query_list,
)
from cabkgc_hf.models.context.settings import ContextSettings
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.context.word_pieces import TokenizedNames
from cabkgc_hf.models.entity_labels import EntityLabels
from cabkgc_hf.runtime.arrays import compute_fingerprint
from cabkgc_hf.runtime.hub import PrivateHubMixin

MAX_PROBE_TRIPLES, MIN_VALIDATION_TRIPLES = 1000, 200
# The number of names that count as similar to a name is the smaller of these two limits.
MAX_SIMILAR_NAMES, MAX_SIMILAR_NAME_FRACTION = 100, 0.01
MIN_TEXT_ONLY_FRACTION = 0.04


# The pretrained reranker is less accurate on graphs where names matter, so the trained one is
# wider.
RERANKER_WIDTH_WITH_BI_ENCODER = 96
# The Trainer reads these three attributes from every processor's tokenizer.
NO_TOKENIZER = SimpleNamespace(bos_token_id=None, eos_token_id=None, pad_token_id=None)


def should_use_bi_encoder(graph: KnowledgeGraph, name_embeddings: NameEmbeddings) -> bool:
    """Return whether enough triples are predictable from names alone to train the bi-encoder."""
    return compute_text_only_fraction(graph, name_embeddings) >= MIN_TEXT_ONLY_FRACTION


def compute_text_only_fraction(graph: KnowledgeGraph, name_embeddings: NameEmbeddings) -> float:
    """Estimate the fraction of triples that only name similarity can predict.

    A triple counts if its head and tail have similar names, and neither another triple nor a common
    neighbor connects them. The sample has validation triples, or training triples if there are
    fewer than `MIN_VALIDATION_TRIPLES` of those.
    """
    train, triples = graph.splits["train"], graph.splits["validation"]
    triples = triples[graph.has_target_relation(triples)]
    is_training = len(triples) < MIN_VALIDATION_TRIPLES
    if is_training:
        triples = train[graph.has_target_relation(train)]
    # The triples are sorted by hash, so a prefix is a random sample.
    triples = triples[: graph.size_defaults.scale_query_count(MAX_PROBE_TRIPLES)]
    neighbor_count = min(
        MAX_SIMILAR_NAMES, int(MAX_SIMILAR_NAME_FRACTION * len(name_embeddings.vectors))
    )
    if not neighbor_count or not len(triples):
        return 0.0
    batches = find_nearest_neighbors(
        torch.from_numpy(name_embeddings.vectors).float(),
        triples[:, 0].astype(np.int64),
        neighbor_count,
    )
    similar_entities = np.concatenate(
        [np.where(cosines > 0, neighbors, -1) for _, neighbors, cosines in batches]
    )
    pairs, adjacency = (
        triples[(similar_entities == triples[:, 2:]).any(1)][:, ::2],
        graph.build_adjacency(train),
    )
    return sum(
        _are_disconnected(adjacency, head, tail, int(is_training)) for head, tail in pairs
    ) / len(triples)


def _are_disconnected(adjacency: CsrGraph, head: int, tail: int, ignored_edge_count: int) -> bool:
    if len(adjacency.find_linking_relations(head, tail)) > ignored_edge_count:
        return False
    return not len(np.intersect1d(adjacency.get_neighbors(head), adjacency.get_neighbors(tail)))


class CabKgcProcessor(PrivateHubMixin, ProcessorMixin):
    """Converts queries to model inputs. Create one with `from_triples` or `from_data`.

    Args:
        graph: The knowledge graph.
        settings: How contexts and graph features are built.
        name_embeddings: The embeddings of the entity names, if names are used.
        statistics: The feature extractors' statistics. By default they are fitted on first use.
        word_splitter: The tokenizer of the paper recipe.

    Attributes:
        training_snapshot: During `Trainer.train`, the triples that the retriever may train on.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        settings: ContextSettings,
        name_embeddings: NameEmbeddings | None = None,
        statistics: GraphStatistics | None = None,
        word_splitter: Any = None,
    ) -> None:
        super().__init__()
        self.graph, self.settings, self.name_embeddings, self.statistics = (
            graph,
            settings,
            name_embeddings,
            statistics,
        )
        # ProcessorMixin treats a parameter named "tokenizer" as mandatory, and the default recipe
        # has no tokenizer.
        self.tokenizer = word_splitter or NO_TOKENIZER
        # Set when loading a checkpoint. It includes the text k-NN edges.
        self._stored_adjacency: CsrGraph | None = None
        self.training_snapshot: GraphSnapshot | None = None

    @classmethod
    def from_triples(
        cls,
        train: Any,
        *,
        validation: Any = (),
        test: Any = (),
        entities: Iterable[str] = (),
        names: Mapping[str, str] | None = None,
        relation_names: Mapping[str, str] | None = None,
        descriptions: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> "CabKgcProcessor":
        """Create a processor from tables or lists of triples.

        Only `train` is used as context. The other splits contribute their entities, and their
        triples are marked as known.

        Args:
            train, validation, test: The (head, relation, tail) triples of each split.
            entities: The ids of additional entities.
            names: Entity names by id.
            relation_names: Relation names by id.
            descriptions: Entity descriptions by id.
            **settings: Passed to `from_data`.
        """
        from cabkgc_hf.data.graph_data import GraphData
        from cabkgc_hf.data.readers.tables import to_triple_table

        splits = {"train": train, "validation": validation, "test": test}
        texts = (
            {str(key): text for key, text in (mapping or {}).items()}
            for mapping in (names, relation_names, descriptions)
        )
        data = GraphData("table", {k: to_triple_table(v) for k, v in splits.items()}, *texts)  # type: ignore[arg-type]
        return cls.from_data(data, entities=entities, **settings)

    @classmethod
    def from_data(
        cls,
        data: Any,
        *,
        entities: Iterable[str] = (),
        target_relation: str | None = None,
        split_by: str | None = None,
        **settings: Any,
    ) -> "CabKgcProcessor":
        """Create a processor from any input that `load_data` accepts.

        Args:
            data: Passed to `load_data`.
            entities: The ids of additional entities.
            target_relation: The only relation to predict. By default all are predicted.
            split_by: How to split data that has no splits, as in `train`.
            **settings: Passed to `ContextSettings.from_recipe`.
        """
        from cabkgc_hf.data.loading import load_data
        from cabkgc_hf.graph.construction import build_graph

        data = load_data(data, time_column="" if split_by == "time" else None)
        graph = build_graph(data, entities, target_relation, split_by)
        return cls.from_graph(graph, data.descriptions, **settings)

    @classmethod
    def from_graph(
        cls, graph: KnowledgeGraph, descriptions: Mapping[str, str], **settings: Any
    ) -> "CabKgcProcessor":
        """Create a processor for `graph`, passing `settings` to `ContextSettings.from_recipe`."""
        context_settings, name_embeddings = (
            ContextSettings.from_recipe(graph.size_defaults, **settings),
            None,
        )
        _check_descriptions(context_settings, descriptions)
        tokenizer = load_tokenizer(context_settings.encoder) if context_settings.encoder else None
        if context_settings.encoder:
            max_positions = get_max_sequence_length(load_encoder_config(context_settings.encoder))
            TokenizedNames(tokenizer, graph).validate_lengths(
                context_settings.max_length, max_positions
            )
        if context_settings.name_encoder:
            encoder = NameEncoderSpec(
                context_settings.name_encoder, static=context_settings.static_names
            )
            name_embeddings = NameEmbeddings.from_graph(
                encoder,
                graph,
                descriptions,
                context_settings.evidence,
                context_settings.min_name_cosine,
            )
        return cls(graph, context_settings, name_embeddings, None, tokenizer)

    def adapt_to_graph(
        self, graph: KnowledgeGraph, descriptions: Mapping[str, str], refit_statistics: bool = False
    ) -> "CabKgcProcessor":
        """Create a processor with the same settings for a modified `graph`.

        Args:
            graph: The modified graph.
            descriptions: Entity descriptions by id.
            refit_statistics: Fit the statistics on `graph` instead of remapping the existing ones.
        """
        _check_descriptions(self.settings, descriptions)
        old_entities, name_embeddings = self.graph.entities, self.name_embeddings
        if name_embeddings:
            name_embeddings = name_embeddings.remap_entities(
                old_entities,
                graph.entities,
                descriptions,
                graph.size_defaults,
                self.settings.min_name_cosine,
            )
        tokenizer = self.tokenizer if self.settings.encoder else None
        processor = CabKgcProcessor(graph, self.settings, name_embeddings, None, tokenizer)
        if self.statistics:
            snapshot, old_indices = (
                processor.get_statistics_snapshot(),
                old_entities.get_indices(graph.entities.ids),
            )
            processor.set_statistics(
                snapshot.fit_statistics()
                if refit_statistics
                else self.statistics.remap_entities(old_indices, snapshot.feature_graph)
            )
        return processor

    def replace_graph(self, graph: KnowledgeGraph) -> "CabKgcProcessor":
        """Create a processor for a `graph` that differs in a few triples.

        It keeps this processor's statistics, name embeddings and fingerprint, so it is for
        inference only and must not be saved.
        """
        tokenizer = self.tokenizer if self.settings.encoder else None
        processor = CabKgcProcessor(
            graph, self.settings, self.name_embeddings, self.statistics, tokenizer
        )
        processor.fingerprint = self.fingerprint
        return processor

    def set_graph(self, graph: KnowledgeGraph) -> None:
        """Switch to a `graph` with the same vocabularies, and discard all that derives from it."""
        self.graph, self.statistics, self._stored_adjacency = graph, None, None
        for cached_name in ("fingerprint", "snapshot", "evaluation_snapshot"):
            vars(self).pop(cached_name, None)

    def get_statistics_snapshot(self) -> GraphSnapshot:
        """Return a snapshot without held-out triples, which statistics must not read.

        It differs from `snapshot` under a split by hash, where predictions read all triples.
        """
        if not self.graph.split_by_hash:
            return self.snapshot
        return self.create_snapshot(self.graph.evaluation_context)

    @cached_property
    def evaluation_snapshot(self) -> GraphSnapshot:
        """The snapshot that the Trainer's batches read.

        As in `evaluate`, it lacks any added triple that gives away a held-out one.
        """
        graph = self.graph
        scored = subtract_triples(graph.held_out_triples, graph.dropped_triples)
        if not len(leaking := graph.find_added_equivalents(scored)):
            return self.get_statistics_snapshot()
        snapshot = self.create_snapshot(subtract_triples(graph.evaluation_context, leaking))
        if self.statistics:  # `add` may have counted those triples
            return snapshot.with_statistics(snapshot.fit_statistics())
        return snapshot

    def get_statistics(self) -> GraphStatistics:
        """Return the feature extractors' statistics, fitting them if there are none."""
        if self.statistics is None:
            self.statistics = self.evaluation_snapshot.fit_statistics()
        return self.statistics

    def set_statistics(self, statistics: GraphStatistics) -> None:
        """Use `statistics` for subsequent predictions and when saving."""
        self.statistics = statistics
        if not self.graph.split_by_hash:
            vars(self).pop("evaluation_snapshot", None)  # it is `snapshot`
        for name in vars(self).keys() & {"snapshot", "evaluation_snapshot"}:
            vars(self)[name] = vars(self)[name].with_statistics(statistics)

    @cached_property
    def fingerprint(self) -> int:
        """A hash of all the inputs that the statistics and a model's weights are learned from."""
        description = get_graph_metadata(self.graph) | self.settings.get_fingerprint_values()
        for key in ("source", "encoder", "name_encoder"):  # a directory may be renamed
            del description[key]
        arrays = serialize_graph(self.graph) | (
            self.name_embeddings.to_arrays() if self.name_embeddings else {}
        )
        return compute_fingerprint([json.dumps(description), *arrays.values()])

    def default_config(self, **overrides: Any) -> Any:
        """Create a `CabKgcConfig` for this graph and these settings, then apply `overrides`."""
        feature_groups = get_feature_groups(self.settings.sources) if self.settings.evidence else []
        values: dict[str, Any] = {
            "num_entities": len(self.graph.entities),
            "id2label": EntityLabels(self.graph.entities.ids),
            "num_relations": self.graph.num_directed_relations,
            "processor_fingerprint": self.fingerprint,
            "name_width": self.name_embeddings.embedding_dim if self.name_embeddings else 0,
            "evidence_columns": FeatureSchema.from_groups(feature_groups).names,
            "product_width": self.graph.size_defaults.complex_dim,
            "proposals": self.graph.size_defaults.retrieved_count,
            "num_negatives": self.graph.size_defaults.num_negatives,
        }
        if (
            self.settings.evidence
            and not self.settings.changed_definitions
            and set(pretrained_features := load_pretrained_feature_names())
            <= {*values["evidence_columns"]}
        ):
            values["shared_columns"] = pretrained_features
            # The pretrained calibrator reads the same features.
            if overrides.get("parts") == []:
                values["evidence_columns"] = pretrained_features
        if self.settings.encoder:
            values |= {
                "encoder_config": load_encoder_config(self.settings.encoder),
                "pretrained_encoder": self.settings.encoder,
                "objective": "softmax",
                "negatives_by_popularity": 0.0,
            }
        elif self.name_embeddings and "matcher_width" not in overrides:
            parts = overrides.get("parts")
            if (
                should_use_bi_encoder(self.graph, self.name_embeddings)
                if parts is None
                else "matcher" in parts
            ):
                values["matcher_width"] = self.name_embeddings.embedding_dim * 4 // 3
                values["product_width"] = self.graph.size_defaults.complex_dim_with_bi_encoder
                values["gate_width"] = RERANKER_WIDTH_WITH_BI_ENCODER
        if self.settings.evidence and not self.graph.size_defaults.needs_context_encoder:
            values |= self._disable_context_encoder(values | overrides)
        config: Any = AutoConfig.for_model(MODEL_TYPE, **values | overrides)
        if "num_negatives" in overrides and config.objective == "softmax":
            raise CabKgcError(
                "num_negatives has no effect on the full softmax. Leave it out, or choose the "
                "objective sampled_softmax or margin."
            )
        return config

    def _disable_context_encoder(self, config_values: dict[str, Any]) -> dict[str, int]:
        """Return the config changes that disable the context encoder.

        There are none if `config_values` select the retrievers explicitly or disable ComplEx, or
        under the paper recipe.
        """
        has_explicit_retrievers = config_values.get("parts") is not None or config_values.get(
            "reader_width"
        )
        if has_explicit_retrievers or self.settings.encoder or not config_values["product_width"]:
            return {}
        if config_values.get("matcher_width"):
            return {"reader_width": 0}
        candidate_count = int(COMPLEX_ONLY_CANDIDATE_FRACTION * self.settings.shortlist)
        return {"reader_width": 0, "proposals": max(candidate_count, 4)}

    def __call__(self, queries: Query | Iterable[Query]) -> BatchFeature:
        """Build the model's inputs for one query or several.

        Returns:
            `head` and `relation`, each (queries,), and `graph`, the snapshot that predictions read.
            Without graph features, also the contexts, as in `RetrieverInputs`.
        """
        if isinstance(queries, Mapping) and _is_dataset_batch(queries):
            raise CabKgcError(
                "Leave out dataset.map(processor): give the Trainer the plain triples, with "
                "data_collator=CabKgcCollator(processor, model.config)."
            )
        rows = np.array(
            [self.encode_query(query) for query in to_query_list(queries)], np.int64
        ).reshape(-1, 3)
        if (rows[:, 1] == OPEN_SLOT).any():
            raise CabKgcError(
                "A query for a relation has no single input. Ask it through the pipeline or "
                "`predict`, without showing the text."
            )
        if self.settings.evidence:
            inputs = {"head": torch.tensor(rows[:, 0]), "relation": torch.tensor(rows[:, 1])}
        else:
            inputs = self.snapshot.build_inputs(rows[:, :2])
        return BatchFeature(inputs | {"graph": self.snapshot})

    def encode_query(self, query: Query) -> EncodedTriple:
        """Encode a query given by ids or names.

        Returns:
            (entity, directed relation, OPEN_SLOT), or (head, OPEN_SLOT, tail) for a relation query.
        """
        encoded = encode_query(query, self.graph)
        if encoded[1] != OPEN_SLOT and is_inverse(encoded[1]) and not self.settings.both_directions:
            raise CabKgcError(
                "This model was trained on tail queries only, so it cannot answer with a head. "
                "Train it with --both-directions."
            )
        return encoded

    def text(self, query: Query) -> str:
        """Return the exact text that the paper recipe's encoder reads for `query`."""
        if not self.settings.encoder:
            raise CabKgcError(
                "The default recipe reads pooled vectors and no text. "
                "Only a model trained with --recipe paper has a text to show."
            )
        inputs = self(query)
        rows = torch.stack([inputs["head"], inputs["relation"]], 1).numpy()
        return str(self.tokenizer.decode(self.snapshot.build_inputs(rows)["input_ids"][0]))

    @cached_property
    def snapshot(self) -> GraphSnapshot:
        """The graph snapshot that predictions read."""
        return GraphSnapshot(*self._get_snapshot_arguments(), with_knn_edges=self._stored_adjacency)

    def create_snapshot(self, triples: np.ndarray) -> GraphSnapshot:
        """Create a snapshot that contains only the (n, 3) array `triples`."""
        return GraphSnapshot(*self._get_snapshot_arguments(), triples)

    def _get_snapshot_arguments(
        self,
    ) -> tuple[KnowledgeGraph, ContextSettings, Any, Any, TokenizedNames | None]:
        return (
            self.graph,
            self.settings,
            self.name_embeddings,
            self.statistics or self.get_statistics,
            self._tokenized_names,
        )

    @cached_property
    def _tokenized_names(self) -> TokenizedNames | None:
        return TokenizedNames(self.tokenizer, self.graph) if self.settings.encoder else None

    @property
    def model_input_names(self) -> list[str]:
        """The names of the inputs that every batch has."""
        return ["head", "relation", "graph"]

    def _get_checkpoint_contents(self) -> ProcessorState:
        # Without statistics, a first prediction takes far longer than building the adjacency.
        can_answer = self.statistics is not None or not self.settings.evidence
        adjacency = self.snapshot.feature_graph.with_text_edges if can_answer else None
        return ProcessorState(self.graph, self.name_embeddings, self.statistics, adjacency)

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `processor_config.json`."""
        return self._get_checkpoint_contents().build_manifest() | {
            "processor_class": CabKgcProcessor.__name__,
            "settings": self.settings.to_dict(),
            "fingerprint": self.fingerprint,
        }

    def _save_locally(self, save_directory: Any, **_: Any) -> Any:
        files = super()._save_locally(save_directory)
        write_graph_file(
            Path(save_directory), self._get_checkpoint_contents().to_arrays(), self.fingerprint
        )
        if self.settings.encoder:
            self.tokenizer.save_pretrained(save_directory)
        return files

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> "CabKgcProcessor":
        """Load a processor from a directory or a Hub repository. `kwargs` are Hub options."""
        name = pretrained_model_name_or_path
        options = select_hub_options(kwargs)
        with open_graph_file(name, **options) as (manifest, arrays):
            settings = ContextSettings.from_dict(manifest["settings"])
            contents = ProcessorState.from_arrays(arrays, manifest, settings)
        # Fetching the graph has updated the cache to the latest commit, if the Hub responded.
        tokenizer = (
            load_tokenizer_cache_first(os.fspath(name), **options) if settings.encoder else None
        )
        processor = cls(
            contents.graph, settings, contents.name_embeddings, contents.statistics, tokenizer
        )
        processor.fingerprint = manifest["fingerprint"]
        processor._stored_adjacency = contents.with_text_edges
        return processor


def _is_dataset_batch(queries: Mapping[str, Any]) -> bool:
    """Return whether `queries` is a row or a batch of columns that `Dataset.map` passes."""
    return type(queries).__module__.startswith("datasets.") or any(
        isinstance(queries.get(slot), list) for slot in QUERY_SLOTS
    )


def _check_descriptions(settings: ContextSettings, descriptions: Mapping[str, str]) -> None:
    if descriptions and not settings.name_encoder:
        raise CabKgcError(
            "Only the name encoder reads descriptions, and these settings use none. Leave the "
            "descriptions out, or keep names on (and, with the paper recipe, evidence)."
        )
