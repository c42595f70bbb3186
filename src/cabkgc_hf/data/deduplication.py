"""Deduplication of table rows and dictionary encoding of string columns."""

import numpy as np
import pyarrow as pa


def find_first_occurrences(table: pa.Table) -> np.ndarray:
    """Return the index of the first occurrence of each distinct row, in ascending order."""
    if not len(table):  # pyarrow 18 reserves gigabytes to group an empty table
        return np.empty(0, np.int64)
    indexed = table.append_column("row", pa.array(np.arange(len(table))))
    groups = indexed.group_by(table.column_names).aggregate([("row", "min")])
    return np.sort(groups["row_min"].to_numpy())


def factorize_columns(*columns: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Dictionary-encode string `columns` with one shared dictionary.

    Returns:
        The distinct values, and each cell's index into them, of shape (total number of cells,),
        with the columns concatenated in order.
    """
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string())
    if not len(cells):
        return pa.array([], pa.string()), np.empty(0, np.int32)
    chunks = cells.dictionary_encode().chunks  # all chunks share one dictionary
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
