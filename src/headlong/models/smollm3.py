"""SmolLM3: Llama with no RoPE in some layers."""

from typing import ClassVar

from headlong.layers.rotary import Rope
from headlong.models.llama import Llama, WindowedConfig
from headlong.types.options import Count


class SmolLM3Config(WindowedConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 2e6

    max_position_embeddings: Count = 32_768
    tie_word_embeddings: bool = True
    num_key_value_heads: Count | None = 4
    no_rope_layers: list[int | bool] | None = None  # despite the name, 1 for a layer that has RoPE
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each of num_hidden_layers")
        if "sliding_attention" in (self.layer_types or ()) and not self.use_sliding_window:
            raise ValueError("layer_types has sliding_attention, but use_sliding_window is false")

    def rope_of(self, layer: int) -> Rope | None:
        rotates = self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        return self.rope_parameters if rotates else None

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and self.rope_of(layer) is None


class SmolLM3(Llama):
    config_type = SmolLM3Config
