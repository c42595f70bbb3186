"""Translation of added and removed triples to edits of the rows that state them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.provenance import ROW_COLUMN, MappedTable, encode_entities
from cabkgc_hf.data.readers.layouts import OPENKE_LAYOUT, QUALIFIER_COLUMNS, SIF_LAYOUT
from cabkgc_hf.data.readers.table_schemas import SAMPLE_ROWS, TRIPLE_COLUMNS
from cabkgc_hf.data.readers.tables import coerce_to_text
from cabkgc_hf.data.readers.truth_values import partition_by_truth
from cabkgc_hf.data.writers.editors.base import (
    RowEdit,
    TableEditor,
    UnexpressibleError,
    convert_like,
)
from cabkgc_hf.data.writers.graph_tables import (
    ITEM_SEPARATOR,
    ExportReport,
    GraphChanges,
    Triple,
    iter_table_rows,
)

# The cell that marks a row as true, if no row shows the file's own spelling.
_DEFAULT_TRUE_CELLS = {"label": "1", "verdict": "accept", "negated": None}
_SAMPLED_TRIPLE_COUNT = 20  # compared with their cells, to learn how a column spells ids
_SERIAL_COLUMN_LABEL = re.compile(r"(?i:(.*[\W_])?(id|index))|.*I[dD]|1")


class _Statement(NamedTuple):
    """A triple, with the row and the index of the tail's cell that state it."""

    triple: Triple
    row: int
    column: int


def plan_edits(
    tables: Sequence[MappedTable],
    editable_tables: Sequence[MappedTable],
    changes: GraphChanges,
    get_editor: Callable[[MappedTable], TableEditor],
    report: ExportReport,
) -> list[RowEdit]:
    """Return the edits that express `changes`, deletions first, and report the other changes.

    Args:
        tables: All tables that were read, to which columns may refer.
        editable_tables: Those of `tables` that are part of the output.
        changes: The triples to add and to remove.
        get_editor: Returns the editor of a table's file, from which cells are read.
        report: Receives the changes that no table can hold.
    """
    planners = [_TablePlanner(tables, table, changes, get_editor) for table in editable_tables]
    located = {statement.triple for planner in planners for statement in planner.removals}
    unlocated = (triple for triple in changes.removed if triple not in located)
    report.add_unexpressed(unlocated, "remove", "no row of a table states it")
    for triple in changes.added:
        candidates = sorted(
            (planner for planner in planners if planner.can_state(triple[1])),
            key=lambda planner: (
                triple not in planner.statements_by_triple,
                triple[1] not in planner.relations,
            ),
        )
        causes = []
        for planner in candidates:
            try:
                planner.plan_addition(triple)
                break
            except UnexpressibleError as error:
                causes.append(str(error))
        else:
            cause = causes[0] if causes else "no table has a column for its relation"
            report.add_unexpressed([triple], "add", cause)
    edits = [edit for planner in planners for edit in planner.iter_edits(report)]
    linked = {entity for edit in edits for triple in edit.added for entity in triple[::2]}
    for entity in filter(linked.__contains__, changes.new_entities):
        node_edits = [edit for planner in planners if (edit := planner.plan_node(entity))]
        edits += node_edits if len(node_edits) == 1 else []
    return sorted(edits, key=lambda edit: (edit.action != "delete", edit.action != "update"))


class _TablePlanner:
    """Plans the edits of one table."""

    def __init__(
        self,
        tables: Sequence[MappedTable],
        table: MappedTable,
        changes: GraphChanges,
        get_editor: Callable[[MappedTable], TableEditor],
    ) -> None:
        self._tables, self._table, self._changes = tables, table, changes
        self._get_editor = get_editor
        self._columns = list(table.mapping.columns.values())
        self._labels = list(table.mapping.columns)
        self._is_edge_table = bool(self._find_columns("head"))
        self._entities = pa.array(list(changes.entity_names), pa.string())
        self._encoded_entities: dict[int, dict[str, str]] = {}  # by column
        self._first_rows: dict[tuple[str, int | None], dict[str, int]] = {}
        self._suffixes: dict[int, str | None] = {}
        self._additions: list[RowEdit] = []
        # For each (row, column) of a reference that changes, the triples that it will state.
        self._new_references: dict[tuple[int, int], list[Triple]] = {}
        heads = {triple[0] for triple in (*changes.added, *changes.removed)}
        statements = self._select_statements("head", list(heads))
        removed = set(changes.removed)
        self.removals = [statement for statement in statements if statement.triple in removed]
        self.statements_by_triple: dict[Triple, list[_Statement]] = defaultdict(list)
        self._references: dict[tuple[int, int], list[Triple]] = defaultdict(list)
        for statement in statements:
            self.statements_by_triple[statement.triple].append(statement)
            self._references[statement[1:]].append(statement.triple)
        for _, row, column in () if self._is_edge_table else self.removals:
            stated = self._references[row, column]
            self._new_references[row, column] = [
                triple for triple in stated if triple not in removed
            ]

    @cached_property
    def relations(self) -> dict[str, int]:
        """The last row of each relation of the table."""
        if not self._table.triples:
            return {}
        groups = self._table.triples.group_by("relation").aggregate([(ROW_COLUMN, "max")])
        return dict(iter_table_rows(groups.select(["relation", f"{ROW_COLUMN}_max"])))

    def can_state(self, relation: str) -> bool:
        """Return whether a new triple of `relation` belongs in this table."""
        if self._table.mapping.split not in ("", "train"):
            return False
        if any(column.relation == relation for column in self._columns):
            return True
        return self._is_edge_table and (
            bool(self._find_columns("relation", "document_id")) or relation in self.relations
        )

    def plan_addition(self, triple: Triple) -> None:
        """Plan a new row or cell for `triple`, or raise `UnexpressibleError`."""
        if not self._is_edge_table:
            self._plan_reference(triple)
        elif triple in self.statements_by_triple:  # in rows that are labeled false
            cells = {
                index: _DEFAULT_TRUE_CELLS[self._columns[index].role] if cell is None else cell
                for index, cell in self._true_cells.items()
            }
            rows = (statement.row for statement in self.statements_by_triple[triple])
            self._additions += (
                RowEdit(self._table, "update", row, cells, [triple]) for row in rows
            )
        else:
            head, relation, tail = triple
            cells = (
                self._encode_entity(self._find_columns("head"), head)
                | self._encode_entity(self._find_columns("tail"), tail)
                | self._encode_relation(triple)
                | self._true_cells
            )
            row = self.relations.get(relation) or max(self.relations.values(), default=0)
            self._additions.append(
                RowEdit(self._table, "insert", row, cells | self._allocate_serials(), [triple])
            )

    def plan_node(self, entity: str) -> RowEdit | None:
        """Return a new row for `entity`, if this is a nodes table whose key can hold it."""
        key_columns, keys = self._find_columns("key"), self._table.keys
        if len(key_columns) != 1 or not keys or self._find_columns("reference"):
            return None
        if (cell := self._get_encoded_entities(key_columns[0]).get(entity)) is None:
            return None
        name = self._changes.entity_names[entity]
        cells = {index: name for index in self._find_columns("name")[:1] if name != entity}
        return RowEdit(
            self._table, "insert", keys[ROW_COLUMN][-1].as_py(), cells | {key_columns[0]: cell}
        )

    def iter_edits(self, report: ExportReport) -> Iterator[RowEdit]:
        """Yield the edits of the removals and of the planned additions."""
        if self._is_edge_table:
            yield from self._iter_row_removals(report)
        for (row, column), triples in self._new_references.items():
            old_triples = self._references[row, column]
            added = [triple for triple in triples if triple not in old_triples]
            removed = [triple for triple in old_triples if triple not in triples]
            yield RowEdit(
                self._table,
                "update",
                row,
                self._encode_reference(row, column, added, removed),
                added,
                removed,
            )
        yield from self._additions

    def _iter_row_removals(self, report: ExportReport) -> Iterator[RowEdit]:
        """Delete each row, unless it also states triples that stay, as in SIF and KGTK."""
        removed_triples, by_row = set(self._changes.removed), defaultdict(list)
        for statement in self._select_statements(
            ROW_COLUMN, [removal.row for removal in self.removals]
        ):
            by_row[statement.row].append(statement)
        for row, statements in by_row.items():
            removals = [item for item in statements if item.triple in removed_triples]
            kept = [item for item in statements if item.triple not in removed_triples]
            triples = [item.triple for item in removals]
            tails, column = [item.triple[2] for item in kept], statements[0].column
            if not kept:
                yield RowEdit(self._table, "delete", row, removed=triples)
            elif self._table.mapping.layout == SIF_LAYOUT.name:
                cells = dict.fromkeys(range(column, len(self._read_cells(row))))
                yield RowEdit(
                    self._table,
                    "update",
                    row,
                    cells | dict(enumerate(tails, column)),
                    removed=triples,
                )
            elif len({item.triple[:2] for item in statements}) == 1:
                cells = {column: ITEM_SEPARATOR.join(tails)}
                yield RowEdit(self._table, "update", row, cells, removed=triples)
            else:
                report.add_unexpressed(triples, "remove", "its row also states other facts")

    def _plan_reference(self, triple: Triple) -> None:
        head, relation, tail = triple
        columns = self._find_reference_columns(relation)
        cells = self._encode_entity(columns, tail)
        if not (rows := self._rows_by_key.get(head)):
            raise UnexpressibleError(f"{self._table.name} has no row for its head")
        column = next((index for index in columns if self._references[rows[0], index]), columns[0])
        current = {
            row: self._new_references.get((row, column), self._references[row, column])
            for row in rows
        }
        free_rows = [row for row in rows if not current[row] or self._columns[column].separator]
        for row in free_rows:
            self._new_references[row, column] = [*current[row], triple]
        if free_rows:
            return
        if not self._has_repeated_keys:
            raise UnexpressibleError(
                f"{self._labels[column]} of {self._table.name} holds one value, and has "
                f"{current[rows[0]][0][2]!r}; reject that fact to replace it"
            )
        # An unused column, such as a quantity, describes the copied row and not its key.
        cells = dict.fromkeys(self._find_columns("unused")) | cells
        self._additions.append(RowEdit(self._table, "copy", rows[0], cells, [triple]))

    def _encode_reference(
        self, row: int, column: int, added: list[Triple], removed: list[Triple]
    ) -> dict[int, Any]:
        """Return the new cells of a reference, with those of the columns that describe its tail."""
        columns = self._find_reference_columns((added or removed)[0][1])
        if not (separator := self._columns[column].separator):
            blank_cells: dict[int, Any] = dict.fromkeys([*columns, *self._find_companions(columns)])
            return blank_cells | (self._encode_entity(columns, added[0][2]) if added else {})
        label, cell = self._labels[column], self._read_cells(row)[column]
        removed_ids = pa.array([triple[2] for triple in removed], pa.string())
        removed_items = encode_entities(self._tables, self._table, label, removed_ids).to_pylist()
        items = cell if isinstance(cell, list) else str(cell or "").split(separator)
        padding = " " * any(str(item).startswith(" ") for item in items)
        items = [item for item in items if str(item).strip() not in ("", *removed_items)]
        new_items = [self._get_encoded_entities(column)[triple[2]] for triple in added]
        if isinstance(cell, list):
            return {
                column: items + [convert_like(item, next(iter(cell), None)) for item in new_items]
            }
        return {column: (separator + padding).join([*map(str.strip, items), *new_items]) or None}

    def _encode_entity(self, columns: list[int], entity: str) -> dict[int, Any]:
        """Return the cells that identify `entity` in `columns`, and those that describe it."""
        slot = "head" if self._columns[columns[0]].role == "head" else "tail"
        companions, cells = self._find_companions(columns), dict[int, Any]()
        is_verbatim = all(self._find_id_suffix(index, slot) is not None for index in columns)
        needs_example = companions or not is_verbatim
        if needs_example and (row := self._find_first_rows(slot, columns).get(entity)):
            example = self._read_cells(row)
            cells = {index: example[index] for index in (*companions, *columns)}
        elif not is_verbatim:
            other_slot = "tail" if slot == "head" else "head"
            other_columns = self._find_columns(other_slot)
            row = (
                self._find_first_rows(other_slot, other_columns).get(entity)
                if other_columns
                else None
            )
            if not row or self._find_columns(f"{slot}_space") or len(columns) > 1:
                raise UnexpressibleError(
                    f"no row of {self._table.name} shows the cell of {entity!r}"
                )
            cells = {columns[0]: self._read_cells(row)[other_columns[0]]}
        elif names := [index for index in companions if self._columns[index].role == "name"]:
            cells = {names[0]: self._changes.entity_names[entity]}
        for index in columns if is_verbatim else ():
            cell, separator = (
                self._get_encoded_entities(index).get(entity),
                self._columns[index].separator,
            )
            if cell is None or (separator and separator in cell):
                raise UnexpressibleError(
                    f"{self._labels[index]} of {self._table.name} cannot refer to {entity!r}"
                )
            cells[index] = f"{cell}{self._find_id_suffix(index, slot)}"
        return cells

    def _encode_relation(self, triple: Triple) -> dict[int, Any]:
        relation = triple[1]
        cells: dict[int, Any] = dict.fromkeys(self._find_columns("relation"), relation)
        columns = self._find_columns("relation", "direction", *QUALIFIER_COLUMNS)
        columns += self._find_companions(list(cells)) if cells else []
        if columns and relation in self.relations:
            example = self._read_cells(self.relations[relation])
            cells = {index: example[index] for index in columns}
        elif cells and self._table.mapping.layout == OPENKE_LAYOUT.name:
            raise UnexpressibleError("relation2id has no number for its relation")
        for index in self._find_columns("document_id"):  # ArangoDB's is COLLECTION/KEY
            cells[index] = f"{relation}/{hashlib.sha256(repr(triple).encode()).hexdigest()[:16]}"
        return cells

    @cached_property
    def _true_cells(self) -> dict[int, Any]:
        """The cells that mark a row as true, as the table spells them. A blank column stays so."""
        true_cells: dict[int, Any] = {}
        for index in self._find_columns(*_DEFAULT_TRUE_CELLS):
            role, true_cells[index] = self._columns[index].role, None
            # A blank verdict leaves a row out if any other row has a verdict.
            rows = self._list_rows(None if role == "verdict" else SAMPLE_ROWS)
            for cell in dict.fromkeys(self._read_cells(row)[index] for row in rows):
                if text := coerce_to_text(cell).strip():
                    columns = dict.fromkeys((*TRIPLE_COLUMNS, role), pa.array([text]))
                    if partition_by_truth(pa.table(columns), self._table.name).positives:
                        true_cells[index] = cell
                        break
                    true_cells[index] = _DEFAULT_TRUE_CELLS[role]
        return true_cells

    def _list_rows(self, max_count: int | None = None) -> list[int]:
        triples = self._table.triples
        return triples[ROW_COLUMN][:max_count].unique().to_pylist() if triples else []

    def _allocate_serials(self) -> dict[int, Any]:
        """Return the next value of each column that numbers the rows."""
        for index in self._last_serials:
            self._last_serials[index] += 1
        return {index: str(serial) for index, serial in self._last_serials.items()}

    @cached_property
    def _last_serials(self) -> dict[int, int]:
        """The greatest value of each unused id column that holds distinct integers."""
        columns = [
            index
            for index in self._find_columns("unused", "edge_id")
            if _SERIAL_COLUMN_LABEL.fullmatch(self._labels[index])
        ]
        if not columns or not self._table.triples:
            return {}
        serials: dict[int, set[int]] = {index: set() for index in columns}
        for row in self._list_rows():
            cells = self._read_cells(row)
            for index, values in list(serials.items()):
                if not (text := str(cells[index])).isdecimal() or int(text) in values:
                    del serials[index]
                else:
                    values.add(int(text))
            if not serials:
                break
        return {index: max(values) for index, values in serials.items()}

    def _find_id_suffix(self, index: int, slot: str) -> str | None:
        """Return what follows an id in the column, such as a final dot.

        The result is None if the cells are not the ids, as when they are positions or class labels.
        """
        if index not in self._suffixes:
            triples = self._select_column_triples([index], _SAMPLED_TRIPLE_COUNT)
            suffixes = [""]
            if triples and not self._columns[index].separator:
                ids = triples[slot].combine_chunks()
                encoded = encode_entities(self._tables, self._table, self._labels[index], ids)
                cells = (self._read_cells(row)[index] for row in triples[ROW_COLUMN].to_pylist())
                texts = (
                    re.sub(r"\.0$", "", str(cell)) if isinstance(cell, float) else str(cell).strip()
                    for cell in cells
                )
                suffixes = [
                    match[1]
                    for text, expected in zip(texts, encoded.to_pylist(), strict=True)
                    if expected and (match := re.fullmatch(rf"{re.escape(expected)}(\s*\.|)", text))
                ]
                if (
                    2 * len(suffixes) <= len(triples)
                    or self._table.mapping.layout == OPENKE_LAYOUT.name
                ):
                    suffixes = []
            self._suffixes[index] = max(suffixes, key=suffixes.count, default=None)
        return self._suffixes[index]

    def _find_first_rows(self, slot: str, columns: list[int]) -> dict[str, int]:
        """Return the first row that has each added entity in `columns`, as its head or tail."""
        if (key := (slot, columns[0])) not in self._first_rows:
            self._first_rows[key] = {}
            if triples := self._select_column_triples(columns):
                rows = triples[ROW_COLUMN].take(pc.index_in(self._entities, triples[slot]))
                self._first_rows[key] = dict(
                    zip(self._changes.entity_names, rows.to_pylist(), strict=True)
                )
        return self._first_rows[key]

    def _select_column_triples(
        self, columns: list[int], max_count: int | None = None
    ) -> pa.Table | None:
        triples = self._table.triples
        if triples and not self._is_edge_table:
            triples = triples.filter(pc.field("relation") == self._columns[columns[0]].relation)
        return triples and triples[:max_count]

    def _get_encoded_entities(self, index: int) -> dict[str, str]:
        if index not in self._encoded_entities:
            cells = encode_entities(self._tables, self._table, self._labels[index], self._entities)
            self._encoded_entities[index] = dict(
                zip(self._changes.entity_names, cells.to_pylist(), strict=True)
            )
        return self._encoded_entities[index]

    @cached_property
    def _rows_by_key(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        if keys := self._table.keys:
            keys = keys.select(["id", ROW_COLUMN]).filter(pc.is_in(keys["id"], self._entities))
            for entity, row in iter_table_rows(keys):
                rows[entity].append(row)
        return rows

    @cached_property
    def _has_repeated_keys(self) -> bool:
        keys = self._table.keys
        return keys is not None and pc.count_distinct(keys["id"]).as_py() < len(keys)

    def _select_statements(self, column_name: str, values: list[Any]) -> list[_Statement]:
        if not (triples := self._table.triples):
            return []
        cells = triples[column_name]
        triples = triples.filter(pc.is_in(cells, pa.array(values, cells.type)))
        rows = iter_table_rows(triples.select(["head", "relation", "tail", ROW_COLUMN, "column"]))
        return [
            _Statement((head, relation, tail), row, column)
            for head, relation, tail, row, column in rows
        ]

    def _read_cells(self, row: int) -> list[Any]:
        return self._get_editor(self._table).read_cells(self._table, row)

    def _find_columns(self, *roles: str) -> list[int]:
        return [index for index, column in enumerate(self._columns) if column.role in roles]

    def _find_reference_columns(self, relation: str) -> list[int]:
        return [
            index
            for index in self._find_columns("reference")
            if self._columns[index].relation == relation
        ]

    def _find_companions(self, columns: list[int]) -> list[int]:
        """Return the columns that hold the name, type or id space of the entity in `columns`."""
        labels = [self._labels[index] for index in columns]
        space_role = f"{self._columns[columns[0]].role}_space"
        return [
            index
            for index, column in enumerate(self._columns)
            if column.of in labels or column.role == space_role
        ]
