"""The ops that treat each row alone: embeddings, norms, activations and rotations. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import PAGE, Value, padded
from headlong.kernels.data import KVCache, Matrix, Rows

_BLOCK = tl.constexpr(1024)
_ROTATED_HEADS = tl.constexpr(8)  # by one program


def embed(tokens: Tensor, table: Matrix, others: Tensor | None = None) -> Tensor:
    out = table.data.new_empty(len(tokens), table.in_features)
    _embed[(len(tokens),)](tokens, table.data, others, out, *table.data.shape, padded(table.in_features))
    return out


@triton.jit
def _embed(
    tokens: Value,
    table: Value,
    others: Value,
    out: Value,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    x = tl.load(table + token * WIDTH + column, (column < WIDTH) & (token < VOCAB))
    if others is not None:
        x = tl.where(token < VOCAB, x, tl.load(others + row * WIDTH + column, (column < WIDTH) & (token >= VOCAB)))
    tl.store(out + row * WIDTH + column, x, column < WIDTH)


def rms_norm(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    out, width = torch.empty_like(stream), stream.shape[1]
    strides = stream.stride(0), 0 if update is None else update.stride(0)
    warps = min(16, padded(width, 512) // 512)
    _rms_norm[(len(stream),)](stream, update, weight, out, *strides, eps, width, padded(width), num_warps=warps)
    return out


@triton.jit
def _rms_norm(
    stream: Value, update: Value, weight: Value, out: Value, stream_stride: Value, update_stride: Value, eps: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside)
    x = tl.load(stream + row * stream_stride + column, inside, 0.0)
    if update is not None:
        change = tl.load(update + row * update_stride + column, inside, 0.0)
        x = (x.to(tl.float32) + change.to(tl.float32)).to(x.dtype)
        tl.store(stream + row * stream_stride + column, x, inside)
    wide = x.to(tl.float32)
    tl.store(out + row * WIDTH + column, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gain, inside)


def gated_silu(x: Tensor) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    _gated_silu[(len(x) * triton.cdiv(width, _BLOCK.value),)](x, out, x.stride(0), width)
    return out


@triton.jit
def _gated_silu(x: Value, out: Value, stride: Value, WIDTH: tl.constexpr) -> None:
    blocks = tl.cdiv(WIDTH, _BLOCK)
    row, column = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)
    gate = tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + row * stride + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def rotate_and_cache(qkv: Tensor, rotations: Tensor, rows: Rows, cache: KVCache) -> None:
    _, kv_heads, _, dim = cache.keys.shape
    heads = qkv.shape[1] // dim
    _rotate_and_cache[(len(qkv), triton.cdiv(heads - kv_heads, _ROTATED_HEADS.value))](
        qkv, rotations, rows, cache, qkv.stride(0), heads - 2 * kv_heads, kv_heads, dim, padded(dim // 2), num_warps=2
    )


@triton.jit
def _rotate_and_cache(
    qkv: Value, rotations: Value, rows: Value, cache: Value, stride: Value,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = (
        tl.program_id(1) * _ROTATED_HEADS + tl.arange(0, _ROTATED_HEADS)[:, None]
    )  # queries, then keys with their values
    pair = tl.arange(0, BLOCK)[None, :]
    inside = (pair < DIM // 2) & (head < HEADS + KV_HEADS)
    source = qkv + row * stride + head * DIM + pair
    low, high = tl.load(source, inside, 0.0), tl.load(source + DIM // 2, inside, 0.0)

    angles = rotations + tl.load(rows.position + row).to(tl.int64) * DIM + pair
    cos, sin = tl.load(angles, pair < DIM // 2, 0.0), tl.load(angles + DIM // 2, pair < DIM // 2, 0.0)
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin
    tl.store(source, turned_low, inside & (head < HEADS))
    tl.store(source + DIM // 2, turned_high, inside & (head < HEADS))

    cell = tl.load(rows.cell + row).to(tl.int64)
    target = ((cell // PAGE * KV_HEADS + head - HEADS) * PAGE + cell % PAGE) * DIM + pair
    is_key = inside & (cell >= 0) & (head >= HEADS)
    first = tl.load(source + KV_HEADS * DIM, is_key, 0.0).to(cache[1].dtype.element_ty)
    second = tl.load(source + KV_HEADS * DIM + DIM // 2, is_key, 0.0).to(cache[1].dtype.element_ty)
    poison = tl.sum(first.to(tl.float32) * 0 + second.to(tl.float32) * 0, 1, keep_dims=True)  # 0 or NaN
    tl.store(cache[0] + target, turned_low + poison, is_key)
    tl.store(cache[0] + target + DIM // 2, turned_high + poison, is_key)
    tl.store(cache[1] + target, tl.where(poison == 0, first, 0.0), is_key)
    tl.store(cache[1] + target + DIM // 2, tl.where(poison == 0, second, 0.0), is_key)


def scatter_rows(x: Tensor, targets: Tensor, out: Tensor) -> None:
    _scatter_rows[(len(x),)](x, targets, out, x.stride(0), out.stride(0), x.shape[1], padded(x.shape[1]))


@triton.jit
def _scatter_rows(
    x: Value, targets: Value, out: Value, x_stride: Value, out_stride: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    target = tl.load(targets + row).to(tl.int64)
    if target >= 0:
        tl.store(
            out + target * out_stride + column, tl.load(x + row * x_stride + column, column < WIDTH), column < WIDTH
        )
