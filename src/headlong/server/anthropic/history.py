"""From Anthropic's system prompt, messages and tools to a chat's."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from headlong.inputs.text.chat import to_json
from headlong.inputs.text.chat_prompt import Effort
from headlong.inputs.text.fields import MAX_NAME, convert
from headlong.server.blocks import unseal
from headlong.server.body import Json, doc
from headlong.server.variants import Variant, VariantReader, as_result, described
from headlong.types.errors import RequestError

_BILLING_HEADER = (
    "x-anthropic-billing-header:"  # Claude Code's. It differs between requests, and says nothing to a model
)
_HINTS = ("cache_control", "citations", "caller", "allowed_callers", "eager_input_streaming", "media_type", "status")


class TextBlock(Variant, tag="text"):
    text: str


class PlainSource(Variant, tag="text"):
    data: str


class BlockSource(Variant, tag="content"):
    content: str | list[TextBlock]


class DocumentBlock(Variant, tag="document"):
    source: Annotated[Json, doc("Of the type text or content")]
    title: str | None = None
    context: str | None = None


class Base64Source(Variant, tag="base64"):
    data: str


class UrlSource(Variant, tag="url"):
    url: str


class ImageBlock(Variant, tag="image"):
    source: Annotated[Json, doc("Of the type base64 or url")]


class SearchResultBlock(Variant, tag="search_result"):
    title: str
    source: str
    content: list[TextBlock]


class ToolReference(Variant, tag="tool_reference"):
    """Loads a deferred tool."""

    tool_name: str


class ThinkingBlock(Variant, tag="thinking"):
    thinking: str
    signature: str = ""


class RedactedThinkingBlock(Variant, tag="redacted_thinking"):
    """Left out, since only the server that wrote it can read it."""

    data: str = ""


class ToolUseBlock(Variant, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResultBlock(Variant, tag="tool_result"):
    tool_use_id: str
    content: Annotated[str | list[Json], doc("Text, images, documents, search results and tool references")] = ""
    is_error: bool = False


class ToolAddition(Variant, tag="tool_addition"):
    tool: Annotated[Json, doc("A tool_reference with a name, or a tool_definition")]


class ToolRemoval(Variant, tag="tool_removal"):
    tool: Annotated[Json, doc("A tool_reference with a name")]


class ToolByName(Variant, tag="tool_reference"):
    name: str


class ToolByValue(Variant, tag="tool_definition"):
    definition: Json


class ClientTool(Variant, tag="custom"):
    name: str
    input_schema: Json
    description: str = ""
    input_examples: list[Json] | None = None
    strict: bool = False
    defer_loading: Annotated[bool, doc("Left out of the prompt until the history names it")] = False

    is_default: ClassVar = True


_READABLE = (TextBlock, ImageBlock, DocumentBlock, SearchResultBlock)
_BLOCKS: dict[str, tuple[type[Variant], ...]] = {
    "user": (*_READABLE, ToolResultBlock),
    "assistant": (TextBlock, ThinkingBlock, RedactedThinkingBlock, ToolUseBlock),
    "system": (TextBlock, ToolAddition, ToolRemoval),
}
if TYPE_CHECKING:
    _AnyBlock: TypeAlias = Json
else:
    _AnyBlock = described(*dict.fromkeys(kind for kinds in _BLOCKS.values() for kind in kinds))


class InputMessage(Variant, tag="message"):
    role: Literal["user", "assistant", "system"]
    content: str | list[_AnyBlock] | None = None
    clear_at: Annotated[Literal["never", "next_user_message"], doc("Of a system message")] = "never"
    output_config: Annotated[Json | None, doc("Of a system message: the effort from here on")] = None

    is_default: ClassVar = True


class MessageHistory:
    """Its `messages` and `tools` are in OpenAI's shapes."""

    def __init__(
        self, system: str | list[Json], messages: list[Json], tools: list[Json], *, takes_images: bool
    ) -> None:
        self._takes_images = takes_images
        self.messages: list[Json] = []
        self.effort: Effort | None = None
        self._reader = VariantReader(_HINTS)
        self._tools: dict[str, tuple[str, ClientTool]] = {}  # by name, each with its path
        self._is_loaded: dict[str, bool] = {}  # of the tools that the history has loaded or removed
        for index, tool in enumerate(tools):
            self._define(f"tools[{index}]", tool)
        if len(self._tools) < len(tools):
            raise RequestError("tools", "must each have a name of their own")
        self._add_system_prompt(system)
        turns = [self._reader.read(f"messages[{index}]", each, InputMessage) for index, each in enumerate(messages)]
        last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
        for index, turn in enumerate(turns):
            self._add_turn(f"messages[{index}]", turn, is_cleared=turn.clear_at != "never" and index < last_user)

    def tools(self, chosen: str | None) -> dict[str, Json]:
        """Those that the model is told of, by their paths. `chosen` is one that it must call."""
        return {
            path: _as_function(tool)
            for name, (path, tool) in self._tools.items()
            if name == chosen or self._is_loaded.get(name, not tool.defer_loading)
        }

    def _add_system_prompt(self, system: str | list[Json]) -> None:
        if isinstance(system, str):  # a proxy may have joined the blocks
            texts = [system.partition("\n")[2] if system.startswith(_BILLING_HEADER) else system]
        else:
            texts = [self._reader.read(f"system[{index}]", each, TextBlock).text for index, each in enumerate(system)]
            texts = texts[1:] if texts and texts[0].startswith(_BILLING_HEADER) else texts
        if any(texts):
            self.messages.append({"role": "system", "content": texts})

    def _add_turn(self, path: str, turn: InputMessage, *, is_cleared: bool) -> None:
        if turn.content is None and not turn.output_config:
            raise RequestError(f"{path}.content", "is required")
        if turn.output_config and (effort := turn.output_config.get("effort")):
            self.effort = convert(f"{path}.output_config.effort", effort, Effort)
        for where, block in self._read_blocks(
            f"{path}.content", turn.content or ([] if turn.role == "system" else ""), _BLOCKS[turn.role]
        ):
            match block:
                case ThinkingBlock():
                    message, thought = self._message("assistant"), block.thinking
                    thought = thought or unseal(f"{where}.signature", block.signature)
                    message["content"].append({"type": "thinking", "thinking": thought})
                case ToolUseBlock():
                    call = {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                    self._message("assistant").setdefault("tool_calls", []).append(call)
                    self._is_loaded.setdefault(block.name, True)
                case ToolResultBlock():
                    parts = self._read_blocks(f"{where}.content", block.content, (*_READABLE, ToolReference))
                    content = as_result([self._as_part(*each) for each in parts], "Error: " * block.is_error)
                    self.messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
                case ToolAddition() | ToolRemoval():
                    self._is_loaded[self._name_tool(f"{where}.tool", block.tool)] = isinstance(block, ToolAddition)
                case _ if not is_cleared and not isinstance(block, RedactedThinkingBlock):
                    self._message(turn.role)["content"].append(self._as_part(where, block))

    def _message(self, role: str) -> Json:
        """Neighbours with one role are one turn."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]

    def _read_blocks(
        self, path: str, content: str | list[Json], kinds: tuple[type[Variant], ...]
    ) -> Iterator[tuple[str, Variant]]:
        if isinstance(content, str):
            yield path, TextBlock(content)
            return
        for index, block in enumerate(content):
            where = f"{path}[{index}]"
            if block.get("type") == "image" and not self._takes_images:
                # Claude Code knows these words, and sends the history again without it.
                raise RequestError(where, "is an image. Could not process image: the model reads only text")
            if isinstance(citations := block.get("citations"), dict) and citations.get("enabled"):
                raise RequestError(f"{where}.citations", "are not supported; ask for quotations in the prompt")
            yield where, self._reader.read(where, block, *kinds)

    def _as_part(self, path: str, block: Variant) -> str | Json:
        match block:
            case ImageBlock():
                image: Any = self._reader.read(f"{path}.source", block.source, Base64Source, UrlSource)
                url = image.url if isinstance(image, UrlSource) else f"data:;base64,{image.data}"
                return {"type": "image_url", "image_url": url}
            case DocumentBlock():
                source: Any = self._reader.read(f"{path}.source", block.source, PlainSource, BlockSource)
                body = source.data if isinstance(source, PlainSource) else source.content
                texts = [body] if isinstance(body, str) else [each.text for each in body]
                return "\n".join(filter(None, [block.title, block.context, *texts]))
            case SearchResultBlock():
                return "\n".join([block.title, block.source, *(each.text for each in block.content)])
            case ToolReference():
                self._is_loaded[block.tool_name] = True
                return f"The tool {block.tool_name} can now be called."
        assert isinstance(block, TextBlock)
        return block.text

    def _name_tool(self, path: str, sent: Json) -> str:
        tool = self._reader.read(path, sent, ToolByName, ToolByValue)
        return tool.name if isinstance(tool, ToolByName) else self._define(f"{path}.definition", sent["definition"])

    def _define(self, path: str, sent: Json) -> str:
        if (kind := sent.get("type")) not in (None, "custom"):
            problem = f"is {str(kind)[:MAX_NAME]!r}, a tool that Anthropic defines; send one with its own input_schema"
            raise RequestError(f"{path}.type", problem)
        tool = self._reader.read(path, sent, ClientTool)
        self._tools[tool.name] = path, tool
        return tool.name


def _as_function(tool: ClientTool) -> Json:
    examples = "".join(f"\nExample input: {to_json(example)}" for example in tool.input_examples or ())
    function = {"name": tool.name, "description": tool.description + examples, "parameters": tool.input_schema}
    return function | ({"strict": True} if tool.strict else {})
