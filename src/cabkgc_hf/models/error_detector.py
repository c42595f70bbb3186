"""The error detector, which scores a triple from the features of its two query directions."""

import torch
from torch import Tensor, nn

from cabkgc_hf.models.reranker import StandardizedModule

DETECTOR_HIDDEN_SIZE = 96
ENSEMBLE_SIZE = 3  # a single network has high variance on the most suspicious triples


class ErrorDetector(StandardizedModule):
    """An ensemble that estimates the likelihood ratio of an erroneous triple to a correct one.

    It is pretrained on corrupted triples in other graphs, and is symmetric in the two directions.
    """

    def __init__(self, feature_count: int, dropout: float = 0.0) -> None:
        super().__init__(feature_count)
        self.members = nn.ModuleList(
            _DetectorNetwork(feature_count, dropout) for _ in range(ENSEMBLE_SIZE)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map (2, triples, features) `features` to (members, triples) log likelihood ratios."""
        inputs = ((features.float() - self.mean) * self.scale).clamp(-4, 4)
        return torch.stack([member(inputs) for member in self.members])


class _DetectorNetwork(nn.Module):
    def __init__(self, feature_count: int, dropout: float) -> None:
        super().__init__()
        self.of_end = nn.Sequential(
            nn.Linear(feature_count, DETECTOR_HIDDEN_SIZE), nn.GELU(), nn.Dropout(dropout)
        )
        self.of_both = nn.Sequential(
            *(
                nn.Linear(2 * DETECTOR_HIDDEN_SIZE, DETECTOR_HIDDEN_SIZE),
                nn.GELU(),
                nn.Dropout(dropout),
            ),
            *(
                nn.Linear(DETECTOR_HIDDEN_SIZE, DETECTOR_HIDDEN_SIZE // 2),
                nn.GELU(),
                nn.Linear(DETECTOR_HIDDEN_SIZE // 2, 1),
            ),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.of_end(inputs)
        return self.of_both(torch.cat([hidden, hidden.flip(0)], 2)).mean(0)[:, 0]
