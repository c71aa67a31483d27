"""A learned drafter's ops: following a step, expanding draft trees and selecting their nodes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import INF, PAGE, Value, ceil_div, padded
from headlong.kernels.cuda.launching import varying
from headlong.kernels.cuda.ops import implements
from headlong.kernels.data import BRANCHES, LEAST_LOGPROB, MOST_LOGPROB, ExpansionState, Rows, Slots
from headlong.kernels.interface import Kernels

_BLOCK = tl.constexpr(128)
_BRANCHES, _LEVEL = tl.constexpr(BRANCHES), tl.constexpr(BRANCHES**2)  # the most children of a row, and of a level
_LEAST, _MOST = tl.constexpr(LEAST_LOGPROB), tl.constexpr(MOST_LOGPROB)


@implements(Kernels.follow)
def follow(slots: Slots, rows: Rows, accepted: Tensor, vocab_size: int, tokens: Tensor, ends: Tensor) -> None:
    count = len(rows.slot)
    _follow[(ceil_div(count, _BLOCK.value),)](
        slots, rows, accepted, tokens, ends, count, vocab_size, slots.tokens.shape[1]
    )


@varying("count")
def _follow(
    slots: Value, rows: Value, accepted: Value, tokens: Value, ends: Value, count: Value,
    VOCAB: tl.constexpr, LENGTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.minimum(tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK), count - 1)
    slot, place = tl.load(rows.slot + row), tl.load(rows.place + row)
    following = tl.load(slots.tokens + tl.maximum(slot, 0) * LENGTH + tl.minimum(place + 1, LENGTH - 1))
    on_path = tl.load(rows.cell + row) < tl.load(rows.visible + row)
    on_path |= tl.load(accepted + tl.maximum(tl.load(rows.logit_row + row), 0)) == 1
    tl.store(tokens + row, tl.where(following < VOCAB, following, 0))
    tl.store(ends + row, tl.where(on_path & (place == tl.load(slots.lengths + tl.maximum(slot, 0)) - 2), slot, -1))


class _LevelShape(NamedTuple):
    rows: tl.constexpr  # of a level
    ranked: tl.constexpr
    vocab: tl.constexpr
    spare_pages: tl.constexpr
    table_stride: tl.constexpr


def _shape(tree_state: ExpansionState) -> _LevelShape:
    sizes = (
        len(tree_state.source),
        tree_state.token.shape[1],
        len(tree_state.vocabulary),
        tree_state.spare_pages.shape[1],
    )
    return _LevelShape(*map(tl.constexpr, (*sizes, tree_state.page_table.stride(0))))


@implements(Kernels.branch)
def branch(tree_state: ExpansionState, slots: Slots, page_table: Tensor, rows: Rows, level: int, width: int) -> None:
    count, words = rows.ancestors.shape
    _branch[(ceil_div(count, width),)](
        tree_state,
        slots,
        page_table,
        rows,
        count,
        level,
        width,
        page_table.stride(0),
        _shape(tree_state),
        words,
        padded(words),
    )


@varying("num_rows", "level", "width")
def _branch(
    tree_state: Value, slots: Value, page_table: Value, rows: Value, num_rows: Value, level: Value, width: Value,
    table_stride: Value, shape: Value, WORDS: tl.constexpr, BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    member, origin = tl.program_id(0), tl.arange(0, _LEVEL)
    if member < tl.load(tree_state.size):
        slot = tl.load(tree_state.members + member)
        cached = tl.maximum(tl.load(slots.lengths + slot) - 1, 1)
        pages, table = tl.cdiv(cached, PAGE), tree_state.page_table + member * shape.table_stride
        for start in range(0, pages + shape.spare_pages, _BLOCK):
            page = start + tl.arange(0, _BLOCK)
            is_spare = (page >= pages) & (page < pages + shape.spare_pages)
            spare = tl.load(tree_state.spare_pages + member * shape.spare_pages + page - pages, is_spare, 0)
            own = tl.load(page_table + slot * table_stride + page, page < pages, 0)
            tl.store(table + page, own + spare, page < pages + shape.spare_pages)

        score, token, _ = _children(tree_state, member, level - 1, origin, width, shape)
        place = _count_ahead(score, origin, score, origin)
        row, kept, parent = member * width + place, place < width, origin // _BRANCHES
        position = tl.minimum(cached - 1 + level + tl.load(slots.position_shifts + slot), tree_state.num_positions - 1)
        tl.store(tree_state.score + level * shape.rows + row, score, kept)
        tl.store(tree_state.origin + level * shape.rows + row, origin, kept)
        tl.store(tree_state.source + row, tl.where(level > 1, member * width, member) + parent, kept)
        tl.store(tree_state.owner + row, slot, kept)
        tl.store(rows.token + row, token, kept)
        tl.store(rows.slot + row, member, kept)
        tl.store(rows.entry + row, member, kept)
        tl.store(rows.visible + row, cached, kept)
        tl.store(rows.cell + row, pages * PAGE + (level - 1) * width + place, kept)
        tl.store(rows.place + row, cached - 1 + level, kept)
        tl.store(rows.position + row, position, kept)

        word, ancestors = tl.arange(0, BLOCK_WORDS)[None, :], tl.zeros([_LEVEL, BLOCK_WORDS], tl.int32)
        for up in range(level):
            above = level - up
            bit = (pages * PAGE - cached + (above - 1) * width + place)[:, None]
            ancestors |= (bit >> 5 == word).to(tl.int32) << (bit & 31)
            place = parent
            parent = (
                tl.load(tree_state.origin + (above - 1) * shape.rows + member * width + place, kept, 0) // _BRANCHES
            )
        tl.store(rows.ancestors + row[:, None] * WORDS + word, ancestors, kept[:, None] & (word < WORDS))
    else:
        padding = member * width + origin
        tl.store(rows.slot + padding, -1, (origin < width) & (padding < num_rows))
        tl.store(rows.entry + padding, -1, (origin < width) & (padding < num_rows))


@implements(Kernels.anchor)
def anchor(tree_state: ExpansionState, slots: Slots, rows: Rows, width: int, vocab_size: int) -> None:
    count = len(rows.slot)
    _anchor[(ceil_div(count, _BLOCK.value),)](tree_state, slots, rows, count, width, vocab_size, slots.tokens.stride(0))


@varying("count", "width")
def _anchor(
    tree_state: Value, slots: Value, rows: Value, count: Value, width: Value, VOCAB: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    live = (row < count) & (row // width < tl.load(tree_state.size))
    slot = tl.load(tree_state.members + row // width, live, 0)
    cached = tl.maximum(tl.load(slots.lengths + slot) - 1, 1)
    token = tl.load(slots.tokens + slot * STRIDE + cached)
    position = tl.minimum(cached + tl.load(slots.position_shifts + slot), tree_state.num_positions - 1)
    tl.store(rows.slot + row, tl.where(live, slot, -1), row < count)
    tl.store(rows.entry + row, tl.where(live, row // width, -1), row < count)
    tl.store(rows.visible + row, cached, live)
    tl.store(rows.cell + row, cached - 1, live)
    tl.store(rows.place + row, cached - 1, live)
    tl.store(rows.token + row, tl.where(token < VOCAB, token, 0), live)
    tl.store(rows.position + row, position, live)


@implements(Kernels.select_nodes)
def select_nodes(tree_state: ExpansionState, slots: Slots, logprobs: Tensor, depth: int, width: int) -> None:
    nodes, stride = logprobs.shape[1], slots.draft_tokens.stride(0)
    _select_nodes[(len(tree_state.members), depth)](
        tree_state, slots, logprobs, width, _shape(tree_state), nodes, stride
    )


@varying("width")
def _select_nodes(
    tree_state: Value,
    slots: Value,
    logprobs: Value,
    width: Value,
    shape: Value,
    NODES: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """A program takes one level of one sequence, and ranks its nodes and their parents among those of all levels."""
    member, level, origin = tl.program_id(0), tl.program_id(1), tl.arange(0, _LEVEL)
    if member < tl.load(tree_state.size):
        score, token, logprob = _children(tree_state, member, level, origin, width, shape)
        row, is_below = level * shape.rows + member * width + origin // _BRANCHES, (level > 0) & (score > -INF)
        parent_score = tl.load(tree_state.score + row, is_below, 0.0)
        parent_id = (level - 1) * _LEVEL + tl.load(tree_state.origin + row, is_below, 0)
        number, parent = tl.zeros_like(origin), tl.zeros_like(origin)
        for other in range(tl.num_programs(1)):
            rivals = _children(tree_state, member, other, origin, width, shape)[0]
            number += _count_ahead(score, level * _LEVEL + origin, rivals, origin + other * _LEVEL)
            parent += _count_ahead(parent_score, parent_id, rivals, origin + other * _LEVEL)
        node, kept = tl.load(tree_state.members + member) * STRIDE + number, (score > -INF) & (number < NODES)
        tl.store(slots.draft_tokens + node, token, kept)
        tl.store(slots.draft_parents + node, tl.where(level > 0, parent, -1), kept)
        tl.store(logprobs + member * NODES + number, logprob, kept)


@triton.jit
def _children(tree_state: Value, member: Value, level: Value, origin: Value, width: Value, shape: Value) -> Value:
    """The score, token and log-prob of each child. One that does not exist scores -inf."""
    parents, rank = tl.where(level > 0, width, 1), origin % _BRANCHES
    row = level * shape.rows + member * parents + origin // _BRANCHES
    exists = origin // _BRANCHES < parents
    logprob = tl.load(tree_state.logprob + row * shape.ranked + rank, exists, 0.0)
    logprob = tl.where(logprob > _LEAST, tl.minimum(logprob, _MOST), _LEAST)
    column = tl.minimum(
        tl.maximum(tl.load(tree_state.token + row * shape.ranked + rank, exists, 0), 0), shape.vocab - 1
    )
    score = logprob + tl.load(tree_state.score + row, exists & (level > 0), 0.0)
    return tl.where(exists, score, -INF), tl.load(tree_state.vocabulary + column), logprob


@triton.jit
def _count_ahead(score: Value, id: Value, rivals: Value, rival_ids: Value) -> Value:
    tied = (rivals[None, :] == score[:, None]) & (rival_ids[None, :] < id[:, None])
    return tl.sum(((rivals[None, :] > score[:, None]) | tied).to(tl.int32), 1)
