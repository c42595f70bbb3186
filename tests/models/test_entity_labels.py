"""`config.id2label` and `config.label2id`."""

import json
import pickle
import shutil
from copy import deepcopy
from pathlib import Path

import graphs
import pytest
import torch
from hub_server import HubServer
from processes import run_python
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoProcessor, pipeline

import cabkgc_hf
from cabkgc_hf import CabKgcError, CabKgcForTailPrediction, CabKgcProcessor

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"


@pytest.fixture(scope="module")
def processor():
    return CabKgcProcessor.from_triples(
        [("é", "r", "b"), ("b", "r", "a")], name_encoder=None, evidence=False
    )


def assert_labels(config, ids):
    assert dict(config.id2label) == dict(enumerate(ids))
    assert dict(config.label2id) == {entity_id: index for index, entity_id in enumerate(ids)}
    assert config.num_labels == len(ids)


def test_default_config_has_labels_that_survive_copying(processor):
    config = processor.default_config()
    for copy in (config, deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert_labels(copy, ["a", "b", "é"])
        assert copy == config
    assert config.id2label[torch.tensor(2)] == "é"
    assert not any(key in config.id2label for key in (-1, 3, "a"))
    assert not any(key in config.label2id for key in ("c", 0))
    assert "label" not in json.dumps(config.to_dict()) + repr(config)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 500}])
def test_model_saved_without_processor_keeps_labels(processor, tmp_path, options):
    CabKgcForTailPrediction(processor.default_config()).save_pretrained(tmp_path, **options)
    model, loading_info = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert_labels(model.config, ["a", "b", "é"])
    assert not loading_info["unexpected_keys"]
    assert "label" not in (tmp_path / "config.json").read_text()
    assert AutoConfig.from_pretrained(tmp_path).id2label is None


def test_weights_file_loads_strictly_and_corrupt_ids_are_rejected(processor, tmp_path):
    model = CabKgcForTailPrediction(processor.default_config())
    model.save_pretrained(tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    model.load_state_dict(tensors, strict=True)
    tensors["entity_ids.starts"] = tensors["entity_ids.starts"][:-1]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CabKgcError, match="2 ids for num_entities=3"):
        AutoModel.from_pretrained(tmp_path)


def test_labels_given_as_dict_are_saved_in_config(processor, tmp_path):
    labels = {0: "A", 1: "B", 2: "E"}
    CabKgcForTailPrediction(processor.default_config(id2label=labels)).save_pretrained(tmp_path)
    assert AutoModel.from_pretrained(tmp_path).config.id2label == labels


@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.iterdir()))
def test_released_format_has_labels_and_saves_them(name, tmp_path):
    ids = list(AutoProcessor.from_pretrained(CHECKPOINTS / name).graph.entities.ids)
    model = AutoModel.from_pretrained(CHECKPOINTS / name)
    assert_labels(model.config, ids)
    assert_labels(cabkgc_hf.load(CHECKPOINTS / name).model.config, ids)
    model.save_pretrained(tmp_path)
    assert_labels(AutoModel.from_pretrained(tmp_path).config, ids)


def test_format_2_model_without_its_processor_loads_without_labels(processor, tmp_path):
    for file_name in ("config.json", "model.safetensors"):
        shutil.copy(CHECKPOINTS / "format-2-reviewed" / file_name, tmp_path)
    assert AutoModel.from_pretrained(tmp_path).config.id2label is None
    processor.save_pretrained(tmp_path)  # of another graph
    assert AutoModel.from_pretrained(tmp_path).config.id2label is None


def test_labels_follow_training_and_add(train_quickly, tmp_path):
    directory = train_quickly(graphs.make_people_splits(), evidence=False)
    loaded = cabkgc_hf.load(directory)
    ids = list(loaded.graph.entities.ids)
    assert_labels(pipeline("tail-prediction", str(directory)).model.config, ids)
    extended = loaded.add([("Aaron", "knows", "p0")])
    extended.save(tmp_path / "extended")
    assert_labels(extended.model.config, [*ids, "Aaron"])
    assert_labels(AutoModel.from_pretrained(tmp_path / "extended").config, [*ids, "Aaron"])
    assert_labels(loaded.model.config, ids)
    assert_labels(loaded.add([("z", "knows", "p0")], replace=True).model.config, ["p0", "z"])


HUB_SCRIPT = """
import json, sys, cabkgc_hf, huggingface_hub as hub
from transformers import AutoModel
hub.create_repo("tester/old", private=True)
hub.create_branch("tester/old", branch="next")
hub.upload_folder(repo_id="tester/old", folder_path=sys.argv[1], revision="next")
old_model = AutoModel.from_pretrained("tester/old", revision="next")
old_model.push_to_hub("new")
models = old_model, AutoModel.from_pretrained("tester/new")
print(json.dumps([list(model.config.id2label.values()) for model in models]))
"""


@pytest.mark.slow
def test_hub_models_have_labels(tmp_path):
    directory = CHECKPOINTS / "format-2-reviewed"
    with HubServer() as hub:
        output = run_python("-c", HUB_SCRIPT, directory, env=hub.build_env(tmp_path)).stdout
    ids = list(AutoProcessor.from_pretrained(directory).graph.entities.ids)
    assert json.loads(output.splitlines()[-1]) == [ids, ids]
