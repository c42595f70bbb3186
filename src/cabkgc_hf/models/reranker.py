"""Rerankers: small networks that map a candidate's features to its final logit.

`PretrainedReranker` is trained once on other graphs and has no relation-specific weights.
`Reranker` is trained on the user's graph and adds a correction to it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from cabkgc_hf.models.losses import MASKED_LOGIT

RELATION_DROPOUT = 0.2  # fraction of training queries whose relation weights are dropped


# Features with this prefix are equal for all candidates of a query.
QUERY_FEATURE_PREFIX = "relation."
PRETRAINED_LAYER_COUNT = 2
MAX_STANDARDIZED_GAP = 3  # standard deviations


class StandardizedModule(nn.Module):
    """Base class for modules that standardize their inputs as `(features - mean) * scale`."""

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    @torch.no_grad()
    def fit_standardization(self, sample: Tensor) -> None:
        """Set `mean` and `scale` from a (candidates, features) `sample`."""
        self.mean.copy_(sample.mean(0))
        self.scale.copy_(1 / sample.std(0, correction=0).clamp(min=0.2))


class Reranker(StandardizedModule):
    """Adds a learned correction, initially zero, to a prior logit.

    With `adapts_pretrained`, the prior is a weighted sum of the pretrained reranker's logit and the
    retriever's. Otherwise it is the retriever's logit alone.

    Candidates interact only through pooling over `candidate_mask`, the query's own candidate set,
    so scoring an additional entity changes no other logit.

    Attributes:
        initial_retriever_weight: The weight of the retriever's logit in the prior, before training.
        strength: (relations,), the interpolation weight between the pretrained reranker's logit (0)
            and the adapted logit (1).
        trained: Whether the correction has been fitted.
        held_out_fold: Until the model is calibrated, the fingerprint of the triples that were held
            out from the retriever. Otherwise 0.
        enabled: False if training gained nothing. The model then answers as with no training.
    """

    trained: Tensor
    held_out_fold: Tensor
    enabled: Tensor
    strength: Tensor

    def __init__(
        self,
        feature_count: int,
        num_relations: int,
        hidden_size: int,
        adapts_pretrained: bool,
        initial_retriever_weight: float,
    ) -> None:
        super().__init__(feature_count)
        self.initial_retriever_weight = initial_retriever_weight
        self.register_buffer("trained", torch.tensor(False))
        self.register_buffer("held_out_fold", torch.tensor(0))
        self.register_buffer("enabled", torch.tensor(True))
        self.first = nn.Linear(feature_count, hidden_size)
        self.second = nn.Linear(hidden_size, hidden_size)
        self.from_pool = nn.Linear(2 * hidden_size, hidden_size)
        self.last = nn.Parameter(torch.zeros(hidden_size))
        self.modulation = nn.Parameter(torch.zeros(num_relations, 3, hidden_size))
        self.linear = nn.Parameter(torch.zeros(num_relations, feature_count, 1))
        self.relation_rows = {"modulation": "zero", "linear": "zero"}
        if adapts_pretrained:
            # Offsets to the weights of the pretrained and the retriever logits in the prior.
            self.mix = nn.Parameter(torch.zeros(2))
            self.register_buffer("strength", torch.ones(num_relations))
            self.relation_rows["strength"] = "zero"

    def forward(
        self,
        relation: Tensor,
        features: Tensor,
        retriever_logits: Tensor,
        candidate_mask: Tensor,
        pretrained_logits: Tensor | None,
    ) -> Tensor:
        """Compute the final (queries, candidates) logits.

        Args:
            relation: (queries,), directed relation ids.
            features: (queries, candidates, features).
            retriever_logits: (queries, candidates).
            candidate_mask: (queries, candidates), True for the members of the candidate set.
            pretrained_logits: (queries, candidates), or None without a pretrained reranker.
        """
        if pretrained_logits is None:
            return self._add_correction(retriever_logits, relation, features, candidate_mask)
        prior = (1 + self.mix[0]) * pretrained_logits + (
            self.initial_retriever_weight + self.mix[1]
        ) * retriever_logits
        adapted = self._add_correction(prior, relation, features, candidate_mask)
        return pretrained_logits.lerp(adapted, self.strength.index_select(0, relation)[:, None])

    @torch.no_grad()
    def set_linear_mix(self, pretrained_weight: float, retriever_weight: float) -> None:
        """Discard the correction, so that a logit is the weighted sum of the two input logits."""
        for weight in self.last, self.modulation, self.linear:
            weight.zero_()
        self.mix[0], self.mix[1] = (
            pretrained_weight - 1,
            retriever_weight - self.initial_retriever_weight,
        )
        self.strength.fill_(1)

    def _add_correction(
        self, prior: Tensor, relation: Tensor, features: Tensor, candidate_mask: Tensor
    ) -> Tensor:
        inputs = (features - self.mean) * self.scale
        modulation = 0.5 * self.modulation.index_select(0, relation)
        linear = self.linear.index_select(0, relation)
        if self.training:
            keep_mask = functional.dropout(
                prior.new_ones(len(prior), 1, 1), RELATION_DROPOUT
            ).sign()
            modulation, linear = modulation * keep_mask, linear * keep_mask
        gain, shift, output_weight = modulation.chunk(3, 1)
        hidden = torch.addcmul(shift, self.first(inputs), 1 + gain).relu_()
        # Pool the candidate set twice: weighted by the softmax of the prior, and uniformly.
        weights = torch.stack([prior, torch.zeros_like(prior)], 1)
        pooled = (
            weights.where(candidate_mask.unsqueeze(1), MASKED_LOGIT)
            .softmax(2)
            .bmm(hidden)
            .flatten(1)
        )
        hidden = self.second(hidden).add_(self.from_pool(pooled).unsqueeze(1)).relu_()
        correction = hidden.bmm(self.last.add(output_weight, alpha=0.15).mT).add(
            inputs.bmm(linear), alpha=0.1
        )
        return prior + correction.squeeze(2)


class PretrainedReranker(StandardizedModule):
    """A reranker that reads only graph features, whose meaning is the same on every graph.

    Each feature enters both directly and as its gap to the maximum over the candidate set. The
    relation statistics, with the candidate set's maxima and means, modulate the first layer. As in
    `Reranker`, candidates interact only through pooling over `candidate_mask`.
    """

    def __init__(self, feature_names: Sequence[str], hidden_size: int) -> None:
        """Create the layers. The features of the relation must come last in `feature_names`."""
        super().__init__(len(feature_names))
        self.candidate_feature_count = sum(
            not name.startswith(QUERY_FEATURE_PREFIX) for name in feature_names
        )
        self.first = nn.Linear(self.candidate_feature_count, hidden_size)
        self.behind = nn.Linear(self.candidate_feature_count, hidden_size, bias=False)
        self.from_query = nn.Sequential(
            nn.Linear(len(feature_names) + self.candidate_feature_count, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, 2 * hidden_size),
        )
        self.layers = nn.ModuleList(
            nn.Linear(hidden_size, hidden_size) for _ in range(PRETRAINED_LAYER_COUNT)
        )
        self.from_pool = nn.ModuleList(
            nn.Linear(2 * hidden_size, hidden_size) for _ in range(PRETRAINED_LAYER_COUNT)
        )
        self.outputs = nn.ModuleList(
            nn.Linear(hidden_size, 1, bias=False) for _ in range(PRETRAINED_LAYER_COUNT + 1)
        )

    def forward(self, features: Tensor, candidate_mask: Tensor) -> Tensor:
        """Compute (queries, candidates) logits.

        Args:
            features: (queries, candidates, features), in the order of `feature_names`.
            candidate_mask: (queries, candidates), True for the members of the candidate set.
        """
        scale, offset, split = self.scale, -self.mean * self.scale, self.candidate_feature_count
        inputs = torch.addcmul(offset[:split], features[:, :, :split], scale[:split])
        relation_features = torch.addcmul(offset, features[:, :1], scale)[:, :, split:]
        float_mask = candidate_mask.to(inputs.dtype).unsqueeze(1)
        mask_bias = (float_mask - 1).mul_(-MASKED_LOGIT).mT
        uniform_weights = float_mask / float_mask.sum(2, keepdim=True).clamp_(min=1)
        maxima = (inputs + mask_bias).amax(1, keepdim=True).clamp(min=-MAX_STANDARDIZED_GAP)
        gain, shift = self.from_query(
            torch.cat([relation_features, maxima, uniform_weights.bmm(inputs)], 2)
        ).chunk(2, 2)
        hidden = self.first(inputs).add_(
            self.behind((inputs - maxima).clamp_(min=-MAX_STANDARDIZED_GAP))
        )
        hidden = torch.addcmul(shift, hidden, 1 + gain).relu_()
        first_output, *outputs = self.outputs
        logits = first_output(hidden)
        for layer, pooled_projection, output in zip(
            self.layers, self.from_pool, outputs, strict=True
        ):
            softmax_weights = (logits + mask_bias).softmax(1).mT
            pooled = torch.cat([softmax_weights, uniform_weights], 1).bmm(hidden).flatten(1)
            hidden = hidden + layer(hidden).add_(pooled_projection(pooled).unsqueeze(1)).relu_()
            logits = logits + output(hidden)
        return logits.squeeze(2)
