"""Rank the triples of a graph by their error probability."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.ontology import OntologyChecker, build_verdict_equivalences
from cabkgc_hf.graph.triples import (
    append_inverses,
    find_unique_queries,
    get_query_side,
    invert_relation,
    is_triple_in,
)
from cabkgc_hf.inference.completion import EXPLANATION_BATCH_SIZE, select_diverse_triples
from cabkgc_hf.inference.probabilities import compute_sigmoid
from cabkgc_hf.inference.results import DoubtfulFact
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime.limits import check_memory
from cabkgc_hf.tasks.error_detection.counter_evidence import CounterEvidenceFinder
from cabkgc_hf.tasks.error_detection.features import extract_audit_features
from cabkgc_hf.tasks.error_detection.predictability import measure_predictability
from cabkgc_hf.tasks.error_detection.probabilities import build_scorer, compute_error_log_odds

BYTES_PER_TRIPLE = 1200


class ErrorRanking:
    """The error probability of each known triple of the given relations, in any split.

    Attributes:
        graph: The audited graph.
        triples: (triples, 3) audited triples.
        error_probabilities: (triples,) probability that each triple is wrong.
        violates_ontology: (triples,) mask of the triples that violate an axiom.
    """

    def __init__(
        self, processor: CabKgcProcessor, relations: np.ndarray, distributed: bool = False
    ) -> None:
        self.graph = graph = processor.graph
        self.triples = graph.known_triples[np.isin(graph.known_triples[:, 1], relations)]
        if not len(self.triples):
            raise CabKgcError(
                "The graph has no fact of these relations. Choose others, or leave --relation out."
            )
        check_memory(
            BYTES_PER_TRIPLE * len(self.triples), "This audit", "Take one --relation at a time."
        )
        predictability = measure_predictability(
            graph, self.triples, processor.name_embeddings, distributed
        )
        scorer = build_scorer(graph, graph.known_triples, processor.name_embeddings, distributed)
        audit_features = extract_audit_features(scorer, append_inverses(self.triples), distributed)
        log_odds = compute_error_log_odds(audit_features, scorer.model.schema, predictability)
        self.error_probabilities = compute_sigmoid(log_odds)
        self.violates_ontology = np.zeros(len(self.triples), bool)
        checker = scorer.snapshot.ontology_checker
        if checker:
            self.violates_ontology = checker.violates_axioms(self.triples)
            self.error_probabilities[self.violates_ontology] = (
                _compute_violation_error_probabilities(checker, self.triples, log_odds)[
                    self.violates_ontology
                ]
            )
        self._counter_evidence_finder = CounterEvidenceFinder(scorer, audit_features, checker)

    def select_top_errors(self, top_k: int, per_entity: int | None = None) -> np.ndarray:
        """Return the indices of the `top_k` triples that are most probably wrong, in that order.

        Triples that a review accepted are excluded, and of equivalent triples only one is kept.
        `per_entity` limits the number of selected triples per entity.
        """
        order = np.argsort(-self.error_probabilities, kind="stable")
        equivalences = build_verdict_equivalences(self.graph)
        order = order[
            ~is_triple_in(
                self.triples[order], equivalences.append_equivalents(self.graph.confirmed_triples)
            )
        ]
        order = order[np.unique(equivalences.find_representatives(self.triples[order]))]
        return order[select_diverse_triples(self.triples[order], top_k, per_entity)]

    def iter_results(
        self, triple_indices: np.ndarray, explain: bool = True
    ) -> Iterator[DoubtfulFact]:
        """Yield a result row for each of `triple_indices`, with explanations if `explain`."""
        entities = self.graph.entities
        for start in range(0, len(triple_indices), EXPLANATION_BATCH_SIZE):
            batch_indices = triple_indices[start : start + EXPLANATION_BATCH_SIZE]
            for triple_index, (reasons, correction) in zip(
                batch_indices, self._counter_evidence_finder(batch_indices, explain), strict=True
            ):
                row = self.graph.get_triple_columns(self.triples[triple_index]) | {
                    "doubt": float(self.error_probabilities[triple_index]),
                    "suggestion": entities.ids[correction[2]] if correction else "",
                    "suggestion_name": entities.names[correction[2]] if correction else "",
                    "suggestion_for": get_query_side(invert_relation(correction[1]))
                    if correction
                    else "",
                }
                yield cast(DoubtfulFact, row | {"reasons": reasons} if explain else row)


def _compute_violation_error_probabilities(
    checker: OntologyChecker, triples: np.ndarray, log_odds: np.ndarray
) -> np.ndarray:
    """Return (triples,) error probabilities, of at least 0.5, for ontology violations.

    Of several mutually exclusive answers one may be correct, and the error detector's `log_odds`
    determine which.
    """
    directed_triples = append_inverses(triples)
    query_indices = find_unique_queries(directed_triples)[1]
    correct_odds = np.exp(-np.tile(log_odds, 2).astype(float).clip(-50, 50))
    # A competing answer that only an equivalent relation states has no score, and is assumed to be
    # equally probable.
    unscored_counts = (
        checker.adjacency_with_equivalents.find_answer_ranges(directed_triples)[1]
        - np.bincount(query_indices)[query_indices]
    ).clip(min=0)
    correct_probability = correct_odds / (
        np.bincount(query_indices, correct_odds)[query_indices] + unscored_counts * correct_odds
    )
    is_mistyped = checker.violates_disjointness(directed_triples)
    # Disjoint types of one entity also compete with each other.
    has_type_conflict = np.isin(directed_triples[:, 1], checker.type_relations) & (
        np.bincount(query_indices, is_mistyped)[query_indices] > 1
    )
    correct_probability = np.where(
        is_mistyped,
        correct_probability * has_type_conflict,
        np.where(checker.violates_functionality(directed_triples), correct_probability, 1),
    )
    return 1 - correct_probability.reshape(2, -1).min(0) / 2
