"""Renders made-up turns, to learn what a chat template needs of a history and how it writes an answer."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from headlong.inputs.text.answers.description import ID, KEY, NAME
from headlong.inputs.text.schemas.logic import spell
from headlong.types.errors import RequestError

Json: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[list[Json], Mapping[str, Any]], str]

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)

# Words that no template has, and that every template leaves as they are.
USER, TEXT, THOUGHT, VALUE, RESULT, FUNCTION = "zqUser", "zqText", "zqThought", "zqValue", "zqResult", "zqName"
NUMBER = 73519
AWKWARD = 'a "b" <c> & d\ne'
SAMPLES: Json = {
    "string": VALUE,
    "integer": NUMBER,
    "number": NUMBER + 0.5,
    "boolean": True,
    "null": None,
    "array": [NUMBER],
    "object": {"zqInner": NUMBER},
}
KEYS = {kind: f"zqKey{kind}" for kind in SAMPLES}

_SLOTS = {NAME: re.compile(FUNCTION), KEY: re.compile("|".join(KEYS.values())), ID: re.compile(r"zqId0000\d")}
_DETAILS: Json = {"array": {"items": {"type": "integer"}}, "object": {"additionalProperties": {"type": "integer"}}}
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thought", "tool_plan", "parts")
_ASKER = {"role": "user", "content": USER}


@dataclass(frozen=True, kw_only=True)
class Habits:
    """How a template wants tools and a history."""

    lists_tools: bool = False
    needs_descriptions: Literal[False, "of functions", "everywhere"] = False
    writes_calls: bool = False
    writes_results: bool = False
    names_results: bool = False  # it reads a result's `name`
    parallel: bool = True  # it writes all the calls of a message
    null_content: bool = False  # beside calls, empty content must be null
    text_beside_calls: bool = True
    text_and_thought_beside_calls: bool = True
    text_follows_results: bool = False  # it takes the content beside calls for the answer that ends the turn
    arguments: Literal["either", "object", "text"] = "either"
    ids: Literal["any", "short", "named"] = "any"  # nine letters and digits; or Kimi's `functions.NAME:INDEX`
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that it does not refuse
    needs_thought: bool = False  # every answer must have one, if only an empty one
    thought_field: str = "reasoning_content"  # "parts" means a part of the content

    def fit(self, message: Json) -> Json:
        """Shapes one message of the assistant's."""
        message, thought = dict(message), message.get("reasoning_content")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"function": self._fit_function(call["function"])} for call in calls]
            if not self.text_beside_calls or (thought and not self.text_and_thought_beside_calls):
                message = without_content(message)
            message["content"] = message["content"] or (None if self.null_content else "")
        thought = message.get("reasoning_content")
        if thought and self.thought_field == "parts":
            said = [{"type": "text", "text": message["content"]}] if message["content"] else []
            return message | {"content": [{"type": "thinking", "thinking": thought}, *said]}
        return {self.thought_field: thought or ""} | message if thought or self.needs_thought else message

    def fit_effort(self, effort: str) -> str | None:
        """The nearest that the template takes."""
        return min(self.efforts, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=None)

    def _fit_function(self, function: Json) -> Json:
        arguments = function["arguments"]
        if isinstance(arguments, str):
            return function | {"arguments": {"arguments": arguments}} if self.arguments == "object" else function
        return function | {"arguments": spell(arguments)} if self.arguments == "text" else function


def without_content(message: Json) -> Json:
    """The content joins the thought, if there is one."""
    if message["content"] and (thought := message.get("reasoning_content")):
        names = message.keys() & {"reasoning_content", "thinking", "reasoning"}
        message = message | dict.fromkeys(names, f"{thought}\n\n{message['content']}")
    return message | {"content": ""}


def make_function(*, terse: bool = False) -> Json:
    """If `terse`, its parameters have no description."""
    note = {} if terse else {"description": "Some words."}
    properties = {key: {"type": kind, **note, **_DETAILS.get(kind, {})} for kind, key in KEYS.items() if kind != "null"}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"name": FUNCTION, "description": "Some words.", "parameters": parameters}


class Prober:
    """Each text that it returns is what follows the user's words, with slots in it. None means a refusal."""

    def __init__(self, render: Render, source: str, *, tools: bool) -> None:
        """Only what the template's `source` mentions is tried."""
        self._render = render
        offers_tools = tools and ("tools" in source or "functions" in source)
        self._tools = [{"type": "function", "function": make_function()}] if offers_tools else None
        self.habits = Habits()
        self.refuses_tools = False
        if offers_tools:
            self._learn_tools()
        if self.turn(text=TEXT) is None:
            self._note(needs_thought=self.turn(text=TEXT, thought=THOUGHT) is not None)
        if "reasoning_effort" in source:
            taken = [each for each in EFFORTS if self._whole(add_generation_prompt=True, reasoning_effort=each)]
            self._note(efforts=tuple(taken))
        if "tool_calls" in source:
            self._learn_calls()
        if self.habits.lists_tools or self.habits.writes_calls:
            named = self.after_result(name=FUNCTION)
            self._note(writes_results=RESULT in (named or ""), names_results=named != self.after_result())
            self._note(text_follows_results=TEXT in (self.after_result(TEXT) or "").partition(RESULT)[2])
        self._learn_thoughts()

    def prompt(self, *later: Json, opens: bool = True, slots: bool = True) -> str | None:
        whole = self._whole(later, add_generation_prompt=opens)
        if whole is None or USER not in whole:
            return None
        text = whole.rpartition(USER)[2]
        for slot, words in _SLOTS.items() if slots else ():
            text = words.sub(slot, text)
        return text

    def turn(self, *calls: Json, text: str = "", thought: str = "", slots: bool = True) -> str | None:
        """Of an answer, in which each of `calls` gives the arguments of one."""
        return self.prompt(self._answer(calls, text, thought), opens=False, slots=slots)

    def past_turn(self) -> str | None:
        """Of a plain answer that the user has replied to."""
        return self.prompt(self._answer((), TEXT, ""), {"role": "user", "content": RESULT})

    def after_result(self, text: str = "", **fields: str) -> str | None:
        asked = self._answer([{KEYS["string"]: VALUE}], text, "")
        told = {"role": "tool", "content": RESULT, "tool_call_id": asked["tool_calls"][0]["id"], **fields}
        return self.prompt(asked, told)

    def _answer(self, calls: Sequence[Json], text: str, thought: str) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thought:
            message |= {"reasoning_content": thought, "thinking": thought}
        if calls:
            message["tool_calls"] = [
                {"id": self._id(index), "type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
                for index, arguments in enumerate(calls)
            ]
        return self.habits.fit(message)

    def _id(self, index: int) -> str:
        return f"functions.{FUNCTION}:{index}" if self.habits.ids == "named" else f"zqId0000{index}"

    def _whole(self, later: Sequence[Json] = (), **variables: Any) -> str | None:
        defaults = {"tools": self._tools, "enable_thinking": True, "thinking": True}
        try:
            return self._render([_ASKER, *later], defaults | variables)
        except RequestError:
            return None

    def _note(self, **habits: Any) -> None:
        self.habits = dataclasses.replace(self.habits, **habits)

    def _learn_tools(self) -> None:
        def offer(function: Json) -> str | None:
            return self._whole(add_generation_prompt=True, tools=[{"type": "function", "function": function}])

        if FUNCTION not in (text := offer(make_function()) or ""):
            self._tools = None
            self.refuses_tools = not text and self.prompt() is not None
        elif offer(make_function(terse=True)) is None:
            self._note(lists_tools=True, needs_descriptions="everywhere")
        else:
            bare = {key: value for key, value in make_function().items() if key != "description"}
            self._note(lists_tools=True, needs_descriptions=offer(bare) is None and "of functions")

    def _learn_calls(self) -> None:
        one, before = {KEYS["string"]: VALUE}, self.habits
        for arguments, null_content in itertools.product(("either", "text"), (False, True)):
            self._note(arguments=arguments, null_content=null_content)
            # Python's spelling of the whole object shows a template that prints what it expects to be text.
            if VALUE in (text := self.turn(one) or "") and (arguments == "text" or f"{{'{KEY}'" not in text):
                break
        else:
            self.habits = before
            self._note(writes_calls=(self.turn(one) or "").count(NAME) > (self.turn(text=TEXT) or "").count(NAME))
            return
        self._note(writes_calls=True, ids="named" if NAME not in text and ID in text else "any")
        asked = self._answer([one], "", "")
        [call] = asked["tool_calls"]

        def writes(**changes: Any) -> bool:
            return VALUE in (self.prompt(asked | {"tool_calls": [call | changes]}, opens=False) or "")

        if not writes(id="call_0123456789"):
            self._note(ids="short")
        if arguments != "text" and not writes(function=call["function"] | {"arguments": VALUE}):
            self._note(arguments="object")
        self._note(parallel=(self.turn(one, one) or "").count(VALUE) == 2)
        self._note(text_beside_calls=VALUE in (self.turn(one, text=TEXT) or ""))
        self._note(text_and_thought_beside_calls=self.turn(one, text=TEXT, thought=THOUGHT) is not None)

    def _learn_thoughts(self) -> None:
        calls = [{KEYS["string"]: VALUE}] * self.habits.writes_calls
        for field in _THOUGHT_FIELDS:
            self._note(thought_field=field)
            turns = [self.turn(text=TEXT, thought=THOUGHT), calls and self.turn(*calls, thought=THOUGHT)]
            # A template that prints the parts as they are does not know them.
            if any(turn and THOUGHT in turn and not re.search(f"""['"]{THOUGHT}['"]""", turn) for turn in turns):
                return
        self._note(thought_field=_THOUGHT_FIELDS[0])
