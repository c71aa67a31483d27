"""Schemas in the shapes that real tools give them, and a validator that the product does not use."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema_rs
import pydantic
from pydantic import BaseModel, Field


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"] = "dog"
    good: bool = True


class Pair(BaseModel, extra="forbid"):
    kind: Literal["pair"] = "pair"
    first: Annotated["Cat | Dog | Pair", Field(discriminator="kind")]


class Colour(enum.Enum):
    RED = "red"
    DARK_RED = "dark red"
    DARK_BLUE = "dark blue"
    ECRU = "écru"
    EBENE = "ébène"


PYDANTIC = {
    name: pydantic.TypeAdapter(kind)
    for name, kind in {
        "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
        "recursive union": Pair,
        "set of enum": Annotated[set[Colour], Field(min_length=4)],
        "set of digits": Annotated[set[Annotated[int, Field(ge=0, le=11)]], Field(min_length=9)],
        "set of int": Annotated[set[int], Field(min_length=5, max_length=8)],
        "set of str": Annotated[frozenset[str], Field(min_length=3, max_length=5)],
        "dict by enum": dict[Colour, bool],
        "dict by UUID": Annotated[dict[uuid.UUID, bool], Field(min_length=1, max_length=2)],
        "tuple": tuple[bool, Colour],
        "UUID4": pydantic.UUID4,
        "Path": pathlib.Path,
        "bytes": bytes,
        "Base64Bytes": pydantic.Base64Bytes,
        "IPvAnyAddress": pydantic.IPvAnyAddress,
        "IPvAnyInterface": pydantic.IPvAnyInterface,
        "IPvAnyNetwork": pydantic.IPvAnyNetwork,
        "IPv4Network": ipaddress.IPv4Network,
        "IPv6Network": ipaddress.IPv6Network,
        "datetime": datetime.datetime,
        "date": datetime.date,
        "time": datetime.time,
    }.items()
}


def text(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def closed(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


BOOL, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{draft}/schema#"} for draft in (4, 7))

# No sample of these may fail: the masks alone keep it right.
ENFORCED = {
    **{name: adapter.json_schema() for name, adapter in PYDANTIC.items()},
    "Decimal": pydantic.TypeAdapter(decimal.Decimal).json_schema(),
    "digits of a Decimal": text(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)$"),
    "look-ahead": text(r"^(?!\.)[a-z.]+@[a-z]+$"),
    "email": text(r"^(?!\.)(?!.*\.\.)[a-c.+]*[a-c]@([a-c][a-c\-]*\.)+[a-c]{2,}$", format="email"),
    "password": text(r"^(?=.*[A-C])(?=.*\d)(?!.*a.*a)[a-cA-C1-3]{4,6}$"),
    "label": text(r"^(?!-)[a\-]{1,5}(?<!-)$"),
    "word": text(r"^[a ]{0,3}\bb\b[a ]{0,3}$"),
    **{name: {"type": "string", "format": name} for name in ("duration", "email", "hostname", "ipv6", "uri", "odd")},
    "uint8": {"type": "integer", "format": "uint8", "minimum": 0.0},
    "int64": {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
    "float32": {"type": "number", "format": "float", "minimum": -3.4028234663852886e38, "maximum": 3.4e38},
    "cents": {"type": "number", "multipleOf": 0.05, "minimum": 0, "maximum": 2},
    "draft 4": DRAFT_4 | {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 3},
    "draft 7 tuple": DRAFT_7
    | {"type": "array", "items": [DIGIT, {"$ref": "#/items/0"}], "additionalItems": BOOL, "minItems": 3},
    "draft 7 dependencies": DRAFT_7
    | closed(a=BOOL, b=BOOL, c=DIGIT)
    | {"dependencies": {"a": ["b"], "b": {"properties": {"c": {"const": 7}}, "required": ["c"]}}},
    "anchors": {
        "$id": "urn:shapes",
        "$defs": {"a": BOOL | {"$anchor": "flag"}, "b/c": DIGIT},
        **closed("ab", a={"$ref": "#flag"}, b={"$ref": "urn:shapes#/$defs/b~1c"}),
    },
    "externally tagged": {"oneOf": [{"enum": ["Unit"]}, closed("A", A=DIGIT), closed("B", B=BOOL)]},
    "flattened": {
        "type": "object",
        "properties": {"id": DIGIT},
        "oneOf": [{"properties": {"t": {"const": name}, name: BOOL}, "required": ["t", name]} for name in "xy"],
        "unevaluatedProperties": False,
    },
    "one of two keys": closed(a=BOOL, b=BOOL) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "overlapping ranges": {"oneOf": [DIGIT | {"maximum": 6}, DIGIT | {"minimum": 2}]},
    "undefined": closed(a={"anyOf": [{"not": {}}, BOOL]}, b={"not": {}}),
    "not anything": {
        "anyOf": [{"not": {"$ref": "#/definitions/any"}}, BOOL],
        "definitions": {
            "any": {"type": ["string", "number", "boolean", "array", "null"], "items": {"$ref": "#/definitions/any"}}
        },
    },
    "not these": {"type": ["string", "integer"], "pattern": "^[ab]$", "minimum": 0, "maximum": 2}
    | {"not": {"enum": ["a", 1]}},
    "not matching": text("^[ab]{3}$") | {"not": {"pattern": "ab"}},
    "if": closed(["big", "n"], big=BOOL, n=DIGIT)
    | {
        "if": {"properties": {"big": {"const": True}}},
        "then": {"properties": {"n": {"minimum": 8}}},
        "else": {"properties": {"n": {"maximum": 1}}},
    },
    "dependentRequired": closed(a=BOOL, b=BOOL, c=BOOL) | {"dependentRequired": {"a": ["c"], "c": ["b"]}},
    "contains": {"type": "array", "items": DIGIT, "contains": {"const": 7}, "minContains": 2, "maxItems": 4},
    "property names": {
        "type": "object",
        "propertyNames": {"pattern": "^(?!a)[a-c]+$", "minLength": 2, "maxLength": 3},
        "additionalProperties": BOOL,
        "minProperties": 1,
    },
    "two properties": closed(a=BOOL, b=BOOL, c=BOOL, d=BOOL) | {"minProperties": 2, "maxProperties": 2},
    "sets in an object": closed(
        "ab", a={"type": "array", "items": BOOL, "minItems": 3}, b={"type": "array", "items": BOOL, "uniqueItems": True}
    ),
}

# A random sample of these breaks its schema about as often as not.
CHECKED = {
    "back-reference": text(r"^([ab])\1$"),
    "set of lists": {
        "type": "array",
        "items": {"type": "array", "items": BOOL, "minItems": 1, "maxItems": 1},
        "uniqueItems": True,
        "minItems": 2,
        "maxItems": 2,
    },
    "odd": DIGIT | {"not": {"multipleOf": 2}},
    "maxContains": {"type": "array", "items": BOOL, "minItems": 3, "maxItems": 3}
    | {"contains": {"const": True}, "maxContains": 1},
}


def fits(schema, output):
    value = json.loads(output, parse_float=decimal.Decimal)
    return jsonschema_rs.is_valid(schema, value, validate_formats=True, offline=True)
