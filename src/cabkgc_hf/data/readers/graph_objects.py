"""Read the graph objects of NetworkX, PyTorch Geometric (PyG) and PyKEEN, by duck typing."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import build_attribute_table
from cabkgc_hf.data.readers.columns import UNNAMED_RELATION
from cabkgc_hf.data.readers.layouts import NODE_COLUMNS, find_column_indices
from cabkgc_hf.data.readers.node_link import NodeLinkGraph, read_node_link
from cabkgc_hf.data.readers.rdf import RdfReader
from cabkgc_hf.data.readers.table_schemas import (
    ColumnSpec,
    Labels,
    ParsedContents,
    TableSchema,
    build_triple_schema,
)
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA, coerce_to_text, is_instance
from cabkgc_hf.errors import CabKgcError

_PYG_DEFAULT_RELATION = "to"  # the relation of `data["user", "movie"]`
_PYG_REVERSE_PREFIX = "rev_"  # of the edge types that `ToUndirected` adds


def read_graph_object(
    graph: Any, columns: ColumnSpec, schema: TableSchema
) -> ParsedContents | None:
    """Read a graph object of one of the three libraries, or return None for any other value.

    Args:
        graph: The value that the user gave as data.
        columns: The columns that the user chose among a NetworkX graph's edge attributes, or None.
        schema: The schema that `columns` gives.
    """
    if is_instance(graph, "networkx", "Graph"):
        contents = read_node_link(_list_networkx_records(graph), "the graph", columns, schema)
        contents.notes[0] = f"NetworkX; {contents.notes[0].removeprefix('Gephi layout; ')}"
        return contents
    if is_instance(graph, "torch_geometric.data.data", "BaseData"):
        return _read_pyg_data(graph)
    if is_instance(graph, "pykeen.triples", "CoreTriplesFactory"):
        return _read_triples_factory(graph)
    return None


def convert_graph_object(value: Any) -> Any:
    """Return the table of triples of a graph object, rdflib's included, or else `value` itself."""
    if is_instance(value, "rdflib", "Graph"):
        return RdfReader().read_rdflib(value).triples
    contents = read_graph_object(value, None, build_triple_schema(None))
    return contents.triples if contents else value


def _list_networkx_records(graph: Any) -> NodeLinkGraph:
    """List the nodes and edges as node-link JSON has them, with `str(node)` as a node's id."""

    def to_record(values: Mapping[Any, Any], **ids: Any) -> dict[str, str]:
        # An array, such as an embedding, is no attribute.
        texts = {
            str(key): coerce_to_text(value)
            for key, value in values.items()
            if not getattr(value, "ndim", 0)
        }
        return texts | {key: str(value) for key, value in ids.items()}

    if not graph.number_of_edges():
        raise CabKgcError("The NetworkX graph has no edges. Add at least one.")
    nodes = [to_record(values, id=node) for node, values in graph.nodes(data=True)]
    key, count = Counter(node["id"] for node in nodes).most_common(1)[0]
    if count > 1:
        raise CabKgcError(
            f"{count} nodes of the NetworkX graph have the text {key!r}, which is their id. "
            "Rename them with networkx.relabel_nodes."
        )
    edges = []
    for head, tail, *keys, values in graph.edges(
        data=True, **{"keys": True} if graph.is_multigraph() else {}
    ):
        edges.append(to_record(values, source=head, target=tail))
        if keys and isinstance(keys[0], str):  # the default keys are numbers
            edges[-1]["key"] = keys[0]
    for edge in edges if any("key" in edge for edge in edges) else ():
        edge.setdefault("key", UNNAMED_RELATION)
    return NodeLinkGraph(nodes, edges, edges if graph.is_directed() else [])


def _read_pyg_data(data: Any) -> ParsedContents:
    """Read a `HeteroData`, where node 7 of the type user is user:7, or a `Data`, where it is 7."""
    is_typed = is_instance(data, "torch_geometric.data", "HeteroData")
    edge_stores = dict(data.edge_items() if is_typed else [(("", "", ""), data.stores[0])])
    node_stores = dict(data.node_items() if is_typed else [("", data.stores[0])])
    edges = {edge_type: _get_edge_index(store) for edge_type, store in edge_stores.items()}
    tables, skipped_relations = [TRIPLE_ARROW_SCHEMA.empty_table()], []
    for (head_type, relation, tail_type), (heads, tails) in edges.items():
        forward_edges = edges.get(
            (tail_type, relation.removeprefix(_PYG_REVERSE_PREFIX), head_type), ()
        )
        if relation.startswith(_PYG_REVERSE_PREFIX) and np.array_equal(
            forward_edges, [tails, heads]
        ):
            skipped_relations.append(relation)
            continue
        name = UNNAMED_RELATION if relation in ("", _PYG_DEFAULT_RELATION) else relation
        relations = pa.repeat(name, len(heads))
        if not is_typed and "edge_type" in data:
            relations = _format_node_ids("", _to_numpy(data.edge_type))
        columns = _format_node_ids(head_type, heads), relations, _format_node_ids(tail_type, tails)
        tables.append(pa.table(columns, schema=TRIPLE_ARROW_SCHEMA))
    labels = Labels()
    for node_type in dict.fromkeys([*node_stores, *(key[end] for key in edges for end in (0, 2))]):
        used_counts = [
            int(index[row].max(initial=-1)) + 1
            for key, index in edges.items()
            for row in (0, 1)
            if key[2 * row] == node_type
        ]
        labels.update(_read_node_store(node_type, node_stores.get(node_type), used_counts))
    note = f"PyG {type(data).__name__}."
    if skipped_relations:
        note += f" Reverse edges passed over: {', '.join(skipped_relations)}."
    return ParsedContents(pa.concat_tables(tables), labels, notes=[note])


def _get_edge_index(store: Any) -> np.ndarray:
    """Return the `edge_index` of a PyG edge store, of shape (2, edges)."""
    if "edge_label_index" in store:
        raise CabKgcError(
            "The PyG graph has an `edge_label_index`, so it is one part of a link split, and its "
            "`edge_index` is not that part's facts. Give the graph from before RandomLinkSplit."
        )
    index = _to_numpy(store["edge_index"]) if "edge_index" in store else None
    if index is None or index.ndim != 2 or len(index) != 2 or index.dtype.kind not in "iu":
        raise CabKgcError(
            "Each edge type of a PyG graph needs an integer `edge_index` of shape (2, edges), but "
            f"one has {store!s:.150}. Give the graph from before ToSparseTensor, or transpose it."
        )
    return index


def _read_node_store(node_type: str, store: Any, used_counts: list[int]) -> Labels:
    """Read the one-dimensional fields of a PyG node store, as names and attribute values.

    Args:
        node_type: The type of the nodes, or "" in a graph without types.
        store: The store, or None if only edges mention `node_type`.
        used_counts: For each edge endpoint of this type, its highest index plus one.
    """
    fields = {
        key: _to_numpy(values)
        for key, values in (store or {}).items()
        if getattr(values, "ndim", int(isinstance(values, list | tuple))) == 1
        and not (key.endswith("_mask") or key.startswith("edge_"))
    }
    with warnings.catch_warnings(action="ignore"):  # PyG warns if it must infer `num_nodes`
        declared_count = getattr(store, "num_nodes", None)
    node_count = max([declared_count or max(map(len, fields.values()), default=0), *used_counts])
    ids = _format_node_ids(node_type, np.arange(node_count))
    columns = {
        key: pa.array(values if values.dtype != object else map(coerce_to_text, values))
        for key, values in fields.items()
        if values.shape == (node_count,)
    }
    keys, names = list(columns), [""] * node_count
    for index in find_column_indices((*NODE_COLUMNS["name"], "names"), keys):
        if pa.types.is_string(columns[keys[index]].type):
            names = columns.pop(keys[index]).to_pylist()
            break
    return Labels(
        dict(zip(ids.to_pylist(), names, strict=True)),
        entity_types={key: [node_type] for key in ids.to_pylist()} if node_type else {},
        attributes=[build_attribute_table(ids, columns)],
    )


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple):
        return np.fromiter(values, object, len(values))
    return (
        values.numpy(force=True) if is_instance(values, "torch", "Tensor") else np.asarray(values)
    )


def _format_node_ids(node_type: str, indices: np.ndarray) -> pa.Array:
    ids = pa.array(indices).cast(pa.string())
    return pc.binary_join_element_wise(node_type, ids, ":") if node_type else ids


def _read_triples_factory(factory: Any) -> ParsedContents:
    """Read a PyKEEN factory. Its labels are the ids, or else its indices are."""

    def list_labels(attribute: str, count: int) -> pa.Array:
        labels = getattr(factory, attribute, {})
        return pa.array([str(labels.get(index, index)) for index in range(count)], pa.string())

    entities = list_labels("entity_id_to_label", factory.num_entities)
    relations = list_labels("relation_id_to_label", factory.real_num_relations)
    heads, relation_indices, tails = _to_numpy(factory.mapped_triples).T
    columns = entities.take(heads), relations.take(relation_indices), entities.take(tails)
    is_isolated = np.bincount(np.concatenate([heads, tails]), minlength=len(entities)) == 0
    labels = Labels(dict.fromkeys(entities.filter(is_isolated).to_pylist(), ""))
    # A `TriplesNumericLiteralsFactory` stores a missing value as 0.
    literals = {
        str(attribute): pa.array(values := factory.numeric_literals[:, index], mask=values == 0)
        for attribute, index in getattr(factory, "literals_to_id", {}).items()
    }
    labels.attributes.append(build_attribute_table(entities, literals))
    note = f"PyKEEN {type(factory).__name__}."
    return ParsedContents(pa.table(columns, schema=TRIPLE_ARROW_SCHEMA), labels, notes=[note])
