"""Export of entity embeddings, with each entity's id, name and types, to Parquet or TSV."""

import csv
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.list_format import escape_delimited_cell
from cabkgc_hf.data.readers.nodes import LIST_SEPARATOR
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.atomic_write import check_output_file, write_file_atomically

EMBEDDING_COLUMNS = ["id", "name", "types", "vector"]
_TSV_BATCH_ROWS = 5000


def build_embedding_table(
    ids: pa.Array, names: pa.Array, types: Sequence[list[str]], vectors: np.ndarray
) -> pa.Table:
    """Build a table with the `EMBEDDING_COLUMNS` and one row per entity.

    Args:
        ids: The entity ids, of shape (num_entities,).
        names: The entity names, of shape (num_entities,).
        types: The types of each entity.
        vectors: The embeddings, of shape (num_entities, embedding_dim).
    """
    columns = [
        *(texts.cast(pa.string()) for texts in (ids, names)),
        pa.array(types, pa.list_(pa.string())),
        pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
    ]
    return pa.table(columns, EMBEDDING_COLUMNS)


def check_embeddings_path(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Check that embeddings can be written to `path`, before any expensive computation.

    Even with `overwrite`, an existing file must be empty or an earlier embedding table.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".parquet", ".tsv"):
        raise CabKgcError(
            f"Cannot tell the format of the output {path}. End its name in .parquet or .tsv."
        )
    check_output_file(path, overwrite)
    if file.exists() and file.stat().st_size and _read_header(file) != EMBEDDING_COLUMNS:
        raise CabKgcError(
            f"The output {path} exists and is not a table as `cabkgc embeddings` wrote it, so even "
            "--overwrite does not replace it. Choose another name."
        )


def write_embeddings(path: str | os.PathLike[str], table: pa.Table, overwrite: bool) -> None:
    """Write a table from `build_embedding_table` atomically, as TSV or Parquet by suffix."""
    from pyarrow import parquet

    with write_file_atomically(
        path, overwrite, partial(check_embeddings_path, path, overwrite)
    ) as staged_path:
        if staged_path.suffix.lower() == ".tsv":
            _write_tsv(staged_path, table)
        else:
            parquet.write_table(table, staged_path, use_dictionary=False)


def _write_tsv(path: Path, table: pa.Table) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(EMBEDDING_COLUMNS)
        for batch in table.to_batches(_TSV_BATCH_ROWS):
            texts = batch["id"], batch["name"], pc.binary_join(batch["types"], LIST_SEPARATOR)
            vectors = pc.binary_join(batch["vector"].cast(pa.list_(pa.string())), " ").to_pylist()
            cells = (map(escape_delimited_cell, column.to_pylist()) for column in texts)
            writer.writerows(zip(*cells, vectors, strict=True))


def _read_header(file: Path) -> list[str]:
    from pyarrow import parquet

    if file.suffix.lower() == ".tsv":
        with file.open(encoding="utf-8", errors="replace") as lines:
            return lines.readline(100).rstrip("\n").split("\t")
    try:
        return parquet.read_schema(file).names
    except pa.ArrowException:
        return []
