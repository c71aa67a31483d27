"""Online softmax, as in FlashAttention: it takes keys a block at a time, and can be split between programs."""

import triton
import triton.language as tl

from headlong.kernels.cuda.common import INF, LOG2_E, Value, capped

MAX_SPLITS = tl.constexpr(32)


@triton.jit
def start_softmax(cache: Value, head: Value, split: Value, shape: Value) -> Value:
    """A softmax in progress: the weighted sum of values, the largest score, and the sum of weights.

    The largest starts finite, so that a query may see nothing at first. The first split starts with any sinks.
    """
    QUERIES: tl.constexpr = head.shape[0]
    peak, weight = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    if shape.has_sinks:
        peak = tl.where(split == 0, tl.maximum(tl.load(cache.sinks + head) * LOG2_E, peak), peak)
        weight = tl.where(split == 0, 1.0, weight)
    return tl.zeros([QUERIES, shape.value_block], tl.float32), peak, weight


@triton.jit
def accumulate(
    queries: Value, keys: Value, values: Value, seen: Value, scale: Value, bias: Value, state: Value, shape: Value
) -> Value:
    """Adds a block of keys and values to an online softmax, in base 2."""
    query, latent = queries
    total, peak, weight = state
    values = values.to(query.dtype)
    scores = tl.dot(query, keys.to(query.dtype).T, input_precision="ieee")
    if shape.latent_stride:
        scores = tl.dot(latent, values.T, scores, input_precision="ieee")
    scores *= scale
    if shape.soft_cap != 0:
        scores = capped(scores, shape.soft_cap)
    if shape.bias_width:
        scores += bias
    if seen is not None:
        scores = tl.where(seen, scores, -INF)
    top = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
    total = tl.dot(weights.to(query.dtype), values, total * decay[:, None], input_precision="ieee")
    if shape.batch_invariant:  # a dot product sums in a fixed order; a reduction's order depends on the tile's layout
        ones = tl.full([shape.tokens, 16], 1, query.dtype)
        added = tl.max(tl.dot(weights.to(query.dtype), ones, input_precision="ieee"), 1)
    else:
        added = tl.sum(weights, 1)
    return total, top, weight * decay + added


@triton.jit
def unscale(state: Value, cache: Value) -> Value:
    """Applies an FP8 KV cache's value scale to a finished softmax."""
    total, peak, weight = state
    if cache.value_pages.dtype.element_ty.is_fp8():
        total *= cache.value_scale
    return total, peak, weight


@triton.jit
def store_means(state: Value, out: Value, vector: Value, live: Value, shape: Value) -> None:
    column = tl.arange(0, shape.value_block)[None, :]
    means = state[0] / tl.maximum(state[2], 1.0)[:, None]  # a split that saw anything has a weight of at least 1
    tl.store(out + vector[:, None] * shape.value_dim + column, means, live[:, None] & (column < shape.value_dim))


@triton.jit
def store_parts(state: Value, parts: Value, vector: Value, live: Value, shape: Value) -> None:
    store_means(state, parts.means, vector, live, shape)
    tl.store(parts.log_sums + vector, state[1] + tl.log2(tl.maximum(state[2], 1.0)), live)


@triton.jit
def merge_parts(
    parts: Value, first: Value, stride: Value, count: Value, out: Value, target: Value, shape: Value
) -> None:
    split, column = tl.arange(0, MAX_SPLITS), tl.arange(0, shape.value_block)
    vector = first + split * stride
    logs = tl.load(parts.log_sums + vector, split < count, -INF)
    inside = (split < count)[:, None] & (column < shape.value_dim)[None, :]
    means = tl.load(parts.means + vector[:, None] * shape.value_dim + column[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mean = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + target * shape.value_dim + column, mean, column < shape.value_dim)
