"""The tools that a chat offers, and which of them the model may call."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from headlong.inputs.text.answers.scanner import MAX_NAME, NAME_CHARACTER
from headlong.inputs.text.chat import to_json
from headlong.inputs.text.fields import UnknownNames, convert
from headlong.types.errors import RequestError

Json: TypeAlias = dict[str, Any]

CUSTOM_KEY = "input"
"""A custom tool takes free text. To the model it is a function with this one parameter."""

_NAME = re.compile(f"{NAME_CHARACTER}{{1,{MAX_NAME}}}")
_SCHEMA_KEYS = ("parameters", "arguments", "input_schema", "inputSchema")  # OpenAI's, TGI's, Anthropic's and MCP's
_FUNCTION_KEYS = ("name", "description", *_SCHEMA_KEYS, "strict", "return")  # transformers writes the last
_HINTS = ("type", "cache_control")
_MODES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}


@dataclass(frozen=True, kw_only=True)
class Tools:
    offered: list[Json]
    """The tools that the model is told of, in OpenAI's shape."""
    functions: dict[str, Json]
    """The functions that it may call, by name."""
    required: bool
    several: bool
    grammars: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each custom tool that has one: `grammar` or `regex`, and its source."""

    @classmethod
    def read(cls, listed: object, choice: object, *, several: bool) -> Self:
        offered, grammars = _read_tools(listed or [], "tools")
        functions = {tool["function"]["name"]: tool["function"] for tool in offered}
        if len(functions) < len(offered):
            raise RequestError("tools", "must each have a name of their own")
        match "auto" if choice is None else choice:
            case {"allowed_tools": allowed}:
                mode, functions = _read_allowed(allowed, functions)
            case str(word) if word in _MODES and (word != "any" or word not in functions):
                mode = _MODES[word]
            case str(name) | {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
                mode, functions, several = "required", _select(functions, [name]), False
            case {"type": str(word)} if word in _MODES:
                mode = _MODES[word]
            case _:
                raise RequestError(
                    "tool_choice", "must be auto, none or required, name a function or hold allowed_tools"
                )
        if mode == "none":
            offered, functions = [], {}
        if mode == "required" and not functions:
            raise RequestError("tool_choice", "requires a call, but there are no tools")
        return cls(
            offered=offered, functions=functions, required=mode == "required", several=several, grammars=grammars
        )

    @property
    def has_strict(self) -> bool:
        return any(function.get("strict") or name in self.grammars for name, function in self.functions.items())

    @property
    def need_grammar(self) -> bool:
        narrowed = len(self.functions) < len(self.offered)
        return bool(self.functions) and (self.required or self.has_strict or narrowed or not self.several)


def _read_allowed(values: object, functions: dict[str, Json]) -> tuple[str, dict[str, Json]]:
    """The mode, and the functions that are left to call. The model is still told of all, so the prompt stays cached."""
    path = "tool_choice.allowed_tools"
    allowed = convert(path, values, Json)
    mode = convert(f"{path}.mode", allowed.get("mode"), Literal["auto", "required"])
    names = [tool["function"]["name"] for tool in _read_tools(allowed.get("tools"), f"{path}.tools")[0]]
    return mode if names or mode == "required" else "none", _select(functions, names)


def _select(functions: dict[str, Json], names: list[str]) -> dict[str, Json]:
    for name in names:
        if name not in functions:
            raise RequestError("tool_choice", f"names {name[:MAX_NAME]!r}, which is not among the tools")
    return {name: functions[name] for name in names}


def _read_tools(listed: object, path: str) -> tuple[list[Json], dict[str, tuple[str, str]]]:
    unknown, tools, grammars = UnknownNames(), [], {}
    for index, tool in enumerate(convert(path, listed, list[Json])):
        tool, grammar = _read_custom(tool, f"{path}[{index}]") if tool.get("type") == "custom" else (tool, None)
        tools.append(_read_tool(tool, f"{path}[{index}]", unknown))
        if grammar:
            grammars[tool["name"]] = grammar
    try:
        to_json(tools)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(path, f"must hold only JSON: {error}") from None
    return tools, grammars


def _read_custom(tool: Json, path: str) -> tuple[Json, tuple[str, str] | None]:
    """The function that stands for a custom tool, and its grammar."""
    custom = convert(path := f"{path}.custom", tool.get("custom"), Json)
    description, grammar = convert(f"{path}.description", custom.get("description"), str | None), None
    shape = convert(path := f"{path}.format", custom.get("format") or {"type": "text"}, Json)
    if convert(f"{path}.type", shape.get("type"), Literal["text", "grammar"]) == "grammar":
        given = convert(path := f"{path}.grammar", shape.get("grammar"), Json)
        syntax = convert(f"{path}.syntax", given.get("syntax"), Literal["lark", "regex"])
        definition = convert(f"{path}.definition", given.get("definition"), str)
        grammar = "grammar" if syntax == "lark" else "regex", definition
        description = (
            f"{description or ''}\n\nThe {CUSTOM_KEY} must match this {syntax} grammar:\n{definition}".lstrip()
        )
    parameters = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}
    return {"name": custom.get("name"), "description": description, "parameters": parameters}, grammar


def _read_tool(tool: Json, path: str, unknown: UnknownNames) -> Json:
    """A function may come without its wrapper."""
    convert(f"{path}.type", tool.get("type"), Literal["function", None])
    outer = {"strict": tool.get("strict")}
    if "function" in tool:
        for key in tool.keys() - {"function", *outer, *_HINTS}:
            unknown.check(path, key, ())
        tool = convert(path := f"{path}.function", tool["function"], Json)
    given = {key: value for key, value in [*outer.items(), *tool.items()] if value is not None}
    for key in given.keys() - {*_FUNCTION_KEYS, *_HINTS}:
        unknown.check(path, key, {"name", "description", "parameters", "strict"} - given.keys())

    def optional(key: str, kind: Any) -> Json:
        return {key: convert(f"{path}.{key}", given[key], kind)} if key in given else {}

    name = convert(f"{path}.name", given.get("name"), str)
    if not _NAME.fullmatch(name):
        raise RequestError(f"{path}.name", f"must be 1 to {MAX_NAME} letters, digits or any of _-.:/")
    schemas = [schema for key in _SCHEMA_KEYS for schema in optional(key, Json).values() if schema]
    function = {
        "name": name,
        **optional("description", str),
        "parameters": schemas[0] if schemas else {"type": "object", "properties": {}},
        **optional("strict", bool),
        **optional("return", Json),
    }
    return {"type": "function", "function": function}
