"""Mixtures of experts."""

from torch import Tensor

from headlong.kernels.data import Batch, Matrix, Router
from headlong.layers.mlp import MLP
from headlong.layers.weights import Part, Weights


def read_gate(weights: Weights, num_experts: int, hidden_size: int) -> Matrix:
    """A router's weight. It is small, and rounding it would change the choices."""
    return weights.unquantized.matrix(Part("gate.weight", (num_experts, hidden_size)))


class Experts:
    """SiLU-gated MLPs, of which each row runs those that the router chooses, and any shared one."""

    def __init__(
        self,
        weights: Weights,
        router: Router,
        width: int,
        *,
        shared: MLP | None = None,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        self.kernels, self.router, self.shared = weights.kernels, router, shared
        experts, hidden = range(router.weight.out_features), router.weight.in_features
        self.gate_up = weights.stack(
            [[Part(f"experts.{expert}.{name}.weight", (width, hidden)) for name in names[:2]] for expert in experts]
        )
        self.down = weights.stack(
            [[Part(f"experts.{expert}.{names[2]}.weight", (hidden, width))] for expert in experts]
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, mlp = self.kernels, self.shared
        shared = kernels.start(lambda: mlp(x, batch)) if mlp else lambda: None
        routes = kernels.route(x, self.router, batch.rows)
        outputs = kernels.run_experts(x, routes, self.gate_up, self.down)
        return kernels.mix_experts(outputs, routes, shared())
