"""Reading of a single file of triples, names, types or ids, in any supported format."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.iris import expand_term_names
from cabkgc_hf.data.readers.columns import ColumnMapping
from cabkgc_hf.data.readers.delimited import read_delimited_cells
from cabkgc_hf.data.readers.file_access import (
    EXCEL,
    RDF,
    TEXT,
    FilePath,
    InputFile,
    detect_file_format,
)
from cabkgc_hf.data.readers.graph_files import read_graph_file, read_table_file
from cabkgc_hf.data.readers.nodes import (
    collect_texts_by_id,
    collect_types_by_id,
    group_types,
    zip_columns,
)
from cabkgc_hf.data.readers.rdf import RdfReader
from cabkgc_hf.data.readers.spreadsheets import open_sheets, select_only_sheet
from cabkgc_hf.data.readers.table_schemas import (
    ID_LIST_SCHEMA,
    TEXTS_SCHEMA,
    TYPES_SCHEMA,
    ColumnSpec,
    TableSchema,
)
from cabkgc_hf.errors import CabKgcError


def read_triples(
    path: FilePath, columns: ColumnSpec = None, encoding: str | None = None
) -> pa.Table:
    """Read the triples of every row of a file, including rows labeled false.

    Args:
        path: The file to read.
        columns: The header names or 1-based positions of the head, relation and tail columns. Two
            items select the head and tail of pairs, whose relation is named after the tail column.
            RDF and OBO files have no columns to select.
        encoding: The text encoding, or None to detect it.

    Returns:
        A table with the string columns head, relation and tail, in file order and with duplicates.
    """
    return read_graph_file(InputFile(path, encoding), columns, RdfReader()).triples


def read_texts(path: FilePath | InputFile) -> dict[str, str]:
    """Read a map from id to name or description. A text may be empty."""
    table = read_table_file(
        path if isinstance(path, InputFile) else InputFile(path), TEXTS_SCHEMA
    ).table
    return collect_texts_by_id(table["id"], table["text"], str(path))


def read_types(path: FilePath, encoding: str | None = None) -> dict[str, list[str]]:
    """Read a map from entity id to types. In RDF, the types are the objects of rdf:type."""
    source = InputFile(path, encoding)
    if detect_file_format(source.path) == RDF:
        return extract_rdf_types(read_triples(path, encoding=encoding))
    table = read_table_file(source, TYPES_SCHEMA).table
    return collect_types_by_id(table["id"], table["type"])


def extract_rdf_types(triples: pa.Table) -> dict[str, list[str]]:
    """Return a map from entity id to types, from the rdf:type rows of `triples`."""
    type_triples = triples.filter(pc.field("relation").isin(list(expand_term_names("type"))))
    return group_types(zip_columns(type_triples["head"], type_triples["tail"]))


def read_ids(path: FilePath, encoding: str | None = None) -> list[str]:
    """Read ids or names, one per line or from a table's first column. A header is optional."""
    return read_table_file(InputFile(path, encoding), ID_LIST_SCHEMA).table["id"].to_pylist()


def read_cells(
    path: FilePath,
    is_header: Callable[[Sequence[str]], bool],
    columns: tuple[str, ...],
    encoding: str | None = None,
) -> list[tuple[str, list[str]]]:
    """Read every row of a delimited text file or a workbook as stripped strings.

    Args:
        path: The file to read.
        is_header: A predicate on a row's cells. The detected separator is the one that splits a
            line into cells that satisfy it.
        columns: Example header names, for error messages.
        encoding: The text encoding, or None to detect it.

    Returns:
        For each row, its location (for error messages) and its cells.
    """
    source = InputFile(path, encoding)
    if (format_name := detect_file_format(source.path)) == EXCEL:
        with open_sheets(source) as sheets:
            rows, unit = list(select_only_sheet(sheets, source)[1]), "row"
    elif format_name == TEXT:
        table_schema = TableSchema(
            columns,
            lambda cells, *_: ColumnMapping({}) if is_header(cells) else None,
            id_column_count=1,
        )
        rows, unit = read_delimited_cells(source, table_schema), "line"
    else:
        raise CabKgcError(f"Cannot read {format_name} files such as {path}. Save it as TSV or CSV.")
    return [
        (f"{path}, {unit} {row_number}", [cell.strip() for cell in row]) for row_number, row in rows
    ]
