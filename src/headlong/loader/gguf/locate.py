"""Which GGUF file a model's name means: `OWNER/REPO/FILE.gguf`, or `OWNER/REPO:Q4_K_M` as in llama.cpp and Ollama."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from headlong.loader.gguf.header import MAGIC, part_names
from headlong.types.errors import ModelError
from headlong.types.options import HubAccess

_HOST, _REPO = r"(?:hf|huggingface)\.co/", r"(\w[\w.-]*/\w[\w.-]*)"
_HUB_FILE = re.compile(rf"(?:{_HOST})?{_REPO}/((?:\w[^/]*/)*[^/]+\.gguf)", re.ASCII | re.IGNORECASE)
_HUB_TAG = re.compile(rf"(?:{_HOST})?{_REPO}:([\w.-]+)|{_HOST}{_REPO}", re.ASCII | re.IGNORECASE)
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
# Vision projectors, importance matrices and drafters lie beside the models, with the same tags in their names.
_COMPANION = re.compile(r"(mmproj|imatrix)[^/]*$|(^|/)(mtp|dflash|dspark|eagle3)[-/]", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|B?F16|FP16|F32|MXFP4|NVFP4)\w*", re.IGNORECASE)
_DEFAULT, _DEFAULT_TAGS = "latest", ("Q4_K_M", "Q8_0")
_LISTED = 40


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def has_magic(path: str) -> bool:
    """Some programs keep their models under a digest, with no suffix."""
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def find_file(name: str, revision: str | None, hub: HubAccess) -> Path | None:
    """The first part of the model, downloaded if need be. None if `name` has neither a tag nor a file on the Hub."""
    folder, _, tag = name.rpartition(":")
    if tag and os.path.isdir(path := os.path.expanduser(folder)):
        if revision is not None:
            raise ModelError(f"revision applies only to models on the Hugging Face Hub, and {folder} is a local folder")
        return _find_in_folder(folder, Path(path), tag)
    if not (match := _HUB_TAG.fullmatch(name) or _HUB_FILE.fullmatch(name)):
        return None

    from headlong.loader.hub import fetch  # slow to import

    if match.re is _HUB_TAG:
        repo, tag = match[1] or match[3], match[2] or _DEFAULT
        snapshot = fetch(
            repo, revision, lambda listing, _: _list_parts(repo, _choose(repo, tag, listing), listing), hub
        )
        return _find_in_folder(repo, snapshot, tag)  # the best of all files is also the best of those that are here
    repo, file = match.groups()
    try:
        return fetch(repo, revision, lambda listing, _: _list_parts(repo, file, listing), hub) / part_names(file)[0]
    except ModelError as error:
        raise ModelError(f"{name} is not a local file; {error}") from error


def suggest_files(place: str, listing: Iterable[str]) -> str:
    """The end of an error's message: the GGUF models that a folder or a repository has, if any, and how to name one."""
    if not (models := _list_models(listing)):
        return ""
    labels = {name: _label(name, models) for name in models[:_LISTED]}
    example = next((label for label in labels.values() if label in _DEFAULT_TAGS), labels[models[0]])
    more = f" and {len(models) - _LISTED} more" if len(models) > _LISTED else ""
    separator = "/" if example in models else ":"
    return (
        f"; name one of its GGUF files, as in {place.rstrip('/')}{separator}{example}: "
        f"{', '.join(labels.values())}{more}"
    )


def _find_in_folder(place: str, folder: Path, tag: str) -> Path:
    return folder / _choose(place, tag, [path.relative_to(folder).as_posix() for path in folder.rglob("*")])


def _list_parts(repo: str, file: str, listing: Collection[str]) -> list[str]:
    names = part_names(file)
    if missing := [name for name in names if name not in listing]:
        raise ModelError(f"{repo} has no {missing[0]}{suggest_files(repo, listing)}")
    return names


def _list_models(listing: Iterable[str]) -> list[str]:
    """The first part of each. A model whose own name looks like a companion's must be named by its file."""
    files = {part_names(name)[0] for name in listing if has_suffix(name)}
    return sorted(name for name in files if not _COMPANION.search(name))


def _choose(place: str, tag: str, listing: Collection[str]) -> str:
    if not (models := _list_models(listing)):
        raise ModelError(f"{place} has no GGUF model, so it takes no tag such as :{tag}")
    if tag.lower() == _DEFAULT:
        found = next(filter(None, (_match(each, models) for each in _DEFAULT_TAGS)), models)
    else:
        found = _match(_ENDING.sub("", tag), models)
    if not found:
        raise ModelError(f"{place} has no GGUF model with the tag {tag}{suggest_files(place, listing)}")
    if len(found) > 1:
        raise ModelError(
            f"{place}:{tag} could be any of {', '.join(found[:_LISTED])}; name one, as in {place}/{found[0]}"
        )
    return found[0]


def _match(tag: str, models: list[str]) -> list[str]:
    """The models that fit a tag best. It must be a whole word, so F16 is not BF16 and Q4_K is not Q4_K_M."""
    word = re.compile(rf"(?:^|(?<=[-./_]))(UD-)?{re.escape(tag)}(?=$|[-./])", re.IGNORECASE)
    ranks: dict[str, tuple[int, int]] = {}
    for name in models:
        stem = _ENDING.sub("", name)
        if matches := list(word.finditer(stem)):
            # Unsloth's UD-Q4_K_M stands in for Q4_K_M only if there is no plain one.
            ranks[name] = matches[-1].end() < len(stem), bool(matches[-1][1])
    best = _keep_least(ranks)
    if len({_ENDING.sub("", name).rpartition("/")[2] for name in best}) > 1:
        return best
    # One model may be there twice: whole and split, or also in a folder.
    return _keep_least({name: (name.count("/"), len(part_names(name))) for name in best})


def _keep_least(ranks: dict[str, tuple[int, int]]) -> list[str]:
    least = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == least]


def _label(name: str, models: list[str]) -> str:
    """A model's tag, or its file if no tag names it alone."""
    tags = _QUANTIZATION.findall(name)
    return str(tags[-1]) if tags and _match(tags[-1], models) == [name] else name
