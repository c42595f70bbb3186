"""A held-out permutation test of whether the graph predicts a relation's (head, tail) pairs.

The audit's own scores cannot tell: its statistics are counted on the audited triples, so on a
random graph they still rank those above corrupted triples, with an AUC of up to 0.98.
"""

import numpy as np

from cabkgc_hf.features.text.name_embeddings import NameEmbeddings
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import expand_ranges, hash_triples, is_triple_in, subtract_triples
from cabkgc_hf.inference.direction_scores import ScoredBatch, map_scored_batches
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.tasks.error_detection.probabilities import build_scorer

HELD_OUT_FRACTION, MAX_HELD_OUT = 0.2, 150  # of each relation's triples
PAIRS_PER_TRIPLE = 4
SAMPLED_STATISTICS = {"rule_heads": 2000, "most_peers": 1000}  # the test needs no exact ranks
TIE_TOLERANCE = 1e-3  # in logits
NULL_DEVIATION = 1.8  # of the concordance on random graphs, times the square root of the pair count
POOLED_PSEUDOCOUNT = 100  # pairs
# Predictability rises from 0 to 1 over this range. On random graphs the concordance is below it.
CONCORDANCE_RANGE = 0.15, 0.35


def measure_predictability(
    graph: KnowledgeGraph,
    triples: np.ndarray,
    name_embeddings: NameEmbeddings | None,
    distributed: bool = False,
) -> np.ndarray:
    """Return a value from 0 (chance) to 1 for each distinct relation of `triples`, ordered by id.

    A pair of held-out triples is concordant if it scores higher than the same pair with its tails
    exchanged. Where heads and tails are independent, either outcome is equally probable, whatever
    the degrees and the density. A relation's concordance (Somers' D) is shrunk toward a lower
    confidence bound of the pooled one, which therefore dominates for relations with few pairs.
    """
    relation_ids = np.unique(triples[:, 1])
    held_out, pairs = _sample_pairs(triples)
    exchanged = np.concatenate([pairs[:, :, :2], pairs[::-1, :, 2:]], 2)
    is_comparable = ~is_triple_in(exchanged.reshape(-1, 3), triples).reshape(2, -1).any(0)
    if not is_comparable.any():
        return np.zeros(len(relation_ids))
    context = subtract_triples(graph.known_triples, held_out)
    scorer = build_scorer(graph, context, name_embeddings, distributed, **SAMPLED_STATISTICS)
    compared = np.stack([pairs, exchanged])[:, :, is_comparable]
    original_scores, exchanged_scores = _score_triples(scorer, compared, distributed).sum(1)
    differences = original_scores - exchanged_scores
    signs = np.sign(differences) * (np.abs(differences) > TIE_TOLERANCE)
    pooled = max(signs.mean() - 2 * NULL_DEVIATION / np.sqrt(len(signs)), 0)
    relation_index = np.searchsorted(relation_ids, compared[0, 0, :, 1])
    sign_sums = np.bincount(relation_index, signs, len(relation_ids))
    pair_counts = np.bincount(relation_index, minlength=len(relation_ids))
    concordance = (sign_sums + POOLED_PSEUDOCOUNT * pooled) / (pair_counts + POOLED_PSEUDOCOUNT)
    return np.interp(concordance, CONCORDANCE_RANGE, (0, 1))


def _sample_pairs(triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return held-out triples, chosen by hash, and (2, pairs, 3) same-relation pairs of them."""
    triples = triples[np.lexsort((hash_triples(triples), triples[:, 1]))]
    _, starts, triple_counts = np.unique(triples[:, 1], return_index=True, return_counts=True)
    held_out_counts = (HELD_OUT_FRACTION * triple_counts).astype(int).clip(max=MAX_HELD_OUT)
    relation_index, held_out_index = expand_ranges(starts, held_out_counts)
    start, shifts = starts[relation_index], np.arange(1, PAIRS_PER_TRIPLE + 1)[:, None]
    partner_index = start + (held_out_index - start + shifts) % held_out_counts[relation_index]
    pair_index = np.stack([np.tile(held_out_index, PAIRS_PER_TRIPLE), partner_index.ravel()])
    return triples[held_out_index], triples[pair_index]


def _score_triples(scorer: Scorer, triples: np.ndarray, distributed: bool) -> np.ndarray:
    """Return the logit of each of the (..., 3) `triples` as an answer to its tail query."""

    def read_logits(batch: ScoredBatch) -> tuple[np.ndarray, np.ndarray]:
        query, column = np.nonzero(batch.triple_indices >= 0)
        return batch.triple_indices[query, column], batch.logits[
            query, batch.positions[query, column]
        ]

    unique_triples, row_index = np.unique(triples.reshape(-1, 3), axis=0, return_inverse=True)
    logits = np.empty(len(unique_triples))
    for index, batch_logits in map_scored_batches(scorer, unique_triples, read_logits, distributed):
        logits[index] = batch_logits
    return logits[row_index].reshape(triples.shape[:-1])
