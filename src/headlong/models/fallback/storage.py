"""Declares the weights of a traced graph, under the names that the checkpoint has for them."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from msgspec.structs import replace
from torch import Tensor

from headlong.kernels.data import Batch, ExpertMLPs, Routes
from headlong.kernels.weights import Matrix
from headlong.layers.block import Layer
from headlong.layers.experts import adapters_for
from headlong.layers.linear import Embedding, Linear
from headlong.layers.weights import ExpertsPart, Shapes, WeightPart, Weights
from headlong.models.fallback.graph import (
    Columns,
    ConstantOp,
    ExpertsOp,
    Factor,
    Formula,
    LinearOp,
    RowGraph,
    Untraceable,
)
from headlong.types.adapters import ExpertsTarget
from headlong.types.errors import ModelError

logger = logging.getLogger(__name__)

RoutedLayer: TypeAlias = Callable[[Tensor, Routes, Batch], Tensor]


class TensorOrigin(NamedTuple):
    """Where a checkpoint has one of the tensors of transformers' model."""

    shapes: Shapes
    convert: Callable[..., Tensor] | None = None  # from those tensors, unless it is the only one as it stands
    experts: Sequence[Sequence[str]] = ()  # for a stack of experts, the matrices that each one joins
    transposed: bool = False  # each of those experts is the transpose of the model's


class TracedWeights:
    """Methods take the names in the model's state dict, and declare what is used twice only once."""

    def __init__(self, weights: Weights, shapes: Shapes, origins: Mapping[str, TensorOrigin]) -> None:
        self._weights, self._shapes, self._origins = weights, shapes, origins
        self._linears: dict[object, Layer] = {}
        self._embeddings: dict[tuple[str, float], Embedding] = {}
        self._experts: dict[ExpertsOp, RoutedLayer] = {}

    def stored_name(self, name: str) -> str | None:
        """None if the tensor has to be converted."""
        origin = self._origin(name)
        return None if origin.convert or origin.experts else next(iter(origin.shapes))

    def stored_module(self, factor: Factor) -> str | None:
        """The layer that the checkpoint has for a projection, if it has one with the usual `weight` and `bias`."""
        name = factor.weight.name and self.stored_name(factor.weight.name)
        if not name or not name.endswith(".weight"):
            return None
        module, bias = name.removesuffix(".weight"), factor.bias
        return module if bias is None or (bias.name and self.stored_name(bias.name) == f"{module}.bias") else None

    def tensor(self, formula: Formula, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device=self._weights.kernels.device)
        self._declare(self._weights, out, Formula("", torch.reshape, (formula, shape)))
        return out

    def constant(self, graph: RowGraph, columns: Columns) -> Tensor:
        """Float32 [columns], all of one `ConstantOp`."""
        node = graph.source(columns)
        assert node is not None and isinstance(node.op, ConstantOp)
        places = torch.from_numpy(columns.ravel() - node.start)
        return self.tensor(Formula("", lambda x: x.flatten()[places], (node.op.formula,)), columns.size)

    def linear(self, op: LinearOp, in_features: int) -> Layer:
        key = op.exact, *((factor.weight.name or factor.weight, factor.transposed) for factor in op.factors)
        key += tuple(factor.bias and (factor.bias.name or factor.bias) for factor in op.factors)
        if key not in self._linears:
            weights = self._weights.exact if op.exact else self._weights
            make = self._stored_linear if self.stored_module(op.factors[0]) else self._computed_linear
            self._linears[key] = make(weights, op, in_features)
        return self._linears[key]

    def embedding(self, name: str, scale: float = 1.0, *, exact: bool = False) -> Embedding:
        stored = self.stored_name(name)
        if not stored or not stored.endswith(".weight"):
            raise Untraceable(f"its table {name} is not stored as it is used")
        if (stored, scale) not in self._embeddings:
            weights = (self._weights.exact if exact else self._weights) / stored.removesuffix(".weight")
            rows, width = self._shapes[name]
            self._embeddings[stored, scale] = Embedding(weights, rows, width, scale)
        return self._embeddings[stored, scale]

    def experts(self, op: ExpertsOp) -> RoutedLayer:
        if op not in self._experts:
            self._experts[op] = self._load_experts(op)
        return self._experts[op]

    def _load_experts(self, op: ExpertsOp) -> RoutedLayer:
        """A `Checkpoint` that is told of interleaved gates and ups shows them apart, and the gates then come first."""
        if op.interleaved and not (op.transposed and self._origin(op.gate_up).experts):
            raise Untraceable(f"{op.gate_up} interleaves gates and ups, and is not stored as gpt-oss's is")
        kernels, registered = self._weights.kernels, self._weights.experts
        gate_up, down = (self._stack(name, transposed=op.transposed) for name in (op.gate_up, op.down))
        home = kernels.expert_kernels.device
        biases = [torch.empty(self._shapes[name], dtype=torch.float32, device=home) for name in op.biases]
        for name, out in zip(op.biases, biases, strict=True):
            self._declare(self._weights, out, Formula(name))
        mlps, number = ExpertMLPs(gate_up, down, op.activation, op.clamped, *biases), len(registered)
        names = ("gate_proj",) * mlps.gated + ("up_proj", "down_proj")
        sizes = len(down.data), down.out_features, down.in_features
        target = ExpertsTarget(op.down.rpartition(".")[0], *sizes, names, kernels.expert_kernels is not kernels)
        registered.append(ExpertsPart(target, range(down.in_features), router=None))
        return lambda x, routes, batch: kernels.apply_experts(
            x, routes, mlps, lambda: None, adapters_for(batch, number)
        )

    def _stack(self, name: str, *, transposed: bool) -> Matrix:
        origin, weights, (count, *shape) = self._origin(name), self._weights.of_experts, self._shapes[name]
        width, depth = shape[::-1] if transposed else shape
        transposed ^= origin.transposed
        if origin.experts and len(origin.experts) != count:
            raise Untraceable(f"the checkpoint has {len(origin.experts)} experts for {name}, and config.json {count}")
        if origin.experts and not transposed:
            return weights.stack([[WeightPart(own, (width // len(x), depth)) for own in x] for x in origin.experts])
        stack, prepare = _allocate(weights, origin.shapes, width, depth, count)

        def read(expert: int, *tensors: Tensor) -> Tensor:
            x = torch.cat(tensors) if origin.experts else (origin.convert or torch.detach)(*tensors)[expert]
            x = x.T if transposed else x
            if x.shape != (width, depth):
                raise ModelError(f"the checkpoint's experts for {name} do not have the shape that config.json implies")
            return prepare(x)

        for expert in range(count):
            shapes = {own: origin.shapes[own] for own in origin.experts[expert]} if origin.experts else origin.shapes
            weights.declare(stack.member(expert), shapes, functools.partial(read, expert))
        return stack

    def _stored_linear(self, weights: Weights, op: LinearOp, in_features: int) -> Layer:
        factors = {str(self.stored_module(factor)): factor for factor in op.factors}
        widths = {module: factor.width for module, factor in factors.items()}
        biased = [module for module, factor in factors.items() if factor.bias]
        linear = Linear(weights, in_features, widths, bias=biased, transposed=op.factors[0].transposed, wide=op.exact)
        for index, factor in enumerate(op.factors, start=linear.first_target):  # PEFT saves the model's own names
            projection = weights.projections[index]
            target = replace(projection.target, name=factor.weight.name.removesuffix(".weight"))
            weights.projections[index] = projection._replace(target=target)
        return linear

    def _computed_linear(self, weights: Weights, op: LinearOp, in_features: int) -> Layer:
        """For a weight that the checkpoint does not hold as it is used. It takes no adapter."""
        [(weight, bias, width, transposed)], kernels = op.factors, weights.kernels
        weight = Formula("", torch.t, (weight,)) if transposed else weight
        stack, prepare = _allocate(weights, self._stored_shapes(weight), width, in_features, 1)
        self._declare(weights, matrix := stack.member(0), Formula("", prepare, (weight,)))
        biases = self.tensor(bias, width, dtype=kernels.dtype) if bias else None
        product = kernels.linear_wide if op.exact else kernels.linear

        def multiply(x: Tensor, batch: Batch) -> Tensor:
            return product(x, matrix, biases)

        return multiply

    def _declare(self, weights: Weights, out: Tensor | Matrix, formula: Formula) -> None:
        shapes, origins = self._stored_shapes(formula), {name: self._origin(name) for name in formula.names}

        def evaluate(*tensors: Tensor) -> Tensor:
            stored = {name: x.float() for name, x in zip(shapes, tensors, strict=True)}
            values = {name: _convert(origin, stored) for name, origin in origins.items()}
            result: Tensor = formula.evaluate(values)
            return result

        if shapes:
            weights.declare(out, shapes, evaluate)
        elif isinstance(out, Tensor):  # no checkpoint has any part in it
            out.copy_(evaluate())
        else:
            weights.kernels.fill_matrix(out, 0, evaluate())

    def _stored_shapes(self, formula: Formula) -> Shapes:
        return {own: shape for name in formula.names for own, shape in self._origin(name).shapes.items()}

    def _origin(self, name: str) -> TensorOrigin:
        """A tensor that the checkpoint lacks is asked for by its own name, and so is reported as missing."""
        return self._origins.get(name) or TensorOrigin({name: self._shapes[name]})


def _allocate(
    weights: Weights, sources: Shapes, width: int, depth: int, count: int
) -> tuple[Matrix, Callable[[Tensor], Tensor]]:
    """A stack that will be computed from these tensors, and the function that readies a result for it."""
    kernels, dtype = weights.kernels, weights.dtype_for(sources) if sources else weights.dtype or torch.float32
    quantized = (name for name in sources if weights.source.format_of(name, transposed=False))
    if not weights.quantization and not weights.dequantizes and (name := next(quantized, None)):
        logger.warning("%s is dequantized, as transformers converts it while loading", name)
    format = kernels.quantizations[weights.quantization] if weights.quantization else dtype
    return kernels.allocate_matrix(width, range(depth), format, (count,)), lambda x: x.to(kernels.device, dtype)


def _convert(origin: TensorOrigin, stored: Mapping[str, Tensor]) -> Tensor:
    if origin.experts:
        stack = torch.stack([torch.cat([stored[name] for name in parts]) for parts in origin.experts])
        return stack.mT if origin.transposed else stack
    tensors = [stored[name] for name in origin.shapes]
    return origin.convert(*tensors) if origin.convert else tensors[0]
