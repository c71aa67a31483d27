"""The fields that ask for structured output in an object of their own."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from headlong.inputs.text.constraints import ANY_OBJECT, NESTED_NAMES
from headlong.inputs.text.fields import convert
from headlong.server.body import Body, Json, Unsupported, doc
from headlong.types.errors import RequestError

Schema: TypeAlias = Json | str

# For each type of `response_format`, the fields that may hold the schema or the pattern.
_HOLDERS = {
    "text": (),
    "json_object": ("schema", "value"),
    "json": ("value", "schema"),
    "regex": ("value",),
    "json_schema": ("json_schema", "schema", "value"),
    "structural_tag": (),
}
_TAG_FIELDS = ("format", "structures", "triggers")


class StructuredOutputs(Body):
    """vLLM's way to ask for structured output."""

    json: Schema | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None
    json_object: bool = False
    structural_tag: Schema | None = None

    unsupported: ClassVar = {
        "disable_any_whitespace": Unsupported([False]),
        "disable_additional_properties": Unsupported([False], "set additionalProperties in the schema"),
        "whitespace_pattern": Unsupported(),
    }

    def constraints(self) -> list[tuple[str, Any]]:
        """As fields of `SamplingParams`, with their values."""
        found = [(NESTED_NAMES[name], value) for name, value in self.given(NESTED_NAMES).items()]
        return [*found, ("json_schema", ANY_OBJECT)] if self.json_object else found


class NamedSchema(Body):
    schema: Schema
    name: str | None = None
    description: str | None = None
    strict: Annotated[bool, doc("The schema always holds")] = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "structural_tag"]
    json_schema: Annotated[NamedSchema | None, doc("OpenAI's")] = None
    schema: Annotated[Schema | None, doc("llama.cpp's")] = None
    value: Annotated[Schema | None, doc("TGI's")] = None
    format: Annotated[Json | None, doc("A structural tag's")] = None
    structures: Annotated[list[Json] | None, doc("With triggers, the older form of a structural tag")] = None
    triggers: list[str] | None = None

    def constraints(self) -> list[tuple[str, Any]]:
        given, holders = self.given(("json_schema", "schema", "value", *_TAG_FIELDS)), _HOLDERS[self.type]
        tag = {name: given.pop(name) for name in _TAG_FIELDS if name in given and self.type == "structural_tag"}
        holder = next((name for name in holders if name in given), "")
        value, path = given.pop(holder, None), f"response_format.{holder}"
        for name in given:
            raise RequestError(f"response_format.{name}", "does not suit this type; leave it out")
        if self.type == "text":
            return []
        if self.type == "structural_tag":
            return [("structural_tag", tag)]
        if value is None and self.type != "json_object":
            raise RequestError(path + holders[0], "is required")
        if self.type == "regex":
            return [("regex", convert(path, value, str))]
        if self.type == "json_schema" and holder != "schema":
            value = (self.json_schema or NamedSchema.read(convert(path, value, Json), path)).schema
        return [("json_schema", ANY_OBJECT if value is None else value)]
