"""Reading a text that is still arriving.

A parser is a generator that yields when it needs more. It never sees where the text was cut, and it never goes back.
"""

import re
from collections.abc import Generator
from typing import Literal, NamedTuple, TypeAlias, TypeVar

_T = TypeVar("_T")
Wait: TypeAlias = Generator[None, None, _T]

_SPACE = re.compile(r"\s+")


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

    def release(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def drain(self) -> str:
        """Releases what is held, and all else that has arrived."""
        self._take(len(self._text))
        return self.release()

    def peek(self) -> Wait[str]:
        """The next character; empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str) -> Wait[bool]:
        while not self._ended and self._is_start_of(literal, self._at):
            yield
        if found := self._text.startswith(literal, self._at):
            self._take(self._at + len(literal))
        return found

    def accept_after_space(self, literal: str) -> Wait[bool]:
        yield from self.skip_space()
        return (yield from self.accept(literal))

    def skip_space(self) -> Wait[None]:
        yield from self.span(_SPACE)

    def some(self, run: re.Pattern[str]) -> Wait[str]:
        """As much as has arrived of a run of characters; empty once the run is over."""
        yield from self.peek()
        match = run.match(self._text, self._at)
        return self._take(match.end()) if match else ""

    def span(self, run: re.Pattern[str]) -> Wait[str]:
        """All of a run of characters."""
        parts = []
        while part := (yield from self.some(run)):
            parts.append(part)
        return "".join(parts)

    def before(self, marker: str) -> Wait[str]:
        """As much as is sure to precede `marker`; empty at the marker, and at the end."""
        while (end := self._text.find(marker, self._at)) < 0:
            size = len(self._text)
            if self._ended:
                return self._take(size)
            tail = range(max(self._at, size - len(marker)), size)
            if (end := next((at for at in tail if self._is_start_of(marker, at)), size)) > self._at:
                break
            yield
        return self._take(end)

    def _is_start_of(self, literal: str, at: int) -> bool:
        return len(self._text) - at < len(literal) and literal.startswith(self._text[at:])

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._held.append(text)
        return text
