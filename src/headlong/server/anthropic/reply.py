"""Anthropic's message, whole or as events, and its errors."""

import secrets
from collections.abc import Iterator

from headlong.server.anthropic.body import MessagesBody
from headlong.server.blocks import AnswerBlock, BlockReply, arguments_as_object, seal
from headlong.server.body import Json
from headlong.server.call import Call
from headlong.server.errors import classify
from headlong.server.events import Delta
from headlong.server.tracing import current_trace
from headlong.types.errors import ContextLengthError, HeadlongError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, body: MessagesBody, call: Call) -> None:
        super().__init__(call, only_prefills=body.max_tokens == 0)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._max_tokens = body.max_tokens
        self._context = call.service.llm.info.limits.max_model_len
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._content: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        message = self._message([], dict.fromkeys(self._stop))
        yield {"type": "message_start", "message": message | {"usage": self._input_usage() | {"output_tokens": 0}}}

    def open(self, block: AnswerBlock) -> Iterator[Json]:
        empty = self._describe(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def extend(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        if not (block.kind == "reasoning" and self._hides_thoughts):
            kind, field = _DELTAS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def close(self, block: AnswerBlock) -> Iterator[Json]:
        self._content.append(whole := self._describe(block))
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": whole["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def finish(self, last: Delta) -> Iterator[Json]:
        reason = self._stop_reason(last)
        self._stop = {
            "stop_reason": reason,
            "stop_sequence": last.completion.stop_reason if reason == "stop_sequence" else None,
        }
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message(self._content, self._stop) | {"usage": self._usage()}

    def ping(self) -> Json:
        return {"type": "ping"}

    def fail(self, error: HeadlongError) -> Json:
        return describe_error(error)[1]

    def _message(self, content: list[Json], stop: Json) -> Json:
        return {"id": self._id, "type": "message", "role": "assistant", "model": self.model, "content": content, **stop}

    def _describe(self, block: AnswerBlock) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {
                "type": "tool_use",
                "id": block.call_id,
                "name": block.name,
                "input": arguments_as_object(block.text),
            }
        shown, hidden = ("", block.text) if self._hides_thoughts else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": seal(hidden)}

    def _stop_reason(self, last: Delta) -> str:
        usage = self.usage
        match last.finish_reason:
            case _ if not self._max_tokens:
                return "max_tokens"
            case "tool_calls":
                return "tool_use"
            case "stop":
                return "stop_sequence" if isinstance(last.completion.stop_reason, str) else "end_turn"
            case "timeout":
                return "pause_turn"
        fills_context = usage.completion < self._max_tokens and usage.prompt + usage.completion >= self._context
        return "model_context_window_exceeded" if fills_context else "max_tokens"

    def _input_usage(self) -> Json:
        """The three counts add up to the prompt. Every prompt is cached, so none is counted as a write."""
        prompt, cached = self.usage.prompt, self.usage.cached
        return {"input_tokens": prompt - cached, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}

    def _usage(self) -> Json:
        details = {"thinking_tokens": self.num_thought_tokens}
        return self._input_usage() | {"output_tokens": self.usage.completion, "output_tokens_details": details}


def describe_error(error: Exception) -> tuple[int, Json]:
    status, _, message = classify(error)
    if isinstance(error, ContextLengthError):  # clients know an overflow by these words, and then compact
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}, "request_id": current_trace().id}
