"""Equivalent triples, which state the same thing and are held out, listed and rejected together.

A triple's equivalents have the same entity pair under an equivalent relation, which the ontology
declares or `infer_equivalences` detects. Under a symmetric relation, the reverse triple is an
equivalent.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from copy import copy
from itertools import product
from typing import Self

import numpy as np

from cabkgc_hf.data import axioms as axiom_types
from cabkgc_hf.data.equivalence import Equivalence, label_equivalence_classes
from cabkgc_hf.graph.triples import (
    canonicalize_triples,
    hash_triples,
    invert_relation,
    is_triple_in,
    to_directed_relation,
    to_relation_index,
)

# A property id, and whether the property is inverted (read from tail to head).
DirectedProperty = tuple[str, bool]


def label_declared_equivalents(
    axioms: Iterable[tuple[str, str, str]], relations: Iterable[str]
) -> dict[DirectedProperty, int]:
    """Map each directed property to the lowest directed relation that is declared equivalent.

    The graph's directed relations come first, in index order. A property that only the axioms name
    can link two of them, and has an index above theirs.

    Args:
        axioms: The (subject, axiom type, object) statements of the ontology.
        relations: The ids of the graph's relations.
    """
    indices, equivalences = {relation: index for index, relation in enumerate(relations)}, []
    for subject, axiom_type, object_id in axioms:
        if axiom_type in (axiom_types.SYMMETRIC, axiom_types.INVERSE, axiom_types.EQUIVALENT):
            first, second = (
                to_directed_relation(indices.setdefault(term, len(indices)))
                for term in (subject, object_id or subject)
            )
            is_inverted = axiom_type != axiom_types.EQUIVALENT
            equivalences.append((first, invert_relation(second) if is_inverted else second))
    labels = label_equivalence_classes(equivalences, to_directed_relation(len(indices)))
    return dict(zip(product(indices, (False, True)), labels.tolist(), strict=True))


class RelationEquivalences:
    """The equivalence classes of directed relations."""

    def __init__(self, equivalences: Iterable[Equivalence], num_directed_relations: int) -> None:
        self._labels = label_equivalence_classes(equivalences, num_directed_relations)
        self._is_exempt: Callable[[np.ndarray], np.ndarray] | None = None
        # Each class is a cycle of successors, in ascending order.
        order = np.argsort(self._labels, kind="stable").astype(np.int32)
        next_relations = np.roll(order, -1)
        self._successors = np.empty_like(order)
        self._successors[order] = np.where(
            self._labels[next_relations] == self._labels[order], next_relations, self._labels[order]
        )

    @classmethod
    def from_axioms(
        cls, axioms: Iterable[tuple[str, str, str]], relations: Collection[str]
    ) -> Self:
        """Build the classes that `axioms` declare for the relations with the given ids."""
        count = to_directed_relation(len(relations))
        return cls(
            enumerate([*label_declared_equivalents(axioms, relations).values()][:count]), count
        )

    @property
    def pairs(self) -> list[Equivalence]:
        """A (relation, class representative) pair for each non-representative relation."""
        relations = np.flatnonzero(self._labels != np.arange(len(self._labels)))
        return list(zip(relations.tolist(), self._labels[relations].tolist(), strict=True))

    def merge(self, equivalences: Iterable[Equivalence]) -> Self:
        """Return the classes that result from adding `equivalences`."""
        return type(self)([*self.pairs, *equivalences], len(self._labels))

    def exempt_triples(self, is_exempt: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a copy in which the triples that `is_exempt` marks have no equivalent triples."""
        equivalences = copy(self)
        equivalences._is_exempt = is_exempt
        return equivalences

    def keep_jointly_held_out(self, train: np.ndarray, held_out: np.ndarray) -> Self:
        """Return the classes whose equivalent triples are held out together.

        A class is dropped if, of the `held_out` triples that have an equivalent in either set, at
        least half have one in `train`. The rate over all classes counts as one more triple.
        """
        held_out, train = (triples[self.has_equivalents(triples)] for triples in (held_out, train))
        in_train, in_held_out = np.zeros((2, len(held_out)), bool)
        for rows, equivalents in self.iterate_equivalent_triples(held_out):
            in_train[rows] |= is_triple_in(equivalents, train)
            in_held_out[rows] |= is_triple_in(equivalents, held_out)
        has_equivalent, classes = in_train | in_held_out, to_relation_index(self._labels)
        leaked, total = (
            np.bincount(classes[held_out[mask, 1]], minlength=len(classes))
            for mask in (in_train, has_equivalent)
        )
        is_joint = leaked + leaked.sum() / max(total.sum(), 1) < (total + 1) / 2
        kept = [pair for pair in self.pairs if is_joint[classes[pair[0]]]]
        return type(self)(kept, len(classes))

    def iterate_equivalents(self, relations: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield indices into `relations`, with one more equivalent relation for each of them."""
        rows, current = np.arange(len(relations)), self._successors[relations]
        while (is_new := current != relations[rows]).any():
            rows, current = rows[is_new], current[is_new]
            yield rows, current
            current = self._successors[current]

    def get_equivalents(self, relation: int) -> list[int]:
        """Return the other directed relations in the class of `relation`."""
        members = np.flatnonzero(self._labels == self._labels[relation])
        return members[members != relation].tolist()

    def has_equivalents(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the triples that have an equivalent triple."""
        mask = self._successors[triples[:, 1]] != triples[:, 1]
        return mask & ~self._is_exempt(triples) if self._is_exempt else mask

    def iterate_equivalent_triples(
        self, triples: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield indices into `triples`, with one more equivalent triple for each of them."""
        indices = np.flatnonzero(self.has_equivalents(triples))
        for rows, relations in self.iterate_equivalents(triples[indices, 1]):
            equivalents = triples[indices[rows]]
            equivalents[:, 1] = relations
            yield indices[rows], canonicalize_triples(equivalents)

    def append_equivalents(self, triples: np.ndarray) -> np.ndarray:
        """Return `triples` followed by their equivalents. Rows may repeat."""
        return np.concatenate(
            [triples, *(equivalents for _, equivalents in self.iterate_equivalent_triples(triples))]
        )

    def find_representatives(self, triples: np.ndarray) -> np.ndarray:
        """Return, for each triple, the first row that is equal or equivalent to it.

        A triple that has no equivalent represents itself, even if it is repeated.
        """
        representatives = np.arange(len(triples))
        rows = np.flatnonzero(self.has_equivalents(triples))
        heads, relations, tails = triples[rows].T
        keys = np.minimum(
            hash_triples(np.stack([heads, self._labels[relations], tails], 1)),
            hash_triples(np.stack([tails, self._labels[invert_relation(relations)], heads], 1)),
        )
        _, first_indices, group_indices = np.unique(keys, return_index=True, return_inverse=True)
        representatives[rows] = rows[first_indices[group_indices]]
        return representatives
