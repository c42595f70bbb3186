import json

import graphs
import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModel, Trainer, TrainerControl, TrainerState

from cabkgc_hf import (
    CabKgcCollator,
    CabKgcError,
    CabKgcForTailPrediction,
    CabKgcProcessor,
    evaluate,
    predict,
    training_stages,
)
from cabkgc_hf.training.callbacks import ConvergenceCallback
from cabkgc_hf.training.collator import IndexedTriples

FAMILIES = ["bert", "roberta", "distilbert"]
TRIPLES = [
    ("p1", "born_in", "town 1"),
    ("p1", "speaks", "french"),
    ("p2", "speaks", "polish"),
    ("p2", "knows", "p1"),
]


@pytest.fixture
def make_processor(tiny_encoders):
    def build_processor(triples=TRIPLES, family="bert", **settings):
        return CabKgcProcessor.from_triples(triples, encoder=tiny_encoders[family], **settings)

    return build_processor


def get_training_texts(processor, triple):
    batch = CabKgcCollator(processor, processor.default_config())([triple])
    return [processor.tokenizer.decode(ids).replace(" [PAD]", "") for ids in batch["input_ids"]]


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({}, "[CLS] p1, born in, speaks, town 1, french [SEP] knows, p2, p1 [SEP]"),
        (
            {"relation_context": False},
            "[CLS] p1, born in, speaks, town 1, french [SEP] knows [SEP]",
        ),
        ({"head_context": False}, "[CLS] p1 [SEP] knows, p2, p1 [SEP]"),
        ({"head_context": False, "relation_context": False}, "[CLS] p1 [SEP] knows [SEP]"),
        ({"max_length": 12}, "[CLS] p1, town 1, french [SEP] knows [SEP]"),
    ],
)
def test_query_text_matches_context_settings(make_processor, settings, expected_text):
    assert make_processor(**settings).text(("p1", "knows")) == expected_text


def test_contexts_exclude_target_unless_another_triple_links_it(make_processor):
    target = ("p1", "speaks", "french")
    assert get_training_texts(make_processor(), target) == [
        "[CLS] p1, born in, town 1 [SEP] speaks, p2, polish [SEP]"
    ]
    parallel_edge_processor = make_processor(
        [*TRIPLES, ("p1", "knows", "french")], relation_context=False
    )
    assert get_training_texts(parallel_edge_processor, target) == [
        "[CLS] p1, born in, knows, town 1, french [SEP] speaks [SEP]"
    ]
    head_query = get_training_texts(make_processor(both_directions=True), target)[1]
    assert head_query == "[CLS] french [SEP] inverse of speaks, polish, p2 [SEP]"
    self_loop = ("p1", "knows", "p1")
    assert get_training_texts(make_processor([self_loop], both_directions=True), self_loop) == [
        "[CLS] p1 [SEP] knows [SEP]",
        "[CLS] p1 [SEP] inverse of knows [SEP]",
    ]


def test_names_are_not_truncated_or_parsed_as_special_tokens(make_processor):
    name = "[SEP] " + "french " * 30
    processor = make_processor(names={"p1": name}, max_length=16)
    ids = processor(("p1", "knows"))["input_ids"][0].tolist()
    assert ids.count(processor.tokenizer.sep_token_id) == 2
    assert processor.text(("p1", "knows")).count("french") == 30
    with pytest.raises(CabKgcError, match="too long"):
        make_processor(names={"p1": "french " * 600})


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_linear_layer_on_transformers_encoder(family, make_processor, tiny_encoders):
    processor = make_processor(family=family)
    model = CabKgcForTailPrediction(processor.default_config()).eval()
    inputs = processor([("p1", "knows"), ("french", "speaks")])
    assert not inputs["attention_mask"].all()
    input_keys = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    output = AutoModel.from_pretrained(tiny_encoders[family])(
        **{key: inputs[key] for key in input_keys}
    )
    pooled = output.last_hidden_state[:, 0] if family == "distilbert" else output.pooler_output
    table = model.retriever.parts["text"].table.weight * model.retriever.parts["text"].gain
    torch.testing.assert_close(model(**inputs).logits, pooled @ table[:, :-1].T + table[:, -1])


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_transformers_encoder(family, make_processor):
    processor = make_processor(graphs.make_random_triples(12, 3, 30), family=family)
    model = CabKgcForTailPrediction(processor.default_config()).train()
    retriever = model.retriever.parts["text"]
    torch.manual_seed(0)
    for weight in retriever.parameters():  # make biases nonzero and attention nonuniform
        weight.data += torch.randn_like(weight) * 0.2
    for module in retriever.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    triples = processor.graph.splits["train"].view(IndexedTriples)
    batch = CabKgcCollator(processor, model.config)(list(triples))
    assert (batch["attention_mask"] == 0).sum() > 32
    input_keys = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    output = retriever.transformer(**{key: batch[key] for key in input_keys})
    pooled = output.last_hidden_state[:, 0] if family == "distilbert" else output.pooler_output
    table = retriever.table.weight * retriever.gain
    reference_loss = cross_entropy(
        pooled @ table[:, :-1].T + table[:, -1], batch["labels"].flatten()
    )
    expected = torch.autograd.grad(reference_loss, list(retriever.parameters()))
    model(**batch).loss.backward()
    for weight, gradient in zip(retriever.parameters(), expected, strict=True):
        actual = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(actual, gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_encoder_dropout_module_affects_logits(family, make_processor):
    processor = make_processor(family=family)
    model = CabKgcForTailPrediction(processor.default_config()).eval()
    inputs = processor([("p1", "knows"), ("french", "speaks")])
    baseline_logits = model(**inputs).logits
    dropouts = [module for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    assert len(dropouts) == (5 if family == "distilbert" else 7)
    torch.manual_seed(0)
    for dropout in dropouts:
        dropout.train().p = 0.5
        assert not torch.equal(model(**inputs).logits, baseline_logits)
        dropout.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_encoder_family_trains_saves_and_predicts(family, train_quickly, tiny_encoders):
    settings = {"encoder": tiny_encoders[family], "max_length": 32, "learning_rate": 2e-3}
    model = train_quickly(graphs.make_people_splits(), epochs=3, **settings)
    report = evaluate(model)
    assert report["tail"]["hits@10"] == 1 and report["head"] is report["both"] is None
    result = predict(model, ("p1", "speaks"), show_text=True)
    assert "speaks" in result["text"] and len(result["answers"]) == 10
    with pytest.raises(CabKgcError, match="--both-directions"):
        predict(model, ("?", "speaks", "french"))


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("evidence", [True, False])
def test_ablation_options_work_with_both_recipes(recipe, evidence, train_quickly, tiny_encoders):
    settings = {"evidence": evidence, "head_context": False, "relation_context": False}
    if recipe == "paper":
        settings |= {"encoder": tiny_encoders["bert"], "both_directions": True}
    report = evaluate(train_quickly(graphs.make_people_splits(), **settings))
    assert report["protocol"]["evidence"] == evidence
    # Without contexts, only graph features link a person to a language in so few epochs.
    assert (report["tail"]["mrr"] > 0.85) == evidence


def test_default_hyperparameters_match_paper(make_processor, tmp_path):
    processor = make_processor(validation=TRIPLES[:1])
    config = processor.default_config(pretrained_encoder=None)
    config.encoder_config.update({"hidden_size": 768, "num_hidden_layers": 1})
    model = CabKgcForTailPrediction(config)
    args = Trainer(model, **next(training_stages(model, processor, output_dir=tmp_path))).args
    assert (args.learning_rate, args.train_batch_size, args.num_train_epochs) == (5e-5, 16, 30)
    assert args.weight_decay == 0 and args.hub_private_repo and config.objective == "softmax"


def test_training_stops_early_when_metrics_converge(train_quickly, tiny_encoders):
    data = {"train": TRIPLES[1:], "validation": TRIPLES[:1]}
    model = train_quickly(data, encoder=tiny_encoders["bert"], epochs=30, learning_rate=1e-9)
    assert json.loads((model / "training.json").read_text())["stages"][0]["epochs"] == 3


def test_training_continues_while_loss_changes_and_ranks_are_constant(train_quickly, tiny_encoders):
    triples = [(f"p{index}", "speaks", "french") for index in range(8)]
    data = {"train": [*triples[1:], ("p0", "knows", "p1")], "validation": triples[:1]}
    model = train_quickly(data, encoder=tiny_encoders["bert"], epochs=8, learning_rate=1e-4)
    log = json.loads((model / "training.json").read_text())["stages"][0]["log"]
    mrr_history = [entry["eval_mrr"] for entry in log if "eval_mrr" in entry]
    assert len(mrr_history) == 8 and mrr_history[-4:] == [1] * 4


@pytest.mark.parametrize("changing_metric", ["mrr", "hits@1", "hits@3", "hits@10", "loss"])
@pytest.mark.parametrize(
    ("values", "should_stop"),
    [
        ([0.3, 0.3], False),
        ([0.3, 0.25, 0.2], False),
        ([0.3, 0.2, 0.3], False),
        ([0.3, 0.3008, 0.3016], False),
        ([0.1, 0.3, 0.3005, 0.2998], True),
    ],
)
def test_early_stopping_requires_all_metrics_to_converge(changing_metric, values, should_stop):
    constant_metrics = {
        f"eval_{name}": 0.5 for name in ("mrr", "hits@1", "hits@3", "hits@10", "loss")
    }
    state = TrainerState(
        log_history=[constant_metrics | {f"eval_{changing_metric}": value} for value in values]
    )
    control = TrainerControl()
    ConvergenceCallback().on_evaluate(None, state, control)
    assert control.should_training_stop == should_stop


def test_masking_triple_matches_input_from_graph_without_it(make_processor):
    triples = graphs.make_random_triples(6, 3, 60)
    processor = make_processor(triples, both_directions=True)
    train = processor.graph.splits["train"]
    for row, queries in enumerate(processor.snapshot.build_queries(train)):
        expected_inputs = processor.create_snapshot(np.delete(train, row, 0)).build_inputs(
            queries[:, :2]
        )
        assert torch.equal(
            processor.snapshot.build_inputs(queries)["input_ids"], expected_inputs["input_ids"]
        )


def test_trained_model_is_rejected_as_encoder(people_model):
    with pytest.raises(CabKgcError, match="encoder"):
        CabKgcProcessor.from_triples(TRIPLES, encoder=str(people_model))
