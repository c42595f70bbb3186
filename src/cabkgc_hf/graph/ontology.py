"""Ontology axioms, and the triples that they entail or contradict.

`Ontology` indexes the axioms: the constraints on each relation, the class hierarchy and the
disjoint classes. `OntologyChecker` applies them to a set of triples. It checks each triple as if it
were absent, so that a known triple is evaluated against the other triples only.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from cabkgc_hf.data import axioms as axiom_types
from cabkgc_hf.data.iris import get_local_name
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.equivalence import (
    DirectedProperty,
    RelationEquivalences,
    label_declared_equivalents,
)
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import (
    append_inverses,
    create_empty_triples,
    subtract_triples,
    to_forward_relation,
    union_triples,
)

TYPE_MASK_CACHE_SIZE = 256  # an entry takes two bytes per entity

AdjacencyMap = Mapping[Any, set[Any]]


def _find_reachable(start_nodes: Iterable, successors: AdjacencyMap) -> set:
    """Return `start_nodes` and all nodes that are reachable from them through `successors`."""
    visited, stack = set(), list(start_nodes)
    while stack:
        if (node := stack.pop()) not in visited:
            visited.add(node)
            stack += successors.get(node, ())
    return visited


class Ontology:
    """The axioms of a graph, indexed by class and by directed relation.

    Attributes:
        parents: The direct superclasses of each class.
        children: The direct subclasses of each class.
        disjoint: The classes that are declared disjoint from each class.
        equivalences: The declared relation equivalences.
        is_functional: (directed relations,) Whether an entity may have at most one answer.
        domains: The domain classes of each directed relation. A relation's range is the domain of
            its inverse.
    """

    def __init__(self, graph: KnowledgeGraph, subclasses: Iterable[tuple[str, str]]) -> None:
        self._graph = graph
        self._labels = {
            term: label
            for term, axiom_type, label in graph.axioms
            if axiom_type == axiom_types.LABEL
        }
        self.parents: AdjacencyMap = defaultdict(set)
        self.children: AdjacencyMap = defaultdict(set)
        self.disjoint: AdjacencyMap = defaultdict(set)
        for child, parent in subclasses:
            self.parents[child].add(parent)
            self.children[parent].add(child)
        domains, functional = self._parse_axioms(graph.axioms)
        self.equivalences = graph.declared_equivalences
        # Equivalent properties share their constraints.
        labels = label_declared_equivalents(graph.axioms, graph.relations.ids)
        functional_labels = {labels[member] for member in functional & labels.keys()}
        label_domains: AdjacencyMap = defaultdict(set)
        for member in domains.keys() & labels.keys():
            label_domains[labels[member]].update(domains[member])
        relation_labels = [*labels.values()][: graph.num_directed_relations]
        self.is_functional = np.array([label in functional_labels for label in relation_labels])
        self.domains = [frozenset(label_domains[label]) for label in relation_labels]

    def _parse_axioms(
        self, axioms: Iterable[tuple[str, str, str]]
    ) -> tuple[AdjacencyMap, set[DirectedProperty]]:
        domains, functional = defaultdict(set), set()
        for subject, axiom_type, object_id in axioms:
            if axiom_type in (axiom_types.FUNCTIONAL, axiom_types.INVERSE_FUNCTIONAL):
                functional.add((subject, axiom_type == axiom_types.INVERSE_FUNCTIONAL))
            elif axiom_type in (axiom_types.DOMAIN, axiom_types.RANGE):
                domains[subject, axiom_type == axiom_types.RANGE].add(object_id)
            elif axiom_type == axiom_types.DISJOINT:
                self.disjoint[subject].add(object_id)
                self.disjoint[object_id].add(subject)
        return domains, functional

    def is_class_level(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the directed triples with an endpoint that is a class of a restriction.

        "Each sidecar is part of some vehicle" does not imply that each vehicle has a sidecar, so
        axioms about individuals do not apply to such triples. Triples of the class hierarchy are
        not marked.
        """
        if self._is_class is None:
            return np.zeros(len(triples), bool)
        has_class = self._is_class[triples[:, 0]] | self._is_class[triples[:, 2]]
        return has_class & ~np.isin(to_forward_relation(triples[:, 1]), self._hierarchy_relations)

    @cached_property
    def _is_class(self) -> np.ndarray | None:
        graph = self._graph
        ids = [
            term
            for term, axiom_type, _ in graph.axioms
            if axiom_type == axiom_types.RESTRICTED_CLASS
        ]
        if not ids:
            return None
        return np.isin(np.arange(len(graph.entities)), graph.entities.get_indices(ids))

    @cached_property
    def _hierarchy_relations(self) -> np.ndarray:
        terms = "type", "subClassOf", "equivalentClass"
        return np.concatenate([self._graph.find_term_relations(term) for term in terms])

    def find_superclasses(self, classes: Iterable[str]) -> set[str]:
        """Return `classes` and their transitive superclasses."""
        return _find_reachable(classes, self.parents)

    def find_subclasses(self, classes: Iterable[str]) -> set[str]:
        """Return `classes` and their transitive subclasses."""
        return _find_reachable(classes, self.children)

    def find_disjoint_sides(self, classes: Iterable[str]) -> tuple[set[str], set[str]]:
        """Return the two sides of the disjointness axioms that apply to `classes`.

        Returns:
            The classes on the same side as `classes`, and those on the opposite side. Both sets
            include subclasses.
        """
        constrained = self.find_superclasses(classes) & self.disjoint.keys()
        conflicting = set().union(*(self.disjoint[member] for member in constrained))
        return self.find_subclasses(constrained), self.find_subclasses(conflicting)

    def get_name(self, term: str) -> str:
        """Return the entity name of `term`, else its label, else the last segment of its IRI."""
        entities = self._graph.entities
        if (index := entities.get_index(term)) is not None:
            return entities.names[index]
        return self._labels.get(term) or get_local_name(term)


def build_verdict_equivalences(
    graph: KnowledgeGraph, equivalences: RelationEquivalences | None = None
) -> RelationEquivalences:
    """Return the equivalences by which one verdict, or one row of a list, covers several triples.

    A class-level triple has no equivalents here. Splits use `graph.equivalences` instead, because
    the inverse of a held-out triple gives it away at any level.

    Args:
        graph: The graph with the axioms.
        equivalences: The equivalences to restrict, by default those of `graph`.
    """
    equivalences = equivalences or graph.equivalences
    if not graph.axioms:
        return equivalences
    return equivalences.exempt_triples(Ontology(graph, ()).is_class_level)


class OntologyChecker:
    """Checks directed triples against the ontology and a set of asserted triples.

    Attributes:
        graph: The knowledge graph, which provides the axioms.
        triples: (n, 3) The asserted triples, without the class-level ones.
        type_relations: The directed relations that denote `rdf:type`.
        ontology: The indexed axioms.
        adjacency: The CSR graph of `triples`.
    """

    def __init__(self, graph: KnowledgeGraph, triples: np.ndarray) -> None:
        self.graph, self.triples = graph, triples
        self.type_relations = graph.find_term_relations("type")
        subclass_pairs, equivalent_pairs = (
            self._get_id_pairs(name) for name in ("subClassOf", "equivalentClass")
        )
        self.ontology = Ontology(
            graph,
            [
                *subclass_pairs,
                *equivalent_pairs,
                *((tail, head) for head, tail in equivalent_pairs),
            ],
        )
        if (is_class_level := self.ontology.is_class_level(triples)).any():
            self.triples = triples[~is_class_level]
        self.adjacency = graph.build_adjacency(self.triples)
        self._get_type_masks = lru_cache(TYPE_MASK_CACHE_SIZE)(self._compute_type_masks)

    def classify_triples(self, triples: np.ndarray) -> np.ndarray:
        """Return 1 for each entailed triple, -1 for each contradicted one, and otherwise 0."""
        return np.where(
            self.violates_axioms(triples),
            -1,
            self.entailed_adjacency.has_answers(triples, triples[:, 2:])[:, 0],
        )

    def violates_axioms(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the triples that violate an axiom in either direction."""
        directed_triples = append_inverses(triples)
        is_violation = self.violates_functionality(directed_triples)
        is_violation |= self.violates_disjointness(directed_triples)
        return is_violation[: len(triples)] | is_violation[len(triples) :]

    def violates_functionality(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the triples whose relation is functional and has another answer."""
        is_functional = self.ontology.is_functional[triples[:, 1]]
        is_violation = is_functional & ~self.ontology.is_class_level(triples)
        functional_triples = triples[is_violation]
        adjacency = self.adjacency_with_equivalents
        is_asserted = adjacency.has_answers(functional_triples, functional_triples[:, 2:])[:, 0]
        _, answer_counts = adjacency.find_answer_ranges(functional_triples)
        is_violation[is_violation] = answer_counts > is_asserted
        return is_violation

    def violates_disjointness(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the triples that imply a head type disjoint from one that it has.

        If an entity is asserted to have both types, the error is attributed to its type assertions,
        and not to its other asserted triples.
        """
        is_violation = np.zeros(len(triples), bool)
        if self.ontology.disjoint:
            is_type_triple = np.isin(triples[:, 1], self.type_relations)
            keys = triples[:, 1].astype(np.int64) << 32 | triples[:, 2] * is_type_triple
            order = np.argsort(keys)
            for rows in np.split(order, np.unique(keys[order], return_index=True)[1])[1:]:
                first_triple = triples[rows[0]]
                is_excluded, is_asserted = self._get_type_masks(
                    self.get_implied_types(first_triple)
                )
                is_violation[rows] = is_excluded[triples[rows, 0]]
                if first_triple[1] not in self.type_relations:
                    ambiguous_rows = rows[is_violation[rows] & is_asserted[triples[rows, 0]]]
                    is_violation[ambiguous_rows] = ~self.adjacency.has_answers(
                        triples[ambiguous_rows], triples[ambiguous_rows, 2:]
                    )[:, 0]
        return is_violation & ~self.ontology.is_class_level(triples)

    def get_implied_types(self, triple: np.ndarray) -> frozenset[str]:
        """Return the classes that a directed triple implies for its head."""
        if triple[1] in self.type_relations:
            return frozenset([self.graph.entities.ids[triple[2]]])
        return self.ontology.domains[triple[1]]

    @cached_property
    def entailed_adjacency(self) -> CsrGraph:
        """The CSR graph of `entailed_triples`."""
        return self.graph.build_adjacency(self.entailed_triples)

    @cached_property
    def entailed_triples(self) -> np.ndarray:
        """The entailed triples, except labeled negatives and those that violate an axiom."""
        triples = subtract_triples(
            union_triples(self._equivalent_triples, self._infer_type_triples()),
            self.graph.labeled_negatives,
        )
        return triples[~self.violates_axioms(triples)]

    @cached_property
    def adjacency_with_equivalents(self) -> CsrGraph:
        """The CSR graph of `triples` and their declared equivalents."""
        equivalent_count = len(self._equivalent_triples)
        return (
            self.graph.build_adjacency(union_triples(self.triples, self._equivalent_triples))
            if equivalent_count
            else self.adjacency
        )

    @cached_property
    def class_members(self) -> dict[str, np.ndarray]:
        """The entities that are asserted to be instances of each class."""
        graph = self.graph
        members = defaultdict(
            set, {class_id: set(entities) for class_id, entities in graph.types.items()}
        )
        # `graph.types` may be derived from held-out triples.
        for entity, class_id in self._get_type_assertions(graph.known_triples):
            members[class_id].discard(entity)
        for entity, class_id in self._get_type_assertions(self.triples):
            members[class_id].add(entity)
        return {
            class_id: np.array(sorted(entities), np.int32) for class_id, entities in members.items()
        }

    def _get_type_assertions(self, triples: np.ndarray) -> list[tuple[int, str]]:
        entities, _, classes = triples[np.isin(triples[:, 1], self.type_relations)].T
        return list(zip(entities.tolist(), self._get_entity_ids(classes), strict=True))

    def _get_id_pairs(self, relation: str) -> list[tuple[str, str]]:
        has_relation = np.isin(self.triples[:, 1], self.graph.find_term_relations(relation))
        heads, _, tails = self.triples[has_relation].T
        return list(zip(self._get_entity_ids(heads), self._get_entity_ids(tails), strict=True))

    def _get_entity_ids(self, entities: np.ndarray) -> list[str]:
        return self.graph.entities.ids.array.take(entities).to_pylist()

    @cached_property
    def _equivalent_triples(self) -> np.ndarray:
        """The triples that follow from symmetric, inverse and equivalent relations."""
        return self.ontology.equivalences.append_equivalents(self.triples)[len(self.triples) :]

    def _infer_type_triples(self) -> np.ndarray:
        """Infer types from domains, ranges and subclasses, for the classes that are entities."""
        ontology = self.ontology
        chunks = [create_empty_triples()]
        queries = self.adjacency.get_group_queries()
        if not len(self.type_relations):
            return chunks[0]
        implied = [
            (queries[queries[:, 1] == relation, 0], ontology.find_superclasses(domain))
            for relation, domain in enumerate(ontology.domains)
            if domain
        ]
        implied += [
            (members, ontology.find_superclasses([class_id]) - {class_id})
            for class_id, members in self.class_members.items()
        ]
        for entities, classes in implied:
            for class_id in classes:
                if (class_index := self.graph.entities.get_index(class_id)) is not None:
                    relations_and_tails = np.tile(
                        [self.type_relations[0], class_index], (len(entities), 1)
                    )
                    chunks.append(np.column_stack([entities, relations_and_tails]).astype(np.int32))
        return np.concatenate(chunks)

    def _compute_type_masks(self, classes: frozenset[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the entities that conflict with `classes`, and of those on their side.

        The second mask counts asserted types only. An implied type is overridden by an asserted
        type, and by a type that more triples imply. Otherwise one wrong triple would mark all other
        triples of its entity as violations.
        """
        asserted, implied_counts = [], []
        for side in self.ontology.find_disjoint_sides(classes):
            asserted.append(np.zeros(len(self.graph.entities), bool))
            for class_id in side & self.class_members.keys():
                asserted[-1][self.class_members[class_id]] = True
            implies = np.array([not domain.isdisjoint(side) for domain in self.ontology.domains])
            group_counts = np.diff(self.adjacency.indptr) * implies[self.adjacency.group_relations]
            implied_counts.append(
                np.diff(np.append(0, group_counts.cumsum())[self.adjacency.group_indptr])
            )
        has_implied_conflict = implied_counts[1] >= implied_counts[0].clip(min=1)
        return asserted[1] | (~asserted[0] & has_implied_conflict), asserted[0]
