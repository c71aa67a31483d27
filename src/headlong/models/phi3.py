"""Phi-3 and Phi-4: Mistral with fused QKV and gate-up projections, and optionally partial rotary embeddings."""

from typing import Any, ClassVar

from headlong.layers.attention import Attention
from headlong.layers.block import Layer
from headlong.layers.linear import Linear
from headlong.layers.mlp import MLP
from headlong.layers.weights import Weights
from headlong.models.llama import Epsilon, Llama, WindowedConfig
from headlong.types.options import Count


class Phi3Config(WindowedConfig, frozen=True, kw_only=True):
    partly_rotary: ClassVar[bool] = True
    mixes_layers: ClassVar[bool] = False

    max_position_embeddings: Count = 4096
    rms_norm_eps: Epsilon = 1e-5

    @classmethod
    def normalize_rope(cls, rope: Any, raw: dict[str, Any]) -> Any:
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # longrope's old names
            rope = rope | {"rope_type": "longrope"}
        return super().normalize_rope(rope, {"original_max_position_embeddings": 4096} | raw)


class Phi3(Llama):
    config_type = Phi3Config

    def load_attention(self, weights: Weights, layer: int) -> Layer:
        heads, hidden = self.config.heads, self.config.hidden_size
        widths = heads.cut(self.tp_group)
        qkv_proj = Linear(weights, hidden, {"qkv_proj": widths})
        o_proj = Linear(weights, widths[0], {"o_proj": hidden})
        cache = heads.cache(self.tp_group, self.config.cache_kind(layer))
        return Attention(cache, qkv_proj, o_proj, self.rotations_of(layer), heads.dim**-0.5)

    def load_mlp(self, block: Weights, layer: int) -> Layer:
        weights = block / "mlp"
        hidden = self.config.hidden_size
        width = self.tp_group.cut_width(self.config.intermediate_size)
        up = Linear(weights, hidden, {"gate_up_proj": [width, width]})
        return MLP(up, Linear(weights, width, {"down_proj": hidden}), self.config.hidden_act)
