"""Builds the FastAPI app: the routes, behind the middleware. It serves only HTTP, with no WebSocket or lifespan."""

import logging
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import Gauge
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from headlong.inputs.text.fitting import context_length
from headlong.inputs.text.sources import require_generation
from headlong.server import dispatch, docs, openapi, operations, playground, tokenizing
from headlong.server.anthropic import reply as anthropic_reply
from headlong.server.anthropic import routes as anthropic_routes
from headlong.server.body import Json
from headlong.server.errors import SlowSenderError
from headlong.server.guards import DropSlowReaders, Explain, ReadBody, RenamePaths, StripPrefix
from headlong.server.keys import RequireKey
from headlong.server.llama_cpp import routes as llama_cpp_routes
from headlong.server.openai import models
from headlong.server.openai import reply as openai_reply
from headlong.server.openai import routes as openai_routes
from headlong.server.openai_responses import routes as responses_routes
from headlong.server.pool import ModelPool
from headlong.server.pooling import routes as pooling_routes
from headlong.server.responses import JsonResponse
from headlong.server.service import Service
from headlong.server.sites import RefuseForeignSites, allowed_origins
from headlong.server.state import ServerState
from headlong.server.tgi import reply as tgi_reply
from headlong.server.tgi import routes as tgi_routes
from headlong.server.tgi.metrics import TgiMetrics
from headlong.server.tracing import Tracing, current_trace
from headlong.server.uploads import Uploads
from headlong.server.vllm_metrics import VllmMetrics
from headlong.types.errors import HeadlongError

logger = logging.getLogger(__name__)

# Probes and scrapers seldom carry a key, and these say nothing of any request.
_OPEN_PAGES = (
    *operations.PROBES,
    "/metrics",
    "/version",
    openapi.PAGE,
    *docs.PAGES,
    *tgi_routes.PAGES,
    *playground.PAGES,
)
_CHAT_ROUTES = (
    *("/v1/chat/completions", "/v1/responses", "/v1/responses/input_tokens"),
    *(anthropic_routes.PREFIX, f"{anthropic_routes.PREFIX}/count_tokens", tokenizing.SHARED_PATH),
)
_PROTOCOLS = (
    (f"{anthropic_routes.PREFIX}/", anthropic_reply),
    *(
        (f"{path}/", openai_reply)
        for path in ("/v1", *pooling_routes.PATHS, *tokenizing.PATHS, *llama_cpp_routes.PATHS)
    ),
    ("", tgi_reply),
)


def create_app(service: Service, *, is_loopback: bool = False) -> FastAPI:
    """For one model. `is_loopback` says that only this machine can connect."""

    def list_cards() -> list[Json]:
        return models.describe_model(
            service.names, service.llm.list_loras(), service.root, context_length(service.llm.info)
        )

    uploads = _uploads(service.state, takes_audio=service.takes_audio, takes_images=service.takes_images)
    app = _create_guarded(service.state, uploads, is_loopback=is_loopback)
    app.include_router(create_model_routes(service))
    app.include_router(_create_server_routes(service.state, service.llm.check_health, list_cards))
    return app


def create_pool_app(pool: ModelPool, *, is_loopback: bool = False) -> FastAPI:
    """For several models. A route that is not the server's own goes on to one of theirs."""
    audio, images = any(each.is_speech for each in pool.models), any(each.is_multimodal for each in pool.models)
    app = _create_guarded(
        pool.state, _uploads(pool.state, takes_audio=audio, takes_images=images), is_loopback=is_loopback
    )
    app.include_router(_create_server_routes(pool.state, pool.check_health, lambda: dispatch.list_cards(pool)))
    app.include_router(dispatch.create_router(pool, openapi.OPERATIONS))
    pool.state.registry.register(dispatch.PoolMetrics(pool))
    return app


def create_model_routes(service: Service) -> APIRouter:
    for metrics in (TgiMetrics(service), VllmMetrics(service)):
        service.observers.append(metrics.observe)
        service.llm.watch_steps(metrics.observe_step)

    async def admit_posts(request: Request) -> None:
        if request.method == "POST":
            service.admit()

    async def require_generating() -> None:
        require_generation(service.llm.info.model, service.model_name)

    router = APIRouter()
    router.include_router(pooling_routes.create_router(service), dependencies=[Depends(admit_posts)])
    for routes in (openai_routes, responses_routes, anthropic_routes, llama_cpp_routes):
        router.include_router(
            routes.create_router(service), dependencies=[Depends(admit_posts), Depends(require_generating)]
        )
    router.include_router(tgi_routes.create_router(service))
    router.include_router(tokenizing.create_router(service))
    router.include_router(operations.create_stats_router(service))
    return router


def _create_server_routes(
    state: ServerState, check_health: Callable[[float], None], list_cards: Callable[[], list[Json]]
) -> APIRouter:
    router = APIRouter()
    router.include_router(operations.create_router(state, check_health))
    router.include_router(models.create_router(list_cards))
    router.include_router(responses_routes.create_store_router(state.responses))
    router.include_router(openapi.create_router(state.options, _OPEN_PAGES))
    router.include_router(docs.create_router())
    router.include_router(playground.create_router())
    return router


def _create_guarded(state: ServerState, uploads: Uploads, *, is_loopback: bool) -> FastAPI:
    options = state.options
    # Outermost first.
    guards = [Middleware(RenamePaths, llama_cpp_routes.ALIASES), Middleware(Tracing, state.observers)]
    if prefix := (options.root_path or "").strip("/"):
        guards.insert(0, Middleware(StripPrefix, f"/{prefix}"))
    if origins := allowed_origins(options):
        allowed: dict[str, Any] = {
            "allow_headers": ["*"],
            "expose_headers": ["*"],
            "allow_credentials": options.allow_credentials,
        }
        guards.append(Middleware(CORSMiddleware, origins, allow_methods=["GET", "POST", "DELETE"], **allowed))
    guards.append(Middleware(Explain, _explain))
    guards.append(Middleware(RefuseForeignSites, options, is_loopback=is_loopback))
    if options.api_key is not None:
        guards.append(Middleware(RequireKey, options.api_key, _OPEN_PAGES))
    guards.append(Middleware(DropSlowReaders, options.slow_reader_seconds))
    guards.append(Middleware(ReadBody, uploads))
    app = FastAPI(openapi_url=None, middleware=guards)  # FastAPI's own schema would lack the bodies

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: Exception) -> Response:
        return _explain(request.url.path, error)

    return app


def _uploads(state: ServerState, *, takes_audio: bool, takes_images: bool) -> Uploads:
    audio_routes = openai_routes.UPLOADS if takes_audio else ()
    limits = dict.fromkeys(audio_routes, state.options.max_audio_bytes)
    if takes_images:
        limits |= dict.fromkeys(_CHAT_ROUTES, max(state.options.max_image_bytes, state.options.max_body_bytes))
    uploads = Uploads(state.options, limits)
    gauge = Gauge("headlong_pending_uploads", "Request bodies that are still arriving.", registry=state.registry)
    gauge.set_function(uploads.__len__)
    return uploads


def _explain(path: str, error: Exception) -> Response:
    """The error response, in the format of the route's protocol."""
    trace = current_trace()
    trace.error = error
    if not isinstance(error, HeadlongError | HTTPException):
        logger.error("A request failed", exc_info=error, extra={"fields": {"request_id": trace.id}})
    status, body = next(reply for prefix, reply in _PROTOCOLS if f"{path}/".startswith(prefix)).describe_error(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else getattr(error, "headers", None)
    response = JsonResponse(body, status, headers)
    if isinstance(error, SlowSenderError):  # the rest of its body may never come
        response.headers["connection"] = "close"
    return response
