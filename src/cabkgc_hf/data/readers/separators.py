"""Detect the separator and quoting of a delimited file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from cabkgc_hf.data.list_format import is_export_header
from cabkgc_hf.data.readers.columns import UnknownColumnsError, find_node_columns, get_empty_sample
from cabkgc_hf.data.readers.headers import list_header_candidates
from cabkgc_hf.data.readers.layouts import find_column_indices
from cabkgc_hf.data.readers.table_schemas import TableSchema

SEPARATOR_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "pipes", " ": "spaces"}
_NON_SPACE_SEPARATORS = "\t,;|"


@dataclass(frozen=True)
class Dialect:
    """The separator of a delimited file, whether cells may be quoted, and the quote character."""

    separator: str
    quoted: bool
    quote: str = '"'

    def create_reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        """Create a `csv.reader` over `lines`. With `strict`, malformed quoting is an error."""
        return csv.reader(
            map(str.strip, lines) if self.separator == " " else lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=strict,
        )

    def split_line(self, line: str) -> list[str]:
        """Split one line into stripped cells, tolerating malformed quoting."""
        return [cell.strip() for cell in next(self.create_reader([line], strict=False), [])]


# Quoting is off for TSV: names contain quotation marks, which TSV writers do not escape.
_NON_SPACE_DIALECTS = [
    Dialect(separator, quoted=separator != "\t") for separator in _NON_SPACE_SEPARATORS
]
_TAB_DIALECT, _SPACE_DIALECT = _NON_SPACE_DIALECTS[0], Dialect(" ", quoted=True)


def detect_dialect(
    first_lines: list[str],
    schema: TableSchema,
    source_name: str,
    is_csv: bool = False,
    separator: str = "",
) -> Dialect:
    """Detect the dialect from a recognized header, or else from the cell counts per line.

    Args:
        first_lines: A sample from the start of the file.
        schema: The expected columns.
        source_name: How error messages refer to the file.
        is_csv: Whether the file has the suffix .csv.
        separator: The separator that the file declares, or "".
    """
    if separator:
        return Dialect(separator, quoted=separator != "\t")
    lines = [line for line in first_lines if line.strip()]
    if not schema.columns:
        return _detect_regular_dialect(lines)
    is_list = len(schema.columns) == 1
    nonempty_lines = [line for line in lines if line.strip(_NON_SPACE_SEPARATORS + " \n")]
    header_lines = [nonempty_lines[index] for index in list_header_candidates(nonempty_lines)]
    candidates = [(line, dialect) for line in header_lines for dialect in _NON_SPACE_DIALECTS]
    if not is_list:  # try spaces last, since a title may contain the header's words
        candidates += [
            (line, _SPACE_DIALECT)
            for line in header_lines
            if not set(line) & set(_NON_SPACE_SEPARATORS)
        ]
    for line, dialect in candidates:
        cells = dialect.split_line(line)
        if len(cells) > 1 and schema.find_columns(cells, source_name, get_empty_sample):
            if find_column_indices([":id", ":start_id"], cells) and _has_single_quotes(
                lines, dialect
            ):
                return replace(dialect, quoted=True, quote="'")
            quoted = dialect.quoted or is_export_header(cells)
            return _detect_full_quoting(replace(dialect, quoted=quoted), [line])
    # A nodes file may have only an id column.
    if (
        schema.find_columns is find_node_columns
        and header_lines
        and schema.find_columns([header_lines[0]], source_name, get_empty_sample)
    ):
        is_list = True
    return (
        _detect_list_dialect(lines, is_csv)
        if is_list
        else _detect_headerless_dialect(lines, schema, source_name)
    )


def _has_single_quotes(lines: list[str], dialect: Dialect) -> bool:
    """Detect ' quoting, which Neo4j import allows and BioCypher writes, usually with `;`."""
    separator = re.escape(dialect.separator)
    single_count, double_count = (
        sum(
            bool(re.search(f"(^|{separator}){quote}.*{quote}({separator}|$)", line))
            for line in lines[1:]
        )
        for quote in "'\""
    )
    return single_count > double_count and (
        dialect.separator == ";" or 2 * single_count >= len(lines)
    )


def _detect_regular_dialect(lines: list[str]) -> Dialect:
    """Choose the separator that splits the most lines into one number of cells."""

    @cache
    def count_regular_lines(dialect: Dialect) -> int:
        counts = Counter(
            len(dialect.split_line(line)) for line in lines if dialect.separator in line
        )
        return max((count for length, count in counts.items() if length > 1), default=0)

    best = max(_NON_SPACE_DIALECTS, key=count_regular_lines)
    if 2 * count_regular_lines(best) < count_regular_lines(_SPACE_DIALECT) == len(lines):
        best = _SPACE_DIALECT
    return _detect_full_quoting(best, lines)


def _detect_list_dialect(lines: list[str], is_csv: bool) -> Dialect:
    """Treat commas as part of a name, unless a .csv file has the same number on every line."""
    for dialect in _NON_SPACE_DIALECTS if is_csv else []:
        column_counts = {len(dialect.split_line(line)) for line in lines}
        if len(column_counts) == 1 and column_counts != {1}:
            return dialect
    return _detect_full_quoting(replace(_TAB_DIALECT, quoted=is_csv), lines)


def _detect_headerless_dialect(lines: list[str], schema: TableSchema, source_name: str) -> Dialect:
    column_count = max(schema.positions) + 1 if schema.positions else len(schema.columns)

    def score_dialect(dialect: Dialect) -> tuple[int, int]:
        counts = [len(dialect.split_line(line)) for line in lines]
        return sum(count >= column_count for count in counts), sum(count > 1 for count in counts)

    # Spaces are the fallback, since they would split the names in a row that is merely short.
    candidates = [
        dialect for dialect in _NON_SPACE_DIALECTS if 2 * score_dialect(dialect)[1] >= len(lines)
    ]
    best, *others = sorted(candidates, key=score_dialect, reverse=True) or [_SPACE_DIALECT]
    if _TAB_DIALECT in candidates:  # names often contain other separators, but rarely tabs
        best = _TAB_DIALECT
    elif others and score_dialect(others[0]) == score_dialect(best):
        raise UnknownColumnsError(
            f"Cannot tell whether {SEPARATOR_NAMES[best.separator]} or "
            f"{SEPARATOR_NAMES[others[0].separator]} separate the fields of {source_name}. "
            f"Add a header with the names {', '.join(schema.required_names or schema.columns)}."
        )
    return _detect_full_quoting(best, lines)


def _detect_full_quoting(dialect: Dialect, lines: list[str]) -> Dialect:
    """Enable quoting for a TSV file in which every cell is quoted, as R writes it."""
    cells = [cell for line in lines for cell in dialect.split_line(line) if cell]
    if all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells):
        return replace(dialect, quoted=True)
    return dialect
