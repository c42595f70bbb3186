"""`predict`: rank the answers to queries."""

from collections.abc import Iterable
from typing import Any, overload

from cabkgc_hf.inference.answers import Predictor
from cabkgc_hf.inference.probabilities import format_cold_start_note
from cabkgc_hf.inference.results import Prediction
from cabkgc_hf.models.context.queries import OPEN_SLOT, Query, QueryCollection
from cabkgc_hf.tasks.model_input import resolve_model
from cabkgc_hf.tasks.query_input import FILE_OPTIONS, InputRows


@overload
def predict(model: Any, queries: Query, **options: Any) -> Prediction: ...
@overload
def predict(model: Any, queries: QueryCollection, **options: Any) -> list[Prediction]: ...
def predict(
    model: Any,
    queries: Any,
    *,
    top_k: int = 10,
    include_known: bool = False,
    explain: bool = False,
    one_end: bool = False,
    candidates: Any = None,
    types: str | Iterable[str] | None = None,
    match_types: bool = False,
    show_text: bool = False,
    **options: Any,
) -> Any:
    """Rank the missing head, relation or tail of one query or a batch of queries.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        queries: One query, or a list, table or file of queries. A query is a dict with two of
            `head`, `relation` and `tail`, or a tuple with "?" in the open slot. Values are ids or
            names.
        top_k: The maximum number of answers per query.
        include_known: Keep answers that form a known triple, of any split.
        explain: Include the explanations of each answer, under `reasons`.
        one_end: Score each triple from one query direction only, without direction fusion. This is
            faster, but a triple's head and tail queries may then disagree.
        candidates: The entities that may be answers: ids or names, or the path of a file of them.
        types: The entity types that may be answers.
        match_types: Require an answer to share a type with a known answer of the relation.
        show_text: Include the input text of the paper recipe's encoder, under `text`.
        **options: The options of `load`. `columns` and `encoding` also apply to a file of queries.

    Returns:
        A `Prediction` for one query, or a list of them in input order, as `cabkgc predict --json`
        prints them. Each holds the query's `head`, `relation` and `tail` as ids, their `names`, and
        `answers`, best first. An invalid query in a batch gets an `error` in its result, and the
        other queries still run.

    Raises:
        CabKgcError: If a single query is invalid.
    """
    input_rows = InputRows(queries, model, options, " A query is a triple with ? in the open slot.")
    checkpoint = resolve_model(model, options, FILE_OPTIONS)
    processor = checkpoint.processor
    encoded_queries = input_rows.encode(processor.graph, processor.encode_query)
    extra_fields = [
        {"text": processor.text(query)} if show_text else {} for query in input_rows.valid_rows
    ]
    for fields, (entity, relation, _) in zip(extra_fields, encoded_queries, strict=True):
        if relation != OPEN_SLOT and (
            note := format_cold_start_note(processor.snapshot, entity, relation)
        ):
            fields["note"] = note
    answers = Predictor(checkpoint, one_end)(
        encoded_queries,
        top_k,
        include_known,
        explain,
        candidates=candidates,
        types=types,
        match_types=match_types,
        encoding=options.get("encoding"),
    )
    return input_rows.merge_results(
        fields | {"answers": query_answers}
        for fields, query_answers in zip(extra_fields, answers, strict=True)
    )
