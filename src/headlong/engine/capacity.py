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
            pages += self._growth(sequence, len(sequence.pages))
            if sequence.spares:
                pages += sequence.spares * self.to_fork(sequence).pages
        return Room(slots, pages)

    def to_start(self, sequence: Sequence, hit: Hit, *, alone: bool) -> Room:
        """Only beams wait for room to fork, and not if they are `alone`, when waiting would free no more."""
        cache = self._cache
        growth = self._growth(sequence, cache.pages_for(len(sequence.tokens)))
        pages = hit.num_new_pages + growth
        # A copied page's source is let go after one step, so it can count towards the growth.
        if growth and hit.num_tokens % cache.page_size and cache.pool.counts[hit.pages[-1]] == 0:
            pages -= 1
        if sequence.given and not alone:
            extra = cache.pages_for(len(sequence.tokens) + sequence.num_given) - cache.pages_for(len(sequence.tokens))
            pages = max(pages, hit.num_new_pages + extra)
        spares = sequence.spares if sequence.group.lockstep and not alone else 0
        return Room(1 + spares, pages + spares * self.to_fork(sequence).pages)

    def to_fork(self, sequence: Sequence) -> Room:
        return Room(1, self._growth(sequence, (len(sequence.tokens) - 1) // self._cache.page_size))

    def _growth(self, sequence: Sequence, num_pages: int) -> int:
        """Pages kept free for a sequence that holds `num_pages`: all that it may need, or just its next one."""
        remaining = max(0, self._cache.pages_for(sequence.max_length - 1) - num_pages)
        return remaining if self._to_the_end else min(remaining, 1)
