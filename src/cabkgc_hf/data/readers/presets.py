"""Convert between the columns that a layout selects and the `TableMapping` that users edit."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from cabkgc_hf.data.mapping import ColumnRole, TableMapping, label_columns
from cabkgc_hf.data.readers.columns import PART_ROLE_INFIX, ColumnMapping, ColumnSampler
from cabkgc_hf.data.readers.layouts import LAYOUTS, OPENKE_LAYOUT, PLAIN_LAYOUT, SIF_LAYOUT, Layout
from cabkgc_hf.data.readers.profiles import Table
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS, TableSchema
from cabkgc_hf.data.readers.truth_values import UNNAMED_TRUTH_ROLE
from cabkgc_hf.data.readers.verdict_columns import EXTRA_ROLE_PREFIX
from cabkgc_hf.errors import CabKgcError

_COMPANION_ROLES = {
    f"{endpoint}_{role}": (endpoint, role)
    for endpoint in ("head", "tail")
    for role in ("name", "type")
} | {"relation_name": ("relation", "name")}


def build_table_mapping(
    columns: ColumnMapping, labels: Sequence[str], relation: str, unused: Collection[str] = ()
) -> TableMapping:
    """Express the `columns` of an edge table as a `TableMapping`.

    Args:
        columns: The selected columns.
        labels: The label of each of the table's columns.
        relation: The relation of rows that name none.
        unused: The roles of `columns` that proved not to apply.
    """
    roles, positions = dict.fromkeys(labels, ColumnRole()), columns.positions
    needs_relation = "relation" not in positions or columns.allows_blank_relation
    for role, index in positions.items():
        if role in unused or role.startswith(EXTRA_ROLE_PREFIX):
            continue
        role = "label" if role == UNNAMED_TRUTH_ROLE else role.partition(PART_ROLE_INFIX)[0]
        column = ColumnRole(role, id_space=columns.id_spaces.get(role, ""))
        if role in _COMPANION_ROLES:
            endpoint, companion_role = _COMPANION_ROLES[role]
            column = ColumnRole(companion_role, of=labels[positions[endpoint]])
        elif role == "tail":
            relation = relation if needs_relation else ""
            column = replace(column, relation=relation, symmetric=columns.is_symmetric)
        roles[labels[index]] = column
    return TableMapping(roles, layout=columns.layout.name if columns.layout else "")


def bind_edge_mapping(mapping: TableMapping, indices: Mapping[str, int]) -> ColumnMapping:
    """Return the columns that the `mapping` of an edge table selects, given each label's index."""
    positions: dict[str, int] = {}
    for label, column in mapping.columns.items():
        role = f"{mapping.columns[column.of].role}_{column.role}" if column.of else column.role
        if role != "unused":
            part = f"{role}{PART_ROLE_INFIX}{indices[label]}"
            positions[part if role in positions else role] = indices[label]
    head, tail = (mapping.columns[mapping.list_labels(role)[0]] for role in ("head", "tail"))
    id_spaces = {"head": head.id_space, "tail": tail.id_space}
    layout = _find_layout(mapping.layout, positions)
    return ColumnMapping(positions, layout, id_spaces, tail.relation, tail.symmetric)


def bind_table_mapping(mapping: TableMapping, table: Table) -> TableMapping:
    """Return `mapping` with the labels of `table`: all of them, in its order and letter case."""
    labels = list(table.columns)
    indices = find_label_indices(mapping, labels)
    if missing := [
        key
        for key in mapping.columns.keys() - {*mapping.list_labels("unused")}
        if key not in indices
    ]:
        raise CabKgcError(
            f"The mapping has the column {min(missing)!r}, but {table.source_name} has only "
            f"{', '.join(labels)[:300]}. Rename or remove it."
        )
    columns = {
        labels[indices[label]]: replace(column, of=column.of and labels[indices[column.of]])
        for label, column in mapping.columns.items()
        if label in indices
    }
    return replace(mapping, columns=dict.fromkeys(labels, ColumnRole()) | columns)


def build_mapped_schema(mapping: TableMapping) -> TableSchema:
    """Build the schema that reads an edge table by the user's `mapping`."""
    labels = [label for label, column in mapping.columns.items() if column.role != "unused"]
    is_headerless = all(label.isdecimal() and int(label) > 0 for label in mapping.columns)
    preset = bind_edge_mapping(
        mapping,
        {label: int(label) - 1 if is_headerless else index for index, label in enumerate(labels)},
    )
    ids = [role for role in TRIPLE_COLUMNS if role in preset.positions]
    schema = TableSchema(
        tuple(ids),
        partial(_find_mapped_columns, None if is_headerless else mapping),
        len(ids),
        advice="Check --mapping.",
        preset=preset,
    )
    if not is_headerless:
        return replace(schema, required_names=tuple(labels))
    roles = (*ids, *(role for role in preset.positions if role not in ids))
    return replace(schema, columns=roles, positions=tuple(preset.positions[role] for role in roles))


def find_label_indices(mapping: TableMapping, names: Sequence[str]) -> dict[str, int]:
    """Return the index of each label of `mapping` that the header `names` has, in any case."""
    labels = label_columns(list(names))
    indices = {label.casefold(): index for index, label in enumerate(labels)}
    indices |= {label: index for index, label in enumerate(labels)}
    return {
        label: indices.get(label, indices.get(label.casefold(), 0))
        for label in mapping.columns
        if label in indices or label.casefold() in indices
    }


def describe_mapping(mapping: TableMapping) -> str:
    """Describe for the preview which columns have each role, and which are passed over."""
    labels_by_role: dict[str, list[str]] = {}
    for label, column in mapping.columns.items():
        role = {"key": "id", "attribute": "attributes"}.get(column.role, column.role)
        role = role.replace("_", " ")
        if column.of and (owner := mapping.columns[column.of]).role != "key":
            role = f"{column.of if owner.role == 'reference' else owner.role} {role}"
        text = f"column {label}" if label.isdecimal() else repr(label)
        text += f" (refers to {column.refers_to})" * bool(column.refers_to)
        role = "relations" if role == "reference" else role
        labels_by_role.setdefault(role, []).append(text)
    unused = [text for text in labels_by_role.pop("unused", []) if not text.startswith("column")]
    roles = ", ".join(f"{role} from {' '.join(texts)}" for role, texts in labels_by_role.items())
    return f"{roles}." + f" Columns passed over: {', '.join(unused)}." * bool(unused)


def _find_mapped_columns(
    mapping: TableMapping | None, names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    if mapping is None:
        return None
    indices = find_label_indices(mapping, names)
    if mapping.columns.keys() - {*mapping.list_labels("unused")} - indices.keys():
        return None
    return bind_edge_mapping(mapping, indices)


def _find_layout(name: str, roles: Collection[str]) -> Layout | None:
    layouts = [
        layout for layout in (*LAYOUTS, PLAIN_LAYOUT, SIF_LAYOUT, OPENKE_LAYOUT) if layout.name
    ]
    named = [layout for layout in layouts if layout.name == name]
    if name and not named:
        names = ", ".join(dict.fromkeys(layout.name for layout in layouts))
        raise CabKgcError(
            f"The mapping has the layout {name!r}. Remove it, or choose from {names}."
        )
    # Of two variants, such as KGTK with and without literals, the one with more of the roles fits.
    return max(
        named,
        key=lambda layout: sum(1 if role in roles else -1 for role in layout.columns),
        default=None,
    )
