"""Starts a call of /v1/chat/completions."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from headlong.api.threads import run_by_size
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.sources import require_text_input
from headlong.server.body import Fields
from headlong.server.openai.call import Call
from headlong.server.openai.chat_format import ChatFormat
from headlong.server.openai.conversation import ChatFields
from headlong.server.openai.reply import Reply
from headlong.server.service import Service
from headlong.types.errors import RequestError
from headlong.types.sampling import MAX_LOGPROBS


def read_chat(service: Service, fields: Fields) -> Conversation:
    """Takes only the fields that shape the prompt."""
    name = fields.take("model", str)
    return ChatFields.take(fields).read(service, name if name in service.llm.list_loras() else None)


async def start_chat(service: Service, fields: Fields) -> Reply:
    call, prompt, shared_prefix, format = await run_by_size(fields.size, _prepare, service, fields)
    with _errors_in_messages():
        return Reply(await call.start(service, [prompt], shared_prefix=shared_prefix), format, call)


@contextlib.contextmanager
def _errors_in_messages() -> Iterator[None]:
    """Names the field that the client sent, in place of those that were made from it."""
    try:
        yield
    except RequestError as error:
        if error.field == "prompt":
            raise type(error)("messages", f"make a prompt that {error.problem}") from None
        if error.field == "answer_prefix":
            raise RequestError("messages", f"end in an answer that {error.problem}") from None
        raise


def _prepare(service: Service, fields: Fields) -> tuple[Call, list[int], int, ChatFormat]:
    require_text_input(service.llm.info.model)
    chat = ChatFields.take(fields)
    # The template writes every special token that the model expects, BOS included.
    add_special_tokens = fields.take("add_special_tokens", bool, False)
    top_logprobs = _take_top_logprobs(fields)
    call = Call.parse(service, fields)
    call.params["logprobs"] = top_logprobs
    with _errors_in_messages():
        conversation = chat.read(service, call.model.lora)
        call.constraint = chat.constrain(conversation, call.constraint)
        call.request_options |= conversation.request_fields
        prompt = call.fit(conversation.text, service, add_special_tokens=add_special_tokens)

    tokenizer = conversation.tokenizer
    echoed = conversation.continued if call.echo else ""
    if call.include_input:
        echoed = tokenizer.decode(prompt, skip_special_tokens=call.params.get("skip_special_tokens", True))
    if conversation.needs_special_tokens:
        call.params["skip_special_tokens"] = False
    shared_prefix = conversation.count_shared_tokens(prompt) if service.options.share_system_prompts else 0
    return call, prompt, shared_prefix, ChatFormat(call, conversation, echoed, has_functions=chat.has_functions)


def _take_top_logprobs(fields: Fields) -> int | None:
    """Combines a chat's `logprobs` and `top_logprobs` into the engine's `logprobs`."""
    count: int = fields.take("top_logprobs", Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)], 0)
    if fields.take("logprobs", bool, False):
        return count
    if count:
        raise RequestError("top_logprobs", "is allowed only when logprobs is true")
    return None
