"""A checkpoint's `response_template`, as transformers defines it: named regions of an answer, and how to read each."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import msgspec
import regex

from headlong.inputs.text.answers.customs import python_calls
from headlong.inputs.text.answers.description import AnswerFormat, Opening
from headlong.inputs.text.answers.parser import AnswerParser, join_pieces
from headlong.inputs.text.answers.scanner import Pattern
from headlong.inputs.text.answers.values import read_literal

Json: TypeAlias = dict[str, Any]
Literals: TypeAlias = str | list[str] | None

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_TIMEOUT = 1.0  # seconds, since a checkpoint's pattern may backtrack without bound


class RegionSpec(msgspec.Struct, forbid_unknown_fields=True, dict=True):
    """Without an opener, it takes all that is in no other region."""

    open: Literals = None
    open_pattern: str | None = None
    close: Literals = None
    close_pattern: str | None = None
    content: Literal["text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list"] = "text"
    content_args: Json = {}
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False

    def __post_init__(self) -> None:
        self.opener = _compile(self.open, self.open_pattern)
        self.closer = _compile(self.close, self.close_pattern)

    def read(self, body: str, captures: Mapping[str, str]) -> Any:
        """Raises ValueError."""
        try:
            value = _READERS[self.content](body, self.content_args)
            if self.transform is None:
                return value
            if not self.transform_each:
                return _fill(self.transform, {**captures, "content": value})
            if not isinstance(value, list):
                raise ValueError("it is not a list")
            return [_fill(self.transform, {**captures, **item}) for item in value]
        except (LookupError, TypeError, TimeoutError, regex.error) as error:
            raise ValueError(f"it does not fit the response_template: {error!r}") from None


class ResponseTemplate(msgspec.Struct, forbid_unknown_fields=True, dict=True):
    fields: dict[str, RegionSpec]
    version: Literal[1] = 1
    defaults: Json = {}
    start_anchor: Literals = None
    start_anchor_pattern: str | None = None

    def __post_init__(self) -> None:
        if (anchor := _compile(self.start_anchor, self.start_anchor_pattern)) is None:
            raise ValueError("it needs a start_anchor or a start_anchor_pattern")
        self._anchor = anchor
        unopened = [name for name, field in self.fields.items() if field.opener is None]
        if len(unopened) > 1 or not self.fields:
            raise ValueError("it needs fields, of which at most one has no opener")
        self.implicit = unopened[0] if unopened else None

    def last_turn(self, prompt: str) -> str | None:
        """What a prompt has written of the answer. None if it has no anchor."""
        end = max((found.end() for found in self._anchor.finditer(prompt)), default=None)
        return None if end is None else prompt[end:]


def read_response_template(spec: object) -> ResponseTemplate:
    """Raises ValueError."""
    try:
        return msgspec.convert(spec, ResponseTemplate)
    except msgspec.ValidationError as error:
        raise ValueError(f"the response_template cannot be read: {error}") from None


def _compile(literals: Literals, pattern: str | None) -> Pattern | None:
    if literals is not None:
        listed = [literals] if isinstance(literals, str) else literals
        if pattern is not None or not listed or not all(listed):
            raise ValueError("a delimiter must be either a pattern, or texts that are not empty")
        pattern = "|".join(map(regex.escape, sorted(listed, key=len, reverse=True)))
    try:
        return None if pattern is None else regex.compile(pattern, regex.DOTALL)
    except regex.error as error:
        raise ValueError(f"a pattern is invalid: {error}") from None


def _fill(shape: Any, scope: Mapping[str, Any]) -> Any:
    """Replaces each string such as `{content.name}` with the value that it names."""
    if isinstance(shape, dict):
        return {key: _fill(each, scope) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_fill(each, scope) for each in shape]
    if not (isinstance(shape, str) and (path := _PLACEHOLDER.fullmatch(shape))):
        return shape
    value: Any = scope
    for key in path[1].split("."):
        value = value[key]
    return value


def _read_text(body: str, options: Json) -> str:
    return body.strip() if options.get("strip", True) else body


def _read_json(body: str, options: Json) -> Any:
    delimiters = options.get("string_delims", ())
    try:
        if delimiters or options.get("unquoted_keys"):
            return read_literal(body, delimiters)
        return msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if options.get("allow_non_json"):
            return _read_text(body, options)
        raise ValueError(f"it is not JSON: {error}") from None


def _read_inner(text: str, reader: Json | None) -> Any:
    return text if reader is None else _READERS[reader.get("name", "text")](text, reader.get("args", {}))


def _read_tags(body: str, options: Json) -> Json:
    by, values = options.get("value_parser_by"), dict[str, list[Any]]()
    for tag in regex.finditer(options["tag_pattern"], body, flags=regex.DOTALL, timeout=_TIMEOUT):
        reader = options.get("value_parser")
        reader = by["parsers"].get(tag[by["group"]], reader) if by else reader
        values.setdefault(tag["key"], []).append(_read_inner(tag.groupdict().get("value", ""), reader))
    merges = options.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _read_lines(body: str, options: Json) -> Json:
    lines = (_read_text(line, options) for line in body.split(options.get("line_sep", "\n")))
    pairs = (line.partition(options.get("kv_sep", ":")) for line in lines)
    reader = options.get("value_parser")
    return {_read_text(key, options): _read_inner(_read_text(text, options), reader) for key, sep, text in pairs if sep}


def _read_python(body: str, options: Json) -> list[Json]:
    parser = AnswerParser(AnswerFormat(calls=python_calls("", "")), None, Opening(answering=True))
    _, rest, calls = join_pieces(parser.push(body, last=True))
    if "".join(rest.split()) != ("" if calls else "[]"):
        raise ValueError("it is not a list of calls")
    return [{"name": name, "arguments": _read_json(arguments, {})} for name, arguments in calls]


_READERS: dict[str, Callable[[str, Json], Any]] = {
    "text": _read_text,
    "int": lambda body, _: int(body),
    "float": lambda body, _: float(body),
    "bool": lambda body, options: _read_text(body, options).lower() in ("true", "1"),
    "json": _read_json,
    "xml-inline": _read_tags,
    "kv-lines": _read_lines,
    "python-call-list": _read_python,
}
