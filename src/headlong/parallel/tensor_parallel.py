"""The shards that run each layer together. Each holds a part of every large weight, and all hold the activations."""

from typing import NamedTuple

from torch import Tensor

_GRAIN = 32  # widths are cut between the blocks that share a quantization scale, where they can be


class Cut(NamedTuple):
    """A width, and one shard's part of it."""

    size: int
    own: range


class TensorParallelGroup:
    """A team of one. All members make the same calls in the same order, and only `broadcast` runs outside a replay."""

    index = 0
    count = 1
    alone = True  # it exchanges nothing
    replayable = True

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of the members' parts, for each of them. It may overwrite `x`."""
        return x

    def gather(self, x: Tensor, out: Tensor) -> None:
        """Fills the first member's `out` with the members' parts, side by side as far as it reaches."""
        raise NotImplementedError

    def broadcast(self, x: Tensor) -> None:
        """Overwrites a list of int32 with the first member's."""

    def cut_heads(self, heads: int, dim: int = 1) -> Cut:
        """Where heads are fewer than members, several members hold the same one."""
        first = self.index * heads // self.count
        return Cut(heads * dim, range(first * dim, (first + self.own_heads(heads)) * dim))

    def own_heads(self, heads: int) -> int:
        return max(1, heads // self.count)

    def cut_width(self, width: int) -> Cut:
        grain = _GRAIN if width >= 4 * _GRAIN * self.count else 1
        start, stop = (-(-width // grain) * index // self.count * grain for index in (self.index, self.index + 1))
        return Cut(width, range(start, min(stop, width)))
