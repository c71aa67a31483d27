"""The reply of /completion and /infill, whole or streamed."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from fastapi import Response

from headlong.server.body import Json
from headlong.server.call import Call
from headlong.server.events import Delta
from headlong.server.generation import Generation
from headlong.server.llama_cpp.body import NativeBody
from headlong.server.openai.reply import KEEP_ALIVE_SECONDS, write_error
from headlong.server.responses import EventStream, LazyArray, event, respond_in_pieces
from headlong.server.tracing import current_trace
from headlong.types.outputs import CompletionOutput

_Piece: TypeAlias = tuple[str, list[int]]  # new text, and its tokens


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


class _Choice:
    """Follows one of the `n` outputs, which the limits on lines may end before the engine does."""

    def __init__(self, index: int, body: NativeBody) -> None:
        self.index, self.num_tokens, self.ended = index, 0, body.only_reads
        self.stop: Json = {"stop_type": "limit", "stopping_word": ""}
        self._limits = LineLimits(body.n_indent, body.t_max_predict_ms / 1000)

    def take(self, completion: CompletionOutput) -> _Piece:
        if self.ended:
            return "", []
        text = self._limits.push(completion.text, time.monotonic())
        self.num_tokens += len(completion.token_ids)
        self.ended = self._limits.reached or completion.finished()
        if completion.finish_reason == "stop" and not self._limits.reached:
            word = completion.stop_reason if isinstance(completion.stop_reason, str) else ""
            self.stop = {"stop_type": "word" if word else "eos", "stopping_word": word}
        return text, completion.token_ids


class NativeReply:
    def __init__(self, body: NativeBody, call: Call, generation: Generation, *, truncated: bool) -> None:
        self._body, self._generation, self._truncated = body, generation, truncated
        self._model = call.request.lora or call.service.model_name
        self._trace = current_trace()
        self._choices = [_Choice(index, body) for index in range(call.request.params.n)]

    async def respond(self) -> Response:
        """Takes over the duty to close the generation. Several outputs come as a list."""
        generation = self._generation
        if self._body.stream:
            return EventStream(generation.stream(self._events, KEEP_ALIVE_SECONDS), generation.aclose, write_error)
        pieces: list[list[_Piece]] = [[] for _ in self._choices]
        async with contextlib.aclosing(generation):
            async for _, output in generation:
                for completion in output.outputs:
                    pieces[completion.index].append(self._take(completion))
        results = LazyArray(map(self._last, self._choices, pieces), batch=1)
        return await respond_in_pieces(results if len(pieces) > 1 else self._last(self._choices[0], pieces[0]))

    def _events(self, deltas: Iterator[Delta]) -> Iterator[bytes]:
        for delta in deltas:
            if any(piece := self._take(delta.completion)):
                yield event(self._part(self._choices[delta.index], *piece))
        if self._generation.finished:
            yield from (event(self._last(choice, [])) for choice in self._choices)

    def _take(self, completion: CompletionOutput) -> _Piece:
        piece = (choice := self._choices[completion.index]).take(completion)
        if choice.ended and all(each.ended for each in self._choices):
            self._generation.cancel()
        return piece

    def _part(self, choice: _Choice, text: str, tokens: list[int]) -> Json:
        counts = {"tokens_predicted": choice.num_tokens, "tokens_evaluated": self._generation.usage.prompt}
        return {"index": choice.index, "content": text, "tokens": tokens, "stop": False, **counts}

    def _last(self, choice: _Choice, pieces: list[_Piece]) -> Json:
        usage, times = self._generation.usage, self._trace.outcomes[-1].metrics
        end = times.finished_time or times.arrival_time
        first = times.first_token_time or end
        timings = {
            "cache_n": usage.cached,
            **_timings("prompt", usage.prompt - usage.cached, first - (times.first_scheduled_time or first)),
            **_timings("predicted", choice.num_tokens, end - first),
        }
        tokens = [id for _, ids in pieces for id in ids] if self._body.return_tokens else []
        whole = self._part(choice, "".join(text for text, _ in pieces), tokens) | choice.stop
        whole |= {"stop": True, "model": self._model, "timings": timings, "truncated": self._truncated}
        whole |= {"tokens_cached": usage.prompt + choice.num_tokens}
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
