"""Finds the one constraint that `SamplingParams` put on the output, whichever way they spell it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from headlong.types.errors import RequestError
from headlong.types.requests import GRAMMAR_FIELDS, SamplingParams, StructuredOutputsParams

ANY_OBJECT = {"type": "object"}
# The fields of `StructuredOutputsParams`, with the one of `SamplingParams` for each.
NESTED_NAMES = {name: name for name in ("regex", "grammar", "structural_tag")} | {
    "json": "json_schema",
    "choice": "choices",
}


class Constraint(NamedTuple):
    field: str  # one of `GRAMMAR_FIELDS`
    value: Any


def find_constraint(params: SamplingParams) -> Constraint | None:
    found = [Constraint(field, value) for field in GRAMMAR_FIELDS if (value := getattr(params, field)) is not None]
    found += _nested(params.structured_outputs)
    if len(found) > 1:
        raise RequestError(found[1].field, f"cannot be combined with {found[0].field}")
    return found[0] if found else None


def _nested(given: object) -> list[Constraint]:
    if given is None:
        return []
    if isinstance(given, Mapping):  # as in a batch file
        try:
            given = StructuredOutputsParams(**given)
        except TypeError:
            raise RequestError("structured_outputs", f"takes only {', '.join(NESTED_NAMES)} and json_object") from None
    if not isinstance(given, StructuredOutputsParams):
        raise RequestError("structured_outputs", f"must be StructuredOutputsParams, not {type(given).__name__}")
    found = [
        Constraint(ours, value) for name, ours in NESTED_NAMES.items() if (value := getattr(given, name)) is not None
    ]
    if given.json_object:
        found.append(Constraint("json_schema", ANY_OBJECT))
    if not found:
        raise RequestError("structured_outputs", f"must set one of {', '.join(NESTED_NAMES)} and json_object")
    return found
