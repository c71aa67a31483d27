"""JSON that is written a piece at a time, so that a large reply holds up no other and is never whole in memory."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

_HOLE = b"\0"  # JSON has this byte only as an escape
_BLOCK_SECONDS = 0.001
_BLOCK_BYTES = 2**18
# One thread for all replies: with one each, the event loop would wait for the GIL behind every one of them.
_WRITER = ThreadPoolExecutor(1, "headlong-replies")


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
