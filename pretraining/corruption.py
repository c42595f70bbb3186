"""Inject realistic errors into a graph, given as an array of (head, relation, tail) ids.

Each corruption function takes the graph's `triples` and the (n, 3) `rows` to corrupt, and returns
(n, 3) triples, some of which may be true.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.random import Generator

from cabkgc_hf.graph.triples import is_triple_in


def _sample_matching_triples(
    triples: np.ndarray, rows: np.ndarray, key_columns: list[int], rng: Generator
) -> np.ndarray:
    """For each of `rows`, sample a triple that has the same values in `key_columns`."""
    keys, query_keys = (
        values[:, key_columns] @ [1, 2**32][: len(key_columns)] for values in (triples, rows)
    )
    order = np.argsort(keys, kind="stable")
    first, last = (np.searchsorted(keys[order], query_keys, side) for side in ("left", "right"))
    return triples[order[rng.integers(first, last.clip(min=first + 1)).clip(max=len(triples) - 1)]]


def _replace_random_endpoint(
    rows: np.ndarray, replacements: np.ndarray, rng: Generator
) -> np.ndarray:
    is_replaced = np.eye(3, dtype=bool)[2 * rng.integers(2, size=len(rows))]
    return np.where(is_replaced, replacements, rows)


def randomize_all_fields(triples: np.ndarray, rows: np.ndarray, rng: Generator) -> np.ndarray:
    """Draw the head, the relation and the tail uniformly at random."""
    entities, relations = np.unique(triples[:, ::2]), np.unique(triples[:, 1])
    return np.stack(
        [rng.choice(values, len(rows)) for values in (entities, relations, entities)], 1
    )


def randomize_one_field(triples: np.ndarray, rows: np.ndarray, rng: Generator) -> np.ndarray:
    """Replace the head, the relation or the tail with a uniformly random one."""
    is_replaced = np.eye(3, dtype=bool)[rng.integers(3, size=len(rows))]
    return np.where(is_replaced, randomize_all_fields(triples, rows, rng), rows)


def swap_endpoint(triples: np.ndarray, rows: np.ndarray, rng: Generator) -> np.ndarray:
    """Replace the head or the tail with that of another triple of the same relation."""
    return _replace_random_endpoint(rows, _sample_matching_triples(triples, rows, [1], rng), rng)


def resample_tail_uniformly(triples: np.ndarray, rows: np.ndarray, rng: Generator) -> np.ndarray:
    """Replace the tail with one of the relation's distinct tails, regardless of its frequency."""
    tails = triples[np.unique(triples[:, 1:], axis=0, return_index=True)[1]]
    return np.column_stack([rows[:, :2], _sample_matching_triples(tails, rows, [1], rng)[:, 2]])


def copy_similar_head_tail(triples: np.ndarray, rows: np.ndarray, rng: Generator) -> np.ndarray:
    """Replace the tail with that of another head that shares a (relation, tail) with this head."""
    similar = _sample_matching_triples(
        triples, _sample_matching_triples(triples, rows, [0], rng), [1, 2], rng
    )
    similar_head_triples = _sample_matching_triples(
        triples, np.column_stack([similar[:, 0], rows[:, 1:]]), [0, 1], rng
    )
    return np.column_stack(
        [
            rows[:, :2],
            np.where(
                similar_head_triples[:, 1] == rows[:, 1], similar_head_triples[:, 2], rows[:, 2]
            ),
        ]
    )


def reverse_triples(triples: np.ndarray, rows: np.ndarray, rng: Generator) -> np.ndarray:
    """Exchange the head and the tail."""
    return rows[:, ::-1]


CorruptionFunction = Callable[[np.ndarray, np.ndarray, Generator], np.ndarray]
DEFAULT_CORRUPTION_WEIGHTS: dict[CorruptionFunction, float] = {
    randomize_all_fields: 0.1,
    randomize_one_field: 0.17,
    swap_endpoint: 0.5,
    resample_tail_uniformly: 0.1,
    copy_similar_head_tail: 0.1,
    reverse_triples: 0.03,
}


def inject_errors(
    triples: np.ndarray,
    true_triples: np.ndarray,
    error_fraction: float,
    corruption_weights: Mapping[CorruptionFunction, float],
    replacement_fraction: float,
    rng: Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Corrupt a random sample of `triples`.

    Args:
        triples: The graph, of shape (n, 3).
        true_triples: Triples that must not be returned as errors.
        error_fraction: The errors' fraction of all returned triples.
        corruption_weights: The probability of each corruption function.
        replacement_fraction: The fraction of the errors whose source triple is removed.
        rng: The random number generator.

    Returns:
        The remaining triples, and the corrupted triples.
    """
    error_count = round(
        len(triples) * error_fraction / (1 - error_fraction + error_fraction * replacement_fraction)
    )
    source_indices = rng.integers(len(triples), size=4 * error_count)  # many results are true
    corruption_indices = rng.choice(
        len(corruption_weights), len(source_indices), p=list(corruption_weights.values())
    )
    errors = triples[source_indices]
    for index, corrupt in enumerate(corruption_weights):
        errors[corruption_indices == index] = corrupt(
            triples, errors[corruption_indices == index], rng
        )
    unique_indices = np.sort(np.unique(errors, axis=0, return_index=True)[1])
    error_indices = unique_indices[~is_triple_in(errors[unique_indices], true_triples)][
        :error_count
    ]
    replaced_indices = source_indices[error_indices][
        rng.random(len(error_indices)) < replacement_fraction
    ]
    return np.delete(triples, replaced_indices, 0), errors[error_indices]
