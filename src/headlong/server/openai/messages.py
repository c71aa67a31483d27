"""From OpenAI's messages to those that chat templates expect."""

import contextlib
from typing import Any

import msgspec

from headlong.server.body import Json
from headlong.server.errors import BodyError
from headlong.server.limits import check_nesting
from headlong.text.chat import Message, check_messages
from headlong.text.tool_styles import ToolStyle
from headlong.types.errors import RequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MAX_NESTING = 128  # of arguments in a string, which the limit on bodies cannot see


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | int = ""


def read_messages(listed: list[Json], style: ToolStyle) -> list[Message]:
    messages = check_messages(listed)
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            roles = ", ".join(_ROLES)
            raise RequestError("messages", f"must each have a role among {roles}, and message {index} does not")
        message["role"] = _ROLES[message["role"]]
        for name in ("function_call", "audio"):  # a template would drop these without a word
            if message.get(name):
                raise RequestError("messages", f"cannot hold {name}, as message {index} does")
        if refusal := message.pop("refusal", None):  # templates know only the content
            message["content"] = "\n".join(filter(None, [message["content"], str(refusal)]))
        if "tool_call_id" in message:
            message["tool_call_id"] = style.fit_id(str(message["tool_call_id"]))
        if calls := message.pop("tool_calls", None):  # a template may take even an empty list for a call
            if message["role"] != "assistant":
                raise RequestError("messages", f"can hold tool_calls only from the assistant, unlike message {index}")
            message["tool_calls"] = _read_calls(calls, index, style)
    return messages


def _read_calls(listed: object, index: int, style: ToolStyle) -> list[Json]:
    try:
        calls = msgspec.convert(listed, list[_ToolCall])
    except msgspec.ValidationError as error:
        raise RequestError("messages", f"have invalid tool_calls in message {index}: {error}") from None
    return [
        {"id": style.fit_id(str(call.id)), "type": "function", "function": _read_function(call.function)}
        for call in calls
    ]


def _read_function(function: _Function) -> Json:
    """Templates want the arguments as an object. A model's own broken JSON may come back, and stays a string."""
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError, BodyError):
            check_nesting(parsed := msgspec.json.decode(arguments, type=dict[str, Any]), _MAX_NESTING)
            arguments = parsed
    return {"name": function.name, "arguments": arguments}
