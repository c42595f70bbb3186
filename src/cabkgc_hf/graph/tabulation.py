"""Conversion of a graph, and of the difference between two graphs, to the writers' inputs."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from cabkgc_hf.data.attributes import VALUE_TYPES
from cabkgc_hf.data.splitting import SPLITS
from cabkgc_hf.data.writers.graph_tables import GraphChanges, GraphTables, Triple
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import is_triple_in, to_relation_index
from cabkgc_hf.graph.vocabulary import Vocabulary


def tabulate_graph(
    graph: KnowledgeGraph, descriptions: Mapping[str, str] | None = None
) -> GraphTables:
    """Return all known triples of `graph`, sorted by index, with its names and annotations."""
    triples = _sort_triples(graph.known_triples)
    splits = None
    if not graph.split_by_hash and len(graph.held_out_triples):
        indices = np.zeros(len(triples), np.int8)
        for index, name in enumerate(SPLITS):
            indices[is_triple_in(triples, graph.splits[name])] = index
        splits = pa.array(SPLITS).take(indices)
    triples[:, 1] = to_relation_index(triples[:, 1])
    entities, relations, attributes = (
        pa.table({"id": vocabulary.ids.array, "name": vocabulary.names.array})
        for vocabulary in (graph.entities, graph.relations, graph.attributes.vocabulary)
    )
    values = graph.attributes
    attributes = attributes.append_column("type", pa.array(VALUE_TYPES).take(values.types))
    value_table = pa.table(
        {
            "entity": values.entity_indices,
            "attribute": values.attribute_indices,
            "value": values.texts.array.take(values.text_indices),
        }
    )
    return GraphTables(
        entities,
        relations,
        triples,
        splits,
        graph.types,
        attributes,
        value_table,
        descriptions or {},
        graph.axioms,
    )


def tabulate_changes(
    graph: KnowledgeGraph, added: np.ndarray, removed: np.ndarray, old_entity_count: int
) -> GraphChanges:
    """Decode changes to string ids.

    Args:
        graph: The graph after the changes.
        added: Its new triples, of shape (n, 3).
        removed: The triples that it no longer has, in its indices.
        old_entity_count: The number of entities before the changes, which keep their indices.
    """

    def decode_triples(triples: np.ndarray) -> list[Triple]:
        heads, relations, tails = _sort_triples(triples).T
        return list(
            zip(
                graph.entities.ids.array.take(heads).to_pylist(),
                graph.relations.ids.array.take(to_relation_index(relations)).to_pylist(),
                graph.entities.ids.array.take(tails).to_pylist(),
                strict=True,
            )
        )

    entities = np.unique(added[:, ::2])
    return GraphChanges(
        decode_triples(added),
        decode_triples(removed),
        _select_names(graph.entities, entities),
        list(_select_names(graph.entities, entities[entities >= old_entity_count])),
    )


def _sort_triples(triples: np.ndarray) -> np.ndarray:
    return triples[np.lexsort(triples.T[::-1])]


def _select_names(vocabulary: Vocabulary, indices: np.ndarray) -> dict[str, str]:
    ids, names = (
        texts.array.take(indices).to_pylist() for texts in (vocabulary.ids, vocabulary.names)
    )
    return dict(zip(ids, names, strict=True))
