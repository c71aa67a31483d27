"""Stream outputs into asyncio, from an engine in a process of its own."""

import asyncio
import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future
from typing import Any, Self

from headlong.api.client import Client, ModelName
from headlong.api.frontend import Frontend, streamed_request
from headlong.api.names import RequestNames
from headlong.api.outputs import OutputBuilder, merge_updates
from headlong.api.threads import run_by_size, size_of
from headlong.types.errors import EngineError, RequestError
from headlong.types.messages import Pause, Resume, StepTiming, Update
from headlong.types.outputs import RequestOutput
from headlong.types.requests import GRAMMAR_FIELDS, AdapterSource, Prompt, Request, SamplingParams

LONG_PROMPT = 2048  # characters or tokens; checking a longer prompt would block the event loop
_SLOW_PARAMS = (*GRAMMAR_FIELDS, "structured_outputs", "bad_words", "logit_bias", "embedding_bias", "stop_words")
_MAX_UNREAD = 512  # updates of one stream
_LONG_UPDATE = 256  # tokens; building an output from more would block the event loop


class AsyncLLM(Frontend):
    def __init__(self, model: ModelName, **options: Any) -> None:
        """Blocks until `model` is loaded: a Hugging Face id, a folder or a GGUF file. Keywords are engine options."""
        self._dispatcher = _Dispatcher()
        self._names = RequestNames[Future[OutputStream]]()
        self._client = Client(model, options, self._dispatcher.deliver, own_process=True)
        weakref.finalize(self, self._client.close)

    async def generate(
        self,
        prompt: Prompt | Request,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: AdapterSource | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the updates of a bare prompt, or of a `Request`: only its last one unless it is `streaming`.

        `request_id` names it in its outputs, and for `abort`. A lower `priority` goes first.
        The first iteration raises ValueError for a bad request, and QueueFullError. Closing the iterator, or
        cancelling the task that waits on it, cancels the request.
        """
        if not isinstance(prompt, Request):
            request = streamed_request(prompt, sampling_params, lora_request, priority)
        elif sampling_params is None and lora_request is None and not priority:
            request = prompt
        else:
            raise RequestError("prompt", "is a Request, so its parameters, adapter and priority belong in it")
        self._names.add(request_id, submitted := Future[OutputStream]())  # an abort may come during the submit
        try:
            async with contextlib.aclosing(await self.submit(request)) as updates:
                submitted.set_result(updates)
                async for output in updates:
                    output.request_id = output.request_id if request_id is None else request_id
                    yield output
        finally:
            self._names.remove(request_id, submitted)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends the requests that `generate` was given these ids for. The last output of each says `cancelled`."""
        for submitted in self._names.find(request_id):
            submitted.add_done_callback(lambda stream: stream.result().cancel())

    async def reset_prefix_cache(self) -> bool:
        """No later request reuses what an earlier one has cached. This always succeeds."""
        self._client.inputs.reset_prefix_cache()
        return True

    async def submit(self, request: Request, *, coalesce: bool = False, packed: bool = False) -> "OutputStream":
        """Like `generate`, but returns once the request is queued, so that a refusal comes before any waiting.

        With `coalesce`, updates that have piled up are yielded as one, so a busy reader falls no further behind.
        With `packed`, log-probs come in a sequence that makes each dict when it is read, in a tenth of the memory.
        """
        if _is_quick_to_check(request):
            prepared = self._client.check(request)
        else:
            prepared = await run_by_size(size_of(request), self._client.check, request)
        if prepared.grammar:
            await prepared.grammar.ready(prepared.engine_request.deadline)
        self._client.accept(request, prepared)
        stream = OutputStream(self._client, self._dispatcher, prepared.builder, coalesce=coalesce, packed=packed)
        try:
            self._client.submit([prepared])
        except BaseException:
            await stream.aclose()
            raise
        return stream

    def check_health(self, stall_seconds: float = math.inf) -> None:
        """Raises EngineError if the engine has stopped, or has had work for this long without finishing a step."""
        if self._client.failure:
            raise EngineError(self._client.failure)
        if (seconds := self._client.silent_seconds) > stall_seconds:
            raise EngineError(f"the engine has not finished a step for {seconds:.0f} s")

    def watch_steps(self, watcher: Callable[[StepTiming], None]) -> None:
        """`watcher` is called from a background thread after each step, and must be quick. Its errors are logged."""
        self._client.step_watchers.append(watcher)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)


AsyncLLMEngine = AsyncLLM


def _is_quick_to_check(request: Request) -> bool:
    if not isinstance(request, Request) or not isinstance(request.prompt, str | list):
        return False
    slow = [
        request.lora,
        request.prompt_embedding_table,
        request.draft_logits,
        request.encoder_features,
        request.multi_modal_data,
        request.decoder_prompt,
        *(getattr(request.params, name, None) for name in _SLOW_PARAMS),
    ]
    return size_of(request) < LONG_PROMPT and all(value is None for value in slow)


class OutputStream:
    """One request's updates. `aclose` cancels the request if it has not ended.

    Backpressure: the request is paused while too many updates are unread.
    """

    def __init__(
        self, client: Client, dispatcher: "_Dispatcher", builder: OutputBuilder, *, coalesce: bool, packed: bool
    ) -> None:
        self.request_id = builder.engine_request.id
        self.loop = asyncio.get_running_loop()
        self._client = client
        self._dispatcher = dispatcher
        self._builder = builder
        self._coalesce = coalesce
        self._packed = packed
        self._building: asyncio.Future[RequestOutput] | None = None
        self._held_back = False
        self._unread: list[Update] = []
        self._arrived = asyncio.Event()
        self._closed = False
        dispatcher.streams[self.request_id] = self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        self._client.check_process()
        if self._building is None:
            await self._arrived.wait()
        if self._closed:
            raise StopAsyncIteration
        if self._building is None and _count_tokens(updates := self._take_updates()) <= _LONG_UPDATE:
            output = self._build(updates)
        else:
            # A reader that is cancelled meanwhile, as by a timeout, finds the output at its next read.
            self._building = self._building or self.loop.run_in_executor(None, self._build, updates)
            output = await asyncio.shield(self._building)
            self._building = None
        if output.finished:
            await self.aclose()
        return output

    def cancel(self) -> None:
        """Ends the request. Unlike after `aclose`, its last update can still be read."""
        self._client.cancel(self.request_id)

    async def aclose(self) -> None:
        self._closed = True
        self._arrived.set()  # another task may be waiting
        self._dispatcher.streams.pop(self.request_id, None)
        self.cancel()

    def receive(self, update: Update) -> None:
        self._unread.append(update)
        self._arrived.set()
        if len(self._unread) >= _MAX_UNREAD and not self._held_back:
            self._held_back = True
            self._client.send_if_open(Pause(self.request_id))

    def _take_updates(self) -> list[Update]:
        # An error is yielded alone, so that a reader who stops at it has seen all earlier output. So is the
        # timeout that the client reports for a hung engine, which has no parts to merge.
        is_apart = self._unread[-1].error is not None or not self._unread[-1].parts
        count = max(1, len(self._unread) - is_apart) if self._coalesce else 1
        updates, self._unread = self._unread[:count], self._unread[count:]
        if not self._unread:
            self._arrived.clear()
            if self._held_back:
                self._held_back = False
                self._client.send_if_open(Resume(self.request_id))
        return updates

    def _build(self, updates: list[Update]) -> RequestOutput:
        return self._builder.build(merge_updates(updates), packed=self._packed)


def _count_tokens(updates: list[Update]) -> int:
    scores = len(updates[0].prompt_scores or ())
    return scores + sum(len(part.tokens) for update in updates for part in update.parts)


class _Dispatcher:
    """Passes updates from the client's background thread to the waiting event loops, with one wake-up per step."""

    def __init__(self) -> None:
        self.streams: dict[int, OutputStream] = {}

    def deliver(self, updates: list[Update]) -> None:
        by_loop = defaultdict(list)
        for update in updates:
            if stream := self.streams.get(update.id):
                by_loop[stream.loop].append((stream, update))
        for loop, deliveries in by_loop.items():
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(self._fill, deliveries)

    @staticmethod
    def _fill(deliveries: list[tuple[OutputStream, Update]]) -> None:
        for stream, update in deliveries:
            stream.receive(update)
