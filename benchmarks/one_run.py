"""Compare one ordinary `Trainer` run with no training and with `cabkgc train`."""

import argparse
from typing import Any

import numpy as np
from datasets import Dataset
from harness import format_markdown_table, load_or_compute, resolve_data_source
from transformers import Trainer, TrainingArguments, set_seed

import cabkgc_hf

DATASETS = ("codex-s", "nell-sport", "domains/us-congress", "domains/dpv", "domains/drugmechdb")
TRAINER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "Default arguments": {},
    "0.007, 8 epochs": {"learning_rate": 0.007, "num_train_epochs": 8},
}


def measure_mrr(arguments: argparse.Namespace, dataset: str, method: str) -> float:
    """Return the test MRR of `method`, a column of the table, on `dataset`."""
    data = cabkgc_hf.load_data(resolve_data_source(arguments, dataset))
    model: Any = arguments.results / "models" / "one run"
    if method == "`train`":
        cabkgc_hf.train(data, model, overwrite=True)
    elif method in TRAINER_ARGUMENTS:
        set_seed(0)
        processor = cabkgc_hf.CabKgcProcessor.from_data(data)
        trainer = Trainer(
            cabkgc_hf.CabKgcForTailPrediction(config := processor.default_config()),
            TrainingArguments(
                str(model.with_name("one run checkpoints")),
                per_device_train_batch_size=256,
                save_strategy="no",
                **TRAINER_ARGUMENTS[method],
            ),
            cabkgc_hf.CabKgcCollator(processor, config),
            Dataset(data["train"]),
        )
        trainer.train()
        model = trainer.model, processor
    else:
        model = data
    return cabkgc_hf.evaluate(model)["both"]["mrr"]


def build_one_run_table(arguments: argparse.Namespace) -> str:
    """Tabulate the test MRR of each method. `--data` must contain `DATASETS`."""
    methods = ["No training", *TRAINER_ARGUMENTS, "`train`"]

    def get_mrr(dataset: str, method: str) -> float:
        key = f"one run {dataset} {method}"
        return load_or_compute(
            arguments.results, key, lambda: measure_mrr(arguments, dataset, method)
        )

    rows = [
        [dataset.split("/")[-1], *(get_mrr(dataset, method) for method in methods)]
        for dataset in DATASETS
    ]
    mean_row = ["**Mean**", *np.mean([row[1:] for row in rows], 0)]
    return format_markdown_table(["Graph", *methods], [*rows, mean_row])
