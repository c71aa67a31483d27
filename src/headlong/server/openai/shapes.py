"""For the OpenAPI description only: OpenAI's replies, and the messages and tools that go to a chat template."""

from typing import Annotated, Any, Literal

from headlong.inputs.audio.transcriber import Segment
from headlong.server.body import Json, doc, plain_fields
from headlong.server.schemas import Kinds, either, shape
from headlong.types.outputs import StopReason


def _sent(name: str, required: Kinds, optional: Kinds) -> Any:
    return shape(name, required, {field: kind | None for field, kind in optional.items()})


Function: Any = _sent(
    "Function",
    {"name": str},
    {"description": str, "parameters": Json, "arguments": Json, "strict": bool, "return": Json},
)
_PastFunction: Any = _sent("PastFunction", {"name": str}, {"arguments": str | Json})
_PastCall: Any = _sent("PastCall", {"function": _PastFunction}, {"id": str | int})
_Part: Any = _sent(
    "Part",
    {
        "type": Literal[
            "text",
            "image_url",
            "video_url",
            "input_text",
            "output_text",
            "refusal",
            "thinking",
            "reasoning",
            "redacted_thinking",
        ]
    },
    dict.fromkeys(("text", "refusal", "thinking"), str)
    | dict.fromkeys(("image_url", "video_url"), str | shape("Url", {"url": str})),
)
Message: Any = _sent(
    "Message",
    {"role": Literal["system", "developer", "user", "assistant", "tool", "function"]},
    {
        "content": either(str | list[str | _Part], Annotated[Any, doc("A tool's result is any JSON")]),
        "name": str,
        "reasoning": str,
        "refusal": str,
        "tool_calls": list[_PastCall],
        "tool_call_id": str | int,
        "function_call": _PastFunction,
    },
)
Tool: Any = _sent("Tool", {"function": Function}, {"type": Literal["function"]})

# Replies

_ErrorDetails: Any = shape("ErrorDetails", {"message": str, "type": str, "param": str | None, "code": str | None})
OpenAiError: Any = shape("OpenAiError", {"error": _ErrorDetails})
_Usage: Any = shape(
    "Usage",
    dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), int)
    | {"prompt_tokens_details": shape("PromptTokensDetails", {"cached_tokens": int})},
)
_PromptLogprob: Any = shape("PromptLogprob", {"logprob": float, "rank": int, "decoded_token": str})
_OF_PROMPT = {"prompt_logprobs": list[dict[int, _PromptLogprob] | None], "prompt_token_ids": list[int]}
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
ChatLogprob: Any = shape("ChatLogprob", _LOGPROB | {"top_logprobs": list[_TopLogprob]}, {"drafted": bool})
_ChatLogprobs: Any = shape("ChatLogprobs", {"content": list[ChatLogprob], "refusal": None})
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
    choice_extras = {"stop_reason": StopReason, "token_ids": list[int], **choice_extras}
    one: Any = shape(f"{name}Choice", {"index": int, "finish_reason": str | None, **choice}, choice_extras)
    tag: Any = Literal[object]
    head = {"id": str, "object": tag, "created": int, "model": str, "system_fingerprint": str}
    return shape(
        name,
        head | {"choices": list[one]},
        {"usage": _Usage | None, "client_id": int | str, "service_tier": str, **extras},
    )


Completion: Any = _envelope(
    "Completion", "text_completion", {"text": str, "logprobs": _CompletionLogprobs | None}, _OF_PROMPT, {}
)
Chat: Any = _envelope(
    "Chat",
    "chat.completion",
    {"message": shape("Answer", _ANSWER, _ANSWER_EXTRAS), "logprobs": _ChatLogprobs | None},
    {},
    _OF_PROMPT,
)
ChatChunk: Any = _envelope(
    "ChatChunk",
    "chat.completion.chunk",
    {"delta": shape("Delta", {}, _ANSWER | _ANSWER_EXTRAS), "logprobs": _ChatLogprobs | None},
    {},
    _OF_PROMPT,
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
    {"id": str, "object": Literal["model"], "created": int, "owned_by": str, "root": str, "parent": str | None},
    {"max_model_len": int},
)
Models: Any = shape("Models", {"object": Literal["list"], "data": list[Model]})
