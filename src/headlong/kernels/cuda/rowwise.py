"""The ops that treat each row alone: embeddings, norms and activations. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value, adapted_norms, capped, ceil_div, new_rows, norm_of_row, padded
from headlong.kernels.cuda.launching import Kernel, chained, wait_and_release
from headlong.kernels.cuda.ops import CudaKernels, implements
from headlong.kernels.cuda.weights.reading import load_tile, operands, with_factors
from headlong.kernels.data import Activation, GateActivation, Norm
from headlong.kernels.interface import Kernels
from headlong.kernels.weights import Matrix

_BLOCK = tl.constexpr(1024)


@implements(Kernels.embed)
def embed(
    kernels: CudaKernels,
    tokens: Tensor,
    table: Matrix,
    others: Tensor | None = None,
    scale: float = 1.0,
    part: tuple[int, int] | None = None,
) -> Tensor:
    width, (first, vocab) = table.in_features, part or (0, table.out_features)
    out, block = table.data.new_empty(len(tokens), width, dtype=kernels.dtype), min(padded(width, 32), _BLOCK.value)
    sizes = first, vocab, table.out_features, width, block
    _embed[(len(tokens), ceil_div(width, block))](
        tokens, *operands(table), table.order, None if first else others, out, scale, *sizes
    )
    return out


@Kernel
def _embed(
    tokens: Value, table: Value, storage: Value, order: Value, others: Value, out: Value, scale: Value,
    FIRST: tl.constexpr, VOCAB: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token, column = tl.load(tokens + row + tl.arange(0, 1)).to(tl.int64), start + tl.arange(0, BLOCK)[None, :]
    held, inside = (token >= FIRST) & (token < FIRST + ROWS), column < WIDTH
    output = tl.where(held, token - FIRST, 0)
    x = with_factors(
        load_tile(table, storage, output, start, WIDTH, BLOCK, tl.float32), table, storage, output[:, None]
    )
    x = tl.where(held[:, None], x.to(out.dtype.element_ty).to(tl.float32) * scale, 0.0)
    if order is not None:
        column = tl.load(order + column, inside)
    if others is not None:
        is_other = token[:, None] >= VOCAB
        x = tl.where(is_other, tl.load(others + row * WIDTH + column, inside & is_other), x)
    tl.store(out + row * WIDTH + column, x, inside)


@implements(Kernels.normalize)
def normalize(
    kernels: CudaKernels, stream: Tensor, update: Tensor | None, norm: Norm, out: Tensor | None = None
) -> Tensor:
    width = stream.shape[1]
    out = new_rows(stream, len(stream), width, kernels.dtype) if out is None else out
    strides = stream.stride(0), 0 if update is None else update.stride(0), out.stride(0)
    warps = min(16, padded(width, 512) // 512)
    own = adapted_norms(norm), norm.weight, norm.bias, norm.eps, norm.centered
    _normalize[(len(stream),)](
        stream, update, out, *strides, *own, width, padded(width), num_warps=warps, **chained(out)
    )
    return out


@Kernel
def _normalize(
    stream: Value, update: Value, out: Value, stream_stride: Value, update_stride: Value, out_stride: Value,
    adapted: Value, weight: Value, bias: Value, eps: Value,
    CENTERED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(norm_of_row(weight, adapted, row, 0) + column, inside)
    wait_and_release()
    x = tl.load(stream + row * stream_stride + column, inside, 0.0)
    if update is not None:
        change = tl.load(update + row * update_stride + column, inside, 0.0)
        x = (x.to(tl.float32) + change.to(tl.float32)).to(x.dtype)
        tl.store(stream + row * stream_stride + column, x, inside)
    wide = x.to(tl.float32)
    if CENTERED:
        wide = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    wide = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gain
    if bias is not None:
        wide += tl.load(norm_of_row(bias, adapted, row, WIDTH) + column, inside)
    tl.store(out + row * out_stride + column, wide, inside)


@implements(Kernels.add_normalized)
def add_normalized(stream: Tensor, update: Tensor, other: Tensor | None, norm: Norm, gain: Tensor) -> None:
    width, strides = stream.shape[1], (stream.stride(0), update.stride(0), 0 if other is None else other.stride(0))
    own, warps = (adapted_norms(norm), norm.weight, norm.eps), min(16, padded(width, 512) // 512)
    _add_normalized[(len(stream),)](
        stream, update, other, *strides, *own, gain, width, padded(width), num_warps=warps, **chained(stream)
    )


@Kernel
def _add_normalized(
    stream: Value, update: Value, other: Value, stream_stride: Value, update_stride: Value, other_stride: Value,
    adapted: Value, weight: Value, eps: Value, gain: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, own = column < WIDTH, stream + row * stream_stride + column
    weights, factor = tl.load(norm_of_row(weight, adapted, row, 0) + column, inside), tl.load(gain)
    wait_and_release()
    x, y = tl.load(own, inside, 0.0), tl.load(update + row * update_stride + column, inside, 0.0).to(tl.float32)
    if other is not None:
        y += tl.load(other + row * other_stride + column, inside, 0.0)
    tl.store(own, (x + y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * weights) * factor, inside)


@implements(Kernels.activate)
def activate(x: Tensor, activation: Activation, *, gated: bool) -> Tensor:
    width = x.shape[1] // (1 + gated)
    out = new_rows(x, len(x), width)
    _activate[(len(x) * ceil_div(width, _BLOCK.value),)](x, out, x.stride(0), width, activation, gated, **chained(out))
    return out


@Kernel
def _activate(
    x: Value, out: Value, stride: Value, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr
) -> None:
    row, column = _locate_block(WIDTH)
    wait_and_release()
    y = activated(tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32), KIND)
    if GATED:
        y *= tl.load(x + row * stride + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, y, column < WIDTH)


@triton.jit
def activated(y: Value, KIND: tl.constexpr) -> Value:
    if KIND == "silu":
        y *= tl.sigmoid(y)
    elif KIND == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.70710678)
    elif KIND == "gelu_tanh":
        y *= tl.sigmoid(1.59576912 * (y + 0.044715 * y * y * y))
    elif KIND == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    else:
        y = tl.where(y < 0, 0.0, y)
    return y


@implements(Kernels.gate)
def gate(x: Tensor, gates: Tensor, activation: GateActivation) -> Tensor:
    count, width = x.shape
    out, sizes = new_rows(x, count, width), (x.stride(0), gates.stride(0), width, width // gates.shape[1])
    _gate[(count * ceil_div(width, _BLOCK.value),)](x, gates, out, *sizes, activation, **chained(out))
    return out


@Kernel
def _gate(
    x: Value, gates: Value, out: Value, stride: Value, gate_stride: Value,
    WIDTH: tl.constexpr, RUN: tl.constexpr, KIND: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _locate_block(WIDTH)
    wait_and_release()
    opened = _open(tl.load(gates + row * gate_stride + column // RUN, column < WIDTH, 0.0), KIND)
    y = tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, y * opened, column < WIDTH)


@triton.jit
def _open(gates: Value, KIND: tl.constexpr) -> Value:
    y = gates.to(tl.float32)
    if KIND == "sigmoid":
        y = tl.sigmoid(y)
    elif KIND == "silu":
        y *= tl.sigmoid(y)
    elif KIND == "softplus":
        y = tl.where(y > 20, y, tl.log(1 + tl.exp(y)))
    return y


@implements(Kernels.normalize_heads)
def normalize_heads(x: Tensor, norm: Norm, gates: Tensor | None, activation: GateActivation) -> Tensor:
    count, heads, width = x.shape
    out, together = new_rows(x, count, heads * width), min(padded(heads), ceil_div(_BLOCK.value, padded(width)))
    strides = *x.stride()[:2], 0 if gates is None else gates.stride(0)
    sizes = heads, width, padded(width), together, width * (len(norm.weight) > width)
    _normalize_heads[(count, ceil_div(heads, together))](
        x, gates, out, *strides, adapted_norms(norm), norm.weight, norm.eps, *sizes, activation, **chained(out)
    )
    return out


@Kernel
def _normalize_heads(
    x: Value, gates: Value, out: Value, stride: Value, head_stride: Value, gate_stride: Value, adapted: Value,
    weight: Value, eps: Value, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOGETHER: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr, KIND: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    inside = (head < HEADS) & (column < WIDTH)
    gain = tl.load(norm_of_row(weight, adapted, row, 0) + head * WEIGHT_STRIDE + column, inside)
    wait_and_release()
    y = tl.load(x + row * stride + head * head_stride + column, inside, 0.0).to(tl.float32)
    y = y * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps) * gain
    if gates is not None:
        y *= _open(tl.load(gates + row * gate_stride + head * WIDTH + column, inside, 0.0), KIND)
    tl.store(out + (row * HEADS + head) * WIDTH + column, y, inside)


@implements(Kernels.soft_cap)
def soft_cap(x: Tensor, cap: float) -> None:
    _soft_cap[(len(x) * ceil_div(x.shape[1], _BLOCK.value),)](x, cap, x.stride(0), x.shape[1])


@Kernel
def _soft_cap(x: Value, cap: Value, stride: Value, WIDTH: tl.constexpr) -> None:
    row, column = _locate_block(WIDTH)
    own = x + row * stride + column
    tl.store(own, capped(tl.load(own, column < WIDTH, 0.0), cap), column < WIDTH)


@triton.jit
def _locate_block(WIDTH: tl.constexpr) -> Value:
    """This program's row and columns."""
    blocks = tl.cdiv(WIDTH, _BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)


@implements(Kernels.add)
def add(x: Tensor, y: Tensor | None, out: Tensor) -> Tensor:
    return out.copy_(x) if y is None else torch.add(x, y, out=out)


@implements(Kernels.scatter_rows)
def scatter_rows(x: Tensor, targets: Tensor, out: Tensor) -> None:
    _move_rows[(len(x),)](x, None, targets, out, x.stride(0), out.stride(0), x.shape[1], padded(x.shape[1]))


@implements(Kernels.gather_rows)
def gather_rows(x: Tensor, sources: Tensor, out: Tensor) -> None:
    _move_rows[(len(sources),)](x, sources, None, out, x.stride(0), out.stride(0), x.shape[1], padded(x.shape[1]))


@Kernel
def _move_rows(
    x: Value, sources: Value, targets: Value, out: Value, x_stride: Value, out_stride: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source = row if sources is None else tl.load(sources + row).to(tl.int64)
    target = row if targets is None else tl.load(targets + row).to(tl.int64)
    if target >= 0:
        moved = tl.load(x + source * x_stride + column, column < WIDTH)
        tl.store(out + target * out_stride + column, moved, column < WIDTH)
