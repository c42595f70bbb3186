"""Deduplication of triples, and the hash split of a table into train, validation and test."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.deduplication import factorize_columns, find_first_occurrences
from cabkgc_hf.data.equivalence import (
    find_skos_equivalences,
    infer_equivalences,
    label_equivalence_classes,
)
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS

SPLITS = ("train", "validation", "test")
_HASH_BATCH_ROWS = 5_000  # small enough for a batch's Python bytes to fit in the CPU cache


def drop_duplicates(table: pa.Table) -> pa.Table:
    """Return the first occurrence of each triple in `table`, in the original order."""
    rows = find_first_occurrences(table)
    return table if len(rows) == len(table) else table.take(rows)


def split_triples_by_hash(table: pa.Table) -> dict[str, pa.Table]:
    """Split `table` about 80/10/10 by a hash of each triple, and drop duplicates.

    Hashing keeps the test triples in the test split when rows are added. A triple would leak its
    equivalent triples, so all of them take the hash of one canonical form, even if `table` lacks
    that form. If the training split would be empty, all triples are assigned to it.
    """
    with ThreadPoolExecutor(1) as executor:  # Arrow releases the GIL, which hashing holds
        canonicalized = executor.submit(_canonicalize_triples, table)
        hashes = _hash_triples(table)
        is_first = _compute_first_occurrence_mask(table, hashes)
        is_rewritten, canonical = canonicalized.result()
    hashes[is_rewritten] = _hash_triples(canonical)
    buckets = (hashes % 10).astype(np.uint8)
    if not (buckets < 8).any():
        buckets[:] = 0
    masks = (buckets < 8, buckets == 8, buckets == 9)
    return {split: table.filter(mask & is_first) for split, mask in zip(SPLITS, masks, strict=True)}


def _compute_first_occurrence_mask(table: pa.Table, hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are the first occurrence of their triple.

    Only rows with a duplicate hash are compared, since grouping needs many times the rows' memory.
    """
    sorted_hashes = np.sort(hashes)
    duplicate_hashes = pa.array(sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
    is_shared = pc.is_in(hashes, duplicate_hashes).to_numpy(zero_copy_only=False)
    is_first = ~is_shared
    is_first[np.flatnonzero(is_shared)[find_first_occurrences(table.filter(is_shared))]] = True
    return is_first


def _canonicalize_triples(table: pa.Table) -> tuple[np.ndarray, pa.Table]:
    """Return a mask of the rows that differ from their canonical form, and those forms.

    The canonical form has the equivalent relation whose id sorts first. If that is symmetric, its
    head sorts before its tail.
    """
    relation_ids = table["relation"].unique().sort()
    relations = pc.index_in(table["relation"], relation_ids).to_numpy()
    heads, tails = factorize_columns(table["head"], table["tail"])[1].reshape(2, -1)
    equivalences = infer_equivalences(heads, relations, tails, len(relation_ids))
    equivalences += find_skos_equivalences(relation_ids.to_pylist())
    labels = label_equivalence_classes(equivalences, 2 * len(relation_ids))
    forward, inverse = labels[::2], labels[1::2]
    is_reversed = (forward & 1 == 1)[relations]
    if (is_symmetric := forward == inverse).any():
        is_descending = pc.greater(table["head"], table["tail"]).to_numpy()
        is_reversed |= is_symmetric[relations] & is_descending
    is_rewritten = is_reversed | (forward >> 1 != np.arange(len(forward)))[relations]
    rows, is_reversed = table.filter(is_rewritten), is_reversed[is_rewritten]
    columns = (
        pc.if_else(is_reversed, rows["tail"], rows["head"]),
        relation_ids.take(forward[relations[is_rewritten]] >> 1),
        pc.if_else(is_reversed, rows["head"], rows["tail"]),
    )
    return is_rewritten, pa.table(columns, names=TRIPLE_COLUMNS)


def _hash_triples(table: pa.Table) -> np.ndarray:
    """Return a uint64 hash of each triple. Changing the hash changes every user's test split."""
    digests = bytearray()
    create_hasher = blake2b(digest_size=8).copy  # copying a hasher is faster than constructing one
    for batch in table.select(list(TRIPLE_COLUMNS)).to_batches(_HASH_BATCH_ROWS):
        for line in pc.binary_join_element_wise(*batch.columns, "\t").cast(pa.binary()).to_pylist():
            hasher = create_hasher()
            hasher.update(line)
            digests += hasher.digest()
    return np.frombuffer(digests, dtype="<u8")
