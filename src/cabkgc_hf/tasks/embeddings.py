"""Compute a unit-length embedding per entity, such that similar entities have a high cosine."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cabkgc_hf.data.writers.embeddings import (
    build_embedding_table,
    check_embeddings_path,
    write_embeddings,
)
from cabkgc_hf.features.text.name_embeddings import NameEmbeddings
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.inference.results import Embeddings
from cabkgc_hf.models.retrievers.base import RetrieverInputs
from cabkgc_hf.tasks.data_input import is_data_source
from cabkgc_hf.tasks.model_input import resolve_model, resolve_processor

GRAPH_EMBEDDING_DIM, NAME_EMBEDDING_DIM = 128, 64
# With more dimensions, the embeddings of a small graph would retain its noise.
ENTITIES_PER_DIMENSION = 10
NAME_WEIGHT = 0.6  # relative to a weight of 1 for the graph embedding
# Relative to a weight of 1 for the (relation, neighbor) features.
NEIGHBOR_WEIGHT, RELATION_WEIGHT = 0.3, 0.35
SVD_OVERSAMPLING, SVD_POWER_ITERATIONS = 16, 2


@torch.inference_mode()
def extract_retriever_embeddings(checkpoint: Checkpoint) -> np.ndarray:
    """Return the (entities, dim) concatenated answer embeddings of the checkpoint's retrievers."""
    retriever, snapshot = checkpoint.model.eval().retriever, checkpoint.processor.snapshot
    contexts = RetrieverInputs(**snapshot.build_inputs(np.zeros((1, 2), np.int64))).to(
        retriever.seen.device
    )
    first_table, *other_tables = (
        functional.normalize(table) for table in retriever.get_entity_tables(contexts).embeddings
    )
    return _concatenate_and_normalize([first_table * retriever.seen[:, None], *other_tables])


def compute_svd_embeddings(
    adjacency: CsrGraph, name_embeddings: NameEmbeddings | None
) -> np.ndarray:
    """Return (entities, dim) embeddings from a truncated SVD of the entity-feature matrix.

    An entity's features are its edges, its neighbors and its relations. If `name_embeddings` are
    given, `NAME_EMBEDDING_DIM` of their dimensions are appended.
    """
    feature_matrix = _build_feature_matrix(adjacency)
    embedding_dim = min(
        GRAPH_EMBEDDING_DIM,
        1 + len(feature_matrix) // ENTITIES_PER_DIMENSION,
        feature_matrix.shape[1],
    )
    left, singular_values = _compute_randomized_svd(
        feature_matrix, min(embedding_dim + SVD_OVERSAMPLING, *feature_matrix.shape)
    )
    components = [
        functional.normalize(
            left[:, :embedding_dim] * singular_values[:embedding_dim].sqrt(), eps=1e-6
        )
    ]
    if name_embeddings:
        # The dimensions are in ascending order of variance.
        vectors = torch.tensor(name_embeddings.vectors[:, -NAME_EMBEDDING_DIM:]).float()
        components.append(NAME_WEIGHT * functional.normalize(vectors))
    return _concatenate_and_normalize(components)


def _compute_randomized_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the first `rank` left singular vectors and singular values of a sparse `matrix`.

    This is the algorithm of `torch.svd_lowrank`, which takes no generator: seeding it would reseed
    every device, and disturb other threads that use the global generator.
    """
    is_wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if is_wide else matrix
    projection = torch.randn(tall.shape[1], rank, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(tall @ projection).Q
    for _ in range(SVD_POWER_ITERATIONS):
        basis = torch.linalg.qr(tall @ torch.linalg.qr(tall.T @ basis).Q).Q
    left, singular_values, right = torch.linalg.svd((tall.T @ basis).T, full_matrices=False)
    return right.T if is_wide else basis @ left, singular_values


def _concatenate_and_normalize(components: list[Tensor]) -> np.ndarray:
    return functional.normalize(torch.cat(components, 1), eps=1e-3).cpu().numpy()


def _build_feature_matrix(adjacency: CsrGraph) -> Tensor:
    """Build the sparse (entities, features) matrix, with IDF weights that favor rare features.

    Each row has three blocks of features, and each block is scaled to a fixed norm.
    """
    num_entities, groups = len(adjacency.group_indptr) - 1, adjacency.get_group_queries()
    edge_sources = np.repeat(np.arange(num_entities), adjacency.compute_degrees())
    connected_entities = np.flatnonzero(adjacency.compute_degrees())
    blocks = [  # (entities, feature ids, weight)
        (edge_sources, adjacency.reverse_groups, 1.0),
        # Each entity counts as its own neighbor, so that two linked entities share features.
        (
            np.r_[edge_sources, connected_entities],
            np.r_[adjacency.indices, connected_entities],
            NEIGHBOR_WEIGHT,
        ),
        (groups[:, 0], groups[:, 1], RELATION_WEIGHT),
    ]
    coo_blocks, column_offset = [], 0
    for rows, feature_ids, weight in blocks:
        frequencies = np.bincount(feature_ids)
        is_shared = frequencies[feature_ids] > 1
        rows, feature_ids = rows[is_shared], feature_ids[is_shared]
        columns = column_offset + (frequencies > 1).cumsum()[feature_ids] - 1
        values = np.log1p(num_entities / frequencies[feature_ids])
        coo_blocks.append(
            (rows, columns, weight * values / np.sqrt(np.bincount(rows, values**2))[rows])
        )
        column_offset += int((frequencies > 1).sum())
    rows, columns, values = map(np.concatenate, zip(*coo_blocks, strict=True))
    coordinates = torch.from_numpy(np.stack([rows, columns]))
    shape = (num_entities, max(column_offset, 1))
    return torch.sparse_coo_tensor(
        coordinates, torch.tensor(values).float(), shape, check_invariants=False
    ).coalesce()


def embeddings(
    model: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Embeddings:
    """Compute an L2-normalized embedding for each entity.

    A trained model gives its retriever's embeddings. Otherwise they are computed from the graph
    structure and the entity names. An entity about which nothing is known gets zeros.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        output: The .parquet or .tsv file to write. If None, the table is returned.
        overwrite: Replace an earlier embedding file in `output`.
        **options: The options of `load`.

    Returns:
        What `cabkgc embeddings --json` prints: the number of `entities`, the embedding dimension
        `width`, `source`, `output` and `written`. Without `output`, `table` replaces the last two:
        an Arrow table with the columns `id`, `name`, `types` and `vector`.
    """
    if output is not None:
        check_embeddings_path(output, overwrite)
    checkpoint = None if is_data_source(model) else resolve_model(model, options)
    processor = checkpoint.processor if checkpoint else resolve_processor(model, options)
    graph, source = processor.graph, "graph and names" if processor.name_embeddings else "graph"
    if checkpoint and checkpoint.model.has_retriever:
        vectors, source = extract_retriever_embeddings(checkpoint), "encoder"
    else:
        vectors = compute_svd_embeddings(graph.prediction_adjacency, processor.name_embeddings)
    types: list[list[str]] = [[] for _ in range(len(graph.entities))]
    for entity_type, members in graph.types.items():
        for entity in members:
            types[entity].append(entity_type)
    table = build_embedding_table(
        graph.entities.ids.array, graph.entities.names.array, types, vectors
    )
    result: Any = {"entities": len(table), "width": vectors.shape[1], "source": source}
    if output is None:
        return result | {"table": table}
    write_embeddings(output, table, overwrite)
    return result | {"output": str(output), "written": len(table)}
