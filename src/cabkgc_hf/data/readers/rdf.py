"""Read RDF and OWL: resources give triples, labels give names, and other literals attributes.

OWL encodes a restriction such as "every cat eats some mouse" with blank nodes. It is unfolded to
the triple (cat, eats, mouse).
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from io import BufferedReader, BytesIO
from itertools import chain, combinations, islice
from typing import Any, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import DATE, NUMBER, type_attribute_rows
from cabkgc_hf.data.iris import (
    CABKGC_NAMESPACE,
    OWL_NAMESPACE,
    RDF_NAMESPACE,
    RDFS_NAMESPACE,
    STATEMENT_NAMESPACE,
    decode_iri_to_id,
    get_language_rank,
    get_local_name,
)
from cabkgc_hf.data.readers.file_access import DecodedSizeLimit, InputFile, normalize_filename
from cabkgc_hf.data.readers.nesting import (
    check_json_depth,
    check_json_ld_contexts,
    check_triple_term_depth,
    check_xml_depth,
)
from cabkgc_hf.data.readers.table_schemas import Labels, ParsedContents
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA, to_triple_table
from cabkgc_hf.data.readers.xml_files import read_root_element_name, read_xml
from cabkgc_hf.errors import CabKgcError, get_first_line

_RDF_TYPE, _RDFS_SUBCLASS_OF = f"{RDF_NAMESPACE}type", f"{RDFS_NAMESPACE}subClassOf"
# By predicate, the relation that a class or individual has to each conjunct of an intersection.
_CONJUNCT_RELATIONS = {
    _RDFS_SUBCLASS_OF: _RDFS_SUBCLASS_OF,
    f"{OWL_NAMESPACE}equivalentClass": _RDFS_SUBCLASS_OF,
    _RDF_TYPE: _RDF_TYPE,
}
_LIST_PREDICATES = (f"{RDF_NAMESPACE}first", f"{RDF_NAMESPACE}rest")
_HAS_VALUE = f"{OWL_NAMESPACE}hasValue"  # its object is an individual
# allValuesFrom is excluded: it also holds if no such triple exists.
_FILLER_PREDICATES = (f"{OWL_NAMESPACE}someValuesFrom", _HAS_VALUE)
MIN_CARDINALITY_PREDICATES = (
    f"{OWL_NAMESPACE}minQualifiedCardinality",
    f"{OWL_NAMESPACE}qualifiedCardinality",
)

_BlankNodeStatements = dict[str, dict[str, list[str]]]  # blank node -> predicate -> objects


# The predicates of names and of descriptions, each in priority order.
LABEL_PREDICATES = (
    f"{RDFS_NAMESPACE}label",
    "http://www.w3.org/2004/02/skos/core#prefLabel",
    "http://schema.org/name",
    "https://schema.org/name",
    "http://xmlns.com/foaf/0.1/name",
    "http://purl.org/dc/terms/title",
    "http://purl.org/dc/elements/1.1/title",
)
DESCRIPTION_PREDICATES = (
    f"{RDFS_NAMESPACE}comment",
    "http://www.w3.org/2004/02/skos/core#definition",
    "http://purl.obolibrary.org/obo/IAO_0000115",  # the OBO Foundry's "definition"
    "http://schema.org/description",
    "https://schema.org/description",
    "http://purl.org/dc/terms/description",
    "http://purl.org/dc/elements/1.1/description",
)
_TEXT_RANKS = {
    predicate: rank for rank, predicate in enumerate((*LABEL_PREDICATES, *DESCRIPTION_PREDICATES))
}
_SKOS_NAMESPACE = "http://www.w3.org/2004/02/skos/core#"
_SKOS_XL_NAMESPACE = "http://www.w3.org/2008/05/skos-xl#"
_LITERAL_FORM = f"{_SKOS_XL_NAMESPACE}literalForm"
# A link to a SKOS-XL label, followed by the label's literal form, implies the SKOS property.
_SKOS_PROPERTY_BY_LINK = {
    _SKOS_XL_NAMESPACE + name: _SKOS_NAMESPACE + name
    for name in ("prefLabel", "altLabel", "hiddenLabel")
}
_XSD_NAMESPACE = "http://www.w3.org/2001/XMLSchema#"
_FLOAT_DATATYPES = frozenset(_XSD_NAMESPACE + name for name in ("double", "float"))
_VALUE_TYPE_BY_DATATYPE = {
    _XSD_NAMESPACE + name: value_type
    for value_type, names in (
        (NUMBER, ("decimal", "integer", "long", "int", "nonNegativeInteger", "double", "float")),
        (DATE, ("date", "dateTime", "dateTimeStamp", "gYear", "gYearMonth")),
    )
    for name in names
}
_BATCH_STATEMENTS = 3_000
_CHUNK_CHARACTERS = 1 << 16
_GENERATED_BLANK_LABEL = re.compile("[0-9a-f]{20,32}")  # the label that the parser generates for []
# The base of relative IRIs. It is stripped after parsing, so ids do not depend on the file's path.
_RELATIVE_SCHEME = "cabkgc-relative:"
_BASE_IRI = f"{_RELATIVE_SCHEME}/here/"
# Id -> (language rank, predicate rank, language, text) of its preferred text.
_RankedTexts = dict[str, tuple[int, int, str, str]]


class UnfoldedRestrictions(NamedTuple):
    """The result of `unfold_restrictions`.

    Attributes:
        triples: The triples, without OWL's blank nodes.
        blank_node_count: The number of blank nodes that were removed.
        class_ids: The classes that are heads or tails of triples derived from restrictions.
    """

    triples: pa.Table
    blank_node_count: int
    class_ids: set[str]


def unfold_restrictions(
    triples: pa.Table, existential_restrictions: set[str]
) -> UnfoldedRestrictions:
    """Replace each OWL restriction with the triple that it implies.

    Args:
        triples: Head, relation and tail, with blank nodes prefixed by "_:".
        existential_restrictions: The restrictions with a count above zero for one of
            `MIN_CARDINALITY_PREDICATES`.
    """
    blank_triples = triples.filter(pc.starts_with(triples["head"], "_:"))
    is_owl = pc.or_(
        *(
            pc.starts_with(blank_triples[column_name], OWL_NAMESPACE)
            for column_name in ("relation", "tail")
        )
    )
    owl_objects = triples.filter(pc.starts_with(triples["relation"], OWL_NAMESPACE))["tail"]
    if not pc.any(is_owl).as_py() and not pc.any(pc.starts_with(owl_objects, "_:")).as_py():
        return UnfoldedRestrictions(triples, 0, set())
    statements: _BlankNodeStatements = defaultdict(lambda: defaultdict(list))
    for head, relation, tail in zip(*blank_triples.to_pydict().values(), strict=True):
        statements[head][relation].append(tail)
    owl_blank_nodes = set(blank_triples["head"].filter(is_owl).to_pylist())
    for list_head in set(owl_objects.to_pylist()):
        owl_blank_nodes.update(_read_rdf_list(list_head, statements))
    nodes = pa.array(sorted(owl_blank_nodes), pa.string())
    is_owl_head, is_owl_tail = (
        pc.is_in(triples[column_name], nodes) for column_name in ("head", "tail")
    )
    unfolded, class_ids = [], set()
    for head, predicate, expression in zip(
        *triples.filter(pc.and_not(is_owl_tail, is_owl_head)).to_pydict().values(), strict=True
    ):
        if conjunct_relation := _CONJUNCT_RELATIONS.get(predicate):
            for relation, tail, filler in _iter_implied_links(
                expression, conjunct_relation, statements, existential_restrictions
            ):
                unfolded.append((head, relation, tail))
                if filler and predicate != _RDF_TYPE:
                    class_ids.add(head)
                if filler and filler != _HAS_VALUE:
                    class_ids.add(tail)
    unfolded += _list_disjoint_pairs(triples, statements)
    regular_triples = triples.filter(pc.invert(pc.or_(is_owl_head, is_owl_tail)))
    return UnfoldedRestrictions(
        pa.concat_tables([regular_triples, to_triple_table(unfolded)]),
        len(owl_blank_nodes),
        class_ids,
    )


def _list_disjoint_pairs(
    triples: pa.Table, statements: _BlankNodeStatements
) -> list[tuple[str, str, str]]:
    """Expand AllDisjointClasses and disjointUnionOf lists to pairwise disjointWith triples."""
    unions = triples.filter(pc.field("relation") == f"{OWL_NAMESPACE}disjointUnionOf")
    lists = unions["tail"].to_pylist()
    for properties in statements.values():
        if f"{OWL_NAMESPACE}AllDisjointClasses" in properties.get(_RDF_TYPE, ()):
            lists += properties.get(f"{OWL_NAMESPACE}members", ())
    pairs = []
    for list_head in lists:
        members = [
            item for items in _read_rdf_list(list_head, statements).values() for item in items
        ]
        named = [item for item in members if not item.startswith("_:")]
        pairs += [
            (first_class, f"{OWL_NAMESPACE}disjointWith", second_class)
            for first_class, second_class in combinations(named, 2)
        ]
    return pairs


def _read_rdf_list(node: str, statements: _BlankNodeStatements) -> dict[str, list[str]]:
    """Map each blank node of the RDF list that starts at `node` to its item."""
    first, rest = _LIST_PREDICATES
    cells: dict[str, list[str]] = {}
    while node in statements and node not in cells and statements[node][first]:
        cells[node] = statements[node][first]
        node = next(iter(statements[node][rest]), "")
    return cells


def _iter_implied_links(
    expression: str,
    conjunct_relation: str,
    statements: _BlankNodeStatements,
    existential_restrictions: set[str],
) -> Iterator[tuple[str, str, str]]:
    """Yield (relation, tail, filler) for each triple that the class `expression` implies.

    `filler` is the predicate by which a restriction gives the tail, or "" for a named conjunct.
    """
    stack, seen = [expression], {expression}
    while stack:
        node = stack.pop()
        if not node.startswith("_:"):
            yield conjunct_relation, node, ""
            continue
        properties = statements[node]
        fillers = (
            (*_FILLER_PREDICATES, f"{OWL_NAMESPACE}onClass")
            if node in existential_restrictions
            else _FILLER_PREDICATES
        )
        for relation in properties[f"{OWL_NAMESPACE}onProperty"]:
            for tail, filler in ((item, key) for key in fillers for item in properties[key]):
                if not relation.startswith("_:") and not tail.startswith("_:"):
                    yield relation, tail, filler
        for list_head in properties[f"{OWL_NAMESPACE}intersectionOf"]:
            conjuncts = [
                conjunct
                for items in _read_rdf_list(list_head, statements).values()
                for conjunct in items
            ]
            stack += [conjunct for conjunct in conjuncts if conjunct not in seen]
            seen.update(conjuncts)


@dataclass
class _Literals:
    """The literals of one input, other than names and descriptions.

    Attributes:
        count: The number of literals that are not names.
        types: By predicate, the value type that its datatypes declare, or "" if they differ.
        label_forms: The text and language of each SKOS-XL label.
    """

    count: int = 0
    types: dict[str, str] = field(default_factory=dict)
    label_forms: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    _cells: list[str] = field(default_factory=list)  # subject, predicate and text, in turn
    _batches: list[pa.RecordBatch] = field(default_factory=list)

    def add(self, subject: str, predicate: str, text: str, datatype: str) -> None:
        """Add one value. rdflib respells floats and time zones, so both get one spelling."""
        value_type = _VALUE_TYPE_BY_DATATYPE.get(datatype, "")
        if self.types.setdefault(predicate, value_type) != value_type:
            self.types[predicate] = ""
        if datatype in _FLOAT_DATATYPES:
            with suppress(ValueError):
                text = repr(float(text))
        elif value_type == DATE:
            text = text.replace("+00:00", "Z")
        self._cells += subject, predicate, text
        if len(self._cells) >= 3 * _BATCH_STATEMENTS:
            self._flush()

    def to_table(self) -> pa.Table:
        """Return the subject, predicate and text of each value, as head, relation and tail."""
        self._flush()
        return pa.Table.from_batches(self._batches)

    def _flush(self) -> None:
        columns = [self._cells[index::3] for index in range(3)]
        self._batches.append(pa.record_batch(columns, schema=TRIPLE_ARROW_SCHEMA))
        self._cells = []


@dataclass
class RdfReader:
    """Reads RDF files and accumulates their texts, since one may name the entities of another.

    Attributes:
        has_read: Whether any RDF input has been read.
    """

    has_read: bool = False
    _names: _RankedTexts = field(default_factory=dict)
    _descriptions: _RankedTexts = field(default_factory=dict)
    _literals: _Literals = field(default_factory=_Literals)
    _existential_restrictions: set[str] = field(default_factory=set)

    def read(self, source: InputFile) -> ParsedContents:
        """Read the triples of an RDF file, and record its names and descriptions."""
        syntax = _detect_syntax(source)
        return self._build_contents(self._read_statements(source, syntax), syntax.name)

    def read_rdflib(self, statements: Iterable[tuple[Any, ...]]) -> ParsedContents:
        """Read triples or quads of rdflib terms, as iterating over an `rdflib.Graph` gives them."""
        from rdflib import BNode, Literal

        def get_key(term: Any) -> str:
            return f"_:{term}" if isinstance(term, BNode) else str(term)

        self._literals, triples = _Literals(), []
        for subject, predicate, value, *_ in statements:
            if not isinstance(value, Literal):
                triples.append((get_key(subject), str(predicate), get_key(value)))
            elif not (key := get_key(subject)).startswith(STATEMENT_NAMESPACE):
                datatype = str(value.datatype)
                self._record_literal(key, str(predicate), str(value), value.language, datatype)
        # rdflib iterates in an arbitrary order.
        return self._build_contents(to_triple_table(sorted(triples)), "rdflib")

    def read_sparql_terms(
        self, statements: Iterable[Sequence[Mapping[str, str]]]
    ) -> ParsedContents:
        """Read triples of terms as SPARQL's JSON results encode them."""

        def get_key(term: Mapping[str, str]) -> str:
            return f"_:{term['value']}" if term["type"] == "bnode" else term["value"]

        self._literals, triples = _Literals(), []
        for subject, predicate, value in statements:
            key, relation = get_key(subject), predicate["value"]
            if value["type"] in ("uri", "bnode"):
                triples.append((key, relation, get_key(value)))
            elif value["type"] != "triple":  # a triple term has no text
                language, datatype = value.get("xml:lang"), value.get("datatype", "")
                self._record_literal(key, relation, value["value"], language, datatype)
        return self._build_contents(to_triple_table(triples), "SPARQL results")

    def _build_contents(self, table: pa.Table, format_name: str) -> ParsedContents:
        self.has_read = True
        is_review_statement = pc.starts_with(table["head"], STATEMENT_NAMESPACE)
        if is_review_list := bool(pc.any(is_review_statement).as_py()):
            table = table.filter(pc.invert(is_review_statement))
        table, label_resources = self._resolve_skos_xl_labels(table)
        table = pa.table(
            [_convert_iris_to_ids(column) for column in table.columns], schema=TRIPLE_ARROW_SCHEMA
        )
        table, blank_node_count, class_ids = unfold_restrictions(
            table, self._existential_restrictions
        )
        note = f"{format_name}."
        if blank_node_count:
            note += (
                " OWL's restrictions are read as facts, without their "
                f"{blank_node_count:,} blank nodes."
            )
        return ParsedContents(
            table,
            self._build_attribute_labels(table, label_resources),
            skipped_literal_count=self._literals.count,
            notes=[note],
            is_review_list=is_review_list,
            class_ids=class_ids,
        )

    def _resolve_skos_xl_labels(self, table: pa.Table) -> tuple[pa.Table, pa.Array]:
        """Record SKOS-XL labels as the SKOS labels that they imply.

        Returns:
            The triples that involve no label resource, and the label resources.
        """
        forms = self._literals.label_forms
        links = table.filter(pc.field("relation").isin(list(_SKOS_PROPERTY_BY_LINK)))
        for subject, predicate, label in zip(*links.to_pydict().values(), strict=True):
            if label in forms:
                self._record_literal(subject, _SKOS_PROPERTY_BY_LINK[predicate], *forms[label], "")
        resources = pa.array([*forms, *links["tail"].to_pylist()], pa.string())
        if len(resources):
            table = table.filter(
                ~pc.field("head").isin(resources) & ~pc.field("tail").isin(resources)
            )
        return table, resources

    def _build_attribute_labels(self, triples: pa.Table, label_resources: pa.Array) -> Labels:
        """Return the attribute values and names of the last input, whose triples are `triples`."""
        rows = self._literals.to_table()
        # A blank node that is in no triple, such as an OWL restriction, has no identity elsewhere.
        subjects = rows["head"].unique()
        omitted = subjects.filter(pc.starts_with(subjects, "_:"))
        for endpoint in ("head", "tail") if len(omitted) else ():
            omitted = omitted.filter(pc.invert(pc.is_in(omitted, triples[endpoint])))
        rows = rows.filter(~pc.field("head").isin(pa.concat_arrays([omitted, label_resources])))
        columns = _convert_iris_to_ids(rows["head"]), _convert_iris_to_ids(rows["relation"])
        rows = pa.table([*columns, rows["tail"]], schema=TRIPLE_ARROW_SCHEMA)
        types = {_convert_iri_to_id(key): value for key, value in self._literals.types.items()}
        return Labels(
            relation_names={
                key: self.get_name(key) for key in rows["relation"].unique().to_pylist()
            },
            attributes=[type_attribute_rows(rows, types)],
        )

    def get_name(self, key: str) -> str:
        """Return the preferred label of `key`, or else the last segment of its IRI."""
        if key in self._names:
            return self._names[key][-1]
        return get_local_name(key).removeprefix("#") or key

    def get_descriptions(self, keys: list[str]) -> dict[str, str]:
        """Return the preferred description of each of `keys` that has one."""
        return {key: self._descriptions[key][-1] for key in keys if key in self._descriptions}

    def _read_statements(self, source: InputFile, syntax: Any) -> pa.Table:
        from pyoxigraph import RdfFormat

        # JSON-LD with keys in streaming order parses in two thirds of the time. The streaming
        # parser rejects any other order, and the file is then reread, which is impossible for a
        # pipe.
        if syntax == RdfFormat.JSON_LD and source.path.expanduser().is_file():
            saved_state = (
                self._names.copy(),
                self._descriptions.copy(),
                self._existential_restrictions.copy(),
            )
            try:
                return self._read_statements(source, RdfFormat.STREAMING_JSON_LD)
            except CabKgcError:
                self._names, self._descriptions, self._existential_restrictions = saved_state
        self._literals = _Literals()
        return pa.Table.from_batches(self._iter_triple_batches(source, syntax), TRIPLE_ARROW_SCHEMA)

    def _iter_triple_batches(self, source: InputFile, syntax: Any) -> Iterator[pa.RecordBatch]:
        """Yield batches of triples of IRIs and blank nodes, and record the literals."""
        from pyoxigraph import BlankNode, NamedNode, RdfFormat, parse

        has_labels = syntax in (RdfFormat.N_TRIPLES, RdfFormat.N_QUADS)
        get_blank_id = "_:{}".format if has_labels else _make_blank_id_generator(source)

        def get_node_key(node: Any) -> str:
            return node.value if type(node) is NamedNode else get_blank_id(node.value)

        with _open_depth_checked(source, syntax) as text:
            size_limit = DecodedSizeLimit(source)  # each use of a prefix repeats its IRI
            try:
                # Lenient only about IRIs and language tags, which real dumps often get wrong.
                quads = parse(text, syntax, base_iri=_BASE_IRI, lenient=True)
                for first_quad in quads:
                    heads, relations, tails = [], [], []
                    size, max_size = 0, size_limit.remaining_bytes
                    for quad in chain([first_quad], islice(quads, _BATCH_STATEMENTS)):
                        subject, relation, value = quad.subject, quad.predicate.value, quad.object
                        if type(subject) is type(value) is NamedNode:  # by far the most common
                            heads.append(head := subject.value)
                            relations.append(relation)
                            tails.append(tail := value.value)
                        elif type(value) in (NamedNode, BlankNode):
                            heads.append(head := get_node_key(subject))
                            relations.append(relation)
                            tails.append(tail := get_node_key(value))
                        else:  # a literal, or a triple term, which has no text
                            head, tail = get_node_key(subject), getattr(value, "value", "")
                            if not head.startswith(STATEMENT_NAMESPACE):
                                language = getattr(value, "language", None)
                                datatype = value.datatype.value if tail else ""
                                self._record_literal(head, relation, tail, language, datatype)
                        if (size := size + len(head) + len(relation) + len(tail)) > max_size:
                            break
                    size_limit.consume(size)
                    yield pa.record_batch([heads, relations, tails], schema=TRIPLE_ARROW_SCHEMA)
            except (SyntaxError, MemoryError) as error:  # the latter for an overlong literal
                advice = "Correct it there."
                if syntax == RdfFormat.JSON_LD:
                    advice += (
                        " Nothing is fetched, so an @context must stand in the file, not at a URL."
                    )
                raise CabKgcError(
                    f"{source} is not valid {syntax.name}: {get_first_line(error)}. {advice}"
                ) from error

    def _record_literal(
        self, node: str, predicate: str, text: str, language: str | None, datatype: str
    ) -> None:
        text = text.strip()
        if predicate == _LITERAL_FORM:
            self._literals.label_forms[node] = text, language
            return
        is_name = predicate in LABEL_PREDICATES
        self._literals.count += not (text and is_name)
        if text and predicate in _TEXT_RANKS:
            best_texts = self._names if is_name else self._descriptions
            key = _convert_iri_to_id(node)
            ranked = (*_rank_text(predicate, language), text)
            if ranked < best_texts.setdefault(key, ranked):
                best_texts[key] = ranked
        elif predicate in MIN_CARDINALITY_PREDICATES and text.strip("0"):
            self._existential_restrictions.add(_convert_iri_to_id(node))
        elif text:
            self._literals.add(node, predicate, text, datatype)


class _ChunkReader:
    """A binary file for the parser, whose text comes from an iterator of chunks."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._buffer = chunks, BytesIO()

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, or b"" at the end of the input."""
        if data := self._buffer.read(size):
            return data
        self._buffer = BytesIO(next(self._chunks, "").encode())
        return self._buffer.read(size)


@contextmanager
def _open_depth_checked(source: InputFile, syntax: Any) -> Iterator[Any]:
    """Yield the parser's input. Its nesting depth is checked before the parser receives it."""
    if syntax.file_extension == "rdf":
        check_xml_depth(text := read_xml(source), str(source))
        yield text
    elif syntax.file_extension == "jsonld":
        with source.open_text(has_lines=False) as file:
            check_json_depth(text := file.read(), str(source))
        check_json_ld_contexts(text, str(source))
        yield text
    else:
        with source.open_text() as file:
            chunks = iter(lambda: file.read(_CHUNK_CHARACTERS) + file.readline(), "")
            yield _ChunkReader(check_triple_term_depth(chunks, str(source)))


@lru_cache(maxsize=4096)
def _rank_text(predicate: str, language: str | None) -> tuple[int, int, str]:
    language = (language or "").lower()
    return get_language_rank(language), _TEXT_RANKS[predicate], language


def _convert_iri_to_id(iri: str) -> str:
    if iri.startswith(_RELATIVE_SCHEME):
        return iri.removeprefix(_BASE_IRI).removeprefix(_RELATIVE_SCHEME) or "#"
    return decode_iri_to_id(iri)


def _convert_iris_to_ids(iris: pa.ChunkedArray) -> pa.ChunkedArray:
    if not any(
        pc.any(pc.starts_with(iris, prefix)).as_py()
        for prefix in (_RELATIVE_SCHEME, CABKGC_NAMESPACE)
    ):
        return iris
    distinct = iris.unique()
    distinct_ids = pa.array(map(_convert_iri_to_id, distinct.to_pylist()), pa.string())
    return distinct_ids.take(pc.index_in(iris, distinct))


def _detect_syntax(source: InputFile) -> Any:
    from pyoxigraph import RdfFormat

    suffix = normalize_filename(source.path).suffix
    if suffix not in (".owl", ".rdf", ".xml"):
        # Most .n3 files are Turtle. N3 adds only rules, which are not triples.
        extension = {".n3": ".ttl", ".json": ".jsonld"}.get(suffix, suffix)
        return RdfFormat.from_extension(extension.removeprefix("."))
    root = read_root_element_name(source)
    if root == "Ontology":
        raise CabKgcError(f"{source} is OWL/XML. Save the ontology as RDF/XML or Turtle.")
    return RdfFormat.RDF_XML if root or suffix == ".xml" else RdfFormat.TURTLE


def _make_blank_id_generator(source: InputFile) -> Callable[[str], str]:
    """Number anonymous nodes deterministically, with a file digest to keep files distinct."""
    index_by_label: dict[str, int] = {}

    @cache
    def compute_prefix() -> str:
        with source.open_bytes() as file:
            return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()[:8]

    def get_blank_id(label: str) -> str:
        if not _GENERATED_BLANK_LABEL.fullmatch(label):
            return f"_:{label}"
        return f"_:{compute_prefix()}-{index_by_label.setdefault(label, len(index_by_label) + 1)}"

    return get_blank_id
