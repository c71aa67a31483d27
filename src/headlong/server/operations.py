"""The routes for operators: health checks, Prometheus metrics and stats."""

import dataclasses
from collections.abc import Callable

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from headlong.server.responses import JsonResponse
from headlong.server.service import Service
from headlong.server.state import ServerState
from headlong.types.errors import EngineError
from headlong.types.version import version

PROBES = ("/health", "/ping", "/")


def create_router(state: ServerState, check_health: Callable[[float], None]) -> APIRouter:
    router = APIRouter()

    async def health() -> Response:
        try:
            check_health(state.options.stall_seconds)
        except EngineError as error:
            return JsonResponse({"error": "unhealthy", "error_type": "healthcheck", "reason": str(error)}, 503)
        return Response()

    for path in PROBES:
        router.add_api_route(path, health, methods=["GET", "HEAD"])

    @router.get("/metrics")
    def metrics() -> Response:  # not async, so that it runs in a thread
        return Response(generate_latest(state.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/version")
    async def report_version() -> Response:
        return JsonResponse({"version": version()})

    return router


def create_stats_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/stats")
    async def stats() -> Response:
        return JsonResponse(dataclasses.asdict(service.llm.stats()))

    return router
