"""Static analysis of a normalized schema. Where unsure, each answer errs towards allowing more than the schema."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from headlong.inputs.text.schemas.budget import Budget
from headlong.inputs.text.schemas.dialects import DEFS, TYPES, Keywords, Schema

_MAX_DEPTH = 6  # of unions and negations that are looked into
_MAX_RANGE = 256  # integers that are listed
_MAX_WAYS = 12  # in which a negation may hold
_ALL_TYPES = frozenset(TYPES)
_PYTHON_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_SUBJECTS = {"multipleOf": "number", "uniqueItems": "array", "additionalProperties": "object"}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


def spell(value: Any) -> str:
    """The value's JSON text, as the grammar writes it."""
    return json.dumps(value, ensure_ascii=False)


class Logic:
    def __init__(self, root: Keywords, budget: Budget) -> None:
        self._defs: dict[str, Schema] = root.get("$defs", {})
        self._budget = budget

    def target(self, reference: str) -> Schema:
        return self._defs[reference.removeprefix(DEFS)]

    def parts(self, schema: Schema) -> list[Keywords]:
        """The schema, and those that its `$ref` and `allOf` bring in. All of them hold."""
        found: dict[int, Keywords] = {}
        pending = [schema]
        while pending:
            self._budget.spend()
            if (part := pending.pop()) is False:
                return [{"enum": []}]
            if isinstance(part, dict) and id(part) not in found:
                found[id(part)] = part
                pending += [*part.get("allOf", ()), *([self.target(part["$ref"])] if "$ref" in part else ())]
        return list(found.values())

    def unions(self, schema: Schema, depth: int = 0) -> list[list[Schema]]:
        """The branches of each `anyOf` and `oneOf`. One branch of each must hold."""
        parts = self.parts(schema) if depth < _MAX_DEPTH else []
        return [part[keyword] for part in parts for keyword in ("anyOf", "oneOf") if keyword in part]

    def types(self, schema: Schema, depth: int = 0) -> frozenset[str]:
        """The types that the schema allows. "number" includes "integer"."""
        found = _ALL_TYPES
        for part in self.parts(schema):
            if "type" in part:
                found &= _widen(part["type"])
            if (values := _listed(part)) is not None:
                found &= _widen([_PYTHON_TYPES.get(type(value), "number") for value in values])
        for union in self.unions(schema, depth):
            found &= {name for branch in union for name in self.types(branch, depth + 1)}
        return found

    def values(self, schema: Schema, name: str | None = None, depth: int = 0) -> list[Any] | None:
        """Every value that the schema, or its property `name`, allows; None if there are too many."""
        lists = []
        for part in self.parts(schema):
            if name is None:
                lists.append(_listed(part))
            elif name in part.get("properties", ()):
                lists.append(self.values(part["properties"][name], None, depth + 1))
        for union in self.unions(schema, depth):
            each = [self.values(branch, name, depth + 1) for branch in union]
            lists.append(None if None in each else [value for values in each for value in values or ()])
        shortest = min((values for values in lists if values is not None), key=len, default=None)
        self._budget.spend(len(shortest or ()))
        return shortest and list({spell(value): value for value in shortest}.values())

    def property_names(self, schema: Schema, depth: int = 0) -> list[str]:
        """The properties that the schema or any of its branches lists."""
        parts = self.parts(schema)
        names = [name for part in parts for name in part.get("properties", ())]
        conditional = [
            part[key] for part in parts for key in ("if", "then", "else") if key in part and depth < _MAX_DEPTH
        ]
        for branches in (*self.unions(schema, depth), conditional):
            names += [name for branch in branches for name in self.property_names(branch, depth + 1)]
        self._budget.spend(len(names))
        return list(dict.fromkeys(names))

    def tag(self, branches: list[Schema]) -> str | None:
        """The discriminator: a property whose value tells which branch an object belongs to."""
        objects = [branch for branch in branches if "object" in self.types(branch)]
        for name in self.property_names(objects[0]) if len(objects) > 1 else ():
            each = [self.values(branch, name) for branch in objects]
            texts = [spell(value) for values in each for value in values or ()]
            if None not in each and len(set(texts)) == len(texts):
                return name
        return None

    def may_overlap(self, one: Schema, other: Schema) -> bool:
        shared = self.types(one) & self.types(other)
        if shared == {"object"}:
            return not (self._lacks_required(one, other) or self._lacks_required(other, one))
        ours, theirs = self.values(one), self.values(other)
        if ours is None or theirs is None:
            return bool(shared)
        return not set(map(spell, ours)).isdisjoint(map(spell, theirs))

    def negate(self, schema: Schema, within: Schema, depth: int = 0) -> Schema:
        """A schema that accepts each value that fits `within` but not `schema`."""
        if depth > _MAX_DEPTH:
            return True
        ways = [
            way
            for part in self.parts(schema)
            for way in self._ways_to_break(part, within, depth + 1)
            if way is not False
        ]
        self._budget.spend(len(ways))
        return True if True in ways or len(ways) > _MAX_WAYS else {"anyOf": ways} if ways else False

    def _lacks_required(self, closed: Schema, other: Schema) -> bool:
        required = {name for part in self.parts(other) for name in part.get("required", ())}
        return any(
            part.get("additionalProperties") is False
            and "patternProperties" not in part
            and not required <= part.get("properties", {}).keys()
            for part in self.parts(closed)
        )

    def _ways_to_break(self, part: Keywords, within: Schema, depth: int) -> Iterator[Schema]:
        for keyword, value in part.items():
            if keyword == "type":
                others = sorted(self.types(within) - _widen(value))
                yield {"type": others} if others else False
            elif keyword in ("const", "enum"):
                yield _other_than([value] if keyword == "const" else value)
            elif keyword == "required":
                yield from ({"type": "object", "properties": {name: False}} for name in value)
            elif keyword == "properties":
                for name, each in value.items():
                    known = [outer.get("properties", {}).get(name, True) for outer in self.parts(within)]
                    broken = self.negate(each, {"allOf": known}, depth)
                    yield broken is not False and {"type": "object", "properties": {name: broken}, "required": [name]}
            elif keyword == "pattern":
                yield {"type": "string", "pattern": rf"^(?![\s\S]*(?:{value}))"}
            elif keyword in _OPPOSITE_BOUNDS:
                yield {"type": "number", _OPPOSITE_BOUNDS[keyword]: value}
            elif (counted := keyword[3:]) in _COUNTED:
                limit = {f"max{counted}": value - 1} if keyword.startswith("min") else {f"min{counted}": value + 1}
                yield -1 not in limit.values() and {"type": _COUNTED[counted], **limit}
            elif keyword == "contains" and not part.keys() & {"minContains", "maxContains"}:
                yield {"type": "array", "items": self.negate(value, True, depth)}
            elif keyword == "items" and "prefixItems" not in part:  # narrower than it might be: the first item
                yield {"type": "array", "prefixItems": [self.negate(value, True, depth)], "minItems": 1}
            elif keyword == "anyOf":
                yield {"allOf": [self.negate(branch, within, depth) for branch in value]}
            elif keyword == "not":
                yield value
            elif keyword not in ("$ref", "$defs", "allOf"):
                yield {"type": _SUBJECTS[keyword]} if keyword in _SUBJECTS else True


def _widen(names: str | list[str]) -> set[str]:
    listed = {names} if isinstance(names, str) else set(names)
    return listed | {"integer"} if "number" in listed else listed


def _listed(part: Keywords) -> list[Any] | None:
    if "const" in part or "enum" in part:
        return [part["const"]] if "const" in part else list(part["enum"])
    if part.get("type") in ("null", "boolean"):
        return [None] if part["type"] == "null" else [False, True]
    if part.get("type") == "integer":
        least = max(math.ceil(part.get("minimum", -(2**64))), math.floor(part.get("exclusiveMinimum", -(2**64))) + 1)
        most = min(math.floor(part.get("maximum", 2**64)), math.ceil(part.get("exclusiveMaximum", 2**64)) - 1)
        return list(range(least, most + 1)) if most - least < _MAX_RANGE else None
    return None


def _other_than(values: list[Any]) -> Schema:
    texts = "|".join(re.escape(value) for value in values if isinstance(value, str))
    has_texts = any(isinstance(value, str) for value in values)
    numbers = sorted(value for value in values if type(value) in (int, float))
    gaps = zip([None, *numbers], [*numbers, None], strict=True)
    bounds = ({"exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in gaps)
    return {
        "anyOf": [
            {"type": ["array", "object"]},
            *({"const": each} for each in (None, False, True) if not any(value is each for value in values)),
            {"type": "string", "pattern": f"^(?!(?:{texts})$)"} if has_texts else {"type": "string"},
            *({"type": "number"} | {key: bound for key, bound in gap.items() if bound is not None} for gap in bounds),
        ]
    }
