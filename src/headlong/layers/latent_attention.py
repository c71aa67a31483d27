"""Multi-head latent attention (MLA), in its absorbed form.

A token's keys and values are projections of one short latent. The KV cache keeps only that and a rotary key, for all
heads. Each query is multiplied by its head's key projection, so that it attends to the latents directly, and the value
projection is applied to their weighted mean. Tensor parallelism splits the heads, and each shard keeps all latents.
"""

from typing import NamedTuple

from torch import Tensor

from headlong.kernels.data import Batch, CacheShape, CacheSpec
from headlong.layers.cache_scales import norm_bound, projection_bounds, rotation_gain
from headlong.layers.linear import HeadLinear, Linear, Width
from headlong.layers.norm import RMSNorm
from headlong.layers.weights import Weights
from headlong.types.limits import FullCache

_EPS = 1e-6  # of the two inner norms, whatever the model's own


class LatentHeads(NamedTuple):
    queries: int
    query_rank: int | None  # None if queries are not compressed
    latent_dim: int
    plain_dim: int  # the non-rotary dimensions of a query or key, which come before its rotary ones
    rotary_dim: int
    value_dim: int

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(1, self.rotary_dim, self.latent_dim)


class LatentAttention:
    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        heads: LatentHeads,
        rotations: Tensor | None,
        *,
        scale: float,
        interleaved: bool,
        bias: bool,
    ) -> None:
        self.kernels = weights.kernels
        self.cache, self.heads, self.scale = CacheSpec(FullCache(), heads.cache_shape), heads, scale
        self.rotations, self.interleaved = rotations, interleaved
        self.cache_scales = (1.0, 1.0)
        self.query_gains: Tensor | None = None  # by position
        count, rank, latent, plain, rotary, value = heads
        self.own_heads = weights.tp_group.own_heads(count)
        query_width = weights.tp_group.cut_heads(count, plain + rotary)
        queries: dict[str, Width] = {"q_a_proj": rank} if rank else {"q_proj": query_width}
        biased = ("q_a_proj", "kv_a_proj_with_mqa") if bias else ()
        self.down_proj = Linear(weights, hidden_size, queries | {"kv_a_proj_with_mqa": latent + rotary}, bias=biased)
        if rank:
            self.q_a_layernorm = RMSNorm(weights / "q_a_layernorm", rank, _EPS)
            self.q_b_proj = Linear(weights, rank, {"q_b_proj": query_width})
        self.kv_a_layernorm = RMSNorm(weights / "kv_a_layernorm", latent, _EPS)
        # For each head, kv_b_proj holds the rows for its key and then those for its value.
        shape, starts = (count * (plain + value), latent), range(0, count * (plain + value), plain + value)
        self.absorb = HeadLinear(weights, "kv_b_proj", shape, [range(i, i + plain) for i in starts], transposed=True)
        self.expand = HeadLinear(
            weights, "kv_b_proj", shape, [range(i + plain, i + plain + value) for i in starts], transposed=False
        )
        self.o_proj = Linear(weights, weights.tp_group.cut_heads(count, value), {"o_proj": hidden_size}, bias=bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, heads, scale = self.kernels, self.heads, max(self.cache_scales)  # latents are keys and values both
        cache = batch.caches[self.cache]._replace(scales=(scale, scale))
        both, split = self.down_proj(x, batch), self.down_proj.widths[0]
        queries, compressed = both[:, :split], both[:, split:]
        if heads.query_rank:
            queries = self.q_b_proj(self.q_a_layernorm(queries, None, batch), batch)
        queries = queries.unflatten(1, (self.own_heads, -1))
        plain, rotary = queries[..., : heads.plain_dim], queries[..., heads.plain_dim :]
        absorbed = kernels.start(lambda: self.absorb(plain, batch))
        kernels.rotate_and_cache_latent(
            rotary,
            compressed,
            self.kv_a_layernorm.for_batch(batch),
            self.rotations,
            batch.rows,
            cache,
            interleaved=self.interleaved,
        )
        latent_queries = absorbed().unflatten(1, (self.own_heads, -1))
        latents = kernels.attention(
            rotary, cache, batch, self.scale, latent_queries=latent_queries, query_gains=self.query_gains
        )
        return self.o_proj(self.expand(latents.unflatten(1, (self.own_heads, -1)), batch), batch)

    def cache_bounds(self, norm: RMSNorm) -> tuple[float, float]:
        keys = projection_bounds(norm, self.down_proj)[-self.heads.rotary_dim :]
        return float(keys.max()) * rotation_gain(self.rotations), norm_bound(self.kv_a_layernorm)
