"""Read a Parquet file or a directory of Parquet shards."""

from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from cabkgc_hf.data.readers.file_access import DecodedSizeLimit, InputFile, list_parquet_shards
from cabkgc_hf.data.readers.parquet_sizes import iter_decoded_sizes
from cabkgc_hf.data.readers.table_schemas import SelectedColumns, TableSchema
from cabkgc_hf.data.readers.tables import select_columns
from cabkgc_hf.errors import CabKgcError, get_first_line

_HIVE_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(source: InputFile, schema: TableSchema) -> SelectedColumns:
    """Read the columns that `schema` requires from a Parquet file or directory."""
    paths = list_parquet_shards(source.path)
    size_limit = DecodedSizeLimit(source, paths)
    shards = [_read_shard(path, source.path.expanduser(), size_limit) for path in paths]
    try:
        tables = shards or [_read_file(source, size_limit)]
        table = pa.concat_tables(tables, promote_options="permissive" if shards else "none")
    except pa.ArrowException as error:
        raise CabKgcError(
            f"The parts of {source} differ in their columns ({get_first_line(error)}). "
            "Keep the parts of one table in a folder of their own."
        ) from error
    if b"ClassLabel" in (table.schema.metadata or {}).get(b"huggingface", b""):
        from datasets import Dataset

        table = Dataset(table)  # the column holds class indices, and the metadata their names
    return select_columns(table, schema, str(source))


def _read_shard(shard: Path, directory: Path, size_limit: DecodedSizeLimit) -> pa.Table:
    """Read a shard, and add Hive partitions such as relation=knows as string columns.

    Arrow's partition parser would convert the value 007 to 7.
    """
    table = _read_file(InputFile(shard), size_limit)
    for name in shard.relative_to(directory).parent.parts:
        column, is_partition, value = map(unquote, name.partition("="))
        if is_partition and column not in table.column_names:
            cell = "" if value == _HIVE_NULL_PARTITION else value
            table = table.append_column(column, pa.repeat(cell, len(table)))
    return table


def _read_file(source: InputFile, size_limit: DecodedSizeLimit) -> pa.Table:
    from pyarrow import parquet

    with source.open_bytes() as file:
        try:
            for byte_count in iter_decoded_sizes(file):
                size_limit.consume(byte_count)
            # Arrow's threads must not hold a Python file when the interpreter exits.
            table = parquet.ParquetFile(file, pre_buffer=False).read(use_threads=False)
            table.validate(full=True)  # the reader does not check that text is UTF-8
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise CabKgcError(
                f"Cannot read {source} as Parquet ({get_first_line(error)}). Fetch or write it "
                "again."
            ) from error
    return table
