"""Tests for training with the Transformers `Trainer`, as user code calls it."""

import json

import graphs
import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainingArguments, set_seed

from cabkgc_hf import (
    CabKgcCollator,
    CabKgcError,
    CabKgcForTailPrediction,
    CabKgcProcessor,
    EncoderMetrics,
    evaluate,
    predict,
    training_stages,
)

SPLITS = graphs.make_people_splits()


def create_model(settings=(), **config):
    set_seed(0)
    processor = CabKgcProcessor.from_triples(**SPLITS, name_encoder=None, **dict(settings))
    return CabKgcForTailPrediction(processor.default_config(**config)), processor


def build_dataset(triples):
    return Dataset.from_list([{"head": h, "relation": r, "tail": t} for h, r, t in triples])


def test_stages_report_filtered_metrics_and_last_stage_matches_evaluate(tmp_path):
    model, processor = create_model({"shortlist": 3})
    processor.graph.splits["test"] = processor.graph.splits["test"][:0]  # so the filters agree
    metrics_by_stage = {}
    for stage in training_stages(
        model, processor, output_dir=tmp_path, folds=1, num_train_epochs=3
    ):
        trainer = Trainer(model, **stage)
        trainer.train()
        metrics_by_stage[trainer.args.run_name] = trainer.evaluate()
    assert list(metrics_by_stage) == ["encoder", "last pass"]
    assert all(
        0 < metrics["eval_mrr"] <= 1 and metrics["eval_count"] == 30
        for metrics in metrics_by_stage.values()
    )
    trainer.save_model()
    final_report = evaluate(tmp_path, split="validation", one_end=True)
    assert metrics_by_stage["last pass"]["eval_mr"] == pytest.approx(final_report["both"]["mr"])
    assert final_report["protocol"]["evidence"] and final_report["both"]["hits@3"] < 1
    assert all(weight.requires_grad for weight in model.parameters())


def test_skipping_a_stage_raises_error(tmp_path):
    with pytest.raises(CabKgcError, match="train each before"):
        list(training_stages(*create_model(), output_dir=tmp_path))


@pytest.mark.parametrize("objective", ["softmax", "sampled_softmax", "margin"])
def test_plain_triples_and_custom_arguments_train_retriever(objective, tmp_path):
    overrides = {} if objective == "softmax" else {"num_negatives": 40}
    model, processor = create_model({"evidence": False}, objective=objective, **overrides)
    initial_mrr = evaluate((model, processor))["tail"]["mrr"]
    trainer = Trainer(
        model,
        TrainingArguments(
            tmp_path,
            learning_rate=0.007,
            num_train_epochs=12,
            per_device_train_batch_size=64,
            per_device_eval_batch_size=4,
            save_strategy="no",
            use_cpu=True,
        ),
        CabKgcCollator(processor, model.config),
        build_dataset(SPLITS["train"]),
        build_dataset(SPLITS["validation"]),
        processing_class=processor,
        **EncoderMetrics(processor).trainer_options(),
    )
    trainer.train()
    assert trainer.evaluate()["eval_count"] == 2 * len(SPLITS["validation"])
    trainer.save_model()
    report = evaluate(tmp_path)
    assert report["tail"]["mrr"] > 0.7 > 0.3 > initial_mrr
    assert not report["protocol"]["evidence"]
    logits = model.eval()(**processor(("p0", "knows"))).logits[0]
    top_answer = predict(tmp_path, ("p0", "knows"), include_known=True, one_end=True)["answers"][0]
    assert top_answer["score"] == pytest.approx(logits.max().item(), abs=1e-4)


def test_resumed_stage_matches_uninterrupted_stage(tmp_path):
    weights = []
    for resume in (None, str(tmp_path / "_stages" / "1" / "checkpoint-7")):
        model, processor = create_model(num_negatives=30)
        options = {"save_strategy": "steps", "save_steps": 7, "max_steps": 12}
        options["per_device_train_batch_size"] = 100  # so that step 7 lies within an epoch
        stages = training_stages(model, processor, output_dir=tmp_path, **options)
        Trainer(model, **next(stages)).train(resume_from_checkpoint=resume)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_diverged_run_raises_error_and_writes_no_output(train_quickly, tmp_path):
    for data in (SPLITS, {"train": SPLITS["train"]}):
        with pytest.raises(CabKgcError, match="learning rate"):
            train_quickly(data, learning_rate=1e20)
    assert not list(tmp_path.glob("model-?"))


def test_negative_sampling_frequency_matches_reported_probability():
    model, processor = create_model(num_negatives=20)
    estimate, trial_count = torch.zeros(len(processor.graph.entities)), 1500
    for seed in range(trial_count):
        batch = CabKgcCollator(processor, model.config, seed=seed)(SPLITS["train"][:1])
        estimate[batch["negatives"]] += (-batch["negative_log_chance"]).exp() / trial_count
    assert 0.7 < estimate.min() < estimate.max() < 1.3


def test_uniform_negative_weight_is_entity_count_over_sample_size():
    model, processor = create_model(num_negatives=20, negatives_by_popularity=0.0)
    batch = CabKgcCollator(processor, model.config)(SPLITS["train"][:1])
    scale = (-batch["negative_log_chance"]).exp().tolist()
    assert scale == pytest.approx([len(processor.graph.entities) / 20] * 20)


def test_margin_negatives_exclude_known_triples():
    model, processor = create_model(objective="margin", num_negatives=90)
    triple = next(triple for triple in SPLITS["train"] if triple[1] == "speaks")
    batch, ids = CabKgcCollator(processor, model.config)([triple]), processor.graph.entities.ids
    negative_ids = [ids[index] for index in batch["negatives"]]
    known = [(entity, *triple[1:]) in SPLITS["train"] for entity in negative_ids]
    assert batch["negative_excluded"][1].tolist() == known and sum(known) > 5


def test_collator_treats_integer_array_as_ids_not_indices():
    triples = np.array([[1000, 5, 2], [2, 5, 30]])
    processor = CabKgcProcessor.from_triples(triples, name_encoder=None)
    batch = CabKgcCollator(processor, processor.default_config())(list(triples))
    assert [processor.graph.entities.ids[n] for n in batch["head"]] == ["1000", "2", "2", "30"]


def test_checkpoints_of_all_stages_are_whole_and_need_the_same_graph(tmp_path):
    model, processor = create_model()
    for stage in training_stages(
        model, processor, output_dir=tmp_path, effort=0.05, save_strategy="epoch"
    ):
        Trainer(model, **stage).train()
    assert all(evaluate(path)["protocol"]["evidence"] for path in tmp_path.rglob("checkpoint-*"))
    assert list(tmp_path.glob("checkpoint-*")) and list(tmp_path.glob("_stages/1/checkpoint-*"))
    assert evaluate((model, create_model()[1]))["both"] == evaluate((model, processor))["both"]
    renamed = [(h + "!", r, t + "!") for h, r, t in graphs.make_people_triples()]
    with pytest.raises(CabKgcError, match="other entities"):
        evaluate((model, CabKgcProcessor.from_data(renamed, name_encoder=None)))
    model.reranker.trained.fill_(False)
    with pytest.raises(CabKgcError, match="trained already"):
        next(training_stages(model, processor, output_dir=tmp_path))


def test_effort_scales_total_epochs_up_and_down(train_quickly):
    def count_epochs(effort):
        model = train_quickly(
            graphs.make_people_triples(20), effort=effort, epochs=None, folds=None
        )
        stages = json.loads((model / "training.json").read_text())["stages"]
        return sum(stage["epochs"] for stage in stages if stage["name"].startswith("encoder"))

    assert [count_epochs(effort) for effort in (0.25, 1, 2)] == pytest.approx([2, 8, 16], rel=0.05)
