"""LoRA on routed experts. A tile of one expert's pairs takes each of its adapters in turn, with the other pairs masked.

The result is a change for each pair, which the experts' own product adds before it activates or rounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value, ceil_div, padded
from headlong.kernels.cuda.expert_tiles import Listing, find_tile
from headlong.kernels.cuda.launching import varying
from headlong.kernels.data import PANEL, ExpertAdapters

_PANEL = tl.constexpr(PANEL)
_INPUTS = tl.constexpr(256)  # in one step of a product with A
_OUTPUTS = tl.constexpr(256)  # for one program of a product with B
_NO_SLOT = tl.constexpr(2**30)


class _StackShape(NamedTuple):
    experts: tl.constexpr
    block_experts: tl.constexpr
    top_k: tl.constexpr
    depth: tl.constexpr
    width: tl.constexpr
    max_rank: tl.constexpr
    table_stride: tl.constexpr


def changes_of_pairs(x: Tensor, listing: Listing, adapters: ExpertAdapters, stack: int, width: int) -> Tensor:
    """[pairs, width], with zeros where a row has no adapter. `x` is by row for stack 0, and by pair for stack 1."""
    (experts, rows), tiles = listing.members.shape, listing.most_tiles(PANEL)
    sizes = experts, padded(experts), listing.top_k, x.shape[1], width, adapters.max_rank, adapters.table.stride(0)
    shape, lists = _StackShape(*map(tl.constexpr, sizes)), (listing.members, listing.counts, adapters.slots)
    low, out = x.new_empty(listing.num_pairs, adapters.max_rank), x.new_empty(listing.num_pairs, width)
    shared = lists, rows, adapters.table, adapters.first_stack + stack, low
    _shrink_pairs[(tiles,)](*shared, x, x.stride(0), 1 if stack else listing.top_k, shape)
    _expand_pairs[(tiles, ceil_div(width, _OUTPUTS.value))](*shared, out, shape)
    return out


@varying("rows", "stack")
def _shrink_pairs(
    lists: Value, rows: Value, table: Value, stack: Value, low: Value, x: Value, stride: Value,
    PAIRS_PER_INPUT: tl.constexpr, shape: Value,
) -> None:  # fmt: skip
    expert, pair, _, slots = _find_pairs(lists, rows, shape)
    lane, inputs = tl.arange(0, _PANEL)[None, :], x + pair // PAIRS_PER_INPUT * stride
    for slot in range(tl.min(tl.where(slots >= 0, slots, _NO_SLOT)), tl.max(slots) + 1):
        mine = slots == slot
        weights, rank = _find_weights(table, slot, stack, mine, low, shape)
        a = weights + expert * shape.depth * rank
        for panel in range(0, rank, _PANEL):
            total = tl.zeros([_PANEL, _PANEL], tl.float32)
            for start in range(0, shape.depth, _INPUTS):
                k = start + tl.arange(0, _INPUTS)
                block = tl.load(inputs + k[None, :], mine & (k < shape.depth)[None, :], 0.0)
                own = tl.load(a + k[:, None] * rank + panel + lane, (k < shape.depth)[:, None], 0.0)
                total = tl.dot(block, own, total, input_precision="ieee")
            tl.store(low + pair * shape.max_rank + panel + lane, total, mine)


@varying("rows", "stack")
def _expand_pairs(lists: Value, rows: Value, table: Value, stack: Value, low: Value, out: Value, shape: Value) -> None:
    expert, pair, live, slots = _find_pairs(lists, rows, shape)
    whole: tl.constexpr = (shape.width + _PANEL - 1) // _PANEL * _PANEL
    lane, column = tl.arange(0, _PANEL), tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS)[None, :]
    total = tl.zeros([_PANEL, _OUTPUTS], tl.float32)
    for slot in range(tl.min(tl.where(slots >= 0, slots, _NO_SLOT)), tl.max(slots) + 1):
        mine = slots == slot
        weights, rank = _find_weights(table, slot, stack, mine, low, shape)
        b = weights + (expert * whole + shape.experts * shape.depth) * rank
        for panel in range(0, rank, _PANEL):
            inputs = tl.load(low + pair * shape.max_rank + panel + lane[None, :], mine, 0.0)
            own = tl.load(b + (panel + lane[:, None]) * whole + column, column < whole, 0.0)
            total = tl.dot(inputs, own, total, input_precision="ieee")
    tl.store(out + pair * shape.width + column, total, live & (column < shape.width))


@triton.jit
def _find_pairs(lists: Value, rows: Value, shape: Value) -> Value:
    """This program's expert; and as columns, its pairs, which of those exist, and their adapter slots or -1."""
    members, counts, slots = lists
    expert, pair, live = find_tile(members, counts, rows, tl.program_id(0), shape.experts, shape.block_experts, _PANEL)
    own = tl.load(slots + pair // shape.top_k, live, -1)
    return expert.to(tl.int64), pair[:, None], live[:, None], own[:, None]


@triton.jit
def _find_weights(table: Value, slot: Value, stack: Value, mine: Value, like: Value, shape: Value) -> Value:
    """Where an adapter's weights for a stack lie, and their rank. That is 0 if no pair is `mine`."""
    entry = table + slot * shape.table_stride + 3 * stack
    address = tl.load(entry).to(tl.uint32, bitcast=True).to(tl.int64) | tl.load(entry + 1).to(tl.int64) << 32
    # Telling Triton that both are multiples of 16 lets it vectorize the loads.
    rank = tl.load(entry + 2) * tl.max(mine.to(tl.int32)) // _PANEL * _PANEL
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16), rank
