"""Find and parse the timestamp column, which records when each triple became known."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.deduplication import factorize_columns
from cabkgc_hf.data.readers.columns import ColumnMapping
from cabkgc_hf.data.readers.layouts import find_column_indices, normalize_column_name
from cabkgc_hf.errors import CabKgcError

TIME_ROLE = "time"
_TIME_COLUMN_NAMES = (
    "date",
    "datetime",
    "timestamp",
    "time",
    "year",
    "created",
    "createdat",
    "since",
)
_MISSING_VALUES = "", "NA", "N/A", "NaN", "NaT", "NULL", "null", "None"
_NUMBER = r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?"
_COMPACT_DATE = r"[12]\d{3}((0\d|1[012])([0-3]\d)?)?"  # 2020, 202003, 20200305
_YEAR_LAST = r"(\d{3,4}|\d\d?\.)(19|20)\d\d"  # 31012020 or 12.2019, which do not sort as numbers
_YEAR_FIRST = r"(19|20)\d{3,6}"  # 20249 and 202412 do not sort as numbers across years
# Possibly year.month, year.week or a version.
_MAJOR_MINOR = re.compile(r"(\d{1,4})\.(?!0$)(\d{1,3})")
_MIN_YEAR, _MAX_MONTH, _MAX_WEEK, _MAX_DAY = 1000, 12, 53, 366
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[-./](\d{1,2})[-./]\d{2,4}\b")  # in either order


def add_time_column(
    mapping: ColumnMapping, time_column: str | None, names: Sequence[str], source_name: str
) -> ColumnMapping:
    """Add the timestamp column to `mapping`.

    Args:
        mapping: The columns that already have a role.
        time_column: A name or a one-based position, "" to detect the column, or None for no
            timestamps.
        names: The column names, which are empty strings if there is no header.
        source_name: How error messages refer to the input.
    """
    if time_column is None or (TIME_ROLE in mapping.positions and not time_column):
        return mapping
    unassigned = [index for index in range(len(names)) if index not in mapping.positions.values()]
    keys = [normalize_column_name(time_column)] if time_column else _TIME_COLUMN_NAMES
    matches = (
        [int(time_column) - 1] if time_column.isdecimal() else find_column_indices(keys, names)
    )
    matches = [index for index in dict.fromkeys(matches) if index in unassigned]
    if not (matches or time_column or any(names)):
        matches = unassigned
    if len(matches) != 1:
        alternatives = ", ".join(
            repr(names[index]) if names[index] else str(index + 1) for index in unassigned
        )
        problem = (
            f"has no column {time_column!r} for"
            if time_column
            else "has no single obvious column for"
        )
        advice = (
            f"Choose among {alternatives} with --time-column."
            if unassigned
            else "Add a column of dates."
        )
        raise CabKgcError(f"{source_name} {problem} the time of each fact. {advice}")
    return mapping._replace(positions=mapping.positions | {TIME_ROLE: matches[0]})


def parse_timestamps(cells: pa.ChunkedArray, source_name: str) -> np.ndarray:
    """Return floats of shape (len(cells),) in chronological order of value, NaN for blank cells."""
    import pandas

    texts, indices = factorize_columns(cells)
    texts = pc.if_else(pc.is_in(texts, pa.array(_MISSING_VALUES)), None, texts)
    raw_values = pandas.Series(texts.to_pylist(), dtype="str")
    nonempty_values = raw_values.dropna()
    if nonempty_values.str.fullmatch(_NUMBER).all():
        raw_values = raw_values.str.removesuffix(".0")  # an integer in a column of floats
        nonempty_values = raw_values.dropna()
        # A bare year sorts before the dates in it.
        if nonempty_values.str.fullmatch(_COMPACT_DATE).all():
            raw_values = raw_values.str.ljust(8, "0")
        elif len(nonempty_values) and nonempty_values.str.fullmatch(_YEAR_LAST).all():
            raise _make_invalid_date_error(nonempty_values.iloc[0], source_name)
        else:
            _check_numeric_order(nonempty_values.tolist(), source_name)
        return raw_values.to_numpy(float, na_value=np.nan)[indices]
    day_first = _is_day_first(nonempty_values.tolist(), source_name)
    is_iso = raw_values.str.match(r"\d{4}", na=False)  # ISO dates are never parsed day first
    times = np.full(len(raw_values), np.nan)
    for rows, is_day_first in ((is_iso, False), (~is_iso & raw_values.notna(), day_first)):
        dates = pandas.to_datetime(
            raw_values[rows], errors="coerce", format="mixed", dayfirst=is_day_first, utc=True
        )
        # A two-digit year is accepted only as the last of three numbers, and only for a past date.
        has_year = raw_values[rows].str.contains(r"\d{4}") | (
            raw_values[rows].str.match(_DAY_AND_MONTH.pattern)
            & (dates <= pandas.Timestamp.now("UTC"))
        )
        if (is_invalid := dates.isna() | ~has_year).any():
            raise _make_invalid_date_error(raw_values[rows][is_invalid].iloc[0], source_name)
        times[rows] = dates.dt.as_unit("us").astype("int64")
    return times[indices]


def _check_numeric_order(texts: list[str], source_name: str) -> None:
    """Reject numbers whose order would differ if they were unpadded dates or versions."""
    if texts and all(re.fullmatch(_YEAR_FIRST, text) for text in texts):
        for earlier, later in pairwise(sorted(texts, key=int)):
            if len(earlier) != len(later):
                raise CabKgcError(
                    f"In {source_name}, the times {earlier!r} and {later!r} look like dates "
                    "without zero padding, whose order is ambiguous. Write them as 2024-03 or "
                    "2024-03-31."
                )
    fractional = [text for text in texts if "." in text]
    matches = list(takewhile(bool, map(_MAJOR_MINOR.fullmatch, fractional)))
    if not matches or len(matches) < len(fractional):
        return
    components = {match[0]: (int(match[1]), int(match[2])) for match in matches if match}
    major, minor = map(max, zip(*components.values(), strict=True))
    # 2024.09 is decimal or zero-padded, unless all values could be months and one is not padded.
    if any(re.search(r"\.0\d", text) for text in components) and (
        minor > _MAX_MONTH or not any(re.search(r"\.[2-9]$", text) for text in components)
    ):
        return
    if minor > _MAX_DAY or (major >= _MIN_YEAR and _MAX_WEEK < minor < 100):  # as in 2024.75
        return
    for earlier, later in pairwise(sorted(components, key=components.__getitem__)):
        if float(earlier) >= float(later):
            raise CabKgcError(
                f"In {source_name}, the order of the times {earlier!r} and {later!r} is ambiguous: "
                f"{earlier} is earlier as year.month, year.week or a version, but not as a decimal "
                "number. Write dates as 2024-09, or give every value the same number of digits "
                "after the point (2024.09 or 2024.90), in cells formatted as text."
            )


def _make_invalid_date_error(text: str, source_name: str) -> CabKgcError:
    return CabKgcError(
        f"In {source_name}, the time is {text[:100]!r}, which is no date with a clear year. Write "
        "dates as 2024-03-31, or leave the cell blank if it is not known."
    )


def _is_day_first(texts: list[str], source_name: str) -> bool:
    matches = [match for text in texts if (match := _DAY_AND_MONTH.match(text))]
    day_first, month_first = (any(int(match[group]) > 12 for match in matches) for group in (1, 2))
    ambiguous_date = next((match[0] for match in matches if int(match[1]) != int(match[2])), None)
    if ambiguous_date and day_first == month_first:
        raise CabKgcError(
            f"The dates of {source_name}, such as {ambiguous_date}, do not show whether the day or "
            "the month comes first. Write them as 2024-03-31."
        )
    return day_first
