"""Granite 4: Mamba-2 and attention layers, each followed by an MLP and any routed experts.

Granite multiplies each layer's output by `residual_multiplier`. Here the residual stream is divided by that instead,
which only the embeddings and the norms' epsilon need to know.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.block import Block, Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.linear import Linear
from headlong.layers.mamba import NO_STEP_LIMITS, Mamba2, MambaSettings, StepLimits, read_step_limits
from headlong.layers.mlp import MLP
from headlong.layers.norm import RMSNorm
from headlong.layers.recurrent import LinearHeads
from headlong.layers.rotary import Positive, Rope
from headlong.layers.weights import Weights
from headlong.models.base import Lengths
from headlong.models.llama import Llama, LlamaConfig
from headlong.types.options import Count


class GraniteHybridConfig(LlamaConfig, frozen=True, kw_only=True):
    hidden_act: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["linear_attention", "mamba", "full_attention", "attention"]] | None = None
    position_embedding_type: Literal["rope", "nope"] | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    shared_intermediate_size: Count = 1024
    num_local_experts: Annotated[int, Meta(ge=0)] = 8
    num_experts_per_tok: Annotated[int, Meta(ge=0)] = 2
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
        if self.has_experts and not 0 < self.num_experts_per_tok <= self.num_local_experts:
            raise ValueError("num_experts_per_tok must be between 1 and num_local_experts")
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
    def has_experts(self) -> bool:
        return self.num_local_experts > 0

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


class GraniteHybrid(Llama):
    config_type = GraniteHybridConfig
    config: GraniteHybridConfig
    renames: ClassVar[Mapping[str, str]] = {
        r"(block_sparse_moe)\.input_linear\.weight": r"\1.experts.gate_up_proj",
        r"(block_sparse_moe)\.output_linear\.weight": r"\1.experts.down_proj",
        r"(block_sparse_moe)\.router(\.layer)?\.": r"\1.gate.",
    }
    wide_stream = True  # it is several times larger than in training

    def __init__(self, config: GraniteHybridConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        scale = config.embedding_multiplier / config.residual_multiplier
        self._input_scale = torch.full((1, 1), scale, dtype=torch.float32, device=self.kernels.device)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Unlike an `Embedding`'s own scale, this one applies to soft prompts too."""
        x = self.kernels.widen(self.embed_tokens.look_up(batch))
        return self.kernels.gate(x, self._input_scale.expand(len(x), 1), "identity"), None

    def load_norm(self, weights: Weights, size: int, scale: float = 1.0) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps / self.config.residual_multiplier**2, scale=scale)

    def load_final_norm(self, weights: Weights) -> RMSNorm:
        return self.load_norm(weights, self.config.hidden_size, 1 / self.config.logits_scaling)

    def load_block(self, weights: Weights, layer: int) -> Block:
        if self.config.attends(layer):
            return super().load_block(weights, layer)
        hidden = self.config.hidden_size
        return Block(
            (self.load_norm(weights / "input_layernorm", hidden), Mamba2(weights / "mamba", self.config.mamba)),
            (self.load_norm(weights / "post_attention_layernorm", hidden), self.load_mlp(weights, layer)),
        )

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        attention = self.load_grouped_attention(weights, layer)
        attention.scale = self.config.attention_multiplier
        return attention

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, hidden, own = self.config, self.config.hidden_size, block / "shared_mlp"
        inner = self.tp_group.cut_width(config.shared_intermediate_size)
        up, down = Linear(own, hidden, {"input_linear": [inner, inner]}), Linear(own, inner, {"output_linear": hidden})
        shared, weights = MLP(up, down, config.hidden_act), block / "block_sparse_moe"
        if not config.has_experts:
            return shared
        router = load_router(weights, config.num_local_experts, hidden, config.num_experts_per_tok)
        return Experts(weights, router._replace(normalize=True), config.intermediate_size, shared=shared)
