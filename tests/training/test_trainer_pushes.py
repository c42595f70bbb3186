"""Tests for `Trainer` pushes with custom arguments, using the real client and a loopback Hub."""

import json
import subprocess
import sys

import pytest
from hub_server import HubServer

pytestmark = pytest.mark.slow

HUB_STRATEGIES = ("end", "every_save", "checkpoint", "all_checkpoints")
PUSH_SCRIPT = """
import json, sys, torch
from transformers import PreTrainedConfig, Trainer, TrainingArguments
import cabkgc_hf as kgc  # after the Trainer here, and before it in other tests

triples = [("a", "r", "b"), ("b", "r", "c")]
processor = kgc.CabKgcProcessor.from_triples(triples, name_encoder=None, evidence=False)
config = processor.default_config(product_width=2, reader_width=0)
create_model = lambda: kgc.CabKgcForTailPrediction(config)

def create_trainer(name, components=None, **arguments):
    components = components or {"model": create_model(), "processing_class": processor}
    args = TrainingArguments(name, max_steps=1, save_steps=1, **arguments)
    collator = kgc.CabKgcCollator(processor, config)
    return Trainer(args=args, data_collator=collator, train_dataset=triples, **components)

create_trainer("default").push_to_hub()
create_trainer("asked-private", hub_private_repo=True).push_to_hub()
for strategy in sys.argv[1:]:
    trainer = create_trainer(strategy, push_to_hub=True, hub_strategy=strategy)
    trainer.train()
    if strategy == "end":
        trainer.save_model()
create_trainer("model-alone", {"model": create_model()}).push_to_hub()
create_trainer("model-init", {"model_init": create_model}, push_to_hub=True).push_to_hub()
linear = {"model": torch.nn.Linear(1, 1)}
linear["model"].config = PreTrainedConfig()  # for the card
create_trainer("processor-alone", linear | {"processing_class": processor}).push_to_hub()
create_trainer("open", hub_private_repo=False, push_to_hub=True).train()
create_trainer("open-by-keyword").push_to_hub(private=False)
create_trainer("private-by-keyword", hub_private_repo=False).push_to_hub(private=True)
create_trainer("another-model", linear).push_to_hub()

errors = []
for push in (
    lambda: create_trainer("taken").push_to_hub(),
    lambda: create_trainer("taken", hub_private_repo=True).push_to_hub(),
    lambda: create_trainer("out", hub_model_id="tester/taken", push_to_hub=True).train(),
):
    try:
        push()
    except kgc.CabKgcError as error:
        errors.append(str(error))
for name in ("default", "asked-private", "open", *sys.argv[1:]):
    assert kgc.predict("tester/" + name, ("a", "r"))["answers"]
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainer-pushes")
    with HubServer() as server:
        server.add_repo("tester/taken")
        command, env = (
            [sys.executable, "-c", PUSH_SCRIPT, *HUB_STRATEGIES],
            server.build_env(directory / "home"),
        )
        stdout = subprocess.check_output(command, env=env, cwd=directory, text=True)
        server.refusals = json.loads(stdout.splitlines()[-1])
        yield server


def test_repository_is_private_unless_public_is_requested(hub):
    public = {
        name.removeprefix("tester/") for (_, name), repo in hub.repos.items() if not repo.private
    }
    assert public == {"open", "open-by-keyword", "another-model", "taken"}
    assert len(hub.repos) == 14


def test_push_to_existing_public_repository_is_rejected(hub):
    assert ["is public" in message for message in hub.refusals] == [True] * 3
    assert not hub.get_repo("tester/taken").get_files()


def test_pushed_checkpoint_contains_all_model_files(hub):
    model_files = hub.get_repo("tester/default").get_files().keys() - {"README.md"}
    for strategy, directory in (
        ("checkpoint", "last-checkpoint"),
        ("all_checkpoints", "checkpoint-1"),
    ):
        assert {f"{directory}/{name}" for name in model_files} <= hub.get_repo(
            f"tester/{strategy}"
        ).get_files().keys()
