"""Operations on directed relations and on (n, 3) integer arrays of (head, relation, tail) triples.

Directed relation 2k is the relation with vocabulary index k, and 2k + 1 is its inverse. Thus
`r ^ 1` inverts a relation, and a head query is a tail query on the inverse relation. No other
package does this arithmetic. The relation conversions accept a scalar or an array, both in Python
and in a Numba kernel.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from cabkgc_hf.runtime.kernels import inline, kernel

_jitable = register_jitable(inline="always")


EncodedTriple = tuple[int, int, int]


@_jitable
def to_directed_relation(relation_index: Any) -> Any:
    """Return the forward directed relation, which triples store, for a vocabulary index."""
    return 2 * relation_index


@_jitable
def to_relation_index(relation: Any) -> Any:
    """Return the vocabulary index of a directed relation."""
    return relation >> 1


@_jitable
def invert_relation(relation: Any) -> Any:
    """Return the inverse of a directed relation."""
    return relation ^ 1


@_jitable
def to_forward_relation(relation: Any) -> Any:
    """Return the forward direction of a directed relation."""
    return relation & ~1


@_jitable
def is_inverse(relation: Any) -> Any:
    """Return whether a directed relation is an inverse relation."""
    return relation & 1 == 1


def get_query_side(relation: int) -> str:
    """Return the slot, "head" or "tail", that is given in a query with this directed relation."""
    return "tail" if is_inverse(relation) else "head"


def create_empty_triples() -> np.ndarray:
    """Return an int32 array of shape (0, 3)."""
    return np.empty((0, 3), np.int32)


def invert_triples(triples: np.ndarray) -> np.ndarray:
    """Return (tail, inverse relation, head) for each triple."""
    return triples[:, ::-1] ^ np.array([0, 1, 0], triples.dtype)


def canonicalize_triples(triples: np.ndarray) -> np.ndarray:
    """Invert the triples that have an inverse relation, since a graph stores forward ones only."""
    return np.where(triples[:, 1:2] & 1, invert_triples(triples), triples)


def append_inverses(triples: np.ndarray) -> np.ndarray:
    """Return the triples followed by their inverses, with shape (2 * n, 3)."""
    return np.concatenate([triples, invert_triples(triples)])


def build_answer_triples(queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
    """Combine each query with its row of `entities`, (queries, n), into (queries, n, 3) triples."""
    triples = np.empty((*entities.shape, 3), np.int64)
    triples[:, :, :2], triples[:, :, 2] = queries[:, None, :2], entities
    return triples


def compute_pair_keys(triples: np.ndarray) -> np.ndarray:
    """Return an int64 key for the unordered entity pair of each triple."""
    endpoints = triples[:, [0, 2]].astype(np.int64)
    return endpoints.min(1) << 32 | endpoints.max(1)


def hash_triples(triples: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each triple. The hashes also define a fixed pseudorandom order."""
    return _hash_triples(np.ascontiguousarray(triples, np.int32))


@kernel
def _hash_triples(triples: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(triples), np.uint64)
    for i in range(len(triples)):
        hashes[i] = hash_triple(triples[i, 0], triples[i, 1], triples[i, 2])
    return hashes


@inline
def hash_triple(head: int, relation: int, tail: int) -> np.uint64:
    """Return the 64-bit hash of one triple."""
    key = np.uint64(0)
    for component in (np.int64(head), np.int64(relation), np.int64(tail)):
        key = (key ^ np.uint64(component)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
        key = (key ^ key >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
        key ^= key >> np.uint64(32)
    return key


def is_in(keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Compute `np.isin` with a single sort, which is many times faster for large key values."""
    if not len(other_keys):
        return np.zeros(keys.shape, bool)
    other_keys = np.sort(other_keys)
    return other_keys[np.searchsorted(other_keys, keys).clip(max=len(other_keys) - 1)] == keys


def is_triple_in(triples: np.ndarray, other_triples: np.ndarray) -> np.ndarray:
    """Return a mask of the `triples` that occur in `other_triples`."""
    return is_in(hash_triples(triples), hash_triples(other_triples))


def deduplicate_triples(triples: np.ndarray) -> np.ndarray:
    """Return the unique triples in hash order, which is independent of the input order."""
    return triples[np.unique(hash_triples(triples), return_index=True)[1]]


def union_triples(*triple_arrays: np.ndarray) -> np.ndarray:
    """Return the unique triples of all arrays, in hash order."""
    return deduplicate_triples(np.concatenate(triple_arrays))


def subtract_triples(triples: np.ndarray, other_triples: np.ndarray) -> np.ndarray:
    """Return the `triples` that do not occur in `other_triples`."""
    return triples[~is_triple_in(triples, other_triples)]


def intersect_triples(triples: np.ndarray, other_triples: np.ndarray) -> np.ndarray:
    """Return the `triples` that occur in `other_triples`."""
    return triples[is_triple_in(triples, other_triples)]


def find_unique_queries(triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique (head, relation) queries, and the query index of each triple."""
    heads, relations = triples[:, :2].astype(np.int64).T
    keys, query_indices = np.unique(heads << 32 | relations & 0xFFFFFFFF, return_inverse=True)
    return np.stack([keys >> 32, keys & 0xFFFFFFFF], 1), query_indices


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Enumerate the elements of the ranges `starts[i] : starts[i] + lengths[i]`.

    Returns:
        The range index `i` and the position of each element, both of shape (lengths.sum(),).
    """
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    offsets = starts - (lengths.cumsum() - lengths)
    return range_indices, np.arange(len(range_indices)) + offsets[range_indices]
