"""Select columns from the rows of a text file, a worksheet or a JSON file."""

import re
from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from itertools import chain, islice
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.list_format import is_export_header, unescape_cell
from cabkgc_hf.data.provenance import ROW_COLUMN, TableLocation
from cabkgc_hf.data.readers.columns import HeaderlessRowError
from cabkgc_hf.data.readers.headers import Header, Row, SourceContext, find_header
from cabkgc_hf.data.readers.table_schemas import SAMPLE_ROWS, SelectedColumns, TableSchema
from cabkgc_hf.data.readers.verdict_columns import is_review_header
from cabkgc_hf.errors import CabKgcError, format_count

_BATCH_ROWS = 5_000  # small enough for a batch's Python strings to stay in the CPU cache
_DATE_CELL = re.compile(r'\s*"?-?[\d#]{4}-[\d#]{2}')  # YAGO writes unknown digits as #
_MAX_ROWS_SHOWN = 5


class EmptyTableError(CabKgcError):
    """The input has no data rows."""


class IncompleteRows:
    """The rows that lack an id. A few are skipped and reported, and more are an error."""

    def __init__(self, schema: TableSchema, names: Sequence[str], unit: str = "row") -> None:
        """`names` is the table's header, and `unit` the term for one of its records."""
        # Skipping a row of a review list would lose its verdict.
        self._may_skip = schema.skips_incomplete_rows and not is_review_header(names)
        self._unit = unit
        self._row_numbers: list[int] = []
        self._first_error: CabKgcError | None = None

    def add(self, row_numbers: Iterable[int], error: CabKgcError) -> None:
        """Record some rows, or raise `error`, which describes the first, if none may be skipped."""
        if not self._may_skip:
            raise error
        self._row_numbers += row_numbers
        self._first_error = self._first_error or error

    def report(self, complete_count: int) -> tuple[str, ...]:
        """Return a note on the rows, or raise if they are many beside `complete_count` others.

        A few is a tenth of all rows. In a short table it is three rows, up to a fifth.
        """
        if self._first_error is None:
            return ()
        count = len(self._row_numbers)
        total = count + complete_count
        if count > min(max(3, total / 10), total / 5):
            # The columns of a table in which most rows are incomplete may be misidentified.
            error_type = type(self._first_error) if count > complete_count else CabKgcError
            summary = f" {count:,} of {total:,} {self._unit}s are incomplete." * (count > 1)
            raise error_type(f"{self._first_error}{summary}")
        numbers = ", ".join(map(str, self._row_numbers[:_MAX_ROWS_SHOWN]))
        numbers += " and more" * (count > _MAX_ROWS_SHOWN)
        rows = format_count(count, f"incomplete {self._unit}")
        return (f"{rows} passed over ({self._unit}{'s' * (count > 1)} {numbers}).",)


class NonTextCell(str):
    """The text of a non-text cell, such as a date. It is an error only in a required column."""

    problem: str  # for the error message: the cell's content and how to fix it

    def __new__(cls, text: str, problem: str) -> "NonTextCell":
        cell = super().__new__(cls, text)
        cell.problem = problem
        return cell


def read_rows(
    rows: Iterable[Row], header: Header, schema: TableSchema, origin: SourceContext
) -> SelectedColumns:
    """Build a table from the `rows` below `header`, stripping white space from each cell."""
    roles = list(header.mapping.positions)
    incomplete_rows = IncompleteRows(schema, header.names, origin.unit)
    row_numbers = array("q")
    selected_cells = _iter_selected_cells(
        rows, header, schema, origin, incomplete_rows, row_numbers
    )
    batches = []
    # Use one flat list of strings per batch, so that the garbage collector has no rows to traverse.
    while cells := list(chain.from_iterable(islice(selected_cells, _BATCH_ROWS))):
        if is_export_header(header.names):
            cells = [unescape_cell(cell.strip()) for cell in cells]
        columns = [pa.array(cells[index :: len(roles)], pa.string()) for index in range(len(roles))]
        if not is_export_header(header.names):
            columns = list(map(pc.utf8_trim_whitespace, columns))
        batches.append(pa.record_batch(columns, roles))
    notes = incomplete_rows.report(sum(map(len, batches)))
    if not batches:
        raise make_empty_file_error(schema, origin)
    table = pa.Table.from_batches(batches)
    if schema.tracks_rows:
        table = table.append_column(ROW_COLUMN, pa.array(np.asarray(row_numbers)))
    location = TableLocation(header_row=header.row_number)
    return SelectedColumns(table, header.names, header.mapping, location, notes)


def read_typed_rows(
    rows: Iterator[Row], schema: TableSchema, origin: SourceContext
) -> SelectedColumns:
    """Detect the header and read rows that are already split into cells, possibly `NonTextCell`."""
    sample = list(islice(rows, SAMPLE_ROWS))
    header = find_header(sample, schema, origin)
    # No separator can have shifted these cells, so cells beyond the known columns are ignored.
    end = header.column_count if header.names or schema.positions else None
    cell_errors: dict[int, str] = {}

    def iter_data_rows() -> Iterator[Row]:
        for row_number, row in chain(sample, rows):
            if row_number > header.row_number:
                cells = [*row[:end], *[""] * (header.column_count - len(row))]
                for role, index in header.mapping.positions.items():
                    if isinstance(cell := cells[index], NonTextCell) and index not in cell_errors:
                        subject = role if role in schema.columns else "id"
                        cell_errors[index] = (
                            f"{origin.format_location(row_number)}: the {subject} is {cell.problem}"
                        )
                        if role in schema.columns:
                            raise _get_row_error_type(header)(cell_errors[index])
                yield row_number, cells

    return read_rows(iter_data_rows(), header, schema, origin)._replace(cell_errors=cell_errors)


def make_empty_file_error(schema: TableSchema, origin: SourceContext) -> CabKgcError:
    """Build the error for a file without data rows."""
    columns = ", ".join(schema.columns) or "a table"
    return EmptyTableError(f"{origin.name} is empty. Expected {origin.unit}s of {columns}.")


def _iter_selected_cells(
    rows: Iterable[Row],
    header: Header,
    schema: TableSchema,
    origin: SourceContext,
    incomplete_rows: IncompleteRows,
    row_numbers: MutableSequence[int],
) -> Iterator[Sequence[str]]:
    """Validate each non-empty row, yield its selected cells, and record its number if tracked."""
    (positions, layout), column_count = header.mapping[:2], header.column_count
    id_positions = [positions[role] for role in schema.get_id_roles(header.mapping)]
    # Covers all (at most 3) ids without a loop.
    first, middle, last = (
        (id_positions or [0])[index] for index in (0, len(id_positions) // 2, -1)
    )
    select_cells = (
        itemgetter(*positions.values()) if len(positions) > 1 else lambda row: (row[first],)
    )
    required_indices = [index for role, index in positions.items() if role in schema.columns]
    last_required_index = max(required_indices, default=0)
    min_column_count = last_required_index + 1 if origin.keeps_empty_cells else column_count
    node_id_position = positions.get("id") if layout and layout.has_node_rows else None
    ignores_extra_cells = bool(schema.positions) and origin.keeps_cells_whole
    tracks_rows = schema.tracks_rows
    for row_number, row in rows:
        has_valid_length = len(row) == column_count
        if (
            not has_valid_length
            and len(row) >= min_column_count
            and (
                not "".join(row[column_count:]).strip()
                or ignores_extra_cells
                or (header.has_trailing_dates and _DATE_CELL.match("".join(row[-1:])))
            )
        ):
            has_valid_length, row = True, [*row, *[""] * (column_count - len(row))]
        if has_valid_length and (
            (row[first].strip() and row[middle].strip() and row[last].strip())
            or (
                node_id_position is not None
                and row[node_id_position]
                and not (row[first] or row[last])
            )
            or (not id_positions and "".join(row).strip())
        ):
            if tracks_rows:
                row_numbers.append(row_number)
            yield select_cells(row)
        elif "".join(row).strip():
            problem = _describe_invalid_row(row, has_valid_length, header, schema, origin)
            advice = "" if header.names else schema.advice
            error = _get_row_error_type(header)(
                f"{origin.format_location(row_number)}: {problem} {advice}".strip()
            )
            if not has_valid_length and len(row) > column_count:
                raise error
            incomplete_rows.add([row_number], error)


def _get_row_error_type(header: Header) -> type[CabKgcError]:
    return CabKgcError if header.names else HeaderlessRowError


def _describe_invalid_row(
    row: Sequence[str],
    has_valid_length: bool,
    header: Header,
    schema: TableSchema,
    origin: SourceContext,
) -> str:
    names = ", ".join(header.names or header.mapping.positions)
    row_preview = str(list(row))[:150]
    expected = f"expected {header.column_count} fields ({names}){origin.separator_description}"
    if has_valid_length:
        roles, positions = schema.get_id_roles(header.mapping), header.mapping.positions
        empty_role = next(role for role in roles if not row[positions[role]].strip())
        return (
            f"{expected}, but the {empty_role} is empty in {row_preview}.{origin.empty_cell_advice}"
        )
    advice = f"Complete the {origin.unit} or remove it."
    if len(row) > header.column_count:
        advice = (
            f"If there are extra columns, add a header that names them.{origin.long_row_advice}"
        )
    return f"{expected}, but found {len(row)} in {row_preview}. {advice}"
