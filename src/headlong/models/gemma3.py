"""Gemma 3's text model, alone or within a multimodal checkpoint.

It has norms on queries and keys instead of Gemma 2's soft cap, and its sliding-window layers have their own RoPE.
EmbeddingGemma is the same model with bidirectional attention.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from headlong.layers.rotary import Positive
from headlong.models.base import BACKBONE, LANGUAGE_MODEL, text_config
from headlong.models.gemma2 import Gemma2, Gemma2Config
from headlong.models.llama import ropes_by_layer_type
from headlong.types.options import Count


class Gemma3Config(Gemma2Config, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 1e6

    vocab_size: Count = 262_208
    max_position_embeddings: Count = 131_072
    attn_logit_softcapping: None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = text_config(raw)
        full, sliding = ropes_by_layer_type(raw)
        local = {"rope_theta": raw.get("rope_local_base_freq", 10000.0)}
        return super().normalize(cls.two_ropes(raw, full, local | sliding))

    @property
    def is_bidirectional(self) -> bool:
        return bool(self.use_bidirectional_attention)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "*vision_tower.*", "*multi_modal_projector.*"]


class Gemma3(Gemma2):
    config_type = Gemma3Config
    config: Gemma3Config
    qk_norm = True
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL | BACKBONE
