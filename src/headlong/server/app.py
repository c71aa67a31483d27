"""Puts the routes behind the guards."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from headlong.api.async_llm import AsyncLLM
from headlong.server.guards import CancelOnDisconnect, LimitBody, RequireKey
from headlong.server.openai.errors import error_response
from headlong.server.openai.routes import create_router
from headlong.server.responses import JsonResponse
from headlong.types.errors import HeadlongError

MAX_BODY_BYTES = 8 * 2**20  # about a million tokens, as text or as ids


def create_app(llm: AsyncLLM, *, model_name: str, api_key: str | None) -> FastAPI:
    guards = [Middleware(LimitBody, MAX_BODY_BYTES, error_response), Middleware(CancelOnDisconnect)]
    if api_key is not None:
        guards.insert(0, Middleware(RequireKey, api_key, {"/health"}, error_response))
    app = FastAPI(openapi_url=None, middleware=guards)
    app.include_router(create_router(llm, model_name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        llm.check_health()
        return JsonResponse({"status": "ok"})

    # Only what reaches the last of these is a bug, and is logged.
    @app.exception_handler(HeadlongError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def explain(request: Request, error: Exception) -> Response:
        return error_response(error)

    return app
