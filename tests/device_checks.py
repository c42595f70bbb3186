"""Checks that a device gives the CPU's results. They run on CUDA and on `simulated_device`."""

import graphs
import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainingArguments, set_seed

import cabkgc_hf
from cabkgc_hf.evaluation.ranks import rank_triples
from cabkgc_hf.graph.csr import build_csr_graph
from cabkgc_hf.inference.ranking import rank_on_device
from cabkgc_hf.runtime.top_k import select_top_k

SPLITS = graphs.make_people_splits()


def check_top_k_and_ranks(device):
    """Compare both with the CPU's kernels, on scores with many ties."""
    rng = np.random.default_rng(0)
    scores = rng.choice(np.array([-np.inf, -1, 0, 2.5], np.float32), (5, 300))
    device_scores = torch.from_numpy(scores).to(device)
    for k in (1, 100, 250):
        assert select_top_k(device_scores, k).tolist() == select_top_k(scores, k).tolist()
    heads = np.sort(rng.integers(5, size=200))
    triples = np.column_stack([heads, 0 * heads, rng.integers(300, size=200)])
    for known in (None, build_csr_graph(np.unique(triples[::2], axis=0), 300)):
        expected = rank_triples(scores, triples, known, heads)
        assert rank_on_device(device_scores, triples, known, heads).tolist() == expected.tolist()


def collect_results(model):
    """Return the probabilities of each task, sorted so that near ties may swap, and some MRRs."""
    graph = model.processor.graph
    triples = [tuple(graph.get_triple_ids(row).values()) for row in graph.splits["train"][::9][:12]]
    queries, allowed = [triple[:2] for triple in triples], [triple[2] for triple in triples]
    result_lists = {"score": model.score(triples), "complete": model.complete(top=5)["facts"]}
    for options in (
        {"explain": model.model.uses_graph_features},
        {"one_end": True, "top_k": 300},
        {"include_known": True},
        {"candidates": allowed},
    ):
        results = model.predict(queries, **options)
        result_lists[str(options)] = [answer for result in results for answer in result["answers"]]
    probabilities = {
        name: sorted(row["probability"] for row in rows) for name, rows in result_lists.items()
    }
    reports = (model.evaluate(**options) for options in ({}, {"raw": True}, {"one_end": True}))
    return probabilities, [report["tail"]["mrr"] for report in reports]


def check_inference(source, device, mrr_tolerance=1e-3):
    """Run the tasks with the model `source`, on the CPU and then on `device`."""
    model = cabkgc_hf.load(source)
    model.model.cpu()
    expected_probabilities, expected_mrrs = collect_results(model)
    model.model.to(device)
    probabilities, mrrs = collect_results(model)
    assert model.model.device.type == device.type
    for name, expected in expected_probabilities.items():
        assert probabilities[name] == pytest.approx(expected, abs=2e-3), name
    assert mrrs == pytest.approx(expected_mrrs, abs=mrr_tolerance)


def train_with_trainer(device, output_directory, name_encoder, **arguments):
    """Train all three default retrievers on `device`, and return the model and the processor."""
    set_seed(0)
    processor = cabkgc_hf.CabKgcProcessor.from_triples(**SPLITS, name_encoder=name_encoder)
    model = cabkgc_hf.CabKgcForTailPrediction(
        processor.default_config(product_width=16, matcher_width=16)
    )
    metrics = cabkgc_hf.RankingMetrics(processor)
    arguments |= {"learning_rate": 0.007, "per_device_train_batch_size": 128, "num_train_epochs": 2}
    trainer = Trainer(
        model,
        TrainingArguments(output_directory, save_strategy="no", **arguments),
        cabkgc_hf.CabKgcCollator(processor, model.config),
        Dataset.from_list([{"head": h, "relation": r, "tail": t} for h, r, t in SPLITS["train"]]),
        processing_class=processor,
        **metrics.trainer_options(),
    )
    trainer.train()
    assert model.device.type == device.type
    assert trainer.evaluate(metrics.dataset)["eval_mrr"] > 0.8
    return model, processor
