"""/openapi.json. A schema gives types; rules between fields, and ranges that vary, show only in refusals."""

import re
from collections.abc import Collection, Iterator

from fastapi import APIRouter, Response

from headlong.server import tokenizing
from headlong.server.anthropic import routes as anthropic
from headlong.server.anthropic.shapes import AnthropicError
from headlong.server.body import Body, Json
from headlong.server.llama_cpp import routes as llama_cpp
from headlong.server.openai import routes as openai
from headlong.server.openai.shapes import OpenAiError
from headlong.server.openai_responses import routes as responses
from headlong.server.options import ServerOptions
from headlong.server.pooling import routes as pooling
from headlong.server.responses import JsonResponse
from headlong.server.schemas import COMPONENTS, JSON, Kinds, Operation, either, schema, shape
from headlong.server.tgi import routes as tgi
from headlong.server.tgi.shapes import TgiError
from headlong.server.variants import Variant
from headlong.types.outputs import Stats
from headlong.types.version import version

PAGE = "/openapi.json"

OPERATIONS = {
    **openai.OPERATIONS,
    **responses.OPERATIONS,
    **anthropic.OPERATIONS,
    **pooling.OPERATIONS,
    **tgi.OPERATIONS,
    **llama_cpp.OPERATIONS,
    **tokenizing.OPERATIONS,
    "GET /health": Operation("Whether the engine runs", {}, {}),
    "GET /ping": Operation("The same as /health", {}, {}),
    "GET /": Operation("The same as /health", {}, {}),
    "GET /metrics": Operation("Metrics for Prometheus", {}, {"text/plain": str}),
    "GET /stats": Operation("The engine's counters and gauges", {}, {JSON: Stats}),
    "GET /version": Operation("Headlong's version", {}, {JSON: shape("Version", {"version": str})}),
    f"GET {PAGE}": Operation("This description", {}, {JSON: Json}),
}
_ERRORS = (
    (anthropic.PREFIX, AnthropicError),
    (("/v1/", *pooling.PATHS, *tokenizing.PATHS, *llama_cpp.PATHS), OpenAiError),
    (tokenizing.SHARED_PATH, either(OpenAiError, TgiError)),
    ("", TgiError),
)


def create_router(options: ServerOptions, open_pages: Collection[str]) -> APIRouter:
    router = APIRouter()

    @router.get(PAGE)
    def description() -> Response:  # not async, so that it runs in a thread
        return JsonResponse(describe(open_pages, has_key=options.api_key is not None))

    return router


def describe(open_pages: Collection[str], *, has_key: bool) -> Json:
    """With a key, only a GET of `open_pages` goes without it."""
    paths: Json = {}
    for route, (summary, takes, gives) in OPERATIONS.items():
        method, path = route.split()
        locked = has_key and not (method == "GET" and path in open_pages)
        error = _content({JSON: _error_of(path)})
        operation = paths.setdefault(path, {})[method.lower()] = {
            "summary": summary,
            "security": [{"key": []}] if locked else [],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {"200": {"description": "Success", "content": _content(gives)}}
            | {str(status): {"description": text, "content": error} for status, text in _failures(route, locked)},
        }
        if takes:
            operation["requestBody"] = {"required": True, "content": _content(takes)}
    schemas = COMPONENTS | dict(_body_schemas(Body)) | dict(_default_variant_schemas())
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headlong", "version": version()},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _body_schemas(base: type[Body]) -> Iterator[tuple[str, Json]]:
    """Adds to each struct's schema what `Body.read` also takes: other names for its fields, and nulls."""
    for body in base.__subclasses__():
        yield from _body_schemas(body)
        if (found := COMPONENTS.get(body.__name__)) and not body.is_form:
            fields = {
                name: own if name in found["required"] else _or_null(own) for name, own in found["properties"].items()
            }
            aliases = {alias: fields[name] | {"description": f"Same as {name}"} for alias, name in body.aliases.items()}
            yield body.__name__, found | {"properties": fields | aliases}


def _default_variant_schemas() -> Iterator[tuple[str, Json]]:
    """These may come without their `type`."""
    for kind in Variant.__subclasses__():
        if kind.is_default:
            found = COMPONENTS[kind.__name__]
            yield kind.__name__, found | {"required": [name for name in found["required"] if name != "type"]}


def _or_null(field: Json) -> Json:
    if field.get("default", False) is None:
        return field
    notes = {key: field[key] for key in ("description", "default") if key in field}
    return notes | {"anyOf": [{key: field[key] for key in field if key not in notes}, {"type": "null"}]}


def _content(kinds: Kinds) -> Json:
    return {media_type: {"schema": schema(kind)} for media_type, kind in kinds.items()}


def _error_of(path: str) -> object:
    return next(kind for prefix, kind in _ERRORS if path.startswith(prefix))


def _failures(route: str, locked: bool) -> list[tuple[int, str]]:
    """The statuses with which a route can fail, and what they mean."""
    is_post, error = route.startswith("POST"), _error_of(route.split()[1])
    is_tgi = error not in (OpenAiError, AnthropicError)
    failures = [
        (400, "The body is broken or cannot be served", is_post),
        (401, "The API key is missing or wrong", locked),
        (403, "The Host or the Origin is not allowed", True),
        (404, "The model or the response is not here", error is not TgiError and (is_post or "{" in route)),
        (408, "The upload stalled", is_post),
        (413, "The body is too large", is_post),
        (422, "A value is refused", is_post and is_tgi),
        (424, "Generation failed", is_post and is_tgi),
        (429, "Too many requests are open", is_post),
        (500, "The server failed", True),
        (503, "The engine has stopped or stalled", is_post or not OPERATIONS[route].gives),
    ]
    return [(status, text) for status, text, is_possible in failures if is_possible]
