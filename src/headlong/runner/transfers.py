"""Asynchronous copies between the host and the device. Each runs in stream order, and none blocks the host.

On a CPU they go through NumPy: PyTorch would wake its own threads, which then spin beside the kernels'.
"""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    staged = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=device.type == "cuda")
    staged.numpy()[...] = values
    return staged.to(device, non_blocking=True)


def upload(target: Tensor, values: NDArray[Any]) -> None:
    if target.is_cpu:
        target.numpy()[...] = values
    else:
        target.copy_(to_device(values, target.device))


def download(source: Tensor) -> Callable[[], NDArray[Any]]:
    """Starts the copy. Calling the result waits for it."""
    if source.is_cpu:
        values = source.numpy().copy()
        return lambda: values
    staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
    staged.copy_(source, non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return staged.numpy()

    return wait
