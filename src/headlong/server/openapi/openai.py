"""The bodies and replies of OpenAI's routes."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from headlong.inputs.audio.transcriber import Segment
from headlong.server import sender
from headlong.server.body import Json, plain_fields
from headlong.server.openai import audio_call, call, conversation, dialects, structure
from headlong.server.openapi.shapes import Kinds, body, either, only, shape, some
from headlong.types.sampling import MAX_LOGPROBS

# Request bodies

_Schema: Any = structure.KINDS["json_schema"]
_VLLM_KINDS = {name: structure.KINDS[field] for name, field in structure.VLLM_NAMES.items()}
_NamedSchema: Any = body("NamedSchema", {"schema": _Schema}, {"name": str, "description": str, "strict": bool})
_SHARED = {
    **call.PARAMS,
    **call.REQUEST_OPTIONS,
    **sender.FIELDS,
    **dict.fromkeys(dialects.TOKEN_LIMITS, int),
    **structure.KINDS,
    **{f"guided_{name}": kind for name, kind in _VLLM_KINDS.items()},
    "model": str,
    "service_tier": str,
    "do_sample": bool,
    "repeat_last_n": int,
    "options": Json,
    "format": Json | Literal["json", "text", ""],
    "prediction": body("Prediction", {}, {"type": Literal["content"], "content": str | list[call.PredictionPart]}),
    "echo": bool,
    "add_special_tokens": bool,
    "use_beam_search": bool,
    "truncate_prompt_tokens": Annotated[int, Meta(ge=-1)],
    "stream": bool,
    "stream_options": body(
        "StreamOptions",
        {},
        {"include_usage": bool, "continuous_usage_stats": bool},
    ),
    "structured_outputs": body(
        "StructuredOutputs",
        {},
        _VLLM_KINDS | {"json_object": bool},
    ),
    "response_format": body(
        "ResponseFormat",
        {"type": Literal["text", "json_object", "json_schema", "json", "regex"]},
        {"json_schema": _NamedSchema, "schema": _Schema, "value": _Schema},
    ),
}
_SHARED |= {alias: _SHARED[name] for alias, name in dialects.ALIASES.items()}
CompletionBody: Any = body(
    "CompletionBody",
    {"prompt": either(str | list[int], list[str | list[int]])},
    _SHARED | {"decoder_prompt": str | list[int], "logprobs": int | bool},
)
_Function: Any = body(
    "Function",
    {"name": str},
    {"description": str, "parameters": Json, "arguments": Json, "strict": bool, "return": Json},
)
_PastFunction: Any = body("PastFunction", {"name": str}, {"arguments": str | Json})
_PastCall: Any = body("PastCall", {"function": _PastFunction}, {"id": str | int})
_Part: Any = body(
    "Part",
    {"type": Literal["text", "input_text", "output_text", "refusal", "thinking", "reasoning", "redacted_thinking"]},
    dict.fromkeys(("text", "refusal", "thinking"), str),
)
Message: Any = body(
    "Message",
    {"role": Literal["system", "developer", "user", "assistant", "tool", "function"]},
    {
        "content": either(str | list[str | _Part], Annotated[Any, Meta(description="A tool's result is any JSON")]),
        "name": str,
        "reasoning": str,
        "refusal": str,
        "tool_calls": list[_PastCall],
        "tool_call_id": str | int,
        "function_call": _PastFunction,
    },
)
_Tool: Any = body("Tool", {"function": _Function}, {"type": Literal["function"]})
_EitherTool: Any = either(_Tool, _Function)
CONVERSATION = {
    **conversation.OPTIONS,
    **conversation.SWITCHES,
    "model": str,
    "tools": list[_EitherTool],
    "functions": list[_Function],
    "function_call": conversation.OPTIONS["tool_choice"],
}
ChatBody: Any = body(
    "ChatBody",
    {"messages": some(Message)},
    {
        **_SHARED,
        **CONVERSATION,
        "logprobs": bool,
        "top_logprobs": Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)],
    },
)
AudioForm: Any = shape(
    "AudioForm",
    {"file": Annotated[str, Meta(extra_json_schema={"format": "binary"})]},
    {
        **dict.fromkeys(("model", "language", "prompt"), str),
        "temperature": Annotated[float, Meta(ge=0, le=1)],
        "seed": int,
        "response_format": audio_call.Format,
        "stream": bool,
        "timestamp_granularities[]": list[Literal["segment"]],
        **sender.FIELDS,
    },
)

# Replies

_ErrorDetails: Any = shape("ErrorDetails", {"message": str, "type": str, "param": str | None, "code": str | None})
OpenAiError: Any = shape("OpenAiError", {"error": _ErrorDetails})
_Usage: Any = shape(
    "Usage",
    dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), int)
    | {"prompt_tokens_details": shape("PromptTokensDetails", {"cached_tokens": int})},
)
_PromptLogprob: Any = shape("PromptLogprob", {"logprob": float, "rank": int, "decoded_token": str})
_PROMPT_LOGPROBS = {"prompt_logprobs": list[dict[int, _PromptLogprob] | None]}
_CompletionLogprobs: Any = shape(
    "CompletionLogprobs",
    {
        "tokens": list[str],
        "token_logprobs": list[float | None],
        "top_logprobs": list[dict[str, float] | None],
        "text_offset": list[int],
    },
)
_LOGPROB = {"token": str, "logprob": float, "bytes": list[int]}
_TopLogprob: Any = shape("TopLogprob", _LOGPROB)
_ChatLogprob: Any = shape("ChatLogprob", _LOGPROB | {"top_logprobs": list[_TopLogprob]}, {"drafted": bool})
_ChatLogprobs: Any = shape("ChatLogprobs", {"content": list[_ChatLogprob], "refusal": None})
_CalledFunction: Any = shape("CalledFunction", {"arguments": str}, {"name": str})
_ToolCall: Any = shape(
    "ToolCall",
    {"function": _CalledFunction},
    {"index": int, "id": str, "type": Literal["function"]},
)
_ANSWER = {"role": Literal["assistant"], "content": str | None, "refusal": None}
_ANSWER_EXTRAS = {
    "reasoning": str,
    "reasoning_content": str,
    "tool_calls": list[_ToolCall] | None,
    "function_call": _CalledFunction,
}


def _envelope(name: str, object: str, choice: Kinds, choice_extras: Kinds, extras: Kinds) -> Any:
    one: Any = shape(f"{name}Choice", {"index": int, "finish_reason": str | None, **choice}, choice_extras)
    head = {"id": str, "object": only(object), "created": int, "model": str, "system_fingerprint": str}
    return shape(
        name,
        head | {"choices": list[one]},
        {"usage": _Usage | None, "client_id": int | str, "service_tier": str, **extras},
    )


Completion: Any = _envelope(
    "Completion", "text_completion", {"text": str, "logprobs": _CompletionLogprobs | None}, _PROMPT_LOGPROBS, {}
)
Chat: Any = _envelope(
    "Chat",
    "chat.completion",
    {"message": shape("Answer", _ANSWER, _ANSWER_EXTRAS), "logprobs": _ChatLogprobs | None},
    {},
    _PROMPT_LOGPROBS,
)
ChatChunk: Any = _envelope(
    "ChatChunk",
    "chat.completion.chunk",
    {"delta": shape("Delta", {}, _ANSWER | _ANSWER_EXTRAS), "logprobs": _ChatLogprobs | None},
    {},
    _PROMPT_LOGPROBS,
)
_Segment: Any = shape("Segment", {"id": int} | plain_fields(Segment))
Transcript: Any = shape(
    "Transcript",
    {"text": str, "usage": shape("AudioUsage", {"type": Literal["duration"], "seconds": int})},
    {"task": str, "language": str, "duration": float, "segments": list[_Segment]},
)
TranscriptEvent: Any = shape(
    "TranscriptEvent", {"type": Literal["transcript.text.delta", "transcript.text.done"]}, {"delta": str, "text": str}
)
Model: Any = shape(
    "Model",
    {"id": str, "object": Literal["model"], "created": int, "owned_by": str, "parent": str | None},
    {"max_model_len": int},
)
Models: Any = shape("Models", {"object": Literal["list"], "data": list[Model]})
