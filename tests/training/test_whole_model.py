"""Tests that `forward` gives the final logits, and that one Trainer run trains the whole model."""

import pickle

import graphs
import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainingArguments, pipeline, set_seed

import cabkgc_hf
from cabkgc_hf import (
    CabKgcCollator,
    CabKgcError,
    CabKgcForTailPrediction,
    CabKgcProcessor,
    RankingMetrics,
)
from cabkgc_hf.training.folds import create_folds

SPLITS = graphs.make_people_splits()
QUERIES = [("p0", "knows", "?"), ("?", "speaks", "french"), ("p3", "speaks", "?")]


def build_dataset(triples):
    return Dataset.from_list([{"head": h, "relation": r, "tail": t} for h, r, t in triples])


def create_model(splits=SPLITS, **settings):
    set_seed(0)
    processor = CabKgcProcessor.from_triples(**splits, name_encoder=None, **settings)
    return CabKgcForTailPrediction(processor.default_config(product_width=16)), processor


def create_trainer(model, processor, directory, triples=SPLITS["train"], metrics=None, **arguments):
    defaults = {"learning_rate": 0.007, "per_device_train_batch_size": 64, "save_strategy": "no"}
    return Trainer(
        model,
        TrainingArguments(directory, **defaults | arguments),
        CabKgcCollator(processor, model.config),
        triples if isinstance(triples, torch.utils.data.Dataset) else build_dataset(triples),
        processing_class=processor,
        **RankingMetrics(processor).trainer_options() if metrics is None else metrics,
    )


def copy_weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """Return the output of one run. Its candidate set is small, so that some ranks exceed 1."""
    directory = tmp_path_factory.mktemp("one-run")
    trainer = create_trainer(*create_model(shortlist=3), directory, save_strategy="epoch")
    trainer.train()
    trainer.save_model()
    return directory


@pytest.fixture(params=["untrained", "new", "trained"])
def loaded(request, trained_directory):
    if request.param == "untrained":
        return cabkgc_hf.load(SPLITS, name_encoder=None)
    return cabkgc_hf.load(create_model() if request.param == "new" else trained_directory)


def test_logits_are_the_scores_of_predict(loaded):
    logits = loaded.model(**loaded.processor(QUERIES)).logits
    assert logits.shape == (len(QUERIES), len(loaded.graph.entities)) and logits.isfinite().all()
    predictions = loaded.predict(QUERIES, one_end=True, include_known=True, top_k=logits.shape[1])
    for row, prediction in zip(logits.tolist(), predictions, strict=True):
        scores = {answer["entity"]: answer["score"] for answer in prediction["answers"]}
        expected = {loaded.model.config.id2label[index]: logit for index, logit in enumerate(row)}
        assert scores == pytest.approx(expected, abs=1e-4)


def test_new_model_ranks_as_no_training_does():
    reports = (
        cabkgc_hf.evaluate(create_model(), one_end=True),
        cabkgc_hf.evaluate(SPLITS, name_encoder=None, one_end=True),
    )
    assert reports[0]["both"] == reports[1]["both"] and reports[0]["tail"]["mrr"] > 0.9


def test_logits_do_not_depend_on_held_out_triples():
    other_splits = SPLITS | {
        "validation": [("p0", "knows", "p7")],
        "test": [("p3", "speaks", "p1")],
    }
    (model, processor), (other_model, other_processor) = map(create_model, (SPLITS, other_splits))
    assert torch.equal(
        model(**processor(QUERIES)).logits, other_model(**other_processor(QUERIES)).logits
    )


def test_hook_sees_the_queries_of_every_interface(loaded):
    seen = set()

    def record_queries(module, args, kwargs, output):
        seen.update(zip(kwargs["head"].tolist(), kwargs["relation"].tolist(), strict=True))

    loaded.model.register_forward_hook(record_queries, with_kwargs=True)
    task = pipeline("tail-prediction", model=loaded.model, processor=loaded.processor)
    triple = SPLITS["test"][0]
    for call in (
        lambda: loaded.predict(triple[:2]),
        lambda: task(triple[:2]),
        lambda: loaded.score(triple),
        loaded.evaluate,
    ):
        seen.clear()
        call()
        assert loaded.processor.encode_query(triple[:2])[:2] in seen


def test_one_run_trains_all_modules_and_its_last_checkpoint_is_whole(trained_directory):
    model = cabkgc_hf.load(trained_directory).model
    assert model.reranker.trained and model.reranker.last.any()
    assert not torch.equal(model.calibrator.mean, create_model()[0].calibrator.mean)
    last_step = max(int(path.name.split("-")[1]) for path in trained_directory.glob("checkpoint-*"))
    last_model = cabkgc_hf.load(trained_directory / f"checkpoint-{last_step}").model
    torch.testing.assert_close(last_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_retriever_never_trains_on_the_fold(tmp_path, monkeypatch):
    (model, processor), trained = create_model(), set()
    compute_loss = model.retriever.compute_loss

    def record_triples(inputs, answers, negatives):
        trained.update(map(tuple, torch.stack([*inputs[:2], answers[:, 0]], 1).tolist()))
        return compute_loss(inputs, answers, negatives)

    monkeypatch.setattr(model.retriever, "compute_loss", record_triples)
    # With a batch of 2, some batches have only held-out triples.
    create_trainer(
        model, processor, tmp_path, num_train_epochs=1, per_device_train_batch_size=2
    ).train()
    graph = processor.graph
    (is_held_out,) = create_folds(graph, graph.splits["validation"], 1, seed=42)
    is_trained = [tuple(triple) in trained for triple in graph.splits["train"].tolist()]
    assert is_held_out.any() and is_trained == (~is_held_out).tolist()


@pytest.mark.parametrize(("seed", "is_fitted"), [(42, True), (1, False)])
def test_unfinished_checkpoint_fits_reranker_only_on_its_own_fold(
    seed, is_fitted, trained_directory, tmp_path
):
    loaded = cabkgc_hf.load(min(trained_directory.glob("checkpoint-?")))
    assert not loaded.model.reranker.trained
    create_trainer(loaded.model, loaded.processor, tmp_path, max_steps=2, seed=seed).train()
    assert bool(loaded.model.reranker.trained) == is_fitted


@pytest.mark.parametrize("split", ["test", "validation"])
def test_ranking_metrics_match_evaluate(split, loaded, tmp_path):
    metrics = RankingMetrics(loaded.processor, split)
    trainer = create_trainer(
        loaded.model, loaded.processor, tmp_path, metrics=metrics.trainer_options()
    )
    expected = loaded.evaluate(split=split, one_end=True)["both"]
    for results in (
        trainer.evaluate(build_dataset(SPLITS[split]), metric_key_prefix="test"),
        trainer.predict(metrics.dataset).metrics,
    ):
        assert {name: results[f"test_{name}"] for name in expected} == pytest.approx(expected)


def test_trainer_does_not_read_triples_that_a_hash_split_holds_out(tmp_path):
    triples = [(f"a{n}", "next", f"b{n * 37 % 200}") for n in range(200)]
    loaded = cabkgc_hf.load(triples, name_encoder=None)
    trainer = create_trainer(loaded.model, loaded.processor, tmp_path, triples)
    mean_rank = trainer.evaluate(RankingMetrics(loaded.processor).dataset)["eval_mr"]
    assert mean_rank == pytest.approx(loaded.evaluate(one_end=True)["both"]["mr"])


def test_ordinary_compute_metrics_gets_logits_and_labels(trained_directory, load_module, tmp_path):
    loaded, module = cabkgc_hf.load(trained_directory), load_module("kgc_ranking")

    def compute_metrics(prediction):
        logits, labels = prediction
        answer_logits = logits[np.arange(len(labels)), labels, None]
        ranks = ((logits > answer_logits).sum(1) + (logits >= answer_logits).sum(1) + 1) / 2
        return module.compute(ranks=ranks)

    metrics = {"compute_metrics": compute_metrics}
    trainer = create_trainer(loaded.model, loaded.processor, tmp_path, metrics=metrics)
    expected = loaded.evaluate(one_end=True, raw=True)["both"]["mrr"]
    assert trainer.evaluate(build_dataset(SPLITS["test"]))["eval_mrr"] == pytest.approx(expected)


@pytest.mark.parametrize("batched", [False, True])
def test_dataset_map_names_the_collator(batched):
    with pytest.raises(CabKgcError, match="CabKgcCollator"):
        build_dataset(SPLITS["test"]).map(create_model()[1], batched=batched)


class EndlessTriples(torch.utils.data.IterableDataset):
    def __init__(self, triples):
        self.triples = triples

    def __iter__(self):
        while True:
            yield from self.triples


@pytest.mark.parametrize("wrap", [list, EndlessTriples])
def test_fine_tuning_adds_triples_and_freezes_reranker_and_calibrator(
    wrap, trained_directory, tmp_path
):
    loaded, new_triple = cabkgc_hf.load(trained_directory), ("p0", "knows", "french")
    model, triples = loaded.model, [new_triple, *SPLITS["test"][:4]]
    frozen = [copy_weights(module) for module in (model.reranker, model.calibrator)]
    retriever_weights = copy_weights(model.retriever)
    trainer = create_trainer(model, loaded.processor, tmp_path, wrap(triples), max_steps=2)
    trainer.evaluate(triples)
    assert not loaded.score(new_triple)["known"]
    trainer.train()
    trainer.save_model()
    assert cabkgc_hf.score(tmp_path, new_triple)["known"]
    report = cabkgc_hf.evaluate(tmp_path, one_end=True)
    assert report["protocol"]["left_out_as_trained_on"] == 4
    assert trainer.evaluate(SPLITS["test"])["eval_count"] == report["both"]["count"]
    with pytest.raises(CabKgcError, match="trained on"):
        trainer.evaluate(SPLITS["test"][:4])
    for weights, module in zip(frozen, (model.reranker, model.calibrator), strict=True):
        torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert any(
        not tensor.equal(retriever_weights[name])
        for name, tensor in model.retriever.state_dict().items()
    )


def test_fine_tuning_on_a_new_entity_names_add(trained_directory, tmp_path):
    loaded = cabkgc_hf.load(trained_directory)
    with pytest.raises(CabKgcError, match=r"'Zoe'.*`add`"):
        create_trainer(loaded.model, loaded.processor, tmp_path, [("Zoe", "knows", "p0")]).train()


def test_data_loader_workers_return_the_graph_by_reference(tmp_path):
    model, processor = create_model()
    trainer = create_trainer(model, processor, tmp_path, dataloader_num_workers=1, max_steps=2)
    trainer.train()
    expected = cabkgc_hf.evaluate((model, processor), one_end=True)["both"]["mrr"]
    assert trainer.evaluate(SPLITS["test"])["eval_mrr"] == pytest.approx(expected)
    graph = pickle.loads(pickle.dumps(trainer.data_collator))(SPLITS["test"])["graph"]
    assert len(message := pickle.dumps(graph)) < 500  # as from a spawned worker
    assert pickle.loads(message).get_snapshot() is processor.evaluation_snapshot


@pytest.fixture(scope="module")
def symmetric_model(tmp_path_factory):
    """Return a model of random symmetric pairs, and the reverses of its test triples."""
    pairs = np.random.default_rng(0).permutation(400).reshape(-1, 2) % 80
    triples = sorted(
        {(f"e{min(pair)}", "likes", f"e{max(pair)}") for pair in pairs if np.ptp(pair)}
    )
    reverses = [triple[::-1] for triple in triples]
    train = [triple for rows in (triples, reverses) for i, triple in enumerate(rows) if i % 10]
    model, processor = create_model({"train": train, "test": triples[::10]})
    create_trainer(
        model, processor, tmp_path_factory.mktemp("symmetric"), train, max_steps=2
    ).train()
    return cabkgc_hf.load((model, processor)), reverses[::10]


def test_equivalents_of_test_triples_reach_neither_metrics_nor_weights(symmetric_model, tmp_path):
    loaded, reverses = symmetric_model
    weights, extended = copy_weights(loaded.model), loaded.add(reverses)
    expected = extended.evaluate(one_end=True)["both"]["mrr"]
    metrics = RankingMetrics(extended.processor)
    trainer = create_trainer(extended.model, extended.processor, tmp_path, reverses)
    assert trainer.evaluate(metrics.dataset)["eval_mrr"] == pytest.approx(expected)
    trainer.train()
    torch.testing.assert_close(
        extended.model.retriever.state_dict(), loaded.model.retriever.state_dict(), rtol=0, atol=0
    )
    assert extended.evaluate(one_end=True)["both"]["mrr"] == pytest.approx(expected)
    trainer = create_trainer(extended.model, extended.processor, tmp_path, reverses)
    trainer.train_dataset = metrics.dataset
    trainer.train()
    torch.testing.assert_close(loaded.model.state_dict(), weights, rtol=0, atol=0)


def test_rows_marked_as_false_are_not_trained_on(tmp_path):
    (model, processor), false_triple = create_model(), ("p0", "knows", "french")
    trainer = create_trainer(model, processor, tmp_path, max_steps=1)
    dataset = build_dataset([*SPLITS["train"], false_triple])
    trainer.train_dataset = dataset.add_column("label", [1] * len(SPLITS["train"]) + [0])
    trainer.train()
    assert not cabkgc_hf.score((model, processor), false_triple)["known"]
