"""Parsing of result tables, in any of three layouts, into one entry per cell."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cabkgc_hf.data.files import read_cells
from cabkgc_hf.data.readers.layouts import normalize_column_name
from cabkgc_hf.errors import CabKgcError

_HEADER_NAMES_BY_ROLE = {
    "method": ("method", "methods", "model", "models", "system", "approach", "run", "name"),
    "data set": ("dataset", "datasets", "data", "benchmark"),
    "metric": ("metric", "criterion", "measure"),
}
_SUMMARY_ROW_NAMES = ("total", "sum", "average", "avg", "mean")
_MISSING_VALUE_PATTERN = re.compile(r"[-\u2013\u2014]*|n/?a|#n/a|<na>|nan|null|none", re.IGNORECASE)
_MARKDOWN_RULE_PATTERN = re.compile(r"[-:]*|```\w*")
_DECIMAL_POINT_PATTERN = re.compile(
    r"[+-]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
)
_JSON_START_PATTERN = re.compile(rb'[\s\[]*[{\[]\s*"')
_SWAP_SEPARATORS = str.maketrans(".,", ",.")

Row = tuple[str, list[str]]  # the row's location, for messages, and its cells


@dataclass(frozen=True)
class ResultEntry:
    """One result of one method.

    Attributes:
        method: The method's name.
        dataset: The dataset's name. Empty unless the table has a dataset column.
        column: The name of the column or metric.
        text: The cell's text.
        value: The parsed number, or NaN if it is missing or invalid.
        location: The input and row, for messages.
        error_message: Why `text` is invalid. It is raised only if the column is used.
    """

    method: str
    dataset: str
    column: str
    text: str
    value: float
    location: str
    error_message: str = ""


def load_json(source: Any) -> Any:
    """Return the parsed contents if `source` is the path of a JSON file, otherwise `source`."""
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() != ".json":
        return source
    try:
        return json.loads(Path(source).expanduser().read_bytes())
    except OSError as error:
        raise CabKgcError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise CabKgcError(
            f"{source} is not JSON ({error}). It should hold one report or one table."
        ) from error


def read_entries(source: Any, label: str, encoding: str | None = None) -> list[ResultEntry]:
    """Parse a table into one entry per result cell.

    Args:
        source: A file path, a DataFrame, a dict, or a list of dicts or of rows.
        label: Identifies `source` in messages.
        encoding: The encoding of a delimited text file. By default it is detected.
    """
    is_file = isinstance(source, str | os.PathLike)
    rows = (
        _read_file_rows(Path(source).expanduser(), encoding)
        if is_file
        else _read_object_rows(source, label)
    )
    (header_location, header), *body = _extract_header_and_body(rows, label)
    cells = list(_iterate_results(header, header_location, body))
    if not cells:
        raise CabKgcError(f"{label} has no results. Give a row of numbers for each method.")
    last_method, _, _, last_location, _ = cells[-1]
    if is_file and normalize_column_name(last_method) in _SUMMARY_ROW_NAMES:
        raise CabKgcError(
            f"{last_location}: {last_method!r} looks like a summary of the rows above, which would "
            "distort the ranking. Remove it, or rename it if it is a method."
        )
    # A number that is valid with only one decimal separator shows which one the table uses.
    parsed_values = [_parse_by_separator(text) for *_, text in cells]
    separators = {separator for values in parsed_values if len(values) == 1 for separator in values}
    entries = []
    for (method, dataset, column, location, text), values in zip(cells, parsed_values, strict=True):
        value, error_message = _resolve_number(text, values, separators)
        entries.append(ResultEntry(method, dataset, column, text, value, location, error_message))
    return entries


def _read_file_rows(path: Path, encoding: str | None) -> list[Row]:
    if path.name.lower().endswith((".json.gz", ".jsonl", ".ndjson")) or _starts_like_json(path):
        raise CabKgcError(
            f"{path} looks like JSON. The file name of a report, or of a table in JSON, must end "
            "in .json. Save it as plain JSON under such a name."
        )
    rows = read_cells(path, _is_method_header, ("method", "mrr"), encoding)
    return [(location, list(map(_format_cell, cells))) for location, cells in rows]


def _starts_like_json(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return bool(_JSON_START_PATTERN.match(file.read(1024)))


def _read_object_rows(source: Any, label: str) -> list[Row]:
    if hasattr(source, "itertuples"):  # a DataFrame, whose index may or may not name the methods
        if source.index.inferred_type != "integer" or source.index.name is not None:
            source = source.reset_index(allow_duplicates=True)
        source = [list(source.columns), *source.itertuples(index=False)]
    elif isinstance(source, Mapping):
        source = _read_mapping_rows(source, label)
    rows = list(source) if _is_list_like(source) else [source]
    if rows and all(isinstance(row, Mapping) for row in rows):
        header = list(dict.fromkeys(name for row in rows for name in row))
        rows = [header, *([row.get(name) for name in header] for row in rows)]
    if not all(map(_is_list_like, rows)):
        raise _create_table_error(label)
    return [
        (f"{label}, row {index}", list(map(_format_cell, row))) for index, row in enumerate(rows)
    ]


def _read_mapping_rows(source: Mapping[Any, Any], label: str) -> list[Any]:
    """Convert {column: cells}, {method: {metric: x}} or {method: {dataset: {metric: x}}}."""
    if all(map(_is_list_like, source.values())):
        columns = [list(column) for column in source.values()]
        if len(set(map(len, columns))) > 1:
            raise CabKgcError(
                f"The columns of {label} differ in length. Put None for each missing value."
            )
        return [list(source), *zip(*columns, strict=True)]
    rows = []
    for method, results in source.items():
        if not isinstance(results, Mapping):
            raise _create_table_error(label)
        if results and all(isinstance(metrics, Mapping) for metrics in results.values()):
            rows += [{"method": method, "dataset": name, **results[name]} for name in results]
        else:
            rows.append({"method": method, **results})
    return rows


def _create_table_error(label: str) -> CabKgcError:
    return CabKgcError(
        f"{label} is neither a table nor a report. Give each as an argument of its own: a path, a "
        "DataFrame, {method: {criterion: value}}, or the output of `cabkgc evaluate --json`."
    )


def _extract_header_and_body(rows: list[Row], label: str) -> list[Row]:
    """Return the header and the rows below it, without empty rows and repeated headers."""
    rows = [row for row in rows if not _MARKDOWN_RULE_PATTERN.fullmatch("".join(row[1]))]
    if not rows:
        raise CabKgcError(f"{label} is empty. Give a header and a row for each method.")
    header_indices = (index for index, (_, cells) in enumerate(rows) if _is_method_header(cells))
    start = next(
        header_indices, next((index for index, (_, cells) in enumerate(rows) if any(cells[1:])), 0)
    )
    header = rows[start][1]
    for location, cells in rows[: start + 1]:
        if _count_nonempty(cells) >= _count_nonempty(header) and any(
            map(_parse_by_separator, cells)
        ):
            raise CabKgcError(
                f"{location} holds numbers, but no header is above it. "
                "Start with a row of names such as: method, mrr, hits@1."
            )
    return [rows[start], *(row for row in rows[start + 1 :] if row[1] != header)]


def _iterate_results(
    header: list[str], header_location: str, body: list[Row]
) -> Iterator[tuple[str, str, str, str, str]]:
    """Yield the method, dataset, column name, location and text of each result."""
    roles = {
        role: index
        for role in _HEADER_NAMES_BY_ROLE
        if (index := _find_role(header, role)) is not None
    }
    if "method" not in roles:
        roles["method"] = _find_first_text_column(body, roles.values(), header_location)
    columns = [index for index, name in enumerate(header) if name and index not in roles.values()]
    if "metric" in roles and len(columns) != 1:
        raise CabKgcError(
            f"{header_location}: a table with a column of metrics needs one column of values, "
            f"but this one has {[header[index] for index in columns]}. Keep one."
        )
    for location, cells in body:
        cells = cells + [""] * (len(header) - len(cells))
        # The first column may be unnamed, since pandas and R write row numbers there.
        for index in sorted(set(range(1, len(cells))) - {*columns, *roles.values()}):
            if cells[index]:
                raise CabKgcError(
                    f"{location}: {cells[index]!r} is in column {index + 1}, which has no name. "
                    "Name every column in one header row, and quote cells that hold the separator."
                )
        names = {role: cells[index] for role, index in roles.items()}
        for role, name in names.items():
            if not name:
                raise CabKgcError(f"{location}: the {role} is empty. Name it in every row.")
        for index in columns:
            column = names.get("metric", header[index])
            yield names["method"], names.get("data set", ""), column, location, cells[index]


def _find_first_text_column(
    body: list[Row], excluded_columns: Iterable[int], header_location: str
) -> int:
    text_columns = {
        index
        for _, cells in body
        for index, cell in enumerate(cells)
        if not _MISSING_VALUE_PATTERN.fullmatch(cell) and not _parse_by_separator(cell)
    }.difference(excluded_columns)
    if not text_columns:
        raise CabKgcError(
            f'{header_location}: no column names the methods. Add one called "method".'
        )
    return min(text_columns)


def _find_role(header: Sequence[str], role: str) -> int | None:
    keys = [normalize_column_name(name) for name in header]
    return next((keys.index(name) for name in _HEADER_NAMES_BY_ROLE[role] if name in keys), None)


def _is_method_header(cells: Sequence[str]) -> bool:
    has_method_column = _count_nonempty(cells) > 1 and _find_role(cells, "method") is not None
    return has_method_column and not any(map(_parse_by_separator, cells))


def _parse_by_separator(text: str) -> dict[str, float]:
    """Map each decimal separator with which `text` is a valid number to that number."""
    digits = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text.removesuffix("%").rstrip())
    digits = digits.replace("\u2212", "-")
    return {
        separator: float(normalized.replace(",", "")) / (100 if text.endswith("%") else 1)
        for separator, normalized in ((".", digits), (",", digits.translate(_SWAP_SEPARATORS)))
        if _DECIMAL_POINT_PATTERN.fullmatch(normalized)
    }


def _resolve_number(
    text: str, parsed_values: dict[str, float], separators: set[str]
) -> tuple[float, str]:
    """Return a cell's value and "", or NaN and an error message (empty for a missing value)."""
    if _MISSING_VALUE_PATTERN.fullmatch(text):
        return math.nan, ""
    values = set(parsed_values.values())
    if not values or not all(map(math.isfinite, values)):
        return math.nan, (
            f"{text!r} is not a number. Write one, leave the cell empty, or name the columns to "
            "use (--metric, or metrics= in Python)."
        )
    if len(values) == 1:
        return values.pop(), ""
    if len(separators) == 1:
        return parsed_values[min(separators)], ""
    if "." in text and not separators:
        return parsed_values["."], ""
    return math.nan, (
        f"{text!r} may be {parsed_values['.']:g} or {parsed_values[',']:g}. "
        "Write every number with a decimal point and no thousands separator."
    )


def _format_cell(cell: Any) -> str:
    if isinstance(cell, tuple):  # a DataFrame column with a MultiIndex name
        cell = " ".join(map(str, cell))
    return "" if cell is None else " ".join(str(cell).split())


def _count_nonempty(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_list_like(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
