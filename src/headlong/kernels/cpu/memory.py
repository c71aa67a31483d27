"""Memory straight from the system, which costs nothing until it is written."""

import contextlib
import math
import mmap
import sys
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CHUNK = 256 << 20
# Without it Linux refuses a mapping larger than its memory, however little is used. Python names it from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def reserve(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed bytes. Huge pages read faster, but a first write then brings in 2 MB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with contextlib.suppress(AttributeError, OSError):  # only advice, and only Linux takes it
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def as_tensor(block: NDArray[np.uint8], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(block).view(dtype).view(shape)


def lazy_tensor(shape: tuple[int, ...], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    return as_tensor(reserve(math.prod(shape) * dtype.itemsize, huge_pages=huge_pages), shape, dtype)


class WeightMemory:
    """Lays weights end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = reserve(max(size, _CHUNK), huge_pages=True)
        block, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        return as_tensor(block, shape, dtype)


class Buffers:
    """Activations for recordings. A buffer is handed out again once Python drops its tensor, and is never freed.

    Replay keeps the recorded order, so that reuse is as safe then as it was while recording. Every layer ends up in
    the same few buffers, which stay in the processor's caches.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        size = rows * width * 4
        free = self._free[size]
        block = free.pop() if free else reserve(size, huge_pages=False)
        lease = block[:]  # lives exactly as long as the tensor's storage
        weakref.finalize(lease, free.append, block)
        return as_tensor(lease, (rows, width), torch.float32)
