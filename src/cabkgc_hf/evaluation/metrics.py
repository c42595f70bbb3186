"""Standard evaluation metrics.

- Ranking metrics (MRR, MR, Hits@k) count every test triple once.
- Retrieval metrics (reciprocal rank, MAP, precision@k) count every query once, regardless of its
  number of correct answers.
- Pair metrics (AUROC, average precision) measure how well one threshold over all (query, answer)
  pairs separates the true pairs from the rest.
"""

from collections.abc import Iterable
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from cabkgc_hf.errors import CabKgcError

DIRECTIONS = ("tail", "head", "both")
BOOTSTRAP_RESAMPLE_COUNT = 1000


def compute_ranking_metrics(ranks: ArrayLike, hits: Iterable[int] = (1, 3, 10)) -> dict[str, float]:
    """Compute `mrr`, `mr`, `hits@k` for each k in `hits`, and `count`.

    Ranks start at 1. Tied ranks may be fractional, and 1.5 is not a hit at 1.
    """
    values = validate_ranks(ranks)
    return {
        "mrr": float(np.mean(1 / values)),
        "mr": float(np.mean(values)),
        **{f"hits@{k}": float(np.mean(values <= k)) for k in validate_cutoffs(hits)},
        "count": len(values),
    }


def compute_mrr_interval(ranks: np.ndarray) -> list[float]:
    """Compute the 95% percentile bootstrap interval of the MRR.

    `ranks` has shape (triples, directions), with NaN where a direction was not queried. A triple's
    queries are resampled together, since their ranks are not independent.
    """
    has_query = ~np.isnan(ranks)
    sums, counts = np.nansum(1 / ranks, 1)[has_query.any(1)], has_query.sum(1)[has_query.any(1)]
    # Ranks repeat often, so sampling a count per distinct outcome is faster than sampling triples.
    outcomes, frequencies = np.unique(
        np.stack([sums.round(3), counts], 1), axis=0, return_counts=True
    )
    resampled = (
        np.random.default_rng(0).multinomial(
            len(sums), frequencies / len(sums), BOOTSTRAP_RESAMPLE_COUNT
        )
        @ outcomes
    )
    rounding_error = (sums.sum() - sums.round(3).sum()) / counts.sum()
    return (
        np.quantile(resampled[:, 0] / resampled[:, 1], [0.025, 0.975]) + rounding_error
    ).tolist()


def validate_ranks(ranks: ArrayLike) -> np.ndarray:
    """Return `ranks` as a 1-D float64 array, or raise an error that names the first invalid one."""
    try:
        values = np.asarray(ranks, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise CabKgcError(f"The ranks must be a flat list of numbers: {error}") from error
    if values.ndim != 1:
        raise CabKgcError(
            f"The ranks have the shape {values.shape}. Give a flat list, one per right answer."
        )
    if not len(values):
        raise CabKgcError("There are no ranks to score. Give at least one.")
    invalid_indices = np.flatnonzero(~np.isfinite(values) | (values < 1))
    if len(invalid_indices):
        raise CabKgcError(
            f"The rank at position {invalid_indices[0]} is {values[invalid_indices[0]]:g}. "
            "Ranks are finite and start at 1; add 1 to positions that start at 0."
        )
    return values


def validate_cutoffs(cutoffs: Iterable[int] | int) -> list[int]:
    """Return the k of each `hits@k` or `precision@k`, which must be a positive integer."""
    values = list(cutoffs) if isinstance(cutoffs, Iterable) else [cutoffs]
    for k in values:
        if isinstance(k, bool) or not isinstance(k, Real) or k < 1 or k % 1 != 0:
            raise CabKgcError(
                f"The cutoff {k!r} is not a positive integer. Give cutoffs such as (1, 3, 10)."
            )
    return [int(k) for k in values]


def compute_query_metrics(
    queries: ArrayLike, ranks: ArrayLike, cutoffs: Iterable[int] = (1, 3, 10)
) -> dict[str, float]:
    """Compute `reciprocal_rank`, `map`, `precision@k` for each cutoff, and the query `count`.

    `queries[i]` labels the query of correct answer i, and `ranks[i]` is that answer's rank with the
    query's other correct answers filtered out. Reinserting them moves the j-th best answer to
    position `rank + j - 1`, so the ranks 5 and 6 become the positions 5 and 7.
    """
    values = validate_ranks(ranks)
    labels = np.asarray(queries)
    if labels.shape != values.shape:
        raise CabKgcError(
            f"There are {len(values)} ranks, but the queries have the shape {labels.shape}. "
            "Give one query label for each rank."
        )
    order = np.lexsort((values, labels))
    _, starts, query_indices, answer_counts = np.unique(
        labels[order], return_index=True, return_inverse=True, return_counts=True
    )
    preceding_counts = np.arange(len(values)) - starts[query_indices]
    positions = values[order] + preceding_counts
    average_precision = (
        np.bincount(query_indices, (preceding_counts + 1) / positions) / answer_counts
    )
    return {
        "reciprocal_rank": float(np.mean(1 / positions[starts])),
        "map": float(np.mean(average_precision)),
        **{
            f"precision@{k}": int(np.count_nonzero(positions <= k)) / (k * len(starts))
            for k in validate_cutoffs(cutoffs)
        },
        "count": len(starts),
    }


def compute_pair_metrics(scores: np.ndarray, is_true: np.ndarray) -> dict[str, float]:
    """Compute AUROC and average precision as scikit-learn does. `is_true` needs both classes."""
    # Equal scores share one threshold.
    threshold_indices = np.unique(-scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(threshold_indices, mask) for mask in (is_true, ~is_true))
    true_positives, false_positives = positives.cumsum(), negatives.cumsum()
    return {
        "auroc": float(
            negatives
            @ (true_positives - positives / 2)
            / (true_positives[-1] * false_positives[-1])
        ),
        "average_precision": float(
            positives @ (true_positives / (true_positives + false_positives)) / true_positives[-1]
        ),
    }
