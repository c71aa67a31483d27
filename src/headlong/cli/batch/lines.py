"""Reads a file of prompts line by line, however it was saved. It may be a pipe, and of any length."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TextIO, TypeAlias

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
    path: Path
    format: Format
    lines: Iterator[Line]  # those that are not blank
    count: int | None  # unknown for a pipe


@contextlib.contextmanager
def open_prompts(path: Path, format: Format | None) -> Iterator[PromptFile]:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4))  # UTF-8, -16 or -32, by byte-order mark or zero bytes
        with io.TextIOWrapper(raw, encoding, errors="headlong.mark") as file:
            count = None
            if file.seekable():
                count = sum(1 for _ in _lines(file))
                file.seek(0)
            lines = _lines(file)
            if (first := next(lines, None)) is None:
                raise OptionError(f"{path} holds no prompts")
            yield PromptFile(path, format or _detect_format(path, first), itertools.chain([first], lines), count)


def _lines(file: TextIO) -> Iterator[Line]:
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
