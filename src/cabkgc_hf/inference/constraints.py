"""`AnswerFilter`, which limits the entities that may be answers."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.triples import append_inverses, to_forward_relation
from cabkgc_hf.graph.vocabulary import Vocabulary, to_string_list
from cabkgc_hf.models.context.snapshot import GraphSnapshot


class AnswerFilter:
    """The conditions that an answer must all satisfy. A filter without conditions is falsy.

    Args:
        snapshot: The graph snapshot that provides entity types and known answers.
        candidates: The allowed entities, or the path of a file that lists them.
        types: An answer must have one of these types.
        match_types: Whether an answer must share a type with a known answer of the relation.
            Having no type counts as a type.
        encoding: The encoding of the `candidates` file.
    """

    def __init__(
        self,
        snapshot: GraphSnapshot,
        candidates: Any = None,
        types: str | Iterable[str] | None = None,
        match_types: bool = False,
        encoding: str | None = None,
    ) -> None:
        graph = snapshot.graph
        if (types is not None or match_types) and not graph.types:
            raise CabKgcError(
                "The model has no entity types. Put entity_types.tsv (id, type) in the data "
                "directory or give --entity-types FILE, with the facts or to `add`. Or list "
                "--candidates."
            )
        self.graph, self.snapshot, self.match_types = graph, snapshot, match_types
        self.is_explicit = candidates is not None or types is not None
        self.types = (
            None if types is None else [self._find_type(text) for text in to_string_list(types)]
        )
        self.entity_mask = np.ones(len(graph.entities) * bool(self), bool)
        if isinstance(candidates, str | os.PathLike):
            from cabkgc_hf.data.files import read_ids

            candidates = read_ids(candidates, encoding)
        if candidates is not None:
            self.entity_mask &= self._build_mask(graph.entities.resolve_all(candidates))
        if self.types is not None:
            self.entity_mask &= self._build_mask(
                [entity for type_id in self.types for entity in graph.types[type_id]]
            )
        if self and not self.entity_mask.any():
            raise CabKgcError(
                f"`candidates` and `types={self.types!r}` leave no entity as an allowed answer. "
                "Add candidates or types, or remove a filter."
            )
        self._relation_mask_cache: dict[int, np.ndarray] = {}

    def __bool__(self) -> bool:
        return self.is_explicit or self.match_types

    def build_query_masks(self, queries: np.ndarray) -> np.ndarray:
        """Return the (queries, entities) mask of allowed answers."""
        return np.stack([self.get_relation_mask(relation) for relation in queries[:, 1].tolist()])

    def get_relation_mask(self, relation: int) -> np.ndarray:
        """Return the (entities,) mask of the allowed answers of a directed relation."""
        if not self.match_types:
            return self.entity_mask
        if relation not in self._relation_mask_cache:
            edges = append_inverses(
                self.snapshot.triples[self.snapshot.triples[:, 1] == to_forward_relation(relation)]
            )
            is_answer = self._build_mask(edges[edges[:, 1] == relation, 2])
            has_type, is_match = np.zeros((2, len(is_answer)), bool)
            for members in map(np.array, self.graph.types.values()):
                has_type[members] = True
                is_match[members] |= is_answer[members].any()
            is_match[~has_type] = is_answer[~has_type].any()
            self._relation_mask_cache[relation] = is_match & self.entity_mask
        return self._relation_mask_cache[relation]

    def get_protocol(self) -> dict[str, Any] | None:
        """Return the filter's entry in the `protocol` of a report, or None if it is inactive."""
        settings = {"types": self.types, "match_types": self.match_types}
        return settings | {"candidates": int(self.entity_mask.sum())} if self else None

    def _build_mask(self, entities: Any) -> np.ndarray:
        mask = np.zeros(len(self.graph.entities), bool)
        mask[entities] = True
        return mask

    def _find_type(self, text: str) -> str:
        """Resolve `text` to a type id. A type that is an entity, as in RDF, also has its name."""
        type_ids, entities = list(self.graph.types), self.graph.entities
        names = [
            entities.names[entities.resolve(type_id)] if type_id in entities else type_id
            for type_id in type_ids
        ]
        return type_ids[Vocabulary("type", type_ids, names).resolve(text)]
