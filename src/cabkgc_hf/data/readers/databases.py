"""Read a source as a set of tables: SQLite, a workbook, a directory, a dict, or one wide table."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.assembly import UNSPLIT, RawGraphData
from cabkgc_hf.data.list_format import is_export_header
from cabkgc_hf.data.mapping import SourceMapping
from cabkgc_hf.data.readers.columns import HeaderlessRowError, UnknownColumnsError
from cabkgc_hf.data.readers.directories import (
    describe_unread_files,
    find_auxiliary_files,
    list_read_paths,
    list_split_files,
    list_table_files,
)
from cabkgc_hf.data.readers.file_access import (
    EXCEL,
    JSON,
    OBO,
    RDF,
    SQLITE,
    InputFile,
    detect_file_format,
    list_parquet_shards,
    normalize_filename,
)
from cabkgc_hf.data.readers.graph_files import read_table_file
from cabkgc_hf.data.readers.headers import SourceContext, drop_repeated_headers
from cabkgc_hf.data.readers.inference import infer_mapping
from cabkgc_hf.data.readers.json_files import read_json_document, select_from_list
from cabkgc_hf.data.readers.json_shapes import list_nested_tables, unwrap_rows
from cabkgc_hf.data.readers.layouts import PLAIN_LAYOUT
from cabkgc_hf.data.readers.mapped_tables import read_mapped_tables
from cabkgc_hf.data.readers.profiles import Table
from cabkgc_hf.data.readers.roles import IN_MEMORY_TABLE_NAME, DatasetReader, ReadOptions
from cabkgc_hf.data.readers.rows import EmptyTableError
from cabkgc_hf.data.readers.spreadsheets import read_all_sheets
from cabkgc_hf.data.readers.sqlite_files import read_sqlite_tables
from cabkgc_hf.data.readers.table_schemas import COLUMNS_ADVICE, WHOLE_TABLE_SCHEMA, SelectedColumns
from cabkgc_hf.data.readers.tables import select_columns
from cabkgc_hf.errors import CabKgcError

MODEL_GRAPH_FILENAME = "graph.safetensors"  # `checkpoint`, which defines it, is a higher layer
_LITERAL_PATTERN = r'^"(.*)"(@[\w-]+|\^\^\S+)?$'
_FOOTER_PATTERN = re.compile(
    r"```|(grand )?(totals?|sum)\b[\W\d]*(\w+ ?\))?|\(\d+ rows\)", re.IGNORECASE
)
_FREE_FORM_SUFFIXES = (".txt", ".json")  # in a directory, such a file need not be a table


class NoLinksError(CabKgcError):
    """The tables of a source were read, but no column was found to link entities.

    Attributes:
        draft: The roles that could be inferred, for the user to complete.
    """

    def __init__(self, message: str, draft: SourceMapping | None = None) -> None:
        super().__init__(message)
        self.draft = draft or {}


def read_any_tables(
    source: Any, options: ReadOptions, read_by_layout: Callable[[ReadOptions], RawGraphData]
) -> RawGraphData:
    """Read `source` with `read_by_layout` if it has a known layout, and otherwise as a database.

    Args:
        source: The path of a file or a directory, a table, or a dict of tables.
        options: The read options.
        read_by_layout: Raises `UnknownColumnsError` if `source` has no known layout.
    """
    mapping = options.mapping or {}
    is_file = isinstance(source, Path) and source.is_file()
    if is_file and detect_file_format(source) == SQLITE:
        return _read_database(source, options)
    if mapping and is_file and source.name not in mapping:
        # `add` reads a review list with the options of the data that it was made from.
        with suppress(CabKgcError):
            raw_data = read_by_layout(replace(options, mapping=None, tables=None))
            if raw_data.is_review_list:
                return raw_data
    if mapping and is_file and detect_file_format(source) in (RDF, OBO):
        raise CabKgcError(f"{source} has no columns to map. Leave out --mapping.")
    if mapping and _needs_whole_tables(mapping):
        return _read_database(source, options)
    try:
        return read_by_layout(options)
    except UnknownColumnsError as error:
        # A pipe can be read only once, and a model's JSON files are no tables.
        is_unusable = isinstance(source, Path) and not (is_file or source.is_dir())
        if is_unusable or (isinstance(source, Path) and (source / MODEL_GRAPH_FILENAME).exists()):
            raise
        layout_error = error
    if options.tables:
        options.tables.clear()
    return _read_database(source, options, layout_error)


def _needs_whole_tables(mapping: SourceMapping) -> bool:
    """Return False if `mapping` has only nodes and edges, which the readers of layouts can take."""
    columns = [column for table in mapping.values() for column in table.columns.values()]
    return (
        all(column.role != "tail" for column in columns)
        or any(column.role == "reference" or column.refers_to for column in columns)
        or any(table.layout == PLAIN_LAYOUT.name for table in mapping.values())
    )


def _read_database(
    source: Any, options: ReadOptions, layout_error: UnknownColumnsError | None = None
) -> RawGraphData:
    """Read all tables of `source`, by the user's mapping or else by an inferred one.

    `layout_error` says why `source` has no known layout. It is raised if `source` has no header.
    """
    reader = DatasetReader(options)
    is_directory = isinstance(source, Path) and source.is_dir()
    try:
        tables = _read_directory(source, reader) if is_directory else _read_tables(source, reader)
    except UnknownColumnsError:
        if layout_error is None:
            raise
        raise layout_error from None
    mapping = options.mapping or infer_mapping(tables, options.build_schema())
    if not any(table.list_labels("tail", "reference") for table in mapping.values()):
        raise _make_no_links_error(source, tables, mapping, options, layout_error)
    if layout_error and is_directory:
        mapped_paths = {tables[name].location.path for name in mapping if name in tables}
        if not (options.mapping or mapped_paths.issuperset(list_split_files(source))):
            raise layout_error
    if len(tables) == len(mapping) == 1:  # a mapping also serves other files of the same shape
        mapping = _rename_only_table(mapping, *tables)
    if missing := [name for name in mapping if name not in tables]:
        names = [path.name for path in list_table_files(source)] if is_directory else list(tables)
        raise CabKgcError(
            f"The mapping has the table {missing[0]!r}, which is missing or empty. The data has "
            f"{', '.join(map(repr, names))[:300]}. Rename or remove it in the mapping."
        )
    sources: dict[str, list[Any]] = {}
    default_split = "train" if any(table.split for table in mapping.values()) else UNSPLIT
    for contents in read_mapped_tables(tables, mapping, options.build_schema()):
        assert contents.source_table
        sources.setdefault(contents.source_table.mapping.split or default_split, []).append(
            contents
        )
    read_paths = [path for name in mapping if (path := tables[name].location.path)]
    auxiliary_files = find_auxiliary_files(source, options) if is_directory else {}
    raw_data = reader.read_all(sources | auxiliary_files)
    unread = [name for name, table in tables.items() if name not in mapping and table.location.part]
    notes = [f"Tables passed over, since nothing links them: {', '.join(unread)}."] * bool(unread)
    if is_directory:
        files = {UNSPLIT: read_paths} | auxiliary_files
        notes += describe_unread_files(source, files)
        raw_data = replace(raw_data, read_paths=list_read_paths(files))
    return replace(raw_data, notes=(*raw_data.notes, *notes))


def _rename_only_table(mapping: SourceMapping, name: str) -> SourceMapping:
    (table,) = mapping.values()
    columns = {
        label: replace(column, refers_to=column.refers_to and name)
        for label, column in table.columns.items()
    }
    return {name: replace(table, columns=columns)}


def _read_directory(directory: Path, reader: DatasetReader) -> dict[str, Table]:
    mapping, tables = reader.options.mapping, {}
    paths = list_table_files(directory)
    if not paths and list_parquet_shards(directory):
        return _read_tables(directory, reader)
    for path in paths:
        name = path.relative_to(directory).as_posix()
        if mapping and not any(key == name or key.startswith(f"{name}/") for key in mapping):
            continue
        try:
            parts = _read_tables(path, reader)
        except CabKgcError as error:
            is_free_form = normalize_filename(path).suffix in _FREE_FORM_SUFFIXES
            if mapping or not (is_free_form or isinstance(error, EmptyTableError)):
                raise
            continue
        for table in parts.values():
            # A list that `complete` or `audit` saved beside the tables is not one of them.
            if mapping or not is_export_header(table.names):
                tables[name if len(parts) == 1 else f"{name}/{table.name}"] = table
    new_names = {(table.location.path, table.name): name for name, table in tables.items()}
    for name, table in tables.items():
        if table.location.part and "/" not in name:
            table.stem = Path(name).stem  # rather than Sheet1
        table.name = name
        table.foreign_keys = [
            foreign_key._replace(table=new_names[table.location.path, foreign_key.table])
            for foreign_key in table.foreign_keys
        ]
    return tables


def _read_tables(source: Any, reader: DatasetReader) -> dict[str, Table]:
    """Read the tables of one file or in-memory object, by name."""
    schema = replace(WHOLE_TABLE_SCHEMA, tracks_rows=True)
    if not isinstance(source, Path):
        parts = list_nested_tables(source) or {"": unwrap_rows(source, "the table")}
        return _build_tables(
            {
                part: select_columns(rows, schema, f"the table {part}".strip())
                for part, rows in parts.items()
            },
            None,
        )
    file, format_name = InputFile(source, reader.options.encoding), detect_file_format(source)
    if format_name == SQLITE:
        return read_sqlite_tables(source)
    if format_name == EXCEL:
        return _build_tables(read_all_sheets(file, schema), source)
    parts = list_nested_tables(read_json_document(file)) if format_name == JSON else {}
    selections = {
        part: select_from_list(rows, schema, SourceContext(f"{source}, {part!r}"))
        for part, rows in parts.items()
    }
    selections = selections or {"": read_table_file(file, schema)}
    reader.notes += file.describe_encoding()
    return _build_tables(selections, source)


def _build_tables(selections: Mapping[str, SelectedColumns], path: Path | None) -> dict[str, Table]:
    tables = {}
    for part, selection in selections.items():
        name = part or (path.name if path else IN_MEMORY_TABLE_NAME)
        source_name = ", ".join(filter(None, (str(path or ""), part))) or "the table"
        if part:  # `read_table_file` has done this for other tables
            selection = drop_repeated_headers(selection, WHOLE_TABLE_SCHEMA, source_name)
        if selection.names and all(name.startswith("?") for name in selection.names):
            selection = selection._replace(table=_strip_literal_syntax(selection.table))
        selection = _drop_footer(selection)
        if len(selection.table) and selection.names:
            location = replace(selection.location, path=path, part=part)
            tables[name] = Table.from_selection(
                selection._replace(location=location), name, source_name
            )
    return tables


def _drop_footer(selection: SelectedColumns) -> SelectedColumns:
    """Drop a last row that sums up the table, or closes the code block that it was copied from."""
    table = selection.table
    if len(table) < 2 or not selection.location.header_row:
        return selection
    *cells, row_number = (column[-1].as_py() for column in table.columns)
    texts = [cell for cell in cells if re.search(r"[^\W\d]|`", cell)]
    if len(texts) != 1 or not _FOOTER_PATTERN.fullmatch(texts[0]):
        return selection
    note = f"row {row_number}, {texts[0]!r}, passed over."
    return selection._replace(table=table[:-1], notes=(*selection.notes, note))


def _strip_literal_syntax(table: pa.Table) -> pa.Table:
    """Reduce the literals of SPARQL's TSV results, such as "Paris"@en, to their texts."""
    columns = [
        pc.replace_substring_regex(cells, _LITERAL_PATTERN, r"\1")
        if cells.type == pa.string()
        else cells
        for cells in table.columns
    ]
    return pa.table(columns, table.column_names)


def _make_no_links_error(
    source: Any,
    tables: Mapping[str, Table],
    mapping: SourceMapping,
    options: ReadOptions,
    layout_error: UnknownColumnsError | None,
) -> CabKgcError:
    if options.mapping:
        return CabKgcError(
            "The mapping has no column with the role `tail` or `reference`, so it gives no facts. "
            "Give a table either a head and a tail, or a key and a reference."
        )
    if not mapping:
        expected = (
            f"the columns {', '.join(map(str, options.columns))}" if options.columns else "rows"
        )
        return layout_error or CabKgcError(
            f"{_describe(source)} has no table with {expected}. Check it."
        )
    is_path = isinstance(source, Path)
    problem = str(layout_error)
    if layout_error is None or (len(tables) > 1 and not (is_path and source.is_dir())):
        problem = f"No column of {_list_names(list(tables))} links one entity to another."
    elif isinstance(layout_error, HeaderlessRowError) and len(tables) == 1:
        (table,) = tables.values()
        problem = (
            f"Cannot tell which columns of {table.source_name} ({', '.join(table.names)[:300]}) "
            f"hold the facts. {COLUMNS_ADVICE}"
        )
    command = shlex.join(["cabkgc", "inspect", str(source), "--output", "mapping.yaml"])
    writer = f"`{command}`" if is_path else 'cabkgc_hf.inspect(data, output="mapping.yaml")'
    option = "--mapping" if is_path else "mapping="
    return NoLinksError(
        f"{problem} To give each column a role yourself, edit the file that {writer} writes, and "
        f"pass it with {option}.",
        mapping,
    )


def _describe(source: Any) -> str:
    return str(source) if isinstance(source, Path) else "The data"


def _list_names(names: Sequence[str]) -> str:
    return f"the table{'s' * (len(names) > 1)} {', '.join(names)[:300]}"
