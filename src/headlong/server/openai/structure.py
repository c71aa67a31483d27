"""The many ways to ask for structured output."""

from typing import Any, Literal, NamedTuple

from headlong.server.body import Fields, Unsupported
from headlong.types.errors import RequestError

KINDS: dict[str, Any] = {"json_schema": dict[str, Any] | str, "regex": str, "grammar": str, "choices": list[str]}
VLLM_NAMES = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "choices"}
UNSUPPORTED_OUTPUTS = {
    "disable_any_whitespace": Unsupported([False]),
    "disable_additional_properties": Unsupported([False], "set additionalProperties in the schema"),
    "whitespace_pattern": Unsupported(),
    "structural_tag": Unsupported(),
}
_ANY_OBJECT = {"type": "object"}
_OF_ANOTHER_TYPE = dict.fromkeys(("json_schema", "schema", "value"), Unsupported(advice="it does not suit this type"))


class Constraint(NamedTuple):
    source: str  # the body's field
    field: str  # the one of `SamplingParams`
    value: Any


def take_constraint(fields: Fields) -> Constraint | None:
    spellings = {field: field for field in KINDS} | {f"guided_{name}": field for name, field in VLLM_NAMES.items()}
    found = [
        Constraint(name, field, fields.take(name, KINDS[field])) for name, field in spellings.items() if name in fields
    ]
    found = [constraint for constraint in found if constraint[1:] != ("grammar", "")]  # llama.cpp's way to say none
    if (schema := fields.take("format", dict[str, Any] | Literal["json", "text", ""], "")) not in ("text", ""):
        found.append(Constraint("format", "json_schema", _ANY_OBJECT if schema == "json" else schema))  # Ollama's
    for source, read in (("structured_outputs", _read_structured_outputs), ("response_format", _read_response_format)):
        if values := fields.take(source, dict[str, Any]):
            inner = Fields(values, f"{source}.")
            found += [Constraint(source, field, value) for field, value in read(inner)]
    if len(found) > 1:
        raise RequestError(found[1].source, f"cannot be combined with the {found[0].field} in {found[0].source}")
    return found[0] if found else None


def _read_structured_outputs(fields: Fields) -> list[tuple[str, Any]]:
    found = [(field, fields.take(name, KINDS[field])) for name, field in VLLM_NAMES.items() if name in fields]
    if fields.take("json_object", bool, False):
        found.append(("json_schema", _ANY_OBJECT))
    fields.finish(UNSUPPORTED_OUTPUTS)
    return found


def _read_response_format(fields: Fields) -> list[tuple[str, Any]]:
    """OpenAI's shapes; TGI's, which have a `value`; and llama.cpp's, which have a `schema`."""
    found = []
    key = "schema" if "schema" in fields else "value"
    match fields.require("type", Literal["text", "json_object", "json_schema", "json", "regex"]):
        case "json_object":
            found = [("json_schema", fields.take(key, KINDS["json_schema"], _ANY_OBJECT))]
        case "json":
            found = [("json_schema", fields.require(key, KINDS["json_schema"]))]
        case "regex":
            found = [("regex", fields.require("value", str))]
        case "json_schema" if key == "schema" and "json_schema" not in fields:
            found = [("json_schema", fields.require(key, KINDS["json_schema"]))]
        case "json_schema":
            key = "value" if "value" in fields else "json_schema"
            wrapper = Fields(fields.require(key, dict[str, Any]), f"response_format.{key}.")
            found = [("json_schema", wrapper.require("schema", KINDS["json_schema"]))]
            wrapper.take_each({"name": str, "description": str, "strict": bool})  # the schema always holds
            wrapper.finish()
    fields.finish(_OF_ANOTHER_TYPE)
    return found
