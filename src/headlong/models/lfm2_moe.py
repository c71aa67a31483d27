"""LFM2 with mixture-of-experts (MoE) layers, whose sigmoid router is balanced by a bias."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch

from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.lfm2 import Lfm2, LfmConfig
from headlong.models.mixtral import NUMBERED_EXPERTS
from headlong.types.options import Count


class Lfm2MoeConfig(LfmConfig, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True

    layer_types: list[Literal["conv", "full_attention", "sliding_attention"]]
    num_dense_layers: int = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds num_experts")


class Lfm2Moe(Lfm2):
    config_type = Lfm2MoeConfig
    config: Lfm2MoeConfig
    renames: ClassVar[Mapping[str, str]] = {**Lfm2.renames, **NUMBERED_EXPERTS}

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, weights = self.config, block / "feed_forward"
        if layer < config.num_dense_layers:
            return super().load_mlp(block, layer)
        router = load_router(weights, config.num_experts, config.hidden_size, config.num_experts_per_tok)
        router = router._replace(
            sigmoid=True, normalize=config.norm_topk_prob, eps=1e-6, scale=config.routed_scaling_factor
        )
        if config.use_expert_bias:
            router = router._replace(bias=weights.tensor("expert_bias", config.num_experts, dtype=torch.float32))
        return Experts(weights, router, config.moe_intermediate_size, names=("w1", "w3", "w2"))
