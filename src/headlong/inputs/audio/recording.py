"""Audio that is decoded as it is transcribed, so that hours of it take no more memory than a window."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Self

from headlong.inputs.audio.channels import NO_SAMPLES, Samples, end_to_end, take

_STRIDE = 2**17  # samples that are checked between chances to be cancelled


class Reader:
    def __init__(self, blocks: Iterator[Samples]) -> None:
        self._blocks = blocks
        self._start = 0
        self._held = NO_SAMPLES  # from `_start` on

    def read(self, start: int, count: int) -> Samples:
        """Each read must start within the one before it, or at its end."""
        kept = self._held[start - self._start :]
        self._start, self._held = start, end_to_end([kept, *take(self._blocks, count - len(kept))])
        return self._held[:count]


class AudioRecording(Reader):
    def __init__(self, blocks: Iterator[Samples], length: int) -> None:
        super().__init__(blocks)
        self.length = length

    @classmethod
    async def open(cls, decode: Callable[[], Iterator[Samples]]) -> Self:
        """Decodes the whole file once and keeps nothing, so that a bad file is refused before the model runs."""
        blocks, length = decode(), 0
        while stride := await asyncio.to_thread(take, blocks, _STRIDE):
            length += sum(map(len, stride))
        return cls(decode(), length)
