"""The loaded adapters' changes to routed experts, in the parts that this shard runs.

They can be gigabytes, so no room is set aside for them. Each stack has memory of its own while its adapter has a slot,
and the kernels find it by an address in a table. So CUDA graphs and recordings serve adapters that are loaded later.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from headlong.kernels.data import ExpertAdapters, whole_panels
from headlong.layers.weights import ExpertsPart
from headlong.models.base import Model
from headlong.runner.transfers import upload
from headlong.types.adapters import StackChange
from headlong.types.limits import Limits


class ExpertAdapterPool:
    def __init__(self, model: Model, limits: Limits, slots: Tensor) -> None:
        """`slots` is to hold each row's adapter slot."""
        self._parts, self._kernels, self._home = model.experts, model.kernels, model.kernels.expert_kernels
        self._stacks: list[dict[int, Tensor]] = [{} for _ in range(limits.max_loras)]
        table = self._home.allocate(limits.max_loras, 3 * 2 * len(self._parts), torch.int32)
        self.tensors = ExpertAdapters(table, self._stacks, slots, 2 * whole_panels(limits.max_lora_rank))

    def load(self, slot: int, changes: Mapping[int, StackChange]) -> None:
        stacks, table = self._stacks[slot], self.tensors.table
        if not stacks and not changes:
            return
        if self._home is not self._kernels:  # the CPU reads offloaded experts' adapters when the GPU gets to them
            torch.cuda.current_stream().synchronize()
        stacks.clear()  # first, to free its memory
        entries = np.zeros((table.shape[1] // 3, 3), np.int32)
        for index, change in changes.items():
            if (part := self._parts[index // 2]).columns:
                stacks[index] = own = self._cut(change, part, index % 2)
                entries[index] = *np.array([own.data_ptr()], np.int64).view(np.int32), change.rank
        upload(table[slot], entries.ravel())

    def _cut(self, change: StackChange, part: ExpertsPart, stack: int) -> Tensor:
        """This shard's part, laid out as `ExpertAdapters` says. The all-reduce sums the second stack's changes."""
        target, own, rank = part.target, slice(part.columns.start, part.columns.stop), change.rank
        a, b = (torch.frombuffer(bytearray(x), dtype=self._kernels.dtype) for x in (change.a, change.b))
        a, b = a.view(target.count, -1, rank), b.view(target.count, rank, -1)
        a, b = (a[:, own], b) if stack else (a, b.unflatten(2, (-1, target.width))[..., own].flatten(2))
        size = a.numel() + target.count * rank * whole_panels(b.shape[2])
        packed = torch.zeros(size, dtype=self._home.dtype, device=self._home.device)
        packed[: a.numel()].view(a.shape).copy_(a)
        packed[a.numel() :].view(target.count, rank, -1)[..., : b.shape[2]].copy_(b)
        return packed
