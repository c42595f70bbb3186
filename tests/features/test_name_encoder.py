"""`NameEncoder` follows the sentence-transformers configuration files of its model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer, T5Config, T5EncoderModel

from cabkgc_hf import CabKgcError
from cabkgc_hf.features.text.name_encoder import NameEncoder

NAMES = ["Town 1", "a much longer name", "x", "Town 2"]
DENSE_SETTINGS = {"activation_function": "torch.nn.modules.activation.Tanh"}


@pytest.fixture
def create_encoder(tiny_encoders, tmp_path):
    """Return a function that copies a tiny encoder and adds the given modules and JSON files."""

    def write_encoder(modules, files=(), family="bert"):
        directory = shutil.copytree(tiny_encoders[family], tmp_path / "encoder")
        module_entries, files = (
            [{"path": "", "type": "sentence_transformers.models.Transformer"}],
            dict(files),
        )
        for index, (module_type, settings) in enumerate(modules, 1):
            class_path = (
                module_type if "." in module_type else f"sentence_transformers.models.{module_type}"
            )
            module_entries.append({"path": f"{index}_{module_type}", "type": class_path})
            files[f"{index}_{module_type}/config.json"] = settings
        for name, content in (files | {"modules.json": module_entries}).items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(json.dumps(content))
        return directory

    return write_encoder


def compute_reference_embeddings(directory, pool, texts=NAMES, loader=AutoModel):
    """Encode one text at a time, applying `pool` to its (tokens, hidden size) states."""
    tokenizer, model = AutoTokenizer.from_pretrained(directory), loader.from_pretrained(directory)
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(text)]))[0][0] for text in texts]
        return normalize(torch.stack([pool(tokens) for tokens in states]))


def pool_mean(tokens):
    return tokens.mean(0)


def assert_embeddings_equal(directory, expected, **options):
    torch.testing.assert_close(NameEncoder(str(directory), **options)(NAMES), expected)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda t: t[0]),
        ({"pooling_mode": "lasttoken"}, lambda t: t[-1]),
        ({"pooling_mode": "weightedmean"}, lambda t: sum(n * row for n, row in enumerate(t, 1))),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda t: torch.cat([t.max(0).values, pool_mean(t)]),
        ),
        (
            {"pooling_mode": ["mean_sqrt_len_tokens", "cls"]},
            lambda t: torch.cat([t.sum(0) / len(t) ** 0.5, t[0]]),
        ),
    ],
)
def test_declared_pooling_mode_is_applied(create_encoder, settings, pool):
    directory = create_encoder([("Pooling", settings)])
    assert_embeddings_equal(directory, compute_reference_embeddings(directory, pool))


def test_layers_apply_in_order_before_truncate_dim(create_encoder):
    modules = [("Pooling", {}), ("Normalize", {}), ("Dense", DENSE_SETTINGS)]
    directory = create_encoder(modules, {"config_sentence_transformers.json": {"truncate_dim": 6}})
    layer = torch.nn.Linear(32, 8)
    save_file(layer.state_dict(prefix="linear."), directory / "3_Dense/model.safetensors")
    assert_embeddings_equal(
        directory,
        compute_reference_embeddings(
            directory, lambda t: layer(normalize(pool_mean(t), dim=0)).tanh()[:6]
        ),
    )


@pytest.mark.parametrize(("include_prompt", "skipped"), [(True, 0), (False, 3)])
def test_default_prompt_is_prepended(create_encoder, include_prompt, skipped):
    prompts = {"prompts": {"query": "x ", "name": "a: "}, "default_prompt_name": "name"}
    pooling = {"include_prompt": include_prompt}
    directory = create_encoder(
        [("Pooling", pooling)], {"config_sentence_transformers.json": prompts}
    )
    texts = [f"a: {name}" for name in NAMES]
    assert_embeddings_equal(
        directory,
        compute_reference_embeddings(directory, lambda tokens: pool_mean(tokens[skipped:]), texts),
    )


def test_do_lower_case_and_max_seq_length_are_applied(create_encoder):
    # Six one-letter tokens and two special tokens.
    settings = {"do_lower_case": True, "max_seq_length": 8}
    directory = create_encoder(
        [("Pooling", {})], {"sentence_bert_config.json": settings}, "roberta"
    )
    assert_embeddings_equal(
        directory,
        compute_reference_embeddings(directory, pool_mean, [name.lower()[:6] for name in NAMES]),
    )


def test_t5_model_runs_without_decoder(create_encoder):
    directory = create_encoder([("Pooling", {})])
    config = T5Config(vocab_size=500, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    T5EncoderModel(config).save_pretrained(directory)
    config.is_encoder_decoder = True  # as in the published sentence-t5 models
    config.save_pretrained(directory)
    assert_embeddings_equal(
        directory, compute_reference_embeddings(directory, pool_mean, loader=T5EncoderModel)
    )


def test_plain_model_and_mean_pooled_option_use_mean_pooling(create_encoder, tiny_encoders):
    expected = compute_reference_embeddings(tiny_encoders["bert"], pool_mean)
    assert_embeddings_equal(tiny_encoders["bert"], expected)
    directory = create_encoder([("Pooling", {"pooling_mode": "cls"}), ("LSTM", {})])
    assert_embeddings_equal(directory, expected, mean_pooled=True)


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([], "made of Transformer\\."),
        ([("Pooling", {}), ("LSTM", {})], "Pooling, LSTM"),
        ([("custom_code.Pooling", {})], "custom_code.Pooling"),
        ([("Pooling", {"pooling_mode": "median"})], "pools by 'median'"),
        ([("Pooling", [])], "unknown form"),
        ([("Pooling", {}), ("Dense", DENSE_SETTINGS)], "no 2_Dense/model.safetensors"),
        ([("Pooling", {}), ("Dense", {"activation_function": "my.Swish"})], "my.Swish"),
        ([("Pooling", {}), ("Dense", {"use_residual": True})], "use_residual"),
    ],
)
def test_unsupported_configuration_is_rejected(create_encoder, modules, cause):
    with pytest.raises(CabKgcError, match=f"cannot be used.*{cause}"):
        NameEncoder(str(create_encoder(modules)))
