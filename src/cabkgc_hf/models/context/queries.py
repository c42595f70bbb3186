"""Parsing of user queries and their encoding as integer indices."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch.utils.data import Dataset

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import EncodedTriple, invert_relation, to_directed_relation

# A dict with two of head, relation and tail; a triple with "?" in one slot; or (head, relation).
Query = Mapping[str, Any] | tuple[Any, ...]
QueryCollection = list[Any] | str | os.PathLike[str]  # or any table
QUERY_SLOTS = ("head", "relation", "tail")
OPEN_SLOT = -1


def is_single_query(queries: Any) -> bool:
    """Return whether `queries` is a single query as opposed to a collection."""
    if isinstance(queries, tuple | list):
        return bool(queries) and not any(
            isinstance(item, Mapping | tuple | list) for item in queries
        )
    is_table = isinstance(queries, Iterable | Dataset) or hasattr(queries, "to_pylist")
    return isinstance(queries, Mapping | str) or not is_table


def to_query_list(queries: Any) -> list[Query]:
    """Convert a single query, a list, a Dataset, an Arrow table or a DataFrame to a list."""
    if is_single_query(queries):
        return [queries]
    if hasattr(queries, "to_pylist"):
        return queries.to_pylist()
    if not hasattr(queries, "__iter__"):  # a torch Dataset, such as a KeyDataset
        return [queries[row] for row in range(len(queries))]
    return queries.to_dict("records") if hasattr(queries, "iloc") else list(queries)


def has_query_shape(query: Any) -> bool:
    """Return whether `query` is a mapping, or a tuple or list of length 2 or 3."""
    return isinstance(query, Mapping) or (isinstance(query, tuple | list) and len(query) in (2, 3))


def parse_query_slots(query: Query) -> dict[str, str | None]:
    """Return the head, relation and tail as strings, with None for an open slot."""
    if not has_query_shape(query):
        raise CabKgcError(
            f"{query!r} is not a query. Write {{'head': ..., 'relation': ...}} or "
            "{'relation': ..., 'tail': ...}."
        )
    values = query if isinstance(query, Mapping) else dict(zip(QUERY_SLOTS, query, strict=False))
    return {slot: _parse_slot_value(values.get(slot)) for slot in QUERY_SLOTS}


def _parse_slot_value(value: Any) -> str | None:
    """Convert `value` to a string, or to None if it is "?" or a missing value.

    Integral floats lose the decimal point, since a DataFrame with missing values has float ids.
    """
    if isinstance(value, str):
        return None if value == "?" else value
    if isinstance(value, Real) and value % 1 == 0:
        return str(int(value))  # type: ignore[call-overload]
    return None if str(value) in ("None", "nan", "<NA>") else str(value)


def encode_query(query: Query, graph: KnowledgeGraph) -> EncodedTriple:
    """Encode a query that has exactly one open slot.

    Returns:
        (entity, directed relation, OPEN_SLOT), where a head query uses the inverse relation, or
        (head, OPEN_SLOT, tail) for a relation query.
    """
    head, relation, tail = _encode_slots(query, graph, 1, "query", "exactly two")
    return (
        (tail, invert_relation(relation), OPEN_SLOT)
        if head == OPEN_SLOT
        else (head, relation, tail)
    )


def encode_triple(triple: Query, graph: KnowledgeGraph) -> EncodedTriple:
    """Encode a triple that has no open slot as (head, directed relation, tail)."""
    return _encode_slots(triple, graph, 0, "triple", "all three")


def _encode_slots(
    query: Query, graph: KnowledgeGraph, open_slot_count: int, input_type: str, required_slots: str
) -> EncodedTriple:
    head, relation, tail = texts = list(parse_query_slots(query).values())
    if texts.count(None) != open_slot_count:
        raise CabKgcError(
            f"The {input_type} ({head or '?'}, {relation or '?'}, {tail or '?'}) needs "
            f"{required_slots} of head, relation and tail."
        )
    return (
        OPEN_SLOT if head is None else graph.entities.resolve(head),
        OPEN_SLOT if relation is None else to_directed_relation(graph.relations.resolve(relation)),
        OPEN_SLOT if tail is None else graph.entities.resolve(tail),
    )
