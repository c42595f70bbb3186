"""Pretraining graphs for the reranker: subgraphs of three real graphs, and synthetic graphs.

Zero-shot accuracy depends on the diversity of these graphs, not on the size of the reranker. A
graph is an array of (head, relation, tail) ids.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.sizing import DEFAULT_CANDIDATE_COUNT
from cabkgc_hf.graph.triples import create_empty_triples, deduplicate_triples, to_directed_relation
from cabkgc_hf.graph.vocabulary import Vocabulary

HELD_OUT_FRACTION = 0.1  # the probabilities assume that a user's graph lacks this fraction


class PretrainingGraph(NamedTuple):
    """A graph to pretrain on.

    Attributes:
        category: A label for how the graph was sampled or generated.
        triples: Shape (triples, 3).
        is_held_out: A boolean mask of shape (triples,).
        max_queries: The maximum number of queries to sample from the graph.
    """

    category: str
    triples: np.ndarray
    is_held_out: np.ndarray
    max_queries: int


def to_knowledge_graph(
    triples: np.ndarray, source: str, is_held_out: np.ndarray | None = None
) -> tuple[KnowledgeGraph, np.ndarray]:
    """Build a `KnowledgeGraph` of the triples that the mask `is_held_out` does not select.

    Returns:
        The graph, and all of `triples` converted to its ids.
    """
    entities, entity_ids = np.unique(triples[:, ::2], return_inverse=True)
    relations, relation_ids = np.unique(triples[:, 1], return_inverse=True)
    triples = np.insert(entity_ids, 1, to_directed_relation(relation_ids), axis=1).astype(np.int32)
    # Isolated entities pad a tiny graph, so that all candidate sets have the same size.
    sizes = {"entity": max(len(entities), DEFAULT_CANDIDATE_COUNT), "relation": len(relations)}
    vocabularies = [
        Vocabulary.build(item_type, map(str, range(size)), {}) for item_type, size in sizes.items()
    ]
    train = deduplicate_triples(triples if is_held_out is None else triples[~is_held_out])
    splits = {"train": train, "validation": create_empty_triples(), "test": create_empty_triples()}
    return KnowledgeGraph(*vocabularies, splits, False, source), triples


def generate_pretraining_graphs(
    real_graphs: dict[str, np.ndarray], rng: Generator, round_count: int
) -> Iterator[PretrainingGraph]:
    """Yield samples of each of `real_graphs`, then synthetic graphs.

    `round_count` scales the number of small graphs.
    """

    def make_graph(category: str, triples: np.ndarray, max_queries: int) -> PretrainingGraph:
        triples = np.unique(triples, axis=0)
        return PretrainingGraph(
            category, triples, rng.random(len(triples)) < HELD_OUT_FRACTION, max_queries
        )

    for name, triples in real_graphs.items():
        yield make_graph(f"{name}, whole", triples, 12_000)
        for fraction in (0.4, 0.15):
            yield make_graph(f"{name}, thinned", subsample_triples(triples, fraction, rng), 6000)
        yield PretrainingGraph(f"{name}, newcomers", *simulate_cold_start(triples, rng), 4000)
        for _ in range(round_count):
            subgraph = sample_neighborhoods(subsample_relations(triples, rng), rng)
            yield make_graph(
                f"{name}, piece", subsample_triples(subgraph, rng.uniform(0.4, 1.5), rng), 1500
            )
            subgraph = sample_neighborhoods(triples, rng)
            yield make_graph(f"{name}, piece", subgraph, 1500)
            yield make_graph(f"{name}, derived", add_derived_relations(subgraph, rng), 800)
        for size in (60, 150, 400, 1000):
            yield make_graph(f"{name}, core", extract_dense_core(triples, size), 1200)
    for _ in range(round_count):
        yield make_graph("planted", add_derived_relations(generate_clustered_graph(rng), rng), 600)
        yield make_graph("clustered", generate_clustered_graph(rng), 600)
        for _ in range(3):
            yield make_graph("catalogue", generate_catalog_graph(rng), 600)
        yield make_graph("noise", generate_noise_graph(rng), 200)
        for _ in range(4):
            yield make_graph("tiny", generate_noise_graph(rng, max_triples=80), 100)


def subsample_triples(triples: np.ndarray, fraction: float, rng: Generator) -> np.ndarray:
    """Keep each triple with probability `fraction`."""
    return triples[rng.random(len(triples)) < fraction]


def subsample_relations(triples: np.ndarray, rng: Generator) -> np.ndarray:
    """Keep the triples of a random subset of the relations, or all if the subset is empty."""
    is_kept = rng.random(triples[:, 1].max() + 1) < rng.uniform(0.3, 1)
    return triples[is_kept[triples[:, 1]]] if is_kept.any() else triples


def induce_subgraph(triples: np.ndarray, entities: np.ndarray) -> np.ndarray:
    """Return the triples whose head and tail are both in `entities`."""
    return triples[np.isin(triples[:, ::2], entities).all(1)]


def extract_dense_core(triples: np.ndarray, size: int) -> np.ndarray:
    """Return the dense subgraph of the `size` most central entities."""
    degrees = np.bincount(triples[:, ::2].ravel())
    for _ in range(3):
        degrees = np.bincount(triples[:, ::2].ravel(), np.log1p(degrees[triples[:, ::-2]]).ravel())
    return induce_subgraph(triples, np.argsort(-degrees, kind="stable")[:size])


def sample_neighborhoods(triples: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the subgraph induced by entities within a few hops of random roots."""
    edges = np.concatenate([triples[:, ::2], triples[:, ::-2]])
    edges = edges[np.argsort(edges[:, 0], kind="stable")]
    starts = np.searchsorted(edges[:, 0], np.arange(edges.max() + 2))
    target_size = min(2 ** rng.uniform(8.5, 12.5), edges.max() / 3)
    max_frontier_size = rng.integers(8, 100)
    selected: set[int] = set()
    for root in rng.choice(edges[:, 0], 2000):
        frontier = [root]
        for _ in range(3):
            selected.update(frontier)
            neighbors = np.unique(
                np.concatenate(
                    [edges[starts[entity] : starts[entity + 1], 1] for entity in frontier]
                )
            )
            frontier = rng.permutation(neighbors)[:max_frontier_size].tolist()
        if len(selected) > target_size:
            break
    return induce_subgraph(triples, np.array(sorted(selected)))


def simulate_cold_start(triples: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Reduce about half of the entities to a few triples each, like new entities.

    Returns:
        The remaining triples and their held-out mask. Triples of the reduced entities are held out
            more often.
    """
    degrees = np.bincount(triples[:, ::2].ravel())
    keep_probabilities = np.where(rng.random(len(degrees)) < 0.5, 3 / degrees.clip(min=3), 1)
    is_kept = rng.random(len(triples)) < 0.6 * keep_probabilities[triples[:, ::2]].min(1)
    triples = triples[is_kept]
    hold_out_probabilities = np.where(
        keep_probabilities[triples[:, ::2]].min(1) < 1, 2 * HELD_OUT_FRACTION, HELD_OUT_FRACTION / 2
    )
    return triples, rng.random(len(triples)) < hold_out_probabilities


def add_derived_relations(
    triples: np.ndarray, rng: Generator, min_fraction: float = 0.2
) -> np.ndarray:
    """Add incomplete synonyms, inverses and compositions of relations, as in extracted graphs.

    Each new relation keeps at least about `min_fraction` of its triples.
    """
    for _ in range(rng.integers(2, 12) * bool(len(triples))):
        first = triples[triples[:, 1] == rng.choice(triples[:, 1])]
        first = first[:, ::-1] if rng.random() < 0.5 else first
        pairs = first[:, ::2]
        if rng.random() < 0.5:
            edges = triples if rng.random() < 0.5 else triples[:, ::-1]
            next_edges = edges[np.isin(edges[:, 0], pairs[:, 1])]
            if len(next_edges):
                pairs = _compose_pairs(
                    pairs, next_edges[next_edges[:, 1] == rng.choice(next_edges[:, 1])][:, ::2]
                )
        pairs = subsample_triples(
            pairs[pairs[:, 0] != pairs[:, 1]], rng.uniform(min_fraction, min_fraction + 1), rng
        )
        if 0 < len(pairs) < len(triples) / 2:
            triples = np.concatenate(
                [triples, np.insert(pairs, 1, triples[:, 1].max() + 1, axis=1)]
            )
    return triples


def _compose_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distinct pairs (a, c) with (a, b) in `first` and (b, c) in `second`."""
    second = second[np.argsort(second[:, 0], kind="stable")]
    low, high = (np.searchsorted(second[:, 0], first[:, 1], side) for side in ("left", "right"))
    row = np.repeat(np.arange(len(first)), high - low)
    second_indices = np.arange(len(row)) + (high - (high - low).cumsum())[row]
    return np.unique(np.stack([first[row, 0], second[second_indices, 1]], 1), axis=0)


def generate_clustered_graph(rng: Generator) -> np.ndarray:
    """Generate a block model: each relation links some pairs of clusters, densely or sparsely."""
    entity_count = int(2 ** rng.uniform(5, 10))
    cluster_count = max(int(entity_count / 2 ** rng.uniform(1.5, 4.5)), 3)
    clusters, parts = rng.integers(cluster_count, size=entity_count), []
    for relation in range(rng.integers(2, 20)):
        target_clusters = (
            rng.permutation(cluster_count) if rng.random() < 0.6 else np.arange(cluster_count)
        )
        is_used = rng.random(cluster_count) < rng.uniform(0.1, 1)
        popularity = rng.random(entity_count) ** rng.uniform(0, 3)
        probabilities = (
            (target_clusters[clusters][:, None] == clusters) & is_used[clusters][:, None]
        ) * popularity
        pairs = np.argwhere(
            rng.random(probabilities.shape) < probabilities * 2 ** rng.uniform(-3, 2)
        )
        parts.append(np.insert(pairs[pairs[:, 0] != pairs[:, 1]], 1, relation, axis=1))
    return np.concatenate(parts)


def generate_catalog_graph(rng: Generator) -> np.ndarray:
    """Generate a curated graph, in which each entity type has attributes and rules hold."""
    sizes = (2 ** rng.uniform(2, 9, rng.integers(3, 8))).astype(int)
    sizes[0] += 100
    starts, parts = sizes.cumsum() - sizes, []
    for relation in range(rng.integers(3, 10)):
        head_type, tail_type = rng.integers(len(sizes), size=2) * [relation > 1, 1]
        answer_counts = 1 + rng.poisson(rng.choice([0, 0, 0.3, 2]), sizes[head_type])
        answer_counts *= rng.random(sizes[head_type]) < rng.choice([1, 1, 0.9, 0.4])
        heads = starts[head_type] + np.repeat(np.arange(sizes[head_type]), answer_counts)
        tails = sizes[tail_type] * rng.random(len(heads)) ** rng.uniform(1, 4)
        parts.append(np.column_stack([heads, 0 * heads + relation, starts[tail_type] + tails]))
    triples = np.concatenate(parts).astype(int)
    return add_derived_relations(triples[triples[:, 0] != triples[:, 2]], rng, min_fraction=0.8)


def generate_hierarchy_graph(rng: Generator) -> np.ndarray:
    """Generate a tree (such as people, towns, countries) whose leaves inherit its attributes."""
    sizes = [int(2 ** rng.uniform(6.5, 10.5))]
    for _ in range(rng.integers(2, 4)):
        sizes.append(max(int(sizes[-1] / 2 ** rng.uniform(1, 5)), 3))
    starts, next_id = np.cumsum([0, *sizes[:-1]]), sum(sizes)
    ancestors, pairs = [np.arange(sizes[0])], []  # each item's ancestor on each level
    for level in range(1, len(sizes)):
        parent = (sizes[level] * rng.random(sizes[level - 1]) ** rng.uniform(1, 2)).astype(int)
        ancestors.append(parent[ancestors[-1]])
        pairs.append((starts[level - 1] + np.arange(len(parent)), starts[level] + parent))
    for level in rng.integers(1, len(sizes), size=rng.integers(1, 4)):
        values = starts[level] + np.arange(sizes[level])
        if rng.random() < 0.6:
            owners, values = values, next_id + rng.integers(sizes[level], size=sizes[level])
            next_id += sizes[level]
            pairs += [(owners, values)] * (rng.random() < 0.7)
        follows_rule = rng.random(sizes[0]) < rng.choice([1, 1, 1, 0.93])
        pairs.append(
            (
                ancestors[0],
                np.where(follows_rule, values[ancestors[level]], rng.choice(values, sizes[0])),
            )
        )
    for _ in range(rng.integers(3)):  # random relations
        heads = np.repeat(ancestors[0], 1 + rng.poisson(rng.choice([0, 1]), sizes[0]))
        first, count = (0, sizes[0]) if rng.random() < 0.5 else (next_id, rng.integers(2, 60))
        pairs.append((heads, first + rng.integers(count, size=len(heads))))
    parts = [
        subsample_triples(
            np.stack([heads, 0 * heads + relation, tails], 1),
            rng.choice([1, 1, 0.9, 0.6]),
            rng,
        )
        for relation, (heads, tails) in enumerate(pairs)
    ]
    triples = np.unique(np.concatenate(parts), axis=0)
    return triples[triples[:, 0] != triples[:, 2]]


def generate_regular_graphs(rng: Generator, count: int) -> Iterator[PretrainingGraph]:
    """Yield `count` hierarchies for the error detector, in which any exception is an error."""
    for _ in range(count):
        triples = generate_hierarchy_graph(rng)
        yield PretrainingGraph("hierarchy", triples, np.zeros(len(triples), bool), 0)


def generate_noise_graph(rng: Generator, max_triples: int = 4000) -> np.ndarray:
    """Generate a graph without structure, on which the calibrator learns low probabilities."""
    triple_count = int(2 ** rng.uniform(np.log2(max_triples) - 4, np.log2(max_triples)))
    entity_count = max(int(triple_count * 2 ** rng.uniform(-3, 2)), 4)
    heads, tails = (
        entity_count * rng.random(triple_count) ** rng.choice([1, 2, 50]) for _ in range(2)
    )
    relations = rng.integers(rng.integers(1, 6), size=triple_count)
    triples = np.column_stack([heads, relations, tails]).astype(int)
    return triples[triples[:, 0] != triples[:, 2]]
