"""Tools for a chat template that knows none: they become plain messages, in Hermes' style."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from headlong.inputs.text.chat import Message, to_json
from headlong.inputs.text.tool_styles import HERMES

_INTRODUCTION = """These tools are at your disposal, one on each line:
{tools}

To use one, write this, and wait for the result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    plain: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # as one turn, since many templates want the roles to alternate
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain.extend(map(_spell_out_calls, group))
    if not tools:
        return plain

    # No system message is added: some templates refuse one, and others would drop their default for it.
    introduction = _INTRODUCTION.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
    first, *rest = plain
    if first["role"] == "assistant":
        return [{"role": "user", "content": introduction}, *plain]
    parts = [first["content"], introduction] if first["role"] == "system" else [introduction, first["content"]]
    return [first | {"content": "\n\n".join(parts)}, *rest]


def _spell_out_calls(message: Message) -> Message:
    message = dict(message)
    calls = [f"{HERMES.opener}\n{to_json(c['function'])}\n{HERMES.closer}" for c in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
