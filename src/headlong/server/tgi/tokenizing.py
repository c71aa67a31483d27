"""/tokenize and /chat_tokenize. They count texts of any length, so a reply is sent as its text is read."""

import itertools
from collections.abc import AsyncGenerator

from fastapi import Response

from headlong.api.threads import run_by_size
from headlong.inputs.text.offsets import read_spans
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.body import Fields
from headlong.server.openai.call import PARAMS
from headlong.server.openai.chat import read_chat
from headlong.server.openai.dialects import HINTS, TOKEN_LIMITS, UNSUPPORTED
from headlong.server.pieces import LazyArray, encode
from headlong.server.responses import respond_in_blocks
from headlong.server.service import Service

_BATCH = 4096  # tokens
# A client may send the whole body of its chat, of which only what shapes the prompt matters.
_FOR_THE_ANSWER = (
    *PARAMS,
    *TOKEN_LIMITS,
    *HINTS,
    "stream",
    "stream_options",
    "response_format",
    "top_logprobs",
    "user",
)
_UNSUPPORTED = {name: UNSUPPORTED[name] for name in ("chat_template", "documents", "system")}


async def tokenize_inputs(service: Service, fields: Fields) -> Response:
    text = fields.require("inputs", str)
    fields.skip(["parameters"])
    fields.finish()
    return await _respond(_spans(service.llm.get_tokenizer(), text, add_special_tokens=True), fields.size)


async def tokenize_chat(service: Service, fields: Fields) -> Response:
    chat = await run_by_size(fields.size, read_chat, service, fields)
    fields.skip(_FOR_THE_ANSWER)
    fields.finish(_UNSUPPORTED)
    spans = _spans(chat.tokenizer, chat.text, add_special_tokens=False)
    return await _respond({"tokenize_response": spans, "templated_text": chat.text}, fields.size)


def _spans(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> LazyArray:
    segments = read_spans(tokenizer, text, add_special_tokens=add_special_tokens)
    return LazyArray(itertools.chain.from_iterable(segments), batch=_BATCH)


async def _respond(content: object, size: int) -> Response:
    async def blocks() -> AsyncGenerator[bytes, None]:
        pieces = iter(encode(content))
        while (piece := await run_by_size(size, next, pieces, None)) is not None:
            yield piece

    return await respond_in_blocks(blocks())
