"""Train the error detector, which separates corrupted triples from true ones."""

from typing import NamedTuple

import numpy as np
import torch
from corpus import PretrainingGraph, to_knowledge_graph
from corruption import DEFAULT_CORRUPTION_WEIGHTS, inject_errors
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from transformers import get_linear_schedule_with_warmup

from cabkgc_hf.graph.triples import append_inverses
from cabkgc_hf.models.error_detector import ErrorDetector
from cabkgc_hf.tasks.error_detection.features import extract_audit_features
from cabkgc_hf.tasks.error_detection.probabilities import build_detector_inputs, build_scorer

MAX_GRAPH_TRIPLES = 120_000  # per graph, since features are extracted for every triple
TRUE_TRIPLES_PER_ERROR = 6  # the others are discarded
STEP_COUNT, BATCH_SIZE, DROPOUT = 6000, 512, 0.1
ERROR_FRACTION = 0.2  # of a batch
GRAPH_WEIGHT_EXPONENT = 0.6  # a graph's weight is its error count to this power


class ErrorDetectorExamples(NamedTuple):
    """Audit features of true and corrupted triples, each of shape (triples, 2, features)."""

    true_features: Tensor
    corrupted_features: Tensor


def build_detector_examples(
    pretraining_graph: PretrainingGraph, rng: Generator
) -> ErrorDetectorExamples:
    """Corrupt `pretraining_graph`, and extract the audit features of its triples.

    Each graph gets a random error fraction and distribution of corruption types. The corrupted
    triples are added to their source triples or replace them.
    """
    corruption_weights = dict(
        zip(
            DEFAULT_CORRUPTION_WEIGHTS,
            rng.dirichlet(6 * np.array([*DEFAULT_CORRUPTION_WEIGHTS.values()])),
            strict=True,
        )
    )
    triples = (
        pretraining_graph.triples[~pretraining_graph.is_held_out]
        if rng.random() < 0.5
        else pretraining_graph.triples
    )
    error_fraction, replacement_fraction = rng.uniform(0.02, 0.08), rng.choice([0, 0.5, 1])
    true_triples, corrupted_triples = inject_errors(
        triples,
        pretraining_graph.triples,
        error_fraction,
        corruption_weights,
        replacement_fraction,
        rng,
    )
    graph, rows = to_knowledge_graph(
        np.concatenate([true_triples, corrupted_triples]), pretraining_graph.category
    )
    scorer = build_scorer(graph, graph.known_triples)
    inputs = build_detector_inputs(
        extract_audit_features(scorer, append_inverses(rows)), scorer.model.schema
    )
    inputs = torch.from_numpy(inputs).transpose(0, 1)
    sampled_indices = rng.permutation(len(true_triples))[
        : TRUE_TRIPLES_PER_ERROR * len(corrupted_triples)
    ]
    return ErrorDetectorExamples(inputs[sampled_indices], inputs[len(true_triples) :].clone())


def train_error_detector(graph_examples: list[ErrorDetectorExamples], seed: int) -> ErrorDetector:
    """Train an error detector on the examples of all graphs, and return it in evaluation mode."""
    torch.manual_seed(seed)
    graph_examples = [examples for examples in graph_examples if len(examples.corrupted_features)]
    class_features = [torch.cat(features) for features in zip(*graph_examples, strict=True)]
    class_sizes = round(BATCH_SIZE * (1 - ERROR_FRACTION)), round(BATCH_SIZE * ERROR_FRACTION)
    sampled_indices = []
    for features, size in zip(zip(*graph_examples, strict=True), class_sizes, strict=True):
        weights = [
            torch.full(
                [len(graph_features)],
                len(examples.corrupted_features) ** GRAPH_WEIGHT_EXPONENT / len(graph_features),
            )
            for graph_features, examples in zip(features, graph_examples, strict=True)
        ]
        sampled_indices.append(
            torch.multinomial(torch.cat(weights), STEP_COUNT * size, True).view(STEP_COUNT, size)
        )
    detector = ErrorDetector(class_features[0].shape[2], DROPOUT)
    is_corrupted = (torch.arange(BATCH_SIZE) >= class_sizes[0]).float()
    detector.fit_standardization(
        class_features[0][sampled_indices[0][:100].flatten()].flatten(0, 1).float()
    )
    optimizer = torch.optim.AdamW(detector.parameters(), 0.003, weight_decay=0.2, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 50, STEP_COUNT)
    for rows in zip(*sampled_indices, strict=True):
        batch = torch.cat(
            [features[indices] for features, indices in zip(class_features, rows, strict=True)]
        )
        log_odds = detector(batch.transpose(0, 1)) + np.log(class_sizes[1] / class_sizes[0])
        functional.binary_cross_entropy_with_logits(
            log_odds, is_corrupted.expand_as(log_odds)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return detector.eval()
