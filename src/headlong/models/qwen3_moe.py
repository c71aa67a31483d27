"""Qwen3 with mixture-of-experts (MoE) layers."""

from typing import Any, ClassVar, Literal

from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.weights import Weights
from headlong.models.base import Config
from headlong.models.qwen2 import Qwen2Config
from headlong.models.qwen3 import Qwen3
from headlong.types.options import Count


class Qwen3MoeConfig(Qwen2Config, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True
    mixes_layers: ClassVar[bool] = False

    num_key_value_heads: Count | None = 4
    hidden_act: Literal["silu", "swish"] = "silu"
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds num_experts")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        renamed = {"num_experts": raw["num_local_experts"]} if "num_local_experts" in raw else {}
        return renamed | super().normalize(raw)

    def slides_by_default(self, layer: int) -> bool:
        return True


class Qwen3Moe(Qwen3):
    config_type: ClassVar[type[Config]] = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, weights = self.config, block / "mlp"
        if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
            return super().load_mlp(block, layer)
        router = load_router(weights, config.num_experts, config.hidden_size, config.num_experts_per_tok)
        return Experts(weights, router._replace(normalize=config.norm_topk_prob), config.moe_intermediate_size)
