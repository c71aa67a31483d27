"""Weights on a CPU, packed into panels of PANEL outputs."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

import headlong.kernels.cpu._native as _native
from headlong.kernels.cpu.memory import WeightMemory, lazy_tensor
from headlong.kernels.data import PANEL
from headlong.kernels.weights import FP4_GROUPS, Matrix, QuantFormat, QuantizedRows, SpanHeader, WeightStorage

# The formats that have kernels. The first come as GGUF's bytes, and the last have their scales in spans' headers.
GGUF_KINDS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
_SCALED_BY_SPAN = ("int4", "int8", "fp8")
_KINDS = (*GGUF_KINDS, *FP4_GROUPS, *_SCALED_BY_SPAN)


class CpuWeightStorage(WeightStorage):
    quantizations: ClassVar[Mapping[str, QuantFormat]] = {"int8": QuantFormat("Q8_0"), "int4": QuantFormat("Q4_0")}
    finest = "int8"

    def __init__(self, context: Any, exact: bool) -> None:
        """If `exact`, a checkpoint's quantized weights multiply unrounded activations. GGUF's types never do."""
        self._context, self._exact = context, exact
        self._weights = WeightMemory()

    def accepts(self, format: QuantFormat) -> bool:
        return format.kind in _KINDS

    def stack_format(self, formats: Collection[QuantFormat], inputs: range) -> QuantFormat | None:
        """Members may differ in order. If one scatters the shard's inputs, the result has the whole weight's order."""
        if len({format._replace(order=()) for format in formats}) > 1:
            return None
        own = [WeightStorage.stack_format(self, [format], inputs) for format in formats]
        longest = max(filter(None, own) if all(own) else formats, key=lambda format: len(format.order))
        return longest if all(own) or longest.kind in _SCALED_BY_SPAN else None

    def allocate_matrix(
        self, out_features: int, inputs: range, format: QuantFormat | torch.dtype, stack: tuple[int, ...] = ()
    ) -> Matrix:
        panels = *stack, -(-out_features // PANEL)
        if isinstance(format, torch.dtype):
            return Matrix(self._weights.allocate((*panels, len(inputs), PANEL), format), out_features, len(inputs))
        depth, size, _ = _native.group_sizes(format.kind)
        # Inputs whose blocks would not share a scale each look up their own. Exact sums keep the model's order.
        is_scattered = len(format.order) > (0 if self._exact else len(inputs))
        is_indexed = format.kind in _SCALED_BY_SPAN and (0 < format.group < depth or is_scattered)
        skip = 0 if is_indexed else inputs.start % depth
        groups = -(-(skip + len(inputs)) // depth)
        size *= groups
        if header := _plan_header(format, inputs, depth, is_indexed):
            scale_bytes = getattr(torch, header.dtype).itemsize + header.has_zeros
            size += -(-groups // header.groups) * header.scales * scale_bytes * PANEL
        indices = self._weights.allocate((*stack, len(inputs)), torch.int32) if is_indexed or format.order else None
        return Matrix(
            self._weights.allocate((*panels, size // PANEL, PANEL), torch.uint8),
            out_features,
            len(inputs),
            format.kind,
            skip,
            order=None if is_indexed else indices,
            header=header,
            scale_index=indices if is_indexed else None,
            exact=self._exact and format.kind not in GGUF_KINDS,
        )

    def fill_matrix(
        self, matrix: Matrix, first_output: int, rows: Tensor | QuantizedRows, first_input: int = 0
    ) -> None:
        count = len(rows if isinstance(rows, Tensor) else rows.values)
        panels = matrix.data[first_output // PANEL : -(-(first_output + count) // PANEL)]
        packed = matrix._replace(data=panels, out_features=count)
        if isinstance(rows, Tensor):
            source = (rows if matrix.kind else rows.to(matrix.data.dtype)).contiguous()
            self._context.launch("pack", {"source": source, "packed": packed})
            return
        inputs = range(first_input, first_input + matrix.in_features)
        if matrix.order is not None:
            own = rows.format.order[inputs.start : inputs.stop] or inputs
            matrix.order.copy_(torch.tensor(own) - inputs.start)
        if matrix.kind in GGUF_KINDS:
            depth, _, size = _native.group_sizes(matrix.kind)
            source = rows.values[:, inputs.start // depth * size : -(-inputs.stop // depth) * size]
            self._context.launch("pack_groups", {"source": source, "packed": packed})
        else:
            self._context.launch("pack_values", _cut_rows(matrix, rows, inputs) | {"packed": packed})

    def pack_freeable(self, weight: Tensor) -> Matrix:
        out_features, in_features = weight.shape
        shape = -(-out_features // PANEL), in_features, PANEL
        matrix = Matrix(lazy_tensor(shape, weight.dtype, huge_pages=True), out_features, in_features)
        self.fill_matrix(matrix, 0, weight)
        return matrix


def _plan_header(format: QuantFormat, inputs: range, depth: int, is_indexed: bool) -> SpanHeader | None:
    """If a shard's inputs start inside a scale's group, its spans shrink until they start on a boundary."""
    everything = 1 << (len(inputs) // depth + 1).bit_length()
    if format.kind not in _SCALED_BY_SPAN:
        return SpanHeader(everything, 1, "float32", False) if format.kind == "nvfp4" else None
    dtype, has_zeros = str(format.scale_dtype).removeprefix("torch."), format.kind != "fp8" and not format.symmetric
    if is_indexed:
        spread = range(len(format.order)) if len(format.order) > len(inputs) else inputs
        return SpanHeader(everything, -(-spread.stop // format.group) - spread.start // format.group, dtype, has_zeros)
    is_one = not format.group or inputs.start // format.group == inputs[-1] // format.group
    return SpanHeader(
        everything if is_one else math.gcd(format.group // depth, inputs.start // depth), 1, dtype, has_zeros
    )


def _cut_rows(matrix: Matrix, rows: QuantizedRows, inputs: range) -> dict[str, Any]:
    """The arguments of `pack_values` for these inputs of whole rows. It also fills the matrix's `scale_index`."""
    (kind, group, order, *_), header = rows.format, matrix.header
    assert rows.scales is not None
    values, group = rows.values.view(torch.uint8), group or rows.values.shape[1]
    parts = {"values": values[:, inputs.start : inputs.stop], "block_scales": None, "scales": None, "zeros": None}
    if kind in FP4_GROUPS:
        factors = None if rows.factors is None else rows.factors[:, None].view(torch.uint8)
        scales = rows.scales.view(torch.uint8)[:, inputs.start // group : -(-inputs.stop // group)]
        return parts | {"block_scales": scales, "scales": factors}
    assert header is not None
    if matrix.scale_index is None:
        depth = _native.group_sizes(kind)[0]
        groups = torch.arange(inputs.start - matrix.skip, inputs.stop, header.groups * depth) // group
    else:  # the inputs return to the model's order
        places = (torch.tensor(order).argsort() if order else torch.arange(inputs.stop))[inputs.start : inputs.stop]
        first = int(places.min()) // group
        matrix.scale_index.copy_(places // group - first)
        groups = torch.arange(first, first + header.scales).clamp_(max=rows.scales.shape[1] - 1)
        parts["values"] = values.index_select(1, places)
    scales = rows.scales.index_select(1, groups).to(getattr(torch, header.dtype))
    zeros = rows.zeros.index_select(1, groups) if header.has_zeros and rows.zeros is not None else None
    return parts | {"scales": scales.view(torch.uint8), "zeros": zeros}
