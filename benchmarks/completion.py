"""Benchmarks of a trained model: calibration, graph completion, explanations and new entities."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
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
from cabkgc_hf.graph.triples import subtract_triples, to_directed_relation
from cabkgc_hf.inference.explanations.attribution import explain_triples
from cabkgc_hf.inference.loading import Checkpoint, load_checkpoint
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.inference.triple_scoring import score_triples

DATASET = "codex-s"
PROBABILITY_BIN_EDGES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)
HELD_OUT_PERSON_COUNT = 200
CITIZEN_OF = "P27"  # its heads are people
EXPLAINED_TRIPLE_COUNT = 300


def _require_local_dataset(arguments: argparse.Namespace, name: str) -> Path:
    path = Path(resolve_data_source(arguments, name))
    if not path.is_dir():
        raise SystemExit(f"Set --data to a directory that contains {name}: see docs/benchmarks.md.")
    return path


def _get_trained_model(arguments: argparse.Namespace, dataset: str = DATASET) -> Path:
    train_and_evaluate(arguments, dataset)
    return get_model_directory(arguments, dataset)


def _to_triples(rows: Any) -> list[tuple[str, str, str]]:
    return [(row["head"], row["relation"], row["tail"]) for row in rows]


def _compute_reliability_bins(
    probabilities: np.ndarray, labels: np.ndarray, edges: Any
) -> list[list[float]]:
    """Return [mean probability, positive fraction, count] for each non-empty bin of `edges`."""
    bin_indices = np.digitize(probabilities, edges, right=True)
    bins = (bin_indices == index for index in range(1, len(edges)))
    return [
        [probabilities[mask].mean(), labels[mask].mean(), int(mask.sum())]
        for mask in bins
        if mask.any()
    ]


def measure_triple_classification(arguments: argparse.Namespace) -> dict[str, Any]:
    """Measure triple classification accuracy and calibration on the test split.

    Each relation's threshold maximizes accuracy on the validation triples.
    """

    def score_split(split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        files = (
            _require_local_dataset(arguments, DATASET) / f"{split}{suffix}.tsv"
            for suffix in ("", "_negatives")
        )
        positives, negatives = (
            cabkgc_hf.score(_get_trained_model(arguments), read_triples(path)) for path in files
        )
        keys = "relation", "claim_probability"
        relations, probabilities = ([row[key] for row in positives + negatives] for key in keys)
        return (
            np.array(relations),
            np.array(probabilities),
            np.arange(len(probabilities)) < len(positives),
        )

    def find_best_threshold(probabilities: np.ndarray, labels: np.ndarray) -> float:
        points = np.concatenate([[0], np.sort(probabilities), [1]])
        thresholds = (points[1:] + points[:-1]) / 2
        return thresholds[((probabilities > thresholds[:, None]) == labels).sum(1).argmax()]

    def compute() -> dict[str, Any]:
        validation_relations, *validation = score_split("valid")
        relations, probabilities, labels = score_split("test")
        global_threshold = find_best_threshold(*validation)
        relation_thresholds = {
            relation: find_best_threshold(
                *(array[validation_relations == relation] for array in validation)
            )
            for relation in set(validation_relations)
        }
        thresholds = np.array(
            [relation_thresholds.get(relation, global_threshold) for relation in relations]
        )
        return {
            "accuracy": [
                ((probabilities > threshold) == labels).mean()
                for threshold in (thresholds, global_threshold, 0.5)
            ],
            "reliability": _compute_reliability_bins(probabilities, labels, np.linspace(0, 1, 11)),
        }

    return load_or_compute(arguments.results, "classification", compute)


def measure_completion(arguments: argparse.Namespace) -> dict[str, Any]:
    """Measure the precision and calibration of `complete`, with the held-out splits removed."""

    def compute() -> dict[str, Any]:
        data = cabkgc_hf.load_data(resolve_data_source(arguments, DATASET))
        checkpoint = load_checkpoint(_get_trained_model(arguments))
        model, processor = checkpoint.model, checkpoint.processor
        graph = processor.graph
        empty = graph.labeled_negatives[:0]
        splits = graph.splits | {"validation": empty, "test": empty}
        train_only_checkpoint = Checkpoint(model, processor).adapt_to_graph(
            replace(graph, splits=splits, labeled_negatives=empty), {}
        )
        result = cabkgc_hf.complete(
            train_only_checkpoint,
            top=10**6,
            min_probability=PROBABILITY_BIN_EDGES[0],
            explain=False,
        )
        held_out = {
            *_to_triples(data["validation"].to_pylist()),
            *_to_triples(data["test"].to_pylist()),
        }
        labels = np.array([triple in held_out for triple in _to_triples(result["facts"])])
        probabilities = np.array([row["probability"] for row in result["facts"]])
        return {
            "asked": result["asked"],
            "top": [[k, labels[:k].mean(), probabilities[:k].mean()] for k in (100, 1000)],
            "reliability": _compute_reliability_bins(probabilities, labels, PROBABILITY_BIN_EDGES),
        }

    return load_or_compute(arguments.results, "lists", compute)


def build_classification_table(arguments: argparse.Namespace) -> str:
    """Tabulate triple classification accuracy for three choices of threshold."""
    columns = ["A threshold for each relation", "One threshold", "`claim_probability` over 0.5"]
    return format_markdown_table(
        ["", *columns], [["Accuracy", *measure_triple_classification(arguments)["accuracy"]]]
    )


def build_completion_table(arguments: argparse.Namespace) -> str:
    """Tabulate the precision and mean probability of the top k triples of `complete`."""
    rows = [[f"Top {k:,}", *metrics] for k, *metrics in measure_completion(arguments)["top"]]
    return format_markdown_table(["", "Precision", "Mean probability"], rows)


def plot_reliability(arguments: argparse.Namespace, path: Path) -> None:
    """Save reliability diagrams for completion and triple classification to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.9), layout="constrained")
    panels = {
        "probability: all guesses": (measure_completion(arguments), "Share that is held out"),
        "claim_probability: labelled test facts": (
            measure_triple_classification(arguments),
            "Share that is true",
        ),
    }
    for axes, (title, (result, label)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        probability, fraction, count = np.array(result["reliability"]).T
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
        axes.errorbar(
            probability, fraction, 1.96 * np.sqrt(fraction * (1 - fraction) / count), marker="o"
        )
        axes.set(title=title, xlabel="Probability", ylabel=label, aspect=1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def build_explanations_table(arguments: argparse.Namespace) -> str:
    """Tabulate the log-odds that a test triple loses when its first explanation is removed.

    The control removes the same number of other triples.
    """

    def compute() -> list[list[Any]]:
        checkpoint = load_checkpoint(_get_trained_model(arguments))
        model, processor = checkpoint.model, checkpoint.processor
        graph, rng = processor.graph, np.random.default_rng(0)
        train, triples = graph.splits["train"], graph.splits["test"][:EXPLAINED_TRIPLE_COUNT]
        log_odds, losses = score_triples(checkpoint.scorer, triples).log_odds, []
        all_explanations = explain_triples(checkpoint.scorer, triples)
        for triple, original_log_odds, explanations in zip(
            triples, log_odds, all_explanations, strict=True
        ):
            if cited_ids := explanations[0]["facts"]:
                find_entity = graph.entities.resolve
                cited = np.array(
                    [
                        (
                            find_entity(h),
                            to_directed_relation(graph.relations.resolve(r)),
                            find_entity(t),
                        )
                        for h, r, t in cited_ids
                    ]
                )
                # The control for a cited triple is a random triple with the same endpoint of the
                # test triple, or any triple if there is none.
                uncited, controls = subtract_triples(train, cited), []
                for cited_triple in cited:
                    shared_entities = np.intersect1d(cited_triple[::2], triple[::2])
                    adjacent = uncited[np.isin(uncited[:, ::2], shared_entities[:1]).any(1)]
                    controls.append(rng.choice(adjacent if len(adjacent) else uncited))
                snapshots = (
                    processor.create_snapshot(subtract_triples(train, np.array(removed)))
                    for removed in (cited, controls)
                )
                losses.append(
                    [
                        original_log_odds
                        - score_triples(Scorer(model, snapshot), triple[None]).log_odds[0]
                        for snapshot in snapshots
                    ]
                )
        cited_loss, control_loss = np.array(losses, float).T
        fraction = f"{(cited_loss > control_loss).mean():.0%}"
        return [
            [f"{len(losses)} of {len(triples)}", cited_loss.mean(), control_loss.mean(), fraction]
        ]

    columns = ["Facts with a cited reason", "Log-odds lost without it", "Without others"]
    return format_markdown_table(
        [*columns, "The reason cost more"], load_or_compute(arguments.results, "reasons", compute)
    )


def _measure_added_entities(arguments: argparse.Namespace) -> list[float]:
    """Return the tail MRR for held-out people after `add`, and after training with them."""
    data = cabkgc_hf.load_data(resolve_data_source(arguments, DATASET))
    citizens = data["train"].filter(pc.field("relation") == CITIZEN_OF)["head"].unique().to_pylist()
    people = np.random.default_rng(0).permutation(sorted(citizens))[:HELD_OUT_PERSON_COUNT].tolist()
    mentions_held_out = pc.field("head").isin(people) | pc.field("tail").isin(people)
    names = {key: name for key, name in data.entity_names.items() if key not in people}
    splits = {name: table.filter(~mentions_held_out) for name, table in data.splits.items()}
    reduced_model, extended_model = (
        get_model_directory(arguments, DATASET, f"{step} people") for step in ("fewer", "added")
    )
    reduced_data = replace(
        data, splits=splits, entity_names=names, false_facts=data.false_facts[:0]
    )
    cabkgc_hf.train(reduced_data, reduced_model, overwrite=True)
    added_data = replace(
        reduced_data, splits=splits | {"train": data["train"].filter(mentions_held_out)}
    )
    cabkgc_hf.add(
        reduced_model,
        replace(added_data, entity_names=data.entity_names),
        extended_model,
        overwrite=True,
    )
    test_triples = data["test"].filter(pc.field("head").isin(people))
    # The other test triples join the validation split, so that the filter stays complete.
    filter_triples = data["validation"].to_pylist() + data["test"].to_pylist()
    evaluation_splits = {"train": data["train"], "validation": filter_triples, "test": test_triples}
    return [
        cabkgc_hf.evaluate(model, evaluation_splits)["tail"]["mrr"]
        for model in (extended_model, _get_trained_model(arguments))
    ]


def _measure_inductive_transfer(arguments: argparse.Namespace, dataset: str) -> float:
    """Return the test MRR after replacing the training graph with the inference graph.

    The name files cover both graphs, so each graph gets only the names of its entities.
    """
    training_graph = cabkgc_hf.load_data(_require_local_dataset(arguments, dataset))
    inference_graph = cabkgc_hf.load_data(_require_local_dataset(arguments, dataset) / "inference")
    training_graph, inference_graph = (
        _restrict_entity_names(graph, training_graph.entity_names)
        for graph in (training_graph, inference_graph)
    )
    trained_model, transferred_model = (
        get_model_directory(arguments, dataset, step) for step in ("first", "moved")
    )
    cabkgc_hf.train(training_graph, trained_model, overwrite=True)
    cabkgc_hf.add(trained_model, inference_graph, transferred_model, replace=True, overwrite=True)
    return cabkgc_hf.evaluate(transferred_model, inference_graph)["both"]["mrr"]


def _restrict_entity_names(graph: Any, names: dict[str, str]) -> Any:
    columns = (
        table[column].to_pylist() for table in graph.splits.values() for column in ("head", "tail")
    )
    return replace(
        graph, entity_names={entity: names[entity] for column in columns for entity in column}
    )


def build_new_entities_table(arguments: argparse.Namespace) -> str:
    """Tabulate the test MRR for entities that are added after training."""
    added, retrained = load_or_compute(
        arguments.results, "new people", lambda: _measure_added_entities(arguments)
    )
    comparison = f"{added / retrained:.0%} of a retrained model's {retrained:.3f}".replace(
        " 0.", " ."
    )
    rows = [
        [f"CoDEx-S, {HELD_OUT_PERSON_COUNT} people added; their tail queries", added, comparison]
    ]
    for label, dataset in (("FB15k-237", "fb15k-237-ind-v1"), ("WN18RR", "wn18rr-ind-v1")):
        mrr = load_or_compute(
            arguments.results,
            f"moved {dataset}",
            lambda dataset=dataset: _measure_inductive_transfer(arguments, dataset),
        )
        rows.append([f"{label} v1, `--replace`; both directions", mrr, None])
    return format_markdown_table(["New entities", "Test MRR", "For comparison"], rows)


def build_commands_table(arguments: argparse.Namespace) -> str:
    """Tabulate the time and peak memory of `complete`, `score` and `add` on FB15k-237."""

    def compute() -> list[list[Any]]:
        model, directory = _get_trained_model(arguments, "fb15k-237"), arguments.results
        triples = _to_triples(
            cabkgc_hf.load_data(resolve_data_source(arguments, "fb15k-237"))["test"].to_pylist()
        )
        files = {"old": triples[:5000], "new": [(f"new {h}", r, t) for h, r, t in triples[:5000]]}
        for name, rows in files.items():
            (directory / f"{name}.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
        output_options = "--overwrite", "--json", "--output"
        complete_run = run_timed(
            *CABKGC_COMMAND, "complete", model, *output_options, directory / "missing.xlsx"
        )
        query_count = json.loads(complete_run.output)["asked"]
        runs = {
            f"`complete`, {query_count:,} queries, with reasons": complete_run,
            "`score`, 5,000 triples": run_timed(
                *CABKGC_COMMAND, "score", model, directory / "old.tsv", "--json"
            ),
            "`add`, 5,000 facts of new entities": run_timed(
                *CABKGC_COMMAND,
                "add",
                model,
                directory / "new.tsv",
                *output_options,
                directory / "models" / "added",
            ),
        }
        return [
            [label, round(run.seconds), f"{run.peak_memory_gib:.1f}"] for label, run in runs.items()
        ]

    rows = load_or_compute(arguments.results, "commands", compute)
    return format_markdown_table(["Command", "Seconds", "Peak memory, GiB"], rows)
