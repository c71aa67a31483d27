"""Adapters as PEFT saves them."""

import re
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from headlong.layers.adapters import LowRank
from headlong.models.checkpoint import rename
from headlong.types.errors import ModelError
from headlong.types.messages import ModelInfo
from headlong.types.options import Count

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
Alpha: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]  # so neither NaN nor infinite

# Settings that bear only on training, or whose effect shows in the tensors' names. Any other must be unset.
_HARMLESS = frozenset(
    {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
    | {"lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"}
)


class Settings(msgspec.Struct, frozen=True):
    peft_type: Literal["LORA"] = "LORA"
    r: Count = 8
    lora_alpha: Alpha = 8
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, Alpha] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    bias: Literal["none"] = "none"
    # The others, such as PiSSA, change the model's own weights as they load.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True


def read_settings(config: Mapping[str, Any]) -> Settings:
    try:
        settings = msgspec.convert(config, Settings)
    except msgspec.ValidationError as error:
        raise ModelError(f"{CONFIG} has a setting that is not supported: {error}") from None
    for name, value in config.items():
        if value and name not in _HARMLESS and name not in Settings.__struct_fields__:
            raise ModelError(f"{CONFIG} sets {name}, which is not supported")
    return settings


def load_tensors(folder: Path) -> Mapping[str, Any]:
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if path is None:
        raise ModelError(f"{folder / WEIGHTS[0]} is missing")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())  # not mapped, as the file may be rewritten meanwhile
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # the unpickler raises whatever it runs into
        raise ModelError(f"{path} is truncated or damaged ({str(error).partition(chr(10))[0][:200]})") from None


def read_changes(settings: Settings, tensors: Mapping[str, Any], model: ModelInfo) -> dict[str, LowRank]:
    named = {rename(str(name).removeprefix("base_model.model."), model.renames): x for name, x in tensors.items()}
    unread = {name: x for name, x in named.items() if not any(fnmatch(name, pattern) for pattern in model.unused)}
    changes = {}
    for target in model.targets:
        name, out = target.name, target.out_features
        if f"{name}.lora_A.weight" not in unread and f"{name}.lora_B.weight" not in unread:
            continue
        if settings.use_dora and target.slice:
            raise ModelError(f"use_dora is not supported on {name}, which latent attention applies in parts")
        rank = _look_up(settings.rank_pattern, name, settings.r)
        scaling = _look_up(settings.alpha_pattern, name, settings.lora_alpha) / rank ** (
            0.5 if settings.use_rslora else 1
        )
        changes[name] = LowRank(
            _take(unread, f"{name}.lora_A.weight", (rank, target.in_features)),
            _take(unread, f"{name}.lora_B.weight", (out, rank)) * scaling,
            _take(unread, f"{name}.lora_magnitude_vector", (out,)) if settings.use_dora else None,
        )
    if unread:
        raise ModelError(
            f"the tensor {min(unread)} is not a LoRA weight of an attention, MLP or shared-expert projection"
        )
    return changes


def read_soft_prompt(config: Mapping[str, Any], tensors: Mapping[str, Any], hidden_size: int) -> Tensor:
    unread, count = dict(tensors), config.get("num_virtual_tokens")
    # For an encoder-decoder PEFT stores a second table, which it never uses.
    stored = 2 * count if isinstance(count, int) and config.get("num_transformer_submodules") == 2 else count
    rows = _take(unread, "prompt_embeddings", (stored, hidden_size))[:count]
    if unread:
        raise ModelError(f"the tensor {min(unread)} has no place in a soft prompt")
    if not len(rows) or not rows.isfinite().all():
        raise ModelError("prompt_embeddings is empty, or holds NaN or infinity")
    return rows


def _look_up(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of a module's name."""
    try:
        return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", name)), default)
    except re.error as error:
        raise ModelError(f"{CONFIG} has a rank_pattern or alpha_pattern that does not compile: {error}") from None


def _take(unread: dict[str, Any], name: str, shape: tuple[Any, ...]) -> Tensor:
    tensor = unread.pop(name, None)
    if not isinstance(tensor, Tensor):
        raise ModelError(f"the tensor {name} is missing")
    if tuple(tensor.shape) != shape:
        raise ModelError(f"{name} has the shape {list(tensor.shape)}, but the model and {CONFIG} imply {list(shape)}")
    return tensor.detach().to("cpu", torch.float32)
