import json
import random
from dataclasses import replace

import graphs
import numpy as np
import pytest

import cabkgc_hf
from cabkgc_hf import CabKgcError, predict, score
from cabkgc_hf.inference.loading import load_checkpoint

SPLITS = graphs.make_people_splits()
LANGUAGES = list(graphs.LANGUAGE_BY_COUNTRY.values())


def get_probabilities(results):
    return np.array([result["probability"] for result in results])


def corrupt_tails(triples):
    return [(h, r, LANGUAGES[LANGUAGES.index(t) - 1]) for h, r, t in triples]


def test_all_missing_answers_are_probable_and_complete_queries_have_none(tmp_path):
    rng = random.Random(0)
    items_by_chain = {f"chain {index}": rng.sample(range(150), 12) for index in range(10)}
    triples = [(f"shop {index}", "branch_of", f"chain {index % 10}") for index in range(200)]
    triples += [
        (chain, "stocks", f"item {item_index}")
        for chain, items in items_by_chain.items()
        for item_index in items
    ]
    triples += [
        (f"shop {index}", "sells", f"item {item_index}")
        for index in range(200)
        for item_index in items_by_chain[f"chain {index % 10}"]
    ]
    missing_triples = {
        ("shop 0", "sells", f"item {item_index}") for item_index in items_by_chain["chain 0"][2:]
    }
    data = {"train": [triple for triple in triples if triple not in missing_triples]}
    model = cabkgc_hf.train(data, tmp_path / "model", name_encoder=None, effort=0.5)["output"]
    confident_answers = [
        answer
        for answer in predict(model, ("shop 0", "sells"), top_k=30)["answers"]
        if answer["probability"] > 0.9
    ]
    assert {
        ("shop 0", "sells", answer["entity"]) for answer in confident_answers
    } == missing_triples
    for query in (("shop 1", "sells"), ("shop 1", "branch_of"), ("item 3", "branch_of")):
        assert get_probabilities(predict(model, query)["answers"]).max() < 0.1


def test_random_graph_probabilities_match_held_out_fraction(train_quickly):
    triples = graphs.make_random_triples(60, 2, 2200)
    model = train_quickly({"train": triples}, folds=3)
    absent_triples = sorted(set(graphs.make_random_triples(60, 2, 900, seed=1)) - set(triples))
    expected = 0.1 * len(triples) / (60 * 2 * 60 - 0.9 * len(triples))
    assert get_probabilities(score(model, absent_triples)).mean() == pytest.approx(
        expected, rel=0.5
    )


def test_score_matches_predict_independently_of_batch(people_model):
    answers = predict(people_model, ("p20", "speaks"), include_known=True)["answers"]
    triples = [("p20", "speaks", answer["entity"]) for answer in answers]
    extra_triples = [("p20", "speaks", f"p{index % 120}") for index in range(300)] + SPLITS[
        "train"
    ][:50]
    for results in (
        score(people_model, triples),
        score(people_model, extra_triples + triples)[-10:],
    ):
        for key in ("score", "probability", "known"):
            assert [row[key] for row in results] == pytest.approx(
                [row[key] for row in answers], abs=1e-4
            )


def test_score_command_preserves_row_order(people_model, cabkgc, tmp_path):
    rows = [
        SPLITS["test"][0],
        ("nobody", "speaks", "french"),
        *corrupt_tails(SPLITS["test"][:1]),
        ("p0", "?", "p1"),
    ]
    file = graphs.write_tsv(tmp_path / "triples.tsv", rows)
    status, stdout, stderr = cabkgc("score", people_model, file, "--json")
    positive_result, unknown_result, negative_result, partial_result = map(
        json.loads, stdout.splitlines()
    )
    assert status == 1 and "triple 2: Unknown entity 'nobody'" in stderr
    assert positive_result["probability"] > 0.5 > 0.1 > negative_result["probability"]
    assert (positive_result["known"], negative_result["known"], negative_result["tail"]) == (
        True,
        False,
        rows[2][2],
    )
    assert "error" in unknown_result and "all three" in partial_result["error"]
    assert "such a path held in" in cabkgc("score", people_model, file, "--explain")[1]


def test_labeled_negatives_add_claim_probabilities_without_changing_scores(train_quickly, tmp_path):
    baseline_model = train_quickly(SPLITS)
    negatives = corrupt_tails(SPLITS["validation"])
    trained_model = train_quickly(SPLITS, false_facts=negatives)
    updated_model = cabkgc_hf.add(
        baseline_model, SPLITS["train"][:1], tmp_path / "added", false_facts=negatives
    )["output"]
    triples = SPLITS["test"] + corrupt_tails(SPLITS["test"])
    labels = np.arange(len(triples)) < len(SPLITS["test"])
    baseline_results, *results_per_model = (
        score(model, triples) for model in (baseline_model, trained_model, updated_model)
    )
    for results in results_per_model:
        assert [result["score"] for result in results] == pytest.approx(
            [result["score"] for result in baseline_results], abs=1e-3
        )
        claim_probabilities = np.array([result["claim_probability"] for result in results])
        assert (
            np.square(claim_probabilities - labels).sum()
            < np.square(get_probabilities(baseline_results) - labels).sum()
        )
    assert "claim_probability" not in baseline_results[0]
    with pytest.raises(CabKgcError, match="false facts use no id"):
        train_quickly(SPLITS, false_facts=[("a", "b", "c")])


def test_type_violating_query_has_low_probability_without_graph_features(train_quickly):
    model = train_quickly(SPLITS, evidence=False, epochs=30)
    valid_results = score(model, SPLITS["test"])
    invalid_results = score(model, [(f"town {index}", "speaks", "french") for index in range(12)])
    assert (
        np.median(get_probabilities(valid_results))
        > 0.2
        > 0.05
        > np.median(get_probabilities(invalid_results))
    )


@pytest.mark.parametrize("negative_sampling", ["top prediction", "top predictions", "random"])
def test_triple_classification_is_robust_to_negative_sampling(
    negative_sampling, people_model, tmp_path
):
    # The test triples are removed from the graph, so they become the top predictions.
    checkpoint = load_checkpoint(people_model)
    graph = checkpoint.graph
    graph = replace(graph, splits=graph.splits | {"test": graph.splits["test"][:0]})
    original_model = checkpoint.adapt_to_graph(graph, {})
    predictions = cabkgc_hf.complete(original_model, relations="speaks", top=10, explain=False)[
        "facts"
    ]
    predictions = [(row["head"], row["relation"], row["tail"]) for row in predictions]
    rejected = {
        "top prediction": predictions[:1],
        "top predictions": predictions,
        "random": [(f"p{index}", "speaks", f"p{index + 7}") for index in range(50)],
    }[negative_sampling]
    updated_model = cabkgc_hf.add(original_model, None, tmp_path / "next", false_facts=rejected)[
        "output"
    ]
    positives = [triple for triple in SPLITS["test"] if triple not in rejected]
    type_violations = [(language, "located_in", "p3") for language in LANGUAGES]

    def get_claim_probabilities(triples):
        return [result["claim_probability"] for result in score(updated_model, triples)]

    assert (
        np.median(get_claim_probabilities(positives)) > 0.8
        and max(get_claim_probabilities(rejected) + get_claim_probabilities(type_violations)) < 0.2
    )
    assert get_probabilities(score(updated_model, positives)) == pytest.approx(
        get_probabilities(score(original_model, positives)), abs=1e-4
    )


def test_saturated_query_has_low_probabilities(train_quickly):
    star_triples = [("hub", "has", f"leaf {index}") for index in range(300)]
    model = train_quickly([*star_triples, ("moon", "circles", "earth")], folds=4)
    assert get_probabilities(cabkgc_hf.complete(model, explain=False)["facts"]).max() < 0.5


@pytest.mark.parametrize("step", [1, -1], ids=["tail query", "head query"])
def test_saturated_query_is_clamped_in_either_direction(step):
    star_triples = [("hub", "has", f"leaf {index}")[::step] for index in range(300)]
    model = cabkgc_hf.load([*star_triples, ("moon", "circles", "earth")], name_encoder=None)
    answers = model.predict(("hub", "has", "?")[::step])["answers"]
    results = model.score([("hub", "has", answer["entity"])[::step] for answer in answers])
    assert get_probabilities(answers).max() == pytest.approx(0.269, abs=1e-3)
    assert get_probabilities(results) == pytest.approx(get_probabilities(answers), rel=2e-3)


@pytest.mark.slow
def test_self_loop_is_probable_only_if_relation_has_self_loops(train_quickly):
    star_model = train_quickly([("hub", "has", f"leaf {index}") for index in range(100)])
    rows = cabkgc_hf.complete(star_model, explain=False)["facts"]
    assert get_probabilities(rows).max() < 0.5 and all(row["head"] != row["tail"] for row in rows)
    (only_answer,) = predict(star_model, ("hub", "has"))["answers"]
    assert (
        only_answer["probability"] == score(star_model, ("hub", "has", "hub"))["probability"] < 0.02
    )

    people = [f"p{index}" for index in range(120)]
    self_loops = [(person, "same_as", person) for person in people]
    model = train_quickly(
        {"train": graphs.make_people_triples() + self_loops[1:]}, folds=3, epochs=8
    )
    (top_row,) = cabkgc_hf.complete(model, relations="same_as", top=1)["facts"]
    assert (top_row["head"], top_row["tail"]) == ("p0", "p0")


@pytest.mark.parametrize(
    "triples",
    [
        [("a", "r", "b")],
        [("a", "r", "b"), ("b", "r", "c"), ("c", "s", "a")],
        graphs.make_random_triples(100, 3, 300),
    ],
    ids=["one triple", "three triples", "random"],
)
def test_probabilities_are_low_without_calibration_positives(triples, train_quickly):
    rows = cabkgc_hf.complete(train_quickly(triples), explain=False)["facts"]
    assert get_probabilities(rows).max() < 0.5


@pytest.mark.slow
def test_labeled_negatives_keep_scores_and_rejections_get_zero_probability(train_quickly):
    triples = graphs.make_people_triples(500)
    speaks_triples = [triple for triple in triples if triple[1] == "speaks"]
    validation, rejected_triple = speaks_triples[:250], speaks_triples[250]
    train = [triple for triple in triples if triple not in speaks_triples[:251]]
    negatives = corrupt_tails(validation)
    model = train_quickly(
        {"train": train, "validation": validation},
        false_facts=[*negatives, rejected_triple],
        folds=3,
    )
    *claim_probabilities, rejected_probability = (
        result["claim_probability"] for result in score(model, [*negatives, rejected_triple])
    )
    assert (
        rejected_probability == 0 < min(claim_probabilities)
        and np.median(claim_probabilities) < 0.2
    )
