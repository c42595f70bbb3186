"""Edits of Turtle, TriG, N-Triples and N-Quads, which keep comments, prefixes and layout.

The RDF parser gives no positions, so a tokenizer finds the statements. The reader has already
validated the syntax.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin

from cabkgc_hf.data.iris import (
    OWL_NAMESPACE,
    RDF_NAMESPACE,
    RDFS_NAMESPACE,
    decode_iri_to_id,
    get_local_name,
)
from cabkgc_hf.data.readers.file_access import normalize_filename
from cabkgc_hf.data.writers.editors.base import Splice, TextFile, UnexpressibleError
from cabkgc_hf.data.writers.graph_as_rdf import escape_literal, format_term
from cabkgc_hf.data.writers.graph_tables import ExportReport, GraphChanges, Triple
from cabkgc_hf.data.writers.prefixes import IriEncoder

RDF_TYPE, SUBCLASS_OF = f"{RDF_NAMESPACE}type", f"{RDFS_NAMESPACE}subClassOf"
RESTRICTION, ON_PROPERTY, SOME_VALUES_FROM = (
    OWL_NAMESPACE + name for name in ("Restriction", "onProperty", "someValuesFrom")
)
UNSTATED_CAUSE = "the file implies it, or states it inside a blank node"
_WORD_CHARACTER = rb"""(?:[^\s<>"'\#;,.()\[\]{}\\]|\\.)"""
_TOKEN = re.compile(
    rb"\#[^\r\n]*|<<\(?|\)?>>|\{\||\|\}|<[^>]*>"
    rb'''|"""(?:[^"\\]|\\.|"(?!""))*+"""|"(?:[^"\\]|\\.)*+"'''
    rb"""|'''(?:[^'\\]|\\.|'(?!''))*+'''|'(?:[^'\\]|\\.)*+'"""
    rb"|\.\d+|%b++(?:\.++%b++)*+|\S" % (_WORD_CHARACTER, _WORD_CHARACTER),
    re.DOTALL,
)
_DEPTH_CHANGES = dict.fromkeys((b"[", b"(", b"<<", b"<<(", b"{|"), 1) | dict.fromkeys(
    (b"]", b")", b">>", b")>>", b"|}"), -1
)
_TERMINATORS = (b".", b"{", b"}")
_DIRECTIVE_LENGTHS = {b"prefix": 3, b"base": 2, b"version": 2}  # in tokens, without a final dot
_ESCAPE = re.compile(r"\\(?:u(\w{4})|U(\w{8})|(.))")
_LINE_REST = re.compile(rb"[ \t]*(?:\r\n?|\n)?")
_WHITE_SPACE = re.compile(rb"\s*")
Token = re.Match[bytes]


class _Item(NamedTuple):
    """The tokens of an object or of a predicate with its objects, and the separator after them."""

    tokens: list[Token]
    separator: Token | None


def edit_turtle(
    source: Path, output: Path, encoding: str | None, changes: GraphChanges, report: ExportReport
) -> None:
    """Write `source` to `output` without the removed statements, and append the added ones."""
    file = TextFile(source, encoding)
    document = _Document(file.content, changes, normalize_filename(source).suffix in (".nt", ".nq"))
    splices = list(document.iter_removals())
    unstated = (triple for triple in changes.removed if triple not in document.removed_triples)
    report.add_unexpressed(unstated, "remove", UNSTATED_CAUSE)
    lines, unnamed = [], set(changes.new_entities)
    for triple in changes.added:
        try:
            statements = [document.format_triple(triple)]
            for entity in dict.fromkeys(triple[::2]):
                name = changes.entity_names[entity]
                if entity in unnamed and name not in (entity, get_local_name(entity)):
                    subject = document.format_id(entity)
                    statements.append(f'{subject} <{RDFS_NAMESPACE}label> "{escape_literal(name)}"')
            lines += [file.encode_text(f"{statement} .") for statement in statements]
            unnamed.difference_update(triple[::2])
        except UnexpressibleError as error:
            report.add_unexpressed([triple], "add", str(error))
    if lines:
        lines = [b""] * (not file.content.endswith((b"\n", b"\r"))) + lines
        end = len(file.content)
        splices.append(Splice(end, end, b"".join(line + file.line_end for line in lines)))
    file.write_spliced(output, splices)


class _Document:
    """A single pass over the statements, which tracks the prefixes and how ids are spelled."""

    def __init__(self, content: bytes, changes: GraphChanges, is_line_based: bool) -> None:
        self._content, self._is_line_based = content, is_line_based
        self._removed = set(changes.removed)
        self._removed_heads = {triple[0] for triple in changes.removed}
        self._prefixes: dict[str, str] = {}
        self._base = ""
        self._ids: dict[bytes, str] = {}  # by token, since the last directive
        self._restricted_relations: set[str] = set()
        self._predicates: set[str] = set()
        self._encoder = IriEncoder({}, has_iri_ids=True)
        self._spellings: dict[str, bytes] | None = None
        self.removed_triples: set[Triple] = set()

    def iter_removals(self) -> Iterator[Splice]:
        """Yield the splices that delete the removed triples. Call this before `format_triple`."""
        for tokens, terminator in self._iter_statements():
            subject = self._resolve_token(tokens[0][0])
            if subject in self._removed_heads:
                yield from self._iter_statement_splices(subject, tokens, terminator)

    def format_id(self, identifier: str) -> str:
        """Return the term of an id, as the document spells it or else as a full IRI."""
        if self._spellings is None:
            self._spellings = {key: token for token, key in self._ids.items() if token != b"a"}
        if identifier in self._spellings:
            return self._spellings[identifier].decode()
        if identifier.startswith("_:"):
            raise UnexpressibleError("its blank node has no label in the file")
        return format_term(identifier, self._encoder)

    def format_triple(self, triple: Triple) -> str:
        """Return a statement. A relation that the file uses only in restrictions gets one more."""
        head, relation, tail = map(self.format_id, triple)
        if self._is_line_based or triple[1] not in self._restricted_relations - self._predicates:
            return f"{head} {relation} {tail}"
        subclass_of, restriction, on_property, some_values_from = map(
            self.format_id, (SUBCLASS_OF, RESTRICTION, ON_PROPERTY, SOME_VALUES_FROM)
        )
        properties = f"a {restriction} ; {on_property} {relation} ; {some_values_from} {tail}"
        return f"{head} {subclass_of} [ {properties} ]"

    def _iter_statements(self) -> Iterator[tuple[list[Token], Token]]:
        """Yield the tokens of each statement, without comments, and the token that ends it."""
        tokens: list[Token] = []
        depth, directive_length, previous_id = 0, 0, ""
        for token in _TOKEN.finditer(self._content):
            text = token[0]
            if text[:1] == b"#":
                continue
            if not depth and text in _TERMINATORS:
                if len(tokens) > 2:
                    yield tokens, token
                tokens = []
                continue
            if not tokens:
                directive_length = _DIRECTIVE_LENGTHS.get(text.removeprefix(b"@").lower(), 0)
            tokens.append(token)
            if directive_length:
                if len(tokens) == directive_length:
                    self._apply_directive([item[0] for item in tokens])
                    tokens = []
                continue
            depth += _DEPTH_CHANGES.get(text, 0)
            identifier = self._ids.get(text) or self._resolve_token(text)
            if previous_id == ON_PROPERTY:
                self._restricted_relations.add(identifier)
            elif len(tokens) == 2 or (len(tokens) > 2 and tokens[-2][0] == b";"):
                self._predicates.add(identifier)
            previous_id = identifier

    def _apply_directive(self, texts: list[bytes]) -> None:
        name = texts[0].removeprefix(b"@").lower()
        if name == b"prefix":
            self._prefixes[texts[1].decode().removesuffix(":")] = self._resolve_iri(texts[2])
        elif name == b"base":
            self._base = self._resolve_iri(texts[1])
        self._ids.clear()

    def _resolve_iri(self, text: bytes) -> str:
        iri = _unescape_text(text[1:-1].decode())
        if not self._base or re.match(r"[A-Za-z][\w+.-]*:", iri):
            return iri
        return urljoin(self._base, iri) + "#" * iri.endswith("#")  # urljoin drops an empty fragment

    def _resolve_token(self, text: bytes) -> str:
        """Return the id of an IRI, a prefixed name or a labeled blank node, and otherwise ""."""
        if text[:1] in b"\"'" or text in _DEPTH_CHANGES:
            return ""
        prefix, colon, local_name = text.decode().partition(":")
        if text[:1] == b"<":
            iri = self._resolve_iri(text)
        elif colon and prefix in self._prefixes:
            iri = self._prefixes[prefix] + _unescape_text(local_name)
        elif text == b"a" or prefix == "_":
            iri = RDF_TYPE if text == b"a" else text.decode()
        else:
            return ""
        self._ids[text] = decode_iri_to_id(iri)
        return self._ids[text]

    def _iter_statement_splices(
        self, subject: str, tokens: list[Token], terminator: Token
    ) -> Iterator[Splice]:
        groups = [group for group in _split_items(tokens[1:], b";") if group.tokens]
        splices, is_group_removed = list[Splice](), []
        for group in groups:
            predicate = self._resolve_token(group.tokens[0][0])
            objects = _split_items(group.tokens[1:], b",")
            triples = [self._read_triple(subject, predicate, item.tokens) for item in objects]
            is_removed = [triple in self._removed for triple in triples]
            self.removed_triples.update(self._removed.intersection(triples))
            is_group_removed.append(all(is_removed))
            if not all(is_removed):
                splices += self._iter_item_splices(objects, is_removed)
        if not all(is_group_removed):
            yield from (*splices, *self._iter_item_splices(groups, is_group_removed))
            return
        start, stop = tokens[0].start(), (terminator if terminator[0] == b"." else tokens[-1]).end()
        line_start = start
        while self._content[line_start - 1 : line_start] in (b" ", b"\t"):
            line_start -= 1
        rest = _LINE_REST.match(self._content, stop)
        if (
            rest
            and rest[0].endswith((b"\n", b"\r"))
            and self._content[line_start - 1 : line_start] in b"\r\n"
        ):
            start, stop = line_start, rest.end()
        yield Splice(start, stop)

    def _read_triple(self, subject: str, predicate: str, tokens: list[Token]) -> Triple:
        """Return the triple of one object, which may be an existential restriction."""
        ids = [self._resolve_token(token[0]) for token in tokens]
        if predicate == SUBCLASS_OF and tokens[0][0] == b"[":
            items = (item.tokens for item in _split_items(tokens[1:-1], b";"))
            values = {
                self._resolve_token(item[0][0]): self._resolve_token(item[1][0])
                for item in items
                if len(item) == 2
            }
            return subject, values.get(ON_PROPERTY, ""), values.get(SOME_VALUES_FROM, "")
        return subject, predicate, ids[0]

    def _iter_item_splices(self, items: list[_Item], is_removed: list[bool]) -> Iterator[Splice]:
        """Delete some items of a list, each with one separator. Comments between items stay."""
        last_kept = max(index for index, removed in enumerate(is_removed) if not removed)
        for index, (tokens, separator) in enumerate(items):
            if is_removed[index] and index < last_kept and separator:
                space = _WHITE_SPACE.match(self._content, separator.end())
                yield Splice(tokens[0].start(), (space or separator).end())
            elif is_removed[index] and (previous := items[index - 1].separator):
                start = items[index - 1].tokens[-1].end()
                if b"#" in self._content[start : tokens[0].start()]:
                    yield Splice(*previous.span())
                    start = tokens[0].start()
                yield Splice(start, tokens[-1].end())


def _split_items(tokens: Iterable[Token], separator: bytes) -> list[_Item]:
    """Split `tokens` at each `separator` that is outside brackets."""
    items, current, depth = [], list[Token](), 0
    for token in tokens:
        depth += _DEPTH_CHANGES.get(token[0], 0)
        if not depth and token[0] == separator:
            items.append(_Item(current, token))
            current = []
        else:
            current.append(token)
    return [*items, _Item(current, None)]


def _unescape_text(text: str) -> str:
    return _ESCAPE.sub(lambda match: match[3] or chr(int(match[1] or match[2], 16)), text)
