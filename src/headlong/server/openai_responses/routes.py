"""The routes under /v1/responses."""

from collections.abc import Callable

from fastapi import APIRouter, HTTPException, Request, Response

from headlong.api.threads import run_by_size
from headlong.server.openai_responses import shapes
from headlong.server.openai_responses.body import ResponsesBody
from headlong.server.openai_responses.reply import ResponseReply
from headlong.server.openai_responses.store import ResponseStore, StoredResponse
from headlong.server.openai_responses.turn import NOT_STORED, Turn, find_previous
from headlong.server.responses import JsonResponse
from headlong.server.schemas import EVENTS, JSON, Operation, events
from headlong.server.service import Service
from headlong.server.tracing import current_trace
from headlong.types.errors import RequestError

OPERATIONS = {
    "POST /v1/responses": Operation(
        "Answer a list of items",
        {JSON: ResponsesBody},
        {JSON: shapes.ModelResponse, EVENTS: events(shapes.ResponseEvent, ends_in_done=False)},
    ),
    "POST /v1/responses/input_tokens": Operation(
        "Count the tokens of its prompt", {JSON: ResponsesBody}, {JSON: shapes.InputTokens}
    ),
    "GET /v1/responses/{id}": Operation("A stored response", {}, {JSON: shapes.ModelResponse}),
    "DELETE /v1/responses/{id}": Operation("Forget a stored response", {}, {JSON: shapes.DeletedResponse}),
}


def create_router(service: Service) -> APIRouter:
    router, store = APIRouter(prefix="/v1/responses"), service.state.responses

    async def prepare(body: ResponsesBody, then: Callable[[Turn], int]) -> tuple[Turn, int]:
        previous = find_previous(body, store)

        def work() -> tuple[Turn, int]:
            return (turn := Turn(service, body, store, previous)), then(turn)

        return await run_by_size(current_trace().body_size + (previous.size if previous else 0), work)

    @router.post("")
    async def create_response(request: Request) -> Response:
        turn, _ = await prepare(await service.read(request, ResponsesBody.read), Turn.set_prompt)
        return await ResponseReply(turn).respond(await turn.call.start())

    @router.post("/input_tokens")
    async def count_input_tokens(request: Request) -> Response:
        _, count = await prepare(await service.read(request, ResponsesBody.read, generates=False), Turn.count_tokens)
        return JsonResponse({"object": "response.input_tokens", "input_tokens": count})

    return router


def create_store_router(store: ResponseStore) -> APIRouter:
    """The routes that need no model."""
    router = APIRouter(prefix="/v1/responses")

    def find(id: str) -> StoredResponse:
        if (stored := store.get(current_trace().key_id, id)) is None:
            raise HTTPException(404, f"the response {NOT_STORED}")
        return stored

    @router.get("/{id}")
    async def retrieve_response(id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise RequestError("stream", "is not supported for a stored response; leave it out")
        return Response(find(id).response, media_type=JSON)

    @router.delete("/{id}")
    async def delete_response(id: str) -> Response:
        find(id)
        store.delete(current_trace().key_id, id)
        return JsonResponse({"id": id, "object": "response.deleted", "deleted": True})

    return router
