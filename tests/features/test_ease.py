from unittest.mock import Mock

import numpy as np
import pytest
import torch

from cabkgc_hf.features import ease
from cabkgc_hf.features.base import FeatureGraph
from cabkgc_hf.features.settings import FeatureSettings
from cabkgc_hf.graph.csr import build_csr_graph


def fit_ease(pairs, num_entities, **settings):
    csr_graph = build_csr_graph(np.array([(head, 0, tail) for head, tail in pairs]), num_entities)
    graph = FeatureGraph(csr_graph, csr_graph, 2, 1, 1, settings=FeatureSettings(**settings))
    return ease.EaseModel.from_arrays(ease.EaseExtractor.fit_statistics(graph))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("size", [1, 16, 17, 75])
@pytest.mark.parametrize("common_edges", [0, 3000])
def test_block_inversion_matches_numpy_inverse(monkeypatch, dtype, tolerance, size, common_edges):
    """Entities that share nearly all their edges make the matrix ill-conditioned."""
    monkeypatch.setattr(ease, "INVERSION_BLOCK_SIZE", 16)
    edges = np.random.default_rng(size).random((size, 200)) < 0.2
    matrix = (
        1.0 * edges @ edges.T + common_edges + FeatureSettings.ease_ridge_penalty * np.eye(size)
    )
    lower = torch.tensor(np.tril(matrix), dtype=torch.float32)
    ease.invert_in_place(lower, dtype)
    inverse = torch.vstack(
        [ease.get_symmetric_rows(lower, slice(start, start + 7)) for start in range(0, size, 7)]
    )
    expected = np.linalg.inv(matrix)
    assert inverse.numpy() == pytest.approx(expected, abs=tolerance * expected.max())


def test_ease_keeps_largest_absolute_weights(monkeypatch):
    monkeypatch.setattr(ease, "ROWS_PER_CHUNK", 8)
    edges = np.random.default_rng(0).random((20, 400)) < 0.05
    edges[:, edges.sum(0) >= ease.MIN_EASE_DEGREE] = False  # so that no tail is a member
    model = fit_ease(
        np.argwhere(edges) + np.array([0, 20]), 420, ease_neighbor_count=4, ease_ridge_penalty=25
    )
    expected = -25 * np.linalg.inv(1.0 * edges @ edges.T + 25 * np.eye(20))
    np.fill_diagonal(expected, 0)
    neighbors, weights = (
        model.neighbors[model.row_indices[:20]],
        model.weights[model.row_indices[:20]],
    )
    assert weights == pytest.approx(np.take_along_axis(expected, neighbors, 1), abs=1e-6)
    assert np.sort(abs(weights)) == pytest.approx(np.sort(abs(expected))[:, -4:], abs=1e-6)


def build_weight_matrix(model, num_entities):
    rows, matrix = (
        model.row_indices[:num_entities],
        np.zeros((num_entities, len(model.row_indices))),
    )
    np.put_along_axis(matrix, model.neighbors[rows], model.weights[rows], 1)
    return matrix[:, :num_entities] + np.diag(model.novelty[rows])


def fit_as_small_and_large_graph(monkeypatch, pairs, num_heads):
    small = fit_ease(pairs, 1000)
    monkeypatch.setattr(ease, "MAX_FAST_FIT_MEMBERS", 0)
    return build_weight_matrix(small, num_heads), build_weight_matrix(
        fit_ease(pairs, 1000), num_heads
    )


def test_approximate_inverse_is_exact_with_one_shared_edge_per_entity(monkeypatch):
    unique_edges = [(head, 100 + 30 * head + n) for head in range(12) for n in range(5 + 2 * head)]
    shared_edges = [(head, 50 + head % 3) for head in range(12)]
    monkeypatch.setattr(ease, "invert_in_place", spy := Mock(wraps=ease.invert_in_place))
    exact, estimated = fit_as_small_and_large_graph(monkeypatch, unique_edges + shared_edges, 12)
    assert spy.call_count == 1
    assert np.count_nonzero(exact) == 3 * 4 * 4
    assert estimated == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(("shared_count", "is_exact"), [(9, False), (10, True)])
def test_large_graph_uses_exact_inverse_only_with_many_shared_edges(
    monkeypatch, shared_count, is_exact
):
    pairs = [(head, 100 + 20 * (head // 2) + n) for head in range(8) for n in range(shared_count)]
    exact, large = fit_as_small_and_large_graph(monkeypatch, pairs, 8)
    assert np.array_equal(large, exact) == is_exact
    assert large == pytest.approx(exact, abs=0.02)
