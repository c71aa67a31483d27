"""The norms of a traced graph, with their weights, which an adapter may replace."""

from typing import NamedTuple

import torch

from headlong.kernels.data import Batch, Norm
from headlong.layers.norm import adapted_norm, register_norm
from headlong.layers.weights import Weights
from headlong.models.fallback.graph import Columns, ConstantOp, Formula, NormOp, RowGraph
from headlong.models.fallback.storage import TracedWeights


class TracedNorm(NamedTuple):
    norm: Norm
    columns: slice | None  # of `Adapters.norms`, if an adapter may replace it

    def for_batch(self, batch: Batch) -> Norm:
        return self.norm if self.columns is None else adapted_norm(self.norm, self.columns, batch)


class NormLoader:
    def __init__(self, graph: RowGraph, storage: TracedWeights, weights: Weights) -> None:
        self._graph, self._storage, self._weights = graph, storage, weights
        self._uses = graph.count_weights()

    def load(self, op: NormOp, size: int, *, by_group: bool = True) -> TracedNorm:
        """Unless `by_group`, it is for PyTorch: its weight spans all groups, and no adapter replaces it."""
        weight, bias = (x[:1] if by_group and x is not None and (x == x[0]).all() else x for x in (op.weight, op.bias))
        if weight is None:
            gains = torch.ones(size, dtype=torch.float32, device=self._weights.kernels.device)
        else:
            gains = self._storage.constant(self._graph, weight)
        norm = Norm(gains, None if bias is None else self._storage.constant(self._graph, bias), op.eps, op.centered)
        name, offset = self._stored(weight)
        module, _, leaf = name.rpartition(".")
        if not by_group or leaf != "weight" or (bias is not None and self._stored(bias) != (f"{module}.bias", 0)):
            return TracedNorm(norm, None)
        return TracedNorm(norm, register_norm(self._weights, module, norm, offset))

    def _stored(self, columns: Columns | None) -> tuple[str, float]:
        """The name of the weight that these are, in its own order and used nowhere else, and what is added to it."""
        if columns is None or not self._graph.whole(columns):
            return "", 0
        formula, offset = self._constant(columns).formula, 0.0
        if formula.function is torch.ops.aten.add.Tensor and formula.kwargs.keys() == {"self", "other"}:
            formula, offset = formula.kwargs["self"], formula.kwargs["other"]
        is_plain = isinstance(formula, Formula) and isinstance(offset, int | float) and self._uses[formula.name] == 1
        return (formula.name, offset) if is_plain else ("", 0)

    def _constant(self, columns: Columns) -> ConstantOp:
        op = self._graph.op_of(columns)
        assert isinstance(op, ConstantOp)
        return op
