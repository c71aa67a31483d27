"""Normalization, fused with the residual addition that comes before it."""

from torch import Tensor

from headlong.layers.weights import Weights


class RMSNorm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self.kernels = weights.kernels
        self.weight = weights.vector({"weight": size})
        self.eps = eps

    def __call__(self, stream: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds `update` to `stream` in place, and returns the stream normalized."""
        return self.kernels.rms_norm(stream, update, self.weight, self.eps)
