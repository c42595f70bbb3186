"""Run the code in the README, the docs and the examples, with the real pretrained encoders."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import babel
import pytest
from hub_server import HubServer
from packaging.version import Version
from processes import run_python

import cabkgc_cli
import cabkgc_hf
from cabkgc_cli.main import find_commands
from cabkgc_hf.data.files import read_triples

ROOT = Path(__file__).parents[1]
SOURCE_PATTERNS = ("*", "src/**/*", "tests/**/*", "pretraining/*")


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


requires_documented_cldr = pytest.mark.skipif(
    Version(babel.__version__) < Version("2.19"),
    reason="the docs quote results for the `countries` data of Babel 2.19",
)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.fixture
def run_shell_blocks(cabkgc, run_example):
    """Return a function that runs a page's shell blocks and returns each `cabkgc` output."""

    def run_page(page):
        outputs = []
        for line in "".join(extract_code_blocks(page, "sh")).splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "cabkgc":
                status, stdout, stderr = cabkgc(*arguments)
                assert status == 0, stderr
                outputs.append(stderr + stdout)
            elif program == "python":
                run_example(Path(arguments[0]).name)
            elif program != "make":
                subprocess.run(line, shell=True, check=True)
        return outputs

    return run_page


def read_triple_set(file):
    return {tuple(row.values()) for row in read_triples(file).to_pylist()}


def load_withheld_triples():
    data = cabkgc_hf.load_data("countries")
    names = data.entity_names
    rows = (row for table in data.splits.values() for row in table.to_pylist())
    true_triples = {
        (names[r["head"]], r["relation"].replace("_", " "), names[r["tail"]]) for r in rows
    }
    return true_triples - read_triple_set("facts.csv")


@requires_documented_cldr
@pytest.mark.slow
@pytest.mark.network
def test_readme_and_demo_run(run_shell_blocks, capsys):
    outputs = run_shell_blocks("README.md")
    assert ("New Zealand", "spoken language", "Māori") in read_triple_set("missing.xlsx")
    assert re.search(r"1 +Arabic script", outputs[1]) and "MRR" in outputs[-1]
    exec("".join(extract_code_blocks("README.md", "python")), {})
    assert capsys.readouterr().out.count("probability") == 9

    results = cabkgc_hf.predict("facts.csv", ROOT / "examples" / "countries_queries.tsv")
    top_predictions = {
        (result["head"], result["relation"], result["answers"][0]["entity"]) for result in results
    }
    assert len(top_predictions) == 4 and top_predictions <= load_withheld_triples()
    processor_config = json.loads(Path("countries-model/processor_config.json").read_text())
    assert re.fullmatch("[0-9a-f]{40}", processor_config["name_encoder_revision"])


def test_attribute_examples_print_their_comments(capsys):
    code = "".join(extract_code_blocks("docs/attributes.md", "python"))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall("^# (.*)", code, re.M)


def test_custom_scorer_example_runs(capsys):
    exec("".join(extract_code_blocks("docs/evaluation.md", "python")), {})
    output = capsys.readouterr().out
    assert output.index("'countries'") < output.index("'score_by_degree'")


@requires_documented_cldr
@pytest.mark.slow
@pytest.mark.network
def test_tutorial_runs(run_shell_blocks):
    outputs = run_shell_blocks("docs/tutorial.md")
    assert "head 'Andorra'" in outputs[0] and "Wrote 50 facts" in outputs[0]
    assert re.search(r"1 +Arabic script", outputs[1]) and "such a path held" in outputs[1]
    mrr_before, mrr_after = (float(re.search(r"both +(\S+)", outputs[i])[1]) for i in (2, -2))
    assert 0.5 < mrr_before < mrr_after
    first_completions, second_completions, accepted, rejected = map(
        read_triple_set, ("missing.csv", "next.xlsx", "accepted.csv", "rejected.csv")
    )
    assert len(first_completions & load_withheld_triples()) >= 38
    assert len(second_completions) == 50 and not second_completions & (accepted | rejected)
    assert read_triple_set("corrected.csv") == read_triple_set("facts.csv") | accepted


@requires_documented_cldr
@pytest.mark.slow
@pytest.mark.network
def test_curating_guide_runs(run_shell_blocks):
    outputs = run_shell_blocks("docs/curating.md")
    audited_triples = [tuple(row.values()) for row in read_triples("doubts.xlsx").to_pylist()]
    rejected = read_triple_set("verdicts.csv") - {("country:ZW", "currency", "currency:USD")}
    assert len(rejected) == 3 and rejected <= set(audited_triples[:5])
    assert not read_triple_set("verdicts.csv") & read_triple_set("doubts-2.xlsx")
    assert "3 removed" in outputs[1] and "gives uses_script" in outputs[3]
    assert float(re.search(r"AUROC ([\d.]+\d)", outputs[5])[1]) > 0.9
    assert ("country:EG", "spoken_language", "language:ar") in read_triple_set("languages.xlsx")
    assert read_triple_set("corrected-edges.csv") == read_triple_set("edges.csv") - rejected
    assert extract_code_blocks("docs/curating.md", "text")[-1] in Path("changes.cypher").read_text()


def test_export_guide_runs(run_example, run_shell_blocks):
    run_example("write_countries_csv.py")
    assert "1 added, 1 removed" in run_shell_blocks("docs/export.md")[0]
    exec("".join(extract_code_blocks("docs/export.md", "python")), {})
    assert read_triple_set("corrected.parquet") == read_triple_set("corrected.csv")


@pytest.mark.slow
@pytest.mark.network
def test_python_guide_runs():
    exec("".join(extract_code_blocks("docs/python.md", "python")), {})
    assert cabkgc_hf.evaluate("staged-model")["both"]["mrr"] > 0.5
    assert cabkgc_hf.score("reviewed-model", ("Peru", "currency", "Euro"))["known_false"]


def test_new_command_module_is_discovered(cabkgc, tmp_path, monkeypatch):
    (tmp_path / "greet.py").write_text(
        "def add_arguments(parser): parser.add_argument('name')\n"
        "def run(arguments): print('Hello', arguments.name); return 0\n"
    )
    original_commands = list(find_commands())
    monkeypatch.setattr(cabkgc_cli, "__path__", [*cabkgc_cli.__path__, str(tmp_path)])
    assert cabkgc("greet", "Ada")[:2] == (0, "Hello Ada\n")
    assert [name for name in find_commands() if name != "greet"] == original_commands
    assert original_commands[0] == "train" and "options" not in original_commands


def test_paths_in_contributing_guide_exist():
    documented_paths = re.findall(
        r"`([a-z_]+/[a-z_/.]*)`", (ROOT / "docs/contributing.md").read_text()
    )
    files = [
        path.as_posix() + "/" * path.is_dir()
        for pattern in SOURCE_PATTERNS
        for path in ROOT.glob(pattern)
    ]
    missing_paths = [
        name for name in documented_paths if not any(file.endswith(f"/{name}") for file in files)
    ]
    # Part of the benchmark data.
    assert len(documented_paths) > 20 and missing_paths == ["upstream/"]


def test_relative_links_and_anchors_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("metrics/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub("[^a-z]+", "-", heading.lower()).strip("-") for heading in headings
                ]


@pytest.mark.slow
@pytest.mark.network
def test_train_with_trainer_example(run_example, people_folder):
    assert "eval_mrr" in run_example("train_with_trainer.py", people_folder)
    assert cabkgc_hf.evaluate("runs/trainer")["tail"]["mrr"] > 0.9


@pytest.mark.slow
@pytest.mark.network
def test_paper_with_trainer_example(run_example, people_folder):
    stdout = run_example("paper_with_trainer.py", people_folder)
    assert "[SEP] speaks" in stdout and "eval_mrr" in stdout
    assert cabkgc_hf.evaluate("runs/paper")["tail"]["hits@10"] == 1


def test_predict_from_checkpoint_example(run_example, people_model):
    stdout = run_example("predict_from_checkpoint.py", people_model, "Anna Nowak", "born_in")
    assert "town" in stdout.splitlines()[0] and stdout.count("<-") == 3


@pytest.mark.slow
def test_share_on_the_hub_example(people_model, tmp_path):
    command = ROOT / "examples" / "share_on_the_hub.py", people_model, "people"
    with HubServer() as hub:
        stdout = run_python(*command, env=hub.build_env(tmp_path / "home")).stdout
    assert "'mrr'" in stdout and hub.get_repo("tester/people").private
