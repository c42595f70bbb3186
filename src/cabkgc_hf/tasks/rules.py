"""Mine the path rules of a graph.

Sampled walks generate candidate rules. Each candidate is then counted over entity pairs by
exhaustive path enumeration.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cabkgc_hf.errors import check_counts
from cabkgc_hf.features.base import FeatureGraph
from cabkgc_hf.features.paths.instances import (
    RelationPath,
    RuleCounter,
    RuleInstances,
    canonicalize_rule,
)
from cabkgc_hf.features.paths.rules import RULE_HITS, RULE_MISSES, count_rules, get_rule_paths
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import (
    EncodedTriple,
    is_in,
    is_inverse,
    to_forward_relation,
    to_relation_index,
)
from cabkgc_hf.inference.completion import rank_within_groups
from cabkgc_hf.inference.results import Rule, Step
from cabkgc_hf.runtime.parallel import map_slices
from cabkgc_hf.tasks.model_input import resolve_processor

MAX_RULE_LENGTH = 4
MAX_CANDIDATE_RULES = 16  # per relation and path length
# The confidence threshold applies to the Wilson lower bound.
MIN_RULE_HITS, MIN_RULE_CONFIDENCE = 3, 0.1
# The score factor per step, applied once more if a multi-step path contains the predicted relation.
STEP_DISCOUNT = 0.85
WILSON_Z_SCORE = 2.6  # high, because the best of thousands of rules are subject to selection bias
REDUNDANT_HIT_FRACTION = 0.8  # a rule is redundant if another rule covers this fraction of its hits


class MinedRule(NamedTuple):
    """The rule that `path` implies `relation`.

    Attributes:
        relation: The predicted relation.
        path: The directed relations of the rule's body.
        instances: The rule's record, its hits and an example.
        score: The Wilson lower bound of the confidence, discounted by `STEP_DISCOUNT`.
    """

    relation: int
    path: RelationPath
    instances: RuleInstances
    score: float

    @property
    def example_triples(self) -> list[EncodedTriple]:
        """The directed triples along one path that is a hit."""
        entities = self.instances.example_entities.tolist()
        return list(zip(entities, self.path, entities[1:], strict=False))


def mine_rules(graph: KnowledgeGraph, relations: np.ndarray) -> list[MinedRule]:
    """Mine the rules that predict `relations`, sorted by descending score.

    Rules are counted on the triples that prediction uses, without text edges.
    """
    counter = RuleCounter(graph.prediction_adjacency)
    candidate_paths = _generate_candidate_rules(graph, relations)

    def mine_relation(relation_slice: slice) -> list[MinedRule]:
        relation = int(relations[relation_slice][0])
        relation_rules = []
        for path in candidate_paths[relation]:
            instances = counter.find_instances(relation, path)
            record = instances.record
            lower_bound = _compute_wilson_lower_bound(record.hits, record.instances)
            if record.hits >= MIN_RULE_HITS and lower_bound >= MIN_RULE_CONFIDENCE:
                discounted_steps = len(path) + (
                    len(path) > 1 and relation in map(to_forward_relation, path)
                )
                relation_rules.append(
                    MinedRule(
                        relation, path, instances, lower_bound * STEP_DISCOUNT**discounted_steps
                    )
                )
        return _remove_redundant_rules(sorted(relation_rules, key=_get_sort_key))

    parts = map_slices(mine_relation, len(relations), 1)
    return sorted((rule for part in parts for rule in part), key=_get_sort_key)


def _get_sort_key(rule: MinedRule) -> tuple[float, int, RelationPath]:
    return -rule.score, rule.relation, rule.path


def _compute_wilson_lower_bound(
    hits: np.ndarray | int, instance_count: np.ndarray | int
) -> np.ndarray:
    """Return the lower bound of the Wilson score interval of `hits / instance_count`."""
    half_width = WILSON_Z_SCORE * np.sqrt(
        hits * (instance_count - hits) / np.maximum(instance_count, 1) + WILSON_Z_SCORE**2 / 4
    )
    return (hits + WILSON_Z_SCORE**2 / 2 - half_width) / (instance_count + WILSON_Z_SCORE**2)


def _generate_candidate_rules(
    graph: KnowledgeGraph, relations: np.ndarray
) -> dict[int, list[RelationPath]]:
    adjacency, size_defaults = graph.prediction_adjacency, graph.size_defaults
    walk_limits = (
        min(size_defaults.hops, MAX_RULE_LENGTH),
        size_defaults.path_budget,
        size_defaults.untrained_rule_heads,
    )
    statistics = count_rules(
        FeatureGraph(adjacency, adjacency, graph.num_directed_relations, *walk_limits)
    )
    rule_relations, paths = get_rule_paths(statistics)
    counts = statistics["counts"].sum(1)
    is_selected = np.isin(to_forward_relation(rule_relations), relations) & (
        counts[:, RULE_HITS] > 1
    )
    # The statistics have one entry per rule and fan-out, so sum over the fan-outs.
    unique_rules, rule_indices = np.unique(
        np.column_stack([rule_relations, paths])[is_selected], axis=0, return_inverse=True
    )
    hits, misses = (
        np.bincount(rule_indices, counts[is_selected, column], len(unique_rules))
        for column in (RULE_HITS, RULE_MISSES)
    )
    lower_bounds = _compute_wilson_lower_bound(hits, hits + misses)
    lengths = (unique_rules[:, 1:] >= 0).sum(1)
    order = np.argsort(-lower_bounds, kind="stable")
    order = order[
        rank_within_groups((unique_rules[:, 0] * (MAX_RULE_LENGTH + 1) + lengths)[order])
        < MAX_CANDIDATE_RULES
    ]
    candidate_paths: dict[int, set[RelationPath]] = defaultdict(set)
    for relation, *steps in unique_rules[
        order[lower_bounds[order] >= MIN_RULE_CONFIDENCE / 3]
    ].tolist():
        relation, path = canonicalize_rule(relation, tuple(step for step in steps if step >= 0))
        # A one-step rule states the equivalence itself, so it is not canonicalized.
        if len(path) > 1:
            path = tuple(min([step, *graph.equivalences.get_equivalents(step)]) for step in path)
        candidate_paths[relation].add(path)
    return {relation: sorted(candidate_paths[relation]) for relation in relations.tolist()}


def _remove_redundant_rules(rules: list[MinedRule]) -> list[MinedRule]:
    """Drop the redundant `rules`, which are sorted by descending score.

    A rule is redundant if most of its hits are covered by a better rule that is shorter or has a
    step in common. A rule of more than two steps is compared with the union of all better rules.
    """
    kept_rules: list[MinedRule] = []
    for rule in rules:
        covered_hits = [
            other_rule.instances.hit_edges
            for other_rule in kept_rules
            if len(other_rule.path) < len(rule.path)
            or _have_common_step(other_rule.path, rule.path)
        ]
        if kept_rules and len(rule.path) > 2:
            covered_hits = [
                np.concatenate([other_rule.instances.hit_edges for other_rule in kept_rules])
            ]
        if all(
            is_in(rule.instances.hit_edges, hits).mean() < REDUNDANT_HIT_FRACTION
            for hits in covered_hits
        ):
            kept_rules.append(rule)
    return kept_rules


def _have_common_step(path: RelationPath, other_path: RelationPath) -> bool:
    return len(path) == len(other_path) and any(
        to_forward_relation(step) == to_forward_relation(other_step)
        for step, other_step in zip(path, other_path, strict=True)
    )


def describe_rule(graph: KnowledgeGraph, rule: MinedRule) -> Rule:
    """Convert `rule` to a result row with relation ids, counts and a text description."""
    ids = graph.relations.ids
    hits, instance_count, is_sample = record = rule.instances.record
    steps = [
        graph.get_relation_name(step) + " (backwards)" * is_inverse(step) for step in rule.path
    ]
    text = ", then ".join(steps) + "," * (len(steps) > 1)
    text += f" gives {graph.get_relation_name(rule.relation)}"
    return Rule(
        relation=ids[to_relation_index(rule.relation)],
        path=[
            Step(relation=ids[to_relation_index(step)], inverse=is_inverse(step))
            for step in rule.path
        ],
        hits=hits,
        cases=instance_count,
        confidence=record.confidence,
        text=f"{text}: {hits:,} of {instance_count:,}{' in a sample' * is_sample}",
    )


def rules(
    model: Any, *, relations: str | Iterable[str] | None = None, top: int = 100, **options: Any
) -> list[Rule]:
    """Mine the path rules that hold in a graph.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        relations: The relations that the rules predict. The default is the target relation, or else
            all.
        top: The maximum number of rules.
        **options: The options of `load`.

    Returns:
        The rules, best first, as `cabkgc rules --json` prints them. Each has `relation`, `path`,
        `hits`, `cases`, `confidence` and `text`.
    """
    check_counts(top=top)
    graph = resolve_processor(model, options, embed_names=False).graph
    return [
        describe_rule(graph, rule)
        for rule in mine_rules(graph, graph.select_relations(relations))[:top]
    ]
