"""Renders messages, tools and options into a prompt's text. Every chat goes through here."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, get_args

from headlong.inputs.text.answers import probes
from headlong.inputs.text.answers.description import Opening
from headlong.inputs.text.attachments import Attachments
from headlong.inputs.text.chat import ChatTemplate, Message
from headlong.inputs.text.fields import UnknownNames
from headlong.inputs.text.history import alternate_roles, fit_history, fit_tools, simplify_tool
from headlong.inputs.text.messages import count_leading_system, fold_system_messages, read_messages
from headlong.inputs.text.tools import Tools
from headlong.types.errors import RequestError

Effort: TypeAlias = probes.Effort

_ALSO_VARIABLES = ("tools", "add_generation_prompt", "continue_final_message")  # as in transformers
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768}  # tokens
_MARKER = "\ue000"


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What shapes a prompt besides its messages. The names and meanings are those of the server's fields."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    tool_prompt: str = ""
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Adds template variables. A request that says anything of thinking is not overruled under another name."""
        own = self.chat_template_kwargs or {}
        if not defaults or not isinstance(own, Mapping):
            return self
        if self.reasoning_effort or "reasoning_effort" in own:
            defaults = _without(defaults, *_THINKING_SWITCHES, "reasoning_effort")
        elif switches := [own[name] for name in _THINKING_SWITCHES if name in own]:
            keeps_effort = switches[0] and defaults.get("reasoning_effort") != "none"
            defaults = _without(defaults, *_THINKING_SWITCHES, *(() if keeps_effort else ("reasoning_effort",)))
        return dataclasses.replace(self, chat_template_kwargs={**defaults, **own})

    def settled(self) -> Self:
        """Checks the options, and moves those that came as template variables to their own fields."""
        if not isinstance(self.chat_template_kwargs or {}, Mapping):
            raise RequestError("chat_template_kwargs", "must map names to values")
        variables = dict(self.chat_template_kwargs or {})
        for name in ("messages", "chat_template"):  # the second is an option in transformers, which we would ignore
            if variables.pop(name, None) is not None:
                raise RequestError("chat_template_kwargs", f"cannot set {name}")
        moved = {name: value for name in _ALSO_VARIABLES if (value := variables.pop(name, None)) is not None}
        for name, value in moved.items():
            if getattr(self, name) not in (None, [], value):
                raise RequestError("chat_template_kwargs", f"sets {name}, which is also given with another value")
        options = dataclasses.replace(self, chat_template_kwargs=variables, **moved)
        if options.reasoning_effort not in (None, *get_args(Effort)):
            raise RequestError("reasoning_effort", f"must be one of {', '.join(get_args(Effort))}")
        if options.add_generation_prompt not in (None, True, False):
            raise RequestError("add_generation_prompt", "must be true or false")
        return options


class ChatPrompt:
    def __init__(
        self,
        template: ChatTemplate,
        messages: object,
        options: ChatOptions,
        placeholders: Mapping[str, str] | None = None,
    ) -> None:
        """`placeholders` has the text that stands for an image, and for a video, if the model takes any."""
        self._template, options = template, options.settled()
        self._attachments = Attachments(placeholders or {})
        self.tools = Tools.read(options.tools, options.tool_choice, several=options.parallel_tool_calls)
        offers = bool(self.tools.offered)
        self._messages = read_messages(messages, template.source(tools=offers), self._attachments)
        self._tool_prompt = options.tool_prompt if offers else ""
        habits = template.style(tools=offers).habits
        # A template that is not given the tools is the default one.
        known = template.variables(tools=offers and habits.lists_tools)
        self._variables = _read_variables(options, known, habits)
        self.style = template.style(tools=offers, variables=self._variables)
        if offers and not self.style.reads_calls:
            raise RequestError("tools", f"cannot be used: {self.style.problem}")

        last = self._messages[-1]
        is_answer = last["role"] == "assistant" and "tool_calls" not in last
        continues, opens = options.continue_final_message, options.add_generation_prompt
        continues = is_answer and opens is None if continues is None else continues
        opens = not continues if opens is None else opens
        if continues and "tool_calls" in last:
            raise RequestError("continue_final_message", "cannot continue a message that has tool_calls")

        self.text = self._render(self._messages, continue_final_message=continues, add_generation_prompt=opens)
        self.attached = self._attachments.shown
        """The images and the videos, in the order of their placeholders."""
        self.continued: str = last["content"] if continues else ""
        """The last message, if it is left open."""
        answer = self.continued if is_answer else ""
        described = self.style.described
        opener, closer = (marker.strip() for marker in described.thought)
        # Some templates always open a thought, and Nemotron Nano 2's even puts a continued answer in it.
        is_switched_off = self._variables.get("enable_thinking") is False and not self.continued
        is_plain_answer = answer.strip() and opener not in answer and closer not in answer
        before = self.text.rstrip().removesuffix(answer.strip()).rstrip()
        if (is_switched_off or is_plain_answer) and before.endswith(opener):
            empty = described.thought.opener.partition(opener)[2] + described.thought.closer
            self.text = before + empty + self.text[len(before) :].lstrip()
        self.thinking = self.style.find_opening(self.text).thinking or answer.rfind(opener) > answer.rfind(closer)
        """Whether the text ends inside a thought."""
        self.answer_prefix = "" if self.thinking else _after_thought(answer, closer)
        """What the last message gave of the answer. A client joins it to the output, even if the template trims it."""
        is_placed = self.thinking or self.answer_prefix
        self.opening = (
            Opening(self.thinking, bool(self.answer_prefix)) if is_placed else self.style.find_opening(self.text)
        )
        is_past = self.continued or self.opening.answering or self.style.has_closed_thought(self.text)
        self.may_think = described.thinks and not is_past
        """Whether the template supports thoughts, and leaves the model free to start one."""
        limits_thought = (self.thinking or self.may_think) and "reasoning_effort" not in known
        self.effort_budget = (
            _EFFORT_BUDGETS.get(str(self._variables.get("reasoning_effort"))) if limits_thought else None
        )
        """The thinking budget that stands in for a `reasoning_effort` which the template does not read."""

    def shared_text(self) -> str:
        """The start of the text that comes from the template, the system prompt and the tools alone.

        It is a prefix of a prompt that was made without any other message, so it cannot depend on a user's text.
        """
        count = count_leading_system(self._messages)
        roles = ["user"] if len(self._messages) - count < 2 else ["user", "assistant", "user"]
        masked = [*self._messages[:count], *({"role": role, "content": _MARKER} for role in roles)]
        hidden = {name: _MARKER for name, value in self._variables.items() if not _is_setting(name, value)}
        try:
            text, found, _ = self._render(masked, add_generation_prompt=True, **hidden).partition(_MARKER)
        except RequestError:
            return ""
        return text[: count_common(text, self.text)] if found else ""

    def _render(self, messages: list[Message], /, **variables: Any) -> str:
        offered, messages = self.tools.offered, [dict(message) for message in messages]
        if self._tool_prompt:
            last_user = next((message for message in reversed(messages) if message["role"] == "user"), messages[0])
            last_user["content"] += f"\n\n{self._tool_prompt}"
        lists_tools = bool(offered) and self.style.habits.lists_tools
        messages = fold_system_messages(messages, self._template, tools=lists_tools)
        if not lists_tools:
            return self._render_history(messages, variables)
        try:
            return self._render_history(messages, variables | {"tools": fit_tools(offered, self.style)})
        except RequestError:
            simple = [simplify_tool(tool) for tool in offered]
            return self._render_history(messages, variables | {"tools": fit_tools(simple, self.style)})

    def _render_history(self, messages: list[Message], variables: dict[str, Any]) -> str:
        def render(messages: list[Message]) -> str:
            fitted = fit_history(messages, self.tools.offered, self.style)
            return self._template.render(fitted, self._variables | variables, self.style.habits.fit, self._attachments)

        try:
            return render(messages)
        except RequestError:
            with contextlib.suppress(RequestError):
                return render(alternate_roles(messages))
            raise


def count_common(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _read_variables(options: ChatOptions, known: frozenset[str], habits: probes.Habits) -> dict[str, Any]:
    """`known` are those that the template reads. Clients send the switches of several templates at once."""
    given = dict(options.chat_template_kwargs or {})
    if given.get("documents") and "documents" not in known:
        raise RequestError(
            "chat_template_kwargs", "has documents, which the model's chat template leaves out; put them in a message"
        )
    unknown, absent = UnknownNames(), known - given.keys()
    for name in given.keys() - {*known, *_THINKING_SWITCHES, "reasoning_effort"}:
        unknown.check("chat_template_kwargs", name, absent)

    effort = options.reasoning_effort or given.get("reasoning_effort")
    switches = [given[name] for name in _THINKING_SWITCHES if isinstance(given.get(name), bool)]
    nearest = options.reasoning_effort and habits.fit_effort(options.reasoning_effort)
    implied: dict[str, Any] = {"reasoning_effort": nearest} if nearest else {}
    if switches or effort is not None:
        implied |= dict.fromkeys(_THINKING_SWITCHES, switches[0] if switches else effort != "none")
    return implied | given


def _without(variables: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in variables.items() if name not in names}


def _is_setting(name: str, value: object) -> bool:
    """Whether a variable is only a switch. Any other may hold a user's text."""
    return isinstance(value, bool | None) or (name == "reasoning_effort" and value in get_args(Effort))


def _after_thought(answer: str, closer: str) -> str:
    _, closed, rest = answer.partition(closer)
    return rest.lstrip() if closed else answer
