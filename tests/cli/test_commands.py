import json
import re
import shlex
import shutil
import subprocess
import sys

import graphs
import pytest

FAST_TRAINING_OPTIONS = ("--no-names", "--epochs", 1, "--folds", 1)


def test_train_logs_data_summary_and_suggests_runnable_commands(cabkgc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    triples = [
        (f"it's {head}", relation, tail) for head, relation, tail in graphs.make_people_triples()
    ]
    graphs.write_tsv(tmp_path / "my facts.tsv", triples + triples[:2])
    status, stdout, stderr = cabkgc("train", "my facts.tsv", *FAST_TRAINING_OPTIONS)
    assert status == 0 and "MRR" in stdout and "Repeated facts dropped: 2" in stderr
    commands = [shlex.split(line)[1:] for line in stdout.partition("Next:\n")[2].splitlines()]
    assert [command[0] for command in commands] == ["evaluate", "predict", "complete"]
    assert [cabkgc(*command)[0] for command in commands] == [0, 0, 0]


def test_json_option_writes_only_json_to_stdout(cabkgc, people_folder, tmp_path):
    train_result = json.loads(
        cabkgc("train", people_folder, "--output", tmp_path, "--json", *FAST_TRAINING_OPTIONS)[1]
    )
    assert train_result["facts"] == {
        name: len(rows) for name, rows in graphs.make_people_splits().items()
    }
    report = json.loads(cabkgc("evaluate", tmp_path, people_folder, "--json")[1])
    assert list(report["both"]) == ["mrr", "mr", "hits@1", "hits@3", "hits@10", "count"]
    assert [report[direction]["count"] for direction in ("tail", "head", "both")] == [20, 20, 40]


def test_evaluate_tables_include_protocol(cabkgc, people_model):
    stdout = cabkgc("evaluate", people_model, "--per-relation", "--per-query", "--hits", 5)[1]
    for text in ("Filtered", "Hits@5", "speaks, head", "MAP", "ties", "no scored fact: born_in"):
        assert text in stdout


def test_predict_reports_invalid_query_and_answers_remaining_queries(
    cabkgc, people_model, tmp_path
):
    rows = [("p0", "knows", "?"), ("nobody", "knows", "?"), ("?", "speaks", "French")]
    query_file = graphs.write_tsv(tmp_path / "queries.tsv", rows)
    status, stdout, stderr = cabkgc(
        "predict", people_model, "--queries", query_file, "--top-k", 2, "--json"
    )
    first, second, third = map(json.loads, stdout.splitlines())
    assert status == 1 and "query 2" in stderr
    assert second["head"] == "nobody" and "Unknown entity" in second["error"]
    assert list(first["answers"][0]) == ["entity", "name", "score", "probability", "known"]
    assert (third["head"], third["tail"], len(third["answers"])) == (None, "french", 2)


def test_markup_and_control_characters_in_names_are_not_interpreted(cabkgc, train_quickly):
    model = train_quickly({"train": [("a", "r", "[bold]x[/]\x1b[2J"), ("a", "r", ":smile:")]})
    stdout = cabkgc("predict", model, "--head", "a", "--relation", "r", "--include-known")[1]
    assert r"[bold]x[/]\x1b[2J" in stdout and ":smile:" in stdout and "\x1b" not in stdout


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, (), "facts.tsv"),
        ("", (), "no triples|empty"),
        ("a\tr\tb\nb\tr\tc\nc\tr\n", (), "line 3"),
        ("a\tr\tb\n", ("--name-encoder", "./absent"), "--no-names"),
        ("a\tr\tb\n", ("--encoder", "./absent"), "encoder './absent'"),
        ("a\tr\tb\n", ("--recipe", "default", "--encoder", "x"), "recipe 'paper'"),
        ("a\tr\tb\n", ("--max-length", 64), "no effect without the paper recipe"),
        (
            "a\tr\tb\n",
            ("--no-names", "--no-evidence", "--folds", 2),
            "no effect without a reranker",
        ),
        ("a\tr\tb\n", ("--no-names", "--objective", "softmax", "--num-negatives", 5), "no effect"),
        ("a\tr\tb\n", ("--effort", -1), "effort must be above 0"),
        ("a\tr\tb\n", ("--epochs", 0), "epochs must be above 0"),
        ("a\tr\tb\n", ("--folds", 11), "between 1 and 10"),
        ("a\tr\tb\n", ("--descriptions",), "no entity descriptions"),
    ],
)
def test_train_rejects_invalid_input(cabkgc, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "facts.tsv").write_text(content)
    status, stdout, stderr = cabkgc(
        "train", tmp_path / "facts.tsv", "--output", tmp_path / "m", *options
    )
    assert (status, stdout) == (1, "")
    assert any(text in stderr.partition("error: ")[2] for text in message.split("|"))
    assert {path.name for path in tmp_path.iterdir()} <= {"facts.tsv"}


def test_failed_train_preserves_existing_output(cabkgc, people_model, people_folder, tmp_path):
    output = shutil.copytree(people_model, tmp_path / "model")
    (output / "notes.txt").touch()
    status, _, stderr = cabkgc("train", people_folder, "--output", output, "--overwrite")
    assert status == 1 and "would delete notes.txt" in stderr
    (output / "notes.txt").unlink()
    for data, options, message in (
        (people_folder, (), "--overwrite"),
        (people_folder, ("--overwrite", "--learning-rate", 1e20), "learning rate"),
    ):
        status, _, stderr = cabkgc(
            "train", data, "--output", output, *FAST_TRAINING_OPTIONS, *options
        )
        assert status == 1 and message in stderr
    weights = (people_model / "model.safetensors").read_bytes()
    assert (output / "model.safetensors").read_bytes() == weights
    assert (
        cabkgc("train", people_folder, "--output", output, "--overwrite", *FAST_TRAINING_OPTIONS)[0]
        == 0
    )
    assert (output / "model.safetensors").read_bytes() != weights


def test_missing_model_reports_error(cabkgc, tmp_path):
    status, _, stderr = cabkgc("evaluate", tmp_path / "absent")
    assert status == 1 and "There is no model in" in stderr


def test_revision_is_rejected_for_local_directory(cabkgc, people_model):
    status, _, stderr = cabkgc("evaluate", people_model, "--revision", "v2")
    assert status == 1 and "--branch" in stderr


def test_long_run_logs_estimated_duration(cabkgc, people_folder, tmp_path, monkeypatch):
    for name in ("ESTIMATE_AFTER_SECONDS", "LONG_RUN_SECONDS"):
        monkeypatch.setattr(f"cabkgc_hf.training.callbacks.{name}", 0)
    stderr = cabkgc("train", people_folder, "--output", tmp_path, *FAST_TRAINING_OPTIONS)[2]
    assert re.search(r"about \d+ seconds an epoch, so \d+ seconds for all 1\b", stderr)


def test_help_does_not_import_torch_numpy_or_cabkgc_hf():
    script = "from cabkgc_cli.main import main; main(['train', '--help'])"
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True
    )
    assert "--output" in process.stdout and "argparse" in process.stderr
    assert not any(name in process.stderr for name in ("torch", "numpy", "cabkgc_hf"))


def test_similar_ids_stay_distinct_with_warning_and_query_lookup_is_normalized(cabkgc, tmp_path):
    triples = [("Lyon", "in", "France"), ("lyon", "in", "France"), ("Jos\u00e9 A", "in", "Lyon")]
    data, model = graphs.write_tsv(tmp_path / "facts.tsv", triples), tmp_path / "model"
    assert (
        "'Lyon' and 'lyon' stay apart"
        in cabkgc("train", data, "--output", model, *FAST_TRAINING_OPTIONS)[2]
    )
    stdout = cabkgc("predict", model, "--head", "jose\u0301\xa0a", "--relation", "IN", "--json")[1]
    assert json.loads(stdout)["head"] == "Jos\u00e9 A"


def test_train_rejects_model_directory_as_data(cabkgc, people_model, tmp_path):
    status, _, stderr = cabkgc("train", people_model, "--output", tmp_path / "model")
    assert status == 1 and "holds a model" in stderr and "--from" in stderr


def test_unrelated_safetensors_file_does_not_mask_parse_error(cabkgc, tmp_path):
    (data_directory := tmp_path / "data").mkdir()
    (data_directory / "train.tsv").write_text("a\tlikes\tb\nc\tlikes\n")
    (data_directory / "vectors.safetensors").touch()
    status, _, stderr = cabkgc("train", data_directory, "--output", tmp_path / "model")
    assert status == 1 and "train.tsv" in stderr and "holds a model" not in stderr
