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
_SMALL = 2**16  # bytes; an upload never waits for room below this
_GRACE_SECONDS = 2  # before an upload may be dropped for one that waits for room
_CANDIDATES = 32  # of the oldest, which bounds the cost of choosing one to drop


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    began: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)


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
        self._freed = asyncio.Event()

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
            _check_size(len(upload.body) + len(chunk), limit)
            if not message.get("more_body"):
                return b"".join((upload.body, chunk))
            upload.body += chunk
            upload.heard = time.monotonic()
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
        while self._held > self._max_held // 2 and len(upload.body) > _SMALL:
            now, oldest = time.monotonic(), list(itertools.islice(self._pending, _CANDIDATES))
            if overdue := [each for each in oldest if each is not upload and now - each.began >= _GRACE_SECONDS]:
                self._drop(max(overdue, key=lambda each: len(each.body) * (now - each.heard)))
            elif upload is oldest[0]:
                return
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(oldest[0].began + _GRACE_SECONDS - now):
                        await self._freed.wait()
                self._check_pending(upload)

    def _check_pending(self, upload: _Upload) -> None:
        """One that was dropped may run again before its deadline has fired."""
        if upload not in self._pending:
            raise TimeoutError

    def _drop(self, upload: _Upload) -> None:
        self._release(upload)
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        if upload in self._pending:
            del self._pending[upload]
        if upload.body:
            self._held -= len(upload.body)
            upload.body.clear()
            self._freed.set()  # wakes those that wait now, and no later ones
            self._freed.clear()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLargeError(f"the body is over the limit of {limit} bytes")
