"""Where tensors come from: safetensors files, or a seeded generator."""

import fnmatch
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headlong.models.files import read_json
from headlong.types.errors import ModelError

_FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Checkpoint:
    """Every file's header is checked at once, so that damage shows before the first weight is read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._headers: dict[str, tuple[Path, tuple[int, ...], str]] = {}  # name -> file, shape, type
        for path in _weight_files(folder):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(name)
                    self._headers[name] = (path, tuple(header.get_shape()), header.get_dtype())
        self._unread = set(self._headers)
        matrix_types = [kind for _, shape, kind in self._headers.values() if len(shape) == 2]
        self.dtype = _FLOAT_TYPES.get(max(set(matrix_types), key=matrix_types.count, default=""), torch.float32)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._headers:
            raise ModelError(f"{self._folder}: the tensor {name} is missing")
        path, found, kind = self._headers[name]
        if found != shape:
            raise ModelError(f"{path}: {name} has the shape {list(found)}, but config.json implies {list(shape)}")
        if kind not in _FLOAT_TYPES:
            raise ModelError(f"{path}: {name} is stored as {kind}, which is not supported")
        self._unread.discard(name)
        # A mapping for each tensor: its file pages leave the process with it, so only the packed copy stays.
        with _open(path) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def differs(self, name: str, other: str) -> bool:
        if name not in self._headers or other not in self._headers:
            return name in self._headers
        shape = self._headers[other][1]
        return not torch.equal(self.read(name, shape), self.read(other, shape))

    def check_all_read(self, unused: Iterable[str]) -> None:
        extra = self._unread.difference(*(fnmatch.filter(self._unread, pattern) for pattern in unused))
        if extra:
            raise ModelError(f"{self._folder}: config.json has no place for {len(extra)} tensors, such as {min(extra)}")


class DummyWeights:
    """Each tensor depends only on its name, shape and the kind of device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._generator.manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0  # a norm's gain
        tensor = torch.empty(shape, dtype=self.dtype, device=self._generator.device)
        return tensor.uniform_(mean - 0.03, mean + 0.03, generator=self._generator)

    def differs(self, name: str, other: str) -> bool:
        return False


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
