"""The engine requests behind one HTTP request, as one stream of `Delta`s."""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Self, TypeVar

from headlong.api.async_llm import AsyncLLM, OutputStream
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.sources import count_prompt_tokens
from headlong.server.errors import DeadEndError, GenerationError
from headlong.server.events import AnswerReader, Delta, Part, TokenUsage
from headlong.server.responses import BLANK, in_blocks
from headlong.server.tracing import Outcome, current_trace
from headlong.types.errors import EngineError, RequestError
from headlong.types.outputs import CompletionOutput, RequestOutput
from headlong.types.requests import Request

_ERRORS = {"request": DeadEndError, "processor": GenerationError, "model": GenerationError, "engine": EngineError}
_T = TypeVar("_T")


class _QuietTimer:
    """A deadline that moves with each event. It sets one timer a period, where a timeout would set one a token."""

    def __init__(self, seconds: float) -> None:
        self._loop, self._seconds = asyncio.get_running_loop(), seconds
        self._is_set = False
        self._waiting: asyncio.Timeout | None = None
        self.restart()

    def restart(self) -> None:
        self._due = self._loop.time() + self._seconds

    @property
    def is_over(self) -> bool:
        return self._loop.time() >= self._due

    async def wait_for(self, read: Awaitable[_T]) -> _T | None:
        """None if the deadline comes first."""
        if not self._is_set:
            self._is_set = True
            self._loop.call_at(self._due, self._ring)
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await read
        except TimeoutError:
            return None
        finally:
            self._waiting = None

    def _ring(self) -> None:
        self._is_set = False
        if self._waiting:
            self._waiting.reschedule(self._due)


class Generation:
    """Read with `collect` or `stream`, which raise if a request fails. It must be closed.

    Deltas are made only as they are iterated, so that parsing a long answer happens where it is written.
    """

    def __init__(self, llm: AsyncLLM, requests: Sequence[Request], conversation: Conversation | None) -> None:
        self.usage = TokenUsage()
        self.firsts: dict[int, RequestOutput] = {}  # the first update of each request
        self._llm = llm
        self._conversation = conversation
        self._answers: dict[int, AnswerReader] = {}  # by choice
        self._requests = requests
        self._trace = current_trace()
        self._streams: list[OutputStream] = []
        self._num_open = len(requests)
        self._lengths = [Counter[int]() for _ in requests]  # of each request's outputs, by index
        self._reasons: list[dict[int, str | None]] = [{} for _ in requests]
        self._reads: dict[asyncio.Future[RequestOutput], int] = {}  # with several streams, at most one for each
        self._arrived: asyncio.Queue[asyncio.Future[RequestOutput]] = asyncio.Queue()

    @classmethod
    async def start(cls, llm: AsyncLLM, requests: Sequence[Request], conversation: Conversation | None) -> Self:
        """Returns once all are queued. If one is refused, those before it are cancelled."""
        generation, began = cls(llm, requests, conversation), time.monotonic()
        try:
            for index, request in enumerate(requests):
                if index:
                    await asyncio.sleep(0)  # short prompts are tokenized in place, and there may be many
                if index and request.timeout:  # one deadline for all, or each would wait that long for the grammar
                    left = began + request.timeout - time.monotonic()
                    request = dataclasses.replace(request, timeout=max(left, 1e-9))
                generation._streams.append(await llm.submit(request, coalesce=True, packed=True))
                generation._read_ahead(index)
        except BaseException as error:
            if isinstance(error, RequestError):
                error.position = len(generation._streams)
            await generation.aclose()
            raise
        return generation

    @property
    def finished(self) -> bool:
        return not self._num_open

    async def collect(self) -> Iterator[Delta]:
        """For requests that do not stream: waits for all, closes them, and gives each choice in order."""
        async with contextlib.aclosing(self):
            found = [(position, each) async for position, output in self for each in output.outputs]
        return (self._delta(*each) for each in sorted(found, key=lambda each: (each[0], each[1].index)))

    async def stream(
        self,
        write: Callable[[Iterator[Delta]], Iterable[bytes]],
        quiet_seconds: float,
        ping: Callable[[], bytes] = lambda: BLANK,
    ) -> AsyncGenerator[bytes, None]:
        """The server-sent events that `write` makes of each update, and a `ping` whenever the stream has been quiet.

        That may also be after its first token: a preempted request is prefilled again.
        """
        quiet = _QuietTimer(quiet_seconds)
        while self._num_open:
            update = await quiet.wait_for(self.__anext__())
            if update:
                position, output = update
                async for block in in_blocks(write(self._delta(position, each) for each in output.outputs)):
                    yield block
                    quiet.restart()
            if not update or (self._num_open and quiet.is_over):  # the parser may hold back a long call
                yield ping()
                quiet.restart()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, RequestOutput]:
        if not self._num_open:
            raise StopAsyncIteration
        if len(self._requests) == 1:
            index, output = 0, await anext(self._streams[0])
        else:
            read = await self._arrived.get()
            index, output = self._reads.pop(read), read.result()
        if output.fault:
            raise _ERRORS[output.fault](output.error)
        if self.firsts.setdefault(index, output) is output:
            self.usage.prompt += count_prompt_tokens(output)
        for completion in output.outputs:
            self._lengths[index][completion.index] += len(completion.token_ids)
            self._reasons[index][completion.index] = completion.finish_reason
            self.usage.completion += len(completion.token_ids)
        if output.finished:
            self._finish(index, output)
        else:
            self._read_ahead(index)
        return index, output

    def cancel(self) -> None:
        """Ends the requests. Their last updates still come."""
        for stream in self._streams:
            stream.cancel()

    async def aclose(self) -> None:
        for read in self._reads:
            read.cancel()
        self._reads.clear()
        self._num_open = 0
        for stream in self._streams:
            await stream.aclose()

    def _delta(self, position: int, completion: CompletionOutput) -> Delta:
        index = position * self._requests[0].params.n + completion.index
        parsed: tuple[list[Part], str | None] = [], completion.finish_reason
        if self._conversation:
            if index not in self._answers:
                self._answers[index] = AnswerReader(self._conversation)
            parsed = self._answers[index].read(completion)
        return Delta(index, position, self.firsts[position], completion, *parsed)

    def _read_ahead(self, index: int) -> None:
        if len(self._requests) > 1:  # a task for each update costs too much for the common case of one stream
            read = asyncio.ensure_future(anext(self._streams[index]))
            read.add_done_callback(self._arrived.put_nowait)
            self._reads[read] = index

    def _finish(self, index: int, output: RequestOutput) -> None:
        request = self._requests[index]
        feature_rows = 0 if request.encoder_features is None else self._llm.info.limits.max_source_len
        self._num_open -= 1
        self.usage.cached += output.num_cached_tokens
        self._trace.outcomes.append(
            Outcome(
                output.metrics,
                count_prompt_tokens(output, feature_rows),
                output.num_cached_tokens,
                self._lengths[index].total(),
                request.params.n,
                request.params.max_tokens,
                [(self._lengths[index][at], reason) for at, reason in self._reasons[index].items()],
            )
        )
