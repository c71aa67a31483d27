"""The text model of SmolVLM and Idefics 3: Llama, within a multimodal checkpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from headlong.models.base import text_config
from headlong.models.llama import Llama, LlamaConfig
from headlong.types.options import Count


class Idefics3Config(LlamaConfig, frozen=True, kw_only=True):
    model_type: Literal["llama"] = "llama"
    vocab_size: Count = 32_000
    hidden_size: Count = 4096
    intermediate_size: Count = 11_008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(text_config({"tie_word_embeddings": False} | raw))

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "model.vision_model.*", "model.connector.*"]


class Idefics3(Llama):
    config_type = Idefics3Config
    renames: ClassVar[Mapping[str, str]] = {r"^model\.text_model\.": "model."}
