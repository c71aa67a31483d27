"""The envelope around a route's choices, whole or streamed."""

import contextlib
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

from fastapi import Response

from headlong.server.generation import Generation
from headlong.server.openai.call import Call
from headlong.server.openai.errors import describe
from headlong.server.responses import EventStream, JsonResponse, event
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError
from headlong.types.outputs import CompletionOutput, Logprob, RequestOutput

Json: TypeAlias = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # what OpenAI writes for minus infinity, which JSON lacks


class Format(Protocol):
    """How a route writes its choices. One serves one reply, and may keep state from chunk to chunk."""

    id_prefix: ClassVar[str]
    object: ClassVar[str]
    chunk_object: ClassVar[str]

    def choice(self, index: int, prompt: list[int], completion: CompletionOutput) -> Json: ...

    def chunks(self, index: int, prompt: list[int], update: CompletionOutput) -> Iterator[Json]: ...


class Reply:
    def __init__(self, generation: Generation, format: Format, call: Call) -> None:
        self._generation = generation
        self._format = format
        self._call = call
        self._usage = _Usage()
        self._head = {
            "id": f"{format.id_prefix}-{current_trace().id}",
            "object": format.chunk_object if call.stream else format.object,
            "created": int(time.time()),
            "model": call.model.name,
        }

    async def respond(self) -> Response:
        """Takes over the duty to close the generation."""
        if self._call.stream:
            return EventStream(self._events(), release=self._generation.aclose)
        async with contextlib.aclosing(self._generation):
            choices = [self._format.choice(*update) async for update in self._updates()]
        choices.sort(key=lambda choice: choice["index"])
        return JsonResponse(self._head | {"choices": choices, "usage": self._usage.to_json()})

    async def _events(self) -> AsyncGenerator[bytes, None]:
        head = self._head | ({"usage": None} if self._call.include_usage else {})
        try:
            async for update in self._updates():
                if events := [event(head | {"choices": [chunk]}) for chunk in self._format.chunks(*update)]:
                    yield b"".join(events)
            if self._call.include_usage:
                yield event(head | {"choices": [], "usage": self._usage.to_json()})
        except HeadlongError as error:  # the status has been sent
            current_trace().error = error
            _, body = describe(error)
            yield event(body)
        yield b"data: [DONE]\n\n"

    async def _updates(self) -> AsyncGenerator[tuple[int, list[int], CompletionOutput], None]:
        async for position, output in self._generation:
            self._usage.add(output)
            for completion in output.outputs:
                yield position * self._call.choices_per_prompt + completion.index, output.prompt_token_ids, completion


@dataclass
class _Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0

    def add(self, output: RequestOutput) -> None:
        self.completion += sum(len(completion.token_ids) for completion in output.outputs)
        if output.finished:
            self.prompt += len(output.prompt_token_ids)
            self.cached += output.num_cached_tokens

    def to_json(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _LEAST_LOGPROB)
