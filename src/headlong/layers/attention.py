"""Grouped-query attention and cross-attention over the paged KV cache (PagedAttention)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headlong.kernels.data import Batch, CacheShape, CacheSpec, GateActivation, LayerCache, ValueRule
from headlong.layers.cache_scales import norm_bound, projection_bounds, rotation_gain
from headlong.layers.linear import Linear
from headlong.layers.norm import RMSNorm, WideNorms
from headlong.layers.weights import Weights
from headlong.parallel.tensor_parallel import Cut, TensorParallelGroup
from headlong.types.limits import CacheKind


class Heads(NamedTuple):
    queries: int
    key_values: int
    dim: int
    narrow_values: int | None = None  # the size of a value, if it is not `dim`

    @property
    def value_dim(self) -> int:
        return self.narrow_values or self.dim

    def cut(self, tp_group: TensorParallelGroup) -> list[Cut]:
        """This shard's parts of the widths of queries, keys and values."""
        parts = (self.queries, self.dim), (self.key_values, self.dim), (self.key_values, self.value_dim)
        return [tp_group.cut_heads(count, dim) for count, dim in parts]

    def cache(self, tp_group: TensorParallelGroup, kind: CacheKind) -> CacheSpec:
        return CacheSpec(kind, CacheShape(tp_group.own_heads(self.key_values), self.dim, self.value_dim))


def load_sinks(weights: Weights, name: str, heads: int) -> Tensor:
    """The attention sinks of this shard's query heads."""
    own = weights.tp_group.cut_heads(heads).own
    return weights.tensor(name, heads, dtype=torch.float32)[own.start : own.stop]


def load_relative_bias(weights: Weights, heads: int, buckets: int, reach: int, *, both_ways: bool) -> Tensor:
    """[heads, distances]. Near distances have a bucket each, and far ones share them on a logarithmic scale."""
    shapes = {"relative_attention_bias.weight": (buckets, heads)}
    ahead, buckets = torch.arange(-reach, reach + 1), buckets // (1 + both_ways)
    distance, near = ahead.abs(), buckets // 2
    far = near + ((distance.clamp(min=1).float() / near).log() / math.log(reach / near) * (buckets - near)).long()
    bucket = torch.where(distance < near, distance, far.clamp(max=buckets - 1)) + (ahead > 0) * buckets * both_ways
    own = weights.tp_group.cut_heads(heads).own
    bias = torch.empty(len(own), len(bucket), dtype=torch.float32, device=weights.kernels.device)
    weights.declare(bias, shapes, lambda table: table[bucket, own.start : own.stop].T)
    return bias


@dataclass
class Attention:
    cache: CacheSpec
    qkv_proj: Linear
    o_proj: Linear
    rotations: Tensor | None
    scale: float
    norms: tuple[RMSNorm, RMSNorm] | None = None  # of each query and each key
    soft_cap: float = 0.0
    bias: Tensor | None = None  # by head and distance
    cache_scales: tuple[float, float] = (1.0, 1.0)
    num_gates: int = 0  # the first outputs of `qkv_proj`, which are activated and multiply the result
    gate_activation: GateActivation = "sigmoid"
    sinks: Tensor | None = None  # by head
    query_gains: Tensor | None = None  # by position
    value_rule: ValueRule | None = None
    wide_norms: WideNorms | None = None  # in place of `norms`
    radius: int | None = None  # in a bidirectional model, a row may see only this far to each side

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, projected = self.qkv_proj.kernels, self.qkv_proj(x, batch)
        qkv = projected[:, self.num_gates :]
        cache = self.fill_cache(qkv, batch)
        queries = qkv[:, : self._query_width].unflatten(1, (-1, self.cache.shape.key_dim))
        out = kernels.attention(
            queries,
            cache,
            _as_seen_by(cache, batch),
            self.scale,
            soft_cap=self.soft_cap,
            bias=self.bias,
            sinks=self.sinks,
            query_gains=self.query_gains,
        )
        if self.num_gates:
            out = kernels.gate(out, projected[:, : self.num_gates], self.gate_activation)
        return self.o_proj(out, batch)

    def fill_cache(self, qkv: Tensor, batch: Batch) -> LayerCache:
        """Normalizes and rotates the queries in place, and caches the keys and values."""
        if self.wide_norms:
            self.wide_norms(qkv, batch)
        cache = self.cache_in(batch)
        norms = self.norms and (self.norms[0].for_batch(batch), self.norms[1].for_batch(batch))
        rotations = self.rotations if batch.rotations is None else batch.rotations
        self.qkv_proj.kernels.rotate_and_cache(qkv, rotations, batch.rows, cache, norms, self.value_rule)
        return cache

    def cache_in(self, batch: Batch) -> LayerCache:
        cache = batch.caches[self.cache]._replace(scales=self.cache_scales)
        return cache if self.radius is None else cache._replace(window=self.radius + 1)

    def cache_bounds(self, norm: RMSNorm) -> tuple[float, float]:
        (heads, key_dim, value_dim), rule = self.cache.shape, self.value_rule or ValueRule()
        keys, values = projection_bounds(norm, self.qkv_proj)[-self._cached_width :].tensor_split([heads * key_dim])
        norms = self.wide_norms.norms if self.wide_norms else self.norms
        key_bound = norm_bound(norms[1]) if norms else float(keys.max())
        value_bound = float((keys if rule.from_key else values).max()) if rule.eps is None else math.sqrt(value_dim)
        return key_bound * rotation_gain(self.rotations), value_bound * rule.scale

    @property
    def _cached_width(self) -> int:
        """The last outputs of `qkv_proj`: the keys, and any values."""
        shape = self.cache.shape
        return shape.heads * shape.key_dim if self.value_rule and self.value_rule.from_key else shape.size

    @property
    def _query_width(self) -> int:
        return self.qkv_proj.weight.out_features - self.num_gates - self._cached_width


@dataclass
class SharedAttention:
    """Has only queries, and attends to the KV cache that another layer writes."""

    writer: Attention
    q_proj: Linear
    q_norm: RMSNorm
    o_proj: Linear

    @property
    def cache(self) -> CacheSpec:
        return self.writer.cache

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, writer = self.q_proj.kernels, self.writer
        queries = self.q_proj(x, batch).unflatten(1, (-1, self.cache.shape.key_dim))
        assert writer.rotations is not None
        kernels.rotate_queries(queries, writer.rotations, batch.rows, self.q_norm.for_batch(batch))
        cache = writer.cache_in(batch)
        out = kernels.attention(queries, cache, _as_seen_by(cache, batch), writer.scale)
        return self.o_proj(out, batch)


@dataclass
class CrossAttention:
    """Attends to an encoder's output, whose keys and values were cached once."""

    cache: CacheSpec
    q_proj: Linear
    kv_proj: Linear
    o_proj: Linear
    scale: float
    cache_scales: tuple[float, float] = (1.0, 1.0)

    def fill_cache(self, states: Tensor, batch: Batch) -> None:
        """Writes the keys and values of the encoder's output to the KV cache. `batch` is the encoder's."""
        cache = batch.caches[self.cache]._replace(scales=self.cache_scales)
        self.kv_proj.kernels.rotate_and_cache(self.kv_proj(states, batch), None, batch.rows, cache)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        cache = batch.caches[self.cache]._replace(scales=self.cache_scales)
        queries = self.q_proj(x, batch).unflatten(1, (-1, cache.keys.shape[3]))
        return self.o_proj(self.q_proj.kernels.attention(queries, cache, batch, self.scale), batch)

    def cache_bounds(self, norm: RMSNorm) -> tuple[float, float]:
        keys, values = projection_bounds(norm, self.kv_proj).chunk(2)
        return float(keys.max()), float(values.max())


def _as_seen_by(cache: LayerCache, batch: Batch) -> Batch:
    if batch.visible_in_windows is None or not cache.window:
        return batch
    return batch._replace(rows=batch.rows._replace(visible=batch.visible_in_windows))
