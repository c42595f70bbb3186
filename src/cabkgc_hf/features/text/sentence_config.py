"""Read the configuration of a sentence-transformers model: prompt, pooling and later layers."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.features.text.pretrained import fetch_file

Layer = Callable[[Tensor], Tensor]


def _pool_weighted_mean(tokens: Tensor, skipped_count: int) -> Tensor:
    positions = torch.arange(skipped_count + 1, skipped_count + 1 + tokens.shape[1]).to(tokens)
    return positions @ tokens / positions.sum()


# For each pooling mode: a function of the (texts, tokens, hidden size) states and the number of
# skipped prompt tokens, and its flag in configs that predate `pooling_mode`. If several flags are
# set, their outputs are concatenated in this order.
POOLING_MODES: dict[str, tuple[Callable[[Tensor, int], Tensor], str]] = {
    "cls": (lambda tokens, _: tokens[:, 0], "cls_token"),
    "max": (lambda tokens, _: tokens.amax(1), "max_tokens"),
    "mean": (lambda tokens, _: tokens.mean(1), "mean_tokens"),
    "mean_sqrt_len_tokens": (
        lambda tokens, _: tokens.sum(1) / tokens.shape[1] ** 0.5,
        "mean_sqrt_len_tokens",
    ),
    "weightedmean": (_pool_weighted_mean, "weightedmean_tokens"),
    "lasttoken": (lambda tokens, _: tokens[:, -1], "lasttoken"),
}
ACTIVATIONS = {
    f"{activation_class.__module__}.{activation_class.__name__}": activation_class()
    for activation_class in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
# Settings for which only these values are supported. An empty value counts as unset.
SUPPORTED_SETTINGS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_input_name": "sentence_embedding",
    "use_residual": False,
    **dict.fromkeys(("processing_kwargs", "model_args", "config_args", "tokenizer_args")),
    **dict.fromkeys(("model_kwargs", "config_kwargs", "processor_kwargs")),
}


@dataclass(frozen=True)
class SentenceConfig:
    """How a model turns token states into a sentence embedding.

    The defaults describe a plain Transformers model without sentence-transformers files.

    Attributes:
        prompt: The prefix of every text.
        include_prompt: Whether the prompt's tokens are pooled too.
        lower_case: Whether texts are lowercased before tokenization.
        max_tokens: The maximum sequence length, if declared.
        pooling_modes: Keys of `POOLING_MODES`, whose outputs are concatenated.
        layers: The Dense and Normalize layers that follow the pooling.
        truncate_dim: The number of leading dimensions to keep, or None for all.
    """

    prompt: str = ""
    include_prompt: bool = True
    lower_case: bool = False
    max_tokens: int | None = None
    pooling_modes: list[str] = field(default_factory=lambda: ["mean"])
    layers: list[Layer] = field(default_factory=list)
    truncate_dim: int | None = None

    def compute_embeddings(self, tokens: Tensor, prompt_length: int) -> Tensor:
        """Map unpadded (texts, tokens, hidden size) states to (texts, dim) CPU embeddings."""
        skipped_count = 0 if self.include_prompt else min(prompt_length, tokens.shape[1] - 1)
        pooled = [
            POOLING_MODES[mode][0](tokens[:, skipped_count:], skipped_count)
            for mode in self.pooling_modes
        ]
        vectors = torch.cat(pooled, 1).cpu()
        for layer in self.layers:
            vectors = layer(vectors)
        return vectors[:, : self.truncate_dim]


@dataclass(frozen=True)
class _ModelFiles:
    """The files of one revision of a model, on the Hub or in a local directory."""

    name: str
    revision: str | None

    def fetch_path(self, directory: str, filename: str) -> Path | None:
        """Return the local path of a file, or None if the model has no such file."""
        return fetch_file(
            self.name, str(PurePosixPath(directory, filename)), revision=self.revision
        )

    def read_settings(
        self, directory: str, filename: str = "config.json", required: bool = True
    ) -> Any:
        """Read a JSON file and check it against `SUPPORTED_SETTINGS`."""
        path = self.fetch_path(directory, filename)
        if required and not path:
            raise self.create_error(f"lacks its {PurePosixPath(directory, filename)}")
        settings = json.loads(path.read_bytes()) if path else {}
        for key, supported_value in SUPPORTED_SETTINGS.items():
            if key in settings and settings[key] and settings[key] != supported_value:
                raise self.create_error(f"sets {key} to {settings[key]!r} in its {filename}")
        return settings

    def create_error(self, reason: str) -> CabKgcError:
        """Create the error that rejects this encoder for `reason`."""
        return CabKgcError(
            f"The name encoder {self.name!r} cannot be used, as it {reason}. Choose one made of a "
            "Transformer, a Pooling, and any plain Dense and Normalize layers, in safetensors."
        )


def read_sentence_config(name: str, revision: str | None) -> SentenceConfig:
    """Read the configuration that `SentenceTransformer(name).encode` would apply.

    Only JSON and safetensors files are read.
    """
    files = _ModelFiles(name, revision)
    modules = files.read_settings("", "modules.json", required=False)
    if not modules:
        return SentenceConfig()
    try:
        return _parse_modules(files, modules)
    except (AttributeError, KeyError, TypeError) as error:
        raise files.create_error(f"declares its layers in an unknown form ({error!r})") from error


def _parse_modules(files: _ModelFiles, modules: list[dict[str, str]]) -> SentenceConfig:
    module_types = [_get_module_type(module["type"]) for module in modules]
    if module_types[:2] != ["Transformer", "Pooling"] or set(module_types[2:]) - {
        "Dense",
        "Normalize",
    }:
        raise files.create_error(f"is made of {', '.join(module_types)}")
    directories = [module["path"] for module in modules]
    if directories[0]:
        raise files.create_error(f"keeps its Transformer in the subfolder {directories[0]}")
    model_settings = files.read_settings("", "config_sentence_transformers.json", required=False)
    transformer_settings = files.read_settings("", "sentence_bert_config.json", required=False)
    pooling_settings = files.read_settings(directories[1])
    prompt_name = model_settings.get("default_prompt_name")
    return SentenceConfig(
        prompt=(model_settings["prompts"][prompt_name] or "") if prompt_name else "",
        include_prompt=pooling_settings.get("include_prompt", True),
        lower_case=transformer_settings.get("do_lower_case", False),
        max_tokens=transformer_settings.get("max_seq_length"),
        pooling_modes=_parse_pooling_modes(files, pooling_settings),
        layers=[
            _load_dense_layer(files, directory) if module_type == "Dense" else functional.normalize
            for module_type, directory in zip(module_types[2:], directories[2:], strict=True)
        ],
        truncate_dim=model_settings.get("truncate_dim"),
    )


def _get_module_type(class_path: str) -> str:
    """Return the class name of a sentence-transformers module, or any other class's full path.

    The library moves its classes between versions, so their module paths are ignored.
    """
    is_standard = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_standard else class_path


def _parse_pooling_modes(files: _ModelFiles, settings: dict[str, Any]) -> list[str]:
    flagged_modes = [
        mode
        for mode, (_, legacy_flag) in POOLING_MODES.items()
        if settings.get(f"pooling_mode_{legacy_flag}")
    ]
    declared = settings.get("pooling_mode") or flagged_modes or "mean"
    modes = [declared] if isinstance(declared, str) else declared
    if set(modes) - POOLING_MODES.keys():
        raise files.create_error(f"pools by {declared!r}")
    return modes


def _load_dense_layer(files: _ModelFiles, directory: str) -> Layer:
    settings = files.read_settings(directory)
    declared = settings.get("activation_function")
    activation = ACTIVATIONS.get(declared) if declared else nn.Tanh()
    if activation is None:
        raise files.create_error(f"has the activation {declared!r} in {directory}")
    if (output := settings.get("module_output_name")) not in (None, "sentence_embedding"):
        raise files.create_error(f"sends the output of {directory} to {output!r}")
    path = files.fetch_path(directory, "model.safetensors")
    if not path:
        raise files.create_error(f"has no {directory}/model.safetensors (a pickle could run code)")
    weights = {key: tensor.float() for key, tensor in load_file(path).items()}
    weight, bias = weights["linear.weight"], weights.get("linear.bias")
    return lambda vectors: activation(functional.linear(vectors, weight, bias))
