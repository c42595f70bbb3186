"""Apply a mapping to whole tables, to give their triples, names, types and attributes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.mapping import ColumnRole, SourceMapping
from cabkgc_hf.data.provenance import ROW_COLUMN, MappedTable
from cabkgc_hf.data.readers.columns import PART_ROLE_INFIX, ColumnMapping
from cabkgc_hf.data.readers.edges import read_edges
from cabkgc_hf.data.readers.layouts import strip_data_type
from cabkgc_hf.data.readers.nodes import join_id_parts, prefix_ids, read_entity_labels
from cabkgc_hf.data.readers.presets import bind_edge_mapping, bind_table_mapping, describe_mapping
from cabkgc_hf.data.readers.profiles import Table
from cabkgc_hf.data.readers.table_schemas import (
    TRIPLE_COLUMNS,
    ParsedContents,
    SelectedColumns,
    TableSchema,
)
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA, drop_incomplete_rows
from cabkgc_hf.data.readers.timestamps import TIME_ROLE, add_time_column
from cabkgc_hf.data.readers.verdict_columns import add_extra_columns
from cabkgc_hf.errors import CabKgcError, format_count

# The triples of an entity table, with their provenance and times.
_REFERENCE_SCHEMA = pa.schema(
    [
        *TRIPLE_ARROW_SCHEMA,
        (ROW_COLUMN, pa.int64()),
        ("column", pa.int32()),
        (TIME_ROLE, pa.string()),
    ]
)


def read_mapped_tables(
    tables: Mapping[str, Table], mapping: SourceMapping, schema: TableSchema
) -> Iterator[ParsedContents]:
    """Yield the contents of each table of `mapping` that has a role for some column.

    Args:
        tables: The source's tables, by name.
        mapping: Their mapping.
        schema: The schema of a triple table, for its `time_column` and `tracks_rows`.
    """
    mapping = {name: bind_table_mapping(mapping[name], tables[name]) for name in mapping}
    if schema.time_column is not None:
        mapping = _mark_time_columns(tables, mapping, schema.time_column)
    reader = _MappedTableReader(tables, mapping, schema)
    for name, table_mapping in mapping.items():
        if table_mapping.list_labels("key"):
            yield reader.read_entity_table(tables[name], schema.tracks_rows)
        elif table_mapping.list_labels("tail"):
            yield reader.read_edge_table(tables[name], schema.tracks_rows)


def _mark_time_columns(
    tables: Mapping[str, Table], mapping: SourceMapping, time_column: str
) -> SourceMapping:
    """Give the role `time` to the column of that name in each table of triples that has one."""
    marked, errors = dict(mapping), []
    for name, table in mapping.items():
        labels, roles = list(table.columns), table.columns
        used = [label for label in labels if roles[label].role not in ("unused", "attribute")]
        positions = {
            TIME_ROLE if roles[key].role == TIME_ROLE else key: labels.index(key) for key in used
        }
        try:
            columns = add_time_column(
                ColumnMapping(positions), time_column, tables[name].names, tables[name].source_name
            )
        except CabKgcError as error:
            errors.append(error)
            continue
        time_role = {labels[columns.positions[TIME_ROLE]]: ColumnRole(TIME_ROLE)}
        marked[name] = replace(table, columns=roles | time_role)
    if len(errors) == len(mapping):
        raise errors[-1]
    return marked


class _MappedTableReader:
    def __init__(
        self, tables: Mapping[str, Table], mapping: SourceMapping, schema: TableSchema
    ) -> None:
        self._tables, self._mapping, self._schema = tables, mapping, schema
        self._key_ids: dict[str, pa.ChunkedArray | None] = {}
        labels = (label for table in mapping.values() for label in table.list_labels("attribute"))
        counts = Counter(map(strip_data_type, labels))
        self._shared_attributes = {name for name, count in counts.items() if count > 1}

    def read_edge_table(self, table: Table, tracks_rows: bool) -> ParsedContents:
        """Read a table with a triple in each row."""
        mapping, labels = self._mapping[table.name], list(table.columns)
        columns = bind_edge_mapping(mapping, {label: labels.index(label) for label in labels})
        # The ids below are whole, and have their prefixes.
        positions = {
            role: index for role, index in columns.positions.items() if PART_ROLE_INFIX not in role
        }
        columns = columns._replace(positions=positions, id_spaces={})
        columns = add_extra_columns(columns, table.names, table.get_first_cells, selects_all=False)
        cells = {
            role: table.columns[labels[index]].cells for role, index in columns.positions.items()
        }
        notes = list(table.notes)
        for role in ("head", "tail"):
            cells[role] = self._resolve_ids(table, mapping.list_labels(role), notes)
        selection = SelectedColumns(pa.table(cells), table.names, columns, table.location)
        selection = self._drop_incomplete_rows(table, selection, TRIPLE_COLUMNS, tracks_rows)
        contents = read_edges(selection, table.source_name, "")
        assert contents.source_table
        contents.source_table.name, contents.source_table.mapping = table.name, mapping
        count = format_count(len(contents.rows), "fact")
        contents.notes = [f"{count}; {describe_mapping(mapping)}", *notes, *selection.notes]
        contents.assumed_positions = ()
        return contents

    def read_entity_table(self, table: Table, tracks_rows: bool) -> ParsedContents:
        """Read a table with a key, whose references give triples."""
        mapping, notes = self._mapping[table.name], list(table.notes)
        keys, labels = self._get_key_ids(table.name), list(table.columns)
        key_labels = mapping.list_labels("key")
        key_column = ColumnMapping({"id": labels.index(key_labels[0])})
        selection = SelectedColumns(pa.table({"id": keys}), table.names, key_column)
        notes += self._drop_incomplete_rows(table, selection, ("id",), tracks_rows=False).notes
        ids = {key_labels[0]: keys}
        groups: dict[object, list[str]] = {}
        for label in mapping.list_labels("reference"):
            column = mapping.columns[label]
            # The columns of a composite reference match different columns of one table.
            group = (column.relation, column.refers_to) if column.refers_to_column else label
            groups.setdefault(group, []).append(label)
        tables, symmetric_relations = [_REFERENCE_SCHEMA.empty_table()], set()
        time_labels = mapping.list_labels(TIME_ROLE)
        times = table.columns[time_labels[0]].cells if time_labels else pa.repeat("", len(table))
        all_rows = pa.table([keys, table.row_numbers, times], ["head", ROW_COLUMN, TIME_ROLE])
        for label, *other_labels in groups.values():
            tails, row_indices = self._resolve_items(table, [label, *other_labels], notes)
            rows = all_rows if row_indices is None else all_rows.take(row_indices)
            if row_indices is None:
                ids[label] = tails
            relation = mapping.columns[label].relation or table.columns[label].stem
            if mapping.columns[label].symmetric:
                symmetric_relations.add(relation)
            columns = dict(zip(rows.column_names, rows.columns, strict=True)) | {
                "relation": pa.repeat(relation, len(rows)),
                "tail": tails,
                "column": np.full(len(rows), labels.index(label), np.int32),
            }
            is_stated = pc.and_(pc.not_equal(rows["head"], ""), pc.not_equal(tails, ""))
            tables.append(pa.table(columns, schema=_REFERENCE_SCHEMA).filter(is_stated))
        entity_labels = read_entity_labels(table, mapping, ids, self._shared_attributes)
        entity_labels.symmetric_relations = symmetric_relations
        rows = pa.concat_tables(tables)
        source_table = MappedTable(table.name, mapping, table.location, len(table))
        if tracks_rows:
            source_table.keys = pa.table({"id": keys, ROW_COLUMN: table.row_numbers})
            source_table.cells = {label: column.ids for label, column in table.columns.items()}
            source_table.triples = rows.drop_columns(TIME_ROLE) if groups else None
        return ParsedContents(
            rows.select(TRIPLE_COLUMNS),
            entity_labels,
            notes=[f"{format_count(len(table), 'row')}; {describe_mapping(mapping)}", *notes],
            times=rows[TIME_ROLE] if time_labels else None,
            source_table=source_table,
        )

    def _drop_incomplete_rows(
        self, table: Table, selection: SelectedColumns, roles: Sequence[str], tracks_rows: bool
    ) -> SelectedColumns:
        schema = replace(self._schema, columns=tuple(roles), tracks_rows=tracks_rows)
        return drop_incomplete_rows(
            selection,
            schema,
            table.row_numbers,
            lambda row_number, role: (
                f"{table.source_name}, row {row_number}: the {role}, in the column "
                f"{selection.get_column_name(role)!r}, is empty. Fill it in or remove the row."
            ),
            list_columns=lambda: [column.cells for column in table.columns.values()],
        )

    def _get_key_ids(self, name: str) -> pa.ChunkedArray:
        """Return the id of each row's entity. A key may refer to the key of another table."""
        if name not in self._key_ids:
            self._key_ids[name] = None
            labels = self._mapping[name].list_labels("key")
            self._key_ids[name] = self._resolve_ids(self._tables[name], labels, [])
        if (ids := self._key_ids[name]) is None:
            raise CabKgcError(
                f"The key of the table {name!r} refers back to itself. Remove one `refers_to` "
                "from the keys of the mapping."
            )
        return ids

    def _resolve_items(
        self, table: Table, labels: Sequence[str], notes: list[str]
    ) -> tuple[pa.ChunkedArray, pa.ChunkedArray | None]:
        """Return the ids in a reference column, and their row indices if its cells are lists."""
        separator = self._mapping[table.name].columns[labels[0]].separator
        if not separator:
            return self._resolve_ids(table, labels, notes), None
        lists = pc.split_pattern(table.columns[labels[0]].ids, separator)
        items = pc.utf8_trim_whitespace(pc.list_flatten(lists))
        return self._resolve_ids(table, labels, notes, items), pc.list_parent_indices(lists)

    def _resolve_ids(
        self,
        table: Table,
        labels: Sequence[str],
        notes: list[str],
        items: pa.ChunkedArray | None = None,
    ) -> pa.ChunkedArray:
        """Return the entity id of each of the cells of `labels`, or of their list `items`."""
        roles = [self._mapping[table.name].columns[label] for label in labels]
        for label in labels:
            if label in table.cell_errors and not table.columns[label].is_measurement:
                raise CabKgcError(table.cell_errors[label])
        parts = [table.columns[label].ids for label in labels] if items is None else [items]
        cells = join_id_parts(parts, table.columns[labels[0]].name)
        if not (target_name := roles[0].refers_to):
            return prefix_ids(cells, roles[0].id_space)
        target, target_mapping = self._tables[target_name], self._mapping[target_name]
        key_labels = target_mapping.list_labels("key")
        target_labels = [role.refers_to_column for role in roles if role.refers_to_column]
        for label in target_labels:
            if label not in target.columns:
                raise CabKgcError(
                    f"The mapping refers to the column {label!r} of {target_name}, which has only "
                    f"{', '.join(target.columns)[:300]}. Correct `refers_to_column`."
                )
        target_parts = [target.columns[label].ids for label in target_labels or key_labels]
        target_cells = join_id_parts(target_parts, target.columns[key_labels[0]].name)
        rows = pc.index_in(cells, target_cells.combine_chunks())
        is_blank = pc.equal(cells, "")
        ids = self._get_key_ids(target_name).take(rows)
        if (dangling := cells.filter(pc.and_not(rows.is_null(), is_blank))).length():
            notes.append(
                f"{format_count(len(dangling), 'cell')} of {labels[0]!r}, such as "
                f"{dangling[0].as_py()!r}, match no row of {target_name}. They stay entities."
            )
            ids = pc.coalesce(
                ids, prefix_ids(cells, target_mapping.columns[key_labels[0]].id_space)
            )
        return pc.if_else(is_blank, "", ids) if pc.any(is_blank).as_py() else ids
