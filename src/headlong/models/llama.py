"""Llama 1 to 3, and the models that share their architecture, such as SmolLM2 and TinyLlama."""

from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Batch, KVCache
from headlong.layers.attention import Attention, Heads
from headlong.layers.linear import Embedding
from headlong.layers.mlp import GatedMLP
from headlong.layers.norm import RMSNorm
from headlong.layers.rotary import Rope
from headlong.layers.weights import Weights
from headlong.models.base import Config, Model
from headlong.types.options import Count


class LlamaConfig(Config, frozen=True, kw_only=True):
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    rope_parameters: Rope
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.heads.queries % self.heads.key_values:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.heads.dim % 2 or not self.heads.dim:
            raise ValueError(f"head_dim must be even and positive, not {self.heads.dim}")

    @property
    def heads(self) -> Heads:
        queries = self.num_attention_heads
        return Heads(queries, self.num_key_value_heads or queries, self.head_dim or self.hidden_size // queries)


class LlamaBlock:
    def __init__(self, config: LlamaConfig, weights: Weights, rotations: Tensor) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(weights / "input_layernorm", hidden, eps)
        self.self_attn = Attention(weights / "self_attn", hidden, config.heads, rotations, bias=config.attention_bias)
        self.post_attention_layernorm = RMSNorm(weights / "post_attention_layernorm", hidden, eps)
        self.mlp = GatedMLP(weights / "mlp", hidden, config.intermediate_size, bias=config.mlp_bias)

    def __call__(self, stream: Tensor, update: Tensor | None, batch: Batch, cache: KVCache) -> Tensor:
        """Returns this block's last update to the residual stream, which the next norm adds."""
        update = self.self_attn(self.input_layernorm(stream, update), batch, cache)
        return self.mlp(self.post_attention_layernorm(stream, update), batch)


class Llama(Model):
    config_type = LlamaConfig

    def __init__(self, config: LlamaConfig, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        self.heads = config.heads
        body, vocab, hidden = weights / "model", config.vocab_size, config.hidden_size
        rotations = config.rope_parameters.rotations(self.heads.dim, self.num_positions, weights.kernels.device)
        self.embed_tokens = Embedding(body / "embed_tokens", vocab, hidden)
        self.layers = [LlamaBlock(config, body / "layers" / i, rotations) for i in range(config.num_hidden_layers)]
        self.norm = RMSNorm(body / "norm", hidden, config.rms_norm_eps)
        # As in transformers, a head of its own outweighs what config.json says.
        tied = config.tie_word_embeddings and not weights.source.differs("lm_head.weight", "model.embed_tokens.weight")
        self.lm_head = self.embed_tokens if tied else Embedding(weights / "lm_head", vocab, hidden)
        self.unused = ("*.rotary_emb.inv_freq",)

    def __call__(self, batch: Batch, cache: KVCache) -> Tensor:
        stream, update = self.embed_tokens(batch), None
        for index, layer in enumerate(self.layers):
            update = layer(stream, update, batch, cache.layer(index))
        return self.norm(stream, update)

    def logits(self, states: Tensor, out: Tensor) -> None:
        self.lm_head.logits(states, out)
