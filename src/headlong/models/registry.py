"""From config.json to a family and its typed settings."""

from pathlib import Path
from typing import Any

import msgspec

from headlong.layers.rotary import ROPE_TYPES
from headlong.models.base import Config, Model
from headlong.models.files import read_json
from headlong.models.llama import Llama
from headlong.types.errors import ModelError

FAMILIES: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
}
_ARCHITECTURE_OF_TYPE = {"llama": "LlamaForCausalLM"}  # for a config that was saved without its model


def read_config(folder: Path) -> tuple[type[Model], Config]:
    path = folder / "config.json"
    raw = read_json(path)
    named = raw.get("architectures") or raw.get("model_type")
    name = str(named[0] if isinstance(named, list) else named)
    family = FAMILIES.get(_ARCHITECTURE_OF_TYPE.get(name, name))
    if family is None:
        raise ModelError(f"{path}: the architecture {name} is not supported; Headlong runs {', '.join(FAMILIES)}")
    if raw.get("quantization_config"):
        raise ModelError(f"{path}: quantization_config is not supported; use the unquantized model")
    settings = _respell(raw)
    if isinstance(rope := settings["rope_parameters"], dict) and rope["rope_type"] not in ROPE_TYPES:
        raise ModelError(
            f"{path}: the rope_type {rope['rope_type']} is not supported; Headlong runs {', '.join(ROPE_TYPES)}"
        )
    try:
        return family, msgspec.convert(settings, family.config_type)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path} has a setting that is not supported: {error}") from None


def _respell(raw: dict[str, Any]) -> dict[str, Any]:
    """Brings the spellings of transformers 4 into those of 5, with the precedence that 5 gives them."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if isinstance(rope, dict):
        outer = {key: raw[key] for key in ("rope_theta", "partial_rotary_factor") if raw.get(key) is not None}
        rope = {"rope_type": rope.get("type", "default"), **outer, **rope}
    return {**raw, "rope_parameters": rope, "dtype": raw.get("dtype") or raw.get("torch_dtype")}
