"""Parses a Lark grammar, down to the single characters of its strings and regexes."""

import json
import re
from collections import deque
from dataclasses import dataclass
from typing import TypeAlias

_LARK_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#).* | \n(?=\s*\|)  # passed over
    | ( "(?:\\.|[^"\\\n])*+"i? | /(?:\\.|[^/\\])++/[imsu]* | %?[A-Za-z_][\w-]*(?<!-) | \d+ | \.\. | -> | [\s\S] )""",
    re.VERBOSE,
)
_REGEX_TOKEN = re.compile(
    r"""\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*+\]|[^\]\\])*+\]
    | \\(?:[pPuUx]\{[^}]*\}|[pP].|x\w\w|u\w{4}|U\w{8}|.)
    | \(\?(?:P?<\w+>|[a-zA-Z-]*[:)])
    | (?:[*+?]|\{\d+(?:,\d*)?\})\??
    | .""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_FLOAT = r"(?:[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}


@dataclass(frozen=True, eq=False)
class Letter:
    members: str  # a character class in Rust's syntax, or what may stand inside one
    ignores_case: bool = False


@dataclass(frozen=True, eq=False)
class Series:
    parts: list["Expression"]


@dataclass(frozen=True, eq=False)
class Alternatives:
    parts: list["Expression"]


@dataclass(frozen=True, eq=False)
class Repetition:
    body: "Expression"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A string, a range or a regex. In a rule it is one lexeme."""

    body: "Expression"


Expression: TypeAlias = Letter | Series | Alternatives | Repetition | Lexeme | str  # a string names a definition


class LarkGrammar:
    """Raises ValueError for bad syntax, and for llguidance's extensions."""

    def __init__(self, text: str) -> None:
        self.definitions: dict[str, Expression] = {}  # rules, and terminals, whose names are in capitals
        self.ignored: list[Expression] = []
        self._tokens = deque([*filter(None, _LARK_TOKEN.findall(text)), "\n"])
        while self._tokens:
            self._read_line()
            self._expect("\n")

    def _read_line(self) -> None:
        if self._accept("%ignore"):
            self.ignored.append(self._alternatives())
        elif self._accept("%import"):
            self._read_import()
        elif self._accept("%llguidance"):
            self._expect("{", "}")
        elif self._tokens[0] != "\n":
            self._accept("?", "!")
            name = self._take(_NAME)
            self._expect(":")
            self.definitions[name] = self._alternatives()

    def _read_import(self) -> None:
        self._expect("common")
        names = {}
        if self._accept("."):
            name = self._take(_NAME)
            names[self._take(_NAME) if self._accept("->") else name] = name
        else:
            self._expect("(")
            while not self._accept(")"):
                name = self._take(_NAME)
                names[name] = name
                self._accept(",")
        for alias, name in names.items():
            if name not in _COMMON:
                raise ValueError(f"common has no {name[:64]}")
            self.definitions[alias] = _parse_regex(_COMMON[name], "")

    def _alternatives(self) -> Expression:
        options: list[list[Expression]] = [[]]
        while self._tokens[0] not in ("\n", ")", "]"):
            if self._accept("|"):
                options.append([])
            elif self._accept("->"):  # it only names a node of the parse tree
                self._take(_NAME)
            else:
                options[-1].append(self._repeated(self._atom()))
        return _join(options)

    def _atom(self) -> Expression:
        if opener := self._accept("(", "["):
            inner = self._alternatives()
            self._expect(")" if opener == "(" else "]")
            return inner if opener == "(" else Repetition(inner, 0, 1)
        token = self._take(re.compile(r'".+|/.+|[A-Za-z_].*', re.DOTALL))
        if token[0] == "/":
            pattern, _, flags = token[1:].rpartition("/")
            return Lexeme(_parse_regex(pattern, flags))
        if token[0] != '"':
            return token
        text = json.loads(token.removesuffix("i"))
        if not self._accept(".."):
            return Lexeme(Series([Letter(_escape(char), token.endswith("i")) for char in text]))
        if len(text) != 1 or len(last := json.loads(self._take(re.compile('".+"')))) != 1:
            raise ValueError("a range must go from one character to another")
        return Lexeme(Letter(f"{_escape(text)}-{_escape(last)}"))

    def _repeated(self, atom: Expression) -> Expression:
        number = re.compile(r"\d+")
        if sign := self._accept(*_COUNTS):
            return Repetition(atom, *_COUNTS[sign])
        if self._accept("~"):
            least = int(self._take(number))
            return Repetition(atom, least, int(self._take(number)) if self._accept("..") else least)
        if self._accept("{"):
            counts = ""
            while not self._accept("}"):
                counts += self._take(re.compile(r"\d+|,"))
            return Repetition(atom, *_read_counts(counts))
        return atom

    def _accept(self, *tokens: str) -> str:
        return self._tokens.popleft() if self._tokens[0] in tokens else ""

    def _expect(self, *tokens: str) -> None:
        for token in tokens:
            self._take(re.compile(re.escape(token)))

    def _take(self, pattern: re.Pattern[str]) -> str:
        if not pattern.fullmatch(token := self._tokens[0]):
            raise ValueError(f"{token[:64]!r} is not expected there in plain Lark")
        return self._tokens.popleft()


def _parse_regex(pattern: str, flags: str) -> Expression:
    """A pattern matches a whole lexeme, so anchors mean nothing, and neither does a lazy quantifier."""
    outer: list[tuple[list[list[Expression]], set[str]]] = []
    options: list[list[Expression]] = [[]]
    on = set(flags)
    for token in _REGEX_TOKEN.findall(pattern):
        if token[0] == "(":
            if not token.endswith(")"):
                outer.append((options, on))
                options = [[]]
            added, _, removed = token[2:-1].partition("-") if token[-1] in ":)" else ("", "", "")
            on = (on | set(added)) - set(removed)
        elif token == ")" and outer:
            group, (options, on) = _join(options), outer.pop()
            options[-1].append(group)
        elif token == "|":
            options.append([])
        elif (token[0] in _COUNTS or (token[0] == "{" and token[1:])) and options[-1]:
            counts = _COUNTS.get(token[0]) or _read_counts(token.strip("{}?"))
            options[-1].append(Repetition(options[-1].pop(), *counts))
        elif token[0] in "*+?{)" or token in ("[", "\\", r"\b", r"\B") or "x" in on:
            raise ValueError(f"{token[:64]!r} is not supported there in a regex")
        elif token == ".":
            options[-1].append(Letter(r"\s\S" if "s" in on else r"[^\n]"))
        elif token not in ("^", "$", r"\A", r"\z"):
            options[-1].append(Letter(token if token[1:] else _escape(token), "i" in on))
    if outer:
        raise ValueError("a regex has a group that is not closed")
    return _join(options)


def _join(options: list[list[Expression]]) -> Expression:
    parts = [own[0] if len(own) == 1 else Series(own) for own in options]
    return parts[0] if len(parts) == 1 else Alternatives(parts)


def _read_counts(text: str) -> tuple[int, int | None]:
    least, comma, most = text.partition(",")
    return int(least or 0), int(most) if most else None if comma else int(least)


def _escape(char: str) -> str:
    return char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}"
