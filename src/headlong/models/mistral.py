"""Mistral: Llama with a sliding window, alone or within a multimodal checkpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar

from headlong.models.base import BACKBONE, LANGUAGE_MODEL, Config, text_config
from headlong.models.llama import Llama, WindowedConfig
from headlong.types.options import Count

PIXTRAL = ("*vision_tower.*", "*multi_modal_projector.*")  # the image encoder of Mistral's multimodal checkpoints


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(text_config(raw))

    @property
    def unused(self) -> list[str]:
        return [*super().unused, *PIXTRAL]


class Mistral(Llama):
    config_type: ClassVar[type[Config]] = MistralConfig
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL | BACKBONE
