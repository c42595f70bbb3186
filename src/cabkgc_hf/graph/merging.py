"""Merging of new data into a model's graph, either adding to its triples or replacing them.

A triple keeps its split, and the graph records which triples were trained on, so that none of them
is ever scored as held out. Both entry points take three steps: encode the old graph and the data
with common vocabularies (`_extend_graph`), assign the data's triples to splits, and apply the
annotations (`_finalize_graph`).
"""

import dataclasses
import logging

import numpy as np

from cabkgc_hf.data.axioms import RESTRICTED_CLASS
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.annotations import add_axioms, apply_annotations
from cabkgc_hf.graph.attributes import AttributeValues
from cabkgc_hf.graph.construction import collect_ids
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import drop_placeholder_names, encode_triples, resolve_split_names
from cabkgc_hf.graph.splits import (
    Splits,
    align_with_saved_splits,
    apply_splits,
    assign_splits_by_entity,
    colocate_equivalents,
    hold_out_target_only,
    infer_equivalences_with,
)
from cabkgc_hf.graph.triples import (
    create_empty_triples,
    intersect_triples,
    is_triple_in,
    subtract_triples,
    union_triples,
)
from cabkgc_hf.graph.verdicts import accept_triples, carry_over_rejections, expand_rejections
from cabkgc_hf.runtime.limits import check_limits

logger = logging.getLogger(__name__)


def add_context_triples(old: KnowledgeGraph, data: GraphData, replace: bool) -> KnowledgeGraph:
    """Add the triples of `data` as context, except those that its own splits hold out.

    Args:
        old: The model's graph.
        data: The new data.
        replace: Whether to remove the entities and triples that `data` lacks.
    """
    data = resolve_split_names(data, old)
    context_data = data
    if not data.split_by_hash:
        context_data = dataclasses.replace(data, splits={"train": data["train"]})
    graph, data_splits = _extend_graph(old, context_data, replace)
    trained_triples, triples = graph.trained_triples, union_triples(*data_splits.values())
    if replace:
        # Predictions read a hash split, so it must not keep triples that the user holds out.
        tables = (context_data if old.split_by_hash else data).splits.values()
        listed = [encode_triples(table, graph.entities, graph.relations) for table in tables]
        graph = _retain_triples(graph, triples, held_out=np.concatenate(listed))
    restored = subtract_triples(
        intersect_triples(graph.dropped_triples, triples), graph.held_out_triples
    )
    graph = dataclasses.replace(graph, splits=_merge_splits(graph.splits, {"train": restored}))
    added = union_triples(graph.added_triples, subtract_triples(triples, graph.prediction_context))
    return _finalize_graph(
        dataclasses.replace(graph, added_triples=added),
        data,
        trained_triples,
        asserted_triples=triples,
    )


def add_training_triples(old: KnowledgeGraph, data: GraphData, replace: bool) -> KnowledgeGraph:
    """Return the graph for continued training, including the triples added since the last run.

    Args:
        old: The model's graph.
        data: The new data.
        replace: Whether to remove the entities and triples that `data` lacks.
    """
    if old.split_by == "time":
        raise CabKgcError(
            "A model that was split by time keeps no dates, so it cannot tell which new facts may "
            "train. Train anew on all of the facts, without --from, or use `cabkgc add`."
        )
    data = resolve_split_names(data, old)
    graph, data_splits = _extend_graph(old, data, replace)
    trained_triples, triples = graph.trained_triples, union_triples(*data_splits.values())
    if replace:
        graph = _retain_triples(graph, triples, held_out=triples)
    if not data.split_by_hash and len(data_splits["validation"]) + len(data_splits["test"]):
        graph, triples = _adopt_user_splits(graph, data_splits), data_splits["train"]
    elif graph.split_by_hash:
        graph = _extend_hash_split(graph, data_splits)
    else:
        graph = _extend_user_training_split(graph, triples)
    graph = _finalize_graph(graph, data, trained_triples, asserted_triples=triples)
    if not len(graph.splits["train"]):
        raise CabKgcError(
            f"The model holds out every fact of {data.source}, so none is left to train on. "
            "Give more facts, or leave out --replace."
        )
    return graph


def _adopt_user_splits(graph: KnowledgeGraph, data_splits: Splits) -> KnowledgeGraph:
    """Apply the user's `data_splits`, which override the triples' previous splits."""
    listed = union_triples(*data_splits.values())
    splits = {name: subtract_triples(triples, listed) for name, triples in graph.splits.items()}
    if graph.split_by_hash:
        # A hash split cannot coexist with a user's split: predictions would have to read it.
        logger.info("The data's own held-out facts take the place of the model's hash split.")
        all_triples = union_triples(*splits.values())
        splits = dict.fromkeys(splits, create_empty_triples()) | {"train": all_triples}
    added = subtract_triples(graph.added_triples, listed)
    graph = dataclasses.replace(
        graph,
        splits=_merge_splits(splits, data_splits),
        split_by_hash=False,
        split_by="fact",
        added_triples=added,
    )
    return _extend_user_training_split(graph, create_empty_triples())


def _extend_hash_split(graph: KnowledgeGraph, data_splits: Splits) -> KnowledgeGraph:
    """Assign new triples by hash and added triples to training, unless that would leak."""
    proposed, assigned = {}, graph.added_triples
    # A triple may be in two splits, once by id and once by name.
    for name, triples in data_splits.items():
        proposed[name] = subtract_triples(triples, np.concatenate([graph.known_triples, assigned]))
        assigned = np.concatenate([assigned, proposed[name]])
    proposed = _merge_splits(proposed, {"train": graph.added_triples})
    if graph.is_split_by_entity:
        proposed = assign_splits_by_entity(graph, assigned)
    elif graph.target_relation is not None:
        equivalences = infer_equivalences_with(graph, assigned)
        proposed = colocate_equivalents(graph, hold_out_target_only(graph, proposed), equivalences)
    splits = _merge_splits(graph.splits, align_with_saved_splits(graph, proposed))
    if graph.axioms:  # `data` may have introduced the axioms
        splits = colocate_equivalents(graph, splits, graph.declared_equivalences)
    return apply_splits(dataclasses.replace(graph, added_triples=create_empty_triples()), splits)


def _extend_user_training_split(graph: KnowledgeGraph, triples: np.ndarray) -> KnowledgeGraph:
    """Train on new and added triples. Held-out triples and their equivalents stay context only."""
    new_triples = union_triples(graph.added_triples, subtract_triples(triples, graph.known_triples))
    is_held_out = is_triple_in(
        new_triples,
        infer_equivalences_with(graph, new_triples).append_equivalents(graph.held_out_triples),
    )
    splits = _merge_splits(graph.splits, {"train": new_triples[~is_held_out]})
    return dataclasses.replace(graph, splits=splits, added_triples=new_triples[is_held_out])


def _merge_splits(splits: Splits, other_splits: Splits) -> Splits:
    return splits | {
        name: union_triples(splits[name], triples) for name, triples in other_splits.items()
    }


def _retain_triples(
    graph: KnowledgeGraph, triples: np.ndarray, held_out: np.ndarray
) -> KnowledgeGraph:
    """Keep the context triples that are in `triples`, and the held-out ones in `held_out`."""
    splits = {
        name: intersect_triples(old_triples, triples if name == "train" else held_out)
        for name, old_triples in graph.splits.items()
    }
    dropped = subtract_triples(graph.trained_triples, splits["train"])
    return dataclasses.replace(
        graph,
        splits=splits,
        added_triples=intersect_triples(graph.added_triples, triples),
        dropped_triples=dropped,
    )


def _finalize_graph(
    graph: KnowledgeGraph,
    data: GraphData,
    trained_triples: np.ndarray,
    asserted_triples: np.ndarray,
) -> KnowledgeGraph:
    """Apply the annotations of `data`, and update `dropped_triples`.

    Args:
        graph: The merged graph.
        data: The new data.
        trained_triples: The triples on which the weights were trained.
        asserted_triples: Triples that cease to be labeled negatives, unless a verdict rejects them.
    """
    asserted_triples = subtract_triples(asserted_triples, graph.rejected_triples)
    negatives = subtract_triples(graph.labeled_negatives, asserted_triples)
    graph = apply_annotations(dataclasses.replace(graph, labeled_negatives=negatives), data)
    dropped = subtract_triples(trained_triples, graph.splits["train"])
    return dataclasses.replace(graph, dropped_triples=dropped)


def _extend_graph(
    old: KnowledgeGraph, data: GraphData, replace: bool
) -> tuple[KnowledgeGraph, Splits]:
    """Return the old graph and the splits of `data`, encoded with vocabularies that cover both.

    The splits include the equivalents of accepted triples. With `replace`, an entity that `data`
    lacks is removed with all its triples.
    """
    entity_ids, relation_ids = collect_ids(data)
    entity_names = drop_placeholder_names(data.entity_names, old.entities)
    relation_names = drop_placeholder_names(data.relation_names, old.relations)
    entities = old.entities.merge(entity_ids, entity_names, keep_unlisted=not replace)
    relations = old.relations.merge(relation_ids, relation_names, keep_unlisted=True)
    data_splits = {
        name: encode_triples(table, entities, relations) for name, table in data.splits.items()
    }
    triple_count = sum(map(len, data_splits.values())) + (0 if replace else len(old.known_triples))
    check_limits(entities=len(entities), relations=len(relations), facts=triple_count)
    new_indices = entities.get_indices(old.entities.ids)

    def remap_triples(triples: np.ndarray) -> np.ndarray:
        triples = np.stack(
            [new_indices[triples[:, 0]], triples[:, 1], new_indices[triples[:, 2]]], 1
        )
        return union_triples(triples[(triples >= 0).all(1)])

    types = {type_id: new_indices[members] for type_id, members in old.types.items()}
    has_ontology = any(axiom_type != RESTRICTED_CLASS for _, axiom_type, _ in data.axioms)
    graph = dataclasses.replace(
        old,
        entities=entities,
        relations=relations,
        splits={name: remap_triples(triples) for name, triples in old.splits.items()},
        source=data.source if replace else old.source,
        added_triples=remap_triples(old.added_triples),
        dropped_triples=remap_triples(old.dropped_triples),
        labeled_negatives=remap_triples(old.labeled_negatives),
        axioms=() if replace and has_ontology else old.axioms,
        attributes=AttributeValues()
        if replace and len(data.attributes)
        else old.attributes.remap_entities(old.entities, entities),
        latest_triples=remap_triples(old.latest_triples),
        confirmed_triples=remap_triples(old.confirmed_triples),
        types={
            type_id: indices[indices >= 0].tolist()
            for type_id, indices in types.items()
            if (indices >= 0).any()
        },
    )
    graph = add_axioms(carry_over_rejections(old, graph), data)
    graph = expand_rejections(graph, np.concatenate(list(data_splits.values())))
    graph, equivalents = accept_triples(graph, data)
    return graph, data_splits | {"train": np.concatenate([data_splits["train"], equivalents])}
