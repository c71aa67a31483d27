"""A request's JSON, read field by field so that none can be accepted and ignored."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeAlias

import msgspec

from headlong.server.errors import BodyError
from headlong.server.limits import check_nesting
from headlong.types.errors import RequestError

Json: TypeAlias = dict[str, Any]


class Fields:
    """The fields of a JSON object that nobody has taken yet. A null is the same as an absent field."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", *, from_text: bool = False) -> None:
        """`from_text` is for a form, where numbers and flags are spelled out."""
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix
        self._strict = not from_text

    @classmethod
    def parse(cls, body: bytes, max_nesting: int) -> Self:
        try:
            values = msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BodyError(f"the body must be a JSON object: {error}") from None
        except RecursionError:
            raise BodyError(f"the body is nested more than {max_nesting} deep") from None
        if body.count(b"{") + body.count(b"[") > max_nesting:
            check_nesting(values, max_nesting)
        return cls(values)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._values:
            return default
        try:
            return msgspec.convert(self._values.pop(name), kind, strict=self._strict, str_keys=True)
        except msgspec.ValidationError as error:
            raise RequestError(self._prefix + name, f"is not valid: {error}") from None

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._values:
            raise RequestError(self._prefix + name, "is required")
        return self.take(name, kind)

    def take_each(self, kinds: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.take(name, kind) for name, kind in kinds.items() if name in self._values}

    def refuse_rest(self, neutral: Mapping[str, Collection[Any]]) -> None:
        """`neutral` gives, for fields that have no effect here, the values that ask for none."""
        for name, value in self._values.items():
            if name not in neutral:
                raise RequestError(self._prefix + name, "is not supported")
            if not any(_same(value, allowed) for allowed in neutral[name]):
                choices = " or ".join(msgspec.json.encode(allowed).decode() for allowed in neutral[name])
                raise RequestError(self._prefix + name, f"is supported only as {choices}")


def plain_fields(dataclass: type) -> dict[str, Any]:
    """The types of those fields that JSON can express, which leaves out callables and tensors."""
    return {field.name: field.type for field in dataclasses.fields(dataclass) if _is_plain(field.type)}


def _is_plain(kind: Any) -> bool:
    try:
        msgspec.json.schema(kind)
    except (TypeError, NameError):
        return False
    return True


def _same(a: object, b: object) -> bool:
    return a == b and isinstance(a, bool) == isinstance(b, bool)  # to Python, true is 1
