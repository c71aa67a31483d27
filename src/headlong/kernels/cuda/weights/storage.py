"""Allocating and filling weights on a GPU, in the layout that `packing` describes."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from headlong.kernels.cuda.card import card_of
from headlong.kernels.cuda.common import FP8, FP8_MAX, ceil_div
from headlong.kernels.cuda.weights.gguf_blocks import unpack_gguf
from headlong.kernels.cuda.weights.packing import (
    PACKINGS,
    SUPER_BLOCK,
    Unpacked,
    num_units,
    pack_planes,
    unpack_mxfp4,
    unpack_nvfp4,
)
from headlong.kernels.weights import FP4_GROUPS, Matrix, QuantFormat, QuantizedRows, WeightStorage


class CudaWeightStorage(WeightStorage):
    quantizations: ClassVar[Mapping[str, QuantFormat]] = {
        kind: QuantFormat(kind, group) for kind, group in (("fp8", 0), ("int8", 128), ("int4", 64))
    }

    def accepts(self, format: QuantFormat) -> bool:
        return format.kind in PACKINGS and (format.kind != "fp8" or card_of(self.device).has_fp8)

    def allocate_matrix(
        self, out_features: int, inputs: range, format: QuantFormat | torch.dtype, stack: tuple[int, ...] = ()
    ) -> Matrix:
        """If a shard's inputs start inside a group, the group size shrinks until they start on a boundary."""
        if isinstance(format, torch.dtype):
            return super().allocate_matrix(out_features, inputs, format, stack)
        kind, depth, packing = format.kind, len(inputs), PACKINGS[format.kind]
        group, factor_group = (size and math.gcd(size, inputs.start) for size in _group_sizes(format))

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(*stack, out_features, width, dtype=dtype, device=self.device)

        def by_group(size: int, dtype: torch.dtype) -> Tensor:
            """Rows of narrow entries are padded, so that several can be loaded at once."""
            multiple = 8 // dtype.itemsize if dtype.itemsize < 4 else 1
            return zeros(ceil_div(depth, (size or depth) * multiple) * multiple, dtype)

        return Matrix(
            zeros(num_units(depth) * (packing.low + packing.high), torch.uint8) if packing.low else zeros(depth, FP8),
            out_features,
            depth,
            kind,
            group=group,
            scales=by_group(group, packing.scales),
            factors=by_group(factor_group, packing.factors) if packing.factors else None,
            factor_group=factor_group,
            order=torch.tensor(format.order, device=self.device) if format.order else None,
        )

    def fill_matrix(
        self, matrix: Matrix, first_output: int, rows: Tensor | QuantizedRows, first_input: int = 0
    ) -> None:
        if matrix.kind is None or matrix.scales is None:
            super().fill_matrix(matrix, first_output, rows)
            return
        if isinstance(rows, Tensor):
            rows, first_input = quantize(rows.to(self.device), QuantFormat(matrix.kind, matrix.group)), 0
        own, stop = slice(first_output, first_output + len(rows.values)), first_input + matrix.in_features
        (codes, *wholes), packing = _unpack(rows, self.device), PACKINGS[matrix.kind]
        matrix.data[own] = (
            pack_planes(codes[:, first_input:stop], packing) if packing.low else codes[:, first_input:stop]
        )
        kept = (matrix.scales, matrix.group), (matrix.factors, matrix.factor_group)
        for (out, step), whole, size in zip(kept, wholes, _group_sizes(rows.format), strict=True):
            if out is not None and whole is not None:
                entries = whole[:, torch.arange(first_input, stop, step, device=self.device) // size] if size else whole
                out[own, : entries.shape[1]] = entries


def _group_sizes(format: QuantFormat) -> tuple[int, int]:
    """The inputs that share a scale, and a factor. 0 means all."""
    packing = PACKINGS[format.kind]
    return packing.group or format.group, SUPER_BLOCK if packing.factors and format.kind not in FP4_GROUPS else 0


def _unpack(rows: QuantizedRows, device: torch.device) -> Unpacked:
    kind, values = rows.format.kind, rows.values.to(device)
    if rows.scales is None:
        return unpack_gguf(kind, values)
    scales = rows.scales.to(device)
    if kind == "mxfp4":
        return unpack_mxfp4(values, scales)
    if rows.factors is not None:
        return unpack_nvfp4(values, scales, rows.factors.to(device))
    if rows.zeros is not None:
        scales = (scales.view(torch.int32) & -256 | rows.zeros.to(device)).view(torch.float32)
    return Unpacked(values, scales)


def quantize(weight: Tensor, format: QuantFormat) -> QuantizedRows:
    """FP8 scales a row's largest weight to FP8's maximum. Integers span each group's range, extended to zero."""
    if format.kind == "fp8":
        scales = (weight.abs().amax(1, keepdim=True).float() / FP8_MAX.value).clamp_(min=1e-30)
        return QuantizedRows(format, (weight / scales).to(FP8), scales)
    depth, most = weight.shape[1], 255 if format.kind == "int8" else 15
    groups = pad(weight.float(), (0, -depth % format.group)).unflatten(1, (-1, format.group))
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) / most).clamp_(min=1e-30)
    zeros = (-low / scales).round_()
    values = (groups / scales).round_().add_(zeros).clamp_(0, most).flatten(1)[:, :depth]
    return QuantizedRows(format, values.to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8))
