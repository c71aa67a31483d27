"""Parses an answer by a checkpoint's `response_template`, as it streams or whole."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from headlong.inputs.text.answers.description import AnswerFormat, Opening
from headlong.inputs.text.answers.parser import AnswerParser, Functions
from headlong.inputs.text.answers.response_template import Json, RegionSpec, ResponseTemplate
from headlong.inputs.text.answers.scanner import Match, Pattern, Piece
from headlong.inputs.text.answers.values import ValueSchema, cast
from headlong.inputs.text.schemas.logic import spell

THOUGHT_FIELDS = ("thinking", "reasoning_content", "reasoning")
CALLS_FIELD = "tool_calls"

# Patterns are searched in a window of bounded size, so that the work is linear whatever they are.
_SLICE, _LONGEST_DELIMITER, _CONTEXT = 256, 2048, 64  # characters


class RegionEvent(NamedTuple):
    kind: Literal["open", "text", "close"]
    field: str | None  # None outside every region
    text: str
    captures: dict[str, str] = {}  # noqa: RUF012 (never changed)


class RegionSplitter:
    """Finds the delimiters. Text outside explicit regions belongs to the implicit field, which only ever closes."""

    def __init__(self, template: ResponseTemplate) -> None:
        self._template = template
        self._field = template.implicit
        self._text, self._at = "", 0

    def push(self, text: str, *, last: bool = False) -> Iterator[RegionEvent]:
        for start in range(0, len(text), _SLICE):
            kept = max(self._at - _CONTEXT, 0)  # for look-behinds, and so that ^ matches only once
            self._text, self._at = self._text[kept:] + text[start : start + _SLICE], self._at - kept
            yield from self._split(last=False)
        if last:
            yield from self._split(last=True)
            yield RegionEvent("close", self._field, "")

    def _split(self, *, last: bool) -> Iterator[RegionEvent]:
        emptied = set[tuple[int, str | None]]()  # each empty delimiter counts once
        while True:
            found, undecided = self._search(last, emptied)
            if (end := found[2].start() if found else undecided) > self._at:
                yield RegionEvent("text", self._field, self._text[self._at : end])
                self._at = end
            if found is None:
                if len(self._text) - self._at <= _LONGEST_DELIMITER:
                    return
                yield RegionEvent("text", self._field, self._text[self._at : self._at + _SLICE])
                self._at += _SLICE
                continue
            opens, field, match = found
            captures = {name: text for name, text in match.groupdict().items() if text is not None}
            if not match[0]:
                emptied.add((match.start(), field if opens else None))
            if opens:
                yield RegionEvent("close", self._field, "")
            yield RegionEvent("open" if opens else "close", field, match[0], captures)
            self._field, self._at = field if opens else self._template.implicit, match.end()

    def _search(self, last: bool, emptied: set[tuple[int, str | None]]) -> tuple[tuple[bool, str, Match] | None, int]:
        """The first and longest delimiter, if no other may yet turn out to come first; and where one may begin."""
        fields, watched = self._template.fields, list[tuple[bool, str, Pattern | None]]()
        if self._field == self._template.implicit:
            watched += [(True, name, fields[name].opener) for name in sorted(fields)]
        if self._field is not None:
            watched.append((False, self._field, fields[self._field].closer))
        whole, undecided = [], len(self._text)
        for opens, name, pattern in watched:
            match = pattern.search(self._text, self._at, partial=not last) if pattern else None
            if match and not last and (match.partial or self._may_change(match)):
                undecided = min(undecided, match.start())
            elif match and (match[0] or (match.start(), name if opens else None) not in emptied):
                whole.append((opens, name, match))
        first = min(whole, key=lambda each: (each[2].start(), -each[2].end()), default=None)
        return first if first and (last or first[2].start() < undecided) else None, undecided

    def _may_change(self, match: Match) -> bool:
        """Whether a match reaches the end of the text so far, or relies on it."""
        longer = match.re.match(self._text + "\0", match.start())
        return match.end() == len(self._text) or longer is None or longer.span() != match.span()


class RegionParser:
    """A response template's patterns often miss a call that the chat template can write, such as one whose name has a
    hyphen. So what is in no region, or cannot be read, is also searched for calls in the `described` format.

    They also lose the indentation of code, and whatever follows a closing tag inside it. With `prefers_format`, the
    template therefore reads only the calls that the format cannot. Those come whole, and all else streams.
    """

    done = False

    def __init__(
        self,
        template: ResponseTemplate,
        described: AnswerFormat,
        functions: Functions,
        prompt: str,
        *,
        prefers_format: bool = False,
    ) -> None:
        self._template, self._functions = template, functions
        self._format = dataclasses.replace(described, openers=(), closer="", epilogue="")
        self._prefers_format = prefers_format
        self._splitter = RegionSplitter(template)
        self._pieces: list[Piece] = []
        self._call: list[RegionEvent] | None = []  # its region so far; None once `_outside` has taken it over
        self._trial: AnswerParser | None = None  # reads that region, until it finds a call or anything else
        self._outside: AnswerParser | None = None
        self._header = described.header if prompt.endswith(described.header) else ""
        self._space: dict[str, list[str]] = {}  # for each kind of text that has begun: the white space held back
        self._muted = len(turn := template.last_turn(prompt) or "")  # how much is left of what the prompt wrote
        self.push(turn)

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        for event in self._splitter.push(text, last=last):
            muted, self._muted = self._muted, max(self._muted - len(event.text), 0)
            if event.field == CALLS_FIELD:
                self._follow_call(event, muted)
            elif event.kind == "text":
                if event.text[:muted].strip():  # so the output's first space is not the text's first
                    self._space["reasoning" if event.field in THOUGHT_FIELDS else "content"] = []
                self._read_text(event.field, event.text[muted:])
            elif event.field == self._template.implicit:
                self._search_outside("", last=True)
        if last and self._outside:
            self._search_outside("", last=True)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_text(self, field: str | None, text: str) -> None:
        if field in THOUGHT_FIELDS:
            self._say("reasoning", text)
        elif field == self._template.implicit:
            self._search_outside(text)
        else:
            self._say("content", text)

    def _search_outside(self, text: str, *, last: bool = False) -> None:
        parser = self._outside or self._new_search(self._header)
        self._outside, self._header = None if last else parser, ""
        self._keep(parser.push(text, last=last), content=self._template.implicit is not None)

    def _new_search(self, header: str) -> AnswerParser:
        return AnswerParser(self._format, self._functions, Opening(answering=True, begun=header))

    def _keep(self, pieces: list[Piece], *, content: bool) -> None:
        for piece in pieces:
            if piece.kind != "content":
                self._pieces.append(piece)
            elif content:
                self._say("content", piece.text)

    def _follow_call(self, event: RegionEvent, muted: int) -> None:
        """The prompt wrote the first `muted` characters of the event."""
        if event.kind == "open" and self._prefers_format and not event.text[:muted].strip():
            self._trial = self._new_search(self._format.header)
        if self._call is None:
            self._search_outside(event.text)
        else:
            self._call.append(event)
        if self._trial and (pieces := self._trial.push(event.text)):
            if pieces[0].kind == "name":
                self._outside, self._call = self._trial, None
                self._keep(pieces, content=self._template.implicit is not None)
            self._trial = None
        if event.kind == "close":
            if self._call and (muted < len(event.text) or not muted):
                self._read_calls(self._call)
            self._call, self._trial = [], None

    def _read_calls(self, region: list[RegionEvent]) -> None:
        spec, functions = self._template.fields[CALLS_FIELD], self._functions
        captures = {name: text for event in region for name, text in event.captures.items()}
        try:
            value = spec.read("".join(event.text for event in region if event.kind == "text"), captures)
            calls = list(_find_functions(cast_calls(value, spec, functions)))
        except ValueError:
            calls = []
        if calls and all(functions is None or call["name"] in functions for call in calls):
            for call in calls:
                arguments = call.get("arguments") or {}
                text = arguments if isinstance(arguments, str) else spell(arguments)
                self._pieces += [
                    Piece("name", call["name"]),
                    Piece("arguments", text.encode(errors="replace").decode()),
                ]
            return
        self._keep(self._new_search("").push("".join(event.text for event in region), last=True), content=True)

    def _say(self, kind: Literal["reasoning", "content"], text: str) -> None:
        """As in transformers, a text has no white space at its ends."""
        if words := text.rstrip():
            said = "".join(self._space[kind]) + words if kind in self._space else words.lstrip()
            self._pieces.append(Piece(kind, said))
            self._space[kind] = []
        if kind in self._space:
            self._space[kind].append(text[len(words) :])


def read_message(template: ResponseTemplate, text: str, prompt: str, functions: Functions) -> Json:
    """What transformers' `parse_response` gives. Raises ValueError."""
    turn = template.last_turn(prompt)
    message, body, captures, is_open = copy.deepcopy(template.defaults), list[str](), dict[str, str](), False
    joined: dict[str, list[str]] = {}
    for event in RegionSplitter(template).push((prompt if turn is None else turn) + text, last=True):
        captures |= event.captures
        if event.kind != "close":
            body += [event.text] if event.kind == "text" else []
            is_open = True
            continue
        if is_open and event.field is not None:
            spec = template.fields[event.field]
            value = cast_calls(spec.read("".join(body), captures), spec, functions)
            if spec.join is not None:
                joined.setdefault(event.field, [message[event.field]] if message.get(event.field) is not None else [])
                joined[event.field].append(value)
            elif spec.repeats:
                message.setdefault(event.field, []).append(value)
            else:
                message[event.field] = value
        body, captures, is_open = [], {}, False
    message |= {name: (template.fields[name].join or "").join(texts) for name, texts in joined.items()}
    if missing := [name for name, spec in template.fields.items() if not spec.optional and name not in message]:
        raise ValueError(f"the response lacks {', '.join(missing)}, which the response_template requires")
    return {
        name: value for name, value in message.items() if name in template.defaults or value not in (None, "", [], {})
    }


def cast_calls(value: Any, spec: RegionSpec, functions: Functions) -> Any:
    """Gives the arguments that came as strings the types of their schemas."""
    if functions and "value_parser_by" not in spec.content_args:
        for call in _find_functions(value, wrapped=True):
            if call["name"] in functions and isinstance(call.get("arguments"), dict):
                is_typed = spec.content in ("json", "python-call-list")
                cast_arguments(call["arguments"], functions[call["name"]], keeps_strings=is_typed)
    return value


def cast_arguments(arguments: Json, function: Any, *, keeps_strings: bool) -> None:
    """With `keeps_strings`, only those that may not be strings."""
    schema = ValueSchema.of(function["parameters"])
    for key, value in arguments.items():
        types = schema.member(key).types
        if keeps_strings and "string" in types:
            continue
        if isinstance(value, str):
            arguments[key] = cast(value, types)
        elif isinstance(value, list) and "array" not in types:  # the values of a repeated key
            arguments[key] = [cast(each, types) if isinstance(each, str) else each for each in value]


def _find_functions(value: Any, *, wrapped: bool = False) -> Iterator[Json]:
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", None if wrapped else call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield function
