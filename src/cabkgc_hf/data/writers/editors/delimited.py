"""Edits of delimited text, which keep every byte outside the changed cells."""

import re
from functools import cache
from typing import Any

from cabkgc_hf.data.list_format import escape_delimited_cell, is_export_header, unescape_cell
from cabkgc_hf.data.provenance import MappedTable, TableLocation
from cabkgc_hf.data.readers.layouts import OPENKE_LAYOUT, SIF_LAYOUT
from cabkgc_hf.data.writers.editors.base import LineEditor, RowEdit, UnexpressibleError

_ID_ROLES = ("key", "reference", "head", "relation", "tail")


@cache
def _compile_field_pattern(separator: str, quote: str) -> re.Pattern[bytes]:
    """Return the pattern of a field as the reader splits it, with any spaces that precede it."""
    quoted = f"(?:{quote}[^{quote}]*+{quote})*+" if quote else ""
    return re.compile(f" *+{quoted}[^{re.escape(separator)}\r\n]*+".encode())


def _split_fields(content: bytes, start: int, location: TableLocation) -> list[bytes]:
    """Return the fields of the record at offset `start`, with their quotes and padding."""
    pattern, fields = _compile_field_pattern(location.separator, location.quote), []
    while match := pattern.match(content, start):
        fields.append(match[0])
        if not content.startswith(location.separator.encode(), match.end()):
            break
        start = match.end() + 1
    return fields


def _is_quoted(field: str, quote: str) -> bool:
    return bool(quote) and field.lstrip(" ").startswith(quote)


def _parse_field(field: str, quote: str) -> str:
    if _is_quoted(field, quote):
        field = field.strip()[1:-1].replace(2 * quote, quote)
    return field.strip()


def _needs_quotes(text: str, location: TableLocation) -> bool:
    return any(character in text for character in f"{location.separator}{location.quote}\r\n")


def _format_field(table: MappedTable, index: int, text: str, is_quoted: bool) -> str:
    """Return `text` as a field of the column `index`, in quotes if it needs them or `is_quoted`."""
    separator, quote = table.location.separator, table.location.quote
    if is_export_header(table.mapping.columns):
        text = escape_delimited_cell(text)
    if re.search("[\r\n]", text) and (
        not quote or list(table.mapping.columns.values())[index].role in _ID_ROLES
    ):
        raise UnexpressibleError("a cell of this file cannot hold a line break")
    if not (is_quoted or _needs_quotes(text, table.location) or (separator == " " and not text)):
        return text
    if not quote:
        raise UnexpressibleError(f"the file has no quoting, so no cell can hold {separator!r}")
    return quote + text.replace(quote, 2 * quote) + quote


class DelimitedEditor(LineEditor):
    """Edits CSV, TSV and the like. A new cell is quoted and padded like that of another row."""

    def find_record_end(self, table: MappedTable, start: int) -> int:
        self.blank_characters = table.location.separator.encode()
        fields = _split_fields(self.file.content, start, table.location)
        return start + sum(map(len, fields)) + len(fields) - 1

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        fields = self._split_record(table, self.read_record(table, row))
        cells = [_parse_field(field, table.location.quote) for field in fields]
        return list(map(unescape_cell, cells)) if is_export_header(table.mapping.columns) else cells

    def apply_edit(self, edit: RowEdit) -> None:
        super().apply_edit(edit)
        first_line = self.read_record(edit.table, 1)
        if edit.table.mapping.layout == OPENKE_LAYOUT.name and first_line.strip().isdigit():
            row_count = int(self.replacements.get(1) or first_line)
            self.replacements[1] = b"%d" % (row_count + (-1 if edit.action == "delete" else 1))

    def format_record(self, edit: RowEdit, record: bytes) -> bytes:
        table, quote = edit.table, edit.table.location.quote
        fields, cells = self._split_record(table, record), dict(edit.cells)
        if edit.action == "insert":
            cells = dict.fromkeys(range(len(fields))) | cells
        if table.mapping.layout == SIF_LAYOUT.name:  # a line ends with its last target
            cells = {index: value for index, value in cells.items() if value}
            fields = fields[: max(cells) + 1]
        has_optional_quotes = any(
            _is_quoted(field, quote)
            and not _needs_quotes(_parse_field(field, quote), table.location)
            for field in fields
        )
        is_padded = all(field.startswith(" ") for field in fields[1:])
        for index, value in cells.items():
            padding = " " * (len(fields[index]) - len(fields[index].lstrip(" "))) * is_padded
            is_quoted = has_optional_quotes and _is_quoted(fields[index], quote)
            fields[index] = padding + _format_field(table, index, value or "", is_quoted)
        return self.file.encode_text(table.location.separator.join(fields))

    @staticmethod
    def _split_record(table: MappedTable, record: bytes) -> list[str]:
        fields = [field.decode() for field in _split_fields(record, 0, table.location)]
        return fields + [""] * (len(table.mapping.columns) - len(fields))
