"""Tokenizes a long text a segment at a time, with the result of tokenizing it whole.

`tokenizers` needs over 100 bytes of memory for each character, and cannot stop early. So segments are short, and they
overlap. Each has the wrong context at its ends; where two give the same tokens in the middle of their overlap, neither
end reaches that far, and they are joined there. Where they do not, the first is made longer.
"""

import bisect
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers

SEGMENT = 2**14  # characters
_MARGIN = 256  # characters at a segment's end whose tokens are not trusted
# After a word or a number, tokens no longer depend on where the tokenizer started. Inside a long one they may.
# A combining mark or an apostrophe may go on with a word, so only plain punctuation counts.
_WORD_END = re.compile(r"\S |[^\W_][\s!-&(-/:-@\u3001\u3002\uff0c]|[A-Za-z]\d")


class TokenSegment(NamedTuple):
    """Tokens, each with the range of characters that it covers in the whole text."""

    ids: list[int]
    starts: list[int]
    stops: list[int]

    @classmethod
    def unplaced(cls, ids: list[int]) -> "TokenSegment":
        return cls(ids, [0] * len(ids), [0] * len(ids))

    def cut(self, first: int, last: int | None = None) -> "TokenSegment":
        return TokenSegment(self.ids[first:last], self.starts[first:last], self.stops[first:last])

    def touching(self, start: int, stop: int) -> tuple[int, int]:
        return bisect.bisect_right(self.stops, start), bisect.bisect_left(self.starts, stop)


class TooManyTokensError(Exception):
    """The text is over the limit, and was not read to its end."""


class Segmenter:
    """Adds no special tokens."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder().values()
        self._margin = max([_MARGIN, *(len(token.content) for token in added)])
        self._size = max(SEGMENT, 16 * self._margin)
        self._left_stripping = tuple(token.content for token in added if token.lstrip)
        # BPE merges neighbours. Unigram chooses for a whole word at once, so it cannot be joined inside one.
        self._joins_in_words = isinstance(backend.model, tokenizers.models.BPE)

    def read(self, text: str, *, start: int = 0, limit: int | None = None) -> Iterator[TokenSegment]:
        """Raises TooManyTokensError once it is sure that there are more than `limit`."""
        count, lead, stop, run_end = 0, "", start + self._size, 0
        current, first = self._encode(text, start, stop, lead), 0  # those before `first` have been yielded
        while stop < len(text):
            if limit is not None and count + self._count_sure(text, current, start, stop) - first > limit:
                raise TooManyTokensError
            if run_end <= (low := stop - 3 * self._margin) and text[low].isspace():
                run_end = self._find_plain_end(text, low)
            if joint := self._join(text, current, stop, in_plain_run=run_end >= stop):
                last, start, lead, following, next_first = joint
                yield current.cut(first, last)
                count += last - first
                current, first, stop = following, next_first, start + self._size
            else:
                stop += stop - start
                current = self._encode(text, start, stop, lead)
        yield current.cut(first)

    def read_last(self, text: str, count: int) -> list[int]:
        """The last `count` ids."""
        size = max(4 * count, self._size // 2)
        while True:
            start = max(len(text) - size, 0)
            size *= 2
            sure = 0
            if start:
                if not (end := _WORD_END.search(text, start + self._margin, start + 16 * self._margin)):
                    continue
                sure = end.end() + self._margin
            ids = deque[int](maxlen=count)
            for segment in self.read(text, start=start):
                ids.extend(segment.ids[bisect.bisect_left(segment.starts, sure) :])
            if len(ids) == count or not start:
                return list(ids)

    def _join(
        self, text: str, current: TokenSegment, stop: int, *, in_plain_run: bool
    ) -> tuple[int, int, str, TokenSegment, int] | None:
        """Where to leave `current`; the next segment's start, lead and tokens; and where to enter those."""
        low, high = stop - 3 * self._margin, stop - self._margin
        first, last = current.touching(low, high)
        if text[low:high].isspace():
            if first < last and not (in_plain_run and self._joins_in_words):
                return None
        elif first >= last or not (self._joins_in_words or len(text[low:high].split(maxsplit=2)) > 1):
            return None
        # Starting where a token does keeps the rhythm of a run, such as digits in threes.
        start = low - self._margin
        if (index := bisect.bisect_right(current.starts, start)) and start - current.starts[index - 1] < self._margin:
            start = current.starts[index - 1]
        for lead in ("", "\n"):  # the newline absorbs the space that some tokenizers put before a text
            following = self._encode(text, start, start + self._size, lead)
            entry, exit = following.touching(low, high)
            if following.cut(entry, exit) == current.cut(first, last):
                return first, start, lead, following, entry
        return None

    def _find_plain_end(self, text: str, start: int) -> int:
        """The end of a run of one blank character, or 0 if what follows it may change the tokens far back in it."""
        run = re.compile(f"{re.escape(text[start])}*").match(text, start)
        end = run.end() if run else start
        return 0 if text[end : end + 1].isspace() or text.startswith(self._left_stripping, end) else end

    def _count_sure(self, text: str, current: TokenSegment, start: int, stop: int) -> int:
        """At least this many of the segment's tokens are in the whole text's."""
        piece = text[start : stop - self._margin]
        if piece[-1].isspace() and any(text.find(token, start + len(piece)) >= 0 for token in self._left_stripping):
            piece = piece.rstrip()  # such a token may swallow all of the run
        return bisect.bisect_right(current.stops, start + len(piece)) - self._margin

    def _encode(self, text: str, start: int, stop: int, lead: str) -> TokenSegment:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch([lead + text[start:stop]], add_special_tokens=False)
        offsets, shift = encoding.offsets, start - len(lead)
        return TokenSegment(encoding.ids, [span[0] + shift for span in offsets], [span[1] + shift for span in offsets])
