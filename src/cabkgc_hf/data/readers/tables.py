"""Convert an in-memory table of any supported type to an Arrow table of string columns."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from importlib import import_module
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.provenance import ROW_COLUMN
from cabkgc_hf.data.readers.columns import (
    ColumnMapping,
    ColumnSampler,
    add_unnamed_truth_column,
    get_empty_sample,
    reject_nodes_file,
)
from cabkgc_hf.data.readers.edges import compute_node_mask, get_pair_relation, read_edges
from cabkgc_hf.data.readers.nodes import LIST_SEPARATOR
from cabkgc_hf.data.readers.rows import IncompleteRows
from cabkgc_hf.data.readers.table_schemas import (
    SAMPLE_ROWS,
    TRIPLE_COLUMNS,
    ColumnSpec,
    SelectedColumns,
    TableSchema,
    build_triple_schema,
)
from cabkgc_hf.data.readers.timestamps import add_time_column
from cabkgc_hf.data.readers.truth_values import UNNAMED_TRUTH_ROLE
from cabkgc_hf.data.readers.verdict_columns import add_extra_columns
from cabkgc_hf.errors import CabKgcError

TRIPLE_ARROW_SCHEMA = pa.schema([(name, pa.string()) for name in TRIPLE_COLUMNS])
_LOSSLESS_TYPE_CHECKS = (
    *(pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view, pa.types.is_integer),
    *(pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view),
    pa.types.is_fixed_size_binary,
)


def to_triple_table(triples: Any, columns: ColumnSpec = None) -> pa.Table:
    """Convert `triples` to the string columns head, relation and tail, keeping order and repeats.

    Args:
        triples: An Arrow table, a `datasets.Dataset`, a DataFrame, a dict of columns, or a list of
            dicts or tuples.
        columns: The columns to read, or None to detect them.
    """
    if not isinstance(triples, pa.Table | list):
        # `graph_objects` imports this module.
        from cabkgc_hf.data.readers.graph_objects import convert_graph_object

        triples = convert_graph_object(triples)
    selection = select_columns(triples, build_triple_schema(columns), "the table")
    return read_edges(selection, "the table", get_pair_relation(selection, columns)).triples


def select_columns(table: Any, schema: TableSchema, source_name: str) -> SelectedColumns:
    """Read the columns that `schema` requires from an in-memory table."""
    names, get_column = _get_column_accessor(table, schema, source_name)
    get_column = cache(get_column)

    def sample_column(position: int) -> list[str]:
        values = get_column(position)
        if isinstance(values, pa.Array | pa.ChunkedArray):
            values = values[:SAMPLE_ROWS].to_pylist()
        cells = islice(values, SAMPLE_ROWS) if isinstance(values, Iterable) else ()
        return [coerce_to_text(cell).strip() for cell in cells]

    mapping = map_columns(names, schema, source_name, sample_column)
    try:
        texts = {
            role: _to_string_column(
                get_column(index), role, is_exact=role in (*schema.columns, "id")
            )
            for role, index in mapping.positions.items()
        }
    except (CabKgcError, UnicodeError) as error:
        raise CabKgcError(f"Cannot read {source_name}. {error}") from error
    lengths = [len(values) for values in texts.values()]
    if len(set(lengths)) > 1:
        raise CabKgcError(f"The {', '.join(texts)} columns differ in length: {lengths}.")
    is_named = not all(str(name).isdecimal() for name in names)
    selection = SelectedColumns(
        pa.table(texts), tuple(map(str, names)) if is_named else (), mapping
    )
    return drop_incomplete_rows(
        selection,
        schema,
        np.arange(1, len(selection.table) + 1),
        lambda row_number, role: (
            f"Cannot read {source_name}. Row {row_number - 1} has no {role}. Fill it in or drop "
            "the row. (pandas reads ids such as NA as missing unless given keep_default_na=False.)"
        ),
    )


def map_columns(
    names: Sequence[Any], schema: TableSchema, source_name: str, sample: ColumnSampler
) -> ColumnMapping:
    """Map `names` to the roles of `schema`, and add the timestamp and extra columns."""
    mapping = _map_required_columns(names, schema, source_name, sample)
    string_names = [str(name) for name in names]
    mapping = add_time_column(mapping, schema.time_column, string_names, source_name)
    return add_extra_columns(mapping, string_names, sample, schema.selects_all)


def _map_required_columns(
    names: Sequence[Any], schema: TableSchema, source_name: str, sample: ColumnSampler
) -> ColumnMapping:
    string_names = [str(name) for name in names]
    if mapping := schema.find_columns(string_names, source_name, sample):
        return mapping
    # The columns of a table that was built from tuples are named by their indices.
    is_unnamed = string_names == [str(index) for index in range(len(string_names))]
    if schema.positions and max(schema.positions) < len(names):
        mapping = schema.map_positions(schema.positions)
        return (
            add_unnamed_truth_column(mapping, len(names), sample, "label")
            if is_unnamed
            else mapping
        )
    if is_unnamed and not (schema.positions or schema.required_names):
        mapping = schema.map_positions(range(len(schema.columns)))
        if schema.time_column is not None and len(names) > len(schema.columns):
            return mapping
        mapping = add_unnamed_truth_column(mapping, len(names), sample, UNNAMED_TRUTH_ROLE)
        if len(mapping.positions) == len(names):
            return mapping
    if schema.detects_triple_columns:
        reject_nodes_file(string_names, source_name)
    raise schema.make_missing_columns_error(names, source_name)


def drop_incomplete_rows(
    selection: SelectedColumns,
    schema: TableSchema,
    row_numbers: np.ndarray,
    describe_row: Callable[[int, str], str],
    unit: str = "row",
    list_columns: Callable[[], Iterable[pa.ChunkedArray]] | None = None,
) -> SelectedColumns:
    """Drop the rows with a blank id, as `IncompleteRows` allows, and add tracked row numbers.

    Args:
        selection: The rows.
        schema: The schema that they were selected by.
        row_numbers: The number of each row, of shape (rows,).
        describe_row: Returns the error message for a row number and the role of its blank id.
        unit: The term for one row.
        list_columns: Returns all columns of the input, if its empty rows are to be ignored.
    """
    table, is_node = selection.table, compute_node_mask(selection)
    if schema.tracks_rows:
        table = table.append_column(ROW_COLUMN, pa.array(row_numbers, pa.int64()))
    masks = {
        role: pc.equal(pc.utf8_trim_whitespace(table[role]), "")
        for role in schema.get_id_roles(selection.mapping)
    }
    if not any(pc.any(mask).as_py() for mask in masks.values()):
        return selection._replace(table=table)
    is_dropped = reduce(pc.or_, masks.values()).to_numpy()
    if is_node is not None:
        is_dropped = is_dropped & ~is_node.to_numpy()
    indices = np.flatnonzero(is_dropped)
    if list_columns:
        is_filled = reduce(pc.or_, (pc.not_equal(cells, "") for cells in list_columns()))
        indices = indices[is_filled.to_numpy()[indices]]
    incomplete_rows = IncompleteRows(schema, selection.names, unit)
    if len(indices):
        role = next(role for role, mask in masks.items() if mask[indices[0]].as_py())
        error = CabKgcError(describe_row(row_numbers[indices[0]], role))
        incomplete_rows.add(row_numbers[indices].tolist(), error)
    table = table.filter(~is_dropped)
    notes = (*selection.notes, *incomplete_rows.report(len(table)))
    return selection._replace(table=table, notes=notes)


def _get_column_accessor(
    table: Any, schema: TableSchema, source_name: str
) -> tuple[list[Any], Callable[[int], Any]]:
    """Return the column names, and a function that returns the values of the column at an index."""
    if isinstance(table, Mapping) and _is_keyed_by_id(table, schema, source_name):
        table = [(key, item) for key, value in table.items() for item in _to_items(value)]
    if is_instance(table, "datasets", "Dataset"):
        return table.column_names, partial(_read_dataset_column, table)
    if isinstance(table, pa.Table):
        return table.column_names, table.column
    if is_instance(table, "pandas", "DataFrame"):
        return list(table), lambda index: table.iloc[:, index]
    if isinstance(table, Mapping):
        columns = [
            list(cells) if isinstance(cells, Iterator) else cells for cells in table.values()
        ]
        return list(table), columns.__getitem__
    if isinstance(table, Iterable) and not isinstance(table, str | bytes):
        return _get_row_list_accessor(list(table), schema)
    raise CabKgcError(
        f"Cannot read a table from a {type(table).__name__}. Pass a Dataset, a DataFrame, "
        f"a dict of columns or a list of ({', '.join(schema.columns)})."
    )


def _is_keyed_by_id(table: Mapping[Any, Any], schema: TableSchema, source_name: str) -> bool:
    """Return whether `table` maps ids to names or types, rather than column names to cells."""
    if schema.id_column_count == len(schema.columns):
        return False
    return len(table) != 2 or not schema.find_columns(
        list(map(str, table)), source_name, get_empty_sample
    )


def _to_items(value: Any) -> Iterable[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value if _is_sequence(value) else [value]


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """Check `isinstance` without importing `module`: if it is not loaded, it has no instances."""
    # Another thread may still be importing the module, and `import_module` waits for it.
    return module in sys.modules and isinstance(value, getattr(import_module(module), class_name))


def _read_dataset_column(dataset: Any, position: int) -> Any:
    name = dataset.column_names[position]
    # Slicing applies select and shuffle, which the underlying `dataset.data` does not reflect.
    column, feature = dataset.with_format("arrow", columns=[name])[:][name], dataset.features[name]
    if is_instance(feature, "datasets", "ClassLabel"):
        return pa.array(feature.names).take(pc.if_else(pc.less(column, 0), None, column))
    return column


def _get_row_list_accessor(
    rows: list[Any], schema: TableSchema
) -> tuple[list[Any], Callable[[int], Any]]:
    if not rows:
        column_count = max(schema.positions, default=len(schema.columns) - 1) + 1
        return list(schema.required_names or range(column_count)), lambda _: []
    has_dict_rows = isinstance(rows[0], Mapping)
    for index, row in enumerate(rows):
        if not (
            isinstance(row, Mapping) if has_dict_rows else _is_same_length_sequence(row, rows[0])
        ):
            raise CabKgcError(
                f"Row {index} is {row!r}. Expected every row to be ({', '.join(schema.columns)}), "
                "or every row to be a dict with those keys."
            )
    if not has_dict_rows:
        return list(range(len(rows[0]))), lambda position: [row[position] for row in rows]
    names = list(dict.fromkeys(chain.from_iterable(rows)))  # keys such as `negated` may be sparse
    return names, lambda position: [row.get(names[position]) for row in rows]


def _is_same_length_sequence(row: Any, first_row: Any) -> bool:
    return _is_sequence(row) and len(row) == len(first_row)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or is_instance(value, "numpy", "ndarray")


def _to_string_column(values: Any, name: str, is_exact: bool) -> pa.ChunkedArray:
    """Convert `values` to strings, losslessly if `is_exact` (ids and names).

    Other columns may hold truth values, numbers or lists.
    """
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise CabKgcError(
            f"The {name} column is the single value {values!r}. Put one triple in a list."
        )
    try:
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.array(values, from_pandas=True)
        text = _cast_to_text(values, is_exact)
    # For example, strings mixed with integers.
    except (pa.ArrowException, TypeError, OverflowError):
        cells = values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else values
        text = _convert_elementwise(cells if is_exact else map(coerce_to_text, cells), name)
    return (pa.chunked_array([text]) if isinstance(text, pa.Array) else text).fill_null("")


def _cast_to_text(values: Any, is_exact: bool) -> Any:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    # Databases export integers as decimals. A fraction raises.
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.decimal256(76, 0))
    elif is_exact and not any(is_type(values.type) for is_type in _LOSSLESS_TYPE_CHECKS):
        raise TypeError(values.type)
    return values.cast(pa.string())


def coerce_to_text(value: Any) -> str:
    """Convert any value to text, joining lists with `LIST_SEPARATOR` and mapping missing to ""."""
    if isinstance(value, str):
        return value
    if _is_sequence(value):
        return LIST_SEPARATOR.join(map(coerce_to_text, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if str(value) in ("None", "nan", "NaT", "<NA>") else str(value)


def _convert_elementwise(values: Iterable[Any], name: str) -> pa.Array:
    texts = []
    for row, value in enumerate(values):
        if isinstance(value, bool) or not (value is None or isinstance(value, str | Integral)):
            raise CabKgcError(
                f"The {name} in row {row} is {value!r}, a {type(value).__name__}. Ids are text or "
                "integers: read the column as text (dtype=str), and fill or drop empty cells."
            )
        texts.append(None if value is None else str(value))
    return pa.array(texts, pa.string())
