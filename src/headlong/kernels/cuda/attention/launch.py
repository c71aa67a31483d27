"""Chooses and launches the attention kernels for a step, with their tuning."""

import math
from typing import NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from headlong.kernels.cuda.attention.single_rows import attend_single_rows, merge_single_rows
from headlong.kernels.cuda.attention.softmax import MAX_SPLITS
from headlong.kernels.cuda.attention.tiles import LEAST_SHARE, attend_tiles, merge_tiles
from headlong.kernels.cuda.card import H100, card_of
from headlong.kernels.cuda.common import LOG2_E, PAGE, ceil_div, new_rows, padded
from headlong.kernels.cuda.launching import chained
from headlong.kernels.cuda.ops import CudaKernels, implements
from headlong.kernels.data import Batch, LayerCache
from headlong.kernels.interface import Kernels


class Tuning(NamedTuple):
    size: int  # for single rows, how many programs keep every SM reading; for tiles, the queries in one
    tokens: int  # keys in one iteration of the loop
    warps: int
    stages: int


def tunings(token_bytes: int, element_size: int, num_queries: int, device: torch.device) -> tuple[Tuning, Tuning]:
    """The tunings for single rows and for tiles, by the bytes of one head's key and value."""
    roomy = card_of(device).shared_bytes >= H100.shared_bytes
    if element_size <= 2 and 1152 < token_bytes <= 2048 and roomy:
        return Tuning(264, 16, 4, 5), Tuning(64, 32, 8, 3)
    if element_size > 2 or token_bytes > 1152:
        tokens = 64 if token_bytes <= 512 else 16
        return Tuning(512, tokens, 4, 1), Tuning(32 if roomy else 16, tokens, 4, 1)
    if token_bytes > 512 and not roomy:
        return Tuning(264, 16, 4, 5), Tuning(32, 16, 4, 3)
    if token_bytes > 512:  # eight warps repeat work in a tile of 64, so a long prefill takes larger ones
        is_long = token_bytes <= 1024 and num_queries >= 128 * card_of(device).multiprocessors
        return Tuning(264, 32, 4, 5), Tuning(128 if is_long else 64, 64, 8, 3)
    return Tuning(512, 64, 4, 3), Tuning(64, 64, 4, 5)  # three stages hold pages, and two prefetch the page table


class _Cache(NamedTuple):
    key_pages: Tensor
    value_pages: Tensor
    page_table: Tensor
    lengths: (
        Tensor  # a kernel's tuple cannot hold None, so the page table stands in for any of these four that is absent
    )
    bias: Tensor
    sinks: Tensor
    query_gains: Tensor
    value_scale: float


class _Parts(NamedTuple):
    """The partial attention result of each split of each query."""

    means: Tensor  # of the values, weighted
    log_sums: Tensor  # of the weights

    @classmethod
    def allocate(cls, like: Tensor, count: int, value_dim: int) -> Self:
        return cls(like.new_empty(count, value_dim, dtype=torch.float32), like.new_empty(count, dtype=torch.float32))


class _Shape(NamedTuple):
    kv_heads: tl.constexpr
    groups: tl.constexpr  # groups of query heads: a multiple of `kv_heads`
    group: tl.constexpr  # query heads in each
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    key_block: tl.constexpr
    value_block: tl.constexpr
    query_stride: tl.constexpr
    query_head_stride: tl.constexpr
    latent_stride: tl.constexpr  # 0 without latent queries
    latent_head_stride: tl.constexpr
    table_stride: tl.constexpr
    key_page_stride: tl.constexpr
    value_page_stride: tl.constexpr
    words: tl.constexpr  # of a row's ancestors; 0 in a step without drafts
    window: tl.constexpr
    soft_cap: tl.constexpr
    has_lengths: tl.constexpr
    bias_width: tl.constexpr  # 0 for none
    has_sinks: tl.constexpr
    has_gains: tl.constexpr
    batch_invariant: tl.constexpr
    size: tl.constexpr  # these two as in `Tuning`
    tokens: tl.constexpr


@implements(Kernels.attention)
def attention(
    kernels: CudaKernels,
    queries: Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    *,
    soft_cap: float = 0.0,
    latent_queries: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    query_gains: Tensor | None = None,
) -> Tensor:
    (rows, heads, key_dim), (_, kv_heads, _, value_dim) = queries.shape, cache.values.shape
    key_block, value_block, batch_invariant = padded(key_dim, 16), padded(value_dim, 16), kernels.batch_invariant
    element_size = max(queries.itemsize, cache.keys.itemsize)
    token_bytes, num_queries = (key_block + value_block) * element_size, 0 if batch_invariant else rows * heads
    for_singles, for_tiles = tunings(token_bytes, element_size, num_queries, queries.device)
    if batch_invariant:
        for_singles, for_tiles = for_singles._replace(size=1), for_tiles._replace(tokens=for_singles.tokens)
    words = batch.rows.ancestors.shape[1] * (batch.has_drafts and cache.lengths is None)
    options = chained(queries) | {"enable_fp_fusion": not batch_invariant}  # fusion would differ from loop to loop
    latent_strides = (0, 0) if latent_queries is None else latent_queries.stride()

    def shape_for(group: int, tuning: Tuning) -> _Shape:
        return _Shape(
            kv_heads=tl.constexpr(kv_heads),
            groups=tl.constexpr(heads // group),
            group=tl.constexpr(group),
            key_dim=tl.constexpr(key_dim),
            value_dim=tl.constexpr(value_dim),
            key_block=tl.constexpr(key_block),
            value_block=tl.constexpr(value_block),
            query_stride=tl.constexpr(queries.stride(0)),
            query_head_stride=tl.constexpr(queries.stride(1)),
            latent_stride=tl.constexpr(latent_strides[0]),
            latent_head_stride=tl.constexpr(latent_strides[1]),
            table_stride=tl.constexpr(cache.page_table.stride(0)),
            key_page_stride=tl.constexpr(cache.keys.stride(0)),
            value_page_stride=tl.constexpr(cache.values.stride(0)),
            words=tl.constexpr(words),
            window=tl.constexpr(cache.window),
            soft_cap=tl.constexpr(soft_cap * LOG2_E.value),
            has_lengths=tl.constexpr(cache.lengths is not None),
            bias_width=tl.constexpr(0 if bias is None else bias.shape[1]),
            has_sinks=tl.constexpr(sinks is not None),
            has_gains=tl.constexpr(query_gains is not None),
            batch_invariant=tl.constexpr(batch_invariant),
            size=tl.constexpr(tuning.size),
            tokens=tl.constexpr(tuning.tokens),
        )

    out, group = new_rows(queries, rows, heads * value_dim), heads // kv_heads
    both = queries, queries if latent_queries is None else latent_queries
    lengths, biases, sinks_or_table, gains = (
        cache.page_table if x is None else x for x in (cache.lengths, bias, sinks, query_gains)
    )
    tables = _Cache(cache.keys, cache.values, cache.page_table, lengths, biases, sinks_or_table, gains, cache.scales[1])
    inputs = both, tables, batch.rows, batch.entries, scale * cache.scales[0] * LOG2_E.value, out
    may_split = not batch_invariant
    if batch.has_chunks:
        tiles, shape = ceil_div(rows * group, for_tiles.size), shape_for(group, for_tiles)
        room = 2 * card_of(queries.device).multiprocessors // (tiles * kv_heads)
        splits = min(room, MAX_SPLITS.value, cache.page_table.shape[1] * PAGE.value // LEAST_SHARE.value)
        parts = _Parts.allocate(queries, rows * heads * splits, value_dim) if splits > 1 and may_split else None
        attend_tiles[(tiles, kv_heads, splits if parts else 1)](
            *inputs, parts, rows, shape, num_warps=for_tiles.warps, num_stages=for_tiles.stages, **options
        )
        if parts:
            merge_tiles[(rows, heads)](tables, batch.rows, batch.entries, parts, out, splits, shape, **options)
    by_row = batch_invariant and words > 0
    if batch.has_singles or by_row:
        fitting = min(for_tiles.size, 64)
        group = group if group <= fitting else math.gcd(group, fitting)
        shape, most = shape_for(group, for_singles), for_singles.size
        entries, groups = rows if by_row else min(rows, len(batch.entries.slot)), heads // group
        parts = _Parts.allocate(queries, most * group, value_dim)
        programs = min(max(most, entries * groups), entries * groups * MAX_SPLITS.value)
        warps = for_singles.warps * (2 if group * value_dim > 16384 else 1)
        block = padded(group, 16)
        if batch_invariant and cache.keys.itemsize < queries.itemsize:
            # A smaller tile would sum the upcast KV cache entries in another order.
            block, warps = max(block, for_tiles.size), for_tiles.warps
        attend_single_rows[(programs,)](
            *inputs, parts, shape, block, num_warps=warps, num_stages=for_singles.stages, **options
        )
        if may_split:
            merge_single_rows[(max(1, min(entries, most // groups // 2)), heads)](
                batch.entries, parts, out, shape, **options
            )
    return out
