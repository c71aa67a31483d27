"""Whether there is room for one more sequence, under each capacity policy."""

from collections.abc import Iterable
from typing import NamedTuple

from headlong.engine.cache import Cache, Hit
from headlong.engine.sequence import Sequence
from headlong.types.options import SchedulerPolicy


class Room(NamedTuple):
    slots: int
    pages: int

    def without(self, taken: "Room") -> "Room":
        return Room(self.slots - taken.slots, self.pages - taken.pages)

    def holds(self, needed: "Room") -> bool:
        return needed.slots <= self.slots and needed.pages <= self.pages


class Capacity:
    def __init__(self, cache: Cache, policy: SchedulerPolicy) -> None:
        self._cache = cache
        self._to_the_end = policy != "max_utilization"

    def reserved(self, running: Iterable[Sequence]) -> Room:
        """What is kept free for these sequences to grow and to fork."""
        slots = pages = 0
        for sequence in running:
            slots += sequence.spares
            for table in sequence.tables:
                end = len(table.pages)
                pages += self._growth(sequence, table.window, end, end - table.first - table.num_borrowed)
            if sequence.spares:
                pages += sequence.spares * self.to_fork(sequence).pages
        return Room(slots, pages)

    def to_start(self, sequence: Sequence, hit: Hit, *, alone: bool) -> Room:
        """Only beams wait for room to fork, and not if they are `alone`, when waiting would free no more."""
        cache, length = self._cache, len(sequence.tokens)
        pages = cost = cache.cost(sequence, hit)
        for window, found in zip(cache.limits.windows, hit.pages, strict=True):
            end = cache.end_page(window, hit.num_tokens, length)
            borrowed = sum(cache.pool.counts[page] > 0 for page in found) if window else 0
            first = cache.first_page(window, hit.num_tokens)
            growth = self._growth(sequence, window, end, end - first - borrowed)
            # A copied page's source is let go after one step, so it can count towards the growth.
            copies = first + len(found) > hit.num_tokens // cache.page_size
            pages += growth - bool(growth and copies and cache.pool.counts[found[-1]] == 0)
        if sequence.given and not alone:
            extra = cache.pages_for(length + sequence.num_given) - cache.pages_for(length)
            pages = max(pages, cost + extra * len(hit.pages))
        spares = sequence.spares if sequence.group.lockstep and not alone else 0
        return Room(1 + spares, pages + spares * self.to_fork(sequence).pages)

    def to_fork(self, sequence: Sequence) -> Room:
        end = (len(sequence.tokens) - 1) // self._cache.page_size
        return Room(1, sum(self._growth(sequence, window, end, 0) for window in self._cache.limits.windows))

    def _growth(self, sequence: Sequence, window: int, end: int, num_owned: int) -> int:
        """Pages kept free for a table of length `end`: all that it may need, or just its next one.

        As a window slides, it frees a page for each that it takes, unless another sequence holds that page too.
        """
        remaining = self._cache.pages_for(sequence.max_length - 1) - end
        if window:
            remaining = min(remaining, self._cache.limits.pages_in_window(window) - num_owned)
        return max(0, remaining if self._to_the_end else min(remaining, 1))
