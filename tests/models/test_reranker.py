import pytest
import torch

from cabkgc_hf import CabKgcConfig, CabKgcForTailPrediction
from cabkgc_hf.models.losses import softmax_loss
from cabkgc_hf.models.retrievers.complex import ComplEx


@pytest.fixture
def model():
    torch.manual_seed(0)
    return CabKgcForTailPrediction(
        CabKgcConfig(evidence_columns=[f"toy.{n}" for n in range(5)])
    ).eval()


def rerank(model, features, candidate_set_size):
    candidate_mask = (torch.arange(features.shape[1]) < candidate_set_size).expand(
        len(features), -1
    )
    return model.rerank_candidates(torch.tensor([0, 1]), features, candidate_mask, None)


def test_untrained_reranker_returns_retriever_logits(model):
    features = torch.randn(2, 7, len(model.retriever.schema) + 5)
    torch.testing.assert_close(rerank(model, features, 7), model.retriever.extract_logits(features))


def test_candidates_outside_mask_do_not_change_other_scores(model):
    for weight in model.reranker.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    features = torch.randn(2, 7, len(model.retriever.schema) + 5)
    baseline, extended = rerank(model, features[:, :4], 4), rerank(model, features, 4)
    torch.testing.assert_close(extended[:, :4], baseline)
    assert not torch.allclose(rerank(model, features, 7)[:, :4], baseline)


def compute_first_column_loss(logits):
    return softmax_loss(logits[:, 0], torch.arange(len(logits)), logits[:, 1:])


@pytest.mark.parametrize(
    "function", [compute_first_column_loss, ComplEx(CabKgcConfig()).compute_answer_penalty]
)
def test_custom_gradients_pass_gradcheck(function):
    values = torch.randn(3, 6, dtype=torch.double, generator=torch.Generator().manual_seed(0))
    values[0] = 0
    assert torch.autograd.gradcheck(function, values.requires_grad_())
