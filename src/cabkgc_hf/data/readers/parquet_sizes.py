"""Measure what a Parquet file decodes to, without holding the decoded values in memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

_VALUE_BYTES = 16  # charged for each value, so that run-length encoded rows count too
_BATCH_BYTES = 64 << 20
# An upper bound of at most this many times a chunk's stored size is far from the limit. It saves
# the exact count, which takes five times as long as reading the column.
_MAX_ESTIMATE_RATIO = 100


def iter_decoded_sizes(file: BinaryIO) -> Iterator[int]:
    """Yield byte counts whose sum bounds the decoded size. Stop early to skip the remaining work.

    The first count comes from the footer, and covers compression and run-length encoding.
    """
    from pyarrow import parquet

    metadata = parquet.ParquetFile(file).metadata
    chunks = [
        (group, index, metadata.row_group(group).column(index))
        for group in range(metadata.num_row_groups)
        for index in range(metadata.num_columns)
    ]
    yield sum(
        chunk.total_uncompressed_size
        + chunk.num_values * max(_VALUE_BYTES, metadata.schema.column(index).length)
        for _, index, chunk in chunks
    )
    for group, index, chunk in chunks:
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        if "DELTA_BYTE_ARRAY" in chunk.encodings:
            # Values share prefixes, and none is longer than its column chunk.
            batch_size = max(1, _BATCH_BYTES // max(1, chunk.total_uncompressed_size))
            dictionary_columns = None
        elif chunk.has_dictionary_page:
            batch_size, dictionary_columns = max(1, chunk.num_values), [index]
        else:
            continue
        reader = parquet.ParquetFile(
            file, metadata=metadata, read_dictionary=dictionary_columns, pre_buffer=False
        ).reader
        read_batches = partial(
            reader.iter_batches, row_groups=[group], column_indices=[index], use_threads=False
        )
        upper_bound = chunk.num_values * _find_max_entry_length(next(read_batches(1), None))
        if 0 < upper_bound <= _MAX_ESTIMATE_RATIO * chunk.total_compressed_size:
            yield upper_bound
        else:
            yield from (_count_bytes(batch.column(0)) for batch in read_batches(batch_size))


def _find_max_entry_length(batch: pa.RecordBatch | None) -> int:
    """Return the longest dictionary entry's length, or 0. One row loads the whole dictionary."""
    if batch is None or not pa.types.is_dictionary(batch.column(0).type):
        return 0
    return pc.max(pc.binary_length(batch.column(0).dictionary)).as_py() or 0


def _count_bytes(values: Any) -> int:
    """Count the decoded bytes of an array with one leaf column, possibly in lists and structs."""
    if pa.types.is_dictionary(values.type):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    if pa.types.is_struct(values.type):
        return sum(map(_count_bytes, values.flatten()))
    return _count_bytes(values.values) if pa.types.is_nested(values.type) else values.nbytes
