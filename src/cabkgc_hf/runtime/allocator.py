"""Control when glibc's allocator returns freed memory to the operating system."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
GIB = 2**30


def tune_allocator() -> None:
    """Make glibc retain freed memory between training steps.

    The setting is process-wide and cannot be undone, so call this from an application, never from
    library code. Each step frees tensors as large as the entity table, and the next one allocates
    them again. By default glibc returns them to the operating system, and the resulting page faults
    take up to a quarter of the step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, GIB)
        libc.mallopt(M_TRIM_THRESHOLD, GIB)


def release_free_memory() -> None:
    """Return freed heap memory to the operating system, without changing allocator settings."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
