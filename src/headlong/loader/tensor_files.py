"""A folder's safetensors files, as one set of named tensors."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headlong.loader.files import weight_files
from headlong.types.errors import ModelError

Index: TypeAlias = tuple[slice, ...]


class TensorHeader(NamedTuple):
    path: Path
    name: str  # in the file
    shape: tuple[int, ...]
    kind: str

    def error(self, fault: str) -> ModelError:
        return ModelError(f"{self.path}: {self.name} {fault}")


class TensorFiles:
    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self.folder, self.rename = folder, rename
        self.headers: dict[str, TensorHeader] = {}
        self._open: Callable[[Path], Any] = _open
        for path in weight_files(folder):
            with _open(path) as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    name, header = rename(stored), file.get_slice(stored)
                    if name in self.headers:
                        raise ModelError(f"{path}: {stored} repeats a tensor of {self.headers[name].path.name}")
                    self.headers[name] = TensorHeader(path, stored, tuple(header.get_shape()), header.get_dtype())

    def view(self, name: str) -> Tensor:
        """Each view gets its own mmap, whose pages are released with it, so only the packed copy stays resident."""
        header = self.headers[name]
        tensor: Tensor = self._open(header.path).get_tensor(header.name)
        return tensor

    @contextlib.contextmanager
    def sharing_mappings(self) -> Iterator[None]:
        """Reuses open files, for reading many small tensors: opening a file costs more than reading one."""
        self._open = functools.lru_cache(maxsize=2)(_open)
        try:
            yield
        finally:
            self._open = _open


def load_whole(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """An adapter's or a drafter's tensors, which may be pickled. Unless `mapped`, the file may be rewritten later."""
    if not path.exists():
        raise ModelError(f"{path} is missing")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path) if mapped else safetensors.torch.load(path.read_bytes())
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # the unpickler raises whatever it runs into
        cause = re.split(r"\n|\. ", str(error))[0][:200]  # PyTorch goes on to advise loading it unsafely
        raise ModelError(f"{path} is damaged, or holds more than tensors ({cause})") from None


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"{path} is missing; Headlong reads weights from safetensors files")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error})") from None
