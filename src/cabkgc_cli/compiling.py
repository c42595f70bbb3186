"""Compile the slowest Numba kernels in a subprocess, on the first run after installation."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

_COMPILE_SCRIPT = "from cabkgc_hf.features.extraction import compile_kernels; compile_kernels()"


def start_kernel_compilation() -> subprocess.Popen | None:
    """Start a subprocess that compiles the kernels into Numba's on-disk cache.

    Call this before the slow imports, which leave a core idle.

    Returns:
        The subprocess, or None if the kernels are cached, the cache is read-only, the machine has
        one core, or the package cannot be located.
    """
    package_spec = find_spec("cabkgc_hf")
    if not (package_spec and package_spec.origin) or (os.cpu_count() or 1) < 2:
        return None
    cache_directory = Path(os.environ.get("NUMBA_CACHE_DIR") or Path(package_spec.origin).parent)
    is_read_only = cache_directory.exists() and not os.access(cache_directory, os.W_OK)
    if is_read_only or any(cache_directory.rglob("fused_kernel.run_fused_kernel-*.nbi")):
        return None
    devnull = subprocess.DEVNULL  # on failure, this process compiles and reports the error
    command = [sys.executable, "-P", "-c", _COMPILE_SCRIPT]
    return subprocess.Popen(command, stdin=devnull, stdout=devnull, stderr=devnull)
