"""Channels are kept apart until the spectrogram, because summing them can cancel a voice."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# [samples, channels], each channel at its share of the mix. So the mix is their sum, and a column of zeros is harmless.
Samples: TypeAlias = NDArray[np.float32]

_MAX_APART = 8  # this bounds a window's memory
NO_SAMPLES: Samples = np.empty((0, 1), np.float32)


def equal_shares(channels: NDArray[np.float32]) -> Samples:
    """Scales recorded [samples, channels] so that the channels sum to their mean."""
    return _fold(channels / np.float32(channels.shape[1]))


def end_to_end(blocks: Sequence[Samples]) -> Samples:
    joined = np.zeros((sum(map(len, blocks)), max((block.shape[1] for block in blocks), default=1)), np.float32)
    start = 0
    for block in blocks:
        joined[start : start + len(block), : block.shape[1]] = block
        start += len(block)
    return joined


def side_by_side(blocks: Sequence[Samples]) -> Samples:
    length = max(map(len, blocks))
    return _fold(np.hstack([np.pad(block, ((0, length - len(block)), (0, 0))) for block in blocks]))


def take(blocks: Iterator[Samples], count: int) -> list[Samples]:
    """Whole blocks, until they hold `count` samples or run out."""
    taken = []
    while count > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        count -= len(block)
    return taken


def _fold(samples: Samples) -> Samples:
    if samples.shape[1] <= _MAX_APART:
        return samples
    return np.stack([samples[:, first::_MAX_APART].sum(axis=1) for first in range(_MAX_APART)], axis=1)
