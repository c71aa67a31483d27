"""A request's JSON, read field by field so that none that matters can be accepted and ignored."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import msgspec

from headlong.inputs.text.unknown import MAX_NAME, find_intended, log_once
from headlong.server.errors import BodyError
from headlong.server.limits import check_nesting, check_values
from headlong.types.errors import RequestError

Json: TypeAlias = dict[str, Any]

LARGE_BODY = 2**16  # bytes; checking a larger one would hold up the event loop
_MAX_UNKNOWN = 256  # in one object: each is compared with every known name


class Unsupported(NamedTuple):
    """A field that would change the result, and that is not honoured."""

    neutral: Collection[Any] = ()  # the values that have no effect
    advice: str = ""


class Fields:
    """The fields of a JSON object that have not been read yet. A null is the same as an absent field."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", *, from_text: bool = False) -> None:
        """`from_text` is for a form, where numbers and flags are spelled out."""
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix
        self._known: set[str] = set()  # the names that have been looked for
        self._strict = not from_text
        self.size = 0  # in bytes, if these are a whole body

    @classmethod
    def parse(cls, body: bytes, max_nesting: int) -> Self:
        check_values(body)
        try:
            values = msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BodyError(f"the body must be a JSON object: {error}") from None
        except RecursionError:
            raise BodyError(f"the body is nested more than {max_nesting} deep") from None
        if body.count(b"{") + body.count(b"[") > max_nesting:
            check_nesting(values, max_nesting)
        fields = cls(values)
        fields.size = len(body)
        return fields

    def __contains__(self, name: str) -> bool:
        self._known.add(name)
        return name in self._values

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self:
            return default
        value = self._values.pop(name)
        if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
            value = int(value)  # some languages have one type of number, and write 100 as 100.0
        try:
            return msgspec.convert(value, kind, strict=self._strict, str_keys=True)
        except msgspec.ValidationError as error:
            raise RequestError(self._prefix + name, f"is not valid: {error}") from None

    def require(self, name: str, kind: Any) -> Any:
        if name not in self:
            raise RequestError(self._prefix + name, "is required")
        return self.take(name, kind)

    def take_each(self, kinds: Mapping[str, Any]) -> dict[str, Any]:
        self._known.update(kinds)
        return {name: self.take(name, kind) for name, kind in kinds.items() if name in self._values}

    def skip(self, names: Collection[str]) -> None:
        """Drops hints, which cannot change the result, whatever their values."""
        for name in names:
            self._values.pop(name, None)

    def add(self, name: str, value: Any, source: str) -> None:
        """Sets a field that came as `source`."""
        if not _same(self._values.setdefault(name, value), value):
            raise RequestError(self._prefix + source, f"differs from the {name[:MAX_NAME]} that is also given")

    def rename(self, aliases: Mapping[str, str]) -> None:
        """`aliases` maps other servers' names to ours."""
        for alias, name in aliases.items():
            if alias in self:
                self.add(name, self._values.pop(alias), alias)

    def lift(self, name: str) -> None:
        """Reads the fields of an inner object as if they were this one's."""
        inner = Fields(self.take(name, dict[str, Any], {}))
        self._check_count(inner._values)
        for field, value in inner._values.items():
            self.add(field, value, f"{name}.{field[:MAX_NAME]}")

    def finish(self, unsupported: Mapping[str, Unsupported] | None = None) -> None:
        """Refuses what is left if it is `unsupported` or misspelled, and otherwise ignores it."""
        self._check_count(self._values)
        for name, value in self._values.items():
            path = self._prefix + name[:MAX_NAME]
            if unsupported and name in unsupported:
                _require_neutral(path, value, unsupported[name])
            elif intended := find_intended(name, self._known):
                raise RequestError(path, f"is not a known field; did you mean {intended}?")
            else:
                log_once(path)

    def _check_count(self, left: Json) -> None:
        if len(left) > _MAX_UNKNOWN:
            place = self._prefix.removesuffix(".") or "the body"
            raise BodyError(f"{place} has {len(left)} unknown fields, and the limit is {_MAX_UNKNOWN}")


def plain_fields(dataclass: type) -> dict[str, Any]:
    """The types of those fields that JSON can express, which leaves out callables and tensors."""
    return {field.name: field.type for field in dataclasses.fields(dataclass) if _is_plain(field.type)}


def _is_plain(kind: Any) -> bool:
    try:
        msgspec.json.schema(kind)
    except (TypeError, NameError):
        return False
    return True


def _require_neutral(path: str, value: Any, field: Unsupported) -> None:
    if not any(_same(value, allowed) for allowed in field.neutral):
        choices = " or ".join(msgspec.json.encode(allowed).decode() for allowed in field.neutral)
        problem = f"is supported only as {choices}" if choices else "is not supported"
        raise RequestError(path, f"{problem}; {field.advice or 'leave it out'}")


def _same(a: object, b: object) -> bool:
    return a == b and isinstance(a, bool) == isinstance(b, bool)  # to Python, true is 1
