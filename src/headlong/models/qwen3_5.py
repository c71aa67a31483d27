"""Qwen3.5's text model: a hybrid of three gated delta layers to each gated attention layer."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from headlong.kernels.data import Recurrence
from headlong.layers.attention import Attention
from headlong.layers.block import Block, Layer
from headlong.layers.linear import Linear, Picks, Width
from headlong.layers.norm import RMSNorm
from headlong.layers.recurrent import Convolution, GatedDeltaNet, LinearHeads, own_vector
from headlong.layers.weights import Weights
from headlong.models.base import LANGUAGE_MODEL, Config, text_config
from headlong.models.llama import Llama, LlamaConfig, without_mrope
from headlong.types.limits import FullCache
from headlong.types.options import Count


class Qwen35Config(LlamaConfig, frozen=True, kw_only=True):
    partly_rotary: ClassVar[bool] = True

    vocab_size: Count = 248_320
    max_position_embeddings: Count = 32_768
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None  # of the delta layers
    mtp_use_dedicated_embeddings: bool = False
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("layer_types")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize({"partial_rotary_factor": 0.25} | text_config(raw))

    @classmethod
    def normalize_rope(cls, rope: Any, raw: dict[str, Any]) -> Any:
        return super().normalize_rope(without_mrope(rope), raw)

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0

    @property
    def linear_heads(self) -> LinearHeads:
        dims = self.linear_key_head_dim, self.linear_value_head_dim
        return LinearHeads(self.linear_num_key_heads, self.linear_num_value_heads, *dims)

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        return [*super().head_counts, (self.linear_num_value_heads, self.linear_num_key_heads)]

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "visual.*", "mtp.*"]


class Qwen35(Llama):
    config_type: ClassVar[type[Config]] = Qwen35Config
    config: Qwen35Config
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL

    def load_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps, offset=1)

    def load_block(self, weights: Weights, layer: int) -> Block:
        if self.config.attends(layer):
            return self.load_block_around(self.load_attention(weights / "self_attn", layer), weights, layer)
        return self.load_block_around(self.load_delta(weights / "linear_attn"), weights, layer)

    def load_block_around(self, attention: Layer, weights: Weights, layer: int) -> Block:
        hidden = self.config.hidden_size
        return Block(
            (self.load_norm(weights / "input_layernorm", hidden), attention),
            (self.load_norm(weights / "post_attention_layernorm", hidden), self.load_mlp(weights, layer)),
        )

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        """For each head, q_proj holds its query and then its gate. `Attention` takes all the gates first."""
        heads, hidden, bias = self.config.heads, self.config.hidden_size, self.config.attention_bias
        (queries, keys, values), dim = heads.cut(weights.tp_group), heads.dim
        runs = [range(2 * start + at, 2 * start + at + dim) for at in (dim, 0) for start in queries.own[::dim]]
        widths: dict[str, Width] = {"q_proj": Picks(2 * queries.size, runs), "k_proj": keys, "v_proj": values}
        return Attention(
            heads.cache(weights.tp_group, FullCache()),
            Linear(weights, hidden, widths, bias=bias),
            Linear(weights, queries, {"o_proj": hidden}, bias=bias),
            self.rotations_of(layer),
            dim**-0.5,
            norms=(self.load_norm(weights / "q_norm", dim), self.load_norm(weights / "k_norm", dim)),
            num_gates=len(queries.own),
        )

    def load_delta(self, weights: Weights) -> GatedDeltaNet:
        config, heads = self.config, self.config.linear_heads
        qkv, each = heads.cut(self.tp_group), self.tp_group.cut_heads(heads.values)
        return GatedDeltaNet(
            heads.own(self.tp_group),
            Linear(weights, config.hidden_size, self.delta_projections()),
            Convolution(weights, {"conv1d": qkv}, config.linear_conv_kernel_dim),
            Recurrence(own_vector(weights, "A_log", each, exponential=True), own_vector(weights, "dt_bias", each)),
            RMSNorm(weights / "norm", heads.value_dim, config.rms_norm_eps),
            Linear(weights, qkv[2], {"out_proj": config.hidden_size}),
        )

    def delta_projections(self) -> dict[str, Width]:
        """The small ones come last: quantized checkpoints leave them as floats, and the rest then stays quantized."""
        heads = self.config.linear_heads
        qkv, each = heads.cut(self.tp_group), self.tp_group.cut_heads(heads.values)
        return {"in_proj_qkv": qkv, "in_proj_z": qkv[2], "in_proj_b": each, "in_proj_a": each}
