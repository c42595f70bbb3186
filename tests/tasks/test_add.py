"""Tests for updating a model's graph, with and without further training."""

import json

import graphs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cabkgc_hf
from cabkgc_hf import CabKgcError, CabKgcProcessor, add, evaluate, predict, score
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.features import ease
from cabkgc_hf.features.base import FeatureGraph
from cabkgc_hf.features.settings import FeatureSettings
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.csr import build_csr_graph
from cabkgc_hf.graph.merging import add_context_triples, add_training_triples

SPLITS = graphs.make_people_splits()


def get_answer_entities(result):
    return [answer["entity"] for answer in result["answers"]]


def decode_triples(graph, triples):
    return {tuple(graph.get_triple_ids(triple).values()) for triple in triples}


def test_added_entity_works_as_query_and_answer(people_model, cabkgc, tmp_path):
    triples_file = graphs.write_tsv(
        tmp_path / "new.tsv", [("Zoe", "born_in", "town 1"), SPLITS["train"][0]]
    )
    status, stdout, _ = cabkgc(
        "add", people_model, triples_file, "--output", tmp_path / "more", "--json"
    )
    result = json.loads(stdout)
    assert (status, result["facts_added"], result["first_new_entities"]) == (0, 1, ["Zoe"])
    answer = predict(tmp_path / "more", ("Zoe", "speaks"), explain=True)["answers"][0]
    assert answer["entity"] == "spanish" and answer["probability"] > 0.4
    assert all(["Zoe", "born_in", "town 1"] in reason["facts"] for reason in answer["reasons"][:1])
    assert get_answer_entities(predict(tmp_path / "more", ("?", "speaks", "spanish")))[0] == "Zoe"
    protocol = evaluate(tmp_path / "more", [("Zoe", "speaks", "spanish")])["protocol"]
    assert (protocol["trained_on"], protocol["unseen"]) == (0, 1)
    assert (tmp_path / "more" / "training.json").exists()


def test_replace_with_same_graph_preserves_scores(people_model, tmp_path):
    add(people_model, {"train": SPLITS["train"]}, tmp_path / "same", replace=True)
    before, after = (score(model, SPLITS["test"]) for model in (people_model, tmp_path / "same"))
    assert [result["score"] for result in after] == pytest.approx(
        [result["score"] for result in before], abs=1e-3
    )
    assert all(result["known"] for result in before) and not any(
        result["known"] for result in after
    )


def test_replace_transfers_model_to_disjoint_entities(people_model, tmp_path):
    renamed_splits = {
        name: [(f"x{h}", r, f"x{t}") for h, r, t in triples] for name, triples in SPLITS.items()
    }
    result = add(people_model, renamed_splits, tmp_path / "moved", replace=True)
    assert result["entities_added"] == result["entities_removed"] == result["entities"]
    assert result["facts"] == len(renamed_splits["train"])
    report = evaluate(tmp_path / "moved", renamed_splits)
    assert report["tail"]["mrr"] > 0.8 and report["protocol"]["unseen"] == len(
        renamed_splits["test"]
    )
    assert all(
        entity[0] == "x"
        for entity in get_answer_entities(predict(tmp_path / "moved", ("xp0", "knows"), top_k=999))
    )


def test_replace_removes_triples_and_entities_but_keeps_training_history(people_model, tmp_path):
    removed_triple = next(triple for triple in SPLITS["train"] if triple[:2] == ("p50", "speaks"))
    snapshot = [
        triple for triple in SPLITS["train"] if triple != removed_triple and "p7" not in triple
    ]
    model = add(people_model, snapshot, tmp_path / "next", replace=True)["output"]
    top_answer = predict(model, removed_triple[:2])["answers"][0]
    assert (top_answer["entity"], top_answer["known"]) == (removed_triple[2], False)
    assert "p7" not in get_answer_entities(
        predict(model, ("p0", "knows"), top_k=999, include_known=True)
    )
    assert predict(model, ("Anna Nowak", "knows"))["head"] == "p0"
    assert evaluate(model, [removed_triple])["protocol"]["trained_on"] == 1


def test_evaluate_excludes_added_test_triples_from_features(train_quickly, tmp_path):
    triples = graphs.make_random_triples(40, 2, 700)
    model = train_quickly({"train": triples[60:]})
    add(model, triples[:60], tmp_path / "more")
    before, after = (
        evaluate(model_directory, triples[:60])["both"]
        for model_directory in (model, tmp_path / "more")
    )
    assert after == pytest.approx(before)


def test_new_relation_requires_pretrained_reranker_or_further_training(
    people_model, train_quickly, cabkgc, tmp_path
):
    country_by_town = {h: t for h, r, t in graphs.make_people_triples() if r == "located_in"}
    citizen_triples = [
        (h, "citizen_of", country_by_town[t])
        for h, r, t in graphs.make_people_triples()
        if r == "born_in"
    ]
    file, output = graphs.write_tsv(tmp_path / "new.tsv", citizen_triples[20:]), tmp_path / "next"
    model_without_reranker = train_quickly(graphs.make_people_triples(), evidence=False)
    status, _, stderr = cabkgc("add", model_without_reranker, file, "--output", output)
    assert status == 1 and "'citizen_of'" in stderr and "--from" in stderr and not output.exists()
    assert cabkgc("train", file, "--from", people_model, "--output", output)[0] == 0
    assert evaluate(output, citizen_triples[:20])["tail"]["mrr"] > 0.9
    assert evaluate(output)["tail"]["mrr"] > 0.9
    with pytest.raises(CabKgcError, match="keeps its own shortlist"):
        cabkgc_hf.train(file, tmp_path / "other", start_from=people_model, shortlist=5)


def test_add_resolves_names_to_ids_and_preserves_existing_labels(train_quickly, tmp_path):
    (tmp_path / "old.ttl").write_text(
        "@prefix : <http://example.org/> . @prefix s: <http://www.w3.org/2000/01/rdf-schema#> .\n"
        ':b1 :by :a1 ; s:label "Emma" ; a :Book . :b2 :by :a1 ; a :Book . :a1 s:label "Jane" .'
    )
    (tmp_path / "new.ttl").write_text("@prefix : <http://example.org/> . :b1 :by :a2 .")
    model = train_quickly(tmp_path / "old.ttl")
    add(model, tmp_path / "new.ttl", model, overwrite=True)
    assert add(model, [("Persuasion", "by", "Jane")], model, overwrite=True)["entities_added"] == 1
    books = predict(model, ("?", "by", "Jane"), types="Book", include_known=True)["answers"]
    assert {book["name"] for book in books} == {"Emma", "b2"}
    assert "run" not in json.loads((model / "training.json").read_text())


def test_negatives_can_be_added_alone_and_are_excluded_from_answers(people_model, cabkgc, tmp_path):
    predicted_triple = (
        "p0",
        "knows",
        get_answer_entities(predict(people_model, ("p0", "knows")))[0],
    )
    file = graphs.write_tsv(tmp_path / "rejected.tsv", [predicted_triple])
    assert cabkgc("add", people_model, "--false-facts", file, "--output", tmp_path / "next")[0] == 0
    assert predicted_triple[2] not in get_answer_entities(
        predict(tmp_path / "next", predicted_triple[:2], top_k=999)
    )
    assert score(tmp_path / "next", predicted_triple)["known_false"]
    pairs = {"drug": ["a"], "target": ["b"]}
    data = cabkgc_hf.load_data(
        pairs,
        columns=["drug", "target"],
        false_facts=[{"head": "a", "relation": "target", "tail": "c"}],
    )
    assert len(data.false_facts) == 1


def test_review_with_only_rejections_removes_triples(people_model, tmp_path):
    triples = [SPLITS["train"][0], SPLITS["test"][0]]
    rows = to_triple_table(triples)
    review = GraphData("review", {"train": rows[:0]}, false_facts=rows, rejected_facts=rows)
    result = add(people_model, review, tmp_path / "next")
    assert (result["facts_removed"], result["held_out_facts_removed"]) == (2, 1)
    assert all(row["known_false"] and not row["known"] for row in score(tmp_path / "next", triples))
    assert evaluate(tmp_path / "next", triples)["protocol"]["trained_on"] == 1
    with pytest.raises(CabKgcError, match="Leave out --replace"):
        add(people_model, review, tmp_path / "empty", replace=True)


def test_paper_model_accepts_new_entities(train_quickly, tiny_encoders, tmp_path):
    model = train_quickly(SPLITS, encoder=tiny_encoders["bert"], max_length=24, epochs=1)
    add(model, [("Zoe", "born_in", "town 1")], tmp_path / "more")
    assert "town" in predict(tmp_path / "more", ("Zoe", "speaks"), show_text=True)["text"]


TRIPLE_LISTS = st.lists(
    st.sampled_from(graphs.make_random_triples(8, 2, 60)), min_size=1, max_size=40, unique=True
)


@given(TRIPLE_LISTS, TRIPLE_LISTS, st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_merge_preserves_split_membership_of_triples(
    old_triples, new_triples, split_old, split_new, replace, for_training
):
    def make_graph_data(triples, is_split):
        return cabkgc_hf.load_data(
            {"train": triples[::2], "test": triples[1::2]} if is_split else triples
        )

    old_triples = [("e0", "r0", "e0"), ("e0", "r1", "e0"), *old_triples]
    old_graph = build_graph(make_graph_data(list(dict.fromkeys(old_triples)), split_old))
    graph = (add_training_triples if for_training else add_context_triples)(
        old_graph, make_graph_data(new_triples, split_new), replace
    )
    held_out = set(new_triples[1::2]) if split_new else set()
    expected_triples = set(new_triples) if for_training else set(new_triples) - held_out
    if replace and not for_training and not old_graph.split_by_hash:
        retained_ids = set(graph.entities.ids)
        expected_triples |= {
            triple
            for triple in held_out & decode_triples(old_graph, old_graph.splits["test"])
            if retained_ids >= {*triple[::2]}
        }
    assert decode_triples(graph, graph.known_triples) == expected_triples | (
        set() if replace else set(old_triples)
    )
    if for_training and not held_out and not replace:
        assert decode_triples(graph, graph.splits["test"]) >= decode_triples(
            old_graph, old_graph.splits["test"]
        )
    context_triples = decode_triples(graph, graph.prediction_context)
    if for_training:
        assert not context_triples & held_out
    if not for_training or held_out:
        assert context_triples >= set(new_triples) - held_out
    ids = set(graph.entities.ids)
    retained_triples = {
        triple
        for triple in decode_triples(old_graph, old_graph.splits["train"])
        if ids >= {triple[0], triple[2]}
    }
    trained_triples = decode_triples(graph, graph.trained_triples)
    assert (
        trained_triples >= retained_triples if for_training else trained_triples == retained_triples
    )
    assert len(graph.evaluation_context) == len(decode_triples(graph, graph.evaluation_context))


def test_incremental_knn_edges_match_recomputed_edges(tiny_encoders):
    encoder_options = {"name_encoder": tiny_encoders["bert"]}
    old_processor = CabKgcProcessor.from_data(
        {"train": graphs.make_people_triples(60)}, **encoder_options
    )
    triples = [triple for triple in graphs.make_people_triples(60) if "p3" not in triple] + [
        ("town 99", "knows", "p1")
    ]
    new_processor = old_processor.adapt_to_graph(
        add_context_triples(old_processor.graph, cabkgc_hf.load_data(triples), replace=True), {}
    )
    entity_indices, edges = (
        new_processor.graph.entities.id_to_index,
        new_processor.name_embeddings.edges,
    )
    assert np.array_equal(
        new_processor.name_embeddings.vectors[entity_indices["p4"]],
        old_processor.name_embeddings.vectors[old_processor.graph.entities.id_to_index["p4"]],
    )
    unit_vectors = new_processor.name_embeddings.vectors.astype(np.float32)
    cosines = unit_vectors @ unit_vectors.T
    np.fill_diagonal(cosines, -1)
    knn_edges = edges[edges[:, 1] < 10]
    assert (cosines[knn_edges[:, 0], knn_edges[:, 2]] >= 0.449).all()
    new_entity_neighbors = knn_edges[knn_edges[:, 0] == entity_indices["town 99"], 2]
    assert (
        len(new_entity_neighbors) == min((cosines[entity_indices["town 99"]] >= 0.45).sum(), 12) > 0
    )
    assert entity_indices["town 99"] in knn_edges[:, 2]


def build_feature_graph(csr_graph):
    settings = FeatureSettings(ease_neighbor_count=10)
    return FeatureGraph(csr_graph, csr_graph, 2, 1, 1, settings=settings)


def fit_ease_neighbors(csr_graph):
    return ease.EaseModel.from_arrays(
        ease.EaseExtractor.fit_statistics(build_feature_graph(csr_graph))
    )


@settings(max_examples=5)
@given(st.integers(0, 100))
def test_large_graph_fits_ease_weights_only_for_new_entities(seed):
    rows = np.random.default_rng(seed).integers([30, 1, 30], size=(250, 3))
    triples = np.unique(rows.astype(np.int32), axis=0)
    old_neighbors = fit_ease_neighbors(build_csr_graph(triples[(triples[:, ::2] < 29).all(1)], 29))
    graph, old_indices = build_csr_graph(triples, 30), np.append(np.arange(29), -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ease, "MAX_FAST_FIT_MEMBERS", 29)
        remapped, refitted = (
            ease.EaseModel.from_arrays(
                ease.EaseExtractor.remap_entities(
                    old_neighbors.to_arrays(), old_indices, build_feature_graph(graph)
                )
            ),
            fit_ease_neighbors(graph),
        )
    assert remapped.weights[remapped.row_indices[29]] == pytest.approx(
        refitted.weights[refitted.row_indices[29]], abs=1e-5
    )
    assert np.array_equal(
        remapped.weights[remapped.row_indices[3]],
        old_neighbors.weights[old_neighbors.row_indices[3]],
    )
