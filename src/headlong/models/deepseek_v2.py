"""DeepSeek-V2: multi-head latent attention (MLA), and MoE layers with many small experts plus shared ones."""

import math
from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Router
from headlong.layers.attention import Heads
from headlong.layers.block import Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.latent_attention import LatentAttention, LatentHeads
from headlong.layers.mlp import MLP
from headlong.layers.rotary import Positive, YarnRope
from headlong.layers.weights import Weights
from headlong.models.base import Config
from headlong.models.llama import Llama, LlamaConfig
from headlong.types.options import Count


class DeepseekConfig(LlamaConfig, frozen=True, kw_only=True):
    """What V2, V3 and the families that follow them have in common."""

    has_experts: ClassVar[bool] = True
    group_best: ClassVar[int] = 1  # a group of experts ranks by the sum of this many of its best scores

    hidden_act: Literal["silu", "swish"] = "silu"
    mlp_bias: Literal[False] = False
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    first_k_dense_replace: int = 0
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Count
    n_routed_experts: Count
    n_shared_experts: Annotated[int, Meta(ge=0)] | None
    num_experts_per_tok: Count
    n_group: Count | None = None
    topk_group: Count | None = None
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        groups, kept = self.groups
        if self.n_routed_experts % groups or kept > groups:
            raise ValueError("n_group must divide n_routed_experts, and be at least topk_group")
        if self.num_experts_per_tok > self.n_routed_experts // groups * kept:
            raise ValueError("num_experts_per_tok exceeds the experts to choose from")
        if self.n_routed_experts < self.group_best * groups:
            raise ValueError("n_group must leave two experts in each group")

    @property
    def groups(self) -> tuple[int, int]:
        """The number of expert groups, and how many of them a token may be routed to."""
        return self.n_group or 1, self.topk_group or self.n_group or 1

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace

    @property
    def heads(self) -> Heads:
        """The rotary (RoPE) part of the MLA heads."""
        return Heads(self.num_attention_heads, 1, self.qk_rope_head_dim)

    @property
    def latent_heads(self) -> LatentHeads:
        dims = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        return LatentHeads(self.num_attention_heads, self.q_lora_rank, *dims)

    @property
    def attention_scale(self) -> float:
        rope = self.rope_parameters
        magnitude = rope.magnitude(rope.mscale_all_dim) if isinstance(rope, YarnRope) else 1.0
        return magnitude**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    def make_attention(self, weights: Weights, rotations: Tensor | None) -> LatentAttention:
        return LatentAttention(
            weights,
            self.hidden_size,
            self.latent_heads,
            rotations,
            scale=self.attention_scale,
            interleaved=self.rope_interleave,
            bias=self.attention_bias,
        )


class DeepseekV2Config(DeepseekConfig, frozen=True, kw_only=True):
    rope_interleave: Literal[True] = True
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    norm_topk_prob: Literal[False] | None = False  # DeepSeek's own code and transformers disagree on what it means

    @property
    def groups(self) -> tuple[int, int]:
        return (1, 1) if self.topk_method == "greedy" else super().groups


class DeepseekV2(Llama):
    config_type: ClassVar[type[Config]] = DeepseekV2Config
    config: DeepseekConfig
    expert_names: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        return self.config.make_attention(weights, self.rotations_of(layer))

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config, weights, shared = self.config, block / "mlp", None
        if config.is_dense(layer):
            return super().load_mlp(block, layer)
        if config.n_shared_experts:
            width = config.n_shared_experts * config.moe_intermediate_size
            shared = MLP.load(weights / "shared_experts", config.hidden_size, width, "silu")
        router = self.load_router(weights)
        return Experts(weights, router, config.moe_intermediate_size, shared=shared, names=self.expert_names)

    def load_router(self, weights: Weights) -> Router:
        config, (groups, kept) = self.config, self.config.groups
        router = load_router(weights, config.n_routed_experts, config.hidden_size, config.num_experts_per_tok)
        return router._replace(
            scale=config.routed_scaling_factor, num_groups=groups, kept_groups=kept, group_best=config.group_best
        )
