"""The sequences that wait for a slot."""

import bisect

from headlong.engine.sequence import Sequence


class Waiting:
    """Those with adapters stand in a line of their own, so that passing them costs nothing."""

    def __init__(self) -> None:
        self._plain: list[Sequence] = []  # both by rank, last first, so that the first is cheap to remove
        self._adapted: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._plain) + len(self._adapted)

    def first(self, *, with_adapters: bool = True) -> Sequence | None:
        heads = self._plain[-1:] + (self._adapted[-1:] if with_adapters else [])
        return max(heads, key=_reversed_rank, default=None)

    def add(self, sequence: Sequence) -> None:
        sequence.queued = True
        bisect.insort(self._line(sequence), sequence, key=_reversed_rank)

    def remove(self, sequence: Sequence) -> None:
        sequence.queued, line = False, self._line(sequence)
        del line[bisect.bisect_left(line, _reversed_rank(sequence), key=_reversed_rank)]

    def _line(self, sequence: Sequence) -> list[Sequence]:
        return self._adapted if sequence.job.adapter else self._plain


def _reversed_rank(sequence: Sequence) -> tuple[float, int, int]:
    priority, job, index = sequence.rank
    return -priority, -job, -index
