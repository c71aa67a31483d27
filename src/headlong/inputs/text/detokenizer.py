"""Incremental detokenization: streams an output's text, and cuts it at the first stop string."""

import codecs
import copy
from collections.abc import Container, Sequence
from typing import Self

from headlong.inputs.text.markup import MarkupTracker
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.requests import Markup


class Detokenizer:
    """The pieces join to what the output adds to the decoded prompt. At most three bytes are ever held back.

    No byte of the prompt is given out, even if the prompt ends inside a character.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool, kept: Container[int] = ()
    ) -> None:
        """The special tokens in `kept` are shown in any case."""
        self._kept = kept
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Sentencepiece drops the space that opens a text, but not one that follows the prompt.
        self._first = not any(map(self._is_shown, reversed(prompt)))

    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        if not self._is_shown(token_id):
            return ""
        piece = self._tokenizer.token_bytes(token_id, first=self._first)
        self._first = False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """Ends the output. An unfinished character comes out as U+FFFD."""
        return self._utf8.decode(b"", final=True)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._utf8 = copy.copy(self._utf8)
        return twin

    def _is_shown(self, token_id: int) -> bool:
        return token_id in self._kept or self._tokenizer.is_shown(
            token_id, skip_special_tokens=self._skip_special_tokens
        )


class TextStream:
    """Releases text once it cannot be the start of a stop string.

    `matched` is the stop string that completed first. Of those that end on the same character, it is the longest.
    One that completes within the first `min_tokens` tokens does not count, nor does one that touches `markup`.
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
        markup: Sequence[Markup] = (),
    ) -> None:
        self.matched: str | None = None
        self.content_start = 0
        """The index in the output of the first token after the latest markup."""
        markers = {marker for each in markup for marker in (each.opener, each.closer)}
        kept = {id for marker in markers for id in tokenizer.find_added(marker).values()}
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip_special_tokens, kept=kept)
        self._tracker = MarkupTracker(markup) if markup else None
        self._searches = [_Search(string) for string in sorted(stop, key=len, reverse=True) if string]
        self._include_stop = include_stop
        # What is held back is the start of a stop string. It may be long, so it is not copied until it is released.
        self._held_from, self._num_held = "", 0
        self._min_tokens, self._num_tokens = min_tokens, 0
        self._chars_owed = 0  # of the text within `min_tokens`, what has yet to be searched

    def push(self, token_id: int) -> str:
        """Returns the text that is now safe to release. After a match there is no more."""
        if self.matched is not None:
            return ""
        piece = self._detokenizer.push(token_id)
        self._num_tokens += 1
        if self._num_tokens <= self._min_tokens:
            self._chars_owed += len(piece)
        if self._tracker is None:
            return self._search(piece) if self._searches else piece
        released = "".join([self._pass(*stretch) for stretch in self._tracker.push(piece)])
        if self._tracker.is_inside:
            self.content_start = self._num_tokens
        return released if self._searches else piece

    def flush(self) -> str:
        """Returns what was held back, once the output has ended. What might have opened markup can match now."""
        released = self._pass(*self._tracker.flush()) if self._tracker and self._searches else ""
        return released if self.matched is not None else released + self._release() + self._detokenizer.flush()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._detokenizer, twin._searches = self._detokenizer.copy(), [copy.copy(search) for search in self._searches]
        twin._tracker = copy.copy(self._tracker)
        return twin

    def _pass(self, text: str, is_content: bool) -> str:
        if self.matched is not None:
            return ""
        if is_content:
            return self._search(text) if self._searches else text
        self.content_start = self._num_tokens
        self._chars_owed = max(self._chars_owed - len(text), 0)
        for search in self._searches:
            search.progress = 0
        return self._release() + text

    def _search(self, piece: str) -> str:
        owed, self._chars_owed = self._num_held + self._chars_owed, max(self._chars_owed - len(piece), 0)
        for end, char in enumerate(piece, start=self._num_held + 1):
            for search in self._searches:
                if search.advance(char) and end > owed:
                    self.matched = search.string
                    return self._unreleased(piece, end if self._include_stop else end - len(search.string))
        nearest = max(self._searches, key=lambda search: search.progress)
        safe = self._unreleased(piece, self._num_held + len(piece) - nearest.progress)
        self._held_from, self._num_held = nearest.string, nearest.progress
        return safe

    def _release(self) -> str:
        held, self._num_held = self._held_from[: self._num_held], 0
        return held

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
