"""Laguna: MoE with a sigmoid router, softplus gates on attention, and windows with their own heads and RoPE."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta

from headlong.layers.attention import Heads
from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.mlp import MLP
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.llama import Llama, WindowedConfig
from headlong.types.options import Count

_DEFAULT_ROPES = {
    "full_attention": {"rope_theta": 500_000.0, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 10_000.0, "partial_rotary_factor": 1.0},
}


class LagunaConfig(WindowedConfig, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True
    partly_rotary: ClassVar[bool] = True

    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    num_attention_heads_per_layer: list[Count] | None = None
    sliding_window: Count | None = 512
    gating: Literal["per-head", "per-element"] = "per-head"
    hidden_act: Literal["silu", "swish"] = "silu"
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    mlp_only_layers: tuple[int, ...] = (0,)  # if there are no mlp_layer_types
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    moe_routed_scaling_factor: Positive = 1.0
    moe_router_logit_softcapping: Annotated[float, Meta(ge=0)] | None = None
    # Poolside's own code reads these, and transformers runs no other values.
    decoder_sparse_step: Literal[1] = 1
    norm_topk_prob: Literal[True] = True
    moe_apply_router_weight_on_input: Literal[False] = False
    swa_attention_sink_enabled: Literal[False] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("num_attention_heads_per_layer", "mlp_layer_types")
        if any(queries % key_values for queries, key_values in self.head_counts):
            raise ValueError("num_attention_heads_per_layer must have multiples of num_key_value_heads")
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds num_experts")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """RoPE settings that are beside the entries for the two kinds of layer, or in their place, serve both."""
        ropes = {**(raw.get("rope_scaling") or raw.get("rope_parameters") or _DEFAULT_ROPES)}
        full, sliding = (ropes.pop(kind, None) or {} for kind in _DEFAULT_ROPES)
        raw = cls.two_ropes(raw, ropes | full, raw.get("swa_rope_parameters") or ropes | (sliding or full))
        gating = {"gating": "per-head"} if raw.get("gating") is True else {}
        return super().normalize(raw) | gating | ({"sliding_window": None} if raw.get("sliding_window") == 0 else {})

    @classmethod
    def normalize_rope(cls, rope: Any, raw: dict[str, Any]) -> Any:
        """Poolside's first configs and its GGUF files have an attention_factor of 1, and mean YaRN's usual gain."""
        is_usual = isinstance(rope, dict) and rope.get("attention_factor") == 1
        return super().normalize_rope(rope | {"attention_factor": None} if is_usual else rope, raw)

    def slides_by_default(self, layer: int) -> bool:
        return False

    def is_dense(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else layer in self.mlp_only_layers

    def heads_of(self, layer: int) -> Heads:
        counts = self.num_attention_heads_per_layer
        return self.heads._replace(queries=counts[layer]) if counts else self.heads

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        return sorted({self.heads_of(layer)[:2] for layer in range(self.num_hidden_layers)})


class Laguna(Llama):
    config_type = LagunaConfig
    config: LagunaConfig
    qk_norm = True
    renames: ClassVar[Mapping[str, str]] = {
        r"\.mlp\.shared_expert\.": ".mlp.shared_experts.",
        r"\.mlp\.experts\.(e_score_correction_bias)$": r".mlp.gate.\1",
    }

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        heads = self.config.heads_of(layer)
        gates = self.tp_group.cut_heads(heads.queries, 1 if self.config.gating == "per-head" else heads.dim)
        attention = self.load_grouped_attention(weights, layer, g_proj=gates)
        attention.gate_activation = "softplus"
        return attention

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, hidden, weights = self.config, self.config.hidden_size, block / "mlp"
        if config.is_dense(layer):
            return super().load_mlp(block, layer)
        router = load_router(weights, config.num_experts, hidden, config.num_experts_per_tok)._replace(
            bias=weights.tensor("gate.e_score_correction_bias", config.num_experts, dtype=torch.float32),
            sigmoid=True,
            normalize=True,
            scale=config.moe_routed_scaling_factor,
            soft_cap=config.moe_router_logit_softcapping or 0.0,
        )
        shared = MLP.load(weights / "shared_experts", hidden, config.shared_expert_intermediate_size, "silu")
        return Experts(weights, router, config.moe_intermediate_size, shared=shared)
