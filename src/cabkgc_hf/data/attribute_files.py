"""Reading of the attribute values that the user gives apart from the triples."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.assembly import SPLIT_ALIASES, UNSPLIT, match_split_names
from cabkgc_hf.data.attributes import (
    ATTRIBUTE_COLUMNS,
    ATTRIBUTE_SCHEMA,
    DATE,
    NUMBER,
    QUANTITY_OR_DATE_PATTERN,
    VALUE_TYPES,
    build_value_keys,
    concat_attribute_tables,
    infer_value_type,
    type_attribute_rows,
)
from cabkgc_hf.data.deduplication import find_first_occurrences
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.columns import ColumnMapping, ColumnSampler
from cabkgc_hf.data.readers.file_access import (
    FORMAT_BY_SUFFIX,
    RDF,
    InputFile,
    detect_file_format,
    normalize_filename,
)
from cabkgc_hf.data.readers.graph_files import read_table_file
from cabkgc_hf.data.readers.layouts import ATTRIBUTES_STEM, find_column_indices, strip_data_type
from cabkgc_hf.data.readers.nodes import zip_columns
from cabkgc_hf.data.readers.rdf import RdfReader
from cabkgc_hf.data.readers.rows import EmptyTableError
from cabkgc_hf.data.readers.table_schemas import SelectedColumns, TableSchema
from cabkgc_hf.data.readers.tables import select_columns
from cabkgc_hf.errors import CabKgcError

_COLUMN_NAMES = {
    "entity": ("entity", "entityid", "id", "node", "nodeid", "subject", "head"),
    "attribute": (
        *("attribute", "attributename", "attr", "property", "predicate", "relation", "variable"),
        *("field", "key"),
    ),
    "value": ("value", "attributevalue", "val", "literal", "object", "tail"),
    "type": ("type",),
}
_LAYOUT_ADVICE = (
    "Give rows of entity, attribute and value, or a header that starts with `id` and names an "
    "attribute for each other column."
)
_MIN_WIDE_ROWS = 5  # in this many rows without a header, an entity or an attribute would repeat


def find_attribute_source(directory: Path) -> Path | None:
    """Return the file or the directory of splits called `attributes` in `directory`, if any."""
    return _find_paths(directory, {ATTRIBUTES_STEM: ATTRIBUTES_STEM}).get(ATTRIBUTES_STEM)


def read_attribute_source(source: Any, encoding: str | None) -> GraphData:
    """Read attribute values into a `GraphData` without triples.

    Args:
        source: A file or table of entity, attribute and value; or a directory or dict of those,
            named after their splits.
        encoding: The text encoding, or None to detect it.
    """
    label, sources = "The table of attributes", {UNSPLIT: source}
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        label, sources = path.resolve().name, {UNSPLIT: path}
        if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name too long)
            sources = _find_paths(path, SPLIT_ALIASES)
            if "train" not in sources:
                raise CabKgcError(
                    f"{source} has no train.tsv, in this or another format. Give one file of "
                    "entity, attribute and value, or a directory with train, valid and test files."
                )
    elif isinstance(source, Mapping) and any(str(key).lower() in SPLIT_ALIASES for key in source):
        names = match_split_names(list(source), "the attributes")
        sources = {split: source[name] for split, name in names.items()}
    attribute_names: dict[str, str] = {}
    tables = {split: _read_rows(item, encoding, attribute_names) for split, item in sources.items()}
    rows = pa.concat_tables(tables.values())
    declared = rows.filter(pc.field("type").isin(VALUE_TYPES)).select(["attribute", "type"])
    types = dict(zip_columns(*declared.take(find_first_occurrences(declared)).columns))
    data = GraphData(
        label,
        {},
        attributes=type_attribute_rows(rows, types),
        attribute_names=attribute_names,
        attribute_source=label,
    )
    return data if UNSPLIT in tables else data.with_attribute_splits(tables)


def merge_attribute_source(data: GraphData, given: GraphData) -> GraphData:
    """Add the result of `read_attribute_source`, which overrides the same entity and attribute."""
    is_replaced = pc.is_in(build_value_keys(data.attributes), build_value_keys(given.attributes))
    kept = data.attributes.filter(pc.invert(is_replaced))
    return replace(
        data,
        attributes=concat_attribute_tables([kept, given.attributes]),
        attribute_splits=pa.concat_tables([data.attribute_splits, given.attribute_splits]),
        attribute_names=data.attribute_names | given.attribute_names,
        attribute_source=given.attribute_source,
    )


def exclude_attributes(data: GraphData) -> GraphData:
    """Return `data` without attribute values."""
    return replace(data, attributes=ATTRIBUTE_SCHEMA.empty_table(), excludes_attributes=True)


def _find_paths(directory: Path, role_by_stem: Mapping[str, str]) -> dict[str, Path]:
    """Return the data file or subdirectory of each role, in the order of `role_by_stem`."""
    try:
        paths = sorted(directory.iterdir()) if directory.exists() else []
    except OSError as error:
        raise CabKgcError(f"Cannot read the directory {directory}: {error.strerror}.") from error
    matches: dict[str, Path] = {}
    for path in paths:
        name = normalize_filename(path)
        role = role_by_stem.get(name.stem) if name.suffix in ("", *FORMAT_BY_SUFFIX) else None
        if role and matches.setdefault(role, path) != path:
            raise CabKgcError(f"{directory} holds {matches[role].name} and {path.name}. Keep one.")
    return {role: matches[role] for role in role_by_stem.values() if role in matches}


def _find_columns(
    names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    """Find the columns of a table with one row per value, or the first of one with a row per id."""
    matches = {role: find_column_indices(keys, names) for role, keys in _COLUMN_NAMES.items()}
    positions = {role: indices[0] for role, indices in matches.items() if indices}
    if positions.keys() >= {*ATTRIBUTE_COLUMNS}:
        return ColumnMapping(positions)
    return ColumnMapping({"entity": 0}) if 0 in matches["entity"] and len(names) > 1 else None


_SCHEMA = TableSchema(("entity",), _find_columns, 1, positions=(0,), selects_all=True)


def _read_rows(source: Any, encoding: str | None, names: dict[str, str]) -> pa.Table:
    """Read one file or table as rows of `ATTRIBUTE_SCHEMA`, with "" for an undeclared type.

    The attributes' names that an RDF file gives are added to `names`.
    """
    if isinstance(source, Path) and detect_file_format(source) == RDF:
        labels = RdfReader().read(InputFile(source, encoding)).labels
        names |= labels.relation_names
        return concat_attribute_tables(labels.attributes)
    if isinstance(source, Path):
        source_name = str(source)
        try:
            selection = read_table_file(InputFile(source, encoding), _SCHEMA)
        except EmptyTableError as error:
            raise CabKgcError(f"{source_name} has no values. {_LAYOUT_ADVICE}") from error
    else:
        source_name = "the table of attributes"
        selection = select_columns(source, _SCHEMA, source_name)
    table = selection.table
    if "value" not in table.column_names:
        table = _convert_to_long_form(selection, source_name)
    has_value = pc.not_equal(table["value"], "")
    if not pc.any(has_value).as_py():
        raise CabKgcError(f"{source_name} has no values. {_LAYOUT_ADVICE}")
    row = pc.index(pc.and_(has_value, pc.equal(table["attribute"], "")), True).as_py()
    if row >= 0:
        raise CabKgcError(
            f"In {source_name}, the value {table['value'][row].as_py()[:100]!r} of "
            f"{table['entity'][row].as_py()!r} has no attribute. Name it, or remove the value."
        )
    types = table["type"] if "type" in table.column_names else pa.repeat("", len(table))
    columns = [*table.select(list(ATTRIBUTE_COLUMNS)).columns, types]
    return pa.table(columns, schema=ATTRIBUTE_SCHEMA).filter(has_value)


def _convert_to_long_form(selection: SelectedColumns, source_name: str) -> pa.Table:
    """Return the entity, attribute and value of a table whose header, if any, lacks those names."""
    table = selection.table
    header = [selection.get_column_name(role) for role in table.column_names]
    if table.num_columns > 1:  # a title, like an entity without values, has only its first cell
        table = table.filter(
            reduce(pc.or_, (pc.not_equal(cells, "") for cells in table.columns[1:]))
        )
    if not any(header):
        filled = [pc.any(pc.not_equal(cells, "")).as_py() for cells in table.columns]
        table = table.select([index for index, is_filled in enumerate(filled) if is_filled])
    lacks_value_column = table.num_columns == 2 and find_column_indices(["attribute"], header)
    if not len(table) or table.num_columns < 2 or lacks_value_column:
        raise CabKgcError(f"{source_name} has no values. {_LAYOUT_ADVICE}")
    if table.num_columns == 3 and _has_attribute_ids(table, header):
        return table.rename_columns(ATTRIBUTE_COLUMNS)
    if not any(header):
        header, table = [cells[0].as_py() for cells in table.columns], table[1:]
        is_value = pc.match_substring_regex(pa.array(header), QUANTITY_OR_DATE_PATTERN)
        if pc.any(is_value).as_py() or not (len(table) and _is_unique(table[0])):
            raise CabKgcError(
                f"{source_name} has {len(header)} columns and no header, and starts with "
                f"{str(header)[:150]}. {_LAYOUT_ADVICE}"
            )
    return pa.concat_tables(
        pa.table([table[0], pa.repeat(strip_data_type(name), len(table)), cells], ATTRIBUTE_COLUMNS)
        for name, cells in zip(header[1:], table.columns[1:], strict=True)
    )


def _has_attribute_ids(table: pa.Table, header: list[str]) -> bool:
    """Return whether the second of three columns holds the ids of attributes, and not values."""
    if any(header) and _is_unique(table[0]):
        return False
    if infer_value_type(table[1][1:]) in (NUMBER, DATE):
        return False
    return len(table) < _MIN_WIDE_ROWS or not (_is_unique(table[0]) and _is_unique(table[1]))


def _is_unique(cells: pa.ChunkedArray) -> bool:
    return len(cells.unique()) == len(cells)
