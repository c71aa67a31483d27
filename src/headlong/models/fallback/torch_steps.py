"""The parts of a traced graph that run in PyTorch: gathering columns, and ops for which this engine has no kernel.

Their results are floats, in which the few integers, such as the ids of experts, are exact.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.cpu import CpuKernels
from headlong.kernels.interface import Kernels
from headlong.models.fallback.graph import InputRef, RowNode, TorchOp

# IEEE 754 fixes their bits, or they only choose. So it does not matter where in a tensor an element lies.
_EXACT = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "relu", "clamp", "clamp_min", "clamp_max"),
    *("eq", "ne", "lt", "le", "gt", "ge", "logical_not", "bitwise_not", "bitwise_and", "bitwise_or", "_to_copy"),
    *("where", "masked_fill", "gather", "scatter", "topk", "sort"),
    *("amax", "amin", "max", "min", "argmax", "maximum", "minimum"),
}


class ColumnReader(NamedTuple):
    """Reads one input of a node: some runs of columns end to end, and then any other order of those."""

    runs: Sequence[tuple[RowNode, slice] | Tensor]  # a constant is [width]
    order: Tensor | None
    shape: tuple[int, ...]

    @property
    def slices(self) -> list[tuple[RowNode, slice]]:
        return [run for run in self.runs if not isinstance(run, Tensor)]

    @property
    def is_view(self) -> bool:
        return self.order is None and len(self.runs) == len(self.slices) == 1

    def read(self, num_rows: int, slices: list[Tensor]) -> Tensor:
        """Takes its own `slices` off the front of the list."""
        parts = [run.expand(num_rows, -1) if isinstance(run, Tensor) else slices.pop(0) for run in self.runs]
        x = torch.cat(parts, dim=1) if parts[1:] else parts[0]
        return (x if self.order is None else x.index_select(1, self.order)).reshape(len(x), *self.shape)


def compute(
    kernels: Kernels,
    work: Callable[..., Tensor],
    width: int,
    inputs: Sequence[Tensor],
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Runs `work` as a part of the step. A recording needs its result at a fixed address; a CUDA graph gives it one."""
    if not isinstance(kernels, CpuKernels):
        result = work(*inputs).flatten(1)
        result = result.to(dtype or (result.dtype if result.is_floating_point() else torch.float32))
        return result if result.stride() == (width, 1) else result.clone(memory_format=torch.contiguous_format)
    out = kernels.scratch(len(inputs[0]), width).view(dtype or torch.float32)
    kernels.call(lambda out, *live: out.copy_(work(*live).flatten(1)), out, *inputs)
    return out


def bind(op: TorchOp, kernels: Kernels, *, widens: bool) -> Callable[..., Tensor]:
    """The op as a function of its inputs, [rows, ...]. If it `widens`, they are first made float32."""

    function = (_FIXED_ORDER if is_batch_invariant(kernels) else {}).get(op.name) or _BY_GROUP.get(op.name, op.function)

    def run(*inputs: Tensor) -> Tensor:
        keeps_floats = not widens and len({x.dtype for x in inputs}) == 1
        arguments = dict(op.arguments)
        for key, given in op.arguments:
            if isinstance(given, InputRef):
                x = inputs[given.number]
                is_kept = keeps_floats and x.is_floating_point() and given.dtype.is_floating_point
                arguments[key] = x if is_kept else x.to(given.dtype)
        results: Tensor | Sequence[Tensor] = function(**arguments)
        return results if isinstance(results, Tensor) else torch.cat([x.float() for x in results], dim=-1)

    is_exact = op.name in _EXACT and "alpha" not in dict(op.arguments)
    return run if is_exact else row_by_row(run, kernels)


def row_by_row(work: Callable[..., Tensor], kernels: Kernels) -> Callable[..., Tensor]:
    """On a CPU, PyTorch rounds the end of a loop otherwise than its vectors. Rows that run alone all have the same."""
    if not isinstance(kernels, CpuKernels):
        return work
    return lambda *inputs: torch.cat([work(*row) for row in zip(*(x.split(1) for x in inputs), strict=True)])


def is_batch_invariant(kernels: Kernels) -> bool:
    """Whether this is a GPU that must give the same bits in any batch."""
    return bool(getattr(kernels, "batch_invariant", False))


def varies_on_gpu(op: TorchOp) -> bool:
    """Whether PyTorch chooses the order of its sums by the number of rows, and no fixed order here replaces it."""
    return op.name in ("var", "std", "linalg_vector_norm", "logsumexp", "cumsum", "scatter_add", "bmm")


def _sum(self: Tensor, **_: object) -> Tensor:
    x = F.pad(self.float(), (0, (1 << (self.shape[-1] - 1).bit_length()) - self.shape[-1]))
    while x.shape[-1] > 1:
        x = torch.add(*x.chunk(2, dim=-1))
    return x


def _top_k(self: Tensor, k: int, largest: bool = True, **_: object) -> list[Tensor]:
    return [x[..., :k] for x in self.sort(descending=largest, stable=True)]


# These take the arguments of the ops that they replace, which work along the last dimension.
_FIXED_ORDER: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": lambda self, **_: _sum(self) / self.shape[-1],
    "topk": _top_k,
}
_BY_GROUP: dict[str, Callable[..., Any]] = {  # for ops whose own forms take no rows
    "bmm": lambda self, mat2: self @ mat2,
    "masked_fill": lambda self, mask, value: torch.where(mask, value, self),
}
