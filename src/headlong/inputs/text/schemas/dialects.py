"""Reads a schema of any draft, or OpenAPI's, into a small part of draft 2020-12 that means the same.

The result has only keywords that constrain, with values of the right types. Formats have become patterns and bounds,
and dependencies have become `if` and `then`. Each `$ref` names an entry of the root's `$defs`.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from headlong.inputs.text.schemas.budget import Budget, OverBudgetError
from headlong.inputs.text.schemas.formats import INTEGER_RANGES, format_pattern

Keywords: TypeAlias = dict[str, Any]
Schema: TypeAlias = Keywords | bool

DEFS = "#/$defs/"
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
MAX_PROPERTIES = 1000  # of one object; compiling takes time quadratic in them

_STEPS = 500_000
_SCHEMAS = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
_LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")
_MAPS = ("properties", "patternProperties")
_COUNTS = tuple(end + what for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties"))
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_NESTING = (*_SCHEMAS, *_LISTS, "$defs", "definitions", "dependentSchemas")
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*BOUNDS, *_COUNTS, "multipleOf"), (int, float)),
    **dict.fromkeys((*_LISTS, "enum", "required"), (list,)),
    **dict.fromkeys((*_MAPS, *_DEPENDENCIES), (dict,)),
    **dict.fromkeys((*_REFERENCES, "pattern"), (str,)),
    "type": (str, list),
    "uniqueItems": (bool,),
}


def normalize(document: Any, *, lenient: bool = False) -> Keywords:
    """Raises ValueError if it is malformed, or refers to another document. Nothing is ever fetched.

    With `lenient`, such a part below the root allows any value instead.
    """
    return _DialectReader(document, lenient).read_all()


def subschemas(schema: Schema) -> Iterator[Keywords]:
    """A normalized schema and all that it holds."""
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += [node[keyword] for keyword in _SCHEMAS if keyword in node]
            pending += [each for keyword in _LISTS for each in node.get(keyword, ())]
            pending += [each for keyword in (*_MAPS, "$defs") for each in node.get(keyword, {}).values()]


class _DialectReader:
    def __init__(self, document: Any, lenient: bool) -> None:
        self._lenient = lenient
        self._document = document
        self._resources = {"": document}  # by URI, with or without an anchor
        self._bases: dict[int, str] = {}  # for each object of the document, the URI that its references start from
        self._names: dict[int, str] = {}
        self._targets: list[Any] = []
        self._budget = Budget(_STEPS)  # a part is read again for each $ref to what holds it
        self._index()

    def read_all(self) -> Keywords:
        root = self._read(self._document)
        defs = {str(name): self._read(target) for name, target in enumerate(self._targets)}  # which grows meanwhile
        return (root if isinstance(root, dict) else {"allOf": [root]}) | ({"$defs": defs} if defs else {})

    def _index(self) -> None:
        pending = [(self._document, "")]
        while pending:
            node, base = pending.pop()
            if isinstance(node, dict):
                if isinstance(id_ := node.get("$id", node.get("id") if "type" in node else None), str):
                    self._resources.setdefault(uri := _join(base, id_).rstrip("#"), node)
                    base = urldefrag(uri).url
                if isinstance(anchor := node.get("$anchor", node.get("$dynamicAnchor")), str):
                    self._resources[f"{base}#{anchor}"] = node
                self._bases[id(node)] = base
            children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
            pending += [(child, base) for child in children if isinstance(child, dict | list)]

    def _read(self, node: Any) -> Schema:
        self._budget.spend()
        if isinstance(node, bool):
            return node
        try:
            if not isinstance(node, dict):
                raise ValueError(f"a schema must be an object or a boolean, not {node!r:.60}")
            schema = self._read_keywords(_modernize(node), self._bases.get(id(node), ""))
        except ValueError as error:
            if not self._lenient or node is self._document or isinstance(error, OverBudgetError):
                raise
            return True
        return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema

    def _read_keywords(self, node: Keywords, base: str) -> Keywords:
        """Keeps their order, which decides that of an object's properties."""
        schema: Keywords = {}
        further: list[Schema] = []
        for keyword, value in node.items():
            _check(keyword, value)
            self._budget.spend_on(list(value) if keyword in _MAPS else "" if keyword in _NESTING else value)
            if keyword in _SCHEMAS:
                schema[keyword] = self._read(value)
            elif keyword in _LISTS:
                schema[keyword] = [self._read(each) for each in value]
            elif keyword in _MAPS:
                schema[keyword] = {name: self._read(each) for name, each in value.items()}
            elif keyword in _REFERENCES:
                schema["$ref"] = self._refer(value, base)
            elif keyword in _DEPENDENCIES:
                for name, needs in value.items():
                    then = (
                        self._read_keywords({"required": needs}, base) if isinstance(needs, list) else self._read(needs)
                    )
                    further.append({"if": {"type": "object", "required": [name]}, "then": then})
            elif keyword == "type":
                schema[keyword] = _read_types(value)
            elif keyword in _VALUE_TYPES or keyword == "const":
                schema[keyword] = int(value) if keyword in _COUNTS else value
        name = str(node.get("format", node.get("contentEncoding")))
        if pattern := format_pattern(name, has_pattern="pattern" in schema):
            self._budget.spend_on(pattern)
            if schema.setdefault("pattern", pattern) is not pattern:
                further.append({"pattern": pattern})
        elif name in INTEGER_RANGES:
            schema = dict(zip(("minimum", "maximum"), INTEGER_RANGES[name], strict=True)) | schema
        return schema | {"allOf": [*schema.get("allOf", ()), *further]} if further else schema

    def _refer(self, reference: str, base: str) -> str:
        uri, fragment = urldefrag(_join(base, reference))
        is_anchor = fragment and not fragment.startswith("/")
        try:
            target = self._resources[f"{uri}#{fragment}" if is_anchor else uri]
            for step in [] if is_anchor else unquote(fragment).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"the $ref {reference!r:.100} names nothing in this schema, and no other is read"
            ) from None
        if id(target) not in self._names:
            self._names[id(target)] = f"{DEFS}{len(self._targets)}"
            self._targets.append(target)
        return self._names[id(target)]


def _join(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)  # urljoin cannot handle urn:


def _modernize(node: Keywords) -> Keywords:
    # Go's and Rust's serializers write null for a keyword that is not set.
    node = {keyword: value for keyword, value in node.items() if value is not None or keyword == "const"}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    if isinstance(node.get("required"), bool):  # draft 3 has it on each property
        del node["required"]
    if isinstance(properties := node.get("properties"), dict) and isinstance(node.get("required", []), list):
        marked = [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
        if marked:
            node["required"] = [*node.get("required", ()), *marked]
    return node


def _read_types(value: str | list[Any]) -> str | list[str]:
    names = [str(name).lower() for name in ([value] if isinstance(value, str) else value)]  # Gemini's are capitals
    if unknown := [name for name in names if name not in TYPES]:
        raise ValueError(f"{unknown[0]!r:.60} is no type; JSON has {', '.join(TYPES)}")
    return names[0] if len(names) == 1 else names


def _check(keyword: str, value: Any) -> None:
    if keyword in _VALUE_TYPES and (
        type(value) not in _VALUE_TYPES[keyword]
        or (keyword in _COUNTS and (value < 0 or value % 1))
        or (keyword == "multipleOf" and value <= 0)
        or (keyword == "required" and not all(isinstance(name, str) for name in value))
    ):
        raise ValueError(f"{keyword} cannot be {value!r:.60}")
    if keyword == "properties" and len(value) > MAX_PROPERTIES:
        raise ValueError(f"an object has {len(value)} properties, and the limit is {MAX_PROPERTIES}")
