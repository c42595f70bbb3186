"""Streaming export of a triple list to CSV, TSV, Parquet or an Excel workbook.

The last column is left empty for verdicts. The workbook is formatted for manual review.
"""

import csv
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from cabkgc_hf.data.list_format import (
    EXPLANATIONS_COLUMN,
    VERDICT_COLUMN,
    WORKBOOK_EXPLANATION_COLUMNS,
    ListFormat,
    escape_cell,
    escape_delimited_cell,
)
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS
from cabkgc_hf.errors import CabKgcError

TripleRecords = Iterator[Mapping[str, Any]]
_PARQUET_BATCH_ROWS = 50_000


_WIDTH_SAMPLE_ROWS = 200
# In characters. The padding leaves space for the filter button.
_MAX_COLUMN_WIDTH, _MAX_EXPLANATION_WIDTH, _COLUMN_PADDING = 28, 52, 5
MAX_CELL_LENGTH = 32_767  # in characters; openpyxl truncates longer text
MAX_EXCEL_ROWS = 1_048_575  # excluding the header


def check_excel_row_limit(path: str | os.PathLike[str], row_count: int) -> None:
    """Raise `CabKgcError` if `path` is a workbook, and `row_count` rows do not fit in a sheet."""
    if row_count > MAX_EXCEL_ROWS and Path(path).suffix.lower() == ".xlsx":
        raise CabKgcError(
            f"An Excel sheet holds {MAX_EXCEL_ROWS:,} facts, so {row_count:,} do not fit in "
            f"{path}. Ask for fewer, or write .csv or .parquet."
        )


def check_cell_length(ids: Iterable[str]) -> None:
    """Raise `CabKgcError` if a cell of Excel would truncate one of `ids`."""
    if len(longest := max(ids, key=len)) > MAX_CELL_LENGTH:
        raise CabKgcError(
            f"The id that starts {longest[:40]!r} is too long for a cell of Excel. "
            "Write .parquet instead."
        )


def write_delimited(
    path: Path,
    list_format: ListFormat,
    has_explanations: bool,
    records: TripleRecords,
    separator: str,
) -> None:
    """Write `records` as CSV or TSV, with text escaped against formula injection.

    Args:
        path: The output file.
        list_format: The format of the list.
        has_explanations: Whether the records have `reasons`.
        records: Mappings with `list_format.columns` as keys.
        separator: The field delimiter.
    """
    # Without the byte-order mark, Excel decodes the file with the system's code page.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(_build_header(list_format, has_explanations))
        writer.writerows(
            _format_row(record, list_format, escape_delimited_cell) for record in records
        )


def write_parquet(
    path: Path, list_format: ListFormat, has_explanations: bool, records: TripleRecords
) -> None:
    """Write `records` as Parquet, without escaping. See `write_delimited` for the arguments."""
    from pyarrow import parquet

    schema = pa.schema(
        [
            (name, "double" if name == list_format.score_column else "utf8")
            for name in _build_header(list_format, has_explanations)
        ]
    )
    rows = (_format_row(record, list_format, str) for record in records)
    with parquet.ParquetWriter(path, schema) as writer:
        while batch := list(islice(rows, _PARQUET_BATCH_ROWS)):
            writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))


def format_base_cells(
    record: Mapping[str, Any], list_format: ListFormat, format_text: Callable[[str], str]
) -> list[Any]:
    """Return the cells of `list_format.columns`, applying `format_text` to all but the score."""
    return [
        float(record[name]) if name == list_format.score_column else format_text(record[name])
        for name in list_format.columns
    ]


def _build_header(list_format: ListFormat, has_explanations: bool) -> list[str]:
    return [*list_format.columns, *[EXPLANATIONS_COLUMN] * has_explanations, VERDICT_COLUMN]


def _format_row(
    record: Mapping[str, Any], list_format: ListFormat, format_text: Callable[[str], str]
) -> list[Any]:
    explanations = (
        [" | ".join(explanation["text"] for explanation in record[EXPLANATIONS_COLUMN])]
        if EXPLANATIONS_COLUMN in record
        else []
    )
    return [
        *format_base_cells(record, list_format, format_text),
        *map(format_text, explanations),
        "",
    ]


def write_workbook(
    path: Path, list_format: ListFormat, has_explanations: bool, records: TripleRecords
) -> None:
    """Write `records` as an Excel workbook. See `write_delimited` for the arguments."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Alignment, Font, NamedStyle
    from openpyxl.utils import get_column_letter

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet(list_format.title)
    sheet.freeze_panes = "A2"
    # The format @ keeps a cell typed as text even if it is edited.
    for name, number_format, is_bold in (
        ("text", "@", False),
        ("figure", "0.000", False),
        ("heading", "@", True),
    ):
        font = Font(name="Calibri", size=11, bold=is_bold)
        alignment = Alignment(vertical="top", wrap_text=True)
        workbook.add_named_style(
            NamedStyle(name, font, alignment=alignment, number_format=number_format)
        )
    header = [
        *list_format.columns,
        *WORKBOOK_EXPLANATION_COLUMNS * has_explanations,
        VERDICT_COLUMN,
    ]
    rows = (_format_workbook_row(record, list_format) for record in records)
    sample = list(islice(rows, _WIDTH_SAMPLE_ROWS))
    for column_index, name in enumerate(header):
        texts = [name, *(row[column_index] for row in sample if isinstance(row[column_index], str))]
        width = min(
            max(map(len, texts)),
            _MAX_EXPLANATION_WIDTH if name in WORKBOOK_EXPLANATION_COLUMNS else _MAX_COLUMN_WIDTH,
        )
        sheet.column_dimensions[get_column_letter(column_index + 1)].width = width + _COLUMN_PADDING

    def make_cell(value: str | float, style: str = "text") -> Any:
        cell = WriteOnlyCell(sheet, value)
        cell.style = style if isinstance(value, str) else "figure"
        if isinstance(value, str):
            cell.data_type = "s"  # openpyxl treats a string that starts with = as a formula
        return cell

    with closing(sheet):
        sheet.append([make_cell(name, "heading") for name in header])
        last_row = 1
        for row in chain(sample, rows):
            sheet.append([None if value == "" else make_cell(value) for value in row])
            last_row += 1
        _add_review_controls(sheet, get_column_letter(len(header)), last_row)
    workbook.save(path)


def _add_review_controls(sheet: Any, last_column: str, last_row: int) -> None:
    """Add an auto-filter to `sheet`, and an accept/reject dropdown to its last column."""
    from openpyxl.worksheet.datavalidation import DataValidation

    sheet.auto_filter.ref = f"A1:{last_column}{last_row}"
    validation = DataValidation(
        type="list",
        formula1='"accept,reject"',
        sqref=f"{last_column}2:{last_column}{max(last_row, 2)}",
        allow_blank=True,
        showInputMessage=True,
        prompt="accept: the fact is true. reject: it is false.",
    )
    sheet.data_validations.append(validation)


def _format_workbook_row(record: Mapping[str, Any], list_format: ListFormat) -> list[Any]:
    cells = format_base_cells(record, list_format, escape_cell)
    check_cell_length(cells[: len(TRIPLE_COLUMNS)])
    if EXPLANATIONS_COLUMN in record:
        texts = [escape_cell(explanation["text"]) for explanation in record[EXPLANATIONS_COLUMN]]
        cells += texts + [""] * (len(WORKBOOK_EXPLANATION_COLUMNS) - len(texts))
    return [*cells, ""]
