"""The time that each part of `runtime/cpu_backend` saves, against the library call it replaces."""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from harness import add_data_argument, format_markdown_table, resolve_data_source
from paper_speed import WARMUP_STEPS, build_cabkgc_trainer, measure_throughput

import cabkgc_hf
from cabkgc_hf.models.retrievers import text_encoder
from cabkgc_hf.runtime.allocator import tune_allocator
from cabkgc_hf.runtime.cpu_backend import matmul, threads

PARTS = ("threads", "matmul", "bert")
QUERY_COUNT, STEP_COUNT, LARGE_ENTITY_COUNT = 8, 6, 400_000
PAPER_ENCODER = "google/bert_uncased_L-2_H-128_A-2"


def measure_slowdown(
    measure_seconds: Callable[[], float], replacement: AbstractContextManager[Any], turns: int
) -> float:
    """Return the median ratio of the time within `replacement` to the time without it."""

    def measure_within(context: AbstractContextManager[Any]) -> float:
        with context:
            return measure_seconds()

    ratios = [measure_within(replacement) / measure_within(nullcontext()) for _ in range(turns + 1)]
    return statistics.median(ratios[1:])  # the first turn warms the caches


def time_queries(model: Any, clock: Callable[[], float]) -> float:
    """Return the seconds of `clock` that a loaded `model` takes for some single queries."""
    graph, started = model.processor.graph, clock()
    for triple in graph.splits["test"][:QUERY_COUNT]:
        ids = graph.get_triple_ids(triple)
        model.predict((ids["head"], ids["relation"]))
    return clock() - started


def build_large_model() -> Any:
    """Return a default model of a random graph, with random weights in place of training."""
    rng, entity_count = np.random.default_rng(0), LARGE_ENTITY_COUNT
    heads = np.r_[np.arange(entity_count), rng.integers(entity_count, size=entity_count // 2)]
    tails = (entity_count * rng.random(len(heads)) ** 2.5).astype(int)
    columns = {"head": heads, "relation": rng.integers(10, size=len(heads)), "tail": tails}
    table = pa.table({name: np.char.add("id", ids.astype(str)) for name, ids in columns.items()})
    processor = cabkgc_hf.CabKgcProcessor.from_data(cabkgc_hf.load_data(table), name_encoder=None)
    processor.set_statistics(processor.get_statistics_snapshot().fit_statistics())
    model = cabkgc_hf.CabKgcForTailPrediction(processor.default_config())
    model.retriever.seen.fill_(True)
    model.reranker.trained.fill_(True)
    for retriever in model.retriever.parts.values():
        torch.nn.init.normal_(retriever.table.weight, std=0.2)
    return cabkgc_hf.load((model, processor))


def time_paper_steps(processor: cabkgc_hf.CabKgcProcessor) -> float:
    """Return the CPU seconds per training example of the paper recipe."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"max_steps": WARMUP_STEPS + STEP_COUNT, "disable_tqdm": True}
        trainer = build_cabkgc_trainer(processor, options | {"output_dir": directory})
        return 1 / measure_throughput(trainer, time.process_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    parser.add_argument("model", help="the directory of a trained model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--turns", type=int, default=5, help="for each side; the median counts")
    arguments, rows = parser.parse_args(), []
    tune_allocator()  # as the `cabkgc` command does
    logging.disable(logging.WARNING)
    model = cabkgc_hf.load(arguments.model)

    def add_row(part: str, work: str, measure: Callable[[], float], replacement: Any) -> None:
        rows.append([part, work, f"{measure_slowdown(measure, replacement, arguments.turns):.2f}"])

    if "threads" in arguments.parts:  # needs two idle cores
        torch.set_num_threads(2)
        measure = partial(time_queries, model, time.perf_counter)
        add_row("threads", "One query", measure, patch.object(threads, "_openmp", None))
    torch.set_num_threads(1)
    if "matmul" in arguments.parts:
        for timed_model in (model, build_large_model()):
            work = f"One query, {timed_model.model.config.num_entities:,} entities"
            measure = partial(time_queries, timed_model, time.process_time)
            add_row("matmul", work, measure, patch.object(matmul, "MAX_STREAMED_ROWS", 0))
    if "bert" in arguments.parts:
        data = cabkgc_hf.load_data(resolve_data_source(arguments, "codex-s"))
        processor = cabkgc_hf.CabKgcProcessor.from_data(data, encoder=PAPER_ENCODER)
        replacement = patch.object(text_encoder, "SUPPORTED_ARCHITECTURES", {})
        add_row("bert", "A training step", partial(time_paper_steps, processor), replacement)
    print(format_markdown_table(["Part", "Work", "Times as long without it"], rows))


if __name__ == "__main__":
    main()
