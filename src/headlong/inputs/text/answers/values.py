"""From the text of an argument to its value, which takes a type that the tool's schema allows."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from headlong.inputs.text.answers.description import KEY, Pairs
from headlong.inputs.text.schemas.budget import Budget
from headlong.inputs.text.schemas.dialects import TYPES, Schema, normalize
from headlong.inputs.text.schemas.logic import Logic

_STEPS = 2000  # of looking into one value's schema
_MAX_DEPTH = 128
_WORDS = {"True": "true", "False": "false", "None": "null"}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_ESCAPES = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_LITERAL_TOKENS = r"""(?P<quote>["'])(?P<escaped>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)?
    | (?P<word>[^\s,:{}\[\]"'][^,:{}\[\]"']*+)(?P<colon>:)?"""


class ValueSchema:
    """What a tool's schema says of one value. A schema that cannot be read says nothing."""

    def __init__(self, root: dict[str, Any], schema: Schema = True) -> None:
        self._root, self._schema = root, schema

    @classmethod
    def of(cls, parameters: object) -> "ValueSchema":
        with contextlib.suppress(ValueError, RecursionError):
            return cls(root := normalize(parameters, lenient=True), root)
        return cls({})

    @functools.cached_property
    def types(self) -> frozenset[str]:
        """Empty if it allows all."""
        with contextlib.suppress(ValueError):
            found = Logic(self._root, Budget(_STEPS)).types(self._schema)
            return found if len(found) < len(TYPES) else frozenset()
        return frozenset()

    @functools.cached_property
    def properties(self) -> Mapping[str, Schema]:
        listed: dict[str, list[Schema]] = {}
        for part in self._parts:
            for name, schema in part.get("properties", {}).items():
                listed.setdefault(name, []).append(schema)
        return {name: {"anyOf": schemas} for name, schemas in listed.items()}

    def lists(self, text: str) -> bool:
        """Whether this very string is among the values that it enumerates."""
        return any(text == part.get("const") or text in part.get("enum", ()) for part in self._parts)

    def member(self, key: str) -> "ValueSchema":
        return (
            ValueSchema(self._root, self.properties[key])
            if key in self.properties
            else self._under("additionalProperties")
        )

    def item(self) -> "ValueSchema":
        return self._under("items")

    def _under(self, keyword: str) -> "ValueSchema":
        return ValueSchema(self._root, next((part[keyword] for part in self._parts if keyword in part), True))

    @functools.cached_property
    def _parts(self) -> list[dict[str, Any]]:
        logic = Logic(self._root, Budget(_STEPS))
        with contextlib.suppress(ValueError):
            branches = [branch for union in logic.unions(self._schema) for branch in union]
            branches += [inner for branch in branches for union in logic.unions(branch) for inner in union]
            return [part for schema in (self._schema, *branches) for part in logic.parts(schema)]
        return []


def cast(text: str, types: frozenset[str]) -> Any:
    """The value of one of `types` that the text spells, or else the text."""
    word = text.strip()
    if "number" in types or "integer" in types:
        with contextlib.suppress(ValueError):
            return int(word)
        with contextlib.suppress(ValueError):
            number = float(word)
            if number.is_integer() and ("number" not in types or "." not in word):
                return int(number)
            if "number" in types and math.isfinite(number):
                return number
    if "boolean" in types and word.lower() in _TRUTHS:
        return _TRUTHS[word.lower()]
    if "null" in types and word in ("null", "None"):
        return None
    if ("array" in types and word.startswith("[")) or ("object" in types and word.startswith("{")):
        with contextlib.suppress(ValueError):
            return read_literal(word)
    return text


def read_value(text: str, schema: ValueSchema, written_as: frozenset[str], pairs: Pairs, depth: int = 0) -> Any:
    """`written_as` are the types that the text around the value leaves possible."""
    types = schema.types
    if written_as == {"string"}:
        return text if "string" in types else cast(text, types)
    if "string" in written_as and schema.lists(text):
        return text
    if pairs.nesting == "frames" and depth < _MAX_DEPTH and (nested := _split_pairs(text, pairs)):
        if "array" in types or (not types and all(key == pairs.item_key for key, _ in nested)):
            return [read_value(inner, schema.item(), written_as, pairs, depth + 1) for _, inner in nested]
        return {key: read_value(inner, schema.member(key), written_as, pairs, depth + 1) for key, inner in nested}
    if pairs.nesting == "frames" and not text and "string" not in types:
        return None if not types or "null" in types else [] if "array" in types else {}
    if types and "string" in written_as:
        return cast(text, types)
    try:
        value = read_literal(text, [(pairs.quote, pairs.quote)] if pairs.quote else ())
    except ValueError:
        return cast(text, types)
    if isinstance(value, str):
        return text if "string" in written_as else value if "string" in types else cast(value, types)
    return text.strip() if types == {"string"} and value is not None else value


def read_literal(text: str, delimiters: Sequence[Sequence[str]] = ()) -> Any:
    """JSON, in which strings and constants may be Python's, keys bare, and raw strings between `delimiters`.

    Raises ValueError.
    """

    def respell(token: re.Match[str]) -> str:
        if token["word"] is not None:
            word = token["word"].rstrip()
            return f"{json.dumps(word)}:" if token["colon"] else _WORDS.get(word, word)
        return json.dumps(unescape(token["escaped"]) if token["quote"] else token[token.lastindex or 0])

    raw = "".join(rf"{re.escape(opener)}(.*?)(?:{re.escape(closer)}|\Z)|" for opener, closer in delimiters)
    try:
        value = json.loads(re.sub(raw + _LITERAL_TOKENS, respell, text, flags=re.DOTALL | re.VERBOSE))
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def unescape(text: str) -> str:
    """Reads the escapes of JSON and Python. As in Python, an unknown one stays as it is."""

    def read(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPES.get(escape[1], escape[0])

    return _ESCAPE.sub(read, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _split_pairs(text: str, pairs: Pairs) -> list[tuple[str, str]]:
    """The key and the text of each pair at the top level. Empty if the text holds anything else."""
    frame = pairs.frame("object")
    opener, closer = (re.escape(each.strip()).replace(KEY, "([^<>/][^<>]{0,255})") for each in frame[:2])
    found, depth, key, start = [], 0, "", 0
    for tag in re.finditer(f"{opener}|{closer}", text):
        if not depth:
            if not tag[1] or text[start : tag.start()].strip():
                return []
            key, start = tag[1], tag.end()
        depth += 1 if tag[1] else -1
        if not depth:
            found.append((key, text[start : tag.start()]))
            start = tag.end()
    return [] if depth or text[start:].strip() else found
