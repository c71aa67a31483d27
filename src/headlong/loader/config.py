"""From config.json to a family and its typed settings."""

from pathlib import Path

import msgspec

from headlong.loader.drafters import detect_head
from headlong.loader.files import read_json, source_of
from headlong.models.base import Config, Model
from headlong.models.registry import FAMILIES
from headlong.types.errors import ModelError


def read_config(folder: Path) -> tuple[type[Model], Config]:
    raw, path = read_json(folder / "config.json"), source_of(folder / "config.json")
    if head := detect_head(raw, folder):
        raise ModelError(
            f"{folder} holds a learned drafter ({head.__name__}), which cannot run alone; "
            "give it as draft_model, with the model that it was trained for"
        )
    if raw.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise ModelError(f"{path} names its weights' file in transformers_weights, which is not supported")
    named = raw.get("architectures") or raw.get("model_type")
    name = str(named[0] if isinstance(named, list) else named)
    family = next((family for *names, family in FAMILIES if name in names), None)
    if family is None:
        known = ", ".join(dict.fromkeys(family.__name__ for *_, family in FAMILIES))
        raise ModelError(f"{path}: the architecture {name} is not supported; Headlong runs {known}")
    if any(raw.get("model_type") == kind and other is not family for _, kind, other in FAMILIES):
        raise ModelError(f"{path}: the architecture {name} and the model_type {raw['model_type']} are of two families")
    try:
        return family, msgspec.convert(family.config_type.normalize(raw), family.config_type)
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} has a setting that is not supported: {error}") from None
