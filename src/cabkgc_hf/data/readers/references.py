"""Infer the keys of a database's tables, and the columns that refer to them."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.readers.layouts import NODE_COLUMNS, find_column_indices
from cabkgc_hf.data.readers.profiles import Column, ForeignKey, Table, to_singular
from cabkgc_hf.data.readers.properties import find_name_columns, is_skipped

MIN_KEY_DISTINCT_FRACTION = 0.9  # exports repeat a few rows
_MIN_KEY_FILLED_FRACTION = 0.8
MIN_CONTAINMENT = 0.8  # of a reference's distinct values, the fraction that its target has
_MIN_NAMED_CONTAINMENT = 0.2  # the same, if the reference is named for its target
_MIN_SAMPLE_PROBABILITY = 0.01
_MAX_COINCIDENCE_PROBABILITY = 1e-6
_MIN_PARENT_COUNT = 5  # fewer values form trees by chance
LIST_SEPARATORS = "|;,"
_KEY_COLUMN_NAMES = (*NODE_COLUMNS["id"][:-1], "uuid", "guid", "pk", "code")
HIERARCHY_WORDS = frozenset(
    (
        *("parent", "child", "manager", "boss", "supervisor", "reports", "mother", "father"),
        *("next", "previous", "prev", "successor", "predecessor", "broader", "friend", "spouse"),
    )
)
# The last word of a role that an entity plays, as in ReportsTo, created_by, owner or assignee.
_ROLE_WORD = re.compile(
    r"to|by|of|from|via|rep|lead|head|parent|boss|origin|destination|source|target|owner|author"
    r"|manager|supervisor|creator|assignee|winner|loser|sender|recipient|receiver|buyer|seller"
)
_AGENT_NOUN = re.compile(r"\w{3,}(er|or|ee)")


def find_key(table: Table, tables: Collection[Table]) -> tuple[tuple[str, ...], bool]:
    """Return the labels of the key of `table`, and whether it is declared or named as a key."""
    if table.primary_key:
        return table.primary_key, True
    columns = [column for column in table.columns.values() if not is_skipped(column)]
    names = [column.name for column in columns]
    named = [columns[index] for index in find_column_indices(_KEY_COLUMN_NAMES, names)]
    named[0:0] = [column for column in named if column.has_id_name] + [
        column for column in columns if table.is_named_by(column) and column.has_id_name
    ]
    named += [column for column in columns if table.is_named_by(column)]
    for column in named:
        if is_key(column, table, MIN_KEY_DISTINCT_FRACTION):
            return (column.label,), True
    foreign = {label for foreign_key in table.foreign_keys for label in foreign_key.labels}
    candidates = [*columns[:1], *(column for column in columns if column.has_id_name)]
    foreign.update(
        column.label
        for column in candidates
        if any(other is not table and other.is_named_by(column) for other in tables)
    )
    # A table that starts with a reference extends or links other tables.
    if columns and columns[0].label not in foreign:
        for column in (*candidates, *find_name_columns(table, columns, None)[:1]):
            if column.label not in foreign and is_key(column, table, 1):
                return (column.label,), False
    return (), False


def is_key(column: Column, table: Table, min_distinct_fraction: float) -> bool:
    """Return whether `column` has a distinct id in about every row of `table`."""
    return (
        (column.is_integer or column.is_short_text)
        and column.is_distinct(min_distinct_fraction)
        and column.filled_count >= _MIN_KEY_FILLED_FRACTION * len(table)
    )


def is_hierarchy(column: Column, key: Column) -> bool:
    """Return whether `column` links the rows of `key` into trees, as a column of parents does."""
    parents = pc.index_in(column.ids, key.ids.combine_chunks()).fill_null(-1).to_numpy()
    ancestors = np.append(parents, -1)  # a root's ancestor is this last item
    for _ in range(len(parents).bit_length()):
        ancestors = ancestors[ancestors]
    return bool((ancestors < 0).all())


class ReferenceFinder:
    """Finds the foreign keys of tables from their declarations, names and values.

    Attributes:
        keys: By table name, the labels of its key. A key that proves to be a reference is removed.
        overlaps: The names of the tables whose text keys occur in a column of edges.
    """

    def __init__(self, tables: Mapping[str, Table], endpoints: Mapping[str, list[str]]) -> None:
        """`endpoints` has the labels of the head and tail of each table with a known layout."""
        self._tables, self._endpoints = tables, endpoints
        found = {name: find_key(table, tables.values()) for name, table in tables.items()}
        self._named_keys = {name for name, (_, is_named) in found.items() if is_named}
        self.keys = {
            name: labels
            for name, (labels, is_named) in found.items()
            if labels and (is_named or name not in endpoints)
        }
        self.overlaps: set[str] = set()
        self._components = {name: {name} for name in tables}

    def find_all(self) -> dict[str, list[ForeignKey]]:
        """Return the foreign keys of each table, in column order."""
        tables = self._tables
        found = {name: list(table.foreign_keys) for name, table in tables.items()}
        is_declared = any(found.values())
        for find in (self._find_by_name, self._find_by_values, self._find_by_alternate_key):
            for name, foreign_keys in found.items():
                for target in {foreign_key.table for foreign_key in foreign_keys}:
                    merged = self._components[name] | self._components[target]
                    self._components |= dict.fromkeys(merged, merged)
            for name, table in tables.items():
                used = {label for foreign_key in found[name] for label in foreign_key.labels}
                if name in self._named_keys and len(self.keys[name]) == 1:
                    used.update(self.keys[name])
                for column in table.columns.values():
                    if column.label in used or not self._may_refer(table, column):
                        continue
                    if foreign_key := find(table, column, found):
                        found[name].append(foreign_key)
                        if self.keys.get(name) == foreign_key.labels:
                            del self.keys[name]
            if is_declared:  # its author would also have declared the less obvious references
                break
        for name, table in tables.items():
            labels = list(table.columns)
            found[name].sort(key=lambda foreign_key: labels.index(foreign_key.labels[0]))
        return found

    def _may_refer(self, table: Table, column: Column) -> bool:
        return (column.is_integer or column.is_text) and not is_skipped(column)

    def _iter_targets(self, table: Table, column: Column) -> Iterator[tuple[Table, Column]]:
        """Yield each table with a single key column, with that column."""
        for name, labels in list(self.keys.items()):
            target, key = self._tables[name], self._tables[name].columns[labels[0]]
            is_edge_id = name in self._endpoints and table is target
            if len(labels) == 1 and key is not column and not is_edge_id:
                yield target, key

    def _find_by_name(
        self, table: Table, column: Column, found: Mapping[str, list[ForeignKey]]
    ) -> ForeignKey | None:
        """Match a column that is named for a table or its key, and has some of the key's values."""
        ranks = {}
        for target, key in self._iter_targets(table, column):
            if (rank := _rank_name_match(table, column, target, key)) and self._may_point_to(
                table, column, target, found
            ):
                is_plain_number = column.is_integer and column.subject_words == column.words
                threshold = MIN_CONTAINMENT if is_plain_number else _MIN_NAMED_CONTAINMENT
                if match := self._match_values(column, target, key, threshold):
                    ranks[match[0]] = rank, match[1]
        return max(ranks, key=ranks.__getitem__, default=None)

    def _find_by_values(
        self, table: Table, column: Column, found: Mapping[str, list[ForeignKey]]
    ) -> ForeignKey | None:
        """Match a column whose values lie in a key. Small integers need further evidence."""
        is_endpoint = column.label in self._endpoints.get(table.name, ())
        ranks: dict[ForeignKey, tuple[float, float, int]] = {}
        for target, key in self._iter_targets(table, column):
            if is_endpoint and not key.is_integer and self._measure(column, key, ""):
                self.overlaps.add(target.name)
            evidence = float(target.name not in self._endpoints)
            if column.is_integer and not is_endpoint:
                is_apart = target.name not in self._components[table.name]
                evidence = key.is_integer and _weigh_integer_evidence(
                    table, column, target, key, is_apart
                )
                if not evidence:
                    continue
                evidence += is_apart
            if (
                (match := self._match_values(column, target, key, MIN_CONTAINMENT))
                and self._may_point_to(table, column, target, found)
                and not (table is target and self._is_copy(column, key))
            ):
                ranks[match[0]] = match[1], evidence, -len(target)
        return max(ranks, key=ranks.__getitem__, default=None)

    def _find_by_alternate_key(
        self, table: Table, column: Column, found: Mapping[str, list[ForeignKey]]
    ) -> ForeignKey | None:
        """Match a text column to the names or codes of a table that it has no other link to."""
        linked = {
            foreign_key.table
            for foreign_key in found[table.name]
            if foreign_key.target_labels == self.keys.get(foreign_key.table)
        }
        for target, key in self._alternate_keys if column.is_text else ():
            is_excluded = target.name in linked or target.name not in self.keys or key is column
            if (
                not is_excluded
                and (match := self._match_values(column, target, key, MIN_CONTAINMENT))
                and key.is_distinct(1)
                and not (table is target and self._is_copy(column, key))
                and not any(column is other for _, other in self._alternate_keys)
            ):
                return match[0]
        return None

    def _may_point_to(
        self, table: Table, column: Column, target: Table, found: Mapping[str, list[ForeignKey]]
    ) -> bool:
        """Return False for a key that others refer to, or that is larger than its target."""
        if self.keys.get(table.name) != (column.label,):
            return True
        is_referenced = any(key.table == table.name for keys in found.values() for key in keys)
        is_smaller = target.name in self._named_keys or _get_shape(table) <= _get_shape(target)
        return not (is_referenced or column.is_integer or table is target) and is_smaller

    @staticmethod
    def _is_copy(column: Column, key: Column) -> bool:
        return 2 * pc.sum(pc.equal(column.ids, key.ids)).as_py() > column.filled_count

    @cached_property
    def _alternate_keys(self) -> list[tuple[Table, Column]]:
        alternates = []
        for name, labels in self.keys.items():
            table = self._tables[name]
            columns = [column for label, column in table.columns.items() if label not in labels]
            names = find_name_columns(table, columns, None)
            codes = [column for column in columns if column.subject_words in ([], table.words)]
            alternates += [
                (table, column)
                for column in dict.fromkeys((*(names if len(names) == 1 else ()), *codes))
                if column.is_text and name not in self._endpoints
            ]
        return alternates

    def _match_values(
        self, column: Column, target: Table, key: Column, min_containment: float
    ) -> tuple[ForeignKey, float] | None:
        """Return the reference from `column` to `key` and its containment, if that suffices."""
        if column.is_integer and not key.is_integer:
            return None
        containment, separator = max(
            (
                (self._measure(column, key, separator), separator)
                for separator in self._items[column]
            ),
            key=lambda item: item[0],
        )
        # Lists of small integers are in any key, so only a name makes them a reference.
        is_coincidence = separator and key.is_integer and min_containment == MIN_CONTAINMENT
        if containment < min_containment or is_coincidence:
            return None
        return ForeignKey((column.label,), target.name, (key.label,), separator), containment

    def _measure(self, column: Column, key: Column, separator: str) -> float:
        """Return the fraction of the sampled distinct items of `column` that `key` has."""
        if key not in self._present_items:
            items = self._all_items
            present = key.distinct_ids.filter(pc.is_in(key.distinct_ids, items))
            self._present_items[key] = set(present.to_pylist())
        items = self._items[column][separator]
        return len(items & self._present_items[key]) / max(len(items), 1)

    @cached_property
    def _present_items(self) -> dict[Column, set[str]]:
        """By key, those of `_all_items` that it has. Thus each key is scanned only once."""
        return {}

    @cached_property
    def _items(self) -> dict[Column, dict[str, set[str]]]:
        """The sampled values of each column: whole, and split by each separator that they have."""
        return {
            column: {"": set(column.sample)}
            | {
                separator: {item.strip() for item in separator.join(column.sample).split(separator)}
                for separator in LIST_SEPARATORS
                if any(separator in cell for cell in column.sample)
            }
            for table in self._tables.values()
            for column in table.columns.values()
            if self._may_refer(table, column)
        }

    @cached_property
    def _all_items(self) -> pa.Array:
        groups = (items for splits in self._items.values() for items in splits.values())
        return pa.array(list(set().union(*groups)), pa.string())


def _get_shape(table: Table) -> tuple[int, int]:
    return len(table), len(table.columns)


def _rank_name_match(table: Table, column: Column, target: Table, key: Column) -> int:
    """Return 2 if `column` is named as `target` or its key, 1 if partly so, and otherwise 0."""
    words = column.subject_words
    is_count = (
        column.is_integer
        and words == column.words
        and words[-1:] != [word for word in words[-1:] if not word.endswith("s")]
    )
    if not words or is_count or (table is target and target.is_named_by(column)):
        return 0
    if target.is_named_by(column) or (column.words == key.words and key.subject_words):
        return 2
    if column.is_integer and words == column.words:
        return 0  # such as birth_year beside a table of years
    words = [to_singular(word) for word in words]
    # As in home_team_id for teams, species_id for dim_species, and o_custkey for c_custkey.
    return int(
        words[-len(target.words) :] == target.words
        or (table is not target and words == target.words[-len(words) :])
        or (bool(key.subject_words) and column.words[-len(key.words) :] == key.words)
    )


def _weigh_integer_evidence(
    table: Table, column: Column, target: Table, key: Column, is_apart: bool
) -> float:
    """Return the evidence that integers refer to `key`, if it has them, or 0 if too little.

    Args:
        is_apart: Whether no named references connect `table` and `target`.
    """
    values, keys, gap = column.numbers, key.numbers, key.median_gap
    is_sparse = gap > 2 and gap ** -len(values) < _MAX_COINCIDENCE_PROBABILITY
    last_word = "".join(column.subject_words[-1:])
    has_role_name = bool(_ROLE_WORD.fullmatch(last_word)) or (
        column.has_id_name and bool(_AGENT_NOUN.fullmatch(last_word))
    )
    has_suffix = column.has_id_name or column.words[-1:] == key.words[-1:]
    if is_sparse or (column.words[-1:] == key.words[-1:] and last_word.endswith("key")):
        return 4
    if table is target:
        if not HIERARCHY_WORDS.isdisjoint(column.words):
            return 3
        may_be_parent = has_role_name or (has_suffix and len(values) >= _MIN_PARENT_COUNT)
        has_roots = column.filled_count < key.filled_count
        # This outweighs a connected table, but not one that nothing else connects.
        return 1.5 * (may_be_parent and has_roots and is_hierarchy(column, key))
    if not (has_role_name or (has_suffix and is_apart)):
        return 0
    # The probability that so many random keys are all this low.
    fraction = np.searchsorted(keys, values[-1], "right") / len(keys)
    return float(fraction >= 0.5 or fraction ** len(values) >= _MIN_SAMPLE_PROBABILITY)
