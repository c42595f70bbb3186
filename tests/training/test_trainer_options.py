"""Tests for `Trainer` options, with `training_stages` and with custom `TrainingArguments`."""

import graphs
import numpy as np
import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

from cabkgc_hf import (
    CabKgcCollator,
    CabKgcError,
    CabKgcForTailPrediction,
    CabKgcProcessor,
    EncoderMetrics,
    evaluate,
    training_stages,
)
from cabkgc_hf.models.losses import reranking_loss, smooth_answer_labels

SPLITS = graphs.make_people_splits()


def create_model(**config):
    set_seed(0)
    processor = CabKgcProcessor.from_triples(**SPLITS, name_encoder=None)
    config = processor.default_config(product_width=16, reader_width=16, **config)
    return CabKgcForTailPrediction(config), processor


def train_all_stages(
    output_directory, run_stage=lambda model, stage: Trainer(model, **stage).train(), **arguments
):
    model, processor = create_model()
    options = {"folds": 1, "num_train_epochs": 2, "disable_tqdm": True} | arguments
    for stage in training_stages(model, processor, output_dir=output_directory, **options):
        run_stage(model, stage)
    return model


def create_trainer(
    output_directory, trainer_class=Trainer, use_model_init=False, metrics=True, **arguments
):
    model, processor = create_model()
    options = {"learning_rate": 0.02, "per_device_train_batch_size": 64, "save_strategy": "no"}
    return trainer_class(
        **{"model_init": lambda: create_model()[0]} if use_model_init else {"model": model},
        args=TrainingArguments(output_directory, **options | arguments),
        data_collator=CabKgcCollator(processor, model.config),
        train_dataset=SPLITS["train"],
        eval_dataset=SPLITS["validation"],
        **EncoderMetrics(processor).trainer_options() if metrics else {},
    )


def assert_same_weights(model, other):
    masked_fingerprint = {"fingerprint": torch.tensor(0)}  # saving overwrites this buffer
    states = model.state_dict() | masked_fingerprint, other.state_dict() | masked_fingerprint
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Return a model trained with default options, and the directory of its checkpoints."""
    output_directory = tmp_path_factory.mktemp("baseline")
    return train_all_stages(output_directory, save_strategy="epoch"), output_directory


def test_finished_stages_are_resumed(baseline):
    model, output_directory = baseline

    def resume_stage(model, stage):
        assert Trainer(model, **stage).train(resume_from_checkpoint=True).training_loss == 0

    resumed = train_all_stages(output_directory, resume_stage, save_strategy="epoch")
    assert_same_weights(resumed.retriever, model.retriever)
    assert_same_weights(resumed.reranker, model.reranker)
    assert resumed.calibrator.held_out_network.fitted


def test_model_init_continues_from_previous_stage(baseline, tmp_path):
    def run_stage(model, stage):
        trainer = Trainer(model_init=lambda: CabKgcForTailPrediction(model.config), **stage)
        trainer.add_callback(ReseedCallback())
        trainer.train()
        trainer.save_model()
        assert_same_weights(trainer.model, model)

    model = train_all_stages(tmp_path, run_stage)
    assert_same_weights(model.retriever, baseline[0].retriever)
    assert_same_weights(model.reranker, baseline[0].reranker)
    assert evaluate(tmp_path)["protocol"]["evidence"]

    def run_with_other_config(model, stage):
        Trainer(model_init=lambda: create_model(gate_width=4)[0], **stage).train()

    with pytest.raises(CabKgcError, match="same config"):
        train_all_stages(tmp_path, run_with_other_config)


class ReseedCallback(TrainerCallback):
    """Resets the seed, since model initialization consumes random numbers and affects dropout."""

    def on_train_begin(self, args, state, control, **kwargs):
        set_seed(args.seed)


def test_replacing_callbacks_gives_identical_model(baseline, tmp_path):
    model = train_all_stages(
        tmp_path, lambda model, stage: Trainer(model, **stage | {"callbacks": []}).train()
    )
    assert_same_weights(model, baseline[0])


def test_drop_last_keeps_validation_queries_and_single_batch(tmp_path):
    def run_stage(model, stage):
        trainer = Trainer(model, **stage)
        batch_count = len(stage["train_dataset"]) // trainer.args.train_batch_size
        assert trainer.train().global_step == max(batch_count, 1) * trainer.args.num_train_epochs
        assert trainer.evaluate()["eval_count"] == 30

    sizes = {"per_device_eval_batch_size": 16, "per_device_train_batch_size": 10_000}
    train_all_stages(tmp_path, run_stage, dataloader_drop_last=True, **sizes)
    trainer = create_trainer(tmp_path, dataloader_drop_last=True, num_train_epochs=1)
    assert trainer.train().global_step == len(SPLITS["train"]) // 64
    assert trainer.evaluate()["eval_count"] == 30


@pytest.mark.parametrize("batch_size", [4, 6, 15, 30])
def test_predict_returns_one_row_per_query(batch_size, tmp_path):
    trainer = create_trainer(tmp_path, metrics=False, per_device_eval_batch_size=batch_size)
    output = trainer.predict(SPLITS["validation"])
    batch = trainer.data_collator(SPLITS["validation"])
    expected = trainer.model(**batch)
    np.testing.assert_allclose(output.predictions, expected.logits, atol=1e-4)
    assert output.label_ids.tolist() == batch["labels"].flatten().tolist()
    assert output.label_ids.shape == (30,)
    assert output.metrics["test_loss"] == pytest.approx(expected.loss.item(), abs=1e-5)


def test_loss_logs_include_gradient_norm(tmp_path):
    trainer = create_trainer(tmp_path, max_grad_norm=0, max_steps=7, logging_steps=3)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert len(logs) >= 2 and all(log["grad_norm"] > 0 for log in logs)


def test_label_smoothing_reduces_retriever_confidence(tmp_path):
    mean_max_probabilities = []
    for smoothing in (0.0, 0.4):
        trainer = create_trainer(tmp_path, label_smoothing_factor=smoothing, num_train_epochs=8)
        trainer.train()
        assert trainer.evaluate()["eval_mrr"] > 0.2
        trainer.model.remove_reranker()
        logits = trainer.model(**trainer.data_collator(SPLITS["train"])).logits
        mean_max_probabilities.append(logits.softmax(1).amax(1).mean())
    assert mean_max_probabilities[1] < 0.8 * mean_max_probabilities[0]


def test_label_smoothing_applies_to_training_stages(baseline, tmp_path):
    model = train_all_stages(tmp_path, label_smoothing_factor=0.1)
    assert model.reranker.trained and not torch.equal(
        model.reranker.last, baseline[0].reranker.last
    )
    assert torch.equal(model.retriever.seen, baseline[0].retriever.seen)


def test_label_smoothing_matches_torch_cross_entropy():
    set_seed(0)
    logits, labels = torch.randn(1, 6), torch.tensor([[1, 0, -1, 0, 1, 0]])
    candidate_logits = logits[0, torch.tensor([[0, 1, 3, 5], [4, 1, 3, 5]])]
    targets = torch.zeros(2, dtype=torch.long)
    expected = torch.nn.functional.cross_entropy(
        candidate_logits, targets, reduction="sum", label_smoothing=0.2
    )
    torch.testing.assert_close(reranking_loss(logits, labels, 0.2), expected)
    answers = smooth_answer_labels(
        torch.tensor([[1, -1]] * 20_000), torch.tensor([0, 1, 3, 4]), 0.2
    )
    frequencies = answers[:, 0].bincount() / len(answers)
    assert frequencies.tolist() == pytest.approx([0.05, 0.85, 0, 0.05, 0.05], abs=0.01)
    assert (answers[:, 1] == -1).all()


class CustomTrainer(Trainer):
    loss_call_count = 0

    def compute_loss(self, *arguments, **options):
        self.loss_call_count += 1
        return super().compute_loss(*arguments, **options)


@pytest.mark.parametrize("use_model_init", [False, True])
def test_one_of_several_gpus_is_used(use_model_init, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    trainer = create_trainer(tmp_path, CustomTrainer, use_model_init, num_train_epochs=1)
    assert trainer.train().global_step == trainer.loss_call_count == -(-len(SPLITS["train"]) // 64)
    assert not isinstance(trainer.model_wrapped, torch.nn.DataParallel)
    assert isinstance(trainer, CustomTrainer) and trainer.evaluate()["eval_count"] == 30
    stage = next(training_stages(*create_model(), output_dir=tmp_path, use_cpu=False))
    assert stage["args"].n_gpu == 1
    unrelated_trainer = Trainer(torch.nn.Linear(1, 1), TrainingArguments(tmp_path))
    assert type(unrelated_trainer) is Trainer and unrelated_trainer.args.n_gpu == 2
