"""For the OpenAPI description only: a hosted tool, a response and its events."""

from typing import Any, Literal

from headlong.server.body import Json
from headlong.server.openai.shapes import ChatLogprob
from headlong.server.schemas import Kinds, either, shape

HostedTool: Any = shape("HostedTool", {"type": str})

_Text: Any = shape(
    "ResponseText",
    {"type": Literal["output_text"], "text": str, "annotations": list[Json], "logprobs": list[ChatLogprob]},
)
_Thought: Any = shape("ResponseThought", {"type": Literal["reasoning_text"], "text": str})


def _item(name: str, type: str, always: Kinds, sometimes: Kinds) -> Any:
    tag: Any = Literal[type]
    status = Literal["in_progress", "completed", "incomplete"]
    return shape(name, {"id": str, "type": tag, "status": status, **always}, sometimes)


_CALL = {"call_id": str, "name": str}
_Item: Any = either(
    _item("ResponseMessage", "message", {"role": Literal["assistant"], "content": list[_Text]}, {}),
    _item(
        "ResponseReasoning", "reasoning", {"summary": list[Json], "content": list[_Thought]}, {"encrypted_content": str}
    ),
    _item("ResponseFunctionCall", "function_call", _CALL | {"arguments": str}, {"namespace": str}),
    _item("ResponseCustomCall", "custom_tool_call", _CALL | {"input": str}, {"namespace": str}),
    _item("ResponseSearchCall", "tool_search_call", {"call_id": str, "execution": str, "arguments": Json}, {}),
)
_Usage: Any = shape(
    "ResponseUsage",
    dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), int)
    | {
        "input_tokens_details": shape("InputTokensDetails", {"cached_tokens": int, "cache_write_tokens": int}),
        "output_tokens_details": shape("OutputTokensDetails", {"reasoning_tokens": int}),
    },
)
ModelResponse: Any = shape(
    "ModelResponse",
    {
        "id": str,
        "object": Literal["response"],
        "status": Literal["in_progress", "completed", "incomplete", "failed"],
        "output": list[_Item],
        "usage": _Usage | None,
        "error": shape("ResponseError", {"code": str, "message": str}) | None,
        "incomplete_details": shape("IncompleteDetails", {"reason": str | None}) | None,
        "tools": list[Json],
        "tool_choice": str | Json,
        **dict.fromkeys(("model", "truncation", "service_tier"), str),
        **dict.fromkeys(("instructions", "previous_response_id"), str | None),
        **dict.fromkeys(("created_at", "top_logprobs"), int),
        **dict.fromkeys(("completed_at", "max_output_tokens"), int | None),
        **dict.fromkeys(("temperature", "top_p"), float),
        **dict.fromkeys(("parallel_tool_calls", "store", "background"), bool),
        **dict.fromkeys(("text", "reasoning", "metadata"), Json),
    },
)
ResponseEvent: Any = shape(
    "ResponseEvent",
    {"type": str, "sequence_number": int},
    {
        "response": ModelResponse,
        "item": _Item,
        "part": either(_Text, _Thought),
        "logprobs": list[ChatLogprob],
        **dict.fromkeys(("output_index", "content_index"), int),
        **dict.fromkeys(("item_id", "delta", "text", "name", "arguments", "input"), str),
    },
)
InputTokens: Any = shape("InputTokens", {"object": Literal["response.input_tokens"], "input_tokens": int})
DeletedResponse: Any = shape("DeletedResponse", {"id": str, "object": Literal["response.deleted"], "deleted": bool})
