"""The tools of a response. To the model each is one function, whatever its kind or namespace."""

from collections import defaultdict
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from headlong.inputs.text.fields import MAX_NAME, convert, find_intended
from headlong.server.body import Json, doc
from headlong.server.variants import Variant, VariantReader, type_of
from headlong.types.errors import RequestError

SEARCH = "tool_search"


class FunctionTool(Variant, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Annotated[bool, doc("Left out of the prompt, if the client has a tool_search")] = False


class TextInput(Variant, tag="text"):
    pass


class GrammarInput(Variant, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Variant, tag="custom"):
    """Takes one string, which a grammar may hold."""

    name: str
    description: str | None = None
    format: Annotated[Json | None, doc("Of the type text, or grammar with a syntax and a definition")] = None
    defer_loading: bool = False


class NamespaceTool(Variant, tag="namespace"):
    name: Annotated[str, Meta(max_length=128)]
    tools: Annotated[list[Json], doc("Functions and custom tools")]
    description: str | None = None


class SearchTool(Variant, tag=SEARCH):
    """Only one that the client executes is offered."""

    execution: Literal["client", "server"] = "server"
    description: str | None = None
    parameters: Json | None = None


TOOLS = (FunctionTool, CustomTool, NamespaceTool, SearchTool)
_TYPES = [type_of(kind) for kind in TOOLS]


class Callee(NamedTuple):
    path: str
    item_type: str  # of its calls
    name: str
    namespace: str | None
    definition: Json  # in a chat's shape
    is_deferred: bool


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, reader: VariantReader, listed: list[Json]) -> None:
        self.callees: dict[str, Callee] = {}  # by the names that the model sees
        self._reader = reader
        self._unchosen: defaultdict[str | None, list[str]] = defaultdict(list)  # by namespace
        self.accepted = [tool for index, tool in enumerate(listed) if self.add(f"tools[{index}]", tool, is_listed=True)]
        """Those of `listed` that are not hosted."""

    def add(self, path: str, sent: Json, *, is_listed: bool = False) -> list[str]:
        """Returns its functions' names. One that is not listed comes from the history, and loads or replaces a tool."""
        if isinstance(kind := sent.get("type"), str) and kind not in _TYPES and not find_intended(kind, _TYPES):
            return []
        match tool := self._reader.read(path, sent, *TOOLS):
            case SearchTool(execution="server"):
                return []
            case SearchTool():
                function = {"name": SEARCH, "description": tool.description, "parameters": tool.parameters}
                found = [Callee(path, "tool_search_call", SEARCH, None, function, False)]
            case NamespaceTool():
                found = [
                    self._read(f"{path}.tools[{index}]", each, tool.name, None if index else tool.description)
                    for index, each in enumerate(tool.tools)
                ]
            case _:
                found = [self._read(path, sent, None, None)]
        return [self._put(callee, is_listed) for callee in found]

    def offered(self) -> dict[str, Json]:
        """By their paths."""
        can_search = any(callee.item_type == "tool_search_call" for callee in self.callees.values())
        return {each.path: each.definition for each in self.callees.values() if not (each.is_deferred and can_search)}

    def find(self, name: str) -> Callee:
        """A name that the model has made up is passed on as a function's."""
        return self.callees.get(name) or Callee("", "function_call", name, None, {}, False)

    def choose(self, choice: str | Json) -> str | Json:
        """A chat's `tool_choice`."""
        if isinstance(choice, str):
            return convert("tool_choice", choice, Literal["none", "auto", "required"])  # type: ignore[no-any-return]
        if choice.get("type") != "allowed_tools":
            if not (names := self._select("tool_choice", choice)):
                problem = f"is {str(choice.get('type'))[:MAX_NAME]!r}, a hosted tool that this server lacks"
                raise RequestError("tool_choice.type", f"{problem}; name a function or a custom tool")
            return {"name": names[0]} if len(names) == 1 else _allow("required", names)
        listed = enumerate(convert("tool_choice.tools", choice.get("tools"), list[Json]))
        mode = convert("tool_choice.mode", choice.get("mode"), Literal["auto", "required"])
        return _allow(mode, [name for at, each in listed for name in self._select(f"tool_choice.tools[{at}]", each)])

    def _select(self, path: str, named: Json) -> list[str]:
        """Loads the tools that are named."""
        if (kind := convert(f"{path}.type", named.get("type"), str)) not in _TYPES:
            return []
        name = SEARCH if kind == SEARCH else convert(f"{path}.name", named.get("name"), str)
        names = [full_name(name, convert(f"{path}.namespace", named.get("namespace"), str | None))]
        if kind == "namespace" and name in self._unchosen:
            names, self._unchosen[name] = self._unchosen[name], []
        for key in self.callees.keys() & names:
            self.callees[key] = self.callees[key]._replace(is_deferred=False)
        return names

    def _read(self, path: str, sent: Json, namespace: str | None, preface: str | None) -> Callee:
        """`preface` describes the namespace, and goes to its first tool."""
        tool: FunctionTool | CustomTool = self._reader.read(path, sent, FunctionTool, CustomTool)  # type: ignore[assignment]
        description = "\n\n".join(filter(None, [preface, tool.description]))
        head: Json = {"name": full_name(tool.name, namespace), "description": description}
        if isinstance(tool, FunctionTool):
            function = head | {"parameters": tool.parameters, "strict": tool.strict or None}
            return Callee(path, "function_call", tool.name, namespace, function, tool.defer_loading)
        format = self._reader.read(f"{path}.format", tool.format or {"type": "text"}, TextInput, GrammarInput)
        if isinstance(format, GrammarInput):
            head["format"] = {"type": "grammar", "grammar": {"syntax": format.syntax, "definition": format.definition}}
        return Callee(
            path, "custom_tool_call", tool.name, namespace, {"type": "custom", "custom": head}, tool.defer_loading
        )

    def _put(self, callee: Callee, is_listed: bool) -> str:
        if (name := full_name(callee.name, callee.namespace)) in self.callees and is_listed:
            raise RequestError(f"{callee.path}.name", "is that of an earlier tool")
        self.callees[name] = callee if is_listed else callee._replace(is_deferred=False)
        self._unchosen[callee.namespace].append(name)
        return name


def _allow(mode: str, names: list[str]) -> Json:
    return {"allowed_tools": {"mode": mode, "tools": [{"name": name} for name in names]}}
