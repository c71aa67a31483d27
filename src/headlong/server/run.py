"""A server's life: take the port, load the model, answer until signalled, and leave nothing behind."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from headlong.api.async_llm import AsyncLLM
from headlong.server.app import create_app
from headlong.server.keys import gather_keys
from headlong.server.logs import log_as_json
from headlong.server.options import ServerOptions
from headlong.server.port import Port
from headlong.server.service import Service
from headlong.types.errors import OptionError

logger = logging.getLogger(__name__)

_FAREWELL_SECONDS = 5  # after the drain, for clients to read the error that ends the rest
_TICKS_IN_A_SECOND = 10  # of uvicorn's main loop
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close it first


def serve(model: str, engine_options: Mapping[str, Any], options: ServerOptions) -> None:
    """Returns after SIGINT or SIGTERM. Call it from the main thread."""
    name = options.served_model_name or model
    if name in (engine_options.get("lora_modules") or {}):
        raise OptionError(f"lora_modules names {name!r}, which is the model's own name; requests could not choose")
    log_as_json(options.log_level)
    options = gather_keys(options, os.environ)
    with (
        _ended_by_signals(),
        contextlib.closing(Port(options.host, options.port)) as port,
        AsyncLLM(model, **engine_options) as llm,
    ):
        gc.freeze()  # or every full collection would go through all imported code, and stall every stream
        sys.setswitchinterval(0.001)  # a thread at work on one large request hands the GIL to the event loop this soon
        listener = port.listen()
        with _metrics_listener(options) as extra:
            Server(Service(llm, options, name), port, extra).run([listener, extra] if extra else [listener])


class Server(uvicorn.Server):
    def __init__(self, service: Service, port: Port, metrics_listener: socket.socket | None = None) -> None:
        app = create_app(service, is_loopback=port.is_loopback)
        config = uvicorn.Config(
            _only_metrics_at(metrics_listener.getsockname()[1], app) if metrics_listener else app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL may hold a user's text
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(service.options.drain_seconds) + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._url = port.url
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}  # bytes, and since when there have been that many

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        logger.info("Serving %s at %s", self._service.model_name, self._url, extra={"fields": {"url": self._url}})

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_IN_A_SECOND == 0:
            self._cut_stuck_connections()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._service.options.drain_seconds)
        # Requests still open end with an error, not with a cut connection.
        await asyncio.to_thread(self._service.llm.close)
        await draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal skips the drain. Unlike uvicorn's handler, this one does not raise it again later."""
        self.force_exit = self.should_exit
        self.should_exit = True

    def _cut_stuck_connections(self) -> None:
        """A closed connection keeps its socket and buffer until all is sent: for ever, if the client reads nothing."""
        now, earlier, self._unsent = time.monotonic(), self._unsent, {}
        for transport in [connection.transport for connection in self.server_state.connections]:
            if size := transport.get_write_buffer_size():
                last_size, since = earlier.get(transport, (size, now))
                since = since if size == last_size else now
                self._unsent[transport] = size, since
                if transport.is_closing() and now - since >= self._service.options.slow_reader_seconds:
                    transport.abort()


@contextlib.contextmanager
def _metrics_listener(options: ServerOptions) -> Iterator[socket.socket | None]:
    """A clash is only reported: servers on one host often leave this port at the same default."""
    with contextlib.ExitStack() as stack:
        listener = None
        if options.metrics_port is not None:
            try:
                port = stack.enter_context(contextlib.closing(Port(options.host, options.metrics_port)))
                listener = port.listen()
                logger.info("Metrics are also at %s", port.url, extra={"fields": {"metrics_url": port.url}})
            except OptionError as error:
                logger.warning("Metrics are only on the main port: %s", error)
        yield listener


def _only_metrics_at(port_number: int, app: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "path": "/metrics"} if scope["server"][1] == port_number else scope, receive, send)

    return route


@contextlib.contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Covers the time before uvicorn handles signals, which a download can make long."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)
