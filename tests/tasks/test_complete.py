import json
from collections import Counter

import graphs
import pandas as pd
import pytest

import cabkgc_hf
from cabkgc_hf import CabKgcError, add, complete, score

SPLITS = graphs.make_people_splits()
MISSING_TRIPLES = set(SPLITS["validation"] + SPLITS["test"])


@pytest.fixture(scope="module")
def model(people_model, tmp_path_factory):
    """Return the people model with its held-out triples removed from the graph."""
    output = tmp_path_factory.mktemp("complete") / "model"
    return add(people_model, SPLITS["train"], output, replace=True)["output"]


def to_triples(rows):
    return [(row["head"], row["relation"], row["tail"]) for row in rows]


def test_missing_triples_rank_first_and_match_score_probabilities(model):
    result = complete(model, top=60)
    triples, probabilities = (
        to_triples(result["facts"]),
        [row["probability"] for row in result["facts"]],
    )
    assert set(triples[: len(MISSING_TRIPLES)]) == MISSING_TRIPLES
    assert len(set(triples)) == 60 and set(triples).isdisjoint(SPLITS["train"])
    assert probabilities == sorted(probabilities, reverse=True)
    score_results = score(model, triples, explain=True)
    assert probabilities == pytest.approx([row["probability"] for row in score_results], abs=1e-4)
    assert result["facts"][0]["reasons"][0]["text"] == score_results[0]["reasons"][0]["text"]


def test_max_queries_prioritizes_queries_with_missing_answers(model):
    result = complete(model, top=len(MISSING_TRIPLES), max_queries=80, explain=False)
    assert (
        result["asked"] == 80 < result["pairs"]
        and set(to_triples(result["facts"])) == MISSING_TRIPLES
    )


def test_known_triples_and_labeled_negatives_are_excluded(people_model, model, tmp_path):
    assert set(to_triples(complete(people_model)["facts"])).isdisjoint(graphs.make_people_triples())
    rejected = SPLITS["test"][:5]
    add(model, SPLITS["train"][:1], tmp_path / "reviewed", false_facts=rejected)
    assert set(
        to_triples(complete(tmp_path / "reviewed", top=50)["facts"])
    ) & MISSING_TRIPLES == MISSING_TRIPLES - set(rejected)


def test_entities_filter_matches_head_or_tail(model):
    rows = complete(model, entities=["French", "p1"], min_probability=0.3)["facts"]
    assert set(to_triples(rows)) == {
        triple for triple in MISSING_TRIPLES if {"french", "p1"} & set(triple)
    }
    assert {row["tail_name"] for row in rows} >= {"French"}


def test_command_writes_output_and_requires_overwrite_to_replace_it(model, cabkgc, tmp_path):
    command = (
        "complete",
        model,
        "--output",
        tmp_path / "out.csv",
        "--relation",
        "speaks",
        "--top",
        5,
    )
    result = json.loads(cabkgc(*command, "--json")[1])
    table = pd.read_csv(tmp_path / "out.csv")
    assert result["written"] == len(table) == 5 and 0 < result["asked"] <= result["pairs"]
    assert (
        set(to_triples(table.to_dict("records"))) <= MISSING_TRIPLES
        and table["reasons"].str.contains("held").all()
    )
    status, _, stderr = cabkgc(*command)
    assert status == 1 and "--overwrite" in stderr
    assert "Wrote 5 facts" in cabkgc(*command, "--overwrite")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "at least 1"),
        ({"min_probability": 90}, "between 0 and 1"),
        ({"relations": "speeks"}, "'speaks'"),
        ({"entities": []}, "empty"),
    ],
)
def test_invalid_options_raise_errors(model, options, message):
    with pytest.raises(CabKgcError, match=message):
        complete(model, **options)


@pytest.mark.slow
def test_output_never_overwrites_an_input_file(model, train_quickly, tmp_path):
    list_file, options = tmp_path / "list.csv", {"top": 40, "explain": False, "overwrite": True}
    complete(model, list_file, **options)
    original_bytes = list_file.read_bytes()
    for input_model, extra_options in [
        (model, {"candidates": list_file}),
        (add(model, list_file, tmp_path / "accepted", accept_all=True)["output"], {}),
        (add(model, None, tmp_path / "rejected", false_facts=list_file)["output"], {}),
        (train_quickly(list_file), {}),
    ]:
        with pytest.raises(CabKgcError, match="even --overwrite"):
            complete(input_model, list_file, **options, **extra_options)
    assert list_file.read_bytes() == original_bytes
    unrelated_model = add(model, SPLITS["test"][:3], tmp_path / "some")["output"]
    assert complete(unrelated_model, list_file, **options)["written"] == 40


def test_reviewed_list_can_be_added_and_is_never_overwritten(model, tmp_path):
    list_file = tmp_path / "list.xlsx"
    complete(model, list_file, top=5, explain=False)
    table = pd.read_excel(list_file).assign(verdict=["accept", "reject", None, None, None])
    table.to_excel(list_file, index=False)
    with pytest.raises(CabKgcError, match="holds verdicts"):
        complete(model, list_file, overwrite=True)
    reviewed_model = add(model, list_file, tmp_path / "reviewed")["output"]
    results = score(reviewed_model, to_triples(table.to_dict("records")))
    assert [result["known"] for result in results] == [True, False, False, False, False]
    assert [result["known_false"] for result in results] == [False, True, False, False, False]


def test_per_entity_limits_triples_per_entity():
    loaded_model = cabkgc_hf.load(
        graphs.make_pharmacy_triples(), name_encoder=None, target_relation="treats"
    )
    unlimited, limited = (
        to_triples(loaded_model.complete(top=150, per_entity=limit, explain=False)["facts"])
        for limit in (None, 2)
    )
    max_counts = [
        max(Counter(entity for triple in triples for entity in triple[::2]).values())
        for triples in (unlimited, limited)
    ]
    assert (
        max_counts[0] > 3
        and max_counts[1] == 2
        and len(limited) == 150
        and limited[0] == unlimited[0]
    )


def test_list_has_no_entity_of_a_type_that_its_relation_never_has():
    tracks = [f"Track:{index}" for index in range(40)]
    triples = [(track, "genre", f"Genre:{index % 3}") for index, track in enumerate(tracks)]
    triples += [(track, "by", f"Artist:{index % 9}") for index, track in enumerate(tracks[2:])]
    triples += [("untyped", "likes", "Artist:0")]
    types = {key: key.partition(":")[0] for triple in triples[:-1] for key in triple[::2]}
    data = {"train": triples}
    loaded_model = cabkgc_hf.load(data, entity_types=types, name_encoder=None)

    def list_type_pairs(**options):
        rows = loaded_model.complete(relations="by", top=5000, explain=False, **options)["facts"]
        return {(types.get(head), types.get(tail)) for head, _, tail in to_triples(rows)}

    expected = {("Track", "Artist"), (None, "Artist")}
    assert expected <= list_type_pairs() <= expected | {("Track", None)}
    assert list_type_pairs(entities="Genre:0") == set()
    assert list_type_pairs(types="Genre") == {("Track", "Genre"), (None, "Genre")}
