"""Finds a thought among an output's tokens, for thinking budgets and for usage counts."""

import copy
from collections.abc import Sequence
from typing import Self

from headlong.inputs.text.detokenizer import Detokenizer
from headlong.inputs.text.markup import MarkupTracker
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.requests import Markup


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
