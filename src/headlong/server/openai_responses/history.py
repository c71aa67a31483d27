"""From a response's input items to a chat's messages."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from headlong.server.blocks import unseal
from headlong.server.body import Json, doc
from headlong.server.openai_responses.tools import SEARCH, Toolbox, full_name
from headlong.server.variants import Variant, VariantReader, as_result

HINTS = (
    *("id", "status", "phase", "annotations", "logprobs", "parsed", "parsed_arguments", "prompt_cache_breakpoint"),
    *("caller", "allowed_callers", "async", "output_schema", "execution", "role", "name", "namespace", "created_by"),
    "detail",
)


class InputText(Variant, tag="input_text"):
    text: str


class OutputText(InputText, tag="output_text"):
    pass


class PlainText(InputText, tag="text"):
    pass


class SummaryText(InputText, tag="summary_text"):
    pass


class ReasoningText(InputText, tag="reasoning_text"):
    pass


class RefusalPart(Variant, tag="refusal"):
    refusal: str


class InputImage(Variant, tag="input_image"):
    image_url: Annotated[str, doc("A data: URL, unless the server allows others")]


class MessageItem(Variant, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: Annotated[str | list[Json], doc("Parts of the types input_text, input_image, output_text and refusal")]

    is_default: ClassVar = True


class ReasoningItem(Variant, tag="reasoning"):
    """The thought is the first of these that holds one: content, encrypted_content, summary."""

    content: list[Json] | None = None
    encrypted_content: str | None = None
    summary: list[Json] | None = None


class FunctionCallItem(Variant, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Variant, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class SearchCallItem(Variant, tag="tool_search_call"):
    arguments: Json
    call_id: str | None = None


class FunctionOutputItem(Variant, tag="function_call_output"):
    output: str | list[Json]
    call_id: str | None = None


class CustomOutputItem(FunctionOutputItem, tag="custom_tool_call_output"):
    pass


class SearchOutputItem(Variant, tag="tool_search_output"):
    tools: list[Json]
    call_id: str | None = None


class AdditionalToolsItem(Variant, tag="additional_tools"):
    tools: list[Json]


class WebSearchItem(Variant, tag="web_search_call"):
    """Left out, since it holds no results."""

    action: Any = None


class ItemReference(Variant, tag="item_reference"):
    """An output item of a stored response."""

    id: str


ITEMS = (
    MessageItem,
    ReasoningItem,
    FunctionCallItem,
    FunctionOutputItem,
    CustomCallItem,
    CustomOutputItem,
    SearchCallItem,
    SearchOutputItem,
    AdditionalToolsItem,
    WebSearchItem,
)


def read_items(
    reader: VariantReader, items: Iterable[tuple[str, Json]], toolbox: Toolbox, *, takes_images: bool
) -> list[Json]:
    """Takes each item with its path. The tools that items bring are added to `toolbox`."""
    messages: list[Json] = []

    def answer() -> Json:
        """The assistant's items in a row are one message."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def add_call(id: str | None, name: str, arguments: str | Json) -> None:
        answer().setdefault("tool_calls", []).append({"id": id, "function": {"name": name, "arguments": arguments}})

    def texts(path: str, parts: str | list[Json] | None, *kinds: type[Variant]) -> list[Any]:
        """An image, if that is among the `kinds`, comes as a chat's part."""
        if isinstance(parts, str):
            return [parts]
        found: list[Any] = [
            reader.read(f"{path}[{at}]", part, *kinds, PlainText) for at, part in enumerate(parts or ())
        ]
        return [_as_part(part) for part in found]

    images = (InputImage,) if takes_images else ()
    for path, sent in items:
        match item := reader.read(path, sent, *ITEMS):
            case MessageItem():
                kinds = (InputText, OutputText, RefusalPart, *(() if item.role == "assistant" else images))
                content = texts(f"{path}.content", item.content, *kinds)
                if item.role == "assistant":
                    answer()["content"] += content
                else:
                    messages.append({"role": item.role, "content": content})
            case ReasoningItem():
                thought = (
                    "".join(texts(f"{path}.content", item.content, ReasoningText))
                    or unseal(f"{path}.encrypted_content", item.encrypted_content or "")
                    or "\n\n".join(texts(f"{path}.summary", item.summary, SummaryText))
                )
                if thought:
                    answer()["content"].append({"type": "thinking", "thinking": thought})
            case FunctionCallItem():
                add_call(item.call_id, full_name(item.name, item.namespace), item.arguments)
            case CustomCallItem():
                add_call(item.call_id, full_name(item.name, item.namespace), {"input": item.input})
            case SearchCallItem():
                add_call(item.call_id, SEARCH, item.arguments)
            case FunctionOutputItem():
                output = as_result(texts(f"{path}.output", item.output, InputText, OutputText, *images))
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            case SearchOutputItem() | AdditionalToolsItem():
                names = [
                    name for at, tool in enumerate(item.tools) for name in toolbox.add(f"{path}.tools[{at}]", tool)
                ]
                if isinstance(item, SearchOutputItem):
                    result = f"These tools can now be called: {', '.join(names)}" if names else "No tool was found."
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
    return messages


def _as_part(part: InputText | RefusalPart | InputImage) -> str | Json:
    if isinstance(part, InputImage):
        return {"type": "image_url", "image_url": part.image_url}
    return part.refusal if isinstance(part, RefusalPart) else part.text
