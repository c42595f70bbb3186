"""Assignment of triples to the training, validation and test splits.

A split can match the prediction task: one target relation, entities that have no triple of that
relation, or future triples. Triples that are later added to a model's graph without a user-defined
split are assigned so that no held-out triple leaks.
"""

import logging
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from cabkgc_hf.errors import CabKgcError, format_count
from cabkgc_hf.graph.equivalence import RelationEquivalences
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import encode_triples
from cabkgc_hf.graph.triples import (
    create_empty_triples,
    deduplicate_triples,
    hash_triples,
    is_triple_in,
    subtract_triples,
    to_relation_index,
    union_triples,
)
from cabkgc_hf.graph.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


Splits = dict[str, np.ndarray]


SPLIT_STRATEGIES = ("fact", "head", "tail", "time")
TRAIN, VALIDATION, TEST = range(3)  # indices into `KnowledgeGraph.splits`
# The time quantiles at which the reranker's, the validation and the test triples begin.
TIME_SPLIT_QUANTILES = 0.68, 0.8, 0.9


def infer_equivalences_with(graph: KnowledgeGraph, triples: np.ndarray) -> RelationEquivalences:
    """Return the relation equivalences that hold now, or after adding `triples` to `graph`."""
    extended_graph = replace(
        graph,
        added_triples=union_triples(
            graph.added_triples, subtract_triples(triples, graph.known_triples)
        ),
    )
    return graph.equivalences.merge(extended_graph.equivalences.pairs)


def align_with_saved_splits(graph: KnowledgeGraph, proposed: Splits) -> Splits:
    """Reassign the `proposed` triples to splits so that none leaks.

    The first rule that applies decides:

    1. A triple that is in a split of `graph`, or was trained on, stays there.
    2. A triple goes to the split of an equivalent triple.
    3. Any other triple goes to its proposed split.
    """
    split_names = list(graph.splits)
    triples = np.concatenate([proposed[name] for name in split_names])
    split_indices = np.repeat(
        np.arange(len(split_names)), [len(proposed[name]) for name in split_names]
    )
    # A triple with an unknown id has a negative index, and no equivalent in the graph.
    valid_rows = np.flatnonzero((triples >= 0).all(1))
    equivalences = infer_equivalences_with(graph, triples[valid_rows])
    split_indices[valid_rows] = split_indices[
        valid_rows[equivalences.find_representatives(triples[valid_rows])]
    ]
    saved_splits = graph.splits | {"train": graph.trained_triples}
    # Later assignments win, so the rules run in ascending priority, and "train" comes last.
    equivalent_triples = [
        (valid_rows[rows], lookup_triples)
        for rows, lookup_triples in equivalences.iterate_equivalent_triples(triples[valid_rows])
    ]
    for rule in (equivalent_triples, [(np.arange(len(triples)), triples)]):
        for name, (rows, lookup_triples) in product(("test", "validation", "train"), rule):
            split_indices[rows[is_triple_in(lookup_triples, saved_splits[name])]] = (
                split_names.index(name)
            )
    return {name: triples[split_indices == index] for index, name in enumerate(split_names)}


def compute_entity_splits(graph: KnowledgeGraph, pairs: np.ndarray) -> np.ndarray:
    """Return a split index for each (entity, relation) pair: 80/10/10 by a hash of their ids."""

    def hash_ids(vocabulary: Vocabulary, indices: np.ndarray) -> np.ndarray:
        unique_indices, positions = np.unique(indices, return_inverse=True)
        ids = vocabulary.ids.array.take(unique_indices).to_pylist()
        hashes = [xxh3_64_intdigest(item_id.encode()) >> 33 for item_id in ids]
        return np.array(hashes, np.int32)[positions]

    id_hashes = (
        hash_ids(graph.entities, pairs[:, 0]),
        hash_ids(graph.relations, to_relation_index(pairs[:, 1])),
    )
    deciles = (hash_triples(np.column_stack([*id_hashes, id_hashes[0]])) % 10).astype(int)
    return (deciles - 7).clip(min=TRAIN)


def assign_splits_by_entity(graph: KnowledgeGraph, triples: np.ndarray) -> dict[str, np.ndarray]:
    """Split `triples` by head or by tail. Equivalent triples are held out with an entity's own."""
    column = 0 if graph.split_by == "head" else 2

    def compute_split_indices(rows: np.ndarray) -> np.ndarray:
        return compute_entity_splits(graph, rows[:, [column, 1]]) * graph.has_target_relation(rows)

    split_indices = compute_split_indices(triples)
    for rows, equivalents in graph.equivalences.iterate_equivalent_triples(triples):
        split_indices[rows] = np.maximum(split_indices[rows], compute_split_indices(equivalents))
    return _group_by_split(graph, triples, split_indices)


def refine_hash_split(graph: KnowledgeGraph) -> KnowledgeGraph:
    """Adjust a per-triple hash split for the target relation and the declared equivalences."""
    if not graph.split_by_hash or (graph.target_relation is None and not graph.axioms):
        return graph
    splits = colocate_equivalents(
        graph, hold_out_target_only(graph, graph.splits), graph.equivalences
    )
    return apply_splits(graph, splits)


def hold_out_target_only(graph: KnowledgeGraph, splits: Splits) -> Splits:
    """Move the triples of relations other than the target to the training split."""
    triples, split_indices = _flatten_splits(splits)
    return _group_by_split(graph, triples, split_indices * graph.has_target_relation(triples))


def colocate_equivalents(
    graph: KnowledgeGraph, splits: Splits, equivalences: RelationEquivalences
) -> Splits:
    """Move equivalent triples to the split of the target's triple, or else of the first by id."""
    triples, split_indices = _flatten_splits(splits)
    rows = np.flatnonzero(equivalences.has_equivalents(triples))
    heads, relations, _ = triples[rows].T
    rows = rows[np.lexsort((heads, relations, ~graph.has_target_relation(triples[rows])))]
    split_indices[rows] = split_indices[rows[equivalences.find_representatives(triples[rows])]]
    return _group_by_split(graph, triples, split_indices)


def apply_splits(graph: KnowledgeGraph, splits: Splits) -> KnowledgeGraph:
    """Return the graph with `splits`. If they hold out every triple, all go to training."""
    if not len(splits["train"]):
        all_triples = union_triples(*splits.values())
        splits = dict.fromkeys(splits, create_empty_triples()) | {"train": all_triples}
    return replace(
        graph, splits={name: deduplicate_triples(triples) for name, triples in splits.items()}
    )


def _flatten_splits(splits: Splits) -> tuple[np.ndarray, np.ndarray]:
    """Return all triples, and the index of each one's split."""
    sizes = [len(triples) for triples in splits.values()]
    return np.concatenate(list(splits.values())), np.repeat(np.arange(len(splits)), sizes)


def split_by_entity(graph: KnowledgeGraph, side: str) -> KnowledgeGraph:
    """Split the known triples anew by the entity on `side`, "head" or "tail"."""
    graph = replace(graph, split_by=side, split_by_hash=True)
    graph = replace(graph, splits=assign_splits_by_entity(graph, graph.known_triples))
    if not all(graph.has_target_relation(triples).any() for triples in graph.splits.values()):
        raise CabKgcError(
            f"Too few entities are the {side} of these facts to hold some out for validation and "
            "some for testing. Split by the other end, or leave --split-by out."
        )
    return graph


def split_by_time(graph: KnowledgeGraph, time_table: pa.Table) -> KnowledgeGraph:
    """Split the known triples anew by their earliest timestamps.

    The target relation's triples determine the boundaries, and later triples of any relation are
    held out.

    Args:
        graph: The graph to split.
        time_table: The columns head, relation, tail, numeric time and original time text.
    """
    graph = replace(graph, split_by="time", split_by_hash=True)
    triples = graph.known_triples
    times = _find_earliest_times(
        triples,
        encode_triples(time_table.select([0, 1, 2]), graph.entities, graph.relations),
        time_table[3].to_numpy(),
    )
    representatives = graph.equivalences.find_representatives(triples)
    np.fmin.at(times, representatives, times.copy())
    times = times[representatives]
    if undated_count := int(np.isnan(times).sum()):
        logger.info("%s without a time taken for the oldest.", format_count(undated_count, "fact"))
    times[np.isnan(times)] = -np.inf
    unique_times, counts = np.unique(times[graph.has_target_relation(triples)], return_counts=True)
    if len(unique_times) < 3:
        raise CabKgcError(
            f"The facts to predict have {format_count(len(unique_times), 'distinct time')}, and "
            "a split by time needs three. Check --time-column."
        )
    # Triples with equal timestamps stay together, and each split gets at least one timestamp.
    quantiles, boundaries = (counts.cumsum() - counts) / counts.sum(), [len(unique_times)]
    for quantile, min_boundary in zip(TIME_SPLIT_QUANTILES[::-1], (2, 1, 0), strict=True):
        boundaries.insert(
            0, int(np.clip(np.abs(quantiles - quantile).argmin(), min_boundary, boundaries[0] - 1))
        )
    periods = np.searchsorted(unique_times[boundaries[:3]], times, "right")
    latest = triples[(periods == 1) & (boundaries[0] > 0)]
    splits = _group_by_split(graph, triples, (periods - 1).clip(min=TRAIN))
    start_times = (
        time_table[4][int(np.argmax(time_table[3].to_numpy() == unique_times[boundary]))]
        for boundary in boundaries[1:3]
    )
    logger.info("The validation facts begin at %s, and the test facts at %s.", *start_times)
    return replace(graph, splits=splits, latest_triples=latest)


def _find_earliest_times(
    triples: np.ndarray, dated_triples: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return the earliest time of each of `triples`, or NaN. `triples` must be in hash order."""
    keys, dated_keys = hash_triples(triples), hash_triples(dated_triples)
    positions = np.searchsorted(keys, dated_keys).clip(max=len(keys) - 1)
    earliest_times = np.full(len(triples), np.nan)
    np.fmin.at(earliest_times, positions, np.where(keys[positions] == dated_keys, times, np.nan))
    return earliest_times


def _group_by_split(
    graph: KnowledgeGraph, triples: np.ndarray, split_indices: np.ndarray
) -> dict[str, np.ndarray]:
    return {name: triples[split_indices == index] for index, name in enumerate(graph.splits)}
