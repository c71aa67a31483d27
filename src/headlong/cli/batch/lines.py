"""Reads a file of prompts line by line, however it was saved. It may be a pipe, and of any length."""

import codecs
import contextlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TextIO, TypeAlias

from headlong.types.errors import OptionError

Format: TypeAlias = Literal["text", "jsonl"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet")
_OPENS_OBJECT = re.compile(r'\s*\{\s*("|$)')

# Bytes that do not decode become a lone surrogate, which no valid text holds, so they cost only their own line.
_UNDECODABLE = "\udcff"
codecs.register_error("headlong.mark", lambda error: (_UNDECODABLE, error.end))


class Line(NamedTuple):
    number: int
    text: str

    @property
    def is_text(self) -> bool:
        return _UNDECODABLE not in self.text and "\0" not in self.text


@dataclass(frozen=True)
class PromptFile:
    """Yields the lines that are not blank. Each iteration starts over, and ends the one before."""

    path: Path
    format: Format
    first: Line
    _file: TextIO

    def __iter__(self) -> Iterator[Line]:
        return _lines(self._file)


@contextlib.contextmanager
def open_prompts(path: Path, format: Format | None) -> Iterator[PromptFile]:
    with _open_seekable(path) as raw:
        encoding = json.detect_encoding(raw.read(4))  # UTF-8, -16 or -32, by byte-order mark or zero bytes
        with io.TextIOWrapper(raw, encoding, errors="headlong.mark") as file:
            if (first := next(_lines(file), None)) is None:
                raise OptionError(f"{path} holds no prompts")
            yield PromptFile(path, format or _detect_format(path, first), first, file)


@contextlib.contextmanager
def _open_seekable(path: Path) -> Iterator[BinaryIO]:
    """A pipe is copied, since all of the input is compared with earlier results before any of it runs."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _lines(file: TextIO) -> Iterator[Line]:
    file.seek(0)
    for number, text in enumerate(file, start=1):
        # Joining files leaves byte-order marks inside, and on Windows a Ctrl-Z at the end.
        text = text.removesuffix("\n").removesuffix("\x1a").removeprefix("\ufeff")
        if text.strip():
            yield Line(number, text)


def _detect_format(path: Path, first: Line) -> Format:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise OptionError(f"{path} is a table; save it as JSON Lines, or take whole lines with --input-format text")
    if "\0" in first.text:
        raise OptionError(f"{path} is not a text file")
    if suffix not in _JSON_SUFFIXES and not _OPENS_OBJECT.match(first.text):
        return "text"
    if first.text.lstrip().startswith("[") or first.text.strip() == "{":
        raise OptionError(f"{path} is not JSON Lines: put each object on one line, with no array around them")
    return "jsonl"
