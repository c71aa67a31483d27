"""Objects that say what they are in a `type`, such as a history's items, their parts, and tools."""

import functools
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from headlong.inputs.text.fields import MAX_NAME, UnknownNames, convert
from headlong.server.body import Json
from headlong.server.schemas import any_of
from headlong.types.errors import RequestError


class Variant(msgspec.Struct, kw_only=True, tag_field="type"):
    """A subclass's tag is its `type`, and its docstring is published in /openapi.json."""

    is_default: ClassVar[bool] = False  # an object without a type is one of these


_V = TypeVar("_V", bound=Variant)


def described(*kinds: type[Variant]) -> Any:
    """The annotation of an object that a body leaves to a `VariantReader`."""
    return Annotated[Json, any_of(*kinds)]


def type_of(kind: type[Variant]) -> str:
    return str(kind.__struct_config__.tag)


class VariantReader:
    """Reads the objects of one request. They may be many, so its search for misspellings is bounded."""

    def __init__(self, hints: Collection[str]) -> None:
        """`hints` are fields that cannot change the result."""
        self._hints = {"type", *hints}
        self._unknown = UnknownNames()

    def read(self, path: str, sent: Json, *kinds: type[_V]) -> _V:
        """A null is the same as an absent field. Raises a RequestError that names the field at fault."""
        values = {name: value for name, value in sent.items() if value is not None}
        named = values.get("type")
        kind = next((each for each in kinds if type_of(each) == named or (named is None and each.is_default)), None)
        if kind is None:
            problem = "is required" if named is None else f"is {str(named)[:MAX_NAME]!r}, which is not supported"
            raise RequestError(f"{path}.type", f"{problem}; send {' or '.join(map(type_of, kinds))}")
        fields = _fields_by_name(kind)
        for name in values.keys() - fields.keys() - self._hints:
            self._unknown.check(path, name, fields.keys() - values.keys())
        return kind(
            **{
                name: convert(f"{path}.{name}", values.get(name), field.type)
                for name, field in fields.items()
                if name in values or field.required
            }
        )


@functools.cache
def _fields_by_name(kind: type[Variant]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def as_result(parts: list[str | Json], opening: str = "") -> str | list[Json]:
    """A tool's texts and images as a chat message's content. A list of bare strings there would be read as JSON."""
    if opening and parts and isinstance(parts[0], str):
        opening, parts = "", [opening + parts[0], *parts[1:]]
    parts = [opening, *parts] if opening else parts
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
