"""Search a whole graph for its most probable missing triples, and select a diverse subset."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.ontology import Ontology, OntologyChecker, build_verdict_equivalences
from cabkgc_hf.graph.triples import (
    EncodedTriple,
    append_inverses,
    create_empty_triples,
    invert_relation,
    invert_triples,
    is_inverse,
    union_triples,
)
from cabkgc_hf.inference.constraints import AnswerFilter
from cabkgc_hf.inference.direction_scores import DirectionScorer
from cabkgc_hf.inference.explanations.attribution import explain_triples
from cabkgc_hf.inference.probabilities import (
    calibrate_candidates,
    compute_log_odds,
    compute_sigmoid,
    get_log_odds,
    is_irreflexive_self_loop,
)
from cabkgc_hf.inference.relation_types import RelationTypes
from cabkgc_hf.inference.results import MissingFact
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.inference.triple_scoring import score_triples
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.parallel import map_batches
from cabkgc_hf.runtime.progress import Progress

MIN_MISSING_ANSWER_PROBABILITY = 0.003  # a query below it is skipped
EXPLANATION_BATCH_SIZE = 2048
# The first pass keeps OVERSAMPLING_FACTOR * top_k + EXTRA_CANDIDATE_COUNT triples.
OVERSAMPLING_FACTOR, EXTRA_CANDIDATE_COUNT = 3, 2000
EXTRA_CANDIDATES_PER_ENTITY = 10
BATCHES_PER_MERGE = 16  # per process, before their candidates are merged and pruned
# A triple is pruned if its single-direction log-odds are this far below the minimum probability.
PRUNING_MARGIN_LOG_ODDS = 4


def select_diverse_triples(
    triples: np.ndarray, top_k: int, per_entity: int | None, ontology: Ontology | None = None
) -> np.ndarray:
    """Greedily select triples, skipping each that would exceed a limit given those before it.

    Args:
        triples: (triples, 3), in descending order of priority.
        top_k: The maximum number of triples to select.
        per_entity: The maximum number of selected triples per entity, or None for no limit.
        ontology: If given, the selection has no two equivalent triples, and at most one answer per
            query of a functional relation. Class-level triples are exempt.

    Returns:
        The indices of the selected triples, in ascending order.
    """
    if not (per_entity or ontology):
        return np.arange(len(triples))[:top_k]
    usage_counts: Counter[Hashable] = Counter()
    selected_indices: list[int] = []
    is_class_level = ontology.is_class_level(triples) if ontology else np.zeros(len(triples), bool)
    for index, triple in enumerate(triples):
        applicable_ontology = None if is_class_level[index] else ontology
        limits = dict(
            _iter_selection_limits(tuple(triple.tolist()), per_entity, applicable_ontology)
        )
        if all(usage_counts[key] < limit for key, limit in limits.items()):
            usage_counts.update(limits.keys())
            selected_indices.append(index)
            if len(selected_indices) == top_k:
                break
    return np.array(selected_indices, np.int64)


def _iter_selection_limits(
    triple: EncodedTriple, per_entity: int | None, ontology: Ontology | None
) -> Iterator[tuple[Hashable, int]]:
    """Yield (key, limit) for each counter that selecting `triple` would increment."""
    head, relation, tail = triple
    for entity, directed_relation, answer in (triple, (tail, invert_relation(relation), head)):
        if per_entity:
            yield entity, per_entity
        if ontology:
            query = (
                entity,
                min([directed_relation, *ontology.equivalences.get_equivalents(directed_relation)]),
            )
            yield query if ontology.is_functional[directed_relation] else (*query, answer), 1


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return, for each element of `groups`, the number of earlier elements with the same value."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


class _TopRows(NamedTuple):
    """The highest-valued rows so far. Memory depends on `capacity`, not on the rows merged in."""

    rows: np.ndarray
    values: np.ndarray
    capacity: int
    per_entity: int | None = None  # applies separately to heads and to tails

    @property
    def threshold(self) -> float:
        """The value that a new row must exceed."""
        return self.values[-1] if len(self.values) == self.capacity else -np.inf

    def merge_rows(self, rows: np.ndarray, values: np.ndarray) -> "_TopRows":
        """Return a new instance with the best of the current and the given rows."""
        is_above = values > self.threshold
        rows = np.concatenate([self.rows, rows[is_above]])
        values = np.concatenate([self.values, values[is_above]])
        order = np.argsort(-values, kind="stable")
        for column in (0, 2) if self.per_entity else ():
            order = order[rank_within_groups(rows[order, column]) < self.per_entity]
        return self._replace(
            rows=rows[order[: self.capacity]], values=values[order[: self.capacity]]
        )


def _create_top_rows(column_count: int, capacity: int, per_entity: int | None = None) -> _TopRows:
    return _TopRows(
        np.empty((0, column_count), np.int64), np.empty(0, np.float32), capacity, per_entity
    )


def select_queries(
    scorer: Scorer, heads: np.ndarray, relations: np.ndarray, max_queries: int
) -> tuple[np.ndarray, int]:
    """Select the (head, directed relation) queries that most probably have a missing answer.

    Returns:
        Up to `max_queries` sorted queries, and the number that reached the probability threshold.
    """
    top_queries, eligible_count = _create_top_rows(2, max_queries), 0
    # Up to 2,000 queries take only a second or two, so they need no threshold.
    threshold = MIN_MISSING_ANSWER_PROBABILITY if len(heads) * len(relations) > 2000 else 0
    for queries, probabilities in scorer.snapshot.missing_answer_estimator.estimate_all_pairs(
        heads, relations
    ):
        is_eligible = probabilities >= threshold
        top_queries = top_queries.merge_rows(queries[is_eligible], probabilities[is_eligible])
        eligible_count += int(is_eligible.sum())
    return top_queries.rows[np.lexsort(top_queries.rows.T[::-1])], eligible_count


@dataclass(frozen=True)
class CompletionSearch:
    """A search for the `top_k` missing triples whose probability is at least `min_probability`.

    Attributes:
        answer_filter: Limits the tails of the triples.
        per_entity: Maximum number of triples per entity, or None for no limit.
        distributed: Whether to divide the queries among the processes.
    """

    scorer: Scorer
    answer_filter: AnswerFilter
    top_k: int
    min_probability: float
    per_entity: int | None
    distributed: bool

    def find_entailed_triples(self, heads: np.ndarray, relations: np.ndarray) -> np.ndarray:
        """Return the missing triples that the ontology entails for `heads` and `relations`.

        The result has shape (triples, 3), and is ordered round-robin by relation.
        """
        if (checker := self.scorer.snapshot.ontology_checker) is None:
            return create_empty_triples()
        triples = checker.entailed_triples
        is_queried = np.zeros(len(triples), bool)
        for directed in (triples, invert_triples(triples)):
            is_queried |= np.isin(directed[:, 0], heads) & np.isin(directed[:, 1], relations)
        triples = self._filter_triples(triples[is_queried])
        triples = triples[
            self._is_new_answer(triples, triples[:, 2:])[:, 0]
            & ~self._known_triple_checker.violates_axioms(triples)
        ]
        return triples[np.argsort(rank_within_groups(triples[:, 1]), kind="stable")]

    def find_top_triples(
        self, queries: np.ndarray, entailed: np.ndarray, max_entailed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Select up to `max_entailed` of `entailed`, followed by the predictions for `queries`.

        Returns:
            The triples, of shape (triples, 3), and their probabilities.
        """
        snapshot = self.scorer.snapshot
        ontology = snapshot.ontology_checker.ontology if snapshot.ontology_checker else None
        entailed = entailed[
            select_diverse_triples(entailed, max_entailed, self.per_entity, ontology)
        ][:max_entailed]
        predicted, log_odds = self._predict_triples(queries)
        triples = np.concatenate([entailed, predicted])
        probabilities = np.concatenate([np.ones(len(entailed)), compute_sigmoid(log_odds)])
        selected = np.unique(
            build_verdict_equivalences(snapshot.graph).find_representatives(triples)
        )
        selected = selected[probabilities[selected] >= self.min_probability]
        selected = selected[
            select_diverse_triples(triples[selected], self.top_k, self.per_entity, ontology)
        ]
        return triples[selected], probabilities[selected]

    def _predict_triples(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Collect triples from each query's direction, then rescore them as `score` does."""
        scorer, is_head_query = self.scorer, is_inverse(queries[:, 1])
        tail_results = self._collect_candidates(queries[~is_head_query], self.answer_filter)
        if not (scorer.uses_both_directions or is_head_query.any()):
            return tail_results.rows, tail_results.values
        tail_triples, head_triples = (
            results.rows[
                compute_sigmoid(results.values + PRUNING_MARGIN_LOG_ODDS) >= self.min_probability
            ]
            for results in (tail_results, self._collect_candidates(queries[is_head_query], None))
        )
        triples = union_triples(tail_triples, self._filter_triples(invert_triples(head_triples)))
        log_odds = score_triples(
            scorer, triples, DirectionScorer.from_caches(scorer, (), self.distributed)
        ).log_odds
        order = np.argsort(-log_odds, kind="stable")
        return triples[order], log_odds[order]

    def _collect_candidates(
        self, queries: np.ndarray, answer_filter: AnswerFilter | None
    ) -> _TopRows:
        scorer = self.scorer
        per_entity = (
            self.per_entity and OVERSAMPLING_FACTOR * self.per_entity + EXTRA_CANDIDATES_PER_ENTITY
        )
        top_triples = _create_top_rows(
            3, OVERSAMPLING_FACTOR * self.top_k + EXTRA_CANDIDATE_COUNT, per_entity
        )

        def score_batch(batch: slice) -> tuple[np.ndarray, np.ndarray]:
            candidate_set, logits = scorer(queries[batch], answer_filter=answer_filter)
            direction_scores = calibrate_candidates(scorer, candidate_set, logits)
            candidates = candidate_set.candidates
            # `compute_log_odds` raises only entailed triples, which are excluded below.
            is_new = (
                (candidates >= 0)
                & (get_log_odds(direction_scores) > top_triples.threshold)
                & self._is_new_answer(queries[batch], candidates)
            )
            is_new &= ~is_irreflexive_self_loop(scorer.snapshot, queries[batch], candidates)
            if candidate_set.allowed_mask is not None:
                is_new &= np.take_along_axis(candidate_set.allowed_mask, candidates, 1)
                # Keep only the first occurrence of each entity.
                is_new &= candidate_set.find_positions(candidates) == np.arange(candidates.shape[1])
            row, position = np.nonzero(is_new)
            triples = np.column_stack([queries[batch][row], candidates[row, position]])
            is_typical = self._has_typical_types(triples)
            triples, row, position = triples[is_typical], row[is_typical], position[is_typical]
            log_odds = compute_log_odds(scorer, triples, direction_scores[None, row, position])
            if checker := scorer.snapshot.ontology_checker:
                is_undecided = (
                    checker.classify_triples(triples) == 0
                ) & ~self._known_triple_checker.violates_axioms(triples)
                triples, log_odds = triples[is_undecided], log_odds[is_undecided]
            progress.update(len(candidates) * process_count)
            return triples, log_odds

        batches = list(scorer.iter_batches(queries))
        process_count = process_group.get_world_size() if self.distributed else 1
        with Progress("Asking", len(queries), "queries") as progress:
            for start in range(0, len(batches), step := BATCHES_PER_MERGE * process_count):
                chunk = batches[start : start + step]
                for result in (process_group.map_distributed if process_count > 1 else map_batches)(
                    score_batch, chunk
                ):
                    top_triples = top_triples.merge_rows(*result)
        return top_triples

    def _filter_triples(self, triples: np.ndarray) -> np.ndarray:
        if not self.answer_filter:
            return triples
        return triples[
            np.array(
                [self.answer_filter.get_relation_mask(r)[t] for _, r, t in triples.tolist()], bool
            )
        ]

    def _has_typical_types(self, triples: np.ndarray) -> np.ndarray:
        """Mark the directed `triples` that fit `RelationTypes`. Tails that the user chose do."""
        if self._relation_types is None:
            return np.ones(len(triples), bool)
        directed = append_inverses(triples)
        is_chosen_tail = is_inverse(directed[:, 1]) & self.answer_filter.is_explicit
        return (self._relation_types.accepts_heads(directed) | is_chosen_tail).reshape(2, -1).all(0)

    @cached_property
    def _relation_types(self) -> RelationTypes | None:
        snapshot = self.scorer.snapshot
        return RelationTypes(snapshot.graph, snapshot.triples) if snapshot.graph.types else None

    def _is_new_answer(self, queries: np.ndarray, entities: np.ndarray) -> np.ndarray:
        known = self.scorer.snapshot.graph.known_adjacency
        return ~known.has_answers(queries, entities) & ~self._reviewed_triples.has_answers(
            queries, entities
        )

    @cached_property
    def _reviewed_triples(self) -> CsrGraph:
        """The added triples and labeled negatives, with their equivalent triples.

        The equivalent of a training triple can be reported as missing; that of a reviewed triple
        cannot.
        """
        graph = self.scorer.snapshot.graph
        reviewed = union_triples(graph.added_triples, graph.labeled_negatives)
        return graph.build_adjacency(build_verdict_equivalences(graph).append_equivalents(reviewed))

    @cached_property
    def _known_triple_checker(self) -> OntologyChecker:
        """An ontology checker that includes held-out triples, which must not be contradicted."""
        return self.scorer.snapshot.get_known_triples_checker()


def format_missing_triples(
    scorer: Scorer, triples: np.ndarray, probabilities: np.ndarray, explain: bool
) -> Iterator[MissingFact]:
    """Yield a result dict for each triple, with explanations if `explain` is true."""
    graph = scorer.snapshot.graph
    for start in range(0, len(triples), EXPLANATION_BATCH_SIZE):
        batch = triples[start : start + EXPLANATION_BATCH_SIZE]
        explanations = explain_triples(scorer, batch) if explain else None
        for index, triple in enumerate(batch):
            row = graph.get_triple_columns(triple) | {
                "probability": float(probabilities[start + index])
            }
            yield cast(
                MissingFact, row if explanations is None else row | {"reasons": explanations[index]}
            )
