"""Stream outputs into asyncio, from an engine in a process of its own."""

import asyncio
import contextlib
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any, Self, TypeAlias

from headlong.api.client import Client, ClientOwner, Model
from headlong.api.outputs import OutputBuilder
from headlong.types.errors import EngineError
from headlong.types.messages import Update
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Request

_LONG_PROMPT = 2048  # characters or tokens; checking a longer one would hold up the event loop
_SLOW_PARAMS = ("json_schema", "regex", "grammar", "choices", "bad_words", "logit_bias", "embedding_bias", "stop_words")

_Inbox: TypeAlias = asyncio.Queue[Update]


class AsyncLLM(ClientOwner):
    def __init__(self, model: Model, **options: Any) -> None:
        """Blocks until the model is loaded. `model` is a Hugging Face id or a folder; keywords are engine options."""
        self._router = _Router()
        self._client = Client(model, options, self._router.deliver, own_process=True)
        weakref.finalize(self, self._client.close)

    async def generate(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        """Yields a request's updates; only the last one unless it is `streaming`.

        The first iteration raises ValueError for a bad request, and QueueFullError. Closing the iterator, or
        cancelling the task that waits on it, cancels the request.
        """
        async with contextlib.aclosing(await self.submit(request)) as updates:
            async for output in updates:
                yield output

    async def submit(self, request: Request) -> "OutputStream":
        """Like `generate`, but returns once the request is queued, so that a refusal comes before any waiting."""
        if _is_quick_to_check(request):
            prepared = self._client.prepare(request)
        else:
            prepared = await asyncio.to_thread(self._client.prepare, request)
        stream = OutputStream(self._client, self._router, prepared.builder)
        try:
            self._client.submit([prepared])
        except BaseException:
            await stream.aclose()
            raise
        return stream

    def check_health(self) -> None:
        """Raises EngineError if the engine has stopped."""
        if self._client.failure:
            raise EngineError(self._client.failure)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)


def _is_quick_to_check(request: Request) -> bool:
    if not isinstance(request, Request) or not isinstance(request.prompt, str | list):
        return False
    slow = [
        request.lora,
        request.prompt_embedding_table,
        *(getattr(request.params, name, None) for name in _SLOW_PARAMS),
    ]
    return len(request.prompt) < _LONG_PROMPT and all(value is None for value in slow)


class OutputStream:
    """One request's updates. `aclose` cancels the request if it has not ended."""

    def __init__(self, client: Client, router: "_Router", builder: OutputBuilder) -> None:
        self.request_id = builder.job.id
        self._client = client
        self._router = router
        self._builder = builder
        self._inbox = router.open(self.request_id)
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        if self._closed:
            raise StopAsyncIteration
        output = self._builder.build(await self._inbox.get())
        if output.finished:
            await self.aclose()
        return output

    async def aclose(self) -> None:
        self._closed = True
        self._router.close(self.request_id)
        self._client.cancel(self.request_id)


class _Router:
    """Carries updates from the host's thread to the event loops that wait for them, one wake-up for each step."""

    def __init__(self) -> None:
        self._inboxes: dict[int, tuple[asyncio.AbstractEventLoop, _Inbox]] = {}

    def open(self, request_id: int) -> _Inbox:
        inbox: _Inbox = asyncio.Queue()
        self._inboxes[request_id] = (asyncio.get_running_loop(), inbox)
        return inbox

    def close(self, request_id: int) -> None:
        self._inboxes.pop(request_id, None)

    def deliver(self, updates: list[Update]) -> None:
        by_loop = defaultdict(list)
        for update in updates:
            if route := self._inboxes.get(update.id):
                by_loop[route[0]].append((route[1], update))
        for loop, deliveries in by_loop.items():
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(self._fill, deliveries)

    @staticmethod
    def _fill(deliveries: list[tuple[_Inbox, Update]]) -> None:
        for inbox, update in deliveries:
            inbox.put_nowait(update)
