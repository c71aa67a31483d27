"""Feed-forward blocks."""

from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.linear import Linear
from headlong.layers.weights import Weights


class GatedMLP:
    def __init__(self, weights: Weights, hidden_size: int, width: int, *, bias: bool = False) -> None:
        self.kernels = weights.kernels
        self.gate_up_proj = Linear(weights, hidden_size, {"gate_proj": width, "up_proj": width}, bias=bias)
        self.down_proj = Linear(weights, width, {"down_proj": hidden_size}, bias=bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(self.kernels.gated_silu(self.gate_up_proj(x, batch)), batch)
