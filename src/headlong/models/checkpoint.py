"""Where tensors come from: safetensors files, a GGUF file, or a seeded generator."""

import fnmatch
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headlong.kernels.data import Form
from headlong.layers.weights import Index
from headlong.models.base import BlockScales, Config, Model
from headlong.models.files import is_gguf, read_json
from headlong.models.gguf.header import read_header
from headlong.models.gguf.tensors import FLOAT_TYPES, view_tensors
from headlong.types.errors import ModelError

_FP8 = "F8_E4M3"
_COMPARED_ROWS = 4096


class _Header(NamedTuple):
    path: Path
    name: str  # in the file
    shape: tuple[int, ...]
    kind: str


class Checkpoint(ABC):
    """Every file's header is checked at once, so that damage shows before the first weight is read."""

    settings: ClassVar[str]  # where the shapes come from, for messages
    dtype: torch.dtype  # that holds most of its weights, if they must be floats

    def __init__(self, place: Path, headers: Mapping[str, _Header]) -> None:
        self._place, self._headers, self._unread = place, headers, set(headers)
        sizes: Counter[str] = Counter()
        for header in headers.values():
            sizes[header.kind] += math.prod(header.shape)
        self.kind = max(sizes, key=sizes.__getitem__, default="")  # how most weights are stored, such as BF16 or Q4_K

    @abstractmethod
    def dtype_of(self, name: str, shape: tuple[int, ...]) -> torch.dtype: ...

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor: ...

    def has(self, name: str) -> bool:
        return name in self._headers

    def differs(self, name: str, other: str) -> bool:
        if name not in self._headers or other not in self._headers:
            return name in self._headers
        shape = self._headers[other].shape
        slabs = [(slice(start, start + _COMPARED_ROWS),) for start in range(0, shape[0], _COMPARED_ROWS)]
        return not all(torch.equal(self.read(name, shape, rows), self.read(other, shape, rows)) for rows in slabs)

    def check_all_read(self, unused: Iterable[str]) -> None:
        extra = self._unread.difference(*(fnmatch.filter(self._unread, pattern) for pattern in unused))
        if extra:
            first = self._headers[min(extra)].name
            raise ModelError(f"{self._place}: {self.settings} has no place for {len(extra)} tensors, such as {first}")

    def _claim(self, name: str, shape: tuple[int, ...]) -> _Header:
        """Checks a tensor, and counts it as read."""
        if name not in self._headers:
            raise ModelError(f"{self._place}: the tensor {name} is missing")
        path, stored, found, _ = header = self._headers[name]
        if found != shape:
            raise ModelError(f"{path}: {stored} has the shape {list(found)}, but {self.settings} implies {list(shape)}")
        self._unread.discard(name)
        return header


class SafetensorsCheckpoint(Checkpoint):
    settings = "config.json"

    def __init__(
        self,
        folder: Path,
        renames: Mapping[str, str] = {},
        scales: BlockScales | None = None,
        widened: torch.dtype = torch.bfloat16,
    ) -> None:
        """FP8 weights need `scales`, and are read as `widened`."""
        headers: dict[str, _Header] = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    name, header = rename(stored, renames), file.get_slice(stored)
                    if name in headers:
                        raise ModelError(f"{path}: {stored} repeats a tensor of {headers[name].path.name}")
                    headers[name] = _Header(path, stored, tuple(header.get_shape()), header.get_dtype())
        super().__init__(folder, headers)
        self._scales, self._types = scales, FLOAT_TYPES | ({_FP8: widened} if scales else {})
        self.dtype = self._types.get(self.kind, torch.float32)

    def dtype_of(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        path, stored, _, kind = self._claim(name, shape)
        if kind == _FP8 and not self._scales:
            raise ModelError(f"{path}: {stored} is stored as {kind}, but config.json has no quantization_config")
        if kind not in self._types or (kind == _FP8 and len(shape) != 2):
            raise ModelError(f"{path}: {stored} is stored as {kind}, which is not supported")
        if kind == _FP8:
            self._unread.discard(f"{name}_scale_inv")
        return self._types[kind]

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        dtype, header = self.dtype_of(name, shape), self._headers[name]
        # A mapping for each read: its file pages leave the process with it, so only the packed copy stays.
        with _open(header.path) as file:
            tensor: Tensor = file.get_tensor(header.name)[index]
        return self._scale(tensor.float(), name, shape, index).to(dtype) if header.kind == _FP8 else tensor

    def _scale(self, part: Tensor, name: str, shape: tuple[int, ...], index: Index) -> Tensor:
        """The blocks at a weight's edges may be partial."""
        assert self._scales is not None
        blocks = [
            torch.arange(size) // block for size, block in zip(shape, self._scales.weight_block_size, strict=True)
        ]
        scales = self.read(f"{name}_scale_inv", tuple(int(block[-1]) + 1 for block in blocks)).float()
        rows, columns = (block[span] for block, span in zip(blocks, (*index, slice(None), slice(None)), strict=False))
        return part.mul_(scales[:, columns][rows])


class GgufCheckpoint(Checkpoint):
    """A `QuantizedSource`."""

    settings = "the header"

    def __init__(self, path: Path) -> None:
        self._views = view_tensors(read_header(path))
        headers = {
            name: _Header(view.stored.path, view.stored.name, view.shape, view.stored.kind.name)
            for name, view in self._views.items()
        }
        super().__init__(path, headers)
        self.dtype = FLOAT_TYPES.get(self.kind, torch.bfloat16)  # in which, unlike float16, no model overflows

    def dtype_of(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        self._claim(name, shape)
        return self._views[name].dtype

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        self._claim(name, shape)
        return self._views[name].read(index)

    def form_of(self, name: str, *, transposed: bool) -> Form | None:
        return self._views[name].form(transposed=transposed) if name in self._views else None

    def read_groups(self, name: str, outputs: range) -> Tensor:
        return self._views[name].read_groups(outputs)


class DummyWeights:
    """Each read depends only on what it names, and on the kind of device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._generator = torch.Generator(device)

    def dtype_of(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        return self.dtype

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        self._generator.manual_seed(zlib.crc32(f"{name}{index}".encode()))
        mean = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0  # a norm's gain
        size = torch.empty(shape, device="meta")[index].shape
        tensor = torch.empty(size, dtype=self.dtype, device=self._generator.device)
        return tensor.uniform_(mean - 0.03, mean + 0.03, generator=self._generator)

    def has(self, name: str) -> bool:
        return False

    def differs(self, name: str, other: str) -> bool:
        return False


def open_checkpoint(folder: Path, family: type[Model], config: Config, widened: torch.dtype) -> Checkpoint:
    if is_gguf(folder):
        return GgufCheckpoint(folder)
    return SafetensorsCheckpoint(folder, family.renames, config.quantization_config, widened)


def rename(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ModelError(f"{index} has no weight_map from tensors to files")
    return [folder / name for name in sorted(set(names.values()))]


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"{path} is missing; Headlong reads weights from safetensors files")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error})") from None
