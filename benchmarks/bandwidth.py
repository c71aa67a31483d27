"""How fast the host reads its memory."""

import time
from collections.abc import Callable
from statistics import median

import torch

from headlong.kernels.cpu import CpuKernels
from headlong.runner.machine import usable_cores


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def bandwidth_meter(gibibytes: int) -> Callable[[], float]:
    """Calling it gives GB/s: the better of PyTorch's sum and of our own float32 product."""
    kernels, x = CpuKernels(usable_cores()), torch.randn(2**10, 2**11).repeat(gibibytes * 2**7, 1)
    packed = kernels.pack(x)
    readers = x.sum, lambda: kernels.linear(x[:1], packed)
    return lambda: x.nbytes / 1e9 / min(median(seconds(reader) for _ in range(5)) for reader in readers)
