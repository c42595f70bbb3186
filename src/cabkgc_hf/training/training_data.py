"""Reads the triples of a `Trainer`'s training set, and records them in the graph."""

import logging
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from cabkgc_hf.data.readers.edges import read_edges
from cabkgc_hf.data.readers.table_schemas import build_triple_schema
from cabkgc_hf.data.readers.tables import select_columns
from cabkgc_hf.data.readers.truth_values import partition_by_truth
from cabkgc_hf.graph.construction import encode_triples_strictly
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.splits import infer_equivalences_with
from cabkgc_hf.graph.triples import (
    deduplicate_triples,
    intersect_triples,
    subtract_triples,
    union_triples,
)
from cabkgc_hf.models.context.queries import to_query_list

logger = logging.getLogger(__name__)


def read_training_triples(
    dataset: Any, args: TrainingArguments, graph: KnowledgeGraph
) -> np.ndarray:
    """Return the distinct triples of `dataset` that are not marked as false, as (triples, 3).

    A stream may be endless, so only as many examples are read as `args.max_steps` can consume.
    """
    if isinstance(dataset, IterableDataset):
        step_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        dataset = list(islice(dataset, args.max_steps * step_size if args.max_steps > 0 else None))
    elif not hasattr(dataset, "column_names"):
        dataset = to_query_list(dataset)
    source_name = "the training set"
    selection = select_columns(dataset, build_triple_schema(None), source_name)
    table = read_edges(selection, source_name, pair_relation="").rows
    true_rows = partition_by_truth(table, source_name).positives
    triples = deduplicate_triples(encode_triples_strictly(true_rows, graph))
    accepted = subtract_triples(triples, graph.rejected_triples)
    if false_count := len(table) - len(true_rows) + len(triples) - len(accepted):
        logger.warning("Rows not trained on, since they are false or rejected: %d.", false_count)
    return accepted


def record_training_triples(graph: KnowledgeGraph, triples: np.ndarray) -> KnowledgeGraph:
    """Return the graph with `triples` as trained on, or `graph` itself if that changes nothing.

    A new triple joins the training split, unless it is equivalent to a held-out triple. It then
    becomes context only, as in `train --from`. A held-out triple becomes context too, and stays in
    its split. `evaluate` reports it and its held-out equivalents as trained on, and skips them.
    """
    triples = subtract_triples(triples, graph.splits["train"])
    if not len(triples):
        return graph
    equivalences, all_held_out = infer_equivalences_with(graph, triples), graph.held_out_triples
    held_out = intersect_triples(triples, all_held_out)
    consumed = intersect_triples(all_held_out, equivalences.append_equivalents(held_out))
    dropped = union_triples(graph.dropped_triples, consumed)
    new_triples = subtract_triples(triples, held_out)
    protected = equivalences.append_equivalents(subtract_triples(all_held_out, dropped))
    leaking = intersect_triples(new_triples, protected)
    new_triples = subtract_triples(new_triples, leaking)
    added = union_triples(graph.added_triples, held_out, leaking)
    if len(consumed):
        logger.warning(
            "Held-out triples that `evaluate` will skip as trained on: %d.", len(consumed)
        )
    if len(leaking):
        logger.warning("Triples not trained on, as they imply held-out ones: %d.", len(leaking))
    is_unchanged = (len(added), len(dropped)) == (
        len(graph.added_triples),
        len(graph.dropped_triples),
    )
    if is_unchanged and not len(new_triples):
        return graph
    return replace(
        graph,
        splits=graph.splits | {"train": union_triples(graph.splits["train"], new_triples)},
        added_triples=subtract_triples(added, new_triples),
        dropped_triples=subtract_triples(dropped, new_triples),
        labeled_negatives=subtract_triples(graph.labeled_negatives, triples),
    )
