"""The fields of a chat body that shape its prompt."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from headlong.inputs.text.chat_prompt import ChatOptions, Effort
from headlong.inputs.text.conversation import Conversation
from headlong.server.body import Fields, Json
from headlong.server.openai.structure import Constraint
from headlong.server.service import Service
from headlong.types.errors import RequestError

OPTIONS: dict[str, Any] = {
    "tools": list[dict[str, Any]],
    "tool_choice": str | dict[str, Any],
    "parallel_tool_calls": bool,
    "tool_prompt": str,
    "reasoning_effort": Effort | Literal["default"],  # Groq's word for none given
    "add_generation_prompt": bool,
    "continue_final_message": bool,
    "chat_template_kwargs": dict[str, Any],
}
# Other servers' ways to say `reasoning_effort`: Qwen's, Ollama's, OpenRouter's, and DeepSeek's or Anthropic's.
SWITCHES: dict[str, Any] = {
    "enable_thinking": bool,
    "think": bool | Effort,
    "reasoning": dict[str, Any],
    "thinking": bool | dict[str, Any],
}
_OLDER_NAMES = {"tools": "functions", "tool_choice": "function_call"}


@dataclass(frozen=True)
class ChatFields:
    messages: list[Json]
    options: ChatOptions
    has_functions: bool
    """The tools came in OpenAI's older shape, whose reply has room for one call."""

    @classmethod
    def take(cls, fields: Fields) -> Self:
        options = fields.take_each(OPTIONS)
        if options.get("reasoning_effort") == "default":
            del options["reasoning_effort"]
        _take_other_switches(fields, options)
        functions = fields.take("functions", OPTIONS["tools"], [])
        choice = fields.take("function_call", OPTIONS["tool_choice"])
        if functions:
            if options.get("tools"):
                raise RequestError("functions", "cannot be combined with tools; list them all in tools")
            options |= {"tools": functions, "parallel_tool_calls": False}
        if choice is not None and (functions or "tool_choice" not in options):
            options["tool_choice"] = choice
        return cls(fields.require("messages", list[dict[str, Any]]), ChatOptions(**options), bool(functions))

    def read(self, service: Service, lora: str | None) -> Conversation:
        try:
            return service.llm.read_chat(self.messages, self.options, lora)
        except RequestError as error:
            raise RequestError(self._as_sent(error.field), error.problem) from None

    def constrain(self, conversation: Conversation, asked: Constraint | None) -> Constraint | None:
        source = asked.source if asked and not conversation.tools.required else self._as_sent("tools")
        try:
            grammar = conversation.grammar(asked and (asked.field, asked.value))
        except RequestError as error:
            field = source if asked and error.field == asked.field else self._as_sent(error.field)
            raise RequestError(field, error.problem) from None
        return asked if grammar is None else Constraint(source, "grammar", grammar)

    def _as_sent(self, field: str) -> str:
        name, bracket, rest = field.partition("[")
        return _OLDER_NAMES.get(name, name) + bracket + rest if self.has_functions else field


def _take_other_switches(fields: Fields, options: Json) -> None:
    for name, value in fields.take_each(SWITCHES).items():
        if isinstance(value, dict):
            inner = Fields(value, f"{name}.")
            mode = inner.take("type", Literal["enabled", "adaptive", "disabled"])
            enabled = inner.take("enabled", bool, mode and mode != "disabled")
            value = inner.take("effort", Effort, enabled)
            inner.finish()
        if isinstance(value, str):
            options.setdefault("reasoning_effort", value)
        elif value is not None:
            options["chat_template_kwargs"] = {"enable_thinking": value} | options.get("chat_template_kwargs", {})
