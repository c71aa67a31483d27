"""States and logs, which lie in pages, in runs of PANEL values that never straddle two."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value, ceil_div
from headlong.kernels.cuda.launching import chained, varying, wait_and_release
from headlong.kernels.cuda.ops import implements
from headlong.kernels.data import PANEL, Batch, Entries, Folds, LayerState, Moves, Rows, Slots
from headlong.kernels.interface import Kernels

_PANEL = tl.constexpr(PANEL)
SPAN = tl.constexpr(512)  # values that one program copies or convolves
_ROWS = tl.constexpr(128)


class _Memory(NamedTuple):
    pool: Tensor
    page_table: Tensor
    checkpoint_table: Tensor
    previous: Tensor
    page_width: tl.constexpr
    table_stride: tl.constexpr
    checkpoint_stride: tl.constexpr
    entry_size: tl.constexpr


def state_arguments(state: LayerState) -> tuple[_Memory, Folds, int, int]:
    """The offsets are passed in panels and are not specialized, so that all layers share one compiled kernel."""
    sizes = state.pool.stride(0), state.page_table.stride(0), state.checkpoint_table.stride(0), state.entry_size
    memory = _Memory(state.pool, state.page_table, state.checkpoint_table, state.previous, *map(tl.constexpr, sizes))
    return memory, state.folds, state.offset // PANEL, state.log_offset // PANEL


by_layer = varying("offset", "log_offset")


@triton.jit
def locate(memory: Value, pages: Value, first: Value, within: Value, size: Value, MOST: tl.constexpr) -> Value:
    """Pointers to values `within` the `size`, at most MOST, that start at `first` in a sequence's pages.

    It reads their few page numbers as scalars, since a tile of them would pass through shared memory.
    """
    skipped = first // memory.page_width
    pages, first = pages + skipped, first - skipped * memory.page_width  # `%` would hide its alignment from Triton
    number, page = (first + within) // memory.page_width, tl.load(pages) + 0 * within
    for later in tl.static_range(1, (MOST - 2) // memory.page_width + 2):
        own = tl.load(pages + later, first + size > later * memory.page_width, 0)
        page = tl.where(number == later, own - later, page)
    return memory.pool + page.to(tl.int64) * memory.page_width + (first + within)


@triton.jit
def locate_span(memory: Value, pages: Value, first: Value, size: Value) -> Value:
    return locate(memory, pages, first, tl.arange(0, SPAN), tl.minimum(size, SPAN), SPAN)


@implements(Kernels.plan_folds)
def plan_folds(slots: Slots, entries: Entries, rows: Rows, folds: Folds, previous: Tensor) -> None:
    count, stride = len(rows.slot), slots.draft_parents.stride(0)
    _plan_folds[(ceil_div(count, _ROWS.value),)](slots.draft_parents, entries, rows, folds, previous, count, stride)


@varying("num_rows")
def _plan_folds(
    parents: Value, entries: Value, rows: Value, folds: Value, previous: Value, num_rows: Value, STRIDE: tl.constexpr
) -> None:
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    entry, slot = tl.load(rows.entry + row, row < num_rows, -1), tl.load(rows.slot + row, row < num_rows, -1)
    live = entry >= 0
    first_row, known = tl.load(entries.first_row + entry, live, 0), tl.load(entries.num_known + entry, live, 0)
    node, leads = row - first_row - known, live & (row == first_row)
    parent = first_row + known + tl.load(parents + slot * STRIDE + node, live & (node >= 0), 0)
    tl.store(previous + row, tl.where(live & ~leads, tl.where(node >= 0, parent, row - 1), -1), row < num_rows)

    first = tl.load(rows.cell + row, leads, 0)
    certain = first + known - (known == tl.load(entries.backlog + entry, leads, 0)).to(tl.int32)
    stop = tl.minimum(certain, tl.load(folds.limit + slot, leads, 0))
    start, armed = tl.load(folds.stop + slot, leads, 0), tl.load(folds.armed + slot, leads, 0)
    lag = tl.load(folds.lag + slot, leads, 0)
    tl.debug_barrier()  # several threads may hold one row
    tl.store(folds.start + slot, start, leads)
    tl.store(folds.stop + slot, stop, leads & (stop >= first) & (stop - start > lag))
    tl.store(folds.checkpoint + slot, tl.where(armed <= stop, armed, 0), leads)
    tl.store(folds.armed + slot, 0, leads & (armed <= stop))


@implements(Kernels.move_log)
def move_log(state: LayerState, entries: Entries, moves: Moves) -> None:
    count, width = moves.source.shape
    _move_log[(count, min(64, ceil_div(state.entry_size, SPAN.value)))](*state_arguments(state), entries, moves, width)


@by_layer
def _move_log(
    memory: Value, folds: Value, offset: Value, log_offset: Value, entries: Value, moves: Value, WIDTH: tl.constexpr
) -> None:
    """A thread has the same part of every log entry, so the moves keep their order without a barrier."""
    entry = tl.program_id(0)
    if entry < tl.load(entries.size):
        slot = tl.load(entries.slot + entry)
        pages, stop = memory.page_table + slot * memory.table_stride, tl.load(folds.stop + slot)
        move, source = tl.zeros_like(entry), tl.load(moves.source + entry * WIDTH)
        while source >= 0:
            target = tl.load(moves.target + entry * WIDTH + move)
            at = tl.where(source == target, memory.entry_size, tl.program_id(1) * SPAN)
            while at < memory.entry_size:
                left, flat = (
                    memory.entry_size - at,
                    log_offset * _PANEL + tl.multiple_of(at, _PANEL) - stop * memory.entry_size,
                )
                inside = tl.arange(0, SPAN) < left
                moved = tl.load(locate_span(memory, pages, flat + source * memory.entry_size, left), inside)
                tl.store(locate_span(memory, pages, flat + target * memory.entry_size, left), moved, inside)
                at += tl.num_programs(1) * SPAN
            move += 1
            source = tl.load(moves.source + entry * WIDTH + move, move < WIDTH, -1)


class Progress(NamedTuple):
    """An entry's state has `start` tokens and will have `stop`. Its log has those before `first`, then its rows."""

    pages: Value
    checkpoint_pages: Value
    start: Value
    stop: Value
    checkpoint: Value
    first: Value
    end: Value  # of its known tokens
    last: Value  # of its draft, whose nodes go on from `end`
    to_row: Value  # added to an index


@triton.jit
def progress_of(memory: Value, folds: Value, entries: Value, rows: Value, entry: Value) -> Value:
    slot, first_row = tl.load(entries.slot + entry), tl.load(entries.first_row + entry)
    known, nodes = tl.load(entries.num_known + entry), tl.load(entries.num_drafts + entry)
    first = tl.load(rows.cell + first_row)
    return Progress(
        memory.page_table + slot * memory.table_stride,
        memory.checkpoint_table + slot * memory.checkpoint_stride,
        tl.load(folds.start + slot),
        tl.load(folds.stop + slot),
        tl.load(folds.checkpoint + slot),
        first,
        first + known,
        first + known + nodes,
        (first_row - first).to(tl.int64),
    )


@triton.jit
def log_rows(
    memory: Value, log_offset: Value, progress: Value, x: Value, stride: Value, WIDTH: tl.constexpr
) -> None:  # fmt: skip
    """Copies this program's columns of the rows that are not folded into the log. The grid's last axis shares them."""
    at = tl.program_id(1) * SPAN
    column, first = at + tl.arange(0, SPAN), tl.maximum(progress.first, progress.stop)
    for index in range(first + tl.program_id(2), progress.last, tl.num_programs(2)):
        row = tl.load(x + (progress.to_row + index) * stride + column, column < WIDTH)
        logged = log_offset * _PANEL + (-progress.stop + index) * memory.entry_size + at
        tl.store(locate_span(memory, progress.pages, logged, WIDTH - at), row.to(tl.float32), column < WIDTH)


def write_log(by_row: Tensor, state: LayerState, batch: Batch) -> None:
    (count, width), common = by_row.shape, (*state_arguments(state), batch.entries, batch.rows)
    grid = min(count, len(batch.entries.slot)), ceil_div(width, SPAN.value), 4 if batch.has_drafts else 1
    _write_log[grid](*common, by_row, by_row.stride(0), width, **chained(by_row))


@by_layer
def _write_log(
    memory: Value, folds: Value, offset: Value, log_offset: Value, entries: Value, rows: Value, x: Value, stride: Value,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) < tl.load(entries.size):
        progress = progress_of(memory, folds, entries, rows, tl.program_id(0))
        wait_and_release()
        log_rows(memory, log_offset, progress, x, stride, WIDTH)
    else:
        wait_and_release()
