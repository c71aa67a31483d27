"""Linear attention: the gated delta rule and Mamba-2. A program runs an entry's tokens through one tile, in order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from headlong.kernels.cuda.attention.reading import is_single_row
from headlong.kernels.cuda.common import Value, ceil_div, new_rows, padded
from headlong.kernels.cuda.launching import INTERPRETED, Kernel, chained, varying, wait_and_release
from headlong.kernels.cuda.ops import implements
from headlong.kernels.cuda.recurrent.prefill import GROUP, run_groups
from headlong.kernels.cuda.recurrent.states import locate, progress_of, state_arguments, write_log
from headlong.kernels.cuda.recurrent.tile import (
    BY_COLUMN,
    COLUMNS,
    RUN,
    Buffers,
    HeadShape,
    advance,
    fold,
    own_tile,
    relabel,
)
from headlong.kernels.data import PANEL, Batch, LayerState, Recurrence
from headlong.kernels.interface import Kernels

_PANEL = tl.constexpr(PANEL)
_SINGLE_REGISTERS = 96  # a single row waits for memory, so many programs should run at once
_CHUNK_REGISTERS = 255
_BY_THREAD = tl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@implements(Kernels.recur)
def recur(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    strengths: Tensor | None,
    recurrence: Recurrence,
    state: LayerState,
    batch: Batch,
) -> Tensor:
    (count, key_heads, key_dim), (_, heads, value_dim) = keys.shape, values.shape
    first_decay = key_heads * key_dim
    first_update = first_decay + steps.shape[1]
    tokens, scaled = (
        keys.new_empty(count, ceil_div(width, 32) * 32, dtype=torch.float32)[:, :width]  # in whole cache lines
        for width in (first_update + heads * value_dim, first_decay + heads + key_heads)
    )
    sizes = key_heads, key_dim, padded(key_dim, RUN.value), heads, value_dim, steps.shape[1] // heads
    layout = first_decay, first_update, tokens.stride(0), scaled.stride(0), *values.stride()[:2]
    shape = HeadShape(*map(tl.constexpr, (*sizes, *layout, strengths is not None)))
    inputs = [(x, *x.stride()[:-1]) for x in (queries, keys, steps, steps if strengths is None else strengths)]
    _prepare[(count, ceil_div(heads, PANEL))](
        *inputs, recurrence.rates, recurrence.step_bias, *recurrence.step_limits, tokens, scaled, shape, **chained(keys)
    )
    out = new_rows(values, count, heads * value_dim)
    common = *state_arguments(state), batch.entries, batch.rows, Buffers(tokens, scaled, values, out), recurrence.skip
    grid = heads * ceil_div(value_dim, COLUMNS.value), min(count, len(batch.entries.slot))
    options = chained(keys) | {"enable_fp_fusion": False}
    if batch.has_chunks:
        _recur[grid](*common, shape, False, batch.has_drafts, maxnreg=_CHUNK_REGISTERS, **options)
    if batch.has_singles:
        _recur[grid](*common, shape, True, False, maxnreg=_SINGLE_REGISTERS if key_dim <= 128 else None, **options)
    write_log(tokens, state, batch)
    return out


@triton.jit
def _softplus(x: Value) -> Value:
    """log(1 + e^x), with log(1 + e) = 2 atanh(e / (2 + e)), which stays exact for small e."""
    e = tl.exp(-tl.abs(x))
    t = e / (2 + e)
    series = tl.full(x.shape, 2 / 15, tl.float32)
    for power in tl.static_range(13, 0, -2):
        series = series * (t * t) + 2 / power
    return series * t + tl.where(x < 0, 0.0, x)


@Kernel
def _prepare(
    queries: Value, keys: Value, steps: Value, strengths: Value, rates: Value, step_bias: Value, least: Value,
    most: Value, tokens: Value, scaled: Value, shape: Value,
) -> None:  # fmt: skip
    """Fills a row's keys and decays in `tokens`, and its queries, factors and overlaps in `scaled`."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PANEL + tl.arange(0, _PANEL)[:, None]
    channel = tl.arange(0, shape.key_block)[None, :]
    tokens, scaled = tokens + row * shape.token_stride, scaled + row * shape.scaled_stride
    wait_and_release()
    inside = (head < shape.key_heads) & (channel < shape.key_dim)
    query = tl.load(queries[0] + row * queries[1] + head * queries[2] + channel, inside, 0.0).to(tl.float32)
    key = tl.load(keys[0] + row * keys[1] + head * keys[2] + channel, inside, 0.0).to(tl.float32)
    if shape.is_delta:
        query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + 1e-6) * shape.key_dim)
        key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + 1e-6)
    tl.store(scaled + head * shape.key_dim + channel, query, inside)
    tl.store(tokens + head * shape.key_dim + channel, key, inside)
    overlap = tl.sum(query * key, 1, keep_dims=True)
    tl.store(scaled + shape.first_decay + shape.heads + head, overlap, head < shape.key_heads)

    step, live = head, head < shape.heads
    if shape.decays > 1:
        step, live = head * shape.decays + channel, live & (channel < shape.decays)
    size = tl.load(steps[0] + row * steps[1] + step, live, 0.0).to(tl.float32) + tl.load(step_bias + step, live, 0.0)
    size = _softplus(size)
    size = tl.where(size < least, least, tl.where(size > most, most, size))
    tl.store(tokens + shape.first_decay + step, tl.exp(-tl.load(rates + head, head < shape.heads, 0.0) * size), live)
    if shape.is_delta:
        size = tl.sigmoid(tl.load(strengths[0] + row * strengths[1] + head, head < shape.heads, 0.0).to(tl.float32))
    tl.store(scaled + shape.first_decay + head, size, head < shape.heads)


@varying("offset", "log_offset", is_gluon=True)
def _recur(
    memory: Value, folds: Value, offset: Value, log_offset: Value, entries: Value, rows: Value, buffers: Value,
    skip: Value, shape: Value, SINGLES: tl.constexpr, HAS_DRAFTS: tl.constexpr,
) -> None:  # fmt: skip
    """Runs the entries that have a single row, or else the others."""
    entry, tile = tl.program_id(1), own_tile(shape)
    if (entry >= tl.load(entries.size)) | (is_single_row(entries, entry) != SINGLES):
        wait_and_release()
        return
    pages, checkpoint_pages, start, stop, checkpoint, first, end, last, to_row = progress_of(
        memory, folds, entries, rows, entry
    )
    # Earlier steps wrote the state and the log, so they can be read before this step's rows are ready.
    matrix = [
        tl.load(_state_at(memory, pages, offset, tile, own, shape), _inside(tile, own, shape) & (start > 0), 0.0)
        for own in tile.channels
    ]
    if not INTERPRETED:
        _prefetch_log(memory, pages, log_offset, first - start, tile, shape)
    wait_and_release()

    index = start
    while index <= end:
        if (index == stop) & (stop > start):
            _store(matrix, memory, pages, offset, tile, shape)
        if (index == checkpoint) & (checkpoint > 0):
            _store(matrix, memory, checkpoint_pages, offset, tile, shape)
        groups = (tl.where((index < checkpoint) & (checkpoint < stop), checkpoint, stop) - index) // GROUP
        if index < first:
            logged = log_offset * _PANEL + (index - start) * memory.entry_size
            matrix = _fold_logged(matrix, memory, pages, logged, tile, shape)
        elif not (SINGLES or INTERPRETED) and groups > 0:
            matrix = run_groups(matrix, buffers, skip, index + to_row, groups, tile, shape)
            index += groups * GROUP - 1
        elif index < end:
            matrix = _run_row(matrix, buffers, skip, index + to_row, tile, shape)
        index += 1
    if HAS_DRAFTS:
        root = matrix
        for node in range(end, last):
            row = to_row + node
            if tl.load(memory.previous + row) != row - 1:
                matrix = _fold_path(root, buffers.tokens, memory.previous, to_row + end - 1, row, tile, shape)
            matrix = _run_row(matrix, buffers, skip, row, tile, shape)


@triton.jit
def _run_row(matrix: Value, buffers: Value, skip: Value, row: Value, tile: Value, shape: Value) -> Value:
    """Also stores the row's update, for the log and for a draft's other branches."""
    tokens, scaled = buffers.tokens + row * shape.token_stride, buffers.scaled + row * shape.scaled_stride
    value = buffers.inputs + row * shape.value_stride + tile.head * shape.value_head_stride + tile.column
    token = (
        _load_channels(tokens + tile.key_head * shape.key_dim, tile, shape),
        _load_channels(scaled + tile.key_head * shape.key_dim, tile, shape),
        _load_decay(tokens, tile, shape),
        tl.load(value, tile.column < shape.value_dim, 0.0).to(tl.float32),
        tl.load(scaled + shape.first_decay + tile.head),
        tl.load(scaled + shape.first_decay + shape.heads + tile.key_head),
    )
    matrix, update, result = advance(matrix, token, skip, tile, shape)
    column = relabel(tile.column, BY_COLUMN)
    at, inside = tile.head * shape.value_dim + column, column < shape.value_dim
    tl.store(tokens + shape.first_update + at, relabel(update, BY_COLUMN), inside)
    tl.store(buffers.out + row * (shape.heads * shape.value_dim) + at, relabel(result, BY_COLUMN), inside)
    return matrix


@triton.jit
def _fold_logged(matrix: Value, memory: Value, pages: Value, logged: Value, tile: Value, shape: Value) -> Value:
    """`logged` is where the token's log entry starts among the pages."""
    key = _read_channels(memory, pages, logged + tile.key_head * shape.key_dim, tile, shape)
    first_decay = logged + shape.first_decay + tile.head * shape.decays
    if shape.decays > 1:
        decay = _read_channels(memory, pages, first_decay, tile, shape)
    else:
        decay = tl.load(locate(memory, pages, first_decay, 0, 1, 1))
    first_update = logged + shape.first_update + tile.head * shape.value_dim
    updates = locate(memory, pages, first_update, tile.column, shape.value_dim, shape.value_dim)
    return fold(matrix, key, decay, tl.load(updates, tile.column < shape.value_dim, 0.0), shape)


@triton.jit
def _fold_path(
    matrix: Value, tokens: Value, previous: Value, done: Value, row: Value, tile: Value, shape: Value
) -> Value:
    """From the state after the root's row, `done`, to the state before a draft node's."""
    tl.debug_barrier()  # other threads stored the ancestors' updates
    while done != tl.load(previous + row):
        child = tl.load(previous + row)
        while tl.load(previous + child) != done:
            child = tl.load(previous + child)
        done = child.to(tl.int64)
        token = tokens + done * shape.token_stride
        key = _load_channels(token + tile.key_head * shape.key_dim, tile, shape)
        at = token + shape.first_update + tile.head * shape.value_dim + tile.column
        update = tl.load(at, tile.column < shape.value_dim, 0.0)
        matrix = fold(matrix, key, _load_decay(token, tile, shape), update, shape)
    return matrix


@triton.jit
def _load_channels(start: Value, tile: Value, shape: Value) -> Value:
    return [tl.load(start + own, own < shape.key_dim, 0.0) for own in tile.channels]


@triton.jit
def _load_decay(token: Value, tile: Value, shape: Value) -> Value:
    start = token + shape.first_decay + tile.head * shape.decays
    return _load_channels(start, tile, shape) if shape.decays > 1 else tl.load(start)


@triton.jit
def _read_channels(memory: Value, pages: Value, first: Value, tile: Value, shape: Value) -> Value:
    return [
        tl.load(locate(memory, pages, first, own, shape.key_dim, shape.key_dim), own < shape.key_dim, 0.0)
        for own in tile.channels
    ]


@triton.jit
def _inside(tile: Value, channel: Value, shape: Value) -> Value:
    return (tile.column < shape.value_dim) & (channel < shape.key_dim)


@triton.jit
def _state_at(memory: Value, pages: Value, offset: Value, tile: Value, channel: Value, shape: Value) -> Value:
    SIZE: tl.constexpr = shape.value_dim * shape.key_dim
    return locate(memory, pages, offset * _PANEL + tile.head * SIZE, tile.column * shape.key_dim + channel, SIZE, SIZE)


@triton.jit
def _store(matrix: Value, memory: Value, pages: Value, offset: Value, tile: Value, shape: Value) -> None:
    for run in tl.static_range(len(matrix)):
        own = tile.channels[run]
        tl.store(_state_at(memory, pages, offset, tile, own, shape), matrix[run], _inside(tile, own, shape))


@triton.jit
def _prefetch_log(memory: Value, pages: Value, log_offset: Value, count: Value, tile: Value, shape: Value) -> None:
    """Brings the tile's part of the first four log entries into L2, or each fold would wait for memory in turn.

    A warp takes an entry, and a thread 32 bytes: 16 threads of the key, 8 of the update, and 8 of the decay.
    """
    thread = gl.arange(0, 128, _BY_THREAD)
    number, at = thread // 32, thread % 32 * 8
    key = tile.key_head * shape.key_dim + at % shape.key_dim
    update = shape.first_update + tile.head * shape.value_dim + (tile.first_column + at % COLUMNS) % shape.value_dim
    flat = tl.where(at < 128, key, tl.where(at < 192, update, shape.first_decay + tile.head * shape.decays))
    flat += log_offset * _PANEL + number * memory.entry_size
    page = tl.load(pages + flat // memory.page_width, number < count, 0).to(tl.int64)
    address = (memory.pool + page * memory.page_width + flat % memory.page_width).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1)
