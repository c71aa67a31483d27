"""The envelope around a route's choices, whole or streamed."""

import contextlib
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

from fastapi import Response

from headlong.inputs.text.sources import count_prompt_tokens
from headlong.server.body import Json
from headlong.server.generation import Generation
from headlong.server.openai.call import Call
from headlong.server.openai.errors import describe
from headlong.server.pieces import LazyArray, in_blocks
from headlong.server.responses import EventStream, event, event_pieces, respond_in_pieces
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError
from headlong.types.outputs import CompletionOutput, RequestOutput
from headlong.types.version import version

_FINGERPRINT = f"headlong-{version()}"


@dataclass(slots=True)
class ChoiceUpdate:
    """What is new in one choice."""

    index: int
    position: int  # of its prompt
    first: RequestOutput  # the first that came for that prompt, which holds the prompt's log-probs
    completion: CompletionOutput


class Format(Protocol):
    """How a route writes its choices. One serves one reply, and may keep state from chunk to chunk.

    What it returns may hold `LazyArray`s, and is written out before the next choice or chunk is asked for.
    """

    id_prefix: ClassVar[str]
    object: ClassVar[str]
    chunk_object: ClassVar[str]

    def preface(self, output: RequestOutput) -> Json:
        """Further fields for the reply, or for the first chunk of a stream."""

    def choice(self, update: ChoiceUpdate) -> Json: ...

    def chunks(self, update: ChoiceUpdate) -> Iterator[Json]: ...


class Reply:
    def __init__(self, generation: Generation, format: Format, call: Call) -> None:
        self._generation = generation
        self._format = format
        self._call = call
        self._usage = _Usage()
        self._firsts: dict[int, RequestOutput] = {}
        self._preface: Json | None = None  # until a stream's first update; empty once it has been sent
        self._head: Json = {
            "id": f"{format.id_prefix}-{current_trace().id}",
            "object": format.chunk_object if call.stream else format.object,
            "created": int(time.time()),
            "model": call.model.name,
            "system_fingerprint": _FINGERPRINT,
        }
        if call.names_tier:
            self._head["service_tier"] = "default"
        if "client_id" in call.request_options:
            self._head["client_id"] = call.request_options["client_id"]

    async def respond(self) -> Response:
        """Takes over the duty to close the generation."""
        if self._call.stream:
            return EventStream(self._events(), release=self._generation.aclose)
        updates = await self._collect()
        body = {"choices": LazyArray(map(self._format.choice, updates), batch=1), "usage": self._usage.to_json()}
        return await respond_in_pieces(self._head | body | self._format.preface(updates[0].first))

    async def first_choice(self) -> Json:
        """In place of `respond`, for a call that does not stream."""
        return self._format.choice((await self._collect())[0])

    async def _collect(self) -> list[ChoiceUpdate]:
        async with contextlib.aclosing(self._generation):
            updates = [update async for arrival in self._generation for update in self._split(*arrival)]
        return sorted(updates, key=lambda update: update.index)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        head = self._head | ({"usage": None} if self._call.include_usage else {})
        try:
            async for position, output in self._generation:
                updates = self._split(position, output)
                if self._preface is None:
                    self._preface = self._format.preface(output)
                if self._call.continuous_usage:
                    head["usage"] = self._usage.to_json()
                async for block in in_blocks(self._chunks(head, updates)):
                    yield block
            if self._call.include_usage:
                yield event(head | {"choices": [], "usage": self._usage.to_json()})
        except HeadlongError as error:  # the status has been sent
            current_trace().error = error
            _, body = describe(error)
            yield event(body)
        yield b"data: [DONE]\n\n"

    def _chunks(self, head: Json, updates: list[ChoiceUpdate]) -> Iterator[bytes]:
        for update in updates:
            for chunk in self._format.chunks(update):
                yield from event_pieces({**head, "choices": [chunk], **(self._preface or {})})
                self._preface = {}

    def _split(self, position: int, output: RequestOutput) -> list[ChoiceUpdate]:
        """Splits an output into an update for each choice, and adds its tokens to the usage."""
        if (first := self._firsts.setdefault(position, output)) is output:
            self._usage.prompt += count_prompt_tokens(output)
        if output.finished:
            self._usage.cached += output.num_cached_tokens
        updates, base = [], position * self._call.choices_per_prompt
        for completion in output.outputs:
            self._usage.completion += len(completion.token_ids)
            updates.append(ChoiceUpdate(base + completion.index, position, first, completion))
        return updates


@dataclass
class _Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0

    def to_json(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }
