"""Numba decorators. Machine code is cached on disk, so it is compiled once per installation."""

import logging
import pickle
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import Popen
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from cabkgc_hf.runtime.forking import hold_during_fork

_COMMON_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "_nrt": False}
_CACHE_ERRORS = OSError, EOFError, pickle.UnpicklingError  # the last two from a truncated file

logger = logging.getLogger(__name__)


class _CompilationListener(event.Listener):
    """Logs one warning when compilation starts. Numba sends the event only on a cache miss."""

    has_warned = False

    def on_start(self, compile_event: Any) -> None:
        module = compile_event.data["dispatcher"].py_func.__module__ or ""
        if not self.has_warned and module.startswith("cabkgc_hf."):
            self.has_warned = True
            logger.warning("Compiling for this machine: some seconds, and only after installing.")

    def on_end(self, compile_event: Any) -> None:
        pass


precompile_processes: list[Popen] = []  # started by the command line to compile kernels


def wait_for_precompilation() -> None:
    """Block until all `precompile_processes` have exited."""
    while precompile_processes:
        precompile_processes.pop().wait()


event.register("numba:compile", _CompilationListener())
hold_during_fork(global_compiler_lock)


class _BestEffortCache(FunctionCache):
    """Numba's disk cache, with I/O errors treated as cache misses. Numba would raise them."""

    has_warned = False

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except _CACHE_ERRORS:
            self._remove_index()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except _CACHE_ERRORS as error:
            # Numba writes the index first, so it may now name an older version's machine code.
            self._remove_index()
            if not _BestEffortCache.has_warned:
                _BestEffortCache.has_warned = True
                logger.warning(
                    "Cannot cache compiled code in %s (%s), so the next run compiles it again. "
                    "Set NUMBA_CACHE_DIR to a writable directory with free space.",
                    self.cache_path,
                    error,
                )

    def _remove_index(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


def kernel(function: Any, **options: Any) -> Any:
    """Compile `function` as an entry point that releases the GIL, so threads run it in parallel."""
    dispatcher = njit(nogil=True, **_COMMON_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = _BestEffortCache(function)  # `cache=True` assigns a FunctionCache
    return dispatcher


# These flags allow a sum to be reordered, so that it can be vectorized.
REDUCTION_FASTMATH_FLAGS = {"reassoc", "contract"}
reduction_kernel = partial(kernel, fastmath=REDUCTION_FASTMATH_FLAGS)
# A helper is callable only from kernels, which saves compiling a Python wrapper. It cannot
# allocate, so it skips the reference counting of arrays, which would cost more than its body.
kernel_helper = njit(**_COMMON_OPTIONS, **_HELPER_OPTIONS)
inline = njit(inline="always")
# An unsigned index avoids Numba's check for negative indices, which matters in inner loops.
unsigned_index: Any = np.uint32


@intrinsic
def _prefetch(typing_context: Any, array: Any, flat_index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer_type, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        address = builder.bitcast(builder.gep(data, [arguments[1]]), pointer_type)
        prefetch_intrinsic = builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer_type], function_type
        )
        # The flags are: read access, high locality, data cache.
        builder.call(prefetch_intrinsic, [address, int32(0), int32(3), int32(1)])

    return types.void(array, types.intp), generate_code


CACHE_LINE_BYTES = 64
# prefetch(array, flat index) starts to load an element into the CPU cache. Any index is safe.
prefetch: Any = _prefetch
