"""JSON, whole or as server-sent events.

A large reply is written a piece at a time, so that it holds up no other and is never whole in memory.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError

WriteError: TypeAlias = Callable[[HeadlongError], bytes]  # as a protocol's event

COMMENT = b":\n\n"  # which a reader of events skips
BLANK = b"\n\n"  # likewise. `vllm bench serve` would take a comment and the event after it for one

_MAX_WHOLE = 2**20  # bytes; a longer body is sent as it is made, without a Content-Length
_HOLE = b"\0"  # JSON has this byte only as an escape
_BLOCK_SECONDS = 0.001
_BLOCK_BYTES = 2**18
# One thread for all replies: with one each, the event loop would wait for the GIL behind every one of them.
_WRITER = ThreadPoolExecutor(1, "headlong-replies")


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


class _Stream(StreamingResponse):
    def __init__(self, blocks: AsyncGenerator[bytes, None], media_type: str, headers: Mapping[str, str] | None) -> None:
        super().__init__(blocks, headers=headers, media_type=media_type)
        self._blocks = blocks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._blocks):
            await self.stream_response(send)  # `ReadBody` watches the client


class EventStream(_Stream):
    """Calls `release` however it ends. A generator's own `finally` would not run if it had never been started."""

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        release: Callable[[], Awaitable[None]],
        write_error: WriteError,
        end: bytes = b"",
    ) -> None:
        """The status has been sent by the time that `events` can fail, so an error is the last event before `end`."""

        async def blocks() -> AsyncGenerator[bytes, None]:
            try:
                async with contextlib.aclosing(events):
                    async for block in events:
                        yield block
            except HeadlongError as error:
                yield error_event(error, write_error)
            if end:
                yield end

        # The second header keeps nginx from holding events back.
        super().__init__(blocks(), self.media_type, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._release()


async def respond_in_pieces(content: object, headers: Mapping[str, str] | None = None) -> Response:
    """For JSON that may be large, and so holds `LazyArray`s."""
    return await respond_in_blocks(in_blocks(encode(content)), headers)


async def respond_in_blocks(blocks: AsyncGenerator[bytes, None], headers: Mapping[str, str] | None = None) -> Response:
    start = bytearray()

    async def go_on() -> AsyncGenerator[bytes, None]:
        yield bytes(start)
        async for block in blocks:
            yield block

    async for block in blocks:
        start += block
        if len(start) > _MAX_WHOLE:
            return _Stream(go_on(), JsonResponse.media_type, headers)
    return Response(bytes(start), headers=headers, media_type=JsonResponse.media_type)


def event(data: object) -> bytes:
    return b"".join(event_pieces(data))


def error_event(error: HeadlongError, write_error: WriteError) -> bytes:
    current_trace().error = error
    return write_error(error)


def event_pieces(data: object) -> Iterable[bytes]:
    return encode(data, b"data: %b\n\n")


class LazyArray:
    """A JSON array whose items are made as it is written, `batch` at a time, and may hold other `LazyArray`s.

    The items of `start` come first. Only a `shared` array can be written twice: it keeps its text.
    """

    def __init__(
        self, items: Iterable[object], *, start: "LazyArray | None" = None, batch: int = 16, shared: bool = False
    ) -> None:
        self._items = iter(items)
        self._start = start
        self._batch = batch
        self._kept: list[bytes] | None = [] if shared else None

    def pieces(self) -> Iterator[bytes]:
        inside = self._inside()
        yield b"[" + next(inside, b"")[1:]
        yield from inside
        yield b"]"

    def _inside(self) -> Iterator[bytes]:
        """The items, each after a comma."""
        if self._start:
            yield from self._start._inside()
        yield from self._kept or ()
        while batch := list(itertools.islice(self._items, self._batch)):
            text, arrays = _outline(batch)
            for piece in _fill(b"," + text[1:-1], arrays):
                if self._kept is not None:
                    self._kept.append(piece)
                yield piece


def encode(value: object, frame: bytes = b"%b") -> Iterable[bytes]:
    """The JSON of a value that may hold `LazyArray`s."""
    text, arrays = _outline(value)
    return _fill(frame % text, arrays)


async def in_blocks(pieces: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Yields blocks that each take about 1 ms to make. Only the first, usually all, is made on the event loop."""
    pieces = iter(pieces)
    block, more = _take_block(pieces)
    while more:
        yield block
        block, more = await asyncio.get_running_loop().run_in_executor(_WRITER, _take_block, pieces)
    if block:
        yield block


def _take_block(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    block, deadline = bytearray(), time.perf_counter() + _BLOCK_SECONDS
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES or time.perf_counter() >= deadline:
            return bytes(block), True
    return bytes(block), False


def _outline(value: object) -> tuple[bytes, list[LazyArray]]:
    """The text with a hole for each `LazyArray`, and those in order."""
    arrays: list[LazyArray] = []

    def leave_hole(array: object) -> msgspec.Raw:
        if not isinstance(array, LazyArray):
            raise TypeError(f"a {type(array).__name__} cannot be written as JSON")
        arrays.append(array)
        return msgspec.Raw(_HOLE)

    return msgspec.json.encode(value, enc_hook=leave_hole), arrays


def _fill(text: bytes, arrays: list[LazyArray]) -> Iterator[bytes]:
    first, *others = text.split(_HOLE)
    yield first
    for array, following in zip(arrays, others, strict=True):
        yield from array.pieces()
        yield following
