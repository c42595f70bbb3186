"""BERT, RoBERTa and DistilBERT layers that compute only what the output for `[CLS]` needs.

- `compute_first_token` runs a layer for the first token only, so that no weight matrix is applied
  to the other tokens.
- `encode_first_token` runs a whole model that way in its last layer, and packs the tokens so that
  no weight matrix is applied to padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TOKEN_COUNT_MULTIPLE = 16


class LayerModules(NamedTuple):
    """The modules of a Transformer layer, under names common to all architectures."""

    head_count: int
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_dropout: nn.Module
    # Maps the concatenated outputs of the attention heads and the layer's input to its output.
    compute_output: Callable[[Tensor, Tensor], Tensor]


def get_bert_modules(layer: Any) -> LayerModules:
    """Return the modules of a BERT or RoBERTa layer."""

    def compute_output(attention_output: Tensor, tokens: Tensor) -> Tensor:
        attended = layer.attention.output(attention_output, tokens)
        return layer.output(layer.intermediate(attended), attended)

    attention = layer.attention.self
    return LayerModules(
        attention.num_attention_heads,
        attention.query,
        attention.key,
        attention.value,
        attention.dropout,
        compute_output,
    )


def get_distilbert_modules(layer: Any) -> LayerModules:
    """Return the modules of a DistilBERT layer."""

    def compute_output(attention_output: Tensor, tokens: Tensor) -> Tensor:
        attended = layer.sa_layer_norm(layer.attention.out_lin(attention_output) + tokens)
        return layer.output_layer_norm(layer.ffn(attended) + attended)

    attention = layer.attention
    return LayerModules(
        attention.n_heads,
        attention.q_lin,
        attention.k_lin,
        attention.v_lin,
        attention.dropout,
        compute_output,
    )


def compute_first_token(
    layer: LayerModules, tokens: Tensor, is_padding: Tensor | None = None
) -> Tensor:
    """Compute a layer's output for the first token only.

    The single attention query is multiplied by the transposed key projection, and the tokens are
    pooled before the value projection, so no weight matrix is applied to the other tokens.

    Args:
        layer: The layer's modules.
        tokens: (texts, tokens, hidden_size).
        is_padding: (texts, tokens), or None if there is no padding.

    Returns:
        A tensor of shape (texts, 1, hidden_size).
    """
    head_shape = (layer.head_count, -1)
    query = layer.query(tokens[:, 0]).unflatten(1, head_shape)
    query = query * query.shape[2] ** -0.5
    # The key bias is omitted, since it adds the same constant to all logits of a head.
    projected_query = torch.einsum("bhs,hsw->bhw", query, layer.key.weight.unflatten(0, head_shape))
    logits = projected_query @ tokens.mT
    if is_padding is not None:
        logits = logits.masked_fill(is_padding[:, None], -torch.inf)
    weights = layer.attention_dropout(logits.softmax(2))
    attention_output = torch.einsum(
        "bhw,hsw->bhs", weights @ tokens, layer.value.weight.unflatten(0, head_shape)
    )
    attention_output = attention_output + weights.sum(2, keepdim=True) * layer.value.bias.unflatten(
        0, head_shape
    )
    return layer.compute_output(attention_output.flatten(1)[:, None], tokens[:, :1])


class FirstTokenLayer(nn.Module):
    """A BERT layer that outputs only the first token. It keeps the original parameter names."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.attention = layer.attention
        self.intermediate, self.output = layer.intermediate, layer.output

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (texts, tokens, hidden_size) to (texts, 1, hidden_size)."""
        return compute_first_token(get_bert_modules(self), tokens)


# Maps `model_type` to the path of the layer list and the function that gets a layer's modules.
SUPPORTED_ARCHITECTURES = {
    "bert": ("encoder.layer", get_bert_modules),
    "roberta": ("encoder.layer", get_bert_modules),
    "xlm-roberta": ("encoder.layer", get_bert_modules),
    "distilbert": ("transformer.layer", get_distilbert_modules),
}


class TokenPacker:
    """Converts between packed (tokens, hidden_size) and padded (texts, length, hidden_size)."""

    def __init__(self, attention_mask: Tensor) -> None:
        self.is_padding = attention_mask == 0
        # Some padding is kept, since oneDNN compiles a matrix product for each distinct shape.
        token_count = -(-int(attention_mask.sum()) // TOKEN_COUNT_MULTIPLE) * TOKEN_COUNT_MULTIPLE
        self.token_indices = self.is_padding.flatten().argsort(stable=True)[:token_count]

    def pack(self, padded: Tensor) -> Tensor:
        """Remove the padding from a (texts, length, ...) tensor and flatten it to (tokens, ...)."""
        return padded.flatten(0, 1).index_select(0, self.token_indices)

    def pad(self, packed: Tensor) -> Tensor:
        """Scatter (tokens, hidden_size) into a zero-filled (texts, length, hidden_size) tensor."""
        padded = packed.new_zeros(self.is_padding.numel(), packed.shape[1])
        return padded.index_copy_(0, self.token_indices, packed).unflatten(0, self.is_padding.shape)


def encode_first_token(transformer: Any, attention_mask: Tensor, **ids: Tensor) -> Tensor:
    """Compute `transformer`'s `last_hidden_state[:, :1]` for right-padded texts.

    Args:
        transformer: A model whose `model_type` is in `SUPPORTED_ARCHITECTURES`.
        attention_mask: (texts, length), 0 for padding.
        **ids: `input_ids` and optionally `token_type_ids`, each (texts, length).
    """
    packer = TokenPacker(attention_mask)
    # RoBERTa's position ids start after its padding index.
    first_position = getattr(transformer.embeddings, "padding_idx", -1) + 1
    tokens = transformer.embeddings(
        position_ids=packer.token_indices[None] % attention_mask.shape[1] + first_position,
        **{name: packer.pack(values)[None] for name, values in ids.items()},
    )[0]
    path, get_modules = SUPPORTED_ARCHITECTURES[transformer.config.model_type]
    *layers, last_layer = map(get_modules, transformer.get_submodule(path))
    for layer in layers:
        tokens = _compute_all_tokens(layer, tokens, packer)
    return compute_first_token(last_layer, packer.pad(tokens), packer.is_padding)


def _compute_all_tokens(layer: LayerModules, tokens: Tensor, packer: TokenPacker) -> Tensor:
    """Run one layer on packed tokens.

    Attention is computed explicitly: with dropout on a CPU, PyTorch's implementation is slower and
    always uses float32.
    """
    query, key, value = (
        packer.pad(projection(tokens)).unflatten(2, (layer.head_count, -1)).transpose(1, 2)
        for projection in (layer.query, layer.key, layer.value)
    )
    logits = (query * query.shape[3] ** -0.5) @ key.mT
    # Adding a bias is several times faster than `masked_fill` with a mask of this size.
    logits += torch.where(packer.is_padding, -torch.inf, 0).to(logits.dtype)[:, None, None]
    attention_output = layer.attention_dropout(logits.softmax(3)) @ value
    return layer.compute_output(packer.pack(attention_output.transpose(1, 2).flatten(2)), tokens)
