"""Vectorized string operations with which the graph writers format millions of lines."""

from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Rows = TypeVar("Rows", np.ndarray, pa.Table)
_BATCH_ROWS = 100_000


def to_text_array(texts: object) -> pa.Array:
    """Convert a list, array or chunked array of strings to one array with 64-bit offsets."""
    if isinstance(texts, pa.ChunkedArray):
        return texts.cast(pa.large_string()).combine_chunks()
    return pa.array(texts, pa.large_string())


def concat_texts(*parts: str | pa.Array | pa.ChunkedArray) -> pa.Array:
    """Concatenate `parts` elementwise. A `str` is repeated for every element."""
    arguments = [
        pa.scalar(part, pa.large_string()) if isinstance(part, str) else to_text_array(part)
        for part in (*parts, "")
    ]
    return pc.binary_join_element_wise(*arguments)


def replace_texts(texts: pa.Array, replacements: Mapping[str, str]) -> pa.Array:
    """Replace each key of `replacements` by its value, in the mapping's order."""
    for old, new in replacements.items():
        texts = pc.replace_substring(texts, old, new)
    return texts


def map_matching_texts(texts: pa.Array, pattern: str, convert: Callable[[str], str]) -> pa.Array:
    """Apply `convert` to the elements in which the RE2 `pattern` occurs, and keep the others."""
    texts = to_text_array(texts)
    is_match = pc.match_substring_regex(texts, pattern)
    converted = to_text_array(list(map(convert, texts.filter(is_match).to_pylist())))
    return pc.replace_with_mask(texts, is_match, converted)


def iter_batches(rows: Rows) -> Iterator[Rows]:
    """Yield consecutive slices of `rows`, to bound the memory of their formatted text."""
    for start in range(0, len(rows), _BATCH_ROWS):
        yield rows[start : start + _BATCH_ROWS]


def write_texts(file: BinaryIO, *parts: str | pa.Array | pa.ChunkedArray) -> None:
    """Write the elements of `concat_texts(*parts)` as UTF-8, with nothing between them."""
    if len(texts := concat_texts(*parts, "")):
        _, offsets, utf8 = texts.buffers()
        start, stop = np.frombuffer(offsets, np.int64)[[texts.offset, texts.offset + len(texts)]]
        file.write(utf8[start:stop])
