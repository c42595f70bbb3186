"""Benchmark `audit` on injected errors, calibration under a split by entity, and embeddings."""

import argparse
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from accuracy import get_model_directory, train_and_evaluate
from harness import (
    CABKGC_COMMAND,
    format_markdown_table,
    load_or_compute,
    resolve_data_source,
    run_timed,
)

import cabkgc_hf
from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.tasks.error_detection.ranking import ErrorRanking
from cabkgc_hf.tasks.model_input import resolve_processor

sys.path.append(str(Path(__file__).parents[1] / "pretraining"))
import corruption

SWAP_CORRUPTION = {corruption.swap_endpoint: 1.0}
# Dataset, label, corruption weights, and the fraction of errors that replace a true triple.
AUDIT_CASES = (
    (
        "wn18rr",
        "Random, as in CAGED",
        {corruption.randomize_all_fields: 0.5, corruption.randomize_one_field: 0.5},
        0,
    ),
    ("codex-s", "One end swapped, beside the true fact", SWAP_CORRUPTION, 0),
    ("codex-s", "One end swapped, in its place", SWAP_CORRUPTION, 1),
    ("zero-shot/NL-v3", "One end swapped, beside the true fact", SWAP_CORRUPTION, 0),
    ("zero-shot/NL-v3", "One end swapped, in its place", SWAP_CORRUPTION, 1),
    ("codex-s", "Its own false test facts", None, 0),
)
UNMODIFIED_GRAPHS = (
    *("nations", "umls", "kinship"),
    *("nell-location", "nell-sport", "wn18rr-ind-v1", "fb15k-237-ind-v1"),
)
EXTRACTED_GRAPHS = ("reverb45k", "kggen-wiki")
GRAPH_COLLECTIONS = ("zero-shot", "domains")  # subdirectories of --data
# Entity, relation and triple counts.
RANDOM_GRAPHS = (
    *((20, 3, 300), (200, 5, 1000), (3000, 100, 3000), (100, 2, 5000)),
    *((3000, 1, 10_000), (10_000, 5, 10_000)),
)
COLD_START_CASES = (("P27", "head"), ("P136", "head"), ("P463", "tail"))
HELD_OUT_FRACTION, TOP_PAIR_COUNT = 0.2, 50


def _get_triple(row: Any) -> tuple[str, str, str]:
    return row["head"], row["relation"], row["tail"]


def _build_training_only_data(data: Any, triples: pa.Table) -> Any:
    empty_table = triples[:0]
    splits = {"train": triples, "validation": empty_table, "test": empty_table}
    return replace(data, splits=splits, false_facts=empty_table)


def _measure_audit_precision(
    arguments: argparse.Namespace, name: str, corruption_weights: Any, replacement_fraction: float
) -> list[Any]:
    source = resolve_data_source(arguments, name)
    graph = build_graph(data := cabkgc_hf.load_data(source))
    true_triples, errors = data["train"], None
    if corruption_weights is None:
        errors = read_triples(Path(source) / "test_negatives.tsv")
    else:
        triples, generator = graph.splits["train"].astype(np.int64), np.random.default_rng(0)
        corrupted_split = corruption.inject_errors(
            triples, graph.known_triples, 0.05, corruption_weights, replacement_fraction, generator
        )
        true_triples, errors = (
            to_triple_table([graph.get_triple_ids(triple) for triple in triple_array])
            for triple_array in corrupted_split
        )
    noisy_triples = pa.concat_tables([true_triples, errors])
    error_set = set(map(_get_triple, errors.to_pylist()))
    metrics = []
    for name_options in ({}, {"name_encoder": None}):
        result = cabkgc_hf.audit(
            _build_training_only_data(data, noisy_triples),
            top=len(noisy_triples) // 20,
            explain=False,
            **name_options,
        )
        hits = [_get_triple(row) in error_set for row in result["facts"]]
        metrics += [float(np.mean(hits[: len(noisy_triples) // 100])), float(np.mean(hits))]
    return [*metrics, f"{result['expected_errors'] / len(noisy_triples):.1%}"]


def build_audit_table(arguments: argparse.Namespace) -> str:
    """Tabulate the precision of `audit` in its top 1% and 5%, on graphs with injected errors."""
    rows = [
        [
            Path(name).name,
            label,
            *load_or_compute(
                arguments.results,
                f"audit {name} {label}",
                lambda case=(name, *settings): _measure_audit_precision(arguments, *case),
            ),
        ]
        for name, label, *settings in AUDIT_CASES
    ]
    precision_columns = ["Top 1%", "Top 5%", "`--no-names`: 1%", "5%"]
    return format_markdown_table(["Graph", "Errors", *precision_columns, "Mean doubt"], rows)


def build_clean_audit_table(arguments: argparse.Namespace) -> str:
    """Tabulate the error probabilities, time and memory of `audit` on unmodified graphs."""

    def measure_audit(name: str) -> list[Any]:
        output = arguments.results / "doubts.csv"
        options = "--no-names", "--overwrite", "--json", "--top=5000", "--output", output
        run = run_timed(*CABKGC_COMMAND, "audit", resolve_data_source(arguments, name), *options)
        result = json.loads(run.output)
        error_probabilities = pa.csv.read_csv(output)["doubt"].to_numpy()
        fractions = (
            f"{count / result['audited']:.1%}"
            for count in (result["expected_errors"], (error_probabilities > 0.5).sum())
        )
        return [
            name,
            f"{result['audited']:,}",
            *fractions,
            round(run.seconds),
            f"{run.peak_memory_gib:.1f}",
        ]

    rows = load_or_compute(
        arguments.results,
        "clean audits",
        lambda: [*map(measure_audit, ("countries", "codex-s", "fb15k-237"))],
    )
    return format_markdown_table(
        ["Graph", "Facts", "Mean doubt", "Doubt over 0.5", "Seconds", "GiB"], rows
    )


def _measure_error_probabilities(data: Any) -> list[float]:
    """Return the mean error probability, and the fraction above 0.5, without name embeddings."""
    processor = resolve_processor(data, {"name_encoder": None})
    error_probabilities = ErrorRanking(
        processor, processor.graph.forward_relations
    ).error_probabilities
    return [float(error_probabilities.mean()), float((error_probabilities > 0.5).mean())]


def _generate_random_triples(
    entity_count: int, relation_count: int, triple_count: int
) -> list[tuple[str, str, str]]:
    bounds = [entity_count, relation_count, entity_count]
    ids = np.random.default_rng(0).integers(bounds, size=(triple_count, 3))
    return [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in ids.tolist()]


def build_false_alarms_table(arguments: argparse.Namespace) -> str:
    """Tabulate the median and maximum false positive metrics of each group of unmodified graphs."""
    groups: dict[str, dict[str, Any]] = {
        "Benchmarks": {name: resolve_data_source(arguments, name) for name in UNMODIFIED_GRAPHS}
    }
    for collection in GRAPH_COLLECTIONS:
        directories = sorted(Path(resolve_data_source(arguments, collection)).glob("*/"))
        groups[f"`{collection}`"] = {directory.name: directory for directory in directories}
    groups["Extracted from text"] = {
        name: Path(resolve_data_source(arguments, name), "triples.tsv.gz")
        for name in EXTRACTED_GRAPHS
    }
    groups["Random"] = {
        f"{sizes[2]:,} facts, {sizes[0]:,} entities": _generate_random_triples(*sizes)
        for sizes in RANDOM_GRAPHS
    }
    rows = []
    for label, graphs in groups.items():
        metrics = [
            load_or_compute(
                arguments.results, f"doubts {name}", partial(_measure_error_probabilities, data)
            )
            for name, data in graphs.items()
        ]
        row = [label, len(graphs)]
        for column in np.transpose(metrics):
            worst_graph = f" ({list(graphs)[column.argmax()]})" if column.max() else ""
            row += [f"{np.median(column):.1%}", f"{column.max():.1%}{worst_graph}"]
        rows.append(row)
    columns = ["Mean doubt: median", "Maximum", "Doubt over 0.5: median", "Maximum"]
    return format_markdown_table(["Graphs", "Count", *columns], rows)


def _measure_cold_start(arguments: argparse.Namespace, relation: str, side: str) -> list[Any]:
    data = cabkgc_hf.load_data(resolve_data_source(arguments, "codex-s"))
    triples, is_target = pa.concat_tables(data.splits.values()), pc.field("relation") == relation
    entities = sorted(triples.filter(is_target)[side].unique().to_pylist())
    cold_start_entities = (
        np.random.default_rng(0)
        .permutation(entities)[: round(HELD_OUT_FRACTION * len(entities))]
        .tolist()
    )
    is_held_out = is_target & pc.field(side).isin(cold_start_entities)
    true_triples = set(map(_get_triple, triples.filter(is_held_out).to_pylist()))
    training_triples = triples.filter(~is_held_out)
    cells = [f"{data.relation_names[relation]}, by {side}"]
    for split_by, effort in (("fact", 0), (side, 0), (side, 1)):
        model_directory = get_model_directory(arguments, "codex-s", "cold")
        options: dict[str, Any] = {
            "target_relation": relation,
            "split_by": split_by,
            "effort": effort,
        }
        cabkgc_hf.train(
            _build_training_only_data(data, training_triples),
            model_directory,
            overwrite=True,
            name_encoder=None,
            **options,
        )
        rows = cabkgc_hf.complete(
            model_directory, entities=cold_start_entities, top=TOP_PAIR_COUNT, explain=False
        )["facts"]
        correct_count = sum(_get_triple(row) in true_triples for row in rows)
        cells.append(f"{sum(row['probability'] for row in rows):.1f} for {correct_count}")
    return cells


def build_cold_start_table(arguments: argparse.Namespace) -> str:
    """Compare expected and actual counts of correct predictions for cold-start entities."""
    rows = load_or_compute(
        arguments.results,
        "cold start",
        lambda: [_measure_cold_start(arguments, *case) for case in COLD_START_CASES],
    )
    return format_markdown_table(
        ["Relation", "Split by fact, no training", "By entity, no training", "By entity, trained"],
        rows,
    )


def build_neighbors_table(arguments: argparse.Namespace) -> str:
    """Tabulate nearest neighbors under SVD embeddings and under trained embeddings."""
    train_and_evaluate(arguments, "codex-s")
    sources = resolve_data_source(arguments, "codex-s"), get_model_directory(arguments, "codex-s")
    rows = [[name] for name in ("Norway", "Bob Dylan", "Leonhard Euler", "jazz")]
    for table in (cabkgc_hf.embeddings(source)["table"] for source in sources):
        names, vectors = table["name"].to_pylist(), np.array(table["vector"].to_pylist())
        for row in rows:
            nearest = np.argsort(-vectors @ vectors[names.index(row[0])])[1:4]
            row.append(", ".join(names[index] for index in nearest))
    return format_markdown_table(
        ["Entity", "Nearest, from the facts alone", "Nearest, from a trained model"], rows
    )
