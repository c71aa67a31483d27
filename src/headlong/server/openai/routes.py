"""The routes under /v1."""

import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from headlong.api.async_llm import AsyncLLM
from headlong.server.body import Fields
from headlong.server.errors import UnknownModelError
from headlong.server.openai.chat import start_chat
from headlong.server.openai.completions import start_completion
from headlong.server.openai.reply import Reply
from headlong.server.responses import JsonResponse


def create_router(llm: AsyncLLM, model_name: str) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "headlong"}

    def check_model(name: str) -> None:
        if name != model_name:
            raise UnknownModelError(f"the model {name!r} is not served here; {model_name!r} is")

    async def generate(request: Request, start: Callable[[AsyncLLM, str, Fields], Awaitable[Reply]]) -> Response:
        fields = Fields.parse(await request.body())
        check_model(fields.take("model", str, model_name))
        reply = await start(llm, model_name, fields)
        return await reply.respond()

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, start_completion)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, start_chat)

    @router.get("/models")
    async def list_models() -> Response:
        return JsonResponse({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        check_model(name)
        return JsonResponse(card)

    return router
