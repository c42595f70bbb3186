"""Latency and throughput of a trained FB15k-237 model, through each interface."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from accuracy import get_model_directory, train_and_evaluate
from harness import (
    CABKGC_COMMAND,
    format_markdown_table,
    load_or_compute,
    resolve_data_source,
    run_timed,
)
from race import time_pykeen_ranking
from transformers import pipeline

import cabkgc_hf

DATASET = "fb15k-237"


def _time_call(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.monotonic()
    function(*arguments)
    return time.monotonic() - started


def _time_fastest_run(*command: Any) -> float:
    return min(run_timed(*command).seconds for _ in range(3))


def measure_latency(arguments: argparse.Namespace) -> dict[str, float]:
    """Measure throughputs, in queries per second, and latencies, in seconds."""
    train_and_evaluate(arguments, DATASET)
    model = get_model_directory(arguments, DATASET)
    triples = cabkgc_hf.load_data(resolve_data_source(arguments, DATASET))["test"].to_pylist()
    queries = [(triple["head"], triple["relation"], "?") for triple in triples[:250]]
    queries += [("?", triple["relation"], triple["tail"]) for triple in triples[250:500]]
    predictor = pipeline("tail-prediction", str(model))
    predictor(queries[0])
    warm_seconds = [_time_call(predictor, query) for query in queries]
    one_direction_seconds = [
        _time_call(partial(predictor, one_end=True), query) for query in queries
    ]
    query_options = "--head", triples[0]["head"], "--relation", triples[0]["relation"]
    # The measurements alternate, since a shared machine's speed drifts.
    ranking_timers = {
        "one_end": lambda: _time_call(partial(cabkgc_hf.evaluate, one_end=True), predictor),
        "both_ends": lambda: _time_call(cabkgc_hf.evaluate, predictor),
        "pykeen": lambda: time_pykeen_ranking(arguments, DATASET),
    }
    rounds = [{name: timer() for name, timer in ranking_timers.items()} for _ in range(2)]
    return {
        **{
            name: 2 * len(triples) / min(timings[name] for timings in rounds)
            for name in ranking_timers
        },
        "warm_one_end": statistics.median(one_direction_seconds),
        "batched": len(queries) / _time_call(predictor, queries),
        "warm": statistics.median(warm_seconds),
        "slow": statistics.quantiles(warm_seconds, n=20)[-1],
        "cold": _time_fastest_run(*CABKGC_COMMAND, "predict", model, *query_options),
        "import": _time_fastest_run("-c", "from transformers import PreTrainedModel"),
        "help": _time_fastest_run(*CABKGC_COMMAND, "--help"),
    }


def build_latency_table(arguments: argparse.Namespace) -> str:
    """Tabulate the results of `measure_latency`."""
    results = load_or_compute(arguments.results, "latency", lambda: measure_latency(arguments))
    pykeen_rate = results["pykeen"]
    rows = [
        *(
            (
                f"Ranking the whole test set, {description}",
                f"{results[name]:,.0f} queries a second",
                f"{results[name] / pykeen_rate:.1f} times PyKEEN's {pykeen_rate:,.0f}",
            )
            for name, description in (("one_end", "with `--one-end`"), ("both_ends", "by default"))
        ),
        (
            "The pipeline, 500 queries in one call",
            f"{results['batched']:,.0f} queries a second",
            None,
        ),
        (
            "The pipeline, one warm query",
            f"{1000 * results['warm']:.1f} ms (median)",
            f"95% within {1000 * results['slow']:.1f} ms",
        ),
        ("The same with `one_end=True`", f"{1000 * results['warm_one_end']:.1f} ms (median)", None),
        (
            "`cabkgc predict`, cold",
            f"{results['cold']:.1f} s",
            f"{results['cold'] / results['import']:.2f} times importing `PreTrainedModel`",
        ),
        ("`cabkgc --help`", f"{results['help']:.2f} s", None),
    ]
    return format_markdown_table(["Work", "Speed", "For comparison"], rows)
