"""Reading a text that is still arriving.

A parser is a generator that yields when it needs more. It never sees where the text was cut, and it never goes back.
It looks only a bounded way ahead, so its work is linear in the text.
"""

import functools
from collections.abc import Generator, Iterable
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import regex

from headlong.inputs.text.answers.description import (
    ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    SLOT,
    leading_space,
    split_atoms,
    trigger,
)

_T = TypeVar("_T")
Wait: TypeAlias = Generator[None, None, _T]
Pattern: TypeAlias = regex.Pattern[str]
Match: TypeAlias = regex.Match[str]

MAX_NAME = 128
NAME_CHARACTER = r"[\w.:/-]"
GAP = r"\s{0,64}+"

_HORIZON = 1024  # characters
_NOT_IN_KEY = r"""\n<>"'=(){},"""
_SLOT_PATTERNS = {
    NAME: rf"(?P<name>{NAME_CHARACTER}{{1,{MAX_NAME}}})",
    KEY: rf"(?P<key>[^\s/{_NOT_IN_KEY}][^{_NOT_IN_KEY}]{{0,255}}?)",
    ID: rf"{NAME_CHARACTER}{{0,{MAX_NAME}}}",
    INDEX: r"[\w-]{1,64}",
}
_SPACE = regex.compile(r"\s+")


class Piece(NamedTuple):
    """What a parser finds. A name opens a tool call, to which the arguments that follow belong."""

    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str


class Scanner:
    """All that is consumed is held until `release`, so a parser that guessed wrong can still pass it on."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._held.append(text)
        return text

    def release(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def drain(self) -> str:
        """Releases what is held, and all else that has arrived."""
        self.take(len(self._text))
        return self.release()

    def peek(self) -> Wait[str]:
        """The next character; empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def look(self, pattern: Pattern, *, skip: int = 0, or_cut: bool = False) -> Wait[Match | None]:
        """Matches `skip` characters ahead, and consumes nothing. With `or_cut`, the end may cut the match short.

        The first whole match counts, so a pattern must not end in anything that more text could extend.
        """
        while True:
            start = self._at + skip
            found = pattern.match(self._text, start, start + _HORIZON, partial=True)
            if not (found and found.partial):
                return found
            if len(self._text) >= start + _HORIZON:
                return None
            if self._ended:
                return found if or_cut else None
            yield

    def match(self, pattern: Pattern) -> Wait[Match | None]:
        if found := (yield from self.look(pattern)):
            self.take(len(found[0]))
        return found

    def accept(self, literal: str) -> Wait[bool]:
        while not self._ended and len(self._text) - self._at < len(literal):
            if not literal.startswith(self._text[self._at :]):
                break
            yield
        if found := self._text.startswith(literal, self._at):
            self.take(len(literal))
        return found

    def accept_after_space(self, literal: str) -> Wait[bool]:
        yield from self.skip_space()
        return (yield from self.accept(literal))

    def skip_space(self) -> Wait[None]:
        while (yield from self.some(_SPACE)):
            pass

    def some(self, run: Pattern) -> Wait[str]:
        """As much as has arrived of a run of characters; empty once the run is over."""
        yield from self.peek()
        found = run.match(self._text, self._at)
        return self.take(len(found[0])) if found else ""


def spell_loosely(text: str) -> str:
    """A regex for a text of a description, without the white space at its ends. Models vary that within it."""
    exact = trigger(text)
    atoms = [atom for part in SLOT.split(text.strip().removeprefix(exact)) for atom in split_atoms(part)]
    parts, before = [regex.escape(exact)], exact
    for atom in atoms:
        if before and may_part(before, atom) and parts[-1] != GAP:
            parts.append(GAP)
        if not atom.isspace():
            parts.append(_SLOT_PATTERNS.get(atom) or regex.escape(atom))
        before = atom
    return "".join(parts)


def may_part(before: str, after: str) -> bool:
    """Whether white space may stand between two atoms."""
    if before == '"' and after in _SLOT_PATTERNS:
        return False
    return any(atom.isspace() or atom in "[]{}(),:" or MARKER.fullmatch(atom) for atom in (before, after))


@functools.lru_cache(maxsize=512)
def loosely(text: str) -> Pattern:
    """Matches a text of a description, after any white space."""
    return regex.compile(GAP + spell_loosely(text) if text.strip() else "")


@functools.lru_cache(maxsize=128)
def closing(text: str) -> Pattern:
    """Matches what closes a thought or a value. Of the white space before it, only the template's own is taken in."""
    return regex.compile(f"(?:{regex.escape(leading_space(text))})?{spell_loosely(text)}")


def run_before(texts: Iterable[str]) -> Pattern:
    """Matches a run of characters with which none of the texts begins."""
    return _run_without("".join(sorted({text[0] for text in texts if text})))


@functools.lru_cache(maxsize=128)
def _run_without(characters: str) -> Pattern:
    return regex.compile(f"[^{regex.escape(characters)}]+" if characters else "(?s).+")
