"""Granite with mixture-of-experts (MoE) layers, each beside any shared MLP."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.linear import Linear
from headlong.layers.mlp import MLP
from headlong.layers.weights import Weights
from headlong.models.base import Config
from headlong.models.granite import Granite, GraniteConfig


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    hidden_act: Literal["silu", "swish"] = "silu"
    shared_intermediate_size: Annotated[int, Meta(ge=0)] = 0
    num_local_experts: Annotated[int, Meta(ge=0)] = 8
    num_experts_per_tok: Annotated[int, Meta(ge=0)] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_experts and not 0 < self.num_experts_per_tok <= self.num_local_experts:
            raise ValueError("num_experts_per_tok must be between 1 and num_local_experts")
        if not self.has_experts and not self.shared_intermediate_size:
            raise ValueError("num_local_experts and shared_intermediate_size cannot both be 0")

    @property
    def has_experts(self) -> bool:
        return self.num_local_experts > 0


class GraniteMoe(Granite):
    config_type: ClassVar[type[Config]] = GraniteMoeConfig
    config: GraniteMoeConfig
    renames: ClassVar[Mapping[str, str]] = {
        r"(block_sparse_moe)\.input_linear\.weight": r"\1.experts.gate_up_proj",
        r"(block_sparse_moe)\.output_linear\.weight": r"\1.experts.down_proj",
        r"(block_sparse_moe)\.router(\.layer)?\.": r"\1.gate.",
    }

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, weights = self.config, block / "block_sparse_moe"
        if not config.has_experts:
            return self.load_shared_mlp(block / "shared_mlp")
        shared = self.load_shared_mlp(block / "shared_mlp") if config.shared_intermediate_size else None
        router = load_router(weights, config.num_local_experts, config.hidden_size, config.num_experts_per_tok)
        return Experts(weights, router._replace(normalize=True), config.intermediate_size, shared=shared)

    def load_shared_mlp(self, weights: Weights) -> MLP:
        hidden, inner = self.config.hidden_size, self.tp_group.cut_width(self.config.shared_intermediate_size)
        up = Linear(weights, hidden, {"input_linear": [inner, inner]})
        return MLP(up, Linear(weights, inner, {"output_linear": hidden}), self.config.hidden_act)
