"""Benchmark the accuracy, time and memory of `cabkgc train`, and ablate the model's components."""

import argparse
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from harness import (
    CABKGC_COMMAND,
    format_markdown_table,
    load_or_compute,
    resolve_data_source,
    run_timed,
    sample_race_triples,
)
from paper import PUBLISHED_TAIL_MRR

import cabkgc_hf

# Label, dataset, options, and the best published MRR for both directions.
BENCHMARK_RUNS = (
    ("FB15k-237", "fb15k-237", "", ".415 NBFNet, .430 KnowFormer, .439 DIFT"),
    ("CoDEx-S", "codex-s", "", ".490 ULTRA, fine-tuned"),
    ("WN18RR, no text", "wn18rr", "--no-names", ".551 NBFNet, .579 KnowFormer"),
    ("WN18RR, names", "wn18rr", "", None),
    ("WN18RR, descriptions", "wn18rr", "--descriptions", ".666 SimKGC, .742 MoCoKGC"),
    ("ConceptNet-100K", "conceptnet-100k", "", None),
)
ALL_RUNS = (
    *BENCHMARK_RUNS,
    ("UMLS", "umls", "", None),
    ("Kinship", "kinship", "", None),
    ("Nations", "nations", "", ".82 ConvE"),
    ("countries", "countries", "", None),
)
ABLATION_EFFORT = 0.25
LINKED_PAIRS_ABLATION = "Linked pairs not ranked lower"
ABLATIONS: dict[str, dict[str, Any]] = {
    "The encoder alone": {"evidence": False},
    "Without the shared gate": {"shared_columns": []},
    "Without the BERT reader": {"reader_width": 0},
    "Without names": {"name_encoder": None},
    "Without H_c": {"head_context": False},
    "Without R_c": {"relation_context": False},
}
JOINED_DATASETS = {"wn18rr": "WN18RR, names", "conceptnet-100k": "ConceptNet-100K"}


def get_model_directory(arguments: argparse.Namespace, dataset: str, options: str = "") -> Path:
    """Return the output directory of the model for `dataset` and `options`."""
    return arguments.results / "models" / f"{dataset} {options}".strip()


def train_and_evaluate(
    arguments: argparse.Namespace, dataset: str, options: str = ""
) -> dict[str, Any]:
    """Run `cabkgc train`, then `cabkgc evaluate`, each in a separate process.

    Returns:
        The cached test report, wall-clock times, busy cores in training and peak memory in GiB.
    """

    def run_benchmark() -> dict[str, Any]:
        source = resolve_data_source(arguments, dataset)
        model_directory = get_model_directory(arguments, dataset, options)
        train_run = run_timed(
            *CABKGC_COMMAND,
            "train",
            source,
            "--output",
            model_directory,
            "--overwrite",
            *options.split(),
        )
        evaluate_run = run_timed(*CABKGC_COMMAND, "evaluate", model_directory, source, "--json")
        return {
            "test": json.loads(evaluate_run.output),
            "train_seconds": train_run.seconds,
            "cores": train_run.mean_busy_cores,
            "evaluate_seconds": evaluate_run.seconds,
            "gibibytes": max(train_run.peak_memory_gib, evaluate_run.peak_memory_gib),
        }

    return load_or_compute(arguments.results, f"run {dataset} {options}".strip(), run_benchmark)


def measure_time_and_mrr(
    arguments: argparse.Namespace, dataset: str, options: str
) -> tuple[float, float]:
    """Return the seconds of `cabkgc train`, and the MRR on the triples that race.py evaluates."""

    def run_benchmark() -> float:
        triples = sample_race_triples(cabkgc_hf.load_data(resolve_data_source(arguments, dataset)))
        return cabkgc_hf.evaluate(get_model_directory(arguments, dataset, options), triples)[
            "both"
        ]["mrr"]

    seconds = train_and_evaluate(arguments, dataset, options)["train_seconds"]
    return seconds, load_or_compute(
        arguments.results, f"race {dataset} {options}".strip(), run_benchmark
    )


def build_accuracy_table(arguments: argparse.Namespace) -> str:
    """Tabulate test MRR and Hits@k next to the published MRR."""
    rows = []
    for label, dataset, options, published_mrr in ALL_RUNS:
        metrics = train_and_evaluate(arguments, dataset, options)["test"]["both"]
        rows.append(
            [
                label,
                *(metrics[metric] for metric in ("mrr", "hits@1", "hits@3", "hits@10")),
                published_mrr,
            ]
        )
    return format_markdown_table(
        ["Graph", "MRR", "Hits@1", "Hits@3", "Hits@10", "Published MRR"], rows
    )


def build_cost_table(arguments: argparse.Namespace) -> str:
    """Tabulate the time, memory and CPU use of training and evaluation."""
    rows = []
    for label, dataset, options, _ in ALL_RUNS:
        run = train_and_evaluate(arguments, dataset, options)
        seconds = (round(run[f"{step}_seconds"]) for step in ("train", "evaluate"))
        rows.append([label, *seconds, f"{run['gibibytes']:.1f}", f"{run['cores']:.1f}"])
    return format_markdown_table(
        ["Graph", "`train`, s", "`evaluate`, s", "Peak memory, GiB", "Cores busy in `train`"], rows
    )


def build_effort_table(arguments: argparse.Namespace) -> str:
    """Tabulate test MRR and CPU time at the default effort and at `--effort 4`."""
    rows = []
    for label, dataset, options, _ in BENCHMARK_RUNS:
        runs = [
            train_and_evaluate(arguments, dataset, f"{options} {effort_option}".strip())
            for effort_option in ("", "--effort 4")
        ]
        minutes = (f"{run['train_seconds'] * run['cores'] / 60:.1f}" for run in runs)
        rows.append([label, *(run["test"]["both"]["mrr"] for run in runs), " to ".join(minutes)])
    return format_markdown_table(["Graph", "Default", "`--effort 4`", "CPU minutes to train"], rows)


def build_joined_graph(arguments: argparse.Namespace) -> tuple[Any, list[Any]]:
    """Return the union of `JOINED_DATASETS`, and the list of the separate graphs.

    The union exceeds the size above which the default hyperparameters are scaled down.
    """
    first, second = graphs = [
        cabkgc_hf.load_data(resolve_data_source(arguments, dataset)) for dataset in JOINED_DATASETS
    ]
    joined = replace(
        first,
        source="joined",
        splits={name: pa.concat_tables([first[name], second[name]]) for name in first.splits},
        entity_names=first.entity_names | second.entity_names,
        relation_names=first.relation_names | second.relation_names,
    )
    return joined, graphs


def build_joined_table(arguments: argparse.Namespace) -> str:
    """Compare the test MRR of separate models with that of one model of the joined graph."""

    def run_benchmark() -> dict[str, Any]:
        joined, graphs = build_joined_graph(arguments)
        model_directory = get_model_directory(arguments, "joined")
        entities = cabkgc_hf.train(joined, model_directory, overwrite=True)["entities"]
        reports = (cabkgc_hf.evaluate(model_directory, graph["test"]) for graph in graphs)
        return {"entities": entities, "mrr": [report["both"]["mrr"] for report in reports]}

    run = load_or_compute(arguments.results, "joined", run_benchmark)
    rows = [
        [label, train_and_evaluate(arguments, dataset)["test"]["both"]["mrr"], mrr]
        for (dataset, label), mrr in zip(JOINED_DATASETS.items(), run["mrr"], strict=True)
    ]
    return format_markdown_table(
        ["Test facts of", "Its own model", f"Joined: {run['entities']:,} entities"], rows
    )


def build_tail_table(arguments: argparse.Namespace) -> str:
    """Compare tail prediction metrics with those that the CAB-KGC paper reports."""
    rows = []
    for label, dataset, options, _ in ALL_RUNS:
        if dataset in PUBLISHED_TAIL_MRR and not options:
            tail_metrics = train_and_evaluate(arguments, dataset, options)["test"]["tail"]
            rows.append(
                [
                    label,
                    tail_metrics["mrr"],
                    tail_metrics["hits@1"],
                    tail_metrics["hits@10"],
                    PUBLISHED_TAIL_MRR[dataset][0],
                ]
            )
    return format_markdown_table(
        ["Graph", "Tail MRR", "Hits@1", "Hits@10", "The paper's tail MRR"], rows
    )


def build_subsets_table(arguments: argparse.Namespace) -> str:
    """Tabulate the size and MRR of the linked, unlinked and unseen test subsets."""
    rows = []
    for label, dataset, options, _ in BENCHMARK_RUNS:
        report = train_and_evaluate(arguments, dataset, options)["test"]
        row: list[Any] = [label]
        for name in ("linked", "unlinked", "unseen"):
            subset_metrics = report["subsets"].get(name, {}).get("both")
            row += (
                [f"{subset_metrics['count'] / report['both']['count']:.1%}", subset_metrics["mrr"]]
                if subset_metrics
                else ["0%", None]
            )
        rows.append(row)
    return format_markdown_table(
        ["Graph", "Linked", "MRR", "Not linked", "MRR", "Unseen", "MRR"], rows
    )


def _measure_test_mrr(
    arguments: argparse.Namespace, key: str, dataset: str, **settings: Any
) -> float:
    """Train in this process, untimed, and return the test MRR, cached under `key`."""

    def run_benchmark() -> float:
        graph = training_data = cabkgc_hf.load_data(resolve_data_source(arguments, dataset))
        if settings.pop("without_validation", False):
            splits = graph.splits | {"validation": graph["validation"][:0]}
            training_data = replace(graph, splits=splits)
        model_directory = get_model_directory(arguments, dataset, key)
        cabkgc_hf.train(training_data, model_directory, overwrite=True, **settings)
        return cabkgc_hf.evaluate(model_directory, graph)["both"]["mrr"]

    return load_or_compute(arguments.results, f"mrr {dataset} {key}", run_benchmark)


def build_seeds_table(arguments: argparse.Namespace) -> str:
    """Tabulate the test MRR on CoDEx-S for three random seeds."""
    mrr_values = [train_and_evaluate(arguments, "codex-s")["test"]["both"]["mrr"]]
    mrr_values += [
        _measure_test_mrr(arguments, f"seed {seed}", "codex-s", seed=seed) for seed in (1, 2)
    ]
    columns = ["Seed 0", "Seed 1", "Seed 2", "Mean", "Standard deviation"]
    return format_markdown_table(
        columns, [[*mrr_values, statistics.mean(mrr_values), statistics.stdev(mrr_values)]]
    )


def run_ablation(arguments: argparse.Namespace, name: str, dataset: str = "codex-s") -> float:
    """Return the test MRR of the ablation `name` on `dataset`."""
    # Without validation triples, `evaluate` cannot detect that the split has no linked pairs.
    settings = {"without_validation": True} if name == LINKED_PAIRS_ABLATION else ABLATIONS[name]
    return _measure_test_mrr(arguments, name, dataset, effort=ABLATION_EFFORT, **settings)


def build_ablation_table(arguments: argparse.Namespace) -> str:
    """Tabulate the test MRR of the full model and of each ablation."""
    full_model_mrrs = [
        train_and_evaluate(arguments, dataset, f"--effort {ABLATION_EFFORT}")["test"]["both"]["mrr"]
        for dataset in ("codex-s", "fb15k-237")
    ]
    rows = [["The whole model", *full_model_mrrs]]
    rows += [[name, run_ablation(arguments, name), None] for name in ABLATIONS]
    rows.append(
        [
            LINKED_PAIRS_ABLATION,
            "as it is",
            run_ablation(arguments, LINKED_PAIRS_ABLATION, "fb15k-237"),
        ]
    )
    return format_markdown_table(["Model", "CoDEx-S", "FB15k-237"], rows)
