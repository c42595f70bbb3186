import graphs
import pytest
import torch

from cabkgc_hf import CabKgcConfig, CabKgcError, CabKgcForTailPrediction, CabKgcProcessor
from cabkgc_hf.checkpoint.migrations import ADDED_CONFIG_FIELDS


@pytest.fixture(scope="module")
def processor(tiny_encoders):
    triples = graphs.make_people_triples()
    processor = CabKgcProcessor.from_triples(triples, name_encoder=tiny_encoders["bert"])
    processor.set_statistics(processor.snapshot.fit_statistics())
    return processor


@pytest.mark.parametrize("name", ADDED_CONFIG_FIELDS)
def test_field_changes_the_meaning_of_weights_and_is_saved_with_them(name, processor, tmp_path):
    torch.manual_seed(0)
    default, changed = (
        CabKgcForTailPrediction(processor.default_config(matcher_width=8, **overrides)).eval()
        for overrides in ({}, {name: 2})
    )
    for weight in default.retriever.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    default.retriever.seen.fill_(True)
    default.reranker.trained.fill_(True)
    default.reranker.strength.fill_(1)
    changed.load_state_dict(default.state_dict())
    changed.save_pretrained(tmp_path)
    reloaded = CabKgcForTailPrediction.from_pretrained(tmp_path)
    with torch.no_grad():
        default_logits, changed_logits, reloaded_logits = (
            model(**processor([("p1", "speaks")])).logits for model in (default, changed, reloaded)
        )
    assert not torch.allclose(changed_logits, default_logits, atol=1e-3)
    torch.testing.assert_close(reloaded_logits, changed_logits)


@pytest.mark.parametrize("value", [0.0, float("nan"), 1e9])
def test_scale_out_of_range_is_rejected(value):
    with pytest.raises(CabKgcError, match="complex_embedding_scale must be at least"):
        CabKgcConfig(complex_embedding_scale=value)
