"""The entity page, which shows the answers to one query about an entity, and the search page."""

from typing import Any

import numpy as np
from fastapi import APIRouter, Response

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import (
    build_answer_triples,
    get_query_side,
    is_inverse,
    to_relation_index,
)
from cabkgc_hf.inference.explanations.attribution import explain_triples
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.server.pages.rendering import ExpandedRows, PageNumber, PageRenderer, Pagination
from cabkgc_hf.server.pages.triples import (
    EntitySide,
    RelationSuggester,
    count_known_answers,
    find_directed_relation,
    select_default_relation,
)
from cabkgc_hf.server.search import match_substring
from cabkgc_hf.tasks.predict import predict

ANSWERS_PER_PAGE = 10
MAX_SUGGESTED_RELATIONS = 30
MATCHES_PER_PAGE = 50
MAX_AUTOCOMPLETE_MATCHES = 8
MAX_SIDEBAR_RELATIONS, MAX_SIDEBAR_NEIGHBORS = 40, 8  # the `/facts` page is not limited
MAX_VALUES_PER_ATTRIBUTE = 50


def create_router(renderer: PageRenderer) -> APIRouter:
    """Create the router for `/` and `/search`."""
    router, app_state = APIRouter(), renderer.app_state
    suggester = RelationSuggester(
        app_state.base_checkpoint.graph,
        app_state.base_checkpoint.processor.settings.both_directions,
    )

    @router.get("/")
    def show_entity(
        expanded_rows: ExpandedRows,
        entity: str | None = None,
        relation: str | None = None,
        side: EntitySide = "head",
        known: bool = False,
        having: str = "",
        page: PageNumber = 1,
        find: str | None = None,
    ) -> Response:
        checkpoint = app_state.get_checkpoint()
        graph = checkpoint.graph
        entity_index = (
            suggester.select_example_entity() if entity is None else graph.entities.resolve(entity)
        )
        answer_counts = count_known_answers(graph, entity_index)
        suggested_relations = suggester.rank_relations(answer_counts)
        directed_relation = (
            select_default_relation(checkpoint, entity_index, suggested_relations)
            if relation is None
            else find_directed_relation(graph, relation, side)
        )
        if find:
            suggested_relations = suggested_relations[
                match_substring(graph.relations, to_relation_index(suggested_relations), find)
            ]
        return renderer.render_page(
            "ask",
            entity=entity_index,
            question=directed_relation,
            state=renderer.build_entity_parameters(entity_index, directed_relation)
            | {"known": known, "having": having},
            find=find,
            opened=expanded_rows,
            offered=suggested_relations[
                : None if find is not None else MAX_SUGGESTED_RELATIONS
            ].tolist(),
            askable=suggester.queryable_relations,
            counts=answer_counts,
            groups=_sample_neighbors_by_relation(graph, entity_index, answer_counts),
            max_values=MAX_VALUES_PER_ATTRIBUTE,
            attributes=_list_attribute_values(graph, entity_index),
            **_build_answer_context(
                checkpoint, entity_index, directed_relation, known, having, page
            ),
        )

    @router.get("/search")
    def search_entities(
        q: str = "", page: PageNumber = 1, go: bool = False, quick: bool = False
    ) -> Response:
        matches = app_state.search_entities(q)
        if go and len(matches):
            return renderer.redirect("/", renderer.build_entity_parameters(int(matches[0])))
        pagination = Pagination.from_page_number(
            page, MAX_AUTOCOMPLETE_MATCHES if quick else MATCHES_PER_PAGE, len(matches)
        )
        return renderer.render_page(
            "matches" if quick else "search",
            typed=q,
            found=pagination.slice_items(matches).tolist(),
            paging=pagination,
        )

    return router


def _list_attribute_values(graph: KnowledgeGraph, entity: int) -> list[tuple[str, list[str]]]:
    """Return the name and the values of each attribute of `entity`, in alphabetical order."""
    vocabulary = graph.attributes.vocabulary
    rows = [
        (vocabulary.get_unique_name(attribute), values)
        for attribute, values in graph.attributes.get_entity_values(entity).items()
    ]
    return sorted(rows, key=lambda row: row[0].casefold())


def _sample_neighbors_by_relation(
    graph: KnowledgeGraph, entity: int, answer_counts: np.ndarray
) -> dict[int, list[int]]:
    """Map each directed relation of `entity` to a sample of its neighbors.

    Outgoing relations come first, since they are more informative than incoming ones.
    """
    relations = np.flatnonzero(answer_counts)
    displayed_relations = relations[
        np.lexsort((-answer_counts[relations], is_inverse(relations)))[:MAX_SIDEBAR_RELATIONS]
    ]
    samples = graph.known_adjacency.sample_answers(
        np.stack([np.full_like(displayed_relations, entity), displayed_relations], 1),
        MAX_SIDEBAR_NEIGHBORS,
    )
    return {
        relation: sorted(sample[sample >= 0].tolist(), key=graph.entities.names.__getitem__)
        for relation, sample in zip(displayed_relations.tolist(), samples, strict=True)
    }


def _build_answer_context(
    checkpoint: Checkpoint,
    entity: int,
    directed_relation: int,
    include_known: bool,
    filter_text: str,
    page: int,
) -> dict[str, Any]:
    """Build the template context for one page of `predict` results. Only that page is explained."""
    graph, query = checkpoint.graph, np.array([[entity, directed_relation]])
    matches_filter = (
        match_substring(graph.entities, np.arange(len(graph.entities)), filter_text)
        if filter_text.strip()
        else None
    )
    candidates = (
        None
        if matches_filter is None
        else graph.entities.ids.array.filter(matches_filter).to_pylist()
    )
    is_candidate = np.ones(len(graph.entities), bool) if matches_filter is None else matches_filter
    for excluded_triples in (
        (graph.negative_adjacency,)
        if include_known
        else (graph.negative_adjacency, graph.known_adjacency)
    ):
        is_candidate[excluded_triples.find_answers(query)[1]] = False
    pagination = Pagination.from_page_number(page, ANSWERS_PER_PAGE, int(is_candidate.sum()))
    if not pagination.total:
        return {"answers": [], "paging": pagination, "note": None}
    named_query = {
        get_query_side(directed_relation): graph.entities.ids[entity],
        "relation": graph.relations.ids[to_relation_index(directed_relation)],
    }
    (result,) = predict(
        checkpoint,
        [named_query],
        top_k=pagination.stop,
        include_known=include_known,
        candidates=candidates,
    )
    if "error" in result:
        raise CabKgcError(result["error"])
    answers = pagination.slice_items(result["answers"])
    rows = build_answer_triples(
        query, np.array([[graph.entities.get_index(answer["entity"]) for answer in answers]])
    )[0]
    explained_answers = [
        answer | {"number": int(row[2]), "fact": graph.get_triple_ids(row), "reasons": reasons}
        for answer, row, reasons in zip(
            answers, rows, explain_triples(checkpoint.scorer, rows), strict=True
        )
    ]
    return {"answers": explained_answers, "paging": pagination, "note": result.get("note")}
