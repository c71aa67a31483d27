"""Normalization, fused with the residual addition that comes before it."""

import torch
from torch import Tensor

from headlong.kernels.data import Norm
from headlong.layers.weights import Weights


class RMSNorm:
    def __init__(self, weights: Weights, size: int, eps: float, *, offset: float = 0.0) -> None:
        """`offset` is added to the stored weight."""
        self.kernels = weights.kernels
        self.norm = Norm(weights.vector({"weight": size}, torch.float32) + offset, None, eps)

    def __call__(self, stream: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds `update` to `stream` in place, and returns the stream normalized."""
        return self.kernels.normalize(stream, update, self.norm)


class LayerNorm(RMSNorm):
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        super().__init__(weights, size, eps)
        self.norm = self.norm._replace(bias=weights.vector({"bias": size}, torch.float32), centered=True)
