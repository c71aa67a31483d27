"""What is particular to /v1/chat/completions."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import msgspec

from headlong.server.body import Fields
from headlong.server.openai.call import Call
from headlong.server.openai.reply import Json, Reply, finite
from headlong.server.service import Service
from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.outputs import CompletionOutput, Logprob
from headlong.types.sampling import MAX_LOGPROBS

_TEMPLATE_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


async def start_chat(service: Service, fields: Fields) -> Reply:
    model = service.find_model(fields.take("model", str))
    messages = fields.require("messages", list[dict[str, Any]])
    top_logprobs = _take_top_logprobs(fields)
    limit = fields.take("max_completion_tokens", Annotated[int, msgspec.Meta(ge=1)])
    call = Call.parse(model, fields)
    call.params["logprobs"] = top_logprobs
    if limit is not None:
        call.params["max_tokens"] = min(limit, call.params.get("max_tokens", limit))

    tokenizer = service.llm.get_tokenizer()
    prompt = await asyncio.to_thread(_encode, tokenizer, messages)
    try:
        generation = await service.start([call.request(prompt)])
    except RequestError as error:
        if error.field == "prompt":
            raise RequestError("messages", f"make a prompt that {error.problem}") from None
        raise
    return Reply(generation, _ChatFormat(tokenizer, top_logprobs or 0), call)


def _take_top_logprobs(fields: Fields) -> int | None:
    """Two fields here make up the engine's `logprobs`."""
    count: int = fields.take("top_logprobs", Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)], 0)
    if fields.take("logprobs", bool, False):
        return count
    if count:
        raise RequestError("top_logprobs", "is allowed only when logprobs is true")
    return None


def _encode(tokenizer: Tokenizer, messages: list[Json]) -> list[int]:
    for index, message in enumerate(messages):
        role = message.get("role")
        if not isinstance(role, str) or role not in _TEMPLATE_ROLES:
            roles = ", ".join(_TEMPLATE_ROLES)
            raise RequestError("messages", f"must each have a role among {roles}, and message {index} does not")
        for name in ("tool_calls", "function_call", "audio"):  # a template would drop these without a word
            if message.get(name):
                raise RequestError("messages", f"cannot hold {name}, as message {index} does")
    return tokenizer.encode_chat([message | {"role": _TEMPLATE_ROLES[message["role"]]} for message in messages])


class _ChatFormat:
    id_prefix: ClassVar[str] = "chatcmpl"
    object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, top_logprobs: int) -> None:
        self._tokenizer = tokenizer
        self._top_logprobs = top_logprobs
        self._opened: set[int] = set()

    def choice(self, index: int, prompt: list[int], completion: CompletionOutput) -> Json:
        return {
            "index": index,
            "message": {"role": "assistant", "content": completion.text, "refusal": None},
            "logprobs": self._logprobs(completion),
            "finish_reason": completion.finish_reason,
        }

    def chunks(self, index: int, prompt: list[int], update: CompletionOutput) -> Iterator[Json]:
        empty = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        if index not in self._opened:
            self._opened.add(index)
            yield empty | {"delta": {"role": "assistant", "content": "", "refusal": None}}
        if update.text or update.logprobs:
            yield empty | {"delta": {"content": update.text}, "logprobs": self._logprobs(update)}
        if update.finish_reason:
            yield empty | {"finish_reason": update.finish_reason}

    def _logprobs(self, completion: CompletionOutput) -> Json | None:
        if completion.logprobs is None:
            return None
        content = [
            self._token(id, entries[id]) | {"top_logprobs": self._likeliest(entries)}
            for id, entries in zip(completion.token_ids, completion.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _likeliest(self, entries: dict[int, Logprob]) -> list[Json]:
        ranked = sorted(entries, key=lambda id: entries[id].rank)
        return [self._token(id, entries[id]) for id in ranked[: self._top_logprobs]]

    def _token(self, token_id: int, entry: Logprob) -> Json:
        spelling = self._tokenizer.token_bytes(token_id)
        return {"token": spelling.decode(errors="backslashreplace"), "logprob": finite(entry), "bytes": list(spelling)}
