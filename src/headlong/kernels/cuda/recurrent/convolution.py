"""The short convolution."""

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value, ceil_div, new_rows
from headlong.kernels.cuda.launching import chained, varying, wait_and_release
from headlong.kernels.cuda.ops import implements
from headlong.kernels.cuda.recurrent.states import SPAN, by_layer, locate_span, log_rows, progress_of, state_arguments
from headlong.kernels.data import PANEL, Batch, LayerState
from headlong.kernels.interface import Kernels

_PANEL = tl.constexpr(PANEL)
_MANY_ROWS = 512  # from here on a program takes several rows, so that it reads the weights less often


@implements(Kernels.convolve)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: LayerState, batch: Batch, *, silu: bool) -> Tensor:
    """An entry's state may change only once all its rows have read it. If it has one row, one program does both."""
    (count, width), taps, out = x.shape, len(weight), new_rows(x, *x.shape)
    common = *state_arguments(state), batch.entries, batch.rows, x, x.stride(0), taps, width
    spans, each = ceil_div(width, SPAN.value), 8 if batch.has_chunks and count >= _MANY_ROWS else 1
    _convolve[(ceil_div(count, each), spans)](
        *common, weight, bias, out, count, each, silu, not batch.has_chunks, **chained(x)
    )
    if batch.has_chunks:
        _save[(min(count, len(batch.entries.slot)), spans)](*common, **chained(x))
    return out


@varying("offset", "log_offset", "num_rows")
def _convolve(
    memory: Value, folds: Value, offset: Value, log_offset: Value, entries: Value, rows: Value, x: Value, stride: Value,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, weight: Value, bias: Value, out: Value, num_rows: Value,
    ROWS: tl.constexpr, SILU: tl.constexpr, SAVES: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside, offsets = column < WIDTH, (offset, log_offset)
    biases = tl.zeros([SPAN], tl.float32) if bias is None else tl.load(bias + column, inside, 0.0)
    weights: Value = ()
    for tap in tl.static_range(TAPS):
        weights = weights + (tl.load(weight + tap * WIDTH + column, inside, 0.0),)  # noqa: RUF005 (Triton has no unpacking)
    for i in tl.static_range(ROWS):
        row = tl.minimum(tl.program_id(0) * ROWS + i, num_rows - 1)
        entry, place, seen = tl.load(rows.entry + row), tl.load(rows.place + row), row
        progress = progress_of(memory, folds, entries, rows, tl.maximum(entry, 0))
        if i == 0:
            wait_and_release()
        inputs: Value = ()
        for back in tl.static_range(TAPS):
            if seen >= 0:
                value = tl.load(x + seen.to(tl.int64) * stride + column, inside, 0.0).to(tl.float32)
                seen = tl.load(memory.previous + seen)
            else:
                value = _earlier_input(memory, offsets, progress, tl.where(entry < 0, -1, place - back), TAPS, WIDTH)
            inputs = inputs + (value,)  # noqa: RUF005
        total = biases
        for back in tl.static_range(TAPS):
            total = tl.fma(weights[TAPS - 1 - back], inputs[back], total)
        tl.store(out + row.to(tl.int64) * WIDTH + column, total * tl.sigmoid(total) if SILU else total, inside)
        if SAVES and entry >= 0:
            _save_entry(memory, offsets, progress, x, stride, TAPS, WIDTH)


@by_layer
def _save(
    memory: Value, folds: Value, offset: Value, log_offset: Value, entries: Value, rows: Value, x: Value, stride: Value,
    TAPS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) < tl.load(entries.size):
        progress = progress_of(memory, folds, entries, rows, tl.program_id(0))
        wait_and_release()
        _save_entry(memory, (offset, log_offset), progress, x, stride, TAPS, WIDTH)
    else:
        wait_and_release()


@triton.jit
def _save_entry(
    memory: Value, offsets: Value, progress: Value, x: Value, stride: Value, TAPS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """The checkpoint goes first, as it may read the old state, and the log last, as both may read it."""
    if progress.checkpoint > 0:
        _store(memory, offsets, progress, progress.checkpoint_pages, progress.checkpoint, x, stride, TAPS, WIDTH)
    if progress.stop > progress.start:
        _store(memory, offsets, progress, progress.pages, progress.stop, x, stride, TAPS, WIDTH)
    log_rows(memory, offsets[1], progress, x, stride, WIDTH)


@triton.jit
def _store(
    memory: Value, offsets: Value, progress: Value, pages: Value, count: Value, x: Value, stride: Value,
    TAPS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the state of `count` tokens: the inputs of their last TAPS - 1."""
    at = tl.program_id(1) * SPAN
    column = at + tl.arange(0, SPAN)
    inputs: Value = ()
    for tap in tl.static_range(TAPS - 1):
        index = count - (TAPS - 1) + tap
        if index < progress.first:
            value = _earlier_input(memory, offsets, progress, index, TAPS, WIDTH)
        else:
            value = tl.load(x + (index + progress.to_row) * stride + column, column < WIDTH, 0.0).to(tl.float32)
        inputs = inputs + (value,)  # noqa: RUF005
    tl.debug_barrier()  # another thread may have read what this one writes
    for tap in tl.static_range(TAPS - 1):
        target = locate_span(memory, pages, offsets[0] * _PANEL + tap * WIDTH + at, WIDTH - at)
        tl.store(target, inputs[tap], column < WIDTH)


@triton.jit
def _earlier_input(
    memory: Value, offsets: Value, progress: Value, index: Value, TAPS: tl.constexpr, WIDTH: tl.constexpr
) -> Value:
    """The input of a token before the step's rows: from the log, from the state, or zeros."""
    at, since = tl.program_id(1) * SPAN, index - progress.start
    first = tl.where(
        since >= 0, offsets[1] * _PANEL + since * memory.entry_size, offsets[0] * _PANEL + (since + TAPS - 1) * WIDTH
    )
    source = locate_span(memory, progress.pages, tl.where(index < 0, 0, first + at), WIDTH - at)
    return tl.load(source, (at + tl.arange(0, SPAN) < WIDTH) & (index >= 0), 0.0)
