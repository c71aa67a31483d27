"""A forward pass as a graph of ops, each of which does the same to every row.

A node's result is [rows, width], and every column of every node has a number of its own. An input is an array of those
numbers. So the graph has no views, copies or concatenations, and patterns need not look through any.
"""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from headlong.kernels.data import Activation, CacheShape, ClampedSwiGLU, GateActivation

Columns: TypeAlias = NDArray[np.int32]


class Untraceable(Exception):
    """The model does something that the graph cannot express. The message says what, with no subject."""


@dataclass(frozen=True, eq=False)
class Formula:
    """A tensor that depends on nothing but weights: one of them, or a function of other formulas."""

    name: str = ""  # in the model's state dict
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        parts = [each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Formula)]
        return [self.name] if self.name else list(dict.fromkeys(name for part in parts for name in part.names))

    def evaluate(self, weights: Mapping[str, Tensor]) -> Any:
        if self.function is None:
            return weights[self.name]
        args, kwargs = tree_map_only(Formula, lambda part: part.evaluate(weights), (self.args, self.kwargs))
        return self.function(*args, **kwargs)


class TokensOp(NamedTuple):
    """Each row's token."""


class TableOp(NamedTuple):
    """A function of the row's position alone, such as RoPE's cosines."""

    number: int


class ConstantOp(NamedTuple):
    """The same in every row."""

    formula: Formula
    value: float | None = None  # if it is one number, which no weight changes


class LookupOp(NamedTuple):
    """A row of a weight, by the input's one column."""

    name: str
    size: int
    scale: float = 1.0
    embeds_tokens: bool = False  # it is the token embedding, which a soft prompt replaces


class Factor(NamedTuple):
    """One projection of a `LinearOp`."""

    weight: Formula  # [width, in], or the reverse if `transposed`
    bias: Formula | None
    width: int
    transposed: bool = False


class LinearOp(NamedTuple):
    factors: tuple[Factor, ...]  # their results lie side by side
    exact: bool = False  # it feeds a choice, as a router does, and so is neither quantized nor rounded


class InputRef(NamedTuple):
    """Stands for a node's input among a PyTorch op's arguments."""

    number: int
    dtype: torch.dtype


class TorchOp(NamedTuple):
    """One of PyTorch's ops. Its results lie side by side.

    Inputs are [width] if it is pointwise. Otherwise they are [groups, ...], and it works within each group.
    """

    function: Any
    arguments: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return str(self.function.overloadpacket.__name__)


class NormOp(NamedTuple):
    """Normalizes each group of its input [groups, size]. The weight and bias are columns of constants, shaped alike."""

    eps: float
    centered: bool = False
    weight: Columns | None = None
    bias: Columns | None = None


class ActivationOp(NamedTuple):
    activation: Activation
    gated: bool = False


class GateOp(NamedTuple):
    activation: GateActivation


class ScaleOp(NamedTuple):
    factor: float


class AddOp(NamedTuple):
    """The sum of two inputs."""


class AttentionOp(NamedTuple):
    """Its input is the heads of the queries, keys and values, side by side."""

    heads: int
    shape: CacheShape
    scale: float
    window: int = 0
    soft_cap: float = 0.0
    sinks: Formula | None = None
    layer: int = 0
    rotations: Tensor | None = None
    norms: tuple[NormOp, NormOp] | None = None


class ExpertsOp(NamedTuple):
    """Its inputs are the row, the experts that it has chosen, and their weights."""

    gate_up: str
    down: str
    activation: Activation = "silu"
    clamped: ClampedSwiGLU | None = None
    biases: tuple[str, ...] = ()  # of both stacks, or of neither
    transposed: bool = False  # each expert's matrices are [in, out]
    interleaved: bool = False  # gates and ups alternate


RowOp: TypeAlias = (
    TokensOp | TableOp | ConstantOp | LookupOp | LinearOp | TorchOp | NormOp | ActivationOp | GateOp | ScaleOp
    | AddOp | AttentionOp | ExpertsOp
)  # fmt: skip


@dataclass(eq=False)
class RowNode:
    op: RowOp
    inputs: list[Columns]
    start: int  # the number of its first column
    width: int

    @property
    def columns(self) -> Columns:
        return np.arange(self.start, self.start + self.width, dtype=np.int32)


class RowGraph:
    def __init__(self) -> None:
        self.nodes: list[RowNode] = []  # in an order in which they can run
        self.output: Columns = np.empty(0, np.int32)
        self.layer_inputs: dict[int, Columns] = {}  # the hidden states that enter each layer
        self._numbered: list[RowNode] = []  # by their columns

    def add(self, op: RowOp, inputs: Iterable[Columns], width: int) -> RowNode:
        start = self._numbered[-1].start + self._numbered[-1].width if self._numbered else 0
        self.nodes.append(node := RowNode(op, list(inputs), start, width))
        self._numbered.append(node)
        return node

    def copy(self) -> "RowGraph":
        graph, twins = RowGraph(), {node: dataclasses.replace(node) for node in self._numbered}
        graph.nodes, graph._numbered = [twins[node] for node in self.nodes], list(twins.values())
        graph.output, graph.layer_inputs = self.output, self.layer_inputs
        return graph

    def source(self, columns: Columns) -> RowNode | None:
        """The node that has all of these columns, if one does."""
        node = self._node_at(int(columns.min()))
        return node if columns.max() < node.start + node.width else None

    def op_of(self, columns: Columns) -> RowOp | None:
        return node.op if (node := self.source(columns)) else None

    def sources(self, columns: Columns) -> Iterator[tuple[RowNode, NDArray[np.bool_]]]:
        """Each node that has some of these columns, in their order, and a mask of those."""
        left = np.ones(columns.shape, bool)
        while left.any():
            node = self._node_at(int(columns.flat[left.argmax()]))
            own = (columns >= node.start) & (columns < node.start + node.width)
            left &= ~own
            yield node, own

    def parents(self, node: RowNode) -> list[RowNode]:
        return list(dict.fromkeys(parent for columns in node.inputs for parent, _ in self.sources(columns)))

    def whole(self, columns: Columns) -> RowNode | None:
        """The node whose result these columns are, in its own order."""
        node = self.source(columns)
        return node if node and columns.size == node.width and is_run(columns) else None

    def prune(self) -> None:
        """Drops the nodes that the output does not depend on."""
        needed = {node for node, _ in self.sources(self.output)}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(self.parents(node))
            else:
                node.inputs = []
        self.nodes = [node for node in self.nodes if node in needed]

    def redirect(self, starts: Mapping[RowNode, int]) -> None:
        """Whatever reads these nodes then reads the columns from those starts on."""

        def moved(columns: Columns) -> Columns:
            for node, own in list(self.sources(columns)):
                if node in starts:
                    columns = np.where(own, columns + (starts[node] - node.start), columns)
            return columns

        for node in self.nodes:
            node.inputs = [*map(moved, node.inputs)]
        self.output = moved(self.output)

    def count_weights(self) -> Counter[str]:
        """How many ops read each weight."""
        return Counter(name for node in self.nodes for formula in self._formulas(node.op) for name in formula.names)

    def _formulas(self, op: RowOp | None) -> list[Formula]:
        match op:
            case ConstantOp():
                return [op.formula]
            case LookupOp():
                return [Formula(op.name)]
            case ExpertsOp():
                return [Formula(name) for name in (op.gate_up, op.down, *op.biases)]
            case LinearOp():
                return [formula for factor in op.factors for formula in (factor.weight, factor.bias) if formula]
            case NormOp():
                constants = [self.op_of(own) for own in (op.weight, op.bias) if own is not None]
                return [formula for own in constants for formula in self._formulas(own)]
            case AttentionOp():
                of_norms = [formula for norm in op.norms or () for formula in self._formulas(norm)]
                return [op.sinks, *of_norms] if op.sinks else of_norms
        return []

    def _node_at(self, column: int) -> RowNode:
        return self._numbered[bisect.bisect(self._numbered, column, key=lambda node: node.start) - 1]


def is_run(columns: Columns) -> bool:
    return bool((np.diff(columns.ravel()) == 1).all())
