"""Builds the Lark grammar of a whole answer from its description: a thought, then content, tool calls or both."""

from typing import Any

from headlong.inputs.text.answers.argument_grammar import write_arguments
from headlong.inputs.text.answers.calls import ARGUMENTS_KEYS
from headlong.inputs.text.answers.description import (
    ID,
    INDEX,
    NAME,
    AnswerFormat,
    CallFormat,
    Opening,
    leading_space,
    trailing_space,
    trigger,
)
from headlong.inputs.text.answers.rules import LarkRules, escape, spell_out
from headlong.inputs.text.definitions import literal, load_schema, read_source, to_lark
from headlong.inputs.text.grammar import refusing
from headlong.inputs.text.structural_tags import lower_structural_tag
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.inputs.text.tools import Tools
from headlong.types.errors import RequestError


class AnswerGrammar:
    def __init__(
        self, tokenizer: Tokenizer, described: AnswerFormat, tools: Tools, prefix: str = "", *, short_ids: bool = False
    ) -> None:
        """`prefix` is the start of the answer, if that is given."""
        self._tokenizer = tokenizer
        self._format = described
        self._tools = tools
        self._prefix = prefix
        self._rules = LarkRules(tokenizer, prefix)
        self._calls = described.calls if tools.functions else None
        self._slots = {
            NAME: self._rules.choice(map(spell_out, tools.functions)),
            ID: "/[A-Za-z0-9]{9}/" if short_ids else "/[A-Za-z0-9_-]{1,40}/",
            INDEX: "/[0-9]{1,4}/",
        }
        with refusing("tools"):
            self._arguments = {
                name: write_arguments(self._rules, self._calls.pairs, function, tools.grammars.get(name))
                for name, function in tools.functions.items()
                if self._calls
            }

    def write(self, opening: Opening, asked: tuple[str, Any] | None = None, *, may_think: bool = False) -> str:
        """`asked` is one of `GRAMMAR_FIELDS` with its value, and holds for the content."""
        rules, (opener, closer) = self._rules, self._format.thought
        content = self._constrained(*asked) if asked and not self._tools.required else None
        if asked and content and self._calls and self._calls.is_leading:
            self._check_apart(self._calls, *asked)
        header = "" if opening.answering else opening.begun
        options = [] if opening.thinking else [self._answer(content, header, inside=opening.answering)]
        if opening.thinking or may_think:
            answer = rf"/\n{{1,3}}/? {self._answer(content, '', inside=False)}"
            rest = f"{rules.through(closer.rstrip())} {answer}"
            options.append(rest if opening.thinking else f"{self._start(opener.rstrip(), header)} {rest}")
        return rules.finish(" | ".join(options))

    def _constrained(self, field: str, value: Any) -> str:
        with refusing(field):
            if field == "structural_tag":
                return self._rules.lark(lower_structural_tag(value, self._tokenizer))
            source = read_source(field, value)
            if field == "json_schema":
                schema = load_schema(source)
                return self._rules.json(schema if isinstance(schema, dict) else {"allOf": [schema]}, lenient=False)
            return self._rules.lark(to_lark(source)) if field == "grammar" else self._rules.rule(source)

    def _answer(self, content: str | None, written: str, *, inside: bool) -> str:
        """All after the thought. The prompt has `written` a header, or is `inside` the content."""
        rules, described, calls = self._rules, self._format, self._calls
        is_framed = bool(described.openers) and not inside
        options = []
        if calls and content and calls.is_leading:
            options.append(self._bare_call(calls))
        elif calls:
            first = self._turn(calls, written)
            if described.closer.strip():  # some templates write empty content first
                opener = self._start(described.openers[0], written) if is_framed else ""
                options.append(
                    f"{opener} {self._preamble(calls)} {rules.text(described.closer)} {self._turn(calls, '')}"
                )
            if not (inside and described.closer.strip()):
                options.append(f"{self._preamble(calls)} {first}")
        if content:
            options.append(f"{self._start(described.openers[0], written) if is_framed else ''} {content}")
        elif not self._tools.required:
            openers = rules.choice(self._start(each, written) for each in described.openers) if is_framed else ""
            options.append(f"{openers} {self._prose(calls)}")
        return rules.choice(options)

    def _check_apart(self, calls: CallFormat, field: str, value: Any) -> None:
        """Where a call has no marker, content could spell one, and so escape a strict tool's schema."""
        keys = calls.call_object(calls.heads[0])
        problem = "cannot be combined with optional tools, as this model's calls have no marker"
        if field != "json_schema" or keys is None or keys.lead.strip():
            raise RequestError(field, f"{problem}; require a call, or leave the tools out")
        schema = load_schema(read_source(field, value))
        is_closed = isinstance(schema, dict) and schema.get("additionalProperties") is False
        listed = schema.get("properties") if is_closed and "patternProperties" not in schema else None
        is_apart = isinstance(listed, dict) and listed.keys().isdisjoint((keys.arguments_key, *ARGUMENTS_KEYS))
        if self._tools.has_strict and not is_apart:
            advice = f"set additionalProperties to false and have no property {keys.arguments_key}, or drop strict"
            raise RequestError(field, f"{problem}; {advice}")

    def _bare_call(self, calls: CallFormat) -> str:
        """A call that begins as JSON content may. The lexer follows both only if they have the same lexemes."""
        keys = calls.call_object(calls.heads[0])
        assert keys is not None

        def key(text: str) -> str:
            return f"{literal(literal(text))} /: ?/"

        functions = self._rules.choice(
            f"{literal(literal(name))} /, ?/ {key(keys.arguments_key)} {arguments}"
            for name, arguments in self._arguments.items()
        )
        return f'"{{" {key(keys.name_key)} {functions} "}}"'

    def _preamble(self, calls: CallFormat) -> str:
        """The text of the prefix that comes before a required call."""
        if calls.is_leading or not self._tools.required:
            return ""
        marker = trigger(calls.heads[0])
        said = self._prefix.partition(marker)[0]
        return "" if marker.startswith(said) else spell_out(said)

    def _prose(self, calls: CallFormat | None) -> str:
        """Free text, and the calls that may follow it. It holds nothing that the parser would take for a call."""
        rules, closer = self._rules, self._format.closer
        if calls is None:
            return rules.without([])
        markers = list(dict.fromkeys(map(trigger, calls.heads)))
        if calls.is_leading:
            objects = filter(None, map(calls.call_object, calls.heads))
            starts = [rf"{escape(each.lead.strip().removesuffix('['))}\s*(\[\s*)?\{{" for each in objects]
            starts = starts or list(map(escape, markers))
            return rules.rule(rf"/\s*\S(?s:.*)/ & ~/\s*({'|'.join(starts)})(?s:.*)/", terminal=True)
        options = [rules.without([*markers, closer])]
        if closer.strip():
            then = rules.choice(
                [self._turn(calls, ""), rules.optional(self._format.epilogue), *self._more_content(calls)]
            )
            options.append(f"{rules.through(closer, others=markers)} {then}")
        else:
            options += [f"{rules.through(each, others=markers)} {self._turn(calls, each)}" for each in markers]
        return rules.choice(options)

    def _more_content(self, calls: CallFormat) -> list[str]:
        """Where a turn is several messages, the final answer may follow a preamble."""
        described = self._format
        if len(described.openers) < 2:
            return []
        text = self._rules.without([described.closer, *map(trigger, calls.heads)])
        return [f"{self._start(described.openers[0], '')} {text}"]

    def _turn(self, calls: CallFormat, written: str) -> str:
        """One call or more, of whose first head a start may have been `written`."""
        rules = self._rules
        heads = [head for head in calls.heads if head.lstrip().startswith(written)]
        turn = rules.choice(self._call(calls, head, written) for head in heads)
        if calls.next_heads and self._tools.several:
            turn += f" {rules.choice(self._call(calls, head, None) for head in calls.next_heads)}*"
        return f"{turn} {rules.text(calls.closer.rstrip())} {rules.optional(trailing_space(calls.closer))}"

    def _call(self, calls: CallFormat, head: str, written: str | None) -> str:
        """`written` is None for a later call."""
        rules, (shared, _, own) = self._rules, head.partition(NAME)
        start = rules.text(shared, self._slots) if written is None else self._start(shared, written)
        functions = rules.choice(
            f"{spell_out(name)} {rules.text(own, self._slots | {NAME: spell_out(name)})} {arguments}"
            for name, arguments in self._arguments.items()
        )
        return f"{start} {functions} {rules.text(calls.tail, self._slots)}"

    def _start(self, text: str, written: str) -> str:
        """A text that may begin the output, and so come with or without the template's white space before it."""
        if written:
            return self._rules.text(text.lstrip().removeprefix(written), self._slots)
        return f"{self._rules.optional(leading_space(text))} {self._rules.text(text.lstrip(), self._slots)}"
