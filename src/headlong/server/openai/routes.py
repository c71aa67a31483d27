"""The routes under /v1."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from fastapi import APIRouter, Request, Response

from headlong.api.async_llm import AsyncLLM
from headlong.server.body import Fields
from headlong.server.errors import GenerationError, UnknownModelError
from headlong.server.openai.call import ServedModel
from headlong.server.openai.chat import start_chat
from headlong.server.openai.completions import start_completion
from headlong.server.openai.reply import Json, Reply
from headlong.server.responses import JsonResponse
from headlong.types.errors import RequestError

logger = logging.getLogger(__name__)

_Start: TypeAlias = Callable[[AsyncLLM, ServedModel, Fields], Awaitable[Reply]]


def create_router(llm: AsyncLLM, model_name: str) -> APIRouter:
    router = APIRouter(prefix="/v1")
    created = int(time.time())

    def find_model(name: str) -> ServedModel:
        if name == model_name:
            return ServedModel(name, lora=None)
        if name in llm.list_loras():
            return ServedModel(name, lora=name)
        raise UnknownModelError(f"the model {name!r} is not served here; {model_name!r} is, and /v1/models lists all")

    def card(name: str) -> Json:
        parent = model_name if find_model(name).lora else None
        return {"id": name, "object": "model", "created": created, "owned_by": "headlong", "parent": parent}

    async def generate(request: Request, start: _Start) -> Response:
        fields = Fields.parse(await request.body())
        model = find_model(fields.take("model", str, model_name))
        try:
            reply = await start(llm, model, fields)
        except RequestError as error:
            if error.field != f"lora_modules[{model.lora!r}]":
                raise
            # Not the caller's fault, and the details name the server's files.
            logger.error("The adapter %s cannot be loaded: %s", model.name, error)
            raise GenerationError(f"the adapter {model.name!r} cannot be loaded; the server's log says why") from None
        return await reply.respond()

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, start_completion)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, start_chat)

    @router.get("/models")
    async def list_models() -> Response:
        return JsonResponse({"object": "list", "data": [card(name) for name in (model_name, *llm.list_loras())]})

    @router.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return JsonResponse(card(name))

    return router
