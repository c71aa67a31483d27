"""Paged attention with tree masks and windows, over keys and values or over latents.

An entry of one row is bound by reading its cache, so its pages are split between programs. An entry of several rows
is bound by arithmetic, so its rows are tiled, and its pages are split only if the tiles are too few to fill the card.
Either way the query heads of a group share one read of their keys.

Where the bits must be the same, nothing is split, both kinds of program take the same steps, and a draft's node is a
single row, which gathers its ancestors at the places that they would have if accepted.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.card import H100, card_of
from headlong.kernels.cuda.chaining import chained, release, wait
from headlong.kernels.cuda.common import INF, PAGE, Value, capped, ceil_div, new_rows, padded
from headlong.kernels.cuda.launching import Kernel, varying
from headlong.kernels.data import Batch, LayerCache

_MAX_SPLITS = tl.constexpr(32)
_LEAST_SHARE = tl.constexpr(128)  # tokens, that are worth a split of a tile
_LOG2_E = tl.constexpr(math.log2(math.e))


class Tuning(NamedTuple):
    size: int  # for single rows, the programs that keep every multiprocessor reading; for tiles, their queries
    tokens: int  # in one step of the loop
    warps: int
    stages: int


def tunings(token_bytes: int, element_size: int, device: torch.device) -> tuple[Tuning, Tuning]:
    """For single rows and for tiles, by the size of one head's key and value."""
    roomy = card_of(device).shared_bytes >= H100.shared_bytes
    if element_size > 2 or token_bytes > 1152:
        tokens = 64 if token_bytes <= 512 else 16
        return Tuning(512, tokens, 4, 1), Tuning(32 if roomy else 16, tokens, 4, 1)
    if token_bytes > 512 and not roomy:
        return Tuning(264, 16, 4, 5), Tuning(32, 16, 4, 3)
    if token_bytes > 512:
        return Tuning(264, 32, 4, 5), Tuning(64, 64, 8, 3)
    return Tuning(512, 64, 4, 3), Tuning(64, 64, 4, 5)  # five stages hold three pages: two read the page table ahead


class _Shape(NamedTuple):
    kv_heads: tl.constexpr
    groups: tl.constexpr  # a multiple of them
    group: tl.constexpr  # query heads in each
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    key_block: tl.constexpr
    value_block: tl.constexpr
    query_stride: tl.constexpr
    query_head_stride: tl.constexpr
    latent_stride: tl.constexpr  # 0 without latent queries
    latent_head_stride: tl.constexpr
    table_stride: tl.constexpr
    words: tl.constexpr  # of a row's ancestors; 0 in a step without drafts
    window: tl.constexpr
    soft_cap: tl.constexpr
    has_lengths: tl.constexpr
    bias_width: tl.constexpr  # 0 for none
    same_bits: tl.constexpr
    size: tl.constexpr  # these two as in `Tuning`
    tokens: tl.constexpr


def attention(
    queries: Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    *,
    soft_cap: float = 0.0,
    latent_queries: Tensor | None = None,
    bias: Tensor | None = None,
    same_bits: bool = False,
) -> Tensor:
    (rows, heads, key_dim), (_, kv_heads, _, value_dim) = queries.shape, cache.values.shape
    blocks, element_size = (padded(key_dim, 16), padded(value_dim, 16)), max(queries.itemsize, cache.keys.itemsize)
    for_singles, for_tiles = tunings(sum(blocks) * element_size, element_size, queries.device)
    if same_bits:
        for_singles, for_tiles = for_singles._replace(size=1), for_tiles._replace(tokens=for_singles.tokens)
    words = batch.rows.ancestors.shape[1] * (batch.has_drafts and cache.lengths is None)
    options = chained(queries) | {"enable_fp_fusion": not same_bits}  # which would differ from loop to loop
    strides = *queries.stride()[:2], *((0, 0) if latent_queries is None else latent_queries.stride()[:2])
    rest = (
        cache.page_table.stride(0),
        words,
        cache.window,
        soft_cap * _LOG2_E.value,
        cache.lengths is not None,
        0 if bias is None else bias.shape[1],
        same_bits,
    )

    def shape_for(group: int, tuning: Tuning) -> _Shape:
        fields = kv_heads, heads // group, group, key_dim, value_dim, *blocks, *strides, *rest, *tuning[:2]
        return _Shape(*map(tl.constexpr, fields))

    out, group = new_rows(queries, rows, heads * value_dim), heads // kv_heads
    both = queries, queries if latent_queries is None else latent_queries
    tables = *cache[:3], *(cache.page_table if x is None else x for x in (cache.lengths, bias))  # a tuple holds no None
    inputs = both, tables, batch.rows, batch.entries, scale * _LOG2_E.value, out
    if batch.has_chunks:
        tiles, shape = ceil_div(rows * group, for_tiles.size), shape_for(group, for_tiles)
        room = 2 * card_of(queries.device).multiprocessors // (tiles * kv_heads)
        splits = min(room, _MAX_SPLITS.value, cache.page_table.shape[1] * PAGE.value // _LEAST_SHARE.value)
        parts = _new_parts(queries, rows * heads * splits, value_dim) if splits > 1 and not same_bits else None
        _attend_tiles[(tiles, kv_heads, splits if parts else 1)](
            *inputs, parts, rows, shape, num_warps=for_tiles.warps, num_stages=for_tiles.stages, **options
        )
        if parts:
            _merge_tiles[(rows, heads)](tables, batch.rows, batch.entries, parts, out, splits, shape, **options)
    by_row = same_bits and words > 0
    if batch.has_singles or by_row:
        group = group if group <= for_tiles.size else math.gcd(group, for_tiles.size)  # as many queries as fit
        shape, most = shape_for(group, for_singles), for_singles.size
        entries, groups = rows if by_row else min(rows, len(batch.entries.slot)), heads // group
        parts = _new_parts(queries, most * group, value_dim)
        programs = min(max(most, entries * groups), entries * groups * _MAX_SPLITS.value)
        warps = for_singles.warps * (2 if group * value_dim > 16384 else 1)
        block = padded(group, 16)
        if same_bits and cache.keys.itemsize < queries.itemsize:
            # A small tile would sum widened cells in another order.
            block, warps = max(block, for_tiles.size), for_tiles.warps
        _attend_single_rows[(programs,)](
            *inputs, parts, shape, block, num_warps=warps, num_stages=for_singles.stages, **options
        )
        if not same_bits:
            _merge_single_rows[(max(1, min(entries, most // groups // 2)), heads)](
                batch.entries, parts, out, shape, **options
            )
    return out


def _new_parts(like: Tensor, count: int, value_dim: int) -> tuple[Tensor, Tensor]:
    """For each split of each query: its weighted mean of values, and the logarithm of its sum of weights."""
    return like.new_empty(count, value_dim, dtype=torch.float32), like.new_empty(count, dtype=torch.float32)


@Kernel
def _attend_single_rows(
    queries: Value, cache: Value, rows: Value, entries: Value, scale: Value, out: Value,
    parts: Value, shape: Value, BLOCK_GROUP: tl.constexpr,
) -> None:  # fmt: skip
    release()
    splits = _num_splits(entries, shape)
    program = tl.program_id(0)
    entry, group, split = program // splits // shape.groups, program // splits % shape.groups, program % splits
    by_row: tl.constexpr = shape.same_bits and shape.words > 0
    if by_row:
        row = entry.to(tl.int64)
        entry = tl.load(rows.entry + row)
        is_node = tl.load(rows.cell + row) >= tl.load(rows.visible + row)
        is_single = (entry >= 0) & (is_node | _is_single_row(entries, tl.maximum(entry, 0)))
    else:
        is_single = _is_single_row(entries, entry)
        row = tl.load(entries.first_row + entry, is_single, 0).to(tl.int64)
    if is_single:
        slot = tl.load(entries.slot + entry)
        table, place = cache[2] + slot * shape.table_stride, tl.load(rows.place + row)
        visible = tl.load(cache[3] + slot) if shape.has_lengths else place + 1
        member = tl.arange(0, BLOCK_GROUP)
        head = group * shape.group + member
        wait()
        query = _load_queries(queries, row + 0 * member, head, member < shape.group, shape)

        start = _window_start(visible, shape)
        first, end = start // shape.tokens, tl.cdiv(visible, shape.tokens)
        share = tl.cdiv(end - first, splits)
        state = _start(BLOCK_GROUP, shape)
        kv_head, sight = (
            group * shape.kv_heads // shape.groups,
            (group * shape.group + member % shape.group, place, start, visible),
        )
        in_line = tl.maximum(tl.load(rows.visible + row) // shape.tokens, first) if by_row else end
        for step in range(first + split * share, tl.minimum(first + (split + 1) * share, in_line)):
            index = step * shape.tokens + tl.arange(0, shape.tokens)
            cells = _load_cells(cache, table, step, kv_head, index < visible, shape)
            state = _absorb_for_row(query, cache, cells, index, sight, scale, state, shape)
        if by_row:
            for step in tl.range(in_line, end, num_stages=1):
                index = step * shape.tokens + tl.arange(0, shape.tokens)
                cells = _gather_cells(
                    cache, table, _find_cells(rows, row, index, shape), kv_head, index < visible, shape
                )
                state = _absorb_for_row(query, cache, cells, index, sight, scale, state, shape)

        if splits == 1:
            _store_means(state, out, row * shape.groups * shape.group + head, member < shape.group, shape)
        else:
            _store_parts(state, parts, program * shape.group + member, member < shape.group, shape)
    wait()  # or a kernel with nothing to do would end before those that it follows


@triton.jit
def _absorb_for_row(
    query: Value, cache: Value, cells: Value, index: Value, sight: Value, scale: Value, state: Value, shape: Value
) -> Value:
    head, place, start, end = sight
    seen, bias = (index >= start) & (index < end), _bias(cache, head, index[None, :] - place, shape)
    return _absorb(query, cells[0], cells[1], seen[None, :], scale, bias, state, shape)


@triton.jit
def _find_cells(rows: Value, row: Value, places: Value, shape: Value) -> Value:
    """Where the tokens are cached that would have these places if the row's node were accepted."""
    visible, bit = tl.load(rows.visible + row), tl.arange(0, 32)
    depths, cells, above = places - visible, tl.minimum(places, visible), 0
    for word in range(shape.words):
        bits = tl.load(rows.ancestors + row * shape.words + word) >> bit & 1
        cells += tl.sum((above + tl.cumsum(bits)[None, :] <= depths[:, None]).to(tl.int32), 1)
        above += tl.sum(bits)
    return cells


@Kernel
def _merge_single_rows(entries: Value, parts: Value, out: Value, shape: Value) -> None:
    release()
    splits = _num_splits(entries, shape)
    entry, head = tl.program_id(0), tl.program_id(1)
    was_split = _is_single_row(entries, entry) & (splits > 1)
    row = tl.load(entries.first_row + entry, was_split, 0).to(tl.int64)
    wait()
    if was_split:
        first = (entry * shape.groups + head // shape.group) * splits * shape.group + head % shape.group
        _merge(parts, first, shape.group, splits, out, row * shape.groups * shape.group + head, shape)


@varying("num_rows")
def _attend_tiles(
    queries: Value, cache: Value, rows: Value, entries: Value, scale: Value, out: Value,
    parts: Value, num_rows: Value, shape: Value,
) -> None:  # fmt: skip
    """A tile is a run of the batch's (row, member of the group) pairs. It serves each entry that reaches into it."""
    tile, group = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # a chunk's last rows see the most
    vector = tile * shape.size + tl.arange(0, shape.size)
    row, head = vector // shape.group, group * shape.group + vector % shape.group
    owner = tl.load(rows.entry + row, row < num_rows, -1)
    if shape.has_lengths:
        visible = tl.load(cache[3] + tl.load(rows.slot + row, owner >= 0, 0), owner >= 0, 0)
    else:
        visible = tl.load(rows.visible + row, row < num_rows, 0)
    cell, place = tl.load(rows.cell + row, row < num_rows, 0), tl.load(rows.place + row, row < num_rows, 0)
    start = _window_start(place + 1, shape)
    release()
    wait()
    query = _load_queries(queries, row.to(tl.int64), head, owner >= 0, shape)

    for entry in range(tl.min(tl.where(owner >= 0, owner, num_rows)), tl.max(owner) + 1):
        split, splits = 0, 1
        if parts is not None:
            split, splits = tl.program_id(2), _num_tile_splits(cache, rows, entries, entry, tl.num_programs(2), shape)
        if (split < splits) & ~_is_single_row(entries, entry):
            mine = owner == entry
            table = cache[2] + tl.load(entries.slot + entry) * shape.table_stride
            first_node = tl.load(entries.first_row + entry) + tl.load(entries.num_known + entry)
            reach = tl.max(tl.where(mine, visible if shape.has_lengths else cell + 1, 0))
            first_masked = tl.min(tl.where(mine, visible, reach)) // shape.tokens
            sight = row, head, place, mine, tl.where(mine, visible, reach), start, first_node, reach

            # The splits share the steps that need no mask. The first also takes those before, and the last those after.
            state, first_whole = _start(shape.size, shape), 0
            if shape.window:
                first = tl.minimum(tl.min(tl.where(mine, start, reach)) // shape.tokens, first_masked)
                first_whole = tl.minimum(tl.cdiv(tl.max(tl.where(mine, start, 0)), shape.tokens), first_masked)
                for step in tl.range(first, tl.where(split == 0, first_whole, 0), num_stages=1):
                    state = _absorb_masked(query, cache, table, step, group, rows, sight, scale, state, shape)
            share = tl.cdiv(first_masked - first_whole, splits)
            own = first_whole + split * share
            for step in range(own, tl.minimum(own + share, first_masked)):
                keys, values = _load_cells(cache, table, step, group, None, shape)
                index = step * shape.tokens + tl.arange(0, shape.tokens)
                bias = _bias(cache, head, index[None, :] - place[:, None], shape)
                state = _absorb(query, keys, values, None, scale, bias, state, shape)
            end = tl.where(split == splits - 1, tl.cdiv(reach, shape.tokens), 0)
            for step in tl.range(first_masked, end, num_stages=1):
                state = _absorb_masked(query, cache, table, step, group, rows, sight, scale, state, shape)

            target = row.to(tl.int64) * shape.groups * shape.group + head
            if splits == 1:
                _store_means(state, out, target, mine, shape)
            elif parts is not None:
                _store_parts(state, parts, target * tl.num_programs(2) + split, mine, shape)


@varying("most_splits")
def _merge_tiles(
    cache: Value, rows: Value, entries: Value, parts: Value, out: Value, most_splits: Value, shape: Value
) -> None:
    release()
    entry, target = tl.load(rows.entry + tl.program_id(0)), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    splits = 1
    if (entry >= 0) & ~_is_single_row(entries, tl.maximum(entry, 0)):
        splits = _num_tile_splits(cache, rows, entries, entry, most_splits, shape)
    wait()
    if splits > 1:
        _merge(parts, target * most_splits, 1, splits, out, target, shape)


@triton.jit
def _num_tile_splits(cache: Value, rows: Value, entries: Value, entry: Value, most: Value, shape: Value) -> Value:
    if shape.has_lengths:
        visible = tl.load(cache[3] + tl.load(entries.slot + entry))
    else:
        visible = tl.load(rows.visible + tl.load(entries.first_row + entry))
    return tl.minimum(tl.maximum((visible - _window_start(visible, shape)) // _LEAST_SHARE, 1), most)


@triton.jit
def _absorb_masked(
    query: Value, cache: Value, table: Value, step: Value, group: Value, rows: Value, sight: Value, scale: Value,
    state: Value, shape: Value,
) -> Value:  # fmt: skip
    row, head, place, mine, visible, start, first_node, reach = sight
    index = step * shape.tokens + tl.arange(0, shape.tokens)
    keys, values = _load_cells(cache, table, step, group, index < reach, shape)
    beyond, key_place = index[None, :] - visible[:, None], index[None, :]
    seen = beyond < 0
    if shape.words:
        in_tree = mine[:, None] & (beyond >= 0) & (beyond < 32 * shape.words)
        word = tl.load(rows.ancestors + row[:, None] * shape.words + beyond // 32, in_tree, 0)
        is_ancestor = word >> (beyond & 31) & 1 != 0
        seen |= is_ancestor
        if shape.window + shape.bias_width:
            key_place = tl.where(is_ancestor, tl.load(rows.place + first_node + beyond, is_ancestor, 0), key_place)
    if shape.window:
        seen &= key_place >= start[:, None]
    return _absorb(
        query, keys, values, seen, scale, _bias(cache, head, key_place - place[:, None], shape), state, shape
    )


@triton.jit
def _bias(cache: Value, head: Value, distance: Value, shape: Value) -> Value:
    bias = 0.0
    if shape.bias_width:
        column = tl.minimum(tl.maximum(distance + shape.bias_width // 2, 0), shape.bias_width - 1)
        bias = tl.load(cache[4] + head[:, None] * shape.bias_width + column) * _LOG2_E
    return bias


@triton.jit
def _num_splits(entries: Value, shape: Value) -> Value:
    return tl.minimum(tl.maximum(shape.size // (tl.maximum(tl.load(entries.size), 1) * shape.groups), 1), _MAX_SPLITS)


@triton.jit
def _is_single_row(entries: Value, entry: Value) -> Value:
    live = entry < tl.load(entries.size)
    return tl.load(entries.num_known + entry, live, 0) + tl.load(entries.num_drafts + entry, live, 0) == 1


@triton.jit
def _window_start(end: Value, shape: Value) -> Value:
    return tl.maximum(end - shape.window, 0) if shape.window else 0 * end


@triton.jit
def _load_queries(queries: Value, row: Value, head: Value, live: Value, shape: Value) -> Value:
    """Those for the keys, and those for the values if these are latents."""
    column, offset = tl.arange(0, shape.key_block)[None, :], row * shape.query_stride + head * shape.query_head_stride
    query = tl.load(queries[0] + offset[:, None] + column, live[:, None] & (column < shape.key_dim), 0.0)
    latent = query  # unused
    if shape.latent_stride:
        column, offset = (
            tl.arange(0, shape.value_block)[None, :],
            row * shape.latent_stride + head * shape.latent_head_stride,
        )
        latent = tl.load(queries[1] + offset[:, None] + column, live[:, None] & (column < shape.value_dim), 0.0)
    return query, latent


@triton.jit
def _load_cells(cache: Value, table: Value, step: Value, head: Value, written: Value, shape: Value) -> Value:
    page = tl.load(table + step * shape.tokens // PAGE).to(tl.int64)
    first = (page * shape.kv_heads + head) * PAGE + step * shape.tokens % PAGE
    return _load_blocks(cache, first, tl.arange(0, shape.tokens), written, shape)


@triton.jit
def _gather_cells(cache: Value, table: Value, cells: Value, head: Value, written: Value, shape: Value) -> Value:
    page = tl.load(table + cells // PAGE, written, 0).to(tl.int64)
    return _load_blocks(cache, 0, (page * shape.kv_heads + head) * PAGE + cells % PAGE, written, shape)


@triton.jit
def _load_blocks(cache: Value, first: Value, offsets: Value, written: Value, shape: Value) -> Value:
    keys = _load_block(cache[0] + first * shape.key_dim, offsets, written, shape.key_dim, shape.key_block)
    return keys, _load_block(cache[1] + first * shape.value_dim, offsets, written, shape.value_dim, shape.value_block)


@triton.jit
def _load_block(start: Value, offsets: Value, written: Value, DIM: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    """Cells that are not `written` read as 0: they may hold NaN, and a weight of 0 would not hide that."""
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < DIM
    if written is not None:
        inside = inside & written[:, None]
    return tl.load(start + (offsets[:, None] * DIM + column), inside, 0.0)


@triton.jit
def _start(QUERIES: tl.constexpr, shape: Value) -> Value:
    """A softmax in progress: the weighted sum of values, the largest score, and the sum of weights.

    The largest starts finite, so that a query may see nothing at first.
    """
    total = tl.zeros([QUERIES, shape.value_block], tl.float32)
    return total, tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)


@triton.jit
def _store_means(state: Value, out: Value, vector: Value, live: Value, shape: Value) -> None:
    column = tl.arange(0, shape.value_block)[None, :]
    means = state[0] / tl.maximum(state[2], 1.0)[:, None]  # a split that saw anything has a weight of at least 1
    tl.store(out + vector[:, None] * shape.value_dim + column, means, live[:, None] & (column < shape.value_dim))


@triton.jit
def _store_parts(state: Value, parts: Value, vector: Value, live: Value, shape: Value) -> None:
    _store_means(state, parts[0], vector, live, shape)
    tl.store(parts[1] + vector, state[1] + tl.log2(tl.maximum(state[2], 1.0)), live)


@triton.jit
def _merge(parts: Value, first: Value, stride: Value, count: Value, out: Value, target: Value, shape: Value) -> None:
    split, column = tl.arange(0, _MAX_SPLITS), tl.arange(0, shape.value_block)
    vector = first + split * stride
    logs = tl.load(parts[1] + vector, split < count, -INF)
    inside = (split < count)[:, None] & (column < shape.value_dim)[None, :]
    means = tl.load(parts[0] + vector[:, None] * shape.value_dim + column[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mean = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + target * shape.value_dim + column, mean, column < shape.value_dim)


@triton.jit
def _absorb(
    queries: Value, keys: Value, values: Value, seen: Value, scale: Value, bias: Value, state: Value, shape: Value
) -> Value:
    """Adds some cells to a softmax, in base 2."""
    query, latent = queries
    total, peak, weight = state
    values = values.to(query.dtype)
    scores = tl.dot(query, keys.to(query.dtype).T, input_precision="ieee")
    if shape.latent_stride:
        scores = tl.dot(latent, values.T, scores, input_precision="ieee")
    scores *= scale
    if shape.soft_cap != 0:
        scores = capped(scores, shape.soft_cap)
    if shape.bias_width:
        scores += bias
    if seen is not None:
        scores = tl.where(seen, scores, -INF)
    top = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
    total = tl.dot(weights.to(query.dtype), values, total * decay[:, None], input_precision="ieee")
    if shape.same_bits:  # a product sums in one order, and a reduction as the tile lies across the threads
        ones = tl.full([shape.tokens, 16], 1, query.dtype)
        added = tl.max(tl.dot(weights.to(query.dtype), ones, input_precision="ieee"), 1)
    else:
        added = tl.sum(weights, 1)
    return total, top, weight * decay + added
