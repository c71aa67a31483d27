"""Paged attention with tree masks.

An entry of one row is bound by reading its cache, so its pages are split between programs. An entry of several rows
is bound by arithmetic, so its rows are tiled. Either way the query heads of a group share one read of their keys.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import INF, PAGE, Value, padded
from headlong.kernels.data import Batch, KVCache

_PROGRAMS = tl.constexpr(512)  # enough to keep every multiprocessor reading
_MAX_SPLITS = tl.constexpr(32)


class _Shape(NamedTuple):
    kv_heads: tl.constexpr
    group: tl.constexpr  # query heads for each of them
    dim: tl.constexpr
    query_stride: tl.constexpr
    table_stride: tl.constexpr
    words: tl.constexpr  # of a row's ancestors; 0 in a step without drafts


def attention(queries: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
    (rows, width), (_, kv_heads, _, dim) = queries.shape, cache.keys.shape
    group, words = width // dim // kv_heads, batch.rows.ancestors.shape[1] * batch.has_drafts
    shape = _Shape(*map(tl.constexpr, (kv_heads, group, dim, queries.stride(0), batch.page_table.stride(0), words)))
    out = queries.new_empty(rows, width)
    inputs = (queries, cache, batch.rows, batch.entries, batch.page_table, scale * math.log2(math.e), out)
    block_dim = padded(dim, 16)
    roomy = block_dim * max(queries.element_size(), cache.keys.element_size()) <= 256  # for shared memory

    if batch.has_singles:
        entries = min(rows, len(batch.entries.slot))
        # For each program and query head: its weighted mean of values, and the logarithm of its sum of weights.
        means = queries.new_empty(_PROGRAMS.value, group, dim, dtype=torch.float32)
        log_sums = queries.new_empty(_PROGRAMS.value, group, dtype=torch.float32)
        programs = min(max(_PROGRAMS.value, entries * kv_heads), entries * kv_heads * _MAX_SPLITS.value)
        _attend_single_rows[(programs,)](
            *inputs, means, log_sums, shape, padded(group, 16), block_dim, num_stages=3 if roomy else 1
        )
        _merge_splits[(max(1, min(entries, _PROGRAMS.value // kv_heads // 2)), kv_heads * group)](
            batch.entries, means, log_sums, out, shape, block_dim
        )
    if batch.has_chunks:
        # Five stages hold three pages: the first two go to reading the page table ahead.
        tile, stages = (64, 5) if roomy and queries.element_size() == 2 else (32, 1)
        _attend_tiles[(triton.cdiv(rows * group, tile), kv_heads)](
            *inputs, rows, shape, tile, block_dim, num_stages=stages
        )
    return out


@triton.jit
def _attend_single_rows(
    queries: Value, cache: Value, rows: Value, entries: Value, page_table: Value, scale: Value, out: Value,
    means: Value, log_sums: Value, shape: Value, BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    splits = _num_splits(entries, shape)
    program = tl.program_id(0)
    entry, head, split = program // splits // shape.kv_heads, program // splits % shape.kv_heads, program % splits
    if _is_single_row(entries, entry):
        row = tl.load(entries.first_row + entry).to(tl.int64)
        table = page_table + tl.load(entries.slot + entry) * shape.table_stride
        visible = tl.load(rows.visible + row)
        member, column = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)[None, :]
        inside = (member < shape.group)[:, None] & (column < shape.dim)
        place = (head * shape.group + member[:, None]) * shape.dim + column
        query = tl.load(queries + row * shape.query_stride + place, inside, 0.0)

        share = tl.cdiv(tl.cdiv(visible, PAGE), splits)
        total, peak, weight = _start(BLOCK_GROUP, BLOCK_DIM)
        for page in range(split * share, tl.minimum((split + 1) * share, tl.cdiv(visible, PAGE))):
            written = page * PAGE + tl.arange(0, PAGE) < visible
            keys, values = _load_page(cache, tl.load(table + page), head, written, shape, BLOCK_DIM)
            total, peak, weight = _absorb(query, keys, values, written[None, :], scale, total, peak, weight)

        mean = total / tl.maximum(weight, 1.0)[:, None]  # a split that saw anything has a weight of at least 1
        if splits == 1:
            tl.store(out + row * shape.kv_heads * shape.group * shape.dim + place, mean, inside)
        else:
            vector = program * shape.group + member
            tl.store(means + vector[:, None] * shape.dim + column, mean, inside)
            tl.store(log_sums + vector, peak + tl.log2(tl.maximum(weight, 1.0)), member < shape.group)


@triton.jit
def _merge_splits(
    entries: Value, means: Value, log_sums: Value, out: Value, shape: Value, BLOCK_DIM: tl.constexpr
) -> None:
    splits = _num_splits(entries, shape)
    entry, head = tl.program_id(0), tl.program_id(1)
    if _is_single_row(entries, entry) & (splits > 1):
        split, column = tl.arange(0, _MAX_SPLITS), tl.arange(0, BLOCK_DIM)
        vector = ((entry * shape.kv_heads + head // shape.group) * splits + split) * shape.group + head % shape.group
        logs = tl.load(log_sums + vector, split < splits, -INF)
        inside = (split < splits)[:, None] & (column < shape.dim)[None, :]
        parts = tl.load(means + vector[:, None] * shape.dim + column[None, :], inside, 0.0)
        weights = tl.exp2(logs - tl.max(logs))
        row = tl.load(entries.first_row + entry).to(tl.int64)
        target = out + (row * shape.kv_heads * shape.group + head) * shape.dim + column
        tl.store(target, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), column < shape.dim)


@triton.jit(do_not_specialize=["num_rows"])
def _attend_tiles(
    queries: Value, cache: Value, rows: Value, entries: Value, page_table: Value, scale: Value, out: Value,
    num_rows: Value, shape: Value, TILE: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is a run of the batch's (row, member of the group) pairs. It serves each entry that reaches into it."""
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # a chunk's last rows see the most
    vector, column = tile * TILE + tl.arange(0, TILE), tl.arange(0, BLOCK_DIM)[None, :]
    row = vector // shape.group
    owner = tl.load(rows.entry + row, row < num_rows, -1)
    visible = tl.load(rows.visible + row, row < num_rows, 0)
    place = (head * shape.group + vector % shape.group)[:, None] * shape.dim + column
    query_offset = row.to(tl.int64)[:, None] * shape.query_stride + place
    query = tl.load(queries + query_offset, (owner >= 0)[:, None] & (column < shape.dim), 0.0)

    for entry in range(tl.min(tl.where(owner >= 0, owner, num_rows)), tl.max(owner) + 1):
        if not _is_single_row(entries, entry):
            mine = owner == entry
            table = page_table + tl.load(entries.slot + entry) * shape.table_stride
            node = row - tl.load(entries.first_row + entry) - tl.load(entries.num_known + entry)
            reach = tl.max(tl.where(mine, visible + tl.maximum(node + 1, 0), 0))
            num_unmasked = tl.min(tl.where(mine, visible, reach)) // PAGE

            total, peak, weight = _start(TILE, BLOCK_DIM)
            for page in range(num_unmasked):
                keys, values = _load_page(cache, tl.load(table + page), head, None, shape, BLOCK_DIM)
                total, peak, weight = _absorb(query, keys, values, None, scale, total, peak, weight)
            for page in tl.range(num_unmasked, tl.cdiv(reach, PAGE), num_stages=1):
                index = page * PAGE + tl.arange(0, PAGE)
                keys, values = _load_page(cache, tl.load(table + page), head, index < reach, shape, BLOCK_DIM)
                beyond = index[None, :] - tl.where(mine, visible, reach)[:, None]
                seen = beyond < 0
                if shape.words:
                    in_tree = mine[:, None] & (beyond >= 0) & (beyond < 32 * shape.words)
                    word = tl.load(rows.ancestors + row[:, None] * shape.words + beyond // 32, in_tree, 0)
                    seen |= word >> (beyond & 31) & 1 != 0
                total, peak, weight = _absorb(query, keys, values, seen, scale, total, peak, weight)

            target = out + row.to(tl.int64)[:, None] * shape.kv_heads * shape.group * shape.dim + place
            tl.store(target, total / weight[:, None], mine[:, None] & (column < shape.dim))


@triton.jit
def _num_splits(entries: Value, shape: Value) -> Value:
    return tl.minimum(tl.maximum(_PROGRAMS // (tl.maximum(tl.load(entries.size), 1) * shape.kv_heads), 1), _MAX_SPLITS)


@triton.jit
def _is_single_row(entries: Value, entry: Value) -> Value:
    live = entry < tl.load(entries.size)
    return tl.load(entries.num_known + entry, live, 0) + tl.load(entries.num_drafts + entry, live, 0) == 1


@triton.jit
def _load_page(cache: Value, page: Value, head: Value, written: Value, shape: Value, BLOCK_DIM: tl.constexpr) -> Value:
    """Cells that are not `written` read as 0: they may hold NaN, and a weight of 0 would not hide that."""
    column = tl.arange(0, BLOCK_DIM)[None, :]
    start = (page.to(tl.int64) * shape.kv_heads + head) * PAGE * shape.dim
    offset = tl.arange(0, PAGE)[:, None] * shape.dim + column
    inside = column < shape.dim
    if written is not None:
        inside = inside & written[:, None]
    return tl.load(cache[0] + start + offset, inside, 0.0), tl.load(cache[1] + start + offset, inside, 0.0)


@triton.jit
def _start(QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr) -> Value:
    """A softmax in progress: the weighted sum of values, the largest score, and the sum of weights."""
    total = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    return total, tl.full([QUERIES], -INF, tl.float32), tl.zeros([QUERIES], tl.float32)


@triton.jit
def _absorb(
    query: Value, keys: Value, values: Value, seen: Value, scale: Value, total: Value, peak: Value, weight: Value
) -> Value:
    """Adds a page to a softmax, in base 2. Each query must see something in its first page."""
    scores = tl.dot(query, keys.to(query.dtype).T, input_precision="ieee") * scale
    if seen is not None:
        scores = tl.where(seen, scores, -INF)
    top = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
    total = tl.dot(weights.to(query.dtype), values.to(query.dtype), total * decay[:, None], input_precision="ieee")
    return total, top, weight * decay + tl.sum(weights, 1)
