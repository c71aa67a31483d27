"""Kimi Linear: DeepSeek-V3 with Kimi delta attention in most layers, and latent attention without RoPE in others."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct

from headlong.kernels.data import Recurrence
from headlong.layers.block import Layer
from headlong.layers.linear import Linear, Width
from headlong.layers.norm import RMSNorm
from headlong.layers.recurrent import Convolution, KimiDeltaAttention, LinearHeads, own_vector
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import respell
from headlong.models.deepseek_v3 import DeepseekV3, DeepseekV3Config
from headlong.models.llama import Epsilon
from headlong.models.mixtral import NUMBERED_EXPERTS
from headlong.types.options import Count

_SPELLINGS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_local_experts": "n_routed_experts",
    "num_experts": "n_routed_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}


class DeltaSettings(Struct, frozen=True):
    """As published. Its sizes outrank transformers' flat spellings, and its layers count from 1."""

    num_heads: Count | None = None
    head_dim: Count | None = None
    short_conv_kernel_size: Count | None = None
    kda_layers: list[Count] | None = None
    full_attn_layers: list[Count] | None = None
    gate_lower_bound: None = None
    use_full_rank_gate: Literal[False] = False


class KimiLinearConfig(DeepseekV3Config, frozen=True, kw_only=True):
    max_position_embeddings: Count = 1_048_576
    rms_norm_eps: Epsilon = 1e-5
    q_lora_rank: Count | None = None
    first_k_dense_replace: int = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 2.446
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    linear_attn_config: DeltaSettings = DeltaSettings()
    linear_num_heads: Count = 32
    linear_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    # Later Kimi models have the same model_type, and differ in these.
    mla_use_nope: Literal[True] = True
    mla_use_output_gate: Literal[False] = False
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    routed_expert_hidden_size: None = None
    attn_res_block_size: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("layer_types", "mlp_layer_types")
        listed = [*(self.linear_attn_config.kda_layers or ()), *(self.linear_attn_config.full_attn_layers or ())]
        if listed and not self.layer_types and sorted(listed) != list(range(1, self.num_hidden_layers + 1)):
            raise ValueError("kda_layers and full_attn_layers must together list each layer once, counting from 1")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """The published config has settings for RoPE, which no layer applies."""
        return super().normalize(respell(raw, **_SPELLINGS) | {"rope_parameters": None, "rope_scaling": None})

    def rope_of(self, layer: int) -> None:
        return None

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        listed = self.linear_attn_config.full_attn_layers
        return layer > 0 and layer % 4 == 0 if listed is None else layer + 1 in listed

    def is_dense(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else super().is_dense(layer)

    @property
    def linear_heads(self) -> LinearHeads:
        count = self.linear_attn_config.num_heads or self.linear_num_heads
        dim = self.linear_attn_config.head_dim or self.linear_head_dim
        return LinearHeads(count, count, dim, dim)

    @property
    def taps(self) -> int:
        return self.linear_attn_config.short_conv_kernel_size or self.linear_conv_kernel_dim

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        return [*super().head_counts, self.linear_heads[:2]]


class KimiLinear(DeepseekV3):
    config_type = KimiLinearConfig
    config: KimiLinearConfig
    expert_names = ("w1", "w3", "w2")
    # transformers saves even a dense MLP under block_sparse_moe, and its adapters have the names of its modules.
    renames: ClassVar[Mapping[str, str]] = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.forget_gate\.": ".",
        **NUMBERED_EXPERTS,
    }

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        return super().load_attention(weights, layer) if self.config.attends(layer) else self.load_delta(weights)

    def load_delta(self, weights: Weights) -> KimiDeltaAttention:
        config, heads, hidden = self.config, self.config.linear_heads, self.config.hidden_size
        channels, each = self.tp_group.cut_heads(heads.keys, heads.key_dim), self.tp_group.cut_heads(heads.keys)
        qkv: dict[str, Width] = {f"{name}_proj": channels for name in "qkv"}
        apart: dict[str, Width] = {f"{name}_conv1d": channels for name in "qkv"}
        rates = own_vector(weights, "A_log", each, exponential=True, shape=(1, 1, heads.keys, 1))
        return KimiDeltaAttention(
            heads.own(self.tp_group),
            Linear(weights, hidden, qkv | {"g_a_proj": heads.key_dim, "f_a_proj": heads.key_dim, "b_proj": each}),
            Convolution(weights, {"conv1d": [channels] * 3} if weights.has("conv1d.weight") else apart, config.taps),
            Recurrence(rates, own_vector(weights, "dt_bias", channels)),
            RMSNorm(weights / "o_norm", heads.value_dim, config.rms_norm_eps),
            Linear(weights, channels, {"o_proj": hidden}),
            gate_proj=Linear(weights, heads.key_dim, {"g_b_proj": channels}),
            step_proj=Linear(weights, heads.key_dim, {"f_b_proj": channels}),
        )
