"""Tests for interrupted, diverged, concurrent and distributed training runs."""

import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import graphs
import psutil
import pytest
from filelock import FileLock

from cabkgc_hf import CabKgcError, add, evaluate, predict, train
from cabkgc_hf.inference.loading import load_checkpoint
from cabkgc_hf.runtime import staging
from cabkgc_hf.training import runner
from cabkgc_hf.training.callbacks import StageProgressCallback

SPLITS = graphs.make_people_splits()
FAST_SETTINGS = {"name_encoder": None, "folds": 2, "epochs": 3, "batch_size": 200}


@pytest.fixture
def schedule_at_step(monkeypatch):
    """Return a function that schedules one call of `action(model)` after `step` training steps."""

    def schedule_action(step, action):
        steps = iter(range(1, 10**6))

        def on_step_end(self, args, state, control, **kwargs):
            if next(steps) == step:
                action(kwargs["model"])

        monkeypatch.setattr(StageProgressCallback, "on_step_end", on_step_end)

    return schedule_action


def raise_interrupt(model):
    raise KeyboardInterrupt


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.slow
def test_repeatedly_resumed_run_matches_uninterrupted_run(
    recipe, schedule_at_step, tiny_encoders, tmp_path, monkeypatch
):
    settings = FAST_SETTINGS
    if recipe == "paper":
        settings = {
            "encoder": tiny_encoders["bert"],
            "max_length": 16,
            "epochs": 8,
            "batch_size": 99,
        }
    train(SPLITS, tmp_path / "uninterrupted", **settings)
    monkeypatch.setattr(runner, "SAVE_INTERVAL_SECONDS", 0)
    for _ in range(6):
        schedule_at_step(11, raise_interrupt)
        try:
            train(SPLITS, tmp_path / "model", resume=True, **settings)
            break
        except KeyboardInterrupt:
            assert not (tmp_path / "model").exists()
    else:
        pytest.fail("The runs made too little progress to be resuming.")
    for file in ("model.safetensors", "graph.safetensors"):
        assert (tmp_path / "model" / file).read_bytes() == (
            tmp_path / "uninterrupted" / file
        ).read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"model", "uninterrupted"}


def test_resume_requires_same_data_and_settings(schedule_at_step, tmp_path):
    schedule_at_step(2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(SPLITS, tmp_path / "model", **FAST_SETTINGS)
    for data, options, message in (
        (SPLITS, {}, "--resume"),
        (SPLITS, {"resume": True, "seed": 3}, "seed 0, not 3"),
        (SPLITS | {"train": SPLITS["train"][1:]}, {"resume": True}, "other data"),
    ):
        with pytest.raises(CabKgcError, match=message):
            train(data, tmp_path / "model", **FAST_SETTINGS | options)
    with (
        FileLock(tmp_path / "model.unfinished" / "lock"),
        pytest.raises(CabKgcError, match="Another run"),
    ):
        train(SPLITS, tmp_path / "model", overwrite=True, **FAST_SETTINGS)
    assert train(SPLITS, tmp_path / "model", overwrite=True, seed=3, **FAST_SETTINGS)["validation"]


def test_resume_works_without_lock_file(schedule_at_step, tmp_path):
    schedule_at_step(2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(SPLITS, tmp_path / "model", **FAST_SETTINGS)
    (tmp_path / "model.unfinished" / "lock").unlink(missing_ok=True)  # as on Windows
    schedule_at_step(1, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):  # shows that training resumed
        train(SPLITS, tmp_path / "model", resume=True, **FAST_SETTINGS)
    (tmp_path / "other.unfinished").mkdir()
    (tmp_path / "other.unfinished" / "notes.txt").write_text("a user's own")
    with pytest.raises(CabKgcError, match="in the way"):
        train(SPLITS, tmp_path / "other", overwrite=True, **FAST_SETTINGS)


def test_resume_accepts_equivalent_settings_and_reports_corrupt_stage_file(
    schedule_at_step, tmp_path
):
    schedule_at_step(20, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(SPLITS, tmp_path / "model", **FAST_SETTINGS)
    (tmp_path / "model.unfinished" / "stage-1.safetensors").write_bytes(b"cut")
    with pytest.raises(CabKgcError, match=r"stage-1.safetensors is damaged.*--overwrite"):
        train(SPLITS, tmp_path / "model", resume=True, recipe="default", effort=1, **FAST_SETTINGS)


def test_resume_rejects_different_initial_weights(schedule_at_step, people_model, tmp_path):
    base_checkpoint = load_checkpoint(people_model)
    schedule_at_step(1, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(SPLITS, tmp_path / "model", start_from=base_checkpoint)
    next(base_checkpoint.model.parameters()).data += 1
    with pytest.raises(CabKgcError, match="--from weights"):
        train(SPLITS, tmp_path / "model", start_from=base_checkpoint, resume=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_open_or_mapped_file_is_renamed_or_deleted(schedule_at_step, tmp_path, monkeypatch):
    """Both operations fail on Windows."""
    checked_paths, busy_paths = [], []

    def wrap_operation(operation):
        def check_and_call(*paths, **options):
            parent = f"/proc/self/fd/{options['dir_fd']}" if options.get("dir_fd") else ""
            open_paths = {file.path for file in psutil.Process().open_files()}
            open_paths |= set(Path("/proc/self/maps").read_text().split())
            for path in (Path(parent, name).resolve() for name in paths):
                checked_paths.append(path)
                # filelock deletes its own file while it holds it, though not on Windows.
                if path.suffix != ".lock" and path.name != "lock":
                    busy_paths.extend(
                        name for name in open_paths if f"{name}/".startswith(f"{path}/")
                    )
            return operation(*paths, **options)

        return check_and_call

    monkeypatch.setattr(runner, "SAVE_INTERVAL_SECONDS", 0)
    output = tmp_path / "model"
    schedule_at_step(20, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(SPLITS, output, **FAST_SETTINGS)
    monkeypatch.setattr(runner, "SAVE_INTERVAL_SECONDS", 60)
    monkeypatch.setattr(staging, "_exchange_paths", lambda *paths: False)
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
    train(SPLITS, output, resume=True, **FAST_SETTINGS)
    add(output, [("p1", "knows", "p99")], output, overwrite=True)
    assert {output, tmp_path / "model.unfinished/start/graph.safetensors"} <= set(checked_paths)
    assert not busy_paths


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.slow
def test_run_resumes_after_random_kills():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    stdout = subprocess.check_output(
        [sys.executable, script, "--kills", "2", "--facts", "200"], text=True
    )
    assert "the same bytes" in stdout


def test_diverged_run_saves_best_model(schedule_at_step, tmp_path):
    schedule_at_step(30, lambda model: next(model.parameters()).data.fill_(float("nan")))
    with pytest.raises(CabKgcError, match=r"diverged.*is kept in"):
        train(SPLITS, tmp_path / "model", **FAST_SETTINGS | {"epochs": 12})
    assert not (tmp_path / "model").exists()
    assert evaluate(tmp_path / "model.unfinished" / "best")["tail"]["mrr"] > 0.2


def test_full_disk_preserves_output_and_run_is_resumable(
    schedule_at_step, cabkgc, people_folder, tmp_path
):
    command = "train", people_folder, "--output", tmp_path / "model", "--no-names", "--folds", 1
    cabkgc(*command, "--epochs", 1)
    initial_prediction, limits = (
        predict(tmp_path / "model", ("p0", "knows")),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    schedule_at_step(1, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        status, _, stderr = cabkgc(*command, "--epochs", 2, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "disk full" in stderr and "--resume" in stderr
    assert predict(tmp_path / "model", ("p0", "knows")) == initial_prediction
    assert cabkgc(*command, "--epochs", 2, "--overwrite", "--resume")[0] == 0


# A gloo thread that outlives the interpreter aborts the process intermittently. This script makes
# the abort deterministic.
THREAD_CHECK_SCRIPT = """
import atexit, os, runpy, time

@atexit.register
def check_threads():
    for _ in range(100):
        if not os.popen(f"grep -s gloo /proc/{os.getpid()}/task/*/comm").read():
            return
        time.sleep(0.1)
    os.abort()
"""
CLI_SCRIPT = THREAD_CHECK_SCRIPT + 'runpy.run_module("cabkgc_hf", run_name="__main__")'
RETAINED_TRAINER_SCRIPT = """
import sys, cabkgc_hf as kgc
from transformers import Trainer

triples = [(f"e{n}", "next", f"e{n + 1}") for n in range(61)]
processor = kgc.CabKgcProcessor.from_triples(triples, name_encoder=None, evidence=False)
model = kgc.CabKgcForTailPrediction(processor.default_config())
for stage in kgc.training_stages(model, processor, output_dir=sys.argv[1], max_steps=2):
    trainer = Trainer(model, **stage)
    trainer.train()
    trainer.train()
trainer.preprocess_logits_for_metrics = trainer.compute_metrics = None
labels = trainer.predict(triples).label_ids
assert labels.tolist() == trainer.data_collator(triples)["labels"].flatten().tolist()
os.write(1, b"<%d rows>" % len(labels))
"""


DELAYED_SAVE_SCRIPT = """
import os, shutil, sys, time
from cabkgc_hf.runtime import process_group
from cabkgc_hf import evaluate

process_group.init_process_group()
if os.environ["RANK"] == "0":
    time.sleep(3)
    shutil.copytree(*sys.argv[1:])
count = evaluate(sys.argv[2], max_facts=3, distributed=True)["both"]["count"]
os.write(1, b"%d " % count)
"""


def run_in_two_processes(program, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = "--master_addr=127.0.0.1", f"--master_port={listener.getsockname()[1]}"
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *address
    command = [*launcher, "--no-python", sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, text=True, timeout=150)


@pytest.mark.slow
def test_distributed_evaluate_waits_for_saving_process(people_model, tmp_path):
    assert run_in_two_processes(DELAYED_SAVE_SCRIPT, people_model, tmp_path / "model") == "6 6 "


@pytest.mark.slow
def test_retained_distributed_trainer_predicts_all_rows_and_exits_cleanly(tmp_path):
    stdout = run_in_two_processes(THREAD_CHECK_SCRIPT + RETAINED_TRAINER_SCRIPT, tmp_path)
    assert stdout.count("<122 rows>") == 2


@pytest.mark.slow
def test_two_processes_reach_expected_mrr_and_count_each_query_once(people_folder, tmp_path):
    def run_command(*arguments):
        return json.loads(run_in_two_processes(CLI_SCRIPT, *arguments, "--json"))

    result = run_command(
        "train", people_folder, "--output", tmp_path / "model", "--no-names", "--folds", "2"
    )
    assert result["validation"]["tail"]["mrr"] > 0.9
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    options = "--max-facts", "7", "--batch-size", "2", "--split", "train"
    distributed_report = run_command("evaluate", tmp_path / "model", *options)
    assert distributed_report["both"]["count"] == 14
    assert distributed_report["both"] == pytest.approx(
        evaluate(tmp_path / "model", split="train", max_facts=7)["both"]
    )
