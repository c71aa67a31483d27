"""Runs the server: binds the port, loads the model, serves until stopped, then drains and cleans up."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import math
import os
import signal
import socket
import ssl
import sys
from collections import Counter
from collections.abc import Sequence
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from headlong.api.async_llm import AsyncLLM
from headlong.loader.files import is_gguf
from headlong.server.app import create_app, create_model_routes, create_pool_app
from headlong.server.connections import Connection, Connections, max_open_requests, new_loop, raise_file_limit
from headlong.server.keys import gather_keys
from headlong.server.logs import log_as_json
from headlong.server.options import ListedModel, ServerOptions
from headlong.server.pool import ModelPool
from headlong.server.port import Port, UnixSocket
from headlong.server.service import Service
from headlong.server.state import ServerState
from headlong.server.tls import make_tls_context
from headlong.types.errors import EngineError, HeadlongError, OptionError
from headlong.workers.processes import handling_signals

logger = logging.getLogger(__name__)

_CLOSING_SECONDS = 5  # after the drain, for clients to read the error that ends the rest
_TICKS_IN_A_SECOND = 10  # of uvicorn's main loop
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close it first


def serve(models: Sequence[ListedModel], options: ServerOptions) -> None:
    """Returns after SIGINT or SIGTERM. Raises EngineError if a lone model's engine dies. For the main thread."""
    log_as_json(options.log_level, options.log_file)
    try:
        _serve(models, options)
    except (HeadlongError, OSError) as error:
        if options.log_file:  # the caller explains it only on standard error
            logger.error("The server cannot run: %s", error)
        raise


def _serve(models: Sequence[ListedModel], options: ServerOptions) -> None:
    _check_names(models)
    raise_file_limit()
    options = _within_file_limit(gather_keys(options, os.environ))
    tls = make_tls_context(options)
    with (
        # These two cover the time before uvicorn handles signals, which a download can make long.
        handling_signals(signal.default_int_handler, signal.SIGTERM),
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(
            UnixSocket(options.uds) if options.uds else Port(options.host, options.port, "https" if tls else "http")
        ) as port,
        contextlib.ExitStack() as stack,
    ):
        served = _load(models, options, stack)
        sys.setswitchinterval(0.001)  # a thread at work on one large request hands the GIL to the event loop this soon
        listener = port.listen()
        extra = None if options.metrics_port is None else _listen_for_metrics(options.host, options.metrics_port, stack)
        server = Server(served, port, extra, tls)
        server.run([listener, extra] if extra else [listener])
        if server.failure:
            raise server.failure


def _check_names(models: Sequence[ListedModel]) -> None:
    for each in models:
        if clashes := [name for name in each.adapters if name in each.all_names]:
            raise OptionError(
                f"lora_modules names {clashes[0]!r}, which is the model's own name; requests could not choose"
            )
    [(name, count)] = Counter(name for each in models for name in (*each.all_names, *each.adapters)).most_common(1)
    if count > 1:
        raise OptionError(f"the name {name!r} is given twice; each model and adapter needs one of its own")


def _load(models: Sequence[ListedModel], options: ServerOptions, stack: contextlib.ExitStack) -> Service | ModelPool:
    """Freezes what stays for good, or every full collection would go through all imported code and stall streams."""
    if len(models) > 1:
        gc.freeze()
        return stack.enter_context(
            contextlib.closing(ModelPool.start(models, ServerState(options), create_model_routes))
        )
    [listed] = models
    llm = stack.enter_context(AsyncLLM(listed.model, **listed.engine))
    gc.freeze()
    # llama.cpp ignores the name in a request, so its users' programs send any.
    takes_any_name = is_gguf(llm.folder) and not (listed.names or listed.adapters)
    return Service(llm, options, *listed.all_names, root=listed.model, takes_any_name=takes_any_name)


class Server(uvicorn.Server):
    def __init__(
        self,
        served: Service | ModelPool,
        port: Port | UnixSocket,
        metrics_listener: socket.socket | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._options = served.state.options
        self._connections = Connections(self._options, served.state.registry)
        if isinstance(served, Service):
            routes, self._names = create_app(served, is_loopback=port.is_loopback), [served.model_name]
        else:
            routes, self._names = (
                create_pool_app(served, is_loopback=port.is_loopback),
                [each.name for each in served.models],
            )
        app = self._connections.closing_when_crowded(routes)
        config = uvicorn.Config(
            _only_metrics_at(metrics_listener.getsockname()[1], app) if metrics_listener else app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL may hold a user's text
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._engines = served.llm if isinstance(served, Service) else served
        self._tls = tls
        self._url = port.url
        self._is_stalled = False
        self.failure: EngineError | None = None

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(self.serve(sockets))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._connections.start(
            sockets or [],
            lambda: Connection(self._connections, config=self.config, server_state=self.server_state, app_state={}),
            self._tls,
        )
        logger.info("Serving %s at %s", ", ".join(self._names), self._url, extra={"fields": {"url": self._url}})

    async def on_tick(self, counter: int) -> bool:
        self._check_engine()
        if counter % _TICKS_IN_A_SECOND == 0:
            self._report_stall()
            self._connections.drop_stuck()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._connections.stop()
        drain_seconds = 0 if self.failure else self._options.drain_seconds
        self.config.timeout_graceful_shutdown = math.ceil(drain_seconds) + _CLOSING_SECONDS
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=drain_seconds)
        self._check_engine()
        self._connections.drop_awaited()
        # Requests still open end with an error, not with a cut connection.
        engines = self._engines
        await (engines.stop() if isinstance(engines, ModelPool) else asyncio.to_thread(engines.close))
        await draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal skips the drain. Unlike uvicorn's handler, this one does not raise it again later."""
        self.force_exit = self.should_exit
        self.should_exit = True

    def _check_engine(self) -> None:
        if isinstance(self._engines, ModelPool):
            self._engines.drop_dead()
            return
        try:
            self._engines.check_health()
        except EngineError as error:
            if self.failure is None:
                logger.error("The engine has stopped, so the server exits: %s", error)
            self.failure, self.should_exit = error, True

    def _report_stall(self) -> None:
        was_stalled, self._is_stalled = self._is_stalled, False
        try:
            self._engines.check_health(self._options.stall_seconds)
        except EngineError as error:
            self._is_stalled = True
            if not was_stalled and self.failure is None:
                logger.warning("/health fails: %s", error)


def _within_file_limit(options: ServerOptions) -> ServerOptions:
    if (most := max_open_requests()) >= options.max_concurrent_requests:
        return options
    logger.info("The hard limit on open files (ulimit -Hn) lowers max_concurrent_requests to %d", most)
    return dataclasses.replace(options, max_concurrent_requests=most)


def _listen_for_metrics(host: str, number: int, stack: contextlib.ExitStack) -> socket.socket | None:
    """A clash is only reported: servers on one host often leave this port at the same default."""
    try:
        port = stack.enter_context(contextlib.closing(Port(host, number)))
        listener = port.listen()
    except OptionError as error:
        logger.warning("Metrics are only on the main port: %s", error)
        return None
    logger.info("Metrics are also at %s", port.url, extra={"fields": {"metrics_url": port.url}})
    return listener


def _only_metrics_at(port_number: int, app: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "path": "/metrics"} if scope["server"][1] == port_number else scope, receive, send)

    return route
