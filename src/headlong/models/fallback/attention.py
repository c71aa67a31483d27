"""The attention of a traced model, whose projections are steps of their own."""

import math

from torch import Tensor

from headlong.kernels.data import Batch, CacheSpec
from headlong.kernels.interface import Kernels
from headlong.layers.cache_scales import rotation_gain
from headlong.layers.norm import RMSNorm
from headlong.models.fallback.graph import AttentionOp
from headlong.models.fallback.norms import TracedNorm
from headlong.types.limits import FullCache, WindowCache

_HEADROOM = 32  # over the largest key and value that were measured. It takes 5 of FP8's 14 powers of two


class TracedAttention:
    cache_scales = 1.0, 1.0

    def __init__(
        self,
        op: AttentionOp,
        kernels: Kernels,
        rotations: Tensor | None,
        norms: tuple[TracedNorm, TracedNorm] | None,
        sinks: Tensor | None,
    ) -> None:
        self.cache = CacheSpec(WindowCache(op.window) if op.window else FullCache(), op.shape)
        self.layer, self._op = op.layer, op._replace(rotations=None, norms=None)
        self._kernels, self._rotations, self._norms, self._sinks = kernels, rotations, norms, sinks
        self._largest = 0.0, 0.0  # key and value

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        if not batch.caches:
            return self._measure(qkv)
        op, cache = self._op, batch.caches[self.cache]._replace(scales=self.cache_scales)
        norms = self._norms and (self._norms[0].for_batch(batch), self._norms[1].for_batch(batch))
        self._kernels.rotate_and_cache(qkv, self._rotations, batch.rows, cache, norms)
        queries = qkv[:, : op.heads * op.shape.key_dim].unflatten(1, (op.heads, -1))
        return self._kernels.attention(queries, cache, batch, op.scale, soft_cap=op.soft_cap, sinks=self._sinks)

    def cache_bounds(self, norm: RMSNorm) -> tuple[float, float]:
        """Nothing bounds what any code may compute, so these are estimates, from `RowProgram.run_alone`."""
        key, value = (_HEADROOM * own for own in self._largest)
        if self._norms:
            key = float(self._norms[1].norm.weight.abs().max()) * math.sqrt(self.cache.shape.key_dim)
        return key * rotation_gain(self._rotations), value

    def _measure(self, qkv: Tensor) -> Tensor:
        """A token that sees only itself gets its own value."""
        heads, key_dim, value_dim = shape = self.cache.shape
        keys, values = qkv[:, -shape.size :].tensor_split([heads * key_dim], dim=1)
        self._largest = float(keys.abs().max()), float(values.abs().max())
        return values.view(-1, heads, value_dim).repeat_interleave(self._op.heads // heads, dim=1).flatten(1)
