"""From the messages that clients send to those that chat templates expect."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from headlong.inputs.text.attachments import Attachments
from headlong.inputs.text.chat import ChatTemplate, Message, check_messages, to_json
from headlong.inputs.text.fields import UnknownNames
from headlong.types.errors import RequestError

_ROLES = ("system", "user", "assistant", "tool")
_ALIASES = {"developer": "system", "function": "tool"}
_TELLING_KEYS = ("content", "tool_calls", "function_call")
_KEYS = {*_TELLING_KEYS, "role", "name", "tool_call_id", "refusal", "cache_control", "audio", "images", "annotations"}
_KEYS |= {"reasoning", "reasoning_content", "thinking"}
_MAX_NESTING = 128  # of arguments in a string, which a server's limit on bodies cannot see


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | int | None = None


def read_messages(listed: object, template: str, attachments: Attachments | None = None) -> list[Message]:
    """Besides the usual roles, a message may have one that the template names, such as Llama's `ipython`."""
    messages, last_call_id, unknown = check_messages(listed, attachments), "", UnknownNames()
    named = _find_words(template)
    for index, message in enumerate(messages):
        role: str = message["role"]
        role = message["role"] = _ALIASES.get(role, role)
        if role not in _ROLES and role not in named:
            roles = ", ".join([*_ROLES, *_ALIASES])
            raise RequestError("messages", f"must each have a role among {roles}, and message {index} does not")
        for name in ("audio", "images"):  # a template would drop these without a word
            if message.get(name):
                raise RequestError("messages", f"cannot hold {name}, as message {index} does")
        for name in message.keys() - _KEYS - named:
            unknown.check(f"messages[{index}]", name, [key for key in _TELLING_KEYS if not message.get(key)])
        message.pop("cache_control", None)
        if refusal := message.pop("refusal", None):  # templates know only the content
            message["content"] = "\n".join(filter(None, [message["content"], str(refusal)]))

        # A template may take even an empty list for a call. Some clients repeat the first call in the older field.
        calls, older = message.pop("tool_calls", None), message.pop("function_call", None)
        if calls := calls or (older and [{"id": f"call_{index}", "function": older}]):
            if role != "assistant":
                raise RequestError("messages", f"can hold tool_calls only from the assistant, unlike message {index}")
            message["tool_calls"] = _read_calls(calls, index)
            last_call_id = message["tool_calls"][-1]["id"]
        if role == "tool":
            message["tool_call_id"] = str(message.get("tool_call_id", last_call_id))
    return messages


def count_leading_system(messages: Sequence[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def fold_system_messages(messages: list[Message], template: ChatTemplate, *, tools: bool) -> list[Message]:
    """A system message that the template would drop, move or refuse joins a user's message beside it, or becomes one.

    Where it goes does not depend on the turns that come later, so a growing history keeps its prefix.
    """
    if all(message["role"] != "system" for message in messages):
        return messages
    takes_first, takes_later = template.takes_system(tools=tools, goes_on=tools or messages[-1]["role"] != "user")
    if takes_first and not takes_later:
        count = count_leading_system(messages)
        opening = "\n\n".join(message["content"] for message in messages[:count])
        messages = [messages[0] | {"content": opening}, *messages[count:]] if count else messages
    folded: list[Message] = []
    waiting: list[str] = []

    def settle() -> None:
        if waiting:
            asker = folded.pop() if folded and folded[-1]["role"] == "user" else {"role": "user"}
            folded.append(
                asker | {"content": "\n\n".join([asker["content"], *waiting] if "content" in asker else waiting)}
            )
            waiting.clear()

    for message in messages:
        if message["role"] == "system" and not (takes_later if folded else takes_first):
            waiting.append(message["content"])
        elif message["role"] == "user":
            folded.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting.clear()
        else:
            if message["role"] != "tool":  # a result must follow its call
                settle()
            folded.append(message)
    settle()
    return folded


@functools.lru_cache(maxsize=64)
def _find_words(template: str) -> frozenset[str]:
    """The words that a template quotes, or reads as attributes."""
    return frozenset(re.findall(r"""(?<=['".])\w+""", template))


def _read_calls(listed: object, index: int) -> list[dict[str, Any]]:
    if isinstance(listed, list | tuple):  # transformers also takes a call without its wrapper
        listed = [{"function": call, **call} if isinstance(call, Mapping) else call for call in listed]
    try:
        calls = msgspec.convert(listed, list[_ToolCall], from_attributes=True)
    except msgspec.ValidationError as error:
        raise RequestError("messages", f"have invalid tool_calls in message {index}: {error}") from None
    return [
        {
            "id": "" if call.id is None else str(call.id),
            "type": "function",
            "function": {"name": call.function.name, "arguments": _read_arguments(call.function.arguments, index)},
        }
        for call in calls
    ]


def _read_arguments(arguments: str | dict[str, Any] | None, index: int) -> str | dict[str, Any]:
    """Templates want an object. A model's own broken JSON may come back, and stays a string."""
    if not isinstance(arguments, str):
        try:
            to_json(arguments)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError("messages", f"have arguments that are not JSON in message {index}: {error}") from None
        return arguments or {}
    with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeEncodeError):
        parsed: dict[str, Any] = msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any] | None) or {}
        if is_shallow(parsed, _MAX_NESTING):
            return parsed
    return arguments


def is_shallow(value: dict[str, Any], limit: int) -> bool:
    """Whether JSON is nested at most `limit` deep."""
    level: list[Any] = [value]
    for _ in range(limit):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return True
    return False
