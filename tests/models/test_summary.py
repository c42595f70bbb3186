import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.models.calibrator import summarize_candidates


def compute_reference_summary(features, logits, candidate_mask, index, probability):
    members = candidate_mask | (np.arange(len(candidate_mask)) == index)
    logsumexp = np.logaddexp.reduce(logits[members])
    weights = np.exp(logits[members] - logsumexp)
    entropy, margin = (
        logsumexp - weights @ logits[members],
        logsumexp - logits[candidate_mask].mean(),
    )
    statistics = np.log(entropy + 0.01), np.log1p(margin), entropy
    return [
        np.log(probability / (1 - probability)),
        *(weights @ features[members]),
        *statistics,
    ], logits[index] - logsumexp


@given(st.integers(0, 1000), st.sampled_from([0.1, 3, 60]))
def test_summary_matches_reference_inside_and_outside_candidate_set(seed, std):
    rng = np.random.default_rng(seed)
    features, logits = rng.normal(size=(4, 7, 3)), std * rng.normal(size=(4, 7))
    candidate_mask, probabilities = (
        np.arange(7) < rng.integers(1, 8, (4, 1)),
        rng.uniform(0.01, 1, (4, 5)),
    )
    indices = rng.integers(7, size=(4, 5))
    summary, log_softmax = summarize_candidates(
        features, logits, candidate_mask, indices, probabilities
    )
    for (query, row), index in np.ndenumerate(indices):
        arguments = (
            features[query],
            logits[query],
            candidate_mask[query],
            index,
            probabilities[query, row],
        )
        expected, expected_log_softmax = compute_reference_summary(*arguments)
        assert summary[query, row].tolist() == pytest.approx(expected, abs=2e-3)
        assert log_softmax[query, index] == pytest.approx(expected_log_softmax, abs=1e-4)


def test_summary_is_finite_for_empty_candidate_set_and_extreme_probabilities():
    features, logits = np.ones((2, 3, 4)), np.arange(6.0).reshape(2, 3)
    indices, probabilities = np.zeros((2, 1), np.int64), np.array([[0.0], [1.0]])
    summary, log_softmax = summarize_candidates(
        features, logits, np.zeros((2, 3), bool), indices, probabilities
    )
    assert np.isfinite(summary).all() and not log_softmax.any()
    assert summary[:, 0, 0] == pytest.approx(torch.tensor([0.0, 1.0]).logit(1e-6), abs=1e-4)
