"""The engine requests behind one HTTP request."""

import asyncio
from collections.abc import Sequence
from typing import Self

from headlong.api.async_llm import AsyncLLM, OutputStream
from headlong.server.errors import GenerationError
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Request


class Generation:
    """Yields each update with the index of its request, and raises if one fails. It must be closed."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self._streams: list[OutputStream] = []
        self._reads: dict[asyncio.Future[RequestOutput], int] = {}  # at most one for each stream
        self._arrived: asyncio.Queue[asyncio.Future[RequestOutput]] = asyncio.Queue()

    @classmethod
    async def start(cls, llm: AsyncLLM, requests: Sequence[Request]) -> Self:
        """Returns once all are queued. If one is refused, those before it are cancelled."""
        generation = cls(llm)
        try:
            for index, request in enumerate(requests):
                if index:
                    await asyncio.sleep(0)  # short prompts are tokenized in place, and there may be many
                generation._streams.append(await llm.submit(request))
                generation._read(index)
        except BaseException:
            await generation.aclose()
            raise
        return generation

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, RequestOutput]:
        if not self._reads:
            raise StopAsyncIteration
        read = await self._arrived.get()
        index, output = self._reads.pop(read), read.result()
        if output.error is not None:
            self._llm.check_health()
            raise GenerationError(output.error)
        if not output.finished:
            self._read(index)
        return index, output

    async def aclose(self) -> None:
        for read in self._reads:
            read.cancel()
        self._reads.clear()
        for stream in self._streams:
            await stream.aclose()

    def _read(self, index: int) -> None:
        read = asyncio.ensure_future(anext(self._streams[index]))
        read.add_done_callback(self._arrived.put_nowait)
        self._reads[read] = index
