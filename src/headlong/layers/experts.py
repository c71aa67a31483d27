"""The mixture-of-experts (MoE) layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headlong.kernels.data import Batch, ClampedSwiGLU, ExpertAdapters, ExpertMLPs, Router, Routes
from headlong.layers.linear import Linear
from headlong.layers.mlp import ACTIVATIONS, MLP, ActivationName
from headlong.layers.weights import ExpertsPart, Projection, WeightPart, Weights
from headlong.types.adapters import ExpertsTarget, Target


def load_router(weights: Weights, num_experts: int, hidden_size: int, top_k: int, name: str = "gate") -> Router:
    """Its weight is not quantized: it is small, and rounding it would change which experts are chosen."""
    matrix = weights.exact.matrix(WeightPart(f"{name}.weight", (num_experts, hidden_size)))
    target = Target(weights.prefix + name, hidden_size, num_experts)
    held = Projection(target, [range(num_experts)], range(hidden_size), matrix)
    weights.projections.append(held if weights.held else Projection(target))
    return Router(matrix, None, top_k, target=len(weights.projections) - 1)


def adapters_for(batch: Batch, number: int) -> ExpertAdapters | None:
    """For the layer with this number among `Weights.experts`."""
    adapters = batch.adapters.experts if batch.adapters else None
    return adapters._replace(first_stack=2 * number) if adapters else None


class Experts:
    """MLPs, each sharded by width. A row runs those that the router chooses, and any shared expert."""

    def __init__(
        self,
        weights: Weights,
        router: Router,
        width: int,
        *,
        shared: MLP | None = None,
        shared_gate: Linear | None = None,
        names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
        activation: ActivationName = "silu",
        clamped: ClampedSwiGLU | None = None,
        bias: bool = False,
        input_size: int | None = None,
    ) -> None:
        """Experts whose projections have only two `names` are not gated. `input_size` is by default the router's."""
        self.kernels, self.tp_group, self.router, self.shared = weights.kernels, weights.tp_group, router, shared
        self.shared_gate = shared_gate  # its sigmoid multiplies the shared expert's output
        experts, hidden = range(router.weight.out_features), input_size or router.weight.in_features
        own, home = weights.tp_group.cut_width(width).own, weights.of_experts / "experts"
        gate_up = home.stack(
            [[WeightPart(f"{e}.{name}.weight", (width, hidden), own) for name in names[:-1]] for e in experts]
        )
        down = home.stack([[WeightPart(f"{e}.{names[-1]}.weight", (hidden, width), None, own)] for e in experts])
        self.mlps = ExpertMLPs(gate_up, down, ACTIVATIONS[activation], clamped)
        target = ExpertsTarget(home.prefix[:-1], len(experts), hidden, width, names, home.kernels is not self.kernels)
        self._number = len(weights.experts)
        weights.experts.append(ExpertsPart(target, own if weights.held else range(0), router.target))
        if bias:
            gate_up_bias = _load_biases(home, experts, names[:-1], width, own)
            down_bias = _load_biases(home, experts, names[-1:], hidden, range(hidden))
            is_first = self.tp_group.index == 0  # the all-reduce must add the last bias only once
            self.mlps = self.mlps._replace(gate_up_bias=gate_up_bias, down_bias=down_bias if is_first else None)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.tp_group.all_reduce(
            self.partial(x, self.route(x, batch), batch, lambda: self._run_shared(x, batch))
        )

    def route(self, x: Tensor, batch: Batch) -> Routes:
        logits = self.kernels.router_logits(x, self.router.weight)
        if batch.adapters and batch.adapters.experts:
            self.kernels.adapt(x, logits, batch.adapters, self.router.target, (logits.shape[1],))
        return self.kernels.route(logits, self.router, batch.rows)

    def partial(
        self, x: Tensor, routes: Routes, batch: Batch, shared: Callable[[], Tensor | None] = lambda: None
    ) -> Tensor:
        """This shard's result, before the all-reduce."""
        return self.kernels.apply_experts(x, routes, self.mlps, shared, adapters_for(batch, self._number))

    def _run_shared(self, x: Tensor, batch: Batch) -> Tensor | None:
        if not self.shared:
            return None
        out = self.shared.partial(x, batch)
        return self.kernels.gate(out, self.shared_gate(x, batch), "sigmoid") if self.shared_gate else out


class LatentExperts(Experts):
    """The routed experts work on a narrower projection of each row. The router and shared expert see all of it."""

    def __init__(self, weights: Weights, router: Router, width: int, **settings: Any) -> None:
        super().__init__(weights, router, width, **settings)
        hidden, latent = router.weight.in_features, self.mlps.down.out_features
        self.compress = Linear(weights, hidden, {"fc1_latent_proj": latent})
        self.expand = Linear(weights, latent, {"fc2_latent_proj": hidden})  # no bias, so it may precede the all-reduce

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        routes = self.route(x, batch)
        out = self.expand(self.partial(self.compress(x, batch), routes, batch), batch)
        return self.tp_group.all_reduce(self.kernels.add(out, self._run_shared(x, batch), out))


def _load_biases(weights: Weights, experts: range, names: Sequence[str], size: int, own: range) -> Tensor:
    """[experts, outputs]: this shard's part of each projection's bias, side by side."""
    biases = torch.empty(len(experts), len(names), len(own), dtype=torch.float32, device=weights.kernels.device)
    for expert in experts:
        for name, out in zip(names, biases[expert], strict=True):
            weights.declare(out, {f"{expert}.{name}.bias": (size,)}, lambda whole: whole[own.start : own.stop])
    return biases.flatten(1)
