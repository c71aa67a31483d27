"""Reads LoRA adapters and soft prompts, and checks them against a model. Anything unsupported raises ModelError."""

import hashlib
from collections.abc import Hashable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from headlong.layers.adapters import LowRank, pack_adapter
from headlong.loader.adapters import peft, trtllm
from headlong.loader.adapters.experts import read_experts
from headlong.loader.adapters.tables import read_tables
from headlong.loader.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NEW_EMBEDDINGS, read_json
from headlong.types.adapters import Adapter
from headlong.types.errors import ModelError
from headlong.types.messages import EngineInfo


def read_folder(folder: Path, info: EngineInfo, checkpoint: Path | None, tokenizer: bytes | None) -> Adapter | Tensor:
    """A PEFT folder: a LoRA, or the rows of a soft prompt. `checkpoint` is the model's, unless it has dummy weights."""
    config = read_json(folder / ADAPTER_CONFIG)
    if config.get("peft_type") == "PROMPT_TUNING":
        return peft.read_soft_prompt(config, peft.load_tensors(folder), info.model.hidden_size)
    return _read_peft(peft.read_settings(config), peft.load_tensors(folder), info, checkpoint, tokenizer)


def read_tensors(weights: Any, config: Any, info: EngineInfo, checkpoint: Path | None) -> Adapter:
    """Arrays in TensorRT-LLM's form, or a state dict and a config as PEFT saves them."""
    if isinstance(weights, Mapping) and isinstance(config, Mapping):
        return _read_peft(peft.read_settings(config), weights, info, checkpoint, None)
    # The arrays number the language model's layers. A vision tower has layers of the same numbers and names.
    targets = [own for own in info.model.targets if not any(fnmatch(own.name, each) for each in info.model.unused)]
    if not (changes := trtllm.read_changes(weights, config, targets)):
        raise ModelError("the adapter has no weights")
    return _with_key(_pack(changes, info))


def stamp_of(folder: Path) -> Hashable:
    """A value that changes whenever the adapter's files may have changed."""
    names = ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *NEW_EMBEDDINGS
    stats = [path.stat() for name in names if (path := folder / name).exists()]
    return folder, *((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)


def _read_peft(
    settings: peft.PeftSettings,
    tensors: Mapping[str, Any],
    info: EngineInfo,
    checkpoint: Path | None,
    tokenizer: bytes | None,
) -> Adapter:
    state = peft.AdapterTensors(settings, tensors, info.model)
    if not state.unread:
        raise ModelError("the adapter has no weights")
    adapter = _pack(peft.read_changes(state, info.model.targets), info)
    norms, tables = peft.read_norms(state, info.model.norms), read_tables(state, info.model, checkpoint)
    dtype, targets = getattr(torch, info.model.adapter_dtype), info.model.experts
    experts = read_experts(state, targets, info.limits.max_lora_rank, dtype)
    adapter = replace(adapter, unapplied=state.drop_tower())
    state.check_all_read()
    held = sum(len(own.a) + len(own.b) for stack, own in experts.items() if not targets[stack // 2].offloaded)
    adapter = replace(
        adapter, norms=norms, tables=tables, experts=experts, expert_values=held // dtype.itemsize, tokenizer=tokenizer
    )
    _check_room(adapter, info)
    return _with_key(adapter)


def _pack(changes: dict[str, LowRank], info: EngineInfo) -> Adapter:
    for name, change in changes.items():
        if (rank := len(change.a)) > info.limits.max_lora_rank:
            raise ModelError(f"{name} has the rank {rank}, above max_lora_rank={info.limits.max_lora_rank}")
        if not all(tensor is None or tensor.isfinite().all() for tensor in change):
            raise ModelError(f"{name} holds NaN or infinity")
    return pack_adapter(changes, info.model.targets, getattr(torch, info.model.adapter_dtype))


def _check_room(adapter: Adapter, info: EngineInfo) -> None:
    limits, mib = info.limits, getattr(torch, info.model.adapter_dtype).itemsize / 2**20
    if adapter.tables and (added := adapter.tables.vocab_size - info.vocab_size) > limits.extra_vocab_size:
        raise ModelError(f"it adds {added} tokens; raise lora_extra_vocab_size, which is {limits.extra_vocab_size}")
    if adapter.extra_values > limits.max_table_values:
        raise ModelError(
            f"its embeddings, head and experts take {adapter.extra_values * mib:.0f} MiB, and the GPU has "
            f"{limits.max_table_values * mib:.0f} MiB free; lower gpu_memory_utilization"
        )


def _with_key(adapter: Adapter) -> Adapter:
    return replace(adapter, key=hashlib.sha256(msgspec.msgpack.encode(adapter)).digest())
