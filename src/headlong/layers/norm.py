"""RMSNorm and LayerNorm, fused with the residual addition that comes before them."""

import torch
from torch import Tensor

from headlong.kernels.data import Batch, Norm, whole_panels
from headlong.kernels.interface import Kernels
from headlong.layers.weights import NamedNorm, Weights


class RMSNorm:
    centered = False  # a centered norm also has a bias

    def __init__(self, weights: Weights, size: int, eps: float, *, offset: float = 0.0, scale: float = 1.0) -> None:
        """`offset` is added to the stored weight, and `scale` multiplies their sum."""
        self.kernels = weights.kernels
        weight = weights.tensor("weight", size, dtype=torch.float32, transform=lambda x: (x.float() + offset) * scale)
        bias = weights.tensor("bias", size, dtype=torch.float32) if self.centered else None
        self.norm = Norm(weight, bias, eps, self.centered)
        start = whole_panels(weights.norms[-1].columns.stop) if weights.norms else 0
        self._columns = slice(start, start + size * (1 + self.centered))
        weights.norms.append(NamedNorm(weights.prefix[:-1], self.norm, offset, scale, self._columns))

    def __call__(self, stream: Tensor, update: Tensor | None = None, batch: Batch | None = None) -> Tensor:
        """Adds `update` to `stream` in place, and returns the stream normalized."""
        return self.kernels.normalize(stream, update, self.norm if batch is None else self.for_batch(batch))

    def for_batch(self, batch: Batch) -> Norm:
        if not (adapters := batch.adapters) or adapters.norms is None:
            return self.norm
        return self.norm._replace(adapted=adapters.norms[:, self._columns], adapter_slots=adapters.norm_slots)


class LayerNorm(RMSNorm):
    centered = True


class UnitNorm(RMSNorm):
    """An RMSNorm without a weight."""

    def __init__(self, kernels: Kernels, size: int, eps: float) -> None:
        self.kernels, self.norm = kernels, Norm(torch.ones(size, dtype=torch.float32, device=kernels.device), None, eps)

    def for_batch(self, batch: Batch) -> Norm:
        return self.norm
