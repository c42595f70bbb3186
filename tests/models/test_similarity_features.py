import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.models.retrievers.candidate_features import compute_similarity_features


@given(
    st.integers(0, 1000),
    st.integers(1, 70),
    st.sampled_from([np.float16, np.float32]),
    st.sampled_from([1, 100]),
)
def test_similarity_features_match_reference(seed, embedding_dim, dtype, repeat_count):
    rng = np.random.default_rng(seed)
    embeddings = (
        rng.normal(size=(12, embedding_dim)) * 10.0 ** rng.integers(-5, 2, (12, 1))
    ).astype(dtype)
    embeddings[0] = 0
    norms = np.linalg.norm(embeddings.astype(np.float32), axis=1).clip(min=1e-12)
    heads, candidates = rng.integers(12, size=13), rng.integers(12, size=(13, 5))
    known_answers = np.where(
        np.arange(12) < np.arange(13)[:, None], rng.integers(12, size=(13, 12)), -1
    )
    known_answers = rng.permutation(known_answers)
    # Repeating the candidates divides a batch into several chunks.
    (features,) = compute_similarity_features(
        [(torch.from_numpy(embeddings), torch.from_numpy(norms)[:, None])],
        torch.from_numpy(np.column_stack([heads, known_answers])),
        torch.from_numpy(candidates).repeat(1, repeat_count),
    )
    unit_vectors = embeddings.astype(float) / norms[:, None]
    for query, row in np.ndindex(candidates.shape):
        candidate = candidates[query, row]
        cosines = [
            unit_vectors[candidate] @ unit_vectors[answer]
            for answer in known_answers[query]
            if answer not in (-1, candidate)
        ]
        expected = (
            unit_vectors[candidate] @ unit_vectors[heads[query]],
            np.mean(cosines or [0]),
            max([0, *cosines]),
        )
        assert features[query, row].tolist() == pytest.approx(expected, abs=1e-4)
