"""The triples that a model knows to be true, and the subsets that it may read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cabkgc_hf.data.equivalence import find_skos_equivalences, infer_equivalences
from cabkgc_hf.data.iris import expand_term_names
from cabkgc_hf.graph.attributes import AttributeValues
from cabkgc_hf.graph.csr import CsrGraph, build_csr_graph
from cabkgc_hf.graph.equivalence import RelationEquivalences
from cabkgc_hf.graph.sizing import SizeDefaults
from cabkgc_hf.graph.triples import (
    EncodedTriple,
    create_empty_triples,
    intersect_triples,
    is_inverse,
    subtract_triples,
    to_directed_relation,
    to_relation_index,
    union_triples,
)
from cabkgc_hf.graph.vocabulary import Vocabulary


@dataclass(frozen=True)
class KnowledgeGraph:
    """The vocabularies, triples and annotations of a graph. Triple arrays have shape (n, 3).

    Attributes:
        entities: The entity vocabulary.
        relations: The relation vocabulary.
        splits: The triples of "train", "validation" and "test".
        split_by_hash: Whether this package made the splits, rather than the user.
        source: The data set's name, for reports.
        added_triples: The triples added since training.
        dropped_triples: The triples that were trained on and are no longer in the training split.
        labeled_negatives: The false triples to which probabilities are fitted. Test triples do not
            filter them, unlike `known_negatives`.
        types: The entity indices of each type.
        target_relation: The forward directed relation that the user wants to predict, if any.
        split_by: The unit that the automatic split holds out: "fact", "head", "tail" or "time".
        latest_triples: The most recent training triples, under a split by time.
        confirmed_triples: The triples accepted in a review.
        rejected_triples: The triples rejected in a review, and their equivalents. Only a later
            verdict restores one to the graph.
        inactive_rejections: The string ids of rejected triples with an entity that is no longer in
            the graph. They apply again if that entity is added back.
        axioms: The (subject, axiom type, object) statements of the ontology.
        attributes: The numbers, dates, categories and texts of the entities.
    """

    entities: Vocabulary
    relations: Vocabulary
    splits: dict[str, np.ndarray]
    split_by_hash: bool
    source: str
    added_triples: np.ndarray = field(default_factory=create_empty_triples)
    dropped_triples: np.ndarray = field(default_factory=create_empty_triples)
    labeled_negatives: np.ndarray = field(default_factory=create_empty_triples)
    types: dict[str, list[int]] = field(default_factory=dict)
    target_relation: int | None = None
    split_by: str = "fact"
    latest_triples: np.ndarray = field(default_factory=create_empty_triples)
    confirmed_triples: np.ndarray = field(default_factory=create_empty_triples)
    rejected_triples: np.ndarray = field(default_factory=create_empty_triples)
    inactive_rejections: tuple[tuple[str, str, str], ...] = ()
    axioms: tuple[tuple[str, str, str], ...] = ()
    attributes: AttributeValues = field(default_factory=AttributeValues)

    @property
    def num_directed_relations(self) -> int:
        """The number of relations, including inverses."""
        return 2 * len(self.relations)

    @cached_property
    def size_defaults(self) -> SizeDefaults:
        """The default hyperparameters for the size of the training split."""
        return SizeDefaults.from_triples(self.splits["train"], len(self.entities))

    @cached_property
    def known_triples(self) -> np.ndarray:
        """The unique triples of all splits and of `added_triples`, in hash order."""
        return union_triples(*self.splits.values(), self.added_triples)

    @property
    def evaluation_context(self) -> np.ndarray:
        """The triples that the model may read during evaluation."""
        return np.concatenate([self.splits["train"], self.added_triples])

    @property
    def prediction_context(self) -> np.ndarray:
        """The triples that the model may read during prediction.

        Triples that the user held out are excluded, and are only marked as known.
        """
        return self.known_triples if self.split_by_hash else self.evaluation_context

    @property
    def held_out_triples(self) -> np.ndarray:
        """The validation and test triples."""
        return np.concatenate([self.splits["validation"], self.splits["test"]])

    @property
    def trained_triples(self) -> np.ndarray:
        """The triples of the current and of all earlier training runs."""
        return np.concatenate([self.splits["train"], self.dropped_triples])

    @cached_property
    def known_adjacency(self) -> CsrGraph:
        """The CSR graph of `known_triples`."""
        return self.build_adjacency(self.known_triples)

    @cached_property
    def prediction_adjacency(self) -> CsrGraph:
        """The CSR graph of `prediction_context`."""
        return (
            self.known_adjacency
            if self.split_by_hash
            else self.build_adjacency(self.prediction_context)
        )

    def with_adjacencies(
        self, known_adjacency: CsrGraph, prediction_adjacency: CsrGraph
    ) -> "KnowledgeGraph":
        """Return a copy with `known_adjacency` and `prediction_adjacency` already cached.

        A later `dataclasses.replace` discards the cached values, so a modified copy recomputes
        them.
        """
        graph = replace(self)
        vars(graph).update(
            known_adjacency=known_adjacency, prediction_adjacency=prediction_adjacency
        )
        return graph

    @cached_property
    def known_negatives(self) -> np.ndarray:
        """The labeled negatives that are not known triples. A triple of any split has priority."""
        negatives = self.labeled_negatives
        return (
            negatives[~self.known_adjacency.has_answers(negatives, negatives[:, 2:])[:, 0]]
            if len(negatives)
            else negatives
        )

    @cached_property
    def negative_adjacency(self) -> CsrGraph:
        """The CSR graph of `known_negatives`."""
        return self.build_adjacency(self.known_negatives)

    @cached_property
    def declared_equivalences(self) -> RelationEquivalences:
        """The relation equivalences that the axioms declare."""
        if not self.axioms:
            return RelationEquivalences((), self.num_directed_relations)
        return RelationEquivalences.from_axioms(self.axioms, self.relations.ids)

    @cached_property
    def equivalences(self) -> RelationEquivalences:
        """The relation equivalences: declared, known from SKOS, or inferred from the triples.

        Inference reads all triples except the user's test split.
        """
        split_names = self.splits if self.split_by_hash else ("train", "validation")
        triples = np.concatenate([*(self.splits[name] for name in split_names), self.added_triples])
        heads, relations, tails = triples.T
        inferred = infer_equivalences(
            heads, to_relation_index(relations), tails, len(self.relations)
        )
        return self.declared_equivalences.merge(
            [*inferred, *find_skos_equivalences(self.relations.ids)]
        )

    def find_added_equivalents(self, triples: np.ndarray) -> np.ndarray:
        """Return the added triples that equal or are equivalent to one of `triples`."""
        if not len(self.added_triples):
            return self.added_triples
        equivalents = self.equivalences.append_equivalents(triples[(triples >= 0).all(1)])
        return intersect_triples(self.added_triples, equivalents)

    def build_adjacency(self, triples: np.ndarray) -> CsrGraph:
        """Build the CSR graph of unique `triples` over this graph's entities."""
        return build_csr_graph(triples, len(self.entities))

    def has_target_relation(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the triples or queries with the target relation; all, if none is set."""
        if self.target_relation is None:
            return np.ones(len(triples), bool)
        return triples[:, 1] & ~1 == self.target_relation

    def select_relations(self, requested: object = None) -> np.ndarray:
        """Return the sorted forward directed relations with the `requested` ids or names.

        The default is the target relation, or all relations if none is set.
        """
        if requested is not None:
            return to_directed_relation(self.relations.resolve_all(requested))
        if self.target_relation is not None:
            return np.array([self.target_relation])
        return self.forward_relations

    @property
    def forward_relations(self) -> np.ndarray:
        """The forward directed relation of every relation in the vocabulary."""
        return to_directed_relation(np.arange(len(self.relations)))

    def find_term_relations(self, term: str) -> np.ndarray:
        """Return the directed relations that denote an RDF, RDFS or OWL `term`, such as "type"."""
        indices = self.relations.get_indices(list(expand_term_names(term)))
        return to_directed_relation(indices[indices >= 0])

    def get_relation_name(self, directed_relation: int) -> str:
        """Return the unambiguous name of a relation, ignoring its direction."""
        return self.relations.get_unique_name(to_relation_index(int(directed_relation)))

    def is_held_out_side(self, queries: np.ndarray) -> np.ndarray:
        """Return a mask of the queries whose given entity is on the side named by `split_by`.

        This applies to a split by head or by tail only.
        """
        return is_inverse(queries[:, 1]) == (self.split_by == "tail")

    @property
    def is_split_by_entity(self) -> bool:
        """Whether the split is by head or by tail."""
        return self.split_by in ("head", "tail")

    def select_evaluation_split(self) -> str | None:
        """Return the first of "test" and "validation" that has triples to score, or None."""
        return next((name for name in ("test", "validation") if self.can_score_split(name)), None)

    def can_score_split(self, split: str) -> bool:
        """Return whether a held-out `split` has a target triple that no earlier training used."""
        untrained_triples = subtract_triples(self.splits[split], self.dropped_triples)
        return bool(self.has_target_relation(untrained_triples).any())

    def get_triple_ids(self, triple: EncodedTriple | np.ndarray) -> dict[str, str | None]:
        """Return the string ids of a triple, by slot."""
        return self._decode_triple(triple, self.entities.ids, self.relations.ids)

    def get_triple_names(self, triple: EncodedTriple | np.ndarray) -> dict[str, str | None]:
        """Return the names of a triple, by slot."""
        return self._decode_triple(triple, self.entities.names, self.relations.names)

    def get_triple_columns(self, triple: np.ndarray) -> dict[str, str | None]:
        """Return the ids and names of a triple, keyed by the output tables' column names."""
        return self.get_triple_ids(triple) | {
            f"{slot}_name": name for slot, name in self.get_triple_names(triple).items()
        }

    @staticmethod
    def _decode_triple(
        triple: EncodedTriple | np.ndarray, entities: Sequence[str], relations: Sequence[str]
    ) -> dict[str, str | None]:
        """Decode a triple in its forward direction. A negative (open) slot becomes None."""
        head, relation, tail = map(int, triple)
        if relation > 0 and relation % 2:
            head, tail = tail, head
        return {
            "head": entities[head] if head >= 0 else None,
            "relation": relations[relation // 2] if relation >= 0 else None,
            "tail": entities[tail] if tail >= 0 else None,
        }
