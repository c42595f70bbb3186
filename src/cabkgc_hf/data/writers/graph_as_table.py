"""Export of a whole graph as one table: CSV, TSV, Parquet, JSON, JSON Lines or Excel."""

import codecs
import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import pyarrow as pa

from cabkgc_hf.data.list_format import escape_cell, escape_delimited_cell
from cabkgc_hf.data.writers.graph_tables import (
    ExportReport,
    GraphTables,
    build_triple_table,
    decode_table,
    iter_table_rows,
)
from cabkgc_hf.data.writers.tables import check_cell_length, check_excel_row_limit
from cabkgc_hf.data.writers.text_columns import (
    concat_texts,
    iter_batches,
    map_matching_texts,
    write_texts,
)

# These match every text that the conversion changes, so that Python sees few others.
_MAY_NEED_CELL_ESCAPE = r"""[\p{Cc}\x{fffe}\x{ffff}",;\\]|_x|^[-=+@'\pZ]|\pZ$"""
_MAY_NEED_JSON_ESCAPE = r'[\p{Cc}"\\]'


def write_graph_delimited(
    path: Path, graph: GraphTables, report: ExportReport, separator: str
) -> None:
    """Write CSV or TSV, with text escaped against formula injection as in a review list."""

    def format_cell(text: str) -> str:
        cell = escape_delimited_cell(text)
        return '"' + cell.replace('"', '""') + '"' if separator in cell or '"' in cell else cell

    table = _build_table(graph, report, _MAY_NEED_CELL_ESCAPE, format_cell)
    with path.open("wb") as file:
        # Without the byte-order mark, Excel decodes the file with the system's code page.
        file.write(codecs.BOM_UTF8 + f"{separator.join(table.column_names)}\n".encode())
        for batch in map(decode_table, iter_batches(table)):
            parts = [part for column in batch.columns for part in (column, separator)]
            write_texts(file, *parts[:-1], "\n")


def write_graph_json(path: Path, graph: GraphTables, report: ExportReport, is_array: bool) -> None:
    """Write an object for each triple, one per line, in an array if `is_array`."""
    encode = partial(json.dumps, ensure_ascii=False)
    table = _build_table(graph, report, _MAY_NEED_JSON_ESCAPE, lambda text: encode(text)[1:-1])
    with path.open("wb") as file:
        for index, batch in enumerate(map(decode_table, iter_batches(table))):
            parts = [
                part for name in batch.column_names for part in (f'"{name}": "', batch[name], '", ')
            ]
            records = concat_texts("{", *parts[:-1], '"}')
            if is_array:
                write_texts(file, ",\n" if index else "[\n", records[:1])
                write_texts(file, ",\n", records[1:])
            else:
                write_texts(file, records, "\n")
        file.write(b"\n]\n" * is_array)


def write_graph_parquet(path: Path, graph: GraphTables, report: ExportReport) -> None:
    """Write Parquet, without escaping."""
    from pyarrow import parquet

    table = _build_table(graph, report)
    schema = pa.schema([(name, pa.string()) for name in table.column_names])
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in iter_batches(table):
            writer.write_table(decode_table(batch))


def write_graph_workbook(path: Path, graph: GraphTables, report: ExportReport) -> None:
    """Write an Excel workbook whose cells are all typed as text."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    check_excel_row_limit(path.name, len(graph.triples))
    table = _build_table(graph, report, _MAY_NEED_CELL_ESCAPE, escape_cell)
    workbook = Workbook(write_only=True)
    with closing(workbook.create_sheet("Facts")) as sheet:
        sheet.freeze_panes = "A2"
        sheet.append(table.column_names)
        for batch in map(decode_table, iter_batches(table)):
            for row in iter_table_rows(batch):
                check_cell_length(row[:3])
                cells = [WriteOnlyCell(sheet, text) if text else None for text in row]
                for cell in filter(None, cells):
                    cell.data_type = "s"  # openpyxl treats a leading = as a formula
                sheet.append(cells)
    workbook.save(path)


def _build_table(
    graph: GraphTables,
    report: ExportReport,
    pattern: str | None = None,
    escape: Callable[[str], str] = str,
) -> pa.Table:
    """Return the triple table, with `escape` applied to the distinct texts that match `pattern`."""
    if len(graph.values):
        report.notes.append(
            f"A table of facts has no column for attribute values ({len(graph.values):,}). "
            "To keep them, write .graphml or .ttl."
        )
    report.notes += graph.describe_omitted_axioms()
    table = build_triple_table(graph)
    if pattern is None:
        return table
    arrays = (column.chunk(0) for column in table.columns)
    columns = [
        pa.DictionaryArray.from_arrays(
            array.indices, map_matching_texts(array.dictionary, pattern, escape)
        )
        for array in arrays
    ]
    return pa.table(columns, table.column_names)
