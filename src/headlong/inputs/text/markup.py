"""Tells an answer's content from its reasoning and tool calls, in which stop strings do not count."""

from collections.abc import Iterator, Sequence

from headlong.types.requests import Markup

# Space that opens an output may precede a marker. Any more is content, so that a stop string can end a run of it.
_MAX_LEADING_SPACE = 8


class MarkupTracker:
    """Unlike the answer's parser, it can be copied for a beam: every attribute is immutable."""

    def __init__(self, markup: Sequence[Markup]) -> None:
        self._markup = tuple(markup)  # what may still open
        self._inside: Markup | None = None
        self._pending = ""  # may be the start of a marker
        self._at_start = True  # no content has come yet
        self._after_closer = False  # only space has come since
        if opened := next((each for each in markup if each.opened), None):
            self._enter(opened)

    @property
    def is_inside(self) -> bool:
        return self._inside is not None

    def push(self, text: str) -> list[tuple[str, bool]]:
        """Splits the text into (text, is_content) runs. An end that may start a marker is held back."""
        self._pending += text
        return [stretch for stretch in self._read() if stretch[0]]

    def flush(self) -> tuple[str, bool]:
        return self._take(len(self._pending)), self._inside is None

    def _read(self) -> Iterator[tuple[str, bool]]:
        while self._pending:
            if self._inside:
                closer = self._inside.closer
                if not closer or (at := self._pending.find(closer)) < 0:
                    yield self._take(len(self._pending) - _overlap(self._pending, closer)), False
                    return
                yield self._take(at + len(closer)), False
                self._inside, self._after_closer = None, True
                continue
            words = self._pending.lstrip()
            space = len(self._pending) - len(words)
            if self._after_closer:
                yield self._take(space), False
                self._after_closer = not words
                continue
            if self._at_start and space <= _MAX_LEADING_SPACE:
                if found := next((each for each in self._markup if words.startswith(each.opener)), None):
                    yield self._take(space + len(found.opener)), False
                    self._enter(found)
                    continue
                if any(each.opener.startswith(words) for each in self._markup):
                    return
            if self._at_start:
                self._at_start, self._markup = False, tuple(each for each in self._markup if not each.leading)
            places = [(at, each) for each in self._markup if (at := self._pending.find(each.opener)) >= 0]
            if not places:
                held = max((_overlap(self._pending, each.opener) for each in self._markup), default=0)
                yield self._take(len(self._pending) - held), True
                return
            at, found = min(places, key=lambda place: place[0])
            yield self._take(at), True
            yield self._take(len(found.opener)), False
            self._enter(found)

    def _enter(self, markup: Markup) -> None:
        """Leading markup comes at most once, and in the order in which it is listed."""
        index = self._markup.index(markup)
        self._inside = markup
        self._markup = tuple(each for at, each in enumerate(self._markup) if at > index or not each.leading)

    def _take(self, count: int) -> str:
        text, self._pending = self._pending[:count], self._pending[count:]
        return text


def _overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` with which `marker` begins."""
    return next((size for size in range(min(len(text), len(marker)), 0, -1) if marker.startswith(text[-size:])), 0)
