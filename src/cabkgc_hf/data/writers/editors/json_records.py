"""Edits of JSON Lines and of an array of records, which keep the text of the other records."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc

from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.file_access import InputFile
from cabkgc_hf.data.readers.json_files import read_json_document
from cabkgc_hf.data.readers.json_shapes import find_nested_triples_key, list_nested_tables
from cabkgc_hf.data.readers.layouts import RECORD_TYPES
from cabkgc_hf.data.readers.node_link import _EDGE_KEYS as EDGE_KEYS
from cabkgc_hf.data.readers.node_link import find_node_link
from cabkgc_hf.data.readers.records import _WRAPPER_KEYS as WRAPPER_KEYS
from cabkgc_hf.data.writers.editors.base import (
    LineEditor,
    RowEdit,
    Splice,
    TableEditor,
    TextFile,
    UnexpressibleError,
    convert_like,
    iter_spliced,
)
from cabkgc_hf.errors import CabKgcError

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[\s,:]*")
_RECORD_END = re.compile(rb"[\r\n]|\Z")
# Cytoscape wraps its edges in `elements`, and SPARQL its solutions in `results` and `bindings`.
_ARRAY_KEYS = ("elements", *EDGE_KEYS, "results", "bindings")
_ARRAY_OF_RECORDS = re.compile(r"\[\s*[\[{]")


class Member(NamedTuple):
    """An item of an array, whose `key` is None, or a member of an object."""

    key: str | None
    start: int
    stop: int


def iter_members(text: str, offset: int) -> Iterator[Member]:
    """Yield the span of each value in the JSON array or object that starts at `offset`."""

    def skip_punctuation(position: int) -> int:
        match = _PUNCTUATION.match(text, position)
        return match.end() if match else position

    is_object, position = text[offset] == "{", skip_punctuation(offset + 1)
    while text[position] not in "]}":
        key = None
        if is_object:
            key, position = _DECODER.raw_decode(text, position)
            position = skip_punctuation(position)
        stop = _DECODER.raw_decode(text, position)[1]
        yield Member(key, position, stop)
        position = skip_punctuation(stop)


def _find_owner(record: dict[str, Any], label: str) -> dict[str, Any]:
    """Return the object that has the key `label`: `record`, or a wrapper inside it."""
    wrappers = (record.get(key) for key in WRAPPER_KEYS)
    owners = [wrapper for wrapper in wrappers if isinstance(wrapper, dict) and label in wrapper]
    is_shadowed = label == "type" and str(record.get(label)) in RECORD_TYPES
    return owners[0] if owners and (label not in record or is_shadowed) else record


def _read_record_cells(table: MappedTable, text: str) -> list[Any]:
    record, labels = json.loads(text), list(table.mapping.columns)
    if isinstance(record, list):
        return record + [None] * (len(labels) - len(record))
    values = (_find_owner(record, label).get(label) for label in labels)
    return [
        value.get("id", value.get("value")) if isinstance(value, dict) else value
        for value in values
    ]


def _convert_value(value: Any, example: Any) -> Any:
    """Return `value` in the JSON type of `example`. APOC's ids and SPARQL's terms are objects."""
    if value is not None and isinstance(example, dict) and "id" not in example:
        return example | {"value": value}
    if value is not None and isinstance(example, dict):
        return {"id": _convert_value(value, example.get("id"))}
    if isinstance(value, str) and isinstance(example, bool):
        return value.casefold() in ("1", "true")
    return convert_like(value, example)


def _format_record(edit: RowEdit, text: str, example_text: str) -> str:
    """Return the record `text` as `edit` changes it.

    A blank cell takes its type from the record `example_text`.
    """
    record, labels = json.loads(text or "{}"), list(edit.table.mapping.columns)
    example = json.loads(example_text or "{}")
    examples = (
        _read_record_cells(edit.table, example_text or "{}")
        if isinstance(example, list)
        else [_find_owner(example, label).get(label) for label in labels]
    )
    if isinstance(record, list):
        cells = _read_record_cells(edit.table, text)
        record = [None] * len(cells) if edit.action == "insert" else cells.copy()
        for index, value in edit.cells.items():
            record[index] = _convert_value(
                value, examples[index] if cells[index] is None else cells[index]
            )
    else:
        is_binding = all(isinstance(term, dict) and "value" in term for term in record.values())
        owners = {labels[index]: _find_owner(record, labels[index]) for index in edit.cells}
        for index, value in edit.cells.items():
            owner = owners[label := labels[index]]
            owner[label] = _convert_value(
                value, examples[index] if owner.get(label) is None else owner[label]
            )
            if value is None and is_binding:  # SPARQL omits an unbound variable
                del owner[label]
        if edit.action == "insert":
            record = _select_members(record, owners)
    return _dump_like(record, text)


def _dump_like(value: Any, text: str) -> str:
    """Serialize `value` with the indentation, separators and escapes of the JSON `text`."""
    has_escapes = text.isascii() and "\\u" in text
    indents = re.findall(r"(\r?\n)([ \t]*)", text)
    if not indents:
        separators = (", ", ": ") if re.search(r'": |", ', text) else (",", ":")
        return json.dumps(value, ensure_ascii=has_escapes, separators=separators)
    (line_end, inner_indent), (_, outer_indent) = indents[0], indents[-1]
    text = json.dumps(value, ensure_ascii=has_escapes, indent=inner_indent[len(outer_indent) :])
    return text.replace("\n", line_end + outer_indent)


def _select_members(record: dict[str, Any], owners: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Keep the keys of `owners`, the wrappers that hold them, and a marker of the record's type."""
    selected = {}
    for key, value in record.items():
        if owners.get(key) is record or (key == "type" and str(value) in RECORD_TYPES):
            selected[key] = value
        elif any(value is owner for owner in owners.values()):
            selected[key] = _select_members(value, owners)
    return selected


def _find_example_row(edit: RowEdit) -> int:
    """Return a row in which the reference that `edit` sets is not blank, or else `edit.row`."""
    triples = edit.table.triples
    if edit.action != "update" or not edit.added or triples is None:
        return edit.row
    position = pc.index(triples["relation"], edit.added[0][1]).as_py()
    return edit.row if position < 0 else triples["row"][position].as_py()


class JsonLinesEditor(LineEditor):
    """Edits a file with a JSON object or array on each line."""

    def find_record_end(self, table: MappedTable, start: int) -> int:
        match = _RECORD_END.search(self.file.content, start)
        return match.start() if match else start

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        return _read_record_cells(table, self.read_record(table, row).decode())

    def format_record(self, edit: RowEdit, record: bytes) -> bytes:
        example = self.read_record(edit.table, _find_example_row(edit))
        return self.file.encode_text(_format_record(edit, record.decode(), example.decode()))


class JsonArrayEditor(TableEditor):
    """Edits a document that is an array of records, or that has one, such as a list of edges."""

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        super().__init__(source, output, encoding)
        self._file = TextFile(source, encoding)
        self._text = self._file.content.decode()
        self._arrays: dict[str, _JsonArray] = {}

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        return _read_record_cells(table, self._get_array(table).read_record(row))

    def apply_edit(self, edit: RowEdit) -> None:
        array = self._get_array(edit.table)
        if edit.action == "delete":
            array.replacements[edit.row] = None
            return
        original = array.replacements.get(edit.row) or array.read_record(edit.row)
        record = _format_record(edit, original, array.read_record(_find_example_row(edit)))
        self._file.encode_text(record)
        if edit.action == "update":
            array.replacements[edit.row] = record
        else:
            array.appended.append(record)

    def save(self) -> None:
        splices = [splice for array in self._arrays.values() for splice in array.iter_splices()]
        content = "".join(iter_spliced(self._text, splices)).encode()
        self._file.write_spliced(self.output, [Splice(0, len(self._file.content), content)])

    def _get_array(self, table: MappedTable) -> "_JsonArray":
        if (part := table.location.part) not in self._arrays:
            self._arrays[part] = self._open_array(part)
        return self._arrays[part]

    def _open_array(self, part: str) -> "_JsonArray":
        offset = len(self._text) - len(self._text.lstrip())
        return _JsonArray(self._text, self._find_array(offset, part))

    def _find_array(self, offset: int, part: str) -> int:
        """Return the offset of the array of records in the value at `offset`."""
        if self._text[offset] == "[":
            return offset
        starts = {member.key: member.start for member in iter_members(self._text, offset)}
        tables = (
            key for key, start in starts.items() if _ARRAY_OF_RECORDS.match(self._text, start)
        )
        key = next(
            key
            for key in chain([part] * bool(part), _ARRAY_KEYS, tables)
            if key in starts and self._text[starts[key]] in "[{"
        )
        return self._find_array(starts[key], part)


class JsonObjectEditor(TableEditor):
    """Edits a document of columns, or of adjacency lists: {head: [[relation, tail], ...]}."""

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        super().__init__(source, output, encoding)
        self._file = TextFile(source, encoding)
        self._document = json.loads(self._file.content)
        self._lists = _unwrap_object(self._document)
        first_cells = (cells[0] for cells in self._lists.values() if cells)
        self._is_adjacency = all(isinstance(cell, list) for cell in first_cells)
        self._rows: list[list[Any] | None] = (
            [[head, *edge] for head, edges in self._lists.items() for edge in edges]
            if self._is_adjacency
            else list(map(list, zip(*self._lists.values(), strict=True)))
        )
        self._original_rows = self._rows.copy()

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        return list(self._original_rows[row - 1] or ())

    def apply_edit(self, edit: RowEdit) -> None:
        examples = self.read_cells(edit.table, edit.row)
        cells = (
            list(self._rows[edit.row - 1] or examples)
            if edit.action != "insert"
            else [None] * len(examples)
        )
        for index, value in edit.cells.items():
            cells[index] = _convert_value(value, examples[index])
        self._file.encode_text(json.dumps(cells, ensure_ascii=False))
        if edit.action in ("delete", "update"):
            self._rows[edit.row - 1] = cells if edit.action == "update" else None
        else:
            self._rows.append(cells)

    def save(self) -> None:
        for cells in self._lists.values():
            cells.clear()
        for row in filter(None, self._rows):
            if self._is_adjacency:
                self._lists.setdefault(row[0], []).append(row[1:])
            else:
                for cells, cell in zip(self._lists.values(), row, strict=True):
                    cells.append(cell)
        text = self._file.content.decode().rstrip()
        content = _dump_like(self._document, text).encode()
        self._file.write_spliced(self.output, [Splice(0, len(text.encode()), content)])


class NestedTriplesEditor(JsonArrayEditor):
    """Edits records that each list triples, as in {"text": ..., "triples": [...]}.

    A new triple gets a record of its own, since no record's text states it.
    """

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        super().__init__(source, output, encoding)
        is_lines = read_json_document(InputFile(source, encoding)) is None
        self._array = _JsonLines(self._text, 0) if is_lines else self._open_array("")
        self._arrays[""] = self._array
        self._records = [
            json.loads(self._text[start:stop]) for _, start, stop in self._array.members
        ]
        self._key = find_nested_triples_key(self._records) or ""
        self._items = [  # each triple, with the one-based position of its record
            (position, item)
            for position, record in enumerate(self._records, 1)
            if isinstance(record.get(self._key), list)
            for item in record[self._key]
        ]

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        return _read_record_cells(table, json.dumps(self._items[row - 1][1]))

    def apply_edit(self, edit: RowEdit) -> None:
        position, item = self._items[edit.row - 1]
        record, text = self._records[position - 1], self._array.read_record(position)
        item_text = json.dumps(item)
        new_items = (
            []
            if edit.action == "delete"
            else [json.loads(_format_record(edit, item_text, item_text))]
        )
        self._file.encode_text(json.dumps(new_items, ensure_ascii=False))
        if edit.action in ("insert", "copy"):
            self._array.appended.append(_dump_like({self._key: new_items}, text))
            return
        record[self._key] = [
            kept
            for other in record[self._key]
            for kept in (new_items if other is item else [other])
        ]
        self._array.replacements[position] = _dump_like(record, text)


def select_json_editor(source: InputFile, is_flattened: bool) -> type[TableEditor]:
    """Return the editor of a JSON or JSON Lines file. `is_flattened` is as in `TableLocation`."""
    document = read_json_document(source)
    if isinstance(document, dict):
        if "bindings" in (document.get("results") or ()):
            return JsonArrayEditor
        if not (find_node_link(document) or list_nested_tables(document)):
            values = _unwrap_object(document).values()
            if all(isinstance(value, list) for value in values):
                return JsonObjectEditor
            if is_flattened or any(isinstance(value, dict) for value in values):
                raise CabKgcError(
                    f"Cannot edit {source}, since its facts are in nested objects and not in "
                    "arrays. Write another format, such as .jsonl or .csv."
                )
            return JsonLinesEditor  # a single record
    if is_flattened:
        return NestedTriplesEditor
    return JsonLinesEditor if document is None else JsonArrayEditor


def _unwrap_object(document: dict[str, Any]) -> dict[str, Any]:
    """Return the object that `document` wraps, such as LlamaIndex's `graph_dict`, or itself."""
    inner = next(iter(document.values()))
    return inner if len(document) == 1 and isinstance(inner, dict) else document


class _JsonArray:
    """The items of the array at `offset` in `text`, and the pending changes to them."""

    def __init__(self, text: str, offset: int) -> None:
        self._text, self._offset = text, offset
        self.replacements: dict[int, str | None] = {}  # by one-based position; None deletes it
        self.appended: list[str] = []

    @cached_property
    def members(self) -> list[Member]:
        """The span of each item."""
        return list(iter_members(self._text, self._offset))

    def read_record(self, row: int) -> str:
        """Return the original text of the item at the one-based position `row`, or "" for 0."""
        if row > len(self.members):
            raise UnexpressibleError("its record was not found")
        return self._text[slice(*self.members[row - 1][1:])] if row else ""

    def get_separator(self) -> str:
        """Return the text between two items."""
        if len(members := self.members) > 1:
            return self._text[members[0].stop : members[1].start]
        return "," + self._text[self._offset + 1 : members[0].start] if members else ", "

    def iter_splices(self) -> Iterator[Splice]:
        """Yield the changes to the text. Each item but the first owns the comma before it."""
        members = self.members
        first_kept = next(
            (
                row
                for row in range(1, len(members) + 1)
                if self.replacements.get(row, "") is not None
            ),
            None,
        )
        for row, record in self.replacements.items():
            _, start, stop = members[row - 1]
            if record is not None:
                yield Splice(start, stop, record)
            elif first_kept is None or row < first_kept:
                yield Splice(start, members[row].start if row < len(members) else stop)
            else:
                yield Splice(members[row - 2].stop, stop)
        if self.appended:
            end = members[-1].stop if members else self._offset + 1
            comma = self.get_separator()
            yield Splice(end, end, comma * (first_kept is not None) + comma.join(self.appended))


class _JsonLines(_JsonArray):
    """The records of JSON Lines. None may be deleted."""

    @cached_property
    def members(self) -> list[Member]:
        return [Member(None, *match.span()) for match in re.finditer(r"\S[^\r\n]*", self._text)]

    def get_separator(self) -> str:
        return "\r\n" if "\r\n" in self._text else "\n"
