"""Run a batch of prompts to the end."""

import dataclasses
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from headlong.api.executor import ThreadedEngine
from headlong.api.outputs import OutputBuilder
from headlong.types.errors import QueueFullError, RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Prompt, Request, SamplingParams

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


class LLM(ThreadedEngine):
    def generate(
        self,
        prompts: Prompt | Request | Iterable[Prompt | Request],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order. A bad prompt raises ValueError before any has run.

        `sampling_params` is one for all or one for each; a `Request` brings its own. `use_tqdm` shows progress when
        standard error is a terminal.
        """
        items = _as_list(prompts)
        params = _one_each(sampling_params, len(items))
        requests = [
            dataclasses.replace(item, streaming=False) if isinstance(item, Request) else Request(item, own)
            for item, own in zip(items, params, strict=True)
        ]
        prepared = [self._client.prepare(request) for request in requests]
        outputs = {}
        with _progress(use_tqdm) as progress:
            task = progress.add_task("Generating", total=len(prepared))
            for output in self._run(prepared):
                outputs[output.request_id] = output
                progress.advance(task)
        return [outputs[builder.job.id] for builder in prepared]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, through the model's chat template."""
        tokenizer = self._client.jobs.require_tokenizer("messages")
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        prompts = [
            tokenizer.encode_chat(chat, add_generation_prompt=add_generation_prompt, **(chat_template_kwargs or {}))
            for chat in conversations
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def _run(self, prepared: list[OutputBuilder]) -> Iterator[RequestOutput]:
        """Yields outputs as they finish, keeping the queue as full as it may be."""
        unsent = deque(prepared)
        open_ids: set[int] = set()
        try:
            while unsent or open_ids:
                if batch := [unsent.popleft() for _ in range(min(len(unsent), self._client.capacity - len(open_ids)))]:
                    try:
                        self._submit(batch)
                        open_ids.update(builder.job.id for builder in batch)
                    except QueueFullError:  # other threads hold part of the queue
                        if not open_ids:
                            raise
                        unsent.extendleft(reversed(batch))
                for output in self._mailbox.take(open_ids, None):
                    open_ids.remove(output.request_id)
                    yield output
        finally:  # an interrupt leaves nothing running
            for request_id in open_ids:
                self._client.cancel(request_id)
                self._mailbox.discard(request_id)


def _as_list(prompts: Any) -> list[Prompt | Request]:
    if hasattr(prompts, "tolist"):  # an array or a tensor
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def _one_each(params: Params, count: int) -> Sequence[Any]:
    if not isinstance(params, Sequence):
        return [SamplingParams() if params is None else params] * count
    if len(params) != count:
        raise RequestError("sampling_params", f"has {len(params)} entries for {count} prompts")
    return params


def _progress(enabled: bool) -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(
        *columns, console=console, disable=not (enabled and console.is_terminal), transient=True, refresh_per_second=4
    )
