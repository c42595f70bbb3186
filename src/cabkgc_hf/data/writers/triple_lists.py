"""Export of a triple list to one file, in the format that the file's suffix selects.

An existing file is overwritten only if it is an earlier export that has not been edited since.
"""

import csv
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from cabkgc_hf.data.iris import RDFS_NAMESPACE, STATEMENT_NAMESPACE
from cabkgc_hf.data.list_format import (
    COMPLETION_FORMAT,
    EXPLANATIONS_COLUMN,
    VERDICT_COLUMN,
    WORKBOOK_EXPLANATION_COLUMNS,
    ListFormat,
)
from cabkgc_hf.data.writers.rdf import HEADER_PREFIXES, STATEMENT_PREDICATES, write_ntriples
from cabkgc_hf.data.writers.tables import (
    check_excel_row_limit,
    write_delimited,
    write_parquet,
    write_workbook,
)
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.atomic_write import check_output_file, write_file_atomically

_WRITERS: dict[str, Any] = {
    ".csv": partial(write_delimited, separator=","),
    ".tsv": partial(write_delimited, separator="\t"),
    ".parquet": write_parquet,
    ".xlsx": write_workbook,
    ".nt": write_ntriples,
}


def check_unmodified_export(path: Path, list_format: ListFormat) -> int:
    """Check that `path` is empty or an unedited export, and return its number of triples.

    Raises:
        CabKgcError: If replacing the file could lose a user's data, such as verdicts.
    """
    if not path.stat().st_size:
        return 0
    try:
        triple_count = (
            _count_statements(path, list_format)
            if path.suffix.lower() == ".nt"
            else _count_rows(path, list_format)
        )
    except CabKgcError:
        raise
    except Exception as error:  # each parser raises different types, all for an invalid file
        raise _make_unrecognized_file_error(path, list_format) from error
    if triple_count is None:
        raise _make_unrecognized_file_error(path, list_format)
    return triple_count


def _make_unrecognized_file_error(path: Path, list_format: ListFormat) -> CabKgcError:
    return CabKgcError(
        f"The output {path} exists and is not a list as `cabkgc {list_format.command}` wrote it, "
        "so even --overwrite does not replace it. Choose another name."
    )


def _count_rows(path: Path, list_format: ListFormat) -> int | None:
    """Return the number of data rows, or None if the header does not match `list_format`."""
    rows = _iter_raw_rows(path)
    header = list(next(rows))
    if tuple(header[: len(list_format.columns)]) != list_format.columns:
        return None
    trailing_columns = header[len(list_format.columns) :]
    if trailing_columns[: len(trailing_columns) - (VERDICT_COLUMN in trailing_columns)] not in (
        [],
        [EXPLANATIONS_COLUMN],
        list(WORKBOOK_EXPLANATION_COLUMNS),
    ):
        return None
    generated_column_count, row_count = len(header) - (VERDICT_COLUMN in trailing_columns), 0
    for row in filter(any, rows):
        if any(cell not in (None, "") for cell in row[generated_column_count:]):
            raise CabKgcError(
                f"The output {path} holds verdicts, so even --overwrite does not replace it. "
                "Choose another name."
            )
        # This raises for a manually added row, which has no score.
        float(row[list_format.columns.index(list_format.score_column)])
        row_count += 1
    return row_count


def _iter_raw_rows(path: Path) -> Iterator[Sequence[Any]]:
    """Yield the header and then each row, without the normalization that the readers apply."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        from pyarrow import parquet

        with parquet.ParquetFile(path) as table:
            yield table.schema_arrow.names
            # pyarrow 18 raises an error for a file without row groups.
            for batch in table.iter_batches() if table.num_row_groups else ():
                yield from zip(*batch.to_pydict().values(), strict=True)
    elif suffix == ".xlsx":
        from openpyxl import load_workbook

        with closing(load_workbook(path, read_only=True)) as workbook:
            (sheet,) = workbook.worksheets  # an export has exactly one sheet
            sheet.reset_dimensions()  # the declared dimensions may exclude cells
            yield from sheet.values
    else:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from csv.reader(file, delimiter="\t" if suffix == ".tsv" else ",")


def _count_statements(path: Path, list_format: ListFormat) -> int | None:
    """Return the number of triples, or None if the N-Triples file is not an unedited export."""
    from pyoxigraph import RdfFormat, parse

    with path.open("rb") as file:
        if file.read(len(HEADER_PREFIXES[list_format])) != HEADER_PREFIXES[list_format].encode():
            return None
    triple_count = statement_count = 0
    for quad in parse(path=path, format=RdfFormat.N_TRIPLES):
        subject, predicate, value = (str(term) for term in quad.triple)
        if subject.startswith(f"<{STATEMENT_NAMESPACE}"):
            if predicate not in STATEMENT_PREDICATES.values():
                return None
            statement_count += predicate == STATEMENT_PREDICATES[list_format.score_column]
        elif predicate != f"<{RDFS_NAMESPACE}label>" or not value.startswith('"'):
            triple_count += 1
    return triple_count if triple_count == statement_count else None


def check_export_path(
    path: str | os.PathLike[str],
    overwrite: bool,
    max_rows: int | None,
    list_format: ListFormat = COMPLETION_FORMAT,
) -> int:
    """Check that a triple list can be written to `path`, before any expensive computation.

    Args:
        path: The output file.
        overwrite: Whether an earlier, unedited export may be replaced.
        max_rows: The maximum number of triples to be written, or None if it is unknown.
        list_format: The format of the list.

    Returns:
        The number of triples in the earlier export that would be replaced.
    """
    if _get_suffix(path) not in _WRITERS:
        raise CabKgcError(
            f"Cannot tell the format of the output {path}. End its name in {', '.join(_WRITERS)}."
        )
    check_excel_row_limit(path, max_rows or 0)
    check_output_file(path, overwrite)
    file = Path(path).expanduser()
    return check_unmodified_export(file, list_format) if file.exists() else 0


def export_triples(
    path: str | os.PathLike[str],
    rows: Iterable[Mapping[str, Any]],
    overwrite: bool,
    list_format: ListFormat = COMPLETION_FORMAT,
) -> int:
    """Stream `rows` to a file that is written atomically, and return the number of rows.

    Args:
        path: The output file, whose suffix selects the file format.
        rows: Mappings with `list_format.columns` as keys. Either all or none of them have
            `reasons`, a list of mappings with a `text`.
        overwrite: Whether an earlier, unedited export may be replaced.
        list_format: The format of the list.
    """
    check_export_path(path, overwrite, None, list_format)
    remaining_rows = iter(rows)
    first_row = next(remaining_rows, None)
    count = 0

    def iter_counted_rows() -> Iterator[Mapping[str, Any]]:
        nonlocal count
        for row in chain([first_row] if first_row else [], remaining_rows):
            count += 1
            check_excel_row_limit(path, count)
            yield row

    # Check again before replacing: a user may save verdicts in the earlier export meanwhile.
    with write_file_atomically(
        path, overwrite, partial(check_export_path, path, overwrite, None, list_format)
    ) as staged_path:
        _WRITERS[_get_suffix(path)](
            staged_path,
            list_format,
            bool(first_row and EXPLANATIONS_COLUMN in first_row),
            iter_counted_rows(),
        )
    return count


def _get_suffix(path: str | os.PathLike[str]) -> str:
    return Path(path).suffix.lower()
