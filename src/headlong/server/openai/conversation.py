"""A chat body's prompt, and what that prompt means for the answer."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from headlong.server.body import Fields
from headlong.server.openai.messages import read_messages
from headlong.server.openai.structure import Constraint
from headlong.server.openai.tools import Tools
from headlong.text.answer import AnswerParser
from headlong.text.answer_grammar import AnswerGrammar
from headlong.text.reasoning import END_THINK, THINK
from headlong.text.tokenizer import Tokenizer
from headlong.text.tool_prompt import spell_out_tools
from headlong.text.tool_styles import HERMES, ToolStyle, detect_style
from headlong.types.errors import RequestError

_NOT_VARIABLES = ("messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, kw_only=True)
class Conversation:
    text: str
    continued: str
    """The start of the answer, if the last message gave one."""
    tools: Tools
    style: ToolStyle
    thinking: bool
    """The text ends inside a thought."""
    may_think: bool

    @classmethod
    def take(cls, tokenizer: Tokenizer, fields: Fields) -> Self:
        tools = Tools.take(fields)
        template = tokenizer.chat_template.source(tools=bool(tools.offered))
        style = detect_style(template)
        messages = read_messages(fields.require("messages", list[dict[str, Any]]), style or HERMES)
        variables = _take_effort(fields, template) | _take_variables(fields, ends_in_answer=_is_answer(messages[-1]))
        continued = messages[-1]["content"] if variables["continue_final_message"] else ""

        if tools.offered and tools.prompt:
            asker = next((message for message in reversed(messages) if message["role"] == "user"), messages[0])
            asker["content"] += f"\n\n{tools.prompt}"
        if style is None:
            messages = spell_out_tools(messages, tools.offered)
        elif tools.offered:
            variables["tools"] = tools.offered
        text = tokenizer.chat_template.render(messages, variables)

        ending = text.rstrip()
        return cls(
            text=text,
            continued=continued,
            tools=tools,
            style=style or HERMES,
            thinking=ending.endswith(THINK) or continued.rfind(THINK) > continued.rfind(END_THINK),
            may_think=END_THINK in template and not continued and not ending.endswith(END_THINK),
        )

    @property
    def markers(self) -> list[str]:
        """What the answer's parser must be able to see."""
        thought = [THINK, END_THINK] if self.thinking or self.may_think else []
        return [*thought, *(self.style.markers if self.tools.functions else [])]

    def new_parser(self) -> AnswerParser:
        return AnswerParser(self.style, self.tools.functions, thinking=self.thinking)

    def constrain(self, tokenizer: Tokenizer, asked: Constraint | None) -> Constraint | None:
        """What is `asked` holds for the content, and leaves the model free to think first or to call a tool."""
        tools = self.tools
        if not tools.need_grammar and not (asked and (tools.functions or self.thinking or self.may_think)):
            return asked
        grammar, answers, source = AnswerGrammar(tokenizer), [], "tools"
        if asked and not tools.required:
            source = asked.source
            if tools.functions and not self.style.opener:
                raise RequestError(
                    source, "cannot be combined with optional tools, as this model's calls are bare JSON"
                )
            try:
                answers.append(grammar.constrained(asked.field, asked.value))
            except RequestError as error:
                raise RequestError(source, error.problem) from None
        if functions := list(tools.functions.values()):
            prose = not (asked or tools.required)
            answers.append(grammar.calls(self.style, functions, several=tools.several, prose=prose))
        return Constraint(source, "grammar", grammar.finish(answers, thinking=self.thinking, may_think=self.may_think))


def _is_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _take_effort(fields: Fields, template: str) -> dict[str, Any]:
    """The variables by which this template is told how hard to think."""
    if (effort := fields.take("reasoning_effort", Effort)) is None:
        return {}
    can_stop = "enable_thinking" in template or END_THINK not in template
    if "reasoning_effort" not in template and not (effort == "none" and can_stop):
        raise RequestError("reasoning_effort", f"cannot be {effort}: the model's chat template has no such setting")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _take_variables(fields: Fields, *, ends_in_answer: bool) -> dict[str, Any]:
    variables: dict[str, Any] = fields.take("chat_template_kwargs", dict[str, Any], {})
    for name in _NOT_VARIABLES:
        if name in variables:
            raise RequestError("chat_template_kwargs", f"cannot set {name}")
    continues = fields.take("continue_final_message", bool, ends_in_answer and "add_generation_prompt" not in fields)
    opens = fields.take("add_generation_prompt", bool, not continues)
    return variables | {"continue_final_message": continues, "add_generation_prompt": opens}
