"""Grouped-query self-attention over the paged cache."""

from typing import NamedTuple

from torch import Tensor

from headlong.kernels.data import Batch, KVCache
from headlong.layers.linear import Linear
from headlong.layers.weights import Weights


class Heads(NamedTuple):
    """An attention layer's shape, which also declares the cache that it needs."""

    queries: int
    key_values: int
    dim: int


class Attention:
    def __init__(self, weights: Weights, hidden_size: int, heads: Heads, rotations: Tensor, *, bias: bool) -> None:
        self.kernels = weights.kernels
        self.rotations = rotations
        self.scale = heads.dim**-0.5
        self.query_width, kv_width = heads.queries * heads.dim, heads.key_values * heads.dim
        widths = {"q_proj": self.query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv_proj = Linear(weights, hidden_size, widths, bias=bias)
        self.o_proj = Linear(weights, self.query_width, {"o_proj": hidden_size}, bias=bias)

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        qkv = self.qkv_proj(x, batch)
        self.kernels.rotate_and_cache(qkv, self.rotations, batch.rows, cache)
        return self.o_proj(self.kernels.attention(qkv[:, : self.query_width], cache, batch, self.scale), batch)
