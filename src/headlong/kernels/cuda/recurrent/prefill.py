"""Linear attention over the bulk of a prompt, whose rows are not logged.

One long prompt gives each warp scheduler a single warp, so no other hides a load's latency. A block of rows therefore
passes through shared memory, and the next is fetched meanwhile. The interpreter has no shared memory, and skips this.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from headlong.kernels.cuda.common import Value
from headlong.kernels.cuda.recurrent.tile import BY_COLUMN, COLUMNS, RUN, TILE, advance, indices, relabel

GROUP = tl.constexpr(8)  # rows that are unrolled; more would not fit the instruction cache
_GROUPS = tl.constexpr(4)  # in a block
_ALONG_ROWS = tl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))
_ALONG_COLUMNS = tl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1]))
_ROW_MAJOR = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_COLUMN_MAJOR = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0, 1]))


@triton.jit
def run_groups(
    matrix: Value, buffers: Value, skip: Value, first_row: Value, count: Value, tile: Value, shape: Value
) -> Value:
    """Runs `count` groups of rows."""
    GROUPS: tl.constexpr = _GROUPS // 2 if shape.decays > 1 or shape.key_block > 128 else _GROUPS  # to fit in registers
    staged = (
        gl.allocate_shared_memory(tl.float32, [GROUPS, GROUP, shape.key_block], _ROW_MAJOR),
        gl.allocate_shared_memory(tl.float32, [GROUPS, GROUP, shape.key_block], _ROW_MAJOR),
        gl.allocate_shared_memory(tl.float32, [GROUPS, GROUP, shape.key_block if shape.decays > 1 else 1], _ROW_MAJOR),
        gl.allocate_shared_memory(tl.float32, [GROUPS, COLUMNS, GROUP], _COLUMN_MAJOR),
        gl.allocate_shared_memory(tl.float32, [GROUPS, GROUP, 1], _ROW_MAJOR),
        gl.allocate_shared_memory(tl.float32, [GROUPS, GROUP, 1], _ROW_MAJOR),
    )
    coming = _fetch_block(buffers, first_row, 0, count, tile, shape, GROUPS)
    for first in range(0, count, GROUPS):
        for group in tl.static_range(GROUPS):
            for part in tl.static_range(len(staged)):
                staged[part].index(group).store(coming[group][part].to(tl.float32))
        # A barrier waits for global loads and stores too. Left to the compiler, it would go into the loop below.
        tl.debug_barrier()
        coming = _fetch_block(buffers, first_row, first + GROUPS, count, tile, shape, GROUPS)
        for number in range(tl.minimum(GROUPS, count - first)):
            row = first_row + (first + number) * GROUP
            matrix = _run_group(matrix, [own.index(number) for own in staged], buffers.out, skip, row, tile, shape)
    return matrix


@triton.jit
def _run_group(
    matrix: Value, staged: Value, out: Value, skip: Value, first_row: Value, tile: Value, shape: Value
) -> Value:
    """Each of a column's threads keeps one row's result, so that the group takes one store."""
    keys, queries, decays, values, factors, overlaps = staged
    row, results = indices(GROUP, 1, BY_COLUMN), gl.zeros([COLUMNS, GROUP], tl.float32, BY_COLUMN)
    for i in tl.static_range(GROUP):
        token = (
            _runs_of(keys.slice(i, 1, 0), shape),
            _runs_of(queries.slice(i, 1, 0), shape),
            _runs_of(decays.slice(i, 1, 0), shape) if shape.decays > 1 else decays.slice(i, 1, 0).load(TILE),
            values.slice(i, 1, 1).load(TILE),
            factors.slice(i, 1, 0).load(TILE),
            overlaps.slice(i, 1, 0).load(TILE),
        )
        matrix, _, result = advance(matrix, token, skip, tile, shape)
        results = tl.where(row == i, relabel(result, BY_COLUMN), results)
    column = relabel(tile.column, BY_COLUMN)
    target = out + ((first_row + row) * shape.heads + tile.head) * shape.value_dim + column
    tl.store(target, results, column < shape.value_dim)
    return matrix


@triton.jit
def _runs_of(row: Value, shape: Value) -> Value:
    runs: Value = ()
    for start in tl.static_range(0, shape.key_block, RUN):
        runs = runs + (row.slice(start, RUN, 1).load(TILE),)  # noqa: RUF005 (Triton has no unpacking)
    return runs


@triton.jit
def _fetch_block(
    buffers: Value, first_row: Value, first: Value, count: Value, tile: Value, shape: Value, GROUPS: tl.constexpr
) -> Value:
    """The groups from `first` on. Any beyond `count` repeat the last."""
    groups: Value = ()
    for number in tl.static_range(GROUPS):
        row = first_row + tl.minimum(first + number, count - 1) * GROUP
        groups = groups + (_fetch_group(buffers, row, tile, shape),)  # noqa: RUF005
    return groups


@triton.jit
def _fetch_group(buffers: Value, first_row: Value, tile: Value, shape: Value) -> Value:
    row, channel = first_row + indices(GROUP, 0, _ALONG_ROWS), indices(shape.key_block, 1, _ALONG_ROWS)
    tokens, scaled = buffers.tokens + row * shape.token_stride, buffers.scaled + row * shape.scaled_stride
    key_at, inside = tile.key_head * shape.key_dim + channel, channel < shape.key_dim
    decays = tokens + shape.first_decay + tile.head * shape.decays
    column = tile.first_column + indices(COLUMNS, 0, _ALONG_COLUMNS)
    values = buffers.inputs + (first_row + indices(GROUP, 1, _ALONG_COLUMNS)) * shape.value_stride + column
    return (
        tl.load(tokens + key_at, inside, 0.0),
        tl.load(scaled + key_at, inside, 0.0),
        tl.load(decays + channel, inside, 0.0) if shape.decays > 1 else tl.load(decays),
        tl.load(values + tile.head * shape.value_head_stride, column < shape.value_dim, 0.0),
        tl.load(scaled + shape.first_decay + tile.head),
        tl.load(scaled + shape.first_decay + shape.heads + tile.key_head),
    )
