"""Adapters as PEFT saves them."""

import re
from collections.abc import Container, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import torch
from torch import Tensor

from headlong.layers.adapters import LowRank
from headlong.loader.checkpoint import rename
from headlong.loader.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NEW_EMBEDDINGS, parse_settings
from headlong.loader.tensor_files import load_whole
from headlong.types.adapters import NormTarget, Target
from headlong.types.errors import ModelError
from headlong.types.messages import ModelInfo
from headlong.types.options import Count

Alpha: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]  # so neither NaN nor infinite
TokenIds: TypeAlias = list[Annotated[int, msgspec.Meta(ge=0, lt=2**30)]]
# The names under which a module of `modules_to_save` may have its weight.
SAVED_WEIGHTS = ("weight", "modules_to_save.weight", "modules_to_save.default.weight")
_CHECKED_ROWS = 4096

_TOWER = re.compile(r"(model\.)?(visual|vision_tower|vision_model|embed_vision|multi_modal_projector|connector)\.")
# Settings that bear only on training, or whose effect shows in the tensors' names. Any other must be unset.
_HARMLESS = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"}
_HARMLESS_IN_LORA = (
    {"fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"}
    | {"bias", "modules_to_tie", "target_modules_to_tie"}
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


class PeftSettings(msgspec.Struct, frozen=True):
    peft_type: Literal["LORA"] = "LORA"
    r: Count = 8
    lora_alpha: Alpha = 8
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, Alpha] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    # The others, such as PiSSA, change the model's own weights as they load.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal", "mica", "nora"] = True
    target_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    peft_version: str | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: TokenIds | dict[str, TokenIds] | None = None
    ensure_weight_tying: bool | None = False


class AdapterTensors:
    """An adapter's tensors, under the model's names. If any is left unread, the adapter is refused."""

    def __init__(self, settings: PeftSettings, tensors: Mapping[str, Any], model: ModelInfo) -> None:
        stored = {str(name).removeprefix("base_model.model."): x for name, x in tensors.items()}
        self.settings, self._model = settings, model
        renames = model.fallback.renames if model.fallback else model.renames
        self._stored_names = {rename(name, renames): name for name in stored}
        # A vision tower's tensors are among the `unused` even if it is loaded.
        modules = {target.name for target in model.targets} | {norm.name for norm in model.norms}
        self._of_tower = {name for name in self._stored_names if _TOWER.match(name) and self._is_unused(name)}
        self.unread = {
            name: stored[own]
            for name, own in self._stored_names.items()
            if name.partition(".lora_")[0] in modules or name.rpartition(".")[0] in modules or not self._is_unused(name)
        }
        self._skipped = self._of_tower - self.unread.keys()

    def _is_unused(self, name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in self._model.unused)

    def drop_tower(self) -> str:
        """Gives up on the vision tower's tensors that are still unread, and names one of them, if there are any."""
        left = self._skipped | (self._of_tower & self.unread.keys())
        self.unread = {name: tensor for name, tensor in self.unread.items() if name not in left}
        return self._stored_names[min(left)] if left else ""

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Removes and returns a tensor. A 16-bit float keeps its dtype, and anything else becomes float32."""
        return _take(self.unread, name, shape)

    def peft_name(self, module: str, tensor: str) -> str:
        """The module's name before renaming, which PEFT's config uses. It is recovered from one of its tensors."""
        return self._stored_names.get(tensor, tensor).removesuffix(tensor.removeprefix(module))

    def low_rank(self, module: str, tensor: str, *, checked: bool = True) -> tuple[int, float]:
        """The rank and the scaling of a module that has this LoRA tensor."""
        settings, module = self.settings, self.peft_name(module, tensor)
        if self.targets_parameter(f"{module}.weight"):  # as PEFT adapts a router
            return self.rank_and_scaling(f"{module}.weight")
        if checked and (setting := _left_out_by(settings, module)):
            raise ModelError(f"there are tensors for {module}, which {setting} in {ADAPTER_CONFIG} leaves out")
        return self.rank_and_scaling(module)

    def targets_parameter(self, name: str) -> bool:
        return is_among(self.settings.target_parameters or [], name)

    def rank_and_scaling(self, name: str) -> tuple[int, float]:
        """For a module or a parameter, by PEFT's name for it."""
        settings = self.settings
        rank = _look_up(settings.rank_pattern, name, settings.r)
        alpha = _look_up(settings.alpha_pattern, name, settings.lora_alpha)
        return rank, alpha / rank ** (0.5 if settings.use_rslora else 1)

    def check_all_read(self) -> None:
        if self.unread:
            raise ModelError(
                f"the tensor {min(self.unread)} is not a LoRA weight of attention, an MLP, an expert or a router, "
                "nor part of the token embeddings, the head or a norm; merge the adapter into the model with PEFT's "
                "merge_and_unload, and serve the result"
            )
        model = self._model
        known = [*(norm.name for norm in model.norms), *(model.tables.modules.values() if model.tables else ())]
        for module in (module for module in known if is_among(self.settings.modules_to_save or [], module)):
            if not any(f"{module}.{suffix}" in self._stored_names for suffix in SAVED_WEIGHTS):
                raise ModelError(f"the tensor {module}.weight is missing, though modules_to_save names it")


def read_settings(config: Mapping[str, Any]) -> PeftSettings:
    if config.get("peft_type") == "TRAINABLE_TOKENS":
        config = _as_lora(config)
    settings = parse_settings(config, PeftSettings, ADAPTER_CONFIG)
    _refuse_unknown(config, _HARMLESS_IN_LORA.union(PeftSettings.__struct_fields__))
    return settings


def load_tensors(folder: Path) -> Mapping[str, Any]:
    weights, added = (
        next((folder / name for name in names if (folder / name).exists()), None)
        for names in (ADAPTER_WEIGHTS, NEW_EMBEDDINGS)
    )
    return load_whole(weights or folder / ADAPTER_WEIGHTS[0]) | (load_whole(added) if added else {})


def read_changes(state: AdapterTensors, targets: Sequence[Target]) -> dict[str, LowRank]:
    changes, uses_dora = {}, state.settings.use_dora
    for target in targets:
        name, out = target.name, target.out_features
        a, b = f"{name}.lora_A.weight", f"{name}.lora_B.weight"
        if a not in state.unread and b not in state.unread:
            continue
        if uses_dora and target.slice:
            raise ModelError(f"use_dora is not supported on {name}, which latent attention applies in parts")
        rank, scaling = state.low_rank(name, a if a in state.unread else b)
        changes[name] = LowRank(
            state.take(a, (rank, target.in_features)).float(),
            state.take(b, (out, rank)).float() * scaling,
            state.take(f"{name}.lora_magnitude_vector", (out,)).float() if uses_dora else None,
        )
    return changes


def read_norms(state: AdapterTensors, targets: Sequence[NormTarget]) -> dict[str, bytes]:
    norms = {}
    for target in targets:
        if f"{target.name}.weight" in state.unread:
            leaves = ("weight", "bias") if target.has_bias else ("weight",)
            parts = [state.take(f"{target.name}.{leaf}", (target.size,)).float() for leaf in leaves]
            norms[target.name] = torch.cat(parts).numpy().tobytes()
    return norms


def read_soft_prompt(config: Mapping[str, Any], tensors: Mapping[str, Any], hidden_size: int) -> Tensor:
    _refuse_unknown(config, _KNOWN_IN_SOFT_PROMPT)
    unread, count = dict(tensors), config.get("num_virtual_tokens")
    # For an encoder-decoder PEFT stores a second table, which it does not generate with.
    stored = 2 * count if isinstance(count, int) and config.get("num_transformer_submodules") == 2 else count
    rows = _take(unread, "prompt_embeddings", (stored, hidden_size))[:count].float()
    if unread:
        raise ModelError(f"the tensor {min(unread)} has no place in a soft prompt")
    if not len(rows):
        raise ModelError("prompt_embeddings is empty")
    return rows


def is_among(modules: str | list[str], module: str, setting: str = "") -> bool:
    """Matches as PEFT does: a string is a regex for the whole name, and a list holds suffixes."""
    if isinstance(modules, str):
        return bool(_match(modules, module, setting))
    return any(f".{module}".endswith(f".{end}") for end in modules)


def _as_lora(config: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrites a TRAINABLE_TOKENS config as a LoRA config that has only trainable tokens."""
    own = {name: value for name, value in config.items() if name not in ("peft_type", "init_weights")}
    indices, modules = own.pop("token_indices", None), own.pop("target_modules", None)
    by_module = dict.fromkeys(map(str, modules), indices) if isinstance(modules, list) and modules else None
    return own | {"trainable_token_indices": by_module or indices}


def _refuse_unknown(config: Mapping[str, Any], known: Container[str]) -> None:
    for name, value in config.items():
        if value and name not in _HARMLESS and name not in known:
            raise ModelError(f"{ADAPTER_CONFIG} sets {name}, which is not supported")


def _left_out_by(settings: PeftSettings, module: str) -> str | None:
    """The name of the setting that makes PEFT skip this module, if any."""
    targets, layers = settings.target_modules, settings.layers_to_transform
    if settings.exclude_modules and is_among(settings.exclude_modules, module, "exclude_modules"):
        return "exclude_modules"
    if (
        (targets or settings.target_parameters)
        and targets != "all-linear"
        and not is_among(targets or [], module, "target_modules")
    ):
        return "target_modules"
    if not isinstance(targets, list) or module in targets or layers is None or layers == []:
        return None
    stacks = settings.layers_pattern or "[^.]*"
    stack = "|".join(stacks) if isinstance(stacks, list) else stacks
    match = _match(rf"(.*?\.)??({stack})\.(?P<layer>\d+)\..*", module, "layers_pattern")
    wanted = layers if isinstance(layers, list) else [layers]
    return None if match and int(match["layer"]) in wanted else "layers_to_transform"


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
        raise ModelError(f"{setting} in {ADAPTER_CONFIG} does not compile: {error}") from None


def _take(unread: dict[str, Any], name: str, shape: tuple[Any, ...]) -> Tensor:
    tensor = unread.pop(name, None)
    if not isinstance(tensor, Tensor):
        raise ModelError(f"the tensor {name} is missing")
    if tuple(tensor.shape) != shape:
        raise ModelError(
            f"{name} has the shape {list(tensor.shape)}, but the model and {ADAPTER_CONFIG} imply {list(shape)}"
        )
    is_short = tensor.dtype in (torch.bfloat16, torch.float16)
    tensor = tensor.detach().to("cpu", tensor.dtype if is_short else torch.float32)
    if not all(rows.isfinite().all() for rows in tensor.split(_CHECKED_ROWS)):
        raise ModelError(f"{name} holds NaN or infinity")
    return tensor
