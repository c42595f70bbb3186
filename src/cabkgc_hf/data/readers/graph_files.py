"""Dispatch a file or an in-memory table to the reader for its format and layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.readers.columns import ColumnMapping
from cabkgc_hf.data.readers.delimited import read_delimited
from cabkgc_hf.data.readers.edges import get_pair_relation, read_edges
from cabkgc_hf.data.readers.file_access import (
    EXCEL,
    GRAPHML,
    JSON,
    OBO,
    PARQUET,
    RDF,
    TEXT,
    XML,
    InputFile,
    detect_file_format,
    normalize_filename,
)
from cabkgc_hf.data.readers.graph_objects import read_graph_object
from cabkgc_hf.data.readers.headers import drop_repeated_headers, resolve_first_row
from cabkgc_hf.data.readers.json_files import read_json, read_json_document, select_from_json
from cabkgc_hf.data.readers.json_shapes import list_sparql_statements, unwrap_rows
from cabkgc_hf.data.readers.layouts import OPENKE_ID_MAPS, OPENKE_LAYOUT, OPENKE_SPLITS
from cabkgc_hf.data.readers.node_link import find_node_link, read_graphml, read_node_link
from cabkgc_hf.data.readers.obo import read_obo
from cabkgc_hf.data.readers.parquet_files import read_parquet
from cabkgc_hf.data.readers.rdf import RdfReader
from cabkgc_hf.data.readers.spreadsheets import read_spreadsheet
from cabkgc_hf.data.readers.table_schemas import (
    ColumnSpec,
    ParsedContents,
    SelectedColumns,
    TableSchema,
    build_triple_schema,
)
from cabkgc_hf.data.readers.tables import is_instance, select_columns
from cabkgc_hf.data.readers.wide_tables import infer_pair_id_spaces
from cabkgc_hf.data.readers.xml_files import read_root_element_name
from cabkgc_hf.errors import CabKgcError

_TABLE_READERS = {
    TEXT: read_delimited,
    PARQUET: read_parquet,
    JSON: read_json,
    EXCEL: read_spreadsheet,
}
_OPENKE_ORDER = (1, 3, 2)
_OPENKE_ID_MAP_SCHEMA = TableSchema(
    ("id", "number"), lambda *_: None, id_column_count=2, has_count_line=True
)


def read_graph_file(
    source: InputFile,
    columns: ColumnSpec,
    rdf_reader: RdfReader,
    pair_relation: str = "",
    schema: TableSchema | None = None,
) -> ParsedContents:
    """Read the triples and labels of one file in any supported format.

    Args:
        source: The file to read.
        columns: The columns that the user chose, or None to detect them.
        rdf_reader: Accumulates RDF labels across files.
        pair_relation: The relation to use if the layout has no relation column.
        schema: How to read a table. The default finds `columns`, and skips no row.
    """
    schema = schema or build_triple_schema(columns)
    format_name = detect_file_format(source.path)
    source_name = str(source)
    if format_name == XML:
        format_name = GRAPHML if read_root_element_name(source) == "graphml" else RDF
    document = read_json_document(source) if format_name == JSON else None
    if format_name == RDF or _is_json_ld(document):
        return rdf_reader.read(source)
    if statements := list_sparql_statements(document):
        return rdf_reader.read_sparql_terms(statements)
    if format_name == OBO:
        return read_obo(source)
    if graph := read_graphml(source) if format_name == GRAPHML else find_node_link(document):
        return read_node_link(graph, source_name, columns, schema)
    if format_name == TEXT and normalize_filename(source.path).stem in (
        *OPENKE_SPLITS,
        "triple2id",
    ):
        return _read_openke(source, columns, schema.tracks_rows)
    if format_name == JSON:
        selection = drop_repeated_headers(
            select_from_json(document, source, schema), schema, source_name
        )
    else:
        selection = read_table_file(source, schema)
    selection = resolve_first_row(selection, schema, source_name)
    return _read_selection(selection, columns, schema, source_name, pair_relation)


def read_graph_table(
    table: Any, columns: ColumnSpec, rdf_reader: RdfReader, schema: TableSchema
) -> ParsedContents:
    """Read an in-memory table or graph object. The other arguments are as in `read_graph_file`."""
    if isinstance(table, Iterator) or is_instance(table, "rdflib.query", "Result"):
        table = list(table)
    if is_instance(table, "rdflib", "Graph") or (columns is None and _has_rdflib_triples(table)):
        return rdf_reader.read_rdflib(table)
    if statements := list_sparql_statements(table):
        return rdf_reader.read_sparql_terms(statements)
    source_name = "the table"
    if contents := read_graph_object(table, columns, schema):
        return contents
    selection = drop_repeated_headers(
        select_columns(unwrap_rows(table, source_name), schema, source_name), schema, source_name
    )
    return _read_selection(selection, columns, schema, source_name)


def read_table_file(source: InputFile, schema: TableSchema) -> SelectedColumns:
    """Read the columns that `schema` requires from a file in a tabular format."""
    if (format_name := detect_file_format(source.path)) not in _TABLE_READERS:
        columns = ", ".join(schema.columns) or "columns"
        raise CabKgcError(f"{source} is {format_name}. Expected a table of {columns}.")
    return drop_repeated_headers(_TABLE_READERS[format_name](source, schema), schema, str(source))


def find_openke_id_maps(path: Path) -> dict[str, Path]:
    """Find the entity2id and relation2id files next to an OpenKE split, keyed by stem."""
    siblings = path.expanduser().parent.glob("*2id.*")
    return {
        stem: sibling
        for sibling in siblings
        if (stem := normalize_filename(sibling).stem) in OPENKE_ID_MAPS
    }


def _read_selection(
    selection: SelectedColumns,
    columns: ColumnSpec,
    schema: TableSchema,
    source_name: str,
    pair_relation: str = "",
) -> ParsedContents:
    if (tail_name := get_pair_relation(selection, columns)) and not selection.mapping.layout:
        mapping = selection.mapping._replace(id_spaces=infer_pair_id_spaces(selection))
        selection = selection._replace(mapping=mapping)
    contents = read_edges(selection, source_name, tail_name or pair_relation)
    return contents if schema.detects_triple_columns else replace(contents, assumed_positions=())


def _has_rdflib_triples(table: Any) -> bool:
    first_row = next(iter(table), None) if isinstance(table, list | tuple | set) else None
    if not isinstance(first_row, tuple) or len(first_row) != 3:
        return False
    return all(is_instance(term, "rdflib.term", "Identifier") for term in first_row)


def _is_json_ld(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    return isinstance(first, dict) and not first.keys().isdisjoint(("@context", "@graph", "@id"))


def _read_openke(source: InputFile, columns: ColumnSpec, tracks_rows: bool) -> ParsedContents:
    schema = replace(
        build_triple_schema(columns or _OPENKE_ORDER),
        has_count_line=True,
        preset=ColumnMapping({}, OPENKE_LAYOUT),
        tracks_rows=tracks_rows,
    )
    contents = _read_selection(read_table_file(source, schema), columns, schema, str(source))
    for stem, path in sorted(find_openke_id_maps(source.path).items()):
        id_map = read_table_file(
            InputFile(path, source.explicit_encoding), _OPENKE_ID_MAP_SCHEMA
        ).table
        for role in OPENKE_ID_MAPS[stem]:
            indices = contents.rows[role]
            ids = id_map["id"].take(pc.index_in(indices, id_map["number"]))
            if ids.null_count:
                raise CabKgcError(
                    f"{source} has the {role} {indices.filter(ids.is_null())[0].as_py()!r}, which "
                    f"{path.name} lacks. Expected lines of head, tail and relation numbers in the "
                    "first, and of an id and its number in the second."
                )
            position = contents.rows.column_names.index(role)
            contents.rows = contents.rows.set_column(position, role, ids.cast(pa.string()))
        contents.notes.append(f"ids from {path.name}.")
    return contents
