"""Finding a model's folder, on disk or on the Hugging Face Hub, and reading its small files.

A GGUF file stands for a folder: `exists`, `read_text` and `read_json` find `model.gguf/config.json` and its like there.
"""

import fnmatch
import glob
import json
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from headlong.models.gguf import folder as gguf_folder
from headlong.models.gguf import locating as gguf
from headlong.types.errors import ModelError

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
DRAFTER_WEIGHTS = (_WEIGHTS, "medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")
NAMED_TEMPLATES = "additional_chat_templates"
_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    f"{NAMED_TEMPLATES}/*.jinja",
)
# What a folder with no config.json may be instead.
_MISTAKEN = {
    "adapter_config.json": "it is an adapter, which goes in lora_modules, with the model that it was trained on",
    "unfinished": "it is a drafter whose training has not finished; repeat its `headlong train-drafter` command",
}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_TIMEOUT_SECONDS = 10


def locate_model(model: str | os.PathLike[str], revision: str | None, *, weights: bool, drafter: bool = False) -> Path:
    """Returns the folder of a local model, or of a Hub model once the files that Headlong reads are downloaded.

    A `drafter` may have its weights in other files.
    """
    name = os.fspath(model)
    if not name:
        raise ModelError("the model's name is empty; give a folder, a GGUF file or a Hugging Face id")
    path, others = os.path.expanduser(name), DRAFTER_WEIGHTS if drafter else ()
    if os.path.exists(path):
        return _check_local(name, path, revision, weights, others)
    repo, file = name, None
    if isinstance(model, str) and (match := gguf.HUB_FILE.fullmatch(name)):
        repo, file = match.groups()
    elif gguf.has_suffix(name):
        raise ModelError(f"the file {name} does not exist; one on the Hugging Face Hub is named owner/repo/file.gguf")
    elif not isinstance(model, str) or not _HUB_ID.fullmatch(name):
        raise ModelError(f"the folder {name} does not exist")

    try:
        listing = _list(repo, revision)
        if file:
            return gguf.download(repo, file, revision, listing)
        return _download(repo, revision, listing, weights, others)
    except ModelError:
        raise
    except Exception as error:  # The Hub client lets through the errors of its HTTP library, which varies by version.
        if found := gguf.find_cached(repo, file, revision) if file else _find_cached(repo, revision, weights, others):
            return found
        cause = _explain_hub_error(error, repo, revision)
        raise ModelError(f"{name} is not a local file; {cause}" if file else cause) from error


def is_gguf(model: Path) -> bool:
    """Of what `locate_model` returned."""
    return os.path.isfile(model)


def source_of(path: Path) -> Path:
    """For messages: the file on disk that this one is read from."""
    return path.parent if is_gguf(path.parent) else path


def exists(path: Path) -> bool:
    return gguf_folder.holds(path.parent, path.name) if is_gguf(path.parent) else path.exists()


def read_text(path: Path) -> str:
    if is_gguf(path.parent) and exists(path):
        return gguf_folder.make_text(path.parent, path.name)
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


def _check_local(name: str, path: str, revision: str | None, weights: bool, others: tuple[str, ...]) -> Path:
    kind = "folder" if os.path.isdir(path) else "file"
    if revision is not None:
        raise ModelError(f"revision applies only to models on the Hugging Face Hub, and {name} is a local {kind}")
    if kind == "folder":
        advice = gguf.offer(name, listing := set(glob.glob("*", root_dir=path)))
        if not os.path.isfile(os.path.join(path, _CONFIG)):
            raise ModelError(f"{name} has no {_CONFIG}{advice or _explain_mistake(listing)}")
        if advice and weights and listing.isdisjoint((_WEIGHTS, _WEIGHTS_INDEX, *others)):
            raise ModelError(f"{name} has no {_WEIGHTS} or {_WEIGHTS_INDEX}{advice}")
    elif not os.path.isfile(path) or not (gguf.has_suffix(name) or gguf.has_magic(path)):
        raise ModelError(f"{name} is a file, but not in GGUF; give the folder that holds {_CONFIG}")
    return Path(path)


def _list(repo: str, revision: str | None) -> set[str]:
    from huggingface_hub import HfApi

    info = HfApi().model_info(repo, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
    return {file.rfilename for file in info.siblings or ()}


def _download(repo: str, revision: str | None, listing: set[str], weights: bool, others: tuple[str, ...]) -> Path:
    # File by file, because snapshot_download draws progress bars even when it has nothing to fetch.
    from huggingface_hub import hf_hub_download

    if _CONFIG not in listing:
        raise ModelError(f"{repo} has no {_CONFIG}{gguf.offer(repo, listing) or _explain_mistake(listing)}")
    if weights and listing.isdisjoint((_WEIGHTS, _WEIGHTS_INDEX, *others)):
        advice = gguf.offer(repo, listing) or "; other weight formats are not supported"
        raise ModelError(f"{repo} has no {_WEIGHTS} or {_WEIGHTS_INDEX}{advice}")

    # Asking by `revision` records its commit for offline use. Asking for the rest by that commit, which names the
    # folder, keeps the files consistent and costs no request for those already cached.
    folder = Path(hf_hub_download(repo, _CONFIG, revision=revision)).parent

    def fetch(name: str) -> None:
        if name not in listing:
            raise ModelError(f"{repo} lacks {name}, which its {_WEIGHTS_INDEX} names")
        hf_hub_download(repo, name, revision=folder.name)

    for pattern in _OPTIONAL_FILES:
        for name in fnmatch.filter(listing, pattern):
            fetch(name)
    if weights:
        if _WEIGHTS not in listing and _WEIGHTS_INDEX in listing:
            fetch(_WEIGHTS_INDEX)
        for name in _weight_files(folder, listing, others):
            fetch(name)
    return folder


def _find_cached(repo: str, revision: str | None, weights: bool, others: tuple[str, ...]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config = try_to_load_from_cache(repo, _CONFIG, revision=revision)
    except HFValidationError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if weights and not all((folder / name).exists() for name in _weight_files(folder, os.listdir(folder), others)):
        return None
    return folder


def _weight_files(folder: Path, listing: Container[str], others: tuple[str, ...]) -> list[str]:
    if _WEIGHTS in listing or _WEIGHTS_INDEX not in listing:
        return [next((name for name in others if name in listing), _WEIGHTS)]
    shards = read_json(folder / _WEIGHTS_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(str(name).endswith(".safetensors") for name in shards.values()):
        raise ModelError(f"{folder / _WEIGHTS_INDEX} has no weight_map from tensors to safetensors files")
    return sorted(set(shards.values()))


def _explain_mistake(listing: Container[str]) -> str:
    return next((f": {what}" for name, what in _MISTAKEN.items() if name in listing), "")


def _explain_hub_error(error: Exception, repo: str, revision: str | None) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated: ask for access on its Hugging Face page, then set HF_TOKEN or run `hf auth login`"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"{repo} is neither a folder nor a model on the Hugging Face Hub (a private model needs HF_TOKEN)"
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}"
        case errors.OfflineModeIsEnabled():
            cause = "HF_HUB_OFFLINE is set"
        case errors.HfHubHTTPError():
            cause = f"the Hugging Face Hub answered with status {error.response.status_code}"
        case OSError(strerror=str(problem)):
            cause = f"the download failed: {problem}"
        case _:
            cause = f"the Hugging Face Hub cannot be reached ({type(error).__name__})"
    return f"{repo} is not a folder or a fully cached model, and {cause}"
