"""GLM-4.5 to 4.7, and the text models of GLM-4.5V and 4.6V: DeepSeek-V3's MoE, with grouped-query attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from headlong.layers.attention import Heads
from headlong.layers.block import Layer
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import LANGUAGE_MODEL, Lengths, respell, text_config
from headlong.models.deepseek_v3 import DeepseekV3, DeepseekV3Config
from headlong.models.llama import Epsilon, without_mrope
from headlong.types.options import Count


class GlmConfig(DeepseekV3Config, frozen=True, kw_only=True):
    """What GLM's MoE families have in common."""

    rms_norm_eps: Epsilon = 1e-5
    first_k_dense_replace: int = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(respell(raw, num_local_experts="n_routed_experts"))

    @property
    def unused(self) -> list[str]:
        """As in transformers, an MTP layer may be stored even if the config counts none."""
        return [*super().unused, f"model.layers.{self.num_hidden_layers}.*", "visual.*"]


class Glm4MoeConfig(GlmConfig, frozen=True, kw_only=True):
    partly_rotary: ClassVar[bool] = True

    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    routed_scaling_factor: Positive = 1.0
    qkv_bias: bool = False
    use_qk_norm: bool = False

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """attention_bias gives o_proj no bias in this family."""
        raw = {"partial_rotary_factor": 0.5, "attention_bias": "text_config" in raw} | text_config(raw)
        return super().normalize(respell(raw, attention_bias="qkv_bias") | {"attention_bias": False})

    @classmethod
    def normalize_rope(cls, rope: Any, raw: dict[str, Any]) -> Any:
        return super().normalize_rope(without_mrope(rope), raw)

    @property
    def heads(self) -> Heads:
        queries = self.num_attention_heads
        return Heads(queries, self.num_key_value_heads or queries, self.head_dim or self.hidden_size // queries)


class Glm4Moe(DeepseekV3):
    config_type = Glm4MoeConfig
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL

    def __init__(self, config: Glm4MoeConfig, weights: Weights, lengths: Lengths) -> None:
        self.qkv_bias, self.qk_norm = config.qkv_bias, config.use_qk_norm
        super().__init__(config, weights, lengths)

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        return self.load_grouped_attention(weights, layer)
