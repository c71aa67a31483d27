"""The engine requests behind one HTTP request."""

import asyncio
from collections.abc import Sequence
from typing import Self

from headlong.api.async_llm import AsyncLLM, OutputStream
from headlong.inputs.text.sources import count_prompt_tokens
from headlong.server.errors import DeadEndError, GenerationError
from headlong.server.tracing import Outcome, current_trace
from headlong.types.errors import EngineError
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Request

_ERRORS = {"request": DeadEndError, "processor": GenerationError, "model": GenerationError, "engine": EngineError}


class Generation:
    """Yields each update with the index of its request, and raises if one fails. It must be closed."""

    def __init__(self, llm: AsyncLLM, requests: Sequence[Request]) -> None:
        self._llm = llm
        self._requests = requests
        self._trace = current_trace()
        self._streams: list[OutputStream] = []
        self._num_open = len(requests)
        self._num_tokens = [0] * len(requests)
        self._reads: dict[asyncio.Future[RequestOutput], int] = {}  # with several streams, at most one for each
        self._arrived: asyncio.Queue[asyncio.Future[RequestOutput]] = asyncio.Queue()

    @classmethod
    async def start(cls, llm: AsyncLLM, requests: Sequence[Request]) -> Self:
        """Returns once all are queued. If one is refused, those before it are cancelled."""
        generation = cls(llm, requests)
        try:
            for index, request in enumerate(requests):
                if index:
                    await asyncio.sleep(0)  # short prompts are tokenized in place, and there may be many
                generation._streams.append(await llm.submit(request, coalesce=True, packed=True))
                generation._read_ahead(index)
        except BaseException:
            await generation.aclose()
            raise
        return generation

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
        self._num_tokens[index] += sum(len(completion.token_ids) for completion in output.outputs)
        if output.finished:
            self._finish(index, output)
        else:
            self._read_ahead(index)
        return index, output

    async def aclose(self) -> None:
        for read in self._reads:
            read.cancel()
        self._reads.clear()
        self._num_open = 0
        for stream in self._streams:
            await stream.aclose()

    def _read_ahead(self, index: int) -> None:
        if len(self._requests) > 1:  # a task for each update costs too much for the common case of one stream
            read = asyncio.ensure_future(anext(self._streams[index]))
            read.add_done_callback(self._arrived.put_nowait)
            self._reads[read] = index

    def _finish(self, index: int, output: RequestOutput) -> None:
        request = self._requests[index]
        feature_rows = 0 if request.encoder_features is None else self._llm.info.limits.max_source_len
        self._num_open -= 1
        self._trace.outcomes.append(
            Outcome(
                output.metrics,
                count_prompt_tokens(output, feature_rows),
                output.num_cached_tokens,
                self._num_tokens[index],
                request.params.n,
                request.params.max_tokens,
            )
        )
