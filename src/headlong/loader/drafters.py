"""Detects which kind of learned drafter a folder holds, if any, and reads its tensors."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from headlong.layers.weights import Weights
from headlong.loader.checkpoint import Checkpoint, GgufCheckpoint, StateDict, rename
from headlong.loader.files import DRAFTER_WEIGHTS, is_gguf, parse_settings, read_json, source_of
from headlong.loader.tensor_files import load_whole
from headlong.models.base import Config, Model, text_config
from headlong.models.deepseek_v3 import DeepseekV3Config
from headlong.models.glm4_moe import GlmConfig
from headlong.models.learned.assistant import Assistant
from headlong.models.learned.base import DraftHead
from headlong.models.learned.eagle import Eagle
from headlong.models.learned.eagle3 import Eagle3
from headlong.models.learned.medusa import Medusa
from headlong.models.learned.mtp import MTP, DeepseekMTP, MiMoMTP, QwenMTP
from headlong.models.learned.redrafter import ReDrafter
from headlong.models.mimo_v2_flash import MiMoConfig
from headlong.models.qwen3_5 import Qwen35Config
from headlong.types.errors import ModelError, OptionError

logger = logging.getLogger(__name__)

MTP_BY_DEFAULT = Qwen35Config, GlmConfig, MiMoConfig  # DeepSeek's layer, of 11 billion parameters, must be asked for


class DraftHeadSpec(NamedTuple):
    kind: type[DraftHead]
    config: Any
    aux_layers: tuple[int, ...]
    folder: Path | None  # None if it lies in the model's own checkpoint


def find_mtp(target: Model, weights: Weights, speculate: str) -> DraftHeadSpec | None:
    """The target's own MTP layer, if it is to be loaded. Every shard comes to the same answer."""
    config, kind = target.config, mtp_kind(type(target.config))
    if speculate == "draft":
        is_absent = isinstance(config, DeepseekV3Config) and not config.num_nextn_predict_layers
        if kind is None or (is_absent and not kind.is_stored(weights, config)):
            raise OptionError("speculate=draft needs a draft_model, or a model with an MTP layer")
    elif (
        kind is None
        or speculate != "auto"
        or not isinstance(config, MTP_BY_DEFAULT)
        or not (kind.is_stored(weights, config) and _can_load(kind, weights, target))
    ):
        return None
    return DraftHeadSpec(kind, config, kind.aux_layers(config, config), None)


def mtp_kind(config_type: type[Config]) -> type[MTP] | None:
    """The MTP layer that a family's checkpoints may hold."""
    return next((kind for kind in (DeepseekMTP, MiMoMTP, QwenMTP) if issubclass(config_type, kind.config_type)), None)


def find_draft_head(folder: Path, target: Config) -> DraftHeadSpec | None:
    """Returns None for an ordinary draft model."""
    with blaming_draft_model():
        raw = read_json(folder / "config.json")
        if (kind := detect_draft_head(raw, folder)) is None:
            return None
        if target.encoder:
            raise ModelError(f"{kind.__name__} cannot draft for an encoder-decoder")
        sizes = {
            "hidden_size": raw.get("target_hidden_size") or raw.get("backbone_hidden_size") or raw.get("hidden_size"),
            "vocab_size": text_config(raw).get("vocab_size"),
        }
        for name, size in sizes.items():
            if size not in (None, getattr(target, name)):
                raise ModelError(f"it was made for a {name} of {size!r}, and the model's is {getattr(target, name)}")
        config = parse_settings(raw, kind.config_type, source_of(folder / "config.json"))
        return DraftHeadSpec(kind, config, kind.aux_layers(config, target), folder)


@contextlib.contextmanager
def blaming_draft_model() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"draft_model: {error}") from None


def read_draft_head(folder: Path, kind: type[DraftHead]) -> Checkpoint:
    if is_gguf(folder):
        return GgufCheckpoint(folder)
    stored = load_whole(path := _weights_file(folder), mapped=True)
    if not all(isinstance(name, str) and isinstance(x, Tensor) for name, x in stored.items()):
        raise ModelError(f"{path} is damaged, or holds more than tensors")
    source = StateDict(stored, kind.renames, path)
    source.indices = {rename(name, kind.renames): x.long() for name, x in stored.items() if not x.is_floating_point()}
    source.settings = "its config.json with the model's hidden_size and vocab_size"
    return source


def detect_draft_head(raw: dict[str, Any], folder: Path) -> type[DraftHead] | None:
    """`raw` is the folder's config.json."""
    names = f"{raw.get('architectures')} {raw.get('model_type')}".lower()
    if "gemma4" in names and "assistant" in names:
        return Assistant
    if "medusa" in names or "medusa_num_heads" in raw:
        return Medusa
    if "recurrent_drafting" in names:
        return ReDrafter
    if "eagle3" in names or "draft_vocab_size" in raw:
        return Eagle3
    if "eagle" in names:
        return Eagle
    # The first EAGLE's config is a plain Llama's.
    has_one_layer = raw.get("num_hidden_layers") == 1 and _weights_file(folder).exists()
    return Eagle if has_one_layer and read_draft_head(folder, Eagle).has("fc.weight") else None


def _can_load(kind: type[MTP], weights: Weights, target: Model) -> bool:
    """A tool that prunes or converts a model may leave its MTP layer behind, or only part of it."""
    try:
        kind.load_layer(dataclasses.replace(weights, held=False), target)  # checks every tensor, and holds no matrix
    except ModelError as error:
        if target.is_last and not target.tp_group.index:
            logger.warning("The model runs without its MTP layer, which cannot be loaded: %s", error)
        return False
    return True


def _weights_file(folder: Path) -> Path:
    return next((folder / name for name in DRAFTER_WEIGHTS if (folder / name).exists()), folder / DRAFTER_WEIGHTS[0])
