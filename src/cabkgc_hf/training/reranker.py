"""Fits a reranker on stored examples, and chooses its interpolation weights.

The interpolation weight scales the trained reranker's correction to the pretrained reranker's
score.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import get_linear_schedule_with_warmup

from cabkgc_hf.graph.split_patterns import find_excluded_pairs
from cabkgc_hf.models.candidates import MAX_BATCH_SIZE, iter_query_batches
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.losses import reranking_loss
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.progress import Progress
from cabkgc_hf.training.metrics import EncoderMetrics
from cabkgc_hf.training.reranker_examples import (
    IGNORED_LABEL,
    NEGATIVE_LABEL,
    POSITIVE_LABEL,
    RerankerExamples,
    build_reranker_inputs,
    rerank_batch,
)

logger = logging.getLogger(__name__)

RERANKER_BATCH_SIZE, MIN_RERANKER_STEPS, RERANKER_LEARNING_RATE = 64, 300, 0.02
MAX_INTERPOLATION_TRIPLES = 1500  # of the validation triples
INTERPOLATION_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
# The example counts above which the default weight rises from 0.5 to 0.75, and to 1. A reranker
# trained on few examples fits some noise, which a weight of 0.5 averages out.
INTERPOLATION_EXAMPLE_THRESHOLDS = (8_000, 12_000)
# Without validation triples, a quarter of so few examples stand in for them. A user's test split
# may differ from those in any way, so if there is one, a gain in MRR counts only above a margin.
STAND_IN_PERIOD, STAND_IN_MARGIN = 4, 0.05
# Weights of the pretrained reranker and of the retriever, for use without any correction. A fold
# may be too small to show how good the retriever is.
LINEAR_MIXES = ((1.0, 0.3), (0.7, 0.7), (0.4, 1.0))


def fit_reranker(
    model: CabKgcForTailPrediction,
    examples: RerankerExamples,
    validation: EncoderMetrics,
    seed: int,
    smoothing: float,
) -> None:
    """Train `model.reranker` on `examples` in the main process, with the label `smoothing`."""
    reranker, config = model.reranker, model.config
    assert reranker is not None
    stand_ins = set(_select_stand_ins(model, examples, validation))
    indices = [index for index in examples.get_indices_with_positives() if index not in stand_ins]
    example_count = max(len(indices), 1)
    epochs = min(max(round(MIN_RERANKER_STEPS * RERANKER_BATCH_SIZE / example_count), 3), 8)
    learning_rate = RERANKER_LEARNING_RATE
    if config.shared_columns:  # with few examples, stay close to the pretrained reranker
        learning_rate = min(max(example_count / 250_000, 0.005), learning_rate)
    learning_rate *= min(CabKgcConfig.gate_width / config.gate_width, 1)

    def compute_weights() -> dict[str, Tensor]:
        reranker.float().fit_standardization(examples.sample_features())
        optimize_reranker(
            model, reranker, examples, indices, epochs, learning_rate, seed, smoothing
        )
        return {name: tensor.cpu() for name, tensor in reranker.state_dict().items()}

    reranker.load_state_dict(process_group.run_on_main_process(compute_weights))
    reranker.trained.fill_(True)
    if model.pretrained_reranker:
        index = np.searchsorted(INTERPOLATION_EXAMPLE_THRESHOLDS, len(examples.train))
        reranker.strength.fill_(INTERPOLATION_WEIGHTS[INTERPOLATION_WEIGHTS.index(0.5) + index])


def _select_stand_ins(
    model: CabKgcForTailPrediction, examples: RerankerExamples, validation: EncoderMetrics
) -> list[int]:
    """Return the indices of the examples that replace missing validation triples."""
    has_few_examples = len(examples.train) <= INTERPOLATION_EXAMPLE_THRESHOLDS[-1]
    is_needed = model.pretrained_reranker and has_few_examples and not len(validation.triples)
    return sorted(set(examples.train))[::STAND_IN_PERIOD] if is_needed else []


@torch.enable_grad()
def optimize_reranker(
    model: CabKgcForTailPrediction,
    module: nn.Module,
    examples: RerankerExamples,
    indices: list[int],
    epochs: float,
    learning_rate: float,
    seed: int,
    smoothing: float = 0.0,
    weight_decay: float = 0.1,
    warmup_fraction: float = 0.02,
) -> None:
    """Minimize the reranking loss with AdamW and a linear schedule.

    Args:
        model: Computes the logits. It is left in evaluation mode.
        module: The trained or the pretrained reranker of `model`, whose weights are optimized.
        examples: The stored examples.
        indices: The examples of one epoch.
        epochs: The number of passes over the examples.
        learning_rate: The peak learning rate.
        seed: The seed for shuffling and dropout. The global generator is left unchanged.
        smoothing: The label smoothing factor.
        weight_decay: It applies to all weights but the biases.
        warmup_fraction: The fraction of the steps in which the learning rate rises.
    """
    rows = torch.tensor(indices, dtype=torch.long)
    step_count = math.ceil(epochs * math.ceil(len(indices) / RERANKER_BATCH_SIZE))
    weights = dict(module.requires_grad_().named_parameters())
    biases = [weights.pop(name) for name in [*weights] if name.endswith("bias")]
    groups: list[dict[str, Any]] = [
        {"params": [*weights.values()]},
        {"params": biases, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, learning_rate, weight_decay=weight_decay, fused=True)
    schedule = get_linear_schedule_with_warmup(
        optimizer, math.ceil(warmup_fraction * step_count), step_count
    )
    devices = [model.device] if model.device.type == "cuda" else []
    with (
        torch.random.fork_rng(devices),
        Progress("Training the reranker", step_count, "steps") as bar,
    ):
        torch.manual_seed(seed)
        batches = [
            batch
            for _ in range(math.ceil(epochs))
            for batch in rows[torch.randperm(len(rows))].split(RERANKER_BATCH_SIZE)
        ]
        model.train()
        for batch_indices in batches[:step_count]:
            batch = examples.collate(batch_indices.tolist(), model.device)
            reranking_loss(rerank_batch(model, batch), batch["labels"], smoothing).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.update(1)
    model.eval()


@torch.no_grad()
def choose_interpolation_weights(
    model: CabKgcForTailPrediction, examples: RerankerExamples, validation: EncoderMetrics
) -> None:
    """Replace the default interpolation weight if the validation triples give evidence against it.

    Another weight or one of `LINEAR_MIXES` needs a gain in MRR above one standard error. The result
    must not be worse than the pretrained reranker alone, and with few `examples` it must be better
    by one standard error. Otherwise the trained reranker is disabled.
    """
    reranker, stand_ins = model.reranker, _select_stand_ins(model, examples, validation)
    assert reranker is not None
    if not stand_ins and not len(validation.triples):
        return
    chosen = INTERPOLATION_WEIGHTS.index(reranker.strength[0].item())
    reranker.strength.fill_(1)
    batches: Iterable[dict[str, Tensor]] = (
        examples.collate(stand_ins[start : start + MAX_BATCH_SIZE], model.device)
        for start in range(0, len(stand_ins), MAX_BATCH_SIZE)
    )
    if not stand_ins:
        batches = _iter_validation_batches(model, validation)
    reciprocal_ranks = torch.cat([_compute_reciprocal_ranks(model, batch) for batch in batches], 1)

    def compute_gain(index: int, baseline: int, error_count: int) -> float:
        gains = reciprocal_ranks[index] - reciprocal_ranks[baseline]
        return float(gains.mean() - error_count * gains.std(correction=0) / len(gains) ** 0.5)

    best = int(reciprocal_ranks.mean(1).argmax())
    error_count = int(len(examples.train) <= INTERPOLATION_EXAMPLE_THRESHOLDS[0])
    has_test_split = len(validation.processor.graph.splits["test"]) > 0
    margin = STAND_IN_MARGIN if stand_ins and has_test_split else 0
    if compute_gain(best, chosen, 1) > 0 or compute_gain(chosen, 0, error_count) < margin:
        chosen = best if compute_gain(best, 0, error_count) > margin else 0
    if chosen < len(INTERPOLATION_WEIGHTS):
        reranker.strength.fill_(INTERPOLATION_WEIGHTS[chosen])
    else:
        reranker.set_linear_mix(*LINEAR_MIXES[chosen - len(INTERPOLATION_WEIGHTS)])
    reranker.enabled.fill_(chosen > 0)
    if not chosen:
        hint = " With validation facts, a smaller gain would count." if margin else ""
        logger.warning(
            "Training gained nothing clear, so the model answers as if untrained.%s", hint
        )


def _iter_validation_batches(
    model: CabKgcForTailPrediction, validation: EncoderMetrics
) -> Iterator[dict[str, Tensor]]:
    """Yield reranker batches for a sample of the validation triples, with one answer per row."""
    snapshot = validation.processor.evaluation_snapshot
    triple_count = snapshot.graph.size_defaults.scale_query_count(MAX_INTERPOLATION_TRIPLES)
    # The triples are sorted by hash, so a prefix is a random sample.
    queries = snapshot.build_queries(validation.triples[:triple_count]).reshape(-1, 3)
    excluded_pairs = find_excluded_pairs(snapshot.graph, snapshot.triples, validation.triples)
    for batch in iter_query_batches(snapshot, queries, score_known=False):
        rows = queries[batch]
        candidate_set = model.build_candidate_set(snapshot, rows)
        candidates = candidate_set.candidates
        is_filtered = validation.known.has_answers(rows, candidates)
        if excluded_pairs:
            is_filtered |= excluded_pairs.contains(rows, candidates)
        labels = np.select(
            [candidates == rows[:, 2:], is_filtered],
            [POSITIVE_LABEL, IGNORED_LABEL],
            NEGATIVE_LABEL,
        )
        inputs = build_reranker_inputs(candidate_set, labels)
        yield {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _compute_reciprocal_ranks(model: CabKgcForTailPrediction, batch: dict[str, Tensor]) -> Tensor:
    """Return the reciprocal rank of each query's best positive, or 0 if it has none.

    The result has a row for each of `INTERPOLATION_WEIGHTS`, then for each of `LINEAR_MIXES`.
    """
    pretrained, adapted = batch["shared"].float(), rerank_batch(model, batch).float()
    retriever_logits = model.retriever.extract_logits(batch["evidence"].float())
    logits = torch.stack(
        [
            *(pretrained.lerp(adapted, weight) for weight in INTERPOLATION_WEIGHTS),
            *(a * pretrained + b * retriever_logits for a, b in LINEAR_MIXES),
        ]
    )
    is_positive = batch["labels"] == POSITIVE_LABEL
    gaps = logits - logits.where(is_positive, -torch.inf).amax(2, keepdim=True)
    higher_counts = ((gaps.sign() + 1) / 2).where(batch["labels"] == NEGATIVE_LABEL, 0).sum(2)
    return (is_positive.any(1) / (1 + higher_counts)).cpu()
