"""Matrix multiplication (GEMM) with weights.

One row is bound by reading the weights, which plain loads do fastest. Up to a few hundred rows use a tiled Triton
kernel, which unlike cuBLAS overlaps its neighbours (see launching.py). Beyond that cuBLAS wins. In a tile each output
sums its inputs in one order, so all tilings give the same bits, unless the inputs are split between programs.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headlong.kernels.cuda import gemv
from headlong.kernels.cuda.card import Card, card_of
from headlong.kernels.cuda.common import FP8, FP8_MAX, Value, ceil_div, new_rows, padded
from headlong.kernels.cuda.launching import Kernel, chained, varying, wait_and_release
from headlong.kernels.cuda.ops import CudaKernels, implements
from headlong.kernels.cuda.weights.reading import dequantize, fetch, load_tile, operands, with_factors
from headlong.kernels.interface import Kernels
from headlong.kernels.weights import FP4_GROUPS, Matrix

_MOST_ROWS = 256  # for the Triton kernel, unless `batch_invariant`
_MOST_DEQUANT_ROWS = 64  # beyond this many rows, dequantizing the weight once is cheaper than in every tile
_DEQUANT_PROGRAMS = 4  # for a multiprocessor, to hide the latency of dequantizing a tile
_LEAST_SHARE = 512  # the fewest inputs that are worth a split of their own
_CACHED_ROWS = tl.constexpr(2048)  # the tiles of this many rows run together, so their inputs stay in L2


class Tiling(NamedTuple):
    outputs: int
    rows: int
    step: int  # bytes of each row, in one turn of the loop
    warps: int
    stages: int


# Tuned on an H100. A product takes the first of these that needs no more tiles than there are multiprocessors.
_ONE_WAVE = [
    Tiling(64, 16, 512, 4, 4),
    Tiling(64, 32, 512, 4, 4),
    Tiling(64, 64, 256, 4, 6),
    Tiling(64, 128, 256, 4, 4),
    Tiling(128, 128, 128, 8, 6),
]
# Otherwise, the first of these that holds its rows.
_SEVERAL_WAVES = [
    Tiling(64, 16, 256, 4, 4),
    Tiling(64, 32, 512, 4, 4),
    Tiling(64, 64, 256, 4, 3),
    Tiling(128, 128, 128, 4, 3),
    Tiling(128, 256, 128, 8, 4),
]
# Tiles that pass through registers, with as many rows as the above give them, up to 64.
_DEQUANT, _FLOAT32 = Tiling(64, 64, 512, 4, 4), Tiling(64, 64, 128, 4, 3)


@functools.cache
def choose_tiling(rows: int, outputs: int, card: Card) -> Tiling:
    def fits(tiling: Tiling) -> bool:
        tiles = ceil_div(rows, tiling.rows) * ceil_div(outputs, tiling.outputs)
        return tiles <= card.multiprocessors and tiling.rows <= padded(rows, 16)

    tiling = next(filter(fits, _ONE_WAVE), None) or next(
        (t for t in _SEVERAL_WAVES if t.rows >= rows), _SEVERAL_WAVES[-1]
    )
    room = (card.shared_bytes - 2048) // ((tiling.outputs + tiling.rows) * tiling.step)
    return tiling._replace(stages=min(tiling.stages, room))


@implements(Kernels.linear)
def linear(
    kernels: CudaKernels, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    out = x.new_empty(len(x), weight.out_features) if out is None else out
    for own, piece in weight.pieces:
        multiply(x, piece, None if bias is None else bias[own], out[:, own], batch_invariant=kernels.batch_invariant)
    return out


def multiply(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, *, batch_invariant: bool) -> None:
    rows = len(x)
    if weight.order is not None:
        x = x[:, weight.order]
    if rows == 1 and not batch_invariant and gemv.takes(x, weight):
        gemv.multiply(x, weight, bias, out)
        return
    x_scales = None
    if weight.kind == "fp8" and not weight.group:
        x, x_scales = _to_fp8(x)
    elif weight.kind and rows > _MOST_DEQUANT_ROWS and (not batch_invariant or _dequantizes_alike(weight)):
        weight = dequantize(weight, x.dtype)
    tiling = choose_tiling(rows, weight.out_features, card_of(x.device))
    is_large = rows > _MOST_ROWS or (rows > 128 and tiling.outputs > 64)
    if batch_invariant or not is_large or _cublas_uses_tf32(x) or not _run_cublas(x, x_scales, weight, bias, out):
        _run_tiles(x[:, None], x_scales, weight, bias, out, tiling, may_split=not batch_invariant)


def _dequantizes_alike(weight: Matrix) -> bool:
    """Whether dequantizing it first gives the same bits as a tile. Only Hopper keeps the order of the sums."""
    return card_of(weight.data.device).generation == 9 and weight.kind not in FP4_GROUPS  # their factors come last


@implements(Kernels.linear_heads)
def linear_heads(kernels: CudaKernels, x: Tensor, stack: Matrix) -> Tensor:
    out = x.new_empty(*x.shape[:2], stack.out_features)
    if stack.order is not None:
        x = x[..., stack.order]
    if stack.kind or kernels.batch_invariant or _cublas_uses_tf32(x):
        tiling = choose_tiling(len(x), out[0].numel(), card_of(x.device))
        _run_tiles(x, None, stack, None, out.flatten(1), tiling, may_split=False)
    else:
        torch.bmm(x.transpose(0, 1), stack.data.mT, out=out.transpose(0, 1))
    return out.flatten(1)


def _cublas_uses_tf32(x: Tensor) -> bool:
    """Whether the process has allowed TF32, as training scripts do."""
    return x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _run_cublas(x: Tensor, x_scales: Tensor | None, weight: Matrix, bias: Tensor | None, out: Tensor) -> bool:
    """Runs the product in cuBLAS. Returns False if it has no kernel for it."""
    columns = weight.data.T
    if x_scales is not None and weight.scales is not None:
        takes = out.dtype is torch.bfloat16 and out.is_contiguous() and not any(size % 16 for size in columns.shape)
        if takes := takes and card_of(x.device).generation == 9:
            scales = x_scales[:, None], weight.scales.T
            torch._scaled_mm(x, columns, *scales, bias, out_dtype=out.dtype, use_fast_accum=True, out=out)
        return takes
    if x.dtype is out.dtype:
        torch.mm(x, columns, out=out) if bias is None else torch.addmm(bias, x, columns, out=out)
    elif x.is_cuda:
        torch.mm(x, columns, out_dtype=out.dtype, out=out)
        if bias is not None:
            out += bias
    return x.dtype is out.dtype or x.is_cuda


def _run_tiles(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    may_split: bool,
) -> None:
    """`x` is [rows, heads, inputs], and the weight has a matrix for each head."""
    (rows, heads, depth), outputs, dequantizes = x.shape, weight.out_features, weight.kind and x_scales is None
    if x.itemsize == 4:
        tiling = _FLOAT32._replace(rows=min(tiling.rows, 64))
    elif dequantizes:
        tiling = _DEQUANT._replace(rows=min(tiling.rows, 64), step=256 if tiling.rows > 16 else 512)
    group = weight.group  # a step's scales must fit in shared memory too
    inputs = min(tiling.step // x.itemsize, padded(min(depth, 16 * group or depth), 32))
    sources: tuple[object, object] = None, None
    fits_tma = heads == 1 and not dequantizes and card_of(x.device).generation >= 9
    if fits_tma and _is_aligned(x) and _is_aligned(weight.data):
        sources = (
            TensorDescriptor.from_tensor(_with_rows_beyond(x[:, 0], tiling.rows), [tiling.rows, inputs]),
            TensorDescriptor.from_tensor(weight.data.view(outputs, depth), [tiling.outputs, inputs]),
        )
    tiles, splits = ceil_div(rows, tiling.rows) * ceil_div(outputs, tiling.outputs), 1
    if dequantizes and may_split:
        splits = max(1, min(_DEQUANT_PROGRAMS * card_of(x.device).multiprocessors // tiles, depth // _LEAST_SHARE))
    sums = x.new_empty(splits * rows, outputs, dtype=torch.float32) if splits > 1 else out
    _tiles[(tiles, heads, splits)](
        x, x_scales, *operands(weight), *sources, None if splits > 1 else bias, sums, rows, outputs, depth,
        x.stride(0), x.stride(1), sums.stride(0), tiling.outputs, tiling.rows, inputs, splits > 1,
        num_warps=tiling.warps, num_stages=tiling.stages, **chained(x),
    )  # fmt: skip
    if splits > 1:
        _add_splits[(rows, ceil_div(outputs, 512))](sums, bias, out, outputs, out.stride(0), splits, 512, **chained(x))


def _with_rows_beyond(x: Tensor, multiple: int) -> Tensor:
    """Extends `x` to a multiple of rows, as far as its storage goes. The extra rows' results are never stored."""
    room = (x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset()) - x.shape[1]) // x.stride(0) + 1
    return x.as_strided((min(ceil_div(len(x), multiple) * multiple, room), x.shape[1]), x.stride())


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0 and x.shape[-1] * x.itemsize % 16 == 0


@varying("rows")
def _tiles(
    x: Value, x_scales: Value, weight: Value, storage: Value, x_source: Value, weight_source: Value, bias: Value,
    out: Value, rows: Value, outputs: Value, depth: Value, stride: Value, head_stride: Value, out_stride: Value,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr, IS_SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """The weights are the left operand, as only that may come from registers and only the right may be narrow."""
    band, head = _CACHED_ROWS // ROWS * tl.cdiv(outputs, OUTPUTS), tl.program_id(1)
    top, within = tl.program_id(0) // band * _CACHED_ROWS, tl.program_id(0) % band
    height = tl.cdiv(tl.minimum(rows - top, _CACHED_ROWS), ROWS)
    first_row, first_output = top + within % height * ROWS, within // height * OUTPUTS
    row, wanted = (first_row + tl.arange(0, ROWS)).to(tl.int64), first_output + tl.arange(0, OUTPUTS)
    output = (head * outputs + wanted % outputs).to(tl.int64)
    first, end = 0, depth
    if IS_SPLIT:  # each split has its own rows of `out`
        share = tl.cdiv(depth, tl.num_programs(2) * INPUTS) * INPUTS
        first, end = tl.program_id(2) * share, tl.minimum((tl.program_id(2) + 1) * share, depth)
        out += tl.program_id(2) * rows * out_stride
    wait_and_release()
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for start in range(first, end, INPUTS):
        if x_source is not None:
            tile, inputs = weight_source.load([first_output, start]), x_source.load([first_row, start])
        else:
            k = start + tl.arange(0, INPUTS)[None, :]
            inputs = tl.load(
                x + row[:, None] * stride + head * head_stride + k, (row < rows)[:, None] & (k < depth), 0.0
            )
            if x_scales is None:
                tile = load_tile(weight, storage, output, start, depth, INPUTS, inputs.dtype)
            else:
                tile = fetch(weight, output, start, depth, INPUTS, "")
        total = tl.dot(tile, inputs.T, total, input_precision="ieee")
    total = with_factors(total, weight, storage, output[:, None])
    if x_scales is not None:
        total *= tl.load(weight.scales + output)[:, None] * tl.load(x_scales + row, row < rows, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + output)[:, None]
    target = out + row[:, None] * out_stride + head * outputs + wanted[None, :]
    tl.store(target, total.T, (row < rows)[:, None] & (wanted < outputs)[None, :])


@Kernel
def _add_splits(
    sums: Value, bias: Value, out: Value, outputs: Value, out_stride: Value, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, output = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    wait_and_release()
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * tl.num_programs(0) + row) * outputs + output, output < outputs)
    if bias is not None:
        total += tl.load(bias + output, output < outputs)
    tl.store(out + row * out_stride + output, total, output < outputs)


def _to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes to FP8, with a scale for each row."""
    (rows, width), block = x.shape, padded(x.shape[1])
    out, scales = new_rows(x, rows, width, FP8), x.new_empty(rows, dtype=torch.float32)
    _round_rows[(rows,)](
        x, out, scales, x.stride(0), width, block, num_warps=min(16, max(1, block // 1024)), **chained(x)
    )
    return out, scales


@Kernel
def _round_rows(x: Value, out: Value, scales: Value, stride: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_and_release()
    values = tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / FP8_MAX, 1e-30)
    tl.store(scales + row, scale)
    tl.store(out + row * WIDTH + column, values * (1 / scale), column < WIDTH)
