"""Turns each line of input into the fields of its result, in Headlong's form or OpenAI's to match the line."""

import asyncio
from collections.abc import AsyncGenerator, Iterable

from headlong.api.async_llm import LONG_PROMPT, AsyncLLM
from headlong.api.threads import run_by_size
from headlong.cli.batch import openai_form
from headlong.cli.batch.lines import Line, PromptFile
from headlong.cli.batch.pooled import pooled_fields, read_pooling_request
from headlong.cli.batch.records import Defaults, Record, parse_record, read_request
from headlong.cli.batch.results import Json, find_problem, output_fields, refusal_fields
from headlong.types.errors import ContextLengthError, ModelError, QueueFullError, RequestError

# Open requests for each one that can run: enough that the batch never waits for the file, and no more, to save memory.
_READ_AHEAD = 4
_RETRY_SECONDS = 0.05


class BatchRunner:
    def __init__(self, llm: AsyncLLM, prompts: PromptFile, defaults: Defaults, max_queued: int) -> None:
        self._llm = llm
        self._prompts = prompts
        self._defaults = defaults
        self._openai = openai_form.OpenAiForm(llm, defaults)
        self._capacity = llm.info.limits.max_num_seqs + max_queued
        self._window = min(_READ_AHEAD * llm.info.limits.max_num_seqs, self._capacity)
        self._open: dict[asyncio.Task[Json], tuple[Line, int]] = {}  # each line, with its number of prompts
        self._num_open_prompts = 0
        self._finished: asyncio.Queue[asyncio.Task[Json]] = asyncio.Queue()

    async def run(self, lines: Iterable[Line]) -> AsyncGenerator[tuple[Line, Json], None]:
        """Yields each line once, as it finishes. Raises if the engine dies, since that is no line's fault."""
        try:
            for line in lines:
                try:
                    record = parse_record(line, self._prompts.format)
                except RequestError as error:
                    yield line, self._refuse_unread(line, str(error))
                    continue
                size = openai_form.count_prompts(record)
                while self._open and self._num_open_prompts + size > self._window:
                    yield await self._collect()
                task = asyncio.create_task(self._answer(record, size, len(line.text)))
                task.add_done_callback(self._finished.put_nowait)
                self._open[task] = line, size
                self._num_open_prompts += size
            while self._open:
                yield await self._collect()
        finally:
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)

    async def _collect(self) -> tuple[Line, Json]:
        task = await self._finished.get()
        line, size = self._open.pop(task)
        self._num_open_prompts -= size
        if find_problem(fields := task.result()) is not None:
            self._llm.check_health()
        return line, fields

    async def _answer(self, record: Record, size: int, length: int) -> Json:
        is_openai = openai_form.is_meant(record)
        try:
            if size > self._capacity:
                raise RequestError("prompt", f"lists {size} prompts, too many for --max-queued-requests")
            while True:
                try:
                    return await (self._openai.answer(record) if is_openai else self._generate(record, length))
                except QueueFullError:  # a refused line's cancelled prompts stay queued for a step
                    await asyncio.sleep(_RETRY_SECONDS)
        except (RequestError, ModelError) as error:
            if is_openai:
                return openai_form.refuse(record, str(error))
            return refusal_fields(record.get("id"), str(error), overflows=isinstance(error, ContextLengthError))

    async def _generate(self, record: Record, length: int) -> Json:
        if pooler := self._llm.info.model.pooler:
            request = read_pooling_request(record, self._defaults, self._llm, pooler)
        elif length < LONG_PROMPT:
            request = read_request(record, self._defaults, self._llm)
        else:
            request = await run_by_size(length, read_request, record, self._defaults, self._llm)
        [output] = [output async for output in self._llm.generate(request)]
        return pooled_fields(record.get("id"), output, pooler) if pooler else output_fields(record.get("id"), output)

    def _refuse_unread(self, line: Line, problem: str) -> Json:
        """A line that does not parse has no form of its own, so it takes the one that its reader likely expects."""
        is_openai = self._prompts.format != "text" and '"custom_id"' in self._prompts.first.text + line.text
        return openai_form.refuse({}, problem) if is_openai else refusal_fields(None, problem)
