"""Default `TrainingArguments` for each stage, derived from the graph's and the model's size."""

import math
from typing import Any

import torch

from cabkgc_hf.graph.sizing import MAX_TRAINING_EXAMPLES, SizeDefaults
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.retrievers.text_encoder import compute_width_multiplier
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.devices import has_fast_bfloat16

DEFAULT_LEARNING_RATE = 0.007
TARGET_EXAMPLE_COUNT = 90_000  # over all epochs, so a small graph gets more epochs than a large one
MAX_EPOCHS = 8
# ComplEx starts near zero and needs this many steps at the default rate. A run with fewer steps
# gets a higher rate, up to this factor, which costs no time.
FULL_RATE_STEPS, MAX_RATE_SCALE = 200, 3.5
PAPER_LEARNING_RATE, PAPER_BATCH_SIZE = 5e-5, 16


def get_common_arguments(size_defaults: SizeDefaults) -> dict[str, Any]:
    """Return the arguments that all stages share."""
    has_gpu = torch.cuda.is_available()
    return {
        "use_cpu": not has_gpu,
        "dataloader_pin_memory": has_gpu,
        "remove_unused_columns": False,
        "save_strategy": "no",
        "hub_private_repo": True,
        "logging_steps": 0.1,
        "eval_steps": 0.5,
        "per_device_eval_batch_size": max(size_defaults.scale_query_count(128), 16),
        "ddp_broadcast_buffers": False,
    }


def get_retriever_arguments(
    config: CabKgcConfig,
    size_defaults: SizeDefaults,
    example_count: int,
    effort: float,
    overrides: dict[str, Any],
) -> dict[str, Any]:
    """Return the arguments of a retriever stage.

    Args:
        config: The model's config. With a pretrained encoder, the paper's recipe applies.
        size_defaults: The defaults for the graph's size.
        example_count: The number of examples per epoch.
        effort: Multiplies the default number of epochs.
        overrides: The user's arguments. They take precedence, and the defaults adapt to them.
    """
    batch_size = overrides.get("per_device_train_batch_size", 0) * process_group.get_world_size()
    if config.encoder_config is None:
        defaults = _get_default_arguments(example_count, size_defaults)
    else:
        defaults = _get_paper_arguments(
            config.encoder_config.hidden_size, batch_size or PAPER_BATCH_SIZE
        )
        if "num_train_epochs" in overrides:  # a run of known length benefits from a decaying rate
            defaults |= {"lr_scheduler_type": "linear", "warmup_steps": 0.05}
    defaults["num_train_epochs"] = max(round(defaults["num_train_epochs"] * effort), 1)
    return _divide_batch_size(defaults) | overrides


def _divide_batch_size(arguments: dict[str, Any]) -> dict[str, Any]:
    """Divide the batch among processes, so that their count changes neither steps nor rate."""
    key = "per_device_train_batch_size"
    return arguments | {key: -(-arguments[key] // process_group.get_world_size())}


def _get_default_arguments(example_count: int, size_defaults: SizeDefaults) -> dict[str, Any]:
    batch_size = max(
        min(2 ** round(math.log2(example_count / 48)), 1024), size_defaults.min_batch_size
    )
    epochs = min(
        max(round(TARGET_EXAMPLE_COUNT / example_count), size_defaults.min_epochs), MAX_EPOCHS
    )
    epochs = max(int(min(epochs, MAX_TRAINING_EXAMPLES / example_count)), 1)
    step_count = epochs * math.ceil(example_count / batch_size)
    rate_scale = min(max(FULL_RATE_STEPS / step_count, 1), MAX_RATE_SCALE)
    return {
        "per_device_train_batch_size": batch_size,
        "num_train_epochs": epochs,
        "learning_rate": DEFAULT_LEARNING_RATE * rate_scale,
        "max_grad_norm": 0.0,
    }


def _get_paper_arguments(hidden_size: int, batch_size: int) -> dict[str, Any]:
    # The paper's learning rate is for BERT-base. A smaller hidden size or a larger batch needs a
    # higher one.
    rate_scale = compute_width_multiplier(hidden_size) * (batch_size / PAPER_BATCH_SIZE) ** 0.5
    return {
        "per_device_train_batch_size": batch_size,
        "num_train_epochs": 30,
        "learning_rate": PAPER_LEARNING_RATE * rate_scale,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "bf16": has_fast_bfloat16(),
    }


def get_last_pass_arguments(
    size_defaults: SizeDefaults, previous_arguments: dict[str, Any], epochs_trained: float
) -> dict[str, Any]:
    """Return the previous stage's arguments with half its `epochs_trained` and learning rate.

    The retriever must stay close to the one that produced the reranker's examples.
    """
    epochs = round(epochs_trained / 2)
    return previous_arguments | {
        "num_train_epochs": max(epochs, size_defaults.query_fraction, 0.5),
        "learning_rate": previous_arguments["learning_rate"] / 2,
        "lr_scheduler_type": "linear",
    }
