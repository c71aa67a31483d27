"""The registry of vision towers: from a multimodal config.json to a tower and its typed settings."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from headlong.loader.checkpoint import open_checkpoint
from headlong.loader.files import is_gguf, parse_settings, source_of
from headlong.loader.overrides import read_raw_config
from headlong.models.base import Config, Model
from headlong.models.vision.base import TowerConfig, VisionTower
from headlong.models.vision.gemma4 import Gemma4Tower
from headlong.models.vision.pixtral import Pixtral
from headlong.models.vision.qwen3_vl import QwenTower
from headlong.models.vision.siglip import Gemma3Tower, Idefics3Tower
from headlong.types.errors import ModelError
from headlong.types.options import EngineOptions

TOWERS: dict[str, type[VisionTower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "idefics3": Idefics3Tower,
    "mistral3": Pixtral,
    "qwen3_5": QwenTower,
    "qwen3_5_moe": QwenTower,
    "qwen3_vl": QwenTower,
    "qwen3_vl_moe": QwenTower,
    "smolvlm": Idefics3Tower,
}
"""By the outer `model_type`."""


class TowerSpec(NamedTuple):
    kind: type[VisionTower]
    config: TowerConfig


def find_tower(folder: Path, family: type[Model], config: Config, options: EngineOptions) -> TowerSpec | None:
    """None also if the checkpoint was saved without the tower's encoder or projector, as some fine-tunes are."""
    if options.language_model_only or config.pooler or config.is_traced or is_gguf(folder):
        return None
    raw = read_raw_config(folder, options.hf_overrides)
    if not (kind := TOWERS.get(str(raw.get("model_type")))) or not isinstance(raw.get("vision_config"), dict):
        return None
    if options.load_format != "dummy":
        checkpoint = open_checkpoint(folder, family, config, None)
        if not all(map(checkpoint.has, kind.config_type.probes)):
            return None
    with blaming_tower():
        return TowerSpec(kind, parse_settings(raw, kind.config_type, source_of(folder / "config.json")))


@contextlib.contextmanager
def blaming_tower() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{error}; language_model_only runs the model without images") from None
