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
        self._max_forks = cache.limits.max_num_seqs if self._to_the_end else (cache.limits.max_num_seqs - 1) // 2

    def least_slots(self, sequence: Sequence) -> int:
        """The fewest slots with which its request runs well. Samples can run in turn, but beams run in lockstep."""
        return 1 + min(sequence.request.width - 1, self._max_forks) if sequence.group.lockstep else 1

    def reserved(self, running: Iterable[Sequence]) -> Room:
        """What is kept free for these sequences to grow and to fork."""
        slots = pages = 0
        for sequence in running:
            for manager in self._cache.managers:
                pages += manager.reserve(sequence, self._to_the_end)
            if sequence.num_forks and not any(sibling.queued for sibling in sequence.group.sequences):
                num_forks = min(sequence.num_forks, self._max_forks)
                slots, pages = slots + num_forks, pages + num_forks * self.to_fork(sequence).pages
        return Room(slots, pages)

    def to_start(self, sequence: Sequence, hit: Hit, *, alone: bool, is_first: bool) -> Room:
        """The room needed to admit a sequence. Beams also need room to fork, unless `alone`: nothing else is running.

        `is_first` says that its tenant holds no slot.
        """
        cache, length = self._cache, len(sequence.tokens)
        pages = cost = cache.cost(sequence, hit)
        for manager, found in zip(cache.managers, hit.found, strict=True):
            pages += manager.reserve_at_start(sequence, found, hit.num_tokens, self._to_the_end)
        if sequence.caller_draft and not alone:
            without, with_draft = (
                sum(manager.end_page(sequence, hit.num_tokens, end) for manager in cache.managers)
                for end in (length, length + sequence.num_caller_nodes)
            )
            pages = max(pages, cost + with_draft - without)
        num_forks = sequence.num_forks if sequence.group.lockstep and not alone else 0
        num_forks = min(num_forks, self._max_forks) if is_first else num_forks
        return Room(1 + num_forks, pages + num_forks * self.to_fork(sequence).pages)

    def to_fork(self, sequence: Sequence) -> Room:
        return Room(1, sum(manager.reserve_for_fork(sequence, self._to_the_end) for manager in self._cache.managers))
