"""Grouped-query attention and cross-attention over the paged KV cache (PagedAttention)."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from headlong.kernels.data import Batch, CacheShape
from headlong.layers.cache_scales import norm_bound, projection_bounds, rotation_gain
from headlong.layers.linear import Linear
from headlong.layers.norm import RMSNorm
from headlong.parallel.tensor_parallel import Cut, TensorParallelGroup


class Heads(NamedTuple):
    queries: int
    key_values: int
    dim: int

    def cut(self, tp_group: TensorParallelGroup) -> list[Cut]:
        """This shard's parts of the widths of queries, keys and values."""
        return [tp_group.cut_heads(count, self.dim) for count in (self.queries, self.key_values, self.key_values)]

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.key_values, self.dim, self.dim)


@dataclass
class Attention:
    layer: int
    qkv_proj: Linear
    o_proj: Linear
    rotations: Tensor | None
    scale: float
    norms: tuple[RMSNorm, RMSNorm] | None = None  # of each query and each key
    soft_cap: float = 0.0
    bias: Tensor | None = None  # by head and distance
    cache_scales: tuple[float, float] = (1.0, 1.0)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, qkv = self.qkv_proj.kernels, self.qkv_proj(x, batch)
        cache = batch.caches[self.layer]._replace(scales=self.cache_scales)
        norms = self.norms and (self.norms[0].for_batch(batch), self.norms[1].for_batch(batch))
        kernels.rotate_and_cache(qkv, self.rotations, batch.rows, cache, norms)
        queries = qkv[:, : self.o_proj.weight.in_features].unflatten(1, (-1, cache.keys.shape[3]))
        return self.o_proj(
            kernels.attention(queries, cache, batch, self.scale, soft_cap=self.soft_cap, bias=self.bias), batch
        )

    def cache_bounds(self, norm: RMSNorm) -> tuple[float, float]:
        keys, values = projection_bounds(norm, self.qkv_proj)[self.o_proj.weight.in_features :].chunk(2)
        key_bound = norm_bound(self.norms[1]) if self.norms else float(keys.max())
        return key_bound * rotation_gain(self.rotations), float(values.max())


@dataclass
class CrossAttention:
    """Attends to an encoder's output, whose keys and values were cached once."""

    layer: int  # its key in `Batch.caches`
    q_proj: Linear
    kv_proj: Linear
    o_proj: Linear
    scale: float
    cache_scales: tuple[float, float] = (1.0, 1.0)

    def cache(self, states: Tensor, batch: Batch) -> None:
        """Writes the keys and values of the encoder's output to the KV cache. `batch` is the encoder's."""
        cache = batch.caches[self.layer]._replace(scales=self.cache_scales)
        self.kv_proj.kernels.rotate_and_cache(self.kv_proj(states, batch), None, batch.rows, cache)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        cache = batch.caches[self.layer]._replace(scales=self.cache_scales)
        queries = self.q_proj(x, batch).unflatten(1, (-1, cache.keys.shape[3]))
        return self.o_proj(self.q_proj.kernels.attention(queries, cache, batch, self.scale), batch)

    def cache_bounds(self, norm: RMSNorm) -> tuple[float, float]:
        keys, values = projection_bounds(norm, self.kv_proj).chunk(2)
        return float(keys.max()), float(values.max())
