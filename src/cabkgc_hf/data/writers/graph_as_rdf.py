"""Export of a whole graph as Turtle or N-Triples."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data import axioms as axiom_types
from cabkgc_hf.data.attributes import DATE, NUMBER
from cabkgc_hf.data.iris import OWL_NAMESPACE, RDF_NAMESPACE, RDFS_NAMESPACE, get_local_name
from cabkgc_hf.data.writers.graph_tables import ExportReport, GraphTables, iter_table_rows
from cabkgc_hf.data.writers.prefixes import IriEncoder
from cabkgc_hf.data.writers.text_columns import (
    concat_texts,
    iter_batches,
    map_matching_texts,
    to_text_array,
    write_texts,
)

_XSD_NAMESPACE = "http://www.w3.org/2001/XMLSchema#"
_BUILT_IN_PREFIXES = {
    "rdf": RDF_NAMESPACE,
    "rdfs": RDFS_NAMESPACE,
    "owl": OWL_NAMESPACE,
    "xsd": _XSD_NAMESPACE,
}
BLANK_NODE = re.compile(r"_:\w([\w.-]*[\w-])?", re.ASCII)
_TURTLE_LOCAL_NAME = re.compile(r"[\w%]([\w%.-]*[\w%-])?", re.ASCII)
_RDFS_AXIOM_TYPES = (axiom_types.DOMAIN, axiom_types.RANGE, axiom_types.LABEL)
# SPARQL decodes \uXXXX before it parses, so no `u` may follow an escaped backslash.
_LITERAL_ESCAPE_PATTERN = re.compile(r'[\x00-\x1f\x7f"\\]|(?<=\\)[uU]')
_SHORT_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_DATE = r"-?\d{4}-\d\d-\d\d"
_TIME_ZONE = r"(Z|[-+]\d\d:\d\d)?"
# Substitutions from the stored notation of a date to that of XML Schema.
_DATE_SUBSTITUTIONS = (
    (rf"^({_DATE}) ", r"\1T"),
    (r"(T\d\d:\d\d)($|[-+Z])", r"\1:00\2"),
    (r"(T.*[-+]\d\d)(\d\d)$", r"\1:\2"),
    (r"(T.*[-+]\d\d)$", r"\1:00"),
)
# The datatype of a value is that of the last pattern that it matches.
_DATATYPE_PATTERNS = {
    NUMBER: {"double": ".*", "decimal": r"[-+]?\d*\.\d+", "integer": r"[-+]?\d+"},
    DATE: {
        "gYear": r"-?\d{4}",
        "gYearMonth": r"\d{4}-\d\d",
        "date": _DATE + _TIME_ZONE,
        "dateTime": rf"{_DATE}T\d\d:\d\d:\d\d(\.\d+)?{_TIME_ZONE}",
    },
}


def escape_literal(text: str) -> str:
    """Escape `text` for a double-quoted literal of N-Triples, Turtle or SPARQL."""
    return _LITERAL_ESCAPE_PATTERN.sub(
        lambda match: _SHORT_ESCAPES.get(match[0]) or f"\\u{ord(match[0]):04X}", text
    )


def format_term(identifier: str, encoder: IriEncoder, is_turtle: bool = False) -> str:
    """Return the IRI or blank node of an id, as a prefixed name where Turtle allows one."""
    if identifier.startswith("_:") and BLANK_NODE.fullmatch(identifier):
        return identifier
    prefix, rest = encoder.split_id(identifier)
    if prefix is None:
        return f"<{rest}>"
    if is_turtle and prefix not in _BUILT_IN_PREFIXES and _TURTLE_LOCAL_NAME.fullmatch(rest):
        return f"{prefix}:{rest}"
    return f"<{encoder.namespaces[prefix]}{rest}>"


def write_graph_rdf(
    path: Path, graph: GraphTables, report: ExportReport, encoder: IriEncoder, is_turtle: bool
) -> None:
    """Write the axioms, triples, types, names, descriptions and attributes, a statement a line."""

    def format_terms(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
        return to_text_array([format_term(text, encoder, is_turtle) for text in ids.to_pylist()])

    def format_predicates(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
        terms = format_terms(ids)  # RDF allows no blank node as a predicate
        return map_matching_texts(terms, "^_:", lambda text: f"<{encoder.encode_id(text)}>")

    def format_built_in(prefix: str, name: str) -> str:
        return f"{prefix}:{name}" if is_turtle else f"<{_BUILT_IN_PREFIXES[prefix]}{name}>"

    def iter_axiom_lines() -> Iterator[str]:
        for subject, axiom_type, value in graph.axioms:
            predicate = format_built_in(
                "rdfs" if axiom_type in _RDFS_AXIOM_TYPES else "owl", axiom_type
            )
            if not value:
                predicate, value = format_built_in("rdf", "type"), predicate
            elif axiom_type == axiom_types.LABEL:
                value = f'"{escape_literal(value)}"'
            else:
                value = format_term(value, encoder, is_turtle)
            yield f"{format_term(subject, encoder, is_turtle)} {predicate} {value} .\n"

    entities, relations = (
        format_terms(graph.entities["id"]),
        format_predicates(graph.relations["id"]),
    )
    types = _drop_stated_types(graph, relations)
    type_ids = types["value"].unique()
    type_terms, attribute_terms = format_terms(type_ids), format_predicates(graph.attributes["id"])
    axiom_lines = list(iter_axiom_lines())
    with path.open("wb") as file:
        if is_turtle:
            for prefix, namespace in (encoder.namespaces | _BUILT_IN_PREFIXES).items():
                file.write(f"@prefix {prefix}: <{namespace}> .\n".encode())
        file.write("".join(axiom_lines).encode())
        for triples in iter_batches(graph.triples):
            heads, predicates, tails = triples.T
            write_texts(
                file,
                *(entities.take(heads), " ", relations.take(predicates), " "),
                *(entities.take(tails), " .\n"),
            )
        for batch in iter_batches(types):
            objects = type_terms.take(pc.index_in(batch["value"], type_ids))
            predicate = f" {format_built_in('rdf', 'type')} "
            write_texts(file, entities.take(batch["entity"]), predicate, objects, " .\n")
        for terms, property_name, texts in (
            (entities, "label", _build_label_table(graph.entities)),
            (relations, "label", _build_label_table(graph.relations)),
            (attribute_terms, "label", _build_label_table(graph.attributes)),
            (entities, "comment", graph.build_description_table()),
        ):
            predicate = f" {format_built_in('rdfs', property_name)} "
            for batch in iter_batches(texts):
                literals = _format_literals(batch["value"])
                write_texts(file, terms.take(batch["entity"]), predicate, literals, " .\n")
        for batch in iter_batches(graph.values):
            predicates = attribute_terms.take(batch["attribute"])
            value_types = graph.attributes["type"].take(batch["attribute"])
            values, datatypes = _find_datatypes(
                to_text_array(batch["value"]), to_text_array(value_types)
            )
            suffixes = concat_texts(
                *(("^^xsd:", datatypes) if is_turtle else (f"^^<{_XSD_NAMESPACE}", datatypes, ">"))
            )
            write_texts(
                file,
                *(entities.take(batch["entity"]), " ", predicates, " "),
                *(_format_literals(values), suffixes.fill_null(""), " .\n"),
            )
    report.notes += encoder.describe_prefixes()


def _format_literals(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    return concat_texts('"', map_matching_texts(texts, r'[\p{Cc}"\\]', escape_literal), '"')


def _build_label_table(items: pa.Table) -> pa.Table:
    """Return the row index (`entity`) and name (`value`) of the items that need a label.

    An IRI that was named after its last segment had no label, and gets none.
    """
    table = pa.table({"entity": np.arange(len(items)), "value": items["name"]})
    may_be_iri = pc.match_substring_regex(items["id"], "://|^urn:|^_:").to_numpy()
    has_label = ~may_be_iri
    has_label[may_be_iri] = [
        name not in (item_id, get_local_name(item_id))
        for item_id, name in iter_table_rows(items.select(["id", "name"]).filter(may_be_iri))
    ]
    return table.filter(has_label)


def _drop_stated_types(graph: GraphTables, relation_terms: pa.Array) -> pa.Table:
    """Return the type table without the types that rdf:type triples already state."""
    types = graph.build_type_table()
    is_type_relation = pc.equal(relation_terms, f"<{RDF_NAMESPACE}type>")
    stated = graph.triples[is_type_relation.to_numpy(zero_copy_only=False)[graph.triples[:, 1]]]
    if not len(stated):
        return types
    stated_types = {"entity": stated[:, 0], "value": graph.entities["id"].take(stated[:, 2])}
    unstated = types.join(
        pa.table(stated_types).cast(types.schema), ["entity", "value"], join_type="left anti"
    )
    return unstated.sort_by([("value", "ascending"), ("entity", "ascending")])


def _find_datatypes(values: pa.Array, value_types: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return each value's lexical form, and its XML Schema datatype, which is null for a text."""
    datatypes = pa.nulls(len(values), pa.large_string())
    for value_type, patterns in _DATATYPE_PATTERNS.items():
        has_type = pc.equal(value_types, value_type)
        texts = values.filter(has_type)
        for old, new in _DATE_SUBSTITUTIONS if value_type == DATE else ():
            texts = pc.replace_substring_regex(texts, old, new)
        names = pa.nulls(len(texts), pa.large_string())
        for name, pattern in patterns.items():
            names = pc.if_else(pc.match_substring_regex(texts, f"^(?:{pattern})$"), name, names)
        values = pc.replace_with_mask(values, has_type, texts)
        datatypes = pc.replace_with_mask(datatypes, has_type, names)
    return values, datatypes
