"""Reading adapters, and checking them against a model. Whatever cannot be honoured raises ModelError."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headlong.layers.adapters import LowRank, pack_adapter
from headlong.models.adapters import peft, trtllm
from headlong.models.files import read_json
from headlong.types.adapters import Adapter
from headlong.types.errors import ModelError
from headlong.types.messages import EngineInfo


def read_folder(folder: Path, info: EngineInfo) -> Adapter | Tensor:
    """A PEFT folder: a LoRA, or the rows of a soft prompt."""
    config = read_json(folder / peft.CONFIG)
    if config.get("peft_type") == "PROMPT_TUNING":
        return peft.read_soft_prompt(config, peft.load_tensors(folder), info.model.hidden_size)
    return _pack(peft.read_changes(peft.read_settings(config), peft.load_tensors(folder), info.model), info)


def read_tensors(weights: Any, config: Any, info: EngineInfo) -> Adapter:
    """Arrays in TensorRT-LLM's form, or a state dict and a config as PEFT saves them."""
    if isinstance(weights, Mapping) and isinstance(config, Mapping):
        return _pack(peft.read_changes(peft.read_settings(config), weights, info.model), info)
    return _pack(trtllm.read_changes(weights, config, info.model.targets), info)


def stamp_of(folder: Path) -> Hashable:
    """Changes whenever the folder's adapter may have."""
    stats = [path.stat() for name in (peft.CONFIG, *peft.WEIGHTS) if (path := folder / name).exists()]
    return folder, *((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)


def _pack(changes: dict[str, LowRank], info: EngineInfo) -> Adapter:
    if not changes:
        raise ModelError("the adapter has no weights")
    for name, change in changes.items():
        if (rank := len(change.a)) > info.limits.max_lora_rank:
            raise ModelError(f"{name} has the rank {rank}, above max_lora_rank={info.limits.max_lora_rank}")
        if not all(tensor is None or tensor.isfinite().all() for tensor in change):
            raise ModelError(f"{name} holds NaN or infinity")
    return pack_adapter(changes, info.model.targets, getattr(torch, info.model.adapter_dtype))
