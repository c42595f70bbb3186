"""Matrix products with a large weight matrix, such as the table of entity embeddings."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cabkgc_hf.runtime.cpu_backend.threads import get_available_threads, run_parallel
from cabkgc_hf.runtime.kernels import (
    CACHE_LINE_BYTES,
    inline,
    prefetch,
    reduction_kernel,
    unsigned_index,
)

MAX_STREAMED_ROWS = 20  # with more input rows, a BLAS library's packed layout is faster
MIN_STREAMED_WEIGHTS, MAX_WEIGHTS_PER_JOB = 2**19, 2**22
PREFETCH_DISTANCE_ROWS = 8
MIN_ONEDNN_MULTIPLICATIONS = 2**24  # below this, oneDNN's setup costs more than it saves


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute `functional.linear(inputs, weight)`, faster for float32 inference on a CPU.

    Args:
        inputs: (rows, dimension).
        weight: (outputs, dimension).

    Returns:
        (rows, outputs).
    """
    is_cpu_float32 = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    needs_gradient = torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad)
    if not is_cpu_float32 or needs_gradient or torch.is_autocast_enabled("cpu"):
        return functional.linear(inputs, weight)
    if len(inputs) <= MAX_STREAMED_ROWS and weight.numel() >= MIN_STREAMED_WEIGHTS:
        rows, table = (tensor.detach().contiguous().numpy() for tensor in (inputs, weight))
        out = np.empty((len(rows), len(table)), np.float32)
        weights_per_job = min(
            max(table.size // get_available_threads(), MIN_STREAMED_WEIGHTS), MAX_WEIGHTS_PER_JOB
        )
        slice_size = weights_per_job // table.shape[1] + 1
        run_parallel(
            [
                partial(_multiply_streaming, rows, table[start : start + slice_size], out, start)
                for start in range(0, len(table), slice_size)
            ]
        )
        return torch.from_numpy(out)
    if (
        len(inputs) * weight.numel() >= MIN_ONEDNN_MULTIPLICATIONS
        and torch.backends.mkldnn.is_available()
    ):
        # This layout selects oneDNN. The default, MKL, is up to twice as slow on AMD processors.
        return functional.linear(inputs.to_mkldnn(), weight.contiguous()).to_dense()
    return functional.linear(inputs, weight)


@reduction_kernel
def _multiply_streaming(rows: np.ndarray, table: np.ndarray, out: np.ndarray, start: int) -> None:
    """Write `rows @ table.T` to the columns of `out` from `start`, reading `table` only once.

    BLAS libraries would first copy `table` into a packed layout.
    """
    dimension, last_row = table.shape[1], len(rows) - 1
    for table_row in range(0, len(table), 2):
        for k in range(0, 2 * dimension, CACHE_LINE_BYTES // table.itemsize):
            prefetch(table, (table_row + PREFETCH_DISTANCE_ROWS) * dimension + k)
        pair = unsigned_index(table_row), unsigned_index(min(table_row + 1, len(table) - 1))
        if last_row == 0:
            for row in pair:
                total = np.float32(0)
                for k in range(dimension):
                    total += table[row, k] * rows[0, k]
                out[0, unsigned_index(start + row)] = total
            continue
        for first_row in range(0, len(rows), 5):
            block = (
                unsigned_index(first_row),
                unsigned_index(min(first_row + 1, last_row)),
                unsigned_index(min(first_row + 2, last_row)),
                unsigned_index(min(first_row + 3, last_row)),
                unsigned_index(min(first_row + 4, last_row)),
            )
            products = _compute_dot_products(table, pair, rows, block)
            for i in range(2):
                for j in range(5):
                    out[block[j], unsigned_index(start + pair[i])] = products[i][j]


@inline
def _compute_dot_products(
    left: np.ndarray, pair: tuple[int, ...], right: np.ndarray, block: tuple[int, ...]
) -> tuple[tuple[Any, ...], ...]:
    """Compute a 2 x 5 block of dot products, whose ten accumulators fill the CPU's registers.

    Call it from a `reduction_kernel`, so that it is vectorized.

    Args:
        left: (rows, dimension).
        pair: Two row indices into `left`.
        right: (rows, dimension).
        block: Five row indices into `right`.

    Returns:
        Nested tuples in which `[i][j]` is `left[pair[i]] @ right[block[j]]`.
    """
    a0 = a1 = a2 = a3 = a4 = b0 = b1 = b2 = b3 = b4 = np.float32(0)
    for k in range(left.shape[1]):
        a, b = left[pair[0], k], left[pair[1], k]
        r0, r1, r2 = right[block[0], k], right[block[1], k], right[block[2], k]
        r3, r4 = right[block[3], k], right[block[4], k]
        a0, a1, a2, a3, a4 = a0 + a * r0, a1 + a * r1, a2 + a * r2, a3 + a * r3, a4 + a * r4
        b0, b1, b2, b3, b4 = b0 + b * r0, b1 + b * r1, b2 + b * r2, b3 + b * r3, b4 + b * r4
    return (a0, a1, a2, a3, a4), (b0, b1, b2, b3, b4)


class Linear(nn.Linear):
    """An `nn.Linear` that uses the faster `linear` when gradients are disabled."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return super().forward(input)
        return linear(input, self.weight).add_(self.bias)
