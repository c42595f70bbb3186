"""The table, row and column of each triple that was read, and the cell that expresses an id."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.mapping import TableMapping

ROW_COLUMN = "row"


@dataclass(frozen=True)
class TableLocation:
    """Where a table is stored, and how its rows are numbered.

    A row number is the one-based line on which a record of delimited text or JSON Lines starts, the
    row of a sheet, the `rowid` of an SQLite table, or else the one-based position of the record.

    Attributes:
        path: The file, or None for a table in memory.
        part: The sheet, SQL table or dict key, or "" if `path` holds a single table.
        header_row: The row number of the header, or 0 if no row of `path` is the header.
        encoding: The encoding of delimited text.
        separator: The field separator of delimited text, or "" for any other format.
        quote: The quote character of delimited text, or "" if its fields are not quoted.
        is_flattened: Whether the rows were extracted from nested JSON, such as adjacency lists, so
            that their numbers locate nothing in the file.
    """

    path: Path | None = None
    part: str = ""
    header_row: int = 0
    encoding: str = ""
    separator: str = ""
    quote: str = ""
    is_flattened: bool = False


@dataclass
class MappedTable:
    """A table that was read through a mapping.

    Attributes:
        name: The table's key in the `SourceMapping`.
        mapping: The role of every column, in the order of the source's columns.
        location: Where the table is stored.
        row_count: The number of rows that were read.
        triples: The columns head, relation, tail, `ROW_COLUMN` (int64) and column (int32, the
            zero-based index of the tail's cell). It includes repeats and rows labeled false.
        keys: For a table with a key, the columns id and `ROW_COLUMN`, with one row per source row.
        cells: By label, the cells of the columns that were read, aligned with `keys` if it is set.
    """

    name: str
    mapping: TableMapping
    location: TableLocation = field(default_factory=TableLocation)
    row_count: int = 0
    triples: pa.Table | None = None
    keys: pa.Table | None = None
    cells: dict[str, pa.ChunkedArray] = field(default_factory=dict)


def encode_entities(
    tables: Sequence[MappedTable], table: MappedTable, label: str, entity_ids: pa.Array
) -> pa.Array:
    """Return the cell that expresses each of `entity_ids` in the column `label` of `table`.

    Args:
        tables: All tables of the source, one of which the column may refer to.
        table: The table of the column.
        label: A key, head, tail or reference column.
        entity_ids: Strings of shape (n,).

    Returns:
        Strings of shape (n,), with null for an entity that the column cannot hold: one of another
        id space, or one that the referenced table lacks.
    """
    column = table.mapping.columns[label]
    if column.refers_to:
        target = next(other for other in tables if other.name == column.refers_to)
        assert target.keys is not None
        cells = target.cells[column.refers_to_column or target.mapping.list_labels("key")[0]]
        cells = cells.take(pc.index_in(entity_ids, target.keys["id"])).combine_chunks()
        return pc.if_else(pc.equal(cells, ""), None, cells)
    if not column.id_space:
        return entity_ids
    prefix = f"{column.id_space}:"
    cells = pc.utf8_slice_codeunits(entity_ids, len(prefix))
    return pc.if_else(pc.starts_with(entity_ids, prefix), cells, None)
