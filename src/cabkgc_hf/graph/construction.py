"""Construction of a `KnowledgeGraph`, with integer triples, from a data set."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.assembly import split_and_assemble
from cabkgc_hf.data.deduplication import factorize_columns
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.data.value_relations import list_relations, restore_relations
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.annotations import add_axioms, apply_annotations
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import encode_triples
from cabkgc_hf.graph.splits import (
    SPLIT_STRATEGIES,
    refine_hash_split,
    split_by_entity,
    split_by_time,
)
from cabkgc_hf.graph.triples import deduplicate_triples, to_directed_relation
from cabkgc_hf.graph.vocabulary import Vocabulary, normalize_text
from cabkgc_hf.runtime.limits import check_limits

logger = logging.getLogger(__name__)


def build_graph(
    data: GraphData,
    entities: Iterable[str] = (),
    target_relation: str | None = None,
    split_by: str | None = None,
) -> KnowledgeGraph:
    """Encode, split and annotate `data`.

    Args:
        data: The data set. The entities of all its splits and all named entities are included.
        entities: The ids of additional entities.
        target_relation: The id or name of the relation to predict, if there is only one.
        split_by: One of `SPLIT_STRATEGIES`. None is the same as "fact".
    """
    if not len(data["train"]):
        raise CabKgcError(f"{data.source} has no training facts. Give at least one.")
    if target_relation is not None:  # the user ranks its tails, so they are entities
        value_relations = list_relations(data.value_triples)
        target = normalize_text(target_relation)
        data = restore_relations(
            data, [key for key in value_relations if normalize_text(key) == target]
        )
    if target_relation is not None and not len(data["validation"]) + len(data["test"]):
        split_data = split_and_assemble(data.source, data["train"])
        data = replace(data, splits=split_data.splits, split_by_hash=True)
    vocabularies, triples = _encode_splits(data, entities)
    split_triples = np.split(
        triples, np.cumsum([len(table) for table in data.splits.values()])[:-1]
    )
    splits = dict(zip(data.splits, map(deduplicate_triples, split_triples), strict=True))
    graph = KnowledgeGraph(*vocabularies, splits, data.split_by_hash, data.source)
    if target_relation is not None:
        graph = replace(
            graph, target_relation=to_directed_relation(graph.relations.resolve(target_relation))
        )
    return apply_annotations(_apply_split_strategy(add_axioms(graph, data), data, split_by), data)


def _apply_split_strategy(
    graph: KnowledgeGraph, data: GraphData, split_by: str | None
) -> KnowledgeGraph:
    validate_split_strategy(split_by)
    if split_by in (None, "fact"):
        return refine_hash_split(graph)
    if not data.split_by_hash and len(graph.held_out_triples):
        logger.info("The data's own splits are joined, to be split by %s.", split_by)
    if split_by != "time":
        return split_by_entity(graph, str(split_by))
    if data.times is None:
        raise CabKgcError(
            f"{data.source} gives no time for its facts, so it cannot be split by time. Give a "
            "table with a column of dates, and name that with --time-column."
        )
    return split_by_time(graph, data.times)


def validate_split_strategy(split_by: str | None) -> None:
    """Raise `CabKgcError` unless `split_by` is None or one of `SPLIT_STRATEGIES`."""
    if split_by not in (None, *SPLIT_STRATEGIES):
        raise CabKgcError(
            f"Cannot split by {split_by!r}. Choose from {', '.join(SPLIT_STRATEGIES)}."
        )


def _encode_splits(
    data: GraphData, other_entities: Iterable[str]
) -> tuple[tuple[Vocabulary, Vocabulary], np.ndarray]:
    """Return the vocabularies and the concatenated triples of all splits. Hash each cell once."""
    table = pa.concat_tables(data.splits.values())
    entity_ids, entity_positions = factorize_columns(table["head"], table["tail"])
    relation_ids, relation_positions = factorize_columns(table["relation"])
    extra_ids = pa.array([*data.entity_names, *map(str, other_entities)], pa.string())
    entities = Vocabulary.build(
        "entity", pa.concat_arrays([entity_ids, extra_ids]), data.entity_names
    )
    relations = Vocabulary.build("relation", relation_ids, data.relation_names)
    check_limits(entities=len(entities), relations=len(relations), facts=len(table))
    heads, tails = entities.get_indices(entity_ids)[entity_positions].reshape(2, -1)
    relation_indices = relations.get_indices(relation_ids)
    directed_relations = to_directed_relation(relation_indices)[relation_positions]
    return (entities, relations), np.stack([heads, directed_relations, tails], 1)


def collect_ids(data: GraphData) -> tuple[set[str], set[str]]:
    """Return the entity ids of `data`, including all named entities, and its relation ids."""
    table = pa.concat_tables(data.splits.values())
    heads, relations, tails = (pc.unique(column).to_pylist() for column in table.columns)
    entities = {*heads, *tails, *data.entity_names}
    check_limits(entities=len(entities), relations=len(relations), facts=len(table))
    return entities, set(relations)


def encode_triples_strictly(triples: Any, graph: KnowledgeGraph) -> np.ndarray:
    """Encode triples as `encode_triples` does, but raise `CabKgcError` for an unknown id."""
    table = to_triple_table(triples)
    encoded = encode_triples(table, graph.entities, graph.relations)
    if (encoded < 0).any():
        row, column = np.argwhere(encoded < 0)[0].tolist()
        raise CabKgcError(
            f"The processor does not know the {table.column_names[column]} "
            f"{table[column][row].as_py()!r}. Give a trained model new entities and relations with "
            "`add` first. Build a new processor from all splits, or list them in `entities`."
        )
    return encoded
