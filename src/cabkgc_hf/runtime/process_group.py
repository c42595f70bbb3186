"""Collective operations for `torchrun`. Each function also works in a single process.

Every process must make the same calls in the same order.
"""

import atexit
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from cabkgc_hf.errors import CabKgcError

Item = TypeVar("Item")
Result = TypeVar("Result")
LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")


def init_process_group() -> None:
    """Initialize the process group if `WORLD_SIZE` exceeds 1 and there is no group yet."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and get_world_size() == 1:
        from accelerate import PartialState

        # The timeout is long because the other ranks wait while rank 0 embeds names or mines rules.
        with preserve_launch_settings():
            PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(days=1))
        atexit.register(_destroy_process_group)


@contextmanager
def preserve_launch_settings() -> Iterator[None]:
    """Restore `LAUNCH_VARIABLES` and torch's thread count, which accelerate changes on CPUs."""
    thread_count, saved_environment = torch.get_num_threads(), dict(os.environ)
    try:
        yield
    finally:
        for name in LAUNCH_VARIABLES:
            if name in saved_environment:
                os.environ[name] = saved_environment[name]
            else:
                os.environ.pop(name, None)
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)


def _destroy_process_group() -> None:
    """Stop the group's threads: one that frees a tensor during shutdown aborts the process."""
    if get_world_size() > 1:
        gc.collect()  # a finished DistributedDataParallel references the group from a cycle
        distributed.destroy_process_group()  # drops the last reference, which joins the threads


def get_world_size() -> int:
    """Return the number of processes, which is 1 without a process group."""
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_initialized else 1


def is_main_process() -> bool:
    """Return whether this process has rank 0."""
    return get_world_size() == 1 or distributed.get_rank() == 0


def wait_for_processes() -> None:
    """Block until every process has made this call."""
    if get_world_size() > 1:
        distributed.barrier()


def run_on_main_process(function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 only, and return its result or raise its error on every rank."""
    return map_distributed(lambda _: function(), [None])[0]


def map_distributed(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items` round-robin. Every rank gets all results, in order."""
    return map_distributed_shards(lambda shard: list(map(function, shard)), items)


def map_distributed_shards(
    function: Callable[[list[Item]], list[Result]], items: Iterable[Item]
) -> list[Result]:
    """Shard `items` round-robin among the ranks, and return all results, in order, on each rank.

    Args:
        function: Takes the list of one rank's items, and returns one result per item. A CabKgcError
            or OSError that it raises on any rank is raised on all ranks.
        items: The same items on every rank.
    """
    world_size, items = get_world_size(), list(items)
    if world_size == 1:
        return function(items)
    local_result: Any
    try:
        local_result = function(items[distributed.get_rank() :: world_size])
    except (CabKgcError, OSError) as error:
        local_result = error
    shard_results: list[Any] = [None] * world_size
    distributed.all_gather_object(shard_results, local_result)
    for shard in shard_results:
        if isinstance(shard, Exception):
            raise shard
    return [shard_results[index % world_size][index // world_size] for index in range(len(items))]
