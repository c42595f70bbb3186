"""Read the sheets of an Excel workbook, and detect ids that Excel converted to other types."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from cabkgc_hf.data.readers.columns import UnknownColumnsError, get_empty_sample
from cabkgc_hf.data.readers.file_access import DecodedSizeLimit, InputFile, check_decompressed_size
from cabkgc_hf.data.readers.headers import Row, SourceContext
from cabkgc_hf.data.readers.rows import EmptyTableError, NonTextCell, read_typed_rows
from cabkgc_hf.data.readers.table_schemas import SelectedColumns, TableSchema
from cabkgc_hf.errors import CabKgcError, get_first_line

Sheets = dict[str, Iterator[Row]]  # by title
_SHEET_SAMPLE_ROWS = 20
_EXACT_INTEGER_LIMIT = 10**15  # Excel turns further digits into zeros
_RESCALING_FORMAT = re.compile(r"%|E[+-]", re.IGNORECASE)
# How a workbook stores a control character, such as the _x000D_ of a line break.
_CONTROL_CHARACTER_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f])_")
_EMPTY_CELL_ADVICE = (
    " Fill it in. Merged cells and formulas that were never calculated count as empty."
)


def read_spreadsheet(source: InputFile, schema: TableSchema) -> SelectedColumns:
    """Read the columns that `schema` requires from the one sheet of a workbook that has them."""
    with open_sheets(source) as sheets:
        # A graph's other sheets may hold its nodes, so `readers/databases.py` reads them all.
        if len(sheets) > 1 and not (schema.skips_incomplete_rows and "head" in schema.columns):
            sheets = _filter_sheets(sheets, partial(_has_header, schema, str(source)))
        title, rows = select_only_sheet(sheets, source)
        return _read_sheet(title, rows, schema, str(source))


def read_all_sheets(source: InputFile, schema: TableSchema) -> dict[str, SelectedColumns]:
    """Read each sheet of a workbook that holds a table with data rows, by title."""
    tables = {}
    with open_sheets(source) as sheets:
        for title, rows in sheets.items():
            with suppress(EmptyTableError):
                tables[title] = _read_sheet(title, rows, schema, f"{source}, sheet {title!r}")
    return tables


def select_only_sheet(sheets: Sheets, source: InputFile) -> tuple[str, Iterator[Row]]:
    """Return the title and rows of the only one of `sheets`, which is empty if there is none."""
    if len(sheets) > 1:
        raise UnknownColumnsError(
            f"{source} has several sheets that hold tables: {', '.join(map(repr, sheets))}. "
            "Hide or delete all but the one to read."
        )
    return next(iter(sheets.items()), ("", iter(())))


def _read_sheet(
    title: str, rows: Iterator[Row], schema: TableSchema, source_name: str
) -> SelectedColumns:
    origin = SourceContext(source_name, empty_cell_advice=_EMPTY_CELL_ADVICE)
    selection = read_typed_rows(rows, schema, origin)
    return selection._replace(location=replace(selection.location, part=title))


def _filter_sheets(sheets: Sheets, predicate: Callable[[list[Row]], bool]) -> Sheets:
    """Keep the sheets whose first rows satisfy `predicate`, or all of them if none do."""
    samples = {title: list(islice(rows, _SHEET_SAMPLE_ROWS)) for title, rows in sheets.items()}
    titles = [title for title, sample in samples.items() if predicate(sample)] or samples
    return {title: chain(samples[title], sheets[title]) for title in titles}


def _has_header(schema: TableSchema, source_name: str, rows: list[Row]) -> bool:
    return any(schema.find_columns(cells, source_name, get_empty_sample) for _, cells in rows)


def _is_table(rows: list[Row]) -> bool:
    return sum(sum(map(bool, cells)) > 1 for _, cells in rows) > 1


@contextmanager
def open_sheets(source: InputFile) -> Iterator[Sheets]:
    """Yield the non-empty rows of each visible worksheet. Notes give way to sheets with tables."""
    # Unlike faster readers, openpyxl streams, and exposes error cells and number formats.
    import openpyxl

    path = source.path
    with source.open_bytes() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # warnings about unsupported styles
        try:
            _check_archive(file, path)
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                yield _list_sheets(workbook, source)
        except CabKgcError:
            raise
        except Exception as error:  # openpyxl raises arbitrary exceptions for a corrupt file
            raise CabKgcError(
                f"Cannot read {path} as a spreadsheet ({get_first_line(error)}). "
                "Save it again as .xlsx, without a password."
            ) from error


def _check_archive(file: BinaryIO, path: Path) -> None:
    with zipfile.ZipFile(file) as archive:  # zipfile never reads more than a member's declared size
        decompressed_bytes = sum(member.file_size for member in archive.infolist())
    check_decompressed_size(decompressed_bytes, path.expanduser().stat().st_size, path)


def _list_sheets(workbook: Any, source: InputFile) -> Sheets:
    sheets: Sheets = {}
    size_limit = DecodedSizeLimit(source)
    for sheet in workbook.worksheets:
        rows = _iter_nonempty_rows(sheet, size_limit)
        if sheet.sheet_state == "visible" and (first_row := next(rows, None)):
            sheets[sheet.title] = chain([first_row], rows)
    return _filter_sheets(sheets, _is_table)


def _iter_nonempty_rows(sheet: Any, size_limit: DecodedSizeLimit) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers declare too small a range, which would lose rows
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_convert_cell_to_text(cell) for cell in row]
        size_limit.consume(sum(map(len, cells)))
        if "".join(cells).strip():
            yield row_number, cells


def _convert_cell_to_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return NonTextCell(
            value, f"the error {value}. Correct the formula, or type the id as text."
        )
    if isinstance(value, str):
        return (
            _CONTROL_CHARACTER_ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
            if "_x" in value
            else value
        )
    if isinstance(value, bool):
        return _make_non_text_cell("the truth value", value)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date | time | timedelta):
        return _make_non_text_cell("the date or time", value)
    number_format = cell.number_format
    if value % 1 or abs(value) >= _EXACT_INTEGER_LIMIT or _RESCALING_FORMAT.search(number_format):
        return _make_non_text_cell("the number", value)
    return str(int(value)).zfill(len(number_format) if set(number_format) == {"0"} else 0)


def _make_non_text_cell(type_description: str, value: object) -> NonTextCell:
    return NonTextCell(
        str(value),
        f"{type_description} {value}, not text. Spreadsheets change ids such as MARCH1, 1.10 or "
        "2E13 as "
        "they are entered. Format the column as Text, and enter or import its ids again.",
    )
