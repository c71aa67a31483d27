"""A JSON array of prompts, laid out in any way."""

import mmap
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from headlong.types.errors import OptionError


def read_items(path: Path, text: Iterable[str]) -> Iterator[bytes]:
    """Yields each item as one line of JSON. A string stands for a prompt, and a lone object for an array of one."""
    with tempfile.TemporaryFile() as copy:
        copy.writelines(piece.encode() for piece in text)
        copy.flush()
        content = mmap.mmap(copy.fileno(), 0, prot=mmap.PROT_READ)  # items are views of it, which keep it open
    try:
        is_array = re.match(rb"\s*\[", content)
        items = (
            msgspec.json.decode(content, type=list[msgspec.Raw])
            if is_array
            else [msgspec.json.decode(content, type=msgspec.Raw)]
        )
        for item in items:
            line = msgspec.json.format(bytes(item), indent=-1)
            yield b'{"prompt":%b}' % line if line.startswith(b'"') else line
    except (msgspec.DecodeError, RecursionError) as error:
        raise OptionError(
            f"{path} is neither one JSON array nor one object on each line: {_explain(error, content)}; "
            "to take each whole line as a prompt, give --input-format text"
        ) from None


def _explain(error: Exception, content: mmap.mmap) -> str:
    if not (found := re.fullmatch(r"(.*) \(byte (\d+)\)", str(error))):
        return str(error)
    offset = int(found[2])
    number = 1 + sum(1 for _ in re.compile(b"\n").finditer(content, 0, offset))
    return f"{found[1]} in line {number}, at {content[offset : offset + 20].decode(errors='ignore')!r}"
