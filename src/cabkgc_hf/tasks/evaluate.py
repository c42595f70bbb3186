"""`evaluate`: ranking metrics on held-out triples."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import numpy as np

from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError, check_counts
from cabkgc_hf.evaluation.metrics import (
    compute_mrr_interval,
    compute_pair_metrics,
    compute_query_metrics,
    compute_ranking_metrics,
    validate_cutoffs,
)
from cabkgc_hf.evaluation.ranks import TIE_RULE
from cabkgc_hf.graph.triples import (
    compute_pair_keys,
    find_unique_queries,
    is_in,
    is_triple_in,
    subtract_triples,
    to_relation_index,
)
from cabkgc_hf.inference.constraints import AnswerFilter
from cabkgc_hf.inference.function_scorer import FunctionScorer, ScoringFunction
from cabkgc_hf.inference.held_out import select_evaluation_triples
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.inference.probabilities import compute_sigmoid
from cabkgc_hf.inference.ranking import (
    Ranker,
    build_allowed_pairs,
    score_pairs,
    select_excluded_pairs,
)
from cabkgc_hf.inference.results import Report
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.runtime import process_group
from cabkgc_hf.tasks.model_input import (
    reject_model_options,
    resolve_data_processor,
    resolve_model,
    select_options,
)

DATA_OPTIONS = ("columns", "mapping", "nodes", "encoding", "mirror")
DIRECTION_COLUMNS = {"tail": [0], "head": [1], "both": [0, 1]}
FUNCTION_PROTOCOL = {
    "context": "unknown: the scorer receives only the queries",
    "evidence": False,
    "both_ends": False,
    "linked_pairs_excluded": False,
}


def evaluate(
    model: Any,
    data: Any = None,
    *,
    scorer: ScoringFunction | None = None,
    split: str = "test",
    hits: Iterable[int] = (1, 3, 10),
    raw: bool = False,
    one_end: bool = False,
    relations: str | Iterable[str] | None = None,
    candidates: Any = None,
    types: str | Iterable[str] | None = None,
    match_types: bool = False,
    per_relation: bool = False,
    per_query: bool = False,
    relation_queries: bool = False,
    auroc: bool = False,
    max_facts: int | None = None,
    batch_size: int | None = None,
    distributed: bool = False,
    **options: Any,
) -> Report:
    """Rank all entities for the head and tail queries of each triple in a split.

    docs/evaluation.md describes the protocol and the report.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        data: The data to evaluate on, in any form that `load_data` accepts. If None, the splits
            that were saved with the model are used.
        scorer: A function that replaces this package's model; `model` must then be a data source.
            It takes a list of queries, which are dicts of the ids `head`, `relation` and `tail`
            with None in the open slot. It returns a (queries, entities) NumPy array or tensor, in
            which higher is better. `load_splits` gives the order of the entities, and the triples
            to train on. Incompatible with `one_end`, `relation_queries`, `auroc`, `distributed`
            and the model's settings.
        split: "test", "validation" or "train".
        hits: The cutoffs k of Hits@k.
        raw: Report raw ranks, without filtering out the other known answers.
        one_end: Score each triple from one query direction only, without direction fusion. This is
            faster, but a triple's head and tail queries may then disagree.
        relations: The relations to evaluate. The default is the target relation, or else all.
        candidates: The entities that may be answers: ids or names, or the path of a file of them.
        types: The entity types that may be answers.
        match_types: Require an answer to share a type with a known answer of the relation.
        per_relation: Add the metrics of each relation, under `relations`.
        per_query: Add reciprocal rank, mean average precision and precision@k over distinct
            queries, under `per_query`. Incompatible with `raw`.
        relation_queries: Add the metrics of (head, ?, tail) queries, under `relation`. This is
            slow, since it runs a query for each relation.
        auroc: Add `auroc` and `average_precision` over all allowed pairs.
        max_facts: Evaluate a fixed random sample of at most this many triples.
        batch_size: The number of queries scored at once. It affects memory use, but no metric.
        distributed: Divide the work among the processes of a `torchrun` launch. Every process must
            make this call, and each receives the result.
        **options: The options of `load`. `columns`, `nodes`, `encoding` and `mirror` also apply to
            `data`.

    Returns:
        What `cabkgc evaluate --json` prints: MRR, mean rank and Hits@k under `tail`, `head` and
        `both`, with `protocol`, `mrr_interval`, `baseline`, `subsets` and any requested additions.
    """
    hits = validate_cutoffs(hits)
    check_counts(max_facts=max_facts, batch_size=batch_size)
    if per_query and raw:
        raise CabKgcError("The per-query metrics are filtered. Leave out --raw or --per-query.")
    if scorer is None:
        if distributed:
            process_group.init_process_group()
            process_group.wait_for_processes()  # the main process may still be saving the model
        checkpoint = resolve_model(model, options, ["encoding"] if data is None else DATA_OPTIONS)
        processor = checkpoint.processor
    else:
        _check_scorer_arguments(
            scorer,
            one_end=one_end,
            relation_queries=relation_queries,
            auroc=auroc,
            distributed=distributed,
        )
        processor = resolve_data_processor(model, options)
    graph = processor.graph
    graph_data = None if data is None else load_data(data, **select_options(options, DATA_OPTIONS))
    selection = select_evaluation_triples(graph, graph_data, split, relations)
    triples = selection.triples[
        np.random.default_rng(0).permutation(len(selection.triples))[:max_facts]
    ]
    masked_triples = np.concatenate([triples, selection.leaking_triples])
    context = subtract_triples(graph.evaluation_context, masked_triples)
    snapshot = processor.create_snapshot(context)
    if scorer is None:
        model_scorer = _build_model_scorer(checkpoint, snapshot, masked_triples, one_end)
        snapshot = model_scorer.snapshot
    answer_filter = AnswerFilter(snapshot, candidates, types, match_types, options.get("encoding"))
    known_adjacency = None if raw else graph.build_adjacency(selection.true_triples)
    ranker = Ranker(snapshot, known_adjacency, answer_filter)

    queries = snapshot.build_queries(triples)
    is_evaluated = _get_evaluated_mask(queries, answer_filter)
    # rdf:type triples are numerous and easy, so the main metrics omit them if any others remain.
    is_type_triple = np.isin(triples[:, 1], graph.find_term_relations("type"))
    is_type_triple &= is_evaluated[~is_type_triple].any()
    if auroc:  # before ranking, to fail early if there are too many pairs
        direction = _select_pair_direction(is_evaluated[~is_type_triple], graph.split_by)
        rows = queries[
            is_evaluated[:, direction] & ~is_type_triple & (triples >= 0).all(1), direction
        ]
        pairs, is_true = build_allowed_pairs(
            rows, graph.build_adjacency(selection.true_triples), answer_filter
        )
    ranks, baseline_ranks = np.full((2, *is_evaluated.shape), np.nan)
    if scorer is None:
        excluded_pairs = None
        if is_triple_in(triples, graph.held_out_triples).all():
            excluded_pairs = select_excluded_pairs(checkpoint.model, graph)
        ranks[is_evaluated] = ranker.rank_by_model(
            model_scorer, queries[is_evaluated], batch_size, distributed, excluded_pairs
        )
        model_name = checkpoint.display_name
        scoring_protocol: dict[str, Any] = {
            "context": "the model's training facts"
            + " and those added since" * bool(len(graph.added_triples))
            + ", less those scored",
            "evidence": model_scorer.uses_graph_features,
            "both_ends": model_scorer.uses_both_directions,
            "linked_pairs_excluded": excluded_pairs is not None,
        }
    else:
        function_scorer = FunctionScorer(scorer, graph)
        ranks[is_evaluated] = ranker.rank_by_function(
            function_scorer, queries[is_evaluated], batch_size
        )
        model_name, scoring_protocol = function_scorer.name, FUNCTION_PROTOCOL
    baseline_ranks[is_evaluated] = ranker.rank_by_frequency(queries[is_evaluated])

    def summarize_ranks(rows: Any, ranks: np.ndarray = ranks) -> dict[str, Any]:
        return _compute_metrics_by_direction(
            partial(compute_ranking_metrics, hits=hits), ranks[rows]
        )

    training_triples = graph.trained_triples
    is_linked = is_in(compute_pair_keys(triples), compute_pair_keys(context))
    is_unseen = ~np.isin(triples[:, ::2], training_triples[:, ::2], kind="table").all(1)
    absent_relations = to_relation_index(np.setdiff1d(selection.relations, selection.triples[:, 1]))
    relation_ids = [graph.relations.ids[index] for index in to_relation_index(selection.relations)]
    report = summarize_ranks(~is_type_triple)
    report["protocol"] = {
        "model": model_name,
        "data": selection.source,
        "split": selection.split,
        "split_by": graph.split_by,
        "filtered": not raw,
        "filter": None if raw else "every known fact, of all splits",
        "ties": TIE_RULE,
        "entities": len(graph.entities),
        "restriction": answer_filter.get_protocol(),
        "queries_left_out": int((~is_evaluated).sum()),
        "relations": None if len(relation_ids) == len(graph.relations) else relation_ids,
        **scoring_protocol,
        "facts": len(triples),
        "facts_in_split": len(selection.triples),
        "trained_on": int(is_triple_in(triples, training_triples).sum()),
        "left_out_as_trained_on": selection.excluded_count,
        "linked": int(is_linked.sum()),
        "unseen": int(is_unseen.sum()),
        "unknown": int((triples < 0).any(1).sum()),
        "relations_without_facts": [graph.relations.ids[index] for index in absent_relations],
    }
    report["mrr_interval"] = {
        name: compute_mrr_interval(ranks[~is_type_triple][:, direction]) if report[name] else None
        for name, direction in DIRECTION_COLUMNS.items()
    }
    report["baseline"] = summarize_ranks(~is_type_triple, baseline_ranks)
    subsets = {"linked": is_linked, "unlinked": ~is_linked, "unseen": is_unseen}
    report["subsets"] = {
        name: summarize_ranks(rows & ~is_type_triple)
        for name, rows in subsets.items()
        if is_evaluated[rows & ~is_type_triple].any()
    }
    is_cold_start = (
        snapshot.adjacency.find_answer_ranges(queries.reshape(-1, 3).clip(min=0))[1].reshape(
            is_evaluated.shape
        )
        == 0
    )
    is_cold_start = (
        (is_cold_start | (queries[:, :, :2] < 0).any(2)) & is_evaluated & ~is_type_triple[:, None]
    )
    if is_cold_start.any():
        report["subsets"]["cold"] = summarize_ranks(
            slice(None), np.where(is_cold_start, ranks, np.nan)
        )
        report["subsets"]["cold"]["both"] = report["both"] and compute_ranking_metrics(
            ranks[is_cold_start], hits
        )
    if is_evaluated[is_type_triple].any():
        report["types"] = summarize_ranks(is_type_triple)
    if auroc:
        report |= compute_pair_metrics(
            compute_sigmoid(score_pairs(model_scorer, pairs, distributed)), is_true
        )
        report["protocol"] |= {"pairs": len(pairs), "true_pairs": int(is_true.sum())}
    if per_relation:
        relation_indices = to_relation_index(triples[:, 1])
        report["relations"] = {
            graph.relations.ids[index]: {"name": graph.relations.names[index]}
            | summarize_ranks(relation_indices == index)
            for index in np.unique(
                relation_indices[is_evaluated.any(1) & (relation_indices >= 0)]
            ).tolist()
        }
    if per_query:
        query_labels = find_unique_queries(queries.reshape(-1, 3))[1].reshape(ranks.shape)
        report["per_query"] = _compute_metrics_by_direction(
            partial(compute_query_metrics, cutoffs=hits),
            query_labels[~is_type_triple],
            ranks[~is_type_triple],
        )
    if relation_queries:
        report["relation"] = compute_ranking_metrics(
            ranker.rank_relations(model_scorer, triples), hits
        )
    return cast(Report, report)


def _check_scorer_arguments(scorer: Any, **model_flags: bool) -> None:
    """Raise `CabKgcError` if `scorer` is not callable, or if any of `model_flags` is set."""
    if not callable(scorer):
        raise CabKgcError(
            f"scorer must be a function from a list of queries to their scores, not {scorer!r:.60}."
        )
    reject_model_options(name for name, is_set in model_flags.items() if is_set)


def _build_model_scorer(
    checkpoint: Checkpoint, snapshot: GraphSnapshot, masked_triples: np.ndarray, one_end: bool
) -> Scorer:
    """Return a scorer on `snapshot` whose statistics include none of `masked_triples`."""
    model = checkpoint.model
    # The graph statistics may include added triples, so refit them if one of those is evaluated.
    if (
        model.uses_graph_features
        and is_triple_in(checkpoint.graph.added_triples, masked_triples).any()
    ):
        from cabkgc_hf.training.untrained import get_recalibrated_model

        snapshot = snapshot.with_statistics(snapshot.fit_statistics())
        model = get_recalibrated_model(checkpoint, snapshot)  # the probabilities order the top ten
    return Scorer(model, snapshot, one_end)


def _select_pair_direction(is_evaluated: np.ndarray, split_by: str) -> int:
    """Return the query direction for pair metrics: 0 for tail queries, 1 for head queries.

    It is the direction with more evaluated queries, which the answer filter determines. A tie goes
    to tail queries, unless `split_by` is "tail".
    """
    query_counts = is_evaluated.sum(0)
    return (
        int(query_counts.argmax())
        if split_by != "tail"
        else len(query_counts) - 1 - int(query_counts[::-1].argmax())
    )


def _get_evaluated_mask(queries: np.ndarray, answer_filter: AnswerFilter) -> np.ndarray:
    """Return a (triples, directions) mask of the queries to evaluate.

    An explicit answer filter defines the task, so a query whose answer it excludes is omitted.
    """
    if not answer_filter.is_explicit:
        return np.ones(queries.shape[:2], bool)
    answers = queries[:, :, 2]
    is_evaluated = (answers >= 0) & answer_filter.entity_mask[answers.clip(min=0)]
    if not is_evaluated.any():
        raise CabKgcError(
            "No scored fact has an answer among the entities that `candidates` and `types` allow. "
            "Widen or remove these filters."
        )
    return is_evaluated


def _compute_metrics_by_direction(
    compute_metrics: Callable[..., Any], *tables: np.ndarray
) -> dict[str, Any]:
    """Apply `compute_metrics` to the tail queries, the head queries and both.

    Args:
        compute_metrics: Takes the evaluated entries of each table.
        *tables: Arrays of shape (triples, directions). The last holds ranks, with NaN for a query
            that was not evaluated.

    Returns:
        The metrics by direction. A direction with no query has None, and then so has "both". They
        are keyed as in `DIRECTION_COLUMNS`.
    """
    is_evaluated = ~np.isnan(tables[-1])
    evaluated_columns = set(np.flatnonzero(is_evaluated.any(0)))
    return {
        name: compute_metrics(*(table[:, columns][is_evaluated[:, columns]] for table in tables))
        if evaluated_columns.issuperset(columns)
        else None
        for name, columns in DIRECTION_COLUMNS.items()
    }
