"""Fits the calibrator on held-out triples, after the ranking model has been trained."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.features.degrees import MISSING_TRIPLE_FRACTION
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.split_patterns import UnobservableAnswers
from cabkgc_hf.graph.triples import subtract_triples, to_relation_index
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.calibrator import (
    HEAD_GROUP_COUNT,
    MIN_SCALED_LOG_ODDS,
    Calibrator,
    apply_platt_scaling,
    summarize_candidates,
)
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.training.calibration.cold_start import fit_cold_start
from cabkgc_hf.training.calibration.fitting import (
    MAX_OPTIMIZER_STEPS,
    MIN_OPTIMIZER_STEPS,
    compute_log_loss,
    estimate_max_log_odds,
    estimate_zero_hit_log_odds,
    fit_network,
    minimize_lbfgs,
)
from cabkgc_hf.training.calibration.triple_classification import fit_triple_classifier
from cabkgc_hf.training.sampling import sample_training_queries

CALIBRATION_BATCH_SIZE = 512
MAX_TOP_PREDICTIONS = 100_000  # used to estimate the maximum log-odds
CALIBRATOR_L2_PENALTIES = 0.02, 0.02, 0.5, 1.0
MAX_VALIDATION_QUERIES = 2000  # for a model without graph features; a pretrained encoder is slow
MAX_PLATT_SCALING_QUERIES = 1000
# Prior standard deviations of a graph's log-odds shift, at very low log-odds and at log-odds 0.
GRAPH_SHIFT_STDS = 1.0, 1.25


class CalibrationExamples(NamedTuple):
    """Queries scored with some triples held out, and the label of each candidate.

    Attributes:
        queries: (queries, 2), the head and the directed relation.
        summary: (queries, 1, features), from `summarize_candidates`.
        log_softmax: (queries, candidates), the log-softmax of the logits.
        is_held_out: (queries, candidates), 1 where the candidate's triple was held out, else 0.
        weights: (queries, candidates), 0 for a candidate that is neither positive nor negative.
    """

    queries: Tensor
    summary: Tensor
    log_softmax: Tensor
    is_held_out: Tensor
    weights: Tensor


# The triples of one fold, and a function from a trained model to the examples of all folds.
HeldOutData = tuple[np.ndarray, Callable[[Any], Iterable[CalibrationExamples]]]


def build_calibration_examples(
    batch: dict[str, Tensor], logits: Tensor, metadata: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> CalibrationExamples:
    """Convert a scored batch to calibration examples.

    Args:
        batch: The reranker's inputs and labels.
        logits: (queries, candidates), the reranker's output.
        metadata: The queries, (queries, 2); the probability that each has a missing answer,
            (queries,); and the example weights, (queries, candidates).
    """
    queries, missing_probabilities, weights = metadata
    features, scores = (tensor.float().cpu().numpy() for tensor in (batch["evidence"], logits))
    candidate_mask, positions = batch["pool"].cpu().numpy(), np.zeros((len(queries), 1), np.int64)
    summaries = summarize_candidates(
        features, scores, candidate_mask, positions, missing_probabilities[:, None]
    )
    is_held_out = batch["labels"].cpu().numpy() == 1
    # Cast to float32 before the transfer, since some devices do not support float64.
    arrays = (
        queries,
        *summaries,
        *(array.astype(np.float32) for array in (is_held_out, weights * candidate_mask)),
    )
    return CalibrationExamples(*(torch.from_numpy(array).to(logits.device) for array in arrays))


def calibrate_model(
    model: CabKgcForTailPrediction,
    processor: CabKgcProcessor,
    validation: np.ndarray,
    held_out_data: HeldOutData | None = None,
) -> None:
    """Fit the model's calibrator in place.

    Args:
        model: The trained model.
        processor: The model's processor.
        validation: (triples, 3), the validation triples.
        held_out_data: The folds on which the reranker was trained, if it was.
    """
    held_out, batches = validation, []
    with torch.no_grad():
        if held_out_data:
            held_out, batches = held_out_data[0], list(held_out_data[1](model.eval()))
        elif model.reranker is None:  # there are no folds, so use the validation triples
            snapshot = processor.create_snapshot(processor.graph.splits["train"])
            batches = list(
                _iter_examples(Scorer(model, snapshot), validation, MAX_VALIDATION_QUERIES)
            )
    if batches:
        graph = processor.graph
        unlabeled_ratios = _estimate_unlabeled_ratios(graph, graph.evaluation_context, held_out).to(
            model.device
        )
        fit_calibrator(
            model.calibrator,
            CalibrationExamples(*map(torch.cat, zip(*batches, strict=True))),
            unlabeled_ratios,
        )
    elif not model.calibrator.held_out_network.fitted:
        model.calibrator.max_log_odds.fill_(estimate_zero_hit_log_odds(0))
    if processor.graph.is_split_by_entity:
        fit_cold_start(model, processor.create_snapshot(processor.graph.splits["train"]))
    fit_triple_classifier(model, processor, validation)


def fit_relation_scaling(
    model: CabKgcForTailPrediction,
    snapshot: GraphSnapshot,
    held_out: np.ndarray,
    first_relation: int,
) -> None:
    """Fit one Platt scaling for all relations on which the calibrator was not trained.

    Args:
        model: The model whose `calibrator.relation_scaling` is set.
        snapshot: A snapshot without the `held_out` triples.
        held_out: (triples, 3), the positives.
        first_relation: The lowest directed relation id to fit. Lower ids are left unchanged.
    """
    calibrator = model.calibrator
    calibrator.relation_scaling[first_relation:] = 0
    with torch.no_grad():
        batches = list(_iter_examples(Scorer(model, snapshot), held_out, MAX_PLATT_SCALING_QUERIES))
        if not batches:
            return
        examples = CalibrationExamples(*map(torch.cat, zip(*batches, strict=True)))
        log_odds = calibrator.compute_log_odds(*examples[:3])
    train = np.concatenate(
        [snapshot.triples, subtract_triples(held_out, snapshot.graph.splits["validation"])]
    )
    unlabeled_ratios = _estimate_unlabeled_ratios(
        snapshot.graph, train, held_out, first_relation
    ).to(model.device)
    is_used = (
        (examples.weights > 0)
        & (log_odds > MIN_SCALED_LOG_ODDS)
        & (examples.queries[:, 1:] >= first_relation)
    )
    relations = examples.queries[:, 1:].expand_as(is_used)[is_used]
    log_odds, is_held_out, weights = (
        tensor[is_used] for tensor in (log_odds, examples.is_held_out, examples.weights)
    )
    # An example may represent many queries, but a positive counts as one observation.
    weights = weights / (weights[is_held_out > 0].mean().nan_to_num(1) if len(weights) else 1)
    shifts, completeness = (
        unlabeled_ratios.new_zeros(shape, requires_grad=True) for shape in ((2,), ())
    )

    def compute_platt_parameters() -> Tensor:
        low, high = shifts * shifts.new_tensor(GRAPH_SHIFT_STDS)
        return torch.stack([(low - high) / MIN_SCALED_LOG_ODDS, low])

    def compute_loss() -> Tensor:
        scaled = apply_platt_scaling(log_odds, compute_platt_parameters())
        penalty = shifts.square().sum() + completeness**2
        hit_log_odds = _compute_hit_log_odds(scaled, unlabeled_ratios[relations], completeness)
        return compute_log_loss(hit_log_odds, is_held_out, weights) + penalty / 2

    minimize_lbfgs(compute_loss, [shifts, completeness])
    calibrator.relation_scaling[first_relation:] = compute_platt_parameters().detach()


def _iter_examples(
    scorer: Scorer, triples: np.ndarray, max_queries: int
) -> Iterator[CalibrationExamples]:
    """Yield batches of examples for `triples`, which must not be in the scorer's snapshot."""
    snapshot, held_out = scorer.snapshot, scorer.snapshot.graph.build_adjacency(triples)
    is_unobservable = UnobservableAnswers(
        snapshot.graph, snapshot.triples, snapshot.adjacency, triples
    )
    for sample in sample_training_queries(snapshot, triples, max_queries, max_queries, seed=0):
        for rows in scorer.iter_batches(sample.queries):
            queries = sample.queries[rows]
            candidate_set, logits = scorer(queries)
            labels = scorer.to_tensor(held_out.has_answers(queries, candidate_set.candidates))
            batch = {
                "evidence": candidate_set.features,
                "pool": candidate_set.candidate_mask,
                "labels": labels,
            }
            is_labeled = ~is_unobservable(queries, candidate_set.candidates)
            metadata = (
                queries,
                snapshot.missing_answer_estimator(queries),
                is_labeled * sample.weights[rows, None],
            )
            yield build_calibration_examples(batch, scorer.to_tensor(logits), metadata)


def _estimate_unlabeled_ratios(
    graph: KnowledgeGraph, train: np.ndarray, held_out: np.ndarray, first_relation: int = 0
) -> Tensor:
    """Estimate how many true triples are labeled negative per held-out triple.

    Only the relations from `first_relation` on have held-out triples.

    Returns:
        (directed relations, 2). Column 0 counts test triples, which must not be read and so are
        assumed to be distributed over relations like the validation triples. Column 1 counts the
        triples that are assumed to be missing from the graph.
    """

    def count_by_relation(triples: np.ndarray) -> np.ndarray:
        return np.bincount(to_relation_index(triples[:, 1]), minlength=len(graph.relations)).repeat(
            2
        )

    _, validation, test = graph.splits.values()
    test_proxy = validation if len(validation) else train
    test_counts = count_by_relation(test_proxy) * len(test) / len(test_proxy)
    # Under a split by entity, test triples belong to a few entities, not to all predictions.
    test_counts *= not graph.is_split_by_entity
    missing_counts = (
        (count_by_relation(train) + count_by_relation(validation) + test_counts)
        * MISSING_TRIPLE_FRACTION
        / (1 - MISSING_TRIPLE_FRACTION)
    )
    unlabeled_counts = np.stack([test_counts, missing_counts], 1)
    # The ratio over all relations is the prior for rare ones.
    prior_ratios = unlabeled_counts[first_relation:].sum(0) / count_by_relation(held_out).sum()
    return torch.from_numpy(
        (unlabeled_counts + 2 * prior_ratios) / (count_by_relation(held_out)[:, None] + 2)
    ).float()


def _compute_hit_log_odds(
    log_odds: Tensor, unlabeled_ratios: Tensor, completeness: Tensor
) -> Tensor:
    """Convert the log-odds that a prediction is true to the log-odds that it is a held-out triple.

    With odds o of being true and u unlabeled true triples per held-out triple, the odds of a hit
    are 1 / (1 / o + u). Odds above 1 / u show that fewer triples are missing than assumed, which
    the fitted `completeness` accounts for.
    """
    test_ratio, missing_ratio = unlabeled_ratios.unbind(-1)
    total_ratio = test_ratio + missing_ratio * (-completeness).exp().clamp(max=1) + 1e-6
    return -torch.logaddexp(-log_odds, total_ratio.log())


def fit_calibrator(
    calibrator: Calibrator,
    examples: CalibrationExamples,
    unlabeled_ratios: Tensor,
    max_steps: int = MAX_OPTIMIZER_STEPS,
) -> None:
    """Fit the calibrator's input standardization, held-out network and maximum log-odds.

    Args:
        calibrator: Modified in place.
        examples: The examples of all batches, concatenated.
        unlabeled_ratios: (directed relations, 2), the test triples and the missing triples that
            are labeled negative, per held-out triple.
        max_steps: The maximum number of optimizer steps.
    """
    query_count, generator = len(examples.queries), torch.Generator().manual_seed(0)
    calibrator.float()  # half precision is too coarse for fitting
    calibrator.mean.copy_(examples.summary.mean((0, 1)))
    calibrator.scale.copy_(1 / examples.summary.std((0, 1), correction=0).clamp(min=0.2))
    completeness = unlabeled_ratios.new_zeros((), requires_grad=True)

    def compute_loss() -> Tensor:
        rows = torch.randperm(query_count, generator=generator)[:CALIBRATION_BATCH_SIZE]
        queries, summary, log_softmax, is_held_out, weights = (tensor[rows] for tensor in examples)
        # Cross-fitting: each query trains a group other than that of its head.
        queries[:, 0] += torch.randint(1, HEAD_GROUP_COUNT, rows.shape, generator=generator).to(
            queries
        )
        log_odds = calibrator.compute_log_odds(queries, summary, log_softmax)
        hit_log_odds = _compute_hit_log_odds(
            log_odds, unlabeled_ratios[queries[:, 1:]], completeness
        )
        return compute_log_loss(hit_log_odds, is_held_out, weights) / len(rows)

    step_count = int(np.clip(query_count // 16, MIN_OPTIMIZER_STEPS, max_steps))
    fit_network(
        compute_loss,
        calibrator.held_out_network,
        CALIBRATOR_L2_PENALTIES,
        query_count,
        step_count,
        completeness,
    )
    calibrator.max_log_odds.fill_(_find_max_log_odds(calibrator, examples, unlabeled_ratios.sum(1)))


@torch.no_grad()
def _find_max_log_odds(
    calibrator: Calibrator, examples: CalibrationExamples, unlabeled_ratios: Tensor
) -> float:
    batches = zip(*(tensor.split(CALIBRATION_BATCH_SIZE) for tensor in examples[:3]), strict=True)
    log_odds = torch.cat([calibrator.compute_log_odds(*batch) for batch in batches])
    log_odds = log_odds.masked_fill_(examples.weights == 0, -torch.inf).flatten()
    top_indices = log_odds.topk(
        min(MAX_TOP_PREDICTIONS, int(examples.weights.count_nonzero()))
    ).indices
    is_hit = examples.is_held_out.flatten()[top_indices]
    weights = examples.weights.flatten()[top_indices]
    unlabeled_ratios = unlabeled_ratios[
        examples.queries[top_indices // examples.weights.shape[1], 1]
    ]
    return estimate_max_log_odds(is_hit, weights, unlabeled_ratios)
