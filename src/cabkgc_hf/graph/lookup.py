"""Conversion of user-supplied ids, or else exact names, to vocabulary indices."""

import logging
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.assembly import find_unicode_variants
from cabkgc_hf.data.deduplication import factorize_columns
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.iris import get_local_name
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.data.value_relations import convert_to_attributes, list_relations, restore_relations
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import to_directed_relation
from cabkgc_hf.graph.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def encode_triples(triples: Any, entities: Vocabulary, relations: Vocabulary) -> np.ndarray:
    """Encode string triples as an (n, 3) integer array, preserving their order.

    Each id that a vocabulary lacks gets a distinct negative value within its column.
    """
    columns = []
    vocabularies = entities, relations, entities
    for column, vocabulary in zip(to_triple_table(triples).columns, vocabularies, strict=True):
        ids, positions = factorize_columns(column)
        indices = vocabulary.get_indices(ids)
        indices = np.where(indices < 0, -1 - np.arange(len(indices), dtype=np.int32), indices)
        columns.append(indices[positions])
    heads, positions, tails = columns
    return np.stack([heads, to_directed_relation(positions), tails], 1)


def remap_entities(triples: np.ndarray, old: KnowledgeGraph, new: KnowledgeGraph) -> np.ndarray:
    """Return triples of `old` with the entity indices of `new`, or -1 where it lacks the entity."""
    remapped = triples.copy()
    remapped[:, ::2] = new.entities.get_indices(old.entities.ids)[triples[:, ::2]]
    return remapped


def map_names_to_ids(
    texts: list[str], vocabulary: Vocabulary, named_ids: Container[str] = ()
) -> dict[str, str]:
    """Map each of `texts` that is no id, but a name or a Unicode variant of an id, to that id.

    Args:
        texts: Ids or names.
        vocabulary: The vocabulary to search.
        named_ids: Texts that have a name themselves, and so are ids even if `vocabulary` lacks
            them.

    Raises:
        CabKgcError: If several ids share one of the names.
    """
    missing = (texts[position] for position in np.flatnonzero(vocabulary.get_indices(texts) < 0))
    unknown = {text for text in missing if text not in named_ids}
    if not unknown:
        return {}
    names = sorted(unknown.intersection(vocabulary.names))
    ids = {name: vocabulary.ids[vocabulary.resolve(name)] for name in names}
    return _map_unicode_variants(unknown, vocabulary) | ids


def _map_unicode_variants(texts: set[str], vocabulary: Vocabulary) -> dict[str, str]:
    """Map each of `texts` that differs from an id only as `find_unicode_variants` allows to it."""
    cells = pa.chunked_array([pa.array(texts, pa.string()), vocabulary.ids.array.cast(pa.string())])
    variants = find_unicode_variants([pa.table(dict.fromkeys(TRIPLE_COLUMNS, cells))])
    known = (text for text in (*variants, *variants.values()) if text in vocabulary)
    ids = {variants.get(text, text): text for text in known}
    return {text: ids[key] for text in texts if (key := variants.get(text, text)) in ids}


def resolve_split_names(data: GraphData, graph: KnowledgeGraph) -> GraphData:
    """Return `data` with the names in its splits replaced by the ids of `graph`."""
    data = _align_value_relations(data, graph)
    splits = {name: resolve_triple_names(table, graph, data) for name, table in data.splits.items()}
    if any(not splits[name].equals(table) for name, table in data.splits.items()):
        logger.info("Names were taken for the ids that they belong to.")
    return replace(data, splits=splits)


def resolve_triple_names(triples: pa.Table, graph: KnowledgeGraph, data: GraphData) -> pa.Table:
    """Return `triples`, a table of `data`, with names replaced by the ids of `graph`."""
    entity_lookup = graph.entities, data.entity_names
    lookups = entity_lookup, (graph.relations, data.relation_names), entity_lookup
    columns = [
        replace_names(column, *lookup)
        for column, lookup in zip(triples.columns, lookups, strict=True)
    ]
    return pa.table(columns, schema=triples.schema)


def replace_names(
    column: pa.ChunkedArray, vocabulary: Vocabulary, named_ids: Container[str]
) -> pa.ChunkedArray:
    """Replace the names in `column` by their ids. The arguments are as in `map_names_to_ids`."""
    if not (ids := map_names_to_ids(pc.unique(column).to_pylist(), vocabulary, named_ids)):
        return column
    positions = pc.index_in(column, pa.array(ids.keys(), column.type))
    return pc.coalesce(pc.take(pa.array(ids.values(), column.type), positions), column)


def _align_value_relations(data: GraphData, graph: KnowledgeGraph) -> GraphData:
    """Make each relation of `data` an attribute or a relation, as it is in `graph`.

    A few new triples cannot show whether their tails are values.
    """
    relations = {*graph.relations.ids, *graph.relations.names}
    data = restore_relations(data, relations.intersection(list_relations(data.value_triples)))
    if (attributes := graph.attributes.list_measured_attributes()) and not data.is_review_list:
        new_relations = set(list_relations(data.splits)) - relations
        data = convert_to_attributes(data, new_relations.intersection(attributes))
    # A head that has only values is listed as its own name, but may be the name of an entity.
    heads = {key for table in data.value_triples.values() for key in table["head"].to_pylist()}
    unnamed_heads = [key for key in heads if data.entity_names.get(key) == key]
    if not (ids := map_names_to_ids(unnamed_heads, graph.entities)):
        return data
    names = {key: name for key, name in data.entity_names.items() if key not in ids}
    return replace(data, entity_names={key: key for key in ids.values()} | names)


def drop_placeholder_names(names: dict[str, str], old: Vocabulary) -> dict[str, str]:
    """Drop names that only repeat an existing id or its last IRI segment, so they replace none."""
    is_new = old.get_indices(list(names)) < 0
    return {
        item_id: name
        for (item_id, name), is_new_id in zip(names.items(), is_new, strict=True)
        if is_new_id or name not in (item_id, get_local_name(item_id))
    }
