"""Run jobs that release the GIL on torch's OpenMP thread pool.

Those threads spin between torch operations, so they start a job immediately. A separate thread
would first have to compete with them for a core, which takes longer than extracting the features
of one query. Only torch's Linux builds export GNU OpenMP, so other platforms use Python threads.
"""

import ctypes
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import torch

Result = TypeVar("Result")
OMP_PAUSE_SOFT = 1  # from omp.h
_OPENMP_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_IN_PARALLEL_REGION = ContextVar("in_parallel_region", default=False)
# `GOMP_parallel_start` and `GOMP_parallel_end` implement `#pragma omp parallel`.
_library = ctypes.CDLL(None) if sys.platform == "linux" else None
_openmp = _library if hasattr(_library, "GOMP_parallel_start") else None

# A forked child inherits GNU OpenMP's thread pool without its threads, and would wait for them
# forever. This stops the forking thread's pool, and each process starts a new one on demand.
if _openmp and hasattr(_openmp, "omp_pause_resource_all"):  # OpenMP 5.0
    os.register_at_fork(before=partial(_openmp.omp_pause_resource_all, OMP_PAUSE_SOFT))


def get_available_threads() -> int:
    """Return how many threads the caller may use, including its own: 1 in a parallel region."""
    return 1 if _IN_PARALLEL_REGION.get() else torch.get_num_threads()


def run_parallel(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run `jobs` on the available threads, and return their results in order.

    After the first exception no further job starts, and that exception is re-raised.
    """
    thread_count = min(get_available_threads(), len(jobs))
    if thread_count <= 1:
        return [job() for job in jobs]
    pending_jobs = enumerate(jobs)
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def run_pending_jobs(_: object = None) -> None:
        token = _IN_PARALLEL_REGION.set(True)
        try:
            for job_index, job in pending_jobs:
                results[job_index] = job()
        except BaseException as error:  # ctypes would print it and continue
            errors.append(error)
            deque(pending_jobs, 0)
        finally:
            _IN_PARALLEL_REGION.reset(token)

    _run_on_threads(run_pending_jobs, thread_count)
    if errors:
        raise errors[0]
    return [results[job_index] for job_index in range(len(jobs))]


def _run_on_threads(task: Callable[[], None], thread_count: int) -> None:
    """Call `task` once on each of up to `thread_count` threads, including the caller's."""
    if _openmp:
        callback = _OPENMP_CALLBACK_TYPE(task)  # must outlive the parallel region
        try:  # KeyboardInterrupt is raised when a call returns, so start inside the `try`
            _openmp.GOMP_parallel_start(callback, None, thread_count)
            task()
        finally:
            _openmp.GOMP_parallel_end()
    else:
        with ThreadPoolExecutor(thread_count - 1) as pool:
            for _ in range(thread_count - 1):
                pool.submit(task)
            task()
