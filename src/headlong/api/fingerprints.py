"""Content digests of a model or an adapter, so that a long run resumes only with the same one, at any path.

Batch results and unfinished training runs store them, and cannot be resumed if the digests here change.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from headlong.inputs.text.tokenizer import TOKENIZER_FILES
from headlong.loader.files import BPE_FILES, MODULES, WORDPIECE_FILE, is_gguf, read_json, uses_bpe_files, weight_files
from headlong.loader.gguf.header import read_parts
from headlong.threads import ElasticPool

_PROVENANCE = ("transformers_version", "_name_or_path", "_from_model_config", "name_or_path", "peft_version")
_HUB_BLOB = re.compile(r"(?:\.\./)+blobs/([0-9a-f]{64})")


def identify_model(folder: Path, *, weights: bool = True) -> dict[str, str]:
    """A digest for each part of the model, keyed by the name that error messages use for the part."""
    if is_gguf(folder):
        return {"GGUF file": _digest_files(part.path for part in read_parts(folder))}
    parts = {"config": digest(_read_settings(folder / "config.json")), **identify_text(folder)}
    if uses_bpe_files(os.listdir(folder)):
        parts["vocabulary"] = _digest_files(folder / name for name in BPE_FILES)
    elif "tokenizer.json" not in os.listdir(folder) and (folder / WORDPIECE_FILE).exists():
        parts["vocabulary"] = _digest_files([folder / WORDPIECE_FILE])
    if (folder / MODULES).exists():
        patterns = MODULES, "*sentence*.json", "[0-9]*_*/*"
        parts["pooling"] = _digest_files(
            path for each in patterns for path in sorted(folder.glob(each)) if path.is_file()
        )
    return parts | {"weights": _digest_files(weight_files(folder)) if weights else "dummy"}


def identify_adapter(folder: Path) -> str:
    weights = sorted([*folder.glob("adapter_model.*"), *folder.glob("new_embeddings.*")])
    return digest([_read_settings(folder / "adapter_config.json"), _digest_files(weights), identify_text(folder)])


def name_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=6).hexdigest()


def hash_files(paths: Iterable[Path]) -> list[str]:
    """Hashes every byte. Hashing releases the GIL, so the files are read in parallel."""
    pool = ElasticPool("hashes", 8, limit=8)
    tasks = [pool.submit(functools.partial(_sha256, path)) for path in paths]
    try:
        return [task.result() for task in tasks]
    finally:
        for task in tasks:
            task.cancel()


def identify_text(folder: Path) -> dict[str, str]:
    tokenizer, template = dict[str, Any](), dict[str, Any]()
    for path in (path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)):
        name = path.relative_to(folder).as_posix()
        if name == "tokenizer_config.json":
            tokenizer[name] = settings = _read_settings(path)
            if inline := settings.pop("chat_template", None):
                template[name] = inline
        else:
            (template if "chat_template" in name else tokenizer)[name] = _sha256(path)
    generation = _read_settings(folder / "generation_config.json")
    parts = {"tokenizer": tokenizer, "chat template": template, "generation config": generation}
    return {name: digest(content) for name, content in parts.items() if content}


def _read_settings(path: Path) -> dict[str, Any]:
    """The parsed settings, so that neither formatting nor the version that saved the file affects a digest."""
    return {key: value for key, value in read_json(path).items() if key not in _PROVENANCE} if path.exists() else {}


def _digest_files(paths: Iterable[Path]) -> str:
    return digest(hash_files(paths))


def _sha256(path: Path) -> str:
    """The Hub's cache links a large file to a blob that is named by its SHA-256, so that one need not be read.

    But the link is made last. A blob that has changed since was saved over, through the link.
    """
    if not path.exists():
        return ""  # the loader says what is missing
    blob = path.is_symlink() and _HUB_BLOB.fullmatch(path.readlink().as_posix())
    if blob and path.stat().st_ctime_ns <= path.lstat().st_mtime_ns:
        return blob[1]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
