"""Infer the mapping of a table that stands alone: pairs, triples, or a row for each entity."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.deduplication import factorize_columns, find_first_occurrences
from cabkgc_hf.data.mapping import ColumnRole, TableMapping
from cabkgc_hf.data.readers.columns import (
    RELATION_COLUMN_NAMES,
    RELATION_WORDS,
    UNNAMED_RELATION,
    are_endpoint_names,
    is_known_column,
    is_nodes_header,
)
from cabkgc_hf.data.readers.headers import contrasts_with_column, is_repetitive
from cabkgc_hf.data.readers.layouts import NODE_COLUMNS, PLAIN_LAYOUT, find_column_indices
from cabkgc_hf.data.readers.profiles import Column, Table
from cabkgc_hf.data.readers.properties import (
    REMARK_WORDS,
    infer_companion_roles,
    infer_property_roles,
    is_skipped,
)
from cabkgc_hf.data.readers.references import (
    HIERARCHY_WORDS,
    LIST_SEPARATORS,
    MIN_CONTAINMENT,
    MIN_KEY_DISTINCT_FRACTION,
    find_key,
    is_hierarchy,
    is_key,
)
from cabkgc_hf.data.readers.table_schemas import SelectedColumns

_MAX_CATEGORY_DISTINCT_FRACTION = 0.9
_DEPENDENCY_SAMPLE_ROWS = 100_000
_MIN_CONSTANT_ROWS = 5
_MIN_EXPECTED_LOOPS = 5  # a count of 0 then has a probability under 1%
_SHARED_PREFIX_LENGTH = 3  # as in citing and cited
_PREDICATE_PATTERN = r"^[a-z]+(_[a-z]+)+$|^[a-z]+[A-Z]|^(is|has) |\b(in|of|to|by|at|with|for|on)$"
_MIN_RECURRING_ITEM_FRACTION = 0.2
_POSITION_WORDS = frozenset(
    ("a", "b", "from", "to", "source", "target", "src", "dst", "start", "end", "left", "right")
)


def has_header(table: Table, is_expected: bool) -> bool:
    """Return whether the first row of a text file or a sheet names the columns of `table`.

    Args:
        is_expected: Whether a header is the likelier case, so that only evidence against it counts.
    """
    if not table.location.header_row:
        return True
    columns = [column for column in table.columns.values() if column.name]
    names = pa.array([column.name for column in columns], pa.string())
    numeric_count = sum(not re.search(r"[^\W\d]", column.name) for column in columns)
    if 2 * numeric_count >= len(columns) or any(
        pc.any(pc.is_in(column.cells[:10_000], names)).as_py()
        for column in columns
        if not is_known_column(column.name)  # such as a list of fields, one of which is `name`
    ):
        return False
    # In a table of triples without a header, all columns may repeat, and a relation be `type`.
    min_repetitive_count, evidence_columns = 1, columns
    if len(columns) == 3:
        min_repetitive_count = 2 if columns[0].is_distinct(1) else len(columns) + 1
        is_relation = is_known_column(columns[1].name) and RELATION_WORDS.isdisjoint(
            columns[1].words
        )
        evidence_columns = columns[::2] if is_relation else columns
    return (
        is_expected
        or any(map(_differs_from_values, evidence_columns))
        or sum(is_repetitive(column.cells) for column in columns) >= min_repetitive_count
    )


def _differs_from_values(column: Column) -> bool:
    """Return whether the name of `column` is unlikely to be one of its values."""
    is_known = is_known_column(column.name) or column.name.casefold() in RELATION_WORDS
    cells = pa.chunked_array([column.sample], pa.string())
    return (is_known and len(column.name) > 1) or contrasts_with_column(column.name, cells)


def infer_wide_mapping(table: Table) -> TableMapping:
    """Infer the mapping of `table` from its values. It yields no triples if that is ambiguous."""
    columns = [column for column in table.columns.values() if not is_skipped(column)]
    candidates = [
        column
        for column in columns
        if column.is_integer or column.is_short_text or _find_list_separator(column)
    ]
    companions: dict[str, ColumnRole] = {}
    for column in candidates:  # one at a time, since a name may itself be followed by a type
        if column.label not in companions:
            companions |= infer_companion_roles(table, [column.label])
    named_labels = {role.of for role in companions.values() if role.role == "name"}
    key_labels, is_key_named = find_key(table, ())
    id_columns = [
        column
        for column in candidates
        if column.label not in companions
        if column.is_text or column.label in (*named_labels, *key_labels) or _has_link_name(column)
    ]
    if not id_columns:
        return TableMapping(dict.fromkeys(table.columns, ColumnRole()))
    named_key = table.columns[key_labels[0]] if is_key_named else None
    if is_nodes_header(table.names, table.source_name):
        roles = {(named_key or id_columns[0]).label: ColumnRole("key")}
    else:
        roles = _assign_id_spaces(
            table, _infer_id_roles(table, id_columns, named_key, named_labels)
        )
    roles |= {label: role for label, role in companions.items() if role.of in roles}
    key = next((table.columns[label] for label in roles if roles[label].role == "key"), None)
    if key is None:
        roles = dict.fromkeys(table.columns, ColumnRole()) | roles
        return TableMapping(roles, layout=PLAIN_LAYOUT.name)
    if not is_key(key, table, MIN_KEY_DISTINCT_FRACTION):
        # A value that varies within a key describes a row, and not that entity.
        varying = [column.label for column in columns if not _depends_on(column, key)]
        roles = dict.fromkeys(varying, ColumnRole()) | roles
    return TableMapping(infer_property_roles(table, roles))


def _infer_id_roles(
    table: Table, columns: Sequence[Column], named_key: Column | None, named_labels: set[str]
) -> dict[str, ColumnRole]:
    """Choose among triples, pairs, and a key with references.

    Args:
        table: The table.
        columns: Its columns that may hold ids.
        named_key: The column that is named as its key, if any.
        named_labels: The labels of those `columns` that another column names.
    """
    key = named_key or columns[0]
    others = [column for column in columns if column is not key]
    has_key = is_key(key, table, MIN_KEY_DISTINCT_FRACTION)
    # The triples may follow a column of row numbers.
    if roles := _infer_triple_roles(others if named_key else columns, has_key):
        return roles
    if not has_key:
        links = [column for column in others if column.has_id_name or column.label in named_labels]
        if links:
            others = [column for column in others if column in links or _depends_on(column, key)]
        if len(others) == 1 and not _find_list_separator(others[0]):
            return {key.label: ColumnRole("head"), others[0].label: ColumnRole("tail")}
        counts = [len(column.distinct_ids) for column in columns]
        if not links and len(columns) == 3 and counts[1] == min(counts):
            return {key.label: ColumnRole("key")}  # the middle column may be the relation
        unique = [column for column in others if is_key(column, table, 1)]
        if unique and key.label not in named_labels:  # as in continent, country, capital
            key, others = unique[0], [column for column in columns if column is not unique[0]]
    return {key.label: ColumnRole("key")} | _infer_reference_roles(table, key, others, named_labels)


def name_relation(head: Column, tail: Column) -> str:
    """Return the relation of a pair: the tail's name, unless that only tells it from the head."""
    head_words, tail_words = map(_list_kind_words, (head, tail))
    is_positional = (
        head_words == tail_words or not tail_words or are_endpoint_names(head.name, tail.name)
    )
    return UNNAMED_RELATION if is_positional else tail.stem


def _list_kind_words(column: Column) -> list[str]:
    """Return the words that say what a column holds: gene for gene_b_id, and for Gene2."""
    words = column.subject_words
    return [word for word in words if not (word.isdecimal() or word in _POSITION_WORDS)]


def _depends_on(column: Column, key: Column) -> bool:
    """Return whether all rows with one `key` have one value in `column`."""
    pairs = pa.table({"key": key.cells, "value": column.cells})[:_DEPENDENCY_SAMPLE_ROWS]
    return len(find_first_occurrences(pairs)) == len(pairs["key"].unique())


def _has_link_name(column: Column) -> bool:
    """Return whether the name of a column of integers says that they are ids."""
    return (
        column.has_id_name
        or not HIERARCHY_WORDS.isdisjoint(column.subject_words[-1:])
        or column.words[-1:] in (["to"], ["by"], ["of"])
    )


def _infer_triple_roles(columns: Sequence[Column], has_key: bool) -> dict[str, ColumnRole] | None:
    """Return the roles of a head, a relation and a tail among `columns`, or None."""
    for relation in columns if len(columns) >= 3 else ():
        index = columns.index(relation)
        others = [column for column in columns if column is not relation]
        head, tail = others[max(index - 1, 0) :][:2] if index < len(others) else others[-2:]
        is_named = not RELATION_WORDS.isdisjoint(relation.words) or (
            not has_key and "".join(relation.words) in RELATION_COLUMN_NAMES and len(columns) == 3
        )
        counts = [len(column.distinct_ids) for column in (head, relation, tail)]
        is_rare = len(columns) == 3 and relation.is_text and counts[1] <= min(counts)
        has_predicates = relation.match_fraction(_PREDICATE_PATTERN) > 0.5 and (
            min(head.match_fraction(_PREDICATE_PATTERN), tail.match_fraction(_PREDICATE_PATTERN))
            < 0.5
        )
        # With a key, as in employee, department and manager, the outer columns overlap too.
        is_linking = not has_key and head.is_text and _measure_containment(tail, head) > 0
        if is_named or (
            is_rare and (is_linking or (has_predicates and (index == 1 or not has_key)))
        ):
            roles = zip((head, relation, tail), ("head", "relation", "tail"), strict=True)
            return {column.label: ColumnRole(role) for column, role in roles}
    return None


def _infer_reference_roles(
    table: Table, key: Column, columns: Sequence[Column], named_labels: set[str]
) -> dict[str, ColumnRole]:
    """Return the roles of those `columns` whose values are entities: shared, named or IRIs."""
    properties = infer_property_roles(table, {key.label: ColumnRole("key")})
    name_indices = find_column_indices(NODE_COLUMNS["name"], table.names)
    names = [column for index, column in enumerate(table.columns.values()) if index in name_indices]
    roles = {}
    for column in columns:
        role = properties[column.label].role
        is_own_text = role == "name" and (column in names or column.words[-1:] == ["name"])
        if column.label not in named_labels and (role in ("type", "description") or is_own_text):
            continue
        is_constant = len(column.distinct_ids) == 1 and column.filled_count >= _MIN_CONSTANT_ROWS
        is_remark = not REMARK_WORDS.isdisjoint(column.words[-1:])
        if is_remark or (is_constant and len(columns) > 1 and column.label not in named_labels):
            continue
        target = next((other for other in (key, *names) if _refers_to(column, other)), None)
        separator = _find_list_separator(column)
        is_repeated = separator or not column.is_distinct(_MAX_CATEGORY_DISTINCT_FRACTION)
        is_iri = column.match_fraction(r"^<?https?://\S+[/#][A-Z]\w*>?$") > MIN_CONTAINMENT
        if is_repeated or is_iri or target or column.label in named_labels or len(columns) == 1:
            is_by_name = target is not None and target is not key
            roles[column.label] = ColumnRole(
                "reference",
                refers_to=table.name if is_by_name else "",
                refers_to_column=target.label if target and is_by_name else "",
                separator=separator,
            )
    return roles


def _refers_to(column: Column, target: Column) -> bool:
    is_copy = 2 * pc.sum(pc.equal(column.ids, target.ids)).as_py() > column.filled_count
    return not is_copy and _measure_containment(column, target) >= MIN_CONTAINMENT


def _measure_containment(column: Column, target: Column) -> float:
    values = pa.array(list(set(column.sample)), pa.string())
    return (pc.sum(pc.is_in(target.distinct_ids, values)).as_py() or 0) / len(values)


def _find_list_separator(column: Column) -> str:
    """Return the character that separates items which also occur in other cells, or else ""."""
    for separator in LIST_SEPARATORS if column.is_text else ():
        lists = [cell.split(separator) for cell in set(column.sample)]
        firsts = {items[0].strip() for items in lists}
        others = [item.strip() for items in lists for item in items[1:] if item.strip()]
        # The parts of "Paris, Texas" recur too, but each in its own position.
        recurring = {item for item in others if item in firsts}
        if separator == "|" and len(set(others)) < len(others):
            return separator
        if recurring and len(recurring) >= _MIN_RECURRING_ITEM_FRACTION * len(firsts.union(others)):
            return separator
    return ""


def _assign_id_spaces(table: Table, roles: dict[str, ColumnRole]) -> dict[str, ColumnRole]:
    """Name the relations, and give columns of integers an id space for each thing they number."""
    roles = dict(roles)
    has_relations = any(role.role == "relation" for role in roles.values())
    groups: list[list[Column]] = []
    for label, role in roles.items():
        column = table.columns[label]
        if role.role == "reference":
            roles[label] = replace(role, relation=column.stem)
        elif role.role == "tail" and not has_relations:
            head = table.columns[next(iter(roles))]
            roles[label] = replace(role, relation=name_relation(head, column))
        if column.is_integer and role.role != "relation":
            group = next((group for group in groups if share_id_space(group[0], column)), [])
            groups += [] if group else [group]
            group.append(column)
    for group in groups if len(groups) > 1 or len(roles) > sum(map(len, groups)) else ():
        for column in group if group[0].subject_words else ():
            roles[column.label] = replace(roles[column.label], id_space=group[0].stem)
    return roles


def infer_pair_id_spaces(selection: SelectedColumns) -> dict[str, str]:
    """Return id spaces for a head and a tail that number different things alike."""
    names = {role: selection.get_column_name(role) for role in ("head", "tail")}
    head, tail = (Column(name, name, selection.table[role]) for role, name in names.items())
    is_colliding = head.is_integer and tail.is_integer and _measure_containment(tail, head) > 0
    if not is_colliding or share_id_space(head, tail):
        return {}
    return {"head": head.stem, "tail": tail.stem}


def share_id_space(first: Column, second: Column) -> bool:
    """Return whether two columns of integers number the same entities, by names or else values."""
    words = [_list_kind_words(first), _list_kind_words(second)]
    if not HIERARCHY_WORDS.isdisjoint(words[1]) or not words[1]:
        return True
    if words[0] and words[0][-1][:_SHARED_PREFIX_LENGTH] == words[1][-1][:_SHARED_PREFIX_LENGTH]:
        return True
    if first.is_distinct(1):
        has_roots = second.filled_count < first.filled_count
        return has_roots and _refers_to(second, first) and is_hierarchy(second, first)
    ids, indices = factorize_columns(first.ids, second.ids)
    heads, tails = indices.reshape(2, -1).astype(np.int64)
    head_counts, tail_counts = (np.bincount(side, minlength=len(ids)) for side in (heads, tails))
    # Few entities link to themselves, whereas user 4 rates item 4 as often as chance predicts.
    expected_loops = head_counts @ tail_counts / len(heads)
    if expected_loops >= _MIN_EXPECTED_LOOPS and not (heads == tails).any():
        return True
    # Separate numberings share ids only by counting up from the same start.
    shared = np.flatnonzero(head_counts * tail_counts)
    numbers = np.sort(
        [float(text) for text in ids.take(shared[:1000]).to_pylist() if text.isdecimal()]
    )
    is_sparse = len(numbers) > 3 and np.median(np.diff(numbers)) * len(numbers) > 20 * len(shared)
    return bool(is_sparse and 2 * len(shared) > np.count_nonzero(tail_counts))
