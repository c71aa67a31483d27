"""The part of a linear attention state that one program holds in registers, and the update of one token.

The `matrix` is a tuple of tiles [columns, a run of channels]. A column belongs to 8 threads, so a sum over its
channels takes 3 shuffles. Every fma is spelled out and no other is fused, so all paths give the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from headlong.kernels.cuda.common import Value
from headlong.kernels.cuda.launching import INTERPRETED

COLUMNS, RUN = tl.constexpr(32), tl.constexpr(32)
TILE = tl.constexpr(gl.BlockedLayout([2, 4], [4, 8], [4, 1], [1, 0]))
BY_COLUMN = tl.constexpr(gl.BlockedLayout([2, 1], [4, 8], [4, 1], [1, 0]))  # the same threads, without the channels


class HeadShape(NamedTuple):
    key_heads: tl.constexpr
    key_dim: tl.constexpr
    key_block: tl.constexpr
    heads: tl.constexpr
    value_dim: tl.constexpr
    decays: tl.constexpr  # of one head: 1, or one for each of its key's channels
    first_decay: tl.constexpr  # in a row of `tokens`, which is a log entry; and of the factors in one of `scaled`
    first_update: tl.constexpr
    token_stride: tl.constexpr
    scaled_stride: tl.constexpr
    value_stride: tl.constexpr
    value_head_stride: tl.constexpr
    is_delta: tl.constexpr


class Buffers(NamedTuple):
    """Each has a row for each of the step's."""

    tokens: Value  # as log entries: keys, decays and updates
    scaled: Value  # queries, each head's factor for its update, and each query's overlap with its key
    inputs: Value  # the values
    out: Value


class Tile(NamedTuple):
    head: Value
    key_head: Value
    first_column: Value
    column: Value  # [columns, 1]
    channels: Value  # for each run, [1, channels]


@triton.jit
def own_tile(shape: Value) -> Value:
    tiles = tl.cdiv(shape.value_dim, COLUMNS)
    head, first_column = tl.program_id(0) // tiles, tl.program_id(0) % tiles * COLUMNS
    channels: Value = ()
    for start in tl.static_range(0, shape.key_block, RUN):
        channels = channels + (start + indices(RUN, 1, TILE),)  # noqa: RUF005 (Triton has no unpacking)
    column = first_column + indices(COLUMNS, 0, TILE)
    return Tile(head, head // (shape.heads // shape.key_heads), first_column, column, channels)


@triton.jit
def indices(SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> Value:
    """[SIZE, 1] or [1, SIZE]"""
    counted = tl.arange(0, SIZE) if INTERPRETED else gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, LAYOUT))
    return counted[None, :] if AXIS else counted[:, None]


@triton.jit
def relabel(x: Value, LAYOUT: tl.constexpr) -> Value:
    """A change of layout that moves nothing between threads."""
    return x if INTERPRETED else gl.convert_layout(x, LAYOUT, assert_trivial=True)


@triton.jit
def advance(matrix: Value, token: Value, skip: Value, tile: Value, shape: Value) -> Value:
    """The state after a token, its update and its output.

    The output is read from the state before the update, so that the two sums need not wait for each other.
    """
    key, query, decay, value, factor, overlap = token
    decayed = _decay(matrix, decay, shape)
    if shape.decays > 1:
        update = factor * (value - _dot(decayed, key))
        result = _fma(overlap, update, _dot(decayed, query))
    else:  # nor for the decay
        update = factor * (_fma(-decay, _dot(matrix, key), value) if shape.is_delta else value)
        result = _fma(overlap, update, decay * _dot(matrix, query))
    if skip is not None:
        result += tl.load(skip + tile.head) * value
    return _add_outer(decayed, key, update), update, result


@triton.jit
def fold(matrix: Value, key: Value, decay: Value, update: Value, shape: Value) -> Value:
    """The state after a token whose update is known."""
    return _add_outer(_decay(matrix, decay, shape), key, update)


@triton.jit
def _decay(matrix: Value, decay: Value, shape: Value) -> Value:
    out: Value = ()
    for run in tl.static_range(len(matrix)):
        out = out + (matrix[run] * (decay[run] if shape.decays > 1 else decay),)  # noqa: RUF005
    return out


@triton.jit
def _add_outer(matrix: Value, key: Value, update: Value) -> Value:
    out: Value = ()
    for run in tl.static_range(len(matrix)):
        out = out + (_fma(key[run], update, matrix[run]),)  # noqa: RUF005
    return out


@triton.jit
def _dot(matrix: Value, vector: Value) -> Value:
    """A thread sums its channels of a column in one chain of fmas."""
    xs: Value = ()
    ys: Value = ()
    for run in tl.static_range(len(matrix)):
        x, y = tl.broadcast(matrix[run], vector[run])
        xs, ys = xs + _by_register(x), ys + _by_register(y)
    total = xs[0] * ys[0]
    for i in tl.static_range(1, len(xs)):
        total = tl.fma(xs[i], ys[i], total)
    return relabel(tl.sum(total, 1), gl.SliceLayout(1, TILE))[:, None]


@triton.jit
def _by_register(x: Value) -> Value:
    even, odd = x.reshape(COLUMNS, RUN // 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _fma(x: Value, y: Value, total: Value) -> Value:
    x, total = tl.broadcast(x, total)
    y, total = tl.broadcast(y, total)
    return tl.fma(x, y, total)
