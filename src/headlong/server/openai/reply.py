"""OpenAI's envelope around a route's choices, whole or streamed, and its errors."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from fastapi import Response

from headlong.server.body import Json
from headlong.server.call import Call
from headlong.server.errors import classify
from headlong.server.events import Delta, TokenUsage
from headlong.server.generation import Generation
from headlong.server.openai.body import OpenAiBody, StreamOptions
from headlong.server.responses import EventStream, LazyArray, event, event_pieces, respond_in_pieces
from headlong.server.tracing import current_trace
from headlong.types.errors import ContextLengthError, HeadlongError, RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.version import version

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE_SECONDS = 10.0
_FINGERPRINT = f"headlong-{version()}"


class Reply(ABC):
    """A subclass writes one route's choices, and may keep state from chunk to chunk.

    What it returns may hold `LazyArray`s, and is written out before the next choice or chunk is asked for.
    """

    id_prefix: ClassVar[str]
    object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAiBody, call: Call) -> None:
        self._streams = body.stream
        self._options = body.stream_options or StreamOptions()
        self._has_begun = False
        self._head: Json = {
            "id": f"{self.id_prefix}-{current_trace().id}",
            "object": self.chunk_object if body.stream else self.object,
            "created": int(time.time()),
            "model": call.request.lora or call.service.model_name,
            "system_fingerprint": _FINGERPRINT,
            **({} if body.service_tier is None else {"service_tier": "default"}),
            **body.given(["client_id"]),
        }

    @abstractmethod
    def choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def chunks(self, delta: Delta) -> Iterator[Json]: ...

    def preface(self, output: RequestOutput) -> Json:
        """Further fields for the reply, or for the first chunk of a stream."""
        return {}

    async def respond(self, generation: Generation) -> Response:
        """Takes over the duty to close the generation."""
        if self._streams:
            blocks = generation.stream(lambda deltas: self._events(generation, deltas), KEEP_ALIVE_SECONDS)
            return EventStream(blocks, generation.aclose, write_error, end=DONE)
        choices = LazyArray(map(self.choice, await generation.collect()), batch=1)
        body = {"choices": choices, "usage": _usage(generation.usage)}
        return await respond_in_pieces(self._head | body | self.preface(generation.firsts[0]))

    def _events(self, generation: Generation, deltas: Iterator[Delta]) -> Iterator[bytes]:
        if self._options.continuous_usage_stats:
            self._head["usage"] = _usage(generation.usage)
        elif self._options.include_usage:
            self._head["usage"] = None
        for delta in deltas:
            for chunk in self.chunks(delta):
                preface = {} if self._has_begun else self.preface(delta.first)
                self._has_begun = True
                yield from event_pieces({**self._head, "choices": [chunk], **preface})
        if generation.finished and self._options.include_usage:
            yield event(self._head | {"choices": [], "usage": _usage(generation.usage)})


def write_error(error: HeadlongError) -> bytes:
    return event(describe_error(error)[1])


def describe_error(error: Exception) -> tuple[int, Json]:
    status, code, message = classify(error)
    if isinstance(error, ContextLengthError):  # LangChain looks for the code, and OpenAI's client shows it only this
        message += f" [{code}]"
    param = error.field if isinstance(error, RequestError) else "model" if code == "model_not_found" else None
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _usage(usage: TokenUsage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
