"""A response, whole or as events."""

import contextlib
import dataclasses
import json
import re
import secrets
import time
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from headlong.inputs.text.thoughts import ContentFilter
from headlong.server.blocks import AnswerBlock, BlockReply, arguments_as_object, seal
from headlong.server.body import Json
from headlong.server.errors import classify
from headlong.server.events import Delta
from headlong.server.openai import logprobs
from headlong.server.openai_responses.store import StoredResponse, item_id
from headlong.server.openai_responses.turn import Turn
from headlong.types.errors import HeadlongError

# For each type of item: the start of its id, and the events in which its text comes, with the field that has it whole.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", ""),
}
_SENT_WHOLE = ("custom_tool_call", "tool_search_call")
_BEGUN_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*("(?:[^"\\]++|\\[^u]|\\u\w{4})*+)')


class ResponseReply(BlockReply):
    numbers_events: ClassVar = True

    def __init__(self, turn: Turn) -> None:
        super().__init__(call := turn.call, only_prefills=turn.body.only_prefills)
        self._turn, self._tokenizer = turn, call.tokenizer
        self._id = f"resp_{secrets.token_hex(20)}"  # not the request's id, which a caller may choose
        self._head = {"id": self._id, "object": "response", "model": self.model, **_repeat_settings(turn)}
        self._output: list[bytes] = []
        self._final: Json = {}
        self._content: ContentFilter[logprobs.Entries] | None = (
            ContentFilter(call.tokenizer, call.request.markup) if turn.body.has_logprobs else None
        )
        self._unsent_logprobs: list[msgspec.Raw] = []
        self._logprobs: list[msgspec.Raw] = []  # of the open message

    def read(self, delta: Delta) -> Iterator[Json]:
        if self._content:
            steps = zip(delta.completion.token_ids, delta.completion.logprobs or [], strict=True)
            for step in self._content.select(steps, last=delta.finish_reason is not None):
                entry = logprobs.describe_step(self._tokenizer, *step, self._turn.body.top_logprobs)
                self._unsent_logprobs.append(msgspec.Raw(msgspec.json.encode(entry)))
        yield from super().read(delta)

    def start(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress", output=[])}

    def open(self, block: AnswerBlock) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        empty: Json = {"content": []} if "content" in item else {}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item | empty}
        for part in item.get("content", ()):
            yield self._about(block, "response.content_part.added") | {"part": part}

    def extend(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        if (kind := self._type(block)) in _SENT_WHOLE:
            return
        event = self._about(block, f"{_ITEMS[kind][1]}.delta") | {"delta": text}
        yield event | {"logprobs": self._take_logprobs()} if kind == "message" else event

    def close(self, block: AnswerBlock) -> Iterator[Json]:
        if block.kind == "content":
            self._take_logprobs()
        item = self._item(block, "incomplete" if block.is_cut else "completed")
        self._output.append(encoded := msgspec.json.encode(item))
        _, events, field = _ITEMS[item["type"]]
        if item["type"] == "custom_tool_call":
            yield self._about(block, f"{events}.delta") | {"delta": item[field]}
        for part in item.get("content", ()):
            whole = {name: part[name] for name in (field, "logprobs") if name in part}
            yield self._about(block, f"{events}.done") | whole
            yield self._about(block, "response.content_part.done") | {"part": part}
        if block.kind == "call" and events:
            yield self._about(block, f"{events}.done") | {"name": item["name"], field: item[field]}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": msgspec.Raw(encoded)}
        self._logprobs = []

    def finish(self, last: Delta) -> Iterator[Json]:
        turn, usage = self._turn, self.usage
        if last.finish_reason in ("stop", "tool_calls") or turn.body.only_prefills:
            self._final = self._response("completed", completed_at=int(time.time()))
        else:
            reason = "max_output_tokens" if last.finish_reason == "length" else None  # OpenAI has none for a timeout
            self._final = self._response("incomplete", incomplete_details={"reason": reason})
        self._final["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": self.num_thought_tokens},
            "total_tokens": usage.prompt + usage.completion,
        }
        if turn.body.store:  # before the client hears of the end, as it may be back at once
            stored = StoredResponse(msgspec.json.encode(self._final), turn.items, self._output)
            self._final["store"] = turn.store.put(turn.key_id, self._id, stored)
        yield {"type": f"response.{self._final['status']}", "response": self._final}

    def whole(self) -> Json:
        return self._final

    def ping(self) -> Json:
        """OpenAI's JavaScript client takes it in place of all that it has gathered, so it holds the open item too."""
        response = self._response("in_progress")
        if block := self.block:
            sent = dataclasses.replace(block, pieces=[]) if self._type(block) in _SENT_WHOLE else block
            response["output"].append(self._item(sent, "in_progress"))
        return {"type": "response.in_progress", "response": response}

    def fail(self, error: HeadlongError) -> Json:
        status, _, message = classify(error)
        details = {"code": "invalid_prompt" if status < 500 else "server_error", "message": message}
        return {"type": "response.failed", "response": self._response("failed", error=details, store=False)}

    def _take_logprobs(self) -> list[msgspec.Raw]:
        taken, self._unsent_logprobs = self._unsent_logprobs, []
        self._logprobs += taken
        return taken

    def _response(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._head | unset | {"status": status, "output": list(map(msgspec.Raw, self._output)), **fields}

    def _type(self, block: AnswerBlock) -> str:
        if block.kind == "call":
            return self._turn.toolbox.find(block.name).item_type
        return "message" if block.kind == "content" else "reasoning"

    def _item_id(self, block: AnswerBlock) -> str:
        return item_id(_ITEMS[self._type(block)][0], self._id, block.index)

    def _about(self, block: AnswerBlock, event: str) -> Json:
        place = {"type": event, "item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: AnswerBlock, status: str) -> Json:
        kind, text = self._type(block), block.text
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if kind == "reasoning":
            is_sealed = text and "reasoning.encrypted_content" in (self._turn.body.include or ())
            item |= {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            return item | ({"encrypted_content": seal(text)} if is_sealed else {})
        if kind == "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}
            return item | {"role": "assistant", "content": [part]}
        callee, item["call_id"] = self._turn.toolbox.find(block.name), block.call_id
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": arguments_as_object(text)}
        item |= {"name": callee.name, **({"namespace": callee.namespace} if callee.namespace else {})}
        return item | ({"arguments": text} if kind == "function_call" else {"input": _read_custom_input(text)})


def _repeat_settings(turn: Turn) -> Json:
    body, params = turn.body, turn.call.request.params
    format = body.text.format if body.text else None
    return {
        "created_at": int(time.time()),
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": turn.toolbox.accepted,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": format.given(format.__struct_fields__) if format else {"type": "text"}},
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        "max_output_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_logprobs": body.top_logprobs,
        "truncation": body.truncation,
        "store": body.store,
        "background": False,
        "service_tier": "default",
        "metadata": body.metadata or {},
    }


def _read_custom_input(arguments: str) -> str:
    """The string in `{"input": ...}`, as far as it goes. Anything else that the model wrote is passed on whole."""
    with contextlib.suppress(ValueError):
        if begun := _BEGUN_INPUT.match(arguments):
            return str.encode(json.loads(begun[1] + '"', strict=False), errors="replace").decode()
    return arguments
