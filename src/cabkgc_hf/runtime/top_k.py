"""Top-k selection. Ties go to the lower id, so the result does not depend on batching."""

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.runtime.kernels import inline, kernel, unsigned_index
from cabkgc_hf.runtime.parallel import compute_slice_size, map_slices

# Each insertion costs O(k), so for a larger k the whole row is sorted instead.
MAX_INSERTION_SORT_LENGTH = 256
SCAN_BLOCK_SIZE = 64
SCORES_PER_SLICE = 2**15, 2**21  # min and max per thread job


@inline
def insert_top_k(ids: np.ndarray, scores: np.ndarray, item_id: int, score: float) -> None:
    """Insert an item into a top-k list, in place, if it outranks the last entry.

    Args:
        ids: (k,), the ids in the list, with -1 in empty slots.
        scores: (k,), their scores in descending order.
        item_id: The id to insert.
        score: Its score.
    """
    position = len(ids) - 1
    if score > scores[position] or (score == scores[position] and item_id < ids[position]):
        while position > 0:
            previous = unsigned_index(position - 1)
            if score < scores[previous] or (score == scores[previous] and item_id > ids[previous]):
                break
            ids[unsigned_index(position)] = ids[previous]
            scores[unsigned_index(position)] = scores[previous]
            position -= 1
        ids[position], scores[position] = item_id, score


@kernel
def _select_top_k_kernel(scores: np.ndarray, top_indices: np.ndarray) -> None:
    top_scores = np.empty(top_indices.shape[1], np.float32)
    for i in range(len(scores)):
        row, ids, threshold = scores[i], top_indices[i], np.float32(-np.inf)
        top_scores[:] = threshold
        for start in range(0, len(row), SCAN_BLOCK_SIZE):
            stop, above_threshold = min(start + SCAN_BLOCK_SIZE, len(row)), 0
            for column in range(start, stop):  # vectorized; the count is 0 for most blocks
                above_threshold += row[unsigned_index(column)] > threshold
            for column in range(start, stop if above_threshold else start):
                if row[unsigned_index(column)] > threshold:
                    insert_top_k(ids, top_scores, column, row[unsigned_index(column)])
                    threshold = top_scores[-1]


def select_top_k(scores: np.ndarray | Tensor, k: int) -> np.ndarray:
    """Return the column indices of the `k` highest scores in each row, in descending score order.

    Args:
        scores: (rows, columns). A score of -inf is never selected. A tensor stays on its device.
        k: The maximum number of indices per row.

    Returns:
        (rows, min(k, columns)), padded with -1.
    """
    k = min(k, scores.shape[1])
    if k > MAX_INSERTION_SORT_LENGTH or (isinstance(scores, Tensor) and not scores.is_cpu):
        # `torch.topk` would break ties arbitrarily.
        values, indices = torch.as_tensor(scores).sort(dim=1, descending=True, stable=True)
        return indices[:, :k].where(values[:, :k] > -torch.inf, -1).cpu().numpy()
    array, top_indices = np.asarray(scores), np.full((len(scores), k), -1)
    rows_per_slice = compute_slice_size(
        len(array), *(size // array.shape[1] + 1 for size in SCORES_PER_SLICE)
    )
    map_slices(
        lambda rows: _select_top_k_kernel(array[rows], top_indices[rows]),
        len(array),
        rows_per_slice,
    )
    return top_indices


def gather_scores(scores: Tensor, columns: np.ndarray) -> np.ndarray:
    """Return the (rows, k) `scores` at the `columns` from `select_top_k`, with -inf for padding."""
    indices = torch.from_numpy(np.maximum(columns, 0)).to(scores.device)
    return np.where(columns >= 0, scores.gather(1, indices).cpu().numpy(), np.float32(-np.inf))
