import json
import sys

import graphs
import numpy as np
import pytest
import torch
from processes import run_python

import cabkgc_hf
from cabkgc_hf import CabKgcError, CabKgcForTailPrediction, CabKgcProcessor, evaluate, predict
from cabkgc_hf.evaluation.metrics import compute_mrr_interval
from cabkgc_hf.inference import triple_scoring


def make_fixed_score_model(splits, scores):
    """Build a model that returns `scores` for every tail query of the first relation."""
    processor = CabKgcProcessor.from_triples(
        **splits, entities=scores, name_encoder=None, evidence=False
    )
    model = CabKgcForTailPrediction(processor.default_config(reader_width=0, product_width=4))
    complex_retriever = model.retriever.parts["product"]
    with torch.no_grad():
        # (1 + 0i) times (0 + 1i) is purely imaginary, and the imaginary part stores the score.
        values = [[1.0, 0, scores.get(entity, 0), 0] for entity in processor.graph.entities.ids]
        complex_retriever.table.weight.copy_(torch.tensor(values))
        complex_retriever.relations.copy_(torch.tensor([0.0, 0, 1, 0]))
    return model, processor


SPLITS = {"train": [("a", "r", "b")], "validation": [("a", "r", "c")], "test": [("a", "r", "d")]}


def test_other_known_answers_are_filtered_unless_raw():
    model = make_fixed_score_model(SPLITS, {"b": 3, "c": 2, "d": 1, "e": 0})
    assert evaluate(model, one_end=True)["tail"]["mr"] == 1
    raw_report = evaluate(model, raw=True, hits=[2, 3], one_end=True)
    assert raw_report["tail"] == pytest.approx(
        {"mrr": 1 / 3, "mr": 3, "hits@2": 0, "hits@3": 1, "count": 1}
    )
    assert not raw_report["protocol"]["filtered"]


def test_tied_candidates_get_mean_rank():
    report = evaluate(make_fixed_score_model(SPLITS, dict.fromkeys("defg", 0)), one_end=True)
    assert report["tail"]["mr"] == 3
    assert "mean" in report["protocol"]["ties"]


@pytest.mark.parametrize("entity", ["d", "a"])
def test_nan_score_raises_error(entity):
    model = make_fixed_score_model(SPLITS, {entity: torch.nan})
    with pytest.raises(CabKgcError, match="NaN"):
        evaluate(model)
    with pytest.raises(CabKgcError, match="NaN"):
        predict(model, ("a", "r"))


def test_unseen_and_unknown_answers_are_counted():
    model = make_fixed_score_model(SPLITS, {"d": 1})
    report = evaluate(model, SPLITS | {"test": [("a", "r", "d"), ("a", "r", "z")]}, one_end=True)
    assert report["tail"]["count"] == 2
    assert report["tail"]["mr"] == (1 + 5) / 2
    assert (report["protocol"]["unseen"], report["protocol"]["unknown"]) == (2, 1)


def test_per_query_metrics_match_worked_example():
    scores = {f"e{rank}": 10 - rank for rank in range(1, 10)}
    test = [("h", "r", "e6"), ("h", "r", "e8")]
    model = make_fixed_score_model({"train": [("h", "r", "e2")], "test": test}, scores)
    report = evaluate(model, per_query=True, one_end=True)
    assert report["tail"]["mr"] == 5.5
    assert report["per_query"]["tail"]["reciprocal_rank"] == pytest.approx(1 / 5)
    assert report["per_query"]["tail"]["map"] == pytest.approx((1 / 5 + 2 / 7) / 2)


def test_default_recipe_learns_synthetic_rule(people_model, people_folder):
    report = evaluate(people_model, people_folder, per_relation=True)
    assert report["tail"]["mrr"] > 0.9
    assert report["both"]["mrr"] == pytest.approx(
        (report["tail"]["mrr"] + report["head"]["mrr"]) / 2
    )
    assert report["relations"]["speaks"]["head"] == report["head"]
    assert report["protocol"]["relations_without_facts"] == [
        "born_in",
        "knows",
        "language",
        "located_in",
    ]


@pytest.mark.parametrize("raw", [False, True])
def test_one_end_ranks_match_sorted_predictions(raw, train_quickly):
    triples = graphs.make_random_triples(130, 2, 900) + [
        ("e0", "r0", f"e{index}") for index in range(100)
    ]
    triples = list(dict.fromkeys(triples))
    test = triples[:20] + triples[-5:]
    # With no pretrained reranker to fall back on, the retriever orders all entities without ties.
    model = train_quickly({"train": triples[20:-5], "test": test}, shortlist=60, shared_columns=[])
    queries = [(h, r, "?") for h, r, _ in test] + [("?", r, t) for _, r, t in test]
    answers = [t for *_, t in test] + [h for h, *_ in test]
    ranks = []
    for result, target in zip(
        predict(model, queries, top_k=999, include_known=True, one_end=True), answers, strict=True
    ):
        ranked_answers = [
            answer
            for answer in result["answers"]
            if raw or answer["entity"] == target or not answer["known"]
        ]
        ranks.append(1 + [answer["entity"] for answer in ranked_answers].index(target))
    for batch_size in (None, 3):
        report = evaluate(model, raw=raw, batch_size=batch_size, one_end=True)
        assert report["both"]["mr"] == pytest.approx(sum(ranks) / len(ranks))
    assert max(ranks) > 60  # some answers rank outside the candidate set


def test_protocol_counts_training_triples_and_reports_linked_subset(people_model, tmp_path):
    splits = graphs.make_people_splits()
    born_in_triple = next(triple for triple in splits["train"] if triple[1] == "born_in")
    rows = [
        *splits["test"][:3],
        born_in_triple,
        (born_in_triple[0], "knows", born_in_triple[2]),
        ("france", "knows", "french"),
    ]
    report = evaluate(people_model, graphs.write_tsv(tmp_path / "mine.tsv", rows))
    protocol = report["protocol"]
    assert (protocol["split"], protocol["facts"], protocol["trained_on"]) == ("all", 6, 1)
    assert protocol["linked"] == report["subsets"]["linked"]["tail"]["count"] == 1


def test_sparse_graph_split_is_usable_and_stable_under_growth(train_quickly, tmp_path):
    triples = [(f"e{index}", "next", f"e{index + 5}") for index in range(200)]
    model = train_quickly(file := graphs.write_tsv(tmp_path / "chain.tsv", triples))
    report = evaluate(model, file)
    assert 8 <= report["protocol"]["facts"] <= 35
    assert report["both"] == pytest.approx(evaluate(model)["both"])
    graphs.write_tsv(
        file, triples + [(f"e{index}", "next", f"e{index + 7}") for index in range(100)]
    )
    grown_protocol = evaluate(model, file)["protocol"]
    assert (
        grown_protocol["facts"] > report["protocol"]["facts"] and grown_protocol["trained_on"] == 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "exam"}, "train, validation, test"),
        ({"data": [("x", "y", "z")]}, "knows the ids of no fact"),
        ({"hits": [0]}, "cutoff 0"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_invalid_options_raise_errors(people_model, options, message):
    with pytest.raises(CabKgcError, match=message):
        evaluate(people_model, **options)


MEMORY_BENCHMARK_SCRIPT = """
import json, resource, cabkgc_hf as kgc
ring = [(f"e{n}", "next", f"e{(n + 1) % 100_000}") for n in range(100_000)]
processor = kgc.CabKgcProcessor.from_triples(ring[10_000:], test=ring[:10_000], name_encoder=None)
model = kgc.CabKgcForTailPrediction(processor.default_config(product_width=2, reader_width=0))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
report = kgc.evaluate((model, processor))
growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(json.dumps([report["both"]["count"], growth / 2**20]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
@pytest.mark.slow
def test_evaluate_memory_is_bounded_by_batch_size():
    query_count, memory_growth_gib = json.loads(run_python("-c", MEMORY_BENCHMARK_SCRIPT).stdout)
    assert query_count == 20_000
    assert memory_growth_gib < 0.6  # the full score matrix would take 7.5 GiB


def test_model_is_saved_before_evaluation(monkeypatch, train_quickly, tmp_path):
    def raise_memory_error(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr("cabkgc_hf.tasks.train.evaluate", raise_memory_error)
    with pytest.raises(MemoryError):
        train_quickly(graphs.make_people_splits())
    assert cabkgc_hf.predict(tmp_path / "model-0", ("p0", "speaks"))["answers"]


def test_queries_with_unknown_ids_remain_distinct():
    test = [("a", "r", "d"), ("x", "r", "d"), ("y", "r", "d"), ("a", "s", "d"), ("b", "s", "d")]
    report = evaluate(make_fixed_score_model(SPLITS, {}), SPLITS | {"test": test}, per_query=True)
    assert report["per_query"]["tail"]["count"] == 5


def test_baseline_ranks_by_filtered_answer_frequency():
    train = [(f"h{index}", "r", tail) for index, tail in enumerate("xxxyyzw")] + [("a", "r", "x")]
    report = evaluate(make_fixed_score_model({"train": train, "test": [("a", "r", "z")]}, {}))
    assert report["baseline"]["tail"]["mr"] == 2.5  # below y, tied with w; x is filtered


def test_mrr_interval_matches_reference_bootstrap():
    rng = np.random.default_rng(0)
    ranks = np.repeat(rng.geometric(0.3, (150, 1)), 2, 1).astype(float)
    ranks[:40, 1] = np.nan
    means = [np.nanmean(1 / ranks[rng.integers(150, size=150)]) for _ in range(4000)]
    assert compute_mrr_interval(ranks) == pytest.approx(
        np.quantile(means, [0.025, 0.975]), abs=0.008
    )
    assert compute_mrr_interval(np.full((5, 1), 3.0)) == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.parametrize("max_scored_relations", [64, 3])
def test_relation_queries_rank_true_relation_first(
    max_scored_relations, people_model, cabkgc, monkeypatch
):
    monkeypatch.setattr(triple_scoring, "MAX_EXHAUSTIVE_RELATION_COUNT", max_scored_relations)
    monkeypatch.setattr(triple_scoring, "RELATION_CANDIDATE_COUNT", max_scored_relations)
    head, relation, tail = graphs.make_people_splits()["test"][0]
    query = "predict", people_model, "--head", head, "--tail", tail
    result = json.loads(cabkgc(*query, "--include-known", "--json")[1])
    assert (result["relation"], len(result["answers"])) == (None, 5)
    assert (result["answers"][0]["entity"], result["answers"][0]["known"]) == (relation, True)
    assert result["answers"][0]["probability"] == pytest.approx(
        cabkgc_hf.score(people_model, (head, relation, tail))["probability"], abs=1e-4
    )
    assert relation not in cabkgc(*query)[1]
    metrics = evaluate(people_model, relation_queries=True)["relation"]
    assert (metrics["mrr"], metrics["count"]) == (1, 20)
