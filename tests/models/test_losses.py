"""Training objectives, compared with manually computed values."""

import math

import pytest
import torch

from cabkgc_hf import CabKgcConfig, CabKgcForTailPrediction

SCORES = [0.0, 2.0, 1.0, -1.0, 1.5, 0.5]


def compute_loss(objective, labels, n3_weight=0.0, **negatives):
    """Return the loss of the query (0, 0, ?), whose logits are `SCORES`."""
    sizes = {"num_entities": 6, "product_width": 2, "reader_width": 0}
    model = CabKgcForTailPrediction(CabKgcConfig(objective=objective, n3_weight=n3_weight, **sizes))
    complex_retriever = model.retriever.parts["product"]
    with torch.no_grad():
        complex_retriever.table.weight.copy_(
            torch.tensor([[1.0, score] for score in SCORES]) / complex_retriever.embedding_scale
        )
        complex_retriever.relations.copy_(
            torch.tensor([0.0, 1.0]) / complex_retriever.embedding_scale
        )
    tensors = {name: torch.tensor(value) for name, value in negatives.items()}
    zero = torch.tensor([0])
    return model(head=zero, relation=zero, labels=torch.tensor([labels]), **tensors).loss.item()


def test_full_softmax_loss():
    logsumexp = math.log(sum(map(math.exp, SCORES)))
    assert compute_loss("softmax", [1]) == pytest.approx(logsumexp - 2)
    assert compute_loss("softmax", [1, 2, -1]) == pytest.approx(logsumexp - (2 + 1) / 2)


def test_sampled_softmax_corrects_for_sampling_and_counts_answer_once():
    sampled = {"negatives": [1, 2, 3], "negative_log_chance": [math.log(3 / 6)] * 3}
    expected = math.log(math.exp(2) + 6 / 3 * (math.exp(1) + math.exp(-1))) - 2
    assert compute_loss("sampled_softmax", [1], **sampled) == pytest.approx(expected)


def test_margin_loss_excludes_known_triples():
    sampled = {"negatives": [1, 3, 4, 5], "negative_excluded": [[True, False, False, False]]}
    # The answer scores 1: max(0, 1 - 1 - 1), max(0, 1 + 1.5 - 1), max(0, 1 + 0.5 - 1).
    assert compute_loss("margin", [2], **sampled) == pytest.approx((0 + 1.5 + 0.5) / 3)


def test_n3_penalty_sums_cubed_moduli_of_head_relation_and_tail():
    penalty = compute_loss("softmax", [1], n3_weight=0.1) - compute_loss("softmax", [1])
    assert penalty == pytest.approx(0.1 * (1 + 1 + 5**1.5), rel=1e-5)
