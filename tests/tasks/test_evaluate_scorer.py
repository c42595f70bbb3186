"""`evaluate` with a user's scoring function, and `load_splits`."""

import json
import threading
import zlib
from collections import Counter

import graphs
import numpy as np
import pytest
import torch

import cabkgc_hf
from cabkgc_hf import CabKgcError, evaluate, load_splits
from cabkgc_hf.features.base import GraphStatistics
from cabkgc_hf.features.text.name_embeddings import NameEmbeddings

SPLITS = graphs.make_people_splits()
ALL_TRIPLES = {triple for triples in SPLITS.values() for triple in triples}
ENTITIES = sorted({entity for triple in ALL_TRIPLES for entity in triple[::2]})


def to_triples(table):
    return [tuple(row.values()) for row in table.to_pylist()]


def score_by_hash(queries):
    """Return scores with many ties, including at -inf, that depend only on the query."""
    seeds = [zlib.crc32(json.dumps(query, sort_keys=True).encode()) for query in queries]
    values = [-np.inf, *range(20)]
    return np.array([np.random.default_rng(seed).choice(values, len(ENTITIES)) for seed in seeds])


def compute_reference_ranks(slot, raw=False, candidates=ENTITIES):
    ranks = []
    for triple in SPLITS["test"]:
        values = dict(zip(("head", "relation", "tail"), triple, strict=True))
        scores = dict(zip(ENTITIES, score_by_hash([values | {slot: None}])[0], strict=True))
        if (answer := values[slot]) in candidates:
            other_scores = np.array(
                [
                    scores[entity]
                    for entity in candidates
                    if entity != answer
                    and (raw or tuple((values | {slot: entity}).values()) not in ALL_TRIPLES)
                ]
            )
            tie_count = (other_scores == scores[answer]).sum()
            ranks.append(1 + (other_scores > scores[answer]).sum() + tie_count / 2)
    return np.array(ranks)


def build_popularity_scorer(splits):
    counts = Counter()
    for head, relation, tail in to_triples(splits.train):
        counts.update([("head", relation, head), ("tail", relation, tail)])

    def score_by_popularity(queries):
        slots = ["head" if query["head"] is None else "tail" for query in queries]
        return torch.tensor(
            [
                [counts[slot, query["relation"], entity] for entity in splits.entities]
                for slot, query in zip(slots, queries, strict=True)
            ]
        )

    return score_by_popularity


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"candidates": ENTITIES[::2]}])
def test_metrics_match_reference(options):
    report = evaluate(SPLITS, scorer=score_by_hash, hits=[20], batch_size=7, **options)
    for slot in ("head", "tail"):
        ranks = compute_reference_ranks(slot, **options)
        expected = {"mrr": (1 / ranks).mean(), "mr": ranks.mean(), "hits@20": (ranks <= 20).mean()}
        assert report[slot] == pytest.approx(expected | {"count": len(ranks)})


@pytest.mark.parametrize(
    "source_options", [{}, {"split_by": "head"}, {"target_relation": "speaks"}]
)
@pytest.mark.parametrize("options", [{}, {"split": "validation", "max_facts": 9}])
def test_popularity_scorer_equals_baseline(source_options, options):
    triples = graphs.make_people_triples()
    scorer = build_popularity_scorer(load_splits(triples, **source_options))
    report = evaluate(triples, scorer=scorer, **source_options, **options)
    assert report["both"]["count"]
    assert {direction: report[direction] for direction in report["baseline"]} == report["baseline"]


@pytest.mark.parametrize("options", [{"match_types": True}, {"types": "other"}])
def test_type_filters_apply_to_scorer(options, tmp_path):
    rows = [(entity, "person" if entity[1:].isdigit() else "other") for entity in ENTITIES]
    options = options | {"entity_types": graphs.write_tsv(tmp_path / "types.tsv", rows)}
    report = evaluate(SPLITS, scorer=build_popularity_scorer(load_splits(SPLITS)), **options)
    assert report["protocol"]["restriction"]
    assert report["tail"] == report["baseline"]["tail"]


def test_report_has_model_protocol_and_goes_into_edas():
    options = {"per_relation": True, "per_query": True, "relations": ["speaks", "knows"]}
    report = evaluate(SPLITS, scorer=score_by_hash, **options)
    model_report = evaluate(SPLITS, name_encoder=None, **options)
    assert report.keys() == model_report.keys()
    assert report["baseline"] == model_report["baseline"]
    assert report["protocol"] == model_report["protocol"] | {
        "model": "score_by_hash",
        "context": "unknown: the scorer receives only the queries",
        "evidence": False,
        "both_ends": False,
    }
    ranking = cabkgc_hf.edas(json.loads(json.dumps(report)), model_report)
    assert [row["method"] for row in ranking] == [
        model_report["protocol"]["model"],
        "score_by_hash",
    ]


def test_scorer_gets_each_query_once_in_batches_and_no_model_is_built(monkeypatch):
    monkeypatch.delattr(GraphStatistics, "fit")
    monkeypatch.delattr(NameEmbeddings, "from_graph")
    batches, thread_ids = [], set()

    def record_queries(queries):
        batches.append([(query["head"], query["relation"], query["tail"]) for query in queries])
        thread_ids.add(threading.get_ident())
        return np.broadcast_to(0.0, (len(queries), len(ENTITIES)))  # read-only

    evaluate(SPLITS, scorer=record_queries, batch_size=5, candidates=ENTITIES)
    expected = {query for h, r, t in SPLITS["test"] for query in ((h, r, None), (None, r, t))}
    assert Counter(query for batch in batches for query in batch) == Counter(expected)
    assert max(map(len, batches)) == 5
    assert thread_ids == {threading.get_ident()}


def test_bfloat16_tensor_with_gradient_is_accepted():
    def score_as_tensor(queries):
        return torch.tensor(score_by_hash(queries), dtype=torch.bfloat16, requires_grad=True)

    expected = evaluate(SPLITS, scorer=score_by_hash)["both"]
    assert evaluate(SPLITS, scorer=score_as_tensor)["both"] == expected


def test_load_splits_sorts_ids_and_includes_named_entities(tmp_path):
    splits = {"train": [("é", "r", "10"), ("b", "Q", "9")], "test": [("Z", "r", "\U0001f600")]}
    names = {"b": "B", "\uffee": "A"}
    loaded = load_splits(graphs.write_dataset_directory(tmp_path / "data", splits, names))
    assert loaded.entities == sorted(["é", "10", "b", "9", "Z", "\U0001f600", "\uffee"])
    assert loaded.relations == ["Q", "r"]
    assert sorted(to_triples(loaded.train)) == sorted(splits["train"])
    assert to_triples(loaded.test) == splits["test"]


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda queries: score_by_hash(queries)[:, 1:], rf"not \(queries, .* {len(ENTITIES)}\)"),
        (lambda queries: score_by_hash(queries)[0], "returned the shape"),
        (lambda queries: score_by_hash(queries) * np.nan, f"NaN for the entity '{ENTITIES[0]}'"),
        (lambda queries: None, "returned None"),
        (lambda queries: [["a"], ["b", "c"]], "real numbers"),
        (lambda queries: torch.ones(len(queries), len(ENTITIES)) * 1j, "real numbers"),
        ("transe", "must be a function"),
    ],
)
def test_invalid_scorer_is_rejected(scorer, message):
    with pytest.raises(CabKgcError, match=message):
        evaluate(SPLITS, scorer=scorer)


@pytest.mark.parametrize(
    "name", ["one_end", "relation_queries", "auroc", "distributed", "hops", "descriptions"]
)
def test_model_option_is_rejected(name):
    with pytest.raises(CabKgcError, match=f"option {name} applies only"):
        evaluate(SPLITS, scorer=score_by_hash, **{name: True})


def test_model_with_scorer_is_rejected():
    with pytest.raises(CabKgcError, match="need a data source"):
        evaluate("owner/model", scorer=score_by_hash)
