"""How a layer declares its weights: storage, and the checkpoint tensors that belong there. The loader fills it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from headlong.kernels.data import PANEL, Norm
from headlong.kernels.interface import Kernels
from headlong.kernels.weights import Matrix, QuantFormat
from headlong.parallel.tensor_parallel import TensorParallelGroup
from headlong.types.adapters import ExpertsTarget, Target

logger = logging.getLogger(__name__)

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # of a checkpoint's tensors, by name
Transform: TypeAlias = Callable[..., Tensor]


class Manifest(Protocol):
    """A checkpoint's names, shapes and formats: all that a model may look at while it declares its weights."""

    indices: Mapping[str, Tensor]  # the tensors of integers, such as a drafter's vocabulary

    def has(self, name: str) -> bool: ...

    def differs(self, name: str, other: str) -> bool:
        """Whether the first tensor is there, and is not a copy of the second."""

    def dtype_of(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        """The float dtype in which the tensor is read. Raises ModelError if it is missing or has another shape."""

    def format_of(self, name: str, *, transposed: bool, outputs: range | None = None) -> QuantFormat | None:
        """None unless those outputs, by default all, are quantized alike, in groups that run along the inputs.

        If `transposed`, the tensor's shape is [in, out].
        """


class WeightPart(NamedTuple):
    """A run of a matrix's outputs, and where a checkpoint has them."""

    name: str
    size: tuple[int, int]  # of the whole weight: outputs and inputs
    outputs: range | None = None  # by default all
    inputs: range | None = None
    transposed: bool = False  # it is stored [in, out]

    @property
    def shape(self) -> tuple[int, int]:
        return self.size[::-1] if self.transposed else self.size

    @property
    def spans(self) -> tuple[range, range]:
        return self.outputs or range(self.size[0]), self.inputs or range(self.size[1])


class MatrixParameter(NamedTuple):
    """A matrix whose outputs are these parts, end to end. It is filled a few megabytes at a time."""

    matrix: Matrix
    parts: Sequence[WeightPart]
    kernels: Kernels
    dtype: torch.dtype | None  # to which floats are rounded before any quantization
    format: QuantFormat | None  # the checkpoint's, if the matrix keeps it


class TensorParameter(NamedTuple):
    """Storage that holds a function of a few small tensors, which are read whole."""

    shapes: Shapes
    transform: Transform
    store: Callable[[Tensor], object]  # overwrites the storage in place


@dataclass
class Parameters:
    """All that a model has declared. Tensors go by their full names."""

    matrices: list[MatrixParameter] = dataclasses.field(default_factory=list)
    tensors: list[TensorParameter] = dataclasses.field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # also those of other stages
    ties: dict[str, str] = dataclasses.field(default_factory=dict)  # a name, and the tensor that is held in its place
    cache_scales: dict[tuple[int, str], float] = dataclasses.field(default_factory=dict)  # FP8, from the checkpoint


class Projection(NamedTuple):
    """A LoRA target, the part of it that this shard holds, and where that part lies in a layer's fused weights."""

    target: Target
    outputs: Sequence[range] = ()  # empty if another shard or stage holds it
    inputs: range = range(0)
    matrix: Matrix | None = None
    bias: Tensor | None = None
    first_output: int = 0

    @property
    def features(self) -> tuple[int, int]:
        return sum(map(len, self.outputs)), len(self.inputs)

    @property
    def is_as_stored(self) -> bool:
        """Whether this shard holds all of it, with its outputs in the checkpoint's order."""
        return self.features == self.target.features and all(a.stop == b.start for a, b in pairwise(self.outputs))


class ExpertsPart(NamedTuple):
    """A layer's routed experts as a LoRA target, and the part of their width that this shard holds."""

    target: ExpertsTarget
    columns: range  # empty if another stage holds them
    router: int | None  # its number among the projections; None if it is a linear layer, which adapters reach anyway


class NamedNorm(NamedTuple):
    """A norm that an adapter may replace. Its weight is (the stored one + offset) * scale."""

    name: str
    norm: Norm
    offset: float
    scale: float
    columns: slice  # of `Adapters.norms`


@dataclass(frozen=True)
class Weights:
    """A prefix in a checkpoint's tree of names. `weights / "mlp"` goes one level down.

    Every shard builds the whole model, and so checks the whole checkpoint, but holds only its own parts of matrices.
    """

    source: Manifest
    kernels: Kernels
    dtype: torch.dtype | None = None  # of matrices; None keeps them as stored
    quantization: str | None = None
    tp_group: TensorParallelGroup = dataclasses.field(default_factory=TensorParallelGroup)
    stage: tuple[int, int] = 0, 1  # the pipeline stage's index, and the number of stages
    held: bool = True  # whether this stage holds these weights
    expert_quantization: str | None = None  # for MoE experts, if it differs from `quantization`
    dequantizes: bool = False  # dequantize even what the back end could run as it is stored
    prefix: str = ""
    # Shared by all `Weights` of one model; each layer appends its own.
    parameters: Parameters = dataclasses.field(default_factory=Parameters)
    projections: list[Projection] = dataclasses.field(default_factory=list)
    experts: list[ExpertsPart] = dataclasses.field(default_factory=list)
    norms: list[NamedNorm] = dataclasses.field(default_factory=list)

    def __truediv__(self, name: str | int) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def exact(self) -> "Weights":
        """These weights, neither quantized nor sharded: for a small matrix."""
        return dataclasses.replace(self, quantization=None, dequantizes=True, tp_group=TensorParallelGroup())

    @property
    def fine(self) -> "Weights":
        """At the finest precision: for the embedding and head, whose errors reach the logits, and MLA's projections."""
        return dataclasses.replace(self, quantization=self.quantization and self.kernels.finest)

    @property
    def of_experts(self) -> "Weights":
        return dataclasses.replace(
            self, kernels=self.kernels.expert_kernels, quantization=self.expert_quantization or self.quantization
        )

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def tie(self, name: str, original: str) -> bool:
        """Ties a tensor to `original`, unless the checkpoint gives it other values. Returns whether it did."""
        if tied := not self.source.differs(self.prefix + name, self.prefix + original):
            self.parameters.ties[self.prefix + name] = self.prefix + original
        return tied

    def declare(self, out: Tensor | Matrix, shapes: Shapes, transform: Transform = lambda x: x) -> None:
        """`out` is to hold the `transform` of the named tensors."""
        self.dtype_for(shapes)
        named = {self.prefix + name: shape for name, shape in shapes.items()}
        store = out.copy_ if isinstance(out, Tensor) else functools.partial(self.kernels.fill_matrix, out, 0)
        self.parameters.tensors.append(TensorParameter(named, transform, store))

    def tensor(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, transform: Transform = lambda x: x
    ) -> Tensor:
        """A whole tensor, by default in the activations' type."""
        storage = torch.empty(shape, dtype=dtype or self.kernels.dtype, device=self.kernels.device)
        self.declare(storage, {name: shape}, transform)
        return storage

    def matrix(self, *parts: WeightPart) -> Matrix:
        """The parts, concatenated by output so that one matrix multiplication serves them all."""
        runs = [list(run) for _, run in groupby(parts, self._format_of)]
        if len(runs) == 1 or any(_width(run) % PANEL for run in runs[:-1]):
            return self.stack([parts]).member(0)
        pieces = tuple(self.matrix(*run) for run in runs)
        return Matrix(torch.empty(0, dtype=torch.float32), _width(parts), pieces[0].in_features, runs=pieces)

    def stack(self, members: Sequence[Sequence[WeightPart]]) -> Matrix:
        dtype = self.dtype_for({part.name: part.shape for parts in members for part in parts})
        first, out_features, count = members[0][0], _width(members[0]), len(members)
        inputs = first.spans[1]
        if not self.held:
            return Matrix(torch.empty(count, 0, dtype=torch.float32), out_features, len(inputs))
        formats = [{self._format_of(part) for part in parts} for parts in members]
        kept = [format for format, *others in formats if format and not others]
        joined = self.kernels.stack_format(set(kept), inputs) if len(kept) == count else None
        if not joined and any(stored := set().union(*formats)):
            cause = (
                "it joins tensors that are quantized differently"
                if len(stored) > 1
                else "sharding would scatter its groups"
            )
            logger.warning("%s%s is dequantized, as %s", self.prefix, first.name, cause)
        format = joined or (self.kernels.quantizations[self.quantization] if self.quantization else dtype)
        stack = self.kernels.allocate_matrix(out_features, inputs if joined else range(len(inputs)), format, (count,))
        for index, parts in enumerate(members):
            named, own = [part._replace(name=self.prefix + part.name) for part in parts], joined and kept[index]
            self.parameters.matrices.append(MatrixParameter(stack.member(index), named, self.kernels, self.dtype, own))
        return stack

    def dtype_for(self, shapes: Shapes) -> torch.dtype:
        """Checks and notes the tensors, and returns the dtype for a matrix that holds them."""
        named = {self.prefix + name: shape for name, shape in shapes.items()}
        self.parameters.shapes |= named
        stored = {self.source.dtype_of(name, shape) for name, shape in named.items()}
        return self.dtype or functools.reduce(torch.promote_types, stored)

    def _format_of(self, part: WeightPart) -> QuantFormat | None:
        """The quantized format in which the part can stay, or None if it must be read as floats."""
        format = self.source.format_of(self.prefix + part.name, transposed=part.transposed, outputs=part.outputs)
        if not format or self.quantization or self.dequantizes:
            return None
        return format if self.kernels.accepts(format) else None


def _width(parts: Iterable[WeightPart]) -> int:
    return sum(len(part.spans[0]) for part in parts)
