"""MiMo-V2-Flash: values narrower than keys, short windows with sinks and more KV heads, and DeepSeek-V3's router."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch

from headlong.kernels.data import ValueRule
from headlong.layers.attention import Attention, Heads, load_sinks
from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.linear import Linear
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import respell
from headlong.models.llama import Epsilon, Llama, WindowedConfig, has_one_rope, ropes_by_layer_type
from headlong.types.limits import FullCache, WindowCache
from headlong.types.options import Count


class MiMoConfig(WindowedConfig, frozen=True, kw_only=True):
    """transformers writes `layer_types` and `mlp_layer_types`, which outrank the lists in Xiaomi's spelling."""

    default_theta: ClassVar[float] = 5e6
    partly_rotary: ClassVar[bool] = True
    has_experts: ClassVar[bool] = True

    max_position_embeddings: Count = 131_072
    rms_norm_eps: Epsilon = 1e-5
    num_key_value_heads: Count = 4
    head_dim: Count = 192
    v_head_dim: Count = 128
    attention_value_scale: Positive | None = 0.707
    sliding_window: Count = 129
    hybrid_layer_pattern: list[Literal[0, 1]] | None = None  # 1 for a sliding layer
    swa_num_attention_heads: Count | None = None
    swa_num_key_value_heads: Count | None = None
    swa_head_dim: Count | None = None
    swa_v_head_dim: Count | None = None
    add_swa_attention_sink_bias: bool = True
    add_full_attention_sink_bias: bool = False
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: list[Literal[0, 1]] | None = None  # 1 for a layer with experts
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Literal[0] | None = None
    num_experts_per_tok: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive | None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("hybrid_layer_pattern", "mlp_layer_types", "moe_layer_freq")
        if any(heads.queries % heads.key_values or heads.value_dim > heads.dim for heads in self._both_heads):
            raise ValueError("num_key_value_heads must divide the heads, and v_head_dim must be at most head_dim")
        size = self.n_routed_experts // self.n_group
        if self.n_routed_experts % self.n_group or size < 2 or self.topk_group > self.n_group:
            raise ValueError("n_group must divide n_routed_experts into groups of two or more, and cover topk_group")
        if self.num_experts_per_tok > size * self.topk_group:
            raise ValueError("num_experts_per_tok exceeds the experts to choose from")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = {"partial_rotary_factor": 0.334} | raw
        raw = respell(raw, layernorm_epsilon="rms_norm_eps", num_local_experts="n_routed_experts")
        if isinstance(before := raw.get("sliding_window_size"), int):  # it counts the tokens before a row's own
            raw["sliding_window"] = before + 1
        # Xiaomi's own config class, under transformers 5, saves the full layers' RoPE as the only one.
        full, sliding = (raw["rope_parameters"], {}) if has_one_rope(raw) else ropes_by_layer_type(raw)
        return super().normalize(cls.two_ropes(raw, full, {"rope_theta": raw.get("swa_rope_theta", 1e4)} | sliding))

    def slides_by_default(self, layer: int) -> bool:
        return bool(self.hybrid_layer_pattern[layer] if self.hybrid_layer_pattern else layer and (layer + 1) % 6)

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "dense"
        return not (self.moe_layer_freq[layer] if self.moe_layer_freq else layer)

    @property
    def heads(self) -> Heads:
        return super().heads._replace(narrow_values=self.v_head_dim)

    @property
    def sliding_heads(self) -> Heads:
        return Heads(
            self.swa_num_attention_heads or self.num_attention_heads,
            self.swa_num_key_value_heads or 2 * self.num_key_value_heads,
            self.swa_head_dim or self.head_dim,
            self.swa_v_head_dim or self.v_head_dim,
        )

    @property
    def _both_heads(self) -> tuple[Heads, Heads]:
        return self.heads, self.sliding_heads

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        return [heads[:2] for heads in self._both_heads]

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "model.mtp.*"]


class MiMo(Llama):
    config_type = MiMoConfig
    config: MiMoConfig
    renames: ClassVar[Mapping[str, str]] = {r"\.self_attn\.sinks$": ".self_attn.attention_sink_bias"}

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        return self.load_attention_of_kind(weights, slides=self.config.slides(layer))

    def load_attention_of_kind(self, weights: Weights, *, slides: bool) -> Attention:
        config, hidden, tp_group = self.config, self.config.hidden_size, weights.tp_group
        heads = config.sliding_heads if slides else config.heads
        rope = (config.sliding_rope_parameters if slides else None) or config.rope_parameters
        widths = dict(zip(("q_proj", "k_proj", "v_proj"), heads.cut(tp_group), strict=True))
        has_sinks = config.add_swa_attention_sink_bias if slides else config.add_full_attention_sink_bias
        return Attention(
            heads.cache(tp_group, WindowCache(config.sliding_window) if slides else FullCache()),
            Linear(weights, hidden, widths, bias=config.attention_bias),
            Linear(weights, tp_group.cut_heads(heads.queries, heads.value_dim), {"o_proj": hidden}),
            self.rotations_for(rope, heads.dim),
            heads.dim**-0.5,
            sinks=load_sinks(weights, "attention_sink_bias", heads.queries) if has_sinks else None,
            value_rule=ValueRule(scale=config.attention_value_scale or 1.0),
        )

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, weights, count = self.config, block / "mlp", self.config.n_routed_experts
        if config.is_dense(layer):
            return super().load_mlp(block, layer)
        router = load_router(weights, count, config.hidden_size, config.num_experts_per_tok)._replace(
            bias=weights.tensor("gate.e_score_correction_bias", count, dtype=torch.float32),
            sigmoid=True,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor or 1.0,
            num_groups=config.n_group,
            kept_groups=config.topk_group,
            group_best=2,
        )
        return Experts(weights, router, config.moe_intermediate_size, activation=config.hidden_act)
