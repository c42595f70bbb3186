import json
import os
import shutil
import subprocess
import sys

import graphs
import numpy as np
import pytest
import torch
from hub_server import HubServer
from processes import run_python
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoProcessor, PreTrainedModel, pipeline

import cabkgc_hf
from cabkgc_hf import CabKgcError, predict
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph

TRAIN_SCRIPT = """
import sys, cabkgc_hf
cabkgc_hf.train(sys.argv[1], sys.argv[2], name_encoder=sys.argv[3], epochs=2, folds=2, seed=7)
"""
PREDICT_SCRIPT = """
import json, sys, cabkgc_hf, transformers
print(json.dumps(transformers.pipeline("tail-prediction", sys.argv[1])(("p0", "knows"))))
"""


@pytest.mark.slow
def test_moved_checkpoint_predicts_in_new_process_without_data_or_network(
    train_quickly, tiny_encoders, tmp_path
):
    data = graphs.write_dataset_directory(
        tmp_path / "data", graphs.make_people_splits(), {"p1": "Jo"}
    )
    encoder = shutil.copytree(tiny_encoders["bert"], tmp_path / "encoder")
    model = train_quickly(data, name_encoder=str(encoder))
    expected = predict(model, ("p0", "knows"))["answers"]
    shutil.rmtree(data)
    shutil.rmtree(encoder)
    moved = model.rename(tmp_path / "elsewhere")
    offline_environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    actual = json.loads(run_python("-c", PREDICT_SCRIPT, moved, env=offline_environment).stdout)
    assert actual == [pytest.approx(answer, abs=1e-5) for answer in expected]
    assert {file.suffix for file in moved.iterdir()} == {".json", ".safetensors", ".md"}


@pytest.mark.slow
def test_training_is_independent_of_hash_seed_and_row_order(tiny_encoders, tmp_path):
    triples, encoder = graphs.make_people_triples(), tiny_encoders["bert"]
    data = graphs.write_tsv(tmp_path / "facts.tsv", triples)
    run_python("-c", TRAIN_SCRIPT, data, tmp_path / "0", encoder)
    graphs.write_tsv(data, triples[::-1])
    command = [sys.executable, "-c", TRAIN_SCRIPT, data, tmp_path / "1", encoder]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    for file in ("model.safetensors", "graph.safetensors"):
        assert (tmp_path / "0" / file).read_bytes() == (tmp_path / "1" / file).read_bytes()


def test_auto_classes_round_trip_checkpoint(people_model, tmp_path):
    assert isinstance(AutoConfig.from_pretrained(people_model), cabkgc_hf.CabKgcConfig)
    model, processor = (auto.from_pretrained(people_model) for auto in (AutoModel, AutoProcessor))
    logits = model(**processor([("p0", "speaks"), ("p1", "knows")])).logits
    assert logits.shape == (2, len(processor.graph.entities))
    pipeline("tail-prediction", model=model, processor=processor).save_pretrained(tmp_path)
    for file in ("model.safetensors", "graph.safetensors", "processor_config.json"):
        assert (tmp_path / file).read_bytes() == (people_model / file).read_bytes()


def test_checkpoint_files_have_equal_permissions(people_model, tmp_path):
    for auto in (AutoModel, AutoProcessor):
        auto.from_pretrained(people_model).save_pretrained(tmp_path)
    assert (
        len({file.stat().st_mode for file in (*people_model.iterdir(), *tmp_path.iterdir())}) == 1
    )


def set_future_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:100])


def remove_weight(path):
    save_file({k: v for k, v in load_file(path).items() if k != "reranker.last"}, path)


@pytest.mark.parametrize(
    ("file", "corrupt_file", "message"),
    [
        ("config.json", set_future_version, "format version 99"),
        ("processor_config.json", set_future_version, "format version 99"),
        ("graph.safetensors", os.remove, "has no graph.safetensors"),
        ("graph.safetensors", truncate_file, "damaged"),
        ("model.safetensors", truncate_file, "could not be loaded"),
        ("model.safetensors", remove_weight, "reranker.last"),
    ],
)
def test_corrupt_checkpoint_is_rejected(people_model, tmp_path, file, corrupt_file, message):
    copy = shutil.copytree(people_model, tmp_path / "copy")
    corrupt_file(copy / file)
    with pytest.raises(CabKgcError, match=message):
        predict(copy, ("p0", "knows"))


CORRUPTIONS = {
    "too high": lambda array: array + 2**30 if array.dtype.kind == "i" else None,
    "negative": lambda array: -2 - array if array.dtype.kind == "i" else None,
    "another type": lambda array: array.astype(np.int8),
    "another shape": lambda array: array[..., None],
    "missing": lambda array: None,
}


def test_invalid_array_is_rejected_at_load_time(people_model, tmp_path):
    file = shutil.copytree(people_model, tmp_path / "copy") / "graph.safetensors"
    arrays = {name: array.copy() for name, array in load_file(file).items()}
    corrupted_arrays = [
        (name, CORRUPTIONS[corruption](array))
        for name, array in arrays.items()
        for corruption in CORRUPTIONS
        if array.size and (name, corruption) != ("statistics.paths.keys", "too high")
    ]
    for name in ("statistics.paths.keys", "entities.order", "entities.ids.starts"):
        corrupted_arrays.append((name, arrays[name][::-1].copy()))
    for name, array in arrays.items():
        if name.startswith(("statistics.", "index.", "names.")) and name != "names.edges":
            corrupted_arrays.append((name, array[1:]))
        if name.startswith("index.") and name.endswith(
            (".relation", ".first_edge", ".first_group")
        ):
            corrupted_arrays.append((name, np.r_[array[:1], array[-2:0:-1], array[-1:]]))
    corrupted_arrays.append(
        ("entities.names.utf8", np.full_like(arrays["entities.names.utf8"], 0xFF))
    )
    cases = [
        {key: value for key, value in (arrays | {name: array}).items() if value is not None}
        for name, array in corrupted_arrays
    ]
    for case in cases:
        save_file(case, file)
        with pytest.raises(CabKgcError, match="damaged"):
            cabkgc_hf.CabKgcProcessor.from_pretrained(file.parent)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"num_entities": 7}),
        ("config.json", {"product_width": "wide"}),
        ("config.json", {"weights_fingerprint": 1}),
        ("config.json", {"processor_fingerprint": 1}),
        ("config.json", {"parts": ["product", "oracle"]}),
        ("config.json", {"encoder_columns": ["product.logit"]}),
        ("processor_config.json", {"settings": {"hops": 3}}),
        ("processor_config.json", {"target_relation": 99}),
        ("processor_config.json", {"fingerprint": 1}),
    ],
)
def test_inconsistent_settings_are_rejected(people_model, tmp_path, file, change):
    path = shutil.copytree(people_model, tmp_path / "copy") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CabKgcError):
        predict(path.parent, ("p0", "knows"))


def test_pickled_weights_are_not_read(people_model, tmp_path):
    copy = shutil.copytree(people_model, tmp_path / "copy")
    torch.save(AutoModel.from_pretrained(copy).state_dict(), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(CabKgcError, match="could not be loaded"):
        predict(copy, ("p0", "knows"))


@pytest.mark.slow
def test_files_from_different_runs_with_same_ids_are_rejected(train_quickly, tmp_path):
    splits = graphs.make_people_splits()
    first_model = train_quickly(splits)
    second_model = train_quickly(
        splits | {"validation": splits["test"], "test": splits["validation"]}, seed=1
    )
    model_files = ["config.json", "model.safetensors"]
    processor_files = ["processor_config.json", "graph.safetensors"]
    for index, files in enumerate(
        [*([file] for file in model_files + processor_files), model_files]
    ):
        mixed = shutil.copytree(first_model, tmp_path / f"mixed-{index}")
        for file in files:
            shutil.copy(second_model / file, mixed)
        with pytest.raises(CabKgcError, match=r"another run|different runs|from one place"):
            predict(mixed, ("p0", "knows"))


def test_predict_from_checkpoint_builds_no_index(people_model, monkeypatch):
    def fail_on_indexing(graph, triples):
        raise AssertionError(f"{len(triples)} triples were indexed")

    monkeypatch.setattr(KnowledgeGraph, "build_adjacency", fail_on_indexing)
    assert predict(people_model, ("p0", "knows"), explain=True)["answers"]


def test_saving_over_source_files_keeps_loaded_model_unchanged(people_model, tmp_path):
    loaded = cabkgc_hf.load(shutil.copytree(people_model, tmp_path / "copy"))
    expected = loaded.predict(("p0", "knows"))
    loaded.add([("p1", "knows", "p99")]).processor.save_pretrained(tmp_path / "copy")
    assert loaded.predict(("p0", "knows")) == expected


LOADERS = {
    "load": lambda path: cabkgc_hf.load(path).pipeline(),
    "pipeline": lambda path: pipeline("tail-prediction", str(path)),
    "from_pretrained": lambda path: pipeline(
        "tail-prediction",
        model=AutoModel.from_pretrained(path),
        processor=AutoProcessor.from_pretrained(path),
    ),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_loaded_model_is_independent_of_its_files(loader, people_model, tmp_path):
    directory = shutil.copytree(people_model, tmp_path / "copy")
    predict_answers = LOADERS[loader](directory)
    for path in directory.iterdir():  # in place, as `cp` writes
        path.write_bytes(bytes(path.stat().st_size))
    expected = predict(people_model, ("p0", "knows"))["answers"]
    answers = predict_answers(("p0", "knows"))
    assert answers == expected


def test_loaded_model_saves_its_own_files_after_they_are_overwritten(people_model, tmp_path):
    directory = shutil.copytree(people_model, tmp_path / "copy")
    model = cabkgc_hf.load(directory)
    for path in directory.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    model.save(tmp_path / "saved")
    for name in ("model.safetensors", "graph.safetensors"):
        assert (tmp_path / "saved" / name).read_bytes() == (people_model / name).read_bytes()
    saved_record, expected_record = (
        json.loads((path / "training.json").read_text())
        for path in (tmp_path / "saved", people_model)
    )
    assert saved_record["stages"] == expected_record["stages"]


def test_file_overwritten_during_loading_is_rejected(people_model, tmp_path, monkeypatch):
    directory, allocate_tensor = shutil.copytree(people_model, tmp_path / "copy"), torch.empty_like

    def append_and_allocate(tensor):
        with (directory / "graph.safetensors").open("ab") as file:
            file.write(b" ")
        return allocate_tensor(tensor)

    monkeypatch.setattr(torch, "empty_like", append_and_allocate)
    with pytest.raises(CabKgcError, match="modified while it was being read"):
        cabkgc_hf.load(directory)


SAVE_AFTER_COMMIT_SCRIPT = """
import sys, cabkgc_hf, huggingface_hub as hub
hub.create_repo("tester/model", private=True)
hub.upload_folder(repo_id="tester/model", folder_path=sys.argv[1])
model = cabkgc_hf.load("tester/model")
hub.upload_file(repo_id="tester/model", path_in_repo="training.json", path_or_fileobj=b"{}")
model.save(sys.argv[2])
"""


@pytest.mark.slow
def test_hub_model_keeps_the_training_record_of_its_commit(people_model, tmp_path):
    with HubServer() as hub:
        command = "-c", SAVE_AFTER_COMMIT_SCRIPT, people_model, tmp_path / "saved"
        run_python(*command, env=hub.build_env(tmp_path / "home"))
    assert json.loads((tmp_path / "saved" / "training.json").read_text())["stages"]


def test_loading_disables_hub_kernels(people_model, monkeypatch):
    use_kernels_values = []
    monkeypatch.setattr(
        PreTrainedModel, "set_use_kernels", lambda _, use, *rest: use_kernels_values.append(use)
    )
    cabkgc_hf.load(people_model).add([("Zoe", "born_in", "town 1")])  # the name encoder too
    assert use_kernels_values == [False, False]
