"""/tokenize in the forms of vLLM, llama.cpp and TGI, which differ in the name of their text; and its inverse."""

import itertools
from array import array
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response

from headlong.api import checks
from headlong.api.threads import run_by_size
from headlong.inputs.text.fitting import context_length
from headlong.inputs.text.offsets import TokenSpan
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.body import Body, Json, Unsupported, doc
from headlong.server.call import naming_as_sent
from headlong.server.openai.reply import describe_error
from headlong.server.responses import JsonResponse, LazyArray, respond_in_pieces
from headlong.server.schemas import JSON, Operation, either, shape
from headlong.server.service import Service
from headlong.server.tgi import routes as tgi
from headlong.server.tgi.body import ChatTokenizeBody, TokenizeBody
from headlong.server.tracing import current_trace
from headlong.types.errors import HeadlongError, RequestError

SHARED_PATH = "/tokenize"  # its errors have TGI's shape, unless the body is in another form
PATHS = ("/detokenize", "/tokenizer_info")

_IDS_AT_ONCE = 4096
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class _ForModel(Body):
    model: Annotated[str | None, doc("The model or one of its adapters")] = None


class TokenizePromptBody(_ForModel, kw_only=True):
    """vLLM's form for a text."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeMessagesBody(ChatTokenizeBody):
    """vLLM's form for a chat."""

    return_token_strs: bool = False


class TokenizeContentBody(_ForModel, kw_only=True):
    """llama.cpp's form."""

    content: str
    add_special: bool = False
    with_pieces: bool = False

    unsupported: ClassVar = {"parse_special": Unsupported([True])}


class DetokenizeBody(_ForModel, kw_only=True):
    tokens: list[int]


_FORMS: dict[str, type[Body]] = {
    "inputs": TokenizeBody,
    "prompt": TokenizePromptBody,
    "messages": TokenizeMessagesBody,
    "content": TokenizeContentBody,
}
_Piece: Any = shape("Piece", {"id": int, "piece": str | list[int]})
_Tokens: Any = shape(
    "Tokens",
    {"tokens": list[int | _Piece]},
    {"count": int, "max_model_len": int, "token_strs": list[str | None] | None},
)
_Info: Any = shape("TokenizerInfo", {"tokenizer_class": str}, dict.fromkeys(_ROLES, str) | {"chat_template": str})
OPERATIONS = {
    "POST /tokenize": Operation(
        "Tokenize a text or a conversation", {JSON: either(*_FORMS.values())}, {JSON: either(_Tokens, list[TokenSpan])}
    ),
    "POST /detokenize": Operation(
        "The text of token ids", {JSON: DetokenizeBody}, {JSON: shape("Text", {"prompt": str, "content": str})}
    ),
    "GET /tokenizer_info": Operation("The tokenizer's special tokens and chat template", {}, {JSON: _Info}),
}


def create_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        form: type[Body] = TokenizeBody

        def read(sent: Json) -> Body:
            nonlocal form
            form = next((each for name, each in _FORMS.items() if sent.get(name) is not None), form)
            return form.read(sent)

        try:
            if isinstance(body := await service.read(request, read, generates=False), TokenizeBody):
                return await tgi.tokenize(service, body)
            return await respond_in_pieces(await run_by_size(current_trace().body_size, _tokenize, service, body))
        except HeadlongError as error:
            if form is TokenizeBody:
                raise
            current_trace().error = error
            status, content = describe_error(error)
            return JsonResponse(content, status)

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await service.read(request, DetokenizeBody.read, generates=False)
        return await run_by_size(current_trace().body_size, _detokenize, service, body)

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        tokenizer = service.llm.get_tokenizer()
        template = tokenizer.chat_template
        source = {"chat_template": template.source(tools=False)} if template.has_source(tools=False) else {}
        named = {role: token for role, token in tokenizer.special_tokens_map.items() if role in _ROLES}
        return JsonResponse(named | source | {"tokenizer_class": "PreTrainedTokenizerFast"})

    return router


def _tokenize(service: Service, body: Any) -> Json:
    tokenizer = service.llm.get_tokenizer(lora := service.find_lora(body.model))
    if isinstance(body, TokenizeContentBody):
        ids = _encode(tokenizer, body.content, body.add_special)
        return {"tokens": _listed((_piece(tokenizer, id) for id in ids) if body.with_pieces else ids)}
    if isinstance(body, TokenizeMessagesBody):
        with naming_as_sent(body.older_names):
            text = service.llm.read_chat(body.messages, body.chat_options(), lora).expanded_text
    else:
        text = body.prompt
    ids = _encode(tokenizer, text, body.add_special_tokens)
    return {
        "count": len(ids),
        "max_model_len": context_length(service.llm.info),
        "tokens": _listed(ids),
        "token_strs": _listed(map(tokenizer.convert_ids_to_tokens, ids)) if body.return_token_strs else None,
    }


def _detokenize(service: Service, body: DetokenizeBody) -> Response:
    lora, limit = service.find_lora(body.model), service.options.max_reply_tokens
    if len(body.tokens) > limit:
        raise RequestError("tokens", f"has {len(body.tokens)} ids, and the limit is {limit} (--max-reply-tokens)")
    ids = checks.token_ids("tokens", body.tokens, service.llm.get_vocab_size(lora))
    text = service.llm.get_tokenizer(lora).decode(ids, skip_special_tokens=False)
    return JsonResponse({"prompt": text, "content": text})  # vLLM's name, and llama.cpp's


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> "array[int]":
    """The text may have any length, so an id takes four bytes."""
    segments = tokenizer.encode_with_offsets(text, add_special_tokens=add_special_tokens)
    return array("I", itertools.chain.from_iterable(segment.ids for segment in segments))


def _listed(items: Iterable[object]) -> LazyArray:
    return LazyArray(items, batch=_IDS_AT_ONCE)


def _piece(tokenizer: Tokenizer, id: int) -> Json:
    spelling = tokenizer.token_bytes(id)
    try:
        return {"id": id, "piece": spelling.decode()}
    except UnicodeDecodeError:
        return {"id": id, "piece": list(spelling)}
