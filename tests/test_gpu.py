"""Training and inference on CUDA. Skipped on a machine without it."""

from pathlib import Path

import device_checks
import graphs
import pytest
import torch
from transformers import pipeline

import cabkgc_hf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CUDA = torch.device("cuda")
SPLITS = graphs.make_people_splits()
QUERIES = [triple[:2] for triple in SPLITS["test"]]


@pytest.fixture(scope="module", params=["untrained", "default", "bi-encoder", "paper"])
def model_directory(request, tiny_encoders, tmp_path_factory):
    encoder = tiny_encoders["bert"]
    settings = {
        "untrained": {"effort": 0, "name_encoder": encoder},
        "default": {"name_encoder": encoder},
        "bi-encoder": {"name_encoder": encoder, "matcher_width": 32},
        "paper": {"encoder": encoder, "max_length": 24, "epochs": 2},
    }
    output = tmp_path_factory.mktemp("cuda") / "model"
    return cabkgc_hf.train(SPLITS, output, **settings[request.param])["output"]


def test_top_k_and_ranks_match_cpu():
    device_checks.check_top_k_and_ranks(CUDA)


def test_model_trained_on_cuda_matches_cpu(model_directory):
    assert cabkgc_hf.load(model_directory).model.device.type == "cuda"
    # Of the 20 test triples, one may swap its rank with a near tie.
    device_checks.check_inference(model_directory, CUDA, mrr_tolerance=0.03)


@pytest.mark.parametrize("name", ["names", "paper", "reviewed", "untrained"])
def test_frozen_checkpoint_matches_cpu(name):
    directory = Path(__file__).parent / "checkpoints" / f"format-2-{name}"
    device_checks.check_inference(directory, CUDA, mrr_tolerance=0.03)


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=str)
def test_one_trainer_run_matches_cpu(precision, tiny_encoders, tmp_path):
    trained = device_checks.train_with_trainer(CUDA, tmp_path, tiny_encoders["bert"], **precision)
    cabkgc_hf.load(trained).save(tmp_path / "model")
    device_checks.check_inference(tmp_path / "model", CUDA, mrr_tolerance=0.03)


def test_audit_works_on_cuda(model_directory):
    assert len(cabkgc_hf.audit(model_directory, top=3)["facts"]) == 3


def test_the_pipeline_and_an_added_entity_work_on_cuda(model_directory):
    predict = pipeline("tail-prediction", model=model_directory)
    assert predict.model.device.type == "cuda"
    model = cabkgc_hf.load(model_directory)
    expected = [row["answers"][0]["entity"] for row in model.predict(QUERIES, top_k=1)]
    assert [answers[0]["entity"] for answers in predict(QUERIES, top_k=1)] == expected
    updated = model.add([("Zoe", "born_in", "town 1")])
    assert len(updated.predict(("Zoe", "speaks"), top_k=3)["answers"]) == 3


def test_inference_leaves_the_cuda_generator_unchanged(model_directory):
    state = torch.cuda.get_rng_state()
    cabkgc_hf.load(model_directory).embeddings()
    assert torch.cuda.get_rng_state().equal(state)
