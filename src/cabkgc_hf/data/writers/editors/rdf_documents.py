"""Edits of RDF/XML and JSON-LD, which are parsed and serialized again with all their statements."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from cabkgc_hf.data.iris import RDFS_NAMESPACE, decode_iri_to_id, get_local_name
from cabkgc_hf.data.readers.file_access import InputFile
from cabkgc_hf.data.readers.xml_files import read_xml
from cabkgc_hf.data.writers.editors.base import TextFile, open_output
from cabkgc_hf.data.writers.editors.turtle import (
    ON_PROPERTY,
    RDF_TYPE,
    RESTRICTION,
    SOME_VALUES_FROM,
    SUBCLASS_OF,
    UNSTATED_CAUSE,
)
from cabkgc_hf.data.writers.graph_tables import ExportReport, GraphChanges, Triple
from cabkgc_hf.data.writers.prefixes import IriEncoder
from cabkgc_hf.errors import CabKgcError, get_first_line


def edit_rdf_document(
    source: Path,
    output: Path,
    encoding: str | None,
    changes: GraphChanges,
    report: ExportReport,
    syntax: Any,
) -> None:
    """Write the statements of `source`, with `changes`, in the `pyoxigraph.RdfFormat` `syntax`."""
    from pyoxigraph import RdfFormat, parse, serialize

    is_xml = syntax == RdfFormat.RDF_XML
    text = read_xml(InputFile(source, encoding)) if is_xml else TextFile(source, encoding).content
    try:
        parser = parse(text, syntax)
        quads = _apply_changes(list(parser), changes, report)
        with open_output(output) as file:
            serialize(quads, file, syntax, prefixes=parser.prefixes, base_iri=parser.base_iri)
    except (SyntaxError, ValueError) as error:
        raise CabKgcError(
            f"Cannot write {source} again as {syntax.name} ({get_first_line(error)}). Write .ttl "
            "for the whole graph, or .ru for the changes."
        ) from error
    report.notes.append(
        f"{syntax.name} is serialized anew, with every statement but no layout or comments."
    )


def _apply_changes(quads: list[Any], changes: GraphChanges, report: ExportReport) -> list[Any]:
    from pyoxigraph import BlankNode, Literal, NamedNode, Quad

    def get_id(term: Any) -> str:
        return decode_iri_to_id(term.value) if isinstance(term, NamedNode) else str(term)

    triples = [
        (get_id(quad.subject), get_id(quad.predicate), get_id(quad.object)) for quad in quads
    ]
    blank_nodes: dict[str, dict[str, str]] = defaultdict(dict)
    for subject, predicate, value in triples:
        if subject.startswith("_:"):
            blank_nodes[subject][predicate] = value
    restricted_relations = {values.get(ON_PROPERTY) for values in blank_nodes.values()}
    restricted_relations -= {predicate for _, predicate, _ in triples}
    removed, found, dropped_nodes = set(changes.removed), set[Triple](), set[str]()
    for triple in triples:
        subject, predicate, value = triple
        if predicate == SUBCLASS_OF and (values := blank_nodes.get(value)):
            triple = subject, values.get(ON_PROPERTY, ""), values.get(SOME_VALUES_FROM, "")
            dropped_nodes.update([value] * (triple in removed))
        if triple in removed:
            found.add(triple)
    report.add_unexpressed(
        (triple for triple in changes.removed if triple not in found), "remove", UNSTATED_CAUSE
    )
    quads = [
        quad
        for quad, triple in zip(quads, triples, strict=True)
        if triple not in removed and dropped_nodes.isdisjoint(triple)
    ]
    encoder = IriEncoder({}, has_iri_ids=True)
    for triple in changes.added:
        if any(term.startswith("_:") for term in triple):
            report.add_unexpressed([triple], "add", "it has a blank node")
            continue
        head, relation, tail = (NamedNode(encoder.encode_id(term)) for term in triple)
        if triple[1] not in restricted_relations:
            quads.append(Quad(head, relation, tail))
            continue
        quads.append(Quad(head, NamedNode(SUBCLASS_OF), node := BlankNode()))
        properties = {
            RDF_TYPE: NamedNode(RESTRICTION),
            ON_PROPERTY: relation,
            SOME_VALUES_FROM: tail,
        }
        quads += (Quad(node, NamedNode(name), value) for name, value in properties.items())
    quads += (
        Quad(
            NamedNode(encoder.encode_id(entity)), NamedNode(f"{RDFS_NAMESPACE}label"), Literal(name)
        )
        for entity in changes.new_entities
        if (name := changes.entity_names[entity]) not in (entity, get_local_name(entity))
    )
    return quads
