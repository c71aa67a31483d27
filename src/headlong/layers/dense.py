"""The dense layers of a pooling model's head, which run on one row for each text."""

from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import Activation, whole_panels
from headlong.layers.norm import RMSNorm
from headlong.layers.weights import Shapes, Transform, Weights

HeadActivation: TypeAlias = Activation | Literal["identity", "tanh"]


class Dense:
    """It is neither quantized nor sharded, and takes no adapter. Zeros pad its outputs to whole panels."""

    def __init__(
        self,
        weights: Weights,
        in_features: int,
        out_features: int,
        activation: HeadActivation = "identity",
        *,
        bias: bool = True,
        norm: RMSNorm | None = None,
        made_from: tuple[Shapes, Transform] | None = None,
    ) -> None:
        """`norm` comes last. The weight may be `made_from` other tensors than its own."""
        self._kernels, self._width, self._activation, self._norm = weights.kernels, out_features, activation, norm
        shapes, transform = made_from or ({"weight": (out_features, in_features)}, lambda weight: weight)
        padded, device = whole_panels(out_features), self._kernels.device
        self._weight = self._kernels.allocate_matrix(padded, range(in_features), torch.float32)
        self._bias = torch.zeros(padded, dtype=self._kernels.dtype, device=device)
        weights.declare(
            self._weight, shapes, lambda *x: F.pad(transform(*x).float(), (0, 0, 0, padded - out_features)).to(device)
        )
        if bias:
            weights.declare(self._bias[:out_features], {"bias": (out_features,)})

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        out = kernels.linear_wide(x.to(kernels.dtype), self._weight, self._bias)
        if self._activation == "tanh":
            kernels.soft_cap(out, 1.0)
        elif self._activation != "identity":
            out = kernels.activate(out.to(kernels.dtype), self._activation, gated=False)
        out = out[:, : self._width]
        return self._norm(out.to(kernels.dtype)) if self._norm else out
