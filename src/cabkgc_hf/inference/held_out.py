"""Select the triples that `evaluate` scores, and those that it filters out."""

import logging
from typing import Any, NamedTuple

import numpy as np

from cabkgc_hf.data.assembly import SPLIT_ALIASES
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import encode_triples, resolve_split_names
from cabkgc_hf.graph.splits import Splits, align_with_saved_splits, assign_splits_by_entity
from cabkgc_hf.graph.triples import (
    create_empty_triples,
    intersect_triples,
    is_triple_in,
    subtract_triples,
    to_relation_index,
    union_triples,
)

logger = logging.getLogger(__name__)

WHOLE_FILE_SPLIT = "all"  # the only split of a file whose triples are all scored


class EvaluationTriples(NamedTuple):
    """The triples of one evaluation.

    Attributes:
        source: The name of the data source.
        split: The name of the split.
        relations: The relations that may be scored, as the ids that triples use.
        triples: Shape (triples, 3). An id that the model lacks is negative.
        true_triples: Every triple of the model or of the data.
        excluded_count: The number of the split's triples that the model was trained on.
        leaking_triples: Triples added since training that are equivalent to scored triples.
    """

    source: str
    split: str
    relations: np.ndarray
    triples: np.ndarray
    true_triples: np.ndarray
    excluded_count: int
    leaking_triples: np.ndarray


def select_evaluation_triples(
    graph: KnowledgeGraph, data: GraphData | None, split: str, relations: Any = None
) -> EvaluationTriples:
    """Select the triples of `split` that can measure the model.

    Args:
        graph: The model's graph.
        data: The data to score, or None for the splits of `graph`.
        split: The name of the split.
        relations: The relations to score. Defaults to the model's target relation, or to all.
    """
    if split not in SPLIT_ALIASES:
        raise CabKgcError(f"Unknown split {split!r}. Choose from {', '.join(graph.splits)}.")
    source, splits, split = graph.source, graph.splits, SPLIT_ALIASES[split]
    true_triples = graph.known_triples
    if data is not None:
        source, tables = data.source, resolve_split_names(data, graph).splits
        splits = {
            name: encode_triples(table, graph.entities, graph.relations)
            for name, table in tables.items()
        }
        data_triples = np.concatenate(list(splits.values()))
        true_triples = union_triples(true_triples, data_triples[(data_triples >= 0).all(1)])
        splits = _resolve_splits(graph, splits, data.split_by_hash, split)
        split = WHOLE_FILE_SPLIT if WHOLE_FILE_SPLIT in splits else split
    if not len(splits.get(split, ())):
        available = ", ".join(name for name, triples in splits.items() if len(triples))
        raise CabKgcError(
            f"{source if data else graph.source} has no facts in the split {split!r}. "
            + (f"It has: {available}." if available else "Give the data to score.")
            + " A few facts may be too few to hold any out." * graph.split_by_hash
        )
    triples, relation_ids = splits[split], graph.select_relations(relations)
    if relations is not None or graph.target_relation is not None:
        triples = triples[np.isin(triples[:, 1], relation_ids)]
        if not len(triples):
            labels = " or ".join(
                map(graph.relations.format_label, to_relation_index(relation_ids).tolist())
            )
            raise CabKgcError(
                f"The split {split!r} of {source} has no fact of the relation {labels}. Choose "
                "another split, or other relations with --relation."
            )
    if not (triples >= 0).all(1).any():
        raise CabKgcError(
            f"The model knows the ids of no fact in {source}. Give the data that it was trained "
            f"on, or `cabkgc add` the new graph; its entities include {graph.entities.ids[0]!r}."
        )
    if split == WHOLE_FILE_SPLIT:
        return EvaluationTriples(
            source, split, relation_ids, triples, true_triples, 0, create_empty_triples()
        )
    # A triple that is also in the data's train split is an overlap in the data, and is scored.
    held_out = subtract_triples(
        triples,
        subtract_triples(intersect_triples(triples, graph.trained_triples), splits["train"]),
    )
    if not len(held_out):
        raise CabKgcError(
            f"The model was trained on every fact in the split {split!r} of {source}, so they "
            "cannot measure it. Score other facts, or train a new model without --from."
        )
    if excluded_count := len(triples) - len(held_out):
        logger.warning("Facts not scored, since the model was trained on them: %d.", excluded_count)
    if graph.split_by_hash and split != "train":
        _warn_about_leaked_triples(graph, held_out[(held_out >= 0).all(1)])
    leaking_triples = subtract_triples(graph.find_added_equivalents(held_out), splits["train"])
    return EvaluationTriples(
        source, split, relation_ids, held_out, true_triples, excluded_count, leaking_triples
    )


def _resolve_splits(
    graph: KnowledgeGraph, splits: Splits, split_by_hash: bool, split: str
) -> Splits:
    """Keep explicit splits. Give a table that the model was trained on the model's splits."""
    triples, context = np.concatenate(list(splits.values())), graph.evaluation_context
    if graph.split_by != "fact" and is_triple_in(triples, graph.known_triples).all():
        split_by_hash = True  # the model's split has replaced any split of the data
    if not split_by_hash and (len(triples) > len(splits["train"]) or not graph.split_by_hash):
        return splits
    is_training_source = graph.split_by_hash and 2 * is_triple_in(context, triples).sum() > len(
        context
    )
    if is_training_source or 2 * is_triple_in(triples, graph.trained_triples).sum() > len(triples):
        if not graph.split_by_hash or graph.split_by == "time":  # no hash can assign new triples
            splits = dict.fromkeys(splits, create_empty_triples()) | {split: triples}
        elif graph.is_split_by_entity:
            has_known_ids = (triples >= 0).all(1)
            splits = assign_splits_by_entity(graph, triples[has_known_ids])
            splits[split] = np.concatenate([splits[split], triples[~has_known_ids]])
        aligned_splits = align_with_saved_splits(graph, splits)
        if is_training_source or len(aligned_splits[split]):
            return aligned_splits
    return {WHOLE_FILE_SPLIT: triples} if split_by_hash else splits


def _warn_about_leaked_triples(graph: KnowledgeGraph, triples: np.ndarray) -> None:
    """Warn if any of `triples` has an equivalent triple in the training split.

    A saved split is kept even if its relations became equivalent after it was made.
    """
    is_leaked = np.zeros(len(triples), bool)
    for rows, equivalents in graph.equivalences.iterate_equivalent_triples(triples):
        is_leaked[rows] |= is_triple_in(equivalents, graph.splits["train"])
    if is_leaked.any():
        logger.warning(
            "%d of the %d facts have an equivalent in the model's training split, which inflates "
            "the figures. For a split without that leak, train anew, without --from.",
            is_leaked.sum(),
            len(triples),
        )
