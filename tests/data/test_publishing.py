import json
from dataclasses import replace
from pathlib import Path

import datasets
import processes
import pytest
from hub_server import HubServer
from huggingface_hub import DatasetCard

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.data.publishing import publish_benchmark
from cabkgc_hf.errors import CabKgcError

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "dataset_scripts"


@pytest.fixture
def hub():
    with HubServer() as server:
        yield server


@pytest.fixture
def run_python(hub, tmp_path):
    def run_process(*arguments, home="home", env=(), **login):
        environment = hub.build_env(tmp_path / home, **login) | dict(env)
        return processes.run_python(*arguments, env=environment, cwd=tmp_path, check=False)

    return run_process


@pytest.mark.parametrize("name", ["fb15k-237", "wn18rr", "codex-s", "conceptnet-100k"])
def test_script_output_is_readable_by_load_dataset(name, run_python, upstream, tmp_path):
    script, output_directory = SCRIPTS_DIRECTORY / f"{name.replace('-', '_')}.py", tmp_path / name
    process = run_python(script, "--output", output_directory, "--mirror", upstream, "--json")
    assert process.returncode == 0, process.stderr
    directory = upstream.parent / name
    expected = load_data(directory, descriptions=name == "wn18rr")
    expected = replace(expected, false_facts=expected.false_facts.slice(0, 0))
    assert load_data(output_directory, descriptions=name == "wn18rr") == expected

    cache_dir = str(tmp_path / "datasets")
    published = datasets.load_dataset(str(output_directory), cache_dir=cache_dir)
    assert published.num_rows == json.loads(process.stdout)["rows"]["default"]
    assert published["train"].data.table == read_triples(next(directory.glob("train.*")))
    if expected.entity_names:
        names = datasets.load_dataset(str(output_directory), "entity_names", cache_dir=cache_dir)[
            "train"
        ][:]
        assert dict(zip(names["id"], names["name"], strict=True)) == expected.entity_names
    card = DatasetCard.load(output_directory / "README.md")
    assert card.data.license
    assert ("MSR-LA" in card.text) == (name == "fb15k-237")
    for expected_text in ("## Licence", "## Citation", "sha256", f"{len(published['train']):,}"):
        assert expected_text in card.text


def test_overwrite_replaces_only_previous_output(upstream, tmp_path, cache):
    output_directory = tmp_path / "out"
    publish_benchmark("codex-s", output_directory, mirror=upstream)
    with pytest.raises(CabKgcError, match="--overwrite"):
        publish_benchmark("conceptnet-100k", output_directory, mirror=upstream)
    with pytest.raises(CabKgcError, match="no connection"):
        publish_benchmark("conceptnet-100k", output_directory, overwrite=True)
    assert len(load_data(output_directory)["test"]) == 1828
    publish_benchmark("conceptnet-100k", output_directory, mirror=upstream, overwrite=True)
    assert len(load_data(output_directory)["test"]) == 1200
    (tmp_path / "README.md").write_text("my project")
    with pytest.raises(CabKgcError, match="not an earlier output"):
        publish_benchmark("codex-s", tmp_path, mirror=upstream, overwrite=True)


@pytest.mark.parametrize("user_file", ["notes.txt", "data/mine.parquet"])
def test_overwrite_preserves_user_files(user_file, upstream, tmp_path, cache):
    publish_benchmark("codex-s", tmp_path / "out", mirror=upstream)
    (tmp_path / "out" / user_file).write_text("mine")
    with pytest.raises(CabKgcError, match=f"would delete {user_file}"):
        publish_benchmark("codex-s", tmp_path / "out", mirror=upstream, overwrite=True)
    assert (tmp_path / "out" / user_file).read_text() == "mine"


@pytest.mark.parametrize("options", [[], ["--public"]])
def test_push_is_private_by_default_and_round_trips(options, hub, run_python, upstream):
    arguments = ["--output", "out", "--mirror", upstream, "--push", "codex", *options]
    process = run_python(SCRIPTS_DIRECTORY / "codex_s.py", *arguments)
    assert process.returncode == 0, process.stderr
    assert hub.get_repo("tester/codex", "dataset").private == (not options)
    code = """if True:
        import dataclasses, datasets
        from cabkgc_hf.data.loading import load_data
        datasets.config.USE_PARQUET_EXPORT = False
        local = load_data("out")
        assert load_data("tester/codex") == dataclasses.replace(local, source="tester/codex")
        assert load_data(datasets.load_dataset("tester/codex")).splits == local.splits
    """
    process = run_python("-c", code, home="empty")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("repo", "login", "message"),
    [
        ("tester/new", {"token": None}, "needs a Hugging Face token"),
        ("tester/new", {"token": "hf_expired"}, "Check your token"),
        ("tester/open", {}, "is public"),
        ("tester/full", {}, "already holds files"),
        ("a/b/c", {}, "Repo id"),
    ],
)
def test_invalid_push_fails_before_writing_output(repo, login, message, hub, run_python, tmp_path):
    hub.add_repo("tester/open", "dataset")
    hub.add_repo("tester/full", "dataset", {"README.md": b"mine"}, private=True)
    process = run_python(
        SCRIPTS_DIRECTORY / "codex_s.py", "--output", "out", "--push", repo, **login
    )
    assert process.returncode == 1
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "out").exists()
    assert all(method == "GET" for method, _ in hub.requests)


PRINT_HEADS_SCRIPT = """if True:
    import json, sys
    from cabkgc_hf.data.loading import load_data
    from cabkgc_hf.errors import CabKgcError
    for source in sys.argv[1:]:
        try:
            train = load_data(source)["train"]
            print(json.dumps(train["head"].to_pylist() + train["relation"].to_pylist()))
        except CabKgcError as error:
            print(json.dumps(str(error)))
"""


def test_third_party_hub_datasets_load_online_and_from_cache(hub, run_python, dead_url):
    def load_in_subprocess(*sources, **options):
        process = run_python("-c", PRINT_HEADS_SCRIPT, *sources, **options)
        assert process.returncode == 0, process.stderr
        return [json.loads(line) for line in process.stdout.splitlines()]

    push_script = """if True:
        from datasets import Dataset, DatasetDict
        rows = Dataset.from_dict({"subject": ["NA"], "predicate": ["likes"], "object": ["b"]})
        DatasetDict(train=rows.class_encode_column("predicate")).push_to_hub("tester/pushed")
    """
    process = run_python("-c", push_script)
    assert process.returncode == 0, process.stderr
    csv_repo = hub.add_repo("tester/plain", "dataset", {"train.csv": b"007,r,b", "big.bin": b"0"})
    csv_repo.commit({"train.csv": b"008,r,b"}, "next")
    hub.add_repo("tester/empty", "dataset")

    *loaded, empty_error, missing_repo_error, missing_revision_error = load_in_subprocess(
        *("tester/pushed", "tester/plain", "hf://datasets/tester/plain@next"),
        *("tester/empty", "tester/absent", "tester/plain@never"),
    )
    assert loaded == [["NA", "likes"], ["007", "r"], ["008", "r"]]
    assert "tester/empty has no train.tsv" in empty_error
    assert "no local file or folder" in missing_repo_error
    assert "no such repository" in missing_repo_error
    assert "no such revision" in missing_revision_error
    assert not any(path.endswith("big.bin") for _, path in hub.requests)

    *cached, connection_error = load_in_subprocess(
        "tester/pushed", "tester/plain", "tester/absent", env={"HF_ENDPOINT": dead_url}
    )
    assert cached == loaded[:2]
    assert "no connection" in connection_error


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        (
            "[{config_name: a, data_files: a.csv}, {config_name: b, data_files: b.csv}]",
            "no default",
        ),
        ("[{config_name: a, data_files: gone.csv}]", "gone.csv, which is missing"),
        ("[{config_name: a, data_files: ../a.csv}]", "outside the data set"),
        ("[{config_name: a, data_files: cut.parquet}]", "as Parquet"),
        ("[unclosed", "Cannot read the configs"),
    ],
)
def test_invalid_dataset_card_error_states_cause(configs, message, tmp_path):
    (tmp_path / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    with pytest.raises(CabKgcError, match=message):
        load_data(tmp_path)
