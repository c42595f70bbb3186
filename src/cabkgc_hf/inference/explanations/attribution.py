"""Attribute an answer's score to the paths and similar entities that raised it most."""

from collections import Counter
from math import comb
from typing import Literal, NamedTuple

import numpy as np
import torch

from cabkgc_hf.features.support import STRONG_TIER, TEXT_TIER, WEAK_TIER, Support, SupportFinder
from cabkgc_hf.features.text.name_embeddings import has_words
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.inference.direction_scores import ScoredBatch, map_scored_batches
from cabkgc_hf.inference.explanations.ontology import (
    cite_triples,
    explain_with_ontology,
    format_edge,
    is_triple_edge,
)
from cabkgc_hf.inference.results import Reason
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.candidates import CandidateSet

MAX_EXPLANATIONS = 3
MIN_ATTRIBUTION = 0.05  # in logits
# A support absorbs one that extends it if it has this fraction of the longer one's score.
MIN_SUBSUMING_SCORE_FRACTION = 0.3
# Of the best hit rate among the explanations. One that holds less often is uninformative.
MIN_HIT_RATE_FRACTION = 0.3
# Of the best path's attribution. A direct path that reaches it is always included.
MIN_DIRECT_PATH_FRACTION = 0.1
# A path's conditional confidence is stated if it exceeds that of its rule by this factor.
MIN_CONDITIONAL_LIFT = 2
TEXT_SIMILARITY_PREFIX = "No facts explain this, only a likeness of names: "
COUNTS_ONLY_TEXT = (
    "No path or similar entity raised this score, so it rests on counts of facts alone."
)
RETRIEVER_ONLY_TEXT = "No path or similar entity raised this score, so the encoder alone decided."

AttributedSupport = tuple[Support, float]


class Explanation(NamedTuple):
    """A reason, and the support that it cites if it is a path or a similar entity."""

    reason: Reason
    support: Support | None = None


def explain_triples(scorer: Scorer, triples: np.ndarray) -> list[list[Reason]]:
    """Return the reasons of `find_explanations`."""
    return [[reason for reason, _ in row] for row in find_explanations(scorer, triples)]


def find_explanations(scorer: Scorer, triples: np.ndarray) -> list[list[Explanation]]:
    """Explain each (entity, directed relation, answer) from the graph features of its query."""
    explanations: list[list[Explanation]] = [[] for _ in triples]

    def explain_batch(batch: ScoredBatch) -> None:
        for query_index, indices in enumerate(batch.triple_indices):
            indices = indices[indices >= 0]
            results = _explain_answers(
                scorer, batch.candidate_set, query_index, triples[indices, 2]
            )
            for index, result in zip(indices, results, strict=True):
                explanations[index] = result

    map_scored_batches(scorer, triples, explain_batch)
    if checker := scorer.snapshot.ontology_checker:
        for index in np.flatnonzero(checker.classify_triples(triples)):
            explanations[index] = [Explanation(explain_with_ontology(checker, triples[index]))]
    return explanations


def _explain_answers(
    scorer: Scorer, candidate_set: CandidateSet, query_index: int, entities: np.ndarray
) -> list[list[Explanation]]:
    """Explain each of `entities` as an answer to one query, strongest explanation first.

    A feature source's attribution is the decrease of the reranker's logit without it. That is
    divided among the source's strongest supports, in proportion to their rule confidence.
    """
    explanations: list[list[Explanation]] = [[] for _ in entities]
    if scorer.uses_graph_features and len(entities):
        find_supports = SupportFinder(
            scorer.snapshot.feature_pipeline, *candidate_set.queries[query_index, :2].tolist()
        )
        positions = (candidate_set.candidates[query_index] == entities[:, None]).argmax(1)
        source_features = scorer.snapshot.feature_pipeline.get_explained_features()
        attributions = _compute_shapley_values(
            scorer, candidate_set, query_index, positions, source_features
        )
        for index, attribution in enumerate(attributions):
            supports = find_supports(int(entities[index]))
            by_source = dict(zip(source_features, attribution.tolist(), strict=True))
            explanations[index] = _select_explanations(scorer.snapshot.graph, supports, by_source)
    is_unseen = scorer.uses_graph_features and scorer.model.retriever.is_unseen(
        candidate_set.queries[query_index, 0]
    )
    fallback_text = (
        RETRIEVER_ONLY_TEXT if scorer.model.uses_retriever and not is_unseen else COUNTS_ONLY_TEXT
    )
    return [
        result or [Explanation(Reason(kind="encoder", text=fallback_text, effect=0.0, facts=[]))]
        for result in explanations
    ]


def _compute_shapley_weights(source_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each subset's 0/1 membership and its Shapley weights, both (subsets, sources)."""
    membership = np.arange(2**source_count)[:, None] >> np.arange(source_count) & 1
    other_counts = membership.sum(1, keepdims=True) - membership
    denominators = np.array(
        [source_count * comb(source_count - 1, size) for size in range(source_count)]
    )
    return membership, (2 * membership - 1) / denominators[other_counts]


def _compute_shapley_values(
    scorer: Scorer,
    candidate_set: CandidateSet,
    query_index: int,
    positions: np.ndarray,
    source_features: dict[str, list[str]],
) -> np.ndarray:
    """Return the exact Shapley value of each feature source, with shape (positions, sources).

    The ablated copies are scored outside the candidate mask, so they change no other logit.
    See Shapley (1953), "A Value for n-Person Games".
    """
    schema, (subsets, weights) = scorer.model.schema, _compute_shapley_weights(len(source_features))
    features = candidate_set.features[query_index]
    candidate_mask = candidate_set.candidate_mask[query_index]
    feature_masks = np.ones((len(subsets), features.shape[1]), np.float32)
    for membership, names in zip(subsets.T, source_features.values(), strict=True):
        feature_masks[:, [schema[name] for name in names if name in schema]] = membership[:, None]
    ablations = (
        features[positions][:, None] * torch.from_numpy(feature_masks).to(features)
    ).flatten(0, 1)
    candidate_mask = torch.cat([candidate_mask, candidate_mask.new_zeros(len(ablations))])
    logits = scorer.rerank_candidates(
        candidate_set.queries[[query_index]],
        torch.cat([features, ablations])[None],
        candidate_mask[None],
    )
    return logits[0, len(features) :].reshape(-1, len(subsets)) @ weights


def _select_explanations(
    graph: KnowledgeGraph, supports: list[Support], attributions: dict[str, float]
) -> list[Explanation]:
    """Select explanations from the first tier of `supports` that has any.

    The tiers are: triples with enough observed cases, the best support with fewer cases, and the
    best support that uses text k-NN edges.
    """
    totals: Counter[str] = Counter()
    for support in supports:
        totals[support.explanation_type] += support.score  # type: ignore[assignment]
    attributed = [
        (
            support,
            float(
                attributions[support.explanation_type]
                * support.score
                / totals[support.explanation_type]
            ),
        )
        for support in supports
    ]
    for tier, max_count in (STRONG_TIER, MAX_EXPLANATIONS), (WEAK_TIER, 1), (TEXT_TIER, 1):
        merged = _merge_supports(
            [pair for pair in attributed if pair[0].tier == tier and _is_citable(graph, pair[0])]
        )
        selected = [pair for pair in merged if pair[1] >= MIN_ATTRIBUTION and pair[0].record.hits]
        min_rate = MIN_HIT_RATE_FRACTION * max(
            (support.hit_rate for support, _ in selected), default=0
        )
        selected = [pair for pair in selected if pair[0].hit_rate >= min_rate][:max_count]
        if tier == STRONG_TIER and attributions["path"] >= MIN_ATTRIBUTION:
            selected = _include_direct_path(selected, merged)
        if selected:
            return [Explanation(_build_reason(graph, *pair), pair[0]) for pair in selected]
    return []


def _merge_supports(attributed: list[AttributedSupport]) -> list[AttributedSupport]:
    """Merge each support into one whose links it repeats or extends. Sort by attribution."""
    merged: dict[frozenset, AttributedSupport] = {}
    for support, attribution in sorted(attributed, key=lambda pair: (len(pair[0].edges), -pair[1])):
        links = frozenset(frozenset(edge[::2]) for edge in support.edges)
        matches = (
            other_links
            for other_links, (simpler, _) in merged.items()
            if other_links == links
            or (
                other_links < links
                and simpler.score >= MIN_SUBSUMING_SCORE_FRACTION * support.score
            )
        )
        representative, accumulated = merged.get(links := next(matches, links), (support, 0.0))
        merged[links] = representative, accumulated + attribution
    return sorted(merged.values(), key=lambda pair: -pair[1])


def _include_direct_path(
    selected: list[AttributedSupport], merged: list[AttributedSupport]
) -> list[AttributedSupport]:
    """Add the best direct path to `selected`, if it reaches `MIN_DIRECT_PATH_FRACTION`.

    A path such as drug, gene, disease suggests a mechanism, whereas the stronger supports only
    name other entities with the same answer.
    """
    paths = [pair for pair in merged if pair[0].explanation_type == "path"]
    direct = next((pair for pair in paths if pair[0].is_direct), None)
    if direct is None or direct in selected or direct[1] < MIN_DIRECT_PATH_FRACTION * paths[0][1]:
        return selected
    return [*selected[: MAX_EXPLANATIONS - 1], direct]


def _is_citable(graph: KnowledgeGraph, support: Support) -> bool:
    """Reject text k-NN edges of entities whose names have no words, such as numeric ids."""
    entities = (
        entity for edge in support.edges if not is_triple_edge(graph, edge) for entity in edge[::2]
    )
    return bool(has_words([graph.entities.names[entity] for entity in entities]).all())


def _format_condition(support: Support) -> str:
    """Describe the model's confidence in a path, if the rule's record understates it."""
    percentage = round(100 * support.conditional_confidence)
    if percentage <= 100 * MIN_CONDITIONAL_LIFT * support.record.confidence:
        return ""
    condition = "where another fact links the two" if support.is_linked else "most like this one"
    return f", and in about {percentage}% of those {condition}"


def _build_reason(graph: KnowledgeGraph, support: Support, attribution: float) -> Reason:
    phrases = [format_edge(graph, edge) for edge in support.edges]
    counts = support.record.hits, support.record.instances
    if support.explanation_type == "path":
        text = "{}; such a path held in {:,} of {:,} cases".format(", and ".join(phrases), *counts)
        text += " in a sample" * support.record.is_sample + _format_condition(support) + "."
    else:
        text = "{}; likewise {}, and {}; that held for {:,} of {:,} such entities.".format(
            *phrases, *counts
        )
    explanation_type: Literal["path", "similar"] = (
        "path" if support.explanation_type == "path" else "similar"
    )
    reason = Reason(
        kind=explanation_type,
        text=text,
        effect=attribution,
        facts=cite_triples(graph, support.edges),
    )
    reason["hits"], reason["cases"] = counts
    if support.uses_text_edges:
        pairs = (edge[::2] for edge in support.edges if not is_triple_edge(graph, edge))
        reason["like_names"] = [[graph.entities.ids[entity] for entity in pair] for pair in pairs]
        reason["text"] = TEXT_SIMILARITY_PREFIX + text
    return reason
