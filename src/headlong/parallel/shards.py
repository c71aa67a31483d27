"""NUMA shards: teams of threads within one process, which read each other's parts where they lie."""

import torch
from torch import Tensor

from headlong.kernels.cpu import CpuKernels, Meeting
from headlong.parallel.tensor_parallel import Team


class Shards(Team):
    alone = False

    def __init__(self, meeting: Meeting, index: int, count: int, kernels: CpuKernels) -> None:
        self.index, self.count, self.kernels = index, count, kernels
        self._meeting = meeting

    def add_up(self, x: Tensor) -> Tensor:
        return self.kernels.meet(self._meeting, self.index, "sum", x, self.kernels.scratch(*x.shape))

    def spread(self, x: Tensor) -> Tensor:
        """Overwrites `x` with the first member's."""
        return self.kernels.meet(self._meeting, self.index, "first", x, x)

    def join(self, x: Tensor, out: Tensor) -> None:
        self.kernels.meet(self._meeting, self.index, "join", x, out)

    def share(self, x: Tensor) -> None:
        self.spread(x.view(torch.float32)[None])


class Nested(Team):
    """Shards within each of several ranks. Only the first in each rank speaks to the other ranks."""

    alone = False

    def __init__(self, shards: Shards, ranks: Team) -> None:
        self.index, self.count = ranks.index * shards.count + shards.index, ranks.count * shards.count
        self._shards, self._ranks = shards, ranks

    def add_up(self, x: Tensor) -> Tensor:
        x = self._shards.add_up(x)
        return self._shards.spread(self._ranks.add_up(x) if self._shards.index == 0 else x)

    def join(self, x: Tensor, out: Tensor) -> None:
        own = self._shards.kernels.scratch(len(x), self._shards.count * x.shape[1])
        self._shards.join(x, own)
        if self._shards.index == 0:
            self._ranks.join(own, out)

    def share(self, x: Tensor) -> None:
        if self._shards.index == 0:
            self._ranks.share(x)
        self._shards.share(x)
