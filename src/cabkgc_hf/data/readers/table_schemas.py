"""The expected columns of each input type, and the format-independent results of reading it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from cabkgc_hf.data.mapping import label_columns
from cabkgc_hf.data.provenance import MappedTable, TableLocation
from cabkgc_hf.data.readers.columns import (
    ColumnMapping,
    ColumnSampler,
    UnknownColumnsError,
    find_chosen_columns,
    find_list_column,
    find_no_columns,
    find_node_columns,
    find_text_columns,
    find_triple_columns,
    find_type_columns,
)
from cabkgc_hf.errors import CabKgcError

TRIPLE_COLUMNS = ("head", "relation", "tail")
ColumnSpec = Sequence[str | int] | None  # header names or one-based positions; two for pairs
SAMPLE_ROWS = 200  # rows sampled to detect a table's separator, header and layout
_PAIR_COLUMNS = ("head", "tail")
COLUMNS_ADVICE = (
    "To choose columns by name or position, give --columns HEAD RELATION TAIL, "
    "or --columns HEAD TAIL for pairs without a relation."
)


@dataclass(frozen=True)
class TableSchema:
    """The columns that an input must provide, and how to find them.

    Attributes:
        columns: The roles to read.
        find_columns: Maps the names of a header to roles, or returns None.
        id_column_count: The number of leading `columns` that are ids, which are never empty and
            never span lines.
        positions: The zero-based indices of `columns`, used if no header is found.
        required_names: Names that the header must contain.
        advice: Appended to the error if the columns are not found.
        has_count_line: Whether the first line may hold the row count.
        time_column: The timestamp column, as `add_time_column` takes it.
        preset: The layout, id spaces and relation of the columns in `positions`.
        selects_all: Whether the columns without a role are read too.
        skips_incomplete_rows: Whether a few rows that lack an id are skipped, and reported.
        tracks_rows: Whether to add the row numbers, as the column `ROW_COLUMN`.
    """

    columns: tuple[str, ...]
    find_columns: Callable[[Sequence[str], str, ColumnSampler], ColumnMapping | None]
    id_column_count: int
    positions: tuple[int, ...] = ()
    required_names: tuple[str, ...] = ()
    advice: str = ""
    has_count_line: bool = False
    time_column: str | None = None
    preset: ColumnMapping = field(default_factory=lambda: ColumnMapping({}))
    selects_all: bool = False
    skips_incomplete_rows: bool = False
    tracks_rows: bool = False

    @property
    def detects_triple_columns(self) -> bool:
        """Whether triple columns are detected automatically, because the user chose none."""
        return self.find_columns is find_triple_columns

    def map_positions(self, positions: Sequence[int]) -> ColumnMapping:
        """Map `columns` to the given zero-based indices."""
        return self.preset._replace(positions=dict(zip(self.columns, positions, strict=True)))

    def get_id_roles(self, mapping: ColumnMapping) -> list[str]:
        """Return the roles in `mapping` that no row may leave empty."""
        may_be_blank = "relation" if mapping.allows_blank_relation else None
        ids = self.columns[: self.id_column_count]
        return [role for role in ids if role in mapping.positions and role != may_be_blank]

    def make_missing_columns_error(self, actual: Sequence[object], source_name: str) -> CabKgcError:
        """Build the error for an input whose columns are `actual` instead of the expected ones."""
        expected = self.required_names or [index + 1 for index in self.positions] or self.columns
        return UnknownColumnsError(
            f"Expected the columns {', '.join(map(str, expected))} in {source_name}, but found "
            f"{str(list(actual))[:300]}. {self.advice or 'Rename them.'}"
        )


class SelectedColumns(NamedTuple):
    """The columns that were read from an input.

    Attributes:
        table: The selected columns as strings, named after their roles.
        names: The names of all the input's columns, or () if it has no header.
        mapping: The input column of each role.
        location: Where the input is stored.
        notes: Messages about skipped rows.
        cell_errors: By column index, the error to raise if that column is used for ids.
    """

    table: pa.Table
    names: tuple[str, ...]
    mapping: ColumnMapping
    location: TableLocation = TableLocation()
    notes: tuple[str, ...] = ()
    cell_errors: Mapping[int, str] = {}

    def list_labels(self) -> list[str]:
        """Return the label of each of the input's columns, as a `TableMapping` has them."""
        return label_columns(self.names or [""] * (max(self.mapping.positions.values()) + 1))

    def get_column_name(self, role: str) -> str:
        """Return the input's name for the column of `role`, or "" if it has no header."""
        return self.names[self.mapping.positions[role]] if self.names else ""


TEXTS_SCHEMA = TableSchema(("id", "text"), find_text_columns, id_column_count=1)
TYPES_SCHEMA = TableSchema(("id", "type"), find_type_columns, id_column_count=1)
NODES_SCHEMA = TableSchema(
    ("id", "name"), find_node_columns, 1, selects_all=True, skips_incomplete_rows=True
)
# Any table with a header. Its columns get their roles after it is read.
WHOLE_TABLE_SCHEMA = TableSchema(
    (), find_no_columns, 0, selects_all=True, skips_incomplete_rows=True
)
ID_LIST_SCHEMA = TableSchema(("id",), find_list_column, id_column_count=1, positions=(0,))


def build_triple_schema(columns: ColumnSpec, time_column: str | None = None) -> TableSchema:
    """Build the schema of a triple table with the given `columns`, or detected ones if None."""
    if columns is None:
        return TableSchema(
            TRIPLE_COLUMNS,
            find_triple_columns,
            id_column_count=3,
            advice=COLUMNS_ADVICE,
            time_column=time_column,
        )
    is_list = isinstance(columns, Sequence) and not isinstance(columns, str)
    items = [str(item).strip() for item in columns] if is_list else []
    chosen: list[str | int] = [int(item) - 1 if item.isdecimal() else item for item in items]
    if len(chosen) not in (2, 3) or len(set(chosen)) < len(chosen) or {-1, ""} & set(chosen):
        raise CabKgcError(
            f"Cannot use the columns {columns!r}: expected two or three different names or "
            f"positions, which start at 1. {COLUMNS_ADVICE}"
        )
    positions = tuple(item for item in chosen if isinstance(item, int))
    by_position = len(positions) == len(chosen)
    roles = TRIPLE_COLUMNS if len(chosen) == 3 else _PAIR_COLUMNS
    return TableSchema(
        roles,
        partial(find_chosen_columns, dict(zip(roles, chosen, strict=True))),
        id_column_count=len(chosen),
        positions=positions if by_position else (),
        required_names=() if by_position else tuple(items),
        advice="Check --columns.",
        time_column=time_column,
    )


@dataclass
class Labels:
    """Names, descriptions and types, keyed by entity or relation id."""

    entity_names: dict[str, str] = field(default_factory=dict)
    relation_names: dict[str, str] = field(default_factory=dict)
    entity_descriptions: dict[str, str] = field(default_factory=dict)
    entity_types: dict[str, list[str]] = field(default_factory=dict)
    attributes: list[pa.Table] = field(default_factory=list)  # tables of `ATTRIBUTE_SCHEMA`
    symmetric_relations: set[str] = field(default_factory=set)  # those of undirected edges

    def update(self, other: "Labels") -> None:
        """Merge `other` in place: its non-empty texts take precedence, and types are unioned."""
        for texts, other_texts in (
            (self.entity_names, other.entity_names),
            (self.relation_names, other.relation_names),
            (self.entity_descriptions, other.entity_descriptions),
        ):
            kept = {
                key: texts[key] for key in texts.keys() & other_texts.keys() if not other_texts[key]
            }
            texts.update(other_texts)
            texts.update(kept)
        merged_types = {
            key: list(dict.fromkeys(self.entity_types[key] + other.entity_types[key]))
            for key in self.entity_types.keys() & other.entity_types.keys()
        }
        self.entity_types.update(other.entity_types)
        self.entity_types.update(merged_types)
        self.attributes += other.attributes
        self.symmetric_relations |= other.symmetric_relations


@dataclass
class ParsedContents:
    """The result of reading one file or table, independent of its format.

    Attributes:
        rows: Head, relation and tail, followed by any truth-value columns.
        labels: Names, descriptions and types.
        skipped_literal_count: The number of literals that were skipped.
        notes: How the input was read, for the preview.
        assumed_positions: Column indices of head, relation and tail, if they were chosen only by
            convention.
        times: The unparsed timestamp of each row.
        class_ids: See `UnfoldedRestrictions.class_ids` in `readers/rdf.py`.
        is_review_list: Whether the input is an exported list or has a verdict column.
        misnamed_verdict_column: The result of `find_misnamed_verdict_column`.
        source_table: The table and its mapping, if the input is one.
        node_ids: The id of each row, if the input is a table of nodes.
    """

    rows: pa.Table
    labels: Labels = field(default_factory=Labels)
    skipped_literal_count: int = 0
    notes: list[str] = field(default_factory=list)
    assumed_positions: tuple[int, ...] = ()
    times: pa.ChunkedArray | None = None
    class_ids: set[str] = field(default_factory=set)
    is_review_list: bool = False
    misnamed_verdict_column: str | None = None
    source_table: MappedTable | None = None
    node_ids: pa.ChunkedArray = field(default_factory=lambda: pa.chunked_array([], pa.string()))

    @property
    def triples(self) -> pa.Table:
        """The head, relation and tail of every row, regardless of its truth value."""
        return self.rows.select(list(TRIPLE_COLUMNS))
