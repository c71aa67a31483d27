"""LFM3, alone or within a multimodal checkpoint.

Beyond LFM2, it has a norm after each layer, a gate for each attention head, and sliding windows with their own RoPE.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from headlong.layers.block import Block, Layer, Normalized
from headlong.layers.rotary import Rope
from headlong.layers.weights import Weights
from headlong.models.base import respell, text_config
from headlong.models.lfm2 import Lfm2, LfmConfig
from headlong.types.limits import CacheKind, FullCache, WindowCache
from headlong.types.options import Count

_DEFAULT_ROPES = {"full_attention": {"partial_rotary_factor": 0.5}, "sliding_attention": {"rope_theta": 10000.0}}


class Lfm3Config(LfmConfig, frozen=True, kw_only=True):
    vocab_size: Count = 128_000
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 128
    conv_L_cache: Count = 7
    sliding_window: Count | None = 256
    sliding_rope_parameters: Rope
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True

    def check_attention(self) -> None:
        self.check_rope(self.sliding_rope_parameters)
        if not self.sliding_window and "sliding_attention" in map(self.layer_type, range(self.num_hidden_layers)):
            raise ValueError("layer_types has sliding_attention, but there is no sliding_window")

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = respell(text_config(raw), rms_norm_eps="norm_eps")
        ropes = raw.get("rope_scaling") or raw.get("rope_parameters") or _DEFAULT_ROPES
        if not isinstance(ropes, dict) or ropes.keys() - _DEFAULT_ROPES.keys():
            raise ValueError("rope_parameters must have one entry for each kind of attention layer, and no others")
        full, sliding = (_DEFAULT_ROPES | ropes).values()
        return super().normalize(cls.two_ropes(raw, full, sliding))

    @classmethod
    def normalize_rope(cls, rope: Any, raw: dict[str, Any]) -> Any:
        """The published configs say "default" for what their code computes as "proportional".

        The two are the same unless there is a partial_rotary_factor, which transformers' "default" would ignore.
        """
        rope = super().normalize_rope(rope, raw)
        is_default = isinstance(rope, dict) and rope["rope_type"] == "default"
        return rope | {"rope_type": "proportional"} if is_default else rope

    def default_layer_type(self, layer: int) -> str:
        return "conv" if layer % 2 or not layer else "full_attention" if layer % 4 else "sliding_attention"

    def rope_of(self, layer: int) -> Rope | None:
        return self.sliding_rope_parameters if self.layer_type(layer) == "sliding_attention" else self.rope_parameters

    def cache_kind(self, layer: int) -> CacheKind:
        slides = self.layer_type(layer) == "sliding_attention"
        return WindowCache(self.sliding_window) if slides and self.sliding_window else FullCache()


class Lfm3(Lfm2):
    config_type = Lfm3Config
    config: Lfm3Config
    qk_norm = True
    renames: ClassVar[Mapping[str, str]] = {**Lfm2.renames, r"\.self_attn\.g_proj\.": ".self_attn.gate_proj."}

    def load_block(self, weights: Weights, layer: int) -> Block:
        block = super().load_block(weights, layer)
        if not self.config.use_sandwich_norm:
            return block
        after = (self.load_norm(weights / f"post_{name}_norm", self.config.hidden_size) for name in ("operator", "ffn"))
        return Block(*((before, Normalized(own, norm)) for (before, own), norm in zip(block.pairs, after, strict=True)))

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        gates = self.tp_group.cut_heads(self.config.heads.queries)
        return self.load_grouped_attention(
            weights, layer, **({"gate_proj": gates} if self.config.use_attention_gate else {})
        )
