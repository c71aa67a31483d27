"""ASGI middleware that stands before every protocol's routes."""

import asyncio
import hmac
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headlong.server.errors import ApiKeyError, BodyTooLargeError

Refusal: TypeAlias = Callable[[Exception], ASGIApp]


@dataclass(frozen=True, repr=False)
class RequireKey:
    app: ASGIApp
    key: str
    open_paths: Collection[str]
    refuse: Refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self.open_paths or self._has_key(Headers(scope=scope)):
            await self.app(scope, receive, send)
        else:
            error = ApiKeyError("the API key is missing or wrong; send it as 'Authorization: Bearer KEY'")
            await self.refuse(error)(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, offered = headers.get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(offered.strip(), self.key.strip().encode())


@dataclass(frozen=True)
class LimitBody:
    """Reads the whole body, and hands it on as one message."""

    app: ASGIApp
    max_bytes: int
    refuse: Refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        declared = int(Headers(scope=scope).get("content-length", 0))  # a chunked body declares nothing
        body, more = bytearray(), True
        while more and max(declared, len(body)) <= self.max_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > self.max_bytes:
            error = BodyTooLargeError(f"the body is over the limit of {self.max_bytes} bytes")
            return await self.refuse(error)(scope, receive, send)
        return await self.app(scope, _prepend({"type": "http.request", "body": bytes(body)}, receive), send)


@dataclass(frozen=True)
class CancelOnDisconnect:
    """Cancels a route when its client leaves, whatever it is waiting for. The body must come as one message."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        body = await receive()
        disconnect = asyncio.ensure_future(receive())  # nothing else can follow the body
        route = asyncio.ensure_future(self.app(scope, _prepend(body, lambda: asyncio.shield(disconnect)), send))
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if route.cancel():
                await asyncio.wait([route])
        if not route.cancelled():
            route.result()


def _prepend(first: Message, receive: Receive) -> Receive:
    unread = [first]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
