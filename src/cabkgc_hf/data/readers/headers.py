"""Locate the header row of a text file or worksheet, and map its columns to roles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import takewhile
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.provenance import ROW_COLUMN
from cabkgc_hf.data.readers.columns import (
    ColumnMapping,
    UnknownColumnsError,
    add_unnamed_truth_column,
    is_triple_column,
    reject_nodes_file,
)
from cabkgc_hf.data.readers.layouts import split_words
from cabkgc_hf.data.readers.table_schemas import SelectedColumns, TableSchema
from cabkgc_hf.data.readers.timestamps import add_time_column
from cabkgc_hf.data.readers.truth_values import UNNAMED_TRUTH_ROLE
from cabkgc_hf.data.readers.verdict_columns import add_extra_columns
from cabkgc_hf.errors import CabKgcError

_MAX_HEADER_SEARCH_ROWS = 10  # non-empty rows that are searched for a header
_MIN_HEADER_DETECTION_ROWS = 10
_MIN_HEADER_WIDTH_FRACTION = 0.7
_MAX_ROWS_PER_DATE = 10
_CONTRAST_ROWS = 1000
_NAME_PADDING_CHARACTERS = '\ufeff" '  # concatenated files each contribute a byte order mark

Row = tuple[int, Sequence[str]]  # (row number in the file, cells)


@dataclass(frozen=True)
class SourceContext:
    """Describes an input for error messages and row validation.

    Attributes:
        name: The name of the file or table.
        unit: The term for one record, such as "row" or "line".
        separator_description: A phrase such as " separated by tabs".
        long_row_advice: Appended to the error for a row with too many cells.
        empty_cell_advice: Appended to the error for an empty id.
        keeps_empty_cells: False for space-separated text, where empty cells are undetectable and so
            no row may be short.
        keeps_cells_whole: Whether no id can contain the separator, and so shift a row's cells.
    """

    name: str
    unit: str = "row"
    separator_description: str = ""
    long_row_advice: str = ""
    empty_cell_advice: str = ""
    keeps_empty_cells: bool = True
    keeps_cells_whole: bool = False

    def format_location(self, row_number: int) -> str:
        """Format a location such as "train.tsv, line 7"."""
        return f"{self.name}, {self.unit} {row_number}"


@dataclass(frozen=True)
class Header:
    """The detected header of a table.

    Attributes:
        mapping: The columns to read.
        column_count: The expected number of cells per row.
        names: The column names, or () if the file has no header.
        row_number: Data starts after this row.
        has_trailing_dates: Whether a row may go on past `column_count`, if it ends in a date.
    """

    mapping: ColumnMapping
    column_count: int
    names: tuple[str, ...] = ()
    row_number: int = 0
    has_trailing_dates: bool = False


def is_comment(row_prefix: str) -> bool:
    """Return whether a row starts with "#".

    Such a row is a comment only above a header. Elsewhere, #metoo is an id.
    """
    return row_prefix.lstrip('" ').startswith("#")


def list_header_candidates(row_prefixes: Sequence[str]) -> list[int]:
    """Return the indices of the non-empty rows that could be the header, in priority order.

    The header may be commented out, so the last leading comments are included.
    """
    comment_count = len(list(takewhile(is_comment, row_prefixes)))
    uncommented = range(
        comment_count, min(comment_count + _MAX_HEADER_SEARCH_ROWS, len(row_prefixes))
    )
    return [*uncommented, *reversed(range(comment_count)[-_MAX_HEADER_SEARCH_ROWS:])]


def find_header(sample: Sequence[Row], schema: TableSchema, origin: SourceContext) -> Header:
    """Detect the header in `sample`, and add the timestamp and extra columns to its mapping."""
    header = _detect_header(sample, schema, origin)
    names = header.names or [""] * header.column_count
    mapping = add_time_column(header.mapping, schema.time_column, names, origin.name)
    rows = [
        (row_number, [cell.strip() for cell in row])
        for row_number, row in sample
        if row_number > header.row_number
    ]
    sampler = partial(_get_column_cells, rows, ())
    return replace(header, mapping=add_extra_columns(mapping, names, sampler, schema.selects_all))


def _detect_header(sample: Sequence[Row], schema: TableSchema, origin: SourceContext) -> Header:
    stripped = ((row_number, tuple(cell.strip() for cell in row)) for row_number, row in sample)
    rows = [(row_number, cells) for row_number, cells in stripped if any(cells)]
    if not schema.columns:
        return _detect_unknown_header(rows)
    for index in list_header_candidates([cells[0] for _, cells in rows]):
        row_number, cells = rows[index]
        if mapping := schema.find_columns(
            cells, origin.name, partial(_get_column_cells, rows[index + 1 :], cells)
        ):
            if _is_triple_like_header(index, rows, mapping) and not schema.required_names:
                continue
            # Rows above the header are skipped, so they must not look like data rows.
            data_rows_above = [
                other_row_number
                for other_row_number, row in rows[:index]
                if _count_nonempty_cells(row) == _count_nonempty_cells(cells)
                and not is_comment(row[0])
            ]
            if not data_rows_above:
                return Header(mapping, len(cells), cells, row_number)
            if len(mapping.positions) > 1:  # in a single-column list, "name" could be an entry
                raise CabKgcError(
                    f"{origin.format_location(row_number)} looks like a header, but {origin.unit} "
                    f"{data_rows_above[0]} above it looks like data. Make the header the first "
                    f"{origin.unit}."
                )
    if widest := max(
        (cells for _, cells in rows[:_MAX_HEADER_SEARCH_ROWS]),
        key=_count_nonempty_cells,
        default=(),
    ):
        if schema.required_names:
            raise schema.make_missing_columns_error(widest, origin.name)
        if schema.detects_triple_columns:
            reject_nodes_file(widest, origin.name)
    if schema.id_column_count > 1:
        _reject_title_row(rows, schema, origin)
    header = _infer_headerless_columns(rows or [(0, ("",))], schema)
    last_cells = [cells[-1] for _, cells in rows if any(cells[header.column_count :])]
    # One such row may have an unquoted separator in its head, and a date as its tail.
    is_intended = origin.keeps_cells_whole or len(last_cells) * _MAX_ROWS_PER_DATE > len(rows) + 9
    return replace(header, has_trailing_dates=is_intended and schema.id_column_count > 1)


def _is_triple_like_header(index: int, rows: Sequence[Row], mapping: ColumnMapping) -> bool:
    """Return whether a row such as (head, Antonym, tail) is data: another row has its relation."""
    cells = rows[index][1]
    if "head" not in mapping.positions or mapping.layout or len(cells) < 3:
        return False
    relations = _get_column_cells(rows, cells, 1)
    return not is_triple_column(cells[1]) and bool(cells[1]) and cells[1] in relations


def _detect_unknown_header(rows: Sequence[Row]) -> Header:
    """Take the first row that is about as wide as the table. Any row above it is a title."""
    if not rows:
        return Header(ColumnMapping({}), 1)
    first_rows = rows[: 2 * _MAX_HEADER_SEARCH_ROWS]
    width = min(
        max(_count_nonempty_cells(cells) for _, cells in first_rows),
        mode(len(cells) for _, cells in reversed(rows)),
    )
    row_number, cells = next(
        (row_number, cells)
        for row_number, cells in first_rows
        # pandas and R leave the name of the index column blank.
        if _count_nonempty_cells(cells) + (not cells[0]) > _MIN_HEADER_WIDTH_FRACTION * width
    )
    return Header(ColumnMapping({}), len(cells), tuple(cells), row_number)


def resolve_first_row(
    selection: SelectedColumns, schema: TableSchema, source_name: str
) -> SelectedColumns:
    """Prevent a header with unknown names from being read as a triple.

    Such a row is dropped if the columns were chosen by position, and raises an error otherwise.
    """
    table, names, mapping = selection[:3]
    if names or len(table) == 0:
        return selection
    ids = table.select(list(schema.columns))
    first_row = tuple(column[0].as_py() for column in ids.columns)
    # Repeats of a header are excluded from the comparison, whereas a repeated triple counts as
    # data.
    is_named = any(len(cell) > 1 and is_triple_column(cell) for cell in first_row)
    other_rows = _drop_equal_rows(ids, first_row) if is_named else ids.slice(1)
    if not _is_probable_header(first_row, other_rows):
        return selection
    if schema.positions:
        name_by_position = dict(zip(schema.positions, first_row, strict=True))
        names = tuple(
            name_by_position.get(index, "") for index in range(max(mapping.positions.values()) + 1)
        )
        header_row = table[ROW_COLUMN][0].as_py() if schema.tracks_rows else 0
        location = replace(selection.location, header_row=header_row)
        selection = selection._replace(table=table.slice(1), names=names, location=location)
        return drop_repeated_headers(selection, schema, source_name)
    raise UnknownColumnsError(
        f"The first row of {source_name} ({', '.join(first_row)}) looks like a header with unknown "
        f"names. {schema.advice} If that row is a fact, add the header head, relation, tail above "
        "it."
    )


def drop_repeated_headers(
    selection: SelectedColumns, schema: TableSchema, source_name: str
) -> SelectedColumns:
    """Drop the repeated header rows of concatenated files."""
    if not selection.names:
        return selection
    table = selection.table
    names = {
        role: selection.get_column_name(role).strip(_NAME_PADDING_CHARACTERS).lower()
        for role in selection.mapping.positions
    }
    ids = [role for role in schema.columns if role in names] or list(names)[:1]

    @cache
    def normalize_column(role: str) -> pa.ChunkedArray:
        return pc.utf8_lower(pc.utf8_trim(table[role], _NAME_PADDING_CHARACTERS))

    id_names = pa.array([names[role] for role in ids])
    candidate_rows = table.select(ids).filter(pc.is_in(normalize_column(ids[-1]), id_names))
    if not len(candidate_rows):
        return selection
    if len(ids) == 3 and all(len(names[role]) > 1 for role in ids):
        header = [names[role] for role in ids]
        for row in zip(*candidate_rows.to_pydict().values(), strict=True):
            cells = [cell.strip(_NAME_PADDING_CHARACTERS).lower() for cell in row]
            if cells != header and sorted(cells) == sorted(header):
                raise CabKgcError(
                    f"{source_name} repeats its header in another order ({', '.join(row)}). "
                    "Put the columns of all its rows in one order."
                )
    is_header = reduce(
        pc.and_, (pc.equal(normalize_column(role), name) for role, name in names.items())
    )
    return selection._replace(table=table.filter(pc.invert(is_header)))


def _drop_equal_rows(ids: pa.Table, first_row: tuple[str, ...]) -> pa.Table:
    is_equal = (pc.equal(column, cell) for column, cell in zip(ids.columns, first_row, strict=True))
    return ids.filter(pc.invert(reduce(pc.and_, is_equal)))


def _get_column_cells(rows: Sequence[Row], header: Sequence[str], position: int) -> list[str]:
    return [row[position] if position < len(row) else "" for _, row in rows if row != header]


def _count_nonempty_cells(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _reject_title_row(rows: Sequence[Row], schema: TableSchema, origin: SourceContext) -> None:
    """Raise for a short first row: without a known header below, it may be a truncated triple."""
    first_complete_row = next(
        (cells for _, cells in rows if _count_nonempty_cells(cells) >= schema.id_column_count), None
    )
    if first_complete_row and _count_nonempty_cells(rows[0][1]) < schema.id_column_count:
        raise UnknownColumnsError(
            f"{origin.format_location(rows[0][0])} looks like a title, which is skipped only "
            "above a "
            f"header with known names. If {str(list(first_complete_row))[:150]} is the header, "
            f"give the names of its columns with --columns. Otherwise remove that {origin.unit}, "
            "or complete it."
        )


def _infer_headerless_columns(rows: Sequence[Row], schema: TableSchema) -> Header:
    cells, sample = [row for _, row in rows], partial(_get_column_cells, rows, ())
    if schema.time_column is not None:
        positions = schema.positions or range(len(schema.columns))
        return Header(
            schema.map_positions(positions), max(mode(map(len, cells)), max(positions) + 1)
        )
    if schema.positions:
        column_count = max(mode(map(len, cells)), max(schema.positions) + 1)
        return Header(
            add_unnamed_truth_column(
                schema.map_positions(schema.positions), column_count, sample, "label"
            ),
            column_count,
        )
    # A table may start after the first column of a worksheet.
    column_count, column_offset = len(schema.columns), 0
    while column_offset + column_count < max(map(len, cells)) and not any(
        any(row[: column_offset + 1]) for row in cells
    ):
        column_offset += 1
    mapping = schema.map_positions(range(column_offset, column_offset + column_count))
    # Rows end with an RDF statement terminator.
    if column_count == 3 and set(sample(column_offset + column_count)) == {"."}:
        return Header(mapping, column_offset + column_count + 1)
    mapping = add_unnamed_truth_column(
        mapping, column_offset + column_count + 1, sample, UNNAMED_TRUTH_ROLE
    )
    return Header(mapping, column_offset + len(mapping.positions))


def contrasts_with_column(cell: str, column: pa.ChunkedArray) -> bool:
    """Return whether `cell` is a column name such as user_id, or lacks what all of `column` has."""
    if _is_key_name(cell):
        return True
    patterns = [r"\d"] * (not re.search(r"\d", cell))
    if len(column) > 2:
        patterns += [r"^\p{Ll}"] * cell[:1].isupper() + [r"^\p{Lu}"] * cell[:1].islower()
    return any(pc.all(pc.match_substring_regex(column, pattern)).as_py() for pattern in patterns)


def is_repetitive(column: pa.ChunkedArray) -> bool:
    """Return whether a value that occurs nowhere else in `column` is unlikely to belong to it.

    By the Good-Turing estimate, a value is new about as often as the others occur just once.
    """
    counts = pc.value_counts(column).field("counts")
    singleton_count = pc.sum(pc.equal(counts, 1)).as_py() or 0
    return _MIN_HEADER_DETECTION_ROWS * (singleton_count + 1) <= len(column)


def _is_key_name(cell: str) -> bool:
    return split_words(cell)[-1:] in (["id"], ["name"], ["title"])


def _is_probable_header(first_row: tuple[str, ...], other_rows: pa.Table) -> bool:
    """Header names do not recur in `other_rows`, whereas a graph repeats at least its relations."""
    if "?" in first_row:  # a query
        return False
    if any(pc.any(pc.is_in(column, pa.array(first_row))).as_py() for column in other_rows.columns):
        return False
    known_name_count = sum(len(cell) > 1 and is_triple_column(cell) for cell in first_row)
    if known_name_count >= len(first_row) - 1:
        return True
    contrasts = list(map(contrasts_with_column, first_row, other_rows[:_CONTRAST_ROWS].columns))
    if len(other_rows) > 1 and contrasts[1:2] == [True] and sum(contrasts) > 1:
        return True
    if known_name_count == 0 and len(other_rows) < _MIN_HEADER_DETECTION_ROWS:
        return False
    if "relation" in other_rows.column_names:
        min_relation_count = (
            pc.min(pc.value_counts(other_rows["relation"]).field("counts")).as_py() or 0
        )
        if min_relation_count > 1:
            return True
    heads, *others = other_rows.columns
    has_categories = len(others) > 1 and all(map(is_repetitive, others))
    if (has_categories or _is_key_name(first_row[0])) and len(heads.unique()) == len(heads):
        return True  # a wide table
    # Detect a row without digits above a column of codes, or a word above one of numbers.
    pattern = r"^[-+.\d]+$" if any(map(str.isdigit, "".join(first_row))) else r"\d"
    return any(
        not re.search(r"\d", cell) and pc.all(pc.match_substring_regex(column, pattern)).as_py()
        for cell, column in zip(first_row, other_rows.columns, strict=True)
    )
