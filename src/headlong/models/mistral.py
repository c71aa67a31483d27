"""Mistral: Llama with a sliding window."""

from headlong.models.llama import Llama, WindowedConfig
from headlong.types.options import Count


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096


class Mistral(Llama):
    config_type = MistralConfig
