"""Nearest-neighbor search over name embeddings, and the text edges that are built with it.

Text edges link entities with similar names, so that paths can run through name similarity. They
join each name to its k nearest neighbors by cosine, and to the names whose rare words it contains.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from cabkgc_hf.graph.sizing import SizeDefaults
from cabkgc_hf.graph.triples import to_directed_relation
from cabkgc_hf.runtime.cpu_backend import linear
from cabkgc_hf.runtime.kernels import kernel
from cabkgc_hf.runtime.progress import Progress
from cabkgc_hf.runtime.top_k import insert_top_k, select_top_k

EXACT_BLOCK_SIZE = 256
# Query rows searched together, so that each cluster is compared with many at once.
IVF_BLOCK_SIZE = 2**18
COSINES_PER_CHUNK = 2**21
COSINE_BUDGET = 25_000**2
# If the budget covers this fraction of all pairs, clustering saves no time.
EXACT_SEARCH_FRACTION = 1 / 3
# Times sqrt(n): for fewer queries, exact search costs less than clustering.
MIN_IVF_QUERY_FACTOR = 10
MIN_PROBED_CLUSTERS = 5
K_MEANS_ITERATIONS, SAMPLES_PER_CLUSTER = 10, 40

NeighborBlocks = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]


# The minimum cosine of each k-NN edge type. The first extends down to `min_name_cosine`.
COSINE_THRESHOLDS = (0.45, 0.55, 0.65, 0.75, 0.85)
NUM_KNN_EDGE_TYPES = len(COSINE_THRESHOLDS)
SAME_WORDS, ENDS_WITH, CONTAINS = range(NUM_KNN_EDGE_TYPES, NUM_KNN_EDGE_TYPES + 3)
NUM_TEXT_EDGE_TYPES = CONTAINS + 1
# Indexed by directed edge type: how informative the target's name is about the source. The k-NN
# relation is mostly symmetric, so weighting its inverse would count a name twice.
TEXT_EDGE_WEIGHTS = (
    *(
        weight
        for threshold in COSINE_THRESHOLDS
        for weight in (float(np.exp((threshold - 0.95) / 0.15)), 0.0)
    ),
    *(0.3, 0.0, 0.05, 0.02, 0.02, 0.0),
)


def find_nearest_neighbors(
    vectors: torch.Tensor, rows: np.ndarray, neighbor_count: int
) -> NeighborBlocks:
    """Find the `neighbor_count` nearest neighbors of each of `vectors[rows]`, excluding itself.

    The search is exact if that is within reach of `COSINE_BUDGET`, and approximate otherwise.

    Args:
        vectors: (n, dim) unit vectors.
        rows: The indices of the query vectors.
        neighbor_count: The number of neighbors per query.

    Returns:
        An iterator of (block of `rows`, neighbor indices, cosines). The last two have a row per
            query. Padding has a cosine of -1.
    """
    probe_fraction = COSINE_BUDGET / max(len(vectors) * len(rows), 1)
    if (
        probe_fraction >= EXACT_SEARCH_FRACTION
        or len(rows) <= MIN_IVF_QUERY_FACTOR * len(vectors) ** 0.5
    ):
        return _search_exact(vectors, rows, neighbor_count)
    return _search_ivf(vectors, rows, neighbor_count, probe_fraction)


def _search_exact(vectors: torch.Tensor, rows: np.ndarray, neighbor_count: int) -> NeighborBlocks:
    block_size = min(EXACT_BLOCK_SIZE, 2**25 // max(len(vectors), 1) + 1)
    for start in range(0, len(rows), block_size):
        block_rows = rows[start : start + block_size]
        cosines = linear(vectors[block_rows], vectors).numpy()
        cosines[np.arange(len(block_rows)), block_rows] = -1
        neighbors = select_top_k(cosines, neighbor_count)
        yield block_rows, neighbors, np.take_along_axis(cosines, neighbors, 1)


def _search_ivf(
    vectors: torch.Tensor, rows: np.ndarray, neighbor_count: int, probe_fraction: float
) -> NeighborBlocks:
    """Search an inverted file (IVF) index of about 2 * sqrt(n) clusters.

    Each query is compared only with the vectors of its nearest `probe_fraction` of the clusters.
    """
    centroids = _fit_centroids(vectors, int(2 * len(vectors) ** 0.5))
    probed_clusters = _find_nearest_centroids(
        vectors, centroids, max(round(probe_fraction * len(centroids)), MIN_PROBED_CLUSTERS)
    )
    cluster_members = _group_rows_by_cluster(probed_clusters[:, :1], len(centroids))
    for start in range(0, len(rows), IVF_BLOCK_SIZE):
        block_rows = rows[start : start + IVF_BLOCK_SIZE]
        neighbors = np.full((len(block_rows), neighbor_count), -1)
        best_cosines = np.full((len(block_rows), neighbor_count), -1, np.float32)
        cluster_queries = _group_rows_by_cluster(probed_clusters[block_rows], len(centroids))
        for members, query_indices in zip(cluster_members, cluster_queries, strict=True):
            if len(members) and len(query_indices):
                member_vectors = _select_rows(vectors, members)
                chunk_size = COSINES_PER_CHUNK // len(members) + 1
                for chunk in np.split(
                    query_indices, range(chunk_size, len(query_indices), chunk_size)
                ):
                    query_vectors = _select_rows(vectors, block_rows[chunk])
                    cosines = linear(query_vectors, member_vectors).numpy()
                    _merge_nearest_neighbors(
                        cosines, block_rows, chunk, members, neighbors, best_cosines
                    )
        yield block_rows, neighbors, best_cosines


def _select_rows(vectors: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    return vectors.index_select(0, torch.from_numpy(rows))  # several times faster than indexing


def _fit_centroids(vectors: torch.Tensor, cluster_count: int) -> torch.Tensor:
    """Run spherical k-means on a fixed sample. An empty cluster keeps its centroid."""
    order = np.random.default_rng(0).permutation(len(vectors))
    sample = _select_rows(vectors, order[: cluster_count * SAMPLES_PER_CLUSTER])
    centroids = sample[:cluster_count]
    for _ in range(K_MEANS_ITERATIONS):
        assignments = torch.from_numpy(_find_nearest_centroids(sample, centroids, 1)[:, 0])
        sums = torch.zeros_like(centroids).index_add_(0, assignments, sample)
        centroids = torch.where(sums.any(1, keepdim=True), functional.normalize(sums), centroids)
    return centroids


def _find_nearest_centroids(
    vectors: torch.Tensor, centroids: torch.Tensor, centroid_count: int
) -> np.ndarray:
    chunks = vectors.split(COSINES_PER_CHUNK // len(centroids) + 1)
    return np.concatenate(
        [select_top_k(linear(chunk, centroids).numpy(), centroid_count) for chunk in chunks]
    )


def _group_rows_by_cluster(cluster_ids: np.ndarray, cluster_count: int) -> list[np.ndarray]:
    """Return, for each cluster, the indices of the rows of `cluster_ids` that contain it."""
    sizes = np.bincount(cluster_ids.ravel(), minlength=cluster_count)
    return np.split(np.argsort(cluster_ids, axis=None) // cluster_ids.shape[1], sizes.cumsum()[:-1])


@kernel
def _merge_nearest_neighbors(
    cosines: np.ndarray,
    rows: np.ndarray,
    query_indices: np.ndarray,
    members: np.ndarray,
    neighbors: np.ndarray,
    best_cosines: np.ndarray,
) -> None:
    """Merge one cluster's `cosines` into the top-k lists `neighbors` and `best_cosines`.

    `cosines` compares `rows[query_indices]` with the cluster's `members`.
    """
    for chunk_index, query_index in enumerate(query_indices):
        query_cosines, threshold = cosines[chunk_index], best_cosines[query_index, -1]
        for column in range(len(query_cosines)):
            if query_cosines[column] >= threshold and members[column] != rows[query_index]:
                insert_top_k(
                    neighbors[query_index],
                    best_cosines[query_index],
                    members[column],
                    query_cosines[column],
                )
                threshold = best_cosines[query_index, -1]


def build_text_edges(
    vectors: torch.Tensor, texts: list[str], size_defaults: SizeDefaults, min_cosine: float
) -> np.ndarray:
    """Build the k-NN edges and the word containment edges of all entities.

    Args:
        vectors: (entities, dim) name embeddings, zero for a name without words.
        texts: The text of each entity.
        size_defaults: Supplies the neighbor count and the limit on names per word.
        min_cosine: The minimum cosine of a k-NN edge.

    Returns:
        (edges, 3) rows of (entity, edge type, entity). Edge types are encoded like directed
            relations, but in a separate id space that starts at 0.
    """
    knn_edges = _build_knn_edges(vectors, np.arange(len(texts)), size_defaults, min_cosine)
    return _concatenate_as_triples(
        knn_edges, _build_containment_edges(vectors, texts, size_defaults)
    )


def update_text_edges(
    edges: np.ndarray,
    vectors: torch.Tensor,
    texts: list[str],
    new_entities: np.ndarray,
    size_defaults: SizeDefaults,
    min_cosine: float,
) -> np.ndarray:
    """Repair `edges`, in which -1 marks a removed name, and add the edges of `new_entities`.

    The k-NN relation is mostly symmetric, so only the neighbors of new or removed names are
    searched again. The other arguments and the result are as in `build_text_edges`.
    """
    is_knn_edge = edges[:, 1] < to_directed_relation(NUM_KNN_EDGE_TYPES)
    new_knn_edges = _build_knn_edges(vectors, new_entities, size_defaults, min_cosine)
    stale_entities = np.concatenate(
        [new_knn_edges[:, 2], edges[is_knn_edge & (edges[:, 2] < 0), 0]]
    )
    stale_entities = np.setdiff1d(stale_entities[stale_entities >= 0], new_entities)
    kept_edges = edges[(edges >= 0).all(1) & ~(is_knn_edge & np.isin(edges[:, 0], stale_entities))]
    containment_edges = (
        _build_containment_edges(vectors, texts, size_defaults)
        if len(new_entities)
        else kept_edges[:0]
    )
    containment_edges = containment_edges[np.isin(containment_edges[:, ::2], new_entities).any(1)]
    return np.concatenate(
        [
            kept_edges,
            _concatenate_as_triples(
                new_knn_edges,
                _build_knn_edges(vectors, stale_entities, size_defaults, min_cosine),
                containment_edges,
            ),
        ]
    )


def _concatenate_as_triples(*edge_arrays: np.ndarray) -> np.ndarray:
    edges = np.concatenate(edge_arrays).astype(np.int32)
    edges[:, 1] = to_directed_relation(edges[:, 1])
    return edges


def _build_knn_edges(
    vectors: torch.Tensor, entities: np.ndarray, size_defaults: SizeDefaults, min_cosine: float
) -> np.ndarray:
    """Build the k-NN edges of `entities`. Names without words have no embedding and are skipped."""
    edge_blocks, neighbor_count = [np.empty((0, 3), np.int64)], size_defaults.text_neighbor_count
    embedded_entities = np.flatnonzero(vectors.any(1))
    query_rows = np.searchsorted(embedded_entities, entities[np.isin(entities, embedded_entities)])
    with Progress("Comparing names", len(query_rows), "names") as progress:
        for rows, neighbors, cosines in find_nearest_neighbors(
            vectors[embedded_entities].float(), query_rows, neighbor_count
        ):
            edge_type = np.digitize(cosines, COSINE_THRESHOLDS[1:])
            row, column = np.nonzero(cosines >= np.float64(min_cosine))
            endpoints = embedded_entities[rows[row]], embedded_entities[neighbors[row, column]]
            edge_blocks.append(np.stack([endpoints[0], edge_type[row, column], endpoints[1]], 1))
            progress.update(len(rows))
    return np.concatenate(edge_blocks)


def _build_containment_edges(
    vectors: torch.Tensor, texts: list[str], size_defaults: SizeDefaults
) -> np.ndarray:
    """Build an edge from each name to every name whose rare words it contains in full."""
    texts = [
        text * has_embedding
        for text, has_embedding in zip(texts, vectors.any(1).tolist(), strict=True)
    ]
    words = [list(dict.fromkeys(re.findall(r"[^\W_]+", text.lower()))) for text in texts]
    document_frequency = Counter(word for name_words in words for word in name_words)
    max_frequency = max(len(texts) / 100, 20)
    rare_words = [
        [word for word in name_words if document_frequency[word] <= max_frequency]
        for name_words in words
    ]
    entities_by_last_word = defaultdict(list)
    for entity in sorted(range(len(rare_words)), key=lambda entity: len(rare_words[entity])):
        if rare_words[entity]:
            entities_by_last_word[rare_words[entity][-1]].append(entity)
    edges, max_names_per_word = [], size_defaults.max_names_per_word
    for entity, name_words in enumerate(rare_words):
        word_set = set(name_words)
        for word in name_words:
            for other_entity in entities_by_last_word[word][:max_names_per_word]:
                if other_entity != entity and word_set.issuperset(rare_words[other_entity]):
                    containment_type = ENDS_WITH if word == name_words[-1] else CONTAINS
                    edge_type = (
                        SAME_WORDS
                        if len(rare_words[other_entity]) == len(name_words)
                        else containment_type
                    )
                    edges.append((entity, edge_type, other_entity))
    return np.array(edges, np.int64).reshape(-1, 3)
