"""The body of /v1/messages, and its translation into a `Call`."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

import msgspec
from msgspec import Meta

from headlong.inputs.text.chat_prompt import ChatOptions, Effort
from headlong.server.anthropic.history import ClientTool, InputMessage, MessageHistory, TextBlock
from headlong.server.blocks import OneAnswerBody
from headlong.server.body import Body, Json, Unsupported, doc, put
from headlong.server.call import Call
from headlong.server.openai.dialects import HINTS, UNSUPPORTED
from headlong.server.variants import described
from headlong.types.errors import RequestError

if TYPE_CHECKING:
    _Message: TypeAlias = Json
    _Text: TypeAlias = Json
    _Tool: TypeAlias = Json
else:
    _Message, _Text, _Tool = described(InputMessage), described(TextBlock), described(ClientTool)


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: Annotated[str, doc("With omitted, only the signature holds the thought")] = "summarized"

    hints: ClassVar = ("block_binding",)

    @property
    def is_on(self) -> bool:
        """`between_tools` turns it off for those of Anthropic's models that refuse `disabled`."""
        return self.type in ("enabled", "adaptive")


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def __post_init__(self) -> None:
        if (self.type == "tool") != (self.name is not None):
            raise RequestError("tool_choice.name", "must be given if the type is tool, and only then")


class JsonFormat(Body):
    type: Literal["json_schema"]
    schema: Json

    def constraints(self) -> list[tuple[str, Any]]:
        return [("json_schema", self.schema)]


class OutputConfig(Body):
    effort: Effort | None = None
    format: JsonFormat | None = None

    unsupported: ClassVar = {"task_budget": Unsupported([], "use max_tokens")}

    def constraints(self) -> list[tuple[str, Any]]:
        return self.format.constraints() if self.format else []


class CountTokensBody(OneAnswerBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Text] = ""
    tools: list[_Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Annotated[ThinkingConfig | None, doc("Without it, a model that can answer at once does")] = None
    output_config: OutputConfig | None = None
    output_format: Annotated[JsonFormat | None, doc("The older place of output_config.format")] = None
    metadata: Annotated[Json | None, doc("Its user_id is read as user")] = None

    constraint_holders: ClassVar = (*OneAnswerBody.constraint_holders, "output_config", "output_format")
    hints: ClassVar = (
        *(name for name in HINTS if name != "metadata"),
        *("anthropic_version", "betas", "cache_control", "diagnostics", "fallbacks", "inference_geo", "speed"),
    )
    unsupported: ClassVar = UNSUPPORTED | {
        "compaction": Unsupported([], "shorten the messages in the client"),
        "container": Unsupported(),
        "context_management": Unsupported(
            [{}, {"edits": []}]
            + [{"edits": [{"type": "clear_thinking_20251015", "keep": all}]} for all in ("all", {"type": "all"})],
            "shorten the messages in the client",
        ),
        "mcp_servers": Unsupported([[]], "call them from the client, and list their tools in tools"),
        "resumption": Unsupported(),
        "thread": Unsupported([], "send the whole conversation"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = self.given(("thinking_token_budget", "user"))
        if self.thinking and self.thinking.is_on:
            put(settings, "thinking_token_budget", self.thinking.budget_tokens, "thinking.budget_tokens")
        put(settings, "user", _read_user((self.metadata or {}).get("user_id")), "metadata.user_id")
        self.thinking_token_budget, self.user = settings.get("thinking_token_budget"), settings.get("user")

    def to_chat(self, call: Call) -> tuple[list[Json], ChatOptions]:
        """This may be slow, so it belongs in a thread."""
        history = MessageHistory(self.system, self.messages, self.tools or [], takes_images=call.service.takes_images)
        choice = self.tool_choice or ToolChoice("auto")
        thinks = self.thinking is not None and self.thinking.is_on
        effort = history.effort or (self.output_config.effort if self.output_config else None)
        return history.messages, ChatOptions(
            tools=call.list_tools(history.tools(choice.name)),
            tool_choice={"type": choice.type} if choice.name is None else {"name": choice.name},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=effort if thinks else None,
            chat_template_kwargs={"enable_thinking": thinks} | (self.chat_template_kwargs or {}),
        )


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0), doc("0 only fills the prefix cache")]


def _read_user(user_id: object) -> str | None:
    """Claude Code names its device and its session. The sessions on one device are one user's, and share the cache."""
    if not isinstance(user_id, str | None):
        raise RequestError("metadata.user_id", "must be a string")
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        names = msgspec.json.decode(user_id or "", type=Json)
        if names.get("device_id"):
            return msgspec.json.encode({key: name for key, name in names.items() if "session" not in key}).decode()
    return user_id
