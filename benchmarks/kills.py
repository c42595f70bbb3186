"""Kill training at random times, resume it, and compare the result with an uninterrupted run.

Each run replaces an older model, which must stay intact until the new one is saved.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}

from cabkgc_hf import load_data, train
from cabkgc_hf.training import runner

WEIGHT_FILES = ("model.safetensors", "graph.safetensors")
SETTINGS = {"name_encoder": None, "folds": 2, "epochs": 4, "batch_size": 64, "overwrite": True}


def read_weight_files(directory: Path) -> list[bytes]:
    """Return the bytes of each of `WEIGHT_FILES` in `directory`."""
    return [(directory / name).read_bytes() for name in WEIGHT_FILES]


def train_until_killed(data: object, output: Path) -> None:
    """Resume training in a child process that the parent may kill or interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # an interrupt would print its traceback
    train(data, output, resume=True, **SETTINGS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--facts", type=int, default=400, help="of the countries graph")
    arguments, rng = parser.parse_args(), random.Random(0)
    data = load_data("countries")["train"][: arguments.facts]
    runner.SAVE_INTERVAL_SECONDS = 0.1  # so that many kills occur during a save
    with tempfile.TemporaryDirectory() as name:
        older, uninterrupted, output = (
            Path(name, part) for part in ("older", "unbroken", "output")
        )
        train(data, older, seed=1, **SETTINGS)
        seconds = train(data, uninterrupted, **SETTINGS)["seconds"]
        kills = runs = 0
        while kills < arguments.kills:
            shutil.rmtree(output, ignore_errors=True)
            shutil.copytree(older, output)
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(
                    target=train_until_killed, args=(data, output)
                )
                child.start()
                time.sleep(rng.uniform(0, 0.7) * seconds)
                if child.is_alive():
                    os.kill(child.pid, rng.choice([signal.SIGKILL] * 3 + [signal.SIGINT]))
                    kills += 1
                elif child.exitcode:
                    raise SystemExit(f"After kill {kills}, a run failed without being killed.")
                child.join()
                if read_weight_files(output) not in (
                    read_weight_files(older),
                    read_weight_files(uninterrupted),
                ):
                    raise SystemExit(f"Kill {kills} corrupted the existing model.")
            train(data, output, resume=True, **SETTINGS)
            if read_weight_files(output) != read_weight_files(uninterrupted):
                raise SystemExit(f"After kill {kills}, the resumed run produced different weights.")
            runs += 1
    print(f"{kills} kills in {runs} runs: each resumed to the same bytes, and no model was harmed.")


if __name__ == "__main__":
    main()
