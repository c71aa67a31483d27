"""OLMo 3: norms after its layers and not before, norms across all queries and keys, and mostly sliding windows."""

from typing import Any, ClassVar

from headlong.layers.block import Block, Normalized
from headlong.layers.norm import NoNorm
from headlong.layers.weights import Weights
from headlong.models.llama import Epsilon, Llama, WindowedConfig, has_one_rope, ropes_by_layer_type
from headlong.types.options import Count


class Olmo3Config(WindowedConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 500_000.0

    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = 4096

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Only full layers are scaled, also where one entry serves both kinds, as transformers 5 first saved it."""
        if has_one_rope(raw):
            rope = raw["rope_parameters"]
            return super().normalize(cls.two_ropes(raw, rope, {"rope_theta": rope.get("rope_theta")}))
        return super().normalize(cls.two_ropes(raw, *ropes_by_layer_type(raw)))

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0


class Olmo3(Llama):
    config_type = Olmo3Config
    wide_qk_norm = True

    def load_block(self, weights: Weights, layer: int) -> Block:
        after, after_mlp = (
            self.load_norm(weights / f"post_{name}_layernorm", self.config.hidden_size)
            for name in ("attention", "feedforward")
        )
        return Block(
            (NoNorm(self.kernels), Normalized(self.load_attention(weights / "self_attn", layer), after)),
            (NoNorm(self.kernels), Normalized(self.load_mlp(weights, layer), after_mlp)),
        )
