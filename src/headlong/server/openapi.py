"""The OpenAPI description. Routes read their bodies field by field, and a test holds these shapes to what they take.

A shape gives types. Ranges that depend on the model or the options, and rules between fields, show only in refusals.
"""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import msgspec
from fastapi import APIRouter, Response
from msgspec import UNSET, Meta

from headlong.audio.transcriber import Segment
from headlong.server.body import plain_fields
from headlong.server.openai import audio_call, call, conversation, structure
from headlong.server.openai.reply import Json
from headlong.server.responses import EventStream, JsonResponse
from headlong.server.service import Service
from headlong.server.tgi.call import Parameters
from headlong.server.tgi.limits import Limits
from headlong.server.tgi.transcript import FinishReason, Token
from headlong.text.offsets import Span
from headlong.types.outputs import Stats
from headlong.types.sampling import MAX_LOGPROBS
from headlong.types.version import version

PAGE = "/openapi.json"

_Kinds: TypeAlias = Mapping[str, Any]
_JSON, _EVENTS, _FORM, _TEXT = JsonResponse.media_type, EventStream.media_type, "multipart/form-data", "text/plain"
_COMPONENTS: Json = {}
_NONE: _Kinds = {}


def _shape(name: str, always: _Kinds, sometimes: _Kinds = _NONE, *, closed: bool = False) -> Any:
    spellings = {field.removesuffix("[]"): field for field in sometimes}  # a form's way to name a list
    optional = [(field, sometimes[spelling], UNSET) for field, spelling in spellings.items()]
    return msgspec.defstruct(name, [*always.items(), *optional], rename=spellings, forbid_unknown_fields=closed)


def _body(name: str, required: _Kinds, optional: _Kinds = _NONE, *, closed: bool = True) -> Any:
    """A null is the same as an absent field."""
    return _shape(name, required, {field: kind | None for field, kind in optional.items()}, closed=closed)


def _schema(kind: Any) -> Json:
    """The shapes that it names go into `_COMPONENTS`."""
    [schema], components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    _COMPONENTS.update(components)
    return schema


def _either(*kinds: Any) -> Any:
    """msgspec has no unions of several kinds of object, or of list."""
    return Annotated[Any, Meta(extra_json_schema={"anyOf": [_schema(kind) for kind in kinds]})]


def _events(*kinds: Any, ends_in_done: bool) -> Any:
    data = {"type": "string", "contentMediaType": _JSON, "contentSchema": _schema(_either(*kinds))}
    properties = {"data": {"anyOf": [{"const": "[DONE]"}, data]} if ends_in_done else data}
    return Annotated[
        Any, Meta(description="Each event", extra_json_schema={"type": "object", "properties": properties})
    ]


def _only(*values: object) -> Any:
    return Annotated[Any, Meta(extra_json_schema={"enum": list(values)})]


def _some(kind: Any) -> Any:
    return Annotated[list[kind], Meta(min_length=1)]


# What OpenAI's routes take

_Schema: Any = structure._KINDS["json_schema"]
_VLLM_KINDS = {name: structure._KINDS[field] for name, field in structure._VLLM_NAMES.items()}
_NamedSchema: Any = _body("NamedSchema", {"schema": _Schema}, {"name": str, "description": str, "strict": bool})
_SHARED = {
    **{name: _only(*values) for name, values in call._NEUTRAL.items()},
    **call._PARAMS,
    **call._REQUEST_OPTIONS,
    **call._METADATA,
    **structure._KINDS,
    **{f"guided_{name}": kind for name, kind in _VLLM_KINDS.items()},
    "model": str,
    "service_tier": Literal["auto", "default"],
    "echo": bool,
    "add_special_tokens": bool,
    "use_beam_search": bool,
    "truncate_prompt_tokens": Annotated[int, Meta(ge=-1)],
    "stream": bool,
    "stream_options": _body(
        "StreamOptions",
        {},
        {"include_usage": bool, "continuous_usage_stats": bool, "include_obfuscation": _only(False)},
    ),
    "structured_outputs": _body(
        "StructuredOutputs",
        {},
        _VLLM_KINDS
        | {"json_object": bool, "disable_any_whitespace": _only(False), "disable_additional_properties": _only(False)},
    ),
    "response_format": _body(
        "ResponseFormat",
        {"type": Literal["text", "json_object", "json_schema", "json", "regex"]},
        {"json_schema": _NamedSchema, "value": _Schema},
    ),
}
_CompletionBody: Any = _body(
    "CompletionBody",
    {"prompt": _either(str | list[int], list[str | list[int]])},
    _SHARED | {"decoder_prompt": str | list[int]},
)
_Function: Any = _body(
    "Function",
    {"name": str},
    {"description": str, "parameters": Json, "arguments": Json, "strict": bool, "return": Json},
)
_PastFunction: Any = _body("PastFunction", {"name": str}, {"arguments": str | Json}, closed=False)
_PastCall: Any = _body("PastCall", {"function": _PastFunction}, {"id": str | int}, closed=False)
_TextPart: Any = _body("TextPart", {"type": Literal["text"], "text": str}, closed=False)
_Message: Any = _body(
    "Message",
    {"role": Literal["system", "developer", "user", "assistant", "tool"]},
    {
        "content": str | list[_TextPart],
        "reasoning": str,
        "refusal": str,
        "tool_calls": list[_PastCall],
        "tool_call_id": str | int,
    },
    closed=False,  # the chat template sees the rest
)
_Tool: Any = _body("Tool", {"function": _Function}, {"type": Literal["function"]})
_CONVERSATION = {
    "tools": list[_Tool],
    "tool_choice": str | Json,
    "tool_prompt": str,
    "reasoning_effort": conversation._Effort,
    "parallel_tool_calls": bool,
    "chat_template_kwargs": Json,
    "add_generation_prompt": bool,
    "continue_final_message": bool,
}
_ChatBody: Any = _body(
    "ChatBody",
    {"messages": _some(_Message)},
    {
        **_SHARED,
        **_CONVERSATION,
        "logprobs": bool,
        "top_logprobs": Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)],
        "max_completion_tokens": Annotated[int, Meta(ge=1)],
    },
)
_AudioForm: Any = _shape(
    "AudioForm",
    {"file": Annotated[str, Meta(extra_json_schema={"format": "binary"})]},
    {
        **dict.fromkeys(("model", "language", "prompt"), str),
        "temperature": Annotated[float, Meta(ge=0, le=1)],
        "response_format": audio_call.Format,
        "stream": bool,
        "timestamp_granularities[]": list[Literal["segment"]],
    },
    closed=True,
)

# What they give

_ErrorDetails: Any = _shape("ErrorDetails", {"message": str, "type": str, "param": str | None, "code": str | None})
_OpenAiError: Any = _shape("OpenAiError", {"error": _ErrorDetails})
_Usage: Any = _shape(
    "Usage",
    dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), int)
    | {"prompt_tokens_details": _shape("PromptTokensDetails", {"cached_tokens": int})},
)
_PromptLogprob: Any = _shape("PromptLogprob", {"logprob": float, "rank": int, "decoded_token": str})
_PROMPT_LOGPROBS = {"prompt_logprobs": list[dict[int, _PromptLogprob] | None]}
_CompletionLogprobs: Any = _shape(
    "CompletionLogprobs",
    {
        "tokens": list[str],
        "token_logprobs": list[float | None],
        "top_logprobs": list[dict[str, float] | None],
        "text_offset": list[int],
    },
)
_LOGPROB = {"token": str, "logprob": float, "bytes": list[int]}
_TopLogprob: Any = _shape("TopLogprob", _LOGPROB)
_ChatLogprob: Any = _shape("ChatLogprob", _LOGPROB | {"top_logprobs": list[_TopLogprob]}, {"drafted": bool})
_ChatLogprobs: Any = _shape("ChatLogprobs", {"content": list[_ChatLogprob], "refusal": None})
_ToolCall: Any = _shape(
    "ToolCall",
    {"function": _shape("CalledFunction", {"arguments": str}, {"name": str})},
    {"index": int, "id": str, "type": Literal["function"]},
)
_ANSWER = {"role": Literal["assistant"], "content": str | None, "refusal": None}
_ANSWER_EXTRAS = {"reasoning": str, "reasoning_content": str, "tool_calls": list[_ToolCall] | None}


def _envelope(name: str, object: str, choice: _Kinds, choice_extras: _Kinds, extras: _Kinds) -> Any:
    one: Any = _shape(f"{name}Choice", {"index": int, "finish_reason": str | None, **choice}, choice_extras)
    head = {"id": str, "object": _only(object), "created": int, "model": str, "system_fingerprint": str}
    return _shape(
        name,
        head | {"choices": list[one]},
        {"usage": _Usage | None, "client_id": int | str, "service_tier": str, **extras},
    )


_Completion: Any = _envelope(
    "Completion", "text_completion", {"text": str, "logprobs": _CompletionLogprobs | None}, _PROMPT_LOGPROBS, {}
)
_Chat: Any = _envelope(
    "Chat",
    "chat.completion",
    {"message": _shape("Answer", _ANSWER, _ANSWER_EXTRAS), "logprobs": _ChatLogprobs | None},
    {},
    _PROMPT_LOGPROBS,
)
_ChatChunk: Any = _envelope(
    "ChatChunk",
    "chat.completion.chunk",
    {"delta": _shape("Delta", {}, _ANSWER | _ANSWER_EXTRAS), "logprobs": _ChatLogprobs | None},
    {},
    _PROMPT_LOGPROBS,
)
_Segment: Any = _shape("Segment", {"id": int} | plain_fields(Segment))
_Transcript: Any = _shape(
    "Transcript",
    {"text": str, "usage": _shape("AudioUsage", {"type": Literal["duration"], "seconds": int})},
    {"task": str, "language": str, "duration": float, "segments": list[_Segment]},
)
_TranscriptEvent: Any = _shape(
    "TranscriptEvent", {"type": Literal["transcript.text.delta", "transcript.text.done"]}, {"delta": str, "text": str}
)
_Model: Any = _shape(
    "Model", {"id": str, "object": Literal["model"], "created": int, "owned_by": str, "parent": str | None}
)
_Models: Any = _shape("Models", {"object": Literal["list"], "data": list[_Model]})

# What TGI's routes take. They ignore unknown fields.

_PARAMETERS = {"parameters": _body("Parameters", {}, plain_fields(Parameters), closed=False)}
_GenerateBody: Any = _body("GenerateBody", {"inputs": str}, _PARAMETERS, closed=False)
_PipelineBody: Any = _body("PipelineBody", {"inputs": str}, _PARAMETERS | {"stream": bool}, closed=False)
_TokenizeBody: Any = _body("TokenizeBody", {"inputs": str}, closed=False)
_ChatTokenizeBody: Any = _body("ChatTokenizeBody", {"messages": _some(_Message)}, _CONVERSATION, closed=False)
_VertexBody: Any = _body("VertexBody", {"instances": _some(_either(_GenerateBody, _ChatBody))}, closed=False)

# What they give

_TgiError: Any = _shape("TgiError", {"error": str, "error_type": str}, {"reason": str})
_SUMMARY = {"finish_reason": FinishReason, "generated_tokens": int, "seed": int | None}
_PrefillToken: Any = _shape("PrefillToken", {"id": int, "text": str, "logprob": float | None})
_DETAILS = _SUMMARY | {"prefill": list[_PrefillToken], "tokens": list[Token]}
_TOP_TOKENS = {"top_tokens": list[list[Token]]}
_OtherSequence: Any = _shape("OtherSequence", _DETAILS | {"generated_text": str}, _TOP_TOKENS)
_Details: Any = _shape("Details", _DETAILS, _TOP_TOKENS | {"best_of_sequences": list[_OtherSequence]})
_Generation: Any = _shape("Generation", {"generated_text": str}, {"details": _Details})
_StreamDetails: Any = _shape("StreamDetails", _SUMMARY | {"input_length": int})
_TokenEvent: Any = _shape(
    "TokenEvent",
    {"index": int, "token": Token, "generated_text": str | None, "details": _StreamDetails | None},
    {"top_tokens": list[Token]},
)
_ChatTokens: Any = _shape("ChatTokens", {"tokenize_response": list[Span], "templated_text": str})
_Predictions: Any = _shape("Predictions", {"predictions": list[str]})
_Info: Any = _shape(
    "Info",
    {
        **dict.fromkeys(
            ("model_id", "model_pipeline_tag", "model_dtype", "model_device_type", "router", "version"), str
        ),
        **dict.fromkeys(("model_sha", "sha", "docker_label"), str | None),
        "validation_workers": int,
        **plain_fields(Limits),
    },
)


class _Operation(NamedTuple):
    summary: str
    takes: _Kinds  # by media type
    gives: _Kinds


_TOKEN_EVENTS = _events(_TokenEvent, _TgiError, ends_in_done=False)
_AUDIO = {_JSON: _Transcript, _TEXT: str, _EVENTS: _events(_TranscriptEvent, _OpenAiError, ends_in_done=True)}
_OPERATIONS = {
    "POST /v1/completions": _Operation(
        "Continue prompts",
        {_JSON: _CompletionBody},
        {_JSON: _Completion, _EVENTS: _events(_Completion, _OpenAiError, ends_in_done=True)},
    ),
    "POST /v1/chat/completions": _Operation(
        "Answer a conversation",
        {_JSON: _ChatBody},
        {_JSON: _Chat, _EVENTS: _events(_ChatChunk, _OpenAiError, ends_in_done=True)},
    ),
    "POST /v1/audio/transcriptions": _Operation("Transcribe speech", {_FORM: _AudioForm}, _AUDIO),
    "POST /v1/audio/translations": _Operation("Translate speech into English", {_FORM: _AudioForm}, _AUDIO),
    "GET /v1/models": _Operation("List the model and its adapters", {}, {_JSON: _Models}),
    "GET /v1/models/{name}": _Operation("Describe the model or an adapter", {}, {_JSON: _Model}),
    "POST /generate": _Operation("Continue a text", {_JSON: _GenerateBody}, {_JSON: _Generation}),
    "POST /generate_stream": _Operation(
        "Continue a text, token by token", {_JSON: _GenerateBody}, {_EVENTS: _TOKEN_EVENTS}
    ),
    "POST /": _Operation(
        "Continue a text as the Hub's pipelines do",
        {_JSON: _PipelineBody},
        {_JSON: list[_Generation], _EVENTS: _TOKEN_EVENTS},
    ),
    "POST /invocations": _Operation(
        "SageMaker's route, for a body of either protocol",
        {_JSON: _either(_PipelineBody, _ChatBody, _CompletionBody)},
        {
            _JSON: _either(list[_Generation], _Chat, _Completion),
            _EVENTS: _events(_TokenEvent, _TgiError, _ChatChunk, _Completion, _OpenAiError, ends_in_done=True),
        },
    ),
    "POST /vertex": _Operation("Vertex AI's route, for several bodies", {_JSON: _VertexBody}, {_JSON: _Predictions}),
    "POST /tokenize": _Operation("Tokenize a text", {_JSON: _TokenizeBody}, {_JSON: list[Span]}),
    "POST /chat_tokenize": _Operation("Tokenize a conversation", {_JSON: _ChatTokenizeBody}, {_JSON: _ChatTokens}),
    "GET /info": _Operation("The model and the limits", {}, {_JSON: _Info}),
    "GET /health": _Operation("Whether the engine runs", {}, {}),
    "GET /ping": _Operation("The same as /health", {}, {}),
    "GET /": _Operation("The same as /health", {}, {}),
    "GET /metrics": _Operation("Metrics for Prometheus", {}, {_TEXT: str}),
    "GET /stats": _Operation("The engine's counters and gauges", {}, {_JSON: Stats}),
    f"GET {PAGE}": _Operation("This description", {}, {_JSON: Json}),
}
_FAILURES = {
    400: "The body is broken or cannot be served",
    401: "The API key is missing or wrong",
    404: "The model is not served here",
    413: "The body is too large",
    422: "A value is refused",
    424: "Generation failed",
    429: "Too many requests are open",
    500: "The server failed",
    503: "The engine has stopped or stalled",
}


def create_router(service: Service, open_pages: Collection[str]) -> APIRouter:
    router = APIRouter()

    @router.get(PAGE)
    def description() -> Response:  # not async, so that it runs in a thread
        return JsonResponse(describe(open_pages, has_key=service.options.api_key is not None))

    return router


def describe(open_pages: Collection[str], *, has_key: bool) -> Json:
    """With a key, only a GET of `open_pages` goes without it."""
    paths: Json = {}
    for route, (summary, takes, gives) in _OPERATIONS.items():
        method, path = route.split()
        locked = has_key and not (method == "GET" and path in open_pages)
        error = _content({_JSON: _OpenAiError if path.startswith("/v1/") else _TgiError})
        operation = paths.setdefault(path, {})[method.lower()] = {
            "summary": summary,
            "security": [{"key": []}] if locked else [],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {"200": {"description": "Success", "content": _content(gives)}}
            | {str(code): {"description": _FAILURES[code], "content": error} for code in _failures(route, locked)},
        }
        if takes:
            operation["requestBody"] = {"required": True, "content": _content(takes)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headlong", "version": version()},
        "paths": paths,
        "components": {"schemas": _COMPONENTS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _content(kinds: _Kinds) -> Json:
    return {media_type: {"schema": _schema(kind)} for media_type, kind in kinds.items()}


def _failures(route: str, locked: bool) -> list[int]:
    is_post, is_openai = route.startswith("POST"), " /v1/" in route
    possible = {
        400: is_post,
        401: locked,
        404: is_openai and (is_post or "{" in route),
        413: is_post,
        422: is_post and not is_openai,
        424: is_post and not is_openai,
        429: is_post,
        500: True,
        503: is_post or not _OPERATIONS[route].gives,
    }
    return [status for status in possible if possible[status]]
