"""Thread-level parallelism for functions that release the GIL."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Lock, Thread
from typing import Generic, TypeVar

import torch

from cabkgc_hf.runtime.cpu_backend.threads import get_available_threads, run_parallel
from cabkgc_hf.runtime.forking import hold_during_fork

Result = TypeVar("Result")
MAX_CONCURRENT_BATCHES = 4  # each holds logits for all entities
# Up to this many queries, Python overhead dominates a forward pass, so one core is enough for it.
MAX_SMALL_BATCH_SIZE = 10
_THREAD_COUNT_LOCK = Lock()
hold_during_fork(_THREAD_COUNT_LOCK)


def map_slices(
    function: Callable[[slice], Result], item_count: int, slice_size: int
) -> list[Result]:
    """Map `function` in parallel over the slices of `slice_size` that cover `item_count` items."""
    starts = range(0, item_count, slice_size)
    return run_parallel([partial(function, slice(start, start + slice_size)) for start in starts])


def map_even_slices(function: Callable[[slice], Result], item_count: int) -> list[Result]:
    """Map `function` in parallel over `item_count` items, with one slice per available thread."""
    return map_slices(function, item_count, compute_slice_size(item_count, 1, item_count + 1))


def map_batches(function: Callable[[slice], Result], batches: list[slice]) -> list[Result]:
    """Map `function` over `batches`, up to `MAX_CONCURRENT_BATCHES` at a time.

    The threads are divided among the concurrent batches, so that no batch waits for another.
    """
    with _THREAD_COUNT_LOCK:
        thread_count = torch.get_num_threads()
    worker_count = min(thread_count, MAX_CONCURRENT_BATCHES, len(batches) // 2)
    if worker_count <= 1:
        return list(map(function, batches))
    initializer_args = (thread_count // worker_count,)
    with ThreadPoolExecutor(
        worker_count, initializer=_set_worker_thread_count, initargs=initializer_args
    ) as pool:
        return list(pool.map(function, batches))


def _set_worker_thread_count(thread_count: int) -> None:
    """Set torch's `thread_count` for the calling thread only.

    `torch.set_num_threads` also changes the default for new threads, so a temporary thread
    restores that default immediately.
    """
    with _THREAD_COUNT_LOCK:
        default_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        restore_thread = Thread(target=torch.set_num_threads, args=(default_count,))
        restore_thread.start()
        restore_thread.join()


class BufferPool(Generic[Result]):
    """A pool of reusable buffers, each of which is used by one thread at a time.

    Args:
        factory: Allocates a buffer when none is idle.
    """

    def __init__(self, factory: Callable[[], Result]) -> None:
        self._factory = factory
        self.idle_buffers: list[Result] = []

    @contextmanager
    def acquire_buffer(self) -> Iterator[Result]:
        """Yield a buffer. If the block raises, it is discarded, as it may be inconsistent."""
        try:
            buffer = self.idle_buffers.pop()
        except IndexError:
            buffer = self._factory()
        yield buffer
        self.idle_buffers.append(buffer)


def compute_slice_size(item_count: int, min_size: int, max_size: int) -> int:
    """Return the size that gives each thread one slice, clamped to [`min_size`, `max_size`]."""
    return min(max(-(-item_count // get_available_threads()), min_size), max_size)
