"""The Review pages: the queues of missing and doubtful triples, verdicts, and their conflicts."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Depends, Response

from cabkgc_hf.graph.lookup import encode_triples
from cabkgc_hf.graph.ontology import build_verdict_equivalences
from cabkgc_hf.graph.triples import is_triple_in, to_relation_index
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.inference.results import Reason
from cabkgc_hf.models.context.queries import QUERY_SLOTS, encode_triple
from cabkgc_hf.server.conflicts import UNKNOWN, get_graph_states
from cabkgc_hf.server.pages.rendering import PageNumber, PageRenderer, Pagination
from cabkgc_hf.server.reviewing import StaleVerdictError
from cabkgc_hf.server.state import ApplicationState
from cabkgc_hf.server.verdicts import (
    ACCEPT,
    GRAPH_STATE,
    SUSPENDED,
    Triple,
    get_row_triple,
    serialize_verdict_rows,
)
from cabkgc_hf.tasks.audit import audit
from cabkgc_hf.tasks.complete import complete
from cabkgc_hf.tasks.score import score

QueueType = Literal["missing", "doubtful"]
MAX_QUEUE_LENGTH = 500


MAX_UPCOMING_ROWS = 5  # shown below the current triple
MAX_LISTED_VERDICTS = 200  # on the overview page
CONFLICTS_PER_PAGE = 50
Verdict = Literal["accept", "reject", ""]
RefusedAction = Literal["verdict", "undo", ""]  # the request that a `StaleVerdictError` ended


@dataclass(frozen=True)
class ReviewQueue:
    """A ranked list of triples to review.

    It is computed once as a background job, and filtered by the current verdicts on each request.
    """

    app_state: ApplicationState
    queue_type: QueueType
    relation: str | None  # a relation id; None selects the target relation, or else all relations

    def get_pending_rows(self, after: Triple | None = None) -> list[Any]:
        """Return the rows that no verdict has resolved, starting after `after` if it is listed."""
        rows, checkpoint = self._get_rows(), self.app_state.get_checkpoint()
        graph = checkpoint.graph
        triples = list(map(get_row_triple, rows))
        start = triples.index(after) + 1 if after in triples else 0
        id_triples = encode_triples(triples[start:], graph.entities, graph.relations)
        labeled_triples = np.concatenate([graph.confirmed_triples, graph.labeled_negatives])
        is_pending = ~is_triple_in(
            id_triples, build_verdict_equivalences(graph).append_equivalents(labeled_triples)
        )
        if self.queue_type == "missing" and (
            ontology_checker := checkpoint.processor.snapshot.ontology_checker
        ):
            is_pending &= ~ontology_checker.violates_axioms(id_triples)
        return [
            row
            for row, is_row_pending in zip(rows[start:], is_pending, strict=True)
            if is_row_pending
        ]

    def describe_triple(self, triple: Triple) -> dict[str, Any]:
        """Return the row to display for `triple`.

        A missing triple is rescored. A doubtful triple loses each explanation that cites a triple
        that is no longer in the graph.
        """
        checkpoint = self.app_state.get_checkpoint()
        if self.queue_type == "missing":
            return dict(score(checkpoint, triple, explain=True))
        queue_row = next((row for row in self._get_rows() if get_row_triple(row) == triple), None)
        if queue_row is None:
            return dict(
                zip(QUERY_SLOTS, triple, strict=True), doubt=None, reasons=[], suggestion=""
            )
        graph = checkpoint.graph

        def cites_only_known_triples(explanation: Reason) -> bool:
            cited_triples = encode_triples(explanation["facts"], graph.entities, graph.relations)
            return bool(
                graph.known_adjacency.has_answers(cited_triples, cited_triples[:, 2:]).all()
            )

        return queue_row | {"reasons": list(filter(cites_only_known_triples, queue_row["reasons"]))}

    def invalidate_cache(self) -> None:
        """Discard the cached rows, so that the next request recomputes them."""
        self.app_state.jobs.evict_job(self)

    def _get_rows(self) -> list[Any]:
        def compute_rows(checkpoint: Checkpoint) -> list[Any]:
            options = dict[str, Any](relations=self.relation, top=MAX_QUEUE_LENGTH)
            if self.queue_type == "missing":
                return complete(checkpoint, explain=False, **options)["facts"]
            relations = checkpoint.graph.select_relations(self.relation)
            has_triples = np.isin(checkpoint.graph.known_triples[:, 1], relations).any()
            return audit(checkpoint, **options)["facts"] if has_triples else []

        # The rows exclude triples that had a verdict, so deleting a verdict makes them stale.
        return self.app_state.compute_cached(
            self, compute_rows, is_valid=lambda used, current: used.keys() <= current.keys()
        )


def create_router(renderer: PageRenderer) -> APIRouter:
    """Create the router for `/review`.

    In each route, `last` is the id of the browser tab's last change, which the `u` key undoes.
    """
    router, app_state = APIRouter(prefix="/review"), renderer.app_state
    graph, review = app_state.base_checkpoint.graph, app_state.review
    assert review is not None

    def resolve_queue(kind: QueueType, of: str | None = None) -> ReviewQueue:
        return ReviewQueue(
            app_state,
            kind,
            None if of is None else graph.relations.ids[graph.relations.resolve(of)],
        )

    def resolve_triple(
        head: str | None = None, relation: str | None = None, tail: str | None = None
    ) -> Triple | None:
        if head is relation is tail is None:
            return None
        return get_row_triple(graph.get_triple_ids(encode_triple((head, relation, tail), graph)))

    def redirect_to_queue(queue: ReviewQueue, triple: Triple | None, **parameters: Any) -> Response:
        return renderer.redirect(
            f"/review/{queue.queue_type}",
            {"of": queue.relation},
            _get_slot_values(triple),
            **parameters,
        )

    def undo_change(change_id: str) -> tuple[Triple | None, dict[str, str]]:
        """Undo a change, and return its triple and the query parameters of the next page."""
        if (change := review.history.find(change_id)) is None:
            return None, {}
        parameters = {"last": change.parent_id}
        try:
            review.undo(change)
        except StaleVerdictError:
            parameters["refused"] = "undo"
        return get_row_triple(change.row), parameters

    @router.get("")
    def show_overview() -> Response:
        triple_counts = np.bincount(
            to_relation_index(graph.known_triples[:, 1]), minlength=len(graph.relations)
        )
        snapshot = review.file.read()
        accepted_count = list(snapshot.verdicts.values()).count(ACCEPT)
        return renderer.render_page(
            "queues",
            sizes=triple_counts,
            order=np.argsort(-triple_counts, kind="stable").tolist(),
            has_rows=bool(snapshot.rows),
            latest=[
                snapshot.rows[triple]
                for triple in list(snapshot.verdicts)[::-1][:MAX_LISTED_VERDICTS]
            ],
            accepted_count=accepted_count,
            rejected_count=len(snapshot.verdicts) - accepted_count,
            path=review.file.path,
            has_target=graph.target_relation is not None,
        )

    @router.get("/verdicts.csv")
    def download_verdicts() -> Response:
        headers = {"Content-Disposition": 'attachment; filename="verdicts.csv"'}
        return Response(
            serialize_verdict_rows(review.file.read().rows), media_type="text/csv", headers=headers
        )

    @router.get("/conflicts")
    def list_conflicts(
        page: PageNumber = 1, last: str = "", refused: RefusedAction = ""
    ) -> Response:
        """List suspended verdicts, then kept verdicts on unknown ids, which no queue can show."""
        snapshot = review.file.read()
        rows = [row for row in snapshot.rows.values() if row[SUSPENDED]]
        active_rows = (snapshot.rows[triple] for triple in snapshot.verdicts)
        rows += [row for row in active_rows if row[GRAPH_STATE] == UNKNOWN]
        pagination = Pagination.from_page_number(page, CONFLICTS_PER_PAGE, len(rows))
        rows = pagination.slice_items(rows)
        states = get_graph_states(graph, list(map(get_row_triple, rows))) if rows else []
        return renderer.render_page(
            "conflicts",
            rows=zip(rows, states, strict=True),
            paging=pagination,
            undo=review.history.find(last),
            last=last,
            refused=refused,
        )

    @router.post("/conflicts")
    def resolve_conflict(
        head: str,
        relation: str,
        tail: str,
        keep: bool = False,
        revision: str = "",
        page: PageNumber = 1,
        last: str = "",
    ) -> Response:
        refused = ""
        try:
            last = review.resolve_conflict((head, relation, tail), keep, revision, last)
        except StaleVerdictError:
            refused = "verdict"
        return renderer.redirect("/review/conflicts", page=page, last=last, refused=refused)

    @router.post("/conflicts/undo")
    def undo_resolution(last: str, page: PageNumber = 1) -> Response:
        return renderer.redirect("/review/conflicts", undo_change(last)[1], page=page)

    @router.get("/{kind}")
    def show_queue(
        queue: Annotated[ReviewQueue, Depends(resolve_queue)],
        triple: Annotated[Triple | None, Depends(resolve_triple)],
        after: bool = False,
        last: str = "",
        refused: RefusedAction = "",
    ) -> Response:
        """Show `triple`. If it is None or `after` is true, redirect to the next pending triple."""
        upcoming_rows, verdicts = queue.get_pending_rows(after=triple), review.file.read().verdicts
        if triple is None or after:
            if upcoming_rows:
                return redirect_to_queue(
                    queue, get_row_triple(upcoming_rows[0]), last=last, refused=refused
                )
            triple = None
        return renderer.render_page(
            "review",
            kind=queue.queue_type,
            state={"of": queue.relation},
            row=triple and queue.describe_triple(triple),
            slots=_get_slot_values(triple),
            verdict=review.get_effective_verdict(triple, verdicts) if triple else "",
            has_own_verdict=triple in verdicts,
            equivalents=[
                _get_slot_values(equivalent)
                | {"verdict": review.get_effective_verdict(equivalent, verdicts)}
                for equivalent in (review.find_equivalents(triple) if triple else ())
            ],
            coming=upcoming_rows[:MAX_UPCOMING_ROWS],
            left=len(queue.get_pending_rows()),
            undo=review.history.find(last),
            last=last,
            refused=refused,
        )

    @router.post("/{kind}")
    def record_verdict(
        queue: Annotated[ReviewQueue, Depends(resolve_queue)],
        head: str,
        relation: str,
        tail: str,
        verdict: Verdict = "",
        seen: Verdict = "",
        last: str = "",
    ) -> Response:
        """Record `verdict`. An empty `verdict` deletes the displayed verdict, `seen`."""
        triple = resolve_triple(head, relation, tail)
        assert triple is not None
        try:
            last = review.record_verdict(triple, queue.queue_type, verdict, seen, last)
        except StaleVerdictError:
            return redirect_to_queue(queue, triple, last=last, refused="verdict")
        return redirect_to_queue(queue, triple, after=bool(verdict), last=last)

    @router.post("/{kind}/undo")
    def undo_verdict(queue: Annotated[ReviewQueue, Depends(resolve_queue)], last: str) -> Response:
        triple, parameters = undo_change(last)
        return redirect_to_queue(
            queue, triple if triple and app_state.has_known_ids(triple) else None, **parameters
        )

    @router.post("/{kind}/anew")
    def recompute_queue(
        queue: Annotated[ReviewQueue, Depends(resolve_queue)], last: str = ""
    ) -> Response:
        queue.invalidate_cache()
        return redirect_to_queue(queue, None, last=last)

    return router


def _get_slot_values(triple: Triple | None) -> dict[str, str]:
    return dict(zip(QUERY_SLOTS, triple or (), strict=False))
