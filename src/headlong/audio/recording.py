"""Audio that is decoded as it is heard, so that hours of it take no more memory than a window."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from headlong.audio.mel import Samples

_STRIDE = 2**19  # samples that are checked between chances to be cancelled


class Recording:
    def __init__(self, blocks: Iterator[Samples], length: int) -> None:
        self.length = length
        self._blocks = blocks
        self._start = 0
        self._held: Samples = np.empty(0, np.float32)  # from `_start` on

    @classmethod
    async def open(cls, decode: Callable[[], Iterator[Samples]]) -> Self:
        """Decodes it all once and keeps nothing, so that a bad file is refused before the model hears any of it."""
        blocks, length = decode(), 0
        while stride := await asyncio.to_thread(_take, blocks, _STRIDE):
            length += sum(map(len, stride))
        return cls(decode(), length)

    def read(self, start: int, count: int) -> Samples:
        """Each read must start within the one before it, or at its end."""
        kept = self._held[start - self._start :]
        self._start, self._held = start, np.concatenate([kept, *_take(self._blocks, count - len(kept))])
        return self._held[:count]


def _take(blocks: Iterator[Samples], count: int) -> list[Samples]:
    """Whole blocks, until they hold `count` samples or run out."""
    taken = []
    while count > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        count -= len(block)
    return taken
