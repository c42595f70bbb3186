"""The destination of the rows of `complete` and `audit`: a file, or the returned result."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.list_format import ListFormat
from cabkgc_hf.data.writers.triple_lists import check_export_path, export_triples
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import encode_triples
from cabkgc_hf.graph.triples import is_triple_in, union_triples
from cabkgc_hf.runtime import process_group


class ListOutput:
    """A destination for rows. The constructor validates `path`, to fail before any slow work.

    Args:
        list_format: The format of the list: missing triples or suspected errors.
        path: The output file, or None to return the rows in the result.
        overwrite: Whether an earlier list in `path` may be replaced.
        max_rows: The maximum number of rows that will be written.
        distributed: Whether all processes of a `torchrun` launch make the same calls.
    """

    def __init__(
        self,
        list_format: ListFormat,
        path: str | os.PathLike[str] | None,
        overwrite: bool,
        max_rows: int,
        distributed: bool,
    ) -> None:
        if distributed:
            process_group.init_process_group()
        self._list_format = list_format
        self._path = path
        self._overwrite = overwrite
        self._distributed = distributed
        # The existing list that would be overwritten, if it contains any triples.
        self._existing_path = None
        if path is not None and check_export_path(path, overwrite, max_rows, list_format):
            self._existing_path = Path(path).expanduser()

    def check_not_input_file(self, inputs: Mapping[str, Any]) -> None:
        """Raise an error if the output would overwrite one of `inputs`, which are keyed by role."""
        for role, source in inputs.items() if self._existing_path else ():
            is_path = isinstance(source, str | os.PathLike) and Path(source).expanduser().exists()
            if (
                is_path
                and self._existing_path
                and Path(source).expanduser().samefile(self._existing_path)
            ):
                raise self._create_overwrite_error(f"is also the file of {role}")

    def check_not_added_to_graph(self, graph: KnowledgeGraph) -> None:
        """Raise an error if the output would overwrite a list that was added to `graph`.

        A model stores no paths, so such a list is recognized by its rows. A generated list contains
        no triple that the model already has a label for. If all its rows are labeled, the list was
        added to the model. If only some are, they were copied out of it, unless the file has the
        name of the training data.
        """
        if self._existing_path:
            triples = encode_triples(
                read_triples(self._existing_path), graph.entities, graph.relations
            )
            is_labeled = is_triple_in(
                triples,
                union_triples(graph.known_triples, graph.labeled_negatives, graph.dropped_triples),
            )
            if is_labeled.all() or (
                is_labeled.any() and self._existing_path.resolve().name == graph.source
            ):
                raise self._create_overwrite_error("holds facts that the model was given")

    def emit_rows(self, rows: Iterable[Any]) -> Any:
        """Write `rows`, or collect them if there is no path. Only the main process writes.

        Returns:
            The keys to add to the task's result: `output` and `written`, or else `facts`.
        """
        if (path := self._path) is None:
            return {"facts": list(rows)}

        def write_rows() -> int:
            return export_triples(path, rows, self._overwrite, self._list_format)

        return {
            "output": str(path),
            "written": process_group.run_on_main_process(write_rows)
            if self._distributed
            else write_rows(),
        }

    def _create_overwrite_error(self, cause: str) -> CabKgcError:
        return CabKgcError(
            f"The output {self._existing_path} {cause}, so even --overwrite does not replace it. "
            "Choose another name."
        )
