"""Calibrates predictions for cold-start entities, which have no triple of the query's relation.

A split by entity holds out a random tenth of all entities for validation, whether or not they have
such triples. Their predictions measure the precision for entities whose triples are all missing.
"""

import numpy as np
import torch

from cabkgc_hf.graph.splits import VALIDATION, compute_entity_splits
from cabkgc_hf.graph.triples import (
    append_inverses,
    build_answer_triples,
    find_unique_queries,
    invert_relation,
    is_inverse,
)
from cabkgc_hf.inference.direction_scores import DirectionScorer, find_top_answers
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.calibrator import IDENTITY_SCALING
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.direction_fusion import LOG_ODDS_INDEX
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.training.calibration.fitting import (
    compute_log_loss,
    estimate_max_log_odds,
    minimize_lbfgs,
)
from cabkgc_hf.training.sampling import sample_queries

# About 400 queries without an answer are sampled in addition.
MAX_ANSWERED_QUERIES, PREDICTIONS_PER_QUERY = 300, 16
# The weight of an entity with no such triple in any split. Most of its misses are not known to be
# false, since missing triples are the reason for choosing this split.
UNANSWERED_QUERY_WEIGHT = 0.2
SINGLE_DIRECTION_LOSS_WEIGHT = 0.2  # relative to the loss after direction fusion
LOG_SLOPE_PRIOR_STD, SHIFT_PRIOR_STD = 0.25, 3.0  # the shift is in log-odds


def fit_cold_start(model: CabKgcForTailPrediction, snapshot: GraphSnapshot) -> None:
    """Fit the calibrator's `cold_start_scaling`, and raise its `max_log_odds` if hits support it.

    Neither `snapshot` nor its statistics may include the validation triples.
    """
    graph, scorer = snapshot.graph, Scorer(model, snapshot)
    scaling = model.calibrator.cold_start_scaling
    scaling[:] = scaling.new_tensor(IDENTITY_SCALING)
    relations = graph.select_relations()
    relations = invert_relation(relations) if graph.split_by == "tail" else relations
    if not graph.is_split_by_entity or (
        is_inverse(relations[0]) and not scorer.uses_both_directions
    ):
        return

    def is_held_out(pairs: np.ndarray) -> np.ndarray:
        is_cold_start = snapshot.adjacency.find_answer_ranges(pairs)[1] == 0
        return is_cold_start & (compute_entity_splits(graph, pairs) == VALIDATION)

    held_out = append_inverses(graph.splits["validation"])
    answered = find_unique_queries(held_out[np.isin(held_out[:, 1], relations)])[0]
    answered = answered[is_held_out(answered)]
    if not len(answered):
        return
    samples = list(
        sample_queries(
            snapshot,
            answered,
            relations,
            MAX_ANSWERED_QUERIES,
            MAX_ANSWERED_QUERIES,
            0,
            is_eligible=is_held_out,
        )
    )
    queries = np.concatenate([sample.queries for sample in samples])
    weights = np.concatenate([samples[0].weights, UNANSWERED_QUERY_WEIGHT * samples[1].weights])
    top_answers, caches = find_top_answers(scorer, queries, PREDICTIONS_PER_QUERY)
    rows = build_answer_triples(queries, top_answers)[top_answers >= 0]
    weights = weights[np.nonzero(top_answers >= 0)[0]]
    is_hit = graph.build_adjacency(graph.splits["validation"]).has_answers(rows, rows[:, 2:])[:, 0]
    rows = append_inverses(rows) if scorer.uses_both_directions else rows
    direction_features = DirectionScorer.from_caches(scorer, caches)(rows)["features"].reshape(
        -1, len(is_hit), len(model.direction_fusion.mean)
    )
    features, labels, relative_weights = (
        scorer.to_tensor(array.astype(np.float32))
        for array in (direction_features, is_hit, weights / weights[0])
    )
    scaling[: len(features)] = _fit_direction_scaling(model, features, labels, relative_weights)
    # The previous maximum counted every prediction for a cold-start entity as a miss, unless a
    # training fold held it out.
    order = features[..., LOG_ODDS_INDEX].sum(0).argsort(descending=True)
    model.calibrator.max_log_odds.clamp_(
        min=estimate_max_log_odds(labels[order], relative_weights[order])
    )


def _fit_direction_scaling(
    model: CabKgcForTailPrediction,
    features: torch.Tensor,
    is_hit: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """Fit a slope and an intercept for the cold-start entity's query and for the opposite query.

    `features` is (directions, predictions, features); `is_hit` and `weights` are (predictions,).
    The result is (directions, 2).
    """
    log_odds = features[..., LOG_ODDS_INDEX]
    pivot = log_odds.quantile(0.9, dim=1, keepdim=True)
    log_slope, shift = (torch.zeros_like(pivot, requires_grad=True) for _ in range(2))
    one_hot = torch.eye(features.shape[2], device=features.device)[LOG_ODDS_INDEX]

    def compute_loss() -> torch.Tensor:
        scaled = pivot + log_slope.exp() * (log_odds - pivot) + shift
        total = sum(compute_log_loss(direction, is_hit, weights) for direction in scaled)
        if len(features) == 2:
            fused = model.direction_fusion(features + (scaled - log_odds)[..., None] * one_hot)
            total = SINGLE_DIRECTION_LOSS_WEIGHT * total + compute_log_loss(fused, is_hit, weights)
        penalty = (log_slope / LOG_SLOPE_PRIOR_STD).square() + (shift / SHIFT_PRIOR_STD).square()
        return total + penalty.sum() / 2

    minimize_lbfgs(compute_loss, [log_slope, shift])
    model.direction_fusion.zero_grad()
    return torch.cat([log_slope.exp(), pivot * (1 - log_slope.exp()) + shift], 1).detach()
