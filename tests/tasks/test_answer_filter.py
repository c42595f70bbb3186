"""Tests for the `types`, `candidates` and `target_relation` options."""

import json

import graphs
import pytest
from transformers import pipeline

import cabkgc_hf
from cabkgc_hf import CabKgcError, complete, evaluate, predict, score

SPLITS = graphs.make_people_splits()
TOWNS = [f"town {index}" for index in range(12)]
TYPES = dict.fromkeys(TOWNS, "Town") | dict.fromkeys(
    graphs.LANGUAGE_BY_COUNTRY.values(), "Language"
)


@pytest.fixture(scope="module")
def typed_model(tmp_path_factory):
    """Train a model with entity types whose candidate set omits most allowed entities."""
    directory = graphs.write_dataset_directory(tmp_path_factory.mktemp("typed") / "people", SPLITS)
    graphs.write_tsv(directory / "entity_types.tsv", TYPES.items())
    settings = {"name_encoder": None, "shortlist": 12, "folds": 2, "epochs": 6}
    return cabkgc_hf.train(directory, directory.parent / "model", **settings)["output"]


def test_answer_filter_preserves_scores_of_allowed_entities(typed_model, cabkgc, tmp_path):
    file = graphs.write_tsv(tmp_path / "towns.txt", [(town,) for town in TOWNS])
    query = "--head", "p0", "--relation", "knows", "--top-k", 50, "--json"
    expected = score(typed_model, [("p0", "knows", town) for town in TOWNS])
    for answers in (
        json.loads(cabkgc("predict", typed_model, *query, "--candidates", file)[1])["answers"],
        json.loads(cabkgc("predict", typed_model, *query, "--type", "town")[1])["answers"],
        pipeline("tail-prediction", model=typed_model)(("p0", "knows"), candidates=TOWNS, top_k=50),
    ):
        assert len(answers) == len(TOWNS)
        for key, compared_answers in (("score", answers[:10]), ("probability", answers)):
            expected_by_entity = {row["tail"]: row[key] for row in expected}
            assert [row[key] for row in compared_answers] == pytest.approx(
                [expected_by_entity[row["entity"]] for row in compared_answers], abs=1e-4
            )


def test_match_types_depends_on_relation_and_direction(typed_model):
    def predict_entities(query):
        result = predict(typed_model, query, match_types=True, top_k=999, include_known=True)
        return {answer["entity"] for answer in result["answers"]}

    assert (
        predict_entities(("p0", "born_in"))
        == predict_entities(("?", "located_in", "spain"))
        == set(TOWNS)
    )
    assert predict_entities(("p0", "knows")).isdisjoint(TYPES) and "p9" in predict_entities(
        ("p0", "knows")
    )


def test_evaluate_records_answer_filter_in_protocol(typed_model):
    report = evaluate(typed_model, types="Language")
    assert report["protocol"]["restriction"] == {
        "types": ["Language"],
        "match_types": False,
        "candidates": 4,
    }
    assert report["head"] is report["both"] is None
    assert report["protocol"]["queries_left_out"] == report["tail"]["count"] == len(SPLITS["test"])
    assert report["tail"]["hits@10"] == report["baseline"]["tail"]["hits@10"] == 1
    mismatched_type_report = evaluate(typed_model, [("p0", "speaks", "town 1")], match_types=True)
    assert (
        mismatched_type_report["tail"]["mr"] > 4
        and mismatched_type_report["protocol"]["queries_left_out"] == 0
    )
    assert evaluate(typed_model)["protocol"]["restriction"] is None


def test_complete_respects_answer_filter(typed_model):
    rows = complete(typed_model, relations="knows", types="Town", explain=False, top=40)["facts"]
    assert len({(row["head"], row["tail"]) for row in rows}) == 40
    assert {row["tail"] for row in rows} <= set(TOWNS)


def test_invalid_answer_filters_raise_actionable_errors(typed_model, people_model):
    for model, options, message in (
        (people_model, {"types": "Town"}, "entity_types.tsv"),
        (typed_model, {"types": "Twon"}, "'Town'"),
        (typed_model, {"candidates": ["twon 1"]}, "'town 1'"),
        (typed_model, {"candidates": ["french"], "types": "Town"}, "leave no entity"),
    ):
        with pytest.raises(CabKgcError, match=message):
            predict(model, ("p0", "knows"), **options)


@pytest.mark.parametrize("as_directory", [False, True])
def test_only_target_relation_is_held_out_and_evaluated(as_directory, train_quickly, tmp_path):
    target_triples = [(f"gadget {index}", "made_by", f"p{index % 5}") for index in range(60)]
    data = graphs.write_tsv(tmp_path / "train.tsv", graphs.make_people_triples() + target_triples)
    if as_directory:
        data = graphs.write_dataset_directory(
            tmp_path / "folder", {"train": graphs.make_people_triples() + target_triples}
        )
    model = train_quickly(data, target_relation="MADE_BY")
    for report in (evaluate(model, per_relation=True), evaluate(model, data, per_relation=True)):
        assert list(report["relations"]) == report["protocol"]["relations"] == ["made_by"]
        assert 0 < report["protocol"]["facts"] < 15 and report["protocol"]["trained_on"] == 0
    assert evaluate(model, split="train", relations="speaks")["protocol"]["facts"] == 120
    assert {row["relation"] for row in complete(model, top=20)["facts"]} == {"made_by"}
    with pytest.raises(CabKgcError, match="Did you mean 'made_by'"):
        train_quickly(data, target_relation="made-by")
