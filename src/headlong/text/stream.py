"""An output's text, cut at its first stop string."""

import copy
from collections.abc import Sequence
from typing import Self

from headlong.text.detokenizer import Detokenizer
from headlong.text.tokenizer import Tokenizer


class TextStream:
    """Releases text once it cannot be the start of a stop string.

    `matched` is the stop string that completed first. Of those that end on the same character, it is the longest.
    One that completes within the first `min_tokens` tokens does not count.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        stop: Sequence[str],
        include_stop: bool,
        skip_special_tokens: bool,
        min_tokens: int = 0,
    ) -> None:
        self.matched: str | None = None
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip_special_tokens)
        self._searches = [_Search(string) for string in sorted(stop, key=len, reverse=True) if string]
        self._include_stop = include_stop
        # What is held back is the start of a stop string. It may be long, so it is not copied until it is released.
        self._held_from, self._num_held = "", 0
        self._tokens_owed = min_tokens

    def push(self, token_id: int) -> str:
        """Returns the text that is now safe to release. After a match there is no more."""
        if self.matched is not None:
            return ""
        piece = self._detokenizer.push(token_id)
        if not self._searches:
            return piece

        self._tokens_owed -= 1
        for end, char in enumerate(piece, start=self._num_held + 1):
            for search in self._searches:
                if search.advance(char) and self._tokens_owed < 0:
                    self.matched = search.string
                    return self._unreleased(piece, end if self._include_stop else end - len(search.string))
        nearest = max(self._searches, key=lambda search: search.progress)
        safe = self._unreleased(piece, self._num_held + len(piece) - nearest.progress)
        self._held_from, self._num_held = nearest.string, nearest.progress
        return safe

    def flush(self) -> str:
        """Returns what was held back, for an output that ends without a match."""
        if self.matched is not None:
            return ""
        held, self._num_held = self._held_from[: self._num_held], 0
        return held + self._detokenizer.flush()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._detokenizer, twin._searches = self._detokenizer.copy(), [copy.copy(search) for search in self._searches]
        return twin

    def _unreleased(self, piece: str, count: int) -> str:
        """The first characters of the held text and the piece that follows it."""
        return self._held_from[: min(count, self._num_held)] + piece[: max(0, count - self._num_held)]


class _Search:
    """Knuth-Morris-Pratt. The table grows only as far as the text has matched, so a long string costs nothing extra."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.progress = 0  # the text so far ends with string[:progress]
        self._borders = [0, 0]  # [n]: the length of the longest proper prefix of string[:n] that also ends it

    def advance(self, char: str) -> bool:
        """Returns whether `char` completes the string."""
        self.progress = self._extend(self.progress, char)
        if self.progress == len(self._borders):
            self._borders.append(self._extend(self._borders[-1], char))
        if found := self.progress == len(self.string):
            self.progress = self._borders[-1]
        return found

    def _extend(self, length: int, char: str) -> int:
        while self.string[length] != char:
            if length == 0:
                return 0
            length = self._borders[length]
        return length + 1
