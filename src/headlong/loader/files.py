"""Finding a model's folder, on disk or on the Hugging Face Hub, and reading its small files.

A GGUF file stands for a folder: `exists`, `read_text` and `read_json` find `model.gguf/config.json` and its like there.
"""

import fnmatch
import glob
import json
import os
import re
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from headlong.loader.gguf import files as gguf
from headlong.loader.gguf.locate import find_file, has_magic, has_suffix, suggest_files
from headlong.types.errors import ModelError
from headlong.types.options import USUAL_ACCESS, HubAccess

T = TypeVar("T")

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_MTP_WEIGHTS = "model_mtp.safetensors"
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"
_SHARD_SUFFIXES = {_WEIGHTS_INDEX: ".safetensors", _PICKLE_INDEX: ".bin"}
DRAFTER_WEIGHTS = (_WEIGHTS, "medusa_lm_head.safetensors", "medusa_lm_head.pt", _PICKLE)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NEW_EMBEDDINGS = ("new_embeddings.safetensors", "new_embeddings.bin")  # the rows of added tokens, as vLLM had them
NAMED_TEMPLATES = "additional_chat_templates"
TIKTOKEN = "tiktoken.model"
BPE_FILES = ("vocab.json", "merges.txt")  # from before tokenizer.json
WORDPIECE_FILE = "vocab.txt"  # likewise
ADDED_TOKENS = "added_tokens.json"
MODULES = "modules.json"  # sentence-transformers' list of a model's parts
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_OPTIONAL_FILES = (
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    TIKTOKEN,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
    f"{NAMED_TEMPLATES}/*.jinja",
)
_USUAL_FILES = ("tokenizer.json",)  # not tokenizer_config.json, which BART lacks
# What a folder with no config.json may be instead.
_MISTAKEN = {
    ADAPTER_CONFIG: "it is an adapter, which goes in lora_modules, with the model that it was trained on",
    "unfinished": "it is a drafter whose training has not finished; repeat its `headlong train-drafter` command",
}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate_model(
    model: str | os.PathLike[str],
    revision: str | None,
    *,
    weights: bool,
    drafter: bool = False,
    pickles: bool = True,
    code: bool = False,
    hub: HubAccess = USUAL_ACCESS,
) -> Path:
    """Returns the folder of a local model, or of a Hub model once the files that Headlong reads are downloaded.

    A `drafter` may have its weights in other files. With `code`, the model's Python files are downloaded too.
    Without `pickles`, weights in that form are refused before they are downloaded or read.
    """
    name = os.fspath(model)
    if not name:
        raise ModelError("the model's name is empty; give a folder, a GGUF file or a Hugging Face id")
    path, others = os.path.expanduser(name), DRAFTER_WEIGHTS if drafter else ()
    if os.path.exists(path):
        local = _check_local(name, path, revision, weights, others)
        if not pickles and not is_gguf(local):
            _refuse_pickles(name, _local_weights(local, others))
        return local
    if isinstance(model, str) and (file := find_file(name, revision, hub)):
        return file
    if has_suffix(name):
        raise ModelError(f"the file {name} does not exist; one on the Hugging Face Hub is named owner/repo/file.gguf")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name):
        raise ModelError(f"the folder {name} does not exist")

    from headlong.loader.hub import fetch  # slow to import

    def choose(listing: Collection[str], folder: Path) -> list[str]:
        names = _choose_files(name, weights, others, code, listing, folder)
        _refuse_pickles(name, () if pickles else names)
        return names

    return fetch(name, revision, choose, hub, usual=() if drafter else _USUAL_FILES)


def locate_tokenizer(name: str, revision: str | None, hub: HubAccess) -> Path:
    """Returns a folder or a GGUF file that holds a tokenizer. It needs no model beside it."""

    def choose(listing: Collection[str], _: Path) -> list[str]:
        if "tokenizer.json" not in listing and TIKTOKEN not in listing and not uses_bpe_files(listing):
            raise ModelError(f"{name} has no tokenizer.json")
        return [*_optional_files(listing), *fnmatch.filter(listing, _CONFIG)]

    if os.path.isdir(path := Path(name).expanduser()):
        choose(os.listdir(path), path)
        return path
    if path.exists() or has_suffix(name) or not _HUB_ID.fullmatch(name):
        return locate_model(name, revision, weights=False, hub=hub)
    from headlong.loader.hub import fetch

    return fetch(name, revision, choose, hub, usual=_USUAL_FILES)


def is_hub_repo(name: str) -> bool:
    """Whether a name has the form OWNER/REPO, and cannot be a path that was mistyped."""
    return "/" in name and bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name.partition("/")[0])


def download_adapter(repo: str, revision: str | None, hub: HubAccess = USUAL_ACCESS) -> Path:
    """Returns the folder of a PEFT adapter on the Hub, with its tokenizer and chat template if it has them."""
    from headlong.loader.hub import fetch

    def choose(listing: Collection[str], _: Path) -> list[str]:
        weights = next((name for name in ADAPTER_WEIGHTS if name in listing), ADAPTER_WEIGHTS[0])
        if absent := [name for name in (ADAPTER_CONFIG, weights) if name not in listing]:
            raise ModelError(f"{repo} has no {absent[0]}")
        embeddings = [name for name in NEW_EMBEDDINGS if name in listing][:1]
        return [ADAPTER_CONFIG, weights, *embeddings, *_optional_files(listing)]

    return fetch(repo, revision, choose, hub)


def is_gguf(model: Path) -> bool:
    """`model` is a path that `locate_model` returned."""
    return os.path.isfile(model)


def source_of(path: Path) -> Path:
    """For messages: the file on disk that this one is read from."""
    return path.parent if is_gguf(path.parent) else path


def exists(path: Path) -> bool:
    return gguf.holds(path.parent, path.name) if is_gguf(path.parent) else path.exists()


def read_text(path: Path) -> str:
    if is_gguf(path.parent) and exists(path):
        return gguf.make_text(path.parent, path.name)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError(f"{path} is missing") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ModelError:
        raise
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if exists(path) else {}


def parse_settings(raw: Mapping[str, Any], kind: type[T], place: object) -> T:
    """Converts a JSON object to a struct, through its `normalize` if it has one. `place` is for the message."""
    try:
        return msgspec.convert(getattr(kind, "normalize", dict)(raw), kind)
    except (ValueError, TypeError) as error:
        raise ModelError(f"{place} has a setting that is not supported: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    name = _choose_weights(glob.glob("*", root_dir=folder)) or _WEIGHTS
    return [folder / each for each in (_read_shards(folder / name, "") if name in _SHARD_SUFFIXES else [name])]


def uses_bpe_files(listing: Container[str]) -> bool:
    return "tokenizer.json" not in listing and all(name in listing for name in BPE_FILES)


def _choose_weights(listing: Container[str], others: tuple[str, ...] = ()) -> str | None:
    """The file that holds the weights or lists their shards. A pickle is the last resort."""
    # An index beside a single file is stale, unless it came with the MTP layer that llm-compressor saves apart.
    safe = (_WEIGHTS_INDEX, _WEIGHTS) if _MTP_WEIGHTS in listing else (_WEIGHTS, _WEIGHTS_INDEX)
    return next((name for name in (*safe, *others, _PICKLE, _PICKLE_INDEX) if name in listing), None)


def _check_local(name: str, path: str, revision: str | None, weights: bool, others: tuple[str, ...]) -> Path:
    kind = "folder" if os.path.isdir(path) else "file"
    if revision is not None:
        raise ModelError(f"revision applies only to models on the Hugging Face Hub, and {name} is a local {kind}")
    if kind == "folder":
        advice = suggest_files(name, listing := set(glob.glob("*", root_dir=path)))
        if not os.path.isfile(os.path.join(path, _CONFIG)):
            raise ModelError(f"{name} has no {_CONFIG}{advice or _explain_mistake(listing)}")
        if advice and weights and not _choose_weights(listing, others):
            raise ModelError(f"{name} has no {_WEIGHTS} or {_WEIGHTS_INDEX}{advice}")
    elif not os.path.isfile(path) or not (has_suffix(name) or has_magic(path)):
        raise ModelError(f"{name} is a file, but not in GGUF; give the folder that holds {_CONFIG}")
    return Path(path)


def _local_weights(folder: Path, others: tuple[str, ...]) -> list[str]:
    """The files that the weights would be read from, with those of sentence-transformers' modules."""
    listing = {name for pattern in ("*", "*/*") for name in glob.glob(pattern, root_dir=folder)}
    found = _choose_weights(listing, others) or _WEIGHTS
    names = _read_shards(folder / found, "") if found in _SHARD_SUFFIXES else [found]
    return names + (_module_files(listing, weights=True) if MODULES in listing else [])


def _refuse_pickles(model: str, names: Iterable[str]) -> None:
    if found := next((name for name in names if name.endswith((".bin", ".pt", _PICKLE_INDEX))), None):
        raise ModelError(f"{model} has pickled weights ({found}), which load_format=safetensors refuses")


def _choose_files(
    repo: str, weights: bool, others: tuple[str, ...], code: bool, listing: Collection[str], folder: Path
) -> list[str]:
    if _CONFIG not in listing:
        raise ModelError(f"{repo} has no {_CONFIG}{suggest_files(repo, listing) or _explain_mistake(listing)}")
    names = [_CONFIG, *_optional_files(listing), *fnmatch.filter(listing if code else (), "*.py")]
    if MODULES in listing:
        names += _module_files(listing, weights)
    if not weights:
        return names
    if (found := _choose_weights(listing, others)) is None:
        advice = suggest_files(repo, listing) or f", nor a {_PICKLE}"
        raise ModelError(f"{repo} has no {_WEIGHTS} or {_WEIGHTS_INDEX}{advice}")
    is_listed = found in _SHARD_SUFFIXES and (folder / found).exists()
    shards = _read_shards(folder / found, _SHARD_SUFFIXES[found]) if is_listed else []
    if absent := [name for name in shards if name not in listing]:
        raise ModelError(f"{repo} lacks {absent[0]}, which its {found} names")
    return [*names, found, *shards]


def _optional_files(listing: Collection[str]) -> list[str]:
    names = [name for pattern in _OPTIONAL_FILES for name in fnmatch.filter(listing, pattern)]
    if uses_bpe_files(listing):
        names += [*BPE_FILES, *fnmatch.filter(listing, ADDED_TOKENS)]
    elif WORDPIECE_FILE in listing and "tokenizer.json" not in listing:
        names += [WORDPIECE_FILE, *fnmatch.filter(listing, ADDED_TOKENS)]
    return [name for name in names if name != TIKTOKEN or "tokenizer.json" not in names]


def _module_files(listing: Collection[str], weights: bool) -> list[str]:
    """sentence-transformers' settings, and its modules' folders, which have names such as 2_Dense."""
    names = [
        name for name in (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json") if name in listing
    ]
    for path in fnmatch.filter(listing, f"[0-9]*_*/{_CONFIG}"):
        files = (path.removesuffix(_CONFIG) + name for name in (_WEIGHTS, _PICKLE) if weights)
        names += [path, *[name for name in files if name in listing][:1]]
    return names


def _read_shards(index: Path, suffix: str) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(type(name) is str and name.endswith(suffix) for name in shards.values()):
        raise ModelError(f"{index} has no weight_map from tensors to their files")
    return sorted(set(shards.values()))


def _explain_mistake(listing: Container[str]) -> str:
    return next((f": {what}" for name, what in _MISTAKEN.items() if name in listing), "")
