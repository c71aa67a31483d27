"""The reply of /completion and /infill, whole or streamed."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from fastapi import Response

from headlong.server.body import Json
from headlong.server.call import Call
from headlong.server.events import Delta
from headlong.server.generation import Generation
from headlong.server.llama_cpp.body import NativeBody
from headlong.server.openai.reply import KEEP_ALIVE_SECONDS, write_error
from headlong.server.responses import EventStream, JsonResponse, event
from headlong.server.tracing import current_trace
from headlong.types.outputs import CompletionOutput


class LineLimits:
    """Ends a text at a new line that is indented too little, or at a line's end once its time is up."""

    def __init__(self, least_indent: int, most_seconds: float) -> None:
        self.reached = False
        self._least_indent = least_indent
        self._most_seconds = most_seconds
        self._began: float | None = None
        self._indent: int | None = None  # of a new line that has had only white space

    def push(self, text: str, now: float) -> str:
        """Returns the part of the text that is kept."""
        self._began = now if self._began is None else self._began
        is_late = 0 < self._most_seconds < now - self._began
        for at, char in enumerate(text):
            if self._indent is not None and char in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                self.reached = True
                return text[:at]
            elif char == "\n" and is_late:
                self.reached = True
                return text[: at + 1]
            else:
                self._indent = 0 if char == "\n" else None
        return text


class NativeReply:
    def __init__(self, body: NativeBody, call: Call, generation: Generation, *, truncated: bool) -> None:
        self._body, self._generation, self._truncated = body, generation, truncated
        self._model = call.request.lora or call.service.model_name
        self._limits = LineLimits(body.n_indent, body.t_max_predict_ms / 1000)
        self._limits.reached = body.only_reads
        self._num_tokens = 0
        self._stop: Json = {"stop_type": "limit", "stopping_word": ""}

    async def respond(self) -> Response:
        """Takes over the duty to close the generation."""
        generation = self._generation
        if self._body.stream:
            return EventStream(generation.stream(self._events, KEEP_ALIVE_SECONDS), generation.aclose, write_error)
        async with contextlib.aclosing(generation):
            parts = [self._take(each) async for _, output in generation for each in output.outputs]
        tokens = [id for _, ids in parts for id in ids] if self._body.return_tokens else []
        return JsonResponse(self._last("".join(text for text, _ in parts), tokens))

    def _events(self, deltas: Iterator[Delta]) -> Iterator[bytes]:
        for text, tokens in (self._take(delta.completion) for delta in deltas):
            if text or tokens:
                yield event(self._part(text, tokens))
        if self._generation.finished:
            yield event(self._last("", []))

    def _take(self, completion: CompletionOutput) -> tuple[str, list[int]]:
        if self._limits.reached:  # what was under way when the request was cancelled
            return "", []
        text = self._limits.push(completion.text, time.monotonic())
        self._num_tokens += len(completion.token_ids)
        if self._limits.reached:
            self._generation.cancel()
        elif completion.finish_reason == "stop":
            word = completion.stop_reason if isinstance(completion.stop_reason, str) else ""
            self._stop = {"stop_type": "word" if word else "eos", "stopping_word": word}
        return text, completion.token_ids

    def _part(self, text: str, tokens: list[int]) -> Json:
        counts = {"tokens_predicted": self._num_tokens, "tokens_evaluated": self._generation.usage.prompt}
        return {"index": 0, "content": text, "tokens": tokens, "stop": False, **counts}

    def _last(self, text: str, tokens: list[int]) -> Json:
        usage, times = self._generation.usage, current_trace().outcomes[-1].metrics
        end = times.finished_time or times.arrival_time
        first = times.first_token_time or end
        timings = {
            "cache_n": usage.cached,
            **_timings("prompt", usage.prompt - usage.cached, first - (times.first_scheduled_time or first)),
            **_timings("predicted", self._num_tokens, end - first),
        }
        whole = self._part(text, tokens) | self._stop | {"stop": True, "model": self._model, "timings": timings}
        whole |= {"truncated": self._truncated, "tokens_cached": usage.prompt + self._num_tokens}
        wanted = self._body.response_fields
        return {path: value for path in wanted if (value := _find(whole, path)) is not None} if wanted else whole


def _timings(stage: str, count: int, seconds: float) -> Json:
    return {
        f"{stage}_n": count,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / count if count else 0.0,
        f"{stage}_per_second": count / seconds if seconds else 0.0,
    }


def _find(value: Any, path: str) -> Any:
    for name in path.split("/"):
        value = value.get(name) if isinstance(value, dict) else None
    return value
