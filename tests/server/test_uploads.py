"""Bodies that arrive together, and the memory that they share."""

import asyncio
import tracemalloc

import pytest

from headlong.server.options import ServerOptions
from headlong.server.uploads import Uploads
from headlong.types.errors import QueueFullError

CHUNK, MEMORY = 2**16, 2**22
LARGEST = MEMORY // 8


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr("headlong.server.uploads._MIN_MEMORY", MEMORY)


def make_uploads(**options):
    return Uploads(ServerOptions(max_body_bytes=LARGEST, slow_sender_seconds=600, **options), {})


def send(uploads, size, *, stalls=False, byte=b"a"):
    async def messages():
        for sent in range(0, size, CHUNK):
            await asyncio.sleep(0)
            yield {"type": "http.request", "body": byte * min(CHUNK, size - sent), "more_body": True}
        if stalls:
            await asyncio.Event().wait()
        yield {"type": "http.request"}

    return asyncio.create_task(uploads.read({"path": "/", "headers": []}, messages().__anext__))


def test_large_uploads_take_turns_and_all_arrive(monkeypatch):
    monkeypatch.setattr("headlong.server.uploads._GRACE_SECONDS", 600)

    async def main():
        uploads = make_uploads()
        bodies = await asyncio.gather(*(send(uploads, LARGEST, byte=b"%c" % number) for number in range(16)))
        assert bodies == [b"%c" % number * LARGEST for number in range(16)]

    asyncio.run(main())


def test_stalled_uploads_hold_bounded_memory_and_give_way(monkeypatch):
    monkeypatch.setattr("headlong.server.uploads._GRACE_SECONDS", 0.1)

    async def main():
        uploads, stalled = make_uploads(), []
        for _ in range(100):
            stalled.append(send(uploads, LARGEST, stalls=True))
            await asyncio.sleep(0)
        assert await send(uploads, 10) == b"a" * 10
        await asyncio.sleep(0.2)
        assert await send(uploads, LARGEST) == b"a" * LARGEST
        assert {type(task.exception()) for task in stalled if task.done()} == {QueueFullError}
        for task in stalled:
            task.cancel()
        await asyncio.gather(*stalled, return_exceptions=True)
        assert len(uploads) == 0

    tracemalloc.start()
    try:
        asyncio.run(main())
        assert tracemalloc.get_traced_memory()[1] < 3 * MEMORY < 100 * LARGEST / 4
    finally:
        tracemalloc.stop()


def test_uploads_count_against_the_limit_on_open_requests():
    async def main():
        uploads = make_uploads(max_concurrent_requests=2)
        oldest, older = (send(uploads, 1, stalls=True) for _ in range(2))
        assert await send(uploads, 1) == b"a"
        with pytest.raises(QueueFullError):
            await oldest
        assert not older.done()

    asyncio.run(main())
