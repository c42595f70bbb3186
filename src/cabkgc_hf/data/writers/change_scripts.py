"""Export of a graph's changes as a SPARQL Update or a Cypher script. Both are idempotent."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.iris import RDFS_NAMESPACE
from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.writers.graph_as_rdf import BLANK_NODE, escape_literal, format_term
from cabkgc_hf.data.writers.graph_tables import ChangeType, ExportReport, GraphChanges, Triple
from cabkgc_hf.data.writers.prefixes import IriEncoder

# Neo4j decodes \uXXXX before it parses, even between backticks. A line break would split the
# statement for clients that read a line at a time.
_UNSAFE_CYPHER_NAME = re.compile(r"\\[uU]|[\x00-\x1f]")
_NEO4J_ID_COLUMN = re.compile(r"(.+):ID\b")
_CYPHER_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'"})


class _NodeKey(NamedTuple):
    """How a graph database identifies an entity: by `value` of `property_name`, and any `label`."""

    label: str
    property_name: str
    value: str


def write_sparql_update(
    path: Path, changes: GraphChanges, report: ExportReport, encoder: IriEncoder
) -> None:
    """Write DELETE DATA and INSERT DATA for the default graph, with the names of new entities."""

    def format_statements(triples: list[Triple], change: ChangeType) -> list[str]:
        statements = []
        for triple in triples:
            if any(map(BLANK_NODE.fullmatch, triple)):
                report.add_unexpressed([triple], change, "SPARQL cannot refer to a blank node")
            else:
                statements.append(" ".join(format_term(term, encoder) for term in triple))
        return statements

    deletions = format_statements(changes.removed, "remove")
    insertions = format_statements(changes.added, "add")
    insertions += (
        f'{format_term(entity, encoder)} <{RDFS_NAMESPACE}label> "{escape_literal(name)}"'
        for entity in changes.new_entities
        if (name := changes.entity_names[entity]) != encoder.encode_id(entity)
        and not BLANK_NODE.fullmatch(entity)
    )
    operations = (
        "".join([f"{keyword} DATA {{\n", *(f"  {statement} .\n" for statement in statements), "}"])
        for keyword, statements in (("DELETE", deletions), ("INSERT", insertions))
    )
    path.write_bytes((" ;\n".join(operations) + "\n").encode())
    report.notes += encoder.describe_prefixes()


def write_cypher(
    path: Path,
    changes: GraphChanges,
    report: ExportReport,
    tables: Sequence[MappedTable],
    id_property: str | None,
) -> None:
    """Write a statement for each removed triple, each new entity and each added triple.

    Args:
        path: The output file.
        changes: The triples to add and to remove.
        report: Receives the changes that Cypher cannot hold.
        tables: The tables of the source. Neo4j's import files tell how their nodes are identified.
        id_property: The property that holds the ids, or None for that of `tables`, or else `id`.
    """
    entities = {entity for triple in (*changes.added, *changes.removed) for entity in triple[::2]}
    imported_keys = dict(_iter_imported_keys(tables, pa.array(entities, pa.string())))
    if id_property is None and entities - imported_keys.keys():
        report.notes.append(
            "Nodes are matched by their property `id`. For another, give --id-property."
        )

    def get_node_key(entity: str) -> _NodeKey:
        key = imported_keys.get(entity, _NodeKey("", "id", entity))
        return key._replace(property_name=id_property or key.property_name)

    def format_node(variable: str, entity: str) -> str:
        label, property_name, value = get_node_key(entity)
        label = f":{_format_cypher_name(label)}" if label else ""
        key = f"{_format_cypher_name(property_name)}: {_format_cypher_string(value)}"
        return f"({variable}{label} {{{key}}})"

    def select_expressible(triples: list[Triple], change: ChangeType) -> list[Triple]:
        selected = []
        for head, relation, tail in triples:
            names = relation, *get_node_key(head)[:2], *get_node_key(tail)[:2]
            if any(map(_UNSAFE_CYPHER_NAME.search, names)):
                cause = "a Cypher type, label or property cannot hold \\u or a control character"
                report.add_unexpressed([(head, relation, tail)], change, cause)
            else:
                selected.append((head, relation, tail))
        return selected

    statements = [
        f"MATCH {format_node('h', head)}-[r:{_format_cypher_name(relation)}]->"
        f"{format_node('t', tail)} DELETE r"
        for head, relation, tail in select_expressible(changes.removed, "remove")
    ]
    added = select_expressible(changes.added, "add")
    endpoints = {entity for triple in added for entity in triple[::2]}
    statements += (
        f"MERGE {format_node('n', entity)} "
        f"ON CREATE SET n.name = {_format_cypher_string(changes.entity_names[entity])}"
        for entity in changes.new_entities
        if entity in endpoints
    )
    statements += (
        f"MATCH {format_node('h', head)}, {format_node('t', tail)} "
        f"MERGE (h)-[:{_format_cypher_name(relation)}]->(t)"
        for head, relation, tail in added
    )
    path.write_bytes("".join(f"{statement};\n" for statement in statements).encode())


def _iter_imported_keys(
    tables: Sequence[MappedTable], entities: pa.Array
) -> Iterator[tuple[str, _NodeKey]]:
    """Yield the key of each of `entities` that a nodes file of Neo4j's import has.

    The column personId:ID(Person) stores its cells in `personId`. They are unique only in that id
    space, so the key has the node's first label.
    """
    for table in tables:
        key_labels, type_labels = (
            table.mapping.list_labels("key"),
            table.mapping.list_labels("type"),
        )
        if not (
            table.keys and len(key_labels) == 1 and (match := _NEO4J_ID_COLUMN.match(key_labels[0]))
        ):
            continue
        for entity, row in zip(
            entities.to_pylist(), pc.index_in(entities, table.keys["id"]).to_pylist(), strict=True
        ):
            if row is not None:
                types = table.cells[type_labels[0]][row].as_py() if type_labels else ""
                label = types.partition(";")[0].strip() or table.mapping.entity_type
                yield entity, _NodeKey(label, match[1], table.cells[key_labels[0]][row].as_py())


def _format_cypher_name(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _format_cypher_string(text: str) -> str:
    """Return a string expression for `text`, which is split wherever it contains `\\u`."""
    parts = re.split(r"(?<=\\)(?=[uU])", text)
    return " + ".join(f"'{part.translate(_CYPHER_ESCAPES)}'" for part in parts)
