"""Explain why a triple is probably wrong, and suggest a correction where there is one.

The counter-evidence comes from the ontology, from competing answers, and from the cardinality
statistics of each directed relation.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from cabkgc_hf.errors import format_count
from cabkgc_hf.features.base import apply_log_scale
from cabkgc_hf.features.support import Support
from cabkgc_hf.graph.ontology import OntologyChecker
from cabkgc_hf.graph.triples import (
    EncodedTriple,
    get_query_side,
    hash_triples,
    invert_relation,
    is_in,
    is_inverse,
)
from cabkgc_hf.inference.explanations.attribution import (
    MAX_EXPLANATIONS,
    Explanation,
    find_explanations,
)
from cabkgc_hf.inference.explanations.ontology import (
    cite_triples,
    explain_with_ontology,
    format_edge,
)
from cabkgc_hf.inference.results import Reason
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.tasks.error_detection.features import AuditFeatures

MIN_PATTERN_INSTANCES = 10  # the minimum number of instances for a pattern to be cited
# A pattern is typical if it covers these fractions of a relation's entities and triples.
MIN_ENTITY_FRACTION, MIN_TRIPLE_FRACTION = 0.8, 0.65


MAX_COOCCURRENCE_FRACTION = 0.05
# With more answers, a query has no single value that a competitor could replace.
MAX_REPLACEABLE_ANSWERS = 3
# A competitor's softmax probability among the candidates, and its logit margin over the triple.
MIN_COMPETITOR_PROBABILITY, MIN_COMPETITOR_MARGIN = 0.3, 2.0
# The instance count and the hit rate that a competitor's explanation must reach.
MIN_COMPETITOR_INSTANCES, MIN_COMPETITOR_HIT_RATE = 20, 0.75
SUPPORT_TYPES = (  # (feature name, threshold to exceed, description)
    ("link.inverse", 0.0, "also stated the other way round"),
    ("path.best", float(apply_log_scale(np.array(0.2))), "backed by a path that often holds"),
)


class CardinalityStatistics:
    """Cardinality statistics of the directed relations, computed on first use and cached.

    Attributes:
        get_heads: Maps a relation to the entities that have an answer for it.
        count_single_answer_heads: Maps a relation to the number of its heads with one answer.
        count_shared_heads: Maps two relations to the number of entities that are heads of both.
    """

    def __init__(self, snapshot: GraphSnapshot) -> None:
        self._snapshot, adjacency = snapshot, snapshot.adjacency
        group_entities = adjacency.get_group_queries()[:, 0]
        answer_counts = np.diff(adjacency.indptr)
        self._triple_counts = np.bincount(
            adjacency.group_relations, answer_counts, snapshot.graph.num_directed_relations
        )
        self.get_heads = cache(
            lambda relation: group_entities[adjacency.group_relations == relation]
        )
        self.count_single_answer_heads = cache(
            lambda relation: int((answer_counts[adjacency.group_relations == relation] == 1).sum())
        )
        self.count_shared_heads = cache(
            lambda relation, other_relation: int(
                is_in(self.get_heads(other_relation), self.get_heads(relation)).sum()
            )
        )

    def is_functional(self, relation: int) -> bool:
        """Return whether `relation` is declared functional or nearly always has one answer."""
        checker = self._snapshot.ontology_checker
        if checker and checker.ontology.is_functional[relation]:
            return True
        thresholds = (
            MIN_ENTITY_FRACTION * len(self.get_heads(relation)),
            MIN_TRIPLE_FRACTION * self._triple_counts[relation],
        )
        return bool(
            self.count_single_answer_heads(relation) >= max(*thresholds, MIN_PATTERN_INSTANCES)
        )


class CounterEvidence(NamedTuple):
    """The counter-evidence for one triple.

    Attributes:
        reasons: The explanations of why the triple is probably wrong.
        correction: The directed triple whose answer appears wrong, with a better answer
            substituted, or None.
    """

    reasons: list[Reason]
    correction: EncodedTriple | None


class CounterEvidenceFinder:
    """Find the counter-evidence for audited triples.

    `audit_features` covers the triples, followed by their inverses. A `row_index` refers to one of
    these directed triples.
    """

    def __init__(
        self, scorer: Scorer, audit_features: AuditFeatures, checker: OntologyChecker | None
    ) -> None:
        self._scorer = scorer
        self._audit_features = audit_features
        self._graph = scorer.snapshot.graph
        self._adjacency = scorer.snapshot.adjacency
        self._cardinality = CardinalityStatistics(scorer.snapshot)
        self._checker = checker
        self._keys = hash_triples(audit_features.triples)
        self._key_order = np.argsort(self._keys)
        self._count_support_cached = cache(self._count_support)

    def __call__(self, triple_indices: np.ndarray, explain: bool) -> list[CounterEvidence]:
        """Return the counter-evidence for `triple_indices`, explained only if `explain`."""
        triples = self._audit_features.triples
        row_pairs = np.stack([triple_indices, triple_indices + len(triples) // 2], 1).tolist()
        competitors = [
            max(filter(None, map(self._find_competitor, row_pair)), default=(0, None))[1]
            for row_pair in row_pairs
        ]
        # This runs even without `explain`, because a competitor is suggested only if its
        # explanation is reliable.
        explanations = iter(
            find_explanations(
                self._scorer, np.array([*filter(None, competitors)], np.int64).reshape(-1, 3)
            )
        )
        return [
            self._collect_counter_evidence(
                row_pair, competitor, next(explanations)[0] if competitor else None, explain
            )
            for row_pair, competitor in zip(row_pairs, competitors, strict=True)
        ]

    def _collect_counter_evidence(
        self,
        row_indices: list[int],
        competitor: EncodedTriple | None,
        competitor_explanation: Explanation | None,
        explain: bool,
    ) -> CounterEvidence:
        triples, checker, reasons = self._audit_features.triples[row_indices], self._checker, []
        if checker and checker.violates_axioms(triples[:1])[0]:
            reasons.append(explain_with_ontology(checker, triples[0]))
        is_explained = (
            competitor
            and competitor_explanation
            and _is_reliable_support(competitor_explanation.support)
        )
        correction = next(
            filter(None, map(self._find_known_correction, row_indices)),
            competitor if is_explained else None,
        )
        if not explain:
            return CounterEvidence([], correction)
        if not reasons:
            reasons += filter(None, map(self._explain_second_answer, triples))
        if competitor and competitor_explanation and is_explained:
            competitor_name = self._graph.entities.get_unique_name(competitor[2])
            text = f"The graph points to {competitor_name} instead: "
            reason = competitor_explanation.reason
            reasons.append(reason | {"text": text + reason["text"]})
        reasons += filter(
            None,
            (
                *map(self._explain_unusual_relation, triples),
                self._explain_missing_support(row_indices[0]),
            ),
        )
        return CounterEvidence(
            reasons[:MAX_EXPLANATIONS] or [self._explain_low_score(row_indices)], correction
        )

    def _find_competitor(self, row_index: int) -> tuple[float, EncodedTriple] | None:
        """Return the probability and triple of a missing answer that far outscores this one."""
        audit_features = self._audit_features
        triple = audit_features.triples[row_index]
        best_logit = audit_features.get_statistic("best_rival")[row_index]
        probability = float(np.exp(best_logit - audit_features.get_statistic("rivals")[row_index]))
        competitor: EncodedTriple = (
            int(triple[0]),
            int(triple[1]),
            int(audit_features.best_competitor[row_index]),
        )
        if (
            competitor[2] < 0
            or probability < MIN_COMPETITOR_PROBABILITY
            or best_logit - audit_features.get_statistic("logit")[row_index] < MIN_COMPETITOR_MARGIN
        ):
            return None
        is_functional = self._cardinality.is_functional(competitor[1])
        if self._count_answers(triple) > (
            1 if is_functional else MAX_REPLACEABLE_ANSWERS * (not is_inverse(competitor[1]))
        ):
            return None
        is_known = self._graph.known_adjacency.has_answers(
            triple[None], np.array([competitor[2:]])
        )[0, 0]
        return (
            None
            if is_known
            or competitor[2] in self._graph.negative_adjacency.find_answers(triple[None])[1]
            else (probability, competitor)
        )

    def _find_known_correction(self, row_index: int) -> EncodedTriple | None:
        """Return another known answer that scores higher, if the relation is functional."""
        triple = self._audit_features.triples[row_index]
        logits = self._audit_features.get_statistic("logit")
        if (other_answer := self._find_other_answer(triple)) is None:
            return None
        correction: EncodedTriple = int(triple[0]), int(triple[1]), other_answer
        position = np.searchsorted(
            self._keys, hash_triples(np.array([correction]))[0], sorter=self._key_order
        )
        return correction if logits[self._key_order[position]] > logits[row_index] else None

    def _explain_second_answer(self, triple: np.ndarray) -> Reason | None:
        entity, relation, _ = triple.tolist()
        if (other_answer := self._find_other_answer(triple)) is None:
            return None
        edge, heads = (entity, relation, other_answer), self._cardinality.get_heads(relation)
        single_answer_count = self._cardinality.count_single_answer_heads(relation)
        text = (
            f"The graph also says {format_edge(self._graph, edge)}, and {single_answer_count:,} "
            "of the "
            f"{len(heads):,} {get_query_side(relation)}s of that relation have just one "
            f"{get_query_side(invert_relation(relation))}."
        )
        return self._create_explanation(text, edge)

    def _explain_unusual_relation(self, triple: np.ndarray) -> Reason | None:
        """Report if the heads of the entity's other relations almost never have this relation."""
        (entity, relation, _), adjacency = triple.tolist(), self._adjacency
        groups = range(adjacency.group_indptr[entity], adjacency.group_indptr[entity + 1])
        if (
            self._count_answers(triple) > 1
            or len(self._cardinality.get_heads(relation)) < MIN_PATTERN_INSTANCES
        ):
            return None
        cooccurrences = [
            (
                self._cardinality.count_shared_heads(relation, other_relation)
                - self._count_answers(triple),
                len(self._cardinality.get_heads(other_relation)) - 1,
                group,
            )
            for group in groups
            if (other_relation := int(adjacency.group_relations[group])) != relation
        ]
        cooccurrences = [
            cooccurrence
            for cooccurrence in cooccurrences
            if cooccurrence[1] >= 1 / MAX_COOCCURRENCE_FRACTION
        ]
        if (
            not cooccurrences
            or max(shared / head_count for shared, head_count, _ in cooccurrences)
            > MAX_COOCCURRENCE_FRACTION
        ):
            return None
        shared, head_count, group = min(
            cooccurrences, key=lambda cooccurrence: (cooccurrence[0] + 1) / cooccurrence[1]
        )
        other_relation = int(adjacency.group_relations[group])
        edge = entity, other_relation, int(adjacency.indices[adjacency.indptr[group]])
        text = (
            f"{format_edge(self._graph, edge)}, and of the {head_count:,} other "
            f"{get_query_side(other_relation)}s of that "
            f"relation, {shared or 'none'} {'are' if shared > 1 else 'is'} the "
            f"{get_query_side(relation)} "
            f"of [{self._graph.get_relation_name(relation)}]."
        )
        return self._create_explanation(text, edge)

    def _explain_missing_support(self, row_index: int) -> Reason | None:
        relation = int(self._audit_features.triples[row_index, 1])
        for feature_name, threshold, description in SUPPORT_TYPES:
            count, total = self._count_support_cached(relation, feature_name, threshold)
            if self._get_feature(feature_name)[row_index] <= threshold and count >= max(
                MIN_PATTERN_INSTANCES, MIN_TRIPLE_FRACTION * total
            ):
                subject = (
                    f"{count:,} of the {total:,} [{self._graph.get_relation_name(relation)}] facts"
                )
                return self._create_explanation(
                    f"{subject} are {description}, and this one is not."
                )
        return None

    def _explain_low_score(self, row_indices: list[int]) -> Reason:
        """Describe the rank in the direction with fewer answers, where it is more informative."""
        row_index = min(
            row_indices,
            key=lambda row_index: self._count_answers(self._audit_features.triples[row_index]),
        )
        triple = self._audit_features.triples[row_index]
        outranking_count = int(self._audit_features.get_statistic("beaten_by")[row_index])
        if not outranking_count:
            return self._create_explanation(
                "Little in the graph supports it, though nothing fits better."
            )
        others_text = format_count(
            outranking_count, f"other {get_query_side(invert_relation(triple[1]))}"
        )
        name = self._graph.entities.get_unique_name(triple[0])
        return self._create_explanation(
            f"Little in the graph supports it: at least {others_text} would fit {name} better."
        )

    def _create_explanation(self, text: str, *edges: EncodedTriple) -> Reason:
        return Reason(kind="against", text=text, effect=0.0, facts=cite_triples(self._graph, edges))

    def _count_answers(self, triple: np.ndarray) -> int:
        return int(self._adjacency.find_answer_ranges(triple[None])[1][0])

    def _find_other_answer(self, triple: np.ndarray) -> int | None:
        """Return the query's only other answer, if it has one and the relation is functional."""
        if not self._cardinality.is_functional(int(triple[1])):
            return None
        other_answers = set(self._adjacency.sample_answers(triple[None], 3)[0].tolist()) - {
            -1,
            triple[2],
        }
        return other_answers.pop() if len(other_answers) == 1 else None

    def _count_support(self, relation: int, feature_name: str, threshold: float) -> tuple[int, int]:
        """Count the triples of `relation` with the feature above `threshold`, and in total."""
        values = self._get_feature(feature_name)[self._audit_features.triples[:, 1] == relation]
        return int((values > threshold).sum()), len(values)

    def _get_feature(self, name: str) -> np.ndarray:
        return self._audit_features.graph_features[:, self._scorer.model.schema[name]]


def _is_reliable_support(support: Support | None) -> bool:
    """Return whether `support` justifies a suggestion. A wrong suggestion is worse than none."""
    if support is None or support.uses_text_edges:
        return False
    return (
        support.record.instances >= MIN_COMPETITOR_INSTANCES
        and support.hit_rate >= MIN_COMPETITOR_HIT_RATE
    )
