"""Decode attention, for entries of one row. A program takes a group of query heads over a share of the pages."""

import triton
import triton.language as tl

from headlong.kernels.cuda.attention.reading import (
    bias_at,
    gather_cells,
    is_single_row,
    load_cells,
    load_queries,
    window_start,
)
from headlong.kernels.cuda.attention.softmax import (
    MAX_SPLITS,
    accumulate,
    merge_parts,
    start_softmax,
    store_means,
    store_parts,
    unscale,
)
from headlong.kernels.cuda.common import Value
from headlong.kernels.cuda.launching import Kernel, release, wait


@Kernel
def attend_single_rows(
    queries: Value, cache: Value, rows: Value, entries: Value, scale: Value, out: Value,
    parts: Value, shape: Value, BLOCK_GROUP: tl.constexpr,
) -> None:  # fmt: skip
    release()
    splits = _num_splits(entries, shape)
    program = tl.program_id(0)
    entry, group, split = program // splits // shape.groups, program // splits % shape.groups, program % splits
    by_row: tl.constexpr = shape.batch_invariant and shape.words > 0
    if by_row:
        row = entry.to(tl.int64)
        entry = tl.load(rows.entry + row)
        is_node = tl.load(rows.cell + row) >= tl.load(rows.visible + row)
        is_single = (entry >= 0) & (is_node | is_single_row(entries, tl.maximum(entry, 0)))
    else:
        is_single = is_single_row(entries, entry)
        row = tl.load(entries.first_row + entry, is_single, 0).to(tl.int64)
    if is_single:
        slot = tl.load(entries.slot + entry)
        table, place = cache.page_table + slot * shape.table_stride, tl.load(rows.place + row)
        visible = tl.load(cache.lengths + slot) if shape.has_lengths else place + 1
        member = tl.arange(0, BLOCK_GROUP)
        head = group * shape.group + member
        if shape.has_gains:
            scale *= tl.load(cache.query_gains + tl.load(rows.position + row))
        wait()
        query = load_queries(queries, row + 0 * member, head, member < shape.group, shape)

        start = window_start(visible, shape)
        first, end = start // shape.tokens, tl.cdiv(visible, shape.tokens)
        share = tl.cdiv(end - first, splits)
        kv_head = group * shape.kv_heads // shape.groups
        sight = group * shape.group + member % shape.group, place, start, visible
        state = start_softmax(cache, sight[0], split, shape)
        in_line = tl.maximum(tl.load(rows.visible + row) // shape.tokens, first) if by_row else end
        for step in range(first + split * share, tl.minimum(first + (split + 1) * share, in_line)):
            index = step * shape.tokens + tl.arange(0, shape.tokens)
            cells = load_cells(cache, table, step, kv_head, index < visible, shape)
            state = _accumulate_row(query, cache, cells, index, sight, scale, state, shape)
        if by_row:
            for step in tl.range(in_line, end, num_stages=1):
                index = step * shape.tokens + tl.arange(0, shape.tokens)
                cells = gather_cells(
                    cache, table, _find_cells(rows, row, index, shape), kv_head, index < visible, shape
                )
                state = _accumulate_row(query, cache, cells, index, sight, scale, state, shape)

        state = unscale(state, cache)
        if splits == 1:
            store_means(state, out, row * shape.groups * shape.group + head, member < shape.group, shape)
        else:
            store_parts(state, parts, program * shape.group + member, member < shape.group, shape)
    wait()  # or a program with no work could finish before the kernels that precede it


@Kernel
def merge_single_rows(entries: Value, parts: Value, out: Value, shape: Value) -> None:
    release()
    splits = _num_splits(entries, shape)
    entry, head = tl.program_id(0), tl.program_id(1)
    was_split = is_single_row(entries, entry) & (splits > 1)
    row = tl.load(entries.first_row + entry, was_split, 0).to(tl.int64)
    wait()
    if was_split:
        first = (entry * shape.groups + head // shape.group) * splits * shape.group + head % shape.group
        merge_parts(parts, first, shape.group, splits, out, row * shape.groups * shape.group + head, shape)


@triton.jit
def _num_splits(entries: Value, shape: Value) -> Value:
    return tl.minimum(tl.maximum(shape.size // (tl.maximum(tl.load(entries.size), 1) * shape.groups), 1), MAX_SPLITS)


@triton.jit
def _accumulate_row(
    query: Value, cache: Value, cells: Value, index: Value, sight: Value, scale: Value, state: Value, shape: Value
) -> Value:
    head, place, start, end = sight
    seen, bias = (index >= start) & (index < end), bias_at(cache, head, index[None, :] - place, shape)
    return accumulate(query, cells[0], cells[1], seen[None, :], scale, bias, state, shape)


@triton.jit
def _find_cells(rows: Value, row: Value, places: Value, shape: Value) -> Value:
    """The cells of the tokens that would have these indices if the row's draft node were accepted."""
    visible, bit = tl.load(rows.visible + row), tl.arange(0, 32)
    depths, cells, above = places - visible, tl.minimum(places, visible), 0
    for word in range(shape.words):
        bits = tl.load(rows.ancestors + row * shape.words + word) >> bit & 1
        cells += tl.sum((above + tl.cumsum(bits)[None, :] <= depths[:, None]).to(tl.int32), 1)
        above += tl.sum(bits)
    return cells
