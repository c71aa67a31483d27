"""Replies that are one answer, as a list of blocks: thoughts, texts and tool calls. A stream opens and closes each.

OpenAI's Responses and Anthropic's Messages are of this kind.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

import msgspec
from fastapi import Response

from headlong.inputs.text.thoughts import ThoughtTracker, find_thought
from headlong.server.body import Json, doc
from headlong.server.call import Call
from headlong.server.events import Delta, Part, TokenUsage
from headlong.server.generation import Generation
from headlong.server.openai.body import OpenAiBody
from headlong.server.responses import EventStream, encode, in_blocks, respond_in_blocks
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError, RequestError

PING_SECONDS = 3.0  # below the shortest read timeout that clients have by default

_SEAL = "headlong."
_CHAT_ONLY = {"n": 1, "echo": False, "exclude_input_from_output": True, "prompt_logprobs": None, "logprobs": None}


class OneAnswerBody(OpenAiBody):
    """Takes a chat's sampling fields, other than those whose results such a reply has no place for."""

    chat_template_kwargs: Annotated[Json | None, doc("Variables for the chat template")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.given(_CHAT_ONLY).items():
            if value != _CHAT_ONLY[name]:
                raise RequestError(name, "is not supported on this route; use /v1/chat/completions")


@dataclass(slots=True)
class AnswerBlock:
    kind: Literal["reasoning", "content", "call"]
    index: int
    name: str = ""  # of the tool that it calls
    call_id: str = ""
    is_cut: bool = False  # the output ended inside it
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(ABC):
    """A subclass writes one protocol's events, and gathers its whole reply from them, so the two cannot differ.

    Its methods may run in the thread that writes replies.
    """

    numbers_events: ClassVar[bool] = False

    def __init__(self, call: Call, *, only_prefills: bool) -> None:
        """With `only_prefills`, the one token that the engine gives is dropped."""
        self.model = call.request.lora or call.service.model_name
        self.usage = TokenUsage(prompt=len(call.request.prompt))
        self.block: AnswerBlock | None = None  # the open one
        self._streams = call.request.streaming
        self._only_prefills = only_prefills
        self._trace = current_trace()
        thought = find_thought(call.request.markup)
        self._thought = thought and ThoughtTracker(call.tokenizer, thought)
        self._num_events = 0

    @abstractmethod
    def start(self) -> Iterable[Json]: ...

    @abstractmethod
    def open(self, block: AnswerBlock) -> Iterable[Json]: ...

    @abstractmethod
    def extend(self, block: AnswerBlock, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def close(self, block: AnswerBlock) -> Iterable[Json]: ...

    @abstractmethod
    def finish(self, last: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def ping(self) -> Json:
        """An event that changes nothing. Some clients' idle timers do not count a comment."""

    @abstractmethod
    def fail(self, error: HeadlongError) -> Json: ...

    @property
    def num_thought_tokens(self) -> int:
        return self._thought.num_tokens if self._thought else 0

    async def respond(self, generation: Generation) -> Response:
        """Takes over the duty to close the generation."""
        if not self._streams:
            return await respond_in_blocks(in_blocks(self._write_whole(await generation.collect())))
        events = generation.stream(
            lambda deltas: self._write(event for delta in deltas for event in self.read(delta)),
            PING_SECONDS,
            ping=lambda: b"".join(self._write([self.ping()])),
        )
        return EventStream(events, generation.aclose, lambda error: b"".join(self._write([self.fail(error)])))

    def read(self, delta: Delta) -> Iterator[Json]:
        self.usage.cached = delta.first.num_cached_tokens
        if not self._only_prefills:
            self._count(delta.completion.token_ids)
            for part in delta.parts:
                yield from self._add(part) if part.text else ()
        if delta.finish_reason:
            if self.block:
                self.block.is_cut = delta.finish_reason not in ("stop", "tool_calls")
                yield from self.close(self.block)
            yield from self.finish(delta)

    def _count(self, tokens: list[int]) -> None:
        self.usage.completion += len(tokens)
        for token in tokens:
            if not self._thought or self._thought.is_over:
                return
            self._thought.push(token)

    def _add(self, part: Part) -> Iterator[Json]:
        block, kind = self.block, "call" if part.kind in ("name", "arguments") else part.kind
        if block is None or block.kind != kind or part.kind == "name":
            yield from self.close(block) if block else ()
            block = self.block = AnswerBlock(kind, block.index + 1 if block else 0)
            if part.kind == "name":
                block.name, block.call_id = part.text, part.call_id
            yield from self.open(block)
        if part.kind != "name":
            block.pieces.append(part.text)
            yield from self.extend(block, part.text)

    def _write_whole(self, deltas: Iterator[Delta]) -> Iterator[bytes]:
        for delta in deltas:
            yield from (b"" for _ in self.read(delta))
        yield from encode(self.whole())

    def _write(self, events: Iterable[Json]) -> Iterator[bytes]:
        """The start waits for the first other event, by when the prompt's cache hit is usually known."""
        for event in events:
            for each in [event] if self._num_events else [*self.start(), event]:
                number = {"sequence_number": self._num_events} if self.numbers_events else {}
                self._num_events += 1
                yield from encode(each | number, b"event: " + each["type"].encode() + b"\ndata: %b\n\n")


def arguments_as_object(arguments: str) -> Json:
    """Broken JSON is wrapped in an object, as Anthropic advises, so that no tool runs on a part of its arguments."""
    try:
        return msgspec.json.decode(arguments or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {"INVALID_JSON": arguments}


def seal(thought: str) -> str:
    """For the opaque field in which a client carries a thought back. It is not secret, and needs no key to outlast."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


def unseal(path: str, sealed: str) -> str:
    """Another server's is empty, since only that server can read it."""
    try:
        return base64.b64decode(sealed[len(_SEAL) :], validate=True).decode() if sealed.startswith(_SEAL) else ""
    except ValueError:
        raise RequestError(path, "is damaged; send it back as it came") from None
