"""A whole answer as a message: in OpenAI's shape, and in that of transformers' `parse_response`."""

import json
from collections.abc import Callable, Iterable

from headlong.inputs.text.answers.description import AnswerFormat
from headlong.inputs.text.answers.parser import AnswerParser, Functions, join_pieces
from headlong.inputs.text.answers.regions import cast_arguments, read_message
from headlong.inputs.text.answers.response_template import Json
from headlong.inputs.text.answers.scanner import Piece
from headlong.inputs.text.answers.style import ChatStyle


def as_openai_message(pieces: Iterable[Piece], new_id: Callable[[], str]) -> Json:
    reasoning, content, calls = join_pieces(pieces)
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning:
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls:
        message["tool_calls"] = [
            {"id": new_id(), "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
    return message


def as_transformers_message(style: ChatStyle, text: str, prompt: str, functions: Functions) -> Json:
    """It includes what the prompt has written of the answer. Raises ValueError if a call's arguments are malformed."""
    if style.response_template:
        return read_message(style.response_template, text, prompt, functions)
    described = style.described
    start = max((at + len(anchor) for anchor in described.anchors if (at := prompt.rfind(anchor)) >= 0), default=None)
    if start is None or any(ending in prompt[start:] for ending in described.endings):
        start = len(prompt)
    parser = AnswerParser(described, functions, style.find_opening(prompt[:start]))
    reasoning, content, calls = join_pieces(parser.push(without_ending(prompt[start:] + text, described), last=True))
    functions_called = [{"name": name, "arguments": _read_arguments(name, each, functions)} for name, each in calls]
    fields = {
        "thinking": reasoning.strip(),
        "content": content.strip(),
        "tool_calls": [{"type": "function", "function": function} for function in functions_called],
    }
    return {"role": "assistant"} | {name: value for name, value in fields.items() if value}


def without_ending(text: str, described: AnswerFormat) -> str:
    """Drops what ends the turn. The engine never gives that as text, but a caller may have decoded it."""
    end = len(text)
    while True:
        while end and text[end - 1].isspace():
            end -= 1
        if not (ending := next((each for each in described.endings if text.endswith(each, 0, end)), "")):
            return text[:end]
        end -= len(ending)


def _read_arguments(name: str, text: str, functions: Functions) -> Json:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the arguments of a call of {name} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call of {name} are not an object")
    if functions:
        cast_arguments(arguments, functions[name], keeps_strings=True)
    return arguments
