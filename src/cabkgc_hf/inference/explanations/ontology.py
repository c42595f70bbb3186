"""Explain why the ontology entails or contradicts a triple, and format the edges that are cited.

Attribution explanations use the same edge formats: as text, and as string ids.
"""

from collections.abc import Iterable

import numpy as np

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.ontology import OntologyChecker
from cabkgc_hf.graph.triples import EncodedTriple, append_inverses, is_inverse, to_forward_relation
from cabkgc_hf.inference.results import Reason


def is_triple_edge(graph: KnowledgeGraph, edge: EncodedTriple) -> bool:
    """Return whether `edge` is a triple of the graph, as opposed to a text k-NN edge."""
    return edge[1] < graph.num_directed_relations


def format_edge(graph: KnowledgeGraph, edge: EncodedTriple) -> str:
    """Format `edge` as text, with names. A triple is written in its forward direction."""
    head, tail = map(graph.entities.get_unique_name, edge[::2])
    if not is_triple_edge(graph, edge):
        return f"{head} has a name related to {tail}"
    head, tail = (tail, head) if is_inverse(edge[1]) else (head, tail)
    return f"{head} [{graph.get_relation_name(edge[1])}] {tail}"


def cite_triples(graph: KnowledgeGraph, edges: Iterable[EncodedTriple]) -> list[list[str]]:
    """Return the distinct triples among `edges` as string ids, in their forward direction."""
    triples = (
        tuple(map(str, graph.get_triple_ids(edge).values()))
        for edge in edges
        if is_triple_edge(graph, edge)
    )
    return list(map(list, dict.fromkeys(triples)))


def explain_with_ontology(checker: OntologyChecker, triple: np.ndarray) -> Reason:
    """Explain a directed `triple`, which the ontology must either entail or contradict."""
    directions = append_inverses(triple[None])
    if (is_violation := checker.violates_disjointness(directions)).any():
        text, edges = _explain_type_violation(checker, directions[is_violation.argmax()])
    elif (is_violation := checker.violates_functionality(directions)).any():
        text, edges = _explain_functional_violation(checker, directions[is_violation.argmax()])
    else:
        text, edges = _explain_entailment(checker, directions[int(is_inverse(triple[1]))])
    return Reason(kind="schema", text=text, effect=0.0, facts=cite_triples(checker.graph, edges))


def _find_asserted_edge(
    checker: OntologyChecker, entity: int, relation: int, answer: int
) -> EncodedTriple:
    """Return the edge that asserts this triple, possibly by a symmetric or an inverse relation."""
    linking_relations = checker.adjacency.find_linking_relations(entity, answer)
    equivalents = (relation, *checker.ontology.equivalences.get_equivalents(relation))
    return (
        entity,
        next(equivalent for equivalent in equivalents if equivalent in linking_relations),
        answer,
    )


def _explain_functional_violation(
    checker: OntologyChecker, triple: np.ndarray
) -> tuple[str, list[EncodedTriple]]:
    entity, relation, answer = triple.tolist()
    known_answers = checker.adjacency_with_equivalents.sample_answers(triple[None], 2)[0].tolist()
    edge = _find_asserted_edge(
        checker, entity, relation, next(known for known in known_answers if known != answer)
    )
    name = checker.graph.get_relation_name(relation)
    cardinality = "head for a tail" if is_inverse(relation) else "tail for a head"
    return (
        f"Breaks the schema: [{name}] allows one {cardinality}, and "
        f"{format_edge(checker.graph, edge)}.",
        [edge],
    )


def _explain_entity_type(
    checker: OntologyChecker, entity: int, classes: set[str], unasserted_class: str = ""
) -> tuple[str, str, list[EncodedTriple]]:
    """Return one of `classes` that `entity` has, its derivation as text, and the edges to cite.

    `unasserted_class` may be derived from a domain or range, but not from a type assertion.
    """
    graph = checker.graph
    ontology = checker.ontology
    name = checker.graph.entities.get_unique_name(entity)
    for class_id in sorted(classes & checker.class_members.keys() - {unasserted_class}):
        if entity in checker.class_members[class_id]:
            class_index = graph.entities.get_index(class_id)
            links = (
                []
                if class_index is None
                else checker.adjacency.find_linking_relations(entity, class_index)
            )
            edges = [
                (entity, link, class_index or 0) for link in links if link in checker.type_relations
            ]
            return class_id, f"{name} has the type {ontology.get_name(class_id)}", edges
    csr = checker.adjacency
    for group in range(csr.group_indptr[entity], csr.group_indptr[entity + 1]):
        relation = int(csr.group_relations[group])
        if implied_classes := ontology.domains[relation] & classes:
            class_id = min(implied_classes)
            edge = (entity, relation, int(csr.indices[csr.indptr[group]]))
            derivation = (
                f"{format_edge(graph, edge)}, so {name} has the type {ontology.get_name(class_id)}"
            )
            return (
                class_id,
                f"{derivation}, by the {_get_axiom_name(relation)} of that relation",
                [edge],
            )
    raise AssertionError(f"no type assertion, domain or range gives {name} a type in {classes}")


def _get_axiom_name(relation: int) -> str:
    return "range" if is_inverse(relation) else "domain"


def _explain_type_violation(
    checker: OntologyChecker, triple: np.ndarray
) -> tuple[str, list[EncodedTriple]]:
    ontology, required_types = checker.ontology, checker.get_implied_types(triple)
    class_id, derivation, edges = _explain_entity_type(
        checker, int(triple[0]), ontology.find_disjoint_sides(required_types)[1]
    )
    conflict = ontology.get_name(
        min(
            required
            for required in required_types
            if class_id in ontology.find_disjoint_sides([required])[1]
        )
    )
    if triple[1] not in checker.type_relations:
        conflict += (
            f", the {_get_axiom_name(triple[1])} of [{checker.graph.get_relation_name(triple[1])}]"
        )
    return f"Breaks the schema: {derivation}, and that type is disjoint from {conflict}.", edges


def _explain_entailment(
    checker: OntologyChecker, triple: np.ndarray
) -> tuple[str, list[EncodedTriple]]:
    graph, ontology, (head, relation, tail) = checker.graph, checker.ontology, triple.tolist()
    if equivalents := set(ontology.equivalences.get_equivalents(relation)).intersection(
        checker.adjacency.find_linking_relations(head, tail)
    ):
        equivalent, name = min(equivalents), graph.get_relation_name(relation)
        axiom = f"{'the inverse of' if is_inverse(equivalent) else 'equivalent to'} [{name}]"
        axiom = "symmetric" if to_forward_relation(equivalent) == relation else axiom
        edge = head, equivalent, tail
        return (
            f"Certain, by the schema: {format_edge(graph, edge)}, and that relation is {axiom}.",
            [edge],
        )
    target_class = graph.entities.ids[tail]
    subclasses = ontology.find_subclasses([target_class])
    class_id, derivation, edges = _explain_entity_type(
        checker, head, subclasses, unasserted_class=target_class
    )
    if class_id != target_class:
        derivation += f", and that type is a subclass of {ontology.get_name(target_class)}"
    return f"Certain, by the schema: {derivation}.", edges
