"""Changes to the verdicts, with optimistic concurrency control between tabs and servers.

An append-only log of the changes lets each browser tab undo its own.
"""

import json
import secrets
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cabkgc_hf.data.list_format import QUEUE_COLUMN, VERDICT_COLUMN
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.ontology import build_verdict_equivalences
from cabkgc_hf.models.context.queries import encode_triple
from cabkgc_hf.server.conflicts import get_graph_states, reconcile_rows
from cabkgc_hf.server.verdicts import (
    GRAPH_STATE,
    REVISION,
    SUSPENDED,
    Triple,
    VerdictFile,
    VerdictRow,
    VerdictRows,
    Verdicts,
    get_row_triple,
)


class StaleVerdictError(Exception):
    """Another tab, or an edit of the file, changed the verdict first. Nothing was written."""


class VerdictChange(NamedTuple):
    """One row of the verdict file before and after a change. None means that there is no row."""

    id: str
    parent_id: str  # the same tab's previous change, so one id identifies a whole undo stack
    before: VerdictRow | None
    after: VerdictRow | None

    @property
    def row(self) -> VerdictRow:
        """The row after the change, or the deleted row."""
        return self.after or self.before or {}


class ChangeLog:
    """A JSON Lines file with one array per `VerdictChange`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, change: VerdictChange) -> None:
        """Append `change` to the log."""
        with self._path.open("a", encoding="ascii") as file:
            # The newline terminates any line that a crash truncated.
            file.write(f"\n{json.dumps(change)}")

    def find(self, change_id: str) -> VerdictChange | None:
        """Return the change with `change_id`, or None if there is none."""
        if not change_id or not self._path.exists():
            return None
        prefix = f"[{json.dumps(change_id)},"
        with self._path.open(encoding="ascii") as file:
            return next(
                (VerdictChange(*json.loads(line)) for line in file if line.startswith(prefix)), None
            )


class VerdictManager:
    """Records and undoes verdicts.

    `record_verdict` and `resolve_conflict` take the id of the browser tab's last change as
    `parent_id`, and return the id of the new change.
    """

    def __init__(self, graph: KnowledgeGraph, verdict_path: Path, history_path: Path) -> None:
        self._graph, self._equivalences = graph, build_verdict_equivalences(graph)
        self.file = VerdictFile(verdict_path, partial(reconcile_rows, graph))
        self.history = ChangeLog(history_path)

    def find_equivalents(self, triple: Triple) -> list[Triple]:
        """Return the other triples that a verdict on `triple` covers, such as its reverse."""
        id_triples = self._equivalences.append_equivalents(
            np.array([encode_triple(triple, self._graph)])
        )
        return list(
            dict.fromkeys(
                get_row_triple(self._graph.get_triple_ids(id_triple)) for id_triple in id_triples
            )
        )[1:]

    def get_effective_verdict(self, triple: Triple, verdicts: Verdicts) -> str:
        """Return the verdict on `triple`, or else on an equivalent triple, or else ""."""
        triples = triple, *self.find_equivalents(triple)
        return next((verdicts[other] for other in triples if other in verdicts), "")

    def record_verdict(
        self, triple: Triple, queue: str, verdict: str, displayed_verdict: str, parent_id: str
    ) -> str:
        """Set the verdict on `triple`, or delete it if `verdict` is "".

        Raises:
            StaleVerdictError: If the current verdict is neither `verdict` nor `displayed_verdict`,
                which the tab showed.
        """
        columns = self._graph.get_triple_columns(np.array(encode_triple(triple, self._graph)))
        cells = {name: str(cell) for name, cell in columns.items()} | {QUEUE_COLUMN: queue}
        with self.file.edit() as snapshot:
            if self.get_effective_verdict(triple, snapshot.verdicts) not in (
                displayed_verdict,
                verdict,
            ):
                raise StaleVerdictError
            row = snapshot.rows.get(triple, {}) | cells
            return self._apply_change(snapshot.rows, row, verdict, parent_id)

    def resolve_conflict(self, triple: Triple, keep: bool, revision: str, parent_id: str) -> str:
        """Activate a suspended verdict if `keep` is true, and otherwise delete it.

        Raises:
            StaleVerdictError: If the row no longer has the `revision` that the tab showed.
        """
        with self.file.edit() as snapshot:
            if (row := snapshot.rows.get(triple)) is None or row[REVISION] != revision:
                raise StaleVerdictError
            verdict = row[SUSPENDED] or row[VERDICT_COLUMN]
            return self._apply_change(snapshot.rows, row, verdict if keep else "", parent_id)

    def undo(self, change: VerdictChange) -> None:
        """Restore the row from before `change`, unless it has been changed again."""
        triple = get_row_triple(change.row)
        with self.file.edit() as snapshot:
            version = _get_version(snapshot.rows.pop(triple, None))
            if version not in (_get_version(change.after), _get_version(change.before)):
                raise StaleVerdictError
            if change.before:
                snapshot.rows[triple] = change.before

    def _apply_change(
        self, rows: VerdictRows, row: VerdictRow, verdict: str, parent_id: str
    ) -> str:
        # The letter prefix prevents a spreadsheet from reformatting the id as a number.
        triple, change_id = get_row_triple(row), f"r{secrets.token_hex(6)}"
        before = rows.pop(triple, None)
        if verdict:
            (state,) = get_graph_states(self._graph, [triple])
            rows[triple] = row | {
                VERDICT_COLUMN: verdict,
                SUSPENDED: "",
                GRAPH_STATE: state,
                REVISION: change_id,
            }
        elif before is None:
            return parent_id
        self.history.append(VerdictChange(change_id, parent_id, before, rows.get(triple)))
        return change_id


def _get_version(row: VerdictRow | None) -> tuple[str, str] | None:
    """Return the revision and the verdict, since a manual edit does not change the revision."""
    return None if row is None else (row[REVISION], row[VERDICT_COLUMN] or row[SUSPENDED])
