"""Folds: training triples held out from the retriever and the rules to train the reranker."""

import numpy as np

from cabkgc_hf.data.equivalence import MIN_OVERLAP_FRACTION, MIN_SHARED_PAIRS
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.equivalence import RelationEquivalences
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import (
    compute_pair_keys,
    find_unique_queries,
    invert_triples,
    is_triple_in,
)

NUM_FOLDS = 10
# The training set sizes that get two folds. Below this range even two add little to the pretrained
# reranker, and above it one is enough.
TWO_FOLD_TRIPLE_COUNTS = range(5_000, 50_000)
MAX_EFFORT = 100
# Real graphs often lack most answers of a query at once, which independent sampling would never
# produce. So this fraction of the queries with this many answers has them held out together.
BULK_QUERY_FRACTION, BULK_ANSWER_COUNTS = 0.1, range(5, 65)
# Under a split by entity, the fraction of (entity, relation) pairs that are held out entirely. The
# rest keep the reranker accurate on other queries.
COLD_START_FRACTION = 0.7
# A fold may leave an entity without triples this many times as often as the validation split does.
# Beyond that, the reranker would learn to favor entities that no later query has.
MAX_UNSEEN_RATIO = 2


def validate_effort_and_folds(effort: float, folds: int | None) -> None:
    """Raise `CabKgcError` if `effort` or `folds` is out of range."""
    if not 0 < effort <= MAX_EFFORT:
        raise CabKgcError(
            f"effort must be above 0 and at most {MAX_EFFORT}, not {effort}. For no training, "
            "give `train` an effort of exactly 0."
        )
    if folds is not None and not 1 <= folds <= NUM_FOLDS:
        raise CabKgcError(f"folds must lie between 1 and {NUM_FOLDS}, not {folds}.")


def divide_effort(triple_count: int, effort: float) -> tuple[int, float]:
    """Return the number of folds, and the epoch multiplier that makes up the rest of `effort`."""
    default_count = 2 if triple_count in TWO_FOLD_TRIPLE_COUNTS else 1
    fold_count = min(max(round(default_count * effort**0.5), 1), NUM_FOLDS)
    return fold_count, effort * default_count / fold_count


def create_folds(
    graph: KnowledgeGraph,
    validation: np.ndarray,
    fold_count: int,
    seed: int,
    keep_unseen: bool = False,
) -> list[np.ndarray]:
    """Return up to `fold_count` masks of the training triples, mimicking the graph's split.

    The `validation` triples determine which equivalent triples are held out together, and how many
    entities may lose all their triples. Without any, a triple that implies another takes it along.
    With `keep_unseen`, any entity may lose all: a text bi-encoder can still rank it by its name.
    """
    train = graph.splits["train"]
    if (is_latest := is_triple_in(train, graph.latest_triples)).any() and not is_latest.all():
        return [is_latest]  # an earlier fold would leak future triples
    side = graph.split_by if graph.is_split_by_entity else None
    equivalences = graph.equivalences.keep_jointly_held_out(train, validation)
    masks = sample_folds(train, fold_count, seed, equivalences, graph.target_relation, side)
    rng, representatives = (
        np.random.default_rng([seed, 1]),
        equivalences.find_representatives(train),
    )
    if not len(validation) and not side:
        representatives = _find_implication_groups(train)[representatives]
        masks = [mask[representatives] for mask in masks]
    entity_count = len(graph.entities)
    unseen_fraction = _has_unseen_entity(validation, train, entity_count).sum() / max(
        len(validation), 1
    )
    for mask in [] if keep_unseen else masks:
        is_isolating = mask & _has_unseen_entity(train, train[~mask], entity_count)
        if mask.sum() > is_isolating.sum() > MAX_UNSEEN_RATIO * unseen_fraction * mask.sum():
            is_kept = rng.random(len(train)) < unseen_fraction * mask.sum() / is_isolating.sum()
            mask &= ~is_isolating | is_kept[representatives]
    return [mask for mask in masks if mask.any() and not mask.all()]


def _find_implication_groups(triples: np.ndarray) -> np.ndarray:
    """Return the first row of each triple's entity pair if one of its triples implies another.

    Any other triple gets its own row. A relation implies another that links `MIN_OVERLAP_FRACTION`
    of its pairs. Holding out one such triple alone would teach only to copy the other.
    """
    _, first_rows, pair_ids = np.unique(
        compute_pair_keys(triples), return_index=True, return_inverse=True
    )
    order = np.argsort(pair_ids, kind="stable")
    couples = np.stack([order[:-1], order[1:]])[:, np.diff(pair_ids[order]) == 0]
    rows, other_rows = np.hstack([couples, couples[::-1]])
    relations = triples[rows, 1].astype(np.int64)
    other_relations = triples[other_rows, 1] ^ (triples[rows, 0] != triples[other_rows, 0])
    _, rule_ids, hits = np.unique(
        relations << 32 | other_relations, return_inverse=True, return_counts=True
    )
    min_hits = MIN_OVERLAP_FRACTION * np.bincount(triples[:, 1])[relations]
    is_implied = hits[rule_ids] >= np.maximum(min_hits, MIN_SHARED_PAIRS)
    is_grouped = np.isin(pair_ids, pair_ids[rows[is_implied]])
    return np.where(is_grouped, first_rows[pair_ids], np.arange(len(triples)))


def _has_unseen_entity(triples: np.ndarray, context: np.ndarray, entity_count: int) -> np.ndarray:
    """Return a mask of the `triples` with an entity that no triple of `context` has."""
    degrees = np.bincount(context[:, ::2].ravel(), minlength=entity_count)
    return (degrees[triples[:, ::2]] == 0).any(1)


def sample_folds(
    train: np.ndarray,
    fold_count: int,
    seed: int,
    equivalences: RelationEquivalences,
    target: int | None = None,
    side: str | None = None,
) -> list[np.ndarray]:
    """Sample disjoint folds, each with about a tenth of the triples.

    Args:
        train: (triples, 3), the training triples.
        fold_count: The maximum number of folds.
        seed: The random seed.
        equivalences: Triples that are equivalent under these share a fold.
        target: A relation of which each fold holds a fifth.
        side: If "head" or "tail", most entities on that side have all their triples of a relation
            in one fold.

    Returns:
        A (triples,) boolean mask for each fold.
    """
    rng = np.random.default_rng(seed)
    fold_ids = rng.integers(NUM_FOLDS, size=len(train))
    query_ids = find_unique_queries(train)[1]
    answer_counts = np.bincount(query_ids)
    is_bulk_query = (rng.random(len(answer_counts)) < BULK_QUERY_FRACTION) & np.isin(
        answer_counts, BULK_ANSWER_COUNTS
    )
    is_grouped = is_bulk_query[query_ids] & (rng.random(len(train)) < 0.9)
    fold_ids[is_grouped] = rng.integers(NUM_FOLDS, size=len(answer_counts))[query_ids[is_grouped]]
    if side:
        group_ids = find_unique_queries(train if side == "head" else invert_triples(train))[1]
        is_grouped = (rng.random(len(train)) < COLD_START_FRACTION)[group_ids]
        is_grouped &= target is None or train[:, 1] == target
        fold_ids[is_grouped] = rng.integers(NUM_FOLDS, size=len(train))[group_ids[is_grouped]]
    fold_ids[train[:, 1] == target] //= 2
    representatives = equivalences.find_representatives(train)
    if side:  # so that the first fold holds all triples of its cold-start entities
        np.minimum.at(fold_ids, representatives, fold_ids.copy())
    fold_ids = fold_ids[representatives]
    masks = [fold_ids == fold_id for fold_id in range(NUM_FOLDS)]
    # In a graph with few triples, a fold may be empty or hold all of them.
    return [mask for mask in masks if mask.any() and not mask.all()][:fold_count]
