"""Weight matrices, their quantized formats, and how a back end stores them."""

from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by four-bit code
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}


class QuantFormat(NamedTuple):
    """How a weight is quantized. Each output has a scale for each group of inputs.

    kind                         a weight is
    "int8", "int4"               (value - zero) * scale
    "fp8"                        value * scale, where the value is E4M3
    "mxfp4", in groups of 32     E2M1[value] * 2 ** (scale - 127), where the scale is a byte below 255
    "nvfp4", in groups of 16     E2M1[value] * scale * factor, where the scale is E4M3 and each output has a factor
    a GGUF type, such as "Q4_K"  as GGUF defines it. But GGUF's MXFP4 is given as "mxfp4"
    """

    kind: str
    group: int = 0  # a power of two. 0 means all inputs for FP8, and the type's own groups for GGUF
    order: tuple[int, ...] = ()  # the order in which the inputs are stored, if they are permuted
    scale_dtype: torch.dtype = torch.float32  # a type that holds float32 scales exactly
    symmetric: bool = False  # if so, every zero is the middle of the integers' range


class QuantizedRows(NamedTuple):
    """Whole rows of a quantized weight, as any back end takes them."""

    format: QuantFormat
    values: Tensor  # [outputs, inputs] FP8, or uint8 with one value a byte; for a GGUF type its bytes, scales included
    scales: Tensor | None = None  # [outputs, groups] float32; but uint8 for "mxfp4", and FP8 for "nvfp4"
    zeros: Tensor | None = None  # [outputs, groups] uint8
    factors: Tensor | None = None  # [outputs] float32: the scale of the tensor from which each output comes


class SpanHeader(NamedTuple):
    """What a CPU's panel holds before each span of a checkpoint's groups; see csrc/formats.h."""

    groups: int  # in a span: a power of two
    scales: int  # for each output
    dtype: str  # theirs
    has_zeros: bool


class Matrix(NamedTuple):
    """A weight of logical shape [out_features, in_features], in its back end's layout. A *stack* has several."""

    data: Tensor
    out_features: int
    in_features: int
    kind: str | None = None  # of its `QuantFormat`; None for floats
    skip: int = 0  # leading inputs of its first group that belong to the previous shard
    group: int = 0
    scales: Tensor | None = None  # if the layout keeps them apart from the data
    factors: Tensor | None = None  # likewise
    factor_group: int = 0  # the inputs that share a factor; 0 means all
    order: Tensor | None = None  # [inputs]; a CPU has one for each member of a stack
    header: SpanHeader | None = None
    scale_index: Tensor | None = None  # on a CPU, each input's scale, if its blocks of inputs do not share one
    exact: bool = False  # on a CPU, its products leave the activations unrounded
    runs: tuple["Matrix", ...] = ()  # if its outputs differ in format, the matrices that it joins; it then has no data

    @property
    def pieces(self) -> list[tuple[slice, "Matrix"]]:
        """Its runs or else itself, each with its outputs."""
        runs = self.runs or (self,)
        ends = accumulate(run.out_features for run in runs)
        return [(slice(end - run.out_features, end), run) for end, run in zip(ends, runs, strict=True)]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.data, self.scales, self.factors) if each is not None)

    def member(self, index: int) -> "Matrix":
        stacked = self.scales, self.factors, self.scale_index
        scales, factors, scale_index = (None if each is None else each[index] for each in stacked)
        order = self.order if self.order is None or self.order.ndim == 1 else self.order[index]
        return self._replace(
            data=self.data[index], scales=scales, factors=factors, order=order, scale_index=scale_index
        )


class WeightStorage:
    """The base holds only floats. A back end adds the quantized formats for which it has kernels."""

    device: torch.device
    dtype: torch.dtype  # of activations and biases
    quantizations: ClassVar[Mapping[str, QuantFormat]] = {}  # what it can round floats to, by the option's value
    finest: str | None = None  # the most precise of those, for the weights whose errors matter most

    def accepts(self, format: QuantFormat) -> bool:
        """Whether it can run weights in this format. The loader dequantizes those that it declines."""
        return False

    def stack_format(self, formats: Collection[QuantFormat], inputs: range) -> QuantFormat | None:
        """The format to allocate for these inputs of a stack whose members have these formats, if it can keep them.

        Here they must be one, whose order moves no input to another shard. The result's is that of the shard's inputs.
        """
        format, *others = formats
        order = tuple(index - inputs.start for index in format.order[inputs.start : inputs.stop])
        return None if others or not all(0 <= index < len(inputs) for index in order) else format._replace(order=order)

    def allocate_matrix(
        self, out_features: int, inputs: range, format: QuantFormat | torch.dtype, stack: tuple[int, ...] = ()
    ) -> Matrix:
        """Storage for these inputs of a weight: in a format that it accepts, or for floats that arrive in a dtype."""
        data = torch.empty(*stack, out_features, len(inputs), dtype=self.dtype, device=self.device)
        return Matrix(data, out_features, len(inputs))

    def fill_matrix(
        self, matrix: Matrix, first_output: int, rows: Tensor | QuantizedRows, first_input: int = 0
    ) -> None:
        """Overwrites some rows in place. They start at a multiple of PANEL, and end at one or with the matrix.

        Floats have only the matrix's inputs, and are rounded to its format. Quantized rows are cut at `first_input`.
        """
        assert isinstance(rows, Tensor)
        matrix.data[first_output : first_output + len(rows)] = rows

    def pack(self, weight: Tensor, quantization: str | None = None) -> Matrix:
        """Takes a weight [out, in], or a stack [count, out, in], onto the device."""
        *stack, out_features, in_features = weight.shape
        format = self.quantizations[quantization] if quantization else weight.dtype
        matrix = self.allocate_matrix(out_features, range(in_features), format, tuple(stack))
        for index, member in enumerate(weight if stack else [weight]):
            self.fill_matrix(matrix.member(index) if stack else matrix, 0, member)
        return matrix

    def pack_freeable(self, weight: Tensor) -> Matrix:
        """As `pack`, for a weight that may be unloaded, such as an adapter's. Its memory is freed with it."""
        return self.pack(weight)
