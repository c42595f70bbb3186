"""Edits of an Excel workbook, which keep its other sheets, styles and formulas."""

import warnings
import zipfile
from collections import defaultdict
from copy import copy
from io import BytesIO
from pathlib import Path
from typing import Any

from cabkgc_hf.data.list_format import escape_cell, is_export_header, unescape_cell
from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.file_access import normalize_filename
from cabkgc_hf.data.writers.editors.base import (
    RowEdit,
    TableEditor,
    UnexpressibleError,
    convert_like,
    open_output,
    read_bytes,
)
from cabkgc_hf.data.writers.graphml import ILLEGAL_XML_CHARACTER
from cabkgc_hf.data.writers.tables import MAX_CELL_LENGTH, MAX_EXCEL_ROWS


class WorkbookEditor(TableEditor):
    """Edits cells with openpyxl. A new row has the styles and number types of another row."""

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        import openpyxl

        super().__init__(source, output, encoding)
        self._content = read_bytes(source)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about unsupported styles
            self._workbook = openpyxl.load_workbook(
                BytesIO(self._content),
                keep_vba=normalize_filename(source).suffix == ".xlsm",
                rich_text=True,
            )
        self._deleted_rows: dict[Any, set[int]] = defaultdict(set)  # by sheet
        self._last_rows: dict[Any, tuple[int, int]] = {}  # by sheet: the original and the current

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        sheet, columns = self._get_sheet(table), range(1, len(table.mapping.columns) + 1)
        values = [sheet.cell(row, column).value for column in columns]
        if is_export_header(table.mapping.columns):
            return [unescape_cell(value) if isinstance(value, str) else value for value in values]
        return values

    def apply_edit(self, edit: RowEdit) -> None:
        sheet, row = self._get_sheet(edit.table), edit.row
        original_last_row, last_row = self._last_rows[sheet]
        if edit.action == "delete":
            self._deleted_rows[sheet].add(row)
            return
        values = {
            index: self._convert_value(edit, index, value) for index, value in edit.cells.items()
        }
        if edit.action == "update":
            coordinates = (sheet.cell(row, index + 1).coordinate for index in values)
            if any(coordinate in sheet.merged_cells for coordinate in coordinates):
                raise UnexpressibleError("its cell is merged with others")
        else:
            if last_row > MAX_EXCEL_ROWS:
                raise UnexpressibleError("the sheet is full")
            self._last_rows[sheet] = original_last_row, (row := last_row + 1)
            for index in range(len(edit.table.mapping.columns)) if edit.row else ():
                example, cell = sheet.cell(edit.row, index + 1), sheet.cell(row, index + 1)
                cell._style = copy(example._style)  # as openpyxl's own WorksheetCopy does
                if edit.action == "copy":
                    cell.value, cell.data_type = example.value, example.data_type
        for index, value in values.items():
            cell = sheet.cell(row, index + 1)
            cell.value = value
            if isinstance(value, str):
                cell.data_type = "s"  # openpyxl treats a leading = as a formula

    def save(self) -> None:
        has_formulas = any(
            cell.data_type == "f"
            for sheet in self._workbook.worksheets
            for cell in sheet._cells.values()  # iter_rows would create every blank cell
        )
        for sheet, (original_last_row, last_row) in self._last_rows.items():
            deleted_rows = sorted(self._deleted_rows[sheet])
            # openpyxl moves neither references to a cell, nor merged ranges or links.
            has_links = any(cell.hyperlink for cell in sheet._cells.values())
            if deleted_rows and (has_formulas or has_links or sheet.merged_cells.ranges):
                _clear_rows(sheet, deleted_rows)
                self.notes.append(
                    f"In the sheet {sheet.title!r}, rejected rows are emptied and not deleted, "
                    "so that formulas, links and merged cells keep their positions."
                )
            elif deleted_rows:
                _delete_rows(sheet, deleted_rows)
                last_row -= len(deleted_rows)
            _resize_ranges(sheet, original_last_row, last_row)
        if has_formulas:
            self.notes.append(
                f"The formulas of {self.source.name} have no values until a spreadsheet program "
                "opens and saves the copy."
            )
        with zipfile.ZipFile(BytesIO(self._content)) as archive:
            if any(name.startswith("xl/drawings/drawing") for name in archive.namelist()):
                self.notes.append(
                    f"The charts, pictures and shapes of {self.source.name} may be lost."
                )
        self._workbook.save(buffer := BytesIO())
        with open_output(self.output) as file:
            file.write(buffer.getbuffer())

    def _get_sheet(self, table: MappedTable) -> Any:
        if table.location.part:
            sheet = self._workbook[table.location.part]
        else:
            sheet = next(
                sheet
                for sheet in self._workbook.worksheets
                if sheet.sheet_state == "visible" and _find_last_row(sheet)
            )
        if sheet not in self._last_rows:
            self._last_rows[sheet] = (last_row := _find_last_row(sheet)), last_row
        return sheet

    def _convert_value(self, edit: RowEdit, index: int, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if is_export_header(edit.table.mapping.columns):
            value = escape_cell(value)
        if len(value) > MAX_CELL_LENGTH or ILLEGAL_XML_CHARACTER.search(value):
            raise UnexpressibleError(f"a cell of Excel cannot hold {value!r:.60}")
        sheet = self._get_sheet(edit.table)
        rows = [edit.row] * bool(edit.row) + [
            *range(self._last_rows[sheet][0], edit.table.location.header_row, -1)[:100]
        ]
        examples = (sheet.cell(row, index + 1).value for row in rows)
        return convert_like(value, next((cell for cell in examples if cell is not None), None))


def _find_last_row(sheet: Any) -> int:
    """Return the last row with a value. `max_row` also counts rows that are only formatted."""
    return max((cell.row for cell in sheet._cells.values() if cell.value is not None), default=0)


def _clear_rows(sheet: Any, rows: list[int]) -> None:
    column_count = sheet.max_column
    for row in rows:
        for cell in next(sheet.iter_rows(row, row, 1, column_count)):
            if cell.value is not None:
                cell.value = cell.hyperlink = None


def _delete_rows(sheet: Any, rows: list[int]) -> None:
    """Delete the sorted `rows`, moving each cell once. `delete_rows` moves all for each row."""
    from openpyxl.worksheet.cell_range import CellRange

    last_row, last_column = sheet.max_row, sheet.max_column
    for shift, (row, next_row) in enumerate(zip(rows, [*rows[1:], last_row + 1], strict=True), 1):
        if next_row > row + 1:
            cells = CellRange(min_col=1, min_row=row + 1, max_col=last_column, max_row=next_row - 1)
            sheet.move_range(cells, rows=-shift)
    sheet.delete_rows(last_row - len(rows) + 1, len(rows))


def _resize_ranges(sheet: Any, old_last_row: int, last_row: int) -> None:
    """Make the Excel tables and filters that ended with the data end with it again."""
    from openpyxl.worksheet.cell_range import CellRange

    tables = list(sheet.tables.values())
    for owner in (sheet.auto_filter, *tables, *(table.autoFilter for table in tables)):
        if owner is not None and owner.ref and owner.ref.endswith(str(old_last_row)):
            cells = CellRange(owner.ref)
            if cells.max_row == old_last_row:
                cells.max_row = max(last_row, cells.min_row + 1)
                owner.ref = cells.coord
