import random

import graphs
import numpy as np
import pytest

from cabkgc_hf import complete, predict, score
from cabkgc_hf.graph.triples import subtract_triples
from cabkgc_hf.inference.loading import load_checkpoint
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.inference.triple_scoring import score_triples

SPLITS = graphs.make_people_splits()


def test_explanations_cite_training_triples_in_attribution_order(people_model):
    train = set(SPLITS["train"])
    queries = [triple[:2] for triple in SPLITS["test"]] + [
        ("?", "speaks", "french"),
        ("p1", "?", "french"),
    ]
    results = predict(people_model, queries, explain=True, include_known=True, top_k=3)
    for answer in (answer for result in results for answer in result["answers"]):
        attributions = [reason["effect"] for reason in answer["reasons"]]
        assert 1 <= len(attributions) <= 3 and attributions == sorted(attributions, reverse=True)
        assert all(
            tuple(triple) in train for reason in answer["reasons"] for triple in reason["facts"]
        )
    for (person, _, language), result in zip(SPLITS["test"], results, strict=False):
        top_answer = result["answers"][0]
        cited = {
            tuple(triple[:2]) for reason in top_answer["reasons"] for triple in reason["facts"]
        }
        assert top_answer["entity"] == language and (person, "born_in") in cited


def test_rule_statistics_match_manual_count(train_quickly):
    triples = [(f"p{index}", "born_in", f"town {index}") for index in range(50)]
    triples += [(f"town {index}", "in", f"land {index}") for index in range(50)]
    triples += [
        (f"p{index}", "citizen_of", f"land {index if index < 40 else index - 10}")
        for index in range(49)
    ]
    model = train_quickly({"train": triples}, folds=4)
    reason = score(model, ("p49", "citizen_of", "land 49"), explain=True)["reasons"][0]
    assert reason["facts"] == [["p49", "born_in", "town 49"], ["town 49", "in", "land 49"]]
    assert reason["text"] == (
        "p49 [born_in] town 49, and town 49 [in] land 49; such a path held in 40 of 49 cases."
    )


def test_removing_cited_triples_lowers_log_odds_more_than_random_neighbors(people_model):
    checkpoint = load_checkpoint(people_model)
    model, processor = checkpoint.model, checkpoint.processor
    graph, train, rng = processor.graph, processor.graph.splits["train"], random.Random(0)

    def encode_triples(triples):
        find_entity = graph.entities.resolve
        return np.array(
            [
                (find_entity(h), 2 * graph.relations.resolve(r), find_entity(t))
                for h, r, t in triples
            ]
        )

    def compute_log_odds(encoded_triple, removed):
        return score_triples(
            Scorer(model, processor.create_snapshot(subtract_triples(train, removed))),
            encoded_triple,
        ).log_odds[0]

    log_odds_without_cited, log_odds_without_random = [], []
    for triple, result in zip(
        SPLITS["test"], score(people_model, SPLITS["test"], explain=True), strict=True
    ):
        encoded_triple, cited = (
            encode_triples([triple]),
            encode_triples(result["reasons"][0]["facts"]),
        )
        neighbor_triples = subtract_triples(
            train[np.isin(train[:, ::2], encoded_triple[0, ::2]).any(1)], cited
        )
        log_odds_without_cited.append(compute_log_odds(encoded_triple, cited))
        log_odds_without_random.append(
            compute_log_odds(
                encoded_triple,
                neighbor_triples[rng.sample(range(len(neighbor_triples)), len(cited))],
            )
        )
    assert np.mean(np.less(log_odds_without_cited, log_odds_without_random)) > 0.7
    assert np.mean(log_odds_without_random) - np.mean(log_odds_without_cited) > 1


@pytest.mark.parametrize("evidence", [True, False])
def test_explanation_falls_back_to_retriever_without_supporting_triples(evidence, train_quickly):
    model = train_quickly(
        {"train": [*SPLITS["train"], ("moon", "knows", "sun")]}, evidence=evidence
    )
    (reason,) = score(model, ("moon", "speaks", "french"), explain=True)["reasons"]
    assert (reason["kind"], reason["facts"]) == ("encoder", []) and "encoder alone" in reason[
        "text"
    ]


@pytest.fixture(scope="module")
def drug_candidates():
    triples = graphs.make_pharmacy_triples()
    pairs = [
        (h, "resembles", f"drug {(int(h[5:]) + 12) % 144}") for h, r, _ in triples if r == "binds"
    ]
    triples += [*pairs, *(pair[::-1] for pair in pairs)]
    return complete(triples, relations="treats", top=60, name_encoder=None)["facts"]


def test_explanations_meet_minimum_support_and_are_distinct(drug_candidates):
    for row in drug_candidates:
        assert all(reason["hits"] >= 3 and reason["cases"] >= 5 for reason in row["reasons"])
        cited_pairs = [
            frozenset(frozenset(triple[::2]) for triple in reason["facts"])
            for reason in row["reasons"]
        ]
        assert len(set(cited_pairs)) == len(cited_pairs)


def test_explanations_include_drug_gene_disease_path(drug_candidates):
    triples = set(graphs.make_pharmacy_triples())
    drug_gene_pairs = {(h, t) for h, r, t in triples if r == "binds"}
    linked_rows = [
        row
        for row in drug_candidates
        if any(
            (row["tail"], "involves", gene) in triples
            for drug, gene in drug_gene_pairs
            if drug == row["head"]
        )
    ]
    has_path = [
        ["binds", "involves"]
        in ([triple[1] for triple in reason["facts"]] for reason in row["reasons"])
        for row in linked_rows
    ]
    assert len(linked_rows) > 30 and np.mean(has_path) > 0.9


def test_explanation_prefers_path_without_high_degree_entity():
    triples = [(f"p{index}", "in", f"club {index // 2}") for index in range(80)]
    triples += [(f"club {index}", "plays", f"game {index}") for index in range(40)]
    triples += [(f"p{index}", "likes", f"game {index // 2}") for index in range(1, 80)]
    triples += [(f"fan {index}", "in", "crowd") for index in range(200)]
    triples += [("p0", "in", "crowd"), ("crowd", "plays", "game 0")]
    result = score({"train": triples}, ("p0", "likes", "game 0"), explain=True, name_encoder=None)
    assert "p0 [in] club 0, and club 0 [plays] game 0" in result["reasons"][0]["text"]
    assert not any("crowd" in reason["text"] for reason in result["reasons"])


def test_name_similarity_is_cited_only_without_supporting_triples(tiny_encoders):
    *triples, missing_triple = graphs.make_variant_triples()
    data = {"train": triples, "test": [missing_triple]}
    (reason,) = score(data, missing_triple, explain=True, name_encoder=tiny_encoders["bert"])[
        "reasons"
    ]
    assert reason["text"].startswith("No facts explain this, only a likeness of names: ")
    assert reason["like_names"]


def test_explanation_adds_conditional_confidence_if_rule_record_understates_it():
    """The path always holds through a club of one game, and never through the crowd of thirty."""
    triples = [(f"p{index}", "in", f"club {index}") for index in range(33)]
    triples += [(f"club {index}", "plays", f"game {index}") for index in range(33)]
    triples += [(f"p{index}", "likes", f"game {index}") for index in range(1, 33)]
    triples += [(f"p{index}", "in", "crowd") for index in range(1, 11)]
    triples += [("crowd", "plays", f"sport {index}") for index in range(30)]
    data = {"train": triples, "test": [("p0", "likes", "game 0")]}
    reason = score(data, data["test"][0], explain=True, name_encoder=None)["reasons"][0]
    assert reason["text"].endswith(
        "held in 32 of 332 cases, and in about 80% of those most like this one."  # 32 / (32 + 8)
    )
