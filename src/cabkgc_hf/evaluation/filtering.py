"""Compute filtered and raw metrics for any model, from its scores or its ranked lists."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Integral
from typing import Any

import numpy as np

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.metrics import (
    compute_query_metrics,
    compute_ranking_metrics,
    validate_cutoffs,
)
from cabkgc_hf.evaluation.ranks import rank_answers

# A correct answer is ranked among all entities, without its query's other correct answers, and
# without the known answers as well.
RANK_TYPES = ("raw", "without_answers", "filtered")


def rank_queries(
    *,
    answers: Any,
    scores: Any = None,
    rankings: Any = None,
    known: Any = None,
    entity_count: int | None = None,
) -> dict[str, list[list[float]]]:
    """Rank the correct answers of each query, from either `scores` or `rankings`.

    Args:
        answers: The correct answers: one entity or several per query.
        scores: Shape (queries, entities). An entity is then a column index.
        rankings: One list of ids or names per query, best first.
        known: The known answers to filter out: one entity or several per query.
        entity_count: The total number of entities. Those that a ranking omits tie for the
            remaining ranks, up to this count.

    Returns:
        For each of `RANK_TYPES`, one list of ranks per query.
    """
    if (scores is None) == (rankings is None):
        raise CabKgcError(
            "Give either scores (a number for each entity) or rankings (entities, best first)."
        )
    rows = (
        _validate_query_list("rankings", rankings)
        if scores is None
        else _validate_query_list("scores", scores)
    )
    answers = _validate_query_list("answers", answers, len(rows))
    known = [[]] * len(rows) if known is None else _validate_query_list("known", known, len(rows))
    _check_not_labels("answers", answers, rows)
    _check_not_labels("known", known, rows)
    ranks: dict[str, list[list[float]]] = {rank_type: [] for rank_type in RANK_TYPES}
    for query_index, row in enumerate(rows):
        try:
            targets = list(dict.fromkeys(_parse_entities(answers[query_index])))
            if not targets:
                raise CabKgcError("it has no right answer. Give one, or leave the query out.")
            # The correct answers come first, so a prefix of `filtered` selects them.
            filtered = list(dict.fromkeys(targets + _parse_entities(known[query_index])))
            if scores is None:
                row, filtered = _convert_ranking_to_scores(
                    _parse_entities(row), filtered, len(targets), entity_count
                )
            query_ranks = _rank_query(_validate_scores(row, filtered), filtered, len(targets))
        except CabKgcError as error:
            raise CabKgcError(f"Query {query_index}: {error}") from error
        for rank_type, values in zip(RANK_TYPES, query_ranks, strict=True):
            ranks[rank_type].append(values.tolist())
    return ranks


def summarize_ranks(
    ranks: Mapping[str, Sequence[Sequence[float]]],
    filtered: bool = True,
    hits: Iterable[int] = (1, 3, 10),
) -> dict[str, float]:
    """Compute per-triple and per-query metrics from the result of `rank_queries`."""
    cutoffs = validate_cutoffs(hits)
    per_triple = [rank for row in ranks["filtered" if filtered else "raw"] for rank in row]
    rows = ranks["filtered" if filtered else "without_answers"]
    metrics = compute_ranking_metrics(per_triple, cutoffs)
    per_query = compute_query_metrics(
        [query_index for query_index, row in enumerate(rows) for _ in row],
        [rank for row in rows for rank in row],
        cutoffs,
    )
    per_query["query_count"] = per_query.pop("count")
    return metrics | per_query


def _rank_query(scores: np.ndarray, filtered: list[int], answer_count: int) -> list[np.ndarray]:
    """Return each of the `RANK_TYPES` for the first `answer_count` entities of `filtered`."""

    def rank_positions(row: np.ndarray, positions: Iterable[int]) -> np.ndarray:
        return rank_answers(np.broadcast_to(row, (answer_count, len(row))), np.array(positions))

    raw_ranks = rank_positions(scores, filtered[:answer_count])
    # Removing a set of entities improves a rank by the number of them that ranked higher.
    removals = (filtered[:answer_count], filtered)
    return [
        raw_ranks,
        *(
            raw_ranks + 1 - rank_positions(scores[removed], range(answer_count))
            for removed in removals
        ),
    ]


def _convert_ranking_to_scores(
    ranking: list[Any], filtered: list[Any], answer_count: int, entity_count: int | None
) -> tuple[np.ndarray, list[int]]:
    """Return scores that order entities as `ranking` does, and the columns of `filtered`."""
    columns: dict[Any, int] = {}
    for entity in ranking:
        if entity in columns:
            raise CabKgcError(f"the ranking holds {entity!r} twice. List each entity once.")
        columns[entity] = len(columns)
    for entity in filtered[:answer_count]:
        if entity not in columns and entity_count is None:
            raise CabKgcError(
                f"the right answer {entity!r} is not in the ranking. Rank every entity, or give "
                "entity_count so that those left out tie for the last places."
            )
    positions = [columns.setdefault(entity, len(columns)) for entity in filtered]
    size = len(columns) if entity_count is None else entity_count
    if not isinstance(size, Integral) or size < len(columns):
        raise CabKgcError(
            f"it names {len(columns)} entities, but entity_count is {entity_count!r}. "
            "Give the number of entities in the graph."
        )
    scores = np.zeros(size)
    scores[: len(ranking)] = np.arange(len(ranking), 0, -1)
    return scores, positions


def _check_not_labels(name: str, items: list[Any], rows: list[Any]) -> None:
    """Reject multi-hot labels, which would be misread as the entities 0 and 1.

    They are detected as a binary row as long as its query's scores or ranking, or as a matrix of
    binary rows. A short binary row among others may be repeated or padded ids.
    """
    lengths = [_count_binary_labels(item) for item in items]
    is_matrix = len(lengths) > 1 and len(set(lengths)) == 1
    for query_index, (length, row) in enumerate(zip(lengths, rows, strict=True)):
        row_length = len(row) if isinstance(row, Sized) and getattr(row, "ndim", None) != 0 else 0
        if length == row_length == 2 or (length > 2 and (is_matrix or length >= row_length)):
            raise CabKgcError(
                f"Query {query_index}: {name} holds {length} values that are all 0 or 1, which "
                "looks like a label for each entity. Give the entities themselves: "
                "[numpy.flatnonzero(row) for row in labels]."
            )


def _count_binary_labels(item: Any) -> int:
    """Return the length of `item` if it contains only 0 and 1, otherwise 0."""
    values = _to_python(item)
    if not isinstance(values, list | tuple):
        return 0
    return len(values) if all(_to_python(value) in (0, 1) for value in values) else 0


def _validate_scores(row: Any, columns: list[Any]) -> np.ndarray:
    try:
        scores = np.asarray(row, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CabKgcError(
            f"its scores cannot be read as numbers ({error}). A tensor must be detached, on the "
            "CPU and not bfloat16, whose rounding makes ties: compute the scores in float32."
        ) from error
    if scores.ndim != 1:
        raise CabKgcError(
            f"its scores have the shape {scores.shape}. Give one row of scores for each query."
        )
    for column in columns:
        if type(column) is not int or not 0 <= column < len(scores):
            raise CabKgcError(
                f"{column!r} is not a column of its scores. "
                f"With scores, an entity is a whole number from 0 to {len(scores) - 1}."
            )
    return scores


def _validate_query_list(name: str, value: Any, query_count: int | None = None) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise CabKgcError(f"{name} is {value!r:.60}. Give a list with one item for each query.")
    items = list(value)
    if query_count is not None and len(items) != query_count:
        raise CabKgcError(
            f"{name} has {len(items)} items for {query_count} queries. "
            "Give one item for each query."
        )
    return items


def _parse_entities(value: Any) -> list[Any]:
    """Convert one or more entities to a list of Python values. Tensors hash by identity."""
    value = _to_python(value)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    entities = [_to_python(entity) for entity in value] if is_collection else [value]
    for entity in entities:
        if isinstance(entity, bool) or not isinstance(entity, int | str):
            raise CabKgcError(f"{entity!r:.60} is not an entity. Give whole numbers or names.")
    return entities


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
