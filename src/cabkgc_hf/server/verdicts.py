"""The CSV file of a review's verdicts, which `cabkgc add` reads and users may edit."""

import csv
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from io import StringIO
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from filelock import FileLock

from cabkgc_hf.data.list_format import (
    ID_AND_NAME_COLUMNS,
    QUEUE_COLUMN,
    VERDICT_COLUMN,
    escape_delimited_cell,
    unescape_cell,
)
from cabkgc_hf.data.readers.truth_values import partition_by_truth
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.atomic_write import check_output_file, write_file_atomically

ACCEPT, REJECT = "accept", "reject"
# A verdict that conflicts with the graph moves here from `VERDICT_COLUMN`, so `add` skips the row.
SUSPENDED = "suspended"
GRAPH_STATE = "graph_state"  # of the triple, when the verdict was last reconciled with the graph
REVISION = "revision"  # the id of the change that wrote the row
REQUIRED_COLUMNS = [*ID_AND_NAME_COLUMNS, QUEUE_COLUMN, VERDICT_COLUMN]
VERDICT_FILE_COLUMNS = [*REQUIRED_COLUMNS, SUSPENDED, GRAPH_STATE, REVISION]

Triple = tuple[str, str, str]
VerdictRow = dict[str, str]
VerdictRows = dict[Triple, VerdictRow]  # in the order of their verdicts
Verdicts = dict[Triple, str]


def get_row_triple(row: Mapping[str, Any]) -> Triple:
    """Return the (head, relation, tail) ids of `row`."""
    return row["head"], row["relation"], row["tail"]


class VerdictSnapshot(NamedTuple):
    """The contents of the verdict file at one point in time."""

    rows: VerdictRows
    verdicts: Verdicts  # those in effect: neither suspended nor invalid
    conflict_count: int
    warnings: list[str]  # one for each row with an invalid verdict


class VerdictFile:
    """The verdict file, which is the single source of truth.

    Each change rereads the file under a lock and replaces it atomically.
    """

    def __init__(self, path: Path, reconcile: Callable[[VerdictRows], VerdictRows]) -> None:
        """Open `path`. `reconcile` suspends the verdicts that conflict with the graph."""
        if path.suffix.lower() != ".csv":
            raise CabKgcError(f"The verdicts are written as CSV. End the name {path} in .csv.")
        check_output_file(path, overwrite=True)
        self.path, self._lock = path, FileLock(path.with_name(f".{path.name}.lock"))
        self._reconcile = reconcile
        self._cache: tuple[object, VerdictSnapshot] = None, VerdictSnapshot({}, {}, 0, [])
        if (rows := self.read().rows) and serialize_verdict_rows(rows) != path.read_bytes():
            with self.edit():  # saves the suspensions, since `add` reads the file itself
                pass

    @property
    def last_snapshot(self) -> VerdictSnapshot:
        """The result of the last `read`. It never raises, so error pages can use it."""
        return self._cache[1]

    def read(self) -> VerdictSnapshot:
        """Return the current contents, reloaded if the file's inode, mtime or size has changed."""
        file_stat = self.path.stat() if self.path.exists() else None
        file_version = file_stat and (file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size)
        if (cache := self._cache)[0] != file_version:  # another thread may replace it meanwhile
            cache = self._cache = file_version, self._load()
        return cache[1]

    @contextmanager
    def edit(self) -> Iterator[VerdictSnapshot]:
        """Yield the current contents, and save their `rows` unless the block raises."""
        with self._lock:
            yield (snapshot := self._load())
            with write_file_atomically(self.path, overwrite=True) as staged_path:
                staged_path.write_bytes(serialize_verdict_rows(self._reconcile(snapshot.rows)))
            self._cache = object(), self.last_snapshot

    def _load(self) -> VerdictSnapshot:
        rows: VerdictRows = {}
        warnings = []
        row_numbers: dict[Triple, int] = {}
        for row_number, row in self._parse_rows():
            triple = get_row_triple(row)
            cell = row[VERDICT_COLUMN].strip() or row[SUSPENDED].strip()
            verdict = _parse_verdict(cell) if cell else ""
            if verdict is None:
                verdict = cell
                warnings.append(
                    f"Row {row_number} of {self.path} has the verdict {cell[:100]!r}, "
                    "and is ignored. "
                    "Write accept or reject, or delete the row."
                )
            if triple in rows and rows[triple][VERDICT_COLUMN] != verdict:
                raise CabKgcError(
                    f"Rows {row_numbers[triple]} and {row_number} of {self.path} have different "
                    f"verdicts on ({', '.join(triple)}). Delete one of them."
                )
            rows[triple] = row | {VERDICT_COLUMN: verdict, SUSPENDED: ""}
            row_numbers[triple] = row_number
        rows = self._reconcile(rows)
        verdicts = {
            triple: row[VERDICT_COLUMN]
            for triple, row in rows.items()
            if row[VERDICT_COLUMN] in (ACCEPT, REJECT)
        }
        conflict_count = sum(bool(row[SUSPENDED]) for row in rows.values())
        return VerdictSnapshot(rows, verdicts, conflict_count, warnings)

    def _parse_rows(self) -> Iterator[tuple[int, VerdictRow]]:
        """Yield each row with its 1-based spreadsheet row number. User-added columns are kept."""
        try:
            text = self.path.read_bytes().decode("utf-8-sig")
        except FileNotFoundError:
            return
        except UnicodeDecodeError as error:
            row_number = error.object.count(b"\n", 0, error.start) + 1
            raise CabKgcError(
                f"Row {row_number} of {self.path} is not UTF-8. Save the file as CSV UTF-8."
            ) from error
        reader = csv.reader(StringIO(text, newline=""))
        try:
            lines = [
                (row_number, cells) for row_number, cells in enumerate(reader, 1) if any(cells)
            ]
        except csv.Error as error:
            raise CabKgcError(
                f"Cannot read row {reader.line_num} of {self.path}: {error}."
            ) from error
        header = lines[0][1] if lines else VERDICT_FILE_COLUMNS
        if missing_columns := [name for name in REQUIRED_COLUMNS if name not in header]:
            raise CabKgcError(
                f"{self.path} is not a file of verdicts as the explorer writes it: its header "
                f"lacks the comma-separated columns {', '.join(missing_columns)}. Restore them, "
                "or choose another file with --verdicts."
            )
        for row_number, cells in lines[1:]:
            cells_by_column = zip_longest(header, map(unescape_cell, cells), fillvalue="")
            row = dict.fromkeys(VERDICT_FILE_COLUMNS, "") | dict(cells_by_column)
            if len(cells) > len(header) or not all(cell.strip(" ") for cell in get_row_triple(row)):
                raise CabKgcError(
                    f"Row {row_number} of {self.path} needs a head, a relation, a tail and at most "
                    f"{len(header)} cells, but is {cells!r:.200}. Correct it or delete it."
                )
            yield row_number, row


@lru_cache
def _parse_verdict(cell: str) -> str | None:
    """Return `ACCEPT` or `REJECT` for any spelling that `cabkgc add` reads, otherwise None."""
    table = pa.table({"head": ["h"], "relation": ["r"], "tail": ["t"], VERDICT_COLUMN: [cell]})
    try:
        return REJECT if len(partition_by_truth(table, "").rejected_triples) else ACCEPT
    except CabKgcError:
        return None


def serialize_verdict_rows(rows: VerdictRows) -> bytes:
    """Serialize `rows`, including user-added columns, as UTF-8 CSV with a byte order mark."""
    header = list(dict.fromkeys(chain(VERDICT_FILE_COLUMNS, *rows.values())))
    lines = ([escape_delimited_cell(row.get(name, "")) for name in header] for row in rows.values())
    csv.writer(text := StringIO(), lineterminator="\n").writerows([header, *lines])
    return text.getvalue().encode("utf-8-sig")
