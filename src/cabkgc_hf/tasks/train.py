"""`train`: train, save and validate a model in one call."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from cabkgc_hf.checkpoint.files import check_model_output, read_training_record
from cabkgc_hf.checkpoint.format import GRAPH_FILE
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.features.text.name_encoder import LARGER_NAME_ENCODER
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.merging import add_training_triples
from cabkgc_hf.inference.loading import Checkpoint, load_checkpoint
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.context.settings import ContextSettings
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor, should_use_bi_encoder
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.limits import check_memory
from cabkgc_hf.tasks.evaluate import evaluate
from cabkgc_hf.tasks.model_card import get_example_query, save_with_card, write_card
from cabkgc_hf.tasks.model_input import (
    READ_OPTIONS,
    log_data_summary,
    log_graph_summary,
    resolve_split_options,
)
from cabkgc_hf.tasks.review import check_review_list, report_verdict_effects
from cabkgc_hf.training.folds import validate_effort_and_folds
from cabkgc_hf.training.run_directory import RunDirectory, build_run_signature, compute_run_id
from cabkgc_hf.training.runner import run_stages
from cabkgc_hf.training.stages import MAX_EARLY_STOPPING_TRIPLES
from cabkgc_hf.training.untrained import BYTES_PER_TRIPLE, build_untrained_checkpoint

logger = logging.getLogger(__name__)

MIN_EFFORT_FOR_LARGER_NAME_ENCODER = 4


def train(
    data: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    target_relation: str | None = None,
    split_by: str | None = None,
    time_column: str | int | None = None,
    start_from: Any = None,
    replace: bool = False,
    effort: float = 1.0,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    folds: int | None = None,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model on `data`, save it, and evaluate it on a sample of the validation triples.

    Args:
        data: The graph, in any form that `load_data` accepts.
        output: The model directory. The default is the name of the data, followed by "-model".
        target_relation: The one relation to predict. In unsplit data, only its triples are held
            out.
        split_by: How to hold out triples of unsplit data: "fact" (the default) for single triples,
            "head" or "tail" for all triples of some entities, or "time" for the latest triples.
        time_column: The name or position of the timestamp column. It implies a split by time.
        start_from: A model to continue training. It keeps its settings, and `data` is added to its
            graph.
        replace: With `start_from`, make `data` the whole graph.
        effort: A multiplier of the retriever's training work, through epochs and folds. 0 trains
            nothing, and saves a model that uses only the pretrained reranker.
        epochs: The retriever's number of epochs. The default depends on the graph.
        learning_rate: The retriever's learning rate. The default depends on the recipe.
        batch_size: The retriever's batch size per process. The default depends on the graph.
        folds: The number of held-out folds, from 1 to 10, that the reranker is trained on. The
            default depends on the graph.
        seed: The random seed, from 0 to 2**32 - 1. It does not affect the splits.
        resume: Continue an interrupted run that had the same arguments.
        overwrite: Replace a model that already exists in `output`.
        **settings: The keywords of `load_data`, `recipe`, and the fields of `ContextSettings` and
            `CabKgcConfig`.

    Returns:
        What `cabkgc train --json` prints: `output`, `entities`, `relations`, `facts` (the size of
        each split), `repeats_dropped`, `seconds`, `example_query`, and `validation`, which is the
        report of `evaluate`, or None without validation triples.
    """
    start_time = time.monotonic()
    process_group.init_process_group()
    arguments = _build_trainer_arguments(epochs, learning_rate, batch_size, seed)
    if effort == 0:
        training_options = {
            "epochs": epochs,
            "learning_rate": learning_rate,
            "batch_size": batch_size,
        }
        _check_no_training_options(
            training_options | {"folds": folds, "--from": start_from}, settings
        )
    else:
        validate_effort_and_folds(effort, folds)
    arguments |= {"effort": effort, "folds": folds}
    read_options = {name: settings.pop(name) for name in READ_OPTIONS if name in settings}
    context_settings, model_settings = _split_settings(settings)
    if start_from is None and replace:
        raise CabKgcError("--replace swaps the graph of a model given with --from. Leave it out.")
    split_by, time_column = resolve_split_options(split_by, time_column)
    split_options = {"target_relation": target_relation, "split_by": split_by}
    conflicting_options = [*settings, *filter(split_options.get, split_options)]
    if start_from is not None and conflicting_options:
        raise CabKgcError(
            f"A model given with --from keeps its own {conflicting_options[0]}. Leave that out."
        )
    graph_data = load_data(data, time_column=time_column, **read_options)
    output = Path(output or f"{graph_data.source.split('/')[-1].split('.')[0]}-model").expanduser()
    saved_run_id = (
        read_training_record(output).get("run")
        if resume and (output / GRAPH_FILE).exists()
        else None
    )
    check_model_output(output, overwrite or bool(saved_run_id))
    log_data_summary(graph_data)
    base_checkpoint = None if start_from is None else load_checkpoint(start_from)
    if base_checkpoint:
        check_review_list(graph_data, replace, accept_all=False)
        graph = add_training_triples(base_checkpoint.graph, graph_data, replace)
        report_verdict_effects(base_checkpoint.graph, graph, graph_data)
    else:
        graph = build_graph(graph_data, (), target_relation, split_by)
    descriptions, repeats_dropped = graph_data.descriptions, graph_data.repeats_dropped
    del graph_data  # its string tables take several times the memory of the graph
    if effort:
        _check_training_memory(
            graph, base_checkpoint.model.config.to_dict() if base_checkpoint else model_settings
        )
    log_graph_summary(graph)
    run = build_run_signature(graph, descriptions, arguments | settings, base_checkpoint)

    def create_initial_checkpoint() -> Checkpoint:
        set_seed(seed)
        if base_checkpoint:
            return base_checkpoint.adapt_to_graph(graph, descriptions, for_training=True)
        processor = _create_processor(graph, descriptions, effort, context_settings)
        return Checkpoint(
            CabKgcForTailPrediction(processor.default_config(**model_settings)), processor
        )

    is_saved, run_directory = saved_run_id == compute_run_id(run), RunDirectory(output)
    check_model_output(output, overwrite or is_saved)
    with run_directory.lock_for_run(run, resume, overwrite):
        if is_saved:
            checkpoint, record = load_checkpoint(output), read_training_record(output)
        else:
            if effort:
                checkpoint = run_directory.get_initial_checkpoint(create_initial_checkpoint)
                stages = run_stages(checkpoint, run_directory, arguments)
            else:
                checkpoint = build_untrained_checkpoint(graph, descriptions, **context_settings)
                stages = []
            record = {"seed": seed, "run": compute_run_id(run), "stages": stages}
            process_group.run_on_main_process(
                lambda: save_with_card(checkpoint, output, overwrite, record)
            )

    checkpoint.model.name_or_path, report = str(output), None
    if graph.can_score_split("validation"):
        max_triples = graph.size_defaults.scale_query_count(MAX_EARLY_STOPPING_TRIPLES)
        report = evaluate(checkpoint, split="validation", max_facts=max_triples, distributed=True)
        process_group.run_on_main_process(
            lambda: write_card(output, checkpoint, report, record, ".")
        )
    return {
        "output": str(output),
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "facts": {split: len(triples) for split, triples in graph.splits.items()},
        "repeats_dropped": repeats_dropped,
        "validation": report,
        "seconds": time.monotonic() - start_time,
        "example_query": get_example_query(graph),
    }


def _create_processor(
    graph: KnowledgeGraph, descriptions: Mapping[str, str], effort: float, settings: dict[str, Any]
) -> CabKgcProcessor:
    """Create the processor for `graph`.

    At a high `effort`, the names are embedded again with a larger name encoder, if they prove
    predictive and `settings` selects no encoder.
    """
    processor = CabKgcProcessor.from_graph(graph, descriptions, **settings)
    has_explicit_encoder = (
        settings.keys() & {"name_encoder", "static_names"} or processor.settings.encoder
    )
    if (
        effort < MIN_EFFORT_FOR_LARGER_NAME_ENCODER
        or has_explicit_encoder
        or not processor.name_embeddings
    ):
        return processor
    if not should_use_bi_encoder(graph, processor.name_embeddings):
        return processor
    logger.info(
        "Names matter in this graph, so this effort reads them with %s.", LARGER_NAME_ENCODER
    )
    return CabKgcProcessor.from_graph(
        graph, descriptions, name_encoder=LARGER_NAME_ENCODER, **settings
    )


def _check_no_training_options(options: dict[str, Any], settings: dict[str, Any]) -> None:
    """Raise an error if any option or setting is given that has no effect with `effort=0`."""
    unused = [name for name, value in options.items() if value is not None]
    unused += [name for name in settings if name in CabKgcConfig.__annotations__]
    if unused:
        raise CabKgcError(
            f"An effort of 0 trains nothing, so it does not go with {unused[0]}. Leave one out. "
            "To give a model more facts without training, use `cabkgc add`."
        )


def _check_training_memory(graph: KnowledgeGraph, model_settings: dict[str, Any]) -> None:
    """Raise an error if the estimated memory for training exceeds the available memory.

    Each weight has a gradient and Adam's two moments, and each triple is in several indexes.
    """
    embedding_dim = model_settings.get("product_width", graph.size_defaults.complex_dim)
    embedding_dim += model_settings.get("reader_width", CabKgcConfig.reader_width)
    bytes_per_weight = 4 if torch.cuda.is_available() else 16  # a GPU holds all but the first copy
    check_memory(
        bytes_per_weight * embedding_dim * len(graph.entities)
        + BYTES_PER_TRIPLE * len(graph.splits["train"]),
        "Training on this graph",
        "Use a larger machine or a part of the graph, or in Python a smaller product_width.",
    )


def _build_trainer_arguments(
    epochs: int | None, learning_rate: float | None, batch_size: int | None, seed: int
) -> dict[str, Any]:
    """Validate the options of `train`, and convert them to `TrainingArguments` keywords."""
    if not 0 <= seed < 2**32:
        raise CabKgcError(f"The seed must lie between 0 and {2**32 - 1}, not {seed}.")
    arguments: dict[str, Any] = {"seed": seed, "disable_tqdm": True}
    for name, argument, value in (
        ("epochs", "num_train_epochs", epochs),
        ("learning_rate", "learning_rate", learning_rate),
        ("batch_size", "per_device_train_batch_size", batch_size),
    ):
        if value is not None:
            if not value > 0:
                raise CabKgcError(f"{name} must be above 0, not {value}.")
            arguments[argument] = value
    return arguments


def _split_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Validate `settings`, and split them into the processor's and the model's."""
    context_keys = {"recipe", *(field.name for field in fields(ContextSettings))}
    model_keys = CabKgcConfig.__annotations__.keys()
    if unknown := settings.keys() - context_keys - model_keys:
        raise CabKgcError(
            f"Unknown setting {unknown.pop()!r}. The settings are the fields of ContextSettings "
            "and of CabKgcConfig."
        )
    model_settings = {name: value for name, value in settings.items() if name not in context_keys}
    CabKgcConfig(**model_settings)  # rejects an invalid value before the names are embedded
    return {name: value for name, value in settings.items() if name in context_keys}, model_settings
