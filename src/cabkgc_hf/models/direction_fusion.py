"""Fusion of a triple's tail query and head query estimates into one probability."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cabkgc_hf.models.reranker import StandardizedModule

# The features of one query direction: of the triple, of the query's candidate set, and of the
# query's entity.
DIRECTION_FEATURES = (
    *("log_odds", "log_softmax"),
    *("prior_log_odds", "entropy", "log_margin"),
    *("log_answer_count", "log_degree"),
)
LOG_ODDS_INDEX, LOG_ANSWER_COUNT_INDEX = map(
    DIRECTION_FEATURES.index, ("log_odds", "log_answer_count")
)
FUSION_HIDDEN_SIZE = 16
# Network inputs are clamped to this. Very unlikely triples differ only by their log-odds.
MIN_FEATURE_VALUE = -14
MAX_LOG_ODDS_SHIFT = 2
# Additional slope for log-odds above 0. A mean that is fitted for ranking is underconfident about
# likely triples.
POSITIVE_LOG_ODDS_GAIN = 1.0
# Limits on how far the fused log-odds may exceed those of either direction. A query with many
# answers is less informative about each of them.
MAX_LOG_ODDS_INCREASE, INCREASE_PER_LOG_ANSWER = 3.0, 0.4


class DirectionFusion(StandardizedModule):
    """A weighted mean of the two directions' log-odds plus a shift, symmetric in the directions.

    It is pretrained on other graphs. Fine-tuning it on each graph gained less than 0.001 MRR.
    """

    def __init__(self) -> None:
        feature_count = len(DIRECTION_FEATURES)
        super().__init__(feature_count)
        generator = torch.Generator().manual_seed(0)
        hidden_weight = torch.randn(
            2 * feature_count, FUSION_HIDDEN_SIZE, generator=generator, device="cpu"
        )
        self.hidden_weight = nn.Parameter(
            torch.empty(hidden_weight.shape).copy_(0.15 * hidden_weight)
        )
        self.hidden_bias = nn.Parameter(torch.zeros(FUSION_HIDDEN_SIZE))
        self.output_weight = nn.Parameter(torch.zeros(FUSION_HIDDEN_SIZE, 2))
        self.linear_weight = nn.Parameter(torch.zeros(feature_count))

    def forward(self, features: Tensor) -> Tensor:
        """Compute each triple's log-odds from (2, ..., len(DIRECTION_FEATURES)) `features`.

        Uses float32 whatever the dtype of the weights, like `Calibrator`.
        """
        hidden_weight, bias, output_weight, linear_weight = (
            weights.float()
            for weights in (
                self.hidden_weight,
                self.hidden_bias,
                self.output_weight,
                self.linear_weight,
            )
        )
        inputs = ((features.clamp(min=MIN_FEATURE_VALUE) - self.mean) * self.scale).clamp(-4, 4)
        hidden = functional.silu(torch.cat([inputs, inputs.flip(0)], -1) @ hidden_weight + bias)
        direction_weights, shift = (hidden @ output_weight).unbind(-1)
        direction_weights = direction_weights.softmax(0)
        shift = (shift + direction_weights * (inputs @ linear_weight)).sum(0)
        mean = (direction_weights * features[..., LOG_ODDS_INDEX]).sum(0)
        log_odds = mean + MAX_LOG_ODDS_SHIFT * (shift / MAX_LOG_ODDS_SHIFT).tanh()
        log_odds = log_odds + POSITIVE_LOG_ODDS_GAIN * log_odds.relu()
        return log_odds.minimum(compute_max_log_odds(features).amin(0))


def compute_max_log_odds(features: Any) -> Any:
    """Compute an upper bound on the fused log-odds from the `features` of one direction.

    The bound holds for any value of the other direction, so a competing candidate with a low bound
    can be skipped without running its other query. `features` is an array or a tensor.
    """
    return (
        features[..., LOG_ODDS_INDEX]
        + MAX_LOG_ODDS_INCREASE
        + INCREASE_PER_LOG_ANSWER * features[..., LOG_ANSWER_COUNT_INDEX]
    )
