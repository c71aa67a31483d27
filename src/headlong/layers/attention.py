"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from headlong.kernels.data import Batch, CacheShape
from headlong.layers.linear import Linear
from headlong.layers.norm import RMSNorm
from headlong.parallel.team import Cut, Team


class Heads(NamedTuple):
    queries: int
    key_values: int
    dim: int

    def cut(self, team: Team) -> list[Cut]:
        """The widths of queries, keys and values."""
        return [team.cut_heads(count, self.dim) for count in (self.queries, self.key_values, self.key_values)]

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

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, cache, qkv = self.qkv_proj.kernels, batch.caches[self.layer], self.qkv_proj(x, batch)
        norms = self.norms and (self.norms[0].for_batch(batch), self.norms[1].for_batch(batch))
        kernels.rotate_and_cache(qkv, self.rotations, batch.rows, cache, norms)
        queries = qkv[:, : self.o_proj.weight.in_features].unflatten(1, (-1, cache.keys.shape[3]))
        return self.o_proj(
            kernels.attention(queries, cache, batch, self.scale, soft_cap=self.soft_cap, bias=self.bias), batch
        )


@dataclass
class CrossAttention:
    """Attends to an encoder's output, whose keys and values were cached once."""

    layer: int  # among the batch's caches
    q_proj: Linear
    kv_proj: Linear
    o_proj: Linear
    scale: float

    def cache(self, states: Tensor, batch: Batch) -> None:
        """`batch` is the encoder's."""
        self.kv_proj.kernels.rotate_and_cache(self.kv_proj(states, batch), None, batch.rows, batch.caches[self.layer])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        cache = batch.caches[self.layer]
        queries = self.q_proj(x, batch).unflatten(1, (-1, cache.keys.shape[3]))
        return self.o_proj(self.q_proj.kernels.attention(queries, cache, batch, self.scale), batch)
