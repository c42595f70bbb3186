"""Attribute values: type inference, and conversion of columns to rows of `ATTRIBUTE_SCHEMA`.

A value is stored as text. That of a number parses as a float, and that of a date is ISO 8601.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.deduplication import factorize_columns, find_first_occurrences

logger = logging.getLogger(__name__)

NUMBER, DATE, CATEGORY, TEXT = VALUE_TYPES = ("number", "date", "category", "text")
ATTRIBUTE_COLUMNS = ("entity", "attribute", "value")
ATTRIBUTE_SCHEMA = pa.schema([(name, pa.string()) for name in (*ATTRIBUTE_COLUMNS, "type")])
ATTRIBUTE_SPLIT_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("entity", "attribute", "split")]
)

Column: TypeAlias = pa.Array | pa.ChunkedArray

# These mark a missing value only among numbers and dates: NA is also a country code.
_MISSING_MARKERS = (
    *("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "None", "none"),
    *("unknown", "Unknown", "\\N", "-", "?"),
)
# Codes are not quantities: a leading zero (06897), a plus sign before a phone number, 16 digits.
_INTEGER = r"(?:-?(?:0|[1-9]\d{0,14})|\+(?:0|[1-9]\d{0,6}))"
_EXPONENT = r"(?:[eE](?:-\d{1,3}|\+?0?\d\d?))"
_DECIMAL = rf"[-+]?(?:(?:0|[1-9]\d{{0,99}})(?:\.\d+{_EXPONENT}?|{_EXPONENT})|\.\d+{_EXPONENT}?)"
_THOUSANDS_COMMA = r"-?(?:0|[1-9]\d{0,2}(?:,\d{3}){0,9})(?:\.\d+)?"  # 1,234.5
_DECIMAL_COMMA = rf"{_INTEGER}(?:,\d+)?"  # 1234,5
# 1.234,5. Four groups without a comma may be an IP address.
_THOUSANDS_POINT = r"-?(?:0|[1-9]\d{0,2})(?:(?:\.\d{3}){0,2}|(?:\.\d{3}){0,9},\d+)"
_YEAR, _MONTH, _DAY = r"[12]\d{3}", r"(?:0[1-9]|1[012])", r"(?:0[1-9]|[12]\d|3[01])"
_TIME = r"(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?(?:Z|[-+]\d\d(?::?\d\d)?)?"
_SHORT_MONTH, _SHORT_DAY = r"(0?[1-9]|1[012])", r"(0?[1-9]|[12]\d|3[01])"
_PAD_DATE = (r"-(\d)\b", r"-0\1")
_DAY_FIRST = rf"{_SHORT_DAY}[-./]{_SHORT_MONTH}[-./]({_YEAR})({_TIME})"
_MONTH_FIRST = rf"{_SHORT_MONTH}[-/]{_SHORT_DAY}[-/]({_YEAR})({_TIME})"
_YEAR_FIRST = rf"({_YEAR})[./]{_SHORT_MONTH}[./]{_SHORT_DAY}({_TIME})"
_MONTH_NAMES = (
    *("Jan(?:uary)?", "Feb(?:ruary)?", "Mar(?:ch)?", "Apr(?:il)?", "May", "June?", "July?"),
    *("Aug(?:ust)?", "Sep(?:tember|t)?", "Oct(?:ober)?", "Nov(?:ember)?", "Dec(?:ember)?"),
)
_MONTH_NAME = f"((?i:{'|'.join(_MONTH_NAMES)}))"
_NUMBER_MONTHS = tuple((f"(?i){name}", f"{index:02}") for index, name in enumerate(_MONTH_NAMES, 1))
_DAY_THEN_NAME = rf"{_SHORT_DAY}[- ]{_MONTH_NAME}[- ]({_YEAR})"  # 31 Mar 2024
_NAME_THEN_DAY = rf"{_MONTH_NAME} {_SHORT_DAY},? ({_YEAR})"  # March 31, 2024
# (type, pattern of every value, substitutions that give the stored text). The first match is used.
_NOTATIONS: tuple[tuple[str, str, tuple[tuple[str, str], ...]], ...] = (
    (NUMBER, f"{_INTEGER}|{_DECIMAL}", ()),
    (NUMBER, _THOUSANDS_COMMA, ((",", ""),)),
    (NUMBER, _DECIMAL_COMMA, ((",", "."),)),
    (NUMBER, _THOUSANDS_POINT, ((r"\.", ""), (",", "."))),
    (DATE, rf"-?\d{{4}}-{_MONTH}-{_DAY}{_TIME}|{_YEAR}(?:-{_MONTH})?", ()),
    (DATE, _YEAR_FIRST, ((_YEAR_FIRST, r"\1-\2-\3\4"), _PAD_DATE)),
    (DATE, _DAY_FIRST, ((_DAY_FIRST, r"\3-\2-\1\4"), _PAD_DATE)),
    (DATE, _MONTH_FIRST, ((_MONTH_FIRST, r"\3-\1-\2\4"), _PAD_DATE)),
    (DATE, _DAY_THEN_NAME, ((_DAY_THEN_NAME, r"\3-\2-\1"), *_NUMBER_MONTHS, _PAD_DATE)),
    (DATE, _NAME_THEN_DAY, ((_NAME_THEN_DAY, r"\3-\1-\2"), *_NUMBER_MONTHS, _PAD_DATE)),
)
# A column with a declared type may also have the number +0042, or the year 0800.
_DECLARED_NOTATIONS = (
    (
        NUMBER,
        rf"[-+]?(?:\d{{1,100}}(?:\.\d*)?|\.\d+){_EXPONENT}?",
        ((r"^\+", ""), (r"^(-?)0+(\d)", r"\1\2")),
    ),
    (DATE, rf"-?\d{{4}}(?:-{_MONTH}(?:-{_DAY}{_TIME})?)?", ()),
)
QUANTITY_OR_DATE_PATTERN = f"^(?:{'|'.join(pattern for _, pattern, _ in _NOTATIONS)})$"
# By pattern, another that gives the same text a different value, and the warning if both match.
_AMBIGUITIES = {
    _THOUSANDS_COMMA: (
        _DECIMAL_COMMA,
        "The commas in the values of %r, such as %s, are read as thousands separators. If they are "
        "decimal commas, write points instead.",
    ),
    _DAY_FIRST: (
        _MONTH_FIRST,
        "The values of %r, such as %s, are kept as text, since they do not show whether the day or "
        "the month is first. Write dates as 2024-03-31.",
    ),
}
_BOOLEAN = "[Tt]rue|[Ff]alse|TRUE|FALSE"
_MAX_CATEGORY_MEAN_LENGTH, _MAX_CATEGORY_COUNT = 50, 10_000
_SAMPLE_SIZE = 8  # values that are matched first, which rules out most notations


def infer_value_type(values: Column) -> str:
    """Return the one of `VALUE_TYPES` that describes a column.

    A column holds numbers or dates if all its values do, apart from blank cells and markers such as
    NA. Otherwise it holds categories if its values are short, few and repeated.

    Args:
        values: Strings, or a column of any other Arrow type that casts to strings.
    """
    return _parse_column(values)[0]


def find_stored_type(texts: Column) -> str | None:
    """Return NUMBER or DATE if all `texts` are in the stored form of that type, or else None."""
    stored = ((value_type, pattern) for value_type, pattern, steps in _NOTATIONS if not steps)
    return next((value_type for value_type, pattern in stored if _match_all(texts, pattern)), None)


def build_attribute_table(
    entities: Column, columns: Mapping[str, Column], types: Mapping[str, str] | None = None
) -> pa.Table:
    """Convert the columns of a table with one row per entity to rows of `ATTRIBUTE_SCHEMA`.

    A missing value gives no row, and a list gives a row for each item. Columns of binary data or of
    nested records are skipped.

    Args:
        entities: The id of each row's entity, as strings.
        columns: The values of each attribute, aligned with `entities`.
        types: The type of some attributes. CATEGORY and TEXT always apply. NUMBER and DATE apply
            only if the values are such, as when years are declared to be dates.
    """
    tables = []
    for attribute, values in columns.items():
        owners = entities
        if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
            owners, values = entities.take(pc.list_parent_indices(values)), pc.list_flatten(values)
        if pa.types.is_nested(values.type) or "binary" in str(values.type):
            continue
        value_type, texts = _parse_column(values, (types or {}).get(attribute), attribute)
        if texts.null_count:
            owners, texts = owners.filter(texts.is_valid()), texts.drop_null()
        names, value_types = (pa.repeat(text, len(texts)) for text in (attribute, value_type))
        tables.append(pa.table([owners, names, texts, value_types], schema=ATTRIBUTE_SCHEMA))
    return concat_attribute_tables(tables)


def type_attribute_rows(rows: pa.Table, types: Mapping[str, str] | None = None) -> pa.Table:
    """Convert (entity, attribute, value) rows to distinct rows of `ATTRIBUTE_SCHEMA`.

    Args:
        rows: A table whose first three columns are those strings, under any names.
        types: As in `build_attribute_table`.
    """
    rows = rows.select([0, 1, 2]).rename_columns(ATTRIBUTE_COLUMNS)
    return concat_attribute_tables(
        build_attribute_table(group["entity"], {attribute: group["value"]}, types)
        for attribute, group in iter_groups(rows.take(find_first_occurrences(rows)), "attribute")
    )


def concat_attribute_tables(tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate any number of tables of `ATTRIBUTE_SCHEMA`, without copying."""
    return pa.concat_tables([*filter(len, tables)] or [ATTRIBUTE_SCHEMA.empty_table()])


def build_value_keys(table: pa.Table) -> pa.ChunkedArray:
    """Return a string for each row, which is equal for rows with the same entity and attribute."""
    return pc.binary_join_element_wise(table["entity"], table["attribute"], "\0")


def iter_groups(table: pa.Table, column_name: str) -> Iterator[tuple[str, pa.Table]]:
    """Yield each distinct string of a column with its rows, in order of first occurrence."""
    keys, indices = factorize_columns(table[column_name])
    table, counts = table.take(np.argsort(indices, kind="stable")), np.bincount(indices)
    for key, end, count in zip(keys.to_pylist(), np.cumsum(counts), counts, strict=True):
        yield key, table.slice(end - count, count)


def _parse_column(
    values: Column, declared_type: str | None = None, attribute: str | None = None
) -> tuple[str, Column]:
    """Return the type of `values`, and their stored texts, which are null where missing.

    If `attribute` is given, an ambiguous notation is logged as a warning about it.
    """
    texts = pc.utf8_trim_whitespace(values.cast(pa.string()))
    texts = _nullify(texts, pc.equal(texts, ""))
    if declared_type in (CATEGORY, TEXT):
        return declared_type, texts
    measurements = _nullify(texts, pc.is_in(texts, pa.array(_MISSING_MARKERS)))
    present = measurements.drop_null()
    notations = [*(row for row in _DECLARED_NOTATIONS if row[0] == declared_type), *_NOTATIONS]
    for value_type, pattern, substitutions in notations if len(present) else ():
        if not _match_all(present, pattern):
            continue
        other_pattern, warning = _AMBIGUITIES.get(pattern, ("", ""))
        if other_pattern and _match_all(present, other_pattern):
            if attribute is not None:
                logger.warning(warning, attribute, max(present.to_pylist(), key=len))
            if value_type == DATE:
                break
        for old, new in substitutions:
            measurements = pc.replace_substring_regex(measurements, old, new)
        return value_type, measurements
    return CATEGORY if _are_categories(texts.drop_null()) else TEXT, texts


def _are_categories(texts: Column) -> bool:
    max_count = min(len(texts) // 2, _MAX_CATEGORY_COUNT)
    return _match_all(texts, _BOOLEAN) or (
        # A prefix rules out a long column of distinct texts, without hashing all of them.
        all(len(part.unique()) <= max_count for part in (texts[: 2 * max_count], texts))
        and (pc.mean(pc.utf8_length(texts)).as_py() or 0) <= _MAX_CATEGORY_MEAN_LENGTH
    )


def _nullify(texts: Column, mask: Column) -> Column:
    return pc.if_else(mask, None, texts) if pc.any(mask).as_py() else texts


def _match_all(texts: Column, pattern: str) -> bool:
    return all(re.fullmatch(pattern, text) for text in texts[:_SAMPLE_SIZE].to_pylist()) and bool(
        pc.all(pc.match_substring_regex(texts, f"^(?:{pattern})$")).as_py()
    )
