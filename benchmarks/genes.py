"""Accuracy, time and memory on a real graph of two million triples, compared with PyKEEN."""

import argparse
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import gene_graph
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from accuracy import get_model_directory
from harness import CABKGC_COMMAND, format_markdown_table, load_or_compute, run_timed

import cabkgc_hf

RELATION_GROUPS = {
    "Papers": ("mentioned_in",),
    "Process": ("involved_in",),
    "Function": ("has_function",),
    "Place": ("located_in",),
    "GO parents": ("is_a", "part_of", "regulates", "positively_regulates", "negatively_regulates"),
}
TRIPLES_PER_GROUP = 1500
CABKGC_OPTIONS = {"No training": "--effort 0", "`train`": ""}
PYKEEN_TIME_FACTOR = 5
PYKEEN_INTERVAL_SECONDS, MIN_PYKEEN_SECONDS = 300, 2100  # CPU time between points, and in total
# Chosen by short trials on validation triples; docs/benchmarks.md lists them.
PYKEEN_SETTINGS = {
    "model": "DistMult",
    "width": 64,
    "sampler": "mixed",
    "negatives": 12,
    "n3": 0.02,
    "rate": 0.05,
    "batch": 2048,
}


def sample_test_triples(data: Any) -> pa.Table:
    """Sample equally many test triples per relation group, since 80% of all are about papers."""
    test, rng = data["test"], np.random.default_rng(0)
    relations = test["relation"].to_numpy()
    rows = (np.flatnonzero(np.isin(relations, group)) for group in RELATION_GROUPS.values())
    return test.take(
        np.concatenate([rng.permutation(group_rows)[:TRIPLES_PER_GROUP] for group_rows in rows])
    )


def _find_or_build_graph(arguments: argparse.Namespace) -> Path:
    """Return the directory `genes` in `--data`, or else in `--results`, built on first use."""
    for parent in filter(None, (arguments.data, arguments.results)):
        if (directory := Path(parent, "genes").resolve()).joinpath("edges.csv").exists():
            return directory
    gene_graph.build_gene_graph(directory)
    return directory


def _count_test_triples(arguments: argparse.Namespace) -> dict[str, dict[str, int]]:
    """Count each relation's triples in the whole test split and in the sample."""

    def compute() -> dict[str, dict[str, int]]:
        data = cabkgc_hf.load_data(_find_or_build_graph(arguments))
        tables = {"all": data["test"], "sampled": sample_test_triples(data)}
        return {name: Counter(table["relation"].to_pylist()) for name, table in tables.items()}

    return load_or_compute(arguments.results, "genes test facts", compute)


def _measure_cabkgc(arguments: argparse.Namespace, options: str) -> dict[str, Any]:
    def compute() -> dict[str, Any]:
        source = _find_or_build_graph(arguments)
        model = get_model_directory(arguments, "genes", options)
        train = run_timed(
            *CABKGC_COMMAND, "train", source, "--output", model, "--overwrite", *options.split()
        )
        sample = arguments.results / "genes sample.parquet"
        pq.write_table(sample_test_triples(cabkgc_hf.load_data(source)), sample)
        evaluation = run_timed(
            *CABKGC_COMMAND, "evaluate", model, sample, "--per-relation", "--json"
        )
        report = json.loads(evaluation.output)
        if report["protocol"]["facts"] != len(RELATION_GROUPS) * TRIPLES_PER_GROUP:
            raise SystemExit(f"`evaluate` did not score the whole sample: {report['protocol']}")
        return {
            "relations": {
                name: metrics["both"]["mrr"] for name, metrics in report["relations"].items()
            },
            "seconds": train.seconds,
            "cpu_seconds": train.seconds * train.mean_busy_cores,
            "gibibytes": train.peak_memory_gib,
            "evaluate_seconds": evaluation.seconds,
        }

    return load_or_compute(arguments.results, f"genes {options}".strip(), compute)


def measure_pykeen(arguments: argparse.Namespace, min_seconds: float) -> dict[str, Any]:
    """Return PyKEEN's first point with test metrics after `min_seconds` of CPU time.

    One cached run serves every `min_seconds` up to `MIN_PYKEEN_SECONDS`.
    """
    limit_seconds = max(
        MIN_PYKEEN_SECONDS,
        PYKEEN_INTERVAL_SECONDS * math.ceil(min_seconds / PYKEEN_INTERVAL_SECONDS),
    )

    def compute() -> dict[str, Any]:
        script = Path(__file__).with_name("pykeen_large.py")
        run = run_timed(
            script, _find_or_build_graph(arguments), json.dumps(PYKEEN_SETTINGS), str(limit_seconds)
        )
        return {"points": json.loads(run.output), "gibibytes": run.peak_memory_gib}

    key = " ".join(map(str, ["pykeen genes", *PYKEEN_SETTINGS.values(), limit_seconds]))
    run = load_or_compute(arguments.results, key, compute)
    tested_points = (point for point in run["points"] if "relations" in point)
    point = next(point for point in tested_points if point["seconds"] >= min_seconds)
    return point | {"gibibytes": run["gibibytes"]}


def _compute_mrr_cells(
    by_relation: dict[str, float], counts: dict[str, dict[str, int]]
) -> list[float]:
    """Return the overall MRR, with groups weighted by test split size, then each group's MRR."""
    group_mrrs, group_sizes = [], []
    for group in RELATION_GROUPS.values():
        sample_counts = [counts["sampled"][name] for name in group]
        group_mrrs.append(
            float(np.average([by_relation[name] for name in group], weights=sample_counts))
        )
        group_sizes.append(sum(counts["all"][name] for name in group))
    return [float(np.average(group_mrrs, weights=group_sizes)), *group_mrrs]


def build_genes_table(arguments: argparse.Namespace) -> str:
    """Tabulate MRR, time and memory on the gene graph for cabkgc and PyKEEN."""
    counts, rows = _count_test_triples(arguments), []
    for label, options in CABKGC_OPTIONS.items():
        run = _measure_cabkgc(arguments, options)
        seconds = f"{run['cpu_seconds']:,.0f} ({run['seconds']:,.0f})"
        costs = seconds, f"{run['gibibytes']:.1f}", round(run["evaluate_seconds"])
        rows.append([label, *_compute_mrr_cells(run["relations"], counts), *costs])
    run = measure_pykeen(
        arguments, PYKEEN_TIME_FACTOR * _measure_cabkgc(arguments, "")["cpu_seconds"]
    )
    costs = f"{run['seconds']:,.0f}", f"{run['gibibytes']:.1f}", None
    label = f"PyKEEN's {PYKEEN_SETTINGS['model']}"
    rows.append([label, *_compute_mrr_cells(run["relations"], counts), *costs])
    columns = [
        "Model",
        "MRR",
        *RELATION_GROUPS,
        "CPU seconds (by the clock)",
        "GiB",
        "`evaluate`, s",
    ]
    return format_markdown_table(columns, rows)
