"""Parses a schema's patterns, which are written for JavaScript, Python or Rust."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

ANY = r"[\s\S]"

_TOKEN = re.compile(
    r"""\[\^?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]?
    | \\(?:[pPux]\{[^}\\]*\}|[pP].|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|k<\w+>|[1-9][0-9]*|.)
    | \(\?(?:<?[=!]|P?<\w+>|P=\w+\)|[a-zA-Z-]*[:)]|>)
    | (?:[*+?]|\{[0-9]+\}|\{[0-9]*,[0-9]*\})[?+]?
    | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(r"\[:\^?[a-z]+:\]|\\[dDwWsS]-?|\\[ux]\{[0-9a-fA-F]+\}|\\.|\[", re.DOTALL)
_QUANTIFIER = re.compile(r"([*+?]|\{[0-9]+\}|\{[0-9]*,[0-9]*\})([?+]?)")
# As in JavaScript, these know only ASCII.
_CLASSES = {r"\d": "0-9", r"\D": r"\x00-/:-\U0010ffff", r"\w": "0-9A-Z_a-z", r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff"}
_MAX_LENGTH = 20_000
_SHORT_GROUP = 32  # tokens
_WORD = "[0-9A-Z_a-z]"
_SPELLINGS = {
    **{escape: f"[{members}]" for escape, members in _CLASSES.items()},
    **dict.fromkeys(("^", r"\A"), r"\A"),
    **dict.fromkeys(("$", r"\z"), r"\Z"),  # Python's $ would match before a last line break
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
    "[^]": ANY,
    "[]": r"[^\s\S]",
    "{": r"\{",
}


@dataclass(frozen=True)
class Chars:
    source: str  # a pattern for one character


@dataclass(frozen=True)
class Concat:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Look:
    body: "Node"
    behind: bool
    positive: bool


Node: TypeAlias = Chars | Concat | Choice | Repeat | Look

ANY_TEXT = Repeat(Chars(ANY), 0, None)
START, END = Look(Chars(ANY), behind=True, positive=False), Look(Chars(ANY), behind=False, positive=False)


def to_python(pattern: str) -> str:
    """In the syntax of the `regex` package."""
    return "".join(map(_respell, _TOKEN.findall(pattern)))


def parse(pattern: str) -> tuple[Node, bool]:
    """The tree, and whether it is exact. If not, as with a back-reference, it matches more than the pattern."""
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
    parser = _Parser(_TOKEN.findall(to_python(pattern)))
    tree = parser.choice("")
    if parser.tokens:
        raise ValueError("it closes a group that is not open")
    return tree, parser.exact


def walk(node: Node) -> Iterator[Node]:
    yield node
    match node:
        case Concat(children) | Choice(children):
            for child in children:
                yield from walk(child)
        case Repeat(body) | Look(body):
            yield from walk(body)


def unrolled_size(node: Node) -> int:
    """The pattern's size with each repetition unrolled as often as it must occur."""
    match node:
        case Concat(children) | Choice(children):
            return 1 + sum(map(unrolled_size, children))
        case Repeat(body, least):
            return (least + 1) * unrolled_size(body)
        case Look(body):
            return unrolled_size(body)
    return 1


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens[::-1]
        self.exact = True
        self._num_groups = 0
        self._groups: dict[str, Node] = {}  # the short and plain ones, by the tokens that refer back to them

    def choice(self, flags: str) -> Node:
        options: list[list[Node]] = [[]]
        while self.tokens and self.tokens[-1] != ")":
            token = self.tokens.pop()
            if token == "|":
                options.append([])
            elif quantifier := _QUANTIFIER.fullmatch(token):
                if not options[-1]:
                    raise ValueError(f"its {token} has nothing to repeat")
                self.exact &= quantifier[2] != "+"
                options[-1].append(Repeat(options[-1].pop(), *_counts(quantifier[1])))
            elif re.fullmatch(r"\(\?[a-zA-Z-]+\)", token):
                flags = _with_flags(flags, token)
            else:
                options[-1].append(self._atom(token, flags))
        parts = tuple(Concat(tuple(option)) for option in options)
        return parts[0] if len(parts) == 1 else Choice(parts)

    def _atom(self, token: str, flags: str) -> Node:
        if token in (r"\A", r"\Z"):
            return START if token == r"\A" else END
        if re.match(r"\\[1-9]|\(\?P=", token):
            self.exact = False
            return self._groups.get(token, ANY_TEXT)
        if not token.startswith("("):
            return Chars(f"(?{flags}:{token})" if flags else token)
        names, num_left = [], len(self.tokens)
        if token == "(" or (token.endswith(">") and "<" in token):
            self._num_groups += 1
            names = [f"\\{self._num_groups}", f"(?P={token.partition('<')[2][:-1]})"]
        exact, self.exact = self.exact, token != "(?>"
        body = self.choice(_with_flags(flags, token) if token.endswith(":") else flags)
        if not self.tokens:
            raise ValueError("it leaves a group open")
        self.tokens.pop()
        body_is_exact, self.exact = self.exact, self.exact and exact
        if token[-1] not in "=!":
            is_short = body_is_exact and num_left - len(self.tokens) <= _SHORT_GROUP
            if is_short and not any(isinstance(node, Look) for node in walk(body)):
                self._groups |= dict.fromkeys(names, body)
            return body
        return Look(body, "<" in token, token[-1] == "=") if body_is_exact else Concat(())


def _counts(quantifier: str) -> tuple[int, int | None]:
    least, comma, most = {"*": "0,", "+": "1,", "?": "0,1"}.get(quantifier, quantifier[1:-1]).partition(",")
    return int(least or 0), int(most) if most else None if comma else int(least)


def _with_flags(flags: str, token: str) -> str:
    on, _, off = token[2:-1].partition("-")
    if unknown := set(on) - set("isu"):
        raise ValueError(f"it has the flag {min(unknown)}, where only i and s can be enforced")
    return "".join(sorted(set(flags + on) - set(off + "u")))


def _respell(token: str) -> str:
    if token in _SPELLINGS:
        return _SPELLINGS[token]
    if token.startswith("[") and len(token) > 1:
        return "[" + _IN_CLASS.sub(lambda member: _respell_member(member[0]), token[1:])
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    return _respell_member(token) if token.startswith((r"\u{", r"\x{")) else token


def _respell_member(member: str) -> str:
    if member.startswith((r"\u{", r"\x{")):
        return f"\\U{int(member[3:-1], 16):08x}"
    if member[1:2].isalpha() and member.endswith("-"):  # no range can start from a class
        return _respell_member(member[:2]) + r"\-"
    return r"\[" if member == "[" else _CLASSES.get(member, member)
