import torch
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.models.retrievers.candidate_features import LOGIT_SCALE, compute_logit_features


@given(st.integers(0, 1000), st.sampled_from([2, 37, 200_000]), st.sampled_from([0.1, 3, 100]))
def test_logit_features_match_reference(seed, entity_count, std):
    generator = torch.Generator().manual_seed(seed)
    candidate_logits, entity_logits = (
        std * torch.randn(4, size, generator=generator) for size in (5, entity_count)
    )
    entity_logits[:, 1::2] = -torch.inf
    references = (
        entity_logits.amax(1, keepdim=True),
        entity_logits.double().logsumexp(1, keepdim=True).float(),
    )
    expected = torch.stack(
        [
            candidate_logits,
            *((candidate_logits - reference).clamp(-25, 25) for reference in references),
        ],
        2,
    )
    assert torch.allclose(
        compute_logit_features(candidate_logits, entity_logits) * LOGIT_SCALE, expected, atol=2e-4
    )


def test_logit_gaps_are_zero_when_all_entities_are_known_answers():
    features = compute_logit_features(torch.tensor([[2.0]]), torch.full((1, 20), -torch.inf))
    assert (features * LOGIT_SCALE).tolist() == [[[2, 0, 0]]]
