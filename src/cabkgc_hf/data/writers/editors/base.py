"""The interface of the table editors, and byte-preserving edits of text files."""

import codecs
import gzip
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.file_access import InputFile
from cabkgc_hf.data.writers.graph_tables import Triple

# By column index: a text, None for a blank cell, or a value that `read_cells` returned.
Cells = Mapping[int, Any]
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")  # exact in a float, and so in Excel
_LINE_END = re.compile(rb"\r\n?|\n")
_UTF16_CODECS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class UnexpressibleError(Exception):
    """The file cannot hold an edit. The message is the cause."""


@dataclass
class RowEdit:
    """A change to one row of a table.

    Attributes:
        table: The table.
        action: "insert" appends a row with only `cells`, and "copy" a copy of `row` with `cells`.
        row: The row number. For a new row, that of the row whose style it takes, or 0 for none.
        cells: The cells to set.
        added: The triples that the edit adds.
        removed: The triples that the edit removes.
    """

    table: MappedTable
    action: Literal["delete", "update", "insert", "copy"]
    row: int
    cells: Cells = field(default_factory=dict)
    added: list[Triple] = field(default_factory=list)
    removed: list[Triple] = field(default_factory=list)


class TableEditor(ABC):
    """Edits a copy of one file, which may hold several tables. Row numbers are those of `source`.

    Args:
        source: The file to read, which is never modified.
        output: The file to write.
        encoding: The encoding of `source`, or None to detect it.

    Attributes:
        notes: Messages about what the copy lacks, which `save` may add to.
    """

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        self.source, self.output, self.encoding = source, output, encoding
        self.notes: list[str] = []

    @abstractmethod
    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        """Return the original value of each column in a row."""

    @abstractmethod
    def apply_edit(self, edit: RowEdit) -> None:
        """Apply `edit` entirely, or raise `UnexpressibleError` and change nothing."""

    @abstractmethod
    def save(self) -> None:
        """Write `output`."""

    def close(self) -> None:  # noqa: B027 (most editors hold no resource)
        """Release the open files."""


def convert_like(value: Any, example: Any) -> Any:
    """Convert a text to an integer if `example`, a cell of its column, is a number."""
    is_number = isinstance(example, int | float) and not isinstance(example, bool)
    if is_number and isinstance(value, str) and _CANONICAL_INTEGER.fullmatch(value):
        return int(value)
    return value


def read_bytes(path: Path) -> bytes:
    """Return the contents of a file, decompressed if it is gzipped."""
    with InputFile(path).open_bytes() as file:
        return file.read()


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing, compressed if its name ends in .gz."""
    with path.open("wb") as file:
        if not path.name.lower().endswith(".gz"):
            yield file
            return
        with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as compressed:
            yield compressed  # type: ignore[misc]


class Splice(NamedTuple):
    """The replacement of the range from `start` to `stop` by `content`."""

    start: int
    stop: int
    content: Any = b""


def iter_spliced(content: Any, splices: Iterable[Splice]) -> Iterator[Any]:
    """Yield the pieces of `content` with `splices` applied. Equal ranges keep their order."""
    position = 0
    for start, stop, replacement in sorted(splices, key=lambda splice: splice[:2]):
        yield content[position:start]
        if replacement:
            yield replacement
        position = max(position, stop)
    yield content[position:]


class TextFile:
    """A text file as UTF-8 bytes, which is written back in its own encoding.

    Attributes:
        content: The text in UTF-8, with the original line ends and without a byte order mark.
        line_end: The first line end of the file.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        source = InputFile(path, encoding)
        with source.open_text(has_lines=False) as file:
            content = file.buffer.read()
        self._codec = codecs.lookup(source.encoding or "utf-8").name.removesuffix("-sig")
        if self._codec == "utf-16":  # which would write the machine's byte order
            self._codec = _UTF16_CODECS.get(content[:2], "utf-16-le")
        if self._codec != "utf-8":
            content = content.decode(self._codec).encode()
        self._byte_order_mark = codecs.BOM_UTF8 * content.startswith(codecs.BOM_UTF8)
        self.content = content[len(self._byte_order_mark) :]
        self.line_end = match[0] if (match := _LINE_END.search(self.content)) else b"\n"

    @cached_property
    def line_starts(self) -> np.ndarray:
        """The offset of each line, in the sense of universal newlines."""
        codes = np.frombuffer(self.content, np.uint8)
        is_end = codes == ord("\n")
        if b"\r" in self.content:
            returns = np.flatnonzero(codes[:-1] == ord("\r"))
            is_end[returns] = ~is_end[returns + 1]
        return np.concatenate([[0], np.flatnonzero(is_end) + 1])

    def skip_line_end(self, offset: int) -> int:
        """Return the offset after the line end at `offset`, or `offset` if there is none."""
        return match.end() if (match := _LINE_END.match(self.content, offset)) else offset

    def encode_text(self, text: str) -> bytes:
        """Return `text` as UTF-8, or raise `UnexpressibleError` if the file cannot encode it."""
        try:
            text.encode(self._codec)
        except UnicodeError as error:
            raise UnexpressibleError(f"the encoding {self._codec} has no {text!r:.60}") from error
        return text.encode()

    def build_append_splice(self, lines: list[bytes], blank_characters: bytes = b"") -> Splice:
        """Return the splice that puts `lines` after the last line that is not blank."""
        blank_characters += b" \r\n"
        end = len(self.content)
        while end and self.content[end - 1] in blank_characters:
            end -= 1
        line_end = _LINE_END.search(self.content, end)
        end = line_end.end() if line_end else len(self.content)
        return Splice(end, end, b"".join(line + self.line_end for line in lines))

    def write_spliced(self, path: Path, splices: Iterable[Splice]) -> None:
        """Write the file with `splices` applied."""
        with open_output(path) as file:
            pieces = [self._byte_order_mark, *iter_spliced(memoryview(self.content), splices)]
            if self._codec != "utf-8":
                pieces = [b"".join(pieces).decode().encode(self._codec)]
            file.writelines(pieces)


class LineEditor(TableEditor):
    """The base of the editors of files whose rows are numbered by the line on which they start."""

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        super().__init__(source, output, encoding)
        self.file = TextFile(source, encoding)
        self.blank_characters = b"\t"  # of a line that holds no record
        self.replacements: dict[int, bytes | None] = {}  # by row; None deletes it
        self._appended: list[bytes] = []
        self._spans: dict[int, tuple[int, int]] = {}

    @abstractmethod
    def find_record_end(self, table: MappedTable, start: int) -> int:
        """Return the offset of the line end of the record that starts at offset `start`."""

    @abstractmethod
    def format_record(self, edit: RowEdit, record: bytes) -> bytes:
        """Return `record`, the text of the row `edit.row`, as `edit` changes it."""

    def read_record(self, table: MappedTable, row: int) -> bytes:
        """Return the original text of a row, without its line end."""
        if not row:
            return b""
        start = int(self.file.line_starts[row - 1])
        self._spans[row] = start, stop = start, self.find_record_end(table, start)
        return self.file.content[start:stop]

    def apply_edit(self, edit: RowEdit) -> None:
        original = self.read_record(edit.table, edit.row)
        if edit.action == "delete":
            self.replacements[edit.row] = None
            return
        record = self.format_record(edit, self.replacements.get(edit.row) or original)
        if edit.action == "update":
            self.replacements[edit.row] = record
        else:
            self._appended.append(record)

    def save(self) -> None:
        splices = []
        for row, record in self.replacements.items():
            start, stop = self._spans[row]
            splices.append(
                Splice(start, stop, record)
                if record
                else Splice(start, self.file.skip_line_end(stop))
            )
        if self._appended:
            start, stop, lines = self.file.build_append_splice(
                self._appended, self.blank_characters
            )
            if not self.file.content.endswith((b"\n", b"\r"), 0, stop):  # keep it unterminated
                is_last_deleted = any(
                    splice.stop == stop and not splice.content for splice in splices
                )
                lines = self.file.line_end * (not is_last_deleted) + lines.removesuffix(
                    self.file.line_end
                )
            splices.append(Splice(start, stop, lines))
        self.file.write_spliced(self.output, splices)
