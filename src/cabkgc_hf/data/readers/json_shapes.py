"""Recognize tables in nested data: SPARQL results, adjacency lists, and dicts of tables."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from cabkgc_hf.data.readers.columns import (
    UnknownColumnsError,
    find_triple_columns,
    get_empty_sample,
)
from cabkgc_hf.data.readers.table_schemas import SAMPLE_ROWS, TRIPLE_COLUMNS
from cabkgc_hf.data.readers.tables import is_instance

_TRIPLES_KEY = re.compile("tripl|relation|fact|edge", re.IGNORECASE)


class FlattenedRows(list):
    """Records that were extracted from a nested structure, and are no array of the source."""


def unwrap_rows(document: Any, source_name: str) -> Any:
    """Return the rows that a JSON document or dict encodes, or else `document` itself."""
    if isinstance(document, list) and (key := find_nested_triples_key(document)):
        return flatten_nested_triples(document, key)
    if not isinstance(document, Mapping):
        return document
    if (bindings := _get_bindings(document)) is not None:
        return FlattenedRows(_flatten_bindings(document.get("head"), bindings))
    if len(tables := list_nested_tables(document)) > 1:
        raise UnknownColumnsError(
            f"{source_name} holds several tables: {', '.join(tables)[:150]}. Keep only one."
        )
    if tables:  # as in {"triples": [...]}
        return unwrap_rows(next(iter(tables.values())), source_name)
    # LlamaIndex wraps its graph in the key `graph_dict`.
    wrapped = list(document.values()) if len(document) == 1 else []
    candidates = map(_flatten_adjacency_lists, [*wrapped, document])
    return next(filter(None, candidates), None) or document


def list_nested_tables(document: Any) -> dict[str, Any]:
    """Return the values of a dict that are tables, such as DataFrames or lists of records."""
    if not isinstance(document, Mapping):
        return {}
    tables = {str(key): value for key, value in document.items() if _is_table(value)}
    lengths = {len(value) if isinstance(value, list) else -1 for value in document.values()}
    if len(tables) < len(document) and len(lengths) == 1 and lengths != {-1}:
        return {}  # a dict of columns, some of whose cells are nested
    return {name: _name_triple_columns(table) for name, table in tables.items()}


def _name_triple_columns(table: Any) -> Any:
    if isinstance(table, list) and all(map(_is_triple, table)):
        return [dict(zip(TRIPLE_COLUMNS, row, strict=True)) for row in table]
    return table


def _is_triple(row: Any) -> bool:
    return isinstance(row, list | tuple) and len(row) == len(TRIPLE_COLUMNS)


def _is_table(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], Mapping) or _is_triple(value[0]))
    return (
        isinstance(value, pa.Table)
        or is_instance(value, "pandas", "DataFrame")
        or is_instance(value, "datasets", "Dataset")
    )


def list_sparql_statements(document: Any) -> list[list[Mapping[str, str]]]:
    """Return the terms of each solution if `document` answers a query such as SELECT ?s ?p ?o."""
    bindings = _get_bindings(document) or [None]
    variables = list(map(str, bindings[0])) if isinstance(bindings[0], Mapping) else []
    columns = len(variables) == 3 and find_triple_columns(variables, "the data", get_empty_sample)
    if not columns or "relation" not in columns.positions:
        return []
    order = [variables[columns.positions[role]] for role in TRIPLE_COLUMNS]
    statements: list[list[Any]] = [
        list(map(row.get, order)) if isinstance(row, Mapping) else [] for row in bindings
    ]
    is_valid = all(
        terms and all(map(_is_term, terms)) and terms[1]["type"] == "uri" for terms in statements
    )
    return statements if is_valid else []


def _is_term(term: Any) -> bool:
    return (
        isinstance(term, Mapping)
        and {"type", "value"} <= term.keys()
        and all(isinstance(text, str) for text in term.values())
    )


def _get_bindings(document: Any) -> list[Any] | None:
    results = document.get("results") if isinstance(document, Mapping) else None
    bindings = results.get("bindings") if isinstance(results, Mapping) else None
    return bindings if isinstance(bindings, list) else None


def _flatten_bindings(head: Any, bindings: list[Any]) -> list[Any]:
    """Convert the solutions of a SPARQL query to records with a key for each variable."""
    variables = head.get("vars") if isinstance(head, Mapping) else None
    blank = dict.fromkeys(map(str, variables), "") if isinstance(variables, list) else {}
    return [
        blank | {variable: _format_term(term) for variable, term in binding.items()}
        if isinstance(binding, Mapping)
        else binding
        for binding in bindings
    ]


def _format_term(term: Any) -> Any:
    if not isinstance(term, Mapping):
        return term
    return f"_:{term.get('value')}" if term.get("type") == "bnode" else term.get("value")


def _flatten_adjacency_lists(graph: Any) -> FlattenedRows:
    """Convert {head: [[relation, tail], ...]} or {head: {relation: tails}} to records.

    The result is empty for any other shape.
    """
    records = FlattenedRows()
    for head, edges in graph.items() if isinstance(graph, Mapping) else ():
        # pandas writes {column: {row number: cell}}.
        if isinstance(edges, Mapping) and not any(str(key).isdecimal() for key in edges):
            edges = [
                (relation, tail)
                for relation, tails in edges.items()
                for tail in (tails if isinstance(tails, list | tuple) else [tails])
            ]
        if not isinstance(edges, list | tuple):
            return FlattenedRows()
        for edge in edges:
            is_pair = isinstance(edge, list | tuple) and len(edge) == 2
            if not (is_pair and isinstance(edge[1], str | int)):
                return FlattenedRows()
            records.append({"head": head, "relation": edge[0], "tail": edge[1]})
    return records


def find_nested_triples_key(records: Sequence[Any]) -> str | None:
    """Return the key under which `records` list triples, as the output for chunks of text does."""

    def has_endpoints(record: Any) -> bool:
        return isinstance(record, Mapping) and bool(
            find_triple_columns(list(map(str, record)), "the data", get_empty_sample)
        )

    if not records or has_endpoints(records[0]):
        return None
    keys = (
        key
        for record in records[:SAMPLE_ROWS]
        for key, items in (record.items() if isinstance(record, Mapping) else ())
        if isinstance(items, list) and items
        if has_endpoints(items[0]) or (_is_triple(items[0]) and _TRIPLES_KEY.search(str(key)))
    )
    return next(keys, None)


def flatten_nested_triples(records: Sequence[Any], key: str) -> FlattenedRows:
    """Concatenate the lists that `records` have under `key`."""
    lists = (record.get(key) if isinstance(record, Mapping) else [record] for record in records)
    rows = [row for items in lists if isinstance(items, list) for row in items]
    return FlattenedRows(_name_triple_columns(rows))
