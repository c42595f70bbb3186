"""Select columns from records with varying keys: JSON objects, or GraphML nodes and edges."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.readers.columns import is_known_column
from cabkgc_hf.data.readers.headers import SourceContext
from cabkgc_hf.data.readers.layouts import RECORD_TYPES
from cabkgc_hf.data.readers.nodes import LIST_SEPARATOR
from cabkgc_hf.data.readers.rows import NonTextCell, make_empty_file_error
from cabkgc_hf.data.readers.table_schemas import SAMPLE_ROWS, SelectedColumns, TableSchema
from cabkgc_hf.data.readers.tables import coerce_to_text, drop_incomplete_rows, map_columns
from cabkgc_hf.errors import CabKgcError

NumberedRecords = tuple[Sequence[int], list[Any]]  # (row numbers in the file, records)
_WRAPPER_KEYS = ("properties", "data", "attributes")  # used by APOC, Cytoscape and Graphology
# Beyond this many keys, only known names are kept. Otherwise sparse keys would cost rows * keys.
_MAX_UNKNOWN_KEYS = 50


def read_records(
    batches: Iterable[NumberedRecords], schema: TableSchema, origin: SourceContext
) -> SelectedColumns:
    """Read the columns that `schema` requires from batches of records."""
    is_kept: dict[str, bool] = {}  # by key, in order of first occurrence
    # Key -> (row number, problem) of its first non-text value.
    problems: dict[str, tuple[int, str]] = {}
    tables, row_number_batches = [], []
    for batch_numbers, records in batches:
        columns = {}
        for key, values in _extract_columns(records, is_kept, schema):
            if type(values[0]) is dict:
                with suppress(KeyError, TypeError):
                    values = list(map(itemgetter("id"), values))
            elif type(values[0]) is list:  # such as a node's types
                with suppress(TypeError):
                    problem = convert_json_value(values[0])
                    values = [
                        LIST_SEPARATOR.join(cell) if type(cell) is list else cell for cell in values
                    ]
                    problems.setdefault(key, (batch_numbers[0], cast(NonTextCell, problem).problem))
            try:
                columns[key] = pa.array(values, pa.string())
            except pa.ArrowException:
                columns[key] = pa.array(list(map(_coerce_json_to_text, values)), pa.string())
                cells = zip(batch_numbers, map(convert_json_value, values), strict=True)
                non_text_cells = (
                    (index, cell.problem) for index, cell in cells if isinstance(cell, NonTextCell)
                )
                if key not in problems and (first_problem := next(non_text_cells, None)):
                    problems[key] = first_problem
        if columns:
            tables.append(pa.table(columns))
            row_number_batches.append(np.asarray(batch_numbers))
    if not tables:
        raise make_empty_file_error(schema, origin)
    table = pa.concat_tables(tables, promote_options="default").combine_chunks()
    names = tuple(is_kept)

    def get_column(position: int) -> pa.ChunkedArray:
        if not is_kept[names[position]]:
            return pa.chunked_array([pa.repeat("", len(table))])
        return pc.utf8_trim_whitespace(table[names[position]].fill_null(""))

    mapping = map_columns(
        names, schema, origin.name, lambda index: get_column(index)[:SAMPLE_ROWS].to_pylist()
    )
    for role, index in mapping.positions.items():
        if role in schema.columns and role != "type" and names[index] in problems:
            row_number, problem = problems[names[index]]
            raise CabKgcError(f"{origin.format_location(row_number)}: the {role} is {problem}")
    chosen = pa.table({role: get_column(index) for role, index in mapping.positions.items()})
    selection = SelectedColumns(chosen, names, mapping)
    return drop_incomplete_rows(
        selection,
        schema,
        np.concatenate(row_number_batches),
        lambda row_number, role: (
            f"{origin.format_location(row_number)}: expected a value for "
            f"{selection.get_column_name(role)!r}, but the {role} is empty. Fill it in or remove "
            "it."
        ),
        origin.unit,
        lambda: map(get_column, range(len(names))),
    )


def convert_json_value(value: Any) -> str:
    """Convert a JSON value to a cell, which is a `NonTextCell` if it cannot be an id."""
    if value is None or isinstance(value, str) or _has_id(value):
        return _coerce_json_to_text(value)
    return NonTextCell(
        _coerce_json_to_text(value), f"{json.dumps(value)[:100]}. Expected one string or number."
    )


def _has_id(value: Any) -> bool:
    """Return whether `value` is an object that represents its `id`, like an APOC edge's `start`."""
    return type(value) is dict and type(value.get("id")) is str


def _coerce_json_to_text(value: Any) -> str:
    return "" if value is None else value["id"] if _has_id(value) else coerce_to_text(value)


def _extract_columns(
    records: list[dict[str, Any]], is_kept: dict[str, bool], schema: TableSchema
) -> Iterable[tuple[str, list[Any]]]:
    keys = set().union(*records)
    for wrapper in keys.intersection(_WRAPPER_KEYS):
        for record in records:
            if isinstance(record.get(wrapper), dict):
                is_envelope = wrapper == "data" and str(record.get("type")) in RECORD_TYPES
                if is_envelope:  # the envelope's `type` must not shadow the edge's
                    del record["type"]
                for key, value in record.pop(wrapper).items():
                    # APOC writes nodes and edges to one file, and a node's `start` property is not
                    # an endpoint.
                    if key not in ("start", "end") or record.get("type") != "node":
                        record.setdefault(key, value)
        keys = set().union(*records)
    if keys - is_kept.keys():
        for key in dict.fromkeys(chain.from_iterable(records)):
            should_keep = key in schema.required_names or len(is_kept) < _MAX_UNKNOWN_KEYS
            is_kept.setdefault(key, should_keep or is_known_column(key))
    return ((key, list(map(dict.get, records, repeat(key)))) for key in keys if is_kept[key])
