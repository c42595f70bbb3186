import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import psutil
import pytest
import torch
from transformers import pipeline

from cabkgc_hf import CabKgcError, add, evaluate, load, predict, train
from cabkgc_hf.features.text import knn_edges
from cabkgc_hf.graph import sizing


def test_too_many_relations_error_suggests_columns_option(tmp_path):
    with pytest.raises(CabKgcError, match=r"100,001 relations.*--columns"):
        triples = [("a", f"r{index}", "b") for index in range(100_001)]
        train(triples, tmp_path / "model", columns=[1, 2, 3])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore RLIMIT_AS")
def test_training_fails_early_when_memory_limit_is_too_low(monkeypatch, tmp_path):
    # With CUDA, most of the allocation would be GPU memory, which RLIMIT_AS does not cover.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    original_limits, limit_bytes = (
        resource.getrlimit(resource.RLIMIT_AS),
        psutil.Process().memory_info().vms + 2**31,
    )
    embedding_dim = 2 * (limit_bytes // (16 * 140 * 2) + 10**5)
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, original_limits[1]))
    try:
        with pytest.raises(CabKgcError, match="GiB of memory"):
            train(graphs.make_people_triples(), tmp_path / "model", product_width=embedding_dim)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)
    assert not list(tmp_path.iterdir())


def test_memory_check_accounts_for_local_world_size(monkeypatch, tmp_path):
    total_bytes = psutil.virtual_memory().total + psutil.swap_memory().total
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(total_bytes // 1000))
    with pytest.raises(CabKgcError, match="GiB of memory"):
        train(graphs.make_people_triples(), tmp_path / "model")


def test_pipeline_is_thread_safe(people_model):
    predictor = pipeline("tail-prediction", model=str(people_model))
    queries = [(f"p{index}", relation) for index in range(40) for relation in ("knows", "speaks")]
    with ThreadPoolExecutor(8) as executor:
        concurrent_results = list(
            executor.map(lambda query: predictor(query, explain=True, top_k=2), queries)
        )
    for query, answers in zip(queries, concurrent_results, strict=True):
        sequential_answers = predictor(query, top_k=2)
        assert [answer["score"] for answer in answers] == pytest.approx(
            [answer["score"] for answer in sequential_answers], abs=1e-4
        )


def test_large_graph_defaults_learn_rule_and_accept_new_entities(
    tiny_encoders, tmp_path, monkeypatch
):
    monkeypatch.setattr(sizing, "FULL_SIZE_ENTITIES", 60)
    monkeypatch.setattr(knn_edges, "COSINE_BUDGET", 100)
    result = train(
        graphs.make_people_splits(), tmp_path / "model", name_encoder=tiny_encoders["bert"], folds=2
    )
    assert evaluate(result["output"])["tail"]["mrr"] > 0.9
    add(result["output"], [("Zoe", "born_in", "town 1")], tmp_path / "more")
    assert predict(tmp_path / "more", ("Zoe", "speaks"))["answers"][0]["entity"] == "spanish"


@pytest.fixture
def force_dense_defaults(monkeypatch):
    monkeypatch.setattr(sizing, "LARGE_GRAPH_TRIPLES", 0)
    monkeypatch.setattr(sizing, "DENSE_TRIPLES_PER_ENTITY", 0)


@pytest.mark.parametrize(
    ("settings", "expected_retrievers"),
    [
        ({}, ["product"]),
        ({"reader_width": 8}, ["product", "reader"]),
        ({"parts": ["product", "reader"]}, ["product", "reader"]),
        ({"product_width": 0}, ["reader"]),
        ({"evidence": False}, ["product", "reader"]),
    ],
)
def test_dense_graph_has_context_encoder_only_if_requested_or_required(
    settings, expected_retrievers, force_dense_defaults, train_quickly
):
    loaded_model = load(train_quickly(graphs.make_people_splits(), **settings))
    assert list(loaded_model.model.retriever.parts) == expected_retrievers
    assert (
        sum(loaded_model.model.retriever.candidate_counts)
        <= 0.75 * loaded_model.processor.settings.shortlist
    )


def test_unseen_entity_without_context_encoder_uses_features_then_frequency(
    force_dense_defaults, train_quickly
):
    loaded_model = load(train_quickly(graphs.make_people_triples(300))).add(
        [("Zoe", "born_in", "town 1")]
    )
    assert loaded_model.predict(("Zoe", "speaks"))["answers"][0]["entity"] == "spanish"

    entities, relation_id = (
        loaded_model.graph.entities,
        2 * loaded_model.graph.relations.resolve("knows"),
    )
    candidate_set, _ = loaded_model.scorer(np.array([[entities.resolve("Zoe"), relation_id]]))
    triples = loaded_model.scorer.snapshot.triples
    answer_counts = np.bincount(triples[triples[:, 1] == relation_id, 2], minlength=len(entities))
    assert (
        np.diff(answer_counts[np.argsort(candidate_set.compute_fallback_logits()[0].numpy())]) >= 0
    ).all()

    answers = loaded_model.predict(("Zoe", "knows"), top_k=400, explain=True)["answers"]
    explanation_text = " ".join(
        reason["text"] for answer in answers for reason in answer["reasons"]
    )
    assert (
        "counts of facts alone" in explanation_text and "the encoder alone" not in explanation_text
    )


@pytest.mark.parametrize("evidence", [False, True])
def test_paper_encoder_scores_unseen_entity(evidence, train_quickly, tiny_encoders):
    settings = {"encoder": tiny_encoders["bert"], "max_length": 24, "epochs": 1}
    loaded_model = load(train_quickly(graphs.make_people_splits(), evidence=evidence, **settings))
    loaded_model = loaded_model.add([("Zoe", "born_in", "town 1")])
    query = [loaded_model.processor.encode_query(("Zoe", "speaks"))]
    loaded_model.model.remove_reranker()  # so that the logits are the text encoder's
    expected_logits = (
        loaded_model.model(**loaded_model.processor(("Zoe", "speaks"))).logits.detach().numpy()
    )
    assert loaded_model.scorer(np.array(query)[:, :2])[
        0
    ].compute_fallback_logits().numpy() == pytest.approx(expected_logits, abs=1e-4)
