"""Builds msgspec types that exist only for their JSON schemas."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import UNSET, Meta

from headlong.server.body import Json
from headlong.server.responses import JsonResponse

Kinds: TypeAlias = Mapping[str, Any]
COMPONENTS: Json = {}
_NONE: Kinds = {}


def shape(name: str, always: Kinds, sometimes: Kinds = _NONE) -> Any:
    spellings = {field.removesuffix("[]"): field for field in sometimes}  # a form's way to name a list
    optional = [(field, sometimes[spelling], UNSET) for field, spelling in spellings.items()]
    return msgspec.defstruct(name, [*always.items(), *optional], rename=spellings)


def body(name: str, required: Kinds, optional: Kinds = _NONE) -> Any:
    """A null is the same as an absent field, and an unknown field is ignored."""
    return shape(name, required, {field: kind | None for field, kind in optional.items()})


def schema(kind: Any) -> Json:
    """The JSON schema of a type. The structs that it refers to are added to `COMPONENTS`."""
    [found], components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    COMPONENTS.update(components)
    return found


def either(*kinds: Any) -> Any:
    """msgspec has no unions of several kinds of object, or of list."""
    return Annotated[Any, Meta(extra_json_schema={"anyOf": [schema(kind) for kind in kinds]})]


def events(*kinds: Any, ends_in_done: bool) -> Any:
    data = {"type": "string", "contentMediaType": JsonResponse.media_type, "contentSchema": schema(either(*kinds))}
    properties = {"data": {"anyOf": [{"const": "[DONE]"}, data]} if ends_in_done else data}
    return Annotated[
        Any, Meta(description="Each event", extra_json_schema={"type": "object", "properties": properties})
    ]


def only(*values: object) -> Any:
    return Annotated[Any, Meta(extra_json_schema={"enum": list(values)})]


def some(kind: Any) -> Any:
    return Annotated[list[kind], Meta(min_length=1)]
