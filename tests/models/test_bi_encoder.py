"""The text bi-encoder: when it is enabled, target masking, and unseen entities."""

import graphs
import numpy as np
import pytest
import torch

import cabkgc_hf
from cabkgc_hf import CabKgcCollator, CabKgcForTailPrediction, CabKgcProcessor
from cabkgc_hf.features.text.knn_edges import TEXT_EDGE_WEIGHTS
from cabkgc_hf.graph.triples import invert_triples, subtract_triples
from cabkgc_hf.models.retrievers import bi_encoder
from cabkgc_hf.models.retrievers.base import RetrieverInputs
from cabkgc_hf.tasks import train as train_command


@pytest.fixture(scope="module")
def people_processor(tiny_encoders):
    return CabKgcProcessor.from_triples(
        graphs.make_people_triples(), name_encoder=tiny_encoders["bert"]
    )


@pytest.fixture(scope="module")
def variants_model(tiny_encoders, tmp_path_factory):
    output = tmp_path_factory.mktemp("models") / "variants"
    cabkgc_hf.train(
        graphs.make_variant_triples(), output, name_encoder=tiny_encoders["bert"], epochs=2
    )
    return cabkgc_hf.load(output)


def test_bi_encoder_is_enabled_only_when_names_add_information(variants_model, tiny_encoders):
    assert "matcher" in variants_model.model.config.parts
    pairs = graphs.make_variant_triples()
    with_common_neighbor = pairs + [
        (entity, "from", f"place {n}") for n, triple in enumerate(pairs) for entity in triple[::2]
    ]
    dissimilar_names = [(pairs[n][0], "r", pairs[n - 1][2]) for n in range(len(pairs))]
    for triples in (with_common_neighbor, dissimilar_names):
        processor = CabKgcProcessor.from_triples(triples, name_encoder=tiny_encoders["bert"])
        assert processor.default_config().matcher_width == 0


def test_bi_encoder_predicts_unseen_entities(variants_model):
    new_triples = graphs.make_variant_triples(340)[300:]
    head, relation, tail = new_triples[5]
    without_target = [
        *new_triples[6:],
        (new_triples[6][0], relation, head),
        (tail, relation, new_triples[7][2]),
    ]
    loaded = variants_model.add(without_target, replace=True)
    query = np.array([loaded.processor.encode_query((head, relation))[:2]])
    inputs = loaded.processor.snapshot.build_inputs(query)
    logits = dict(
        zip(
            loaded.model.retriever.parts,
            loaded.model.retriever(RetrieverInputs(**inputs)),
            strict=True,
        )
    )
    assert loaded.graph.entities.ids[int(logits["matcher"].argmax())] == tail


def test_masking_training_triple_equals_removing_it(people_processor, monkeypatch):
    monkeypatch.setattr(bi_encoder, "INPUT_DROPOUT", 0.0)
    monkeypatch.setattr(bi_encoder, "NEIGHBOR_DROPOUT", 0.0)
    torch.manual_seed(0)
    retriever = bi_encoder.TextBiEncoder(people_processor.default_config(matcher_width=8))
    for weight in retriever.parameters():
        weight.data.normal_(std=0.1)
    train = people_processor.graph.splits["train"]
    full_snapshot = people_processor.create_snapshot(train)
    triples = train[train[:, 0] != train[:, 2]][:12]
    for triple in triples[:, None]:
        reduced_snapshot = people_processor.create_snapshot(subtract_triples(train, triple))
        for row in (triple, invert_triples(triple)):
            # Queries with more answers are subsampled.
            if full_snapshot.adjacency.find_answer_ranges(row)[1] > 16:
                continue
            answer = torch.from_numpy(row[:, 2]).long()
            masked = retriever.train()(
                RetrieverInputs(**full_snapshot.build_inputs(row), held_answers=answer), answer
            )
            expected = retriever.eval()(
                RetrieverInputs(**reduced_snapshot.build_inputs(row)), answer
            )
            assert torch.allclose(masked.queries, expected.queries, atol=1e-3)
            assert torch.allclose(masked.entities, expected.entities, atol=1e-3)


def test_triple_absent_from_graph_is_not_masked(people_processor):
    collator = CabKgcCollator(people_processor, people_processor.default_config(matcher_width=8))
    batch = collator([("town 0", "located_in", "france"), ("town 0", "located_in", "spain")])
    assert (batch["held_answers"][:, 0] >= 0).tolist() == [True, True, False, False]


def test_neighbor_answers_come_from_head_and_text_neighbors(people_processor):
    snapshot, graph = people_processor.snapshot, people_processor.graph
    triples, knn_edges = map(
        graphs.get_directed_edges, (snapshot.triples, people_processor.name_embeddings.edges)
    )
    queries = np.array(
        [
            [h, r]
            for h in range(0, len(graph.entities), 7)
            for r in range(graph.num_directed_relations)
        ]
    )
    inputs, neighbor_answer_count = snapshot.build_inputs(queries), 0
    rows = zip(queries.tolist(), inputs["answers_nearby"], inputs["answer_weights"], strict=True)
    for (head, relation), answers, weights in rows:
        head_sources = [(1.0, head)]
        neighbor_sources = [
            (TEXT_EDGE_WEIGHTS[k], t) for h, k, t in knn_edges if h == head and TEXT_EDGE_WEIGHTS[k]
        ]
        for side, (sources, max_answers) in enumerate([(head_sources, 16), (neighbor_sources, 4)]):
            tails = [
                [t for h, r, t in triples if (h, r) == (source, relation)] for _, source in sources
            ]
            is_valid, sample_sizes = (
                answers[side] >= 0,
                [min(len(source_tails), max_answers) for source_tails in tails],
            )
            assert set(answers[side][is_valid].tolist()) <= {
                t for source_tails in tails for t in source_tails
            }
            if len(sources) <= 12:
                expected_weight = sum(
                    w * (n**0.5 if side else n)
                    for (w, _), n in zip(sources, sample_sizes, strict=True)
                )
                assert weights[side][is_valid].sum() == pytest.approx(expected_weight, abs=1e-4)
                neighbor_answer_count += side * sum(sample_sizes)
    assert neighbor_answer_count > 50


@pytest.mark.parametrize("objective", ["softmax", "sampled_softmax", "margin"])
@pytest.mark.parametrize("head_context", [True, False])
def test_bi_encoder_loss_decreases_under_each_objective(tiny_encoders, objective, head_context):
    triples = graphs.make_people_triples()
    processor = CabKgcProcessor.from_triples(
        triples, name_encoder=tiny_encoders["bert"], head_context=head_context
    )
    config = processor.default_config(parts=["product", "matcher"], objective=objective)
    model, batch = (
        CabKgcForTailPrediction(config).train(),
        CabKgcCollator(processor, config)(triples),
    )
    optimizer, losses = torch.optim.Adam(model.retriever.parts["matcher"].parameters(), 0.01), []
    for _ in range(10):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.95 * losses[0]


def test_bi_encoder_requires_names(train_quickly):
    with pytest.raises(cabkgc_hf.CabKgcError, match="matcher needs"):
        train_quickly(graphs.make_people_triples(), matcher_width=8)


@pytest.mark.slow
def test_high_effort_selects_larger_name_encoder_only_with_bi_encoder(
    tiny_encoders, tmp_path, monkeypatch
):
    small, large = tiny_encoders["bert"], tiny_encoders["distilbert"]
    monkeypatch.setattr(train_command, "LARGER_NAME_ENCODER", large)
    options = {"effort": 4, "epochs": 1, "folds": 1, "overwrite": True}

    def train_and_get_name_encoder(triples, **overrides):
        cabkgc_hf.train(triples, tmp_path / "model", **options, **overrides)
        return CabKgcProcessor.from_pretrained(tmp_path / "model").settings.name_encoder

    assert train_and_get_name_encoder(graphs.make_variant_triples()) == large
    assert train_and_get_name_encoder(graphs.make_variant_triples(), name_encoder=small) == small
    assert "MiniLM" in train_and_get_name_encoder(graphs.make_people_triples(20))
