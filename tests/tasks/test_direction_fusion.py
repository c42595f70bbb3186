"""A triple has the same probability in both query directions and through every API."""

import json
from pathlib import Path

import graphs
import numpy as np
import pytest
import torch

import cabkgc_hf
from cabkgc_hf.checkpoint.pretrained_weights import load_pretrained_state
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.direction_fusion import (
    DIRECTION_FEATURES,
    DirectionFusion,
    compute_max_log_odds,
)

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "checkpoints" / "format-1"


def make_clustered_splits():
    """Build splits whose held-out triples have widely varying ranks.

    One query has more known answers than top-k rescoring covers.
    """
    pairs = np.random.default_rng(0).integers([90, 2, 8], size=(700, 3)).tolist()
    triples = [(f"e{h}", f"r{r}", f"e{(h // 10 * 10 + 30 * r + t) % 90}") for h, r, t in pairs]
    triples += graphs.make_random_triples(150, 2, 100) + [
        ("e0", "r0", f"e{index}") for index in range(0, 90, 2)
    ]
    triples = [
        tuple(triple)
        for triple in np.random.default_rng(0).permutation(sorted({*triples})).tolist()
    ]
    return {"train": triples[120:], "validation": triples[60:120], "test": triples[:60]}


SPLITS = make_clustered_splits()


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    settings = {"name_encoder": None, "epochs": 3, "folds": 1, "product_width": 16, "shortlist": 40}
    directory = tmp_path_factory.mktemp("ends") / "model"
    return cabkgc_hf.load(cabkgc_hf.train(SPLITS, directory, **settings)["output"])


@pytest.fixture(params=["trained", "no training", "format 1"])
def model(request):
    if request.param == "trained":
        return request.getfixturevalue("trained_model")
    if request.param == "format 1":
        return cabkgc_hf.load(FORMAT_1_DIRECTORY)
    return cabkgc_hf.load(SPLITS, name_encoder=None, shortlist=40)


def make_queries(model):
    triples = [model.graph.get_triple_ids(triple) for triple in model.graph.splits["train"][:3]]
    return [triple | {slot: "?"} for triple in triples for slot in ("head", "tail")]


def get_answer_triples(result):
    slot = next(slot for slot in ("head", "relation", "tail") if result[slot] is None)
    query = {name: result[name] for name in ("head", "relation", "tail")}
    return [query | {slot: answer["entity"]} for answer in result["answers"]]


def get_column(rows, key="probability"):
    return [row[key] for row in rows]


def test_all_prediction_apis_match_score_probability(model):
    queries = make_queries(model)
    relation_query = queries[0] | {"head": queries[1]["head"], "relation": "?"}
    candidates = list(model.graph.entities.ids)[::7]
    results = [
        *model.predict([*queries, relation_query], top_k=1000, include_known=True),
        *model.predict(queries, top_k=2),
        *model.predict(queries, candidates=candidates, top_k=15),
    ]
    for result in results:
        expected = get_column(model.score(get_answer_triples(result)))
        assert get_column(result["answers"]) == pytest.approx(expected, rel=2e-3)
    for answers, result in zip(model.pipeline()(queries, top_k=2), results[7:], strict=False):
        assert get_column(answers) == pytest.approx(get_column(result["answers"]), rel=2e-3)
    for entities in (None, [queries[0]["tail"]]):
        rows = model.complete(top=30, entities=entities, explain=False)["facts"]
        assert get_column(rows) == pytest.approx(get_column(model.score(rows)), rel=2e-3)
        assert get_column(rows) == sorted(get_column(rows), reverse=True)


@pytest.mark.parametrize("include_known", [False, True])
def test_top_ten_are_sorted_by_probability_and_all_answers_by_score(model, include_known):
    for query in make_queries(model):
        all_answers = model.predict(query, top_k=1000, include_known=include_known)["answers"]
        assert get_column(all_answers[:10]) == sorted(get_column(all_answers[:10]), reverse=True)
        assert get_column(all_answers, "score") == sorted(
            get_column(all_answers, "score"), reverse=True
        )
        for top_k in (1, 10, 12):
            top_answers = model.predict(query, top_k=top_k, include_known=include_known)["answers"]
            assert get_column(top_answers, "score") == pytest.approx(
                get_column(all_answers[:top_k], "score"), abs=1e-3
            )


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("stride", [1, 2], ids=["all entities", "restricted"])
def test_evaluate_ranks_match_predict_order(trained_model, raw, stride):
    candidates = list(trained_model.graph.entities.ids)[::stride]
    filter_options = {"candidates": candidates} if stride > 1 else {}
    examples = [((h, r, "?"), t) for h, r, t in SPLITS["test"]]
    examples += [(("?", r, t), h) for h, r, t in SPLITS["test"]]
    queries, answers = zip(*(item for item in examples if item[1] in candidates), strict=True)
    results = trained_model.predict(list(queries), top_k=999, include_known=True, **filter_options)
    ranks = []
    for result, target in zip(results, answers, strict=True):
        scores = {item["entity"]: item["score"] for item in result["answers"]}
        competing_scores = [item["score"] for item in result["answers"] if raw or not item["known"]]
        higher_score_count = np.heaviside(np.subtract(competing_scores, scores[target]), 0.5).sum()
        ranks.append(higher_score_count + (0.5 if raw else 1))
    for batch_size in (None, 7):
        report = trained_model.evaluate(raw=raw, batch_size=batch_size, **filter_options)["both"]
        assert report["mr"] == pytest.approx(np.mean(ranks))
        assert report["mrr"] == pytest.approx(np.mean(np.reciprocal(ranks, dtype=float)))
    assert (
        report["mrr"]
        != trained_model.evaluate(raw=raw, one_end=True, **filter_options)["both"]["mrr"]
    )


def test_one_end_option_applies_to_every_command(trained_model, cabkgc, tmp_path):
    directory, (head, relation, _) = trained_model.origin[0], SPLITS["test"][0]
    query = "--head", head, "--relation", relation, "--json"
    bidirectional, unidirectional = (
        json.loads(cabkgc("predict", directory, *query, *flags)[1]) for flags in ([], ["--one-end"])
    )
    assert get_column(unidirectional["answers"]) != pytest.approx(
        get_column(bidirectional["answers"]), rel=0.01
    )
    file = graphs.write_tsv(
        tmp_path / "a.tsv", [triple.values() for triple in get_answer_triples(unidirectional)]
    )
    score_results = map(
        json.loads, cabkgc("score", directory, file, "--json", "--one-end")[1].splitlines()
    )
    assert get_column(score_results) == pytest.approx(
        get_column(unidirectional["answers"]), rel=2e-3
    )
    pipeline_answers = trained_model.pipeline()((head, relation), one_end=True)
    assert get_column(pipeline_answers) == pytest.approx(
        get_column(unidirectional["answers"]), rel=2e-3
    )
    report = json.loads(cabkgc("evaluate", directory, "--json", "--one-end")[1])
    assert not report["protocol"]["both_ends"] and trained_model.evaluate()["protocol"]["both_ends"]
    assert (
        cabkgc("complete", directory, "--output", tmp_path / "b.tsv", "--one-end", "--top", 3)[0]
        == 0
    )


def test_duplicate_reverse_queries_are_scored_once(trained_model, monkeypatch):
    scored_queries, original_call = [], Scorer.__call__

    def record_queries(scorer, queries, *arguments):
        scored_queries.extend(map(tuple, queries.tolist()))
        return original_call(scorer, queries, *arguments)

    monkeypatch.setattr(Scorer, "__call__", record_queries)
    trained_model.predict([(f"e{index}", "r1", "?") for index in range(30)] * 2)
    assert 30 < len(scored_queries) == len(set(scored_queries)) < 150


def test_direction_fusion_is_symmetric_and_respects_upper_bound():
    fusion, generator = DirectionFusion(), torch.Generator().manual_seed(0)
    fusion.load_state_dict(load_pretrained_state("direction_fusion"))
    direction_features = 5 * torch.randn(2, 1000, len(DIRECTION_FEATURES), generator=generator)
    assert torch.allclose(fusion(direction_features), fusion(direction_features.flip(0)), atol=1e-4)
    assert (fusion(direction_features) <= compute_max_log_odds(direction_features)).all()
