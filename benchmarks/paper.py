"""Reproduce the CAB-KGC paper's experiments with any encoder, next to its published results.

With no options, the experiments run at the paper's full size, which needs a GPU.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import (
    add_common_arguments,
    format_markdown_table,
    load_or_compute,
    resolve_data_source,
)

import cabkgc_hf
from cabkgc_hf.checkpoint.files import read_training_record
from cabkgc_hf.runtime.allocator import tune_allocator

BENCHMARKS = ("fb15k-237", "wn18rr", "codex-s", "conceptnet-100k")
SMALL_DATASETS = ("nations", "nell-location", "nell-sport", "umls")
NO_CONTEXT = {"head_context": False, "relation_context": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "hc-only": {"relation_context": False},
    "rc-only": {"head_context": False},
    "no-context": NO_CONTEXT,
    "roberta": NO_CONTEXT | {"encoder": "FacebookAI/roberta-base"},
    "distilbert": NO_CONTEXT | {"encoder": "distilbert/distilbert-base-uncased"},
}
# The tail MRR that the paper reports, in the order of VARIANTS. Used only for comparison.
PUBLISHED_TAIL_MRR = {
    "fb15k-237": (0.350, 0.310, 0.280),
    "wn18rr": (0.685, 0.420, 0.321),
    "codex-s": (0.55,),
    "conceptnet-100k": (0.35,),
    "nations": (0.3326, 0.3211, 0.3179, 0.266, 0.3101, 0.2713),
    "nell-location": (0.5788, 0.5375, 0.1249, 0.1156, 0.5018, 0.5394),
    "nell-sport": (0.5319, 0.5004, 0.4255, 0.4437, 0.4767, 0.4509),
    "umls": (0.2687, 0.2313, 0.2287, 0.2537, 0.207, 0.256),
}
COLUMNS = ("Data", "Variant", "MRR", "95% interval", "Hits@1", "Hits@3", "Hits@10", "Raw MRR")
COLUMNS += ("Claimed MRR", "Epoch kept")
METRICS = ("mrr", "hits@1", "hits@3", "hits@10")
SIZE_OPTIONS = ("encoder", "epochs", "max_length", "batch_size", "learning_rate")


def parse_arguments() -> argparse.Namespace:
    """Parse the command-line options."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser, "paper")
    parser.add_argument(
        "--datasets", nargs="+", choices=PUBLISHED_TAIL_MRR, default=list(PUBLISHED_TAIL_MRR)
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        help="default: all six on a small set, and the first three on a benchmark",
    )
    parser.add_argument("--encoder", help="stands in for BERT-base")
    parser.add_argument("--learning-rate", type=float)
    for option in ("--epochs", "--max-length", "--batch-size"):
        parser.add_argument(option, type=int)
    return parser.parse_args()


def run_experiment(arguments: argparse.Namespace, dataset: str, variant: str) -> dict[str, Any]:
    """Train and evaluate `variant` of the paper recipe on `dataset`, or load the cached result."""
    size_settings = {name: vars(arguments)[name] for name in SIZE_OPTIONS if vars(arguments)[name]}
    settings = size_settings | VARIANTS[variant]

    def compute() -> dict[str, Any]:
        started = time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            model, source = Path(directory) / variant, resolve_data_source(arguments, dataset)
            training_report = cabkgc_hf.train(source, model, recipe="paper", **settings)
            return {
                "filtered": cabkgc_hf.evaluate(model),
                "raw": cabkgc_hf.evaluate(model, raw=True),
                "seconds": training_report["seconds"],
                "cpu_seconds": time.process_time() - started,
                "log": read_training_record(model)["stages"][0]["log"],
            }

    key = " ".join([dataset, *(f"{name}={value}" for name, value in sorted(settings.items()))])
    return load_or_compute(arguments.results, key, compute)


def format_result_cells(result: dict[str, Any], published_mrr: float | None) -> list[Any]:
    """Return the cells of `COLUMNS`, from "MRR" on, for a result of `run_experiment`."""
    mrr, *hits = (result["filtered"]["tail"][metric] for metric in METRICS)
    bounds = (
        f"{bound:.2f}".removeprefix("0") for bound in result["filtered"]["mrr_interval"]["tail"]
    )
    validation_mrrs = [entry["eval_mrr"] for entry in result["log"] if "eval_mrr" in entry]
    best_epoch = f"{validation_mrrs.index(max(validation_mrrs)) + 1} of {len(validation_mrrs)}"
    return [
        mrr,
        " to ".join(bounds),
        *hits,
        result["raw"]["tail"]["mrr"],
        published_mrr,
        best_epoch,
    ]


def main() -> None:
    arguments = parse_arguments()
    tune_allocator()
    rows, edas_rows = [], []
    for dataset in arguments.datasets:
        published_mrrs = dict(zip(VARIANTS, PUBLISHED_TAIL_MRR[dataset], strict=False))
        default_variants = list(VARIANTS)[: 3 if dataset in BENCHMARKS else None]
        for variant in arguments.variants or default_variants:
            result = run_experiment(arguments, dataset, variant)
            rows.append(
                [dataset, variant, *format_result_cells(result, published_mrrs.get(variant))]
            )
            if dataset in SMALL_DATASETS:
                criteria = {metric: result["filtered"]["tail"][metric] for metric in METRICS[:3]}
                edas_rows.append({"method": variant, "dataset": dataset} | criteria)
    print(format_markdown_table(COLUMNS, rows))
    if len({row["method"] for row in edas_rows}) > 1:
        ranking = [(row["rank"], row["method"], row["score"]) for row in cabkgc_hf.edas(edas_rows)]
        print(format_markdown_table(["Rank", "Variant", "EDAS on the small sets"], ranking))


if __name__ == "__main__":
    main()
