"""Finding a GGUF file, on disk or on the Hugging Face Hub."""

import re
from collections.abc import Collection, Iterable

from headlong.loader.gguf.header import MAGIC, part_names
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


def choose_parts(repo: str, file: str, listing: Collection[str]) -> list[str]:
    names = part_names(file)
    if missing := [name for name in names if name not in listing]:
        raise ModelError(f"{repo} has no {missing[0]}{offer(repo, listing)}")
    return names
