"""The JSON API routes.

The route functions and the request and response classes define `/openapi.json`, which includes
their names and docstrings.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, ConfigDict, Discriminator, Field, StrictInt, StrictStr, Tag
from typing_extensions import TypedDict

from cabkgc_hf.inference.results import Prediction, ScoredFact
from cabkgc_hf.inference.triple_scoring import MAX_EXHAUSTIVE_RELATION_COUNT
from cabkgc_hf.models.context.queries import parse_query_slots
from cabkgc_hf.server.batching import RequestBatcher
from cabkgc_hf.server.state import ApplicationState
from cabkgc_hf.tasks.predict import predict
from cabkgc_hf.tasks.score import score

MAX_REQUEST_ROWS, MAX_REQUEST_ANSWERS, MAX_EXPLAINED_ANSWERS = 10_000, 20_000, 2000
MAX_TEXT_LENGTH, MAX_SEARCH_RESULTS = 10_000, 1000
MAX_BATCHED_ANSWERS = 200  # a larger request bypasses the batcher, so it does not block small ones

IdOrName = Annotated[StrictStr, Field(max_length=MAX_TEXT_LENGTH)] | StrictInt


class _StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Slots(BaseModel):
    """Ids or names. An open slot is left out, null or "?"."""

    head: IdOrName | None = None
    relation: IdOrName | None = None
    tail: IdOrName | None = None


RequestRow = Annotated[
    Annotated[Slots, Tag("Object")]
    | Annotated[list[IdOrName | None], Field(min_length=2, max_length=3), Tag("List")],
    Discriminator(
        lambda row: {dict: "Object", Slots: "Object", list: "List"}.get(type(row)),
        custom_error_type="row",
        custom_error_message="Each row should be a list or an object, in a list of rows",
    ),
]


class PredictRequest(_StrictRequest):
    queries: list[RequestRow]
    top_k: StrictInt = Field(10, ge=1)
    include_known: bool = False
    explain: bool = False
    one_end: bool = False
    candidates: list[IdOrName] | None = None  # not a string, which `predict` would read as a path
    types: list[IdOrName] | StrictStr | None = None
    match_types: bool = False


class ScoreRequest(_StrictRequest):
    triples: list[RequestRow]
    explain: bool = False
    one_end: bool = False


class Match(TypedDict):
    entity: str
    name: str
    facts: int


class Health(TypedDict):
    status: str
    model: str
    entities: int
    relations: int


class Refusal(TypedDict):
    error: str


def create_json_response(value: Any, status: int = 200) -> Response:
    """Serialize `value` as a JSON response. NaN and infinity raise `ValueError`."""
    return Response(json.dumps(value, allow_nan=False), status, media_type="application/json")


def create_api_router(app_state: ApplicationState) -> APIRouter:
    """Create the router for the `/api` endpoints."""
    router = APIRouter(prefix="/api")
    batcher = RequestBatcher()
    unbatched_limiter = CapacityLimiter(1)

    def describe_responses(response_model: Any) -> dict[int | str, dict[str, Any]]:
        return {
            200: {"model": response_model},
            "4XX": {"model": Refusal, "description": "The cause"},
        }

    async def run_command(
        command: Callable[..., Any], rows: list[Any], options: dict[str, Any], answer_count: int
    ) -> Response:
        max_answers = MAX_EXPLAINED_ANSWERS if options["explain"] else MAX_REQUEST_ANSWERS
        if len(rows) > MAX_REQUEST_ROWS or answer_count > max_answers:
            raise HTTPException(
                413,
                f"This asks for {answer_count:,} answers to {len(rows):,} rows. The limits are "
                f"{max_answers:,} and {MAX_REQUEST_ROWS:,}. Send fewer at a time.",
            )

        def process_rows(batch: list[Any]) -> list[Any]:
            return list(command(app_state.get_checkpoint(), batch, **options))

        is_restricted = options.get("match_types") or any(
            options.get(name) is not None for name in ("candidates", "types")
        )
        if answer_count > MAX_BATCHED_ANSWERS or is_restricted:
            results = await to_thread.run_sync(process_rows, rows, limiter=unbatched_limiter)
        else:
            results = await batcher((command, *options.values()), process_rows, rows)
        if results and all("error" in result for result in results):
            raise HTTPException(422, results[0]["error"])
        return create_json_response(results)

    @router.post(
        "/predict",
        responses=describe_responses(list[Prediction]),
        summary="Rank the answers of queries",
    )
    async def predict_queries(request: PredictRequest) -> Response:
        """A result for each query, in order. A bad one has `error`. All bad is a bad request."""
        options = request.model_dump()
        queries = options.pop("queries")
        entity_answer_count = min(request.top_k, len(app_state.base_checkpoint.graph.entities))
        relation_answer_count = max(
            entity_answer_count,
            min(len(app_state.base_checkpoint.graph.relations), MAX_EXHAUSTIVE_RELATION_COUNT),
        )
        answer_count = sum(
            entity_answer_count if parse_query_slots(query)["relation"] else relation_answer_count
            for query in queries
        )
        return await run_command(predict, queries, options, answer_count)

    @router.post(
        "/score",
        responses=describe_responses(list[ScoredFact]),
        summary="Give the probability of triples",
    )
    async def score_triples(request: ScoreRequest) -> Response:
        """A result for each triple, in order. Bad ones are treated as bad queries are."""
        options = request.model_dump()
        triples = options.pop("triples")
        return await run_command(score, triples, options, len(triples))

    @router.get(
        "/search", responses=describe_responses(list[Match]), summary="Find entities by name or id"
    )
    def search(
        q: Annotated[str, Query(max_length=MAX_TEXT_LENGTH)],
        limit: Annotated[int, Query(ge=1, le=MAX_SEARCH_RESULTS)] = 10,
    ) -> Response:
        entities = app_state.base_checkpoint.graph.entities
        return create_json_response(
            [
                Match(
                    entity=entities.ids[entity_index],
                    name=entities.names[entity_index],
                    facts=int(app_state.entity_degrees[entity_index]),
                )
                for entity_index in app_state.search_entities(q)[:limit].tolist()
            ]
        )

    @router.get("/health", responses=describe_responses(Health), summary="Say which model answers")
    async def health() -> Response:
        graph = app_state.base_checkpoint.graph
        sizes = {"entities": len(graph.entities), "relations": len(graph.relations)}
        return create_json_response(
            {"status": "ok", "model": app_state.base_checkpoint.display_name} | sizes
        )

    return router
