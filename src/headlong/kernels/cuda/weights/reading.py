"""How a kernel reads a weight of any format. See `packing` for the layout."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value, ceil_div
from headlong.kernels.cuda.launching import INTERPRETED, Kernel
from headlong.kernels.cuda.weights.packing import PACKINGS, Packing, num_units
from headlong.kernels.weights import FP4_GROUPS, Matrix

_FLOATS = Packing(0, 0, torch.float32)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # by four-bit code
_IQ4_LOW, _IQ4_HIGH = (
    tl.constexpr(int.from_bytes(bytes(value & 255 for value in half), "little", signed=True))
    for half in (_IQ4[:8], _IQ4[8:])
)


class Weight(NamedTuple):
    data: Tensor
    scales: Tensor  # a kernel's tuple cannot hold None, so the data stands in for either of these that is absent
    factors: Tensor
    stride: int  # of the data


class Storage(NamedTuple):
    kind: tl.constexpr  # as a `QuantFormat`'s, or empty for floats
    is_fp4: tl.constexpr
    low: tl.constexpr  # these three as in `Packing`
    high: tl.constexpr
    zero: tl.constexpr
    units: tl.constexpr
    group: tl.constexpr
    scales_stride: tl.constexpr
    factor_group: tl.constexpr
    factors_stride: tl.constexpr


def operands(matrix: Matrix) -> tuple[Weight, Storage]:
    """What a kernel takes for a weight."""
    data, kind, packing = matrix.data, matrix.kind or "", PACKINGS[matrix.kind] if matrix.kind else _FLOATS
    scales, factors = (data if each is None else each for each in (matrix.scales, matrix.factors))
    scales_stride, factors_stride = (0 if each is data else each.stride(-2) for each in (scales, factors))
    planes = packing.low, packing.high, packing.zero, packing.low and num_units(matrix.in_features)
    groups = matrix.group, scales_stride, matrix.factor_group, factors_stride
    storage = Storage(*map(tl.constexpr, (kind, kind in FP4_GROUPS, *planes, *groups)))
    return Weight(data, scales, factors, data.stride(-2)), storage


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """The inputs stay in their stored order."""
    outputs, depth = matrix.out_features, matrix.in_features
    out = matrix.data.new_empty(outputs, depth, dtype=dtype)
    _dequantize[(ceil_div(outputs, 4), ceil_div(depth, 1024))](*operands(matrix), out, outputs, depth)
    return Matrix(out, outputs, depth)


@Kernel
def _dequantize(weight: Value, storage: Value, out: Value, outputs: Value, depth: Value) -> None:
    output, start = (tl.program_id(0) * 4 + tl.arange(0, 4)).to(tl.int64), tl.program_id(1) * 1024
    k = start + tl.arange(0, 1024)[None, :]
    tile = load_tile(weight, storage, output % outputs, start, depth, 1024, out.dtype.element_ty)
    tile = with_factors(tile, weight, storage, (output % outputs)[:, None])
    tl.store(out + output[:, None] * depth + k, tile, (output < outputs)[:, None] & (k < depth))


@triton.jit
def load_tile(
    weight: Value, storage: Value, output: Value, start: Value, depth: Value, INPUTS: tl.constexpr, dtype: tl.constexpr
) -> Value:
    """[outputs, INPUTS] of the weights, but for `with_factors`. Beyond `depth` they are finite."""
    if storage.low == 0:
        stored = fetch(weight, output, start, depth, INPUTS, "")
        tile = scale_tile(stored, weight, storage, output, start, INPUTS)
    else:
        unit = start // INPUTS * (INPUTS // 8) + tl.arange(0, INPUTS // 8)[None, :]
        low = load_units(weight, storage, output[:, None], unit, 0, storage.low, 1, "")
        high = low
        if storage.high:
            high = load_units(weight, storage, output[:, None], unit, storage.low, storage.high, 1, "")
        SPAN: tl.constexpr = storage.group if storage.group < INPUTS else INPUTS
        run = start // INPUTS * (INPUTS // SPAN) + tl.arange(0, INPUTS // SPAN)[None, :]
        pairs = ()  # type: Value
        if SPAN < 16:
            for q in tl.static_range(4):
                pairs += (tl.join(decode(low, high, storage, q), decode(low, high, storage, 4 + q)),)
            tile = scale_tile(_in_order(pairs), weight, storage, output, start, INPUTS)
        elif storage.is_fp4 and dtype == tl.bfloat16 and not INTERPRETED:
            entry = _load_entries(weight.scales, output[:, None], run, SPAN, storage.group, storage.scales_stride)
            twice = (_fp4_scale(entry, storage) + (126 << 7)) * 0x10001
            for q in tl.static_range(4):
                pairs += (_decode_fp4_pair(low, _by_unit(twice, q, SPAN), q),)
            tile = _in_order(pairs)
        else:
            offset, scale, minimum = load_scales(weight, storage, output[:, None], run, SPAN)
            for q in tl.static_range(4):
                pair = tl.join(decode(low, high, storage, q), decode(low, high, storage, 4 + q))
                pair = (pair - _by_unit(offset, q, SPAN)[:, :, None]) * _by_unit(scale, q, SPAN)[:, :, None]
                if has_minimum(storage.kind):
                    pair += _by_unit(minimum, q, SPAN)[:, :, None]
                pairs += (pair,)
            tile = _in_order(pairs)
    return tile.to(dtype)


@triton.jit
def with_factors(x: Value, weight: Value, storage: Value, output: Value) -> Value:
    """Applies four-bit floats' factors, to their weights or to their sums."""
    if storage.is_fp4:
        x = x.to(tl.float32) * tl.load(weight.factors + output)
    return x


@triton.jit
def fetch(weight: Value, output: Value, start: Value, depth: Value, INPUTS: tl.constexpr, EVICT: tl.constexpr) -> Value:
    """A tile of floats, or of FP8 without its scales."""
    k = start + tl.arange(0, INPUTS)[None, :]
    return tl.load(weight.data + output[:, None] * weight.stride + k, k < depth, 0.0, eviction_policy=EVICT)


@triton.jit
def load_units(
    weight: Value, storage: Value, output: Value, index: Value,
    BELOW: tl.constexpr, BITS: tl.constexpr, COUNT: tl.constexpr, EVICT: tl.constexpr,
) -> Value:  # fmt: skip
    """Runs of `COUNT` units, each run as one integer, from the plane of `BITS` that has `BELOW` bits before it."""
    SIZE: tl.constexpr = BITS * COUNT
    ROW: tl.constexpr = storage.units * (storage.low + storage.high) // SIZE
    runs = weight.data.to(tl.pointer_type(_integer_of(SIZE))) + output * ROW + storage.units * BELOW // SIZE
    return tl.load(runs + index, index < storage.units // COUNT, 0, eviction_policy=EVICT)


@triton.constexpr_function
def _integer_of(size: int) -> tl.dtype:
    return {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}[size]


@triton.jit
def decode(low: Value, high: Value, storage: Value, FIELD: tl.constexpr) -> Value:
    """A field of some units, in float32. An integer code of b bits comes as 2^b + code, which needs no conversion."""
    BITS: tl.constexpr = storage.low + storage.high
    if storage.is_fp4:
        # One product moves the sign and the magnitude. As the lowest exponent bits, the latter keeps its subnormal.
        value = ((_move(low, FIELD, 4, 0) & 15) * 0x10400000 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
    elif storage.kind == "IQ4_NL" or storage.kind == "IQ4_XS":
        code = _move(low, FIELD, 4, 3) & 15 << 3
        value = (tl.where(code < 64, _IQ4_LOW, _IQ4_HIGH) >> (code & 63)).to(tl.int8).to(tl.float32)
    else:
        bits = _insert(tl.full(low.shape, (127 + BITS) << 23, tl.int32), low, FIELD, storage.low, 23 - BITS)
        if storage.high:
            bits = _insert(bits, high, FIELD, storage.high, 23 - storage.high)
        value = bits.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _move(units: Value, FIELD: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr) -> Value:
    """An int32 that has this field from bit `TO` on, among others."""
    FROM: tl.constexpr = FIELD * BITS % 32
    word = (units >> FIELD * BITS // 32 * 32).to(tl.int32)
    return word << TO - FROM if FROM < TO else word >> FROM - TO


@triton.jit
def _insert(bits: Value, units: Value, FIELD: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr) -> Value:
    """Sets the field in `bits`. Left to itself, the assembler would take two instructions for this."""
    moved, mask = _move(units, FIELD, BITS, TO), tl.full(bits.shape, (2**BITS - 1) * 2**TO, tl.int32)
    if INTERPRETED:
        bits |= moved & mask
    else:
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [moved, mask, bits], tl.int32, True, 1
        )
    return bits


@triton.jit
def _by_unit(x: Value, Q: tl.constexpr, SPAN: tl.constexpr) -> Value:
    """From a value for each run of `SPAN` inputs, to one for the Q-th pair of each unit."""
    OUTPUTS: tl.constexpr = x.shape[0]
    UNITS: tl.constexpr = x.shape[1] * SPAN // 8
    if SPAN == 16:
        x = x.reshape(OUTPUTS, UNITS // 4, 2).split()[Q // 2]
    return x[:, :, None].broadcast_to(OUTPUTS, x.shape[1], UNITS // x.shape[1]).reshape(OUTPUTS, UNITS)


@triton.jit
def _in_order(pairs: Value) -> Value:
    """From [outputs, units, e] for each q to [outputs, inputs]."""
    OUTPUTS: tl.constexpr = pairs[0].shape[0]
    BLOCKS: tl.constexpr = pairs[0].shape[1] // 4
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return joined.reshape(OUTPUTS, BLOCKS, 4, 2, 4).permute(0, 1, 4, 2, 3).reshape(OUTPUTS, BLOCKS * 32)


@triton.jit
def scale_tile(tile: Value, weight: Value, storage: Value, output: Value, start: Value, INPUTS: tl.constexpr) -> Value:
    if storage.kind != "":
        SPAN: tl.constexpr = storage.group if 0 < storage.group and storage.group < INPUTS else INPUTS  # noqa: SIM300
        run = start // INPUTS * (INPUTS // SPAN) + tl.arange(0, INPUTS // SPAN)[None, :, None]
        offset, scale, minimum = load_scales(weight, storage, output[:, None, None], run, SPAN)
        tile = (tile.to(tl.float32).reshape(output.shape[0], INPUTS // SPAN, SPAN) - offset) * scale
        if has_minimum(storage.kind):
            tile += minimum
        tile = tile.reshape(output.shape[0], INPUTS)
    return tile


@triton.constexpr_function
def has_minimum(kind: str) -> bool:
    return kind in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")


@triton.jit
def load_scales(weight: Value, storage: Value, output: Value, run: Value, SPAN: tl.constexpr) -> Value:
    """For runs of `SPAN` inputs, each within a group: a weight is (its decoded value - offset) * scale + minimum."""
    entry = _load_entries(weight.scales, output, run, SPAN, storage.group, storage.scales_stride)
    offset, minimum = tl.zeros(entry.shape, tl.float32), tl.zeros(entry.shape, tl.float32)
    if storage.kind == "fp8":
        scale = entry
    elif storage.is_fp4:
        scale = (_fp4_scale(entry, storage) << 16).to(tl.float32, bitcast=True)
    elif entry.dtype == tl.float32:
        bits = entry.to(tl.int32, bitcast=True)
        offset, scale = decode(bits, bits, storage, 0), (bits & -256).to(tl.float32, bitcast=True)
    else:
        if storage.kind != "IQ4_NL" and storage.kind != "IQ4_XS":
            offset += 2.0 ** (storage.low + storage.high) + storage.zero
        scale, minimum = _halves(entry, storage)
        if storage.factor_group:
            entry = _load_entries(weight.factors, output, run, SPAN, storage.factor_group, storage.factors_stride)
            factor, minimum_factor = _halves(entry, storage)
            scale, minimum = scale * factor, minimum * minimum_factor
    return offset, scale, minimum


@triton.jit
def _load_entries(
    entries: Value, output: Value, run: Value, SPAN: tl.constexpr, GROUP: tl.constexpr, STRIDE: tl.constexpr
) -> Value:
    index = 0 * run if GROUP == 0 else run // (GROUP // SPAN)
    if GROUP > SPAN and entries.dtype.element_ty == tl.float16:  # Triton prefetches no less than four bytes
        two = tl.load(entries.to(tl.pointer_type(tl.int32)) + output * (STRIDE // 2) + index // 2, index < STRIDE, 0)
        entry = (two >> index % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        entry = tl.load(entries + output * STRIDE + index, index < STRIDE, 0)
    return entry


@triton.jit
def _halves(entry: Value, storage: Value) -> Value:
    """A GGUF scale or factor, and its minimum's."""
    HALF: tl.constexpr = entry.dtype.primitive_bitwidth // 2
    if not has_minimum(storage.kind):
        own, other = entry, 0 * entry
    elif HALF == 16:
        own, other = (
            entry.to(tl.int16).to(tl.float16, bitcast=True),
            (entry >> 16).to(tl.int16).to(tl.float16, bitcast=True),
        )
    else:
        own, other = entry & 2**HALF - 1, entry >> HALF
    return own.to(tl.float32), other.to(tl.float32)


@triton.jit
def _fp4_scale(entry: Value, storage: Value) -> Value:
    """Its bits as a bfloat16."""
    return entry.to(tl.int32) << 7 if storage.kind == "mxfp4" else (entry.to(tl.int32) << 4) + (96 << 7)


@triton.jit
def _decode_fp4_pair(units: Value, scales: Value, Q: tl.constexpr) -> Value:
    """The same weights as `decode` and `load_scales` give, but two at a time in bfloat16: two instructions for each.

    Both halves of `scales` hold 2^126 times the scale.
    """
    codes = (units >> Q // 2 * 8 & 0x000F000F << Q % 2 * 4) * (0x1040 >> Q % 2 * 4) & -0x7E3F7E40
    first, second = tl.inline_asm_elementwise(
        "{ .reg .b32 zero, both; mov.b32 zero, 0x80008000; fma.rn.bf16x2 both, $2, $3, zero; mov.b32 {$0, $1}, both; }",
        "=h,=h,r,r", [codes, scales], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1,
    )  # fmt: skip
    return tl.join(first, second)
