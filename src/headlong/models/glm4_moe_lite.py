"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from typing import Literal

from headlong.layers.rotary import Positive
from headlong.models.deepseek_v3 import DeepseekV3
from headlong.models.glm4_moe import GlmConfig
from headlong.types.options import Count


class Glm4MoeLiteConfig(GlmConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 202_752
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    routed_scaling_factor: Positive = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("mlp_layer_types")

    def is_dense(self, layer: int) -> bool:
        """The list does not reach the MTP layer, which has experts."""
        if self.mlp_layer_types is None:
            return super().is_dense(layer)
        return layer < self.num_hidden_layers and self.mlp_layer_types[layer] == "dense"


class Glm4MoeLite(DeepseekV3):
    config_type = Glm4MoeLiteConfig
