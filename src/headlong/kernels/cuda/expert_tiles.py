"""Grouping a step's rows by expert, on the device.

A *pair* is a row and one of its choices, numbered row * top_k + choice. Each expert's pairs are listed and cut into
tiles, and a program finds its tile's expert from their counts. So the grids depend on shapes alone, and no expert is
read that no row chose.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value
from headlong.kernels.cuda.launching import chained, varying, wait_and_release
from headlong.kernels.data import Routes

_BLOCK = tl.constexpr(512)


class Listing(NamedTuple):
    members: Tensor  # [experts, rows] each one's pairs
    counts: Tensor  # [experts]
    top_k: int

    @property
    def num_pairs(self) -> int:
        return self.members.shape[1] * self.top_k

    def most_tiles(self, size: int) -> int:
        return self.num_pairs // size + min(len(self.counts), self.num_pairs)


def list_pairs(routes: Routes, num_experts: int) -> Listing:
    chosen, rows = routes.expert, len(routes.expert)
    listing = Listing(chosen.new_empty(num_experts, rows), chosen.new_empty(num_experts), chosen.shape[1])
    _list_pairs[(num_experts,)](chosen, listing.members, listing.counts, rows, chosen.numel(), **chained(chosen))
    return listing


@varying("rows", "num_pairs")
def _list_pairs(chosen: Value, members: Value, counts: Value, rows: Value, num_pairs: Value) -> None:
    expert, count = tl.program_id(0), 0
    wait_and_release()
    for start in range(0, num_pairs, _BLOCK):
        pair = start + tl.arange(0, _BLOCK)
        mine = (tl.load(chosen + pair, pair < num_pairs, -1) == expert).to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(mine) - 1, pair, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def find_tile(
    members: Value, counts: Value, rows: Value, tile: Value,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, PAIRS: tl.constexpr,
) -> Value:  # fmt: skip
    """A tile's expert, its pairs, and which of those exist. Past the last tile, the expert is at least EXPERTS."""
    every = tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(counts + every, every < EXPERTS, 0)
    tiles = tl.cdiv(sizes, PAIRS)
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    live = place < tl.sum(tl.where(every == expert, sizes, 0))
    return expert, tl.load(members + expert * rows + place, live, 0).to(tl.int64), live
