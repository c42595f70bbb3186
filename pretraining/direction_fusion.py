"""Train direction fusion, which combines a triple's two query directions into one probability."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import get_linear_schedule_with_warmup

from cabkgc_hf.graph.triples import append_inverses, build_answer_triples
from cabkgc_hf.inference.direction_scores import (
    DirectionScorer,
    find_top_answers,
)
from cabkgc_hf.inference.probabilities import DIRECTION_SCORE_DTYPE
from cabkgc_hf.inference.rescoring import RESCORING_TOP_K
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.direction_fusion import (
    DIRECTION_FEATURES,
    LOG_ANSWER_COUNT_INDEX,
    LOG_ODDS_INDEX,
    MIN_FEATURE_VALUE,
    POSITIVE_LOG_ODDS_GAIN,
    DirectionFusion,
)
from cabkgc_hf.models.losses import MASKED_LOGIT
from cabkgc_hf.training.calibration.fitting import compute_log_loss
from cabkgc_hf.training.sampling import sample_training_queries

STEP_COUNT, BATCH_SIZE = 2000, 512
RANKING_LOSS_WEIGHT = 3
BIASED_FEATURES = ("log_odds", "log_softmax")
QUERY_NOISE_SCALE, MANY_ANSWER_BIAS_SCALE = 0.7, 2.0  # log-odds
BIASED_QUERY_FRACTION, FULL_BIAS_LOG_ANSWERS = 0.3, 3  # the bias saturates at this log answer count


class DirectionFusionExamples(NamedTuple):
    """The top-k answers of queries on a graph snapshot with some triples held out."""

    features: Tensor  # (queries, answers, 2, features)
    is_held_out: Tensor  # (queries, answers)
    weights: Tensor  # (queries, answers) inverse sampling weights; 0 for padding


def build_fusion_examples(
    scorer: Scorer, held_out: np.ndarray, max_queries: int, seed: int
) -> DirectionFusionExamples:
    """Sample queries, and extract the features of their top-k answers in both directions.

    Args:
        scorer: Its graph snapshot must not contain `held_out`.
        held_out: The positive triples, of shape (triples, 3).
        max_queries: The limit passed to the query sampler.
        seed: The seed of the query sampler.

    Returns:
        Examples whose weights are scaled so that positives have a mean weight of 1.
    """
    samples = list(sample_training_queries(scorer.snapshot, held_out, max_queries, 0, seed))
    queries = np.concatenate([sample.queries for sample in samples])
    weights = np.concatenate([sample.weights for sample in samples])
    top_answers, cache = find_top_answers(scorer, queries, RESCORING_TOP_K)
    is_held_out = scorer.snapshot.graph.build_adjacency(held_out).has_answers(queries, top_answers)
    features = np.zeros((2, *top_answers.shape), DIRECTION_SCORE_DTYPE)
    rows = build_answer_triples(queries, top_answers)[top_answers >= 0]
    features[:, top_answers >= 0] = DirectionScorer.from_caches(scorer, cache)(
        append_inverses(rows)
    ).reshape(2, -1)
    weights = (top_answers >= 0) * weights[:, None]
    weights = weights / (weights[is_held_out].mean() if is_held_out.any() else 1)
    columns = np.moveaxis(features["features"], 0, 2), is_held_out, weights
    return DirectionFusionExamples(
        *(scorer.to_tensor(column.astype(np.float32)) for column in columns)
    )


def compute_ranking_loss(log_odds: Tensor, examples: DirectionFusionExamples) -> Tensor:
    """Sum the softmax loss of each held-out answer against its query's negatives.

    `log_odds` has shape (queries, answers).
    """
    is_negative = (examples.is_held_out == 0) & (examples.weights > 0)
    negative_logsumexp = log_odds.where(is_negative, MASKED_LOGIT).logsumexp(1, keepdim=True)
    return (functional.softplus(negative_logsumexp - log_odds) * examples.is_held_out).sum()


def train_direction_fusion(
    fusion: DirectionFusion, graph_examples: list[DirectionFusionExamples], seed: int
) -> None:
    """Train `fusion` in place, with a per-query ranking loss and the calibrator's log loss."""
    examples = DirectionFusionExamples(*map(torch.cat, zip(*graph_examples, strict=True)))
    generator = torch.manual_seed(seed)
    fusion.fit_standardization(
        examples.features[examples.weights > 0].flatten(0, 1).clamp(min=MIN_FEATURE_VALUE)
    )
    optimizer = torch.optim.AdamW(fusion.requires_grad_().parameters(), 0.015, weight_decay=0.05)
    schedule = get_linear_schedule_with_warmup(optimizer, 10, STEP_COUNT)
    for _ in range(STEP_COUNT):
        rows = torch.randint(len(examples.features), [BATCH_SIZE], generator=generator)
        batch = DirectionFusionExamples(*(column[rows] for column in examples))
        features = batch.features.movedim(2, 0)
        calibration_loss = compute_log_loss(
            fusion(_add_many_answer_bias(features)), batch.is_held_out, batch.weights
        )
        (
            calibration_loss
            + RANKING_LOSS_WEIGHT
            * compute_ranking_loss(_undo_stretch(fusion(_add_calibration_noise(features))), batch)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _undo_stretch(log_odds: Tensor) -> Tensor:
    """Invert the scaling of positive log-odds.

    The scaling is monotonic, so the ranking loss must not learn to counteract it.
    """
    return log_odds - POSITIVE_LOG_ODDS_GAIN / (1 + POSITIVE_LOG_ODDS_GAIN) * log_odds.relu()


def _add_calibration_noise(features: Tensor) -> Tensor:
    """Add Gaussian noise, per query, to the log-odds in the (2, queries, answers, n) `features`.

    The calibrator is less accurate on a user's graph than on the pretraining graphs, by a different
    offset for each query. The offset preserves the ranking within a query, but perturbs the ranking
    by its answers' opposite directions.
    """
    features = features.clone()
    features[0, :, :, LOG_ODDS_INDEX] += QUERY_NOISE_SCALE * torch.randn(features.shape[1], 1)
    features[1, :, :, LOG_ODDS_INDEX] += QUERY_NOISE_SCALE * torch.randn(features.shape[1:3])
    return features


def _add_many_answer_bias(features: Tensor) -> Tensor:
    """Lower `BIASED_FEATURES` for a random subset of the queries with many answers.

    Such a query may be missing far more than 10% of its answers, and then underestimates each.
    """
    is_selected = torch.rand(features.shape[1], 1) < BIASED_QUERY_FRACTION
    bias_weight = (features[..., LOG_ANSWER_COUNT_INDEX] / FULL_BIAS_LOG_ANSWERS).clamp(
        max=1
    ) * is_selected
    bias = MANY_ANSWER_BIAS_SCALE * bias_weight * torch.randn(bias_weight.shape).abs()
    return features - bias[..., None] * torch.tensor(
        [name in BIASED_FEATURES for name in DIRECTION_FEATURES]
    )
