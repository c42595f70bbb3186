"""Failures of Numba's disk cache cost compilation time, and nothing else."""

import importlib.util
import resource
import sys
from contextlib import contextmanager

import numba
import pytest

SOURCE = """
from cabkgc_hf.runtime.kernels import kernel

@kernel
def add_offset(value):
    return value + {offset}
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Each call gives a new dispatcher, as a new process would have."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("cabkgc_hf.runtime.kernels._BestEffortCache.has_warned", False)
    path = tmp_path / "offset_kernel.py"

    def import_kernel(offset=None):
        if offset is not None:
            path.write_text(SOURCE.format(offset=offset))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module.add_offset

    return import_kernel


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_failed_write_warns_and_leaves_no_stale_machine_code(import_kernel, tmp_path, caplog):
    assert import_kernel(offset=1)(0) == 1
    upgraded_kernel = import_kernel(offset=20)
    (data_file,) = tmp_path.rglob("*.nbc")
    with limit_file_size(data_file.stat().st_size // 2):  # the index fits, and the code does not
        assert (upgraded_kernel(0), upgraded_kernel(0.5)) == (20, 20.5)
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1
    assert import_kernel()(0) == 20


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_cache_file_is_replaced(import_kernel, tmp_path, pattern):
    import_kernel(offset=1)(0)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:50])
    assert import_kernel()(0) == 1
    cached_kernel = import_kernel()
    assert cached_kernel(0) == 1 and cached_kernel.stats.cache_hits
