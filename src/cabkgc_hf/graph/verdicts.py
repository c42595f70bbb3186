"""Applies a review's verdicts to a graph. A verdict covers a triple and its equivalent triples."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import encode_triples, remap_entities, resolve_triple_names
from cabkgc_hf.graph.ontology import build_verdict_equivalences
from cabkgc_hf.graph.splits import infer_equivalences_with
from cabkgc_hf.graph.triples import (
    create_empty_triples,
    intersect_triples,
    subtract_triples,
    union_triples,
)


class VerdictEffects(NamedTuple):
    """The changes that differ from the data's rows, as triples in the ids of the new graph."""

    equivalents_added: np.ndarray
    equivalents_removed: np.ndarray
    # asserted by the data, but an earlier rejection still applies
    still_rejected: np.ndarray


def accept_triples(graph: KnowledgeGraph, data: GraphData) -> tuple[KnowledgeGraph, np.ndarray]:
    """Lift the rejections that `data` overrules.

    Returns:
        The graph, and the equivalents of the accepted triples that it lacks.
    """
    if not len(data.accepted_facts):
        return graph, create_empty_triples()
    accepted = _encode_known_triples(graph, data, data.accepted_facts)
    equivalents = subtract_triples(
        union_triples(build_verdict_equivalences(graph).append_equivalents(accepted)), accepted
    )
    equivalents = subtract_triples(
        equivalents, _encode_known_triples(graph, data, data.rejected_facts)
    )
    lifted = np.concatenate([accepted, equivalents])
    missing = subtract_triples(equivalents, graph.known_triples)
    still_rejected = subtract_triples(graph.rejected_triples, lifted)
    return replace(graph, rejected_triples=still_rejected), missing


def expand_rejections(graph: KnowledgeGraph, incoming: np.ndarray) -> KnowledgeGraph:
    """Extend the earlier rejections to equivalent triples, before `incoming` triples are added."""
    if not len(graph.rejected_triples):
        return graph
    equivalences = build_verdict_equivalences(graph, infer_equivalences_with(graph, incoming))
    rejected = equivalences.append_equivalents(graph.rejected_triples)
    return replace(
        graph, rejected_triples=subtract_triples(union_triples(rejected), graph.known_triples)
    )


def carry_over_rejections(old: KnowledgeGraph, new: KnowledgeGraph) -> KnowledgeGraph:
    """Return `new` with the rejections of `old`, including those about entities that it lacks."""
    id_triples = [
        *old.inactive_rejections,
        *(tuple(old.get_triple_ids(triple).values()) for triple in old.rejected_triples),
    ]
    if not id_triples:
        return new
    triples = encode_triples(id_triples, new.entities, new.relations)
    is_active = (triples >= 0).all(1)
    restored = triples[is_active & (np.arange(len(triples)) < len(old.inactive_rejections))]
    return replace(
        new,
        rejected_triples=union_triples(triples[is_active]),
        labeled_negatives=union_triples(new.labeled_negatives, restored),
        inactive_rejections=tuple(compress(id_triples, ~is_active)),  # type: ignore[arg-type]
    )


def remove_rejected(graph: KnowledgeGraph, data: GraphData) -> KnowledgeGraph:
    """Return the graph without the triples that `data` or an earlier review rejects."""
    rejected = graph.rejected_triples
    if len(data.rejected_facts):
        listed = _encode_known_triples(graph, data, data.rejected_facts)
        # The same data may keep an equivalent triple.
        kept = _encode_known_triples(graph, data, pa.concat_tables(data.splits.values()))
        rejected = union_triples(
            rejected,
            listed,
            subtract_triples(build_verdict_equivalences(graph).append_equivalents(listed), kept),
        )
    if not len(rejected):
        return graph
    splits = {name: subtract_triples(triples, rejected) for name, triples in graph.splits.items()}
    added = subtract_triples(graph.added_triples, rejected)
    if not len(splits["train"]) + len(added):
        raise CabKgcError(
            f"With {data.source}, every training fact is rejected. Keep at least one."
        )
    types = dict(graph.types)
    is_typing = np.isin(rejected[:, 1], graph.find_term_relations("type"))
    for entity, _, entity_type in rejected[is_typing].tolist():
        if (type_id := graph.entities.ids[entity_type]) in types:
            types[type_id] = [member for member in types[type_id] if member != entity]
    types = {type_id: members for type_id, members in types.items() if members}
    return replace(
        graph, splits=splits, added_triples=added, types=types, rejected_triples=rejected
    )


def find_verdict_effects(
    old: KnowledgeGraph, new: KnowledgeGraph, data: GraphData
) -> VerdictEffects:
    """Compare the graph before and after `data` was merged into it."""
    if not len(new.rejected_triples) + len(data.accepted_facts):
        return VerdictEffects(
            create_empty_triples(), create_empty_triples(), create_empty_triples()
        )
    previous = remap_entities(old.known_triples, old, new)
    asserted = _encode_known_triples(new, data, pa.concat_tables(data.splits.values()))
    unlisted = subtract_triples(
        new.rejected_triples, _encode_known_triples(new, data, data.rejected_facts)
    )
    return VerdictEffects(
        subtract_triples(subtract_triples(new.known_triples, previous), asserted),
        intersect_triples(unlisted, previous),
        intersect_triples(new.rejected_triples, asserted),
    )


def _encode_known_triples(graph: KnowledgeGraph, data: GraphData, table: pa.Table) -> np.ndarray:
    """Return the rows of `table` whose entities and relation the graph has."""
    triples = encode_triples(
        resolve_triple_names(table, graph, data), graph.entities, graph.relations
    )
    return triples[(triples >= 0).all(1)]
