"""One attention layer's settings and weights, from dicts or from a checkpoint's folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from headlong.loader.checkpoint import Checkpoint, SafetensorsCheckpoint, StateDict
from headlong.loader.config import find_family
from headlong.loader.files import parse_settings, read_json
from headlong.models.deepseek_v2 import DeepseekConfig, DeepseekV2
from headlong.models.deepseek_v3 import DeepseekV3
from headlong.types.errors import ModelError
from headlong.types.requests import Folder

# Fields that a model's config requires but attention does not read. These override the caller's.
_REST = {
    "vocab_size": 1,
    "num_hidden_layers": 1,
    "intermediate_size": 1,
    "moe_intermediate_size": 1,
    "n_routed_experts": 2,
    "n_shared_experts": 0,
    "num_experts_per_tok": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
}


def parse_config(config: Mapping[str, Any] | Folder) -> DeepseekConfig:
    raw = dict(config) if isinstance(config, Mapping) else read_json(_folder("config", config) / "config.json")
    name, family = find_family(raw, "deepseek_v3")
    # The families that derive from these two may attend differently.
    if family not in (DeepseekV2, DeepseekV3) or not issubclass(family.config_type, DeepseekConfig):
        raise ModelError(f"the config is for {name}, and not for DeepSeek-V2 or V3")
    return parse_settings(raw | _REST, family.config_type, "the config")


def open_weights(
    weights: Mapping[str, Tensor] | Folder, layer: int | None, config: DeepseekConfig
) -> tuple[Checkpoint, str]:
    """Returns the tensor source, and the prefix of the layer's tensor names in it."""
    if layer is not None and (type(layer) is not int or layer < 0):
        raise ModelError(f"layer must be a number from 0 up, not {layer!r}")
    source: Checkpoint
    if isinstance(weights, Mapping):
        source = StateDict(weights)
    else:
        folder = _folder("weights", weights)
        if layer is None:
            raise ModelError(f"say which `layer` of {folder} to load")
        source = SafetensorsCheckpoint(folder, scales=config.quantization_config)
    prefix = "" if layer is None else f"model.layers.{layer}.self_attn."
    if isinstance(weights, Mapping) and not source.has(name := f"{prefix}o_proj.weight"):
        raise ModelError(f"the state dict has no {name}; it needs `layer` if, and only if, it is a whole model's")
    if not config.attention_bias and source.has(bias := f"{prefix}o_proj.bias"):
        raise ModelError(f"the weights have {bias}, but the config does not set attention_bias")
    return source, prefix


def _folder(field: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"{field} must be a dict or a folder, not {type(path).__name__}")
    if not os.path.isdir(folder := os.path.expanduser(path)):
        raise ModelError(f"{field} must be a dict or a folder, and {path} is no folder")
    return Path(folder)
