"""Read delimited text: CSV, TSV, SIF and similar formats.

A SIF line holds a source, a relation and any number of targets, or a single isolated node.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.list_format import is_export_header
from cabkgc_hf.data.provenance import ROW_COLUMN, TableLocation
from cabkgc_hf.data.readers.columns import ColumnMapping, get_empty_sample
from cabkgc_hf.data.readers.file_access import MAX_LINE_BYTES, InputFile, normalize_filename
from cabkgc_hf.data.readers.headers import Header, Row, SourceContext, find_header, is_comment
from cabkgc_hf.data.readers.kgtk import skip_ignored_lines
from cabkgc_hf.data.readers.layouts import KGTK_LAYOUT, SIF_LAYOUT, find_column_indices
from cabkgc_hf.data.readers.rows import read_rows
from cabkgc_hf.data.readers.separators import SEPARATOR_NAMES, Dialect, detect_dialect
from cabkgc_hf.data.readers.table_schemas import SAMPLE_ROWS, SelectedColumns, TableSchema
from cabkgc_hf.errors import CabKgcError, format_count

SIF_HEADER = Header(ColumnMapping({"head": 0, "relation": 1, "tail": 2}, SIF_LAYOUT), 3)
_TABLE_DETECTION_ROWS = 10


_QUOTING_ADVICE = " If a name holds the separator, put it in quotation marks."
_MAX_COMMENT_LINES = 10_000
_DECLARED_SEPARATOR = re.compile(r'"?sep=([\t,;| ])"?[\t,;]*\n?', re.IGNORECASE)  # Excel's hint
# In TSV files, Excel quotes only cells that contain a quotation mark or its list separator.
_EXCEL_QUOTED_CELL = r'^"(?:[^"]|"")*(?:[,;]|"")(?:[^"]|"")*"$'


def is_sif_table(first_rows: Sequence[Row], schema: TableSchema, origin: SourceContext) -> bool:
    """Return whether a .sif file is a regular table, whose extra cells are not targets.

    A table has a header, or rows of equal length.
    """
    rows = [cells for _, cells in first_rows if len(cells) > 1 and any(cells)]
    column_counts = set(map(len, rows))
    if len(rows) >= _TABLE_DETECTION_ROWS and len(column_counts) == 1 and column_counts != {3}:
        return True
    return any(
        schema.find_columns(cells, origin.name, get_empty_sample)
        or find_column_indices(["interactiontype"], cells)  # Pathway Commons' extended SIF
        for cells in rows[:_TABLE_DETECTION_ROWS]
    )


def expand_sif_targets(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield one row per target of each SIF line, and skip isolated nodes."""
    for row_number, cells in rows:
        if len(cells) > 3 and (targets := list(filter(str.strip, cells[2:]))):
            yield from ((row_number, (cells[0], cells[1], target)) for target in targets)
        elif "".join(cells[1:]).strip():
            yield row_number, cells


def read_delimited(source: InputFile, schema: TableSchema) -> SelectedColumns:
    """Read the columns that `schema` requires from a delimited text file."""
    with _open_lines(source) as (sample, remaining_lines, separator):
        if schema.has_count_line and sample and sample[0].strip().isdecimal():
            sample[0] = "\n"
        first_line_number = 1
        if header_path := find_header_file(source.path):
            sample = [read_first_line(header_path, source.explicit_encoding), *sample]
            first_line_number = 0
        suffix = normalize_filename(source.path).suffix
        is_sif = suffix == ".sif" and schema.detects_triple_columns
        is_sif |= schema.preset.layout == SIF_LAYOUT
        # Exclude the isolated nodes of a SIF file from dialect detection.
        tabbed_lines = [line for line in sample if "\t" in line] if is_sif else []
        dialect = detect_dialect(
            tabbed_lines or sample, schema, str(source), suffix == ".csv", separator
        )
        origin = SourceContext(
            str(source),
            "line",
            separator_description=f" separated by {SEPARATOR_NAMES[dialect.separator]}",
            long_row_advice=_QUOTING_ADVICE if dialect.quoted else "",
            keeps_empty_cells=dialect.separator != " ",
            keeps_cells_whole=dialect.separator == "\t",
        )
        first_rows: list[Row] = list(enumerate(map(dialect.split_line, sample), first_line_number))
        is_sif = is_sif and not is_sif_table(first_rows, schema, origin)
        header = SIF_HEADER if is_sif else find_header(first_rows, schema, origin)
        id_positions = [
            header.mapping.positions[role] for role in schema.get_id_roles(header.mapping)
        ]
        lines = chain(sample[header.row_number + 1 - first_line_number :], remaining_lines)
        selection = None
        if schema.selects_all and not is_export_header(header.names):
            text = "".join(lines)
            selection = _parse_regular_rows(text, dialect, header, id_positions, schema.tracks_rows)
            lines = chain(io.StringIO("" if selection else text))
        if selection is None:
            rows = _iter_rows(lines, dialect, header.row_number, id_positions, origin)
            rows = expand_sif_targets(rows) if is_sif else rows
            layout, skipped_counts = header.mapping.layout, Counter[str]()
            if layout and layout.name == KGTK_LAYOUT.name and dialect.separator == "\t":
                rows = skip_ignored_lines(rows, header.mapping.positions, skipped_counts)
            selection = read_rows(rows, header, schema, origin)
            notes = (f"{format_count(n, kind)} passed over." for kind, n in skipped_counts.items())
            selection = selection._replace(notes=(*selection.notes, *notes))
    location = TableLocation(
        header_row=header.row_number,
        encoding=source.encoding or "",
        separator=dialect.separator,
        quote=dialect.quote if dialect.quoted else "",
    )
    table, layout = selection.table, header.mapping.layout
    if not (dialect.quoted or (layout and layout.has_literals)):
        for index, role in enumerate(header.mapping.positions):
            table = table.set_column(index, role, _strip_excel_quotes(table[role]))
    return selection._replace(table=table, location=location)


def _parse_regular_rows(
    text: str, dialect: Dialect, header: Header, id_positions: Sequence[int], tracks_rows: bool
) -> SelectedColumns | None:
    """Parse all columns of the rows in `text` with Arrow, which is five times as fast as `csv`.

    Returns:
        None if any row needs `read_rows` to pad it, skip it or report it.
    """
    from pyarrow import csv as arrow_csv

    if dialect.separator == " " or f"{dialect.separator} {dialect.quote}" in text:
        return None  # Arrow has no `skipinitialspace`
    names = list(map(str, range(header.column_count)))
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(text.encode()),
            arrow_csv.ReadOptions(use_threads=False, block_size=MAX_LINE_BYTES, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quoted and dialect.quote,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    line_counts = np.ones(len(table), np.int64)
    if text.count("\n") > len(table):
        breaks = [pc.count_substring(cells, "\n").to_numpy() for cells in table.columns]
        # Arrow accepts an unclosed quotation mark in the last column.
        if breaks[-1].any() or any(breaks[index].any() for index in id_positions):
            return None
        line_counts += sum(breaks)
    columns = list(map(pc.utf8_trim_whitespace, table.columns))
    is_filled = reduce(pc.or_, (pc.not_equal(cells, "") for cells in columns))
    if not pc.any(is_filled).as_py() or any(
        pc.any(pc.and_(is_filled, pc.equal(columns[index], ""))).as_py() for index in id_positions
    ):
        return None
    selected = {role: columns[index] for role, index in header.mapping.positions.items()}
    if tracks_rows:
        selected[ROW_COLUMN] = header.row_number + 1 + np.cumsum(line_counts) - line_counts
    table = pa.table(selected)
    table = table if pc.all(is_filled).as_py() else table.filter(is_filled)
    return SelectedColumns(table, header.names, header.mapping)


def read_delimited_cells(source: InputFile, schema: TableSchema) -> list[Row]:
    """Read all rows of a delimited text file, without interpreting a header."""
    with _open_lines(source) as (sample, remaining_lines, separator):
        lines = [*sample, *remaining_lines]
        # Exclude title lines from separator detection: they contain spaces but rarely another
        # separator.
        delimited_lines = [line for line in lines if set(line) & (SEPARATOR_NAMES.keys() - {" "})]
        dialect = detect_dialect(delimited_lines or lines, schema, str(source), separator=separator)
    rows = list(_iter_rows(lines, dialect, 0, (), SourceContext(str(source), "line")))
    if dialect.separator == " " and len({len(cells) for _, cells in rows if cells}) > 1:
        raise CabKgcError(
            f"The lines of {source} differ in length, and spaces do not show which cell is "
            "missing. Separate the columns with tabs or commas."
        )
    return rows


def get_shard_base_name(path: Path) -> str:
    """Return the shards' common name: movies for movies-part001.csv or movies/part-1.csv."""
    stem = Path(path.name.removesuffix(".gz")).stem
    return re.sub(r"(^|[-_])part[-_]?\d+$", "", stem) or path.resolve().parent.name


def find_header_file(path: Path) -> Path | None:
    """Find a Neo4j header file, such as movies-header.csv for movies.csv or its shards."""
    stem, suffix = get_shard_base_name(path), Path(path.name.removesuffix(".gz")).suffix
    bare_names = ["header"] if path.name.startswith("part") else []
    for name in (f"{stem}-header", f"{stem}_header", *bare_names):
        header = path.expanduser().parent / f"{name}{suffix}"
        if header.is_file() and re.search(":(START_)?ID", read_first_line(header, None)):
            return header
    return None


def read_first_line(path: Path, encoding: str | None) -> str:
    """Read the first line of a text file."""
    with InputFile(path, encoding).open_text() as file:
        return file.readline()


@contextmanager
def _open_lines(source: InputFile) -> Iterator[tuple[list[str], Iterable[str], str]]:
    """Yield the sampled lines, the remaining lines and the declared separator ("" if none)."""
    with source.open_text() as file:
        sample = list(islice(file, SAMPLE_ROWS))
        while len(sample) < _MAX_COMMENT_LINES and any(map(is_comment, sample[-SAMPLE_ROWS:][:1])):
            if not (next_lines := list(islice(file, SAMPLE_ROWS))):
                break
            sample += next_lines
        if any("\0" in line for line in sample):
            raise CabKgcError(
                f"{source} holds NUL characters, so it is not UTF-8 text. Remove them, or name "
                "its encoding, as in --encoding utf-16-le."
            )
        if declared := sample and _DECLARED_SEPARATOR.fullmatch(sample[0]):
            sample[0] = "\n"
        try:
            yield sample, file, declared[1] if declared else ""
        except csv.Error as error:
            raise CabKgcError(f"Cannot read {source}: {error}. Expected TSV or CSV.") from error


def _strip_excel_quotes(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pc.any(pc.starts_with(cells, '"')).as_py():
        return cells
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    is_quoted = pc.match_substring_regex(cells, _EXCEL_QUOTED_CELL)
    return pc.if_else(is_quoted, pc.utf8_trim_whitespace(inner), cells)


def _iter_rows(
    lines: Iterable[str],
    dialect: Dialect,
    line_offset: int,
    id_positions: Sequence[int],
    origin: SourceContext,
) -> Iterator[Row]:
    reader = dialect.create_reader(lines)
    line_number = line_offset + 1
    try:
        for row in reader:
            last_line = line_offset + reader.line_num
            if last_line > line_number and any(
                "\n" in cell.strip() for index, cell in enumerate(row) if index in id_positions
            ):
                raise CabKgcError(
                    f"{origin.format_location(line_number)}: an id runs on to the next line. "
                    "Remove the line break, or close the quotation mark."
                )
            yield line_number, row
            line_number = last_line + 1
    except csv.Error as error:
        raise CabKgcError(
            f"{origin.format_location(line_number)}: a field does not end where it should "
            f"({error}). "
            "Put quotation marks around the whole field, and double those in it."
        ) from error
