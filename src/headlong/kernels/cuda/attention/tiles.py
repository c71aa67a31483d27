"""Attention for entries of several rows: chunked prefill, and draft verification."""

import triton
import triton.language as tl

from headlong.kernels.cuda.attention.reading import bias_at, is_single_row, load_cells, load_queries, window_start
from headlong.kernels.cuda.attention.softmax import (
    accumulate,
    merge_parts,
    start_softmax,
    store_means,
    store_parts,
    unscale,
)
from headlong.kernels.cuda.common import Value
from headlong.kernels.cuda.launching import release, varying, wait

LEAST_SHARE = tl.constexpr(128)  # the fewest tokens that are worth a split of their own


@varying("num_rows")
def attend_tiles(
    queries: Value, cache: Value, rows: Value, entries: Value, scale: Value, out: Value,
    parts: Value, num_rows: Value, shape: Value,
) -> None:  # fmt: skip
    """A tile is a run of the batch's (row, query head in the group) pairs. It serves every entry that it overlaps."""
    tile, group = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # a chunk's last rows see the most
    vector = tile * shape.size + tl.arange(0, shape.size)
    row, head = vector // shape.group, group * shape.group + vector % shape.group
    owner = tl.load(rows.entry + row, row < num_rows, -1)
    if shape.has_lengths:
        visible = tl.load(cache.lengths + tl.load(rows.slot + row, owner >= 0, 0), owner >= 0, 0)
    else:
        visible = tl.load(rows.visible + row, row < num_rows, 0)
    cell, place = tl.load(rows.cell + row, row < num_rows, 0), tl.load(rows.place + row, row < num_rows, 0)
    start = window_start(place + 1, shape)
    if shape.has_gains:
        scale *= tl.load(cache.query_gains + tl.load(rows.position + row, owner >= 0, 0))[:, None]
    release()
    wait()
    query = load_queries(queries, row.to(tl.int64), head, owner >= 0, shape)

    for entry in range(tl.min(tl.where(owner >= 0, owner, num_rows)), tl.max(owner) + 1):
        split, splits = 0, 1
        if parts is not None:
            split, splits = tl.program_id(2), _num_tile_splits(cache, rows, entries, entry, tl.num_programs(2), shape)
        if (split < splits) & ~is_single_row(entries, entry):
            mine = owner == entry
            table = cache.page_table + tl.load(entries.slot + entry) * shape.table_stride
            reach = tl.max(tl.where(mine, visible if shape.has_lengths else tl.maximum(visible, cell + 1), 0))
            first_masked = tl.min(tl.where(mine, visible, reach)) // shape.tokens
            sight = row, head, place, mine, tl.where(mine, visible, reach), start, reach

            # The splits share the steps that need no mask. The first also takes those before, and the last those after.
            state, first_whole = start_softmax(cache, head, split, shape), 0
            if shape.window:
                first = tl.minimum(tl.min(tl.where(mine, start, reach)) // shape.tokens, first_masked)
                first_whole = tl.minimum(tl.cdiv(tl.max(tl.where(mine, start, 0)), shape.tokens), first_masked)
                for step in tl.range(first, tl.where(split == 0, first_whole, 0), num_stages=1):
                    state = _accumulate_masked(query, cache, table, step, group, rows, sight, scale, state, shape)
            share = tl.cdiv(first_masked - first_whole, splits)
            own = first_whole + split * share
            for step in range(own, tl.minimum(own + share, first_masked)):
                keys, values = load_cells(cache, table, step, group, None, shape)
                index = step * shape.tokens + tl.arange(0, shape.tokens)
                bias = bias_at(cache, head, index[None, :] - place[:, None], shape)
                state = accumulate(query, keys, values, None, scale, bias, state, shape)
            end = tl.where(split == splits - 1, tl.cdiv(reach, shape.tokens), 0)
            for step in tl.range(first_masked, end, num_stages=1):
                state = _accumulate_masked(query, cache, table, step, group, rows, sight, scale, state, shape)

            state = unscale(state, cache)
            target = row.to(tl.int64) * shape.groups * shape.group + head
            if splits == 1:
                store_means(state, out, target, mine, shape)
            elif parts is not None:
                store_parts(state, parts, target * tl.num_programs(2) + split, mine, shape)


@varying("most_splits")
def merge_tiles(
    cache: Value, rows: Value, entries: Value, parts: Value, out: Value, most_splits: Value, shape: Value
) -> None:
    release()
    entry, target = tl.load(rows.entry + tl.program_id(0)), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    splits = 1
    if (entry >= 0) & ~is_single_row(entries, tl.maximum(entry, 0)):
        splits = _num_tile_splits(cache, rows, entries, entry, most_splits, shape)
    wait()
    if splits > 1:
        merge_parts(parts, target * most_splits, 1, splits, out, target, shape)


@triton.jit
def _num_tile_splits(cache: Value, rows: Value, entries: Value, entry: Value, most: Value, shape: Value) -> Value:
    if shape.has_lengths:
        visible = tl.load(cache.lengths + tl.load(entries.slot + entry))
    else:
        visible = tl.load(rows.visible + tl.load(entries.first_row + entry))
    return tl.minimum(tl.maximum((visible - window_start(visible, shape)) // LEAST_SHARE, 1), most)


@triton.jit
def _accumulate_masked(
    query: Value, cache: Value, table: Value, step: Value, group: Value, rows: Value, sight: Value, scale: Value,
    state: Value, shape: Value,
) -> Value:  # fmt: skip
    row, head, place, mine, visible, start, reach = sight
    index = step * shape.tokens + tl.arange(0, shape.tokens)
    keys, values = load_cells(cache, table, step, group, index < reach, shape)
    beyond, key_place = index[None, :] - visible[:, None], index[None, :]
    seen = beyond < 0
    if shape.words:
        in_tree = mine[:, None] & (beyond >= 0) & (beyond < 32 * shape.words)
        word = tl.load(rows.ancestors + row[:, None] * shape.words + beyond // 32, in_tree, 0)
        is_ancestor = word >> (beyond & 31) & 1 != 0
        seen |= is_ancestor
        if shape.window + shape.bias_width:
            above = _count_ancestors(rows, row, mine, word, beyond, shape)
            key_place = tl.where(is_ancestor, visible[:, None] + above, key_place)
    if shape.window:
        seen &= key_place >= start[:, None]
    return accumulate(
        query, keys, values, seen, scale, bias_at(cache, head, key_place - place[:, None], shape), state, shape
    )


@triton.jit
def _count_ancestors(rows: Value, row: Value, live: Value, word: Value, bit: Value, shape: Value) -> Value:
    """How many of a row's ancestors come before each `bit`, which lies in that `word`."""
    count = _count_bits(word & ~(-1 << (bit & 31)))
    for earlier in tl.static_range(shape.words - 1):
        whole = _count_bits(tl.load(rows.ancestors + row * shape.words + earlier, live, 0))
        count += tl.where(bit >= 32 * (earlier + 1), whole[:, None], 0)
    return count


@triton.jit
def _count_bits(x: Value) -> Value:
    """By pairs, then nibbles, then bytes. Triton's interpreter has no `popc`."""
    x = (x & 0x55555555) + (x >> 1 & 0x55555555)
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return ((x + (x >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24
