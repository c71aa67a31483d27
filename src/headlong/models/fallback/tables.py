"""Runs a traced model again over all of its positions, and tabulates what depends on them.

Only shapes are followed, so this is quick at any length. Every op must be the one that was traced, with the same
settings, and results in proportion. That rules out code that takes another path for a long sequence.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from headlong.models.fallback.graph import AttentionOp, ExpertsOp, Untraceable
from headlong.models.fallback.symbols import RowTensor, SymbolHandler, SymbolicTensor, derive_weights, run_on_meta
from headlong.models.fallback.tracer import (
    LENGTH,
    PlainOperand,
    TracedCall,
    describe_call,
    describe_op,
    pass_mask,
    total_size,
)


class Tabulator(SymbolHandler):
    def __init__(self, calls: Sequence[TracedCall], length: int, context: int, *, stretches: bool) -> None:
        """If it `stretches`, the first positions may be encoded otherwise than in a short sequence."""
        super().__init__(length, context)
        self.tables: list[Tensor] = []  # by number: float32 [length, width]. Equal ones are one object
        self._calls, self._stretches = deque(calls), stretches
        self._recent: deque[tuple[object, Tensor, Tensor]] = deque(maxlen=8)  # a layout, what has it, and its table

    def make_input(self, meta: Tensor) -> RowTensor:
        return RowTensor(meta)

    def dispatch(self, function: Any, arguments: dict[str, Any]) -> Any:
        if (mask := pass_mask(function, arguments)) is not None:
            return mask
        metas, leaves = run_on_meta(function, arguments), tree_leaves(arguments)
        call = self._expect(describe_call(function, arguments), total_size(metas))
        plain = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and not isinstance(x, SymbolicTensor)]
        self._require(plain == list(call.operands), call.name)
        for place, operand in call.operands.items():
            self._require(self._read(leaves[place], operand), call.name)
        if call.size is None:
            return derive_weights(function, arguments, metas)
        return arguments["self"] if function._schema.is_mutable else tree_map_only(Tensor, RowTensor, metas)

    def attend(self, op: AttentionOp, queries: Tensor, keys: Tensor, values: Tensor) -> RowTensor:
        return self._finish(op, (1, self.length, op.heads, op.shape.value_dim))

    def run_experts(self, op: ExpertsOp, x: Tensor, experts: Tensor, weights: Tensor) -> RowTensor:
        return self._finish(op, x.shape)

    def check_finished(self) -> None:
        self._require(not self._calls, "its last steps")

    def _finish(self, op: AttentionOp | ExpertsOp, shape: Sequence[int]) -> RowTensor:
        self._expect(describe_op(op), math.prod(shape))
        return RowTensor(torch.empty(shape, dtype=torch.float32, device="meta"))

    def _expect(self, description: tuple[str, str], size: int) -> TracedCall:
        self._require(bool(self._calls), description[0])
        call = self._calls.popleft()
        self._require(call[:2] == description, description[0])
        self._require(call.size is None or call.size * self.length == size * LENGTH, call.name)
        return call

    def _require(self, is_same: bool, name: str) -> None:
        if not is_same:
            raise Untraceable(f"computes otherwise for a sequence of {self.length} tokens than for {LENGTH} ({name})")

    def _read(self, x: Tensor, operand: PlainOperand) -> bool:
        """Notes a table. Returns whether `x` is what the trace took it for."""
        traced, axis, is_filled = operand
        if axis is None:
            return bool((x == traced).all()) if is_filled else torch.equal(x, traced)
        x, traced = x.movedim(axis, 0), traced.movedim(axis, 0)
        if x.shape != (self.length, *traced.shape[1:]):
            return False
        self.tables.append(self._table_of(x))
        count = min(self.length, LENGTH)
        return self._stretches or torch.allclose(x[:count].float(), traced[:count].float(), atol=1e-6)

    def _table_of(self, x: Tensor) -> Tensor:
        layout = x.data_ptr(), x.shape, x.stride(), x.dtype, x._version  # most models give each layer the same tensors
        if (table := next((table for own, _, table in self._recent if own == layout), None)) is None:
            fresh = x.reshape(self.length, -1).to(torch.float32, copy=True)
            distinct = {id(each): each for each in self.tables}.values()
            table = next((each for each in distinct if torch.equal(each, fresh)), fresh)
            self._recent.append((layout, x, table))  # holding `x` keeps its address from being reused
        return table
