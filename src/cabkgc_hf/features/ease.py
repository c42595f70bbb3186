"""EASE neighbor features: each entity's edges as a weighted sum of other entities' edges.

The similar-head features count twice what two similar heads share. A ridge regression does not.
This one is the dual form of EASE (Steck, 2019, "Embarrassingly Shallow Autoencoders for Sparse
Data"), and all its weights come from one matrix inverse. Where entities share few edges there is
little double counting, and an approximate inverse ranks equally well.

The exact inverse uses block Gauss-Jordan elimination on the lower triangle, so nearly all the work
is in matrix products. It needs as much arithmetic as LAPACK's method, but oneDNN's products are
faster, and two thirds of them can run in bfloat16.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.features.base import FeatureExtractor, FeatureGraph
from cabkgc_hf.features.buffers import KernelBuffers, lookup_edge_range, mark_reached
from cabkgc_hf.features.schema import FeatureGroup, FeatureTable
from cabkgc_hf.features.settings import FeatureSettings
from cabkgc_hf.graph.csr import CsrGraph, find_edge_range, get_entity_edge_range
from cabkgc_hf.graph.triples import expand_ranges
from cabkgc_hf.runtime.arrays import Arrays, check_array
from cabkgc_hf.runtime.cpu_backend import linear
from cabkgc_hf.runtime.devices import cpu_has_bfloat16
from cabkgc_hf.runtime.kernels import kernel, kernel_helper, unsigned_index
from cabkgc_hf.runtime.parallel import map_slices
from cabkgc_hf.runtime.top_k import select_top_k

INVERSION_BLOCK_SIZE = 512


MIN_EASE_DEGREE = 5
MIN_MEDIAN_SHARED_EDGES = 10  # below this, the slow exact inverse is not worth its time
MAX_FAST_FIT_MEMBERS = 4000  # an exact fit of this size takes half a second
MAX_VOTES_PER_NEIGHBOR = 300
MAX_VOTING_ANSWERS = 128
ROWS_PER_CHUNK = 128


_EXPLAINED_FEATURES = {"heads": ("vote",), "answers": ("of_answers",)}
NOVELTY_FEATURES = FeatureGroup("novelty", ("head", "candidate"))


def invert_in_place(lower: Tensor, low_precision_dtype: torch.dtype) -> None:
    """Invert a symmetric positive definite matrix in place.

    Args:
        lower: Shape (n, n), float32. Only the lower triangle is read. Afterwards, read the inverse
            with `get_symmetric_rows`.
        low_precision_dtype: The dtype of the products that affect only the result. The submatrix
            still to be eliminated stays in float32, because rounding could make it indefinite.
    """
    blocks = [
        slice(start, start + INVERSION_BLOCK_SIZE)
        for start in range(0, len(lower), INVERSION_BLOCK_SIZE)
    ]
    for pivot in blocks:
        columns = get_symmetric_rows(lower, pivot).T.contiguous()
        factor = torch.linalg.cholesky(columns[pivot])
        whitening = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=False)
        whitened = linear(columns, whitening)
        solved = linear(whitened, whitening.T)
        eliminated = columns[: pivot.start].to(low_precision_dtype)
        for rows in blocks:
            if rows != pivot:
                left, right = slice(min(rows.stop, pivot.start)), slice(pivot.stop, rows.stop)
                lower[rows, left] -= linear(solved[rows].to(low_precision_dtype), eliminated[left])
                lower[rows, right] -= linear(whitened[rows], whitened[right])
        lower[pivot, : pivot.start] = solved[: pivot.start].T
        lower[pivot.stop :, pivot] = solved[pivot.stop :]
        lower[pivot, pivot] = -whitening.T @ whitening
    for rows in blocks:
        lower[rows, : rows.stop].neg_()


def get_symmetric_rows(lower: Tensor, rows: slice) -> Tensor:
    """Return a copy of `rows` of the symmetric matrix whose lower triangle is `lower`."""
    diagonal_block = lower[rows, rows]
    diagonal_block = diagonal_block.tril() + diagonal_block.tril(-1).T
    return torch.hstack([lower[rows, : rows.start], diagonal_block, lower[rows.stop :, rows].T])


def _apply_signed_log_scale(weights: np.ndarray) -> np.ndarray:
    return np.arcsinh(50 * weights) / 2


# The summed weights of the head's neighbors that have this answer; the candidate's weight as a
# neighbor of the known answers; and its weight as a neighbor of the head.
EASE_FEATURES = FeatureGroup(
    "peers", ("vote", "of_answers", "of_head"), _apply_signed_log_scale, _EXPLAINED_FEATURES
)
# The first two EASE features, divided by novelty.
SCALED_EASE_FEATURES = FeatureGroup(
    "scaled_peers", ("vote", "of_answers"), _apply_signed_log_scale, _EXPLAINED_FEATURES
)
EASE_VOTE, EASE_OF_ANSWERS, EASE_OF_HEAD = EASE_FEATURES.get_indices(
    "vote", "of_answers", "of_head"
)


# The checkpoint key of each field of `EaseModel`.
_SAVED_KEYS = {
    "row_indices": "row",
    "neighbors": "entities",
    "weights": "weights",
    "novelty": "novelty",
}


class EaseModel(NamedTuple):
    """The sparsified EASE weights of the *members*, the highest-degree entities.

    Attributes:
        row_indices: Shape (entities,). Each member's row in the other arrays, or else -1.
        neighbors: Shape (members, neighbors). The neighbors with the largest absolute weights.
        weights: Shape (members, neighbors).
        novelty: Shape (members,), in (0, 1]. It is 1 for an entity without edges, and decreases
            with the number of edges that other members do not explain.
    """

    row_indices: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray
    novelty: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "EaseModel":
        """Restore the result of `to_arrays`."""
        return cls(**{name: arrays[key] for name, key in _SAVED_KEYS.items()})

    def to_arrays(self) -> Arrays:
        """Return the arrays by their keys in a checkpoint."""
        return {key: getattr(self, name) for name, key in _SAVED_KEYS.items()}


class EaseExtractor(FeatureExtractor):
    """Similar-head and similar-answer features weighted by EASE."""

    name, feature_groups = "peers", (EASE_FEATURES, SCALED_EASE_FEATURES, NOVELTY_FEATURES)

    def __init__(self, graph: FeatureGraph, state: Arrays) -> None:
        super().__init__(graph, state)
        model = EaseModel.from_arrays(state)
        self._row_indices = model.row_indices
        self._novelty = np.append(model.novelty, np.float32(1))  # row -1 is for non-members

    @staticmethod
    def fit_statistics(graph: FeatureGraph) -> Arrays:
        """Fit EASE on the highest-degree entities of `graph`."""
        members = _select_members(graph.triples, graph.max_ease_entities)
        return _fit_ease(graph.triples, members, graph.settings).to_arrays()

    @staticmethod
    def validate_state(state: Arrays, num_entities: int, num_relations: int) -> None:
        """Validate the type, shape and range of the saved `EaseModel` arrays."""
        ease = EaseModel.from_arrays(state)
        member_count, neighbor_count = check_array(
            "the EASE neighbors", ease.neighbors, np.int32, (None, None), 0, num_entities
        )
        check_array(
            "the EASE row indices", ease.row_indices, np.int32, (num_entities,), -1, member_count
        )
        check_array("the EASE weights", ease.weights, np.float32, (member_count, neighbor_count))
        check_array("the EASE novelty", ease.novelty, np.float32, (member_count,), 0)

    @staticmethod
    def remap_entities(state: Arrays, old_entity_ids: np.ndarray, graph: FeatureGraph) -> Arrays:
        """Update the EASE weights for a modified graph."""
        return _remap_ease_model(EaseModel.from_arrays(state), old_entity_ids, graph).to_arrays()

    def extract_features(
        self, queries: np.ndarray, candidates: np.ndarray, cache: Any, features: FeatureTable
    ) -> None:
        """Write the log novelties, and the fused kernel's EASE features divided by novelty."""
        head_novelty = self._novelty[self._row_indices[queries[:, :1]]]
        candidate_novelty = self._novelty[self._row_indices[candidates]]
        features["scaled_peers.vote"] = features["peers.vote"] / head_novelty
        features["scaled_peers.of_answers"] = features["peers.of_answers"] / candidate_novelty
        features["novelty.head"] = np.log(head_novelty)
        features["novelty.candidate"] = np.log(candidate_novelty)


def _remap_ease_model(
    old_model: EaseModel, old_entity_ids: np.ndarray, feature_graph: FeatureGraph
) -> EaseModel:
    """Update `old_model` for a modified graph.

    A small or mostly new graph is refitted. A large graph keeps its weights, and those of new
    members are fitted among the members that share their edges.
    """
    graph, settings = feature_graph.triples, feature_graph.settings
    members = _select_members(graph, feature_graph.max_ease_entities)
    old_row = np.where(old_entity_ids >= 0, old_model.row_indices[old_entity_ids], -1)[members]
    is_new = old_row < 0
    if len(members) <= MAX_FAST_FIT_MEMBERS or is_new.mean() > 0.5:
        return _fit_ease(graph, members, settings)
    # The extra item absorbs index -1, of the new entities.
    new_entity_ids = np.full(len(old_model.row_indices) + 1, -1, np.int32)
    new_entity_ids[old_entity_ids] = np.arange(len(old_entity_ids))
    entities, weights = new_entity_ids[old_model.neighbors[old_row]], old_model.weights[old_row]
    novelty = old_model.novelty[old_row]
    if is_new.any():
        local_model = _fit_ease(
            graph, _append_closest_members(graph, members[is_new], members[~is_new]), settings
        )
        for array, fitted in zip((entities, weights, novelty), local_model[1:], strict=True):
            array[is_new] = fitted[: is_new.sum()]
    # A removed neighbor is replaced by the member itself, whose weight is always 0.
    weights[entities < 0] = 0
    entities = np.where(entities < 0, members[:, None].astype(np.int32), entities)
    return EaseModel(_build_row_index(graph, members), entities, weights, novelty)


def _select_members(graph: CsrGraph, max_members: int) -> np.ndarray:
    degrees = graph.compute_degrees()
    members = np.argsort(-degrees, kind="stable")[:max_members]
    return members[degrees[members] >= MIN_EASE_DEGREE]


def _get_edge_groups(graph: CsrGraph, entities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays with one item for each edge of `entities`.

    They hold the index of its entity in `entities`, and the group of all entities that have the
    same (relation, neighbor) edge.
    """
    start, stop = (graph.indptr[graph.group_indptr[entities + step]] for step in (0, 1))
    member_indices, edges = expand_ranges(start, stop - start)
    return member_indices, graph.reverse_groups[edges]


def _build_row_index(graph: CsrGraph, members: np.ndarray) -> np.ndarray:
    row = np.full(len(graph.group_indptr) - 1, -1, np.int32)
    row[members] = np.arange(len(members))
    return row


def _append_closest_members(graph: CsrGraph, members: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return `members`, then the `others` with the largest rarity-weighted edge overlap."""
    sizes = np.diff(graph.indptr)
    member_counts = np.bincount(_get_edge_groups(graph, members)[1], minlength=len(sizes))
    member_indices, groups = _get_edge_groups(graph, others)
    overlap = np.bincount(member_indices, (member_counts / sizes)[groups], len(others))
    return np.concatenate(
        [members, others[np.argsort(-overlap, kind="stable")[:MAX_FAST_FIT_MEMBERS]]]
    )


def _fit_ease(graph: CsrGraph, members: np.ndarray, settings: FeatureSettings) -> EaseModel:
    penalty = settings.ease_ridge_penalty
    is_exact = len(members) <= MAX_FAST_FIT_MEMBERS or _has_many_shared_edges(graph, members)
    matrix = (_compute_exact_inverse if is_exact else _approximate_inverse)(graph, members, penalty)
    novelty = penalty * matrix.diagonal()
    np.fill_diagonal(matrix, 0)
    neighbor_count = min(settings.ease_neighbor_count, len(members))
    entities = np.empty((len(members), neighbor_count), np.int32)
    weights = np.empty((len(members), neighbor_count), np.float32)

    def keep_largest_weights(rows: slice) -> None:
        inverse = get_symmetric_rows(torch.from_numpy(matrix), rows).numpy()
        magnitudes = np.abs(inverse)
        # Insertion into a long top-k list is slow, so mask all but the largest values first.
        thresholds = np.partition(magnitudes, -neighbor_count)[:, [-neighbor_count]]
        magnitudes[magnitudes < thresholds] = -np.inf
        top_columns = select_top_k(magnitudes, neighbor_count)
        entities[rows] = members[top_columns]
        weights[rows] = -penalty * np.take_along_axis(inverse, top_columns, 1)

    map_slices(keep_largest_weights, len(members), ROWS_PER_CHUNK)
    return EaseModel(_build_row_index(graph, members), entities, weights, novelty)


def _has_many_shared_edges(graph: CsrGraph, members: np.ndarray) -> bool:
    member_indices, groups = _get_edge_groups(graph, members)
    shared_edge_counts = np.bincount(member_indices, np.bincount(groups)[groups] > 1)
    return bool(np.median(shared_edge_counts) >= MIN_MEDIAN_SHARED_EDGES)


def _compute_exact_inverse(graph: CsrGraph, members: np.ndarray, penalty: float) -> np.ndarray:
    """Return the lower triangle of the inverse regularized Gram matrix, in cubic time."""
    matrix = np.zeros((len(members), len(members)), np.float32)  # up to 900 MB
    _add_shared_edges(graph, members, np.ones(len(graph.group_relations), np.float32), matrix)
    np.fill_diagonal(matrix, matrix.diagonal() + penalty)
    low_precision_dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    invert_in_place(torch.from_numpy(matrix), low_precision_dtype)
    return matrix


def _approximate_inverse(graph: CsrGraph, members: np.ndarray, penalty: float) -> np.ndarray:
    """Approximate `_compute_exact_inverse`, treating each shared edge as the only shared one.

    For a single shared edge, the Sherman-Morrison formula gives the exact inverse.
    """
    member_indices, groups = _get_edge_groups(graph, members)
    scale = 1 / (penalty + np.bincount(member_indices) - 1)
    denominators = 1 + np.bincount(groups, scale[member_indices])
    matrix = np.zeros((len(members), len(members)), np.float32)
    _add_shared_edges(graph, members, (-1 / denominators).astype(np.float32), matrix)
    scale = scale.astype(np.float32)
    for row, row_scale in enumerate(scale):  # leaves the upper triangle's pages untouched
        matrix[row, :row] *= row_scale * scale[:row]
    unexplained = np.bincount(member_indices, 1 / (denominators[groups] - scale[member_indices]))
    np.fill_diagonal(matrix, 1 / (penalty + unexplained))
    return matrix


@kernel
def _add_shared_edges(
    graph: CsrGraph, members: np.ndarray, group_weights: np.ndarray, gram: np.ndarray
) -> None:
    """Add to the lower triangle of `gram` the weights of the groups that contain both members."""
    # Each group's segment of `group_members` lists the rows of the members processed so far.
    group_members, ends = np.empty(len(graph.indices), np.int32), graph.indptr.copy()
    for row, member in enumerate(members):
        start, stop = get_entity_edge_range(graph, member)
        for group in graph.reverse_groups[start:stop]:
            group_members[ends[group]] = row
            ends[group] += 1
            for other_row in group_members[graph.indptr[group] : ends[group]]:
                gram[row, unsigned_index(other_row)] += group_weights[group]


@kernel_helper
def accumulate_ease_features(
    graph: CsrGraph,
    group_table: np.ndarray,
    ease: EaseModel,
    head: int,
    relation: int,
    buffers: KernelBuffers,
    offset: int,
) -> None:
    """Accumulate the EASE features of one query in `buffers.features`.

    The head's neighbors vote for their answers of `relation`, and the known answers vote for their
    neighbors.

    Args:
        graph: The index of the triples and the text k-NN edges.
        group_table: The result of `build_group_table` for `graph`.
        ease: The fitted weights.
        head: The query's entity.
        relation: The query's directed relation.
        buffers: The calling thread's buffers.
        offset: The first column of `EASE_FEATURES`.
    """
    features = buffers.features
    is_reached = buffers.is_reached
    reached = buffers.reached
    row = ease.row_indices[head]
    for rank in range(ease.neighbors.shape[1] if row >= 0 else 0):
        neighbor = unsigned_index(ease.neighbors[unsigned_index(row), rank])
        weight = ease.weights[unsigned_index(row), rank]
        mark_reached(is_reached, reached, neighbor)
        features[neighbor, offset + EASE_OF_HEAD] = weight
        start, stop = lookup_edge_range(graph, group_table, neighbor, relation)
        for edge in range(start, min(stop, start + MAX_VOTES_PER_NEIGHBOR)):
            answer = unsigned_index(graph.indices[unsigned_index(edge)])
            mark_reached(is_reached, reached, answer)
            features[answer, offset + EASE_VOTE] += weight
    start, stop = find_edge_range(graph, head, relation)
    scale = max((stop - start) / MAX_VOTING_ANSWERS, 1)
    for edge in range(start, min(stop, start + MAX_VOTING_ANSWERS)):
        row = ease.row_indices[graph.indices[edge]]
        for rank in range(ease.neighbors.shape[1] if row >= 0 else 0):
            neighbor = unsigned_index(ease.neighbors[unsigned_index(row), rank])
            mark_reached(is_reached, reached, neighbor)
            features[neighbor, offset + EASE_OF_ANSWERS] += (
                scale * ease.weights[unsigned_index(row), rank]
            )
