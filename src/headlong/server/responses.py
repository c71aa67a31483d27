"""JSON, whole or as server-sent events."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


class EventStream(StreamingResponse):
    """Calls `release` however it ends. A generator's own `finally` would not run if it had never been started."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes, None], release: Callable[[], Awaitable[None]]) -> None:
        # The second header keeps nginx from holding events back.
        super().__init__(events, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._events = events
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._events):
                await self.stream_response(send)  # `CancelOnDisconnect` watches the client
        finally:
            await self._release()


def event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
