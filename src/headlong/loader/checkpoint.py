"""Where tensors come from: safetensors files, a GGUF file, a state dict, or a seeded generator."""

import fnmatch
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headlong.kernels.weights import QuantFormat, QuantizedRows
from headlong.layers.weights import Parameters
from headlong.loader.cache_scales import STORED_SCALE, StoredScales, read_stored_scales
from headlong.loader.files import is_gguf
from headlong.loader.fused_experts import ExpertPart, are_turned, split_experts
from headlong.loader.gguf.header import read_header
from headlong.loader.gguf.tensors import view_tensors
from headlong.loader.gguf.views import FLOAT_TYPES, Joined, View, format_of_type
from headlong.loader.quantized.layouts import find_unused, find_weights
from headlong.loader.quantized.weight import QuantizedWeight
from headlong.loader.tensor_files import Index, TensorFiles, TensorHeader
from headlong.models.base import Config, Model
from headlong.types.errors import ModelError
from headlong.types.quantization import ModelOpt, Quantization

_COMPARED_ROWS = 4096
_FLOAT_KINDS = {dtype: kind for kind, dtype in FLOAT_TYPES.items()}


class Checkpoint:
    """A `Manifest` with values. Every header is checked at once, so that damage shows before any weight is read."""

    settings = "config.json"  # where the shapes come from, for messages
    format: QuantFormat | None = None  # of its `kind`, if that is quantized
    _view: Callable[[str], Tensor]  # of a tensor that is not `encoded`

    def __init__(
        self,
        place: Path,
        plain: Mapping[str, TensorHeader],
        encoded: Mapping[str, View | QuantizedWeight] = {},
        renames: Mapping[str, str] = {},
        interleaved: bool = False,
        turned: bool = False,
    ) -> None:
        """`encoded` tensors have readers of their own, which can dequantize them.

        Fused experts appear one by one, as `experts.0.gate_proj.weight` and so on, or as `renames` has those names.
        `interleaved` is the family's `interleaves_experts`.
        """
        self._place, self._encoded = place, encoded
        self._headers = headers = dict(plain)
        self._fused: dict[str, tuple[str, ExpertPart]] = {}  # the tensor that holds a matrix, and where
        for fused, whole in plain.items():
            for usual, header, part in split_experts(fused, whole, interleaved, turned):
                if (name := rename(usual, renames)) in headers or name in encoded:
                    raise whole.error(f"repeats {name}")
                headers.pop(fused, None)
                headers[name], self._fused[name] = header, (fused, part)
        self._dtypes = {name: FLOAT_TYPES[own.kind] for name, own in headers.items() if own.kind in FLOAT_TYPES}
        headers |= {name: each.header for name, each in encoded.items()}
        self._optional: set[str] = set()  # tensors that no parameter need take
        self.kind = _commonest(headers.values())  # how most weights are stored, such as BF16, Q4_K or awq-int4
        self.dtype = FLOAT_TYPES.get(self.kind, torch.float32)  # the float dtype for most of its weights
        self.indices: Mapping[str, Tensor] = {}
        self.cache_scales: StoredScales = {}

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        """The tensor or a part of it, as floats."""
        dtype = self.dtype_of(name, shape)
        if name in self._fused:
            fused, part = self._fused[name]
            return part.of(self._view(fused))[index]
        return self._encoded[name].read(index).to(dtype) if name in self._encoded else self._view(name)[index]

    def read_quantized(self, name: str, outputs: range) -> QuantizedRows:
        return self._encoded[name].read_quantized(outputs)

    def format_of(self, name: str, *, transposed: bool, outputs: range | None = None) -> QuantFormat | None:
        tensor = self._encoded.get(name)
        if outputs and isinstance(tensor, Joined):
            tensor = tensor.cut(outputs)
        return tensor.format if tensor and tensor.transposed == transposed else None

    def dtype_of(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        if (header := self._headers.get(name)) is None:
            raise ModelError(f"{self._place}: the tensor {name} is missing")
        if header.shape != shape:
            raise header.error(f"has the shape {list(header.shape)}, but {self.settings} implies {list(shape)}")
        if name not in self._dtypes:
            raise header.error(f"is stored as {header.kind}, which is not supported")
        return self._dtypes[name]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: header.shape for name, header in self._headers.items()}

    def has(self, name: str) -> bool:
        return name in self._headers

    def differs(self, name: str, other: str) -> bool:
        if name not in self._headers or other not in self._headers:
            return name in self._headers
        shape = self._headers[other].shape
        slabs = [(slice(start, start + _COMPARED_ROWS),) for start in range(0, shape[0], _COMPARED_ROWS)]
        return not all(torch.equal(self.read(name, shape, rows), self.read(other, shape, rows)) for rows in slabs)

    def check_all_used(self, parameters: Parameters, unused: Iterable[str]) -> None:
        """Refuses any tensor that no parameter takes, unless it matches a pattern in `unused`."""
        rest = set(self._headers).difference(parameters.shapes, parameters.ties, self._optional)
        if extra := rest.difference(*(fnmatch.filter(rest, pattern) for pattern in unused)):
            what = f"{len(extra)} tensors, such as" if len(extra) > 1 else "the tensor"
            raise ModelError(f"{self._place}: {self.settings} has no place for {what} {self._headers[min(extra)].name}")


class SafetensorsCheckpoint(Checkpoint):
    """The several tensors of a quantized weight go by the one name `LAYER.weight`."""

    def __init__(
        self,
        folder: Path,
        renames: Mapping[str, str] = {},
        scales: Quantization | None = None,
        widened: torch.dtype | None = None,
        spare: Sequence[str] = (),
        interleaved: bool = False,
        may_be_turned: bool = False,
    ) -> None:
        """Quantized weights need `scales`. They dequantize to `widened`, by default the others' 16-bit dtype.

        A weight that matches a pattern in `spare` may be quantized in any way, unless it is read.
        """
        files = TensorFiles(folder, lambda name: rename(name, renames))
        turned = may_be_turned and are_turned(files.headers)
        quantized = find_weights(files, scales, spare, interleaved, turned)
        unused, cache_scales = set(find_unused(files) if scales else ()), read_stored_scales(files)
        taken = {name for weight in quantized.values() for name in weight.tensors}
        plain = {name: header for name, header in files.headers.items() if name not in taken}
        if repeated := plain.keys() & quantized.keys():
            raise plain[min(repeated)].error("repeats a weight that is stored quantized too")
        super().__init__(folder, plain, quantized, renames, interleaved, turned)
        self._view = files.view
        self.cache_scales = {} if isinstance(scales, ModelOpt) and scales.has_fp4_cache else cache_scales
        self._optional = unused.union(filter(STORED_SCALE.fullmatch, files.headers))
        if quantized:
            self.kind = _commonest(each.header for each in quantized.values())  # even if a vocabulary outweighs them
            self.format = next(weight.format for weight in quantized.values() if weight.header.kind == self.kind)
            self.dtype = widened or (torch.float16 if _commonest(plain.values()) == "F16" else torch.bfloat16)
            self._dtypes |= dict.fromkeys(quantized, self.dtype)


class GgufCheckpoint(Checkpoint):
    settings = "the header"

    def __init__(self, path: Path) -> None:
        super().__init__(path, {}, views := view_tensors(read_header(path)))
        self._dtypes = {name: view.dtype for name, view in views.items()}
        if self.kind not in FLOAT_TYPES:  # unlike float16, bfloat16 never overflows a model
            self.format, self.dtype = format_of_type(self.kind), torch.bfloat16


class StateDict(Checkpoint):
    """Named tensors in memory, on any device."""

    settings = "the config"

    def __init__(
        self,
        tensors: Mapping[str, Any],
        renames: Mapping[str, str] = {},
        place: Path = Path("state dict"),
        interleaved: bool = False,
    ) -> None:
        headers = {}
        for name, x in tensors.items():
            is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_meta
            kind = _FLOAT_KINDS.get(x.dtype, str(x.dtype)) if is_dense else "other than a dense tensor with values"
            headers[rename(name, renames)] = TensorHeader(place, name, tuple(getattr(x, "shape", ())), kind)
        super().__init__(place, headers, renames=renames, interleaved=interleaved)
        self._view = lambda name: tensors[headers[name].name].detach()


class DummyWeights(Checkpoint):
    """Random weights. Each read depends only on the tensor's name, the index and the kind of device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(Path("dummy weights"), {})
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


def open_checkpoint(folder: Path, family: type[Model], config: Config, widened: torch.dtype | None) -> Checkpoint:
    if is_gguf(folder):
        return GgufCheckpoint(folder)
    return SafetensorsCheckpoint(
        folder,
        family.renames,
        config.quantization_config,
        widened,
        config.unused,
        family.interleaves_experts,
        may_be_turned=not config.is_traced,
    )


def rename(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _commonest(headers: Iterable[TensorHeader]) -> str:
    sizes: Counter[str] = Counter()
    for header in headers:
        sizes[header.kind] += math.prod(header.shape)
    return max(sizes, key=sizes.__getitem__, default="")
