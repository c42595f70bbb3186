import numpy as np
import pytest
import torch

from cabkgc_hf.models.calibrator import Calibrator, get_feature_means
from cabkgc_hf.training.calibration.probabilities import build_calibration_examples, fit_calibrator

FEATURE_COUNT, CANDIDATE_COUNT = 3, 8
NO_UNLABELED_POSITIVES = torch.zeros(2, 2)


def sample_examples(query_count, seed, to_probability=torch.sigmoid):
    """Return examples whose labels are drawn with known probabilities, and the probabilities."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(query_count, CANDIDATE_COUNT, generator=generator) - 3
    probabilities = to_probability(logits)
    batch = {
        "evidence": logits[:, :, None].expand(-1, -1, FEATURE_COUNT),
        "pool": torch.ones(query_count, CANDIDATE_COUNT, dtype=torch.bool),
        "labels": torch.bernoulli(probabilities, generator=generator),
    }
    queries = np.column_stack([np.arange(query_count), np.zeros(query_count, np.int64)])
    query_data = queries, np.full(query_count, 0.3), np.ones((query_count, 1))
    return build_calibration_examples(batch, logits, query_data), probabilities


def predict_log_odds(calibrator, examples):
    with torch.no_grad():
        return calibrator.clamp_log_odds(calibrator(examples.queries[:, 1], *examples[:3])[0])


@pytest.fixture(scope="module")
def fitted_calibrator():
    calibrator = Calibrator(FEATURE_COUNT, 2)
    fit_calibrator(calibrator, sample_examples(3000, 0)[0], NO_UNLABELED_POSITIVES)
    return calibrator


def test_unfitted_calibrator_returns_softmax():
    examples, probabilities = sample_examples(20, 0)
    predicted = predict_log_odds(Calibrator(FEATURE_COUNT, 2), examples).sigmoid()
    assert torch.allclose(predicted, probabilities.logit().softmax(1), atol=1e-4)


def test_calibrator_recovers_probabilities_and_preserves_ranking(fitted_calibrator):
    examples, probabilities = sample_examples(500, 1)
    log_odds = predict_log_odds(fitted_calibrator, examples)
    assert (log_odds.sigmoid() - probabilities).abs().mean() < 0.03
    assert torch.equal(log_odds.argsort(1), probabilities.argsort(1))


def test_fitting_corrects_for_unlabeled_positives():
    calibrator = Calibrator(FEATURE_COUNT, 2)
    examples = sample_examples(3000, 0, lambda logits: 1 / (2 + (-logits).exp()))[0]
    fit_calibrator(calibrator, examples, torch.tensor([[1.0, 0.0]] * 2))
    examples, probabilities = sample_examples(500, 1)
    assert (
        0.85 < predict_log_odds(calibrator, examples).sigmoid().sum() / probabilities.sum() < 1.15
    )


@pytest.mark.parametrize(("positive_rate", "max_probability"), [(0.0, 0.01), (0.01, 0.3)])
def test_probability_is_capped_when_positives_are_rare(positive_rate, max_probability):
    calibrator = Calibrator(FEATURE_COUNT, 2)
    examples = sample_examples(40, 0, lambda logits: torch.full_like(logits, positive_rate))[0]
    fit_calibrator(calibrator, examples, NO_UNLABELED_POSITIVES)
    summary = examples.summary.clone()
    # Out of distribution: these queries almost certainly have a missing answer.
    summary[:, :, 0] = 12
    log_odds = predict_log_odds(calibrator, examples._replace(summary=summary))
    assert log_odds.sigmoid().max() < max_probability
    assert torch.equal(log_odds.argmax(1), examples.log_softmax.argmax(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_calibrator_predicts_and_fits_in_float32(fitted_calibrator, dtype):
    examples, half_precision = sample_examples(50, 1)[0], Calibrator(FEATURE_COUNT, 2).to(dtype)
    assert {column.dtype for column in examples} == {torch.int64, torch.float32}
    half_precision.load_state_dict(fitted_calibrator.state_dict())
    assert torch.allclose(
        predict_log_odds(half_precision, examples),
        predict_log_odds(fitted_calibrator, examples),
        atol=0.2,
    )
    fit_calibrator(half_precision, examples, NO_UNLABELED_POSITIVES)
    assert predict_log_odds(half_precision, examples).isfinite().all()


def test_pretrained_weights_ignore_additional_features(fitted_calibrator):
    examples, feature_indices = sample_examples(50, 1)[0], [4, 0, 2]
    get_feature_means(summary := examples.summary.numpy())[:] *= [1, 0.5, -1]
    wide_summary = np.full((50, 1, summary.shape[2] + 2), 7, np.float32)
    wide_summary[:, :, [0, -3, -2, -1]] = summary[:, :, [0, -3, -2, -1]]
    get_feature_means(wide_summary)[:, :, feature_indices] = get_feature_means(summary)
    calibrator = Calibrator(FEATURE_COUNT + 2, 6)
    calibrator.load_pretrained_weights(fitted_calibrator.state_dict(), feature_indices)
    assert torch.allclose(
        predict_log_odds(calibrator, examples._replace(summary=torch.from_numpy(wide_summary))),
        predict_log_odds(fitted_calibrator, examples),
        atol=1e-4,
    )
