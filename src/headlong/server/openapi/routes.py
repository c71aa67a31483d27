"""Each route's request and reply types, and /openapi.json, which describes them."""

import re
from collections.abc import Collection
from typing import NamedTuple

from fastapi import APIRouter, Response

from headlong.inputs.text.offsets import TokenSpan
from headlong.server.body import Json
from headlong.server.openapi import openai, tgi
from headlong.server.openapi.shapes import COMPONENTS, Kinds, either, events, schema
from headlong.server.responses import EventStream, JsonResponse
from headlong.server.service import Service
from headlong.types.outputs import Stats
from headlong.types.version import version

PAGE = "/openapi.json"

_JSON, _EVENTS, _FORM, _TEXT = JsonResponse.media_type, EventStream.media_type, "multipart/form-data", "text/plain"


class _Operation(NamedTuple):
    summary: str
    takes: Kinds  # by media type
    gives: Kinds


_TOKEN_EVENTS = events(tgi.TokenEvent, tgi.TgiError, ends_in_done=False)
_AUDIO = {
    _JSON: openai.Transcript,
    _TEXT: str,
    _EVENTS: events(openai.TranscriptEvent, openai.OpenAiError, ends_in_done=True),
}
_OPERATIONS = {
    "POST /v1/completions": _Operation(
        "Continue prompts",
        {_JSON: openai.CompletionBody},
        {_JSON: openai.Completion, _EVENTS: events(openai.Completion, openai.OpenAiError, ends_in_done=True)},
    ),
    "POST /v1/chat/completions": _Operation(
        "Answer a conversation",
        {_JSON: openai.ChatBody},
        {_JSON: openai.Chat, _EVENTS: events(openai.ChatChunk, openai.OpenAiError, ends_in_done=True)},
    ),
    "POST /v1/audio/transcriptions": _Operation("Transcribe speech", {_FORM: openai.AudioForm}, _AUDIO),
    "POST /v1/audio/translations": _Operation("Translate speech into English", {_FORM: openai.AudioForm}, _AUDIO),
    "GET /v1/models": _Operation("List the model and its adapters", {}, {_JSON: openai.Models}),
    "GET /v1/models/{name}": _Operation("Describe the model or an adapter", {}, {_JSON: openai.Model}),
    "POST /generate": _Operation("Continue a text", {_JSON: tgi.GenerateBody}, {_JSON: tgi.Generation}),
    "POST /generate_stream": _Operation(
        "Continue a text, token by token", {_JSON: tgi.GenerateBody}, {_EVENTS: _TOKEN_EVENTS}
    ),
    "POST /": _Operation(
        "Continue a text as the Hub's pipelines do",
        {_JSON: tgi.PipelineBody},
        {_JSON: list[tgi.Generation], _EVENTS: _TOKEN_EVENTS},
    ),
    "POST /invocations": _Operation(
        "SageMaker's route, for a body of either protocol",
        {_JSON: either(tgi.PipelineBody, openai.ChatBody, openai.CompletionBody)},
        {
            _JSON: either(list[tgi.Generation], openai.Chat, openai.Completion),
            _EVENTS: events(
                tgi.TokenEvent, tgi.TgiError, openai.ChatChunk, openai.Completion, openai.OpenAiError, ends_in_done=True
            ),
        },
    ),
    "POST /vertex": _Operation(
        "Vertex AI's route, for several bodies", {_JSON: tgi.VertexBody}, {_JSON: tgi.Predictions}
    ),
    "POST /tokenize": _Operation("Tokenize a text", {_JSON: tgi.TokenizeBody}, {_JSON: list[TokenSpan]}),
    "POST /chat_tokenize": _Operation(
        "Tokenize a conversation", {_JSON: tgi.ChatTokenizeBody}, {_JSON: tgi.ChatTokens}
    ),
    "GET /info": _Operation("The model and the limits", {}, {_JSON: tgi.Info}),
    "GET /health": _Operation("Whether the engine runs", {}, {}),
    "GET /ping": _Operation("The same as /health", {}, {}),
    "GET /": _Operation("The same as /health", {}, {}),
    "GET /metrics": _Operation("Metrics for Prometheus", {}, {_TEXT: str}),
    "GET /stats": _Operation("The engine's counters and gauges", {}, {_JSON: Stats}),
    f"GET {PAGE}": _Operation("This description", {}, {_JSON: Json}),
}
_FAILURES = {
    400: "The body is broken or cannot be served",
    401: "The API key is missing or wrong",
    403: "The Host or the Origin is not allowed",
    404: "The model is not served here",
    408: "The upload stalled",
    413: "The body is too large",
    422: "A value is refused",
    424: "Generation failed",
    429: "Too many requests are open",
    500: "The server failed",
    503: "The engine has stopped or stalled",
}


def create_router(service: Service, open_pages: Collection[str]) -> APIRouter:
    router = APIRouter()

    @router.get(PAGE)
    def description() -> Response:  # not async, so that it runs in a thread
        return JsonResponse(describe(open_pages, has_key=service.options.api_key is not None))

    return router


def describe(open_pages: Collection[str], *, has_key: bool) -> Json:
    """With a key, only a GET of `open_pages` goes without it."""
    paths: Json = {}
    for route, (summary, takes, gives) in _OPERATIONS.items():
        method, path = route.split()
        locked = has_key and not (method == "GET" and path in open_pages)
        error = _content({_JSON: openai.OpenAiError if path.startswith("/v1/") else tgi.TgiError})
        operation = paths.setdefault(path, {})[method.lower()] = {
            "summary": summary,
            "security": [{"key": []}] if locked else [],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {"200": {"description": "Success", "content": _content(gives)}}
            | {str(code): {"description": _FAILURES[code], "content": error} for code in _failures(route, locked)},
        }
        if takes:
            operation["requestBody"] = {"required": True, "content": _content(takes)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headlong", "version": version()},
        "paths": paths,
        "components": {"schemas": COMPONENTS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _content(kinds: Kinds) -> Json:
    return {media_type: {"schema": schema(kind)} for media_type, kind in kinds.items()}


def _failures(route: str, locked: bool) -> list[int]:
    is_post, is_openai = route.startswith("POST"), " /v1/" in route
    possible = {
        400: is_post,
        401: locked,
        403: True,
        404: is_openai and (is_post or "{" in route),
        408: is_post,
        413: is_post,
        422: is_post and not is_openai,
        424: is_post and not is_openai,
        429: is_post,
        500: True,
        503: is_post or not _OPERATIONS[route].gives,
    }
    return [status for status in possible if possible[status]]
