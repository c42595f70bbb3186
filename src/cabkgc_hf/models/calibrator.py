"""Probability calibration.

Logits are comparable only within one query. `summarize_candidates` reduces a query's candidate set
to a fixed-size vector, and `Calibrator` uses it to convert logits to probabilities that are
comparable across queries.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from cabkgc_hf.models.losses import MASKED_LOGIT
from cabkgc_hf.runtime.kernels import kernel

# Layout of a summary: the prior log-odds that the query has a missing answer, the softmax-weighted
# feature means, the log entropy, the log margin (log-sum-exp minus mean logit), and the entropy.
# This counts the entries that are not feature means.
SUMMARY_STATISTIC_COUNT = 4
PROBABILITY_EPSILON = 1e-6


CALIBRATOR_HIDDEN_SIZE, HEAD_GROUP_COUNT = 16, 4
IDENTITY_SCALING = 1.0, 0.0  # a slope and an intercept
UNBOUNDED_LOG_ODDS = 1000.0  # a threshold that no log-odds reach
MIN_SCALED_LOG_ODDS = -6  # the slope of Platt scaling applies only above this value
SLOPE_ABOVE_MAX_LOG_ODDS = 0.01  # positive, so that clamping preserves the ranking


def get_feature_means(summary: np.ndarray) -> np.ndarray:
    """Return the feature means of a (queries, n, size) summary, in feature order."""
    return summary[:, :, 1 : 1 - SUMMARY_STATISTIC_COUNT]


def get_summary_statistics(summary: Any) -> dict[str, Any]:
    """Return the model-independent entries of a summary (an array or a tensor).

    Returns:
        The prior log-odds of a missing answer ("prior_log_odds"), the "log_margin" and the
        "entropy", each of shape (queries, n).
    """
    return {
        "prior_log_odds": summary[:, :, 0],
        "log_margin": summary[:, :, -2],
        "entropy": summary[:, :, -1],
    }


def summarize_candidates(
    features: np.ndarray,
    logits: np.ndarray,
    candidate_mask: np.ndarray,
    candidate_indices: np.ndarray,
    missing_answer_probabilities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Summarize each query's candidate set for the calibrator.

    All members of the candidate set have the same summary. Any other candidate is summarized as if
    it alone had been added to the set.

    Args:
        features: (queries, candidates, features).
        logits: (queries, candidates).
        candidate_mask: (queries, candidates), True for the members of the candidate set.
        candidate_indices: (queries, n), the candidates to compute a summary for.
        missing_answer_probabilities: (queries, n), one for each summary.

    Returns:
        The summaries, (queries, n, features + SUMMARY_STATISTIC_COUNT), and the log-softmax of
        every candidate, (queries, candidates).
    """
    arrays = features, logits, missing_answer_probabilities
    float_arrays = (np.ascontiguousarray(array, np.float32) for array in arrays)
    return _summarize_candidates_kernel(
        *float_arrays, np.ascontiguousarray(candidate_mask), np.ascontiguousarray(candidate_indices)
    )


@kernel
def _summarize_candidates_kernel(
    features: np.ndarray,
    logits: np.ndarray,
    missing_answer_probabilities: np.ndarray,
    candidate_mask: np.ndarray,
    candidate_indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    query_count, candidate_count, feature_count = features.shape
    summary = np.empty(
        (query_count, candidate_indices.shape[1], feature_count + SUMMARY_STATISTIC_COUNT),
        np.float32,
    )
    log_softmax = np.empty((query_count, candidate_count), np.float32)
    weighted_sums = np.empty(feature_count, np.float32)
    for i in range(query_count):
        max_logit, member_count, logit_sum = float(MASKED_LOGIT), 0, 0.0
        for candidate in range(candidate_count):
            if candidate_mask[i, candidate]:
                max_logit, member_count = max(max_logit, logits[i, candidate]), member_count + 1
                logit_sum += logits[i, candidate]
        # Both weighted sums are divided by `weight_sum` later.
        weight_sum, weighted_logit_sum, weighted_sums[:] = 0.0, 0.0, 0
        for candidate in range(candidate_count):
            if candidate_mask[i, candidate] or not member_count:
                weight = np.float32(np.exp(logits[i, candidate] - max_logit) if member_count else 1)
                weight_sum += float(weight)
                weighted_logit_sum += weight * logits[i, candidate]
                for feature in range(feature_count):
                    weighted_sums[feature] += weight * features[i, candidate, feature]
        set_logsumexp = max_logit + np.log(weight_sum)
        for candidate, logit in enumerate(logits[i]):
            logsumexp = (
                set_logsumexp
                if candidate_mask[i, candidate]
                else np.logaddexp(set_logsumexp, logit)
            )
            log_softmax[i, candidate] = logit - logsumexp

        for row, candidate in enumerate(candidate_indices[i]):
            logit, out = logits[i, candidate], summary[i, row]
            candidate_weight = (
                0.0 if candidate_mask[i, candidate] else np.exp(log_softmax[i, candidate])
            )
            member_scale = (1 - candidate_weight) / weight_sum
            for feature in range(feature_count):
                out[1 + feature] = (
                    member_scale * weighted_sums[feature]
                    + candidate_weight * features[i, candidate, feature]
                )
            logsumexp = float(logit) - log_softmax[i, candidate]
            entropy = logsumexp - member_scale * weighted_logit_sum - candidate_weight * logit
            margin = logsumexp - logit_sum / max(member_count, 1)
            probability = min(
                max(missing_answer_probabilities[i, row], PROBABILITY_EPSILON),
                float(np.float32(1 - PROBABILITY_EPSILON)),
            )
            out[0], out[-1] = np.log(probability / (1 - probability)), entropy
            out[-3], out[-2] = np.log(abs(entropy) + 0.01), np.log1p(abs(margin))
    return summary, log_softmax


class QueryCalibrationNetwork(nn.Module):
    """Maps a query's summary and relation to a log-odds intercept and positive slopes.

    Each group has separate weights. The initial intercept is 0 and the initial slopes are 1.
    """

    fitted: Tensor
    relation_rows: ClassVar = {"relation_bias": "zero"}

    def __init__(
        self, input_size: int, num_relations: int, slope_count: int, group_count: int
    ) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))
        self.hidden_weight = nn.Parameter(
            torch.empty(group_count, input_size, CALIBRATOR_HIDDEN_SIZE)
        )
        self.output_weight = nn.Parameter(
            torch.empty(group_count, CALIBRATOR_HIDDEN_SIZE + input_size, 1)
        )
        self.bias = nn.Parameter(torch.empty(group_count, 1 + slope_count))
        self.relation_bias = nn.Parameter(
            torch.empty(num_relations, group_count, CALIBRATOR_HIDDEN_SIZE + 1 + slope_count)
        )
        self.reset_weights()

    @torch.no_grad()
    def reset_weights(self) -> None:
        """Restore the initial weights and mark the network as unfitted."""
        for tensor in (self.fitted, *self.parameters()):
            tensor.zero_()
        generator = torch.Generator().manual_seed(0)
        self.hidden_weight.copy_(
            0.1 * torch.randn(self.hidden_weight.shape, generator=generator, device="cpu")
        )

    def forward(self, group_ids: Tensor, relations: Tensor, inputs: Tensor) -> tuple[Tensor, ...]:
        """Compute the intercept and the slopes.

        Uses float32 whatever the dtype of the weights, since lower precision would tie log-odds.

        Args:
            group_ids: (queries,), the group whose weights each query uses.
            relations: (queries,), directed relation ids.
            inputs: (queries, n, input_size), standardized summaries.

        Returns:
            The intercept, (queries, n), followed by `slope_count` slopes, each (queries, 1).
        """
        rows = relations * len(self.hidden_weight) + group_ids
        relation_biases = self.relation_bias.flatten(0, 1).index_select(0, rows).float()
        group_parameters = self.hidden_weight, self.output_weight, self.bias
        hidden_weight, output_weight, bias = (
            weights.float().index_select(0, group_ids) for weights in group_parameters
        )
        shift, outputs = relation_biases.unsqueeze(1).tensor_split([CALIBRATOR_HIDDEN_SIZE], 2)
        hidden, outputs = shift.baddbmm(inputs, hidden_weight).relu(), outputs.squeeze(1) + bias
        intercept = outputs[:, :1] + torch.cat([hidden, inputs], 2).bmm(output_weight).squeeze(2)
        return intercept, *outputs[:, 1:].clamp(-6, 3).exp().unsqueeze(2).unbind(1)


class Calibrator(nn.Module):
    """Converts a query's candidate logits to log-odds that are comparable across queries.

    A summary of the query's top candidates determines the log-odds of a typical one of them, and
    each candidate's log-odds increase with its logit. So probabilities preserve the ranking but
    need not sum to 1: ten candidates can all be near 1, or all near 0. An unfitted calibrator
    returns the softmax probability.

    True triples that are missing from the graph are labeled negative during fitting, and a network
    would memorize them. The calibrator is therefore cross-fitted: head entities are partitioned
    into groups, and each group's weights are fitted on the other groups.

    Attributes:
        classifier_scaling: Platt scaling slope and intercept for triple classification.
        max_log_odds: The maximum log-odds that the positives seen in fitting support.
        rejection_threshold: A labeled negative whose predicted log-odds exceed it gets a
            classification probability of 0.
        relation_scaling: (relations, 2), the log slope and intercept of the Platt scaling that
            adapts pretrained weights to this graph.
        cold_start_scaling: (2, 2), the Platt scaling slope and intercept for a triple whose entity
            has no other triple of the relation: for that entity's query, then for the opposite one.
        held_out_network: The network fitted on held-out triples.
        negative_network: The correction fitted on labeled negatives.
    """

    mean: Tensor
    scale: Tensor
    classifier_scaling: Tensor
    max_log_odds: Tensor
    rejection_threshold: Tensor
    relation_scaling: Tensor
    cold_start_scaling: Tensor
    relation_rows: ClassVar = {"relation_scaling": "mean"}

    def __init__(self, feature_count: int, num_relations: int) -> None:
        super().__init__()
        input_size = feature_count + SUMMARY_STATISTIC_COUNT
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("scale", torch.ones(input_size))
        self.register_buffer("classifier_scaling", torch.tensor(IDENTITY_SCALING))
        self.register_buffer("max_log_odds", torch.tensor(UNBOUNDED_LOG_ODDS))
        self.register_buffer("rejection_threshold", torch.tensor(UNBOUNDED_LOG_ODDS))
        self.register_buffer("relation_scaling", torch.zeros(num_relations, 2))
        self.register_buffer("cold_start_scaling", torch.tensor([IDENTITY_SCALING] * 2))
        self.held_out_network = QueryCalibrationNetwork(
            input_size, num_relations, slope_count=2, group_count=HEAD_GROUP_COUNT
        )
        self.negative_network = QueryCalibrationNetwork(
            input_size, num_relations, slope_count=0, group_count=1
        )

    def load_pretrained_weights(
        self, weights: dict[str, Tensor], feature_indices: Sequence[int] | None = None
    ) -> None:
        """Load weights fitted on other graphs, copying their first relation row to all rows.

        Args:
            weights: The state dict of a calibrator.
            feature_indices: For each feature of `weights`, its index among this calibrator's
                features. All other features get a weight of 0. Defaults to the same features.
        """
        state, input_size = self.state_dict(), len(self.mean)
        inputs = torch.arange(input_size)
        if feature_indices is not None:
            statistics = inputs[1 - SUMMARY_STATISTIC_COUNT :]
            inputs = torch.cat([inputs[:1], 1 + torch.tensor(feature_indices), statistics])
        hidden_and_inputs = torch.cat(
            [torch.arange(CALIBRATOR_HIDDEN_SIZE), CALIBRATOR_HIDDEN_SIZE + inputs]
        )
        # For each weight that depends on the input size: its input dimension, and indices in it.
        input_axes = {
            "mean": (0, inputs),
            "scale": (0, inputs),
            "hidden_weight": (1, inputs),
            "output_weight": (1, hidden_and_inputs),
        }
        for name, weight in weights.items():
            key = name.rpartition(".")[2]
            if key in input_axes:
                weight = weight.new_zeros(state[name].shape).index_copy(*input_axes[key], weight)
            elif key in ("relation_bias", "relation_scaling"):
                weight = weight[:1].expand_as(state[name])
            state[name] = weight
        self.load_state_dict(state)

    def forward(
        self, triple_relations: Tensor, queries: Tensor, summary: Tensor, log_softmax: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the log-odds of each candidate's triple.

        Args:
            triple_relations: (queries,), each query's relation in the direction that triples store.
            queries: (queries, 2 or more), rows that start with the head and the directed relation.
            summary: The summaries from `summarize_candidates`.
            log_softmax: (queries, candidates), from `summarize_candidates`.

        Returns:
            The log-odds before `clamp_log_odds`, and the correction that labeled negatives add to
            them in triple classification. The first has shape (queries, candidates), and the
            second broadcasts to it.
        """
        if self.held_out_network.fitted:
            log_odds = self.compute_log_odds(queries, summary, log_softmax)
        else:
            log_odds = log_softmax - (-log_softmax.expm1()).clamp(min=PROBABILITY_EPSILON).log()
        if not self.negative_network.fitted:
            return log_odds, torch.zeros_like(log_odds)
        return log_odds, self.compute_negative_correction(triple_relations, summary)

    def clamp_log_odds(self, log_odds: Tensor) -> Tensor:
        """Clamp `log_odds` to `max_log_odds`, with a small slope above it that keeps the order."""
        return (
            log_odds.minimum(self.max_log_odds)
            + SLOPE_ABOVE_MAX_LOG_ODDS * (log_odds - self.max_log_odds).relu()
        )

    def compute_log_odds(self, queries: Tensor, summary: Tensor, log_softmax: Tensor) -> Tensor:
        """Compute (queries, candidates) log-odds with `held_out_network` and `relation_scaling`.

        `summary` may have a single row for all candidates of a query.
        """
        heads, relations = queries.unbind(1)[:2]
        intercept, softmax_slope, relative_slope = self.held_out_network(
            heads % HEAD_GROUP_COUNT, relations, self._standardize_summary(summary)
        )
        statistics = get_summary_statistics(summary)
        prior_log_odds = statistics["prior_log_odds"]
        margin = statistics["log_margin"].exp()
        entropy = statistics["entropy"]
        # On easy training data, logits grow so far apart that only their ratios are informative.
        softmax_term = 0.4 * (entropy - 8 * (-log_softmax / 8).log1p())
        relative_term = 5 * log_softmax / margin
        log_odds = (
            prior_log_odds
            + intercept
            + softmax_slope * softmax_term
            + relative_slope * relative_term
        )
        return apply_platt_scaling(
            log_odds, self.relation_scaling.index_select(0, relations).unsqueeze(1).float()
        )

    def compute_negative_correction(self, triple_relations: Tensor, summary: Tensor) -> Tensor:
        """Compute the log-odds shift that was fitted on labeled negatives, for each summary.

        A triple's head query gets the correction that its relation learned from tail queries.
        """
        inputs = self._standardize_summary(summary)
        return self.negative_network(torch.zeros_like(triple_relations), triple_relations, inputs)[
            0
        ]

    def _standardize_summary(self, summary: Tensor) -> Tensor:
        return ((summary - self.mean) * self.scale).clamp(-4, 4)


def apply_platt_scaling(log_odds: Tensor, platt_parameters: Tensor) -> Tensor:
    """Apply Platt scaling to `log_odds`.

    The slope stays 1 below `MIN_SCALED_LOG_ODDS`, since a small slope would raise all very unlikely
    predictions. See Platt (1999), "Probabilistic Outputs for Support Vector Machines and
    Comparisons to Regularized Likelihood Methods".

    Args:
        log_odds: The values to scale.
        platt_parameters: (..., 2), the log slope and the intercept, broadcast against `log_odds`.
    """
    excess = (log_odds - MIN_SCALED_LOG_ODDS).relu()
    log_slope, shift = platt_parameters.unbind(-1)
    return log_odds.addcmul(log_slope.expm1(), excess) + shift
