"""All that is learned about a model from its chat template and its `response_template`."""

import dataclasses
import json
from dataclasses import dataclass

from headlong.inputs.text.answers.customs import HERMES, add_variants, find_unwritten
from headlong.inputs.text.answers.derivation import Derivation, UnreadableError
from headlong.inputs.text.answers.description import AnswerFormat, CallFormat, Opening
from headlong.inputs.text.answers.parser import AnswerParser, Functions, Parser, join_pieces
from headlong.inputs.text.answers.probes import AWKWARD, FUNCTION, KEYS, SAMPLES, Habits, Prober, Render, make_function
from headlong.inputs.text.answers.regions import CALLS_FIELD, THOUGHT_FIELDS, RegionParser
from headlong.inputs.text.answers.response_template import ResponseTemplate
from headlong.inputs.text.answers.samples import sample_calls, sample_span
from headlong.inputs.text.answers.writing import write_calls

_ARGUMENTS = {KEYS[kind]: value for kind, value in SAMPLES.items() if kind != "null"} | {KEYS["string"]: AWKWARD}


@dataclass(frozen=True)
class ChatStyle:
    described: AnswerFormat
    habits: Habits
    response_template: ResponseTemplate | None = None
    problem: str = ""
    """Why calls have no description."""
    is_replaced: bool = False
    """The template lists tools, but does not show how to call one. So the model is told of them in our own words."""
    is_derived: bool = False
    """The description of calls is exact, as the chat template writes them."""

    @property
    def reads_calls(self) -> bool:
        template = self.response_template
        return self.described.calls is not None or (template is not None and CALLS_FIELD in template.fields)

    def new_parser(self, functions: Functions, opening: Opening, prompt: str) -> Parser:
        if self.response_template:
            return RegionParser(
                self.response_template, self.described, functions, prompt, prefers_format=self.is_derived
            )
        return AnswerParser(self.described, functions, opening)

    def find_opening(self, prompt: str) -> Opening:
        """For a prompt that has written no more of the answer than a generation prompt does."""
        described, ending = self.described, prompt.rstrip()
        if ending.endswith(described.thought.opener.strip()):
            return Opening(thinking=True)
        if described.openers and ending.endswith(described.openers[0].strip()):
            return Opening(answering=True)
        return Opening(begun=described.header if prompt.endswith(described.header) else "")

    def has_closed_thought(self, prompt: str) -> bool:
        """In some formats every message ends as a thought does, which then tells nothing."""
        closer = self.described.thought.closer.strip()
        return prompt.rstrip().endswith(closer) and closer not in self.described.anchors[:1]


def learn_style(render: Render, source: str, response_template: ResponseTemplate | None, *, tools: bool) -> ChatStyle:
    prober = Prober(render, source, tools=tools)
    derivation, habits = Derivation(prober, source), prober.habits
    described, calls, problem, is_replaced = derivation.described, None, "", False
    if habits.writes_calls:
        try:
            calls = derivation.calls()
            _check(add_variants(dataclasses.replace(described, calls=calls)), derivation.write(_ARGUMENTS))
        except UnreadableError as error:
            calls, problem = None, f"the model's chat template writes calls in a format that cannot be read: {error}"
    fields, is_derived = response_template.fields if response_template else {}, calls is not None
    if calls is None and response_template and CALLS_FIELD in fields:
        calls = _checked_sample(response_template)
        problem = problem or "the model's response_template does not show how to write a call"
    elif not habits.writes_calls:
        calls = find_unwritten(source)
        if is_replaced := prober.refuses_tools or (calls is None and habits.lists_tools):
            habits = dataclasses.replace(habits, lists_tools=False, writes_results=False)
        calls = calls or HERMES

    spans = {name: span for name, spec in fields.items() if name != CALLS_FIELD and (span := sample_span(spec))}
    if not described.thinks and (thought := next(filter(None, map(spans.get, THOUGHT_FIELDS)), None)):
        described = dataclasses.replace(described, thought=thought, thinks=True)
    if not described.openers and (content := spans.get("content")):
        described = dataclasses.replace(described, openers=(content.opener,), closer=content.closer)
    described = add_variants(dataclasses.replace(described, calls=calls, endings=derivation.endings))
    return ChatStyle(described, habits, response_template, "" if calls else problem, is_replaced, is_derived)


def _check(described: AnswerFormat, written: str) -> None:
    """A description holds only if its parser reads back what the template wrote."""
    if not _reads_back(AnswerParser(described, {FUNCTION: make_function()}, Opening(answering=True)), written):
        raise UnreadableError("arguments do not come back as they were given")


def _checked_sample(template: ResponseTemplate) -> CallFormat | None:
    calls = sample_calls(template.fields[CALLS_FIELD])
    written = write_calls(calls, [{"name": FUNCTION, "arguments": _ARGUMENTS}])
    return (
        calls if _reads_back(RegionParser(template, AnswerFormat(), {FUNCTION: make_function()}, ""), written) else None
    )


def _reads_back(parser: Parser, written: str) -> bool:
    _, content, calls = join_pieces(parser.push(written, last=True))
    try:
        return not content and [(name, json.loads(text)) for name, text in calls] == [(FUNCTION, _ARGUMENTS)]
    except ValueError:
        return False
