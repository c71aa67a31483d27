"""GEMV: one row's product with a weight. It is memory-bound, so loading the weight starts before the row is ready."""

import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import Value, ceil_div, padded
from headlong.kernels.cuda.launching import Kernel, chained, wait_and_release
from headlong.kernels.cuda.weights.reading import (
    decode,
    fetch,
    has_minimum,
    load_scales,
    load_units,
    operands,
    scale_tile,
    with_factors,
)
from headlong.kernels.weights import Matrix

_THREADS = tl.constexpr(128)
_PACKED_OUTPUTS = 4  # for one program


def takes(x: Tensor, weight: Matrix) -> bool:
    """Whether these kernels can run it. Packed weights are read by half blocks, with a scale for at least 16 inputs."""
    if weight.kind in (None, "fp8"):
        return True
    return x.itemsize == 2 and not (x.data_ptr() % 16 or weight.in_features % 32 or weight.group % 16)


def multiply(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
    outputs, depth = weight.out_features, weight.in_features
    arguments = x, *operands(weight), bias, out, outputs, depth
    if weight.kind in (None, "fp8"):
        _float_row[(ceil_div(outputs, 2),)](*arguments, 2, min(2048, padded(depth, 16)), **chained(x))
    else:
        _packed_row[(ceil_div(outputs, _PACKED_OUTPUTS),)](*arguments, _PACKED_OUTPUTS, **chained(x))


@Kernel
def _float_row(
    x: Value, weight: Value, storage: Value, bias: Value, out: Value, outputs: Value,
    DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    wanted, k = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)[None, :]
    output = tl.minimum(wanted, outputs - 1).to(tl.int64)
    coming = fetch(weight, output, 0, DEPTH, INPUTS, "evict_first")
    one_scale: tl.constexpr = storage.kind == "fp8" and storage.group == 0
    scale = tl.load(weight.scales + output) if one_scale else 1.0
    wait_and_release()
    sums = tl.zeros([OUTPUTS, INPUTS], tl.float32)
    for start in tl.static_range(0, DEPTH, INPUTS):
        stored = coming
        if start + INPUTS < DEPTH:
            coming = fetch(weight, output, start + INPUTS, DEPTH, INPUTS, "evict_first")
        tile = stored if one_scale else scale_tile(stored, weight, storage, output, start, INPUTS)
        sums += tile.to(tl.float32) * tl.load(x + start + k, start + k < DEPTH, 0.0).to(tl.float32)
    total = tl.sum(sums, 1) * scale
    if bias is not None:
        total += tl.load(bias + output)
    tl.store(out + wanted, total, wanted < outputs)


@Kernel
def _packed_row(
    x: Value, weight: Value, storage: Value, bias: Value, out: Value, outputs: Value,
    DEPTH: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Every tensor has one element for each thread, or Triton would move data between threads to unpack it.

    A thread takes two units at a time, which are half a block: four adjacent inputs for each q. Offsets and minimums
    apply to the sum of a group's inputs.
    """
    GROUPS: tl.constexpr = 2 if storage.group == 16 else 1  # in a block
    first, thread = tl.program_id(0) * OUTPUTS, tl.arange(0, _THREADS)
    coming = _fetch_halves(weight, storage, first, outputs, thread, GROUPS, OUTPUTS)
    wait_and_release()
    totals = (tl.zeros([_THREADS], tl.float32),) * OUTPUTS
    for start in range(0, DEPTH // 16, _THREADS):
        stored, half = coming, start + thread
        coming = _fetch_halves(weight, storage, first, outputs, half + _THREADS, GROUPS, OUTPUTS)
        for group in tl.static_range(GROUPS):
            inputs: Value = ()
            inputs_sum = 0.0
            for q in tl.static_range(4 // GROUPS * group, 4 // GROUPS * (group + 1)):
                four = tl.load(
                    x.to(tl.pointer_type(tl.int64)) + half // 2 * 8 + 2 * q + half % 2, half < DEPTH // 16, 0
                )
                for i in tl.static_range(4):
                    value = (four >> (16 * i)).to(tl.int16).to(x.dtype.element_ty, bitcast=True).to(tl.float32)
                    inputs += (value,)
                    inputs_sum += value
            added: Value = ()
            for o in tl.static_range(OUTPUTS):
                lows, highs, scales = stored[o]
                offset, scale, minimum = scales[group]
                total = -offset * inputs_sum
                for k in tl.static_range(16 // GROUPS):  # in unit k // 2 % 2, with e = k % 2
                    field = decode(
                        lows[k // 2 % 2], highs[k // 2 % 2], storage, k % 2 * 4 + 4 // GROUPS * group + k // 4
                    )
                    total += field * inputs[k]
                total = totals[o] + scale * total
                if has_minimum(storage.kind):
                    total += minimum * inputs_sum
                added += (total,)
            totals = added
    for o in tl.static_range(OUTPUTS):
        output = tl.minimum(first + o, outputs - 1)
        result = with_factors(tl.sum(totals[o]), weight, storage, output)
        if bias is not None:
            result += tl.load(bias + output)
        tl.store(out + first + o, result, first + o < outputs)


@triton.jit
def _fetch_halves(
    weight: Value,
    storage: Value,
    first: Value,
    outputs: Value,
    half: Value,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> Value:
    """For each output: two units of each plane, and their groups' scales."""
    fetched: Value = ()
    for o in tl.static_range(OUTPUTS):
        output = tl.minimum(first + o, outputs - 1).to(tl.int64)
        lows = _fetch_two(weight, storage, output, half, 0, storage.low)
        highs = _fetch_two(weight, storage, output, half, storage.low, storage.high) if storage.high else lows
        scales: Value = ()
        for group in tl.static_range(GROUPS):
            run = half // 2 * GROUPS + group
            scales += (load_scales(weight, storage, output, run, 32 // GROUPS),)
        fetched += ((lows, highs, scales),)
    return fetched


@triton.jit
def _fetch_two(
    weight: Value, storage: Value, output: Value, half: Value, BELOW: tl.constexpr, BITS: tl.constexpr
) -> Value:
    if BITS == 8:
        first = load_units(weight, storage, output, 2 * half, BELOW, BITS, 1, "")
        second = load_units(weight, storage, output, 2 * half + 1, BELOW, BITS, 1, "evict_first")
    else:
        first = load_units(weight, storage, output, half, BELOW, BITS, 2, "evict_first")
        second = first >> 8 * BITS
    return first, second
