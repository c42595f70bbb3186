"""The paper's model: a pretrained Transformer and a linear output layer over all entities."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from cabkgc_hf.features.text.pretrained import load_encoder
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.retrievers.base import (
    EntityEmbedding,
    Retriever,
    RetrieverInputs,
    RetrieverOutput,
)
from cabkgc_hf.runtime.cpu_backend.bert import SUPPORTED_ARCHITECTURES, encode_first_token

PAPER_HIDDEN_SIZE = 768


def compute_width_multiplier(hidden_size: int) -> float:
    """Return BERT-base's hidden size divided by `hidden_size`, but at least 1."""
    return max(PAPER_HIDDEN_SIZE / hidden_size, 1)


class TextEncoder(Retriever):
    """Encodes a query's tokenized context, and scores entities with a linear output layer."""

    name, is_transductive = "text", True

    @staticmethod
    def is_default(config: CabKgcConfig) -> bool:
        return config.encoder_config is not None

    def __init__(self, config: CabKgcConfig) -> None:
        super().__init__()
        # `from_pretrained` builds on the meta device and then loads the checkpoint's weights.
        if config.pretrained_encoder and not torch.empty(0).is_meta:
            self.transformer = load_encoder(
                config.pretrained_encoder,
                config=config.encoder_config,
                dtype=torch.float32,
                use_kernels=False,
            ).train()
        else:
            self.transformer = AutoModel.from_config(config.encoder_config, trust_remote_code=False)
        self.has_token_types = getattr(config.encoder_config, "type_vocab_size", 0) > 1
        # The output layer has one row per entity, with the bias in the last column. Its weights are
        # scaled by `gain`, which under Adam multiplies their learning rate: with a small hidden
        # size, the layer would otherwise need many epochs to change a logit.
        hidden_size = config.encoder_config.hidden_size
        self.gain = compute_width_multiplier(hidden_size)
        self.table = EntityEmbedding(config.num_entities, hidden_size + 1, 0.02 / self.gain)

    def forward(self, inputs: RetrieverInputs, entities: Tensor | None) -> RetrieverOutput:
        embeddings = self.table.weight if entities is None else self.table(entities)[0]
        return RetrieverOutput(
            functional.pad(self._encode_queries(inputs), (0, 1), value=1.0) * self.gain, embeddings
        )

    def _encode_queries(self, inputs: RetrieverInputs) -> Tensor:
        field_names = ["input_ids", "attention_mask", *["token_type_ids"] * self.has_token_types]
        model_inputs = {name: getattr(inputs, name) for name in field_names}
        if inputs.head.is_cpu and self.transformer.config.model_type in SUPPORTED_ARCHITECTURES:
            first_hidden_state = encode_first_token(self.transformer, **model_inputs)
            pooler = getattr(self.transformer, "pooler", None)
            return pooler(first_hidden_state) if pooler else first_hidden_state[:, 0]
        output = self.transformer(**model_inputs)
        return output.get("pooler_output", output.last_hidden_state[:, 0])
