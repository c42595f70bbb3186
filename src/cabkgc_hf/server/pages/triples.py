"""The paginated list of an entity's triples, and the directed relations to suggest for querying."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fastapi import APIRouter, Response

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import (
    invert_relation,
    is_inverse,
    to_directed_relation,
    to_relation_index,
)
from cabkgc_hf.graph.vocabulary import normalize_texts
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.server.pages.rendering import PageNumber, PageRenderer, Pagination
from cabkgc_hf.server.search import match_substring

EntitySide = Literal["head", "tail"]  # the entity's position in the triples
MAX_SCORED_RELATIONS = 30


TRIPLES_PER_PAGE = 100


def find_directed_relation(graph: KnowledgeGraph, relation: str, side: EntitySide) -> int:
    """Return the directed relation for queries on `relation` that give the entity at `side`."""
    directed_relation = to_directed_relation(graph.relations.resolve(relation))
    return int(invert_relation(directed_relation) if side == "tail" else directed_relation)


def count_known_answers(graph: KnowledgeGraph, entity: int) -> np.ndarray:
    """Count the entity's triples by directed relation, shape (num_directed_relations,)."""
    return np.bincount(
        graph.known_adjacency.get_edges(entity)[1], minlength=graph.num_directed_relations
    )


def select_default_relation(
    checkpoint: Checkpoint, entity: int, directed_relations: np.ndarray
) -> int:
    """Return the directed relation for which `entity` most likely has a missing answer.

    Only the first `MAX_SCORED_RELATIONS` of `directed_relations` are considered.
    """
    batches = checkpoint.processor.snapshot.missing_answer_estimator.estimate_all_pairs(
        np.array([entity]), directed_relations[:MAX_SCORED_RELATIONS]
    )
    queries, probabilities = map(np.concatenate, zip(*batches, strict=True))
    return int(queries[probabilities.argmax(), 1])


class RelationSuggester:
    """Ranks the directed relations that the model can be queried on."""

    def __init__(self, graph: KnowledgeGraph, both_directions: bool) -> None:
        all_relations = np.arange(graph.num_directed_relations)
        self.queryable_relations = all_relations[both_directions | ~is_inverse(all_relations)]
        self._query_entities, self._query_relations = graph.known_adjacency.get_group_queries().T

    def select_example_entity(self) -> int:
        """Return the index of the entity with the most distinct directed relations."""
        return int(np.bincount(self._query_entities).argmax())

    def rank_relations(self, answer_counts: np.ndarray) -> np.ndarray:
        """Sort the queryable relations by their relevance to an entity.

        The primary key is the entity's `answer_counts`, shape (num_directed_relations,). Ties are
        broken by how often entities that share its relations have each relation.
        """
        shared_relation_counts = np.bincount(
            self._query_entities, answer_counts[self._query_relations] > 0
        )
        votes = np.bincount(
            self._query_relations, shared_relation_counts[self._query_entities], len(answer_counts)
        )
        return self.queryable_relations[
            np.lexsort((-votes[self.queryable_relations], -answer_counts[self.queryable_relations]))
        ]


def create_router(renderer: PageRenderer) -> APIRouter:
    """Create the router for `/facts`."""
    router = APIRouter()

    @router.get("/facts")
    def list_triples(
        entity: str,
        relation: str | None = None,
        side: EntitySide = "head",
        having: str = "",
        page: PageNumber = 1,
    ) -> Response:
        graph = renderer.app_state.get_checkpoint().graph
        entity_index = graph.entities.resolve(entity)
        directed_relation = (
            None if relation is None else find_directed_relation(graph, relation, side)
        )
        neighbors, relations = graph.known_adjacency.get_edges(entity_index)
        edge_indices = (
            np.arange(len(relations))
            if directed_relation is None
            else np.flatnonzero(relations == directed_relation)
        )
        if having.strip():
            relation_matches = match_substring(
                graph.relations, np.arange(len(graph.relations)), having
            ) & (directed_relation is None)
            edge_indices = edge_indices[
                relation_matches[to_relation_index(relations[edge_indices])]
                | match_substring(graph.entities, neighbors[edge_indices], having)
            ]
        names = normalize_texts(graph.entities.names.array.take(neighbors[edge_indices]))
        sort_keys = pa.table(
            {"relation": relations[edge_indices], "name": names, "entity": neighbors[edge_indices]}
        )
        pagination = Pagination.from_page_number(page, TRIPLES_PER_PAGE, len(edge_indices))
        edge_indices = edge_indices[
            pagination.slice_items(
                pc.sort_indices(
                    sort_keys, [(name, "ascending") for name in sort_keys.column_names]
                ).to_numpy()
            )
        ]
        answer_counts = count_known_answers(graph, entity_index)
        return renderer.render_page(
            "facts",
            entity=entity_index,
            question=directed_relation,
            state=renderer.build_entity_parameters(entity_index, directed_relation)
            | {"having": having},
            counts={
                relation_id: int(answer_counts[relation_id])
                for relation_id in np.flatnonzero(answer_counts).tolist()
            },
            edges=zip(
                relations[edge_indices].tolist(), neighbors[edge_indices].tolist(), strict=True
            ),
            paging=pagination,
        )

    return router
