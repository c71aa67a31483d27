"""config.json with the option `hf_overrides` applied."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headlong.loader.files import read_json
from headlong.types.conventions import Json, merge
from headlong.types.errors import OptionError

_ROPES = ("rope_parameters", "rope_scaling")  # as transformers 5 and 4 call them
_FULL = "full_attention"
_OF_ANY_SCALING = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta", "mrope_")
_OUTER = ("architectures", "model_type", "text_config", "vision_config", "audio_config")


def read_raw_config(folder: Path, overrides: Mapping[str, Any] | None) -> Json:
    raw = read_json(folder / "config.json")
    return _override(raw, overrides) if overrides else raw


def _override(raw: Json, overrides: Mapping[str, Any]) -> Json:
    if isinstance(text := raw.get("text_config"), dict):  # a multimodal model, whose text model takes flat keys
        if not isinstance(nested := overrides.get("text_config", {}), Mapping):
            raise OptionError("text_config in hf_overrides must be an object")
        flat = {key: value for key, value in overrides.items() if key not in _OUTER}
        return merge(raw, overrides) | {"text_config": _override(text, merge(flat, nested))}
    config = merge(raw, {key: value for key, value in overrides.items() if key not in _ROPES})
    changes = [overrides[key] or {"rope_type": "default"} for key in _ROPES if key in overrides]
    if "rope_theta" in overrides and raw.get("rope_parameters"):  # whose own would outrank it
        changes.append({"rope_theta": overrides["rope_theta"]})
    # A scaling goes where the model has its settings, or it would hide the rope_theta there.
    key = "rope_parameters" if raw.get("rope_parameters") and not raw.get("rope_scaling") else "rope_scaling"
    for change in changes:
        if not isinstance(change, Mapping):
            raise OptionError("rope_scaling and rope_parameters in hf_overrides must be objects")
        config[key] = _change_rope(config.get(key) or {}, change)
    if changes and "max_position_embeddings" not in overrides and "max_position_embeddings" in raw:
        stretch = _linear_factor(config[key]) / _linear_factor(raw.get(key) or {})
        config["max_position_embeddings"] = int(raw["max_position_embeddings"] * stretch)
    return config


def _change_rope(rope: Json, change: Mapping[str, Any]) -> Json:
    if _FULL in rope:  # one for each kind of layer. Sliding layers never see far enough to need a scaling
        by_layer = change if change.keys() <= rope.keys() else {_FULL: change}
        return rope | {kind: _change_rope(rope[kind] or {}, own) for kind, own in by_layer.items()}
    if (kind := _type_of(change)) is None or kind == _type_of(rope):
        return rope | dict(change)
    return {key: value for key, value in rope.items() if key.startswith(_OF_ANY_SCALING)} | dict(change)


def _type_of(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type") or rope.get("type")


def _linear_factor(rope: Json) -> float:
    """Other scalings say themselves how far they stretch the context."""
    rope = rope.get(_FULL) or rope
    factor = rope.get("factor") if _type_of(rope) == "linear" else None
    return factor if isinstance(factor, int | float) and 0 < factor <= 4096 else 1
