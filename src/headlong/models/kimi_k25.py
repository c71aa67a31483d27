"""The text model of Kimi K2.5 and its successors. It is Kimi K2, whose architecture is DeepSeek-V3's."""

from collections.abc import Mapping
from typing import Any, ClassVar

from headlong.models.base import LANGUAGE_MODEL, text_config
from headlong.models.deepseek_v3 import DeepseekV3, DeepseekV3Config


class KimiK25Config(DeepseekV3Config, frozen=True, kw_only=True):
    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(text_config(raw))

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "*vision_tower.*", "*mm_projector.*"]


class KimiK25(DeepseekV3):
    config_type = KimiK25Config
    # When it saves, transformers gives the text model's layers the name that the vision tower's have.
    renames: ClassVar[Mapping[str, str]] = {**LANGUAGE_MODEL, r"^model\.blocks\.": "model.layers."}
