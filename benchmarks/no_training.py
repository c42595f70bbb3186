"""The pretrained reranker: zero-shot accuracy and calibration on unseen graphs, and speed."""

import argparse
import csv
import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import format_markdown_table, load_or_compute, resolve_data_source, run_timed
from scale import generate_graph

import cabkgc_hf

PRETRAINING_DATASETS = ("fb15k-237", "wn18rr", "codex-m")
BASELINES = ("ULTRA zero-shot", "TRIX zero-shot", "Flock zero-shot", "Flock fine-tuned")
COMPLETION_DATASETS = (
    *("codex-s", "kinship", "umls", "countries"),
    *(f"zero-shot/{name}" for name in ("NL-100", "WK-25", "FB-v3", "WN-v3", "NELL23k")),
)


def _collect_triples(data: Any, *splits: str) -> set[tuple[str, ...]]:
    tables = (data[split] for split in splits or data.splits)
    return {tuple(row.values()) for table in tables for row in table.to_pylist()}


def _measure_suite_graph(
    directory: Path, direction: str, models_directory: Path
) -> dict[str, float]:
    model = models_directory / f"suite {directory.name}"
    seconds = cabkgc_hf.train(directory, model, name_encoder=None, overwrite=True)["seconds"]
    return {
        "untrained": cabkgc_hf.evaluate(directory, name_encoder=None)[direction]["mrr"],
        "trained": cabkgc_hf.evaluate(model)[direction]["mrr"],
        "seconds": seconds,
    }


def build_suite_table(arguments: argparse.Namespace) -> str:
    """Tabulate test MRR on the zero-shot suite, with the published baselines.

    `--data` must contain `zero-shot/`, with `published.csv`. `PRETRAINING_DATASETS` are also
    loaded, to report their overlap with each test split.
    """
    suite_directory = Path(arguments.data, "zero-shot")
    models_directory = arguments.results / "models"
    sources = (
        cabkgc_hf.load_data(resolve_data_source(arguments, name)) for name in PRETRAINING_DATASETS
    )
    pretraining_triples = set().union(*(_collect_triples(data, "train") for data in sources))
    rows = []
    for published in csv.DictReader((suite_directory / "published.csv").read_text().splitlines()):
        name, direction = published["graph"], published["direction"]
        run = load_or_compute(
            arguments.results,
            f"suite {name}",
            lambda: _measure_suite_graph(suite_directory / name, direction, models_directory),  # noqa: B023
        )
        test = _collect_triples(cabkgc_hf.load_data(suite_directory / name), "test")
        mrrs = (
            run["untrained"],
            run["trained"],
            *(float(published[baseline]) for baseline in BASELINES),
        )
        label = name + " (tails)" * (direction == "tail")
        rows.append([label, *mrrs, f"{len(test & pretraining_triples) / len(test):.0%}"])
    groups = {
        "**Mean**": rows,
        "Without Metafam": [row for row in rows if row[0] != "Metafam"],
        "Those that share no test fact": [row for row in rows if row[-1] == "0%"],
    }
    means = [
        [label, *np.mean([row[1:-1] for row in group_rows], 0), ""]
        for label, group_rows in groups.items()
    ]
    columns = ["Graph", "No training", "Trained", "ULTRA", "TRIX", "Flock", "Flock, fine-tuned"]
    return format_markdown_table([*columns, "Shared"], rows + means)


def _measure_untrained_completion(arguments: argparse.Namespace, name: str) -> list[Any]:
    """Hold out 10% of a dataset's triples, and return a table row on how `complete` finds them."""
    triples = sorted(_collect_triples(cabkgc_hf.load_data(resolve_data_source(arguments, name))))
    is_hidden = np.random.default_rng(0).random(len(triples)) < 0.1
    visible_triples = [
        triple for triple, hidden in zip(triples, is_hidden, strict=True) if not hidden
    ]
    rows = cabkgc_hf.complete(visible_triples, name_encoder=None, explain=False)["facts"]
    true_triples = set(triples)
    hits = [(row["head"], row["relation"], row["tail"]) in true_triples for row in rows]
    probabilities = [row["probability"] for row in rows]
    entity_count = len({entity for triple in triples for entity in triple[::2]})
    means = (float(np.mean(values[:k])) for k in (1000, 100) for values in (probabilities, hits))
    return [Path(name).name, f"{len(triples) / entity_count:.1f}", *means]


def build_untrained_completion_table(arguments: argparse.Namespace) -> str:
    """Tabulate the precision and mean probability of `complete` without training."""
    rows = load_or_compute(
        arguments.results,
        "untrained lists",
        lambda: [_measure_untrained_completion(arguments, name) for name in COMPLETION_DATASETS],
    )
    columns = ["Graph", "Facts for each entity", "Top 1,000: probability", "Precision"]
    return format_markdown_table([*columns, "Top 100: probability", "Precision"], rows)


def build_untrained_names_table(arguments: argparse.Namespace) -> str:
    """Tabulate the test MRR without training, with and without name embeddings."""

    def compute() -> list[list[Any]]:
        rows = []
        for name in ("conceptnet-100k", "codex-s", "countries"):
            source = resolve_data_source(arguments, name)
            reports = (
                cabkgc_hf.evaluate(source, **options) for options in ({"name_encoder": None}, {})
            )
            rows.append([name, *(report["both"]["mrr"] for report in reports)])
        return rows

    rows = load_or_compute(arguments.results, "untrained names", compute)
    return format_markdown_table(["Graph", "`--no-names`", "With names"], rows)


def build_first_answer_table(arguments: argparse.Namespace) -> str:
    """Tabulate the time and peak memory from loading a graph to its first prediction."""

    def measure_row(label: str, source: Any, repeat_count: int) -> list[str]:
        timings = [run_timed(__file__, source) for _ in range(repeat_count)]
        fastest = min(timings, key=lambda run: json.loads(run.output))
        return [
            label,
            f"{json.loads(fastest.output):.1f}",
            f"{fastest.seconds:.1f}",
            f"{fastest.peak_memory_gib:.1f}",
        ]

    def compute() -> list[list[str]]:
        rows = [
            measure_row(name, resolve_data_source(arguments, name), 3)
            for name in ("codex-s", "fb15k-237")
        ]
        arguments.results.mkdir(parents=True, exist_ok=True)
        generate_graph(1_000_000, 50, file := arguments.results / "generated.csv")
        rows.append(measure_row("1,000,000 entities, 10,000,000 facts", file, 1))
        file.unlink()
        return rows

    rows = load_or_compute(arguments.results, "first answer", compute)
    return format_markdown_table(
        ["Graph", "Beyond imports, s", "In all, s", "Peak memory, GiB"], rows
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    started = time.monotonic()
    predictor = cabkgc_hf.load(sys.argv[1], name_encoder=None)
    predictor.predict((predictor.graph.entities.ids[0], predictor.graph.relations.ids[0]))
    print(time.monotonic() - started)
