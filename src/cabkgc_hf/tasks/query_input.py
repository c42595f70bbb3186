"""The input queries of `predict` and the input triples of `score`."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import EncodedTriple
from cabkgc_hf.models.context.queries import (
    Query,
    has_query_shape,
    is_single_query,
    parse_query_slots,
    to_query_list,
)
from cabkgc_hf.tasks.data_input import is_data_source

Result = dict[str, Any]
FILE_OPTIONS = ("columns", "encoding")


class InputRows:
    """Input rows and their results, in input order. An invalid row's result holds its error.

    Attributes:
        is_single: Whether the input is one row and not a batch.
        rows: All input rows.
        valid_rows: The rows that `encode` accepted.
    """

    def __init__(
        self, rows: Any, model: Any, options: dict[str, Any], error_hint: str = ""
    ) -> None:
        """Read the input rows.

        Args:
            rows: One row, a collection of rows, a graph object, or the path of a file.
            model: The task's `model` argument. If it is a data source, the option `columns`
                describes that source, so a file of rows may also have the default columns.
            options: The task's options, of which `columns` and `encoding` are read.
            error_hint: Text to append to the error message if the file cannot be read.
        """
        is_path, columns = isinstance(rows, str | os.PathLike), options.get("columns")
        self.is_single = not is_path and is_single_query(rows)
        if is_path:
            column_layouts = [columns, None] if columns and is_data_source(model) else [columns]
            rows = _read_rows(rows, column_layouts, options.get("encoding"), error_hint)
        elif columns is not None and not is_data_source(model):
            raise CabKgcError(
                "`columns` is for files. Name a table's columns head, relation, tail."
            )
        elif not isinstance(rows, tuple | list | dict):
            from cabkgc_hf.data.readers.graph_objects import convert_graph_object

            rows = convert_graph_object(rows)
        self.rows = to_query_list(rows)
        self.valid_rows: list[Query] = []
        self._results: list[Result] = []

    def encode(
        self, graph: KnowledgeGraph, encode_row: Callable[[Query], EncodedTriple]
    ) -> list[EncodedTriple]:
        """Convert each row to integer ids with `encode_row`, and return those of the valid rows.

        An invalid single row raises `CabKgcError`. In a batch, the error is stored in its result.
        """
        encoded_rows = []
        for row in self.rows:
            try:
                encoded_rows.append(encode_row(row))
            except CabKgcError as error:
                if self.is_single:
                    raise
                slots = parse_query_slots(row) if has_query_shape(row) else {}
                self._results.append(slots | {"error": str(error)})
                continue
            names = {
                slot: name
                for slot, name in graph.get_triple_names(encoded_rows[-1]).items()
                if name
            }
            self._results.append(graph.get_triple_ids(encoded_rows[-1]) | {"names": names})
            self.valid_rows.append(row)
        return encoded_rows

    def merge_results(self, valid_results: Iterable[Result]) -> Any:
        """Merge `valid_results`, one for each valid row, with the errors of the invalid rows.

        Returns:
            A list of results in input order, or one result if the input is a single row.
        """
        remaining_results = iter(valid_results)
        results = [
            result if "error" in result else result | next(remaining_results)
            for result in self._results
        ]
        return results[0] if self.is_single else results


def _read_rows(path: Any, column_layouts: list[Any], encoding: str | None, error_hint: str) -> Any:
    """Read `path` with the first of `column_layouts` that fits, or raise the first one's error."""
    from cabkgc_hf.data.files import read_triples

    errors = []
    for columns in column_layouts:
        try:
            return read_triples(path, columns, encoding)
        except CabKgcError as error:
            errors.append(error)
    raise CabKgcError(f"{errors[0]}{error_hint}") from errors[0]
