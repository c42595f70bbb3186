"""A process forked after a prediction returns the same probabilities as its parent."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

FORK_SCRIPT = """
import multiprocessing, os, sys, threading, time
import numpy as np, torch
from numba.core.compiler_lock import global_compiler_lock
import cabkgc_hf
from cabkgc_hf.runtime import parallel

torch.set_num_threads(2)
model = cabkgc_hf.load(sys.argv[1])

def predict_probabilities(model=model):
    answers = model.pipeline()([(f"p{n}", "speaks") for n in range(40)], top_k=2)
    triples = model.complete(top=5)["facts"]
    assert parallel.map_batches(lambda batch: batch.stop, [slice(1)] * 4) == [1] * 4
    return [row["probability"] for rows in (*answers, triples) for row in rows]

def check_answers(probabilities):
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)

def fork_and_predict(load_model):
    if (pid := os.fork()) == 0:
        status = 1
        try:
            assert torch.get_num_threads() == 2
            check_answers(predict_probabilities(load_model()))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0

def predict_in_worker(_):
    return predict_probabilities()

expected = predict_probabilities()
fork_and_predict(lambda: model)
check_answers(predict_probabilities())
with multiprocessing.get_context("fork").Pool(1) as pool:
    check_answers(pool.apply(predict_in_worker, [0]))
check_answers(predict_probabilities())
options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": predict_in_worker}
check_answers(*torch.utils.data.DataLoader([0], **options))

def hold_lock(lock, is_held):
    with lock:
        is_held.set()
        time.sleep(0.3)

# Only in Python 3.11 does a cached_property have a lock.
property_lock = getattr(cabkgc_hf.CabKgcProcessor.snapshot, "lock", threading.Lock())
for lock in (parallel._THREAD_COUNT_LOCK, global_compiler_lock, property_lock):
    threading.Thread(target=hold_lock, args=(lock, is_held := threading.Event())).start()
    is_held.wait()
    fork_and_predict(lambda: global_compiler_lock(cabkgc_hf.load)(sys.argv[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.slow
def test_forked_children_predict_with_multiple_threads(people_model):
    command = [sys.executable, "-c", FORK_SCRIPT, people_model]
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            assert process.wait(timeout=180) == 0
        finally:
            with suppress(ProcessLookupError):  # deadlocked children would outlive the test
                os.killpg(process.pid, signal.SIGKILL)
