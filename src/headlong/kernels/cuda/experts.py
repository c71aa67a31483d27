"""Fused mixture-of-experts (MoE) kernels, over the tiles of pairs that `expert_tiles` describes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import INF, Value, capped, ceil_div, padded, sort_key
from headlong.kernels.cuda.expert_adapters import changes_of_pairs
from headlong.kernels.cuda.expert_tiles import Listing, find_tile, list_pairs
from headlong.kernels.cuda.launching import Kernel, varying
from headlong.kernels.cuda.ops import CudaKernels, implements
from headlong.kernels.cuda.rowwise import activated
from headlong.kernels.cuda.weights import load_tile, operands
from headlong.kernels.data import ExpertAdapters, ExpertMLPs, Router, Routes, Rows
from headlong.kernels.interface import Kernels
from headlong.kernels.weights import Matrix

_FEW_ROWS = 16  # up to this many, cuBLAS would leave a router's product to one multiprocessor
_BLOCK = tl.constexpr(512)
_FEW_PAIRS = 8  # up to this many pairs for each expert, reading its weights takes all the time


class ExpertTiling(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def tilings(num_pairs: int, num_experts: int, element_size: int) -> tuple[ExpertTiling, ExpertTiling]:
    """The tilings of the gate and up projection, and of the down projection."""
    if element_size > 2:
        return ExpertTiling(16, 32, 64, 4, 2), ExpertTiling(16, 32, 64, 4, 2)
    if num_pairs <= _FEW_PAIRS * num_experts:
        return ExpertTiling(16, 32, 128, 4, 4), ExpertTiling(16, 32, 128, 4, 5)
    if num_pairs <= 64 * num_experts:
        return ExpertTiling(64, 64, 64, 4, 4), ExpertTiling(64, 128, 64, 4, 4)
    return ExpertTiling(128, 128, 64, 8, 3), ExpertTiling(128, 256, 64, 8, 3)


@implements(Kernels.router_logits)
def router_logits(kernels: CudaKernels, x: Tensor, weight: Matrix) -> Tensor:
    count, width = x.shape
    if count > _FEW_ROWS or kernels.batch_invariant:
        return kernels.linear_wide(x, weight, None)
    logits = x.new_empty(count, weight.out_features, dtype=torch.float32)
    _score[(weight.out_features, count)](x, weight.data, logits, x.stride(0), width, padded(width))
    return logits


@implements(Kernels.route)
def route(logits: Tensor, router: Router, rows: Rows) -> Routes:
    count, size = len(logits), logits.shape[1] // router.num_groups
    routes = Routes(logits.new_empty(count, router.top_k, dtype=torch.int32), logits.new_empty(count, router.top_k))
    scoring = router.logit_bias, router.soft_cap, router.sigmoid, router.bias, router.top_k
    weighting = router.normalize, router.eps, router.expert_scales, router.scale
    groups = router.num_groups, router.kept_groups, router.group_best, size
    blocks = padded(router.num_groups), padded(size), padded(router.top_k)
    _choose[(count,)](logits, logits.stride(0), rows.slot, routes, *scoring, *weighting, *groups, *blocks, num_warps=1)
    return routes


@Kernel
def _score(x: Value, weight: Value, out: Value, stride: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    expert, row, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    own = tl.load(weight + expert * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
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
    outputs = run_listed(x, listing, mlps, adapters, batch_invariant=kernels.batch_invariant)
    return kernels.mix_experts(outputs, routes, join())


@implements(Kernels.run_experts)
def run_experts(
    kernels: CudaKernels, x: Tensor, routes: Routes, mlps: ExpertMLPs, adapters: ExpertAdapters | None = None
) -> Tensor:
    return run_listed(
        x, list_pairs(routes, len(mlps.down.data)), mlps, adapters, batch_invariant=kernels.batch_invariant
    )


def run_listed(
    x: Tensor, listing: Listing, mlps: ExpertMLPs, adapters: ExpertAdapters | None, *, batch_invariant: bool
) -> Tensor:
    (members, counts, top_k), (experts, rows) = listing, listing.members.shape
    num_pairs, gate_up, down = listing.num_pairs, mlps.gate_up, mlps.down
    alpha, limit = mlps.clamped or (0.0, 0.0)

    def multiply(inputs: Tensor, stack: Matrix, tiling: ExpertTiling, *, is_up: bool) -> Tensor:
        gated, bias = is_up and mlps.gated, mlps.gate_up_bias if is_up else mlps.down_bias
        width = stack.out_features // (1 + gated)
        if stack.kind:  # quantized tiles are dequantized in registers, in float32
            tiling = tiling._replace(outputs=min(tiling.outputs, 64), stages=3)
        changes = adapters and changes_of_pairs(inputs, listing, adapters, int(not is_up), stack.out_features)
        if stack.order is not None:
            inputs = inputs[:, stack.order]
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        out, tiles = x.new_empty(num_pairs, width), listing.most_tiles(tiling.pairs)
        _multiply[(tiles * ceil_div(width, tiling.outputs),)](
            inputs, *operands(stack), bias, changes, members, counts, out, rows, inputs.stride(0),
            top_k if is_up else 1, mlps.activation if is_up else None, alpha, limit, gated, width, stack.in_features,
            experts, padded(experts), *tiling[:3], **options,
        )  # fmt: skip
        return out

    # The smallest tiles would sum dequantized weights in another order than the rest.
    least = (_FEW_PAIRS + 1) * experts if batch_invariant and (gate_up.kind or down.kind) else 0
    first, second = tilings(max(num_pairs, least), experts, x.itemsize)
    return multiply(multiply(x, gate_up, first, is_up=True), down, second, is_up=False).view(rows, -1)


@varying("rows")
def _multiply(
    x: Value, weight: Value, storage: Value, bias: Value, changes: Value, members: Value, counts: Value, out: Value,
    rows: Value, stride: Value, PAIRS_PER_INPUT: tl.constexpr, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(WIDTH, OUTPUTS)
    expert, pair, live = find_tile(members, counts, rows, tl.program_id(0) // blocks, EXPERTS, BLOCK_EXPERTS, PAIRS)
    if expert < EXPERTS:
        column, k = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
        inputs = x + (pair // PAIRS_PER_INPUT * stride)[:, None] + k[None, :]
        own = expert.to(tl.int64) * (1 + GATED) * WIDTH + column % WIDTH
        total, up = tl.zeros([PAIRS, OUTPUTS], tl.float32), tl.zeros([PAIRS, OUTPUTS], tl.float32)
        for start in range(0, DEPTH, INPUTS):
            inside = k < (DEPTH - start if DEPTH % INPUTS else INPUTS)
            block = tl.load(inputs + start, live[:, None] & inside[None, :], 0.0)
            first = load_tile(weight, storage, own, start, DEPTH, INPUTS, block.dtype)
            total = tl.dot(block, first.T, total, input_precision="ieee")
            if GATED:
                second = load_tile(weight, storage, own + WIDTH, start, DEPTH, INPUTS, block.dtype)
                up = tl.dot(block, second.T, up, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + own)[None, :]
            if GATED:
                up += tl.load(bias + own + WIDTH)[None, :]
        if changes is not None:
            change = changes + pair[:, None] * (1 + GATED) * WIDTH + (column % WIDTH)[None, :]
            total += tl.load(change, live[:, None], 0.0)
            if GATED:
                up += tl.load(change + WIDTH, live[:, None], 0.0)
        if ACTIVATION is not None:
            total = _activate_pairs(total, up, ACTIVATION, ALPHA, LIMIT, GATED)
        tl.store(out + pair[:, None] * WIDTH + column[None, :], total, live[:, None] & (column < WIDTH)[None, :])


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
    _mix[(rows, ceil_div(width, _BLOCK.value))](outputs, routes, shared, out, *strides, top_k, width)
    return out


@Kernel
def _mix(
    outputs: Value, routes: Value, shared: Value, out: Value, stride: Value, shared_stride: Value,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros([_BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        own = tl.load(outputs + row * stride + choice * WIDTH + column, column < WIDTH, 0.0)
        total += own * tl.load(routes.weight + row * TOP_K + choice)
    if shared is not None:
        total += tl.load(shared + row * shared_stride + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
