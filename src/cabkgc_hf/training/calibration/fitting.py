"""Optimization routines for calibration, and the estimate of the maximum log-odds.

A fitted curve extrapolates freely, so without a maximum it could assign high probabilities in a
range where no prediction was ever correct.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import get_linear_schedule_with_warmup

from cabkgc_hf.models.calibrator import QueryCalibrationNetwork

MIN_OPTIMIZER_STEPS, MAX_OPTIMIZER_STEPS = 150, 800
# By parameter group: the extra parameters, then a network's bias, per-relation and shared weights.
GROUP_LEARNING_RATES = 0.15, 0.15, 0.04, 0.02


MISS_PSEUDOCOUNT = 3  # added to the observed number of wrong predictions


def fit_platt_scaling(log_odds: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Fit Platt scaling with a positive slope.

    See Platt (1999), "Probabilistic Outputs for Support Vector Machines and Comparisons to
    Regularized Likelihood Methods".

    Args:
        log_odds: (examples,), the uncalibrated scores.
        labels: (examples,), 1 or 0.
        weights: (examples,), the weight of each example in the loss.

    Returns:
        (2,), the slope and the intercept.
    """
    parameters = log_odds.new_zeros(2, requires_grad=True)

    def compute_loss() -> Tensor:
        scaled = parameters[0].exp() * log_odds + parameters[1]
        return compute_log_loss(scaled, labels, weights) + 0.1 * parameters.square().sum()

    minimize_lbfgs(compute_loss, [parameters])
    return torch.stack([parameters[0].exp(), parameters[1]]).detach()


@torch.enable_grad()
def minimize_lbfgs(loss_fn: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    """Minimize a full-batch `loss_fn` over a few `parameters` in place, using L-BFGS."""
    optimizer = torch.optim.LBFGS(parameters, max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (loss := loss_fn()).backward()
        return loss

    optimizer.step(closure)


def fit_network(
    loss_fn: Callable[[], Tensor],
    network: QueryCalibrationNetwork,
    l2_penalties: tuple[float, ...],
    example_count: int,
    step_count: int,
    *extra_parameters: Tensor,
) -> None:
    """Reset a calibration network and fit it with Adam.

    Args:
        loss_fn: Returns the mean loss per example.
        network: Modified in place and marked as fitted.
        l2_penalties: One per parameter group, in the order of `GROUP_LEARNING_RATES`.
        example_count: Divides the penalties, so that fewer examples are regularized more.
        step_count: The number of optimizer steps.
        *extra_parameters: Tensors that are optimized together with the network.
    """
    network.requires_grad_().reset_weights()
    weights = (
        [*extra_parameters],
        [network.bias],
        [network.relation_bias],
        [network.hidden_weight, network.output_weight],
    )
    groups = [
        {"params": parameters, "lr": learning_rate, "weight_decay": penalty / example_count}
        for parameters, learning_rate, penalty in zip(
            weights, GROUP_LEARNING_RATES, l2_penalties, strict=True
        )
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 10, step_count)
    for _ in range(step_count):
        loss_fn().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    network.fitted.fill_(True)


def compute_log_loss(log_odds: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of the binary cross-entropy."""
    return functional.binary_cross_entropy_with_logits(log_odds, labels, weights, reduction="sum")


def estimate_max_log_odds(
    is_hit: Tensor, weights: Tensor, unlabeled_ratio: Tensor | float = 0
) -> float:
    """Return the highest log-odds of hits to misses over all prefixes of the predictions.

    Args:
        is_hit: (predictions,), 1 or 0, in order of descending confidence.
        weights: (predictions,), the number of queries that each prediction represents.
        unlabeled_ratio: A scalar or (predictions,). Each hit cancels this many misses, which are
            assumed to be unlabeled true triples.
    """
    hits, weighted_hits = is_hit.cumsum(0), (is_hit * weights).cumsum(0)
    misses = (weights * (1 - is_hit - is_hit * unlabeled_ratio)).cumsum(0).clamp(min=0)
    # An example may represent many queries, but it counts as one observation.
    odds = hits / (misses * hits / weighted_hits.clamp(min=1) + MISS_PSEUDOCOUNT)
    return odds.max().log().item() if is_hit.any() else estimate_zero_hit_log_odds(len(is_hit))


def estimate_zero_hit_log_odds(miss_count: int) -> float:
    """Return the smoothed log-odds of a hit after `miss_count` misses and no hit."""
    return math.log(0.5 / (miss_count + MISS_PSEUDOCOUNT))
