"""LFM2 and LFM2.5, alone or within a multimodal checkpoint: gated short convolutions, with a few attention layers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from headlong.layers.attention import Attention
from headlong.layers.block import Block, Layer
from headlong.layers.linear import Linear
from headlong.layers.mlp import MLP
from headlong.layers.norm import RMSNorm
from headlong.layers.recurrent import ShortConvolution
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import Config, respell, text_config
from headlong.models.llama import Epsilon, Llama, LlamaConfig
from headlong.types.limits import FullCache
from headlong.types.options import Count


class LfmConfig(LlamaConfig, frozen=True, kw_only=True):
    """What all LFM families have in common."""

    default_theta: ClassVar[float] = 1e6

    vocab_size: Count = 65_536
    max_position_embeddings: Count = 128_000
    tie_word_embeddings: bool = True
    num_key_value_heads: Count | None = 8
    hidden_act: Literal["silu", "swish"] = "silu"
    block_use_swiglu: Literal[True] = True
    mlp_bias: Literal[False] = False
    norm_eps: Epsilon = 1e-5
    conv_bias: bool = False
    conv_L_cache: Count = 3  # the number of taps
    layer_types: list[Literal["conv", "full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("layer_types")
        self.check_attention()

    def check_attention(self) -> None:
        if self.attention_bias:
            raise ValueError("attention_bias must be false in this family")
        if "sliding_attention" in (self.layer_types or ()):
            raise ValueError("layer_types cannot have sliding_attention in this family")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(respell(text_config(raw), tie_embedding="tie_word_embeddings"))

    def layer_type(self, layer: int) -> str:
        return self.layer_types[layer] if self.layer_types else self.default_layer_type(layer)

    def default_layer_type(self, layer: int) -> str:
        raise NotImplementedError

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "*vision_tower.*", "*multi_modal_projector.*"]


class Lfm2Config(LfmConfig, frozen=True, kw_only=True):
    full_attn_idxs: list[int] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return respell(super().normalize(raw), block_ff_dim="intermediate_size")

    def default_layer_type(self, layer: int) -> str:
        return "full_attention" if self.full_attn_idxs is None or layer in self.full_attn_idxs else "conv"

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, multiple = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // multiple) * multiple


class Lfm2(Llama):
    config_type: ClassVar[type[Config]] = Lfm2Config
    config: LfmConfig
    renames: ClassVar[Mapping[str, str]] = {
        r"^model\.language_model\.": "model.",
        r"^model\.embedding_norm\.": "model.norm.",
    }

    def load_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.norm_eps)

    def load_block(self, weights: Weights, layer: int) -> Block:
        hidden = self.config.hidden_size
        return Block(
            (self.load_norm(weights / "operator_norm", hidden), self.load_operator(weights, layer)),
            (self.load_norm(weights / "ffn_norm", hidden), self.load_mlp(weights, layer)),
        )

    def load_operator(self, block: Weights, layer: int) -> Layer:
        config = self.config
        if config.layer_type(layer) == "conv":
            return ShortConvolution(block / "conv", config.hidden_size, config.conv_L_cache, bias=config.conv_bias)
        return self.load_attention(block / "self_attn", layer)

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        heads, hidden = self.config.heads, self.config.hidden_size
        queries, keys, values = heads.cut(self.tp_group)
        query_norm, key_norm = (self.load_norm(weights / name, heads.dim) for name in ("q_layernorm", "k_layernorm"))
        return Attention(
            heads.cache(self.tp_group, FullCache()),
            Linear(weights, hidden, {"q_proj": queries, "k_proj": keys, "v_proj": values}),
            Linear(weights, queries, {"out_proj": hidden}),
            self.rotations_of(layer),
            heads.dim**-0.5,
            norms=(query_norm, key_norm),
        )

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        weights, hidden = block / "feed_forward", self.config.hidden_size
        inner = self.tp_group.cut_width(self.config.mlp_width)
        return MLP(Linear(weights, hidden, {"w1": inner, "w3": inner}), Linear(weights, inner, {"w2": hidden}), "silu")
