"""Read the tables of an SQLite database, with the keys that it declares."""

import sqlite3
from collections import defaultdict
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.provenance import TableLocation
from cabkgc_hf.data.readers.file_access import DecodedSizeLimit, InputFile
from cabkgc_hf.data.readers.profiles import Column, ForeignKey, Table
from cabkgc_hf.errors import CabKgcError

_BATCH_ROWS = 5_000  # small enough for a batch's Python strings to stay in the CPU cache
_MAX_KEY_BLOB_BYTES = 32  # a binary UUID or digest is read as hexadecimal, and a picture is not
_ROWID_ALIASES = ("_rowid_", "rowid", "oid")  # a column may shadow any of them
# Views repeat the tables' data. A virtual table, such as a full-text index, owns tables NAME_*.
_LIST_TABLES = r"""
    SELECT name FROM sqlite_master AS entry
    WHERE type = 'table' AND rootpage AND name NOT LIKE 'sqlite\_%' ESCAPE '\' AND NOT EXISTS (
        SELECT 1 FROM sqlite_master WHERE type = 'table' AND NOT rootpage
        AND instr(entry.name, name || '_') = 1
    ) ORDER BY name
"""


def read_sqlite_tables(path: Path) -> dict[str, Table]:
    """Read every ordinary table that has rows, by name. The file is opened read-only."""
    if path.name.lower().endswith(".gz"):
        raise CabKgcError(f"Cannot read the compressed database {path}. Unpack it.")
    size_limit = DecodedSizeLimit(InputFile(path))  # a generated column is not stored
    try:
        uri = f"{path.expanduser().resolve().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.execute("BEGIN")  # all tables come from one snapshot
            names = [name for (name,) in connection.execute(_LIST_TABLES)]
            tables = [_read_table(connection, path, name, size_limit) for name in names]
            filled = {table.name: table for table in tables if len(table)}
            for table in filled.values():
                table.foreign_keys = _list_foreign_keys(connection, table, filled)
    except sqlite3.Error as error:
        raise CabKgcError(
            f"Cannot read {path} as an SQLite database ({str(error)[:200]}). Check the file, or "
            "export its tables as CSV files into one folder."
        ) from error
    return filled


def _quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def _read_table(
    connection: sqlite3.Connection, path: Path, name: str, size_limit: DecodedSizeLimit
) -> Table:
    rows = connection.execute("SELECT name, pk FROM pragma_table_xinfo(?)", (name,)).fetchall()
    labels = [label for label, _ in rows]
    primary_key = tuple(label for label, rank in sorted(rows, key=lambda row: row[1]) if rank)
    texts = ", ".join(
        f"CASE WHEN typeof({column}) != 'blob' THEN CAST({column} AS TEXT) "
        f"WHEN length({column}) <= {_MAX_KEY_BLOB_BYTES} THEN hex({column}) END"
        for column in map(_quote, labels)
    )
    alias = next((alias for alias in _ROWID_ALIASES if alias not in map(str.lower, labels)), "-")
    try:
        cursor = connection.execute(f"SELECT {texts}, {alias} FROM {_quote(name)} ORDER BY {alias}")
    except sqlite3.OperationalError:  # a table WITHOUT ROWID
        order = ", ".join(map(_quote, primary_key))
        cursor = connection.execute(
            f"SELECT {texts}, row_number() OVER (ORDER BY {order}) FROM {_quote(name)}"
        )
    chunks: list[list[pa.Array]] = [[] for _ in labels]
    row_numbers, width = [np.empty(0, np.int64)], len(labels) + 1
    while cells := list(chain.from_iterable(cursor.fetchmany(_BATCH_ROWS))):
        row_numbers.append(np.array(cells[width - 1 :: width], np.int64))
        for index, column_chunks in enumerate(chunks):
            column_chunks.append(pa.array(cells[index::width], pa.string()))
            size_limit.consume(column_chunks[-1].nbytes)
    columns = {
        label: Column(label, label, pc.utf8_trim_whitespace(_merge_chunks(column_chunks)))
        for label, column_chunks in zip(labels, chunks, strict=True)
    }
    source_name, location = f"{path}, table {name!r}", TableLocation(path, name)
    return Table(
        name, source_name, columns, np.concatenate(row_numbers), location, primary_key=primary_key
    )


def _merge_chunks(chunks: list[pa.Array]) -> pa.ChunkedArray:
    return (
        pa.table([pa.chunked_array(chunks, pa.string())], ["cells"])
        .combine_chunks()[0]
        .fill_null("")
    )


def _list_foreign_keys(
    connection: sqlite3.Connection, table: Table, tables: dict[str, Table]
) -> list[ForeignKey]:
    """List the declared references to `tables`. SQLite's names are case-insensitive."""
    pairs_by_key = defaultdict(list)
    for key_id, target_name, label, target_label in connection.execute(
        'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq',
        (table.name,),
    ):
        pairs_by_key[key_id, target_name.lower()].append((label, target_label))
    targets = {name.lower(): target for name, target in tables.items()}
    foreign_keys = {}
    for (_, target_name), pairs in pairs_by_key.items():
        if (target := targets.get(target_name)) is None:
            continue
        labels, declared = zip(*pairs, strict=True)
        spellings = {label.lower(): label for label in target.columns}
        target_labels = tuple(spellings.get(label.lower(), "") for label in declared if label)
        target_labels = target_labels or target.primary_key
        if all(target_labels) and len(target_labels) == len(labels):
            foreign_keys[labels] = ForeignKey(labels, target.name, target_labels)
    return list(foreign_keys.values())
