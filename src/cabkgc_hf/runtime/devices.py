"""Device capabilities, autocast, and constant tables that are cached on the model's device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions, without which float32 is faster."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


def has_fast_bfloat16() -> bool:
    """Return whether the GPU, or the CPU if there is no GPU, supports bfloat16 natively."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bfloat16()


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that disables autocast on `device`, since scores would tie in bfloat16.

    Entering `torch.autocast` is slow, so it is skipped if autocast is already off.
    """
    is_enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()


class DeviceTable:
    """A constant table that is passed in every batch, but copied to a device only once.

    It is not a tensor, so neither the Trainer nor a data loader moves, pins or splits it.

    Args:
        factory: Builds the table, on first access.
    """

    def __init__(self, factory: Callable[[], np.ndarray]) -> None:
        self._factory = factory
        self._copy: Tensor | None = None

    @cached_property
    def _values(self) -> Tensor:
        with torch.inference_mode(False):  # training may use it later
            return torch.from_numpy(self._factory())

    def to_tensor(self, device: torch.device) -> Tensor:
        """Return the table as a tensor on `device`."""
        if device.type == "cpu":
            return self._values
        device_copy = self._copy
        if device_copy is None or device_copy.device != device:
            with torch.inference_mode(False):
                self._copy = device_copy = self._values.to(device)
        return device_copy

    def __getstate__(self) -> dict[str, Tensor | None]:
        """Pickle the CPU tensor only, which data loader workers pass through shared memory."""
        return {"_values": self._values, "_copy": None}
