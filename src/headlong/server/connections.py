"""Accepts connections, keeps them within the limit on open files, and drops those that only hold a socket."""

import asyncio
import contextlib
import logging
import resource
import select
import selectors
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import h11
from prometheus_client import CollectorRegistry, Counter, Gauge
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from headlong.server.options import ServerOptions

logger = logging.getLogger(__name__)

SOCKETS_IN_A_TURN = 32
_OTHER_FILES = 64  # the engine's socket, imports, adapters, and connections that are about to close
_BATCH = 16  # connections accepted in one turn of the event loop
_GRACE_SECONDS = 0.5  # for a client to send its request, before a new connection may displace it
_RETRY_SECONDS = 0.05
_READ_BYTES = 2**16  # at once; an upload that waits for room holds a few such reads
_PROGRESS = 1024  # bytes in one read that count as progress, and not as stalling


def raise_file_limit() -> None:
    """The soft limit is often 1,024, for the sake of programs that use select()."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the hard limit may be above what the kernel now allows
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def max_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return files - min(_OTHER_FILES, files // 2)


def max_open_requests() -> int:
    """Leaves some connections for probes, and for telling other clients that the server is full."""
    return max_connections() * 7 // 8


class Connections:
    """Takes the place of asyncio's accept loop, which at the limit spins, logs each try, and leaves clients hanging."""

    def __init__(self, options: ServerOptions, registry: CollectorRegistry) -> None:
        self.options = options
        self._limit, self._crowd = max_connections(), max_open_requests()
        self._open: set[Connection] = set()
        # Connections that have yet to send a whole request, and since when, oldest first.
        self._awaited: OrderedDict[Connection, float] = OrderedDict()
        self._unsent: dict[Connection, tuple[int, float]] = {}  # bytes, and since when there have been that many
        self._listeners: list[socket.socket] = []
        self._starting: set[asyncio.Task[Any]] = set()
        Gauge("headlong_open_connections", "Open connections.", registry=registry).set_function(self._open.__len__)
        self._drops = Counter("headlong_dropped_connections", "Connections cut, by why.", ["reason"], registry=registry)

    def start(
        self, listeners: list[socket.socket], create: Callable[[], "Connection"], tls: ssl.SSLContext | None = None
    ) -> None:
        """`tls` is for the first listener. A second one has only the metrics."""
        self._listeners, self._create, self._tls = listeners, create, tls
        for listener in listeners:
            listener.setblocking(False)
            self._watch(listener)

    def stop(self) -> None:
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            asyncio.get_running_loop().remove_reader(listener)

    def closing_when_crowded(self, app: ASGIApp) -> ASGIApp:
        """Near the limit, each reply closes its connection, so that idle ones do not use up the limit."""

        async def crowded_app(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_and_close(message: Message) -> None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
                await send(message)

            await app(scope, receive, send_and_close if len(self._open) > self._crowd else send)

        return crowded_app

    def await_request(self, connection: "Connection", *, anew: bool) -> None:
        if connection in self._open and (anew or connection not in self._awaited):
            self._awaited[connection] = time.monotonic()
            self._awaited.move_to_end(connection)

    def got_request(self, connection: "Connection") -> None:
        self._awaited.pop(connection, None)

    def forget(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._awaited.pop(connection, None)

    def drop(self, connection: "Connection", reason: str, status: HTTPStatus) -> None:
        self._drops.labels(reason).inc()
        self.forget(connection)
        connection.cut(status)

    def drop_awaited(self) -> None:
        """At shutdown, drops the connections that have yet to send a whole request."""
        for connection in list(self._awaited):
            if not connection.is_delivering:
                self.drop(connection, "stopping", HTTPStatus.SERVICE_UNAVAILABLE)

    def drop_stuck(self) -> None:
        """Drops closed connections whose client reads nothing, which would keep their socket and buffer for ever."""
        now, earlier, self._unsent = time.monotonic(), self._unsent, {}
        for connection in list(self._open):
            if size := connection.unsent_bytes:
                last_size, since = earlier.get(connection, (size, now))
                since = since if size == last_size else now
                self._unsent[connection] = size, since
                if connection.transport.is_closing() and now - since >= self.options.slow_reader_seconds:
                    self.drop(connection, "slow_reader", HTTPStatus.REQUEST_TIMEOUT)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_BATCH):
            displaced = None
            if len(self._open) >= self._limit:
                logger.warning("All %d connections that the limit on open files allows are in use", self._limit)
                if not (displaced := self._longest_awaited()):
                    return self._pause(listener)
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return None
            except OSError as error:  # something else has used up the files, or the memory
                logger.warning("A connection cannot be accepted: %s", error.strerror)
                if displaced := self._longest_awaited():
                    self.drop(displaced, "displaced", HTTPStatus.SERVICE_UNAVAILABLE)
                return self._pause(listener)
            if displaced:
                self.drop(displaced, "displaced", HTTPStatus.SERVICE_UNAVAILABLE)
            self._open.add(connection := self._create())
            task = loop.create_task(
                self._adopt(client, connection, self._tls if listener is self._listeners[0] else None)
            )
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)
        return None

    async def _adopt(self, client: socket.socket, connection: "Connection", tls: ssl.SSLContext | None) -> None:
        sending, reading = (self.options.slow_sender_seconds, self.options.slow_reader_seconds) if tls else (None, None)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, client, ssl=tls, ssl_handshake_timeout=sending, ssl_shutdown_timeout=reading
            )
        except OSError:  # the client has already gone, or its handshake has failed
            self.forget(connection)
            client.close()

    def _longest_awaited(self) -> "Connection | None":
        for connection, since in self._awaited.items():
            if time.monotonic() - since < _GRACE_SECONDS:
                break
            if not connection.is_delivering:
                return connection
        return None

    def _pause(self, listener: socket.socket) -> None:
        """New clients wait in the kernel's queue meanwhile."""
        loop = asyncio.get_running_loop()
        loop.remove_reader(listener)
        loop.call_later(_RETRY_SECONDS, self._watch, listener)


class Connection(H11Protocol):
    """Adds a deadline for a request's headers. uvicorn times only the silence after a reply, and one byte ends that."""

    def __init__(self, pool: Connections, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._pool = pool
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
        super().connection_made(transport)
        self._note_state(begins_head=True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._note_state(begins_head=True, progressed=len(data) >= _PROGRESS)

    def on_response_complete(self) -> None:
        self.cycle.body = self.cycle.body[:0]  # the unread part of a refused upload
        super().on_response_complete()
        self._note_state(progressed=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        self._pool.forget(self)
        super().connection_lost(exc)

    @property
    def unsent_bytes(self) -> int:
        # There is no transport before the handshake, and that of TLS drops its insides when it is closed twice.
        with contextlib.suppress(AttributeError):
            return self.transport.get_write_buffer_size()
        return 0

    @property
    def is_delivering(self) -> bool:
        return self.unsent_bytes > 0

    def cut(self, status: HTTPStatus) -> None:
        """Aborts the connection. A request that has begun, and has no reply yet, gets this status first."""
        has_begun = self.conn.our_state is h11.SEND_RESPONSE or self.conn.trailing_data[0]
        if has_begun and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self.transport.is_closing():
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            self.transport.write(head.encode())
        with contextlib.suppress(AttributeError):  # likewise, and then its own timeout ends it
            self.transport.abort()

    def _note_state(self, *, begins_head: bool = False, progressed: bool = False) -> None:
        in_request = self.cycle is not None and not self.cycle.response_complete
        if in_request and not self.cycle.more_body:
            self._pool.got_request(self)
        else:
            self._pool.await_request(self, anew=progressed)
        if in_request:  # `Uploads` times its body
            self._cancel_deadline()
        elif begins_head and self._deadline is None:  # this also bounds the time spent discarding a refused body
            seconds, status = self._pool.options.slow_sender_seconds, HTTPStatus.REQUEST_TIMEOUT
            self._deadline = self.loop.call_later(seconds, self._pool.drop, self, "slow_sender", status)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


def new_loop() -> asyncio.AbstractEventLoop:
    """An event loop that serves only a few sockets in each turn.

    asyncio's own serves all that are ready before it runs anything else. When thousands of clients leave or send at
    once, every stream would wait for the last of them.
    """
    return asyncio.SelectorEventLoop(_FewAtOnce())


class _FewAtOnce(selectors.EpollSelector):
    """epoll returns ready sockets round-robin, so one that is always ready starves no other."""

    _selector: select.epoll

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys, ready = self.get_map(), []
        for fd, flags in self._selector.poll(timeout, SOCKETS_IN_A_TURN):
            # An error or a hang-up wakes both the reader and the writer.
            reads = selectors.EVENT_READ if flags & ~select.EPOLLOUT else 0
            writes = selectors.EVENT_WRITE if flags & ~select.EPOLLIN else 0
            if key := keys.get(fd):
                ready.append((key, (reads | writes) & key.events))
        return ready
