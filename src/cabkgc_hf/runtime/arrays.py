"""Validation and hashing of saved arrays, which kernels read without bounds checks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

Arrays = dict[str, np.ndarray]


def check_array(
    name: str,
    array: np.ndarray,
    dtype: Any,
    shape: tuple[int | None, ...],
    low: float = -np.inf,
    high: float = np.inf,
) -> tuple[int, ...]:
    """Validate the dtype, shape and value range of `array`, and return its shape.

    Args:
        name: The name of the array in error messages.
        array: The array to validate.
        dtype: The expected dtype.
        shape: The expected shape, where None matches any length.
        low: The inclusive lower bound on the values.
        high: The exclusive upper bound on the values.

    Raises:
        ValueError: If any check fails.
    """
    lengths = zip(array.shape, shape, strict=False)
    shape_matches = array.ndim == len(shape) and all(
        expected in (None, actual) for actual, expected in lengths
    )
    require(array.dtype == dtype and shape_matches, f"{name} has the wrong shape or type")
    is_bounded = array.dtype == np.float32 or np.isfinite([low, high]).any()
    if array.size and is_bounded:  # a NaN fails too
        require(low <= array.min() and array.max() < high, f"{name} has a value out of range")
    return array.shape


def require(condition: Any, message: str) -> None:
    """Raise a ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with each key changed to "prefix.key"."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose keys have `prefix`, with it removed. This inverts `add_prefix`."""
    key_prefix = f"{prefix}."
    return {
        name.removeprefix(key_prefix): array
        for name, array in arrays.items()
        if name.startswith(key_prefix)
    }


def compute_fingerprint(items: Iterable[np.ndarray | str]) -> int:
    """Hash `items` to 53 bits, at several GB/s, to detect files from different training runs."""
    digest = xxhash.xxh3_64()
    for item in items:
        data = item.encode() if isinstance(item, str) else np.ravel(item).view(np.uint8).data
        digest.update(xxhash.xxh3_64_digest(data))
    return digest.intdigest() >> 11  # JavaScript, which shows configs on the Hub, keeps 53 bits
