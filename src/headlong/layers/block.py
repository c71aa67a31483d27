"""A transformer block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.norm import RMSNorm

Layer: TypeAlias = Callable[[Tensor, Batch], Tensor]


@dataclass
class Block:
    attention_norm: RMSNorm
    attention: Layer
    mlp_norm: RMSNorm
    mlp: Layer

    def __call__(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Returns this block's last update to the residual stream, which the next norm adds."""
        update = self.attention(self.attention_norm(stream, update), batch)
        return self.mlp(self.mlp_norm(stream, update), batch)


def then_normalize(layer: Layer, norm: RMSNorm) -> Layer:
    return lambda x, batch: norm(layer(x, batch))
