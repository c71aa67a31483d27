"""Fits the tools and a history to what a chat template can render, and puts in words what it knows nothing of."""

import hashlib
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from headlong.inputs.text.answers.description import CallFormat
from headlong.inputs.text.answers.probes import without_content
from headlong.inputs.text.answers.style import ChatStyle
from headlong.inputs.text.answers.writing import write_calls
from headlong.inputs.text.chat import Message, to_json
from headlong.inputs.text.messages import count_leading_system

_INTRODUCTION = """These tools are at your disposal, one on each line:
{tools}

To use one, write this, and wait for the result:
{example}"""
_EXAMPLE = {"name": "the tool's name", "arguments": {"a parameter": "its value"}}
# Small models copy any markup around a result, and without the last sentence they repeat the call.
_RESULT = "The tool {name} returned: {text}"
_AFTER_RESULTS = "\n\nIf that is all you need, answer in plain words."
_BLANK_QUESTION = {"role": "user", "content": " "}
_MAX_DEPTH = 16  # of the schemas that are simplified
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def fit_history(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], style: ChatStyle) -> list[Message]:
    habits, calls = style.habits, style.described.calls
    fitted = list(_link_results(_order_results(messages), style))
    if habits.text_follows_results:
        for index, (message, following) in enumerate(itertools.pairwise(fitted)):
            if "tool_calls" in message and following["role"] == "tool":
                fitted[index] = without_content(message)
    if habits.writes_calls and not habits.parallel:
        fitted = list(_one_call_a_turn(fitted))
    if calls and not habits.writes_calls:
        fitted = [_spell_out_calls(message, calls) for message in fitted]
    if not habits.writes_results:
        fitted = list(_spell_out_results(fitted))
    return _introduce(tools, calls, fitted) if tools and calls and not habits.lists_tools else fitted


def fit_tools(tools: Sequence[Mapping[str, Any]], style: ChatStyle) -> Sequence[Mapping[str, Any]]:
    """Descriptions are optional, but some templates fail without them."""
    needed, fitted = style.habits.needs_descriptions, []
    for tool in tools:
        function, parameters = dict(tool["function"]), tool["function"]["parameters"]
        if needed:
            function.setdefault("description", "")
        if needed == "everywhere" and isinstance(listed := parameters.get("properties"), dict):
            filled = {key: {"description": ""} | each for key, each in listed.items() if isinstance(each, dict)}
            function["parameters"] = parameters | {"properties": listed | filled}
        fitted.append({**tool, "function": function})
    return fitted


def simplify_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """The same tool, for a template that rewrites schemas as Python's or TypeScript's types and fails on some."""
    parameters = {"properties": {}} | tool["function"]["parameters"]
    return {**tool, "function": tool["function"] | {"parameters": _simplify_members(parameters, _MAX_DEPTH)}}


def _simplify_members(schema: dict[str, Any], depth: int) -> dict[str, Any]:
    if not depth:
        return schema
    inner = {key: _simplify(schema[key], depth - 1) for key in ("items", "additionalProperties") if schema.get(key)}
    if isinstance(listed := schema.get("properties"), dict):
        inner["properties"] = {key: _simplify(each, depth - 1) for key, each in listed.items()}
    return schema | inner


def _simplify(schema: object, depth: int) -> object:
    """It is an object with at most one type, and its default is in its description."""
    if not isinstance(schema, dict):
        return {"not": {}} if schema is False else {} if schema is True else schema
    plain = _simplify_members(dict(schema), depth)
    if isinstance(types := plain.get("type"), list) or types == "null":
        types = [types] if types == "null" else types
        if len(others := [each for each in types if each != "null"]) == 1:
            plain |= {"type": others[0]} | ({"nullable": True} if "null" in types else {})
        else:
            del plain["type"]
            plain.setdefault("anyOf", [{"type": each} for each in types])
    if plain.get("type") == "object":
        plain.setdefault("additionalProperties", {})
    if "default" in plain:
        plain["description"] = f"{plain.get('description') or ''} (default: {to_json(plain.pop('default'))})".lstrip()
    return plain


def shorten_id(call_id: str) -> str:
    return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def alternate_roles(messages: Sequence[Message]) -> list[Message]:
    """For templates that insist on turns which alternate, are not empty, and include a user's."""
    if all(message["role"] != "user" for message in messages):
        count = count_leading_system(messages)
        messages = [*messages[:count], _BLANK_QUESTION, *messages[count:]]
    said = [each for each in messages[:-1] if each["role"] != "assistant" or each["content"] or "tool_calls" in each]
    fitted: list[Message] = []
    for role, group in itertools.groupby([*said, messages[-1]], lambda message: message["role"]):
        if role not in ("user", "assistant"):
            fitted += group
            continue
        if fitted and role == "user" and fitted[-1]["role"] == "tool":
            fitted.append({"role": "assistant", "content": " "})
        if role == "assistant" and (not fitted or fitted[-1]["role"] == "system"):
            fitted.append(_BLANK_QUESTION)
        run = list(group)
        calls = [call for message in run for call in message.get("tool_calls", ())]
        merged = run[-1] | {"content": "\n\n".join(filter(None, (message["content"] for message in run)))}
        fitted.append(merged | {"tool_calls": calls} if calls else merged)
    return fitted


def _order_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Results follow their calls at once, and in the same order. Most templates show nothing else to pair them by."""
    places: dict[str, int] = {}  # of the last answer's calls

    def place(message: Message) -> int:
        return places.get(message["tool_call_id"], len(places)) if message["role"] == "tool" else len(places) + 1

    for are_answers, group in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        if are_answers:
            ids = dict.fromkeys(call["id"] for call in run[-1].get("tool_calls", ()))
            places = {id: index for index, id in enumerate(ids)}
        yield from run if are_answers or not places else sorted(run, key=place)


def _link_results(messages: Iterable[Message], style: ChatStyle) -> Iterator[Message]:
    """Gives calls and results the ids that the template wants, and a result its function's name if that is shown."""
    habits, count = style.habits, itertools.count()
    latest: dict[str, deque[Message]] = {}  # the calls of the last turn that had any, by the ids that the client gave

    def fit_id(call_id: str, name: str) -> str:
        if habits.ids == "named":
            return f"functions.{name}:{next(count)}"
        return shorten_id(call_id) if habits.ids == "short" else call_id

    for message in messages:
        if given := message.get("tool_calls"):
            calls = [call | {"id": fit_id(call["id"], call["function"]["name"])} for call in given]
            message, latest = message | {"tool_calls": calls}, {}
            for before, call in zip(given, calls, strict=True):
                latest.setdefault(before["id"], deque()).append(call)
        elif message["role"] == "tool":
            same = latest.get(message["tool_call_id"])
            call = same and (same.popleft() if len(same) > 1 else same[0])
            name = call["function"]["name"] if call else str(message.get("name", "unknown"))
            message = message | {"tool_call_id": call["id"] if call else fit_id(message["tool_call_id"], name)}
            if call and (habits.names_results or not habits.writes_results):
                message = {"name": name} | message
        yield message


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call is followed by its result, as if they had come one after another."""
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, deque[Message]] = {}
        while pending and pending[0]["role"] == "tool":
            results.setdefault(pending[0]["tool_call_id"], deque()).append(pending.popleft())
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if own := results.get(call["id"]):
                yield own.popleft()
        yield from itertools.chain.from_iterable(results.values())


def _spell_out_calls(message: Message, described: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    message = dict(message)
    written = write_calls(described, [call["function"] for call in message.pop("tool_calls")])
    return message | {"content": "\n".join(filter(None, [message["content"], written]))}


def _spell_out_results(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # as one turn, since many templates want the roles to alternate
            results = (_RESULT.format(name=each.get("name", "call"), text=each["content"]) for each in group)
            yield {"role": "user", "content": "\n".join(results) + _AFTER_RESULTS}
        else:
            yield from group


def _introduce(tools: Sequence[Mapping[str, Any]], described: CallFormat, messages: list[Message]) -> list[Message]:
    """No system message is added: some templates refuse one, and others would drop their default for it."""
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    introduction = _INTRODUCTION.format(tools=listed, example=write_calls(described, [_EXAMPLE]).strip())
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": introduction}, *messages]
    parts = [first["content"], introduction] if first["role"] == "system" else [introduction, first["content"]]
    return [first | {"content": "\n\n".join(parts)}, *rest]
