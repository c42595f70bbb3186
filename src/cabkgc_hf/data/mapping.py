"""The mapping, which gives each column of a source's tables a role, and its YAML form."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from cabkgc_hf.errors import CabKgcError, get_first_line

# The roles of any table, with the explanations that a written mapping starts with.
ROLES = {
    "key": "the id of the entity that a row describes",
    "reference": "the tail of a fact about the key; a blank cell states no fact",
    "head": "the head of the fact that a row states",
    "relation": "its relation",
    "tail": "its tail",
    "name": "the name of the key, or of the column in `of`; several are joined",
    "type": "the type of the key, or of the column in `of`",
    "description": "a text about the key, or about the column in `of`",
    "attribute": "a number, date, category or text of the key, or of the column in `of`",
    "time": "when a fact became known, for --split-by time",
    "label": "1 or 0, for a true or a false fact",
    "negated": "true for a false fact",
    "verdict": "accept or reject",
    "unused": "not read, like a column that is not listed",
}
# The roles that only layouts assign. `readers/layouts.py` defines them.
LAYOUT_ROLES = (
    *("id", "title", "direction", "edge_id", "document_id", "head_space", "tail_space"),
    *("qualified_predicate", "causal_mechanism_qualifier"),
    *("subject_direction_qualifier", "subject_aspect_qualifier"),
    *("object_direction_qualifier", "object_aspect_qualifier"),
)
# (role, whether it has `of`) that a table of triples cannot have.
_ENTITY_TABLE_ROLES = (("attribute", False), ("attribute", True), ("description", True))
_SPLIT_VALUES = ("", "train", "validation", "test")
_YAML_HEADER = (
    "Edit this mapping, and give it with --mapping. A column has one of these roles:",
    *(f"  {role}: {explanation}" for role, explanation in ROLES.items()),
    "A column of ids may also have `id_space` (a prefix for its ids), `refers_to` (a table),",
    "`refers_to_column` (if not that table's key), `relation`, `symmetric` and `separator`.",
)


@dataclass(frozen=True)
class ColumnRole:
    """What one column means.

    Attributes:
        role: A key of `ROLES`, or one of `LAYOUT_ROLES`.
        id_space: For a column of ids, their prefix: in the id space Album, the cell 7 is Album:7.
        refers_to: The table whose entities the cells identify. It replaces `id_space`.
        refers_to_column: The column of `refers_to` that the cells match, if it is not the key.
        relation: For a reference, or a tail in a row without a relation, the relation id.
        symmetric: Whether the relations of this reference or tail are symmetric.
        separator: For a reference, the text between several ids in one cell.
        of: For a name, type, description or attribute, the column of ids that it belongs to. The
            default is the key.
    """

    role: str = "unused"
    id_space: str = ""
    refers_to: str = ""
    refers_to_column: str = ""
    relation: str = ""
    symmetric: bool = False
    separator: str = ""
    of: str = ""


@dataclass(frozen=True)
class TableMapping:
    """What one table means.

    A table either has a `key` and describes one entity per row, or has a `head` and a `tail` and
    states one triple per row.

    Attributes:
        columns: The roles by column label. A label is the column's name, or its one-based position
            if it has no name of its own.
        entity_type: The type of each entity of the `key` column.
        layout: The name of the preset in `readers/layouts.py` whose cell syntax applies.
        split: The split of the table's triples, or "" to split them by hash.
    """

    columns: dict[str, ColumnRole] = field(default_factory=dict)
    entity_type: str = ""
    layout: str = ""
    split: str = ""

    def list_labels(self, *roles: str) -> list[str]:
        """Return the labels of the columns that have any of `roles`, in column order."""
        return [label for label, column in self.columns.items() if column.role in roles]


SourceMapping = dict[str, TableMapping]  # by table name: a file, a sheet or an SQL table


def label_columns(names: list[str] | tuple[str, ...]) -> list[str]:
    """Return the label of each column: its name, or its position if that is blank or a repeat."""
    labels: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        label = name if name and name not in labels else str(position)
        while label in labels:
            label += "_"
        labels[label] = None
    return list(labels)


def serialize_mapping(mapping: SourceMapping) -> dict[str, Any]:
    """Convert `mapping` to plain dicts without default values, as `parse_mapping` takes them."""

    def serialize_column(column: ColumnRole) -> str | dict[str, Any]:
        values = {key: value for key, value in asdict(column).items() if value}
        return values if len(values) > 1 else column.role

    def serialize_table(table: TableMapping) -> dict[str, Any]:
        values = {key: value for key, value in vars(table).items() if value and key != "columns"}
        columns = {label: serialize_column(column) for label, column in table.columns.items()}
        return values | {"columns": columns}

    return {"tables": {name: serialize_table(table) for name, table in mapping.items()}}


def format_mapping(mapping: SourceMapping) -> str:
    """Format `mapping` as YAML, below a comment that explains the roles."""
    import yaml

    class Dumper(yaml.SafeDumper):
        def represent_mapping(self, tag: str, mapping: Any, flow_style: Any = None) -> Any:
            is_column = "role" in mapping and mapping.keys() <= vars(ColumnRole()).keys()
            return super().represent_mapping(tag, mapping, flow_style=is_column)

    values = serialize_mapping(mapping)
    text = yaml.dump(values, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1000)
    return "".join(f"# {line}\n" for line in _YAML_HEADER) + text


def parse_mapping(source: Any) -> SourceMapping:
    """Validate a mapping, given as the path of a YAML file or as the dict that it holds."""
    location = "the mapping"
    if isinstance(source, str | os.PathLike):
        location, source = str(source), _read_yaml(Path(source).expanduser())
    tables = _check_fields(source, ["tables"], location).get("tables")
    if not isinstance(tables, Mapping) or not tables:
        raise CabKgcError(
            f"{location} has no `tables`. `cabkgc inspect DATA --output FILE` writes a mapping."
        )
    mapping = {
        str(name): _parse_table(table, f"{location}, table {name!r}")
        for name, table in tables.items()
    }
    for name, table in mapping.items():
        for label, column in table.columns.items():
            if column.refers_to:
                targets = [key for key, other in mapping.items() if other.list_labels("key")]
                column_location = f"{location}, table {name!r}, column {label!r}"
                _check_choice(column.refers_to, targets, "`refers_to`", column_location)
    return mapping


def _read_yaml(path: Path) -> Any:
    import yaml

    try:
        # BaseLoader keeps every scalar as text, so that columns named `no` or `007` stay intact.
        return yaml.load(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise CabKgcError(f"Cannot read the mapping {path}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or get_first_line(error)
        line = f", line {mark.line + 1}" if mark else ""
        raise CabKgcError(f"{path}{line} is not valid YAML ({problem}). Correct it.") from error


def _parse_table(values: Any, location: str) -> TableMapping:
    values = _check_fields(values, [item.name for item in fields(TableMapping)], location)
    columns = values.pop("columns", None) or {}
    if not isinstance(columns, Mapping):
        raise CabKgcError(f"In {location}, `columns` must hold lines of `COLUMN: ROLE`.")
    table = TableMapping(
        {
            str(label): _parse_column(column, f"{location}, column {label!r}")
            for label, column in columns.items()
        },
        **_check_scalars(values, location),
    )
    _check_choice(table.split, _SPLIT_VALUES, "`split`", location)
    roles = [column.role for column in table.columns.values() if column.role != "unused"]
    is_edge_table = "head" in roles and "tail" in roles and not {"key", "reference"} & {*roles}
    is_entity_table = "key" in roles and not {"head", "relation", "tail"} & {*roles}
    if roles and not (is_edge_table or is_entity_table):
        raise CabKgcError(
            f"{location} has the roles {', '.join(dict.fromkeys(roles))}. Expected either a `key` "
            "with any `reference` columns, or a `head` and a `tail` with an optional `relation`."
        )
    for label, column in table.columns.items():
        if is_edge_table and (column.role, bool(column.of)) in _ENTITY_TABLE_ROLES:
            raise CabKgcError(
                f"In {location}, the column {label!r} has the role {column.role}, which needs a "
                "table with a `key`. Make it unused, or use `key` and `reference` for the head "
                "and the tail."
            )
        if column.of:
            id_labels = table.list_labels("key", "reference", "head", "relation", "tail")
            _check_choice(column.of, id_labels, "`of`", f"{location}, column {label!r}")
    return table


def _parse_column(values: Any, location: str) -> ColumnRole:
    values = {"role": values} if isinstance(values, str) else values
    values = _check_fields(values, [item.name for item in fields(ColumnRole)], location)
    texts: dict[str, Any] = _check_scalars(values, location)
    symmetric = texts.pop("symmetric", "false").lower()
    _check_choice(symmetric, ("true", "false"), "`symmetric`", location)
    _check_choice(texts.setdefault("role", ""), ROLES, "the role", location, LAYOUT_ROLES)
    return ColumnRole(**texts, symmetric=symmetric == "true")


def _check_fields(values: Any, names: list[str], location: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise CabKgcError(
            f"Expected the fields {', '.join(names)} in {location}, but found a "
            f"{type(values).__name__}. `cabkgc inspect DATA --output FILE` writes a mapping."
        )
    for name in values:
        _check_choice(str(name), names, "a field", location)
    return dict(values)


def _check_scalars(values: dict[str, Any], location: str) -> dict[str, str]:
    for name, value in values.items():
        if not isinstance(value, str | int):
            raise CabKgcError(f"In {location}, `{name}` is a {type(value).__name__}. Give a text.")
    return {name: str(value) for name, value in values.items()}


def _check_choice(
    value: str, choices: Any, subject: str, location: str, unlisted: tuple[str, ...] = ()
) -> None:
    if value not in choices and value not in unlisted:
        hint = "".join(f" Did you mean {match}?" for match in get_close_matches(value, choices, 1))
        raise CabKgcError(
            f"In {location}, {subject} is {value[:100]!r}.{hint} Choose from "
            f"{', '.join(filter(None, choices))}."
        )
