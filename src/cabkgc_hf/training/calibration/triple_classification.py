"""Fits `claim_probability`: triple classification of validation triples against negatives."""

import logging

import numpy as np
from torch import Tensor

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import is_triple_in, subtract_triples
from cabkgc_hf.inference.direction_scores import (
    DirectionScoreCache,
    DirectionScorer,
    ScoredBatch,
    cache_direction_scores,
    map_scored_batches,
)
from cabkgc_hf.inference.probabilities import build_calibrator_inputs, fuse_directions
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.inference.triple_scoring import score_triples
from cabkgc_hf.models.calibrator import UNBOUNDED_LOG_ODDS
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.training.calibration.fitting import (
    MIN_OPTIMIZER_STEPS,
    compute_log_loss,
    fit_network,
    fit_platt_scaling,
)

logger = logging.getLogger(__name__)

CLASSIFIER_L2_PENALTIES = 0.02, 1000.0, 10.0, 60.0
MAX_TRIPLES_PER_CLASS = 3000  # for each of: positives, labeled negatives and corrupted triples
RELIABILITY_PSEUDOCOUNT = 20  # this many labeled negatives halve the reliability
# The AUCs of positives against labeled negatives at which the reliability is 0 and 1.
BIASED_SAMPLE_AUC, UNBIASED_SAMPLE_AUC = 0.65, 0.85
MIN_DATASET_RELIABILITY = 0.9  # separates a labeled dataset from the rejections of a review


def fit_triple_classifier(
    model: CabKgcForTailPrediction, processor: CabKgcProcessor, positives: np.ndarray | None = None
) -> None:
    """Fit the calibrator to separate true triples from false ones, if there are labeled negatives.

    The labeled negatives are weighted by how reliably they represent false triples in general.
    Rejected top predictions are unreliable, since they outscore most true triples. Corrupted
    triples get the remaining weight.

    Args:
        model: The model whose calibrator is fitted in place.
        processor: The model's processor, whose graph holds the labeled negatives.
        positives: (triples, 3), true triples. Defaults to the validation split.
    """
    graph, calibrator = processor.graph, model.calibrator
    negatives = graph.labeled_negatives[graph.has_target_relation(graph.labeled_negatives)][
        :MAX_TRIPLES_PER_CLASS
    ]
    if not len(negatives):
        return
    positives = subtract_triples(
        graph.splits["validation"] if positives is None else positives, graph.trained_triples
    )
    positives = subtract_triples(
        positives[graph.has_target_relation(positives)], graph.labeled_negatives
    )
    # Match the relations, or the negatives of one relation would lower it relative to the others.
    matched = positives[np.isin(positives[:, 1], negatives[:, 1])][:MAX_TRIPLES_PER_CLASS]
    positives = np.concatenate([matched, subtract_triples(positives, matched)])[
        :MAX_TRIPLES_PER_CLASS
    ]
    corrupted = _corrupt_tails(graph, positives)
    if not len(corrupted) or not calibrator.held_out_network.fitted:
        logger.warning("False facts calibrate nothing without validation facts to compare with.")
        return
    calibrator.float()  # half precision is too coarse for fitting
    scorer = Scorer(
        model, processor.create_snapshot(subtract_triples(graph.evaluation_context, positives))
    )
    relations, summary, log_odds = _compute_classifier_inputs(
        scorer, np.concatenate([positives, negatives, corrupted])
    )

    labels, weights = log_odds.new_zeros(2, len(log_odds))
    labels[: len(positives)] = 1
    matched_rows = slice(len(matched))
    negative_rows = slice(len(positives), len(positives) + len(negatives))
    reliability = _estimate_reliability(log_odds[matched_rows, 0], log_odds[negative_rows, 0])
    for rows, fraction in [
        *((rows, reliability) for rows in (matched_rows, negative_rows)),
        *(
            (rows, 1 - reliability)
            for rows in (slice(len(positives)), slice(negative_rows.stop, None))
        ),
    ]:
        weights[rows] += 0.5 * fraction / max(len(weights[rows]), 1)
    effective_size = round(
        2 * (reliability * min(len(matched), len(negatives)) + (1 - reliability) * len(corrupted))
    )

    # The linear term absorbs what the log-odds alone explain.
    linear_weights = log_odds.new_zeros(2, requires_grad=True)

    def correct_log_odds() -> Tensor:
        return log_odds + calibrator.compute_negative_correction(relations, summary)

    def compute_loss() -> Tensor:
        fitted = correct_log_odds() + linear_weights[0] * log_odds + linear_weights[1]
        return compute_log_loss(fitted[:, 0], labels, weights)

    fit_network(
        compute_loss,
        calibrator.negative_network,
        CLASSIFIER_L2_PENALTIES,
        effective_size,
        MIN_OPTIMIZER_STEPS,
        linear_weights,
    )
    corrected = correct_log_odds().detach()[:, 0]
    calibrator.classifier_scaling.copy_(
        fit_platt_scaling(corrected, labels, weights * effective_size)
    )
    # Users choose thresholds on a labeled dataset, so its negatives keep their scores, as
    # validation triples do.
    calibrator.rejection_threshold.fill_(
        0 if reliability > MIN_DATASET_RELIABILITY else -UNBOUNDED_LOG_ODDS
    )


def _corrupt_tails(graph: KnowledgeGraph, positives: np.ndarray) -> np.ndarray:
    """Shuffle tails within each relation, using a random entity where the result is also true."""
    rng, corrupted = np.random.default_rng(0), positives.copy()
    known = np.concatenate([graph.evaluation_context, graph.splits["validation"], positives])
    target_rows, source_rows = (
        np.lexsort((rng.random(len(positives)), positives[:, 1])) for _ in range(2)
    )
    corrupted[target_rows, 2] = positives[source_rows, 2]
    is_known = is_triple_in(corrupted, known)
    corrupted[is_known, 2] = rng.integers(len(graph.entities), size=is_known.sum())
    return subtract_triples(corrupted, known)


def _compute_classifier_inputs(scorer: Scorer, triples: np.ndarray) -> list[Tensor]:
    """Return each triple's relation, tail query summary and log-odds, in the order of `triples`."""

    def summarize_batch(batch: ScoredBatch) -> tuple[np.ndarray, np.ndarray, DirectionScoreCache]:
        candidate_set = batch.candidate_set
        logits = batch.logits
        is_valid = batch.triple_indices >= 0
        summary = build_calibrator_inputs(
            scorer, candidate_set, logits, batch.positions.clip(min=0)
        )[0]
        cache = cache_direction_scores(
            scorer, candidate_set, logits, np.where(is_valid, triples[batch.triple_indices, 2], -1)
        )
        return batch.triple_indices[is_valid], summary[is_valid], cache

    order, summaries, caches = zip(
        *map_scored_batches(scorer, triples, summarize_batch), strict=True
    )
    summary = scorer.to_tensor(np.concatenate(summaries)[np.concatenate(order).argsort(), None])
    scores = score_triples(scorer, triples, DirectionScorer.from_caches(scorer, caches))
    log_odds = fuse_directions(scorer, scores.direction_scores)
    return [
        scorer.to_tensor(triples[:, 1].astype(np.int64)),
        summary,
        scorer.to_tensor(log_odds[:, None].copy()),
    ]


def _estimate_reliability(positive_log_odds: Tensor, negative_log_odds: Tensor) -> float:
    """Return a weight in [0, 1] that is lower if either sample is small or negatives score high."""
    if not (sample_size := min(len(positive_log_odds), len(negative_log_odds))):
        return 0.0
    auc = (positive_log_odds[:, None] > negative_log_odds).float().mean().item()
    auc_weight = np.interp(auc, (BIASED_SAMPLE_AUC, UNBIASED_SAMPLE_AUC), (0, 1))
    return float(auc_weight) * sample_size / (sample_size + RELIABILITY_PSEUDOCOUNT)
