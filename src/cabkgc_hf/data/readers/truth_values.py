"""Parse the columns that label a row as true or false: `negated`, `label` and `verdict`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.errors import CabKgcError

TRUTH_COLUMNS = {
    "verdict": ("verdict",),
    "negated": ("negated", "predicatemodifier"),  # the latter is SSSOM's, and holds "Not"
    "label": ("label",),
}
# The fourth column of a headerless file, which may hold only truth values.
UNNAMED_TRUTH_ROLE = "truth value"
TRUTH_ROLES = (*TRUTH_COLUMNS, UNNAMED_TRUTH_ROLE)
_TRUE_STRINGS = frozenset(("1", "+1", "1.0", "true", "t", "yes", "y"))
_FALSE_STRINGS = frozenset(("0", "-1", "0.0", "-1.0", "false", "f", "no", "n"))
_TRUTH_VALUES = _TRUE_STRINGS | _FALSE_STRINGS
# Role -> (values that mean true, values that mean false, wording for error messages).
_VALUES_BY_ROLE = {
    "verdict": (
        _TRUE_STRINGS | {"accept", "accepted"},
        _FALSE_STRINGS | {"reject", "rejected"},
        "accept or reject",
    ),
    "negated": (_FALSE_STRINGS, _TRUE_STRINGS | {"not"}, "true or false"),
    "label": (_TRUE_STRINGS, _FALSE_STRINGS, "1 or 0"),
    UNNAMED_TRUTH_ROLE: (_TRUE_STRINGS, _FALSE_STRINGS, "1 or 0"),
}


class TruthPartition(NamedTuple):
    """Triples partitioned by their truth values.

    Attributes:
        positives: The true triples.
        negatives: The triples that are labeled false.
        rejected_triples: The subset of `negatives` that a verdict rejects.
        is_labeled: Whether any row is labeled true or false.
        undecided_count: The number of rows without a verdict, if other rows have one.
        has_verdicts: Whether any row has a verdict. If so, each of `positives` is accepted by one.
    """

    positives: pa.Table
    negatives: pa.Table
    rejected_triples: pa.Table
    is_labeled: bool
    undecided_count: int
    has_verdicts: bool = False


def are_truth_values(cells: Iterable[str] | Mapping[str, int]) -> bool:
    """Return whether a column, given as its cells or their counts, is a truth-value column.

    A few other values are tolerated as typos, which `partition_by_truth` reports. Ignoring the
    column because of them would turn its false rows into positives.
    """
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        counts[cell.strip().casefold()] += count
    del counts[""]
    other_values = counts.keys() - _TRUTH_VALUES
    truth_count = sum(counts[word] for word in _TRUTH_VALUES)
    if not truth_count:
        return False
    if any(re.fullmatch(r"[-+]?[\d.]+", word) for word in other_values):  # class indices or scores
        return truth_count >= 0.9 * counts.total()
    return 2 * truth_count >= counts.total() or len(other_values) <= 2


def count_cells(cells: pa.ChunkedArray) -> dict[str, int]:
    """Count the occurrences of each distinct value."""
    values, counts = pc.value_counts(cells).flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))


def partition_by_truth(rows: pa.Table, source_name: str) -> TruthPartition:
    """Partition `rows`, whose columns are head, relation, tail and any of `TRUTH_ROLES`."""
    triples = rows.select([0, 1, 2])
    truth_values = {
        role: _parse_truth_column(rows, role, source_name) for role in rows.column_names[3:]
    }
    verdicts = truth_values.pop("verdict", np.zeros(len(rows), np.int8))
    is_labeled = bool(verdicts.any()) or any(
        (values < 0).any() if role == "negated" else values.any()
        for role, values in truth_values.items()
    )
    if not is_labeled:
        return TruthPartition(triples, triples.slice(0, 0), triples.slice(0, 0), False, 0)
    is_false = verdicts < 0
    for values in truth_values.values():
        is_false |= values < 0
    is_decided = (verdicts != 0) | is_false | (not verdicts.any())
    positives, negatives = triples.filter(is_decided & ~is_false), triples.filter(is_false)
    rejected = triples.filter(verdicts < 0)
    conflicts = rejected.join(positives, triples.column_names, join_type="left semi")
    for row in conflicts[:1].to_pylist():
        raise CabKgcError(
            f"{source_name} both accepts and rejects ({', '.join(row.values())}). Keep one verdict."
        )
    return TruthPartition(
        positives, negatives, rejected, True, int((~is_decided).sum()), bool(verdicts.any())
    )


def _parse_truth_column(rows: pa.Table, role: str, source_name: str) -> np.ndarray:
    """Return an int8 array of shape (rows,): 1 for true, -1 for false and 0 for blank."""
    true_strings, false_strings, expected = _VALUES_BY_ROLE[role]
    value_by_string = {"": 0} | dict.fromkeys(true_strings, 1) | dict.fromkeys(false_strings, -1)
    cells = rows[role].unique()
    values = []
    for cell in cells.to_pylist():
        if (value := value_by_string.get(cell.strip().casefold())) is None:
            (row,) = rows.select([0, 1, 2]).filter(pc.equal(rows[role], cell))[:1].to_pylist()
            raise CabKgcError(
                f"In {source_name}, the {role} of ({', '.join(row.values())}) is {cell[:100]!r}. "
                f"Write {expected}, or leave it blank. If the column does not say which rows are "
                "true, rename or delete it."
            )
        values.append(value)
    return np.array(values, np.int8)[pc.index_in(rows[role], cells).to_numpy()]
