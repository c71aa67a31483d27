"""Builds the FastAPI app: the routes, behind the middleware. It serves only HTTP, with no WebSocket or lifespan."""

import logging

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import Gauge
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from headlong.server import openapi, operations, playground
from headlong.server.anthropic import reply as anthropic_reply
from headlong.server.anthropic import routes as anthropic_routes
from headlong.server.errors import SlowSenderError
from headlong.server.guards import DropSlowReaders, Explain, ReadBody
from headlong.server.keys import RequireKey
from headlong.server.openai import reply as openai_reply
from headlong.server.openai import routes as openai_routes
from headlong.server.openai_responses import routes as responses_routes
from headlong.server.responses import JsonResponse
from headlong.server.service import Service
from headlong.server.sites import RefuseForeignSites, allowed_origins
from headlong.server.tgi import reply as tgi_reply
from headlong.server.tgi import routes as tgi_routes
from headlong.server.tgi.metrics import TgiMetrics
from headlong.server.tracing import Tracing, current_trace
from headlong.server.uploads import Uploads
from headlong.types.errors import HeadlongError

logger = logging.getLogger(__name__)

# Probes and scrapers seldom carry a key, and these say nothing of any request.
_OPEN_PAGES = (*operations.PROBES, "/metrics", openapi.PAGE, *tgi_routes.PAGES, *playground.PAGES)
_PROTOCOLS = ((f"{anthropic_routes.PREFIX}/", anthropic_reply), ("/v1/", openai_reply), ("", tgi_reply))


def create_app(service: Service, *, is_loopback: bool = False) -> FastAPI:
    """`is_loopback` says that only this machine can connect."""
    options = service.options
    tgi_metrics = TgiMetrics(service)
    service.observers.append(tgi_metrics.observe)
    service.llm.watch_steps(tgi_metrics.observe_step)

    async def admit_posts(request: Request) -> None:
        if request.method == "POST":
            service.admit()

    guards = [Middleware(Tracing, service.observers)]  # outermost first
    if origins := allowed_origins(options):
        anything, methods = ["*"], ["GET", "POST", "DELETE"]
        guards.append(
            Middleware(CORSMiddleware, origins, allow_methods=methods, allow_headers=anything, expose_headers=anything)
        )
    guards.append(Middleware(Explain, _explain))
    guards.append(Middleware(RefuseForeignSites, options, is_loopback=is_loopback))
    if options.api_key is not None:
        guards.append(Middleware(RequireKey, options.api_key, _OPEN_PAGES))
    guards.append(Middleware(DropSlowReaders, options.slow_reader_seconds))
    guards.append(Middleware(ReadBody, _uploads(service)))
    app = FastAPI(openapi_url=None, middleware=guards)  # FastAPI's own schema would lack the bodies
    app.include_router(operations.create_router(service))
    for routes in (openai_routes, responses_routes, anthropic_routes):
        app.include_router(routes.create_router(service), dependencies=[Depends(admit_posts)])
    app.include_router(tgi_routes.create_router(service))
    app.include_router(openapi.create_router(service, _OPEN_PAGES))
    app.include_router(playground.create_router())

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: Exception) -> Response:
        return _explain(request.url.path, error)

    return app


def _uploads(service: Service) -> Uploads:
    audio_routes = openai_routes.UPLOADS if service.takes_audio else ()
    uploads = Uploads(service.options, dict.fromkeys(audio_routes, service.options.max_audio_bytes))
    gauge = Gauge("headlong_pending_uploads", "Request bodies that are still arriving.", registry=service.registry)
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
