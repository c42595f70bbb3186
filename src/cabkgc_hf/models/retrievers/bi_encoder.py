"""The text bi-encoder, which matches queries and entities by full-size name embeddings."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.retrievers.base import (
    ENTITY_BATCH_SIZE,
    Retriever,
    RetrieverInputs,
    RetrieverOutput,
)
from cabkgc_hf.runtime.cpu_backend import Linear

INITIAL_LOG_LOGIT_SCALE = 3.0
INPUT_DROPOUT, DROPOUT_MASK_COUNT = 0.1, 61
# An answer with no other triple has no neighbors in training. Unless some negatives have none
# either, that alone would leak the label.
NEIGHBOR_DROPOUT = 0.25
MIN_SUM_NORM = 0.1  # a sum of name embeddings with a smaller norm counts as empty


class TextBiEncoder(Retriever):
    """Starts as the cosine similarity of two name embeddings and learns a residual for each.

    An entity is encoded from its name and the sum of its neighbors' names. A query also uses the
    relation, the names of its known answers, and the names of the answers of similarly named
    entities. No weight is specific to an entity, so unseen entities need no retraining.
    """

    name, uses_neighbors, candidate_weight = "matcher", True, 4
    relation_rows: ClassVar = dict.fromkeys(("gains", "asked"), "mean")

    @staticmethod
    def is_default(config: CabKgcConfig) -> bool:
        """Return whether `config.matcher_width` is positive."""
        return config.matcher_width > 0

    def __init__(self, config: CabKgcConfig) -> None:
        super().__init__()
        embedding_dim, hidden_size = config.name_width, config.matcher_width
        if not (embedding_dim and hidden_size and config.encoder_config is None):
            raise CabKgcError(
                "The matcher needs the default recipe, names, and a matcher_width above 0. Give "
                "it those, or leave it out."
            )
        self.gains = nn.Parameter(torch.zeros(config.num_relations, 4, embedding_dim))
        self.asked = nn.Parameter(torch.zeros(config.num_relations, hidden_size))
        input_scale = config.bi_encoder_input_scale
        self.query_change = _ResidualMlp(4 * embedding_dim, hidden_size, embedding_dim, input_scale)
        self.entity_change = _ResidualMlp(
            2 * embedding_dim, hidden_size, embedding_dim, input_scale
        )
        self.log_sharpness = nn.Parameter(torch.tensor(INITIAL_LOG_LOGIT_SCALE))

    def forward(self, inputs: RetrieverInputs, entities: Tensor | None) -> RetrieverOutput:
        """Embed the queries and `entities`, masking each row's target triple in training."""
        masked_answers = inputs.held_answers if self.training else None
        queries, masked_neighbors = self._encode_queries(inputs, masked_answers), None
        if entities is None:
            return RetrieverOutput(queries, self.compute_entity_embeddings(inputs))
        if masked_answers is not None:
            masked_neighbors = torch.full_like(entities, -1)
            masked_neighbors[: len(masked_answers)] = inputs.head.where(masked_answers >= 0, -1)
        return RetrieverOutput(queries, self._encode_entities(inputs, entities, masked_neighbors))

    def compute_entity_embeddings(self, inputs: RetrieverInputs) -> Tensor:
        """Encode all entities, in batches of `ENTITY_BATCH_SIZE`."""
        entity_ids = torch.arange(len(self._get_name_embeddings(inputs)), device=self.gains.device)
        batches = entity_ids.split(ENTITY_BATCH_SIZE)
        return torch.cat([self._encode_entities(inputs, batch, None) for batch in batches])

    def _encode_queries(self, inputs: RetrieverInputs, masked_answers: Tensor | None) -> Tensor:
        name_embedding = (
            self._get_name_embeddings(inputs).index_select(0, inputs.head).to(self.gains.dtype)
        )
        neighborhood = self._pool_neighbors(inputs, inputs.head, masked_answers)
        components = torch.cat(
            [
                name_embedding[:, None],
                neighborhood[:, None],
                self._pool_answers(inputs, masked_answers),
            ],
            1,
        )
        weighted_sum = (components * self.gains.index_select(0, inputs.relation)).sum(1)
        residual = self.query_change(
            components.flatten(1), self.asked.index_select(0, inputs.relation)
        )
        return (
            functional.normalize(name_embedding + weighted_sum + residual)
            * self.log_sharpness.exp()
        )

    def _pool_answers(self, inputs: RetrieverInputs, masked_answers: Tensor | None) -> Tensor:
        """Return normalized sums of name embeddings, (queries, 2, embedding_dim).

        Row 0 pools the head's known answers, and row 1 those of similarly named entities.
        """
        answers, weights = inputs.answers_nearby, inputs.answer_weights
        if answers is None or weights is None:
            return self.gains.new_zeros(len(inputs.head), 2, self.gains.shape[2])
        is_valid = answers >= 0
        if masked_answers is not None:
            is_valid[:, 0] &= answers[:, 0] != masked_answers[:, None]
        counts = is_valid.sum(2).flatten()
        unique_entities, inverse = answers[is_valid].unique(return_inverse=True)
        names = (
            self._get_name_embeddings(inputs).index_select(0, unique_entities).to(self.gains.dtype)
        )
        offsets, weights = counts.cumsum(0) - counts, weights[is_valid].to(names.dtype)
        sums = functional.embedding_bag(
            inverse, names, offsets, mode="sum", per_sample_weights=weights
        )
        return _normalize_sums(sums).unflatten(0, (-1, 2))

    def _encode_entities(
        self, inputs: RetrieverInputs, entities: Tensor, masked_neighbors: Tensor | None
    ) -> Tensor:
        name_embedding = (
            self._get_name_embeddings(inputs).index_select(0, entities).to(self.gains.dtype)
        )
        neighborhood = self._pool_neighbors(inputs, entities, masked_neighbors)
        if self.training:
            neighborhood *= torch.rand_like(neighborhood[:, :1]) >= NEIGHBOR_DROPOUT
        return functional.normalize(
            name_embedding + self.entity_change(torch.cat([name_embedding, neighborhood], 1))
        )

    def _pool_neighbors(
        self, inputs: RetrieverInputs, entities: Tensor, masked_neighbors: Tensor | None
    ) -> Tensor:
        """Return the normalized sum of the name embeddings of each entity's neighbors.

        `masked_neighbors` has one neighbor to subtract for each entity, or -1 for none.
        """
        names = self._get_name_embeddings(inputs)
        if inputs.neighbour_names is None:
            return self.gains.new_zeros(len(entities), names.shape[1])
        sums = inputs.neighbour_names.to_tensor(names.device).index_select(0, entities)
        if masked_neighbors is not None:
            (rows,) = (masked_neighbors >= 0).nonzero(as_tuple=True)
            sums[rows] -= names.index_select(0, masked_neighbors[rows])
        return _normalize_sums(sums.to(self.gains.dtype))

    def _get_name_embeddings(self, inputs: RetrieverInputs) -> Tensor:
        assert inputs.names is not None
        return inputs.names.to_tensor(self.gains.device)


class _ResidualMlp(nn.Module):
    """An MLP with one hidden layer, whose output is initially zero."""

    def __init__(
        self, input_size: int, hidden_size: int, output_size: int, input_scale: float
    ) -> None:
        super().__init__()
        self.input_scale = input_scale
        self.first, self.last = Linear(input_size, hidden_size), Linear(hidden_size, output_size)
        for weight in self.last.parameters():
            nn.init.zeros_(weight)

    def forward(self, inputs: Tensor, shift: Tensor | None = None) -> Tensor:
        if self.training:
            # Rows share a few dropout masks, since sampling one per row costs more than the layer.
            masks = inputs.new_full((DROPOUT_MASK_COUNT, inputs.shape[1]), self.input_scale)
            mask_indices = torch.arange(len(inputs), device=inputs.device) % DROPOUT_MASK_COUNT
            inputs = (
                functional.dropout(masks, INPUT_DROPOUT).index_select(0, mask_indices).mul_(inputs)
            )
        else:
            inputs = inputs * self.input_scale
        hidden = self.first(inputs)
        if shift is not None:
            hidden = hidden.add(shift.to(hidden.dtype), alpha=self.input_scale)
        return self.last(functional.gelu(hidden)) / self.input_scale


def _normalize_sums(sums: Tensor) -> Tensor:
    return functional.normalize(sums, eps=MIN_SUM_NORM, out=sums)
