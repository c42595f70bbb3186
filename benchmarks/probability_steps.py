"""Ablate each step between a logit and a probability, on validation triples and generated graphs.

A step is disabled by patching it in a loaded model, and the commands then run again.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow.compute as pc
import torch
from accuracy import get_model_directory, train_and_evaluate
from harness import format_markdown_table, load_or_compute, resolve_data_source

import cabkgc_hf
from cabkgc_hf.graph.ontology import OntologyChecker
from cabkgc_hf.inference import probabilities
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models import direction_fusion
from cabkgc_hf.models.calibrator import UNBOUNDED_LOG_ODDS
from cabkgc_hf.training.calibration import triple_classification

UNTRAINED_DATASETS = (
    *("nations", "umls", "kinship", "countries", "nell-sport"),
    *("domains/us-congress", "domains/dpv", "zero-shot/NL-100"),
)
DATASET, COLD_START_RELATION = "codex-s", "P27"  # country of citizenship
PREDICTION_COUNT, MAX_QUERIES = 2000, 5000
ONTOLOGY_GRAPH = (
    "@prefix : <http://x/> . :capital a <http://www.w3.org/2002/07/owl#FunctionalProperty> ."
)

# The step, its metric, and the metric's values with and without the step.
Row = tuple[str, str, float, float]


def _compare(measure: Callable[[], float], ablation: Any) -> tuple[float, float]:
    """Return the result of `measure` outside and inside the context manager `ablation`."""
    baseline = float(measure())
    with ablation:
        return baseline, float(measure())


def _patch_buffer(module: torch.nn.Module, name: str, value: Any) -> Any:
    buffer = module.get_buffer(name)
    return patch.dict(module._buffers, {name: buffer.new_tensor(value).expand_as(buffer)})


def _to_triples(rows: Any) -> list[tuple[str, str, str]]:
    return [(row["head"], row["relation"], row["tail"]) for row in rows]


def _get_column(rows: Any, key: str = "probability") -> np.ndarray:
    return np.array([row[key] for row in rows])


def _compute_log_loss(predicted: np.ndarray, labels: np.ndarray) -> float:
    return -np.log(np.where(labels, predicted, 1 - predicted).clip(min=1e-12)).mean()


def _compute_top_gap(predicted: np.ndarray, labels: np.ndarray, top_k: int) -> float:
    """Return the absolute difference of mean probability and precision in the `top_k` best."""
    top_indices = np.argsort(-predicted)[:top_k]
    return abs(predicted[top_indices].mean() - labels[top_indices].mean())


def _measure_cpu_seconds(function: Callable[[], Any]) -> float:
    durations = []
    for _ in range(2):
        started = time.process_time()
        function()
        durations.append(time.process_time() - started)
    return min(durations)


def _load_data(arguments: argparse.Namespace, name: str) -> Any:
    return cabkgc_hf.load_data(resolve_data_source(arguments, name))


def _ablate_dataset(arguments: argparse.Namespace, name: str) -> list[Row]:
    """Ablate the steps that affect every triple, in an untrained model without validation triples.

    The test triples are only excluded from the predictions.
    """
    data = _load_data(arguments, name)
    splits = data.splits | {"validation": data["validation"][:0]}
    model = cabkgc_hf.load(replace(data, splits=splits, split_by_hash=False), name_encoder=None)
    calibrator = model.model.calibrator
    options = {"top": PREDICTION_COUNT, "max_queries": MAX_QUERIES, "explain": False}
    triples = _to_triples(model.complete(one_end=True, **options)["facts"])
    validation = set(_to_triples(data["validation"].to_pylist()))
    labels = np.array([triple in validation for triple in triples])

    def measure_log_loss() -> float:
        return _compute_log_loss(_get_column(model.score(triples)), labels)

    def measure_gap() -> float:
        return _compute_top_gap(_get_column(model.score(triples)), labels, 100)

    no_network = _patch_buffer(calibrator.held_out_network, "fitted", False)
    no_scaling = _patch_buffer(calibrator, "relation_scaling", 0)
    no_gain = patch.object(direction_fusion, "POSITIVE_LOG_ODDS_GAIN", 0)
    return [
        ("Calibrator", "Log loss", *_compare(measure_log_loss, no_network)),
        ("Platt scaling to the graph", "Log loss", *_compare(measure_log_loss, no_scaling)),
        ("Gain of positive log-odds", "Gap in the top 100", *_compare(measure_gap, no_gain)),
    ]


def _ablate_untrained_models(arguments: argparse.Namespace) -> Iterator[Row]:
    for rows in zip(
        *(_ablate_dataset(arguments, name) for name in UNTRAINED_DATASETS), strict=True
    ):
        step, metric = rows[0][:2]
        yield step, f"{metric}, mean of {len(rows)} graphs", *np.mean([row[2:] for row in rows], 0)


def _ablate_trained_model(arguments: argparse.Namespace) -> Iterator[Row]:
    train_and_evaluate(arguments, DATASET)
    model = cabkgc_hf.load(get_model_directory(arguments, DATASET))

    def measure_mrr(one_end: bool = False) -> float:
        return model.evaluate(split="validation", one_end=one_end)["both"]["mrr"]

    def average_directions(features: torch.Tensor) -> torch.Tensor:
        return features[..., direction_fusion.LOG_ODDS_INDEX].mean(0)

    no_network = patch.object(model.model.direction_fusion, "forward", average_directions)
    mrr, averaged_mrr = _compare(measure_mrr, no_network)
    yield "Direction fusion", "MRR on CoDEx-S", mrr, measure_mrr(one_end=True)
    yield "Its network, against a plain mean", "MRR on CoDEx-S", mrr, averaged_mrr

    queries = [(entity, COLD_START_RELATION) for entity in list(model.graph.entities.ids)[:30]]
    results = model.predict(queries, top_k=1000, one_end=True)
    extrapolated = [
        (*query, answer["entity"])
        for query, result in zip(queries, results, strict=True)
        for answer in result["answers"][model.processor.snapshot.settings.shortlist :]
    ]
    predict_seconds = _measure_cpu_seconds(lambda: model.predict(queries, top_k=1000, one_end=True))
    score_seconds = _measure_cpu_seconds(lambda: model.score(extrapolated, one_end=True))
    step, metric = "Extrapolation beyond the candidates", "`predict --one-end --top-k 1000`"
    yield step, f"CPU seconds of {metric}", predict_seconds, predict_seconds + score_seconds


def _ablate_fusion_bound(arguments: argparse.Namespace) -> Iterator[Row]:
    model = cabkgc_hf.load(_load_data(arguments, "domains/dpv"), name_encoder=None)

    def count_queries() -> float:
        with patch.object(Scorer, "iter_batches", autospec=True) as spy:
            spy.side_effect = iter_batches
            model.evaluate(split="validation")
        return sum(len(call.args[1]) for call in spy.call_args_list)

    iter_batches = Scorer.iter_batches
    no_bound = patch.object(direction_fusion, "MAX_LOG_ODDS_INCREASE", UNBOUNDED_LOG_ODDS)
    counts = map(int, _compare(count_queries, no_bound))
    yield "Upper bound of direction fusion", "Queries that `evaluate` runs on dpv", *counts


def _ablate_rejection(arguments: argparse.Namespace) -> Iterator[Row]:
    model = cabkgc_hf.load(_load_data(arguments, "countries"), name_encoder=None)
    (rejected,) = _to_triples(model.complete(top=1, explain=False)["facts"])
    model = model.reject([rejected])
    model.score(rejected)  # fits triple classification, and with it the threshold
    no_rejection = _patch_buffer(model.model.calibrator, "rejection_threshold", UNBOUNDED_LOG_ODDS)
    values = _compare(lambda: model.score(rejected)["claim_probability"], no_rejection)
    yield "Zero for a false fact", "`claim_probability` of a rejected top guess", *values


def _ablate_cold_start(arguments: argparse.Namespace) -> Iterator[Row]:
    """Hide all training triples of one relation for a fifth of its heads, and predict them."""
    data = _load_data(arguments, DATASET)
    is_target = pc.field("relation") == COLD_START_RELATION
    heads = sorted(data["train"].filter(is_target)["head"].unique().to_pylist())[::5]
    is_hidden = is_target & pc.field("head").isin(heads)
    hidden = set(_to_triples(data["train"].filter(is_hidden).to_pylist()))
    options = {"target_relation": COLD_START_RELATION, "split_by": "head", "name_encoder": None}
    model = cabkgc_hf.load(data["train"].filter(~is_hidden), **options)

    def measure_gap() -> float:
        rows = model.complete(entities=heads, top=100, explain=False)["facts"]
        labels = np.array([triple in hidden for triple in _to_triples(rows)])
        return _compute_top_gap(_get_column(rows), labels, 100)

    no_scaling = _patch_buffer(model.model.calibrator, "cold_start_scaling", [1, 0])
    metric = "Gap in the top 100, for people with no citizenship in CoDEx-S"
    yield "Cold-start scaling", metric, *_compare(measure_gap, no_scaling)


def _ablate_classification(arguments: argparse.Namespace) -> Iterator[Row]:
    """Fit on half of the validation triples and labeled negatives, and score the other half."""
    data, rng = _load_data(arguments, DATASET), np.random.default_rng(0)
    (positives, other_positives), (negatives, other_negatives) = (
        [table.take(half) for half in np.array_split(rng.permutation(len(table)), 2)]
        for table in (data["validation"], data.false_facts)
    )
    halved = replace(data, splits=data.splits | {"validation": positives}, false_facts=negatives)
    model = cabkgc_hf.load(halved, name_encoder=None)
    calibrator = model.model.calibrator

    def classify(*tables: Any) -> np.ndarray:
        return np.concatenate(
            [_get_column(model.score(table), "claim_probability") for table in tables]
        )

    def measure_log_loss() -> float:
        predicted = classify(other_positives, other_negatives)
        return _compute_log_loss(predicted, np.arange(len(predicted)) < len(other_positives))

    def measure_accuracy() -> float:
        """Choose a threshold on the labeled half, and apply it to the other."""
        thresholds = np.linspace(0.01, 0.99, 99)[:, None]
        fitted, held_out = (
            np.hstack([classify(true) > thresholds, classify(false) <= thresholds]).mean(1)
            for true, false in ((positives, negatives), (other_positives, other_negatives))
        )
        return held_out[fitted.argmax()]

    no_scaling = _patch_buffer(calibrator, "classifier_scaling", [1, 0])
    log_loss, unscaled_log_loss = _compare(measure_log_loss, no_scaling)
    metric = "Log loss of `claim_probability` on CoDEx-S"
    yield "Platt scaling of claims", metric, log_loss, unscaled_log_loss
    no_exception = _patch_buffer(calibrator, "rejection_threshold", -UNBOUNDED_LOG_ODDS)
    accuracies = _compare(measure_accuracy, no_exception)
    yield "No zero in labelled data", "Accuracy of a threshold chosen on that data", *accuracies
    calibrator.negative_network.reset_weights()
    calibrator.negative_network.fitted.fill_(True)
    with patch.object(triple_classification, "fit_network"):
        triple_classification.fit_triple_classifier(model.model, model.processor)
    yield "Correction from false facts", metric, log_loss, measure_log_loss()


def _ablate_constraints(arguments: argparse.Namespace) -> Iterator[Row]:
    """Measure the probability of an implausible triple that each clamp or constraint prevents."""
    directory = get_model_directory(arguments, "generated")

    def train_model(triples: Any, **options: Any) -> Any:
        options |= {"name_encoder": None, "epochs": 2, "product_width": 16, "overwrite": True}
        return cabkgc_hf.load(cabkgc_hf.train(triples, directory, **options)["output"])

    def compare_probability(triples: Any, ablation: Any) -> tuple[float, float]:
        return _compare(lambda: _get_column(model.score(triples)).max(), ablation)

    rows = np.random.default_rng(0).integers([10, 2, 10], size=(12, 3)).tolist()
    model = train_model([(f"e{h}", f"r{r}", f"e{t}") for h, r, t in rows], folds=1)
    no_maximum = _patch_buffer(model.model.calibrator, "max_log_odds", UNBOUNDED_LOG_ODDS)
    values = compare_probability(model.complete(explain=False)["facts"], no_maximum)
    yield "Maximum log-odds", "Highest probability in a random graph of 12 facts", *values

    star = [("hub", "has", f"leaf {index}") for index in range(300)]
    model = train_model([*star, ("moon", "circles", "earth")], folds=4)
    no_clamp = patch.object(probabilities, "MAX_SATURATED_LOG_ODDS", np.inf)
    values = compare_probability([("hub", "has", "moon"), ("hub", "has", "earth")], no_clamp)
    yield "Saturated query", "Probability that a hub with 300 leaves has an unrelated one", *values

    families = [[f"p{family}-{child}" for child in range(5)] for family in range(30)]
    siblings = [(a, "sibling", b) for family in families for a, b in permutations(family, 2)]
    model = cabkgc_hf.load(siblings, name_encoder=None)
    no_clamp = patch.object(probabilities, "MAX_SELF_LOOP_LOG_ODDS", np.inf)
    values = compare_probability([(a, "sibling", a) for a, *_ in families], no_clamp)
    yield "Self-loop", "Highest probability of being one's own sibling", *values

    statements = [
        f":land{n} :capital :town{n}-0 ; :has :town{n}-0, :town{n}-1 ." for n in range(40)
    ]
    file = directory.with_suffix(".ttl")
    file.write_text("\n".join([ONTOLOGY_GRAPH, *statements]))
    model = cabkgc_hf.load(file, name_encoder=None)
    no_ontology = patch.object(
        OntologyChecker, "classify_triples", lambda _, triples: np.zeros(len(triples))
    )
    second_capitals = [(f"land{n}", "capital", f"town{n}-1") for n in range(40)]
    values = compare_probability(second_capitals, no_ontology)
    yield "Schema", "Highest probability of a second capital", *values


ABLATIONS = (
    *(_ablate_untrained_models, _ablate_cold_start, _ablate_trained_model, _ablate_fusion_bound),
    *(_ablate_constraints, _ablate_rejection, _ablate_classification),
)


def build_steps_table(arguments: argparse.Namespace) -> str:
    """Tabulate one metric for each step, with and without that step."""
    rows = [
        row
        for ablate in ABLATIONS
        for row in load_or_compute(
            arguments.results,
            f"steps{ablate.__name__}",
            lambda: list(ablate(arguments)),  # noqa: B023
        )
    ]
    return format_markdown_table(["Step", "Figure", "With it", "Without"], rows)
