"""The many ways to ask for structured output."""

from typing import Any, Literal, NamedTuple

from headlong.server.body import Fields
from headlong.types.errors import RequestError

KINDS: dict[str, Any] = {"json_schema": dict[str, Any] | str, "regex": str, "grammar": str, "choices": list[str]}
VLLM_NAMES = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "choices"}
_ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    source: str  # the body's field
    field: str  # the one of `SamplingParams`
    value: Any


def take_constraint(fields: Fields) -> Constraint | None:
    spellings = {field: field for field in KINDS} | {f"guided_{name}": field for name, field in VLLM_NAMES.items()}
    found = [
        Constraint(name, field, fields.take(name, KINDS[field])) for name, field in spellings.items() if name in fields
    ]
    for source, read in (("structured_outputs", _read_structured_outputs), ("response_format", _read_response_format)):
        if source in fields:
            inner = Fields(fields.take(source, dict[str, Any]), f"{source}.")
            found += [Constraint(source, field, value) for field, value in read(inner)]
    if len(found) > 1:
        raise RequestError(found[1].source, f"cannot be combined with the {found[0].field} in {found[0].source}")
    return found[0] if found else None


def _read_structured_outputs(fields: Fields) -> list[tuple[str, Any]]:
    found = [(field, fields.take(name, KINDS[field])) for name, field in VLLM_NAMES.items() if name in fields]
    if fields.take("json_object", bool, False):
        found.append(("json_schema", _ANY_OBJECT))
    fields.refuse_rest({"disable_any_whitespace": [False], "disable_additional_properties": [False]})
    return found


def _read_response_format(fields: Fields) -> list[tuple[str, Any]]:
    """OpenAI's shapes, and TGI's, which have a `value`."""
    found = []
    match fields.require("type", Literal["text", "json_object", "json_schema", "json", "regex"]):
        case "json_object":
            found = [("json_schema", fields.take("value", KINDS["json_schema"], _ANY_OBJECT))]
        case "json":
            found = [("json_schema", fields.require("value", KINDS["json_schema"]))]
        case "regex":
            found = [("regex", fields.require("value", str))]
        case "json_schema":
            key = "value" if "value" in fields else "json_schema"
            wrapper = Fields(fields.require(key, dict[str, Any]), f"response_format.{key}.")
            found = [("json_schema", wrapper.require("schema", KINDS["json_schema"]))]
            wrapper.take_each({"name": str, "description": str, "strict": bool})  # the schema always holds
            wrapper.refuse_rest({})
    fields.refuse_rest({})
    return found
