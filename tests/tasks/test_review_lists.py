"""`add` adds no unaccepted triple from a review list and preserves every verdict."""

import csv
import json

import graphs
import pytest

import cabkgc_hf
from cabkgc_hf import CabKgcError

PEOPLE = graphs.make_people_triples(40)
PARENTS = [(f"p{index}", "parent_of", f"p{index + 20}") for index in range(12)]
CHILDREN = [(tail, "child_of", head) for head, _, tail in PARENTS]
SPOUSES = [(f"p{index}", "spouse", f"p{index ^ 1}") for index in range(12)]
TYPES = [(f"p{index}", "rdf:type", "Person") for index in range(12)]
TRIPLES = PEOPLE + PARENTS + CHILDREN + SPOUSES + TYPES


def make_review(verdict, *triples):
    keys = "head", "relation", "tail", "verdict"
    return [dict(zip(keys, (*triple, verdict), strict=True)) for triple in triples]


def get_known_flags(model, triples):
    return [result["known"] for result in cabkgc_hf.score(model, triples)]


def to_triples(rows):
    return [tuple(row.values()) for row in rows]


@pytest.fixture(scope="module")
def model():
    return cabkgc_hf.load(TRIPLES, name_encoder=None)


@pytest.fixture
def prediction_list(model, tmp_path):
    model.complete(output=tmp_path / "list.csv", top=20, relations="knows", explain=False)
    return tmp_path / "list.csv"


def test_list_without_verdicts_requires_accept_all(model, prediction_list, cabkgc, tmp_path):
    model.save(tmp_path / "model")
    command = "add", tmp_path / "model", prediction_list, "--output", tmp_path / "next"
    status, _, error = cabkgc(*command)
    assert status == 1 and "--accept-all" in error and not (tmp_path / "next").exists()
    status, output, _ = cabkgc(*command, "--accept-all", "--json")
    assert (status, json.loads(output)["facts_added"]) == (0, 20)
    with pytest.raises(CabKgcError, match=r"No row of list\.csv has a verdict"):
        cabkgc_hf.train(prediction_list, tmp_path / "trained", start_from=model)


@pytest.mark.parametrize("accept_all", [False, True])
def test_verdicts_in_unrecognized_column_raise_error(model, prediction_list, accept_all):
    header, *rows = csv.reader(prediction_list.read_text(encoding="utf-8-sig").splitlines())
    with prediction_list.open("w", newline="") as file:
        csv.writer(file).writerows([[*header, "Decision"], *([*row, "reject"] for row in rows)])
    with pytest.raises(CabKgcError, match="Decision"):
        model.add(prediction_list, accept_all=accept_all)


def test_reviewed_list_is_incompatible_with_replace_and_accept_all(model, tmp_path):
    review = make_review("accept", ("p0", "knows", "p9"))
    with pytest.raises(CabKgcError, match="Leave out --replace"):
        model.add(review, replace=True)
    with pytest.raises(CabKgcError, match="Leave out --replace"):
        cabkgc_hf.train(review, tmp_path / "trained", start_from=model, replace=True)
    with pytest.raises(CabKgcError, match="--accept-all is for a list with none"):
        model.add(review, accept_all=True)


def test_rejection_reports_removed_equivalent_triples(model, caplog, tmp_path):
    result = cabkgc_hf.add(model, make_review("reject", PARENTS[0], SPOUSES[0]), tmp_path / "next")
    assert result["facts_removed"] == 4
    assert set(to_triples(result["equivalents_removed"])) == {CHILDREN[0], SPOUSES[1]}
    assert repr(CHILDREN[0]) in caplog.text and repr(SPOUSES[1]) in caplog.text


def test_accepting_triple_adds_equivalent_triples(model, tmp_path):
    review = make_review("accept", ("p30", "spouse", "p31"), ("p32", "parent_of", "p33"))
    result = cabkgc_hf.add(model, review, tmp_path / "next")
    expected = [("p31", "spouse", "p30"), ("p33", "child_of", "p32")]
    assert (result["facts_added"], sorted(to_triples(result["equivalents_added"]))) == (4, expected)
    assert get_known_flags(tmp_path / "next", expected) == [True, True]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("data", [TRIPLES, {"train": TRIPLES}], ids=["unsplit", "split"])
def test_rejection_persists_until_triple_is_accepted(model, data, replace, tmp_path):
    rejected = [PEOPLE[20], PARENTS[0], TYPES[0]]
    model.reject(rejected).save(tmp_path / "reviewed")
    result = cabkgc_hf.add(tmp_path / "reviewed", data, tmp_path / "next", replace=replace)
    assert result["facts_added"] == 0
    assert set(to_triples(result["still_rejected"])) == {*rejected, CHILDREN[0]}
    updated = cabkgc_hf.load(tmp_path / "next")
    assert all(row["known_false"] and not row["known"] for row in updated.score(rejected))
    assert updated.graph.entities.get_index("p0") not in updated.graph.types["Person"]
    restored = updated.add(make_review("accept", CHILDREN[0]))
    assert get_known_flags(restored, [*rejected, CHILDREN[0]]) == [False, True, False, True]


def test_rejection_persists_through_further_training(model, caplog, tmp_path):
    cabkgc_hf.train(TRIPLES, tmp_path / "next", start_from=model.reject([PEOPLE[20]]), epochs=1)
    assert get_known_flags(tmp_path / "next", [PEOPLE[20]]) == [False]
    assert repr(PEOPLE[20]) in caplog.text


def test_rejection_persists_while_entity_is_absent(model, tmp_path):
    snapshot = [triple for triple in TRIPLES if "p0" not in triple]
    cabkgc_hf.add(model.reject([PARENTS[0]]), snapshot, tmp_path / "without", replace=True)
    result = cabkgc_hf.add(tmp_path / "without", TRIPLES, tmp_path / "next")
    assert set(to_triples(result["still_rejected"])) == {PARENTS[0], CHILDREN[0]}
    assert cabkgc_hf.score(tmp_path / "next", PARENTS[0])["known_false"]


def test_rejection_applies_to_inverse_relation_added_later():
    model = cabkgc_hf.load(PEOPLE + PARENTS, name_encoder=None).reject([PARENTS[0]])
    assert get_known_flags(model.add(CHILDREN), CHILDREN[:2]) == [False, True]


@pytest.mark.parametrize(
    ("columns", "verdicts"),
    [
        ({"probability": 0.5, "mine": None}, ("yes", "no")),
        ({"Decision": None}, ("1", "0")),
        ({"mine": None}, ("keep", "drop")),
    ],
)
def test_verdicts_in_list_with_removed_columns_raise_error(model, columns, verdicts):
    *_, verdict_column = columns
    rows = [
        {"head": "p0", "relation": "knows", "tail": tail} | columns | {verdict_column: verdict}
        for tail, verdict in zip(("p8", "p9"), verdicts, strict=True)
    ]
    with pytest.raises(CabKgcError, match=verdict_column):
        model.add(rows)
