"""One `Trainer` run, which trains the whole model.

The retriever memorizes its targets, so a fold of the training triples is held out from it. The
Trainer optimizes the retriever on the rest. After its last step, the reranker and the calibrator
are fitted on the fold. They have optimizers of their own, because a learning rate that suits a
retriever may not suit them.
"""

import logging
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainingArguments

from cabkgc_hf.errors import CabKgcError, DivergedError
from cabkgc_hf.graph.triples import (
    append_inverses,
    create_empty_triples,
    intersect_triples,
    subtract_triples,
    union_triples,
)
from cabkgc_hf.inference.loading import validate_model_processor_pair
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.allocator import release_free_memory
from cabkgc_hf.runtime.arrays import compute_fingerprint
from cabkgc_hf.training.calibration.probabilities import calibrate_model
from cabkgc_hf.training.collator import IndexedTriples
from cabkgc_hf.training.folds import create_folds
from cabkgc_hf.training.metrics import EncoderMetrics
from cabkgc_hf.training.reranker import choose_interpolation_weights, fit_reranker
from cabkgc_hf.training.reranker_examples import RerankerExamples
from cabkgc_hf.training.training_data import read_training_triples, record_training_triples
from cabkgc_hf.training.untrained import can_calibrate_on, use_pretrained_calibrator

logger = logging.getLogger(__name__)

MAX_QUERIES_PER_FOLD = 60_000  # each takes about 20 kB
MAX_UNANSWERED_QUERIES = 12_000  # over all folds
# A calibrator fitted on fewer examples orders the top ten worse than the pretrained one does.
MIN_CALIBRATION_EXAMPLES = 500


@dataclass(eq=False)
class TrainingRun:
    """The data of one run, and the steps that precede and follow the retriever's training.

    Attributes:
        processor: The model's processor.
        validation: The triples on which the reranker's interpolation weights are chosen.
        snapshot: The triples that the retriever may train on.
        seed: The seed for the reranker's examples and training.
        fold: (triples, 3), held out from `snapshot` for the reranker's examples, if any are.
        fold_count: The number of runs that pool their examples.
        fits_reranker: Whether this run has the last of those folds.
        calibrates: Whether no later run will change the retriever.
        examples: The examples of each fold so far, by its fingerprint. Without any, the reranker
            and the calibrator are frozen.
        model: The model of `training_stages`. A Trainer with `model_init` trains another instance,
            which receives its weights and returns them trained.
        epochs: The number of epochs that the retriever trained, or None until the run has ended.
    """

    processor: CabKgcProcessor
    validation: EncoderMetrics
    snapshot: GraphSnapshot
    seed: int
    fold: np.ndarray | None = None
    fold_count: int = 1
    fits_reranker: bool = True
    calibrates: bool = True
    examples: dict[int, RerankerExamples] = field(default_factory=dict)
    model: CabKgcForTailPrediction | None = None
    epochs: float | None = None
    _initial_weights: dict[str, Tensor] | None = None
    _relations: np.ndarray | slice = field(default_factory=lambda: slice(None))

    @classmethod
    def from_triples(
        cls,
        model: CabKgcForTailPrediction,
        processor: CabKgcProcessor,
        triples: np.ndarray,
        seed: int,
    ) -> "TrainingRun":
        """Plan a run on (n, 3) `triples`, with a fold if the retriever has never trained on it."""
        graph, validation, folds = processor.graph, EncoderMetrics(processor), []
        train = graph.splits["train"]
        if model.reranker is not None and not model.reranker.trained:
            masks = create_folds(
                graph, validation.triples, 1, seed, bool(model.config.matcher_width)
            )
            folds = [train[mask] for mask in masks]
        if folds and model.retriever.seen.any() and not _was_held_out(model, folds[0]):
            logger.warning(
                "The retriever has trained on all triples, so none is left to train the reranker "
                "on. To train both, start from a new model."
            )
            folds = []
        if folds and (omitted_count := len(subtract_triples(train, triples))):
            logger.warning(
                "The processor has %d training triples that the training set lacks. The model "
                "reads them, so to evaluate on them, give them to the processor as `test`.",
                omitted_count,
            )
        if model.reranker is not None and not model.reranker.enabled:
            logger.warning(
                "This model does not use its retriever, so only its graph and rules will learn. "
                "To train all of it again, start from a new model."
            )
        if len(graph.added_triples):
            train = union_triples(train, intersect_triples(triples, graph.dropped_triples))
        snapshot = create_training_snapshot(processor, train, *folds)
        return cls(processor, validation, snapshot, seed, *folds)

    def begin(self, model: CabKgcForTailPrediction, triples: np.ndarray, is_resumed: bool) -> None:
        """Prepare `model` and the processor for training on the (n, 3) `triples`."""
        if self.model is not None and model is not self.model:
            self._copy_initial_weights(self.model, model, is_resumed)
        if model.retriever.seen.any():  # `add` makes models that share these tensors' memory
            for tensor in model.retriever.state_dict(keep_vars=True).values():
                tensor.data = tensor.data.clone()
        self.processor.training_snapshot = self.snapshot
        self._relations = np.unique(append_inverses(triples)[:, 1])
        self._fit_missing_statistics(model)
        # The retriever marks the entities in its batches, but each process sees only its shard.
        model.retriever.seen[triples[:, ::2].ravel()] = True
        if model.reranker is not None and not model.reranker.trained:
            fingerprint = 0 if self.fold is None else _compute_fold_fingerprint(self.fold)
            model.reranker.held_out_fold.fill_(fingerprint)
        release_free_memory()

    def finish(
        self, model: CabKgcForTailPrediction, epochs: float, label_smoothing: float = 0.0
    ) -> None:
        """Fit the reranker and the calibrator of `model`, whose retriever trained for `epochs`."""
        self._fit_missing_statistics(model)
        reranker, examples = model.eval().reranker, RerankerExamples()
        is_frozen = reranker is None or (reranker.trained and not reranker.held_out_fold)
        if self.fold is not None and not is_frozen:
            self.examples[_compute_fold_fingerprint(self.fold)] = self._build_examples(model)
        for fold_examples in () if is_frozen else self.examples.values():
            examples.extend(fold_examples)
        if examples.train and self.fits_reranker and reranker and not reranker.trained:
            fit_reranker(model, examples, self.validation, self.seed, label_smoothing)
        if self.calibrates:
            self._calibrate(model, examples)
        if self.model is not None and model is not self.model:
            self.model.to(model.device).load_state_dict(model.state_dict())
        self.epochs = epochs
        release_free_memory()

    def _calibrate(self, model: CabKgcForTailPrediction, examples: RerankerExamples) -> None:
        """Choose the interpolation weights and fit the calibrator, if there are `examples`."""
        reranker, processor, held_out_data = model.reranker, self.processor, None
        if reranker and examples.train:
            if model.pretrained_reranker:
                choose_interpolation_weights(model, examples, self.validation)
            reranker.held_out_fold.zero_()
            prefers_pretrained = len(examples.train) < MIN_CALIBRATION_EXAMPLES
            # Otherwise it would be adapted on triples that the retriever has trained on.
            graph = processor.graph
            validation = subtract_triples(graph.splits["validation"], graph.evaluation_context)
            prefers_pretrained &= can_calibrate_on(graph, validation, graph.evaluation_context)
            if model.pretrained_reranker and (prefers_pretrained or not reranker.enabled):
                use_pretrained_calibrator(model, processor)
            else:
                held_out_data = examples.positives[0], examples.iter_calibration_examples
        elif reranker and model.pretrained_reranker:
            # Those of the added relations that the retriever has now learned.
            reranker.strength[self._relations] = reranker.strength.max()
        calibrate_model(model, processor, self.validation.triples, held_out_data)

    def _fit_missing_statistics(self, model: CabKgcForTailPrediction) -> None:
        """Fit the statistics in one process. A checkpoint needs them to be a whole model."""
        if model.uses_graph_features and self.processor.statistics is None:
            snapshot = self.processor.evaluation_snapshot
            self.processor.set_statistics(
                process_group.run_on_main_process(snapshot.fit_statistics)
            )

    def _build_examples(self, model: CabKgcForTailPrediction) -> RerankerExamples:
        """Extract the features of the fold's queries, with statistics that exclude the fold."""
        snapshot, examples = self.snapshot, RerankerExamples()
        assert self.fold is not None
        statistics = process_group.run_on_main_process(snapshot.fit_statistics)
        max_answered, max_unanswered = map(
            snapshot.graph.size_defaults.scale_query_count,
            (MAX_QUERIES_PER_FOLD, MAX_UNANSWERED_QUERIES // self.fold_count),
        )
        with model.retriever.use_bfloat16_logits():
            examples.add_training_examples(
                model,
                snapshot.with_statistics(statistics),
                self.fold,
                self.validation.known,
                max_answered,
                max_unanswered,
                self.seed,
            )
        return examples

    def _copy_initial_weights(self, source: nn.Module, target: nn.Module, is_resumed: bool) -> None:
        source_shapes, target_shapes = (
            {name: tensor.shape for name, tensor in module.state_dict().items()}
            for module in (source, target)
        )
        if source_shapes != target_shapes:
            raise CabKgcError(
                "The Trainer's model has different weight shapes than the `model` passed to "
                "training_stages. Create both from the same config."
            )
        # Every trial starts from the same weights.
        self._initial_weights = self._initial_weights or deepcopy(source.state_dict())
        if not is_resumed:
            target.load_state_dict(self._initial_weights)


def create_training_snapshot(
    processor: CabKgcProcessor, triples: np.ndarray, fold: np.ndarray | None = None
) -> GraphSnapshot:
    """Return the snapshot of `triples`, which include the training split, without `fold`."""
    if fold is None and not len(processor.graph.added_triples):
        return processor.evaluation_snapshot
    fold = create_empty_triples() if fold is None else fold
    return processor.create_snapshot(subtract_triples(triples, fold))


def _compute_fold_fingerprint(fold: np.ndarray) -> int:
    return compute_fingerprint([np.ascontiguousarray(fold, np.int64)])


def _was_held_out(model: CabKgcForTailPrediction, fold: np.ndarray) -> bool:
    """Return whether all of the retriever's earlier training has held out `fold`."""
    assert model.reranker is not None
    return int(model.reranker.held_out_fold) == _compute_fold_fingerprint(fold)


def find_model(wrapped_model: Any) -> CabKgcForTailPrediction | None:
    """Return this package's model among the modules of `wrapped_model`, if any."""
    modules = wrapped_model.modules()
    return next((module for module in modules if isinstance(module, CabKgcForTailPrediction)), None)


class TrainingRunCallback(TrainerCallback):
    """Drives a `TrainingRun`, and raises `DivergedError` if a weight is not finite.

    Args:
        processor: The model's processor.
        dataset: The Trainer's training set.
        run: The run that `training_stages` planned. By default it is planned from `dataset`.
    """

    def __init__(self, processor: CabKgcProcessor, dataset: Any, run: TrainingRun | None) -> None:
        self._processor, self._dataset, self._run = processor, dataset, run
        self._is_finished = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Record the training triples in the graph, and hold out the fold."""
        model, processor = find_model(kwargs["model"]), self._processor
        assert model is not None
        self._model, self._is_finished = model, False
        if self._run is None or self._run.model is model:
            validate_model_processor_pair(model, processor)
        if isinstance(self._dataset, IndexedTriples):
            triples = processor.graph.splits["train"]
        else:
            triples = self._record_triples(args)
        if self._run is None:
            self._run = TrainingRun.from_triples(model, processor, triples, args.seed)
        triples = intersect_triples(triples, self._run.snapshot.triples)
        self._run.begin(model, triples, is_resumed=state.global_step > 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Finish the run at the last step, so that the last evaluation and checkpoint are whole."""
        if state.global_step >= state.max_steps and not args.load_best_model_at_end:
            self.on_train_end(args, state, control)
        elif control.should_log or control.should_evaluate or control.should_save:
            self._check_weights(args)  # not at each step, since it costs as much as one

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Finish the run, if it stopped early or the Trainer has loaded the best checkpoint."""
        if not self._is_finished:
            assert self._run is not None
            self._check_weights(args)
            self._run.finish(self._model, state.epoch or 0.0, args.label_smoothing_factor)
            self._check_weights(args)
            self._is_finished = True

    def _record_triples(self, args: TrainingArguments) -> np.ndarray:
        processor = self._processor
        triples = read_training_triples(self._dataset, args, processor.graph)
        if self._model.has_retriever:  # otherwise the first step raises an error
            graph = record_training_triples(processor.graph, triples)
            if graph is not processor.graph:
                processor.set_graph(graph)
                self._model.config.processor_fingerprint, self._run = processor.fingerprint, None
        return triples

    @torch.no_grad()
    def _check_weights(self, args: TrainingArguments) -> None:
        if not all(weight.float().sum().isfinite() for weight in self._model.parameters()):
            raise DivergedError(
                "Training diverged: some weights are not finite. "
                f"Train again with a learning rate below {args.learning_rate:g}."
            )
