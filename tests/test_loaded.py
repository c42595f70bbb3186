"""Tests for `cabkgc_hf.load` and the pipeline that wraps it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainingArguments, pipeline
from transformers.pipelines.pt_utils import KeyDataset

import cabkgc_hf

QUERY, TRIPLE = ("p0", "knows"), ("p0", "knows", "p77")


@pytest.fixture(scope="module")
def loaded_model(people_model):
    return cabkgc_hf.load(people_model)


def test_methods_match_module_level_functions(loaded_model, people_model):
    assert loaded_model.predict(QUERY, explain=True) == cabkgc_hf.predict(
        people_model, QUERY, explain=True
    )
    assert loaded_model.score(TRIPLE) == cabkgc_hf.score(people_model, TRIPLE)
    assert loaded_model.complete(top=5) == cabkgc_hf.complete(people_model, top=5)
    assert loaded_model.evaluate() == cabkgc_hf.evaluate(people_model)
    assert cabkgc_hf.predict(loaded_model, QUERY) == loaded_model.predict(QUERY)


@pytest.mark.slow
def test_concurrent_first_calls_match_sequential_calls(loaded_model, people_model):
    calls = [
        lambda model: model.predict(QUERY, explain=True),
        lambda model: model.score(TRIPLE),
        lambda model: model.evaluate()["both"],
        lambda model: model.complete(top=3),
        lambda model: model.reject([TRIPLE]).predict(QUERY),
    ]
    fresh_model = cabkgc_hf.load(people_model)
    with ThreadPoolExecutor(8) as executor:
        concurrent_results = list(executor.map(lambda call: call(fresh_model), calls * 3))
    assert concurrent_results == [call(loaded_model) for call in calls] * 3


def test_add_and_reject_share_weights_without_mutating_original(loaded_model, tmp_path):
    before = loaded_model.score(TRIPLE)
    added = loaded_model.add([TRIPLE])
    rejected = added.reject([TRIPLE])
    assert added.score(TRIPLE)["known"] and not before["known"]
    assert rejected.score(TRIPLE)["known_false"] and not rejected.score(TRIPLE)["known"]
    assert loaded_model.score(TRIPLE) == before
    for updated_model in (added, rejected):
        parameter_pairs = zip(
            updated_model.model.retriever.parameters(),
            loaded_model.model.retriever.parameters(),
            strict=True,
        )
        assert all(new.data_ptr() == old.data_ptr() for new, old in parameter_pairs)
        assert updated_model.processor.name_embeddings is loaded_model.processor.name_embeddings
    rejected.save(tmp_path / "model")
    saved_result = cabkgc_hf.score(tmp_path / "model", TRIPLE)
    assert saved_result["known_false"] and saved_result["score"] == pytest.approx(
        rejected.score(TRIPLE)["score"], abs=1e-4
    )


def test_training_does_not_mutate_start_from_model(loaded_model, tmp_path):
    before = loaded_model.predict(QUERY)
    cabkgc_hf.train([TRIPLE], tmp_path / "model", start_from=loaded_model, epochs=1)
    assert loaded_model.predict(QUERY) == before


def test_predictions_reflect_in_place_weight_updates(people_model, tmp_path):
    loaded_model = cabkgc_hf.load(people_model)
    before, model = loaded_model.predict(QUERY), loaded_model.model
    collator = cabkgc_hf.CabKgcCollator(loaded_model.processor, model.config)
    arguments = TrainingArguments(tmp_path, learning_rate=0.05, save_strategy="no", use_cpu=True)
    Trainer(model, arguments, data_collator=collator, train_dataset=[TRIPLE] * 8).train()
    loaded_model.save(tmp_path / "model")
    expected = cabkgc_hf.predict(tmp_path / "model", QUERY)["answers"]
    assert loaded_model.predict(QUERY)["answers"] == [
        pytest.approx(answer, abs=1e-4) for answer in expected
    ]
    assert loaded_model.predict(QUERY) != before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_predictions_approximate_float32(loaded_model, people_model, dtype):
    predictor = pipeline("tail-prediction", people_model, dtype=dtype)
    assert predictor.model.retriever.parts["reader"].asked.dtype == dtype
    expected = loaded_model.predict(("p20", "speaks"), include_known=True)["answers"][0]
    actual = predictor(("p20", "speaks"), include_known=True, explain=True)[0]
    assert actual["entity"] == expected["entity"]
    assert actual["probability"] == pytest.approx(expected["probability"], abs=0.03)
    assert predictor.model(**predictor.processor(QUERY)).logits.isfinite().all()


def test_name_embeddings_are_cached_per_device(loaded_model):
    first, second = (
        loaded_model.processor.snapshot.build_inputs(np.array([[head, 0]]))["names"]
        for head in (0, 1)
    )
    device = torch.device("meta")
    assert first.to_tensor(device).is_meta and first.to_tensor(device) is second.to_tensor(device)


def test_pipeline_accepts_hub_options_and_datasets(loaded_model, people_model):
    predictor = pipeline("tail-prediction", people_model, local_files_only=True)
    queries = [{"head": f"p{index}", "relation": "knows"} for index in range(3)]
    key_dataset = KeyDataset(Dataset.from_dict({"query": queries}), "query")
    for dataset in (key_dataset, torch.utils.data.Subset(queries, range(3)), iter(queries)):
        assert predictor(dataset) == predictor(queries)
