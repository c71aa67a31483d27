"""The waiting queue, ordered by priority and by fair share among tenants."""

import bisect
from collections import Counter
from typing import TypeAlias

from headlong.engine.sequence import Sequence

_QueueKey: TypeAlias = tuple[int | str, bool]  # a tenant, and whether its sequences have adapters
_SortKey: TypeAlias = tuple[float, int, int, int]  # highest goes first


class Waiting:
    """Higher priority goes first, then the tenant that holds the fewest slots, and then the earlier arrival.

    Each tenant has its own queues ("lines"), and only their heads are ranked against each other. Sequences with
    adapters have separate lines, so that skipping them costs nothing. Every list here is stored in reverse, so that its
    first entry is cheap to remove.
    """

    def __init__(self) -> None:
        self.num_held: Counter[int | str] = Counter()  # slots, by the tenants that hold any
        self._lines: dict[_QueueKey, list[Sequence]] = {}
        self._heads: tuple[list[Sequence], list[Sequence]] = [], []  # without adapters, and with
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def first(self, *, with_adapters: bool = True) -> Sequence | None:
        plain, adapted = self._heads
        return max(plain[-1:] + (adapted[-1:] if with_adapters else []), key=self._sort_key, default=None)

    def add(self, sequence: Sequence) -> None:
        sequence.queued = True
        self._hide(name := _line_of(sequence))
        bisect.insort(self._lines.setdefault(name, []), sequence, key=_reversed_rank)
        self._show(name)
        self._size += 1

    def remove(self, sequence: Sequence) -> None:
        sequence.queued = False
        self._hide(name := _line_of(sequence))
        line = self._lines[name]
        del line[bisect.bisect_left(line, _reversed_rank(sequence), key=_reversed_rank)]
        if not line:
            del self._lines[name]
        self._show(name)
        self._size -= 1

    def count_held(self, tenant: int | str, change: int) -> None:
        names = (tenant, False), (tenant, True)
        for name in names:
            self._hide(name)
        self.num_held[tenant] += change
        if not self.num_held[tenant]:
            del self.num_held[tenant]
        for name in names:
            self._show(name)

    def _hide(self, name: _QueueKey) -> None:
        """Takes a line's head out of the ranking, before anything that it is ranked by changes."""
        if line := self._lines.get(name):
            heads = self._heads[name[1]]
            del heads[bisect.bisect_left(heads, self._sort_key(line[-1]), key=self._sort_key)]

    def _show(self, name: _QueueKey) -> None:
        if line := self._lines.get(name):
            bisect.insort(self._heads[name[1]], line[-1], key=self._sort_key)

    def _sort_key(self, sequence: Sequence) -> _SortKey:
        priority, request, index = sequence.rank
        return -priority, -self.num_held.get(sequence.tenant, 0), -request, -index


def _line_of(sequence: Sequence) -> _QueueKey:
    return sequence.tenant, sequence.request.adapter is not None


def _reversed_rank(sequence: Sequence) -> tuple[float, int, int]:
    priority, request, index = sequence.rank
    return -priority, -request, -index
