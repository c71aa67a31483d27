"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow beyond the original context."""

import functools
from typing import Annotated, Any, ClassVar, TypeAlias

from msgspec import Meta
from torch import Tensor

from headlong.layers.block import Layer
from headlong.layers.weights import Weights
from headlong.models.base import text_config
from headlong.models.llama import Epsilon
from headlong.models.mistral import Mistral, MistralConfig
from headlong.types.options import Count

QueryGrowth: TypeAlias = Annotated[float, Meta(ge=0)]


def lift_query_growth(raw: dict[str, Any], **default_yarn: float) -> dict[str, Any]:
    """Makes llama_4_scaling_beta, which is kept among the RoPE settings, a setting of its own."""
    default = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1} | default_yarn
    rope = {**(raw.get("rope_scaling") or raw.get("rope_parameters") or default)}
    beta = rope.pop("llama_4_scaling_beta", None) or 0.0
    return raw | {"rope_scaling": None, "rope_parameters": rope, "llama_4_scaling_beta": beta}


class Ministral3Config(MistralConfig, frozen=True, kw_only=True):
    mixes_layers: ClassVar[bool] = False

    max_position_embeddings: Count = 262_144
    head_dim: Count | None = 128
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = None
    llama_4_scaling_beta: QueryGrowth

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(
            lift_query_growth(text_config(raw), rope_theta=1e6, factor=16, original_max_position_embeddings=16_384)
        )


class Ministral3(Mistral):
    config_type = Ministral3Config
    config: Ministral3Config

    @functools.cached_property
    def query_gains(self) -> Tensor | None:
        config = self.config
        return config.rope_parameters.query_gains(config.llama_4_scaling_beta, self.lengths, self.kernels.device)

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        attention = self.load_grouped_attention(weights, layer)
        attention.query_gains = self.query_gains
        return attention
