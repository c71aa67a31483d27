"""The grammar of one function's arguments, as JSON or as pairs."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import llguidance

from headlong.inputs.text.answers.description import KEY, Frame, Pairs
from headlong.inputs.text.answers.rules import ANY_TEXT, LarkRules, spell_out
from headlong.inputs.text.definitions import literal, read_source
from headlong.inputs.text.quoted_grammar import quote_grammar
from headlong.inputs.text.schemas import lookarounds, patterns
from headlong.inputs.text.schemas.budget import Budget
from headlong.inputs.text.schemas.dialects import TYPES, Keywords, Schema, normalize
from headlong.inputs.text.schemas.logic import Logic
from headlong.inputs.text.tools import CUSTOM_KEY

_STEPS = 300_000
_MAX_DEPTH = 3  # of values in the format's own notation. Deeper ones are JSON, which the parser also reads
_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_SINGLE_QUOTED = r"/'([^'\\\n]|\\.)*'/"
# With any of these, `properties` may not name all that an object can have.
_OPEN_ENDED = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties")
# Keywords about a whole object or array, which only JSON's grammar can enforce.
_OF_OBJECTS = {"not", "if", "const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
_OF_ARRAYS = {"not", "if", "const", "enum", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"}


def write_arguments(
    rules: LarkRules, pairs: Pairs | None, function: Mapping[str, Any], grammar: tuple[str, str] | None
) -> str:
    """`grammar` is a custom tool's, for its one argument. Raises ValueError."""
    schema, lenient = _close(function["parameters"]), not function.get("strict")
    if grammar is None:
        return _PairGrammar(rules, pairs, schema, lenient).write() if pairs else rules.json(schema, lenient=lenient)
    field, source = grammar[0], read_source(*grammar)
    lark = source if field == "grammar" else f"start: {source}"
    frame = pairs.frame("string") if pairs else Frame(f'{{"{KEY}": "', '"}', frozenset())
    before, after = (text.replace(KEY, CUSTOM_KEY) for text in frame[:2])
    before = (pairs.lead if pairs else "") + before
    if frame.is_quoted:
        quote = literal('"')
        return f"{rules.text(before[:-1])} {quote} {rules.lark(quote_grammar(lark))} {quote} {rules.text(after[1:])}"
    if field == "regex":
        return f"{rules.text(before, exact=True)} {rules.through(after, source)}"
    return f"{rules.text(before, exact=True)} {rules.lark(lark)} {rules.text(after, exact=True)}"


class _PairGrammar:
    """Pairs come in the schema's order, as JSON's members do. Each string is raw text, held to its own keywords."""

    def __init__(self, rules: LarkRules, pairs: Pairs, schema: Keywords, lenient: bool) -> None:
        self._rules, self._pairs, self._lenient = rules, pairs, lenient
        self._root = normalize(schema, lenient=lenient)
        self._budget = Budget(_STEPS)
        self._logic = Logic(self._root, self._budget)

    def write(self) -> str:
        return self._rules.choice(
            self._members(parts, self._pairs.lead, 0) for parts in self._ways(self._root, "object")
        )

    def _ways(self, schema: Schema, kind: str) -> Iterator[list[Keywords]]:
        """For each choice among a schema's unions that allows the type, the schemas that then all hold."""
        parts = self._logic.parts(schema)
        if kind not in self._logic.types(schema):
            return
        for part in parts:
            if keyword := next((each for each in ("anyOf", "oneOf") if each in part), None):
                branches = part[keyword]
                if keyword == "oneOf" and sum(kind in self._logic.types(each) for each in branches) > 1:
                    is_tagged = self._logic.tag(branches) is not None
                    self._require(is_tagged or self._logic.values(part) is not None, "oneOf")
                others = [_without(each, "allOf", "$ref", keyword if each is part else "") for each in parts]
                for branch in branches:
                    yield from self._ways({"allOf": [*others, branch]}, kind)
                return
        yield parts

    def _members(self, parts: list[Keywords], lead: str, depth: int) -> str:
        rules, listed = self._rules, dict[str, list[Schema]]()
        for part in parts:
            for keyword in _OF_OBJECTS.intersection(part):
                self._require(False, keyword)
        required = [name for part in parts for name in part.get("required", ())]
        closing = [part for part in parts if "additionalProperties" in part or "unevaluatedProperties" in part]
        for name in (*(name for part in parts[::-1] for name in part.get("properties", ())), *required):
            listed[name] = [
                part.get("properties", {}).get(name, part.get("additionalProperties", True)) for part in parts
            ]
        rest = [part.get("additionalProperties", part.get("unevaluatedProperties")) for part in closing]
        other = None if listed and not closing else self._pair(None, {"allOf": rest}, depth)
        if other and listed and not self._lenient:  # whose key could be a listed one, with a value of another type
            other = None

        # From the last pair backwards: what may follow once a pair has been written, and what may come if none has.
        separator = rules.text(self._pairs.separator)
        later = f"({separator} {other})*" if other else ""
        first = f"({rules.text(lead)} {other} {later})?" if other else ""
        for name in sorted(listed, key=str.lower, reverse=True) if self._pairs.is_sorted else reversed(listed):
            if pair := self._pair(name, {"allOf": listed[name]}, depth):
                first = rules.choice([f"{rules.text(lead)} {pair} {later}", *([] if name in required else [first])])
                later = rules.rule(f"({separator} {pair}){'' if name in required else '?'} {later}")
            elif name in required:
                raise ValueError(f"no value fits the required parameter {name[:64]!r}")
        return first

    def _pair(self, key: str | None, schema: Schema, depth: int) -> str | None:
        """Without a key, any. None if no value fits."""
        types, options = self._logic.types(schema), []
        if key is None and KEY in self._pairs.frame("string").after:
            return None  # a grammar cannot repeat a free key
        slots = {KEY: _ANY_KEY if key is None else spell_out(key)}
        for frame in self._pairs.frames:
            if not (own := [kind for kind in TYPES if kind in types & frame.types]):
                continue
            if not frame.is_quoted:
                value = self._value(schema, own, frame._replace(after=frame.after.replace(KEY, key or "")), depth)
                options.append(f"{self._rules.text(frame.before, slots, exact=True)} {value}")
            elif frame.after[0] == '"' or self._strings(schema) == ANY_TEXT:
                value = self._json(schema, own) if frame.after[0] == '"' else _SINGLE_QUOTED
                before, after = (self._rules.text(text, slots) for text in (frame.before[:-1], frame.after[1:]))
                options.append(f"{before} {value} {after}")
        return self._rules.choice(options) if options else None

    def _value(self, schema: Schema, types: list[str], frame: Frame, depth: int) -> str:
        """A value of one of these types, and the text after it."""
        rules, after = self._rules, self._rules.text(frame.after, exact=True)
        options, as_json = [], []
        for kind in types:
            if kind == "string":
                if (strings := self._strings(schema)) == ANY_TEXT:  # which covers the other types' spellings
                    return rules.through(frame.after)
                options.append(rules.through(frame.after, strings))
            elif own := self._nested(schema, kind, depth + 1):
                options.append(f"{own} {after}")
            else:
                as_json.append(kind)
        if as_json:
            options.append(f"{self._json(schema, as_json)} {after}")
        listed = self._logic.values(schema) if "boolean" in types or "null" in types else []
        for value, kind in ((True, "boolean"), (False, "boolean"), (None, "null")):  # as Jinja prints them
            if kind in types and (listed is None or any(each is value for each in listed)):
                options.append(f"{literal(repr(value))} {after}")
        return rules.choice(options)

    def _nested(self, schema: Schema, kind: str, depth: int) -> str | None:
        """An array or an object in the format's own notation. None if it must be JSON."""
        if self._pairs.nesting == "json" or kind not in ("array", "object") or depth > _MAX_DEPTH:
            return None
        ways = list(self._ways(schema, kind))
        keywords = {keyword for parts in ways for part in parts for keyword in part}
        if keywords & (_OF_OBJECTS if kind == "object" else _OF_ARRAYS) or not keywords & {"properties", "items"}:
            return None
        inner = self._rules.choice(
            self._members(parts, "", depth) if kind == "object" else self._items(parts, depth) for parts in ways
        )
        opener, closer = "{}" if kind == "object" else "[]"
        return f"{literal(opener)} {inner} {literal(closer)}" if self._pairs.nesting == "brackets" else inner

    def _items(self, parts: list[Keywords], depth: int) -> str:
        rules, pairs = self._rules, self._pairs
        schema = {"allOf": [part.get("items", True) for part in parts]}
        if pairs.nesting == "frames":
            item = self._pair(pairs.item_key, schema, depth)
        else:
            types = [kind for kind in TYPES if kind in self._logic.types(schema)]
            others = [kind for kind in types if kind != "string"]
            options = [self._value(schema, others, pairs.frame("array"), depth)] if others else []
            if "string" in types:
                options.append(
                    f"{rules.text(pairs.quote)} {self._value(schema, ['string'], pairs.frame('string'), depth)}"
                )
            item = rules.choice(options) if options else None
        least = max(part.get("minItems", 0) for part in parts)
        most = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        if not item or most == 0:
            return ""
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({rules.text(pairs.separator)} {item}){counts}"
        return f"({item} {more}){'' if least else '?'}"

    def _strings(self, schema: Schema) -> str:
        """A terminal for the strings that a schema allows."""
        options = []
        for parts in self._ways(schema, "string"):
            terms = []
            for part in parts:
                self._require(part.keys().isdisjoint(("not", "if")), "not or if")
                if "const" in part or "enum" in part:
                    listed = [each for each in self._logic.values(part) or () if isinstance(each, str)]
                    terms.append(f"({' | '.join(map(literal, listed))})")
                if "minLength" in part or "maxLength" in part:
                    terms.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
                if "pattern" in part:
                    terms += self._patterns(part["pattern"])
            if not terms:
                return ANY_TEXT
            options.append(" & ".join(terms))
        return " | ".join(options)

    def _patterns(self, pattern: str) -> Iterator[str]:
        """A schema's pattern may match anywhere in a string, and a grammar's must match all of it."""
        tree, exact = patterns.parse(pattern)
        self._require(exact, "this pattern")
        for part in lookarounds.split(tree):
            written = lookarounds.write_exactly(part, self._budget)
            start = "" if written.startswith("^") else "(?s:.*)"
            end = "" if written.endswith("$") else "(?s:.*)"
            yield f"/{start}(?:{llguidance.regex_to_lark(written.removeprefix('^').removesuffix('$'), '')}){end}/"

    def _json(self, schema: Schema, types: list[str]) -> str:
        defs = {"$defs": self._root["$defs"]} if '"$ref"' in json.dumps(schema) else {}
        self._budget.spend_on(defs)
        return self._rules.json({"type": types, "allOf": [schema], **defs}, lenient=self._lenient)

    def _require(self, holds: bool, what: str) -> None:
        if not (holds or self._lenient):
            raise ValueError(f"this model does not write arguments as JSON, so {what} cannot be enforced; drop strict")


def _without(schema: Keywords, *keywords: str) -> Keywords:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _close(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are an object. Unless the schema says otherwise, a function takes only the parameters that it lists."""
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(n) in listed for n in required)
    closed = lists_all and not any(keyword in schema for keyword in _OPEN_ENDED)
    return {"type": "object", **({"additionalProperties": False} if closed else {}), **schema}
