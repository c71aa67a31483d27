"""A GGUF file's header: its settings, and where each tensor lies.

The gguf library's reader makes an array for every string, which takes seconds on a vocabulary, and trusts the counts
that it finds. This one checks each length against the file, and leaves arrays packed until they are asked for.
"""

import functools
import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from headlong.types.errors import ModelError

MAGIC = b"GGUF"
_T = TypeVar("_T")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class GgmlType(NamedTuple):
    """A GGML tensor type. A row is a whole number of its blocks."""

    name: str
    block_values: int
    block_bytes: int


KINDS = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    30: GgmlType("BF16", 1, 2),
    8: GgmlType("Q8_0", 32, 34),
    2: GgmlType("Q4_0", 32, 18),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22),
    7: GgmlType("Q5_1", 32, 24),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144),
    13: GgmlType("Q5_K", 256, 176),
    14: GgmlType("Q6_K", 256, 210),
    20: GgmlType("IQ4_NL", 32, 18),
    23: GgmlType("IQ4_XS", 256, 136),
    39: GgmlType("MXFP4", 32, 17),
}


class GgufTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]  # in PyTorch's order, which is the file's reversed
    kind: GgmlType
    start: int

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.kind.block_values * self.kind.block_bytes

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes

    def member(self, index: int) -> "GgufTensor":
        """One matrix or vector of a stack."""
        rows = math.prod(self.shape[1:-1])
        return self._replace(shape=self.shape[1:], start=self.start + index * rows * self.row_bytes)

    def read(self, rows: range) -> bytearray:
        """Copied and not mapped, so that no page of the file stays in the process."""
        data = bytearray(len(rows) * self.row_bytes)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start + rows.start * self.row_bytes)
                if file.readinto(data) < len(data):
                    raise ModelError(f"{self.path} is truncated: it ends within {self.name}")
        except OSError as error:
            raise ModelError(f"{self.path} cannot be read: {error.strerror}") from None
        return data


class _Array(NamedTuple):
    element: int
    length: int
    data: bytes

    def unpack(self) -> list[Any]:
        if self.element != _STRING:
            return list(struct.unpack(f"<{self.length}{_NUMBERS[self.element]}", self.data))
        texts, data, end = [], self.data, 0
        for _ in range(self.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    size: int  # in bytes
    values: dict[str, Any]
    tensors: dict[str, GgufTensor]

    def find(self, key: str, kind: type[_T]) -> _T | None:
        value = self.values.get(key)
        try:
            return None if value is None else msgspec.convert(value.unpack() if type(value) is _Array else value, kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.path}: {key} has a value that is not supported: {error}") from None

    def get(self, key: str, default: _T) -> _T:
        value = self.find(key, type(default))
        return default if value is None else value

    def need(self, key: str, kind: type[_T]) -> _T:
        if (value := self.find(key, kind)) is None:
            raise ModelError(f"{self.path}: the key {key} is missing")
        return value

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise ModelError(f"{self.path}: the tensor {name} is missing")
        return self.tensors[name]


def part_names(name: str) -> list[str]:
    """The file names of all parts of a split model, given the name of any one."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def read_parts(path: Path) -> list[GgufHeader]:
    """The header of each file that a model is split into. The first has the settings."""
    if (count := _read_part(path).get("split.count", 1)) <= 1:
        return [_read_part(path)]
    if len(names := part_names(path.name)) != count:
        raise ModelError(f"{path} is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    parts = [_read_part(path.with_name(name)) for name in names]
    for number, part in enumerate(parts):
        if (part.get("split.no", 0), part.get("split.count", 1)) != (number, count):
            raise ModelError(f"{part.path} is not part {number + 1} of {count}, as its name says")
    return parts


def read_header(path: Path) -> GgufHeader:
    """The first part's header, with the tensors of all parts."""
    parts = read_parts(path)
    first, tensors = parts[0], {name: stored for part in parts for name, stored in part.tensors.items()}
    count = sum(len(part.tensors) for part in parts)
    if not len(tensors) == count == first.get("split.tensors.count", count):
        raise ModelError(f"{path}: its parts repeat or lack tensors, so they are not of one model")
    return GgufHeader(first.path, first.size, first.values, tensors)


def _read_part(path: Path) -> GgufHeader:
    try:
        stat = path.stat()
        return _parse(path, stat.st_size, (stat.st_ino, stat.st_ctime_ns))
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


@functools.lru_cache(maxsize=64)
def _parse(path: Path, size: int, stamp: object) -> GgufHeader:
    """`stamp` is part of the cache key, so that a replaced file is parsed again."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ModelError(f"{path} is not a GGUF file: it does not begin with {MAGIC.decode()}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cursor = _Cursor(path, data)
            if (version := cursor.number("I")) not in (2, 3):
                which = f"version {version} of GGUF" if version & 0xFFFF else "big-endian GGUF"
                raise ModelError(f"{path}: {which} is not supported")
            num_tensors, num_values = cursor.count(), cursor.count()
            values = {cursor.text(): cursor.value() for _ in range(num_values)}
            tensors = [cursor.tensor() for _ in range(num_tensors)]
    header = GgufHeader(path, cursor.at, values, {})
    header.tensors.update((stored.name, stored) for stored in _place(tensors, header, size))
    if len(values) < num_values or len(header.tensors) < num_tensors:
        raise _damaged(path, "two of its keys or tensors have one name")
    return header


def _place(tensors: list[GgufTensor], header: GgufHeader, size: int) -> Iterator[GgufTensor]:
    """Makes the tensors' offsets absolute, and checks them. The file counts them from the header's aligned end."""
    if (alignment := header.get("general.alignment", 32)) < 1 or alignment.bit_count() != 1:
        raise _damaged(header.path, f"general.alignment is {alignment}")
    end = base = header.size + -header.size % alignment
    for stored in sorted(tensors, key=lambda stored: stored.start):
        stored = stored._replace(start=base + stored.start)
        if stored.start != end + -end % alignment:
            raise _damaged(header.path, f"{stored.name} does not start where the tensor before it ends")
        if (end := stored.end) > size:
            raise _damaged(header.path, f"it has {size:,} bytes, and {stored.name} ends at {end:,}")
        yield stored


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self.at = path, data, len(MAGIC)

    def take(self, size: int) -> bytes:
        self._check_room(size)
        self.at += size
        return self._data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self) -> int:
        """Reads a count of items that follow. Each takes at least a byte, so the file's size bounds it."""
        count: int = self.number("Q")
        self._check_room(count)
        return count

    def text(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.number("I")) != _ARRAY:
            return self.text() if kind == _STRING else self.number(self._code(kind))
        element, length = self.number("I"), self.count()
        size = self._measure_texts(length) if element == _STRING else length * struct.calcsize(self._code(element))
        return _Array(element, length, self.take(size))

    def tensor(self) -> GgufTensor:
        name, rank = self.text(), self.number("I")
        if not name.isprintable() or not 1 <= rank <= 4:
            raise _damaged(self._path, f"it lists a tensor {name[:64]!r} of {rank} dimensions")
        shape = tuple(self.number("Q") for _ in range(rank))[::-1]
        if (kind := KINDS.get(number := self.number("I"))) is None:
            known = ", ".join(kind.name for kind in KINDS.values())
            raise ModelError(f"{self._path}: {name} is stored as {_name_kind(number)}; Headlong reads {known}")
        if 0 in shape or shape[-1] % kind.block_values:
            raise _damaged(self._path, f"{name} has the shape {list(shape)}, which {kind.name} cannot hold")
        return GgufTensor(self._path, name, shape, kind, self.number("Q"))

    def _measure_texts(self, count: int) -> int:
        data, end, last = self._data, self.at, len(self._data) - _LENGTH.size
        for _ in range(count):
            if end > last:
                return len(data)  # more than is left
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        return end - self.at

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise _damaged(self._path, f"its header has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _check_room(self, size: int) -> None:
        if self.at + size > len(self._data):
            raise _damaged(self._path, "its header runs past its end")


def _name_kind(number: int) -> str:
    from gguf import GGMLQuantizationType  # imports numpy

    return next((kind.name for kind in GGMLQuantizationType if kind == number), f"the unknown type {number}")


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged ({cause})")
