"""The ComplEx retriever, which learns an embedding for each entity."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.retrievers.base import (
    EntityEmbedding,
    Retriever,
    RetrieverInputs,
    RetrieverOutput,
)


class ComplEx(Retriever):
    """ComplEx with N3 regularization.

    An embedding stores its real parts followed by its imaginary parts. See Trouillon et al. (2016),
    "Complex Embeddings for Simple Link Prediction", and Lacroix et al. (2018), "Canonical Tensor
    Decomposition for Knowledge Base Completion".
    """

    name, is_transductive, candidate_weight = "product", True, 3
    uses_contexts = False
    # A product of zero embeddings would have no gradient.
    relation_rows: ClassVar = {"relations": "noise"}

    @staticmethod
    def is_default(config: CabKgcConfig) -> bool:
        """Return True for the default recipe with a positive `product_width`."""
        return config.encoder_config is None and config.product_width > 0

    def __init__(self, config: CabKgcConfig) -> None:
        super().__init__()
        self.embedding_scale = config.complex_embedding_scale
        self.n3_weight = config.n3_weight * self.embedding_scale**3
        embedding_dim, init_std = config.product_width, 1e-3 / self.embedding_scale
        self.table = EntityEmbedding(
            config.num_entities, embedding_dim, init_std, new_row_init="noise"
        )
        self.relations = nn.Parameter(torch.randn(config.num_relations, embedding_dim) * init_std)

    def forward(self, inputs: RetrieverInputs, entities: Tensor | None) -> RetrieverOutput:
        """Embed each query as the complex product of its head and relation embeddings."""
        head, entity_embeddings = self.table(inputs.head, entities)
        relation = self.relations.index_select(0, inputs.relation)
        (a, b), (c, d) = head.chunk(2, 1), (relation * self.embedding_scale**3).chunk(2, 1)
        queries = torch.cat([a * c - b * d, a * d + b * c], 1)
        if not self.training:
            return RetrieverOutput(queries, entity_embeddings)
        return RetrieverOutput(
            queries,
            entity_embeddings,
            self.compute_answer_penalty(head) + self.compute_answer_penalty(relation),
        )

    def compute_answer_penalty(self, embeddings: Tensor) -> Tensor:
        """Return the weighted N3 penalty of each row of `embeddings`."""
        return self.n3_weight * _N3Norm.apply(embeddings)


class _N3Norm(torch.autograd.Function):
    """Each row's sum of |z|^3. Autograd's gradient is NaN at 0 and three times as expensive."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, embeddings: Tensor) -> Tensor:
        real, imaginary = embeddings.chunk(2, 1)
        squared_modulus = torch.addcmul(real * real, imaginary, imaginary)
        modulus = squared_modulus.sqrt()
        ctx.save_for_backward(embeddings, modulus)
        return squared_modulus.mul_(modulus).sum(1)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *gradients: Tensor) -> Tensor:
        embeddings, modulus = ctx.saved_tensors  # type: ignore[attr-defined]
        scale = modulus * (3 * gradients[0][:, None])
        return (embeddings.unflatten(1, (2, -1)) * scale[:, None]).flatten(1)
