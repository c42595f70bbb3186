"""Extract names, types, descriptions and attributes from the columns of an entity table."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, reduce

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import build_attribute_table
from cabkgc_hf.data.deduplication import find_first_occurrences
from cabkgc_hf.data.mapping import ColumnRole, TableMapping
from cabkgc_hf.data.provenance import ROW_COLUMN, MappedTable
from cabkgc_hf.data.readers.kgtk import strip_language_tag
from cabkgc_hf.data.readers.layouts import (
    NODE_COLUMNS,
    find_column_indices,
    parse_id_label,
    parse_id_space,
    strip_data_type,
)
from cabkgc_hf.data.readers.presets import bind_table_mapping, describe_mapping
from cabkgc_hf.data.readers.profiles import Column, Table
from cabkgc_hf.data.readers.properties import GIVEN_NAME_COLUMNS, infer_property_roles
from cabkgc_hf.data.readers.table_schemas import (
    TRIPLE_COLUMNS,
    Labels,
    ParsedContents,
    SelectedColumns,
)
from cabkgc_hf.errors import CabKgcError

LIST_SEPARATOR = "|"  # separates the items of a list within one cell
_KEY_PART_SEPARATOR = "/"
_MIN_DUPLICATE_NAME_COUNT = 3
_ENDPOINT_SAMPLE_ROWS = 500


def read_nodes(
    selection: SelectedColumns,
    source_name: str,
    triple_tables: Iterable[pa.Table] = (),
    mapping: TableMapping | None = None,
) -> ParsedContents:
    """Read a table of nodes, whose columns give labels and no triples.

    Args:
        selection: All columns, with the roles that their names suggest.
        source_name: How error messages refer to the table.
        triple_tables: The edges, which show which column has the ids.
        mapping: The user's roles for the columns, or None to infer them.
    """
    table = Table.from_selection(selection, source_name, source_name, skipped=TRIPLE_COLUMNS)
    if mapping is None:
        mapping = _infer_node_mapping(table, selection, triple_tables)
    mapping = bind_table_mapping(mapping, table)
    keys = [table.columns[label] for label in mapping.list_labels("key")]
    ids = join_id_parts([key.cells for key in keys], keys[0].name)
    ids = prefix_ids(ids, mapping.columns[keys[0].label].id_space)
    labels = read_entity_labels(table, mapping, {keys[0].label: ids}, is_strict=True)
    check_duplicate_names(labels.entity_names, source_name)
    if not labels.entity_names and find_column_indices(NODE_COLUMNS["name"], [keys[0].name]):
        labels.entity_names = dict(zip_columns(ids, keys[0].cells))
    source_table = MappedTable("", mapping, selection.location, len(table))
    if ROW_COLUMN in selection.table.column_names:
        source_table.keys = pa.table({"id": ids, ROW_COLUMN: table.row_numbers})
        source_table.cells = {label: column.cells for label, column in table.columns.items()}
    rows = pa.table(dict.fromkeys(TRIPLE_COLUMNS, pa.array([], pa.string())))
    notes = [f"nodes; {describe_mapping(mapping)}", *selection.notes]
    return ParsedContents(rows, labels, notes=notes, source_table=source_table, node_ids=ids)


def _infer_node_mapping(
    table: Table, selection: SelectedColumns, triple_tables: Iterable[pa.Table]
) -> TableMapping:
    labels, columns = selection.list_labels(), list(table.columns.values())
    named = {
        role: table.columns[labels[index]]
        for role, index in selection.mapping.positions.items()
        if role in NODE_COLUMNS
    }
    keys = [columns[index] for index in find_column_indices([":id"], table.names)]
    if not keys:
        keys = [_find_node_key(columns, named.get("id", columns[0]), triple_tables)]
    former_key = named.pop("id", keys[0])
    name = named.get("name")
    # A column `label` with few values holds types, as in Gremlin and Neo4j.
    if name and name.words == ["label"] and _is_category(name):
        named.setdefault("type", named.pop("name"))
    roles = {column.label: ColumnRole(role) for role, column in named.items()}
    if former_key not in keys and selection.names:
        roles[former_key.label] = ColumnRole()
    layout = selection.mapping.layout
    for index in find_column_indices(["type"], table.names) if layout else ():
        roles.setdefault(columns[index].label, ColumnRole())  # it says "node"
    roles |= {key.label: ColumnRole("key", id_space=parse_id_space(keys[0].name)) for key in keys}
    return TableMapping(infer_property_roles(table, roles), parse_id_label(keys[0].name))


def _is_category(column: Column) -> bool:
    counts = Counter(column.sample)
    is_dominant = 2 * max(counts.values(), default=0) > counts.total() > _MIN_DUPLICATE_NAME_COUNT
    return is_dominant or 0 < _MIN_DUPLICATE_NAME_COUNT * len(counts) <= counts.total()


def _find_node_key(
    columns: Sequence[Column], default: Column, triple_tables: Iterable[pa.Table]
) -> Column:
    """Return `default`, unless the edges plainly use the values of another column."""
    cells = [
        chunk
        for triples in triple_tables
        for endpoint in ("head", "tail")
        for chunk in triples[endpoint][:_ENDPOINT_SAMPLE_ROWS].chunks
    ]
    endpoints = pa.chunked_array(cells, pa.string()).unique()

    def count_endpoints(column: Column) -> int:
        return len(column.cells.filter(pc.is_in(column.cells, endpoints)).unique())

    if not len(endpoints) or 2 * (default_count := count_endpoints(default)) >= len(endpoints):
        return default
    # Quantities match small integer ids by chance.
    candidates = [column for column in columns if column.is_text or column.is_distinct(1)]
    counts = {column: count_endpoints(column) for column in candidates}
    best = max(counts, key=counts.__getitem__, default=default)
    is_better = 2 * counts.get(best, 0) > max(len(endpoints), 4 * default_count)
    return best if is_better else default


def join_id_parts(parts: Sequence[pa.ChunkedArray], column_name: str) -> pa.ChunkedArray:
    """Join the columns of a composite id, which is blank if any part is.

    Neo4j, whose columns have a `column_name` such as :ID, concatenates them with no separator.
    """
    if len(parts) == 1:
        return parts[0]
    is_neo4j = find_column_indices([":id", ":start_id", ":end_id"], [column_name])
    ids = pc.binary_join_element_wise(*parts, "" if is_neo4j else _KEY_PART_SEPARATOR)
    return pc.if_else(reduce(pc.or_, (pc.equal(part, "") for part in parts)), "", ids)


def prefix_ids(cells: pa.ChunkedArray, id_space: str) -> pa.ChunkedArray:
    """Prefix the cells that are not blank: in the id space Person, 7 is Person:7."""
    if not id_space:
        return cells
    ids, is_blank = pc.binary_join_element_wise(id_space, cells, ":"), pc.equal(cells, "")
    return pc.if_else(is_blank, "", ids) if pc.any(is_blank).as_py() else ids


def read_entity_labels(
    table: Table,
    mapping: TableMapping,
    ids_by_label: Mapping[str, pa.ChunkedArray],
    shared_attributes: Collection[str] = (),
    is_strict: bool = False,
) -> Labels:
    """Extract the names, types, descriptions and attributes that `mapping` finds in `table`.

    Args:
        table: The entity table.
        mapping: The role of each of its columns.
        ids_by_label: The entity ids of the key, which comes first, and of any references.
        shared_attributes: Column names that other tables have too, and so take the table's name.
        is_strict: Whether two names for one id are an error. Otherwise the first is kept.
    """
    key_label, labels = next(iter(ids_by_label)), Labels()
    for owner in reversed(list(ids_by_label)):  # the key's own texts take precedence
        cells: dict[str, dict[str, pa.ChunkedArray]] = {}  # by role and label
        ids, is_present = ids_by_label[owner], pc.not_equal(ids_by_label[owner], "")
        is_complete = pc.all(is_present).as_py()
        for label, column in mapping.columns.items():
            if (column.of or key_label) == owner and column.role not in (
                "key",
                "reference",
                "unused",
            ):
                values = table.columns[label].cells
                cells.setdefault(column.role, {})[label] = (
                    values if is_complete else values.filter(is_present)
                )
        entity_type = mapping.entity_type if owner == key_label else ""
        if not (cells or entity_type):
            continue
        ids = ids if is_complete else ids.filter(is_present)
        owner_labels = _read_texts(ids, cells, entity_type, table.source_name if is_strict else "")
        attributes = {
            f"{table.stem}.{name}"
            if (name := strip_data_type(label)) in shared_attributes
            else name: values
            for label, values in cells.get("attribute", {}).items()
        }
        values = build_attribute_table(ids, attributes)
        if len(values) and not table.columns[owner].is_distinct(1):
            values = values.take(find_first_occurrences(values))
        owner_labels.attributes = [values]
        labels.update(owner_labels)
    return labels


def _read_texts(
    ids: pa.ChunkedArray,
    cells: Mapping[str, Mapping[str, pa.ChunkedArray]],
    entity_type: str,
    source_name: str,
) -> Labels:
    """Read the labels of `ids` from `cells`, by role. With a `source_name`, two names raise."""
    labels, keys = Labels(), ids.to_pylist()

    def join_cells(role: str, separator: str) -> pa.ChunkedArray:
        order = sorted(
            cells[role], key=lambda label: not find_column_indices(GIVEN_NAME_COLUMNS, [label])
        )
        first, *others = map(cells[role].get, order)
        joined = pc.binary_join_element_wise(first, *others, separator) if others else first
        return pc.utf8_trim(joined, separator) if others else joined

    def collect_texts(texts: pa.ChunkedArray, source_name: str) -> dict[str, str]:
        by_id = dict(zip(keys, texts.to_pylist(), strict=True))
        if len(by_id) < len(keys):
            by_id = collect_texts_by_id(ids, texts, source_name)
        if pc.any(pc.starts_with(texts, "'")).as_py():
            return {key: strip_language_tag(text) for key, text in by_id.items()}
        return by_id

    if "name" in cells:
        names = join_cells("name", " ")
        if "title" in cells:
            names = pc.if_else(pc.equal(names, ""), join_cells("title", " "), names)
        labels.entity_names = collect_texts(names, source_name)
    if "description" in cells:
        texts = collect_texts(join_cells("description", " "), "")
        labels.entity_descriptions = {key: text for key, text in texts.items() if text}
    if entity_type:
        labels.entity_types = dict.fromkeys(keys, [entity_type])  # noqa: RUF024 (never mutated)
    for types in cells.get("type", {}).values():
        labels.update(Labels(entity_types=collect_types_by_id(ids, types)))
    return labels


def zip_columns(keys: pa.ChunkedArray, values: pa.ChunkedArray) -> Iterable[tuple[str, str]]:
    """Iterate over two columns as pairs of Python strings."""
    return zip(keys.to_pylist(), values.to_pylist(), strict=True)


def collect_texts_by_id(
    ids: pa.ChunkedArray, cells: pa.ChunkedArray, source_name: str
) -> dict[str, str]:
    """Map each id to its first non-empty text. Given a `source_name`, raise for a second one."""
    texts: dict[str, str] = {}
    for key, text in zip_columns(ids, cells):
        if not texts.get(key):
            texts[key] = text
        elif source_name and text and texts[key] != text:
            raise CabKgcError(
                f"{source_name} lists {key!r} twice, as {texts[key]!r} and as {text!r}. Keep one."
            )
    return texts


def collect_types_by_id(ids: pa.ChunkedArray, cells: pa.ChunkedArray) -> dict[str, list[str]]:
    """Map each id to its distinct types, splitting cells that hold several.

    KGX separates types with |, Neo4j import and Gremlin with ;, and APOC writes :Cook:Person.
    """

    @cache
    def split_types(cell: str) -> list[str]:
        cell_types = map(str.strip, re.split(":" if cell.startswith(":") else "[|;]", cell))
        return list(dict.fromkeys(filter(None, cell_types)))

    types: dict[str, list[str]] = {}
    for key, cell in zip_columns(ids, cells):
        if cell_types := split_types(cell):
            types[key] = (
                list(dict.fromkeys(types[key] + cell_types)) if key in types else cell_types.copy()
            )
    return types


def group_types(ids_and_types: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group (id, type) pairs by id, dropping duplicates and empty types."""
    types: dict[str, list[str]] = {}
    for key, entity_type in dict.fromkeys(ids_and_types):
        if entity_type:
            types.setdefault(key, []).append(entity_type)
    return types


def check_duplicate_names(names: Mapping[str, str], source_name: str) -> None:
    """Raise if most entities have the same name, which suggests that the column holds types."""
    for name, count in Counter(filter(None, names.values())).most_common(1):
        if count >= _MIN_DUPLICATE_NAME_COUNT and 2 * count > len(names):
            raise CabKgcError(
                f"{source_name} gives {count:,} of its {len(names):,} entities one name, {name!r}. "
                "If that column holds types, call it `type` in a nodes file, or give it with "
                "--entity-types. Otherwise put each entity's own name there."
            )


def check_label_overlap(
    labels: Labels, triple_tables: Iterable[pa.Table], source_name: str
) -> None:
    """Raise if no id in `labels` occurs in `triple_tables`: it would add only isolated entities."""
    endpoint_columns = [
        table[endpoint] for table in triple_tables for endpoint in ("head", "tail") if len(table)
    ]
    ids = [*labels.entity_names] or [*labels.entity_types] or [*labels.entity_descriptions]

    def is_any_used(keys: list[str]) -> bool:
        return any(
            pc.any(pc.is_in(endpoint, pa.array(keys, pa.string()))).as_py()
            for endpoint in endpoint_columns
        )

    if endpoint_columns and ids and not is_any_used(ids):
        advice = "Spell its ids as the facts do, or leave the file out."
        if is_any_used(list(labels.entity_names.values())):
            advice = "Its names are the facts' ids: swap the two columns, or the names above them."
        raise CabKgcError(
            f"{source_name} names no entity of the facts: it has ids such as {ids[0]!r}, and they "
            f"have {endpoint_columns[0][0].as_py()!r}. {advice}"
        )
