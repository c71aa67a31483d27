"""Llama 1 to 3, and the models that share their architecture. Most other families override a part or two."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.attention import Attention, Heads
from headlong.layers.block import Block, Layer
from headlong.layers.linear import Embedding, Linear
from headlong.layers.mlp import MLP, ActivationName
from headlong.layers.norm import RMSNorm, WideNorms
from headlong.layers.rotary import ROPE_TYPES, Context, Rope
from headlong.layers.weights import Weights
from headlong.models.base import BACKBONE, Config, Lengths, Model
from headlong.parallel.tensor_parallel import Cut
from headlong.types.limits import CacheKind, FullCache, WindowCache
from headlong.types.options import Count

Epsilon: TypeAlias = Annotated[float, Meta(ge=0)]

_LAYER_TYPES, _UNSCALED = ("full_attention", "sliding_attention"), ("rope_type", "rope_theta")


def has_one_rope(raw: dict[str, Any]) -> bool:
    """Whether rope_parameters holds settings of its own, and no entry for a kind of layer."""
    ropes = raw.get("rope_parameters")
    return isinstance(ropes, dict) and bool(ropes) and ropes.keys().isdisjoint(_LAYER_TYPES)


def ropes_by_layer_type(raw: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The RoPE settings of full layers and of sliding ones. transformers 4's rope_scaling is for the full layers.

    Some releases of transformers 5 save an unscaled RoPE beside the two entries, which no layer uses.
    """
    ropes = raw.get("rope_parameters") or {}
    is_nested = isinstance(ropes, dict) and not has_one_rope(raw)
    if not is_nested or ropes.keys() - {*_LAYER_TYPES, *_UNSCALED} or ropes.get("rope_type", "default") != "default":
        raise ValueError("rope_parameters must have one entry for each kind of layer")
    full = {**(ropes.get("full_attention") or {}), **(raw.get("rope_scaling") or {})}
    return full, {**(ropes.get("sliding_attention") or {})}


def without_mrope(rope: Any) -> Any:
    """Text has the same position on all three axes of multimodal RoPE, so their sections do not matter."""
    if not isinstance(rope, dict):
        return rope
    return {key: value for key, value in rope.items() if not key.startswith("mrope_")}


class LlamaConfig(Config, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 10000.0
    partly_rotary: ClassVar[bool] = False

    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Epsilon = 1e-6
    rope_parameters: Rope
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads.queries % self.heads.key_values:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        self.check_rope(self.rope_parameters)

    def check_rope(self, rope: Rope) -> None:
        if rope.rotary_dim(self.heads.dim) < self.heads.dim and not self.partly_rotary:
            raise ValueError("partial_rotary_factor must be 1")
        rope.check(self.heads.dim)

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        rope = cls.normalize_rope(raw.get("rope_scaling") or raw.get("rope_parameters") or {}, raw)
        return super().normalize(raw) | {"rope_parameters": rope}

    @classmethod
    def normalize_rope(cls, rope: Any, raw: dict[str, Any]) -> Any:
        """Merges in the RoPE settings that transformers 4 kept at the top level, with transformers 5's precedence."""
        if not isinstance(rope, dict):
            return rope
        own = {key: value for key, value in rope.items() if value is not None and key != "finetuned"}
        context = raw.get("max_position_embeddings", cls.default("max_position_embeddings"))
        defaults = {"rope_type": own.pop("type", "default"), "rope_theta": cls.default_theta}
        outer = {key: raw[key] for key in ("rope_theta", "partial_rotary_factor") if raw.get(key) is not None}
        original = raw.get("original_max_position_embeddings") or own.get("original_max_position_embeddings", context)
        rope = (
            defaults | outer | own | {"max_position_embeddings": context, "original_max_position_embeddings": original}
        )
        if rope["rope_type"] not in ROPE_TYPES:
            raise ValueError(f"rope_type {rope['rope_type']} is none of {', '.join(ROPE_TYPES)}")
        return rope

    @classmethod
    def two_ropes(cls, raw: dict[str, Any], full: Any, sliding: Any) -> dict[str, Any]:
        """`raw` with these RoPE settings for full layers and for sliding ones, ready for `normalize`."""
        own = {"rope_parameters": full, "sliding_rope_parameters": cls.normalize_rope(sliding, raw)}
        return raw | own | {"rope_scaling": None}

    @property
    def heads(self) -> Heads:
        queries = self.num_attention_heads
        return Heads(queries, self.num_key_value_heads or queries, self.head_dim or self.hidden_size // queries)

    def heads_of(self, layer: int) -> Heads:
        return self.heads

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope_parameters

    def cache_kind(self, layer: int) -> CacheKind:
        return FullCache()

    @property
    def context(self) -> Context:
        return self.rope_parameters.context

    @property
    def unused(self) -> list[str]:
        if not self.pooler:
            return ["*.rotary_emb.inv_freq"]
        return ["*.rotary_emb.inv_freq", "lm_head.*", *(() if self.pooler.has_classifier else ["score.*"])]


class WindowedConfig(LlamaConfig, frozen=True, kw_only=True):
    """For the families whose layers may have a sliding window."""

    mixes_layers: ClassVar[bool] = True

    sliding_window: Count | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_rope_parameters: Rope | None = None  # from `two_ropes`, if sliding layers have a RoPE of their own

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_by_layer("layer_types")
        if self.sliding_window and not self.mixes_layers and "full_attention" in (self.layer_types or ()):
            raise ValueError("layer_types cannot overrule sliding_window in this family")
        if "sliding_attention" in (self.layer_types or ()) and not self.sliding_window:
            raise ValueError("layer_types has sliding_attention, but there is no sliding_window")
        if self.sliding_rope_parameters:
            self.check_rope(self.sliding_rope_parameters)

    def rope_of(self, layer: int) -> Rope | None:
        return (self.sliding_rope_parameters if self.slides(layer) else None) or self.rope_parameters

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)

    def slides_by_default(self, layer: int) -> bool:
        return True

    @property
    def window_radius(self) -> int:
        return (self.sliding_window or 0) // 2

    def cache_kind(self, layer: int) -> CacheKind:
        return WindowCache(self.sliding_window) if self.sliding_window and self.slides(layer) else FullCache()


class Llama(Model):
    config_type: ClassVar[type[Config]] = LlamaConfig
    config: LlamaConfig
    renames: ClassVar[Mapping[str, str]] = BACKBONE
    qkv_bias = False  # whatever attention_bias says
    qk_norm = False  # a norm on each query and key
    wide_qk_norm = False  # a norm across all queries, and one across all keys

    def __init__(self, config: LlamaConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        body = weights / "model"
        self._rotations: dict[str, Tensor] = {}  # layers with the same settings share a table
        self.embed_tokens = self.load_embedding(self.place(body / "embed_tokens", 0))
        self.layers = [self.load_block(self.place(body / "layers" / i, i), i) for i in range(config.num_hidden_layers)]
        self.norm = self.load_final_norm(body / "norm")
        self.lm_head = self.load_head(weights, self.embed_tokens, "model.embed_tokens")

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.embed_tokens.look_up(batch), None

    @property
    def mrope_table(self) -> Tensor:
        return self.rotations_for(self.config.rope_parameters, self.config.heads.dim)

    def rotations_of(self, layer: int) -> Tensor | None:
        rope = self.config.rope_of(layer)
        return None if rope is None else self.rotations_for(rope, self.config.heads_of(layer).dim)

    def rotations_for(self, rope: Rope, dim: int) -> Tensor:
        if (key := repr((rope, dim))) not in self._rotations:
            self._rotations[key] = rope.rotations(dim, self.lengths, self.kernels.device)
        return self._rotations[key]

    def load_embedding(self, weights: Weights) -> Embedding:
        return Embedding(weights, self.config.vocab_size, self.config.hidden_size)

    def load_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps)

    def load_final_norm(self, weights: Weights) -> RMSNorm:
        return self.load_norm(weights, self.config.hidden_size)

    def load_block(self, weights: Weights, layer: int) -> Block:
        hidden = self.config.hidden_size
        return Block(
            (self.load_norm(weights / "input_layernorm", hidden), self.load_attention(weights / "self_attn", layer)),
            (self.load_norm(weights / "post_attention_layernorm", hidden), self.load_mlp(weights, layer)),
        )

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        return self.load_grouped_attention(weights, layer)

    def load_grouped_attention(self, weights: Weights, layer: int, **gates: Cut) -> Attention:
        """`gates` may name a projection, with no bias, whose outputs gate the result by head or by channel."""
        heads, hidden, bias = self.config.heads_of(layer), self.config.hidden_size, self.config.attention_bias
        queries, keys, values = heads.cut(weights.tp_group)
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": values}
        qkv_proj = Linear(weights, hidden, gates | widths, bias=list(widths) if bias or self.qkv_bias else False)
        o_proj = Linear(weights, queries, {"o_proj": hidden}, bias=bias)
        cache = heads.cache(weights.tp_group, self.config.cache_kind(layer))
        attention = Attention(cache, qkv_proj, o_proj, self.rotations_of(layer), heads.dim**-0.5)
        attention.num_gates = sum(len(cut.own) for cut in gates.values())
        if self.qk_norm:
            query_norm, key_norm = (self.load_norm(weights / name, heads.dim) for name in ("q_norm", "k_norm"))
            attention.norms = query_norm, key_norm
        if self.wide_qk_norm:
            attention.wide_norms = WideNorms(weights, queries, keys, self.config.rms_norm_eps)
        return attention

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        config = self.config
        return MLP.load(
            block / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias
        )
