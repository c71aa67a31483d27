"""For the OpenAPI description only: Anthropic's replies."""

from typing import Any, Literal

from headlong.server.body import Json
from headlong.server.schemas import either, shape

AnthropicError: Any = shape(
    "AnthropicError",
    {
        "type": Literal["error"],
        "error": shape("AnthropicErrorDetails", {"type": str, "message": str}),
        "request_id": str,
    },
)
_Block: Any = either(
    shape("TextOutput", {"type": Literal["text"], "text": str}),
    shape("ThinkingOutput", {"type": Literal["thinking"], "thinking": str, "signature": str}),
    shape("ToolUseOutput", {"type": Literal["tool_use"], "id": str, "name": str, "input": Json}),
)
_Usage: Any = shape(
    "MessageUsage",
    dict.fromkeys(("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"), int),
    {"output_tokens_details": shape("ThinkingTokens", {"thinking_tokens": int})},
)
_STOP = {"stop_reason": str | None, "stop_sequence": str | None}
OutputMessage: Any = shape(
    "OutputMessage",
    {"id": str, "type": Literal["message"], "role": Literal["assistant"], "model": str, "content": list[_Block]}
    | _STOP
    | {"usage": _Usage},
)
_BlockDelta: Any = shape(
    "BlockDelta",
    {"type": Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]},
    dict.fromkeys(("text", "thinking", "signature", "partial_json"), str),
)
MessageEvent: Any = shape(
    "MessageEvent",
    {
        "type": Literal[
            "message_start",
            "content_block_start",
            "content_block_delta",
            "content_block_stop",
            "message_delta",
            "message_stop",
            "ping",
        ]
    },
    {
        "message": OutputMessage,
        "index": int,
        "content_block": _Block,
        "delta": either(_BlockDelta, shape("MessageStop", _STOP)),
        "usage": _Usage,
    },
)
TokenCount: Any = shape("TokenCount", {"input_tokens": int})
