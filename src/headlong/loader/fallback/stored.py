"""A fallback model's checkpoint, under the names that it was saved with. Reading it needs no trace."""

from pathlib import Path
from typing import Any

import torch

from headlong.loader.checkpoint import Checkpoint, SafetensorsCheckpoint
from headlong.loader.files import parse_settings, read_json
from headlong.loader.quantized.settings import with_modelopt_settings
from headlong.models.base import Config, text_config


def storage_settings(folder: Path) -> dict[str, Any]:
    """The settings of config.json that say how weights are stored."""
    raw = with_modelopt_settings(read_json(folder / "config.json"), folder)
    return {key: (raw | text_config(raw)).get(key) for key in ("dtype", "torch_dtype", "quantization_config")}


def open_as_stored(folder: Path, *, interleaved: bool = False) -> Checkpoint:
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "num_hidden_layers"), 1)  # which only a trace can tell
    config = parse_settings(storage_settings(folder) | sizes, Config, folder / "config.json")
    return SafetensorsCheckpoint(folder, {}, config.quantization_config, torch.float32, ["*"], interleaved)
