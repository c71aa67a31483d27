"""/v1/messages, and its count of tokens."""

from fastapi import APIRouter, Request, Response

from headlong.api.threads import run_by_size
from headlong.server.anthropic import shapes
from headlong.server.anthropic.body import CountTokensBody, MessagesBody
from headlong.server.anthropic.reply import MessageReply
from headlong.server.call import Call
from headlong.server.responses import JsonResponse
from headlong.server.schemas import EVENTS, JSON, Operation, events
from headlong.server.service import Service
from headlong.server.tracing import current_trace

PREFIX = "/v1/messages"
OPERATIONS = {
    f"POST {PREFIX}": Operation(
        "Answer a conversation, as Anthropic's API does",
        {JSON: MessagesBody},
        {JSON: shapes.OutputMessage, EVENTS: events(shapes.MessageEvent, shapes.AnthropicError, ends_in_done=False)},
    ),
    f"POST {PREFIX}/count_tokens": Operation(
        "Count the tokens of its prompt", {JSON: CountTokensBody}, {JSON: shapes.TokenCount}
    ),
}


def create_router(service: Service) -> APIRouter:
    router = APIRouter()

    def prepare(body: MessagesBody) -> Call:
        call = body.to_call(service, None)
        call.names["stop"] = "stop_sequences"
        call.request.params.max_tokens = call.request.params.max_tokens or 1
        call.set_chat(*body.to_chat(call))
        return call

    def count(body: CountTokensBody) -> int:
        call = body.to_call(service, None)
        return call.count_chat(*body.to_chat(call))

    @router.post(PREFIX)
    async def create_message(request: Request) -> Response:
        body = await service.read(request, MessagesBody.read)
        call = await run_by_size(current_trace().body_size, prepare, body)
        return await MessageReply(body, call).respond(await call.start())

    @router.post(f"{PREFIX}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await service.read(request, CountTokensBody.read, generates=False)
        return JsonResponse({"input_tokens": await run_by_size(current_trace().body_size, count, body)})

    return router
