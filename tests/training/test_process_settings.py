"""Tests that library calls leave process-wide settings unchanged."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from cabkgc_hf.runtime.parallel import map_batches

# By default, glibc allocates a 256 MiB block with mmap and sets a flag in its chunk header.
TRAINING_SCRIPT = """
import ctypes, os, sys, torch
import cabkgc_hf
from cabkgc_hf.runtime.allocator import tune_allocator

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p

def is_mapped(size):
    block = libc.malloc(size)
    header = ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value
    libc.free(ctypes.c_void_p(block))
    return bool(header & 2)

torch.set_num_threads(2)
original_environment = dict(os.environ)
triples = [(f"e{n}", "next", f"e{n + 1}") for n in range(60)]
cabkgc_hf.train(triples, sys.argv[1], name_encoder=None, folds=1, epochs=1)
assert dict(os.environ) == original_environment and torch.get_num_threads() == 2
assert is_mapped(2**28)
tune_allocator()
assert not is_mapped(2**28)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads malloc's headers")
@pytest.mark.slow
def test_training_preserves_process_settings(tmp_path):
    env = os.environ | {"GOMP_SPINCOUNT": "5000"}
    subprocess.run([sys.executable, "-c", TRAINING_SCRIPT, tmp_path / "model"], check=True, env=env)


def test_map_batches_divides_threads_without_affecting_other_threads():
    def get_count_in_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    def get_thread_counts(batch):
        barrier.wait(60)
        return torch.get_num_threads(), get_count_in_new_thread()

    original_count, barrier = torch.get_num_threads(), Barrier(2)
    torch.set_num_threads(4)
    try:
        assert map_batches(get_thread_counts, [slice(n) for n in range(4)]) == [(2, 4)] * 4
        assert torch.get_num_threads() == get_count_in_new_thread() == 4
    finally:
        torch.set_num_threads(original_count)
