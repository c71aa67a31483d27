"""/docs: Swagger UI on /openapi.json. Its files come from this server, and it may contact no other."""

from collections.abc import Callable
from importlib.resources import files

import fastapi_offline
from fastapi import APIRouter, Response

# Addresses are relative, so that the page also works under a proxy's prefix.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>Headlong's routes</title>
<link rel="icon" href="playground/icon.svg">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="routes"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#routes", validatorUrl: null, defaultModelsExpandDepth: 0});'
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"}


def _bundled(name: str) -> Callable[[], bytes]:
    return lambda: (files(fastapi_offline) / "static" / name).read_bytes()


_FILES: dict[str, tuple[str, Callable[[], bytes]]] = {
    "/docs": ("text/html", _PAGE.encode),
    "/docs/start.js": ("text/javascript", _START.encode),
    "/docs/swagger-ui.css": ("text/css", _bundled("swagger-ui.css")),
    "/docs/swagger-ui-bundle.js": ("text/javascript", _bundled("swagger-ui-bundle.js")),
}
PAGES = tuple(_FILES)


def create_router() -> APIRouter:
    router = APIRouter()
    for path, file in _FILES.items():
        router.add_api_route(path, _route(*file), methods=["GET", "HEAD"])
    return router


def _route(media_type: str, read: Callable[[], bytes]) -> Callable[[], Response]:
    def send_file() -> Response:  # not async, so that it runs in a thread
        return Response(read(), headers=_HEADERS, media_type=media_type)

    return send_file
