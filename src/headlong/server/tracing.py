"""The record of each HTTP request, for its log line and for the metrics. It holds no prompt and no output."""

import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headlong.types.outputs import RequestMetrics

_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Outcome(NamedTuple):
    """One of the engine's requests, once it has finished."""

    metrics: RequestMetrics
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int  # in all of its outputs
    num_outputs: int
    max_tokens: int | None
    endings: list[tuple[int, str | None]]  # each output's length and finish reason


@dataclass
class Trace:
    id: str
    method: str = ""
    path: str = ""  # the caller's text, so it is logged only where no route has it
    route: str | None = None  # as it was declared
    model: str | None = None  # the one that it went to, if the server has several
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None
    status: int | None = None
    key_id: int | None = None  # which of the server's API keys it came with
    key_digest: bytes | None = None  # of that key, which unlike its number means the same after a restart
    generates: bool = False
    body_size: int = 0  # bytes; it decides which threads may work on the request
    queued: float | None = None  # when the last of its prompts had been checked
    outcomes: list[Outcome] = field(default_factory=list)
    error: Exception | None = None  # also one that came too late to change the status
    delivered: bool = False


Observer: TypeAlias = Callable[[Trace], None]  # called once the request is over, however it ended

_current: ContextVar[Trace] = ContextVar("trace")


def current_trace() -> Trace:
    return _current.get()


@dataclass(frozen=True)
class Tracing:
    """Gives each request an id: the caller's own X-Request-Id, if that is plain enough for a header and a log."""

    app: ASGIApp
    observers: Sequence[Observer]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        trace = Trace(offered if _ID.fullmatch(offered) else secrets.token_hex(16), scope["method"], scope["path"])
        _current.set(trace)

        async def send_traced(message: Message) -> None:
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = trace.id
            elif not message.get("more_body"):
                trace.delivered = True
            await send(message)

        try:
            await self.app(scope, receive, send_traced)
        finally:
            trace.ended, trace.route = time.monotonic(), getattr(scope.get("route"), "path", None)
            for observer in self.observers:
                observer(trace)
