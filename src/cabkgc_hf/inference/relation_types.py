"""`RelationTypes`: the domain and range of each relation, as its known triples show them."""

import numpy as np

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import append_inverses

# By the rule of succession, the next triple then has another type with a probability below 5%.
MIN_TRIPLE_COUNT = 20


class RelationTypes:
    """The entity types that occur in the heads of each directed relation.

    A directed relation is restricted to those types if it has at least `MIN_TRIPLE_COUNT` triples
    and all their heads have a type in common, as with the foreign key of a table.

    Args:
        graph: Provides the entity types, of which it must have at least one.
        triples: Shape (triples, 3), the known forward triples.
    """

    def __init__(self, graph: KnowledgeGraph, triples: np.ndarray) -> None:
        members = [np.unique(np.array(group, np.int64)) for group in graph.types.values()]
        entities, self._type_count = np.concatenate(members), len(members)
        types = np.repeat(np.arange(len(members)), list(map(len, members)))
        # The types of entity e are _types[_indptr[e] : _indptr[e + 1]].
        self._types = types[np.argsort(entities, kind="stable")]
        self._indptr = np.append(0, np.bincount(entities, minlength=len(graph.entities)).cumsum())

        directed = append_inverses(triples)
        triple_counts = np.bincount(directed[:, 1], minlength=2 * len(graph.relations))
        self._known_keys, key_counts = np.unique(self._list_keys(directed)[1], return_counts=True)
        relations = self._known_keys // self._type_count
        self._is_restricted = np.zeros(len(triple_counts), bool)
        self._is_restricted[relations[key_counts == triple_counts[relations]]] = True
        self._is_restricted &= triple_counts >= MIN_TRIPLE_COUNT

    def accepts_heads(self, triples: np.ndarray) -> np.ndarray:
        """Mark the directed `triples` whose head is untyped, or has a type that may occur there."""
        rows, keys = self._list_keys(triples)
        is_accepted = np.ones(len(triples), bool)
        is_accepted[rows] = False
        is_accepted[rows[np.isin(keys, self._known_keys)]] = True
        return is_accepted | ~self._is_restricted[triples[:, 1]]

    def _list_keys(self, triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row of `triples` and the (relation, type) key for each type of each head."""
        starts = self._indptr[triples[:, 0]]
        counts = self._indptr[triples[:, 0] + 1] - starts
        rows = np.repeat(np.arange(len(triples)), counts)
        types = self._types[np.arange(len(rows)) + (starts + counts - counts.cumsum())[rows]]
        return rows, triples[rows, 1].astype(np.int64) * self._type_count + types
