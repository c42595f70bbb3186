"""Edits of a Parquet file or a directory of shards, which keep the schema and its metadata."""

from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.file_access import list_parquet_shards
from cabkgc_hf.data.writers.editors.base import (
    RowEdit,
    TableEditor,
    UnexpressibleError,
    open_output,
    read_bytes,
)

# pyarrow's names for the codecs that its metadata spells differently.
_CODEC_NAMES = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}


class _Shard:
    """One Parquet file, and the pending changes to its rows."""

    def __init__(self, path: Path, relative_path: Path) -> None:
        from pyarrow import parquet

        file = parquet.ParquetFile(pa.BufferReader(read_bytes(path)))
        self.relative_path, self.table = relative_path, file.read()
        codec = (
            file.metadata.row_group(0).column(0).compression if file.num_row_groups else "SNAPPY"
        )
        self._compression = _CODEC_NAMES.get(codec, codec)
        partitions = (map(unquote, name.partition("=")) for name in relative_path.parent.parts)
        self.partitions = {name: value for name, is_partition, value in partitions if is_partition}
        self.deleted: list[int] = []
        self.updates: dict[int, dict[int, pa.Array]] = defaultdict(dict)  # by column, then row
        self.appended: list[pa.Table] = []

    def find_column(self, table: MappedTable, index: int) -> int | None:
        """Return the shard's index of the table's column `index`, or None if it has none."""
        label, names = list(table.mapping.columns)[index], self.table.column_names
        if label in names:
            return names.index(label)
        return index if label.isdecimal() and index < len(names) else None

    def convert_cell(self, column: int, value: Any) -> pa.Array:
        """Return `value` as an array of one element, in the type of `column`."""
        field = self.table.schema.field(column)
        if value is None and not field.nullable:
            raise UnexpressibleError(f"the Parquet column {field.name!r} requires a value")
        value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        try:
            if not isinstance(value, str):
                return pa.array([value], value_type)
            cell = pa.array([value]).cast(value_type)
            if pa.types.is_integer(value_type) and str(cell[0]) != value:
                raise pa.ArrowInvalid  # 007 is not 7
        except (pa.ArrowException, TypeError) as error:
            raise UnexpressibleError(
                f"the Parquet column {field.name!r}, of type {value_type}, cannot hold {value!r}"
            ) from error
        return cell

    def write_file(self, path: Path) -> None:
        """Write the shard with its changes."""
        from pyarrow import parquet

        schema, row_count = self.table.schema, len(self.table)
        kept_rows = np.delete(np.arange(row_count), self.deleted)
        columns = []
        for index, column in enumerate(self.table.columns):
            updates = self.updates.get(index, {})
            cells = [*updates.values(), *(row.column(index).chunk(0) for row in self.appended)]
            if cells:
                column = pa.chunked_array(
                    [*column.cast(cells[0].type).chunks, pa.concat_arrays(cells)]
                )
            rows = np.arange(row_count)
            rows[list(updates)] = row_count + np.arange(len(updates))
            rows = np.concatenate(
                [rows[kept_rows], np.arange(row_count + len(updates), len(column))]
            )
            column, field_type = column.take(rows), schema.field(index).type
            if cells and pa.types.is_dictionary(field_type):
                column = column.dictionary_encode()
            columns.append(column.cast(field_type))
        with open_output(path) as file:
            parquet.write_table(
                pa.table(columns, schema=schema), file, compression=self._compression
            )


class ParquetEditor(TableEditor):
    """Edits Parquet. A new row goes to the shard of the row whose style it takes."""

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        super().__init__(source, output, encoding)
        paths = list_parquet_shards(source) or [source]
        self._shards = [_Shard(path, path.relative_to(source)) for path in paths]
        self._starts = np.cumsum([0, *(len(shard.table) for shard in self._shards)])
        self._edited_shards: set[_Shard] = set()

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        shard, index = self._locate_row(row)
        columns = (shard.find_column(table, column) for column in range(len(table.mapping.columns)))
        return [
            shard.partitions.get(label) if column is None else shard.table[column][index].as_py()
            for label, column in zip(table.mapping.columns, columns, strict=True)
        ]

    def apply_edit(self, edit: RowEdit) -> None:
        shard, index = self._locate_row(edit.row)
        values: dict[int, Any] = {}
        if edit.action in ("insert", "copy"):
            for column, cells in enumerate(shard.table.columns):
                values[column] = cells[index].as_py() if edit.action == "copy" else None
        for table_column, value in edit.cells.items():
            label = list(edit.table.mapping.columns)[table_column]
            if (shard_column := shard.find_column(edit.table, table_column)) is not None:
                values[shard_column] = value
            elif value != shard.partitions.get(label):
                raise UnexpressibleError(f"no Parquet shard has the partition {label}={value}")
        cells = {column: shard.convert_cell(column, value) for column, value in values.items()}
        if edit.action == "delete":
            shard.deleted.append(index)
        elif edit.action == "update":
            for column, cell in cells.items():
                shard.updates[column][index] = cell
        else:
            shard.appended.append(pa.table(list(cells.values()), shard.table.column_names))
        self._edited_shards.add(shard)

    def save(self) -> None:
        for shard in self._edited_shards:
            shard.write_file(self.output / shard.relative_path)

    def _locate_row(self, row: int) -> tuple[_Shard, int]:
        """Return the shard of a one-based row, and the row's index in it."""
        shard_index = max(int(np.searchsorted(self._starts, row)) - 1, 0)
        return self._shards[shard_index], row - 1 - int(self._starts[shard_index])
