"""Enforces `uniqueItems` (a set) while generating, which no grammar of a sensible size can do.

A set is known by the name of the property that holds it, so that it is found in any text, such as a tool call. Only its
strings, numbers and constants are followed. Whatever slips through is caught by the check of the finished value.
"""

import bisect
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from headlong.inputs.text.schemas.budget import Budget
from headlong.inputs.text.schemas.dialects import TYPES, Keywords, Schema, subschemas
from headlong.inputs.text.schemas.logic import Logic, spell

ROOT = ""  # in place of a property's name
_STEPS = 1_000_000
_LONGEST_TOKEN = 32  # bytes; a longer one would hardly hold a closing quote
_END = b","  # stands for whatever follows an item, so that no item is the start of another
_QUOTE, _BACKSLASH, _NEWLINE = b'"\\\n'


class Items(NamedTuple):
    texts: list[str] | None  # all that there are, if they are few
    integers: bool


def find_sets(schemas: Iterable[Keywords]) -> dict[str, Items]:
    """The sets, by the JSON text of their property's name. A name that also holds another kind of array is left out."""
    schemas = list(schemas)
    if not any(node.get("uniqueItems") for root in schemas for node in subschemas(root)):
        return {}
    found: dict[str, Items | None] = {}
    budget = Budget(_STEPS)
    for root in schemas:
        logic = Logic(root, budget)
        named = [(spell(name), each) for node in subschemas(root) for name, each in node.get("properties", {}).items()]
        for name, schema in [(ROOT, root), *named]:
            if "array" in (types := logic.types(schema)) and len(types) < len(TYPES):
                items = _items(logic, schema)
                found[name] = items if found.get(name, items) == items else items and found[name] and Items(None, False)
    return {name: items for name, items in found.items() if items}


def _items(logic: Logic, schema: Schema, depth: int = 0) -> Items | None:
    parts = logic.parts(schema)
    if any(part.get("uniqueItems") for part in parts):
        item = {"allOf": [part["items"] for part in parts if "items" in part and "prefixItems" not in part]}
        values = logic.values(item)
        return Items(values and [spell(value) for value in values], "number" not in logic.types(item))
    for union in logic.unions(schema, depth):
        arrays = [branch for branch in union if "array" in logic.types(branch)]
        if len(arrays) == 1:
            return _items(logic, arrays[0], depth + 1)
    return None


class Scan(NamedTuple):
    """The scanner's state after some text."""

    word: bytes = b""  # the string, number or constant that is being written
    quoted: bool = False
    escaped: bool = False
    name: bytes | None = ROOT.encode()  # the string just before, which may be a property's name
    items: Items | None = None  # inside a set
    seen: frozenset[bytes] = frozenset()

    def after(self, text: bytes, sets: Mapping[str, Items]) -> Self:
        word, quoted, escaped, name, items, seen = self
        for byte in text:
            if quoted and byte != _NEWLINE:  # JSON has none in a string, so that was a stray quote in prose
                word += bytes([byte])
                quoted, escaped = escaped or byte != _QUOTE, byte == _BACKSLASH and not escaped
                if not quoted:
                    word, name, seen = b"", word, seen | {word} if items else seen
            elif byte == _QUOTE:
                word, quoted = b'"', True
            elif byte not in b" \t\r\n,:[]{}":
                word, name = word + bytes([byte]) if items else b"", None
            else:
                word, quoted, escaped, seen = b"", False, False, seen | {word + _END} if word and items else seen
                if byte in b"[]{}":
                    items = sets.get(name.decode(errors="replace")) if byte == ord("[") and name is not None else None
                    seen = frozenset()
                name = None if byte in b",[]{}" else name
        return type(self)(word, quoted, escaped, name, items, seen)

    def dead_ends(self) -> str | None:
        """A pattern, over bytes, for the continuations after which the item can only be a repeated one."""
        if not self.items:
            return None
        texts = {text.encode() + (b"" if text.startswith('"') else _END) for text in self.items.texts or ()}
        unused = sorted(texts - self.seen)
        ways = []
        for item in sorted(item for item in self.seen if item.startswith(self.word)):
            dead = b"0" if self.items.integers and item == b"0" + _END else item
            if texts:
                place = bisect.bisect(unused, item)
                neighbours = unused[max(place - 1, 0) : place + 1]
                dead = item[: 1 + max((_shared(item, each) for each in neighbours), default=0)]
            if 0 < len(rest := dead[len(self.word) :]) <= _LONGEST_TOKEN:
                ends = dead == item and item.endswith(_END)
                ways.append("".join(f"\\x{byte:02x}" for byte in rest[: len(rest) - ends]) + r"[\s,\]]" * ends)
        return ("" if self.word else r"[\s,]*") + f"(?:{'|'.join(ways)})" if ways else None


def _shared(one: bytes, other: bytes) -> int:
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))
