"""The pretrained weights that are bundled with the package.

They cover the pretrained reranker, its calibrator, direction fusion and the error detector. A model
reads them only when it is created. A saved model has its own copy, which upgrades do not change.
"""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

PRETRAINED_WEIGHTS_FILE = Path(__file__).parents[1] / "pretrained" / "weights.safetensors"


def load_pretrained_feature_names() -> list[str]:
    """Return the names of the input features of the pretrained reranker."""
    with safe_open(PRETRAINED_WEIGHTS_FILE, "pt") as file:
        return list(json.loads(file.metadata()["columns"]))


def load_pretrained_state(module_name: str) -> dict[str, Tensor]:
    """Return the bundled state dict of the module `module_name`."""
    prefix, weights = f"{module_name}.", load_file(PRETRAINED_WEIGHTS_FILE)
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in weights.items()
        if name.startswith(prefix)
    }


def update_pretrained_weights(feature_names: list[str], weights: dict[str, Tensor]) -> None:
    """Replace the bundled weights of the modules in `weights`, keeping those of other modules.

    Args:
        feature_names: The names of the input features of the pretrained reranker.
        weights: Tensors keyed by "module.parameter".
    """
    prefixes = tuple({name.partition(".")[0] + "." for name in weights})
    unchanged_weights = {
        name: tensor.clone()
        for name, tensor in load_file(PRETRAINED_WEIGHTS_FILE).items()
        if not name.startswith(prefixes)
    }
    save_file(
        unchanged_weights | weights, PRETRAINED_WEIGHTS_FILE, {"columns": json.dumps(feature_names)}
    )
    # safetensors writes through a file that only its owner may read.
    PRETRAINED_WEIGHTS_FILE.chmod(0o644)
