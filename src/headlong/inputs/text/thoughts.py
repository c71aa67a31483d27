"""Tells which of an output's tokens are its thought, and which its content."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Self, TypeVar

from headlong.inputs.text.detokenizer import Detokenizer
from headlong.inputs.text.markup import MarkupTracker
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.requests import Markup

_T = TypeVar("_T")


def find_thought(markup: Sequence[Markup]) -> Markup | None:
    return next((each for each in markup if each.ending), None)


class ThoughtTracker:
    """Its markers may be special tokens, or text that tokens split anywhere."""

    def __init__(self, tokenizer: Tokenizer, thought: Markup) -> None:
        self.is_open = thought.opened
        self.is_over = False
        self.num_tokens = 0
        """In the thought so far, with those that complete its markers."""
        self._comes_once = thought.leading
        self._detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False)
        self._markup = MarkupTracker([thought])

    def push(self, token_id: int) -> None:
        runs = self._markup.push(self._detokenizer.push(token_id))
        was_open, self.is_open = self.is_open, self._markup.is_inside
        self.num_tokens += was_open or self.is_open
        self.is_over |= self._comes_once and bool(runs) and not self.is_open

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._detokenizer, twin._markup = self._detokenizer.copy(), copy.copy(self._markup)
        return twin


class ContentFilter(Generic[_T]):
    """Passes the tokens of the content, each with a value. Those that may begin a marker are held back."""

    def __init__(self, tokenizer: Tokenizer, markup: Sequence[Markup]) -> None:
        self._special_ids = tokenizer.special_ids
        self._detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False)
        self._markup = MarkupTracker(markup)
        self._held: list[tuple[int, _T]] = []

    def select(self, steps: Iterable[tuple[int, _T]], *, last: bool) -> Iterator[tuple[int, _T]]:
        for step in steps:
            self._held += [] if step[0] in self._special_ids else [step]
            yield from self._settle(self._markup.push(self._detokenizer.push(step[0])))
        if last:
            yield from self._settle([self._markup.flush()])

    def _settle(self, runs: list[tuple[str, bool]]) -> Iterator[tuple[int, _T]]:
        if runs:
            held, self._held = self._held, []
            yield from held if any(is_content for _, is_content in runs) else ()
