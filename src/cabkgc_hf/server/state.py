"""State shared by all requests to a server: the model, the search index and background jobs.

Long computations run as background jobs, so that a page that waits for one blocks no other page.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.merging import add_context_triples
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.runtime.progress import PROGRESS_CALLBACK
from cabkgc_hf.server.reviewing import VerdictManager
from cabkgc_hf.server.search import EntitySearch
from cabkgc_hf.server.verdicts import ACCEPT, REJECT, Triple, Verdicts

logger = logging.getLogger(__name__)


JobResult = TypeVar("JobResult")
MAX_CONCURRENT_JOBS, MAX_CACHED_JOBS = 4, 32
JOB_TIMEOUT_SECONDS = 1.5  # a request waits this long before it returns a progress page


class JobPendingError(Exception):
    """A background job has not finished. The message reports its progress."""


class JobCache:
    """Runs jobs in a thread pool, and keeps the finished ones in an LRU cache."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(MAX_CONCURRENT_JOBS)
        self._lock = Lock()
        self._is_stopped = False
        self._jobs: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._progress: dict[Hashable, str] = {}

    def get_result(self, key: Hashable, compute: Callable[[], JobResult]) -> JobResult:
        """Return the result of `compute`, which runs once per `key`.

        Raises:
            JobPendingError: If the job does not finish within `JOB_TIMEOUT_SECONDS`.
        """
        if not wait([job := self.submit_job(key, compute)], JOB_TIMEOUT_SECONDS).done:
            default_message = "Starting." if job.running() else "Waiting for other work to end."
            raise JobPendingError(self._progress.get(key, default_message))
        if job.exception():  # the failure may be transient, so do not cache it
            self.evict_job(key)
        return job.result()

    def submit_job(self, key: Hashable, compute: Callable[[], JobResult]) -> Future[JobResult]:
        """Submit `compute` unless a job exists for `key`, and return the job's future."""
        with self._lock:
            if key not in self._jobs:
                self._jobs[key] = self._executor.submit(self._run_job, key, compute)
            self._jobs.move_to_end(key)
            for finished_key in [
                finished_key for finished_key, job in self._jobs.items() if job.done()
            ][:-MAX_CACHED_JOBS]:
                del self._jobs[finished_key]
            return self._jobs[key]

    def evict_job(self, key: Hashable) -> None:
        """Remove a finished job, so that the next request reruns it. An unfinished job stays."""
        with self._lock:
            job = self._jobs.get(key)
            if job and job.done():
                del self._jobs[key]

    def shutdown(self) -> None:
        """Cancel the queued jobs, and stop the running jobs at their next progress report."""
        self._is_stopped = True
        self._executor.shutdown(cancel_futures=True)

    def _run_job(self, key: Hashable, compute: Callable[[], JobResult]) -> JobResult:
        def report_progress(label: str, done: int, total: int, unit: str) -> None:
            if self._is_stopped:
                raise CancelledError
            self._progress[key] = f"{label}: {done:,} of {total:,} {unit}."

        PROGRESS_CALLBACK.set(report_progress)
        try:
            return compute()
        finally:
            self._progress.pop(key, None)


class ApplicationState:
    """The model, search index, background jobs and review that all requests share.

    Args:
        checkpoint: The model as loaded, without verdicts.
        review: Records the verdicts. None for a server without HTML pages.
        load_arguments: The model's name or path, if it has one, and the options used to load it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        review: VerdictManager | None,
        load_arguments: tuple[str | None, dict[str, Any]],
    ) -> None:
        """Start building the search index in the background."""
        self.base_checkpoint = checkpoint
        self.review = review
        self.load_arguments = load_arguments
        self.jobs = JobCache()
        self._reviewed: tuple[Verdicts, Checkpoint] = {}, checkpoint
        self._review_lock = Lock()
        self.entity_degrees: np.ndarray = checkpoint.graph.known_adjacency.compute_degrees()
        self._search_index_future = self.jobs.submit_job(
            "search", lambda: EntitySearch(checkpoint.graph.entities, self.entity_degrees)
        )

    def search_entities(self, text: str) -> np.ndarray:
        """Return the indices of the entities that match `text`, best first."""
        return self._search_index_future.result()(text)

    def has_known_ids(self, triple: Triple) -> bool:
        """Return whether the graph has all three ids. A verdict may predate the model."""
        (head, relation, tail), graph = triple, self.base_checkpoint.graph
        return head in graph.entities and tail in graph.entities and relation in graph.relations

    def get_checkpoint(self) -> Checkpoint:
        """Return the checkpoint with the current verdicts applied to its graph."""
        return self._get_reviewed()[1]

    def compute_cached(
        self,
        key: Hashable,
        compute: Callable[[Checkpoint], JobResult],
        is_valid: Callable[[Verdicts, Verdicts], bool],
    ) -> JobResult:
        """Return `compute(self.get_checkpoint())`, run as a background job cached under `key`.

        The result is recomputed unless `is_valid(used_verdicts, current_verdicts)` is true.
        """

        def run_job() -> tuple[Verdicts, JobResult]:
            verdicts, model = self._get_reviewed()
            return verdicts, compute(model)

        while True:
            used_verdicts, result = self.jobs.get_result(key, run_job)
            if is_valid(used_verdicts, self._get_reviewed()[0]):
                return result
            self.jobs.evict_job(key)

    def _get_reviewed(self) -> tuple[Verdicts, Checkpoint]:
        if self.review is None:
            return self._reviewed
        with self._review_lock:
            if (verdicts := self.review.file.read().verdicts) != self._reviewed[0]:
                self._reviewed = verdicts, self._apply_verdicts(verdicts)
            return self._reviewed

    def _apply_verdicts(self, verdicts: Verdicts) -> Checkpoint:
        """Apply `verdicts` to the graph without refitting, which takes seconds (`add` refits)."""
        graph = self.base_checkpoint.graph
        applicable_verdicts = {
            triple: verdict for triple, verdict in verdicts.items() if self.has_known_ids(triple)
        }
        if not applicable_verdicts:
            return self.base_checkpoint
        accepted, rejected = (
            to_triple_table(
                [
                    triple
                    for triple, verdict in applicable_verdicts.items()
                    if verdict == selected_verdict
                ]
            )
            for selected_verdict in (ACCEPT, REJECT)
        )
        tables: dict[str, Any] = {"accepted_facts": accepted, "rejected_facts": rejected}
        try:
            graph = add_context_triples(
                graph, GraphData("The review", {"train": accepted}, **tables), replace=False
            )
        except CabKgcError as error:
            logger.warning("The verdicts do not count as evidence. %s", error)
        return Checkpoint(
            self.base_checkpoint.model,
            self.base_checkpoint.processor.replace_graph(graph),
            self.base_checkpoint.origin,
        )
