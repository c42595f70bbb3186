"""Limits on the size of a graph and on memory usage."""

import os
from collections.abc import Iterator
from pathlib import Path

from cabkgc_hf.errors import CabKgcError

# Edge indices have 32 bits, and a rule's key has 20 bits for the directed relation.
MAX_COUNTS = {"entities": 50_000_000, "relations": 100_000, "facts": 500_000_000}
GIB = 2**30


def check_limits(**counts: int) -> None:
    """Raise a CabKgcError if any of `counts` exceeds its entry in `MAX_COUNTS`."""
    for item_type, count in counts.items():
        if count > MAX_COUNTS[item_type]:
            raise CabKgcError(
                f"The graph has {count:,} {item_type}, and the limit is {MAX_COUNTS[item_type]:,}. "
                "If that is more than you expected, check the order of the columns (--columns). "
                "Otherwise train on a part of it."
            )


def check_memory(required_bytes: float, task_name: str, advice: str) -> None:
    """Raise a CabKgcError if `required_bytes` exceeds the memory limit of this process.

    Args:
        required_bytes: A lower estimate, so that only a task that cannot fit is rejected.
        task_name: The subject of the error message.
        advice: A sentence for the error message that says how to reduce memory usage.
    """
    if required_bytes > (limit_bytes := _get_memory_limit()):
        raise CabKgcError(
            f"{task_name} needs at least {required_bytes / GIB:.1f} GiB of memory, and this "
            f"process may use {limit_bytes / GIB:.1f} GiB. {advice}"
        )


def _get_memory_limit() -> int:
    import psutil

    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for path in _iter_cgroup_limit_files():
        if path.is_file() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    # The processes that torchrun starts on a machine share these limits. A ulimit is per process.
    limits = [min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))]
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [
            psutil.Process().rlimit(resource)[0]
            for resource in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)
        ]
    return min(limit for limit in limits if limit > 0)


def _iter_cgroup_limit_files() -> Iterator[Path]:
    """Yield the limit files of this process's cgroups and ancestors (container, Slurm, systemd)."""
    memberships = Path("/proc/self/cgroup")
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, group = line.split(":", 2)  # version 2 names no controller
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for directory in (Path(group), *Path(group).parents):
                yield Path("/sys/fs/cgroup", controller, *directory.parts[1:], name)
