"""Passes on arguments that the model writes as JSON, checking no more than their braces and quotes.

Two common slips are mended: a raw newline or tab in a string, and a quoted value whose schema allows no string.
"""

import contextlib
import json
from collections.abc import Callable
from typing import TypeAlias

import regex

from headlong.inputs.text.answers.scanner import Scanner, Wait
from headlong.inputs.text.answers.values import ValueSchema, cast
from headlong.inputs.text.schemas.logic import spell

Sink: TypeAlias = Callable[[str], None]

_QUOTED = regex.compile(r'[^"\\]+')
_UNQUOTED = regex.compile(r'[^"{}<]+')  # JSON has no bare <, so a closing tag ends arguments that lack a brace


def pass_object(scanner: Scanner, sink: Sink, schema: ValueSchema) -> Wait[None]:
    """The scanner stands at its opening brace."""
    depth, key, after_colon = 0, "", False
    while (char := (yield from scanner.peek())) not in ("", "<"):
        if char != '"':
            sink(text := (yield from scanner.some(_UNQUOTED)) or scanner.take(1))
            depth += (char == "{") - (char == "}")
            if not depth:
                return
            after_colon = after_colon if text.isspace() else text.rstrip().endswith(":")
            continue
        types = schema.member(key).types if depth == 1 and after_colon else frozenset()
        if types and "string" not in types:
            sink(_retype((yield from _take_string(scanner)), types))
        elif depth == 1 and not after_colon:
            sink(literal := (yield from _take_string(scanner)))
            key = _decode(literal) or ""
        else:
            yield from _pass_string(scanner, sink)
        after_colon = False


def mend_object(text: str, schema: ValueSchema) -> str:
    """As `pass_object`, for arguments that are already whole."""
    if not text.startswith("{"):
        return text
    scanner, parts = Scanner(), list[str]()
    scanner.feed(text, last=True)
    next(pass_object(scanner, parts.append, schema), None)
    return "".join(parts) + text[len(scanner.release()) :]


def read_string(scanner: Scanner) -> Wait[str | None]:
    """The value of the string that comes next. None if there is none, or it is malformed."""
    yield from scanner.skip_space()
    return _decode((yield from _take_string(scanner))) if (yield from scanner.peek()) == '"' else None


def _pass_string(scanner: Scanner, sink: Sink) -> Wait[None]:
    sink(scanner.take(1))
    while char := (yield from scanner.peek()):
        if run := (yield from scanner.some(_QUOTED)):
            sink(spell(run)[1:-1])
            continue
        sink(scanner.take(1))
        if char == '"':
            return
        sink(scanner.take(len((yield from scanner.peek()))))


def _take_string(scanner: Scanner) -> Wait[str]:
    parts: list[str] = []
    yield from _pass_string(scanner, parts.append)
    return "".join(parts)


def _decode(literal: str) -> str | None:
    with contextlib.suppress(ValueError):
        return str.encode(json.loads(literal)).decode()  # an escape can spell a lone surrogate
    return None


def _retype(literal: str, types: frozenset[str]) -> str:
    text = _decode(literal)
    return literal if text is None or isinstance(value := cast(text, types), str) else spell(value)
