"""Handle KGTK edge files, which include lists, literals (text, numbers, dates) and qualifiers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import DATE, NUMBER, type_attribute_rows
from cabkgc_hf.data.iris import get_language_rank
from cabkgc_hf.data.readers.headers import Row
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS, Labels

_STRING_PATTERN = re.compile(r"""'((?:[^'\\]|\\.)*)'@([\w-]+)|"((?:[^"\\]|\\.)*)\"""")
_LITERAL_PATTERN = r"""^(".*"$|'.*'@[\w-]+$|\^[-+]?\d|@[-+]?[\d.]+/|True$|False$)"""
_NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_UNIT_PATTERN = r"Q\d+|[a-zA-Z]{1,3}\d?"
_QUANTITY_PATTERN = rf"^(?P<number>{_NUMBER_PATTERN})(?:\[.*\])?(?P<unit>{_UNIT_PATTERN})?$"
# An escaped \| does not separate items.
_LIST_ITEM_PATTERN = re.compile(rf"\s*(?:{_STRING_PATTERN.pattern})\s*(?=\||$)|(?:\\.?|[^|\\])+")
# A date ends with its precision, where 9 is a year, 10 a month and 11 a day.
_DATE_SUBSTITUTIONS = (
    (r"^\^\+?(-?\d+)-.*/\d$", r"\1"),
    (r"^\^\+?(-?\d+-\d\d)-.*/10$", r"\1"),
    (r"^\^\+?([^T]*)T.*/11$", r"\1"),
    (r"^\^\+?([^/]*).*", r"\1"),
)
_COORDINATES_PATTERN = r"^@(?P<latitude>[^/]+)/(?P<longitude>.+)$"
_AXES = "latitude", "longitude"
_NAME_RELATION, _DESCRIPTION_RELATION = "label", "description"


def skip_ignored_lines(
    rows: Iterable[Row], positions: Mapping[str, int], skipped_counts: Counter[str]
) -> Iterator[Row]:
    """Yield the rows that KGTK's own reader keeps: no comment, and none with a blank endpoint.

    Args:
        rows: The lines below the header.
        positions: The column index of each role.
        skipped_counts: Receives the number of skipped lines, by a description of them.
    """
    head, tail = positions["head"], positions["tail"]
    for row in rows:
        cells = row[1]
        if cells and cells[0].startswith("#"):
            skipped_counts["comment"] += 1
        elif len(cells) <= max(head, tail) or (cells[head].strip() and cells[tail].strip()):
            yield row  # a short line is not valid, and is reported later
        elif "".join(cells).strip():
            skipped_counts["incomplete edge"] += 1


def expand_lists(rows: pa.Table) -> pa.Table:
    """Expand list cells such as Q8|Q9 in head, relation or tail to one row per item."""
    for role in TRIPLE_COLUMNS:
        is_list = pc.match_substring(rows[role], "|").to_numpy()
        if not is_list.any():
            continue
        lists = list(map(_split_list_items, rows[role].filter(is_list).to_pylist()))
        counts = np.ones(len(rows), np.int64)
        counts[is_list] = list(map(len, lists))
        row_indices = np.repeat(np.arange(len(rows)), counts)
        rows = rows.take(row_indices)
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        items = pa.array(chain.from_iterable(lists), pa.string())
        columns[role] = pc.replace_with_mask(
            rows[role].combine_chunks(), is_list[row_indices], items
        )
        if (name := f"{role}_name") in columns:  # it is ambiguous which item the name belongs to
            columns[name] = pc.if_else(counts[row_indices] > 1, "", columns[name])
        rows = pa.table(columns)
    return rows


def _split_list_items(cell: str) -> list[str]:
    return [item for match in _LIST_ITEM_PATTERN.finditer(cell) if (item := match[0].strip())] or [
        cell
    ]


def separate_literals(rows: pa.Table) -> tuple[pa.Table, Labels, int]:
    """Separate the entity triples from literal and qualifier rows.

    Returns:
        The entity triples; the names, descriptions and attribute values among the other rows; and
        the number of other rows that are not names.
    """
    is_skipped = pc.match_substring_regex(rows["tail"], _LITERAL_PATTERN)
    if not pc.any(pc.match_substring_regex(rows["head"].unique(), _QUANTITY_PATTERN)).as_py():
        is_skipped = pc.or_(is_skipped, pc.match_substring_regex(rows["tail"], _QUANTITY_PATTERN))
    values = rows.filter(is_skipped)
    # A qualifier's head is an edge id, which never occurs as a tail.
    if "edge_id" in rows.column_names:
        heads = rows["head"].unique()
        edges = rows["edge_id"].filter(pc.is_in(rows["edge_id"], heads))
        # Integer ids can collide with entity ids.
        edges = edges.filter(pc.invert(pc.utf8_is_digit(edges)))
        if len(edges) and not pc.any(pc.is_in(rows["tail"], edges)).as_py():
            is_skipped = pc.or_(is_skipped, pc.is_in(rows["head"], edges))
            values = values.filter(pc.invert(pc.is_in(values["head"], edges)))
    triples, skipped_rows = rows.filter(pc.invert(is_skipped)), rows.filter(is_skipped)
    names = _collect_texts(skipped_rows, _NAME_RELATION)
    descriptions = _collect_texts(skipped_rows, _DESCRIPTION_RELATION)
    entities = {
        key for endpoint in ("head", "tail") for key in triples[endpoint].unique().to_pylist()
    }
    labels = Labels(
        {key: name for key, name in names.items() if key in entities},
        {key: names[key] for key in triples["relation"].unique().to_pylist() if key in names},
        {key: text for key, text in descriptions.items() if key in entities},
    )
    values = values.filter(~pc.field("relation").isin([_NAME_RELATION, _DESCRIPTION_RELATION]))
    labels.attributes.append(_convert_values(values.select(list(TRIPLE_COLUMNS))))
    attribute_ids = values["relation"].unique().to_pylist()
    labels.relation_names |= {key: names[key] for key in attribute_ids if key in names}
    return triples, labels, len(skipped_rows.filter(pc.field("relation") != _NAME_RELATION))


def _convert_values(rows: pa.Table) -> pa.Table:
    """Convert rows whose tails are KGTK literals to attribute values.

    Quantities in different units are not comparable, so a unit becomes part of the attribute, as in
    `P2067 (kg)`. Coordinates give a latitude and a longitude.
    """
    tables = []

    def append_values(mask: pa.ChunkedArray, texts: Any, suffixes: Any = "") -> None:
        suffixes = pc.replace_substring_regex(suffixes, ".+", r" (\0)")
        attributes = pc.binary_join_element_wise(rows["relation"].filter(mask), suffixes, "")
        tables.append(pa.table([rows["head"].filter(mask), attributes, texts], TRIPLE_COLUMNS))

    cells = rows["tail"]
    quantities = pc.extract_regex(cells, _QUANTITY_PATTERN)
    numbers, units = quantities.drop_null().flatten()
    append_values(quantities.is_valid(), pc.utf8_ltrim(numbers, "+"), units)
    coordinates = pc.extract_regex(cells, _COORDINATES_PATTERN)
    for axis, degrees in zip(_AXES, coordinates.drop_null().flatten(), strict=True):
        append_values(coordinates.is_valid(), degrees, axis)
    types = dict.fromkeys(pa.concat_tables(tables)["relation"].unique().to_pylist(), NUMBER)
    dates = cells.filter(is_date := pc.starts_with(cells, "^"))
    for pattern, replacement in _DATE_SUBSTITUTIONS:
        dates = pc.replace_substring_regex(dates, pattern, replacement)
    append_values(is_date, dates)
    types |= dict.fromkeys(tables[-1]["relation"].unique().to_pylist(), DATE)
    is_text = pc.and_not(pc.and_(quantities.is_null(), coordinates.is_null()), is_date)
    texts = [_select_preferred_text(cell)[1] for cell in cells.filter(is_text).to_pylist()]
    append_values(is_text, pa.array(texts, pa.string()))
    return type_attribute_rows(pa.concat_tables(tables), types)


def strip_language_tag(cell: str) -> str:
    """Return the text of a tagged string such as 'Paris'@en, or any other cell unchanged."""
    return (
        _select_preferred_text(cell)[1]
        if cell.startswith("'") and _STRING_PATTERN.match(cell)
        else cell
    )


def _collect_texts(rows: pa.Table, relation: str) -> dict[str, str]:
    ranked: dict[str, tuple[int, str]] = {}
    rows = rows.filter(pc.field("relation") == relation)
    for key, cell in zip(rows["head"].to_pylist(), rows["tail"].to_pylist(), strict=True):
        text = _select_preferred_text(cell)
        if key not in ranked or text[0] < ranked[key][0]:
            ranked[key] = text
    return {key: text for key, (_, text) in ranked.items()}


def _select_preferred_text(cell: str) -> tuple[int, str]:
    """Return (language rank, text) for the preferred language of a multilingual cell."""
    texts = [
        (get_language_rank(language), re.sub(r"\\(['\"|\\])", r"\1", tagged or plain))
        for tagged, language, plain in _STRING_PATTERN.findall(cell)
    ]
    return min(texts, key=lambda text: text[0], default=(get_language_rank(""), cell))
