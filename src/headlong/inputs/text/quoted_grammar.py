"""Rewrites a grammar for its texts as they are spelled inside a JSON string, which is how many models call a tool.

Each character that JSON escapes is replaced by its escape. That alone is not enough. llguidance's lexer is greedy and
looks one byte ahead, so once it has seen the backslash of `\\n`, a lexeme such as `/.*/` must go on, as it could with
`\\t`. A grammar without recursion therefore becomes one lexeme. In any other, a lexeme that may end before an escape
or go on with one is split there, which leaves the choice to the parser.
"""

import functools
import graphlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import regex

from headlong.inputs.text.lark import Alternatives, Expression, LarkGrammar, Letter, Lexeme, Repetition, Series

_ESCAPED = ['"', "\\", *map(chr, range(0x20))]
_UNESCAPED = r"[^\x22\x5c\x00-\x1f]"
_MAX_SIZE = 2**17  # characters of a grammar, and of one lexeme with all that it names written out
_MAX_WRITTEN = 2**23  # characters of all patterns and their parts
_MAX_CLASSES = 4096  # each is compiled


def quote_grammar(lark: str) -> str:
    """Takes and returns a whole Lark grammar. The quotes are not part of it. Raises ValueError."""
    if len(lark) > _MAX_SIZE:
        raise ValueError(f"it has more than {_MAX_SIZE} characters")
    try:
        return _Quoter(LarkGrammar(lark)).write()
    except RecursionError:
        raise ValueError("it is nested too deeply, or a terminal refers to itself") from None


class _Ends(NamedTuple):
    may_be_empty: bool
    may_start_escaped: bool
    is_open: bool  # it may either end or go on with an escape


class _TooLongError(ValueError):
    pass


class _Quoter:
    def __init__(self, grammar: LarkGrammar) -> None:
        self._definitions = grammar.definitions
        self._gap = Repetition(Alternatives(grammar.ignored), 0, None) if grammar.ignored else Series([])
        self._numbers = {name: number for number, name in enumerate(grammar.definitions)}
        self._num_written = 0
        self._spell = functools.cache(_spell)
        self._pattern = functools.cache(self._write_pattern)
        self._ends = functools.cache(self._find_ends)

    def write(self) -> str:
        uses = {name: set(_names(body)) for name, body in self._definitions.items()}
        if missing := {"start", *_names(self._gap)}.union(*uses.values()) - uses.keys():
            raise ValueError(f"it does not define {min(missing)[:64]}")
        try:
            graphlib.TopologicalSorter(uses).prepare()
            return f"start: {_lexeme(self._pattern('start', False))}"
        except (graphlib.CycleError, _TooLongError):
            rules = [
                f"r{self._numbers[name]}: {self._rule(self._definitions[name])}" for name in uses if _is_rule(name)
            ]
            return "\n".join([f"start: {self._rule('start')}", f"gap: {self._split(self._gap)}", *rules])

    def _write_pattern(self, node: Expression, in_lexeme: bool) -> str:
        """One regex. Outside a lexeme, what the grammar ignores may follow each."""
        match node:
            case str() | Lexeme() if not in_lexeme and not _is_rule(node):
                text = self._pattern(node, True) + self._pattern(self._gap, True)
            case str() | Lexeme():
                text = self._pattern(self._body(node), in_lexeme)
            case Letter():
                choices = [*filter(None, self._letter(node))]
                text = choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"
            case Repetition():
                text = f"(?:{self._pattern(node.body, in_lexeme)}){_counts(node)}"
            case _:
                parts, size = [], 0
                for part in node.parts:
                    parts.append(self._pattern(part, in_lexeme))
                    if (size := size + len(parts[-1])) > _MAX_SIZE:
                        raise _TooLongError("it has a terminal that is too long")
                text = "".join(parts) if isinstance(node, Series) else f"(?:{'|'.join(parts)})"
        return self._count(text)

    def _count(self, text: str) -> str:
        self._num_written += len(text)
        if self._num_written > _MAX_WRITTEN:
            raise ValueError("it is too long once its terminals are written out")
        return text

    def _rule(self, node: Expression) -> str:
        match node:
            case str() if _is_rule(node):
                return f"r{self._numbers[node]}"
            case Series() | Alternatives():
                return _group(node, [self._rule(part) for part in node.parts])
            case Repetition():
                return f"({self._rule(node.body)}){_counts(node)}"
        return f"{self._split(node)} gap"

    def _split(self, node: Expression) -> str:
        """A lexeme, as one or as several."""
        pattern = self._count(self._pattern(node, True))
        if not self._ends(node).is_open:
            return _lexeme(pattern)
        match node:
            case str() | Lexeme():
                return self._split(self._body(node))
            case Repetition(body=Letter() as letter, least=0 | 1, most=None):  # runs of text keep the masks quick
                plain, escapes = self._letter(letter)
                return f"({f'/{plain}+/ | ' if plain else ''}/{escapes}/){_counts(node)}"
            case Repetition():
                return f"({self._split(node.body)}){_counts(node)}"
            case Series():
                count = len(node.parts) - 1  # the parts before this stay one lexeme
                while count and self._ends(node.parts[count]).may_be_empty:
                    count -= 1
                count += not self._ends(node.parts[count]).is_open and count < len(node.parts) - 1
                head = _lexeme(self._pattern(Series(node.parts[:count]), True))
                return _group(node, [head, *map(self._split, node.parts[count:])])
        assert isinstance(node, Alternatives)
        return _group(node, [self._split(part) for part in node.parts])

    def _find_ends(self, node: Expression) -> _Ends:
        match node:
            case str() | Lexeme():
                return self._ends(self._body(node))
            case Letter():
                return _Ends(False, bool(self._letter(node)[1]), False)
            case Repetition():
                is_empty, starts, is_open = self._ends(node.body)
                return _Ends(is_empty or not node.least, starts, is_open or (starts and node.least != node.most))
            case Alternatives():
                is_empty, starts, is_open = map(any, zip(*map(self._ends, node.parts), strict=True))
                return _Ends(is_empty, starts, is_open or (is_empty and starts))
        is_empty, starts, is_open = True, False, False
        for own_empty, own_starts, own_open in map(self._ends, node.parts):
            starts |= is_empty and own_starts
            is_empty, is_open = is_empty and own_empty, own_open or (own_empty and is_open)
        return _Ends(is_empty, starts, is_open)

    def _letter(self, letter: Letter) -> tuple[str, str]:
        if self._spell.cache_info().currsize > _MAX_CLASSES:
            raise ValueError(f"it has more than {_MAX_CLASSES} different characters and classes")
        return self._spell(letter.members, letter.ignores_case)

    def _body(self, node: str | Lexeme) -> Expression:
        return self._definitions[node] if isinstance(node, str) else node.body


def _lexeme(pattern: str) -> str:
    return f"/{pattern}/" if pattern else '""'


def _spell(members: str, ignores_case: bool) -> tuple[str, str]:
    """Patterns for the members that JSON leaves alone, and for the escapes of the others. Either may be empty."""
    members = re.sub(r"\\[xuU]\{(\w{1,8})\}|\\.|[/\n]", _respell, members, flags=re.DOTALL)
    try:
        matches = regex.compile(f"[{members}]", regex.VERSION1).fullmatch
    except regex.error:
        raise ValueError(f"{members[:64]!r} is not a valid class of characters") from None
    escapes = [re.escape(json.dumps(char)[1:-1]).replace('"', r"\x22") for char in _ESCAPED if matches(char)]
    if not escapes:
        plain = members if members.isalnum() else f"[{members}]"
    else:
        plain = "" if re.fullmatch(r"\\(x\w\w|[^dDsSwW])", members) else f"[[{members}]&&{_UNESCAPED}]"
    return f"(?i:{plain})" if plain and ignores_case else plain, f"(?:{'|'.join(escapes)})" if escapes else ""


def _respell(found: re.Match[str]) -> str:
    """In the syntax that Rust and Python share, and with nothing that would end a regex in Lark."""
    if found[1]:
        return f"\\U{found[1].zfill(8)}"
    return f"\\x{ord(found[0][-1]):02x}" if found[0][-1] in "/\n" else found[0]


def _names(node: Expression) -> Iterator[str]:
    match node:
        case str():
            yield node
        case Repetition():
            yield from _names(node.body)
        case Series() | Alternatives():
            for part in node.parts:
                yield from _names(part)


def _is_rule(node: Expression) -> bool:
    return isinstance(node, str) and not node.isupper()


def _group(node: Series | Alternatives, parts: list[str]) -> str:
    return f"({(' ' if isinstance(node, Series) else ' | ').join(parts or [_lexeme('')])})"


def _counts(node: Repetition) -> str:
    return f"{{{node.least},{'' if node.most is None else node.most}}}"
