"""The routes under /v1."""

import time

from fastapi import APIRouter, Request, Response

from headlong.inputs.audio.vocabulary import Task
from headlong.inputs.text.fitting import context_length
from headlong.server.body import Json
from headlong.server.openai.chat import start_chat
from headlong.server.openai.completions import start_completion
from headlong.server.responses import JsonResponse
from headlong.server.service import Service
from headlong.types.errors import RequestError

UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")


def create_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    created = int(time.time())
    service.llm.sampling_defaults()  # so that a damaged file stops the start, not each request

    def card(name: str) -> Json:
        parent = service.model_name if service.find_model(name).lora else None
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "headlong",
            "parent": parent,
            "max_model_len": context_length(service.llm.info),
        }

    async def listen(request: Request, task: Task) -> Response:
        if not service.takes_audio:
            raise RequestError("model", f"must be a speech model, such as Whisper, and {service.model_name!r} is not")
        from headlong.server.openai import audio  # needs the audio extra

        return await audio.transcribe(service, request, task)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await (await start_completion(service, await service.read(request))).respond()

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await (await start_chat(service, await service.read(request))).respond()

    @router.post("/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return await listen(request, "transcribe")

    @router.post("/audio/translations")
    async def translate(request: Request) -> Response:
        return await listen(request, "translate")

    @router.get("/models")
    async def list_models() -> Response:
        return JsonResponse(
            {"object": "list", "data": [card(name) for name in (service.model_name, *service.llm.list_loras())]}
        )

    @router.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return JsonResponse(card(name))

    return router
