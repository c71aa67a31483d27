"""Mistral Small 4: DeepSeek's MLA and MoE, with a softmax router and Ministral 3's growing queries."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from headlong.kernels.data import Router
from headlong.layers.block import Layer
from headlong.layers.weights import Weights
from headlong.models.base import LANGUAGE_MODEL, text_config
from headlong.models.deepseek_v2 import DeepseekConfig, DeepseekV2
from headlong.models.ministral3 import QueryGrowth, lift_query_growth
from headlong.models.mistral import PIXTRAL
from headlong.types.options import Count


class Mistral4Config(DeepseekConfig, frozen=True, kw_only=True):
    group_best: ClassVar[int] = 2

    max_position_embeddings: Count = 1_048_576
    q_lora_rank: Count | None = 1024
    kv_lora_rank: Count = 256
    qk_nope_head_dim: Count = 64
    norm_topk_prob: bool = True
    sliding_window: None = None
    llama_4_scaling_beta: QueryGrowth

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Its partial_rotary_factor only restates qk_rope_head_dim, as a share of the whole head."""
        raw = lift_query_growth(text_config(raw), factor=128, original_max_position_embeddings=8192)
        return super().normalize(raw | {"rope_parameters": raw["rope_parameters"] | {"partial_rotary_factor": 1.0}})

    @property
    def attention_scale(self) -> float:
        """Without YaRN's magnitude, as Mistral's own settings say. transformers applies it, as for DeepSeek."""
        return float((self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5)

    @property
    def unused(self) -> list[str]:
        return [*super().unused, *PIXTRAL]


class Mistral4(DeepseekV2):
    config_type = Mistral4Config
    config: Mistral4Config
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL

    @functools.cached_property
    def query_gains(self) -> Tensor | None:
        config = self.config
        return config.rope_parameters.query_gains(config.llama_4_scaling_beta, self.lengths, self.kernels.device)

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        attention = self.config.make_attention(weights, self.rotations_of(layer))
        attention.query_gains = self.query_gains
        return attention

    def load_router(self, weights: Weights) -> Router:
        return super().load_router(weights)._replace(normalize=self.config.norm_topk_prob)
