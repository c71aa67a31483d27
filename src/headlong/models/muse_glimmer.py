"""Muse Glimmer's text model: norms before and after each layer, gated attention, and RoPE only in its windows.

Its embeddings, queries and keys are normalized without a weight.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from headlong.layers.block import Block, Layer, Normalized
from headlong.layers.linear import Embedding
from headlong.layers.norm import RMSNorm, UnitNorm
from headlong.layers.rotary import Positive, Rope
from headlong.layers.weights import Weights
from headlong.models.base import LANGUAGE_MODEL, Lengths, respell, text_config
from headlong.models.llama import Epsilon, Llama, WindowedConfig
from headlong.types.options import Count


class MuseGlimmerConfig(WindowedConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    rms_norm_eps: Epsilon = 1e-5
    post_norm_eps: Epsilon = 1e-8
    sliding_window: Count | None = 2048
    layer_rope_theta: list[float] | None = None  # 0 for a layer without RoPE
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Positive = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("layer_rope_theta")
        if {*(self.layer_rope_theta or ())} - {0, self.rope_parameters.rope_theta}:
            raise ValueError("each of layer_rope_theta must be 0, or else rope_theta")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(respell(text_config(raw), hidden_activation="hidden_act"))

    def slides_by_default(self, layer: int) -> bool:
        return (self.num_hidden_layers - 1 - layer) % 4 != 0

    def rope_of(self, layer: int) -> Rope | None:
        rotates = self.layer_rope_theta[layer] if self.layer_rope_theta else self.slides_by_default(layer)
        return self.rope_parameters if rotates else None

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "*vision_*"]


class MuseGlimmer(Llama):
    config_type = MuseGlimmerConfig
    config: MuseGlimmerConfig
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL

    def __init__(self, config: MuseGlimmerConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        self.logit_cap = config.final_logit_softcapping

    def load_embedding(self, weights: Weights) -> Embedding:
        norm = UnitNorm(self.kernels, self.config.hidden_size, self.config.rms_norm_eps)
        return Embedding(weights, self.config.vocab_size, self.config.hidden_size, norm=norm)

    def load_final_norm(self, weights: Weights) -> RMSNorm:
        return RMSNorm(weights, self.config.hidden_size, self.config.rms_norm_eps, scale=self.config.output_multiplier)

    def load_block(self, weights: Weights, layer: int) -> Block:
        def around(own: Layer, before: str, after: str) -> tuple[RMSNorm, Layer]:
            hidden, config = self.config.hidden_size, self.config
            last = RMSNorm(weights / f"{after}_layernorm", hidden, config.post_norm_eps, offset=1)
            return RMSNorm(weights / f"{before}_layernorm", hidden, config.rms_norm_eps, offset=1), Normalized(
                own, last
            )

        return Block(
            around(self.load_attention(weights / "self_attn", layer), "input", "post_attention"),
            around(self.load_mlp(weights, layer), "pre_feedforward", "post_feedforward"),
        )

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        config, heads = self.config, self.config.heads
        attention = self.load_grouped_attention(weights, layer, gate_proj=heads.cut(self.tp_group)[0])
        norm = UnitNorm(self.kernels, heads.dim, config.rms_norm_eps)
        attention.norms, attention.scale = (norm, norm), config.qk_scale_factor * heads.dim**-0.5
        return attention
