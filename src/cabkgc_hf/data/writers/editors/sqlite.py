"""Edits of a copy of an SQLite database, which keeps its schema, indexes, views and triggers."""

import sqlite3
from pathlib import Path
from typing import Any

from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.writers.editors.base import (
    RowEdit,
    TableEditor,
    UnexpressibleError,
    convert_like,
)
from cabkgc_hf.errors import CabKgcError


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def copy_database(source: Path, output: Path) -> None:
    """Copy a database, including the transactions that are only in its write-ahead log."""
    editor = SqliteEditor(source, output, None)
    try:
        editor.save()
    finally:
        editor.close()


class SqliteEditor(TableEditor):
    """Edits rows with SQL, so that the database's own constraints refuse an invalid change.

    Foreign key actions stay off: ON DELETE CASCADE would remove rows that nobody rejected.
    """

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        super().__init__(source, output, encoding)
        self._original = sqlite3.connect(f"{source.resolve().as_uri()}?mode=ro", uri=True)
        self._copy = sqlite3.connect(output)
        self._primary_keys: dict[str, tuple[list[str], list[tuple[Any, ...]] | None]] = {}
        try:
            self._original.backup(self._copy)
        except sqlite3.Error as error:
            self.close()
            raise CabKgcError(f"Cannot copy the database {source}: {error}.") from error

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        condition, values = self._locate_row(table, row)
        names = ", ".join(map(_quote_name, table.mapping.columns))
        query = f"SELECT {names} FROM {_quote_name(table.location.part)} WHERE {condition}"
        return list(self._original.execute(query, values).fetchone())

    def apply_edit(self, edit: RowEdit) -> None:
        table_name, labels = _quote_name(edit.table.location.part), list(edit.table.mapping.columns)
        try:
            examples = self.read_cells(edit.table, edit.row) if edit.row else [None] * len(labels)
            cells = dict(enumerate(examples)) if edit.action == "copy" else {}
            cells |= {
                index: convert_like(value, examples[index]) for index, value in edit.cells.items()
            }
            names, values = [_quote_name(labels[index]) for index in cells], list(cells.values())
            # OR ABORT overrides a declared ON CONFLICT REPLACE, which would delete another row.
            if edit.action in ("insert", "copy"):
                columns, placeholders = ", ".join(names), ", ".join("?" * len(names))
                statement = f"INSERT OR ABORT INTO {table_name} ({columns}) VALUES ({placeholders})"
            else:
                condition, key_values = self._locate_row(edit.table, edit.row)
                assignments = ", ".join(f"{name} = ?" for name in names)
                statement = (
                    f"UPDATE OR ABORT {table_name} SET {assignments}"
                    if names
                    else f"DELETE FROM {table_name}"
                ) + f" WHERE {condition}"
                values += key_values
            self._copy.execute(statement, values)
        except sqlite3.Error as error:
            raise UnexpressibleError(f"the database refuses it ({error})") from error

    def save(self) -> None:
        try:
            self._copy.commit()
        except sqlite3.Error as error:
            raise CabKgcError(f"Cannot write the copy of {self.source}: {error}.") from error

    def close(self) -> None:
        self._original.close()
        self._copy.close()

    def _locate_row(self, table: MappedTable, row: int) -> tuple[str, list[Any]]:
        """Return the WHERE condition of a row, and its parameters."""
        name = table.location.part
        if name not in self._primary_keys:
            self._primary_keys[name] = self._read_primary_keys(name)
        key_names, key_rows = self._primary_keys[name]
        condition = " AND ".join(f"{key_name} = ?" for key_name in key_names)
        return condition, [row] if key_rows is None else list(key_rows[row - 1])

    def _read_primary_keys(self, name: str) -> tuple[list[str], list[tuple[Any, ...]] | None]:
        """Return the key columns, and for a table WITHOUT ROWID the key of each row in order."""
        try:
            self._original.execute(f"SELECT _rowid_ FROM {_quote_name(name)} LIMIT 0")
        except sqlite3.OperationalError:
            query = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
            names = [_quote_name(column) for (column,) in self._original.execute(query, [name])]
            query = (
                f"SELECT {', '.join(names)} FROM {_quote_name(name)} ORDER BY {', '.join(names)}"
            )
            return names, self._original.execute(query).fetchall()
        return ["_rowid_"], None
