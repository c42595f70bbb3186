"""Builds a model without training, from graph statistics and the pretrained reranker."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np

from cabkgc_hf.checkpoint.pretrained_weights import load_pretrained_state
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import subtract_triples, to_forward_relation
from cabkgc_hf.inference.loading import Checkpoint, attach_pretrained_model
from cabkgc_hf.models.context.settings import ENCODER_SETTINGS
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime.forking import hold_during_fork
from cabkgc_hf.runtime.limits import check_memory
from cabkgc_hf.training.calibration.cold_start import fit_cold_start
from cabkgc_hf.training.calibration.probabilities import fit_relation_scaling
from cabkgc_hf.training.calibration.triple_classification import fit_triple_classifier
from cabkgc_hf.training.folds import sample_folds

BYTES_PER_TRIPLE = 150  # in the graph's indexes
MIN_VALIDATION_FRACTION = 0.01  # of the training triples; fewer are too few for calibration
_CLASSIFIER_FIT_LOCK = Lock()
hold_during_fork(_CLASSIFIER_FIT_LOCK)


def build_untrained_checkpoint(
    graph: KnowledgeGraph, descriptions: Mapping[str, str], **settings: Any
) -> Checkpoint:
    """Fit the graph's statistics, and adapt the pretrained calibration to the graph.

    Args:
        graph: The graph to predict on.
        descriptions: Description texts by id.
        **settings: Passed to `CabKgcProcessor.from_graph`. Retriever settings are rejected.
    """
    unsupported = [name for name in ENCODER_SETTINGS if name in settings]
    unsupported += ["the paper's recipe"] * (settings.get("recipe") == "paper")
    unsupported += ["--no-evidence"] * (settings.get("evidence") is False)
    if unsupported:
        raise CabKgcError(
            f"Without training there is no encoder, so {unsupported[0]} cannot be used. Leave it "
            "out, or train with an effort above 0."
        )
    hint = "Use a larger machine or a part of the graph."
    check_memory(BYTES_PER_TRIPLE * len(graph.splits["train"]), "This graph", hint)
    processor = CabKgcProcessor.from_graph(
        graph, descriptions, **graph.size_defaults.untrained_settings | settings
    )
    checkpoint = attach_pretrained_model(processor)
    snapshot = processor.get_statistics_snapshot()
    processor.set_statistics(statistics := snapshot.fit_statistics())
    adapt_calibration(checkpoint, snapshot.with_statistics(statistics))
    return checkpoint


def use_pretrained_calibrator(model: CabKgcForTailPrediction, processor: CabKgcProcessor) -> None:
    """Give a trained model the pretrained calibrator, adapted as with no training."""
    feature_indices = model.schema.get_indices(model.config.shared_columns)
    model.calibrator.load_pretrained_weights(load_pretrained_state("calibrator"), feature_indices)
    adapt_calibration(Checkpoint(model, processor), processor.evaluation_snapshot)


def get_recalibrated_model(
    checkpoint: Checkpoint, snapshot: GraphSnapshot
) -> CabKgcForTailPrediction:
    """Return a copy of the model with `adapt_calibration` repeated on `snapshot`.

    This removes the effect of other triples on the probabilities that training did not fit. If
    training fitted all of them, the model itself is returned.
    """
    first_relation = 0
    if checkpoint.model.has_retriever:  # training gives all of its relations the same scaling
        scaling = checkpoint.model.calibrator.relation_scaling
        scaled_relations = (scaling != scaling[0]).any(1).nonzero()
        if not len(scaled_relations):
            return checkpoint.model
        first_relation = to_forward_relation(int(scaled_relations[0]))
    copied = replace(checkpoint, model=deepcopy(checkpoint.model))
    adapt_calibration(copied, snapshot, first_relation)
    return copied.model


def can_calibrate_on(graph: KnowledgeGraph, validation: np.ndarray, train: np.ndarray) -> bool:
    """Return whether the `validation` triples suffice for Platt scaling, given `train`."""
    return not graph.is_split_by_entity and len(validation) > MIN_VALIDATION_FRACTION * len(train)


def adapt_calibration(
    checkpoint: Checkpoint, base_snapshot: GraphSnapshot, first_relation: int = 0
) -> None:
    """Adapt the calibration to the graph, from how often predictions hit held-out triples.

    A graph's completeness and regularity shift its probabilities more than graph features show.

    Args:
        checkpoint: Its model is modified in place.
        base_snapshot: A snapshot with fitted statistics. The validation triples outside it are the
            positives; if they are too few or the split is by entity, a fold of it is held out.
        first_relation: The lowest directed relation id to adapt. Lower ids were calibrated by
            training and are left unchanged.
    """
    graph, triples, snapshot = checkpoint.graph, base_snapshot.triples, base_snapshot
    held_out = subtract_triples(graph.splits["validation"], triples)
    train = triples[triples[:, 1] >= first_relation]
    held_out = held_out[held_out[:, 1] >= first_relation]
    if not can_calibrate_on(graph, held_out, train):
        equivalences = graph.equivalences.keep_jointly_held_out(train, held_out)
        folds = sample_folds(train, 1, 0, equivalences, graph.target_relation) if len(train) else []
        held_out = train[folds[0]] if folds else train[:0]
        snapshot = checkpoint.processor.create_snapshot(subtract_triples(triples, held_out))
        snapshot = snapshot.with_statistics(snapshot.fit_statistics())
    fit_relation_scaling(checkpoint.model, snapshot, held_out, first_relation)
    if graph.is_split_by_entity and not first_relation:
        fit_cold_start(checkpoint.model, base_snapshot)


def ensure_triple_classifier(checkpoint: Checkpoint) -> Checkpoint:
    """Fit an untrained model's `claim_probability` on first use, so other tasks do not wait."""
    model = checkpoint.model
    if not model.has_retriever:
        with _CLASSIFIER_FIT_LOCK:
            if not model.calibrator.negative_network.fitted:
                fit_triple_classifier(model, checkpoint.processor)
    return checkpoint
