import numpy as np
import pytest
import torch

from cabkgc_hf.features.text import knn_edges


def generate_clusters(cluster_count, cluster_size):
    generator = torch.Generator().manual_seed(0)
    centroids = torch.randn(cluster_count, 1, 32, generator=generator)
    points = centroids + 0.3 * torch.randn(cluster_count, cluster_size, 32, generator=generator)
    return torch.nn.functional.normalize(points.flatten(0, 1))


def search_neighbors(vectors, rows, neighbor_count):
    return map(
        np.concatenate,
        zip(*knn_edges.find_nearest_neighbors(vectors, rows, neighbor_count), strict=True),
    )


@pytest.fixture
def force_ivf_search(monkeypatch):
    """Force the inverted file search on a small input, in several blocks."""
    monkeypatch.setattr(knn_edges, "COSINE_BUDGET", 1)
    monkeypatch.setattr(knn_edges, "MIN_IVF_QUERY_FACTOR", 0)
    monkeypatch.setattr(knn_edges, "IVF_BLOCK_SIZE", 500)
    monkeypatch.setattr(knn_edges, "COSINES_PER_CHUNK", 400)


def test_ivf_search_has_high_recall(force_ivf_search):
    vectors, rows = generate_clusters(300, 6), np.random.default_rng(0).permutation(1800)[:1200]
    exact_cosines = (vectors @ vectors.T).fill_diagonal_(-1)[rows].numpy()
    searched_rows, neighbors, cosines = search_neighbors(vectors, rows, 3)
    assert (searched_rows == rows).all()
    assert (neighbors == np.argsort(-exact_cosines)[:, :3]).mean() > 0.95
    assert cosines == pytest.approx(np.take_along_axis(exact_cosines, neighbors, 1), abs=1e-5)


def test_duplicate_vectors_are_neighbors_but_query_is_excluded(force_ivf_search):
    vectors = torch.cat([generate_clusters(2, 1).repeat(100, 1), torch.zeros(5, 32)])
    rows, neighbors, cosines = search_neighbors(vectors, np.arange(200), 3)
    assert cosines == pytest.approx(1)
    assert (neighbors != rows[:, None]).all()
    assert all(len(set(row_neighbors)) == 3 for row_neighbors in neighbors)


def test_missing_neighbors_are_padded(force_ivf_search):
    _, neighbors, cosines = search_neighbors(generate_clusters(1, 3), np.arange(3), 4)
    assert np.sort(neighbors[:, :2]).tolist() == [[1, 2], [0, 2], [0, 1]]
    assert (cosines[:, 2:] == -1).all()
