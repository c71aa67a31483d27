"""Gemma 4's text model, alone or within a multimodal checkpoint.

Its full layers have larger heads, and may take their values from their keys. The largest sizes add experts. The
smallest add per-layer embeddings, and their last layers read the KV cache of the last earlier layer of their type.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import torch
from msgspec import Meta, Struct
from torch import Tensor

from headlong.kernels.data import Batch, ValueRule
from headlong.layers.attention import Attention, Heads, SharedAttention
from headlong.layers.block import Block, Layer
from headlong.layers.experts import Experts, load_router
from headlong.layers.gemma_block import ExpertsBeside, GemmaBlock, PerLayerEmbeddings, PerLayerInput
from headlong.layers.linear import Embedding, Linear
from headlong.layers.mlp import MLP, ActivationName
from headlong.layers.rotary import Positive
from headlong.layers.weights import Weights
from headlong.models.base import LANGUAGE_MODEL, Lengths, text_config
from headlong.models.llama import Llama, WindowedConfig, ropes_by_layer_type
from headlong.parallel.tensor_parallel import Cut, TensorParallelGroup
from headlong.types.options import Count

_Size: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_UNIFIED = {"sliding_window": 1024, "max_position_embeddings": 262_144, "hidden_size_per_layer_input": 0}
_OTHER_MODALITIES = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")


class LayerHeads(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(WindowedConfig, frozen=True, kw_only=True):
    overflows_float16: ClassVar[bool] = True

    vocab_size: Count = 262_144
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    sliding_window: Count = 512
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    layer_heads: dict[int, LayerHeads] | None = None  # `per_layer_config`, which transformers saves for those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: _Size = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: _Size = 256
    vocab_size_per_layer_input: _Size = 262_144
    pad_token_id: _Size | None = 0
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(heads % shared for heads, shared in self.head_counts):
            raise ValueError("num_attention_heads must be a multiple of num_global_key_value_heads")
        self.rope_parameters.check(self.heads_of(self.num_hidden_layers - 1).dim)
        experts = self.num_experts or 0
        if self.enable_moe_block and not (self.moe_intermediate_size and 0 < (self.top_k_experts or 0) <= experts):
            raise ValueError("enable_moe_block needs moe_intermediate_size, and top_k_experts of at most num_experts")
        table = self.vocab_size_per_layer_input
        if self.hidden_size_per_layer_input and (self.pad_token_id or 0) >= min(table, self.vocab_size):
            raise ValueError("pad_token_id must be within vocab_size and vocab_size_per_layer_input")
        self.check_writers()

    def check_writers(self) -> None:
        if any(self.slides(layer) not in self.writers for layer in range(self.num_hidden_layers)):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no KV cache to read")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = (_UNIFIED if "unified" in str(raw.get("model_type")) else {}) | text_config(raw)
        if isinstance(layers := raw.get("per_layer_config"), dict):
            raw |= {"layer_heads": {int(layer): own for layer, own in layers.items()}, "per_layer_config": None}
        full, sliding = ropes_by_layer_type(raw)
        return super().normalize(cls.two_ropes(raw, full or _FULL_ROPE, sliding))

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def heads_of(self, layer: int) -> Heads:
        own, usual = (self.layer_heads or {}).get(layer, LayerHeads()), self.heads
        if self.layer_heads is None and not self.slides(layer):
            own = LayerHeads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        return Heads(usual.queries, own.num_key_value_heads or usual.key_values, own.head_dim or usual.dim)

    @property
    def head_counts(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys(self.heads_of(layer)[:2] for layer in range(self.num_hidden_layers)))

    @property
    def readers(self) -> range:
        """The layers that have no KV cache of their own."""
        return range(max(0, self.num_hidden_layers - self.num_kv_shared_layers), self.num_hidden_layers)

    @property
    def writers(self) -> dict[bool, int]:
        """By whether it slides, the last layer with a KV cache. The readers and an assistant drafter read those."""
        return {self.slides(layer): layer for layer in range(self.readers.start)}

    @property
    def last_cut(self) -> int:
        return min(self.writers.values(), default=0)

    @property
    def has_experts(self) -> bool:
        return self.enable_moe_block

    @property
    def unused(self) -> list[str]:
        """Published checkpoints hold keys' and values' weights for the readers too."""
        stale = (f"model.layers.{layer}.self_attn.[kv]_*" for layer in self.readers)
        return [*super().unused, *stale, *(f"*{part}.*" for part in _OTHER_MODALITIES)]


class Gemma4(Llama):
    config_type = Gemma4Config
    config: Gemma4Config
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL

    def __init__(
        self, config: Gemma4Config, weights: Weights, lengths: Lengths, writers: Mapping[bool, Attention] = {}
    ) -> None:
        """`writers` are another model's, for an assistant drafter."""
        self.writers, self._weights = dict(writers), weights
        super().__init__(config, weights, lengths)
        self.logit_cap, self._per_layer = config.final_logit_softcapping or 0.0, None
        if width := config.hidden_size_per_layer_input:
            sizes = config.vocab_size_per_layer_input, config.hidden_size, config.num_hidden_layers, width
            body = self.place(weights / "model", 0)
            self._per_layer = PerLayerEmbeddings(body, *sizes, config.rms_norm_eps, config.pad_token_id or 0)
            self.extra_width = config.num_hidden_layers * width

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        embedded = self.embed_tokens.look_up(batch)
        return self._per_layer(embedded, batch, self.config.vocab_size) if self._per_layer else embedded, None

    def load_embedding(self, weights: Weights) -> Embedding:
        return Embedding(weights, self.config.vocab_size, self.config.hidden_size, self.config.hidden_size**0.5)

    def load_block(self, weights: Weights, layer: int) -> Block:
        config, hidden, eps = self.config, self.config.hidden_size, self.config.rms_norm_eps
        activation, own = config.hidden_activation, config.hidden_size_per_layer_input
        width = config.intermediate_size * (2 if config.use_double_wide_mlp and layer in config.readers else 1)
        return GemmaBlock(
            weights,
            eps,
            self.load_attention(weights / "self_attn", layer),
            MLP.load(weights / "mlp", hidden, width, activation),
            ExpertsBeside(weights, self.load_experts(weights), hidden, eps) if config.enable_moe_block else None,
            PerLayerInput(weights, hidden, layer, own, eps, activation) if own else None,
        )

    def load_experts(self, block: Weights) -> Experts:
        config = self.config
        assert config.num_experts and config.top_k_experts and config.moe_intermediate_size
        router = load_router(block, config.num_experts, config.hidden_size, config.top_k_experts, "router.proj")
        scales = block.tensor("router.per_expert_scale", config.num_experts, dtype=torch.float32)
        router = router._replace(normalize=True, expert_scales=scales)
        return Experts(block, router, config.moe_intermediate_size, activation=config.hidden_activation)

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        config, heads, slides = self.config, self.config.heads_of(layer), self.config.slides(layer)
        queries, hidden, bias = heads.cut(weights.tp_group)[0], config.hidden_size, config.attention_bias
        widths = {"q_proj": queries} | ({} if layer in config.readers else self._cached_widths(weights, layer))
        first = Linear(weights, hidden, widths, bias=bias)
        o_proj = Linear(weights, queries, {"o_proj": hidden}, bias=bias)
        query_norm = self.load_norm(weights / "q_norm", heads.dim)
        if layer in config.readers:
            return SharedAttention(self.writers[slides], first, query_norm, o_proj)
        cache = heads.cache(weights.tp_group, config.cache_kind(layer))
        attention = self.writers[slides] = Attention(cache, first, o_proj, self.rotations_of(layer), 1.0)
        attention.norms = query_norm, self.load_norm(weights / "k_norm", heads.dim)
        attention.value_rule = ValueRule(from_key="v_proj" not in widths, eps=config.rms_norm_eps)
        return attention

    def unshard_writers(self) -> None:
        """Makes `writers` hold every KV head, for a drafter on one shard. A sharded model caches those twice."""
        for slides, layer in () if self.tp_group.alone else self.config.writers.items():
            own = self.place(self._weights / "model.layers" / layer / "self_attn", layer)
            own = dataclasses.replace(own, tp_group=TensorParallelGroup(), projections=[])
            widths, writer, block = self._cached_widths(own, layer), self.writers[slides], self.layers[layer]
            kv_proj = Linear(own, self.config.hidden_size, widths, bias=self.config.attention_bias)
            cache = self.config.heads_of(layer).cache(own.tp_group, writer.cache.kind)
            self.writers[slides] = dataclasses.replace(writer, cache=cache, qkv_proj=kv_proj)
            assert isinstance(block, GemmaBlock)
            block.also_fill(self.writers[slides])

    def _cached_widths(self, weights: Weights, layer: int) -> dict[str, Cut]:
        _, keys, values = self.config.heads_of(layer).cut(weights.tp_group)
        from_keys = self.config.attention_k_eq_v and not self.config.slides(layer)
        return {"k_proj": keys} if from_keys else {"k_proj": keys, "v_proj": values}
