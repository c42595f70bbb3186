"""Load a model from any supported source as a `Checkpoint`, which every task operates on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError

from cabkgc_hf.checkpoint.files import (
    get_cached_commit,
    get_public_name,
    locate_model,
    read_training_record,
    translate_serialization_errors,
    write_training_record,
)
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.entity_labels import EntityLabels
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction, resize_model
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime.hub import describe_hub_error


class CheckpointOrigin(NamedTuple):
    """The directory or repository of a checkpoint, pinned to its state at load time."""

    name: str
    commit: str | None  # set for a repository, whose training record is downloaded on access
    # Set for a directory. A corrupt record does not prevent inference, so its error is stored here
    # and raised on access.
    training_record: dict[str, Any] | CabKgcError


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """A model with its processor. Inference mutates neither, so threads may share a checkpoint."""

    model: CabKgcForTailPrediction
    processor: CabKgcProcessor
    origin: CheckpointOrigin | None = None

    def __post_init__(self) -> None:
        validate_model_processor_pair(self.model, self.processor)

    def __repr__(self) -> str:
        sizes = f"{len(self.graph.entities):,} entities, {len(self.graph.relations):,} relations"
        return f"<{type(self).__name__} of {self.graph.source}: {sizes}>"

    @property
    def graph(self) -> KnowledgeGraph:
        """The processor's knowledge graph."""
        return self.processor.graph

    @property
    def scorer(self) -> Scorer:
        """A new scorer for inference.

        It is cheap to create: the snapshot caches the indexes, and the retriever its entity tables.
        """
        return Scorer(self.model, self.processor.snapshot)

    @property
    def display_name(self) -> str:
        """The model's name, as shown to users."""
        return get_public_name(self.model.name_or_path or "model")

    @property
    def training_record(self) -> dict[str, Any]:
        """The settings and the log of each training stage."""
        if self.origin and self.origin.commit:
            return read_training_record(self.origin.name, self.origin.commit)
        training_record = self.origin.training_record if self.origin else {}
        if isinstance(training_record, CabKgcError):
            raise training_record
        return training_record

    def write_files(self, directory: Path, training_record: dict[str, Any]) -> None:
        """Save the model, the processor and `training_record` to `directory`."""
        with translate_serialization_errors(directory):
            self.model.save_pretrained(directory)
            self.processor.save_pretrained(directory)
        write_training_record(directory, training_record)

    def adapt_to_graph(
        self, graph: KnowledgeGraph, descriptions: Mapping[str, str], for_training: bool = False
    ) -> Self:
        """Return a checkpoint for a modified `graph`.

        Args:
            graph: The graph that replaces this checkpoint's graph.
            descriptions: Text to append to the entity names, by entity id.
            for_training: Whether the result will be trained. If not, it shares this checkpoint's
                weights.
        """
        # An untrained model learns only by fitting statistics, and no existing rule covers a new
        # relation.
        refit_statistics = not self.model.has_retriever or len(graph.relations) > len(
            self.graph.relations
        )
        processor = self.processor.adapt_to_graph(graph, descriptions, refit_statistics)
        if for_training and not self.model.has_retriever:
            model = CabKgcForTailPrediction(processor.default_config())
            return replace(self, model=model, processor=processor)
        old_indices = torch.from_numpy(self.graph.entities.get_indices(graph.entities.ids)).long()
        model = resize_model(
            self.model, old_indices, graph.num_directed_relations, not for_training
        )
        model.config.update(
            {
                "processor_fingerprint": processor.fingerprint,
                "id2label": EntityLabels(graph.entities.ids),
            }
        )
        return replace(self, model=model, processor=processor)


def validate_model_processor_pair(
    model: CabKgcForTailPrediction, processor: CabKgcProcessor
) -> None:
    """Raise `CabKgcError` unless `model` was built for the graph and settings of `processor`."""
    config, graph = model.config, processor.graph
    expected = (
        config.num_entities,
        config.num_relations,
        config.name_width,
        config.encoder_config is not None,
        config.processor_fingerprint or processor.fingerprint,
    )
    actual = (
        len(graph.entities),
        graph.num_directed_relations,
        processor.name_embeddings.embedding_dim if processor.name_embeddings else 0,
        bool(processor.settings.encoder),
        processor.fingerprint,
    )
    if expected != actual or (config.evidence_columns and not processor.settings.evidence):
        raise CabKgcError(
            f"The model was made for other entities, facts or settings than the processor of "
            f"{graph.source} has. Use the processor that gave the model its config, and copy all "
            "of a model's files from one place."
        )


def load_checkpoint(source: Any, revision: str | None = None) -> Checkpoint:
    """Load a `Checkpoint`, or wrap objects that are already loaded.

    Args:
        source: A directory, a Hub repository id, a (model, processor) pair, a pipeline or a
            `Checkpoint`.
        revision: The branch, tag or commit of a Hub repository.
    """
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, tuple):
        return Checkpoint(*source)
    if hasattr(source, "processor"):
        return Checkpoint(source.model, source.processor)
    if not isinstance(source, str | os.PathLike):
        raise CabKgcError(
            f"A {type(source).__name__} alone lacks the graph. Give a directory, a repository, "
            "a pipeline or the pair (model, processor)."
        )
    name = locate_model(source)
    if revision and Path(name).exists():
        raise CabKgcError(
            f"{name} is a directory, so it has no revision {revision!r}. Leave --revision out; "
            "to push to a branch, use --branch."
        )
    try:
        processor = CabKgcProcessor.from_pretrained(name, revision=revision)
        # With `id2label`, a model of format 1 or 2 does not read the graph file again.
        model = CabKgcForTailPrediction.from_pretrained(
            name, revision=revision, id2label=EntityLabels(processor.graph.entities.ids)
        )
        origin = _read_origin(name, revision)
    except CabKgcError:
        raise
    except (OSError, SafetensorError, ValueError, TypeError, RuntimeError) as error:
        raise CabKgcError(
            f"The model {name} could not be loaded: {describe_hub_error(error)}\nGive a directory "
            "that `cabkgc train` wrote, or a Hub repository (`hf auth login` opens private ones)."
        ) from error
    return Checkpoint(move_to_gpu_if_available(model), processor, origin)


def _read_origin(name: str, revision: str | None) -> CheckpointOrigin:
    if not Path(name).is_dir():
        return CheckpointOrigin(name, get_cached_commit(name, revision), {})
    try:
        return CheckpointOrigin(name, None, read_training_record(name))
    except CabKgcError as error:
        return CheckpointOrigin(name, None, error)


def move_to_gpu_if_available(model: Any) -> CabKgcForTailPrediction:
    """Return `model`, moved to the GPU if CUDA is available."""
    return model.cuda() if torch.cuda.is_available() else model


def attach_pretrained_model(processor: CabKgcProcessor) -> Checkpoint:
    """Pair `processor` with a model that has the pretrained reranker and no retriever."""
    if changed := processor.settings.changed_definitions:
        raise CabKgcError(
            f"The pretrained reranker needs the default {changed[0]}, not "
            f"{getattr(processor.settings, changed[0])}. Leave it out, or train with an effort "
            "above 0."
        )
    model = CabKgcForTailPrediction(processor.default_config(parts=[])).eval()
    model.name_or_path = processor.graph.source
    return Checkpoint(move_to_gpu_if_available(model), processor)
