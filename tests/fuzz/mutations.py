"""Strategies that damage a valid input a little, so that most of it still gets past the first check."""

import copy

from hypothesis import strategies as st

_LIMITS = [21, 255, 300, 301, 511, 512]  # of log-probs, bytes, the vocabulary and the context
EDGES = {
    bool: [False, True],
    int: [-1, 0, 1, 2, *_LIMITS, 2**16, 2**31 - 1, 2**31, 2**32, 2**63, 2**64 - 1, 2**64, -(2**63), 10**400],
    float: [0.0, 5e-324, 1e-45, 1e-38, 1e-9, 0.5, 1 - 1e-12, 1.0, 2.0, -1.0, 1e30, 4e38, 1e308, -1e30, -1e308],
    str: ["", *' \0🦒\ud8001٣"\\', "\r\n", "a" * 2000, "{}", "[]", "null", "true", "{{ 1 }}"],
}
WORDS = ["<think>", "</think>", "<tool_call>", "auto", "none", "required", "user", "assistant", "tool", "system", "tgi"]
INTEGERS, FLOATS = st.sampled_from(EDGES[int]), st.sampled_from(EDGES[float])
STRINGS = st.sampled_from(EDGES[str] + WORDS) | st.text(max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | INTEGERS | FLOATS | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=2),
    max_leaves=4,
)
NESTS = [
    opener * depth + b"0" + closer * depth
    for opener, closer in ((b"[", b"]"), (b'{"a":', b"}"))
    for depth in (120, 990, 5000)
]
_BYTES = [bytes([byte]) for byte in b'{}[]",:\\\0\x1a\xff -0']
SPLINTERS = st.binary(min_size=1, max_size=3) | st.sampled_from(
    [*_BYTES, b"\\ud800", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"NaN", b"e999", b"9" * 5000, *NESTS]
)
_SAME_TYPE = {bool: st.booleans(), int: INTEGERS, float: FLOATS, str: STRINGS}


@st.composite
def combined(draw, base, features):
    """`base` with a few of `features`. Each is valid alone."""
    body = dict(base)
    for feature in draw(st.lists(st.sampled_from(features), min_size=1, max_size=4)):
        body |= feature
    return body


@st.composite
def mutated(draw, values):
    """Up to two places in a JSON value are changed, mostly to something of the same type."""
    value = copy.deepcopy(draw(values))
    for _ in range(draw(st.sampled_from([1, 1, 1, 0, 2]))):
        if not (places := list(_places(value))):
            break
        parent, key = places[draw(st.integers(0, len(places) - 1))]
        old = parent[key]
        match draw(st.sampled_from(["edge"] * 5 + ["any", "any", "drop", "wrap", "graft"])), old:
            case "edge", list():
                parent[key] = copy.deepcopy(old * draw(st.sampled_from([0, 2, 5])))
            case "edge", dict():
                parent[key] = old | {draw(STRINGS): draw(VALUES)}
            case "edge", bool() | int() | float() | str():
                parent[key] = draw(_SAME_TYPE[type(old)])
            case "drop", _:
                del parent[key]
            case "wrap", _:
                parent[key] = [old]
            case "graft", _:
                other, other_key = places[draw(st.integers(0, len(places) - 1))]
                parent[key] = copy.deepcopy(other[other_key])
            case _:
                parent[key] = draw(VALUES)
    return value


def neighbours(value):
    """Every copy of a JSON value that has an edge value or a wrong type in one place."""
    value = copy.deepcopy(value)
    for parent, key in list(_places(value)):
        old = parent[key]
        for parent[key] in [*EDGES.get(type(old), [True, "a"]), None, [], {}]:
            yield copy.deepcopy(value)
        parent[key] = old


@st.composite
def damaged(draw, contents):
    """Bytes are inserted, replaced, removed or cut off."""
    content = draw(contents)
    for _ in range(draw(st.integers(1, 2))):
        at = draw(st.integers(0, len(content)))
        removed = draw(st.sampled_from([0, 0, 1, 1, 4, len(content)]))
        content = content[:at] + draw(SPLINTERS | st.just(b"")) + content[at + removed :]
    return content


def _places(value):
    """Of a long list only the ends, or it would draw all of the mutations."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else sorted({0, len(value) - 1}) if value else ():
            yield value, key
            yield from _places(value[key])
