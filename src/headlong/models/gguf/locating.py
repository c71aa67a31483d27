"""Finding a GGUF file, on disk or on the Hugging Face Hub."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from headlong.models.gguf.header import MAGIC, part_names
from headlong.types.errors import ModelError

HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[^/]*/)*[^/]+\.gguf)", re.ASCII | re.IGNORECASE)
_LISTED = 30


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def has_magic(path: str) -> bool:
    """Some programs keep their models under a digest, with no suffix."""
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def offer(place: str, listing: Iterable[str]) -> str:
    """The end of an error's message: the GGUF files that a folder or a repository has, if any."""
    if not (names := sorted({part_names(name)[0] for name in listing if has_suffix(name)})):
        return ""
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return f"; name one of its GGUF files, as in {place.rstrip('/')}/{names[0]}: {', '.join(names[:_LISTED])}{more}"


def download(repo: str, file: str, revision: str | None, listing: Collection[str]) -> Path:
    """Fetches all its parts, and returns the first."""
    from huggingface_hub import hf_hub_download

    first, *others = names = part_names(file)
    if missing := [name for name in names if name not in listing]:
        raise ModelError(f"{repo} has no {missing[0]}{offer(repo, listing)}")
    path = Path(hf_hub_download(repo, first, revision=revision))
    for name in others:
        hf_hub_download(repo, name, revision=path.parents[first.count("/")].name)  # by the first one's commit
    return path


def find_cached(repo: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        paths = [try_to_load_from_cache(repo, name, revision=revision) for name in part_names(file)]
    except HFValidationError:
        return None
    return Path(str(paths[0])) if all(isinstance(path, str) for path in paths) else None
