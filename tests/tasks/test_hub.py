"""Every way to push to and load from the Hub, with the real client against a loopback server."""

import json
import re
import shutil
import socket
from dataclasses import replace

import graphs
import pytest
from hub_server import HubServer
from huggingface_hub import ModelCard
from processes import run_python

import cabkgc_hf

pytestmark = pytest.mark.slow

PUSH_SCRIPT = """
import json, sys, cabkgc_hf as kgc
from cabkgc_cli.main import main
from transformers import AutoModel, AutoProcessor, Trainer, pipeline

model_directory, paper, scratch = sys.argv[1:]
model = AutoModel.from_pretrained(model_directory)
processor = AutoProcessor.from_pretrained(model_directory)
for part in (model, processor):
    part.push_to_hub("parts")
    part.push_to_hub("tester/branched", revision="next")
    part.push_to_hub("open", private=False)
    part.save_pretrained(scratch + "/flagged", push_to_hub=True)
model.push_to_hub("model-only")
model.config.push_to_hub("config-only")
pipeline("tail-prediction", model_directory).push_to_hub("pipeline")
assert main(["push", model_directory, "command"]) == 0
assert main(["push", scratch + "/untrained", "untrained"]) == 0
assert main(["push", paper, "paper", "--branch", "next"]) == 0
assert main(["push", model_directory, "command", "--branch", "new"]) == 0
assert main(["push", model_directory, "command", "--public", "--overwrite"]) == 1
assert main(["push", model_directory, "shared", "--public"]) == 0

rejections = [
    main(["push", model_directory, "command"]),
    main(["push", model_directory, "public", "--overwrite"]),
]
for part in (model, processor):
    try:
        part.push_to_hub("public")
    except kgc.CabKgcError as error:
        rejections.append(str(error))

options = {"num_train_epochs": 1, "folds": 1, "hub_model_id": "tester/trainer"}
model = kgc.CabKgcForTailPrediction(processor.default_config())
for stage in kgc.training_stages(model, processor, output_dir=scratch + "/out", **options):
    trainer = Trainer(model, **stage)
    trainer.train()
trainer.push_to_hub()
trainer.args.hub_model_id = trainer.hub_model_id = "tester/public"
try:
    trainer.push_to_hub()
except kgc.CabKgcError as error:
    rejections.append(str(error))

for action in ("preupload", "lfs_batch", "commit"):
    try:
        kgc.push(model_directory, "full-" + action)
    except kgc.CabKgcError as error:
        rejections.append(str(error))
print(json.dumps(rejections))
"""
LOAD_SCRIPT = """
import json, cabkgc_hf as kgc
from transformers import AutoModel, AutoProcessor, pipeline

query, results = ("p0", "knows"), {}
for name in ("parts", "flagged", "pipeline", "command", "trainer", "untrained"):
    results[name] = pipeline("tail-prediction", "tester/" + name)(query)
for name in ("branched", "paper"):
    results[name] = pipeline("tail-prediction", "tester/" + name, revision="next")(query)
autos = AutoModel, AutoProcessor
parts = [auto.from_pretrained("tester/branched", revision="next") for auto in autos]
results["auto"] = kgc.predict(tuple(parts), query)["answers"]
results["function"] = kgc.predict("tester/branched", query, revision="next")["answers"]
loaders = {"model-only": lambda repo: pipeline("tail-prediction", repo), "absent": kgc.evaluate}
loaders["blocked"] = kgc.evaluate
for name, load in loaders.items():
    try:
        load("tester/" + name)
    except kgc.CabKgcError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


def run_script(hub, hf_home, script, *arguments):
    return run_python("-c", script, *arguments, env=hub.build_env(hf_home)).stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def hub(people_model, tiny_encoders, tmp_path_factory):
    directory = tmp_path_factory.mktemp("push")
    model = shutil.copytree(people_model, directory / "model")
    (model / "notes.txt").write_text("not for the Hub")
    cabkgc_hf.train(
        graphs.make_people_splits(), directory / "paper", encoder=tiny_encoders["bert"], epochs=1
    )
    cabkgc_hf.train(
        graphs.make_people_splits(), directory / "untrained", effort=0, name_encoder=None
    )
    with HubServer() as server:
        server.add_repo("tester/public")
        server.add_repo("tester/blocked", private=True)
        for action in ("preupload", "lfs_batch", "commit"):
            server.injected_errors[action, f"tester/full-{action}"] = 403, "Storage limit reached"
        server.refusals = json.loads(
            run_script(
                server, directory / "home", PUSH_SCRIPT, model, directory / "paper", directory
            )
        )
        server.path = directory
        yield server


def test_every_pushed_model_loads_with_empty_cache(hub, people_model, tmp_path):
    hub.injected_errors["resolve", "tester/blocked"] = 403, "Egress limit reached"
    results = json.loads(run_script(hub, tmp_path, LOAD_SCRIPT))
    assert "Egress limit reached" in results.pop("blocked")
    assert "call its save_pretrained or push_to_hub" in results.pop("model-only")
    assert "hf auth login" in results.pop("absent")
    sources = {"trainer": hub.path / "out", "paper": hub.path / "paper"}
    sources["untrained"] = hub.path / "untrained"
    for route, answers in results.items():
        expected = cabkgc_hf.predict(sources.get(route, people_model), ("p0", "knows"))["answers"]
        assert answers == [pytest.approx(answer, abs=1e-4) for answer in expected], route

    # With that cache and no connection, no request is retried.
    arguments = ["tester/paper", "--revision", "next", "--head", "p0", "--relation", "knows"]
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}"}
        environment = hub.build_env(tmp_path) | endpoint
        offline = run_python("-m", "cabkgc_hf", "predict", *arguments, env=environment)
    assert "Retry" not in offline.stderr


def test_pushes_are_private_by_default(hub):
    public = {name for (_, name), repo in hub.repos.items() if not repo.private}
    assert public == {"tester/open", "tester/shared", "tester/public"} and len(hub.repos) == 17
    assert hub.refusals[:2] == [1, 1]
    assert ["is public" in message for message in hub.refusals[2:5]] == [True] * 3
    assert not hub.get_repo("tester/public").get_files()
    assert "notes.txt" not in hub.get_repo("tester/command").get_files()


def test_model_card_contains_test_metrics(hub, people_model):
    card = ModelCard(hub.get_repo("tester/command").get_files()["README.md"].decode())
    metrics = {result.metric_name: result.metric_value for result in card.data.eval_results}
    expected = cabkgc_hf.evaluate(people_model)["both"]["mrr"]
    assert metrics["mrr (filtered, both)"] == pytest.approx(expected, abs=1e-4)
    assert "The graph is inside" in card.text and '"seed": 0' in card.text


def test_every_card_has_install_command_and_runnable_snippet(hub, tmp_path):
    routes = ("command", "parts", "flagged", "pipeline", "trainer")
    snippets = []
    for route, revision in (*((route, "main") for route in routes), ("branched", "next")):
        card = ModelCard(hub.get_repo(f"tester/{route}").get_files(revision)["README.md"].decode())
        assert card.data.library_name == "cabkgc-hf" and "pip install" in card.text, route
        assert str(hub.path) not in card.content, route
        (snippet,) = re.findall("```python\n(import cabkgc_hf.*?)```", card.text, re.S)
        snippets.append(snippet)
    assert "probability" in run_script(hub, tmp_path, "".join(snippets))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:SECRET@example.org/kgc.git?key=SECRET", "git+https://example.org/kgc.git@abc"),
        ("ssh://git@example.org/kgc.git", "git+ssh://git@example.org/kgc.git@abc"),
        ("ssh://SECRET@example.org:22/kgc", "git+ssh://example.org:22/kgc@abc"),
        ("file:///home/SECRET/kgc", "."),
    ],
)
def test_install_command_omits_credentials_and_local_paths(
    url, expected, people_model, tmp_path, monkeypatch
):
    metadata = tmp_path / "cabkgc_hf-7.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: cabkgc-hf\nVersion: 7.0\n")
    origin = {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    (metadata / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    cabkgc_hf.load(people_model).save(tmp_path / "model")
    card = (tmp_path / "model" / "README.md").read_text()
    assert f"\npip install {expected}\n" in card and "7.0 or later" in card
    assert "SECRET" not in card


def test_rejected_push_reports_server_message(hub):
    messages = hub.refusals[5:]
    assert ['403 ("Storage limit reached")' in message for message in messages] == [True] * 3
    assert not any("token" in message for message in messages)


def test_model_card_escapes_names(train_quickly, tmp_path, monkeypatch, capsys):
    markup_name = "x'\"\n```\n<script>{a}</script>"
    data = replace(cabkgc_hf.load_data([(markup_name, "r", "b")]), source="`<b>: *x*")
    model = train_quickly(data)
    card = ModelCard.load(model / "README.md")
    assert card.data.model_name.endswith(data.source) and f"`` {data.source} ``" in card.text
    assert card.text.count("\n```") == 6
    monkeypatch.chdir(model)
    exec(re.search("```python\n(.*?)\n```", card.text, re.S)[1], {})
    assert "<script>" in capsys.readouterr().out


def test_push_without_token_reports_login_error(people_model, tmp_path):
    with HubServer() as server:
        command = "-m", "cabkgc_hf", "push", people_model, "name"
        process = run_python(*command, env=server.build_env(tmp_path, None), check=False)
    assert (
        process.returncode == 1
        and "hf auth login" in process.stderr
        and "Traceback" not in process.stderr
    )
