"""Read JSON Lines, and JSON documents that hold an array of rows or an object."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from cabkgc_hf.data.readers.columns import get_empty_sample
from cabkgc_hf.data.readers.file_access import InputFile, normalize_filename
from cabkgc_hf.data.readers.headers import Row, SourceContext
from cabkgc_hf.data.readers.json_shapes import (
    FlattenedRows,
    find_nested_triples_key,
    flatten_nested_triples,
    unwrap_rows,
)
from cabkgc_hf.data.readers.nesting import check_json_depth
from cabkgc_hf.data.readers.records import NumberedRecords, convert_json_value, read_records
from cabkgc_hf.data.readers.rows import read_typed_rows
from cabkgc_hf.data.readers.table_schemas import SelectedColumns, TableSchema
from cabkgc_hf.data.readers.tables import select_columns
from cabkgc_hf.errors import CabKgcError

# Numbers are kept as their source text, and NaN is a missing value.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_PEEK_CHARACTERS = 1 << 16
_BATCH_LINES = 200  # small enough that the objects are freed before a garbage collection pass


def read_json(source: InputFile, schema: TableSchema) -> SelectedColumns:
    """Read the columns that `schema` requires from a JSON or JSON Lines file."""
    return select_from_json(read_json_document(source), source, schema)


def read_json_document(source: InputFile) -> Any:
    """Parse a .json file. Return None for JSON Lines.

    pandas and `datasets` also write JSON Lines with the suffix .json.
    """
    if normalize_filename(source.path).suffix not in (".json", ".srj"):
        return None
    with source.open_text(has_lines=False) as file:
        text = file.read(_PEEK_CHARACTERS).lstrip()
        with suppress(json.JSONDecodeError, RecursionError):
            if text[_DECODER.raw_decode(text)[1] :].strip():  # a second value follows the first
                return None
        text = (text + file.read()).strip()
    check_json_depth(text, str(source))
    try:
        document, end = _DECODER.raw_decode(text) if text else (None, 0)
    except json.JSONDecodeError as error:
        raise CabKgcError(f"{source} is not valid JSON ({error}). Correct it.") from error
    return document if end == len(text) else None


def select_from_json(document: Any, source: InputFile, schema: TableSchema) -> SelectedColumns:
    """Select columns from a list or dict `document`, or else read `source` as JSON Lines."""
    if "head" in schema.columns or not schema.columns:
        document = unwrap_rows(document, str(source))
    if isinstance(document, list):
        return select_from_list(document, schema, SourceContext(str(source)))
    if isinstance(document, dict) and not _is_one_row(document, schema, str(source)):
        return select_columns(document, schema, str(source))
    if isinstance(document, dict):
        return select_from_list([document], schema, SourceContext(str(source)))
    with source.open_text() as file:
        origin = SourceContext(str(source), "line")
        batches = _decode_lines(file, origin)
        first_batch = next(batches, ((), []))
        batches = chain([first_batch], batches)
        if "head" in schema.columns and (key := find_nested_triples_key(first_batch[1])):
            rows = flatten_nested_triples([row for _, rows in batches for row in rows], key)
            return select_from_list(rows, schema, SourceContext(str(source), "triple"))
        return _read_batches(batches, schema, origin)


def select_from_list(
    rows: list[Any], schema: TableSchema, origin: SourceContext
) -> SelectedColumns:
    """Select columns from `rows`, which are all objects or all arrays."""
    try:
        selection = _read_batches(iter([(range(1, len(rows) + 1), rows)]), schema, origin)
    except UnicodeError as error:  # an unpaired surrogate
        raise CabKgcError(f"{origin.name} is not UTF-8 text ({error}). Correct it.") from error
    location = replace(selection.location, is_flattened=isinstance(rows, FlattenedRows))
    return selection._replace(location=location)


def _is_one_row(document: dict[str, Any], schema: TableSchema, source_name: str) -> bool:
    values = list(document.values())
    if not schema.columns:
        return any(isinstance(value, str) for value in values)
    mapping = schema.find_columns(list(document), source_name, get_empty_sample)
    return mapping is not None and isinstance(values[mapping.positions[schema.columns[0]]], str)


def _decode_lines(file: Iterable[str], origin: SourceContext) -> Iterator[NumberedRecords]:
    start = 1
    while lines := list(islice(file, _BATCH_LINES)):
        line_numbers, start = range(start, start + len(lines)), start + len(lines)
        text = ",".join(lines)
        try:  # decoding many lines in one call is three times as fast
            records = _DECODER.decode(f"[{text}]")
        except (json.JSONDecodeError, RecursionError):
            records = []
        if len(records) == len(lines):
            check_json_depth(text, origin.name)
            yield line_numbers, records
        elif nonempty_lines := {
            line_number: line
            for line_number, line in zip(line_numbers, lines, strict=True)
            if line.strip()
        }:
            yield (
                list(nonempty_lines),
                [
                    _decode_line(line, origin.format_location(line_number))
                    for line_number, line in nonempty_lines.items()
                ],
            )


def _decode_line(line: str, source_name: str) -> Any:
    check_json_depth(line, source_name)
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise CabKgcError(
            f"{source_name} is not valid JSON ({error.msg}). "
            "Expected one object or array a line. One array of all rows goes in a .json file."
        ) from error


def _read_batches(
    batches: Iterator[NumberedRecords], schema: TableSchema, origin: SourceContext
) -> SelectedColumns:
    first_batch = next(batches, ((), []))
    has_objects = bool(first_batch[1]) and isinstance(first_batch[1][0], dict)
    validated = (
        _validate_batch(batch, has_objects, origin) for batch in chain([first_batch], batches)
    )
    if has_objects:
        return read_records(validated, schema, origin)
    return read_typed_rows(_iter_rows(validated), schema, origin)


def _validate_batch(
    batch: NumberedRecords, has_objects: bool, origin: SourceContext
) -> NumberedRecords:
    if not has_objects or set(map(type, batch[1])) != {dict}:
        for row_number, record in zip(*batch, strict=True):
            if isinstance(record, dict) != has_objects:
                raise CabKgcError(
                    f"{origin.format_location(row_number)} is {str(record)[:100]}. "
                    "Expected every row to be an object, or every row to be an array."
                )
    return batch


def _iter_rows(batches: Iterable[NumberedRecords]) -> Iterator[Row]:
    for row_numbers, records in batches:
        for row_number, record in zip(row_numbers, records, strict=True):
            yield (
                row_number,
                list(map(convert_json_value, record if isinstance(record, list) else [record])),
            )
