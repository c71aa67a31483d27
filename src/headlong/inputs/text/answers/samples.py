"""Describes what a `response_template` reads, so that a grammar can write it where the chat template does not."""

import re
from collections.abc import Mapping

from headlong.inputs.text.answers.customs import object_calls, python_calls
from headlong.inputs.text.answers.description import ID, KEY, NAME, CallFormat, Frame, Pairs, Span
from headlong.inputs.text.answers.response_template import Literals, RegionSpec
from headlong.inputs.text.schemas.dialects import TYPES

_VALUE = "\0"
_GROUPS = {"name": NAME, "key": KEY, "value": _VALUE}
_IN_PATTERN = re.compile(
    r"\(\?P?<(?P<group>\w+)>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\])*\)|(?P<skipped>(?:\\.|.)[*?]\??)|\\(?P<escaped>.)\+?"
)


def sample_span(spec: RegionSpec) -> Span | None:
    """The texts around a region, if its patterns are simple enough to tell."""
    span = Span(_sample(spec.open, spec.open_pattern), _sample(spec.close, spec.close_pattern))
    fits = spec.opener and spec.closer and spec.opener.fullmatch(span.opener) and spec.closer.fullmatch(span.closer)
    return span if fits and all(map(str.strip, span)) else None


def sample_calls(spec: RegionSpec) -> CallFormat:
    """It is a guess, to be checked by reading what it writes."""
    opener, closer = _sample(spec.open, spec.open_pattern), _sample(spec.close, spec.close_pattern)
    if spec.content == "python-call-list":
        return python_calls(opener, closer)
    pairs = None
    if spec.content == "xml-inline":
        before, _, after = _sample(None, str(spec.content_args.get("tag_pattern"))).partition(_VALUE)
        pairs = Pairs(frames=(Frame(before, after, frozenset(TYPES)),), lead="\n", separator="\n")
    if NAME in opener:
        return CallFormat(heads=(opener,), next_heads=(opener,) * spec.repeats, tail=closer, pairs=pairs)
    function = spec.transform.get("function") if isinstance(spec.transform, Mapping) else None
    shape = function if isinstance(function, Mapping) else {}
    name, arguments = (str(shape.get(key, key)).strip("{}").rpartition(".")[2] for key in ("name", "arguments"))
    return object_calls(opener, closer, (name, arguments), listed=spec.transform_each or not spec.repeats)


def _sample(literals: Literals, pattern: str | None) -> str:
    """The shortest text that a delimiter matches, with a slot for each named group."""

    def replace(part: re.Match[str]) -> str:
        if part["group"]:
            return _GROUPS.get(part["group"], ID)
        return "" if part["skipped"] else {"s": " ", "n": "\n"}.get(part["escaped"], part["escaped"])

    if literals:
        return literals if isinstance(literals, str) else literals[0]
    return _IN_PATTERN.sub(replace, pattern or "")
