"""Reads request bodies, within limits on their size, their pace, and the memory that they hold together."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from headlong.server.errors import BodyTooLargeError, SlowSenderError
from headlong.server.options import ServerOptions
from headlong.types.errors import QueueFullError

_BYTES_A_SECOND = 1024  # a slower upload runs out of time, however steadily it trickles
_MIN_MEMORY = 64 * 2**20
_SMALL = 2**15  # bytes; an upload never waits for room below this
_GRACE_SECONDS = 5  # before an upload may be dropped for one that waits for room
_CANDIDATES = 32  # of the oldest, which bounds the cost of choosing one to drop


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    pieces: list[bytes] = field(default_factory=list)  # buffers that grow side by side would fragment the heap
    size: int = 0
    began: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)

    def add(self, chunk: bytes) -> None:
        if self.pieces and len(self.pieces[-1]) < _SMALL:  # or a body that comes byte by byte would take far more
            self.pieces[-1] += chunk
        else:
            self.pieces.append(chunk)
        self.size += len(chunk)
        self.heard = time.monotonic()


class Uploads:
    """The bodies that are still arriving. When they are too many or too large, old ones give way to new ones.

    Refusing the new ones instead would let a few stalled uploads shut everybody out.
    """

    def __init__(self, options: ServerOptions, max_bytes_by_path: Mapping[str, int]) -> None:
        self._options = options
        self._max_bytes_by_path = max_bytes_by_path
        self._max_held = max(_MIN_MEMORY, 8 * max([options.max_body_bytes, *max_bytes_by_path.values()]))
        self._pending: dict[_Upload, None] = {}  # oldest first
        self._held = 0  # bytes, in all of those
        self._waiting: dict[_Upload, asyncio.Event] = {}  # for room

    def __len__(self) -> int:
        return len(self._pending)

    async def read(self, scope: Scope, receive: Receive) -> bytes | None:
        """The whole body, or None if the client has left."""
        limit = self._max_bytes_by_path.get(scope["path"], self._options.max_body_bytes)
        _check_size(int(Headers(scope=scope).get("content-length", 0)), limit)  # a chunked body declares nothing
        upload = _Upload(asyncio.timeout(None))
        try:
            async with upload.deadline:
                return await self._receive(upload, receive, limit)
        except TimeoutError:
            if upload in self._pending:
                raise SlowSenderError(
                    f"the upload stalled, or ran below {_BYTES_A_SECOND} bytes a second, for "
                    f"{self._options.slow_sender_seconds:g} s (slow_sender_seconds)"
                ) from None
            raise QueueFullError("too many uploads are in progress; try again") from None
        finally:
            self._release(upload)

    async def _receive(self, upload: _Upload, receive: Receive, limit: int) -> bytes | None:
        loop = asyncio.get_running_loop()
        allowance = seconds = self._options.slow_sender_seconds  # waiting spends it, and bytes earn it back
        self._pending[upload] = None
        while True:
            upload.deadline.reschedule(due := loop.time() + allowance)
            message = await receive()
            self._check_pending(upload)
            if message["type"] == "http.disconnect":
                return None
            chunk = message.get("body", b"")
            _check_size(upload.size + len(chunk), limit)
            if not message.get("more_body"):
                return b"".join([*upload.pieces, chunk])
            upload.add(chunk)
            self._held += len(chunk)
            allowance = min(seconds, due - loop.time() + len(chunk) / _BYTES_A_SECOND)
            del message, chunk
            upload.deadline.reschedule(None)
            await self._make_room(upload)

    async def _make_room(self, upload: _Upload) -> None:
        """Past half of the memory, only the oldest upload and the small ones go on, until some end or are dropped."""
        while self._held > self._max_held or len(self) > self._options.max_concurrent_requests:
            self._drop(next(iter(self._pending)))
        self._check_pending(upload)
        while self._held > self._max_held // 2 and upload.size > _SMALL:
            now, oldest = time.monotonic(), list(itertools.islice(self._pending, _CANDIDATES))
            if overdue := [each for each in oldest if each is not upload and now - each.began >= _GRACE_SECONDS]:
                self._drop(max(overdue, key=lambda each: each.size * (now - each.heard)))
            elif upload is oldest[0]:
                return
            else:
                await self._wait(upload, upload.began + _GRACE_SECONDS - now)  # by then all older ones are overdue

    async def _wait(self, upload: _Upload, seconds: float) -> None:
        self._waiting[upload] = turn = asyncio.Event()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await turn.wait()
        finally:
            self._waiting.pop(upload, None)
        self._check_pending(upload)

    def _check_pending(self, upload: _Upload) -> None:
        """Raises for a dropped upload, whose task may run again before its deadline has fired."""
        if upload not in self._pending:
            raise TimeoutError

    def _drop(self, upload: _Upload) -> None:
        self._release(upload)
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        if upload not in self._pending:
            return
        del self._pending[upload]
        self._held -= upload.size
        upload.pieces.clear()
        places = max(0, self._max_held // 2 - self._held) // _SMALL
        for each in [*itertools.islice(self._pending, 1), *itertools.islice(self._waiting, places)]:
            if turn := self._waiting.pop(each, None):
                turn.set()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLargeError(f"the body is over the limit of {limit} bytes")
