"""Applying RoPE to queries and keys, and writing a step's rows to the KV cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import PAGE, Value, adapted_norms, ceil_div, norm_of_row, padded
from headlong.kernels.cuda.launching import Kernel, chained, wait_and_release
from headlong.kernels.cuda.ops import implements
from headlong.kernels.data import LayerCache, Norm, Rows, ValueRule
from headlong.kernels.interface import Kernels

_HEADS = tl.constexpr(8)  # for one program


class _CellShape(NamedTuple):
    heads: tl.constexpr
    kv_heads: tl.constexpr
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    key_block: tl.constexpr
    value_block: tl.constexpr
    rotary_dim: tl.constexpr
    interleaved: tl.constexpr
    table_stride: tl.constexpr
    key_page_stride: tl.constexpr
    value_page_stride: tl.constexpr


def _shape(heads: int, cache: LayerCache, rotations: Tensor | None, interleaved: bool) -> _CellShape:
    dims, rotary_dim = (cache.keys.shape[3], cache.values.shape[3]), 0 if rotations is None else rotations.shape[1]
    strides = cache.page_table.stride(0), cache.keys.stride(0), cache.values.stride(0)
    fields = heads, cache.keys.shape[1], *dims, *map(padded, dims), rotary_dim, interleaved, *strides
    return _CellShape(*map(tl.constexpr, fields))


def _cache_arguments(cache: LayerCache) -> tuple[Tensor | float, ...]:
    return cache.keys, cache.values, cache.page_table, 1 / cache.scales[0], 1 / cache.scales[1]


@implements(Kernels.rotate_and_cache)
def rotate_and_cache(
    qkv: Tensor,
    rotations: Tensor | None,
    rows: Rows,
    cache: LayerCache,
    norms: tuple[Norm, Norm] | None = None,
    value_rule: ValueRule | None = None,
) -> None:
    (_, kv_heads, _, dim), value_rule = cache.keys.shape, value_rule or ValueRule()
    heads = (qkv.shape[1] - (0 if value_rule.from_key else kv_heads * cache.values.shape[3])) // dim - kv_heads
    gains = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
    _rotate_and_cache[(len(qkv), ceil_div(heads + kv_heads, _HEADS.value))](
        qkv,
        rotations,
        rows,
        _cache_arguments(cache),
        *gains,
        *(map(adapted_norms, norms) if norms else (None, None)),
        qkv.stride(0),
        _shape(heads, cache, rotations, False),
        *value_rule,
        num_warps=2,
        **chained(qkv),
    )


@Kernel
def _rotate_and_cache(
    qkv: Value, rotations: Value, rows: Value, cache: Value, query_gain: Value, key_gain: Value, eps: Value,
    adapted_queries: Value, adapted_keys: Value, stride: Value, shape: Value,
    FROM_KEY: tl.constexpr, VALUE_EPS: tl.constexpr, VALUE_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, shape.key_block)[None, :]
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]  # queries, then keys with their values
    inside, is_query = (column < shape.key_dim) & (head < shape.heads + shape.kv_heads), head < shape.heads
    start, partner = qkv + row * stride + head * shape.key_dim, _partner(column, shape)
    cell = _locate(cache, rows, row, shape)
    if rotations is not None:
        angles = _angles(rotations, tl.load(rows.position + row), column, shape)
    wait_and_release()
    x, other = tl.load(start + column, inside, 0.0).to(tl.float32), tl.load(start + partner, inside, 0.0).to(tl.float32)
    if FROM_KEY:
        values = x
    elif shape.value_dim == shape.key_dim:
        values = tl.load(start + shape.kv_heads * shape.key_dim + column, inside & ~is_query, 0.0)
    else:
        part, first = tl.arange(0, shape.value_block)[None, :], (shape.heads + shape.kv_heads) * shape.key_dim
        has_value = (part < shape.value_dim) & (head < shape.heads + shape.kv_heads) & ~is_query
        values = tl.load(qkv + row * stride + first + (head - shape.heads) * shape.value_dim + part, has_value, 0.0)
    if VALUE_EPS is not None:
        values = values.to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / shape.value_dim + VALUE_EPS)
    if VALUE_SCALE != 1:
        values = values.to(tl.float32) * VALUE_SCALE
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / shape.key_dim + eps)
        gain = tl.where(
            is_query, norm_of_row(query_gain, adapted_queries, row, 0), norm_of_row(key_gain, adapted_keys, row, 0)
        )
        x, other = x * scale * tl.load(gain + column, inside, 0.0), other * scale * tl.load(gain + partner, inside, 0.0)
    if rotations is not None:
        x = _rotate(x, other, angles)
    tl.debug_barrier()  # other threads read what this one overwrites
    tl.store(start + column, x, inside & is_query)
    _write(cache, cell, head - shape.heads, x, values, shape)


class _QueryShape(NamedTuple):
    heads: tl.constexpr
    dim: tl.constexpr
    block: tl.constexpr
    rotary_dim: tl.constexpr
    interleaved: tl.constexpr


@implements(Kernels.rotate_queries)
def rotate_queries(queries: Tensor, rotations: Tensor, rows: Rows, norm: Norm) -> None:
    count, heads, dim = queries.shape
    shape = _QueryShape(*map(tl.constexpr, (heads, dim, padded(dim), rotations.shape[1], False)))
    own = norm.weight, norm.eps, adapted_norms(norm)
    _rotate_queries[(count, ceil_div(heads, _HEADS.value))](
        queries, rotations, rows.position, *own, *queries.stride()[:2], shape, num_warps=2, **chained(queries)
    )


@Kernel
def _rotate_queries(
    queries: Value, rotations: Value, positions: Value, weight: Value, eps: Value, adapted: Value, stride: Value,
    head_stride: Value, shape: Value,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, shape.block)[None, :]
    head, partner = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None], _partner(column, shape)
    start, inside = queries + row * stride + head * head_stride, (head < shape.heads) & (column < shape.dim)
    angles, gain = _angles(rotations, tl.load(positions + row), column, shape), norm_of_row(weight, adapted, row, 0)
    wait_and_release()
    x, other = tl.load(start + column, inside, 0.0).to(tl.float32), tl.load(start + partner, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / shape.dim + eps)
    x, other = x * scale * tl.load(gain + column, inside, 0.0), other * scale * tl.load(gain + partner, inside, 0.0)
    tl.debug_barrier()  # other threads read what this one overwrites
    tl.store(start + column, _rotate(x, other, angles), inside)


@implements(Kernels.rotate_and_cache_latent)
def rotate_and_cache_latent(
    queries: Tensor,
    compressed: Tensor,
    norm: Norm,
    rotations: Tensor | None,
    rows: Rows,
    cache: LayerCache,
    *,
    interleaved: bool,
) -> None:
    count, heads, _ = queries.shape
    strides, shape = (*queries.stride()[:2], compressed.stride(0)), _shape(heads, cache, rotations, interleaved)
    _rotate_and_cache_latent[(count, 1 if rotations is None else 1 + ceil_div(heads, _HEADS.value))](
        queries,
        compressed,
        norm.weight,
        norm.eps,
        adapted_norms(norm),
        rotations,
        rows,
        _cache_arguments(cache),
        *strides,
        shape,
        num_warps=2,
        **chained(queries),
    )


@Kernel
def _rotate_and_cache_latent(
    queries: Value, compressed: Value, gain: Value, eps: Value, adapted: Value, rotations: Value, rows: Value,
    cache: Value, query_stride: Value, head_stride: Value, stride: Value, shape: Value,
) -> None:  # fmt: skip
    """A row's first program takes its latent and its key, and the others its queries."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, shape.key_block)[None, :]
    if rotations is not None:
        angles, partner = _angles(rotations, tl.load(rows.position + row), column, shape), _partner(column, shape)
    cell = _locate(cache, rows, row, shape)
    wait_and_release()
    if tl.program_id(1) == 0:
        own, wide = compressed + row * stride, tl.arange(0, shape.value_block)[None, :]
        latent = tl.load(own + wide, wide < shape.value_dim, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / shape.value_dim + eps) * tl.load(
            norm_of_row(gain, adapted, row, 0) + wide, wide < shape.value_dim, 0.0
        )
        key = tl.load(own + shape.value_dim + column, column < shape.key_dim, 0.0)
        if rotations is not None:
            key = _rotate(key, tl.load(own + shape.value_dim + partner, column < shape.key_dim, 0.0), angles)
        _write(cache, cell, tl.zeros([1, 1], tl.int32), key, latent, shape)
    elif rotations is not None:
        head = (tl.program_id(1) - 1) * _HEADS + tl.arange(0, _HEADS)[:, None]
        start = queries + row * query_stride + head * head_stride
        inside = (head < shape.heads) & (column < shape.key_dim)
        x = _rotate(tl.load(start + column, inside, 0.0), tl.load(start + partner, inside, 0.0), angles)
        tl.debug_barrier()
        tl.store(start + column, x, inside)


@triton.jit
def _partner(column: Value, shape: Value) -> Value:
    """The dimension that each column is paired with in the rotation."""
    half: tl.constexpr = shape.rotary_dim // 2
    if shape.interleaved:
        partner = column ^ 1
    else:
        partner = tl.where(column < half, column + half, tl.where(column < 2 * half, column - half, column))
    return partner


@triton.jit
def _angles(rotations: Value, position: Value, column: Value, shape: Value) -> Value:
    """What multiplies each dimension, and what multiplies its partner."""
    half: tl.constexpr = shape.rotary_dim // 2
    if shape.interleaved:
        pair, is_first = column // 2, column % 2 == 0
    else:
        pair, is_first = column % half, column < half
    angles = rotations + position.to(tl.int64) * shape.rotary_dim + pair
    cos, sin = tl.load(angles, column < 2 * half, 1.0), tl.load(angles + half, column < 2 * half, 0.0)
    return cos, tl.where(is_first, -sin, sin)


@triton.jit
def _rotate(x: Value, other: Value, angles: Value) -> Value:
    return x * angles[0] + other * angles[1]


@triton.jit
def _locate(cache: Value, rows: Value, row: Value, shape: Value) -> Value:
    """The row's page, or -1 for padding, and its offset there."""
    slot, index = tl.load(rows.slot + row), tl.load(rows.cell + row)
    page = tl.load(cache[2] + slot * shape.table_stride + index // PAGE, slot >= 0, -1).to(tl.int64)
    return page, index % PAGE


@triton.jit
def _write(cache: Value, cell: Value, head: Value, keys: Value, values: Value, shape: Value) -> None:
    """Writes a column of heads to the KV cache, skipping padding rows and heads that are out of range."""
    page, offset = cell[0], cell[1] + head * PAGE
    live = (page >= 0) & (head >= 0) & (head < shape.kv_heads)
    if cache[1].dtype.element_ty.is_fp8():  # the conversion saturates at FP8's largest value
        keys, values = keys * cache[3], values.to(tl.float32) * cache[4]
    else:
        values = values.to(cache[1].dtype.element_ty)
    poison = tl.sum(values.to(tl.float32) * 0, 1, keep_dims=True)  # 0 or NaN
    narrow, wide = tl.arange(0, shape.key_block)[None, :], tl.arange(0, shape.value_block)[None, :]
    key_start = cache[0] + page * shape.key_page_stride + offset * shape.key_dim
    value_start = cache[1] + page * shape.value_page_stride + offset * shape.value_dim
    tl.store(key_start + narrow, keys + poison, live & (narrow < shape.key_dim))
    tl.store(value_start + wide, tl.where(poison == 0, values, 0.0), live & (wide < shape.value_dim))
