"""A folder's safetensors files, or else its pickles, as one set of named tensors."""

import json
import mmap
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headlong.loader.files import weight_files
from headlong.types.errors import ModelError

Index: TypeAlias = tuple[slice, ...]

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
}  # fmt: skip
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}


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
        self._spans: dict[str, range] = {}  # of each tensor's bytes in its file
        self._unpickled: dict[str, Tensor] = {}
        for path in weight_files(folder):
            for header, place in _read_pickle(path) if path.suffix == ".bin" else _read_headers(path):
                if (name := rename(header.name)) in self.headers:
                    raise header.error(f"repeats a tensor of {self.headers[name].path.name}")
                self.headers[name] = header
                if isinstance(place, range):
                    self._spans[name] = place
                else:
                    self._unpickled[name] = place

    def view(self, name: str) -> Tensor:
        """Each view gets its own mmap, whose pages are released with it, so only the packed copy stays resident."""
        header = self.headers[name]
        if (dtype := _DTYPES.get(header.kind)) is None:
            raise header.error(f"is stored as {header.kind}, which is not supported")
        if name in self._unpickled:
            return self._unpickled[name]
        if not (span := self._spans[name]):
            return torch.empty(header.shape, dtype=dtype)
        lead = span.start % mmap.ALLOCATIONGRANULARITY
        try:
            with header.path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), lead + len(span), access=mmap.ACCESS_COPY, offset=span.start - lead)
        except (FileNotFoundError, ValueError):
            raise ModelError(f"{header.path} was removed or truncated while it was being read") from None
        return torch.frombuffer(pages, dtype=dtype, offset=lead).view(header.shape)


def load_whole(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """A pickle may hold only tensors, so it runs no code. Unless `mapped`, the file may be rewritten later."""
    if not path.exists():
        raise ModelError(f"{path} is missing")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path) if mapped else safetensors.torch.load(path.read_bytes())
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and zipfile.is_zipfile(path)))
    except Exception as error:  # the unpickler raises whatever it runs into
        cause = re.split(r"\n|\. ", str(error))[0][:200]  # PyTorch goes on to advise loading it unsafely
        raise ModelError(f"{path} is damaged, or holds more than tensors ({cause})") from None


def _read_pickle(path: Path) -> list[tuple[TensorHeader, Tensor]]:
    tensors = load_whole(path, mapped=True)
    for name, x in tensors.items():
        if not (isinstance(name, str) and isinstance(x, Tensor) and x.layout == torch.strided and not x.is_meta):
            raise ModelError(f"{path}: {name} is not a dense tensor with values")
    return [
        (TensorHeader(path, name, tuple(x.shape), _KINDS.get(x.dtype, str(x.dtype))), x.detach().contiguous())
        for name, x in tensors.items()
    ]


def _read_headers(path: Path) -> list[tuple[TensorHeader, range]]:
    """safetensors checks the file, but has only mmaps of the whole, and parses all headers again for each one.

    A quantized MoE has 70,000 tensors in a file, so reading them in that way would take hours.
    """
    if not path.is_file():
        raise ModelError(f"{path} is missing; Headlong reads weights from safetensors files")
    try:
        with safe_open(path, framework="pt") as checked, path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            tensors, start = {name: entries[name] for name in checked.keys()}, file.tell()  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error})") from None
    return [
        (TensorHeader(path, name, tuple(own["shape"]), own["dtype"]), range(*(start + x for x in own["data_offsets"])))
        for name, own in tensors.items()
    ]
