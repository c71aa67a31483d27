"""The fields that offer tools."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from headlong.server.body import Fields, Json
from headlong.text.tool_calls import NAME
from headlong.types.errors import RequestError

_MAX_NAME = 128


@dataclass(frozen=True, kw_only=True)
class Tools:
    offered: list[Json]
    """What the model is told of, in OpenAI's shape."""
    functions: dict[str, Json]
    """What it may call, by name."""
    required: bool
    several: bool
    prompt: str

    @classmethod
    def take(cls, fields: Fields) -> Self:
        listed = fields.take("tools", list[dict[str, Any]], [])
        offered = [_read_tool(tool, f"tools[{index}].") for index, tool in enumerate(listed)]
        functions = {tool["function"]["name"]: tool["function"] for tool in offered}
        if len(functions) < len(offered):
            raise RequestError("tools", "must each have a name of their own")
        several, prompt = fields.take("parallel_tool_calls", bool, True), fields.take("tool_prompt", str, "")
        choice = fields.take("tool_choice", str | dict[str, Any], "auto")
        if isinstance(choice, dict) and "allowed_tools" in choice:
            choice, functions = _read_allowed(choice, functions)
        match choice:
            case "auto":
                pass
            case "none":
                offered, functions = [], {}
            case "required":
                if not functions:
                    raise RequestError("tool_choice", "requires a call, but there are no tools")
            case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
                functions, several = _select(functions, [name]), False
            case _:
                raise RequestError(
                    "tool_choice", "must be auto, none or required, name a function or hold allowed_tools"
                )
        required = choice not in ("auto", "none")
        return cls(offered=offered, functions=functions, required=required, several=several, prompt=prompt)

    @property
    def need_grammar(self) -> bool:
        strict = any(function.get("strict") for function in self.functions.values())
        narrowed = len(self.functions) < len(self.offered)
        return bool(self.functions) and (self.required or strict or narrowed or not self.several)


def _read_allowed(values: Json, functions: dict[str, Json]) -> tuple[str, dict[str, Json]]:
    """The mode, and the functions that are left to call. The model is still told of all, so the prompt stays cached."""
    choice, path = Fields(values, "tool_choice."), "tool_choice.allowed_tools."
    allowed = Fields(choice.require("allowed_tools", dict[str, Any]), path)
    choice.refuse_rest({"type": ["allowed_tools"]})
    mode, listed = allowed.require("mode", Literal["auto", "required"]), allowed.require("tools", list[dict[str, Any]])
    allowed.refuse_rest({})
    names = [_read_tool(tool, f"{path}tools[{index}].")["function"]["name"] for index, tool in enumerate(listed)]
    return mode if names or mode == "required" else "none", _select(functions, names)


def _select(functions: dict[str, Json], names: list[str]) -> dict[str, Json]:
    for name in names:
        if name not in functions:
            raise RequestError("tool_choice", f"names {name[:_MAX_NAME]!r}, which is not among the tools")
    return {name: functions[name] for name in names}


def _read_tool(values: Json, path: str) -> Json:
    tool = Fields(values, path)
    tool.take("type", Literal["function"])
    fields = Fields(tool.require("function", dict[str, Any]), f"{path}function.")
    tool.refuse_rest({})
    if len(name := fields.require("name", str)) > _MAX_NAME or not NAME.fullmatch(name):
        raise RequestError(f"{path}function.name", f"must be 1 to {_MAX_NAME} letters, digits or any of _-.:/")
    schema_key = "parameters" if "parameters" in fields else "arguments"  # TGI takes either
    function = {
        "name": name,
        **fields.take_each({"description": str}),
        "parameters": fields.take(schema_key, dict[str, Any]) or {"type": "object", "properties": {}},
        **fields.take_each({"strict": bool, "return": dict[str, Any]}),  # transformers writes the second
    }
    fields.refuse_rest({})
    return {"type": "function", "function": function}
