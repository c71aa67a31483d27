"""Many small tensors in one block of device memory, so that one transfer can update or fetch them all."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.execution.transfers import download, to_device

_LINE = 16  # words; each tensor starts on a cache line


def ints(*shape: int) -> Tensor:
    """A placeholder for `Arena` to fill."""
    return torch.empty(shape, dtype=torch.int32, device="meta")


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


class Snapshot:
    """An arena's contents at one moment."""

    def __init__(self, words: NDArray[np.int32]) -> None:
        self._words = words

    def __getitem__(self, tensor: Tensor) -> NDArray[Any]:
        """The values of one of the arena's tensors."""
        start = int(tensor.storage_offset())
        words = self._words[start : start + tensor.numel()].reshape(tensor.shape)
        return words.view(np.float32) if tensor.is_floating_point() else words


class Arena:
    """Zeroed 32-bit words. The tensors' addresses never change, so graphs and recordings may hold them."""

    def __init__(self, device: torch.device, *groups: tuple[Any, ...]) -> None:
        """`groups` are named tuples of placeholders, and of numbers; `self.groups` are the same with real tensors."""
        sizes = [-(-like.numel() // _LINE) * _LINE for group in groups for like in group if isinstance(like, Tensor)]
        self._host: NDArray[np.int32] | None = None
        if device.type == "cpu":
            self._host = np.zeros(sum(sizes), np.int32)  # costs memory only where it is written
            self._words = torch.from_numpy(self._host)
        else:
            self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        blocks = iter(self._words.split(sizes))

        def place(like: Any) -> Any:
            return next(blocks)[: like.numel()].view(like.dtype).view(like.shape) if isinstance(like, Tensor) else like

        self.groups: list[Any] = [type(group)(*map(place, group)) for group in groups]
        self._addresses, self._values = array("i"), array("i")

    def write(self, tensor: Tensor, values: Sequence[float], row: int = 0, column: int = 0) -> None:
        """Queues `values` for one of the tensors, from [row, column] on. No word may be queued twice in a flush."""
        start = int(tensor.storage_offset()) + row * tensor.stride(0) + column
        self._addresses.extend(range(start, start + len(values)))
        self._values.frombytes(array("f" if tensor.is_floating_point() else "i", values).tobytes())

    def flush(self) -> None:
        """Applies the queued writes behind all that the device was given before, without waiting for it."""
        if not self._values:
            return
        changes = np.frombuffer(self._addresses + self._values, np.int32).reshape(2, -1)
        self._addresses, self._values = array("i"), array("i")
        if self._host is not None:
            self._host[changes[0]] = changes[1]
        else:
            addresses, values = to_device(changes, self._words.device)
            self._words.index_put_((addresses,), values)

    def fetch(self) -> Callable[[], Snapshot]:
        """Starts a copy to the host, behind all that the device was given before. Calling the result waits for it."""
        words = download(self._words)
        return lambda: Snapshot(words())
