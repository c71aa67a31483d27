"""Sampling, without sorting the vocabulary. `reference/decoding.py` defines the filters and the noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.common import INF, Value, from_sort_key, padded, sort_key
from headlong.kernels.data import Draws, Samples, Settings

_PART = tl.constexpr(2048)  # tokens that one program races


def sample(logits: Tensor, draws: Draws, settings: Settings, out: Samples, *, filtered: bool) -> None:
    (rows, vocab), stride = logits.shape, logits.stride(0)
    floors = logits.new_empty(rows) if filtered else None
    if filtered:
        _find_floors[(rows,)](logits, draws, settings, floors, stride, vocab, min(8192, padded(vocab)), num_warps=32)
    parts = triton.cdiv(vocab, _PART.value)
    # For each part: its largest logit, its sum of exp(logit - largest), its best noisy score, and that score's token.
    heats = (*(logits.new_empty(rows, parts) for _ in range(3)), logits.new_empty(rows, parts, dtype=torch.int32))
    _race_parts[(rows, parts)](logits, draws, settings, floors, heats, stride, vocab)
    _choose[(rows,)](logits, heats, out, stride, parts, padded(parts), num_warps=1)


@triton.jit
def _find_floors(
    logits: Value, draws: Value, settings: Value, floors: Value, stride: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The lowest logit that passes each row's filters."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(draws.slot + row)
    temperature, top_k = tl.load(settings.temperature + slot), tl.load(settings.top_k + slot)
    top_p = tl.load(settings.top_p + slot)
    scores, floor = logits + row * stride, tl.full([], -INF, tl.float32)
    if (temperature > 0) & (top_k > 0):
        floor = _find_threshold(scores, floor, None, None, top_k.to(tl.float32), VOCAB, BLOCK)
    if (temperature > 0) & (top_p < 1):
        peaks, sums = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            peaks = tl.maximum(peaks, _load_block(scores, start, VOCAB, BLOCK))
        peak = tl.max(peaks)
        for start in range(0, VOCAB, BLOCK):
            sums += _weigh(_load_block(scores, start, VOCAB, BLOCK), floor, peak, 1 / temperature)
        floor = _find_threshold(scores, floor, peak, 1 / temperature, top_p * tl.sum(sums), VOCAB, BLOCK)
    tl.store(floors + row, floor)


@triton.jit
def _find_threshold(
    scores: Value, floor: Value, peak: Value, sharpness: Value, target: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> Value:
    """The largest score at or above which the weights reach `target`. Each pass settles two bits of its sort key."""
    found = tl.full([], -(2**31), tl.int32)
    for turn in range(16):
        step = (tl.full([], 1, tl.int32) << 30) >> 2 * turn
        first, second, third = (
            tl.zeros([BLOCK], tl.float32),
            tl.zeros([BLOCK], tl.float32),
            tl.zeros([BLOCK], tl.float32),
        )
        for start in tl.range(0, VOCAB, BLOCK, num_stages=2):
            x = _load_block(scores, start, VOCAB, BLOCK)
            key, weight = sort_key(x), _weigh(x, floor, peak, sharpness)
            first += tl.where(key >= found + step, weight, 0.0)
            second += tl.where(key >= found + step + step, weight, 0.0)
            third += tl.where(key >= found + step + step + step, weight, 0.0)
        found += tl.where(tl.sum(first) >= target, step, 0) + tl.where(tl.sum(second) >= target, step, 0)
        found += tl.where(tl.sum(third) >= target, step, 0)
    return tl.where(found > sort_key(floor), from_sort_key(found), floor)


@triton.jit
def _load_block(scores: Value, start: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    token = start + tl.arange(0, BLOCK)
    return tl.load(scores + token, token < VOCAB, -INF)


@triton.jit
def _weigh(x: Value, floor: Value, peak: Value, sharpness: Value) -> Value:
    """A token's unnormalized probability or, without a peak, 1."""
    return tl.where(x >= floor, 1.0 if peak is None else tl.exp((x - peak) * sharpness), 0.0)


@triton.jit
def _race_parts(
    logits: Value, draws: Value, settings: Value, floors: Value, heats: Value, stride: Value, VOCAB: tl.constexpr
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PART
    slot = tl.load(draws.slot + row)
    temperature = tl.load(settings.temperature + slot)
    x = _load_block(logits + row * stride, start, VOCAB, _PART)
    scores = x
    if temperature > 0:
        noise = _gumbel(settings.noise_key + 2 * slot, tl.load(draws.output_index + row), start + tl.arange(0, _PART))
        scores = x + temperature * noise  # orders as x / temperature + noise does, and cannot overflow
        if floors is not None:
            scores = tl.where(x >= tl.load(floors + row), scores, -INF)
    peak = tl.max(x)
    best, winner = tl.max(scores, 0, return_indices=True)
    heat = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(heats[0] + heat, peak)
    tl.store(heats[1] + heat, tl.sum(tl.where(x == -INF, 0.0, tl.exp(x - peak))))
    tl.store(heats[2] + heat, best)
    tl.store(heats[3] + heat, start + winner)


@triton.jit
def _choose(logits: Value, heats: Value, out: Value, stride: Value, PARTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    heat, inside = row * PARTS + part, part < PARTS
    peaks = tl.load(heats[0] + heat, inside, -INF)
    peak = tl.max(peaks)
    # NaN if any logit is, or if the peak is infinite.
    log_sum = peak + tl.log(tl.sum(tl.load(heats[1] + heat, inside, 0.0) * tl.exp(peaks - peak)))
    winner = tl.argmax(tl.load(heats[2] + heat, inside, -INF), 0)
    token = tl.load(heats[3] + row * PARTS + winner, log_sum == log_sum, 0)
    tl.store(out.token + row, token)
    tl.store(out.log_sum + row, log_sum)
    tl.store(out.logprob + row, tl.load(logits + row * stride + token) - log_sum)


@triton.jit
def _gumbel(key: Value, output_index: Value, token: Value) -> Value:
    turn = _scramble(output_index.to(tl.uint32))
    inner, outer = _scramble(turn ^ tl.load(key).to(tl.uint32)), _scramble(turn ^ tl.load(key + 1).to(tl.uint32))
    u = ((_scramble(_scramble(token.to(tl.uint32) ^ inner) ^ outer) >> 1).to(tl.float32) + 0.5) * 2.0**-31
    # -log(1 - u), by its series where 1 - u would lose the digits that decide the race.
    wait = tl.where(u < 2.0**-6, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(tl.maximum(1 - u, 2.0**-32)))
    return -tl.log(wait)


@triton.jit
def _scramble(x: Value) -> Value:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
