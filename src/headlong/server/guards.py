"""ASGI middleware that runs before every protocol's routes."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headlong.server.errors import SlowReaderError
from headlong.server.tracing import current_trace
from headlong.server.uploads import Uploads


@dataclass(frozen=True)
class StripPrefix:
    """Lets the routes answer under a prefix too, whether or not a proxy has removed it."""

    app: ASGIApp
    prefix: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if f"{scope['path']}/".startswith(f"{self.prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(self.prefix) or "/"}
        await self.app(scope, receive, send)


@dataclass(frozen=True)
class RenamePaths:
    """Lets a route answer at another path. The guards, the log and the metrics see only its own."""

    app: ASGIApp
    aliases: Mapping[str, str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if path := self.aliases.get(scope["path"]):
            scope = {**scope, "path": path}
        await self.app(scope, receive, send)


@dataclass(frozen=True)
class Explain:
    """Turns an error into a response, unless one has begun. `explain` takes the path and the error."""

    app: ASGIApp
    explain: Callable[[str, Exception], ASGIApp]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except Exception as error:
            response = self.explain(scope["path"], error)
            _drop_tracebacks(error)
            if current_trace().status is None:
                await response(scope, receive, send)


@dataclass(frozen=True)
class DropSlowReaders:
    """Ends a reply that has been stuck in one write for too long. It has one timer, since writes are many."""

    app: ASGIApp
    seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, writing_since = asyncio.get_running_loop(), None

        async def send_timed(message: Message) -> None:
            nonlocal writing_since
            writing_since = time.monotonic()
            await send(message)
            writing_since = None

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            waited = 0 if writing_since is None else time.monotonic() - writing_since
            if waited >= self.seconds:
                deadline.reschedule(loop.time())
            else:
                timer = loop.call_later(self.seconds - waited, check)

        timer = loop.call_later(self.seconds, check)
        try:
            async with asyncio.timeout(None) as deadline:
                await self.app(scope, receive, send_timed)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise SlowReaderError(f"the client read nothing for {self.seconds:g} s") from None
        finally:
            timer.cancel()


@dataclass(frozen=True)
class ReadBody:
    """Reads the whole body and hands it on. Cancels the route when its client leaves, whatever it is waiting for."""

    app: ASGIApp
    uploads: Uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (body := await self.uploads.read(scope, receive)) is None:
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]
        disconnect = asyncio.ensure_future(receive())  # nothing else can follow the body

        async def receive_again() -> Message:
            return unread.pop() if unread else await asyncio.shield(disconnect)

        route = asyncio.ensure_future(self.app(scope, receive_again, send))
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if route.cancel():
                await asyncio.wait([route])
        if not route.cancelled():
            route.result()


def _drop_tracebacks(error: BaseException | None) -> None:
    """Traceback frames hold the request's body in a cycle with the error, which only a rare full GC would free."""
    while error is not None:
        error.__traceback__, error = None, error.__context__
