"""Read formats with a node list and an edge list: node-link JSON and GraphML."""

from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.readers.columns import UNNAMED_RELATION, find_edge_columns
from cabkgc_hf.data.readers.edges import get_pair_relation, read_edges
from cabkgc_hf.data.readers.file_access import InputFile
from cabkgc_hf.data.readers.headers import SourceContext
from cabkgc_hf.data.readers.json_files import select_from_list
from cabkgc_hf.data.readers.json_shapes import list_nested_tables
from cabkgc_hf.data.readers.nodes import check_label_overlap, read_nodes
from cabkgc_hf.data.readers.table_schemas import (
    NODES_SCHEMA,
    ColumnSpec,
    ParsedContents,
    TableSchema,
)
from cabkgc_hf.data.readers.xml_files import get_local_name, iter_xml_elements
from cabkgc_hf.errors import CabKgcError, format_count

Records = list[dict[str, Any]]
_EDGE_KEYS = ("edges", "links", "relationships", "rels")
_YED_LABEL_TAGS = ("NodeLabel", "EdgeLabel")  # the elements that hold yEd's display labels


class NodeLinkGraph(NamedTuple):
    """The records of a graph. `directed_edges` is the subset of `edges` that have a direction."""

    nodes: Records
    edges: Records
    directed_edges: Records


def find_node_link(document: Any) -> NodeLinkGraph | None:
    """Return the nodes and edges of a NetworkX, D3, Hetionet or similar document, or None."""
    if not isinstance(document, dict):
        return None
    if isinstance(document.get("elements"), dict):
        document = document["elements"]
    edges = next((document[key] for key in _EDGE_KEYS if isinstance(document.get(key), list)), None)
    nodes = document.get("nodes", [])
    if edges is None or not isinstance(nodes, list):
        return None
    if document.keys().isdisjoint(("nodes", "directed", "options")) and (
        len(list_nested_tables(document)) > 1
    ):
        return None  # another list, such as `entities`, may describe the nodes
    if "metaedge_tuples" in document or "metanode_kinds" in document:
        _format_hetionet_ids(nodes, edges)
    options = document.get("options")  # Graphology's
    is_directed = document.get("directed") is not False and not (
        isinstance(options, dict) and options.get("type") == "undirected"
    )
    directed_edges = [
        edge for edge in edges if not (isinstance(edge, dict) and edge.get("undirected") is True)
    ]
    nodes = [node if isinstance(node, dict) else {"id": node} for node in nodes]
    return NodeLinkGraph(nodes, edges, directed_edges if is_directed else [])


def _format_hetionet_ids(nodes: list[Any], edges: list[Any]) -> None:
    """Convert Hetionet's (kind, identifier) ids in place to its tabular form, as in Gene::9489."""
    for node in nodes:
        if isinstance(node, dict) and "kind" in node and "identifier" in node:
            node["id"] = f"{node['kind']}::{node['identifier']}"
    for edge in edges:
        for endpoint in ("source", "target") if isinstance(edge, dict) else ():
            pair = edge.pop(f"{endpoint}_id", None)
            edge[endpoint] = (
                f"{pair[0]}::{pair[1]}" if type(pair) is list and len(pair) == 2 else pair
            )


def read_node_link(
    graph: NodeLinkGraph, source_name: str, columns: ColumnSpec, schema: TableSchema
) -> ParsedContents:
    """Convert the edges to triples and the nodes to labels.

    A relation is symmetric if all its edges are undirected. `columns` and `schema` apply to the
    edges.
    """
    if schema.detects_triple_columns:
        schema = replace(schema, find_columns=find_edge_columns)

    def read_edge_records(edges: Records) -> ParsedContents:
        selection = select_from_list(edges, schema, SourceContext(source_name, "edge"))
        return read_edges(selection, source_name, get_pair_relation(selection, columns))

    contents = read_edge_records(graph.edges)
    contents.assumed_positions = ()
    if len(graph.directed_edges) < len(graph.edges):
        relations = set(contents.rows["relation"].unique().to_pylist())
        if graph.directed_edges:
            directed = read_edge_records(graph.directed_edges).rows
            relations.difference_update(directed["relation"].unique().to_pylist())
        contents.labels.symmetric_relations |= relations
        if relations:
            contents.notes.append(
                f"undirected; {format_count(len(relations), 'symmetric relation')}."
            )
    if graph.nodes:
        _read_node_records(graph.nodes, contents, source_name)
    return contents


def _read_node_records(nodes: Records, contents: ParsedContents, source_name: str) -> None:
    """Add the labels of `nodes` to `contents`, and resolve endpoints that are node positions."""
    rows = contents.rows
    endpoints = pa.chunked_array(rows["head"].chunks + rows["tail"].chunks, pa.string()).unique()
    positions = pa.array(np.arange(len(nodes))).cast(pa.string())
    may_be_positions = pc.all(pc.is_in(endpoints, positions)).as_py()
    has_ids = any("id" in node or "key" in node or "data" in node for node in nodes)
    if not has_ids and pc.all(pc.utf8_is_digit(rows["head"])).as_py():
        nodes = [{"id": str(index), **node} for index, node in enumerate(nodes)]  # as in D3
    selection = select_from_list(nodes, NODES_SCHEMA, SourceContext(source_name, "node"))
    ids = selection.table["id"]
    # D3 before version 4 and NetworkX 1 give positions even if the nodes have ids.
    if may_be_positions and len(ids) == len(nodes) and not pc.all(pc.is_in(endpoints, ids)).as_py():
        for endpoint in ("head", "tail"):
            column = ids.take(rows[endpoint].cast(pa.int64()))
            rows = rows.set_column(rows.column_names.index(endpoint), endpoint, column)
        contents.rows, endpoints = rows, ids.take(endpoints.cast(pa.int64()))
        contents.notes.append("the edges refer to nodes by position.")
    node_contents = read_nodes(selection, source_name, [rows])
    labels, ids = node_contents.labels, node_contents.node_ids
    check_label_overlap(labels, [rows], f"The list of nodes in {source_name}")
    for key in ids.filter(pc.invert(pc.is_in(ids, endpoints))).to_pylist():
        labels.entity_names.setdefault(key, "")  # a node without edges is still an entity
    contents.labels.update(labels)
    contents.notes += node_contents.notes


def read_graphml(source: InputFile) -> NodeLinkGraph:
    """Return the node and edge records of a GraphML file.

    NetworkX's reader is not used: it reverses edges of undirected graphs and converts id types.
    """
    attribute_names: dict[str, str] = {}  # by GraphML key id
    defaults: dict[str, dict[str, str]] = {"node": {}, "edge": {}}
    records: dict[str, Records] = {"node": [], "edge": []}
    directions: list[str | None] = []  # the `directed` attribute of each edge
    is_graph_named, default_direction = False, "true"
    for element in iter_xml_elements(source):
        tag = get_local_name(element)
        if tag == "key":
            name = attribute_names[element.get("id", "")] = element.get("attr.name") or element.get(
                "id", ""
            )
            for default in (child for child in element if get_local_name(child) == "default"):
                for owner in (
                    defaults.keys() if element.get("for", "all") == "all" else [element.get("for")]
                ):
                    defaults.get(owner or "", {})[name] = default.text or ""
        elif tag in records:
            xml_attributes = {
                key: value for key, value in element.attrib.items() if key != "directed"
            }
            records[tag].append(
                xml_attributes
                | _read_data_attributes(element, attribute_names, defaults[tag], xml_attributes)
            )
            if tag == "edge":
                directions.append(element.get("directed"))
            element.clear()
        elif tag == "hyperedge":
            raise CabKgcError(f"{source} has hyperedges. Write each as edges between two nodes.")
        elif tag == "graph":
            is_graph_named = "id" in element.attrib
            default_direction = "false" if element.get("edgedefault") == "undirected" else "true"
    _recover_multigraph_keys(records["edge"], is_graph_named)
    is_directed = ((value or default_direction) in ("true", "1") for value in directions)
    return NodeLinkGraph(
        records["node"], records["edge"], [*compress(records["edge"], is_directed)]
    )


def _recover_multigraph_keys(edges: Records, is_graph_named: bool) -> None:
    """Copy edge ids to `key` if they are multigraph keys.

    NetworkX writes multigraph keys as edge ids, and gives the graph no id. Real edge ids are unique
    and usually numbered. A numeric key does not name a relation.
    """
    text_ids = [edge["id"] for edge in edges if edge.get("id") and not edge["id"].isdecimal()]
    are_digit_free = not is_graph_named and not any(map(str.isdigit, "".join(text_ids)))
    if (keys := set(text_ids)) and (are_digit_free or len(keys) < len(text_ids)):
        for edge in edges:
            edge.setdefault("key", edge["id"] if edge.get("id") in keys else UNNAMED_RELATION)


def _read_data_attributes(
    element: ElementTree.Element,
    attribute_names: dict[str, str],
    defaults: dict[str, str],
    xml_attributes: dict[str, str],
) -> dict[str, str]:
    attributes = dict(defaults)
    for data in element:
        if get_local_name(data) == "data" and not len(data):
            attributes[attribute_names.get(data.get("key", ""), data.get("key", ""))] = (
                data.text or ""
            )
        elif get_local_name(data) == "data":
            for label_element in (
                child for child in data.iter() if get_local_name(child) in _YED_LABEL_TAGS
            ):
                attributes.setdefault("label", label_element.text or "")
    # A data attribute named source, such as a citation, must not replace the edge's source node.
    return {key: value for key, value in attributes.items() if key not in xml_attributes}
