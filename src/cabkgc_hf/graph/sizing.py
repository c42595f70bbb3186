"""All defaults that depend on the size of a graph. None depends on the data set's name."""

from dataclasses import dataclass

import numpy as np

# Above this entity count, each setting with a per-entity cost decreases in inverse proportion, down
# to a minimum, so that the total cost stays constant.
FULL_SIZE_ENTITIES = 100_000
SMALL_GRAPH_TRIPLES = 20_000
# Above this, doubling the path budget gains about .001 MRR and costs a fifth of the run time.
LARGE_GRAPH_TRIPLES = 100_000
# In a large graph with this many triples per entity, ComplEx retrieves so well, and the triples are
# so redundant, that smaller feature budgets lose only about .001 MRR. More epochs recover that.
DENSE_TRIPLES_PER_ENTITY = 10
DENSE_CANDIDATE_COUNT = 96
DEFAULT_CANDIDATE_COUNT = 128
DENSE_SAMPLED_EDGES = 24
# On a dense graph of up to this many triples, ComplEx trains for enough epochs that the context
# encoder adds nothing. As the only retriever, it does best with this fraction of the candidates.
MAX_COMPLEX_ONLY_TRIPLES, COMPLEX_ONLY_CANDIDATE_FRACTION = 500_000, 3 / 4
# The mean degree of the entity that an edge leads to. Below this, three hops reach too few
# entities.
SPARSE_BRANCHING_FACTOR = 30
# A graph is sparse if sparse regions hold this fraction of its triples, even with hubs elsewhere.
SPARSE_REGION_FRACTION = 0.4
# Triple counts and their effort multipliers. Without a text bi-encoder, a sparse graph needs more
# ComplEx epochs and more reranker examples. A small graph should still train in seconds, and a
# large one has enough of both.
SPARSE_EFFORT_SCHEDULE = (SMALL_GRAPH_TRIPLES, 80_000, 350_000), (1, 4, 1)
ENTITIES_PER_EXAMPLE, MIN_TRAIN_BATCH_SIZE, MAX_TRAIN_BATCH_SIZE = 96, 256, 2**16
MAX_TRAINING_EXAMPLES = 2_000_000  # summed over retriever epochs, but at least one epoch runs
# On a larger graph, a sample of this many heads suffices for the rule counts.
MAX_RULE_HEADS = 100_000
# The head's edges that are sampled. Other entities that share them vote as similar heads.
MAX_SAMPLED_EDGES = 96
MAX_EASE_ENTITIES = 15_000  # the highest-degree entities; fitting is cubic in their number
# Without training, fitting the statistics is the entire run time, so the samples are smaller.
UNTRAINED_EASE_ENTITIES, UNTRAINED_RULE_TRIPLES, MIN_RULE_HEADS = 6000, 150_000, 5000


@dataclass(frozen=True)
class SizeDefaults:
    """The default hyperparameters for one graph.

    Attributes:
        hops: The maximum path length.
        path_budget: The maximum number of paths per hop.
        min_epochs: The lower bound on retriever epochs, before `MAX_TRAINING_EXAMPLES` applies.
        effort_without_bi_encoder: The effort multiplier for a model without a text bi-encoder.
        candidate_count: The size of a query's candidate set.
        sampled_edge_count: The number of a head's edges from which similar heads are found.
        retrieved_count: The number of candidates from an ensemble of one retriever.
        needs_context_encoder: Whether the ensemble should include the context encoder.
        complex_dim: The embedding dimension of ComplEx.
        complex_dim_with_bi_encoder: The same, if the ensemble includes a text bi-encoder.
        name_embedding_dim: The number of principal components kept of the name embeddings.
        untrained_rule_heads: The number of heads sampled for rule counts, without training.
        text_neighbor_count: The number of text k-NN edges from each name.
        max_names_per_word: The number of names tried for each word, which keeps the search linear.
        num_negatives: The number of negatives sampled per batch.
        min_batch_size: The lower bound on the retriever's batch size.
        query_fraction: The factor by which query budgets are scaled.
    """

    hops: int
    path_budget: int
    min_epochs: int
    effort_without_bi_encoder: float
    candidate_count: int
    sampled_edge_count: int
    retrieved_count: int
    needs_context_encoder: bool
    complex_dim: int
    complex_dim_with_bi_encoder: int
    name_embedding_dim: int
    untrained_rule_heads: int
    text_neighbor_count: int
    max_names_per_word: int
    num_negatives: int
    min_batch_size: int
    query_fraction: float

    @classmethod
    def from_triples(cls, triples: np.ndarray, num_entities: int) -> "SizeDefaults":
        """Compute the defaults from the training `triples`, (n, 3), and the entity count."""
        is_sparse = _is_sparse(triples[:, ::2])
        is_dense = len(triples) > max(LARGE_GRAPH_TRIPLES, DENSE_TRIPLES_PER_ENTITY * num_entities)
        rule_heads = UNTRAINED_RULE_TRIPLES * num_entities // max(len(triples), 1)
        scale = min(FULL_SIZE_ENTITIES / max(num_entities, 1), 1)

        def scale_down(max_value: int, min_value: int, step: int = 1) -> int:
            return max(round(max_value * scale / step) * step, min_value)

        complex_dim = scale_down(
            128 if len(triples) < SMALL_GRAPH_TRIPLES else 256, min_value=64, step=16
        )
        if is_dense:
            path_budget = 750
        elif is_sparse or len(triples) > LARGE_GRAPH_TRIPLES:
            path_budget = 1000
        else:
            path_budget = 2000
        effort = float(np.interp(len(triples), *SPARSE_EFFORT_SCHEDULE)) if is_sparse else 1
        return cls(
            hops=5 if is_sparse else 3,
            path_budget=path_budget,
            effort_without_bi_encoder=effort,
            min_epochs=8 if is_dense else 6,
            candidate_count=DENSE_CANDIDATE_COUNT if is_dense else DEFAULT_CANDIDATE_COUNT,
            sampled_edge_count=DENSE_SAMPLED_EDGES if is_dense else MAX_SAMPLED_EDGES,
            retrieved_count=44 if is_dense else 36,
            needs_context_encoder=not is_dense or len(triples) > MAX_COMPLEX_ONLY_TRIPLES,
            complex_dim=complex_dim,
            # With few triples per entity, ComplEx learns little beyond what the names provide.
            complex_dim_with_bi_encoder=min(
                16 * max(len(triples) // max(num_entities, 1), 4), complex_dim
            ),
            name_embedding_dim=scale_down(384, min_value=64, step=16),
            untrained_rule_heads=min(max(rule_heads, MIN_RULE_HEADS), MAX_RULE_HEADS),
            text_neighbor_count=scale_down(12, min_value=3),
            max_names_per_word=max(round(256 * scale**2), 4),
            num_negatives=scale_down(1536, min_value=512, step=64),
            # Adam updates the whole entity embedding table at each step. A batch size proportional
            # to the table keeps that cost constant per example.
            min_batch_size=min(
                max(num_entities // ENTITIES_PER_EXAMPLE, MIN_TRAIN_BATCH_SIZE),
                MAX_TRAIN_BATCH_SIZE,
            ),
            query_fraction=max(scale, 0.1),
        )

    @property
    def untrained_settings(self) -> dict[str, int]:
        """The `ContextSettings` values for a model without training."""
        return {
            "rule_heads": self.untrained_rule_heads,
            "most_peers": UNTRAINED_EASE_ENTITIES,
            "shortlist": DEFAULT_CANDIDATE_COUNT,
            "polled_edges": MAX_SAMPLED_EDGES,
        }

    def scale_query_count(self, query_count: int) -> int:
        """Reduce `query_count` on a large graph, where each query costs one logit per entity."""
        return int(query_count * self.query_fraction)


def _is_sparse(endpoints: np.ndarray) -> bool:
    degrees = np.bincount(endpoints.ravel()).astype(float)
    if degrees @ degrees < SPARSE_BRANCHING_FACTOR * degrees.sum():
        return True
    neighbor_degree_sums = np.bincount(endpoints.ravel(), degrees[endpoints[:, ::-1]].ravel())
    is_in_region = neighbor_degree_sums < SPARSE_BRANCHING_FACTOR * degrees
    return bool(is_in_region[endpoints].all(1).sum() > SPARSE_REGION_FRACTION * len(endpoints))


def compute_encoded_name_count(name_count: int) -> int:
    """Return how many of `name_count` names the sentence encoder processes.

    Above 1.5 times `FULL_SIZE_ENTITIES`, the result decreases slowly as `name_count` grows.
    """
    threshold = 1.5 * FULL_SIZE_ENTITIES
    return (
        name_count if name_count <= threshold else int(threshold * (threshold / name_count) ** 0.5)
    )
