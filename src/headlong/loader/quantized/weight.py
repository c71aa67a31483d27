"""A quantized weight, as a `QuantFormat` defines it, whatever its layout in the files."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Literal

import torch
from torch import Tensor

from headlong.kernels.weights import E2M1, FP4_GROUPS, QuantFormat, QuantizedRows
from headlong.loader.gguf.views import FLOAT_TYPES
from headlong.loader.quantized.stored import StoredLayer
from headlong.loader.tensor_files import Index, TensorHeader
from headlong.types.quantization import ALL, Rule

FP8 = "F8_E4M3"
EXPONENTS = ("U8", "F8_E8M0")
_LEAST_GROUP = 8  # with smaller groups, the scales take more memory than dequantizing does


class QuantizedWeight(ABC):
    """A subclass's constructor checks the layer's tensors against a rule, and raises ModelError unless they fit."""

    kind: Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]
    shape: tuple[int, int]  # outputs and inputs, as stored
    transposed = False
    method = ""  # for display, if the kind does not say it all
    _symmetric = True
    _factor: float | None = None  # NVFP4's scale for the whole tensor

    def __init__(self, layer: StoredLayer, rule: Rule) -> None:
        self._layer, self._rule = layer, rule
        self._order: Tensor | None = None  # the inputs sorted by group, for act-order
        self._part: range | None = None  # the stored outputs for which it stands, if not all
        self._headers: list[TensorHeader] = []
        self.tensors: list[str] = []  # the names of its tensors, the values first

    @abstractmethod
    def _values(self, outputs: range) -> Tensor:
        """[outputs, inputs] FP8 or uint8, with the inputs in the model's order."""

    @abstractmethod
    def _scales(self, outputs: range) -> Tensor:
        """[outputs, groups] floats, or uint8 exponents"""

    @abstractmethod
    def _zeros(self, outputs: range) -> Tensor | None:
        """[outputs, groups] uint8"""

    def part(self, outputs: range) -> "QuantizedWeight":
        """Some of its outputs, as a weight of their own."""
        part = copy.copy(self)
        part._part = outputs
        return part

    @property
    def header(self) -> TensorHeader:
        """As if it were one tensor."""
        kind = f"{self.method}-{self.kind}" if self.method else self.kind
        return self._headers[0]._replace(shape=(len(self._outputs), self.shape[1]), kind=kind)

    @functools.cached_property
    def format(self) -> QuantFormat | None:
        """The format for the kernels, if any. A group whose size is not a power of two is split into ones that are."""
        group, order = self._rule.block[1], () if self._order is None else tuple(self._order.tolist())
        if self.kind in FP4_GROUPS:
            return None if group % FP4_GROUPS[self.kind] else QuantFormat(self.kind, FP4_GROUPS[self.kind], order)
        if group == ALL:
            whole = 0 if self.kind == "fp8" else 1 << (self.shape[1] - 1).bit_length()
            return QuantFormat(self.kind, whole, symmetric=self._symmetric)
        format = QuantFormat(self.kind, group & -group, order, self._scale_dtype, self._symmetric)
        return None if group % _LEAST_GROUP else format

    def read_quantized(self, outputs: range) -> QuantizedRows:
        assert self.format is not None
        outputs, inputs = self._outputs[outputs.start : outputs.stop], self.shape[1]
        values, scales, zeros = self._values(outputs), self._scales(outputs), self._zeros(outputs)
        groups = torch.arange(0, inputs, self.format.group or inputs) // self._block[1]
        return QuantizedRows(
            self.format,
            values.contiguous() if self._order is None else _columns(values, self._order),
            _columns(scales if self.kind in FP4_GROUPS else _widen_scales(scales), groups),
            None if zeros is None else _columns(zeros, groups),
            None if self._factor is None else torch.full((len(outputs),), self._factor, dtype=torch.float32),
        )

    def read(self, index: Index) -> Tensor:
        """Dequantizes to float32."""
        rows, columns = (*index, slice(None), slice(None))[:2]
        outputs, groups = self._outputs[rows], torch.arange(self.shape[1]) // self._block[1]
        if self._order is not None:
            groups = torch.empty_like(groups).scatter_(0, self._order, groups)
        values = self._values(outputs)[:, columns]
        weight = torch.tensor(E2M1, dtype=torch.float32)[values.int()] if self.kind in FP4_GROUPS else values.float()
        if (zeros := self._zeros(outputs)) is not None:
            weight -= _columns(zeros, groups[columns])
        weight *= _columns(_widen_scales(self._scales(outputs)), groups[columns])
        return weight if self._factor is None else weight.mul_(self._factor)

    @property
    def _outputs(self) -> range:
        return self._part or range(self.shape[0])

    @property
    def _block(self) -> tuple[int, int]:
        return self._rule.block[0] or self.shape[0], self._rule.block[1] or self.shape[1]

    @property
    def _grid(self) -> tuple[int, int]:
        """How many blocks there are each way. Those at the edges may be partial."""
        return -(-self.shape[0] // self._block[0]), -(-self.shape[1] // self._block[1])

    def _kind_of(self, leaf: str) -> str | None:
        header = self._layer.header(leaf)
        return header.kind if header else None

    def _view(self, leaf: str) -> Tensor:
        tensor = self._layer.view(leaf)
        return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e8m0fnu else tensor

    def _take(self, leaf: str, kinds: Container[str], *shapes: tuple[int, ...]) -> TensorHeader:
        """Checks that a tensor has one of the shapes, or else that it is a matrix."""
        if (header := self._layer.header(leaf)) is None:
            raise self._layer.missing(leaf)
        if header.kind not in kinds or not (shapes or (len(header.shape) == 2 and all(header.shape))):
            raise header.error(f"is stored as {header.kind} {list(header.shape)}, which is not supported")
        if shapes and header.shape not in shapes:
            raise header.error(f"has the shape {list(header.shape)}, but quantization_config implies {list(shapes[0])}")
        self._headers.append(header)
        self.tensors.append(self._layer.name(leaf))
        return header

    def _take_scales(self, leaf: str, kinds: Container[str], *shapes: tuple[int, ...]) -> None:
        header, scales = self._take(leaf, kinds, *shapes), self._view(leaf)
        if header.kind in FLOAT_TYPES:
            is_finite = torch.stack(scales.aminmax()).isfinite().all()
        else:  # such a byte is NaN if all its bits are set, but for E4M3's sign
            is_finite = (scales.view(torch.uint8) | 0x80 if header.kind == FP8 else scales).max() < 0xFF
        if not is_finite:
            raise header.error("is damaged: not every scale is finite")
        self._scale_dtype = FLOAT_TYPES.get(header.kind, torch.bfloat16)

    def _take_order(self, leaf: str) -> None:
        """Reads the inputs' order from `g_idx`, the tensor that gives each input's group."""
        if not self._kind_of(leaf) and not (self._rule.needs_order and self._grid[1] > 1):
            return
        header, groups = self._take(leaf, ("I32", "I64"), self.shape[1:]), self._view(leaf).long()
        if not torch.equal(groups, in_order := torch.arange(self.shape[1]) // self._block[1]):
            # Stable, so that layers with the same groups get the same order, and can be joined.
            groups, self._order = groups.sort(stable=True)
            if not torch.equal(groups, in_order):
                raise header.error(f"is damaged: it does not put the inputs in groups of {self._block[1]}")


def _widen_scales(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()


def _columns(rows: Tensor, index: Tensor) -> Tensor:
    stored = rows.view(torch.uint8) if rows.itemsize == 1 else rows  # FP8 cannot be gathered
    return stored.gather(1, index.expand(len(rows), -1)).view(rows.dtype)
