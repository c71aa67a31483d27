"""How a layer gets its weights: by checkpoint name and expected shape, one tensor at a time."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headlong.kernels.data import Matrix
from headlong.kernels.interface import Kernels
from headlong.types.adapters import Target


class TensorSource(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Raises ModelError if the tensor is missing or has another shape."""

    def differs(self, name: str, other: str) -> bool:
        """Whether the first tensor is there, and is not a copy of the second."""


class Projection(NamedTuple):
    """A target of adapters, and where it lies in a layer's stacked weights."""

    target: Target
    matrix: Matrix
    bias: Tensor | None
    first_output: int


@dataclass(frozen=True)
class Weights:
    """A place in a checkpoint's tree of names. `weights / "mlp"` goes one level down."""

    source: TensorSource
    kernels: Kernels
    dtype: torch.dtype | None = None  # of matrices; None keeps them as stored
    quantization: str | None = None
    prefix: str = ""
    projections: list[Projection] = dataclasses.field(
        default_factory=list
    )  # shared by the whole tree; layers add theirs

    def __truediv__(self, name: str | int) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def vector(self, parts: Mapping[str, int]) -> Tensor:
        """The named vectors, end to end."""
        joined = torch.cat([self.source.read(self.prefix + name, (size,)) for name, size in parts.items()])
        return joined.to(self.kernels.device, self.kernels.dtype)

    def matrix(self, parts: Mapping[str, int], in_features: int) -> Matrix:
        """The named matrices, stacked by output so that one product serves them all."""
        tensors = [self.source.read(self.prefix + name, (size, in_features)) for name, size in parts.items()]
        stacked = torch.cat([x.to(self.kernels.device) for x in tensors]) if len(tensors) > 1 else tensors[0]
        return self.kernels.pack(stacked.to(self.dtype), self.quantization)
