"""Tensors without values, on which transformers' code runs. Every op on one goes to the active `SymbolHandler`.

Whatever depends on neither tokens nor weights, such as positions and RoPE's angles, stays an ordinary tensor.
"""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from headlong.models.fallback.graph import AttentionOp, ExpertsOp, Formula, Untraceable

active: ContextVar["SymbolHandler"] = ContextVar("active")


class SymbolicTensor(Tensor):
    """It claims to be on the CPU. `meta` has its shape, strides and dtype."""

    meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor) -> Self:
        layout = {"strides": meta.stride(), "storage_offset": meta.storage_offset()}
        symbol: Self = Tensor._make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device="cpu", **layout)  # type: ignore[arg-type]
        symbol.meta = meta
        return symbol

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        names = [argument.name for argument in function._schema.arguments]
        return active.get().dispatch(function, {**dict(zip(names, args, strict=False)), **(kwargs or {})})


class RowTensor(SymbolicTensor):
    """It depends on the tokens."""

    cells: Tensor  # int64, and shared with its views: for each element of its storage, where that came from

    @property
    def codes(self) -> Tensor:
        return self.cells.as_strided(self.shape, self.stride(), self.storage_offset())


class WeightTensor(SymbolicTensor):
    """It depends on weights, and not on the tokens."""

    formula: Formula
    base: "WeightTensor | None" = None  # the weight of which it is a view

    @classmethod
    def of(cls, meta: Tensor, formula: Formula) -> Self:
        weight = cls(meta)
        weight.formula = formula
        return weight


class MaskReach(NamedTuple):
    """What an attention mask lets a token see."""

    window: int = 0
    limit: int = 0  # if set, the mask is causal only within this many tokens


class MaskTensor(SymbolicTensor):
    reach: MaskReach | None  # None if it is not causal, which matters only if attention is given it


class SymbolHandler(ABC):
    def __init__(self, length: int, context: int) -> None:
        """It runs a sequence of `length` tokens, for a model that takes up to `context`."""
        self.length, self.context = length, context

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        token = active.set(self)
        try:
            with torch.inference_mode(False), torch.no_grad():  # inference mode would leave ops undecomposed
                yield
        finally:
            active.reset(token)

    @abstractmethod
    def make_input(self, meta: Tensor) -> RowTensor:
        """`meta` is [1, length, ...]."""

    @abstractmethod
    def dispatch(self, function: Any, arguments: dict[str, Any]) -> Any: ...

    @abstractmethod
    def attend(self, op: AttentionOp, queries: Tensor, keys: Tensor, values: Tensor) -> RowTensor:
        """From [1, heads, length, dim] to [1, length, heads, dim]."""

    @abstractmethod
    def run_experts(self, op: ExpertsOp, x: Tensor, experts: Tensor, weights: Tensor) -> RowTensor:
        """Each is [length, any]."""


def name_of(function: Any) -> str:
    return str(function.overloadpacket.__name__)


def run_on_meta(function: Any, arguments: Mapping[str, Any]) -> Any:
    """Gives the shapes of an op's results."""
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(function.tags)
    if name_of(function) == "index":
        needs_values = {x.dtype for x in arguments["indices"] if x is not None} & {torch.bool}
    if needs_values:
        raise Untraceable(f"takes steps that depend on a tensor's values ({name_of(function)})")
    metas = tree_map_only(Tensor, lambda x: x.meta if isinstance(x, SymbolicTensor) else x.to("meta"), dict(arguments))
    return function(**metas | ({"device": torch.device("meta")} if "device" in metas else {}))


def derive_weights(function: Any, arguments: Mapping[str, Any], metas: Any) -> Any:
    """The results of an op whose only symbols are weights."""
    if function._schema.is_mutable:
        raise Untraceable(f"changes a weight in place, or writes one into a tensor ({name_of(function)})")
    formula = Formula("", function, (), tree_map_only(WeightTensor, lambda x: x.formula, dict(arguments)))
    if not isinstance(metas, Tensor):
        return [WeightTensor.of(meta, Formula("", operator.getitem, (formula, i))) for i, meta in enumerate(metas)]
    result = WeightTensor.of(metas, formula)
    if function.is_view or name_of(function) == "_unsafe_view":
        result.base = arguments["self"] if arguments["self"].formula.name else arguments["self"].base
    return result
