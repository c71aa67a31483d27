"""The ops between the slots and a step: building its rows, and committing its tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import PAGE, Value, ceil_div, padded
from headlong.kernels.cuda.launching import Kernel, varying
from headlong.kernels.cuda.ops import implements
from headlong.kernels.data import Draws, Entries, KVCache, Moves, PageCopies, Rows, Samples, Slots
from headlong.kernels.interface import Kernels

_ROWS = tl.constexpr(128)  # gathered by one program
_COPIED = tl.constexpr(4096)  # words at a time
_COPY_PROGRAMS = 64  # for one page, at most


class _Widths(NamedTuple):
    """The row strides of the slots' tables."""

    tokens: tl.constexpr
    nodes: tl.constexpr


def _widths(slots: Slots) -> _Widths:
    return _Widths(*(tl.constexpr(table.stride(0)) for table in (slots.tokens, slots.draft_tokens)))


@implements(Kernels.gather)
def gather(slots: Slots, entries: Entries, positions: Tensor, rows: Rows, draws: Draws) -> None:
    (count, words), entry_bits = rows.ancestors.shape, len(entries.slot).bit_length()
    _gather[(ceil_div(count, _ROWS.value),)](
        slots, entries, positions, rows, draws, count, _widths(slots), entry_bits, words, padded(words)
    )


@varying("num_rows")
def _gather(
    slots: Value, entries: Value, positions: Value, rows: Value, draws: Value, num_rows: Value, widths: Value,
    ENTRY_BITS: tl.constexpr, WORDS: tl.constexpr, BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    row, size = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.load(entries.size)
    entry = tl.zeros_like(row)  # by binary search, the last that starts at or before the row
    for bit in tl.static_range(ENTRY_BITS - 1, -1, -1):
        later = entry + (1 << bit)
        entry = tl.where(tl.load(entries.first_row + later, later < size, num_rows + _ROWS) <= row, later, entry)
    offset = row - tl.load(entries.first_row + entry)
    node = offset - tl.load(entries.num_known + entry)
    live = (entry < size) & (node < tl.load(entries.num_drafts + entry))
    is_draft = live & (node >= 0)
    slot = tl.load(entries.slot + entry, live, 0)
    length = tl.load(slots.lengths + slot)
    index = length - tl.load(entries.backlog + entry) + offset

    word = tl.arange(0, BLOCK_WORDS)[None, :]
    ancestors, depth = tl.zeros([_ROWS, BLOCK_WORDS], tl.int32), tl.zeros_like(row)
    step = tl.where(is_draft, node, -1)
    while tl.max(step) >= 0:
        ancestors |= (step[:, None] >> 5 == word).to(tl.int32) << (step[:, None] & 31)
        depth += (step >= 0).to(tl.int32)
        step = tl.load(slots.draft_parents + slot * widths.nodes + step, step >= 0, -1)

    known = tl.load(slots.tokens + slot * widths.tokens + index, live & (node < 0), 0)
    guessed = tl.load(slots.draft_tokens + slot * widths.nodes + node, is_draft, 0)
    place = tl.where(is_draft, length - 1 + depth, index)  # the index that it has, or would if accepted
    position = tl.load(positions + row, live & (row < num_rows), -1)
    position = tl.where(position >= 0, position, place + tl.load(slots.position_shifts + slot))
    samples, first_scored = live & (index >= length - 1), tl.load(entries.first_scored + entry)
    scored = live & (index < length - 1) & (first_scored >= 0)
    logit_row = tl.where(scored, first_scored + offset, -1)
    logit_row = tl.where(samples, tl.load(entries.first_logit + entry) + 1 + node, logit_row)

    inside = row < num_rows
    tl.store(rows.token + row, tl.where(is_draft, guessed, known), inside)
    tl.store(rows.position + row, tl.where(live, position, 0), inside)
    tl.store(rows.cell + row, tl.where(live, index, 0), inside)
    tl.store(rows.place + row, tl.where(live, place, 0), inside)
    tl.store(rows.slot + row, tl.where(live, slot, -1), inside)
    tl.store(rows.entry + row, tl.where(live, entry, -1), inside)
    tl.store(rows.visible + row, tl.where(is_draft, length, tl.where(live, index + 1, 0)), inside)
    tl.store(rows.ancestors + row[:, None] * WORDS + word, ancestors, inside[:, None] & (word < WORDS))
    tl.store(rows.logit_row + row, logit_row, inside)
    tl.store(draws.slot + logit_row, slot, logit_row >= 0)
    tl.store(draws.output_index + logit_row, place + 1 - tl.load(slots.prompt_lengths + slot), logit_row >= 0)
    tl.store(
        draws.given + logit_row, tl.load(slots.tokens + slot * widths.tokens + index + 1, scored, -1), logit_row >= 0
    )
    step = tl.where(is_draft, node, -1)
    while tl.max(step) >= 0:
        depth -= 1
        token = tl.load(slots.draft_tokens + slot * widths.nodes + step, step >= 0, 0)
        tl.store(draws.path + logit_row * widths.nodes + depth, token, step >= 0)
        step = tl.load(slots.draft_parents + slot * widths.nodes + step, step >= 0, -1)


@implements(Kernels.limit_tokens)
def limit_tokens(tokens: Tensor, limit: int, stand_in: int, out: Tensor) -> None:
    _limit_tokens[(ceil_div(len(tokens), _ROWS.value),)](tokens, out, len(tokens), limit, stand_in)


@varying("count")
def _limit_tokens(tokens: Value, out: Value, count: Value, LIMIT: tl.constexpr, STAND_IN: tl.constexpr) -> None:
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    token = tl.load(tokens + row, row < count, 0)
    tl.store(out + row, tl.where(token < LIMIT, token, STAND_IN), row < count)


@implements(Kernels.commit)
def commit(slots: Slots, entries: Entries, samples: Samples, moves: Moves) -> None:
    block = padded(slots.draft_tokens.shape[1], 32)
    _commit[(len(entries.slot),)](slots, entries, samples, moves, _widths(slots), block, num_warps=1)


@Kernel
def _commit(slots: Value, entries: Value, samples: Value, moves: Value, widths: Value, BLOCK: tl.constexpr) -> None:
    entry, nodes = tl.program_id(0), tl.arange(0, BLOCK)
    if entry < tl.load(entries.size):
        slot, root = tl.load(entries.slot + entry), tl.load(entries.first_logit + entry)
        length = tl.load(slots.lengths + slot)
        path = tl.full([BLOCK], -1, tl.int32)  # the accepted node at each depth
        if root >= 0:
            drafted = nodes < tl.load(entries.num_drafts + entry)
            guesses = tl.load(slots.draft_tokens + slot * widths.nodes + nodes, drafted, -1)
            parents = tl.load(slots.draft_parents + slot * widths.nodes + nodes, drafted, -1)
            accepted, depth, node = tl.zeros_like(nodes), tl.zeros_like(root), tl.zeros_like(root) - 1
            while node < BLOCK:
                token = tl.load(samples.token + root + 1 + node)
                tl.store(slots.tokens + slot * widths.tokens + length + depth, token)
                node = tl.min(tl.where((parents == node) & (guesses == token), nodes, BLOCK))
                accepted |= (nodes == node).to(tl.int32)
                path = tl.where((nodes == depth) & (node < BLOCK), node, path)
                depth += 1
            tl.store(slots.lengths + slot, length + depth)
            tl.store(samples.accepted + root, 1)
            tl.store(samples.accepted + root + 1 + nodes, accepted, drafted)
        move = entry * widths.nodes + nodes
        tl.store(moves.source + move, tl.where(path >= 0, length + path, -1), nodes < widths.nodes)
        tl.store(moves.target + move, length + nodes, path >= 0)


@implements(Kernels.move_cells)
def move_cells(cache: KVCache, page_table: Tensor, entries: Entries, moves: Moves) -> None:
    (count, width), (layers, _, heads, _, _) = moves.source.shape, cache.keys.shape
    keys, values = (
        (x, x.stride(0), tl.constexpr(x.stride(1)), tl.constexpr(x.shape[4])) for x in (cache.keys, cache.values)
    )
    block = padded(heads * max(cache.keys.shape[4], cache.values.shape[4]))
    _move_cells[(count, layers)](keys, values, page_table, entries, moves, page_table.stride(0), width, heads, block)


@Kernel
def _move_cells(
    keys: Value, values: Value, page_table: Value, entries: Value, moves: Value, table_stride: Value,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A thread has the same part of every cell, so the moves keep their order without a barrier."""
    entry = tl.program_id(0)
    if entry < tl.load(entries.size):
        table = page_table + tl.load(entries.slot + entry) * table_stride
        move, source = tl.zeros_like(entry), tl.load(moves.source + entry * WIDTH)
        while source >= 0:
            target = tl.load(moves.target + entry * WIDTH + move)
            if source != target:
                read = tl.load(table + source // PAGE).to(tl.int64), source % PAGE
                write = tl.load(table + target // PAGE).to(tl.int64), target % PAGE
                _move_cell(keys, read, write, HEADS, BLOCK)
                _move_cell(values, read, write, HEADS, BLOCK)
            move += 1
            source = tl.load(moves.source + entry * WIDTH + move, move < WIDTH, -1)


@triton.jit
def _move_cell(x: Value, read: Value, write: Value, HEADS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """`x` is (data, layer stride, page stride, dim), and a cell is (page, offset)."""
    part, layer = tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    own, inside = x[0] + layer * x[1] + part // x[3] * PAGE * x[3] + part % x[3], part < HEADS * x[3]
    cell = tl.load(own + (read[0] * x[2] + read[1] * x[3]), inside)
    tl.store(own + (write[0] * x[2] + write[1] * x[3]), cell, inside)


@implements(Kernels.copy_pages)
def copy_pages(pool: Tensor, copies: PageCopies) -> None:
    words = pool.view(torch.int32)
    programs = min(_COPY_PROGRAMS, ceil_div(words.shape[1], _COPIED.value))
    _copy_pages[(len(copies.source), programs)](words, copies, words.shape[1], words.stride(0), programs)


@Kernel
def _copy_pages(pool: Value, copies: Value, SIZE: tl.constexpr, STRIDE: tl.constexpr, PROGRAMS: tl.constexpr) -> None:
    copy = tl.program_id(0)
    if copy < tl.load(copies.size):
        source = pool + tl.load(copies.source + copy).to(tl.int64) * STRIDE
        target = pool + tl.load(copies.target + copy).to(tl.int64) * STRIDE
        for start in range(0, SIZE, PROGRAMS * _COPIED):
            part = start + tl.program_id(1) * _COPIED + tl.arange(0, _COPIED)
            tl.store(target + part, tl.load(source + part, part < SIZE), part < SIZE)
