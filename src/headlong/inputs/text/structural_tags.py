"""Lowers a structural tag, in XGrammar's format, to a Lark grammar.

llguidance's lexer is greedy and never backs up, so free text would run over the literal that should end it. Each format
is therefore lowered together with the literal that follows it, and the two become one lexeme.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from headlong.inputs.text.answers.rules import ANY_TEXT, LarkRules, escape
from headlong.inputs.text.definitions import literal, load_schema, read_source, to_lark
from headlong.inputs.text.tokenizer import Tokenizer

_Text: TypeAlias = Annotated[str, Meta(min_length=1)]
_Nothing: TypeAlias = Annotated[list[str], Meta(max_length=0)]  # XGrammar's classes write out even an unused field
_Ends: TypeAlias = tuple[str, ...]  # the literals of which one comes next

_LAST: _Ends = ("",)  # the output ends
_UNKNOWN: _Ends = ()  # no literal comes next
_MAX_REPEATS = 2**16
_MAX_TRIGGERS = 64  # each has a lexeme that names all the others


class _Closers(tuple[str, ...]):
    """A tag's ends. Free text stops at one, whatever literal comes after it."""


class _Barred(NamedTuple):
    """Terminals for what free text cannot hold."""

    markers: str | None  # each ends the text
    excluded: str | None  # the marker that follows may hold these


class _Format(Struct, tag_field="type", forbid_unknown_fields=True, frozen=True):
    pass


class _Const(_Format, tag="const_string", frozen=True):
    value: str


class _Json(_Format, tag="json_schema", frozen=True):
    json_schema: bool | dict[str, Any]
    style: Literal["json"] = "json"
    any_order: bool = False  # only a permission: the schema's own order is always one of those allowed
    max_whitespace_cnt: Annotated[int, Meta(ge=1)] | None = None  # no run of white space is longer than 1
    excludes: _Nothing = []


class _Regex(_Format, tag="regex", frozen=True):
    pattern: str


class _Grammar(_Format, tag="grammar", frozen=True):
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"  # which the text itself shows


class _AnyText(_Format, tag="any_text", frozen=True):
    excludes: list[_Text] = []
    max_tokens: None = None
    max_chars: None = None


class _Sequence(_Format, tag="sequence", frozen=True):
    elements: "Annotated[list[Format], Meta(min_length=1)]"


class _Or(_Format, tag="or", frozen=True):
    elements: "Annotated[list[Format], Meta(min_length=1)]"


class _Optional(_Format, tag="optional", frozen=True):
    content: "Format"


class _Star(_Format, tag="star", frozen=True):
    content: "Format"


class _Plus(_Format, tag="plus", frozen=True):
    content: "Format"


class _Repeat(_Format, tag="repeat", frozen=True):
    content: "Format"
    min: Annotated[int, Meta(ge=0, le=_MAX_REPEATS)]
    max: Annotated[int, Meta(ge=-1, le=_MAX_REPEATS)]  # -1 sets no limit


class _Tag(_Format, tag="tag", frozen=True):
    begin: str
    content: "Format"
    end: str | Annotated[list[_Text], Meta(min_length=1)]


class _Triggered(_Format, tag="triggered_tags", frozen=True):
    triggers: Annotated[list[_Text], Meta(min_length=1, max_length=_MAX_TRIGGERS)]
    tags: Annotated[list[_Tag], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: list[_Text] = []


class _Separated(_Format, tag="tags_with_separator", frozen=True):
    tags: Annotated[list[_Tag], Meta(min_length=1)]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Format: TypeAlias = (
    _Const | _Json | _Regex | _Grammar | _AnyText | _Sequence | _Or | _Optional | _Star | _Plus | _Tag
) | (_Repeat | _Triggered | _Separated)


class _Structure(Struct, forbid_unknown_fields=True):
    begin: str
    end: str
    schema: dict[str, Any] | str | None = None


class _StructuralTag(Struct, forbid_unknown_fields=True):
    type: Literal["structural_tag"] = "structural_tag"
    format: Format | None = None
    structures: list[_Structure] | None = None  # these two are the older form of `triggered_tags`
    triggers: Annotated[list[_Text], Meta(max_length=_MAX_TRIGGERS)] | None = None


def lower_structural_tag(value: Mapping[str, Any] | str, tokenizer: Tokenizer) -> str:
    """Raises TypeError or ValueError."""
    lowering = _Lowering(tokenizer)
    return lowering.rules.finish(lowering.lower(_read_format(value), _LAST))


def _read_format(value: Mapping[str, Any] | str) -> Format:
    match msgspec.convert(load_schema(value) if isinstance(value, str) else value, _StructuralTag):
        case _StructuralTag(format=found, structures=None, triggers=None) if found is not None:
            return found
        case _StructuralTag(format=None, structures=list(structures), triggers=list(triggers)):
            schemas = [load_schema(each.schema) if isinstance(each.schema, str) else each.schema for each in structures]
            tags = [
                _Tag(each.begin, _Json(True if schema is None else schema), each.end)
                for each, schema in zip(structures, schemas, strict=True)
            ]
            return _Triggered(triggers, tags)
    raise ValueError("it must have either a format, or structures and triggers")


class _Lowering:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules = LarkRules(tokenizer, prefix="")
        self._split = functools.cache(lambda text: list(tokenizer.split_added(text)))

    def lower(self, format: Format, ends: _Ends) -> str:
        """An expression for the format, and then one of `ends`."""
        rules = self.rules
        match format:
            case _Const() | _Sequence() | _Tag():
                return self._series(list(_flatten(format)), ends)
            case _Or(elements):
                return rules.choice(self.lower(each, ends) for each in elements)
            case _Optional(content):
                return rules.choice([self.lower(content, ends), self._one_of(ends)])
            case _Star(content) | _Plus(content):
                times = "*" if isinstance(format, _Star) else "+"
                return f"{rules.rule(self.lower(content, _UNKNOWN))}{times} {self._one_of(ends)}"
            case _Repeat(content, least, most):
                if 0 <= most < least:
                    raise ValueError(f"a repeat's max is {most}, below its min")
                repeated = f"{rules.rule(self.lower(content, _UNKNOWN))}{{{least},{most if most > 0 else ''}}}"
                return f"{repeated if most else ''} {self._one_of(ends)}"
            case _Json(schema):
                value = rules.json(schema if isinstance(schema, dict) else {"allOf": [schema]}, lenient=False)
                return f"{value} {self._one_of(ends)}"
            case _Grammar(grammar):
                return f"{rules.lark(to_lark(grammar))} {self._one_of(ends)}"
            case _Regex(pattern):
                return self._regex(read_source("regex", pattern), ends)
            case _AnyText(excludes):
                return self._free_text(ends, self._barred(ends, excludes))
            case _Triggered():
                return self._triggered(format, ends)
            case _Separated():
                tag = rules.choice(self.lower(each, _UNKNOWN) for each in format.tags)
                more = "" if format.stop_after_first else f"({self._spell(format.separator)} {tag})*"
                return f"({tag} {more}){'' if format.at_least_one else '?'} {self._one_of(ends)}"

    def _series(self, parts: list[Format | _Ends], ends: _Ends) -> str:
        lowered = []
        for part in reversed(parts):  # `ends` is what follows this part, and has yet to be written
            if not isinstance(part, tuple):
                lowered.append(self.lower(part, ends))
                ends = _UNKNOWN
            elif len(part) == len(ends) == 1 and not isinstance(part, _Closers):
                ends = (part[0] + ends[0],)
            else:
                lowered.append(self._one_of(ends))
                ends = part
        return self.rules.rule(" ".join([self._one_of(ends), *reversed(lowered)]))

    def _triggered(self, format: _Triggered, ends: _Ends) -> str:
        rules, barred = self.rules, self._barred([*format.triggers, *ends], format.excludes)
        rests: dict[str, list[str]] = {}  # by trigger, what may follow it
        for tag in format.tags:
            fitting = {trigger for trigger in format.triggers if tag.begin.startswith(trigger)}
            if len(fitting) != 1:
                raise ValueError(f"the tag {tag.begin[:64]!r} must begin with exactly one of the triggers")
            trigger = self._whole_tokens(fitting.pop(), tag.begin)
            rests.setdefault(trigger, []).append(self.lower(replace(tag, begin=tag.begin[len(trigger) :]), _UNKNOWN))
        tags = {trigger: rules.choice(own) for trigger, own in rests.items()}
        first = rules.choice(f"{self._spell(trigger)} {rest}" for trigger, rest in tags.items()) if tags else ""
        if format.at_least_one and format.stop_after_first:
            return f"{first} {self._one_of(ends)}"
        closing = self._free_text(ends, barred)
        if not tags:
            return closing
        later = rules.choice(f"{self._through(trigger, barred)} {rest}" for trigger, rest in tags.items())
        if format.stop_after_first:
            return rules.choice([f"{later} {self._one_of(ends)}", closing])
        return f"{first if format.at_least_one else ''} {later}* {closing}"

    def _whole_tokens(self, trigger: str, begin: str) -> str:
        """A trigger that stops inside an added token of `begin` is taken to that token's end."""
        length = 0
        for piece, token in self._split(begin):
            if (length := length + len(piece)) >= len(trigger):
                return trigger if token is None else begin[:length]
        return trigger

    def _barred(self, markers: Sequence[str], excluded: Sequence[str]) -> _Barred:
        patterns = ("|".join(map(escape, dict.fromkeys(filter(None, texts)))) for texts in (markers, excluded))
        return _Barred(*(self.rules.rule(f"/{each}/", terminal=True) if each else None for each in patterns))

    def _free_text(self, ends: _Ends, barred: _Barred) -> str:
        if ends == _UNKNOWN:
            raise ValueError("free text must come last, or be followed by a tag's end or a const_string")
        return self.rules.choice(self._through(end, barred) for end in ends)

    def _through(self, marker: str, barred: _Barred) -> str:
        """Free text, and then the marker, unless that is empty."""
        head, rest = self._head(marker)
        free = f"({ANY_TEXT} & ~({ANY_TEXT} {barred.excluded} {ANY_TEXT}))" if barred.excluded else ANY_TEXT
        text = f"{free} {literal(head)}"
        if barred.markers:  # a marker that is all text may itself be the first barred string
            after = "/(?s:.+)/" if head and not rest else ANY_TEXT
            text = f"({text}) & ~({ANY_TEXT} {barred.markers} {after})"
        return f"{self.rules.rule(text, terminal=True)} {self._spell(rest)}"

    def _regex(self, pattern: str, ends: _Ends) -> str:
        rules, options = self.rules, []
        for head, rest in map(self._head, ends or _LAST):
            lexeme = rules.rule(f"{pattern} {literal(head)}", "[lazy]") if head and not rest else None
            options.append(lexeme or f"{pattern} {self._spell(head + rest)}")
        return rules.choice(options)

    def _head(self, text: str) -> tuple[str, str]:
        """The text before its first added token, and the rest."""
        plain = itertools.takewhile(lambda piece: piece[1] is None, self._split(text))
        head = "".join(piece for piece, _ in plain)
        return head, text[len(head) :]

    def _one_of(self, ends: _Ends) -> str:
        return self.rules.choice(map(self._spell, ends)) if any(ends) else ""

    def _spell(self, text: str) -> str:
        """A lexeme for each character, so that alternatives may begin alike. An added token is matched as itself."""
        pieces = self._split(text)
        return " ".join(" ".join(map(literal, piece)) if id is None else f"<[{id}]>" for piece, id in pieces)


def _flatten(format: Format) -> Iterator[Format | _Ends]:
    """The formats that follow one another, with the literals between them."""
    match format:
        case _Const(value):
            yield from [(value,)] if value else []
        case _Sequence(elements):
            for each in elements:
                yield from _flatten(each)
        case _Tag(begin, content, end):
            yield from _flatten(_Sequence([_Const(begin), content]))
            yield from [_Closers([end] if isinstance(end, str) else end)] if end else []
        case _:
            yield format
