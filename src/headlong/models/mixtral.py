"""Mixtral: Mistral with mixture-of-experts (MoE) layers."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from headlong.kernels.data import Router
from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.weights import Weights
from headlong.models.base import Config
from headlong.models.llama import Epsilon, Llama
from headlong.models.mistral import MistralConfig
from headlong.types.options import Count

# From the names that the loader gives to the parts of fused experts.
NUMBERED_EXPERTS = {
    rf"(\.experts\.\d+)\.{part}_proj\.": rf"\1.{name}."
    for part, name in {"gate": "w1", "up": "w3", "down": "w2"}.items()
}


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 1e6
    has_experts: ClassVar[bool] = True
    mixes_layers: ClassVar[bool] = False

    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok exceeds num_local_experts")


class Mixtral(Llama):
    config_type: ClassVar[type[Config]] = MixtralConfig
    config: MixtralConfig
    renames: ClassVar[Mapping[str, str]] = {r"\.mlp\.": ".block_sparse_moe.", **NUMBERED_EXPERTS}

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        weights = block / "block_sparse_moe"
        return Experts(weights, self.load_router(weights), self.config.intermediate_size, names=("w1", "w3", "w2"))

    def load_router(self, weights: Weights) -> Router:
        config = self.config
        router = load_router(weights, config.num_local_experts, config.hidden_size, config.num_experts_per_tok)
        return router._replace(normalize=True)
