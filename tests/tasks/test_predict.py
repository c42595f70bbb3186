import random

import graphs
import pandas as pd
import pytest
from datasets import Dataset
from transformers import pipeline

from cabkgc_hf import CabKgcError, predict

HELD_OUT_TRIPLE = graphs.make_people_splits()["test"][0]


@pytest.fixture(scope="module")
def predictor(people_model):
    return pipeline("tail-prediction", model=str(people_model))


def get_scores_by_entity(answers):
    return {answer["entity"]: answer["score"] for answer in answers}


def test_known_triples_are_excluded_or_flagged(predictor):
    for person, relation, answer in (HELD_OUT_TRIPLE, graphs.make_people_triples()[-2]):
        query = {"head": person, "relation": relation}
        answers = predictor(query, top_k=5)
        assert len(answers) == 5 and answer not in get_scores_by_entity(answers)
        assert not any(row["known"] for row in answers)
        assert list(get_scores_by_entity(answers).values()) == sorted(
            get_scores_by_entity(answers).values(), reverse=True
        )
        top_answer, *other_answers = predictor(query, top_k=6, include_known=True)
        assert (top_answer["entity"], top_answer["known"]) == (answer, True)
        assert top_answer["probability"] > 0.5
        assert get_scores_by_entity(other_answers) == pytest.approx(
            get_scores_by_entity(answers), abs=1e-4
        )


def test_pipeline_supports_head_queries_and_entity_names(predictor):
    speakers = {h for h, r, t in graphs.make_people_triples() if (r, t) == ("speaks", "french")}
    answers = predictor({"relation": "speaks", "tail": "French"}, include_known=True)
    assert len(get_scores_by_entity(answers).keys() & speakers) >= 9
    assert predictor(("anna nowak", "knows")) == predictor({"head": "p0", "relation": "knows"})
    all_answers = predictor(("p5", "knows"), top_k=1000, include_known=True)
    assert {answer["entity"]: answer["name"] for answer in all_answers}["p0"] == "Anna Nowak"
    assert all(0 <= answer["probability"] <= 1 for answer in all_answers)


def test_scores_are_independent_of_batch_and_query_order(predictor, people_model, tmp_path):
    queries = [(f"p{index}", r, "?") for index in range(40) for r in ("knows", "speaks")]
    queries += [("?", "born_in", "town 3"), ("p1", "knows", "?")]
    random.Random(0).shuffle(queries)
    results = predict(people_model, graphs.write_tsv(tmp_path / "queries.tsv", queries))
    for query, result in zip(queries, results, strict=True):
        assert (result["head"] or "?", result["relation"], result["tail"] or "?") == query
        assert get_scores_by_entity(result["answers"]) == pytest.approx(
            get_scores_by_entity(predictor(query)), abs=1e-4
        )


def test_pipeline_accepts_list_dataset_dataframe_and_iterator(predictor):
    rows = [{"head": f"p{index}", "relation": "speaks"} for index in range(3)]
    expected = predictor(rows, top_k=2)
    assert [len(answers) for answers in expected] == [2, 2, 2]
    for queries in (Dataset.from_list(rows), pd.DataFrame(rows), iter(rows)):
        assert predictor(queries, top_k=2) == expected
    assert predictor([]) == []


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (("Ana Nowak", "knows"), r"Unknown entity 'Ana Nowak'.*'Anna Nowak' \(p0\)"),
        (("p0", "speeks"), "Unknown relation 'speeks'.*'speaks'"),
        (("Jo Smith", "knows"), "'p1', 'p2'"),
        ({"head": "p0"}, "needs exactly two"),
        (("p0", "knows", "p1"), "needs exactly two"),
        ("p0", "is not a query"),
    ],
)
def test_invalid_query_raises_actionable_error(predictor, query, message):
    with pytest.raises(CabKgcError, match=message):
        predictor(query)


def test_numeric_and_null_like_ids_remain_strings(train_quickly, tmp_path):
    ids = ["nan", "NA", "null", "None", "007", "7", "1e3", "1000"]
    model = train_quickly(
        graphs.write_tsv(tmp_path / "ids.tsv", [(entity_id, "is", "x") for entity_id in ids])
    )
    result = predict(model, ("?", "is", "x"), include_known=True)
    assert sorted(row["entity"] for row in result["answers"] if row["known"]) == sorted(ids)
    assert [row["head"] for row in predict(model, [(entity_id, "is") for entity_id in ids])] == ids


@pytest.mark.parametrize(
    "triples",
    [
        [("a", "r", "a")],
        [("a", "r", "b")],
        [(h, "r", t) for h in "abc" for t in "abc"],
    ],
)
def test_minimal_graphs_train_and_predict(triples, train_quickly, tiny_encoders):
    model = train_quickly({"train": triples}, name_encoder=tiny_encoders["bert"])
    answers = predict(model, ("a", "r"), include_known=True)["answers"]
    assert {answer["entity"] for answer in answers if answer["known"]} == {t for *_, t in triples}
    assert all(0 <= answer["probability"] <= 1 for answer in answers)
    assert not any(answer["known"] for answer in predict(model, ("a", "r"))["answers"])


def test_one_end_probabilities_are_monotonic_in_score(predictor):
    for query in (("?", "speaks", "french"), ("p3", "knows"), ("?", "located_in", "spain")):
        probabilities = [
            answer["probability"] for answer in predictor(query, top_k=200, one_end=True)
        ]
        assert probabilities == sorted(probabilities, reverse=True)


def test_integer_ids_with_nulls_parse_and_malformed_query_fails_alone(train_quickly):
    model = train_quickly({"train": [(7, "r", 8), (8, "r", 9)]})
    table = pd.DataFrame({"head": [7, None], "relation": "r", "tail": [None, 9]})
    for queries in (table, table.convert_dtypes()):
        assert [(result["head"], result["tail"]) for result in predict(model, queries)] == [
            ("7", None),
            (None, "9"),
        ]
    assert ["error" in result for result in predict(model, [(7, "r"), (7,), (8, "r")])] == [
        False,
        True,
        False,
    ]
