"""Held-out triples do not leak into contexts, graph statistics or weights."""

import graphs
import numpy as np
import pytest
from safetensors.numpy import load_file

import cabkgc_hf

ENTITY_COUNT = 150
RANDOM_BASELINE_MRR = np.mean(1 / np.arange(1, ENTITY_COUNT + 1))


@pytest.mark.parametrize("user_split", [True, False])
@pytest.mark.slow
def test_random_graph_scores_at_random_baseline(user_split, train_quickly, tmp_path):
    triples = graphs.make_random_triples(ENTITY_COUNT, 4, 3000)
    if user_split:
        splits = {"train": triples[600:], "valid": triples[:300], "test": triples[300:600]}
        data = graphs.write_dataset_directory(tmp_path / "random", splits)
    else:
        data = graphs.write_tsv(tmp_path / "random.tsv", triples)
    model = train_quickly(data, epochs=10, product_width=64)
    for split in ("validation", "test"):
        report = cabkgc_hf.evaluate(model, data, split=split)
        assert report["protocol"]["unseen"] == report["protocol"]["trained_on"] == 0
        # Three standard errors of 600 reciprocal ranks.
        assert report["both"]["mrr"] == pytest.approx(RANDOM_BASELINE_MRR, abs=0.014)


@pytest.mark.slow
def test_symmetric_random_graph_scores_at_random_baseline(train_quickly):
    triples = graphs.make_random_triples(ENTITY_COUNT, 2, 1500)
    report = cabkgc_hf.evaluate(train_quickly(triples + [triple[::-1] for triple in triples]))
    assert report["both"]["mrr"] == pytest.approx(RANDOM_BASELINE_MRR, abs=0.02)


@pytest.mark.slow
def test_added_test_triples_are_excluded_from_further_training(train_quickly, tmp_path):
    triples = graphs.make_random_triples(ENTITY_COUNT, 4, 2000)
    model = train_quickly({"train": triples[300:], "test": triples[:300]}, product_width=64)
    cabkgc_hf.add(model, triples[:300], tmp_path / "more")
    cabkgc_hf.train(triples[:400], tmp_path / "next", start_from=tmp_path / "more", epochs=4)
    cabkgc_hf.train(triples[300:400], tmp_path / "plain", start_from=model, epochs=4)
    report, baseline_report = (cabkgc_hf.evaluate(tmp_path / name) for name in ("next", "plain"))
    assert (report["protocol"]["facts"], report["protocol"]["trained_on"]) == (300, 0)
    assert report["both"] == pytest.approx(baseline_report["both"], rel=1e-3)
    assert len(
        cabkgc_hf.CabKgcProcessor.from_pretrained(tmp_path / "next").snapshot.triples
    ) == len(triples)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_test_triples_do_not_affect_weights_or_statistics(recipe, train_quickly, tiny_encoders):
    triples = graphs.make_random_triples(30, 3, 500)
    settings = {"name_encoder": tiny_encoders["bert"], "evidence": True}
    if recipe == "paper":
        settings |= {"encoder": tiny_encoders["bert"], "max_length": 24}
    first_model, second_model = (
        train_quickly(
            {"train": triples[150:], "validation": triples[:50], "test": test}, **settings
        )
        for test in (triples[50:100], triples[100:150])
    )
    for file in ("model.safetensors", "graph.safetensors"):
        first_tensors, second_tensors = (
            load_file(first_model / file),
            load_file(second_model / file),
        )
        changed_keys = {
            name
            for name in first_tensors
            if not np.array_equal(first_tensors[name], second_tensors[name])
        }
        # The index of all known triples only flags answers as known.
        changed_keys = {name for name in changed_keys if not name.startswith("index.known.")}
        assert changed_keys == (
            {"facts.test", "fingerprint"} if file == "graph.safetensors" else set()
        )


def test_prediction_context_is_all_unsplit_data_or_only_the_train_split():
    triples = graphs.make_people_triples()
    unsplit_processor = cabkgc_hf.CabKgcProcessor.from_data(triples, name_encoder=None)
    split_processor = cabkgc_hf.CabKgcProcessor.from_data(
        graphs.make_people_splits(), name_encoder=None
    )
    assert (
        len(unsplit_processor.snapshot.triples)
        == len(triples)
        > len(unsplit_processor.graph.splits["train"])
    )
    assert len(split_processor.snapshot.triples) == len(graphs.make_people_splits()["train"])


def test_evaluated_triples_of_added_relation_do_not_affect_calibration(train_quickly):
    triples, new_triples = (
        graphs.make_random_triples(40, 2, 400),
        graphs.make_random_triples(40, 1, 500, seed=1),
    )
    new_triples = [(head, "later", tail) for head, _, tail in new_triples]
    trained_model, test_triples = (
        cabkgc_hf.load(train_quickly({"train": triples[40:], "test": triples[:40]})),
        new_triples[:200],
    )
    model_with_test, model_without_test = (
        trained_model.add(added_triples) for added_triples in (new_triples, new_triples[200:])
    )
    assert model_with_test.evaluate(test_triples)["both"] == pytest.approx(
        model_without_test.evaluate(test_triples)["both"]
    )
