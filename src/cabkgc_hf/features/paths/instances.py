"""The record of a path rule: how many entity pairs its path connects, and how many are triples.

Every count of a path rule that a user sees comes from here: in `rules`, in the explorer and in
explanations.
"""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.graph.csr import CsrGraph, find_edge_range
from cabkgc_hf.graph.triples import hash_triples, invert_relation, is_inverse
from cabkgc_hf.runtime.kernels import kernel, unsigned_index

MAX_RULE_STEPS = 1_000_000  # edge traversals per rule; the remaining heads are then skipped

RelationPath = tuple[int, ...]


class RuleRecord(NamedTuple):
    """How often a rule holds.

    Attributes:
        hits: The number of instances that are triples.
        instances: The number of instances of the rule's body.
        is_sample: Whether counting stopped early because of `MAX_RULE_STEPS`.
    """

    hits: int
    instances: int
    is_sample: bool = False

    @property
    def confidence(self) -> float:
        """The fraction of instances that are hits, or 0 if there are none."""
        return self.hits / max(self.instances, 1)


class RuleInstances(NamedTuple):
    """The instances of one path rule.

    Attributes:
        record: Their counts.
        hit_edges: The relation's triples that the path predicts, as edge indices of the CSR graph.
        example_entities: (path length + 1,) entities along one path that is a hit.
    """

    record: RuleRecord
    hit_edges: np.ndarray
    example_entities: np.ndarray


def canonicalize_rule(relation: int, path: RelationPath) -> tuple[int, RelationPath]:
    """Return the rule for the forward direction of `relation`, reversing `path` if need be."""
    if is_inverse(relation):
        return invert_relation(relation), tuple(map(invert_relation, reversed(path)))
    return relation, path


class RuleCounter:
    """Counts the instances of path rules in `adjacency`. Any number of threads may call it.

    An instance is a head that has the rule's relation, paired with an entity that the path reaches
    from it without visiting any entity twice. The fraction of hits is the PCA confidence of
    Galárraga et al. (2013), "AMIE: Association Rule Mining under Incomplete Evidence in
    Ontological Knowledge Bases".
    """

    def __init__(self, adjacency: CsrGraph) -> None:
        self._adjacency = adjacency
        self._heads: dict[int, np.ndarray] = {}
        self._records: dict[tuple[int, RelationPath], RuleRecord] = {}

    def find_instances(self, relation: int, path: RelationPath) -> RuleInstances:
        """Find the instances of the rule that `path` implies the directed `relation`."""
        marks = np.zeros(len(self._adjacency.group_indptr) - 1, np.int32)
        example = np.zeros(len(path) + 1, np.int64)
        hit_edges, instance_count, is_sample = _enumerate_rule_paths(
            self._adjacency, self._get_heads(relation), relation, np.array(path), marks, example
        )
        record = RuleRecord(len(hit_edges), instance_count, is_sample)
        return RuleInstances(record, hit_edges, example)

    def get_record(self, relation: int, path: RelationPath) -> RuleRecord:
        """Return the cached record of a rule, which is the same for both query directions."""
        rule = canonicalize_rule(relation, path)
        if rule not in self._records:
            self._records[rule] = self.find_instances(*rule).record
        return self._records[rule]

    def _get_heads(self, relation: int) -> np.ndarray:
        """Return the entities that have `relation` in hash order, so that a prefix is a sample."""
        if relation not in self._heads:
            groups = np.flatnonzero(self._adjacency.group_relations == relation).astype(np.int32)
            heads = np.searchsorted(self._adjacency.group_indptr, groups, "right") - 1
            hashes = hash_triples(np.stack([heads, np.full_like(heads, relation), heads], 1))
            self._heads[relation] = heads[np.argsort(hashes)]
        return self._heads[relation]


@kernel
def _enumerate_rule_paths(
    adjacency: CsrGraph,
    heads: np.ndarray,
    relation: int,
    path: np.ndarray,
    marks: np.ndarray,
    example: np.ndarray,
) -> tuple[np.ndarray, int, bool]:
    """Enumerate the paths depth-first, and return (hit edges, instance count, is_sample).

    `marks` holds 1 + the edge index for each answer of the current head, and -1 for an end entity
    that is already counted.
    """
    length, instance_count, step_count = len(path), 0, 0
    path_entities = np.empty(length + 1, np.int64)
    edge_cursors = np.empty(length, np.int64)
    edge_stops = np.empty(length, np.int64)
    hits, end_entities = [np.int64(x) for x in range(0)], [np.int64(x) for x in range(0)]
    for head in heads:
        if step_count > MAX_RULE_STEPS:
            return np.array(hits), instance_count, True
        depth, path_entities[0] = 0, head
        edge_cursors[0], edge_stops[0] = find_edge_range(adjacency, head, path[0])
        if edge_cursors[0] == edge_stops[0]:
            continue
        answer_start, answer_stop = find_edge_range(adjacency, head, relation)
        for answer_edge in range(answer_start, answer_stop):
            marks[adjacency.indices[answer_edge]] = answer_edge + 1
        while depth >= 0 and step_count <= 10 * MAX_RULE_STEPS:
            if edge_cursors[depth] == edge_stops[depth]:
                depth -= 1
                continue
            entity = adjacency.indices[unsigned_index(edge_cursors[depth])]
            edge_cursors[depth] += 1
            step_count += 1
            is_repeat = False
            for earlier_depth in range(depth + 1):
                is_repeat |= path_entities[earlier_depth] == entity
            path_entities[depth + 1] = entity
            if not is_repeat and depth + 1 < length:
                depth += 1
                edge_cursors[depth], edge_stops[depth] = find_edge_range(
                    adjacency, entity, path[depth]
                )
            elif not is_repeat and marks[entity] >= 0:
                if marks[entity]:
                    for position in range(len(path_entities) if not hits else 0):
                        example[position] = path_entities[position]
                    hits.append(np.int64(marks[entity] - 1))
                marks[entity] = -1
                end_entities.append(entity)
        instance_count += len(end_entities)
        while end_entities:
            marks[end_entities.pop()] = 0
        for answer_edge in range(answer_start, answer_stop):
            marks[adjacency.indices[answer_edge]] = 0
    return np.array(hits), instance_count, step_count > 10 * MAX_RULE_STEPS
