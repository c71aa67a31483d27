"""Adapters as PEFT saves them."""

import re
from collections.abc import Container, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from headlong.layers.adapters import LowRank
from headlong.models.checkpoint import rename
from headlong.models.tensor_files import blaming_file
from headlong.types.errors import ModelError
from headlong.types.messages import ModelInfo
from headlong.types.options import Count

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
Alpha: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]  # so neither NaN nor infinite

# Settings that bear only on training, or whose effect shows in the tensors' names. Any other must be unset.
_HARMLESS = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"}
_HARMLESS_IN_LORA = (
    {"fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"}
    # These serve init_lora_weights, and stay behind when PEFT converts an adapter to a plain one.
    | {"eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"}
)
_KNOWN_IN_SOFT_PROMPT = {
    "peft_type",
    "num_virtual_tokens",
    "num_transformer_submodules",
    "token_dim",
    "num_attention_heads",
    "num_layers",
} | {"prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"}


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
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal", "mica", "nora"] = True
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None


def read_settings(config: Mapping[str, Any]) -> Settings:
    try:
        settings = msgspec.convert(config, Settings)
    except msgspec.ValidationError as error:
        raise ModelError(f"{CONFIG} has a setting that is not supported: {error}") from None
    _refuse_unknown(config, _HARMLESS_IN_LORA.union(Settings.__struct_fields__))
    return settings


def load_tensors(folder: Path) -> Mapping[str, Any]:
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), folder / WEIGHTS[0])
    with blaming_file(path):
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())  # not mapped, as the file may be rewritten meanwhile
        return dict(torch.load(path, map_location="cpu", weights_only=True))


def read_changes(settings: Settings, tensors: Mapping[str, Any], model: ModelInfo) -> dict[str, LowRank]:
    stored = {str(name).removeprefix("base_model.model."): x for name, x in tensors.items()}
    named = {rename(name, model.renames): x for name, x in stored.items()}
    unread = {name: x for name, x in named.items() if not any(fnmatch(name, pattern) for pattern in model.unused)}
    # The config's patterns speak of modules as PEFT knew them.
    modules = {rename(module, model.renames): module for module in (name.rpartition(".lora_")[0] for name in stored)}
    changes = {}
    for target in model.targets:
        name, out = target.name, target.out_features
        if f"{name}.lora_A.weight" not in unread and f"{name}.lora_B.weight" not in unread:
            continue
        if settings.use_dora and target.slice:
            raise ModelError(f"use_dora is not supported on {name}, which latent attention applies in parts")
        module = modules[name]
        if setting := _left_out_by(settings, module):
            raise ModelError(f"there are tensors for {module}, which {setting} in {CONFIG} leaves out")
        rank = _look_up(settings.rank_pattern, module, settings.r)
        alpha = _look_up(settings.alpha_pattern, module, settings.lora_alpha)
        scaling = alpha / rank ** (0.5 if settings.use_rslora else 1)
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
    _refuse_unknown(config, _KNOWN_IN_SOFT_PROMPT)
    unread, count = dict(tensors), config.get("num_virtual_tokens")
    # For an encoder-decoder PEFT stores a second table, which it does not generate with.
    stored = 2 * count if isinstance(count, int) and config.get("num_transformer_submodules") == 2 else count
    rows = _take(unread, "prompt_embeddings", (stored, hidden_size))[:count]
    if unread:
        raise ModelError(f"the tensor {min(unread)} has no place in a soft prompt")
    if not len(rows) or not rows.isfinite().all():
        raise ModelError("prompt_embeddings is empty, or holds NaN or infinity")
    return rows


def _refuse_unknown(config: Mapping[str, Any], known: Container[str]) -> None:
    for name, value in config.items():
        if value and name not in _HARMLESS and name not in known:
            raise ModelError(f"{CONFIG} sets {name}, which is not supported")


def _left_out_by(settings: Settings, module: str) -> str | None:
    """The setting for which PEFT would pass over a module's tensors."""
    targets, layers = settings.target_modules, settings.layers_to_transform
    if settings.exclude_modules and _is_among(settings.exclude_modules, module, "exclude_modules"):
        return "exclude_modules"
    if targets and targets != "all-linear" and not _is_among(targets, module, "target_modules"):
        return "target_modules"
    if not isinstance(targets, list) or module in targets or layers is None or layers == []:
        return None
    stacks = settings.layers_pattern or "[^.]*"
    stack = "|".join(stacks) if isinstance(stacks, list) else stacks
    match = _match(rf"(.*?\.)??({stack})\.(?P<layer>\d+)\..*", module, "layers_pattern")
    wanted = layers if isinstance(layers, list) else [layers]
    return None if match and int(match["layer"]) in wanted else "layers_to_transform"


def _is_among(modules: str | list[str], module: str, setting: str) -> bool:
    """A string is a pattern for the whole name, and a list has ends of names."""
    if isinstance(modules, str):
        return bool(_match(modules, module, setting))
    return any(f".{module}".endswith(f".{end}") for end in modules)


def _look_up(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of a module's name."""
    for key, value in (patterns or {}).items():
        if _match(rf"(.*\.)?({key})", module, "rank_pattern or alpha_pattern"):
            return value
    return default


def _match(pattern: str, module: str, setting: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise ModelError(f"{setting} in {CONFIG} does not compile: {error}") from None


def _take(unread: dict[str, Any], name: str, shape: tuple[Any, ...]) -> Tensor:
    tensor = unread.pop(name, None)
    if not isinstance(tensor, Tensor):
        raise ModelError(f"the tensor {name} is missing")
    if tuple(tensor.shape) != shape:
        raise ModelError(f"{name} has the shape {list(tensor.shape)}, but the model and {CONFIG} imply {list(shape)}")
    return tensor.detach().to("cpu", torch.float32)
