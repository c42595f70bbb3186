"""`complete`: list the most probable missing triples."""

import logging
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from cabkgc_hf.data.list_format import COMPLETION_FORMAT
from cabkgc_hf.errors import CabKgcError, check_counts
from cabkgc_hf.graph.triples import invert_relation
from cabkgc_hf.inference.completion import CompletionSearch, format_missing_triples, select_queries
from cabkgc_hf.inference.constraints import AnswerFilter
from cabkgc_hf.inference.results import Completion
from cabkgc_hf.tasks.list_output import ListOutput
from cabkgc_hf.tasks.model_input import resolve_model

logger = logging.getLogger(__name__)

ROWS_PER_ENTAILED_TRIPLE = 10
DEFAULT_MAX_QUERIES = 100_000
MAX_TOTAL_LOGITS = 4_000_000_000  # queries times entities, so a large graph gets fewer queries


def complete(
    model: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    relations: str | Iterable[str] | None = None,
    entities: str | Iterable[str] | None = None,
    top: int = 1000,
    per_entity: int | None = None,
    min_probability: float = 0.0,
    max_entailed: int | None = None,
    max_queries: int | None = None,
    explain: bool = True,
    one_end: bool = False,
    candidates: Any = None,
    types: str | Iterable[str] | None = None,
    match_types: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
    **options: Any,
) -> Completion:
    """Find the most probable missing triples of a graph, most probable first.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        output: The file to write: .csv, .tsv, .parquet, .xlsx or .nt. If None, the rows are
            returned.
        relations: The relations to complete. The default is the target relation, or else all.
        entities: List only triples with one of these entities as head or tail. The default is all.
        top: The maximum number of rows.
        per_entity: The maximum number of rows that one entity appears in.
        min_probability: Omit triples with a lower probability.
        max_entailed: The maximum number of triples that the ontology entails. They come first, with
            probability 1. The default is a tenth of `top`.
        max_queries: The maximum number of (entity, relation) queries to run, which determines the
            run time. The default is 100,000. With a trained model or an answer filter, it is lower
            beyond 40,000 entities.
        explain: Include the explanations of each triple, under `reasons`.
        one_end: Score each triple from one query direction only, without direction fusion. This is
            faster, but a triple's head and tail queries may then disagree.
        candidates: The entities that may be answers: ids or names, or the path of a file of them.
        types: The entity types that may be answers.
        match_types: Require an answer to share a type with a known answer of the relation.
        overwrite: Replace an earlier list in `output`, if it has no verdicts.
        distributed: Divide the work among the processes of a `torchrun` launch. Every process must
            make this call, and each receives the result.
        **options: The options of `load`. `encoding` also applies to a `candidates` file.

    Returns:
        What `cabkgc complete --json` prints: the query counts `pairs`, `worth_asking` and `asked`;
        `entailed` if the graph has an ontology; and `output` and `written`. Without `output`, the
        rows are under `facts` instead.
    """
    check_counts(top=top, max_queries=max_queries, per_entity=per_entity)
    if max_entailed != 0:
        check_counts(max_entailed=max_entailed)
    if not 0 <= min_probability <= 1:
        raise CabKgcError(f"min_probability must lie between 0 and 1, not {min_probability}.")
    list_output = ListOutput(COMPLETION_FORMAT, output, overwrite, top, distributed)
    list_output.check_not_input_file({"facts": model, "candidates": candidates})
    checkpoint = resolve_model(model, options, ["encoding"])
    graph, scorer = checkpoint.graph, checkpoint.scorer.with_directions(one_end)
    list_output.check_not_added_to_graph(graph)
    answer_filter = AnswerFilter(
        scorer.snapshot, candidates, types, match_types, options.get("encoding")
    )
    relation_ids, heads = graph.select_relations(relations), np.arange(len(graph.entities))
    if entities is not None:
        heads = graph.entities.resolve_all(entities)
    # Add head queries, since a tail with no triple of the relation is in no head's candidate set.
    if scorer.snapshot.settings.both_directions and (
        entities is not None or graph.split_by == "tail"
    ):
        relation_ids = np.union1d(relation_ids, invert_relation(relation_ids))
    if not len(heads) or not len(relation_ids):
        raise CabKgcError("The list of entities or relations is empty. Leave it out to take all.")

    query_limit = DEFAULT_MAX_QUERIES
    if scorer.model.has_retriever or answer_filter:  # each query then costs O(entities)
        query_limit = min(query_limit, MAX_TOTAL_LOGITS // len(graph.entities))
    query_limit = max_queries or query_limit
    queries, eligible_count = select_queries(scorer, heads, relation_ids, query_limit)
    pair_count = len(heads) * len(relation_ids)
    logger.info("Asking %s of %s (entity, relation) pairs.", f"{len(queries):,}", f"{pair_count:,}")
    search = CompletionSearch(scorer, answer_filter, top, min_probability, per_entity, distributed)
    entailed = search.find_entailed_triples(heads, relation_ids)
    entailed_limit = -(-top // ROWS_PER_ENTAILED_TRIPLE) if max_entailed is None else max_entailed
    rows = format_missing_triples(
        scorer, *search.find_top_triples(queries, entailed, entailed_limit), explain
    )
    result = Completion(pairs=pair_count, worth_asking=eligible_count, asked=len(queries))
    if graph.axioms:
        result["entailed"] = len(entailed)
    return result | list_output.emit_rows(rows)
