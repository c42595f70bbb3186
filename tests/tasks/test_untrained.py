"""Tests for passing graph data as the model, which uses only the pretrained reranker."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import graphs
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer, pipeline, set_seed

import cabkgc_hf
from cabkgc_hf import CabKgcError, TailPredictionPipeline
from cabkgc_hf.checkpoint import pretrained_weights
from cabkgc_hf.data.files import read_triples

NO_NAMES = {"name_encoder": None}
QUERY = ("p20", "speaks")  # the answer is in the test split


@pytest.fixture(scope="module")
def untrained_model(people_folder):
    return cabkgc_hf.load(people_folder, **NO_NAMES)


def to_triples(rows):
    return [(row["head"], row["relation"], row["tail"]) for row in rows]


def test_untrained_model_predicts_and_explains_synthetic_rule(untrained_model):
    assert untrained_model.evaluate()["tail"]["mrr"] > 0.95
    top_answer = untrained_model.predict(QUERY, include_known=True, explain=True)["answers"][0]
    assert top_answer["known"] and top_answer["probability"] > 0.5
    assert top_answer["reasons"][0]["facts"][0][:2] == ["p20", "born_in"]
    relation_result = untrained_model.predict(
        ("p20", "?", top_answer["entity"]), include_known=True
    )
    assert relation_result["answers"][0]["entity"] == "speaks"


def test_answer_filter_preserves_probabilities_and_all_entities_are_ranked(untrained_model):
    filtered_answers = untrained_model.predict(
        ("p3", "knows"), candidates=["spain", "p7", "town 2"]
    )["answers"]
    assert len(filtered_answers) == 3 and filtered_answers[0]["entity"] == "p7"
    for answer in filtered_answers:
        score_result = untrained_model.score(("p3", "knows", answer["entity"]))
        assert score_result["probability"] == pytest.approx(answer["probability"], rel=1e-3)
    all_answers = untrained_model.predict(("p3", "knows"), top_k=1000, include_known=True)[
        "answers"
    ]
    assert len(all_answers) == len(untrained_model.graph.entities)


def test_each_command_accepts_data_file_with_reader_options(cabkgc, tmp_path):
    held_out = [triple for triple in graphs.make_people_triples() if triple[1] == "speaks"][:10]
    rows = [(t, h, r) for h, r, t in graphs.make_people_triples() if (h, r, t) not in held_out]
    triples_file = graphs.write_tsv(tmp_path / "facts.tsv", [("To", "Who", "How"), *rows])
    input_arguments = [triples_file, "--no-names", "--columns", "who", "how", "to", "--json"]
    claims_file = graphs.write_tsv(
        tmp_path / "claims.tsv", [("head", "relation", "tail"), held_out[0]]
    )

    status, _, stderr = cabkgc(
        "complete", *input_arguments, "--output", tmp_path / "new.xlsx", "--top", 10
    )
    assert status == 0 and "head '" in stderr
    assert set(to_triples(read_triples(tmp_path / "new.xlsx").to_pylist())) == set(held_out)
    predict_result = json.loads(
        cabkgc("predict", *input_arguments, "--head", "p0", "--relation", "speaks")[1]
    )
    score_result = json.loads(cabkgc("score", *input_arguments, claims_file)[1])
    assert predict_result["answers"][0]["probability"] == pytest.approx(
        score_result["probability"], abs=1e-4
    )
    assert json.loads(cabkgc("evaluate", *input_arguments)[1])["protocol"]["trained_on"] == 0
    status, _, stderr = cabkgc(
        "complete", *input_arguments, "--output", triples_file, "--overwrite"
    )
    assert status == 1 and len(triples_file.read_text().splitlines()) == len(rows) + 1


def test_effort_0_saves_same_model_with_copy_of_pretrained_reranker(
    untrained_model, people_folder, tmp_path, monkeypatch
):
    result = cabkgc_hf.train(people_folder, tmp_path / "model", effort=0, **NO_NAMES)
    assert result["validation"]["tail"]["mrr"] > 0.95
    modified_weights_file = shutil.copy(
        pretrained_weights.PRETRAINED_WEIGHTS_FILE, tmp_path / "later.safetensors"
    )
    save_file(
        {
            name: torch.zeros_like(weight)
            for name, weight in load_file(modified_weights_file).items()
        },
        modified_weights_file,
    )
    monkeypatch.setattr(pretrained_weights, "PRETRAINED_WEIGHTS_FILE", Path(modified_weights_file))
    expected = [
        pytest.approx(answer, abs=1e-4) for answer in untrained_model.predict(QUERY)["answers"]
    ]
    assert pipeline("tail-prediction", str(tmp_path / "model"))(QUERY) == expected


def test_pipeline_class_accepts_graph_data(untrained_model, people_folder):
    expected = untrained_model.predict(QUERY, top_k=2)["answers"]
    assert TailPredictionPipeline(people_folder, top_k=2, **NO_NAMES)(QUERY) == expected
    assert untrained_model.pipeline(top_k=2)(QUERY) == expected


def test_held_out_triples_do_not_affect_weights_or_statistics():
    triples = graphs.make_random_triples(30, 3, 500)
    first_model, second_model = (
        cabkgc_hf.load({"train": triples[150:], "valid": triples[:50], "test": test}, **NO_NAMES)
        for test in (triples[50:100], triples[100:150])
    )
    assert (
        first_model.model.compute_weights_fingerprint()
        == second_model.model.compute_weights_fingerprint()
    )
    np.testing.assert_equal(
        *(model.processor.statistics.to_arrays() for model in (first_model, second_model))
    )
    unsplit_report = cabkgc_hf.evaluate(graphs.make_random_triples(150, 4, 3000), **NO_NAMES)
    assert unsplit_report["both"]["mrr"] == pytest.approx(np.mean(1 / np.arange(1, 151)), abs=0.014)


@pytest.mark.parametrize("is_trained", [False, True])
def test_add_accepts_new_relation(is_trained, untrained_model, people_model, tmp_path):
    birthplaces = [(h, t) for h, r, t in graphs.make_people_triples() if r == "born_in"]
    lives_in_triples = [(person, "lives_in", town) for person, town in birthplaces]
    cabkgc_hf.add(
        people_model if is_trained else untrained_model, lives_in_triples[10:], tmp_path / "more"
    )
    results = cabkgc_hf.predict(
        tmp_path / "more", [triple[:2] for triple in lives_in_triples[:10]], top_k=1
    )
    assert [result["answers"][0]["entity"] for result in results] == [
        town for _, town in birthplaces[:10]
    ]


def test_add_calibrates_new_relation_and_preserves_trained_relations(people_model):
    trained_model = cabkgc_hf.load(people_model)
    lives_in_triples = [
        (person, "lives_in", town)
        for person, r, town in graphs.make_people_triples()
        if r == "born_in"
    ]
    updated_model = trained_model.add(
        [triple for index, triple in enumerate(lives_in_triples) if index % 10]
    )
    assert (
        np.mean([result["probability"] for result in updated_model.score(lives_in_triples[::10])])
        > 0.5
    )
    trained_relation_count = trained_model.graph.num_directed_relations
    platt_parameters = updated_model.model.calibrator.relation_scaling
    old_parameters = trained_model.model.calibrator.relation_scaling
    assert platt_parameters[:trained_relation_count].equal(old_parameters)
    assert not platt_parameters[-1].allclose(old_parameters.mean(0))


def test_replace_transfers_model_to_another_graph(untrained_model):
    triples = [(f"other {h}", r, f"other {t}") for h, r, t in graphs.make_people_triples()]
    held_out = [triple for triple in triples if triple[1] == "speaks"][::10]
    transferred_model = untrained_model.add(
        [triple for triple in triples if triple not in held_out], replace=True
    )
    assert set(to_triples(transferred_model.complete(top=len(held_out))["facts"])) == set(held_out)


@pytest.mark.network
def test_small_calibration_set_does_not_inflate_probabilities():
    countries = "France Spain Italy Peru Chile Japan Kenya Egypt Norway Cuba Mali Iran"
    cities = "Paris Madrid Rome Lima Santiago Tokyo Nairobi Cairo Oslo Havana Bamako Tehran"
    triples = [
        (country, "capital", city)
        for country, city in zip(countries.split(), cities.split(), strict=True)
    ]
    assert cabkgc_hf.complete(triples, top=1)["facts"][0]["probability"] < 0.05


def test_complete_does_not_overwrite_its_input_file(untrained_model, tmp_path):
    untrained_model.complete(file := tmp_path / "list.csv", top=20)
    original_bytes, reversed_columns = file.read_bytes(), ["tail", "relation", "head"]
    with pytest.raises(CabKgcError, match="also the file of facts"):
        cabkgc_hf.complete(file, file, overwrite=True, columns=reversed_columns, **NO_NAMES)
    assert file.read_bytes() == original_bytes


def test_evaluate_excludes_added_test_triples():
    triples = graphs.make_random_triples(150, 4, 2000)
    model = cabkgc_hf.load({"train": triples[300:], "test": triples[:300]}, **NO_NAMES)
    assert model.add(triples[:300]).evaluate()["both"] == pytest.approx(model.evaluate()["both"])


def test_training_can_start_from_untrained_model(untrained_model, tmp_path):
    cabkgc_hf.train(
        [("p0", "knows", "p9")], tmp_path / "model", start_from=untrained_model, epochs=2
    )
    trained_model = cabkgc_hf.load(tmp_path / "model")
    assert trained_model.model.reranker.trained and trained_model.evaluate()["tail"]["mrr"] > 0.95


def test_labeled_negatives_enable_claim_probabilities(people_folder):
    negatives = [(f"p{index}", "speaks", "town 1") for index in range(40, 70)]
    results = cabkgc_hf.score(
        people_folder,
        [graphs.make_people_splits()["test"][0], ("p20", "speaks", "town 5")],
        false_facts=negatives,
        **NO_NAMES,
    )
    assert results[0]["claim_probability"] > 0.8 > 0.2 > results[1]["claim_probability"]


def test_mean_probability_matches_precision():
    data = cabkgc_hf.load_data("countries")
    triples = sorted(
        triple for table in data.splits.values() for triple in to_triples(table.to_pylist())
    )
    held_out = set(triples[::10])
    input_triples = [triple for triple in triples if triple not in held_out]
    rows = cabkgc_hf.complete(input_triples, explain=False, **NO_NAMES)["facts"]
    precision = np.mean([triple in held_out for triple in to_triples(rows)])
    assert precision > 0.15
    assert np.mean([row["probability"] for row in rows]) == pytest.approx(precision, abs=0.15)
    assert rows[0]["probability"] > 0.5


@pytest.mark.parametrize(
    "triples",
    [
        [("a", "r", "b")],
        [("a", "r", "a")],
        [("a", "r", "b"), ("b", "r", "c")],
        [("hub", "has", f"leaf {index}") for index in range(300)],
        graphs.make_random_triples(30, 2, 200),
        graphs.make_random_triples(150, 4, 3000),
    ],
    ids=["one triple", "one self-loop", "two triples", "star", "small random", "random"],
)
def test_graph_without_patterns_has_low_probabilities(triples):
    assert all(row["probability"] < 0.4 for row in cabkgc_hf.complete(triples, **NO_NAMES)["facts"])


def test_training_falls_back_to_pretrained_reranker_when_trained_one_is_worse(
    tmp_path, monkeypatch
):
    set_seed(0)
    monkeypatch.setattr("cabkgc_hf.training.reranker.LINEAR_MIXES", ())  # one of them might gain
    splits = graphs.make_people_splits()
    processor = cabkgc_hf.CabKgcProcessor.from_data(splits, **NO_NAMES)
    model = cabkgc_hf.CabKgcForTailPrediction(processor.default_config(product_width=8))
    stages = cabkgc_hf.training_stages(model, processor, output_dir=tmp_path, num_train_epochs=1)
    for stage in stages:
        if stage["args"].run_name == "last pass":
            model.reranker.mix.data[0] = -1e6  # reverses the pretrained reranker's order
        Trainer(model, **stage).train()
    assert not model.reranker.enabled
    expected = cabkgc_hf.predict(splits, QUERY, **NO_NAMES)["answers"]
    answers = cabkgc_hf.predict((model, processor), QUERY)["answers"]
    assert answers == [pytest.approx(answer, abs=1e-3) for answer in expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["complete", "empty.csv", "--output", "new.csv"], "empty.csv"),
        (["complete", "absent.csv", "--output", "new.csv"], "does not exist"),
        (["evaluate", "countries", "--revision", "next"], "revision"),
        (["evaluate", "MODEL", "--no-names"], "saved model"),
        (["train", "countries", "--effort", "0", "--epochs", "2"], "trains nothing"),
        (["train", "countries", "--effort", "0", "--recipe", "paper"], "no encoder"),
    ],
)
def test_invalid_arguments_exit_with_error(
    arguments, message, cabkgc, people_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("empty.csv").write_text("head,relation,tail\n")
    status, _, stderr = cabkgc(
        *(people_model if argument == "MODEL" else argument for argument in arguments)
    )
    assert status == 1 and message in stderr


def test_training_a_model_without_retriever_raises_error(untrained_model):
    model, processor = deepcopy(untrained_model.model), untrained_model.processor
    batch = cabkgc_hf.CabKgcCollator(processor, model.config)([("p0", "knows", "p1")])
    with pytest.raises(CabKgcError, match="no retriever to train"):
        model.train()(**batch)


def test_pretrained_weights_are_small_and_graph_independent():
    assert pretrained_weights.PRETRAINED_WEIGHTS_FILE.stat().st_size < 2**20
    weights = load_file(pretrained_weights.PRETRAINED_WEIGHTS_FILE)
    assert all(size <= 192 for tensor in weights.values() for size in tensor.shape)
