"""Infer which columns of an entity table are its names, types, descriptions and attributes."""

import re
from collections.abc import Mapping, Sequence

from cabkgc_hf.data.mapping import ColumnRole
from cabkgc_hf.data.readers.columns import COMPANION_SUFFIXES, find_companion_column
from cabkgc_hf.data.readers.layouts import NODE_COLUMNS, find_column_indices
from cabkgc_hf.data.readers.profiles import Column, Table, to_singular

GIVEN_NAME_COLUMNS = ("firstname", "givenname", "forename")
_NAME_PARTS = (GIVEN_NAME_COLUMNS, ("lastname", "familyname", "surname"))
_TYPE_COLUMN_NAMES = (":label", "~label", "_labels", "nodetype", "entitytype", "type", "kind")
_NAME_WORDS = frozenset(("name", "title", "label", "desc", "description", "caption", "term"))
REMARK_WORDS = frozenset(("comment", "comments", "note", "notes", "remark", "remarks"))
_NON_NAME_WORDS = frozenset(
    (
        *("address", "street", "email", "mail", "phone", "fax", "url", "path", "file", "image"),
        *("body", "city", "source", *REMARK_WORDS),
    )
)
# Attributes are saved with a model, which may be published.
_CREDENTIAL_WORDS = frozenset(("password", "passwd", "pwd", "secret", "token", "salt", "apikey"))
_SKIPPED_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__|.*:IGNORE|_key|_rev")
# Two letters in a row that are lower case or have no case, or two words. Codes have neither.
_WORD_PATTERN = r"[\p{Ll}\p{Lo}]{2}|\p{L}{2} \p{L}"
_NON_NAME_PATTERN = r"://|\S@\S|^[\[{]|^[0-9a-f-]{16,}$"
_MIN_NAME_SCORE = 0.4
_MIN_DISTINCT_NAME_FRACTION = 0.5


def infer_companion_roles(table: Table, id_labels: Sequence[str]) -> dict[str, ColumnRole]:
    """Return the roles of the columns such as seatLabel that name or type those of `id_labels`."""
    labels, roles = list(table.columns), {}
    for label in id_labels:
        for role in COMPANION_SUFFIXES:
            index = find_companion_column(table.columns[label].name, role, table.names)
            if index is not None and labels[index] not in id_labels:
                roles[labels[index]] = ColumnRole(role, of=label)
    return roles


def infer_property_roles(table: Table, roles: Mapping[str, ColumnRole]) -> dict[str, ColumnRole]:
    """Complete `roles`, which has the key of `table`, with a role for each other column."""
    roles = dict(roles)
    keys = [table.columns[label] for label, column in roles.items() if column.role == "key"]

    def list_unassigned() -> list[Column]:
        return [column for label, column in table.columns.items() if label not in roles]

    def has_role(role: str) -> bool:
        return any(
            column.role == role and column.of in ("", keys[0].label) for column in roles.values()
        )

    roles |= {column.label: ColumnRole() for column in list_unassigned() if is_skipped(column)}
    if not has_role("type"):
        types = _select_named(_TYPE_COLUMN_NAMES, list_unassigned())
        roles |= {column.label: ColumnRole("type") for column in types[:1] if column.is_short_text}
    if not has_role("name"):
        names = find_name_columns(table, list_unassigned(), keys[0])
        roles |= {column.label: ColumnRole("name") for column in names}
    if not has_role("description"):
        texts = _select_named(NODE_COLUMNS["description"], list_unassigned())
        roles |= {column.label: ColumnRole("description") for column in texts[:1]}
    return {label: roles.get(label, ColumnRole("attribute")) for label in table.columns}


def is_skipped(column: Column) -> bool:
    """Return whether a column is empty, a row index, a format's bookkeeping, or a credential."""
    is_credential = not _CREDENTIAL_WORDS.isdisjoint([*column.words, "".join(column.words[-2:])])
    return is_credential or bool(_SKIPPED_NAME.fullmatch(column.name)) or not column.sample


def find_name_columns(table: Table, columns: Sequence[Column], key: Column | None) -> list[Column]:
    """Return those of `columns` that name the entities of `key`, by header or by values."""
    named = [
        column
        for column in _select_named(NODE_COLUMNS["name"], columns)
        if len(set(column.sample)) > 1 or len(column.sample) < 3
    ]
    parts = [part for keys in _NAME_PARTS for part in _select_named(keys, columns)[:1]]
    if len(parts) == len(_NAME_PARTS) and all(column.words == ["title"] for column in named):
        return parts  # beside a person's name, a title is a job
    if named:
        return named[:1]
    # An id that is words is its own name, so only a header can overrule it.
    is_key_readable = key is not None and _score_as_name(key) >= _MIN_NAME_SCORE
    scores = {}
    for column in columns:
        subject = [to_singular(word) for word in column.words if word not in _NAME_WORDS]
        is_named_for_table = bool(subject) and subject == table.words[-len(subject) :]
        has_name_word = not _NAME_WORDS.isdisjoint(column.words)
        if column.is_text and is_named_for_table:
            scores[column] = 3.0
        elif not is_key_readable and _NON_NAME_WORDS.isdisjoint(column.words):
            score = _score_as_name(column) * column.filled_count / len(table)
            if score >= _MIN_NAME_SCORE:
                scores[column] = score + has_name_word
    return [max(scores, key=scores.__getitem__)] if scores else []


def _score_as_name(column: Column) -> float:
    """Return a score from 0 to 1, which is high for short, distinct texts that are words."""
    if not (column.is_short_text and column.is_distinct(_MIN_DISTINCT_NAME_FRACTION)):
        return 0.0
    word_fraction = column.match_fraction(_WORD_PATTERN) - column.match_fraction(_NON_NAME_PATTERN)
    is_code = column.match_fraction(r"^\S*\d\S*$")
    return (word_fraction - is_code) * len(column.distinct_ids) / column.filled_count


def _select_named(keys: Sequence[str], columns: Sequence[Column]) -> list[Column]:
    names = [column.name for column in columns]
    return [columns[index] for index in find_column_indices(keys, names)]
