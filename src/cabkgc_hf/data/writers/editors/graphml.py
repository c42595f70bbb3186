"""Edits of the edges of a GraphML file, which keep the rest of its text."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.file_access import InputFile
from cabkgc_hf.data.writers.editors.base import (
    RowEdit,
    Splice,
    TableEditor,
    TextFile,
    UnexpressibleError,
)
from cabkgc_hf.data.writers.graphml import ILLEGAL_XML_CHARACTER

_TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


@dataclass
class _Element:
    """A node or an edge: its range in the file, its XML attributes and its data by name."""

    tag: str
    start: int
    attributes: dict[str, str]
    stop: int = 0
    data: dict[str, str] = field(default_factory=dict)


class GraphMlEditor(TableEditor):
    """Deletes and appends `edge` elements, and appends a `node` for each new endpoint."""

    def __init__(self, source: Path, output: Path, encoding: str | None) -> None:
        super().__init__(source, output, encoding)
        with InputFile(source).open_bytes() as file:
            declared = _DECLARED_ENCODING.search(file.read(200))
        self._file = TextFile(source, encoding or (declared[1].decode() if declared else None))
        self._edges: list[_Element] = []
        self._node_ids: set[str] = set()
        self._key_ids: dict[str, str] = {}  # of edge data, by name
        self._splices: list[Splice] = []
        self._parse_elements()

    def read_cells(self, table: MappedTable, row: int) -> list[Any]:
        edge = self._edges[row - 1]
        values = {"key": edge.attributes.get("id")} | edge.data | edge.attributes
        return [values.get(label) for label in table.mapping.columns]

    def apply_edit(self, edit: RowEdit) -> None:
        edge, labels = self._edges[edit.row - 1], list(edit.table.mapping.columns)
        if edit.action == "delete":
            self._splices.append(Splice(edge.start - len(self._get_indent(edge)), edge.stop))
            return
        if edit.action != "insert":
            raise UnexpressibleError("an edge of GraphML can only be added or deleted")
        values = {labels[index]: value for index, value in edit.cells.items() if value}
        if any(map(ILLEGAL_XML_CHARACTER.search, values.values())):
            raise UnexpressibleError("XML cannot hold its control characters")
        if "key" in values and "key" not in self._key_ids:  # NetworkX writes it as the edge's id
            values["id"] = values.pop("key")
        is_attribute = {name: name in ("source", "target", *edge.attributes) for name in values}
        if missing := [
            name for name in values if not is_attribute[name] and name not in self._key_ids
        ]:
            raise UnexpressibleError(f"the file declares no key {missing[0]!r} for edges")
        prefix = edge.tag.removesuffix("edge")
        attributes = "".join(
            f" {name}={quoteattr(values[name])}" for name in values if is_attribute[name]
        )
        data = "".join(
            f"<{prefix}data key={quoteattr(self._key_ids[name])}>{escape(value)}</{prefix}data>"
            for name, value in values.items()
            if not is_attribute[name]
        )
        new_ids = [
            key
            for key in dict.fromkeys(map(values.get, ("source", "target")))
            if key and key not in self._node_ids
        ]
        elements = [f"<{prefix}node id={quoteattr(key)}/>" for key in new_ids]
        elements.append(f"<{edge.tag}{attributes}>{data}</{edge.tag}>")
        last_edge = self._edges[-1]
        indent = self._get_indent(last_edge)
        content = b"".join(indent + self._file.encode_text(element) for element in elements)
        self._splices.append(Splice(last_edge.stop, last_edge.stop, content))
        self._node_ids.update(new_ids)

    def save(self) -> None:
        self._file.write_spliced(self.output, self._splices)

    def _get_indent(self, element: _Element) -> bytes:
        """Return the white space before `element`, including the line end."""
        start = element.start
        while self._file.content[start - 1] in b" \t\r\n":
            start -= 1
        return self._file.content[start : element.start]

    def _parse_elements(self) -> None:
        parser, content = expat.ParserCreate("utf-8"), self._file.content
        stack: list[_Element] = []
        key_names: dict[str, str] = {}

        def start_element(tag: str, attributes: dict[str, str]) -> None:
            stack.append(_Element(tag, parser.CurrentByteIndex, attributes))
            local_name, element_id = tag.rpartition(":")[2], attributes.get("id", "")
            if local_name == "node":
                self._node_ids.add(element_id)
            elif local_name == "key" and attributes.get("for", "all") in ("edge", "all"):
                key_names[element_id] = attributes.get("attr.name") or element_id
                self._key_ids[key_names[element_id]] = element_id

        def add_text(text: str) -> None:
            if name := key_names.get(stack[-1].attributes.get("key", "")):
                stack[-2].data[name] = stack[-2].data.get(name, "") + text

        def end_element(tag: str) -> None:
            element = stack.pop()
            if tag.rpartition(":")[2] == "edge":
                start_tag = _TAG.match(content, element.start)
                is_empty = start_tag and start_tag[0].endswith(b"/>")
                element.stop = (
                    start_tag.end()
                    if start_tag and is_empty
                    else content.index(b">", parser.CurrentByteIndex) + 1
                )
                self._edges.append(element)

        parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
        parser.CharacterDataHandler = add_text
        parser.Parse(content, True)
