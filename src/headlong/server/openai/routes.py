"""The routes under /v1."""

from fastapi import APIRouter, Request, Response

from headlong.server.openai import shapes
from headlong.server.openai.audio_form import AudioForm
from headlong.server.openai.chat import ChatBody, chat
from headlong.server.openai.completions import CompletionBody, complete
from headlong.server.schemas import EVENTS, JSON, Kinds, Operation, events
from headlong.server.service import Service
from headlong.types.errors import RequestError

UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")


def _or_events(whole: object, event: object) -> Kinds:
    return {JSON: whole, EVENTS: events(event, shapes.OpenAiError, ends_in_done=True)}


_FORM = {"multipart/form-data": AudioForm}
_TRANSCRIPT = {**_or_events(shapes.Transcript, shapes.TranscriptEvent), "text/plain": str}
OPERATIONS = {
    "POST /v1/completions": Operation(
        "Continue prompts", {JSON: CompletionBody}, _or_events(shapes.Completion, shapes.Completion)
    ),
    "POST /v1/chat/completions": Operation(
        "Answer a conversation", {JSON: ChatBody}, _or_events(shapes.Chat, shapes.ChatChunk)
    ),
    "POST /v1/audio/transcriptions": Operation("Transcribe speech", _FORM, _TRANSCRIPT),
    "POST /v1/audio/translations": Operation("Translate speech into English", _FORM, _TRANSCRIPT),
    "GET /v1/models": Operation("List the models and their adapters", {}, {JSON: shapes.Models}),
    "GET /v1/models/{name}": Operation("Describe a model or an adapter", {}, {JSON: shapes.Model}),
}


def create_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    service.llm.sampling_defaults()  # so that a damaged file stops the start, not each request

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await complete(service, await service.read(request, CompletionBody.read))

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await chat(service, await service.read(request, ChatBody.read))

    @router.post("/audio/transcriptions")
    @router.post("/audio/translations")
    async def listen(request: Request) -> Response:
        if not service.takes_audio:
            raise RequestError("model", f"must be a speech model, such as Whisper, and {service.model_name!r} is not")
        from headlong.server.openai import audio  # needs the audio extra

        translates = request.scope["path"].endswith("/translations")
        return await audio.transcribe(service, request, "translate" if translates else "transcribe")

    return router
