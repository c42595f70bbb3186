"""Format 2 checkpoints saved by release 9fa8e69, with the predictions of that release."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import cabkgc_hf
from cabkgc_hf.checkpoint.migrations import migrate_weight_name
from cabkgc_hf.graph.serialization import TRIPLE_FIELDS

DIRECTORIES = [
    Path(__file__).parents[1] / "checkpoints" / f"format-2-{variant}"
    for variant in ("untrained", "names", "paper", "reviewed")
]


@pytest.fixture(params=DIRECTORIES, ids=lambda directory: directory.name)
def directory(request):
    return request.param


@pytest.fixture(params=["original", "saved again"])
def model(request, directory, tmp_path):
    loaded = cabkgc_hf.load(directory)
    if request.param == "original":
        return loaded
    loaded.save(tmp_path / "model")
    return cabkgc_hf.load(tmp_path / "model")


def test_answers_are_unchanged(model, directory):
    expected = json.loads((directory / "answers.json").read_text())
    for key, one_end in ("predict", False), ("predict_one_end", True):
        results = model.predict(expected["queries"], top_k=3, include_known=True, one_end=one_end)
        for result, answers in zip(results, expected[key], strict=True):
            assert result["answers"] == [pytest.approx(answer, abs=1e-3) for answer in answers]
    results = model.score([tuple(triple) for triple in expected["triples"]])
    for result, values in zip(results, expected["score"], strict=True):
        assert {key: result[key] for key in values} == pytest.approx(values, abs=1e-3)
    assert model.evaluate()["tail"]["mrr"] == pytest.approx(expected["test_mrr"], abs=1e-3)


def test_triples_weights_and_training_record_are_complete(model, directory):
    graph, state = model.graph, model.model.state_dict()
    for name, saved in load_file(directory / "graph.safetensors").items():
        prefix, _, key = name.partition(".")
        if prefix == "facts":
            triples = (
                graph.splits[key] if key in graph.splits else getattr(graph, TRIPLE_FIELDS[key])
            )
            assert triples.tolist() == saved.tolist()
    saved_weights = load_file(directory / "model.safetensors")
    del saved_weights["calibrator.corrects_guesses"], saved_weights["fingerprint"]
    for name, saved in saved_weights.items():
        assert state[migrate_weight_name(name)].cpu().equal(saved)
    assert (
        model.training_record["stages"]
        == json.loads((directory / "training.json").read_text())["stages"]
    )


def test_saved_rejection_persists_when_triple_is_added_again():
    model = cabkgc_hf.load(DIRECTORIES[-1])
    rejected = [("p4", "sibling", "p5"), ("p5", "sibling", "p4")]
    assert not any(result["known"] for result in model.add(rejected).score(rejected))


def test_cold_start_scaling_moves_from_config_to_weights(tmp_path):
    directory, scaling = shutil.copytree(DIRECTORIES[0], tmp_path / "old"), [[0.5, 2], [1.5, -1]]
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"cold_start": scaling}))
    loaded = cabkgc_hf.load(directory)
    loaded.model.load_state_dict(load_file(directory / "model.safetensors"))
    loaded.save(tmp_path / "new")
    assert "cold_start" not in json.loads((tmp_path / "new" / "config.json").read_text())
    assert cabkgc_hf.load(tmp_path / "new").model.calibrator.cold_start_scaling.tolist() == scaling


def test_state_dict_loads_as_a_resuming_trainer_loads_it(directory):
    model = cabkgc_hf.load(directory).model
    result = model.load_state_dict(load_file(directory / "model.safetensors"), False)
    assert result.missing_keys == result.unexpected_keys == []


def test_model_with_untrained_reranker_still_ranks_by_its_retriever(tmp_path):
    directory = shutil.copytree(DIRECTORIES[-1], tmp_path / "model")
    weights = load_file(directory / "model.safetensors")
    expected = cabkgc_hf.load(directory)
    expected.model.remove_reranker()
    weights["gate.trained"] = ~weights["gate.trained"]  # as a plain Trainer of 0.2.0 left it
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    cabkgc_hf.load(directory).save(tmp_path / "saved")
    for path in directory, tmp_path / "saved":
        report = cabkgc_hf.evaluate(path, one_end=True)
        assert not report["protocol"]["evidence"]
        assert report["both"] == expected.evaluate(one_end=True)["both"]
