"""The `Trainer` runs of `cabkgc train`: one for each fold, then a last pass over all triples."""

import os
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from transformers import TrainingArguments

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.inference.loading import validate_model_processor_pair
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime import process_group
from cabkgc_hf.training import recipes
from cabkgc_hf.training.callbacks import ConvergenceCallback
from cabkgc_hf.training.collator import CabKgcCollator, IndexedTriples, build_retriever_examples
from cabkgc_hf.training.folds import create_folds, divide_effort, validate_effort_and_folds
from cabkgc_hf.training.metrics import EncoderMetrics
from cabkgc_hf.training.reranker_examples import RerankerExamples
from cabkgc_hf.training.run import TrainingRun, create_training_snapshot
from cabkgc_hf.training.trainer import use_single_gpu

# The numbers of validation triples for metrics that report progress, and that stop training.
MAX_MONITORING_TRIPLES, MAX_EARLY_STOPPING_TRIPLES = 150, 3000
SCALED_ARGUMENTS = ("num_train_epochs", "learning_rate", "per_device_train_batch_size")
BEST_EPOCH_ARGUMENTS = {
    "eval_strategy": "epoch",
    "eval_steps": None,
    "save_strategy": "best",
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "mrr",
}


def training_stages(
    model: CabKgcForTailPrediction,
    processor: CabKgcProcessor,
    validation: Any = None,
    *,
    output_dir: str | os.PathLike[str],
    seed: int = 0,
    effort: float = 1.0,
    folds: int | None = None,
    **arguments: Any,
) -> Iterator[dict[str, Any]]:
    """Yield the Trainer's keyword arguments for each stage. Train each before taking the next.

    The first stage is the ordinary run of `training/run.py`, under tuned arguments. With several
    folds, each has such a run, and the last fits the reranker on the examples of all. The retriever
    then makes a short pass over all triples, for which the calibration waits. A model without a
    reranker to train has one stage.

    Args:
        model: The model to train.
        processor: The model's processor, which holds the training triples.
        validation: Validation triples. Defaults to the processor's validation split.
        output_dir: The directory for checkpoints and the final model.
        seed: The random seed.
        effort: Multiplies the amount of training, through epochs and folds.
        folds: The number of folds, from 1 to 10. Defaults to a value based on the graph's size.
        **arguments: Passed to `TrainingArguments`. The last pass halves the epochs and the learning
            rate.
    """
    validate_effort_and_folds(effort, folds)
    process_group.init_process_group()
    validate_model_processor_pair(model, processor)
    metrics, train = EncoderMetrics(processor, validation), processor.graph.splits["train"]
    fold_triples, effort = _choose_folds(model, metrics, folds, effort, seed)
    fold_count = len(fold_triples)
    examples: dict[int, RerankerExamples] = {}
    overrides = {name: arguments.pop(name) for name in SCALED_ARGUMENTS if name in arguments}
    initial_weights = deepcopy(model.retriever.state_dict()) if fold_count > 1 else None
    if model.reranker is not None and model.reranker.trained:
        fit_statistics = processor.evaluation_snapshot.fit_statistics  # `add` only remaps them
        processor.set_statistics(process_group.run_on_main_process(fit_statistics))

    for index, fold in enumerate([*fold_triples, None]):
        is_last, is_last_pass = index == fold_count, index == fold_count > 0
        if initial_weights and not is_last:
            model.retriever.load_state_dict(initial_weights)
        snapshot = create_training_snapshot(processor, train, fold)
        dataset, size_defaults = build_retriever_examples(snapshot), snapshot.graph.size_defaults
        stage_arguments = recipes.get_common_arguments(size_defaults)
        stage_arguments["seed"] = seed
        if not is_last_pass:
            hyperparameters = recipes.get_retriever_arguments(
                model.config, size_defaults, len(dataset), effort, overrides
            )
            name = f"encoder, fold {index + 1} of {fold_count}" if fold_count > 1 else "encoder"
        stops_early = bool(processor.settings.encoder and len(metrics.triples) and not is_last_pass)
        run = TrainingRun(
            processor,
            metrics,
            snapshot,
            seed,
            fold,
            fold_count=fold_count,
            fits_reranker=index == fold_count - 1,
            calibrates=is_last,
            examples=examples,
            model=model,
        )
        stage = _build_stage(run, dataset, index, stops_early)
        stage_arguments["eval_strategy"] = "no" if stage["eval_dataset"] is None else "steps"
        stage_arguments |= {"run_name": name} | hyperparameters
        stage_arguments |= (BEST_EPOCH_ARGUMENTS if stops_early else {}) | arguments
        directory = Path(output_dir)
        if not is_last:  # the Trainer pushes no path that starts with "_"
            directory, stage_arguments["push_to_hub"] = (
                directory / "_stages" / str(index + 1),
                False,
            )
        with process_group.preserve_launch_settings():
            args = TrainingArguments(str(directory), **stage_arguments)
        use_single_gpu(args)
        initial_checksum = _compute_checksum(model.retriever)
        yield stage | {"args": args}
        if run.epochs is None:
            if _compute_checksum(model.retriever) == initial_checksum:
                raise CabKgcError(
                    f"The {name} stage was not trained. Each is built from the ones before it, "
                    "so train each before taking the next: "
                    "for stage in training_stages(...): Trainer(model, **stage).train()"
                )
            run.finish(model, args.num_train_epochs)  # the user loaded an earlier run's weights
        if index == fold_count - 1:
            name = "last pass"
            hyperparameters = recipes.get_last_pass_arguments(
                size_defaults, hyperparameters, run.epochs or 0
            )


def _build_stage(
    run: TrainingRun, dataset: IndexedTriples, stage_index: int, stops_early: bool
) -> dict[str, Any]:
    """Return the Trainer's keyword arguments, except `args`."""
    assert run.model is not None
    triple_count = run.snapshot.graph.size_defaults.scale_query_count(
        MAX_EARLY_STOPPING_TRIPLES if stops_early else MAX_MONITORING_TRIPLES
    )
    # The triples are sorted by hash, so a prefix is a random sample.
    queries = run.snapshot.build_queries(run.validation.triples[:triple_count]).reshape(-1, 3)
    collator = CabKgcCollator(run.processor, run.model.config, seed=(run.seed, stage_index))
    collator.run = run
    return run.validation.trainer_options() | {
        "train_dataset": dataset,
        "eval_dataset": queries.view(IndexedTriples) if len(queries) else None,
        "data_collator": collator,
        "processing_class": run.processor,
        "callbacks": [ConvergenceCallback()] if stops_early else [],
    }


def _choose_folds(
    model: CabKgcForTailPrediction,
    validation: EncoderMetrics,
    folds: int | None,
    effort: float,
    seed: int,
) -> tuple[list[np.ndarray], float]:
    """Return the (triples, 3) array of each fold, and the effort that is left for epochs."""
    if model.reranker is None or model.reranker.trained:
        if folds is not None:
            raise CabKgcError("folds has no effect without a reranker to train. Leave it out.")
        return [], effort
    if model.retriever.seen.any():
        raise CabKgcError(
            "This model's retriever is trained already, so it has seen the triples that must be "
            "held out to train its reranker. "
            "Start from CabKgcForTailPrediction(processor.default_config())."
        )
    graph = validation.processor.graph
    train = graph.splits["train"]
    # A pretrained encoder is too slow to train more than once.
    if folds is None and not validation.processor.settings.encoder:
        if model.config.matcher_width:  # the text bi-encoder would overfit with more epochs
            folds, effort = divide_effort(len(train), effort)
            effort = min(effort, 1)
        else:
            folds, effort = divide_effort(
                len(train), effort * graph.size_defaults.effort_without_bi_encoder
            )
    masks = create_folds(
        graph, validation.triples, folds or 1, seed, bool(model.config.matcher_width)
    )
    return [train[mask] for mask in masks], effort


def _compute_checksum(module: nn.Module) -> list[float]:
    """Compute each weight's norm on the CPU, so that rounding is independent of the device."""
    return [weight.detach().cpu().norm().item() for weight in module.parameters()]
