"""Time and memory on synthetic graphs of increasing size, and the MRR on their planted rules."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from harness import CABKGC_COMMAND, format_markdown_table, load_or_compute, run_timed
from pyarrow import csv

GROWTH_SIZES = ((100_000, 50), (300_000, 50), (1_000_000, 50))  # entities, relations
GRAPH_SIZES = (*GROWTH_SIZES, (100_000, 5000))
TRIPLES_PER_ENTITY = 10
HUB_COUNT = 3  # each is the tail for a tenth of the entities
PLANTED_RELATIONS = ("inverse", "chain")


def generate_graph(entity_count: int, relation_count: int, path: Path) -> None:
    """Write a synthetic graph to the CSV file `path`.

    The relation `inverse` is the inverse of `base`, and `chain` is the composition of `first` and
    `second`. The rest is power-law noise. An entity's id is its name: three random pseudowords.
    """
    rng, entity_ids = np.random.default_rng(0), np.arange(entity_count)

    def sample_power_law(count: int, id_count: int = entity_count) -> np.ndarray:
        return (id_count * rng.random(count) ** 2.5).astype(int)

    base, first, second = (
        rng.permutation(entity_count)[sample_power_law(entity_count)] for _ in range(3)
    )
    is_selected = rng.random(entity_count) < 0.5
    parts = [
        (entity_ids[is_selected], 0, base[is_selected]),
        (base[is_selected], 1, entity_ids[is_selected]),
        (entity_ids, 2, first),
        (entity_ids, 3, second),
        (entity_ids, 4, second[first]),
        *(
            (rng.permutation(entity_count)[: entity_count // 10], 5, hub)
            for hub in range(HUB_COUNT)
        ),
    ]
    noise_count = TRIPLES_PER_ENTITY * entity_count - sum(len(part[0]) for part in parts)
    parts.append(
        (
            rng.integers(entity_count, size=noise_count),
            6 + sample_power_law(noise_count, relation_count - 6),
            sample_power_law(noise_count),
        )
    )
    heads, relation_ids, tails = np.hstack([np.broadcast_arrays(*part) for part in parts])
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = [prefix + suffix for prefix in syllables for suffix in syllables]
    codes = rng.choice(len(words) ** 3, entity_count, replace=False)
    word_indices = np.stack(np.unravel_index(codes, [len(words)] * 3), 1).tolist()
    names = pa.array([" ".join(words[index] for index in row) for row in word_indices])
    relation_names = ["base", "inverse", "first", "second", "chain", "hub"]
    labels = pa.array(
        relation_names + [f"noise {index}" for index in range(relation_count - len(relation_names))]
    )
    table = pa.table(
        {
            "head": names.take(heads),
            "relation": labels.take(relation_ids),
            "tail": names.take(tails),
        }
    )
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))


def measure_inference(model: str) -> dict[str, float]:
    """Measure load time, query latency and the tail MRR of `PLANTED_RELATIONS` for `model`.

    This runs in a separate process, so that loading is a cold start.
    """
    from transformers import pipeline

    from cabkgc_hf import evaluate

    started = time.monotonic()
    predictor = pipeline("tail-prediction", model)
    graph = predictor.processor.graph
    predictor((graph.entities.ids[0], "chain"))
    metrics = {"load": time.monotonic() - started}
    hubs = np.argsort(-graph.known_adjacency.compute_degrees())[:HUB_COUNT]
    for query_type, queries in {
        "query": [(entity, "chain") for entity in graph.entities.ids[1:60]],
        "hub": [
            ("?", relation, graph.entities.ids[hub])
            for hub in hubs
            for relation in ("hub", "chain")
        ],
    }.items():
        times = []
        for query in queries:
            started = time.monotonic()
            predictor(query)
            times.append(1000 * (time.monotonic() - started))
        metrics[query_type] = max(times) if query_type == "hub" else statistics.median(times)
    report = evaluate(predictor, relations=PLANTED_RELATIONS, max_facts=300, per_relation=True)
    return metrics | {name: report["relations"][name]["tail"]["mrr"] for name in PLANTED_RELATIONS}


def measure_graph_size(
    arguments: argparse.Namespace, entity_count: int, relation_count: int
) -> dict[str, Any]:
    """Train and measure a model on a synthetic graph of this size, or load the cached result."""
    key = f"scale {entity_count} {relation_count}"

    def compute() -> dict[str, Any]:
        file, model = arguments.results / f"{key}.csv", arguments.results / "models" / key
        generate_graph(entity_count, relation_count, file)
        train = run_timed(*CABKGC_COMMAND, "train", file, "--output", model, "--overwrite")
        file.unlink()
        metrics = json.loads(run_timed(__file__, model).output)
        return metrics | {"seconds": train.seconds, "gibibytes": train.peak_memory_gib}

    return load_or_compute(arguments.results, key, compute)


def build_scale_table(arguments: argparse.Namespace) -> str:
    """Tabulate time, memory and planted-rule MRR for each of `GRAPH_SIZES`."""
    rows = []
    for entity_count, relation_count in GRAPH_SIZES:
        run = measure_graph_size(arguments, entity_count, relation_count)
        rows.append(
            [
                *(
                    f"{count:,}"
                    for count in (entity_count, TRIPLES_PER_ENTITY * entity_count, relation_count)
                ),
                *(f"{value:.1f}" for value in (run["seconds"] / 60, run["gibibytes"], run["load"])),
                f"{run['query']:.0f} ({run['hub']:.0f})",
                *(run[name] for name in PLANTED_RELATIONS),
            ]
        )
    columns = ["Entities", "Facts", "Relations", "`train`, minutes", "GiB", "Load, s"]
    return format_markdown_table([*columns, "Query (hub), ms", "Inverse MRR", "Chain MRR"], rows)


def plot_growth(arguments: argparse.Namespace, path: Path) -> None:
    """Save plots of training time, peak memory and latency against graph size to `path`."""
    from matplotlib.figure import Figure

    runs = [measure_graph_size(arguments, *size) for size in GROWTH_SIZES]
    million_triples = np.array(
        [TRIPLES_PER_ENTITY * entity_count / 1e6 for entity_count, _ in GROWTH_SIZES]
    )
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = {
        "Minutes to train": [run["seconds"] / 60 for run in runs],
        "Peak memory, GiB": [run["gibibytes"] for run in runs],
        "One warm query, ms": [run["query"] for run in runs],
    }
    for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.plot(million_triples, values, marker="o")
        axes.set(title=title, xlabel="Millions of facts", xlim=0, ylim=0)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    print(json.dumps(measure_inference(sys.argv[1])))
