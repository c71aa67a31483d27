"""T5, T5 1.1 and Flan-T5: no position embeddings, but a relative position bias on the attention scores.

The residual stream overflows float16, so it and the projections that add to it are float32.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Batch, CacheSpec
from headlong.layers.attention import Attention, CrossAttention, Heads, load_relative_bias
from headlong.layers.block import Block, Layer
from headlong.layers.linear import Linear
from headlong.layers.mlp import MLP, ActivationName
from headlong.layers.norm import RMSNorm
from headlong.layers.rotary import Context
from headlong.layers.weights import Weights
from headlong.models.base import Lengths
from headlong.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig
from headlong.models.llama import Epsilon
from headlong.types.options import Count

_ACTIVATIONS: Mapping[str, ActivationName] = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-gelu": "gelu_new",
    "gated-silu": "silu",
}


class T5Config(EncoderDecoderConfig, frozen=True, kw_only=True):
    num_layers: Count  # of the encoder
    num_heads: Count
    d_kv: Count
    d_ff: Count
    relative_attention_num_buckets: Annotated[int, Meta(ge=4, le=4096)] = 32
    relative_attention_max_distance: Annotated[int, Meta(gt=0, le=65536)] = 128
    layer_norm_epsilon: Epsilon = 1e-6
    feed_forward_proj: Literal["relu", "gelu", "gated-gelu", "gated-silu"] = "relu"
    scale_decoder_outputs: bool

    def __post_init__(self) -> None:
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ValueError("relative_attention_max_distance must exceed half of relative_attention_num_buckets")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        usual = {
            "hidden_size": raw.get("d_model"),
            "num_hidden_layers": raw.get("num_decoder_layers") or raw.get("num_layers"),
        }
        return {"scale_decoder_outputs": raw.get("tie_word_embeddings") is not False} | super().normalize(raw) | usual

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.num_heads, self.d_kv)

    @property
    def context(self) -> Context:
        return Context(self.max_position_embeddings, 65536)

    @property
    def unused(self) -> list[str]:
        return ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]


class T5(EncoderDecoder):
    config_type = T5Config
    config: T5Config
    wide_stream = True

    def __init__(self, config: T5Config, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        self.embed_tokens, name = self.load_shared(weights, ["shared", "encoder.embed_tokens", "decoder.embed_tokens"])
        self.encoder_layers, self.encoder_norm = self.load_side(weights / "encoder", config.num_layers, decodes=False)
        self.layers, self.norm = self.load_side(weights / "decoder", config.num_hidden_layers, decodes=True)
        self.lm_head = self.load_head(weights, self.embed_tokens, name)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.kernels.widen(self.embed_tokens.look_up(batch)), None

    def embed_source(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.embed(batch)

    def load_side(self, weights: Weights, count: int, *, decodes: bool) -> tuple[list[Block], RMSNorm]:
        hidden, eps = self.config.hidden_size, self.config.layer_norm_epsilon
        bias, blocks = self.load_bias(weights / "block.0.layer.0.SelfAttention", both_ways=not decodes), []
        for index in range(count):
            own, cache = weights / "block" / index / "layer", self.self_attention_cache(decodes=decodes)
            own = self.place(own, index) if decodes else own
            layers: list[Layer] = [self.load_attention(own / 0 / "SelfAttention", cache, bias)]
            if decodes:
                layers.append(self.load_cross_attention(own / 1 / "EncDecAttention"))
            layers.append(self.load_mlp(own / len(layers) / "DenseReluDense"))
            blocks.append(
                Block(*((RMSNorm(own / i / "layer_norm", hidden, eps), each) for i, each in enumerate(layers)))
            )
        scale = hidden**-0.5 if decodes and self.config.scale_decoder_outputs else 1.0
        return blocks, RMSNorm(weights / "final_layer_norm", hidden, eps, scale=scale)

    def load_attention(self, weights: Weights, cache: CacheSpec, bias: Tensor) -> Attention:
        width, hidden = self.config.heads.cut(self.tp_group)[0], self.config.hidden_size
        qkv = Linear(weights, hidden, dict.fromkeys("qkv", width))
        return Attention(cache, qkv, Linear(weights, width, {"o": hidden}, wide=True), None, 1.0, bias=bias)

    def load_cross_attention(self, weights: Weights) -> CrossAttention:
        width, hidden = self.config.heads.cut(self.tp_group)[0], self.config.hidden_size
        q, kv = (Linear(weights, hidden, dict.fromkeys(names, width)) for names in ("q", "kv"))
        return self.add_cross_attention(q, kv, Linear(weights, width, {"o": hidden}, wide=True), 1.0)

    def load_mlp(self, weights: Weights) -> MLP:
        kind = self.config.feed_forward_proj
        hidden = self.config.hidden_size
        width = self.tp_group.cut_width(self.config.d_ff)
        up = Linear(weights, hidden, dict.fromkeys(("wi_0", "wi_1") if kind.startswith("gated") else ("wi",), width))
        return MLP(up, Linear(weights, width, {"wo": hidden}, wide=True), _ACTIVATIONS[kind])

    def load_bias(self, weights: Weights, *, both_ways: bool) -> Tensor:
        buckets, reach = self.config.relative_attention_num_buckets, self.config.relative_attention_max_distance
        return load_relative_bias(weights, self.config.num_heads, buckets, reach, both_ways=both_ways)
