"""Runs the stages for `train`, saving resumable checkpoints and tracking the best weights."""

import math
import shutil
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback

from cabkgc_hf.checkpoint.files import read_tensors, translate_serialization_errors
from cabkgc_hf.errors import CabKgcError, DivergedError
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.runtime import process_group
from cabkgc_hf.training.callbacks import StageProgressCallback
from cabkgc_hf.training.run_directory import RunDirectory
from cabkgc_hf.training.stages import training_stages

SAVE_INTERVAL_SECONDS = 60.0


def run_stages(
    checkpoint: Checkpoint, run_directory: RunDirectory, arguments: dict[str, Any]
) -> list[dict[str, Any]]:
    """Train the checkpoint's model through all stages.

    A stage that an earlier run finished is loaded, but the graph features that follow it are
    extracted again.

    Args:
        checkpoint: The model, which is trained in place, and its processor.
        run_directory: Holds the state from which an interrupted run resumes.
        arguments: Keyword arguments for `training_stages`.

    Returns:
        For each stage, its name, epochs, learning rate, batch size and log.
    """
    model, best = checkpoint.model, _BestWeightsCallback()
    stages = training_stages(
        model, checkpoint.processor, output_dir=run_directory.path / "trainer", **arguments
    )
    try:
        return [
            _train_or_load_stage(model, stage, stage_id, run_directory, best)
            for stage_id, stage in enumerate(stages, 1)
        ]
    except DivergedError as error:
        if best.weights is None:
            raise
        model.load_state_dict(best.weights)
        process_group.run_on_main_process(lambda: run_directory.save_checkpoint("best", checkpoint))
        raise DivergedError(
            f"{error} The best model before that is kept in {run_directory.path / 'best'}, "
            "without calibrated probabilities. --overwrite starts again and deletes it."
        ) from error


def _train_or_load_stage(
    model: nn.Module,
    stage: dict[str, Any],
    stage_id: int,
    run_directory: RunDirectory,
    best_weights_callback: TrainerCallback,
) -> dict[str, Any]:
    state_file, name = f"stage-{stage_id}.json", stage["args"].run_name
    weights_path = run_directory.path / f"stage-{stage_id}.safetensors"
    saved_state = run_directory.read_json(state_file) or {}
    if "record" in saved_state:
        model.load_state_dict(_read_weights(weights_path))
        stage["data_collator"].run.finish(model, saved_state["record"]["epochs"])
        return saved_state["record"]
    stage["callbacks"] += [
        StageProgressCallback(name),
        best_weights_callback,
        _PeriodicSaveCallback(run_directory, state_file),
    ]
    del stage["processing_class"]  # these checkpoints do not need the graph
    with translate_serialization_errors(run_directory.path):
        record = {"name": name} | _run_trainer(model, stage, saved_state.get("checkpoint"))
        if process_group.is_main_process():
            save_file({k: v.contiguous() for k, v in model.state_dict().items()}, weights_path)
            run_directory.write_json(state_file, {"record": record})
            shutil.rmtree(stage["args"].output_dir, ignore_errors=True)
    stage.clear()  # releases the stage's examples and snapshot
    return record


def _read_weights(path: Path) -> dict[str, Any]:
    try:
        return read_tensors(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise CabKgcError(
            f"{path} is damaged ({error}). Start again with --overwrite in place of --resume."
        ) from error


def _run_trainer(
    model: nn.Module, options: dict[str, Any], checkpoint_name: str | None
) -> dict[str, Any]:
    args = options["args"]
    # Keep 3 checkpoints: the best, the one recorded for resuming and the one being written.
    args.save_total_limit, args.restore_callback_states_from_checkpoint = 3, True
    trainer = Trainer(model, **options)
    trainer.remove_callback(PrinterCallback)
    trainer.train(
        resume_from_checkpoint=checkpoint_name and str(Path(args.output_dir, checkpoint_name))
    )
    return {
        "epochs": trainer.state.epoch,
        "learning_rate": args.learning_rate,
        "batch_size": args.per_device_train_batch_size * process_group.get_world_size(),
        "log": trainer.state.log_history,
    }


class _PeriodicSaveCallback(TrainerCallback):
    """Saves a checkpoint every `SAVE_INTERVAL_SECONDS`, and records it once it is complete."""

    def __init__(self, run_directory: RunDirectory, state_file: str) -> None:
        self.run_directory = run_directory
        self.state_file = state_file
        self.next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A checkpoint at the end of an epoch would precede that epoch's evaluation.
        if state.epoch % 1 and process_group.run_on_main_process(
            lambda: time.monotonic() > self.next_save_time
        ):
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        process_group.wait_for_processes()
        # Resuming would not repeat an early stopping decision, so that epoch has to run again.
        if process_group.is_main_process() and not control.should_training_stop:
            self.run_directory.write_json(
                self.state_file, {"checkpoint": f"checkpoint-{state.global_step}"}
            )
        self.next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS


class _BestWeightsCallback(TrainerCallback):
    """Keeps the weights with the best validation MRR or, without validation, the lowest loss."""

    weights: dict[str, Any] | None = None
    best_score = -math.inf

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        fallback_score = -logs.get("loss", math.inf) if args.eval_strategy == "no" else -math.inf
        if (score := logs.get("eval_mrr", fallback_score)) > self.best_score:
            state_dict = kwargs["model"].state_dict()
            self.best_score = score
            self.weights = {k: v.to("cpu", copy=True) for k, v in state_dict.items()}
