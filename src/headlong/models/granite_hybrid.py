"""Granite 4: Granite's MoE models, with Mamba-2 in place of attention in any of their layers."""

from typing import Any, Literal

from headlong.layers.block import Block
from headlong.layers.mamba import NO_STEP_LIMITS, Mamba2, MambaSettings, StepLimits, read_step_limits
from headlong.layers.recurrent import LinearHeads
from headlong.layers.rotary import Rope
from headlong.layers.weights import Weights
from headlong.models.granite_moe import GraniteMoe, GraniteMoeConfig
from headlong.types.options import Count


class GraniteHybridConfig(GraniteMoeConfig, frozen=True, kw_only=True):
    layer_types: list[Literal["linear_attention", "mamba", "full_attention", "attention"]] | None = None
    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: Count = 1024
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits = NO_STEP_LIMITS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("layer_types")
        if self.mamba_expand * self.hidden_size % self.mamba_n_heads or self.mamba_n_heads % self.mamba_n_groups:
            raise ValueError("mamba_n_heads must divide mamba_expand * hidden_size, and mamba_n_groups must divide it")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(raw) | {
            "layer_types": raw.get("layer_types") or raw.get("layers_block_type"),
            "time_step_limit": read_step_limits(raw.get("time_step_limit")),
        }

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope_parameters if self.position_embedding_type == "rope" else None

    def attends(self, layer: int) -> bool:
        return self.layer_types is not None and self.layer_types[layer] in ("full_attention", "attention")

    @property
    def mamba(self) -> MambaSettings:
        head_dim = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return MambaSettings(
            self.hidden_size,
            LinearHeads(self.mamba_n_groups, self.mamba_n_heads, self.mamba_d_state, head_dim),
            self.mamba_d_conv,
            self.rms_norm_eps,
            self.time_step_limit,
            conv_bias=self.mamba_conv_bias,
            proj_bias=self.mamba_proj_bias,
        )

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        if all(map(self.attends, range(self.num_hidden_layers))):
            return super().head_counts
        return [*super().head_counts, (self.mamba_n_heads, self.mamba_n_groups)]


class GraniteHybrid(GraniteMoe):
    config_type = GraniteHybridConfig
    config: GraniteHybridConfig

    def load_block(self, weights: Weights, layer: int) -> Block:
        if self.config.attends(layer):
            return super().load_block(weights, layer)
        hidden = self.config.hidden_size
        return Block(
            (self.load_norm(weights / "input_layernorm", hidden), Mamba2(weights / "mamba", self.config.mamba)),
            (self.load_norm(weights / "post_attention_layernorm", hidden), self.load_mlp(weights, layer)),
        )
