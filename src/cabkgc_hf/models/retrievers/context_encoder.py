"""The context encoder, which represents an entity by its name and its graph context."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers.models.bert.modeling_bert import BertConfig, BertLayer

from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.retrievers.base import (
    ENTITY_BATCH_SIZE,
    EntityEmbedding,
    Retriever,
    RetrieverInputs,
    RetrieverOutput,
)
from cabkgc_hf.runtime.cpu_backend.bert import FirstTokenLayer
from cabkgc_hf.runtime.devices import DeviceTable


class ContextEncoder(Retriever):
    """One BERT layer over five pooled tokens: r, the name of h, R(h), E(h) and R_c.

    The tokens include no learned embedding of the head itself.
    """

    name = "reader"
    relation_rows: ClassVar = dict.fromkeys(
        ("asked", "roles", "edge_gains", "direct_gains"), "mean"
    )

    @staticmethod
    def is_default(config: CabKgcConfig) -> bool:
        """Return True for the default recipe with a positive `reader_width`."""
        return config.encoder_config is None and config.reader_width > 0

    def __init__(self, config: CabKgcConfig) -> None:
        super().__init__()
        hidden_size, num_relations = config.reader_width, config.num_relations
        self.table = EntityEmbedding(config.num_entities, hidden_size, init_std=0)
        self.asked = nn.Parameter(torch.randn(num_relations, hidden_size) * 0.3)
        self.roles = nn.Parameter(torch.randn(num_relations, hidden_size) * 0.3)
        self.edge_gains = nn.Parameter(torch.ones(num_relations, hidden_size))
        self.direct_gains = nn.Parameter(torch.full((num_relations, hidden_size), 0.3))
        # Name embeddings have a separate learned projection for each of three roles.
        # Scales the components of a unit vector to a variance of 1.
        self.name_scale = config.name_width**0.5
        self.name_maps = nn.ModuleDict(
            {
                role: nn.Linear(config.name_width, hidden_size, bias=False)
                for role in ("head", "neighbour", "answer")
                if config.name_width
            }
        )
        bert_config = BertConfig(
            hidden_size=hidden_size,
            num_attention_heads=2,
            intermediate_size=2 * hidden_size,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.bert = FirstTokenLayer(BertLayer(bert_config))
        self.output = nn.Linear(hidden_size, hidden_size)

    def forward(self, inputs: RetrieverInputs, entities: Tensor | None) -> RetrieverOutput:
        """Embed the queries and the entity ids `entities`, or all entities if that is None."""
        head, relation, name_embeddings = inputs.head, inputs.relation, inputs.names
        assert inputs.head_context is not None and inputs.relation_context is not None
        query_index, edge_index = (inputs.head_context[..., 0] >= 0).nonzero(as_tuple=True)
        edge_relation, neighbor = inputs.head_context[query_index, edge_index].T
        relation_entities = inputs.relation_context
        # Each distinct entity in the contexts is projected once.
        unique_entities, inverse = torch.cat(
            [neighbor, relation_entities.flatten().clamp(min=0)]
        ).unique(return_inverse=True)
        rows, answers = self.table(unique_entities, entities)
        rows = rows + self._project_names("neighbour", name_embeddings, unique_entities)
        if len(answers):
            answers = answers + self._project_names(
                "answer", name_embeddings, slice(None) if entities is None else entities
            )

        edge_counts = torch.bincount(query_index, minlength=len(head)).clamp(min=1)
        weight = (edge_counts[:, None] ** -0.5).to(rows.dtype)
        zeros = rows.new_zeros(len(head), rows.shape[1])
        edges = rows.index_select(0, inverse[: len(edge_relation)]) * self.edge_gains.index_select(
            0, edge_relation
        )
        neighbor_token = zeros.index_add(0, query_index, edges) * weight
        relation_set_token = (
            zeros.index_add(0, query_index, self.roles.index_select(0, edge_relation)) * weight
        )
        relation_sample = rows.index_select(0, inverse[len(edge_relation) :]).view(
            *relation_entities.shape, rows.shape[1]
        )
        relation_sample = (relation_sample * (relation_entities >= 0)[:, :, None]).sum(1) / max(
            relation_entities.shape[1], 1
        )
        name_token = zeros + self._project_names("head", name_embeddings, head)
        tokens = [
            self.asked.index_select(0, relation),
            name_token,
            relation_set_token,
            neighbor_token,
            relation_sample,
        ]
        encoded = self.output(self.bert(torch.stack(tokens, 1))[:, 0])
        # A residual connection, for answers that are similar to the head or its neighbors.
        residual = self._project_names("answer", name_embeddings, head) + 0.5 * neighbor_token
        return RetrieverOutput(
            0.3 * (encoded + self.direct_gains.index_select(0, relation) * residual), answers
        )

    def compute_entity_embeddings(self, inputs: RetrieverInputs) -> Tensor:
        """Return each entity's learned embedding plus its projected name embedding."""
        if (name_embeddings := inputs.names) is None or not self.name_maps:
            return self.table.weight
        embeddings = torch.empty_like(self.table.weight)
        for start in range(0, len(embeddings), ENTITY_BATCH_SIZE):
            batch = slice(start, start + ENTITY_BATCH_SIZE)
            embeddings[batch] = self.table.weight[batch] + self._project_names(
                "answer", name_embeddings, batch
            )
        return embeddings

    def _project_names(
        self, role: str, name_embeddings: DeviceTable | None, entities: Tensor | slice
    ) -> Tensor | float:
        if name_embeddings is None or not self.name_maps:
            return 0.0
        weight = self.table.weight
        table = name_embeddings.to_tensor(weight.device)
        rows = table[entities] if isinstance(entities, slice) else table.index_select(0, entities)
        return self.name_maps[role](rows.to(weight.dtype)).mul_(self.name_scale)
