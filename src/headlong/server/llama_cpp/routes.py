"""/completion and /infill. Their errors have OpenAI's shape, as llama.cpp's nearly do."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from headlong.api.threads import run_by_size
from headlong.inputs.text.sources import require_text_input
from headlong.server.llama_cpp.body import InfillBody, NativeBody, NativeCompletionBody
from headlong.server.llama_cpp.reply import NativeReply
from headlong.server.openai.shapes import OpenAiError
from headlong.server.schemas import EVENTS, JSON, Operation, either, events, shape
from headlong.server.service import Service
from headlong.server.tracing import current_trace

PATHS = ("/completion", "/infill")
# llama.cpp has these paths too, so its clients' base URL often lacks /v1.
ALIASES = {"/completions": "/completion", "/v1/health": "/health"} | {
    path: f"/v1{path}"
    for path in ("/models", "/chat/completions", "/responses", "/responses/input_tokens", "/audio/transcriptions")
}

_Result: Any = shape(
    "NativeResult",
    {},  # `response_fields` may leave out any
    dict.fromkeys(("index", "tokens_predicted", "tokens_evaluated", "tokens_cached"), int)
    | dict.fromkeys(("content", "model", "stopping_word"), str)
    | {"tokens": list[int], "stop": bool, "truncated": bool, "timings": dict[str, float]}
    | {"stop_type": Literal["eos", "word", "limit"]},
)
_GIVES = {JSON: either(_Result, list[_Result]), EVENTS: events(_Result, OpenAiError, ends_in_done=False)}
OPERATIONS = {
    "POST /completion": Operation("Continue a prompt, as llama.cpp does", {JSON: NativeCompletionBody}, _GIVES),
    "POST /infill": Operation("Fill in the text between a prefix and a suffix", {JSON: InfillBody}, _GIVES),
}


def create_router(service: Service) -> APIRouter:
    router = APIRouter()

    async def answer(body: NativeBody) -> Response:
        require_text_input(service.llm.info.model)
        call, truncated = await run_by_size(current_trace().body_size, body.prepare, service)
        return await NativeReply(body, call, await call.start(), truncated=truncated).respond()

    @router.post("/completion")
    async def completion(request: Request) -> Response:
        return await answer(await service.read(request, NativeCompletionBody.read))

    @router.post("/infill")
    async def infill(request: Request) -> Response:
        return await answer(await service.read(request, InfillBody.read))

    return router
