"""Writes tool calls as a description has them, where the chat template does not."""

from collections.abc import Mapping, Sequence
from typing import Any

from headlong.inputs.text.answers.description import ID, INDEX, KEY, NAME, CallFormat, Pairs
from headlong.inputs.text.schemas.logic import spell

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null", dict: "object"}


def write_calls(described: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """Each function has a `name` and `arguments`."""
    later = described.next_heads[0] if described.next_heads else described.closer + described.heads[0]
    texts = []
    for index, function in enumerate(functions):
        slots = str.maketrans({NAME: function["name"], ID: f"call{index:05}", INDEX: str(index)})
        head, arguments = later if index else described.heads[0], function["arguments"]
        if not isinstance(arguments, str):
            arguments = _write_pairs(described.pairs, arguments) if described.pairs else spell(arguments)
        texts += [head.translate(slots), arguments, described.tail.translate(slots)]
    return "".join([*texts, described.closer])


def _write_pairs(pairs: Pairs, arguments: Mapping[str, Any]) -> str:
    written = []
    for key, value in arguments.items():
        frame = pairs.frame(_KINDS.get(type(value), "array"))
        if isinstance(value, str):
            text = spell(value)[1:-1] if frame.is_quoted else value
        else:
            text = spell(value) if frame.after or not isinstance(value, bool | None) else repr(value)
        written.append(frame.before.replace(KEY, key) + text + frame.after.replace(KEY, key))
    return pairs.lead + pairs.separator.join(written) if written else ""
