"""Readers of a GGUF file's tensors. Each view undoes one of the converter's changes."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from headlong.kernels.weights import FP4_GROUPS, QuantFormat, QuantizedRows
from headlong.loader.gguf.header import GgufTensor
from headlong.loader.tensor_files import Index, TensorHeader
from headlong.types.errors import ModelError

FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def format_of_type(name: str) -> QuantFormat | None:
    """The format in which back ends get a GGML type, unless it is one of floats."""
    if name == "MXFP4":
        return QuantFormat("mxfp4", FP4_GROUPS["mxfp4"])
    return None if name in FLOAT_TYPES else QuantFormat(name)


class View:
    """A tensor as it is stored."""

    transposed = False  # whether `shape` is [inputs, outputs]

    def __init__(self, stored: GgufTensor) -> None:
        self.stored, self.shape = stored, stored.shape
        self.dtype = FLOAT_TYPES.get(stored.kind.name, torch.float32)
        self.format = format_of_type(stored.kind.name)

    @property
    def header(self) -> TensorHeader:
        return TensorHeader(self.stored.path, self.stored.name, self.shape, self.stored.kind.name)

    def misfit(self) -> ModelError:
        return self.header.error(f"has the shape {list(self.shape)}, which does not go with the header")

    def member(self, index: int) -> "View":
        """One matrix of a stack."""
        return View(self.stored.member(index))

    def read_quantized(self, outputs: range) -> QuantizedRows:
        return self._quantized_rows(self.format, self.read_bytes(outputs))

    def read(self, index: Index = ()) -> Tensor:
        if len(self.shape) == 1:
            return self._widen(_bytes(self.stored, range(1)))[0][index]
        return self._widen(self.read_bytes(_rows(self.shape, index)))[:, *index[1:]]

    def read_bytes(self, rows: range) -> Tensor:
        return _bytes(self.stored, rows)

    def _quantized_rows(self, format: QuantFormat | None, stored: Tensor) -> QuantizedRows:
        """A block of MXFP4 is its scale, and then 16 bytes that hold inputs i and 16 + i."""
        assert format is not None
        if format.kind != "mxfp4":
            return QuantizedRows(format, stored)
        blocks = stored.view(len(stored), -1, 17)
        scales, pairs = blocks[..., 0].contiguous(), blocks[..., 1:]
        if scales.max() == 255:
            raise self.header.error("is damaged: not every scale is finite")
        return QuantizedRows(format, torch.cat([pairs & 15, pairs >> 4], dim=2).flatten(1), scales)

    def _widen(self, groups: Tensor) -> Tensor:
        if (kind := self.stored.kind.name) in FLOAT_TYPES:
            return groups.view(self.dtype)
        import gguf  # takes 0.1 s, and is not needed if the weights stay quantized

        return torch.from_numpy(gguf.dequantize(groups.numpy(), gguf.GGMLQuantizationType[kind]))


class Interleaved(View):
    """Llama's query and key projections. GGUF interleaves each rotary pair, which we keep half a head apart."""

    def __init__(self, source: View, head_dim: int) -> None:
        super().__init__(stored := source.stored)
        if head_dim % 2 or source.shape[0] % head_dim:
            raise ModelError(f"{stored.path}: {stored.name} has {source.shape[0]} outputs, for heads of {head_dim}")
        self.shape, self._source, self._head_dim = source.shape, source, head_dim

    def read(self, index: Index = ()) -> Tensor:
        return self._unpair(self._source.read())[index] if len(self.shape) == 1 else super().read(index)

    def read_bytes(self, rows: range) -> Tensor:
        heads = range(rows.start - rows.start % self._head_dim, rows.stop + -rows.stop % self._head_dim)
        return self._unpair(self._source.read_bytes(heads))[rows.start - heads.start : rows.stop - heads.start]

    def _unpair(self, heads: Tensor) -> Tensor:
        return torch.unflatten(heads, 0, (-1, self._head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


class Transposed(View):
    """GPT-2's weights, which the family expects as [in, out]."""

    def __init__(self, stored: GgufTensor) -> None:
        super().__init__(stored)
        self.shape, self.transposed, self._plain = stored.shape[::-1], True, View(stored)

    def read(self, index: Index = ()) -> Tensor:
        inputs, outputs, *_ = *index, slice(None), slice(None)
        return self._plain.read((outputs, inputs)).T


class Computed(View):
    """A function of a small tensor, which is read whole, in float32 and in the given shape."""

    def __init__(self, source: View, function: Callable[[Tensor], Tensor] = Tensor.float, *shape: int) -> None:
        super().__init__(source.stored)
        self.shape, self.dtype, self.format = shape or source.shape, torch.float32, None
        self._source, self._function = source, function

    def read(self, index: Index = ()) -> Tensor:
        return self._function(self._source.read().float().reshape(self.shape))[index]


class Joined(View):
    """Runs of rows, end to end. They may come from several tensors, which may differ in type."""

    def __init__(self, runs: Sequence[tuple[View, range]]) -> None:
        first = runs[0][0]
        super().__init__(first.stored)
        for view, rows in runs:
            if view.shape[1:] != first.shape[1:] or rows.stop > view.shape[0]:
                raise view.misfit()
        self._runs, self.shape = runs, (sum(len(rows) for _, rows in runs), *first.shape[1:])
        self.dtype = functools.reduce(torch.promote_types, {view.dtype for view, _ in runs})
        self.format = first.format if all(view.format == first.format for view, _ in runs) else None

    def cut(self, rows: range) -> "Joined":
        starts = accumulate((len(own) for _, own in self._runs), initial=0)
        runs = [
            (view, own[max(0, rows.start - at) : max(0, rows.stop - at)])
            for (view, own), at in zip(self._runs, starts, strict=False)
        ]
        return Joined([(view, own) for view, own in runs if own] or [(runs[0][0], range(0))])

    def read_quantized(self, outputs: range) -> QuantizedRows:
        return self._quantized_rows(self.cut(outputs).format, self.read_bytes(outputs))

    def read_bytes(self, rows: range) -> Tensor:
        return torch.cat([view.read_bytes(own) for view, own in self.cut(rows)._runs])

    def read(self, index: Index = ()) -> Tensor:
        runs = self.cut(_rows(self.shape, index))._runs
        return torch.cat([view.read((slice(own.start, own.stop), *index[1:])).to(self.dtype) for view, own in runs])


class Permuted(View):
    """A matrix whose inputs are stored in another order. `order` gives the model's input for each stored one.

    Quantized blocks are sorted whole. If that is not enough, the format says which order is left, for the kernel.
    """

    def __init__(self, stored: GgufTensor, order: Tensor) -> None:
        super().__init__(stored)
        blocks = order.view(-1, stored.kind.block_values)
        self._blocks = blocks[:, 0].argsort()
        left = blocks[self._blocks].flatten()
        self._inputs = left.argsort()
        if self.format and not torch.equal(left, torch.arange(len(left))):
            self.format = self.format._replace(order=tuple(left.tolist()))

    def read(self, index: Index = ()) -> Tensor:
        return super().read(index[:1])[:, self._inputs[index[1:]]]

    def read_bytes(self, rows: range) -> Tensor:
        return super().read_bytes(rows).view(len(rows), len(self._blocks), -1)[:, self._blocks].flatten(1)


class HalfStack(View):
    """The experts' gate (0) or up (1) projections, in a stack that has both for each expert."""

    def __init__(self, stored: GgufTensor, half: int) -> None:
        super().__init__(stored)
        if len(stored.shape) != 3 or stored.shape[1] % 2:
            raise self.misfit()
        experts, outputs, inputs = stored.shape
        self._halves, self._half = stored._replace(shape=(2 * experts, outputs // 2, inputs)), half

    def member(self, index: int) -> View:
        return View(self._halves.member(2 * index + self._half))


class KeysAndValues(View):
    """DeepSeek's kv_b_proj, from keys [heads, latent, key] and values [heads, value, latent]."""

    def __init__(self, keys: GgufTensor, values: GgufTensor) -> None:
        super().__init__(keys)
        if not len(keys.shape) == len(values.shape) == 3 or keys.shape[:2] != values.shape[::2]:
            raise ModelError(f"{keys.path}: the shapes of {keys.name} and {values.name} do not go together")
        self._values, self._height = values, keys.shape[2] + values.shape[1]
        self.shape = keys.shape[0] * self._height, keys.shape[1]
        self.dtype = torch.promote_types(self.dtype, View(values).dtype)
        self.format = None  # the two halves are quantized along different axes

    def read(self, index: Index = ()) -> Tensor:
        rows = _rows(self.shape, index)
        heads = range(rows.start // self._height, math.ceil(rows.stop / self._height))
        halves = [half for i in heads for half in (Transposed(self.stored.member(i)), View(self._values.member(i)))]
        joined = torch.cat([half.read().to(self.dtype) for half in halves])
        return joined[rows.start % self._height :][: len(rows), *index[1:]]


def _rows(shape: tuple[int, ...], index: Index) -> range:
    return range(shape[0])[index[0] if index else slice(None)]


def _bytes(stored: GgufTensor, rows: range) -> Tensor:
    return torch.from_numpy(np.frombuffer(stored.read(rows), np.uint8)).view(len(rows), stored.row_bytes)
