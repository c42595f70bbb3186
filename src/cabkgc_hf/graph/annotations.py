"""A data set's annotations: entity types, attributes, axioms, labeled negatives and verdicts."""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cabkgc_hf.data.axioms import get_axiom_relations, remap_axiom_relations
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.errors import CabKgcError, format_count
from cabkgc_hf.graph.attributes import AttributeValues
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import (
    drop_placeholder_names,
    encode_triples,
    map_names_to_ids,
    replace_names,
    resolve_triple_names,
)
from cabkgc_hf.graph.triples import (
    create_empty_triples,
    deduplicate_triples,
    intersect_triples,
    is_triple_in,
    subtract_triples,
    union_triples,
)
from cabkgc_hf.graph.verdicts import remove_rejected

logger = logging.getLogger(__name__)


def apply_annotations(graph: KnowledgeGraph, data: GraphData) -> KnowledgeGraph:
    """Add the types, attributes and negatives of `data` to `graph`, and remove rejected triples."""
    if data.entity_types:
        graph = replace(graph, types=_merge_types(graph, data))
    graph = remove_rejected(replace(graph, attributes=_merge_attributes(graph, data)), data)
    new_negatives = _encode_labeled_negatives(graph, data)
    if len(new_negatives) and (
        conflict_count := is_triple_in(new_negatives, graph.known_triples).sum()
    ):
        logger.warning("False facts left out, since they are facts too: %d.", conflict_count)
    negatives = union_triples(graph.labeled_negatives, new_negatives)
    # probabilities are fitted to them, so test triples must not filter them
    if len(negatives):
        negatives = subtract_triples(
            subtract_triples(negatives, graph.evaluation_context), graph.splits["validation"]
        )
    confirmed = graph.confirmed_triples
    if len(data.accepted_facts) or len(confirmed):
        accepted = _encode_table(data.accepted_facts, graph, data)
        confirmed = intersect_triples(union_triples(confirmed, accepted), graph.known_triples)
    return replace(graph, labeled_negatives=negatives, confirmed_triples=confirmed)


def add_axioms(graph: KnowledgeGraph, data: GraphData) -> KnowledgeGraph:
    """Add the axioms of `data` to `graph`. They may refer to a relation by name instead of id."""
    if not data.axioms:
        return graph
    properties = sorted(
        {property_id for axiom in data.axioms for property_id in get_axiom_relations(axiom)}
    )
    ids = map_names_to_ids(properties, graph.relations, data.relation_names)
    axioms = {remap_axiom_relations(axiom, ids) for axiom in data.axioms}
    axiom_properties = (get_axiom_relations(axiom) for axiom in axioms)
    used = {
        property_id
        for property_ids in axiom_properties
        if any(map(graph.relations.__contains__, property_ids))
        for property_id in property_ids
    }
    if unused := [
        property_id for property_id in properties if ids.get(property_id, property_id) not in used
    ]:
        # A property with literal values has no triples either.
        level = logging.INFO if data.literals_skipped or data.value_triples else logging.WARNING
        count_text = format_count(len(unused), "relation")
        logger.log(
            level, "The schema speaks of %s that no fact has, such as %r.", count_text, unused[0]
        )
    return replace(graph, axioms=tuple(sorted({*graph.axioms, *axioms})))


def _merge_types(graph: KnowledgeGraph, data: GraphData) -> dict[str, list[int]]:
    """Return the members of each type. An entity's new types replace its old ones."""
    texts = list(data.entity_types)
    ids = map_names_to_ids(texts, graph.entities, data.entity_names)
    indices = graph.entities.get_indices([ids.get(text, text) for text in texts]).tolist()
    typed_entities = {index for index in indices if index >= 0}
    if not typed_entities:
        raise CabKgcError(
            f"The types use no id or name of the graph. Unknown entity {texts[0]!r}. "
            + graph.entities.format_suggestion(texts[0])
        )
    members = defaultdict(
        set,
        {
            type_id: set(old_members) - typed_entities
            for type_id, old_members in graph.types.items()
        },
    )
    for index, type_ids in zip(indices, data.entity_types.values(), strict=True):
        for type_id in type_ids if index >= 0 else ():
            members[type_id].add(index)
    return {type_id: sorted(members[type_id]) for type_id in sorted(members) if members[type_id]}


def _merge_attributes(graph: KnowledgeGraph, data: GraphData) -> AttributeValues:
    """Return the values of `graph`, updated with those of `data` whose entities it has."""
    if data.excludes_attributes:
        return AttributeValues()
    if not len(table := data.get_attributes_with_splits()):
        return graph.attributes
    vocabulary = graph.attributes.vocabulary
    if len(vocabulary):
        attribute_ids = replace_names(table["attribute"], vocabulary, data.attribute_names)
        table = table.set_column(1, "attribute", attribute_ids)
    indices = graph.entities.get_indices(table["entity"].combine_chunks())
    if (is_unknown := indices < 0).any():
        ids = replace_names(table["entity"].filter(is_unknown), graph.entities, data.entity_names)
        indices[is_unknown] = graph.entities.get_indices(ids.combine_chunks())
    if unknown_count := int((indices < 0).sum()):
        text = table["entity"][int(indices.argmin())].as_py()
        table, indices = table.filter(indices >= 0), indices[indices >= 0]
        cause = f"Unknown entity {text!r}. {graph.entities.format_suggestion(text)}"
        if data.attribute_source and not len(table):
            raise CabKgcError(f"{data.attribute_source} uses no id or name of the graph. {cause}")
        # RDF has literals about resources that are in no triple, such as the document itself.
        is_expected = data.literals_skipped and not data.attribute_source
        logger.log(
            logging.INFO if is_expected else logging.WARNING,
            "Attribute values left out, for an unknown id or name: %d. %s",
            unknown_count,
            cause,
        )
    names = drop_placeholder_names(data.attribute_names, vocabulary)
    return graph.attributes.update(table, indices, graph.entities, names)


def _encode_labeled_negatives(graph: KnowledgeGraph, data: GraphData) -> np.ndarray:
    """Encode the labeled negatives whose entities and relation are all in `graph`."""
    table = pa.concat_tables([data.false_facts, data.rejected_facts])
    if not len(table):  # a lookup would hash every id of the graph
        return create_empty_triples()
    triples = _encode_table(table, graph, data)
    is_usable = (triples >= 0).all(1)
    if is_usable.all():
        return deduplicate_triples(triples)
    row, column = np.argwhere(triples < 0)[0].tolist()
    text = table[column][row].as_py()
    vocabulary = graph.relations if column == 1 else graph.entities
    cause = f"Unknown {vocabulary.item_type} {text!r}. {vocabulary.format_suggestion(text)}"
    # Rows that a triple file labels as false may legitimately mention entities that no true row
    # has.
    may_be_intentional = len(data.rejected_facts) >= len(data.false_facts) or (triples >= 0).any()
    if not is_usable.any() and not (len(data["train"]) and may_be_intentional):
        raise CabKgcError(f"The false facts use no id or name that fits the graph. {cause}")
    excluded_count = len(np.unique(triples[~is_usable], axis=0))
    logger.warning("False facts left out, for an unknown id or name: %d. %s", excluded_count, cause)
    return deduplicate_triples(triples[is_usable])


def _encode_table(table: pa.Table, graph: KnowledgeGraph, data: GraphData) -> np.ndarray:
    return encode_triples(resolve_triple_names(table, graph, data), graph.entities, graph.relations)
