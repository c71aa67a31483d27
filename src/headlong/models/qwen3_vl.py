"""The text models of Qwen3-VL: Qwen3 and Qwen3-MoE, within a multimodal checkpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from headlong.models.base import LANGUAGE_MODEL, text_config
from headlong.models.llama import without_mrope
from headlong.models.qwen3 import Qwen3, Qwen3Config
from headlong.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from headlong.types.options import Count


def _text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Only the outer config says whether the head is tied."""
    raw = text_config(raw) | {"tie_word_embeddings": raw.get("tie_word_embeddings", False)}
    return raw | {key: without_mrope(raw.get(key)) for key in ("rope_scaling", "rope_parameters")}


class Qwen3VLConfig(Qwen3Config, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 500_000.0

    max_position_embeddings: Count = 128_000

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(_text_config(raw))

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "visual.*"]


class Qwen3VL(Qwen3):
    config_type = Qwen3VLConfig
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL


class Qwen3VLMoeConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 500_000.0

    max_position_embeddings: Count = 128_000
    num_key_value_heads: Count | None = 16
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: Literal[True] = True

    @classmethod
    def normalize(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(_text_config(raw))

    @property
    def unused(self) -> list[str]:
        return [*super().unused, "visual.*"]


class Qwen3VLMoe(Qwen3Moe):
    config_type = Qwen3VLMoeConfig
    renames: ClassVar[Mapping[str, str]] = LANGUAGE_MODEL
