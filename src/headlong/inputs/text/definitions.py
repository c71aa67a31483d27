"""Translates a request's `json_schema`, `regex`, `grammar` or `choices` into a structured-output definition."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec import Struct

from headlong.inputs.text.schemas.dialects import Keywords, normalize
from headlong.inputs.text.schemas.lowering import UNFINISHED, Lowering
from headlong.inputs.text.schemas.sets import ROOT, Items, find_sets

LARK_FIELDS = ("grammar", "structural_tag")  # whose source is a whole grammar
CAPTURE = "json "  # followed by a schema's index: the name under which llguidance captures a value

# Unbounded white space lets a model that has lost its way fill all of `max_tokens` with it.
_MAX_SPACE = 20
_SPACE = " \n\r\t"
# llguidance's own test for this takes quadratic time on blank lines, and holds the GIL throughout.
_LARK = re.compile(r"^[^\S\n]*(%llguidance\b|\??start\s*:)", re.MULTILINE)
# A comment, a string or a regex, to be passed over; or the start of a schema.
_IN_LARK = re.compile(r'(?://|#).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\])*+/?|(%json\s*)')
_IN_JSON = re.compile(r'("(?:\\.|[^"\\])*+"?)(\s*:)?|[{}\[\],]')
_ESCAPE = re.compile(r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|\\.")


class Definition(Struct, frozen=True, kw_only=True):
    grammar: str  # in llguidance's own form
    prefix: str = ""  # the start of the text, which the output goes on from
    is_json: bool = False  # the whole text is one value. Otherwise values are captured
    schemas: list[Keywords | None] = []  # for each kind of JSON value, what it must fit; None if it is lenient
    inexact: list[int] = []  # indices of the schemas that the grammar does not fully enforce
    sets: dict[str, Items] = {}
    keeps_stop: bool = False  # a stop string or stop token stays in the text
    after_space: bool = False  # without a prefix, the text is spelled with a leading space, as T5's are


def read_source(field: str, value: Any) -> str:
    """A field's value as text: JSON for a schema, and the body of a Lark rule for a regex or choices."""
    if field != "json_schema":
        return _string(value) if field == "grammar" else _write_rule(field, value)
    if hasattr(value, "model_json_schema"):  # a Pydantic model
        value = value.model_json_schema()
    return value if isinstance(value, str) else json.dumps(dict(value) if isinstance(value, Mapping) else value)


def translate(field: str, source: str, prefix: str, *, thorough: bool) -> Definition:
    """Raises TypeError or ValueError. `thorough` is as for `Lowering`."""
    if field == "json_schema":
        return _from_schema(source, prefix, thorough)
    if field in LARK_FIELDS:
        return _from_lark(to_lark(source), prefix, thorough)
    return Definition(grammar=f"start: {source}", prefix=prefix)


def load_schema(source: str) -> Any:
    return json.loads(source, parse_constant=_refuse_constant)


def _write_rule(field: str, value: Any) -> str:
    if field == "choices":
        if not isinstance(value, list | tuple) or not value or not all(isinstance(choice, str) for choice in value):
            raise TypeError("it must be a list of one or more strings")
        return " | ".join(map(literal, value))
    if (len(_string(value)) - len(value.rstrip("\\"))) % 2:  # llguidance would drop it without a word
        raise ValueError("it ends in a lone backslash")
    return f"/{llguidance.regex_to_lark(value, '')}/"


def to_lark(text: str) -> str:
    """Accepts Lark or GBNF, and returns Lark."""
    try:
        return text if _LARK.search(text) else gbnf_to_lark(text)
    except Exception as error:  # The converter raises nothing more specific.
        raise ValueError(f"it has no start rule, and is not valid GBNF: {error}") from None


def longest_space(prefix: str) -> int:
    """The longest run of white space to allow in JSON that continues `prefix`."""
    return _MAX_SPACE + max(map(len, re.findall(f"[{_SPACE}]+", prefix)), default=0)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def between(before: str, grammar: str, after: str = "") -> str:
    """Wraps a grammar in two literals. It is Lark text, or llguidance's JSON around one grammar."""
    is_list = grammar.lstrip().startswith("{")
    [inner] = json.loads(grammar)["grammars"] if is_list else [{"lark_grammar": grammar}]
    outer = f"start: {literal(before)} @text {literal(after)}"
    return json.dumps({"grammars": [{"lark_grammar": outer}, inner | {"name": "text"}]})


class _Schemas:
    """The JSON schemas of one grammar."""

    def __init__(self, prefix: str, thorough: bool) -> None:
        self.normalized: list[Keywords] = []
        self.strict: list[Keywords | None] = []
        self.inexact: list[int] = []
        self._prefix = prefix
        self._thorough = thorough
        self._key_orders = _find_key_orders(prefix)

    def add(self, schema: Any, defaults: Keywords) -> str:
        """Returns the schema lowered for llguidance. One that asks to be `lenient` is not checked."""
        options = defaults | (schema.get("x-guidance", {}) if isinstance(schema, dict) else {})
        if self._prefix:  # its formatting may differ from what the grammar would have forced
            options |= _spaces(longest_space(self._prefix)) | {"item_separator": ",", "key_separator": ":"}
            options |= {"json_allow_general_unicode_escapes": True} if "\\u" in self._prefix else {}
        lenient = bool(options.pop("lenient", False))
        self.normalized.append(normalized := normalize(schema, lenient=lenient))
        lowering = Lowering(normalized, thorough=self._thorough, key_orders=self._key_orders)
        if not lenient and not lowering.exact:
            self.inexact.append(len(self.strict))
        self.strict.append(None if lenient else normalized)
        return json.dumps(lowering.schema | {"x-guidance": options})

    def define(self, grammar: str, *, is_json: bool) -> Definition:
        """The definition of a grammar that holds these schemas. Only if it `is_json` can the whole text be a set."""
        sets = {name: items for name, items in find_sets(self.normalized).items() if is_json or name != ROOT}
        return Definition(
            grammar=grammar, prefix=self._prefix, is_json=is_json, schemas=self.strict, inexact=self.inexact, sets=sets
        )


def _from_schema(source: str, prefix: str, thorough: bool) -> Definition:
    prefix = _ESCAPE.sub(_respell_escape, prefix).lstrip(_SPACE)
    schemas = _Schemas(prefix, thorough)
    grammar = LLMatcher.grammar_from_json_schema(schemas.add(load_schema(source), _spaces(_MAX_SPACE)))
    if trailing := prefix[len(prefix.rstrip(_SPACE)) :]:
        with contextlib.suppress(ValueError):
            json.loads(prefix)
            grammar = between("", grammar, trailing)  # llguidance allows no white space after a whole value
    return schemas.define(grammar, is_json=True)


def _from_lark(lark: str, prefix: str, thorough: bool) -> Definition:
    """Each `%json` in it is treated as a `json_schema` is."""
    if "%json" not in lark:
        return Definition(grammar=lark, prefix=prefix)
    schemas, decoder = _Schemas(prefix, thorough), json.JSONDecoder(parse_constant=_refuse_constant)
    pieces, copied, position = [], 0, 0
    while found := _IN_LARK.search(lark, position):
        position = found.end()
        if found[1]:
            schema, position = decoder.raw_decode(lark, position)
            rule = f'start[capture="{CAPTURE}{len(schemas.strict)}"]: %json {schemas.add(schema, {})}'
            pieces.append(f"{lark[copied : found.start()]}%lark {{\n{rule}\n}}")
            copied = position
    return schemas.define("".join([*pieces, lark[copied:]]), is_json=False)


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it must be a string, not {type(value).__name__}")
    return value


def _spaces(most: int) -> Keywords:
    return {"whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{most}}}"}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


def _respell_escape(escape: re.Match[str]) -> str:
    """In a name, an `enum` or a pattern's text, llguidance takes only the escapes that JSON needs."""
    try:
        return literal(json.loads(f'"{escape[0]}"'))[1:-1]
    except ValueError:
        return escape[0]


def _find_key_orders(prefix: str) -> list[list[str]]:
    """The keys of each object in unfinished JSON."""
    orders: list[list[str]] = []
    open_: list[list[str] | None] = []  # None for an array
    before = ""
    for token in _IN_JSON.finditer(prefix):
        if token[0] in "{[":
            open_.append([] if token[0] == "{" else None)
        elif token[0] in "}]" and open_:
            orders.append(open_.pop() or [])
        elif token[1] and before in ("{", ",") and open_ and open_[-1] is not None:
            for closing, mark in (("", ""), ('"', UNFINISHED)):
                with contextlib.suppress(ValueError):
                    open_[-1].append(json.loads(token[1] + closing) + mark)
        before = token[0]
    return [list(keys) for keys in dict.fromkeys(tuple(keys) for keys in [*open_[::-1], *orders] if keys)]
