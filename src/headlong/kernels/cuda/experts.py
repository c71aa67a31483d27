"""Fused mixture-of-experts (MoE) kernels, over the tiles of pairs that `expert_tiles` describes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.card import card_of
from headlong.kernels.cuda.common import INF, Value, capped, ceil_div, padded, sort_key
from headlong.kernels.cuda.expert_adapters import changes_of_pairs
from headlong.kernels.cuda.expert_tiles import Listing, find_tile, list_pairs
from headlong.kernels.cuda.launching import Kernel, chained, varying, wait_and_release
from headlong.kernels.cuda.ops import CudaKernels, implements
from headlong.kernels.cuda.rowwise import activated
from headlong.kernels.cuda.weights.reading import load_tile, operands, with_factors
from headlong.kernels.data import ExpertAdapters, ExpertMLPs, Router, Routes, Rows
from headlong.kernels.interface import Kernels
from headlong.kernels.weights import FP4_GROUPS, Matrix

_FEW_ROWS = 16  # up to this many, cuBLAS would leave a router's product to one multiprocessor
_BLOCK = tl.constexpr(512)


class ExpertTiling(NamedTuple):
    pairs: int
    outputs: int  # of the weight, so that a gated projection has half as many results
    inputs: int
    warps: int
    stages: int


# Tuned on an H100, and listed by the most pairs for an average expert that each serves.
_FOR_FLOATS = {
    4: ExpertTiling(16, 64, 128, 4, 6),
    20: ExpertTiling(32, 64, 128, 4, 4),
    64: ExpertTiling(64, 128, 64, 4, 4),
    math.inf: ExpertTiling(128, 256, 64, 8, 4),
}
_FOR_QUANTIZED = {
    8: ExpertTiling(16, 64, 256, 4, 4),
    24: ExpertTiling(32, 128, 256, 4, 3),
    48: ExpertTiling(64, 128, 64, 4, 4),
    256: ExpertTiling(128, 256, 128, 8, 3),
    math.inf: ExpertTiling(256, 128, 64, 8, 4),
}
_FOR_FLOAT32 = ExpertTiling(16, 64, 32, 4, 2)


def choose_tiling(pairs_per_expert: float, stack: Matrix, x: Tensor) -> ExpertTiling:
    """Each output sums its inputs in one order, so all tilings give the same bits."""
    if x.itemsize > 2:
        return _FOR_FLOAT32
    table = _FOR_QUANTIZED if stack.kind else _FOR_FLOATS
    pairs, outputs, inputs, warps, stages = next(own for most, own in table.items() if pairs_per_expert <= most)
    if stack.kind and stack.kind not in FP4_GROUPS:  # decoding in float32 takes twice the registers
        outputs = 16 * warps
    inputs = min(inputs, padded(min(stack.in_features, 16 * stack.group or stack.in_features), 32))
    weight_bytes = stack.member(0).nbytes / (stack.out_features * stack.in_features)
    room = (card_of(x.device).shared_bytes - 4096) / (inputs * (pairs * x.itemsize + outputs * weight_bytes))
    return ExpertTiling(pairs, outputs, inputs, warps, min(stages, int(room)))


@implements(Kernels.router_logits)
def router_logits(kernels: CudaKernels, x: Tensor, weight: Matrix) -> Tensor:
    count, width = x.shape
    if count > _FEW_ROWS or kernels.batch_invariant:
        return kernels.linear_wide(x, weight, None)
    logits = x.new_empty(count, weight.out_features, dtype=torch.float32)
    _score[(weight.out_features, count)](x, weight.data, logits, x.stride(0), width, padded(width), **chained(x))
    return logits


@implements(Kernels.route)
def route(logits: Tensor, router: Router, rows: Rows) -> Routes:
    count, size = len(logits), logits.shape[1] // router.num_groups
    routes = Routes(logits.new_empty(count, router.top_k, dtype=torch.int32), logits.new_empty(count, router.top_k))
    scoring = router.logit_bias, router.soft_cap, router.sigmoid, router.bias, router.top_k
    weighting = router.normalize, router.eps, router.expert_scales, router.scale
    groups = router.num_groups, router.kept_groups, router.group_best, size
    blocks = padded(router.num_groups), padded(size), padded(router.top_k)
    _choose[(count,)](
        logits, logits.stride(0), rows.slot, routes, *scoring, *weighting, *groups, *blocks,
        num_warps=1, **chained(logits),
    )  # fmt: skip
    return routes


@Kernel
def _score(x: Value, weight: Value, out: Value, stride: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    expert, row, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    own = tl.load(weight + expert * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    wait_and_release()
    tl.store(
        out + row * tl.num_programs(0) + expert, tl.sum(own * tl.load(x + row * stride + column, column < WIDTH, 0.0))
    )


@Kernel
def _choose(
    logits: Value, stride: Value, slots: Value, routes: Value, logit_bias: Value, CAP: tl.constexpr,
    SIGMOID: tl.constexpr, bias: Value, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, eps: Value, expert_scales: Value,
    scale: Value, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    row, group, member = tl.program_id(0), tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_SIZE)[None, :]
    expert, inside = group[:, None] * SIZE + member, (group < GROUPS)[:, None] & (member < SIZE)
    wait_and_release()
    scores = tl.load(logits + row * stride + expert, inside, -INF)
    if logit_bias is not None:
        scores += tl.load(logit_bias + expert, inside, 0.0)
    if CAP != 0:
        scores = tl.where(inside, capped(scores, CAP), -INF)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores if bias is None else scores + tl.load(bias + expert, inside, 0.0)
    merits = tl.where(inside, tl.where(merits > -INF, merits, 0.0), -INF)  # without NaN, whose order is undefined

    if KEPT < GROUPS:
        ranks, first = tl.max(merits, 1, return_indices=True)
        if BEST == 2:
            ranks += tl.max(tl.where(member == first[:, None], -INF, merits), 1)
        ahead = (ranks[None, :] > ranks[:, None]) | (
            (ranks[None, :] == ranks[:, None]) & (group[None, :] < group[:, None])
        )
        merits = tl.where(tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < KEPT, merits, -INF)

    # As integers, which a warp compares in one instruction.
    keys, ids = sort_key(tl.ravel(merits)), tl.ravel(tl.where(inside, expert, GROUPS * SIZE))
    choice = tl.arange(0, BLOCK_K)
    chosen = tl.full([BLOCK_K], -1, tl.int32)
    for k in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), ids, GROUPS * SIZE))
        chosen, keys = tl.where(choice == k, best, chosen), tl.where(ids == best, -(2**31), keys)
    weights = tl.sum(tl.where(chosen[:, None] == ids[None, :], tl.ravel(scores)[None, :], 0.0), 1)
    if NORMALIZE:
        weights /= tl.sum(weights) + eps
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen, choice < TOP_K, 0.0)
    tl.store(routes.expert + row * TOP_K + choice, tl.where(tl.load(slots + row) >= 0, chosen, -1), choice < TOP_K)
    tl.store(routes.weight + row * TOP_K + choice, weights * scale, choice < TOP_K)


@implements(Kernels.apply_experts)
def apply_experts(
    kernels: CudaKernels,
    x: Tensor,
    routes: Routes,
    mlps: ExpertMLPs,
    shared: Callable[[], Tensor | None],
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    # The shared experts start only now: a small kernel is several times slower beside one that saturates memory.
    listing, join = list_pairs(routes, len(mlps.down.data)), kernels.start(shared)
    return kernels.mix_experts(run_listed(x, listing, mlps, adapters), routes, join())


@implements(Kernels.run_experts)
def run_experts(x: Tensor, routes: Routes, mlps: ExpertMLPs, adapters: ExpertAdapters | None = None) -> Tensor:
    return run_listed(x, list_pairs(routes, len(mlps.down.data)), mlps, adapters)


def run_listed(x: Tensor, listing: Listing, mlps: ExpertMLPs, adapters: ExpertAdapters | None) -> Tensor:
    (members, counts, top_k), (experts, rows) = listing, listing.members.shape
    alpha, limit = mlps.clamped or (0.0, 0.0)

    def multiply(inputs: Tensor, stack: Matrix, *, is_up: bool) -> Tensor:
        gated, bias = is_up and mlps.gated, mlps.gate_up_bias if is_up else mlps.down_bias
        width, tiling = stack.out_features // (1 + gated), choose_tiling(listing.num_pairs / experts, stack, x)
        changes = adapters and changes_of_pairs(inputs, listing, adapters, int(not is_up), stack.out_features)
        if stack.order is not None:
            inputs = inputs[:, stack.order]
        out, tiles = x.new_empty(listing.num_pairs, width), listing.most_tiles(tiling.pairs)
        _multiply[(tiles * ceil_div(stack.out_features, tiling.outputs),)](
            inputs, *operands(stack), bias, changes, members, counts, out, rows, inputs.stride(0),
            top_k if is_up else 1, mlps.activation if is_up else None, alpha, limit, gated, width, stack.in_features,
            experts, padded(experts), *tiling[:3], num_warps=tiling.warps, num_stages=tiling.stages, **chained(x),
        )  # fmt: skip
        return out

    return multiply(multiply(x, mlps.gate_up, is_up=True), mlps.down, is_up=False).view(rows, -1)


@varying("rows")
def _multiply(
    x: Value, weight: Value, storage: Value, bias: Value, changes: Value, members: Value, counts: Value, out: Value,
    rows: Value, stride: Value, PAIRS_PER_INPUT: tl.constexpr, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The weights are the left operand, as only that may come from registers and only the right may be narrow.

    A gated tile alternates 8 outputs of the gate and 8 of the up projection, which leaves both in one thread.
    """
    COLUMNS: tl.constexpr = OUTPUTS // (1 + GATED)
    blocks, place = tl.cdiv(WIDTH, COLUMNS), tl.arange(0, OUTPUTS)
    first = tl.program_id(0) % blocks * COLUMNS
    if GATED:  # by bit operations: Triton 3.6 takes a remainder of short runs to be aligned, and would widen the loads
        output = (first + (place >> 4 << 3 | place & 7)) % WIDTH + (place >> 3 & 1) * WIDTH
    else:
        output = (first + place) % WIDTH
    if ACTIVATION is not None:  # otherwise the listing is complete, as the first projection has waited for it
        wait_and_release()
    expert, pair, live = find_tile(members, counts, rows, tl.program_id(0) // blocks, EXPERTS, BLOCK_EXPERTS, PAIRS)
    if ACTIVATION is None:
        wait_and_release()
    if expert < EXPERTS:
        k, own = tl.arange(0, INPUTS), expert.to(tl.int64) * (1 + GATED) * WIDTH + output
        inputs = x + (pair // PAIRS_PER_INPUT * stride)[:, None] + k[None, :]
        total = tl.zeros([OUTPUTS, PAIRS], tl.float32)
        for start in range(0, DEPTH, INPUTS):
            inside = k < (DEPTH - start if DEPTH % INPUTS else INPUTS)
            block = tl.load(inputs + start, live[:, None] & inside[None, :], 0.0)
            tile = load_tile(weight, storage, own, start, DEPTH, INPUTS, block.dtype)
            total = tl.dot(tile, block.T, total, input_precision="ieee")
        total = with_factors(total, weight, storage, own[:, None])
        if bias is not None:
            total += tl.load(bias + own)[:, None]
        if changes is not None:
            total += tl.load(changes + pair[None, :] * (1 + GATED) * WIDTH + output[:, None], live[None, :], 0.0)
        up = total
        if GATED:
            total, up = total.reshape(OUTPUTS // 16, 2, 8, PAIRS).permute(0, 2, 3, 1).reshape(COLUMNS, PAIRS, 2).split()
        if ACTIVATION is not None:
            total = _activate_pairs(total, up, ACTIVATION, ALPHA, LIMIT, GATED)
        column = first + tl.arange(0, COLUMNS)
        result = total.to(out.dtype.element_ty).T
        tl.store(out + pair[:, None] * WIDTH + column[None, :], result, live[:, None] & (column < WIDTH)[None, :])


@triton.jit
def _activate_pairs(
    gate: Value, up: Value, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, GATED: tl.constexpr
) -> Value:
    """With a `LIMIT`, it is a `ClampedSwiGLU`. Its comparisons pass NaN on."""
    if LIMIT != 0:
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        gate = gate * tl.sigmoid(ALPHA * gate) * (up + 1)
    elif GATED:
        gate = activated(gate, KIND) * up
    else:
        gate = activated(gate, KIND)
    return gate


@implements(Kernels.mix_experts)
def mix_experts(outputs: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
    rows, top_k = routes.weight.shape
    width = outputs.shape[1] // top_k
    out, strides = outputs.new_empty(rows, width), (outputs.stride(0), 0 if shared is None else shared.stride(0))
    _mix[(rows, ceil_div(width, _BLOCK.value))](outputs, routes, shared, out, *strides, top_k, width, **chained(out))
    return out


@Kernel
def _mix(
    outputs: Value, routes: Value, shared: Value, out: Value, stride: Value, shared_stride: Value,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros([_BLOCK], tl.float32)
    wait_and_release()
    for choice in tl.static_range(TOP_K):
        own = tl.load(outputs + row * stride + choice * WIDTH + column, column < WIDTH, 0.0)
        total += own * tl.load(routes.weight + row * TOP_K + choice)
    if shared is not None:
        total += tl.load(shared + row * shared_stride + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
