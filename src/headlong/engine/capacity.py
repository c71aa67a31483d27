"""Admission control: whether there are slots and KV cache pages for one more sequence, under each scheduler policy."""

from collections.abc import Iterable
from typing import NamedTuple

from headlong.engine.cache.manager import Hit, KVCacheManager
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
    def __init__(self, cache: KVCacheManager, policy: SchedulerPolicy) -> None:
        self._cache = cache
        self._to_the_end = policy != "max_utilization"
        # The most slots that one request may reserve, or wait for, for its forks. More would starve other requests.
        self._most_spares = cache.limits.max_num_seqs if self._to_the_end else (cache.limits.max_num_seqs - 1) // 2

    def least_slots(self, sequence: Sequence) -> int:
        """The fewest slots with which its request runs well. Samples can run in turn, but beams run in lockstep."""
        return 1 + min(sequence.request.width - 1, self._most_spares) if sequence.group.lockstep else 1

    def reserved(self, running: Iterable[Sequence]) -> Room:
        """What is kept free for these sequences to grow and to fork."""
        slots = pages = 0
        for sequence in running:
            for table in sequence.tables:
                pages += self._growth(sequence, table.window, table.first, len(table.pages), table.num_borrowed)
            if sequence.spares and not any(sibling.queued for sibling in sequence.group.sequences):
                spares = min(sequence.spares, self._most_spares)
                slots, pages = slots + spares, pages + spares * self.to_fork(sequence).pages
        return Room(slots, pages)

    def to_start(self, sequence: Sequence, hit: Hit, *, alone: bool, is_first: bool) -> Room:
        """The room needed to admit a sequence. Only beams wait for room to fork, unless `alone`: none would come.

        `is_first` says that its tenant holds no slot.
        """
        cache, length = self._cache, len(sequence.tokens)
        pages = cost = cache.cost(sequence, hit)
        for window, found in zip(cache.limits.windows, hit.pages, strict=True):
            end = cache.end_page(window, hit.num_tokens, length)
            borrowed = sum(map(cache.pool.is_held, found)) if window else 0
            first = cache.first_page(window, hit.num_tokens)
            growth = self._growth(sequence, window, first, end, borrowed)
            # A copied page's source is released after one step, so it can count towards the pages reserved.
            copies = first + len(found) > hit.num_tokens // cache.page_size
            pages += growth - bool(growth and copies and not cache.pool.is_held(found[-1]))
        if sequence.given and not alone:
            extra = cache.pages_for(length + sequence.num_given) - cache.pages_for(length)
            pages = max(pages, cost + extra * len(hit.pages))
        spares = sequence.spares if sequence.group.lockstep and not alone else 0
        spares = min(spares, self._most_spares) if is_first else spares
        return Room(1 + spares, pages + spares * self.to_fork(sequence).pages)

    def to_fork(self, sequence: Sequence) -> Room:
        cache, last = self._cache, len(sequence.tokens) - 1
        spans = [(window, cache.first_page(window, last), last // cache.page_size) for window in cache.limits.windows]
        return Room(1, sum(self._growth(sequence, window, first, end, end - first) for window, first, end in spans))

    def _growth(self, sequence: Sequence, window: int, first: int, end: int, num_borrowed: int) -> int:
        """The pages to reserve for a table that holds `first` to `end`: all that it may need, or just its next one.

        A sliding window frees a page for each that it takes, unless another sequence holds that page too. So a
        sequence that borrows a window's page reserves one more, for itself or for the lender.
        """
        remaining = max(0, self._cache.pages_for(sequence.max_length - 1) - end)
        if window:
            remaining = min(remaining, max(0, self._cache.limits.pages_in_window(window) - (end - first)))
        return remaining + (num_borrowed if window else 0) if self._to_the_end else min(remaining, 1)
