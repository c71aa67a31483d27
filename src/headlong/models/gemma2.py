"""Gemma 2: norms before and after each sublayer, logit soft caps, and a sliding window in every other block."""

from typing import ClassVar

from headlong.layers.block import Block, Normalized
from headlong.layers.linear import Embedding
from headlong.layers.mlp import MLP, ActivationName
from headlong.layers.norm import RMSNorm
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import Config, Lengths
from headlong.models.llama import Llama, WindowedConfig
from headlong.types.options import Count


class Gemma2Config(WindowedConfig, frozen=True, kw_only=True):
    overflows_float16: ClassVar[bool] = True

    vocab_size: Count = 256_000
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    sliding_window: Count | None = 4096
    hidden_activation: ActivationName = "gelu_pytorch_tanh"  # `hidden_act` is a leftover
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    use_bidirectional_attention: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention and not self.is_bidirectional:
            raise ValueError("use_bidirectional_attention must be false")

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class Gemma2(Llama):
    config_type: ClassVar[type[Config]] = Gemma2Config
    config: Gemma2Config

    def __init__(self, config: Gemma2Config, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        self.logit_cap = config.final_logit_softcapping or 0.0

    def load_embedding(self, weights: Weights) -> Embedding:
        return Embedding(weights, self.config.vocab_size, self.config.hidden_size, self.config.hidden_size**0.5)

    def load_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps, offset=1)

    def load_block(self, weights: Weights, layer: int) -> Block:
        config = self.config
        before, after, before_mlp, after_mlp = (
            self.load_norm(weights / f"{name}_layernorm", config.hidden_size)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        attention = self.load_grouped_attention(weights / "self_attn", layer)
        attention.scale, attention.soft_cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping or 0.0
        if config.is_bidirectional:
            attention.cache = self.shared_cache(layer)
            attention.radius = config.window_radius if config.slides(layer) else None
        mlp = MLP.load(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_activation)
        return Block((before, Normalized(attention, after)), (before_mlp, Normalized(mlp, after_mlp)))
