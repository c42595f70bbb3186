"""Recognize a review list by its header, and detect verdicts outside the `verdict` column."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.list_format import EXPORT_COLUMNS, VERDICT_COLUMN, is_review_list_header
from cabkgc_hf.data.readers.columns import ColumnMapping, ColumnSampler
from cabkgc_hf.data.readers.layouts import find_column_indices, normalize_column_name
from cabkgc_hf.data.readers.table_schemas import SelectedColumns
from cabkgc_hf.data.readers.truth_values import count_cells

EXTRA_ROLE_PREFIX = "extra_"
_MAX_EXTRA_COLUMNS = 8  # bounds the cost for wide, sparse tables
_ACCEPT_WORDS = frozenset(("accept", "accepted"))
_REJECT_WORDS = frozenset(
    ("reject", "rejected", "decline", "discard", "drop", "remove", "denied", "incorrect", "wrong")
)
# In an ordinary table these are attribute values, unless a word of the sets above is among them.
_AMBIGUOUS_WORDS = frozenset(
    (
        *("approve", "approved", "correct", "right", "keep", "valid", "confirmed", "good", "ok"),
        *("declined", "deny", "delete", "invalid", "bad"),
        *("yes", "no", "y", "n", "true", "false", "t", "f", "a", "r", "x"),
        *("1", "0", "+1", "-1", "1.0", "0.0", "-1.0", "+", "✓", "✔", "✗", "✘", "✅", "❌"),
    )
)
_VERDICT_WORDS = _ACCEPT_WORDS | _REJECT_WORDS | _AMBIGUOUS_WORDS
# A column name that matches this marks a review list from which columns were removed.
_REVIEW_HEADER = re.compile(
    r"probability|(my|is)?(decision|review(ed)?|judge?ment|correct|accept(ed)?|approved?|keep|ok)"
)


def is_review_header(names: Sequence[str]) -> bool:
    """Return whether `names` is the header of an exported list or has a verdict column."""
    return is_review_list_header(names) or bool(find_column_indices([VERDICT_COLUMN], names))


def _may_have_verdicts(names: Sequence[str]) -> bool:
    """Return whether a yes/no column under the header `names` holds verdicts, not attributes."""
    return is_review_header(names) or any(
        _REVIEW_HEADER.fullmatch(normalize_column_name(name)) for name in names
    )


def add_extra_columns(
    mapping: ColumnMapping, names: Sequence[str], sample: ColumnSampler, selects_all: bool
) -> ColumnMapping:
    """Also select the unused columns whose first cells are blank or include a verdict.

    With `selects_all`, or if some rows are nodes, select all unused columns.
    """
    if selects_all or (mapping.layout and mapping.layout.has_node_rows):
        unused = sorted({*range(len(names))} - {*mapping.positions.values()})
        return _add_extra_roles(mapping, unused)
    if "head" not in mapping.positions:
        return mapping
    is_review_list = _may_have_verdicts(names)
    words = _VERDICT_WORDS if is_review_list else _ACCEPT_WORDS | _REJECT_WORDS
    skipped = {index for role, index in mapping.positions.items() if role != "label"}
    skipped.update(find_column_indices(map(normalize_column_name, EXPORT_COLUMNS), names))
    samples = {
        index: {cell.casefold() for cell in sample(index)}
        for index in range(len(names))
        if index not in skipped
    }
    indices = [index for index, cells in samples.items() if cells & words]
    indices += [index for index, cells in samples.items() if cells == {""}]
    return _add_extra_roles(mapping, indices[:_MAX_EXTRA_COLUMNS])


def _add_extra_roles(mapping: ColumnMapping, indices: Sequence[int]) -> ColumnMapping:
    roles = {f"{EXTRA_ROLE_PREFIX}{index}": index for index in indices}
    return mapping._replace(positions=mapping.positions | roles)


def find_misnamed_verdict_column(selection: SelectedColumns) -> str | None:
    """Describe the first extra column whose cells are mostly verdicts, for an error message."""
    is_review_list = _may_have_verdicts(selection.names)
    for role, index in selection.mapping.positions.items():
        if role.startswith(EXTRA_ROLE_PREFIX) and (
            example := _find_verdict(selection.table[role], is_review_list)
        ):
            name = selection.get_column_name(role)
            return f"column {repr(name) if name else index + 1}, such as {example!r}"
    return None


def _find_verdict(cells: pa.ChunkedArray, is_review_list: bool) -> str | None:
    counts = count_cells(pc.utf8_lower(pc.utf8_trim_whitespace(cells)))
    nonempty_counts = {word: count for word, count in counts.items() if word}
    verdicts = [word for word in nonempty_counts if word in _VERDICT_WORDS]
    if 2 * sum(map(nonempty_counts.__getitem__, verdicts)) < sum(nonempty_counts.values()):
        return None
    if is_review_list:
        return next(iter(verdicts), None)
    # A status such as a taxon's `accepted` or `synonym` excludes no row.
    is_partly_accepted = nonempty_counts.keys() <= _ACCEPT_WORDS and len(nonempty_counts) < len(
        counts
    )
    return next((word for word in verdicts if is_partly_accepted or word in _REJECT_WORDS), None)
