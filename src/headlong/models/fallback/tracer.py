"""Builds the graph of a forward pass over a few tokens, and proves that they meet only in attention.

Each element of a `RowTensor` carries a code: the column that it holds, and the row that it belongs to. An op that only
moves elements is run on the codes. Any other op must find one row in all that it combines, and the same columns for
every row. That rules out convolutions, scans, shifts and attention of the model's own, however they are written.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from headlong.models.fallback.graph import (
    AttentionOp,
    Columns,
    ConstantOp,
    ExpertsOp,
    Factor,
    Formula,
    InputRef,
    LinearOp,
    LookupOp,
    NormOp,
    RowGraph,
    RowNode,
    RowOp,
    TableOp,
    TokensOp,
    TorchOp,
    Untraceable,
)
from headlong.models.fallback.symbols import (
    MaskTensor,
    RowTensor,
    SymbolHandler,
    SymbolicTensor,
    WeightTensor,
    derive_weights,
    name_of,
    run_on_meta,
)

Codes: TypeAlias = NDArray[np.int64]  # column * 8 + row

LENGTH = 5
_ANY_ROW = 7  # a constant's

_MOVES = {"clone", "_unsafe_view", "cat", "stack", "repeat", "flip", "index", "index_select", "constant_pad_nd"}
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": math.nan}  # as `new_zeros` or as `zeros_like`
_POINTWISE = {"_to_copy", "masked_fill", "gelu", "softplus", "floor_divide", "rsub", "where"}  # not all have the tag
_ALONG_A_DIMENSION = {
    *("sum", "mean", "var", "std", "amax", "amin", "max", "min", "argmax", "any", "all", "linalg_vector_norm"),
    *("_softmax", "_log_softmax", "logsumexp", "cumsum", "topk", "sort", "gather", "scatter", "scatter_add", "glu"),
}
_OVERFLOWING = {"mul", "pow", "bitwise_xor", "bitwise_left_shift", "__lshift__"}  # integers are held as float32
_MIXES = "mixes tokens outside attention"


class PlainOperand(NamedTuple):
    """An ordinary tensor that met a symbol, and how it was read."""

    value: Tensor
    axis: int | None = None  # the axis of positions, if it became a table
    is_filled: bool = False  # only its one value mattered, and not its shape


class TracedCall(NamedTuple):
    """What must be the same for a longer sequence."""

    name: str
    settings: str
    size: int | None  # of the results, if they depend on the tokens
    operands: dict[int, PlainOperand]  # by their places among the leaves of the arguments


def describe_call(function: Any, arguments: dict[str, Any]) -> tuple[str, str]:
    """An op's name, and those of its settings that cannot be sizes."""
    name = name_of(function)
    has_sizes = function.is_view or name in _MOVES or name.startswith("new_")
    settings = [x for x in tree_leaves(arguments) if not isinstance(x, Tensor) and not (has_sizes and type(x) is int)]
    return name, repr(settings)


def describe_op(op: AttentionOp | ExpertsOp) -> tuple[str, str]:
    return type(op).__name__, repr([field for field in op if not isinstance(field, Formula)])


def total_size(results: Any) -> int:
    return sum(x.numel() for x in tree_leaves(results))


def pass_mask(function: Any, arguments: dict[str, Any]) -> MaskTensor | None:
    """The mask among an op's arguments, if there is one. The op must leave it as it is."""
    mask = next((x for x in tree_leaves(arguments) if isinstance(x, MaskTensor)), None)
    if mask is not None:
        keeps = name_of(function) in ("slice", "alias", "expand", "_to_copy", "clone")
        if not keeps or run_on_meta(function, arguments).shape != mask.shape:
            raise Untraceable(f"reads or changes its attention mask ({name_of(function)})")
        twin = MaskTensor(mask.meta)
        twin.reach = mask.reach
        return twin
    return None


class RowTracer(SymbolHandler):
    def __init__(self, context: int) -> None:
        super().__init__(LENGTH, context)
        self.graph, self.calls = RowGraph(), list[TracedCall]()
        self.context_limit = context  # within which every mask is causal, or a window
        self.layer, self.num_layers = 0, 1  # the first is the one that is running
        self._plain: dict[int, PlainOperand] = {}  # of the op in hand, by id
        self._tables: list[tuple[RowNode, int]] = []  # those that it has added, each with its tensor's id
        self._num_tables = 0
        self._known: dict[object, RowNode] = {}  # so that what is computed twice has one node

    def make_input(self, meta: Tensor) -> RowTensor:
        return _wrap(meta, _codes_of(self.graph.add(TokensOp(), [], meta.numel() // LENGTH)))

    def columns_of(self, x: Tensor) -> Columns:
        """`x` is [1, length, width], with its rows in order."""
        if not isinstance(x, RowTensor) or x.shape[:-1] != (1, LENGTH):
            raise Untraceable("does not give one result for each token")
        return self._in_order([x.codes.numpy()[0]])[0]

    def dispatch(self, function: Any, arguments: dict[str, Any]) -> Any:
        if (mask := pass_mask(function, arguments)) is not None:
            return mask
        name, leaves = name_of(function), tree_leaves(arguments)
        metas, self._plain, self._tables = run_on_meta(function, arguments), {}, []
        if name in ("embedding", "index", "index_select") and (lookup := self._look_up(arguments, metas)) is not None:
            results = lookup
        elif any(isinstance(x, RowTensor) for x in leaves):
            try:
                results = self._trace(function, arguments, metas)
            except Untraceable as error:
                raise Untraceable(f"{error} ({name})") from None
        elif name == "clone" and (repeated := self._repeat_for_rows(arguments["self"])) is not None:
            results = _wrap(metas, repeated)
        else:
            results = derive_weights(function, arguments, metas)
        plain = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and not isinstance(x, SymbolicTensor)}
        operands = {i: self._plain.get(id(x)) or PlainOperand(x.clone()) for i, x in plain.items()}
        for place, operand in operands.items():  # tables are numbered in the order of the calls and their operands
            if operand.axis is not None:
                for node in (node for node, own in self._tables if own == id(plain[place])):
                    node.op = TableOp(self._num_tables)
                self._num_tables += 1
        size = total_size(metas) if isinstance(tree_leaves(results)[0], RowTensor) else None
        self.calls.append(TracedCall(*describe_call(function, arguments), size, operands))
        return results

    def attend(self, op: AttentionOp, queries: Tensor, keys: Tensor, values: Tensor) -> RowTensor:
        parts = [self._codes(x)[0].swapaxes(0, 1) for x in (queries, keys, values)]  # [length, heads, dim]
        if padding := op.shape.key_dim - keys.shape[3]:
            parts[:2] = [np.pad(x, ((0, 0), (0, 0), (0, padding)), constant_values=self._fill(0)) for x in parts[:2]]
        inputs = self._in_order([np.concatenate([part.reshape(LENGTH, -1) for part in parts], axis=1)])
        out = self._finish(op, inputs, (1, LENGTH, op.heads, op.shape.value_dim))
        self.graph.nodes[-1].op = op._replace(layer=self.layer)
        return out

    def run_experts(self, op: ExpertsOp, x: Tensor, experts: Tensor, weights: Tensor) -> RowTensor:
        return self._finish(op, self._in_order([self._codes(each) for each in (x, experts, weights)]), x.shape)

    def _finish(self, op: AttentionOp | ExpertsOp, inputs: list[Columns], shape: Sequence[int]) -> RowTensor:
        self.calls.append(TracedCall(*describe_op(op), math.prod(shape), {}))
        node = self.graph.add(op, inputs, math.prod(shape) // LENGTH)
        return _wrap(torch.empty(shape, dtype=torch.float32, device="meta"), _codes_of(node))

    def _trace(self, function: Any, arguments: dict[str, Any], metas: Any) -> Any:
        name = name_of(function)
        if any(meta.is_complex() for meta in tree_leaves(metas)):
            raise Untraceable("computes with complex numbers")
        if function.is_view:
            return tree_map_only(Tensor, functools.partial(_view_of, arguments["self"]), metas)
        if not function._schema.is_mutable:
            results = self._compute(function, arguments, metas)
            return _wrap(metas, results[0]) if isinstance(metas, Tensor) else tuple(map(_wrap, metas, results))
        if not isinstance(x := arguments.get("self"), RowTensor) or torch.Tag.inplace_view in function.tags:
            raise Untraceable("writes in place to a tensor that cannot be followed")
        if name == "copy_" and _keeps_values(arguments["src"].dtype, x.dtype):
            codes = np.broadcast_to(self._codes(arguments["src"]), x.shape)
        elif name in ("zero_", "fill_") and not isinstance(value := arguments.get("value", 0), SymbolicTensor):
            codes = self._fill_like(x, float(value))
        elif name == "index_put_" and len(at := arguments["indices"]) == 1 and at[0].dtype is torch.bool:
            if arguments["values"].numel() > 1 or at[0].shape != x.shape or arguments.get("accumulate"):
                raise Untraceable("takes steps that depend on a tensor's values")
            choice = {"condition": at[0], "self": arguments["values"], "other": x}
            [codes] = self._compute(torch.ops.aten.where.self, choice, metas)
        else:
            twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), function._overloadname, None)
            [codes] = self._compute(twin or function, arguments, metas)
        x.codes.numpy()[...] = codes.reshape(x.shape)
        return x

    def _compute(self, function: Any, arguments: dict[str, Any], metas: Any) -> list[Codes]:
        name = name_of(function)
        if (kind := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            x, value = arguments["self"], arguments.get("fill_value", _FILLS[kind])
            return [self._fill_like(x, value) if name.endswith("_like") else np.full(metas.shape, self._fill(value))]
        if name == "_to_copy" and _keeps_values(arguments["self"].dtype, metas.dtype):
            return [self._codes(arguments["self"])]
        if name in _MOVES:
            return [self._move(function, arguments)]
        if name in ("mm", "addmm", "bmm"):
            return [self._multiply(function, arguments)]
        if name == "native_layer_norm":
            return [self._layer_norm(arguments), *(np.full(meta.shape, self._fill(math.nan)) for meta in metas[1:])]
        if name in _ALONG_A_DIMENSION and "other" not in arguments:
            return self._along(function, arguments, tree_leaves(metas))
        if (name in _POINTWISE or torch.Tag.pointwise in function.tags) and not function._schema.is_mutable:
            has_mask = any(isinstance(x, Tensor) and x.dtype is torch.bool for x in arguments.values())
            if name in _OVERFLOWING and not metas.is_floating_point() and not has_mask:
                raise Untraceable("computes with integers that may be large")
            return [self._pointwise(function, arguments, metas.shape)]
        raise Untraceable(_MIXES if name == "convolution" else "uses an op that is not known to keep tokens apart")

    def _move(self, function: Any, arguments: dict[str, Any]) -> Codes:
        if any(isinstance(x, SymbolicTensor) for x in tree_leaves([arguments.get("indices"), arguments.get("index")])):
            raise Untraceable("picks elements by indices that depend on the tokens")
        moved = {key: arguments[key] for key in ("self", "tensors") if key in arguments}
        moved = tree_map_only(Tensor, lambda x: torch.from_numpy(self._codes(x).copy()), moved)
        if name_of(function) == "constant_pad_nd":
            moved["value"] = self._fill(arguments.get("value", 0))
        codes: Codes = function(**arguments | moved).numpy()
        return codes

    def _pointwise(self, function: Any, arguments: dict[str, Any], shape: Sequence[int]) -> Codes:
        tensors = [x for x in arguments.values() if isinstance(x, Tensor)]
        known = (np.broadcast_to(x.codes.numpy() & 7, shape) for x in tensors if isinstance(x, RowTensor))
        rows = functools.reduce(np.minimum, known)
        operands = [np.broadcast_to(self._broadcast(x, rows), shape).ravel() for x in tensors]
        return self._emit(_torch_op(function, arguments), operands, 1)

    def _broadcast(self, x: Tensor, rows: Codes) -> Codes:
        """The codes of an operand that is broadcast against elements of these rows."""
        if isinstance(x, RowTensor):
            return self._codes(x)
        axes = [axis for axis in range(-x.ndim, 0) if x.shape[axis] > 1 and np.diff(rows, axis=axis).any()]
        if not axes:
            return self._constant(x)
        if isinstance(x, WeightTensor) and all(x.stride(axis) == 0 for axis in axes):
            return self._codes(x)
        if isinstance(x, WeightTensor) or len(axes) > 1 or x.shape[axes[0]] != LENGTH:
            raise Untraceable("uses positions in a way that cannot be tabulated")
        return self._table(x, axes[0])

    def _along(self, function: Any, arguments: dict[str, Any], metas: list[Tensor]) -> list[Codes]:
        tensors = [x for x in arguments.values() if isinstance(x, Tensor)]
        schema = {argument.name: argument.default_value for argument in function._schema.arguments}
        given, ndim = arguments.get("dim", schema.get("dim")), tensors[0].ndim
        if given is None or given == []:
            raise Untraceable(_MIXES)
        axes = sorted(axis % ndim for axis in tree_leaves(given))
        last = list(range(-len(axes), 0))
        moved = [np.moveaxis(self._codes(x), axes, last) for x in tensors]
        outer = moved[0].shape[: -len(axes)]
        if any(x.shape[: -len(axes)] != outer for x in moved):
            raise Untraceable(_MIXES)
        settings = {"dim": -1 if isinstance(given, int) else (-1,)} | ({"keepdim": True} if "keepdim" in schema else {})
        count, size = math.prod(outer), metas[0].numel() // math.prod(outer)
        operands = [x.reshape(count, -1) for x in moved]
        codes = self._emit(_torch_op(function, arguments | settings), operands, size * len(metas))
        parts = np.split(codes, len(metas), axis=1)
        return [np.moveaxis(x.reshape(*outer, size), -1, axes[0]) if size > 1 else x for x in parts]

    def _layer_norm(self, arguments: dict[str, Any]) -> Codes:
        size = math.prod(arguments["normalized_shape"])
        groups = self._codes(arguments["input"]).reshape(-1, size)
        if any(isinstance(arguments[key], RowTensor) for key in ("weight", "bias")):
            raise Untraceable(_MIXES)
        weight, bias = (
            None if x is None else np.tile(self._constant(x).ravel() >> 3, (len(groups) // LENGTH, 1)).astype(np.int32)
            for x in (arguments["weight"], arguments["bias"])
        )
        return self._emit(NormOp(arguments["eps"], True, weight, bias), [groups], size)

    def _multiply(self, function: Any, arguments: dict[str, Any]) -> Codes:
        x, weight = arguments.get("mat1", arguments["self"]), arguments["mat2"]
        bias = arguments["self"] if "mat1" in arguments else None
        if isinstance(weight, RowTensor):  # a small product within each row, or else attention of the model's own
            if x.ndim == 2:
                raise Untraceable(_MIXES)
            operands = [self._codes(x), self._codes(weight)]
            return self._emit(_torch_op(function, arguments), operands, x.shape[1] * weight.shape[2])
        if weight.ndim == 3 and len(weight) > 1 and weight.stride(0):
            raise Untraceable("multiplies by a stack of weights, outside transformers' interface for experts")
        depth, width = weight.shape[-2:]
        is_plain_sum = arguments.get("alpha", 1) == arguments.get("beta", 1) == 1
        if not is_plain_sum or isinstance(bias, RowTensor) or (bias is not None and bias.shape != (width,)):
            raise Untraceable("uses a form of product that is not supported")
        factor = _factor(weight, None if bias is None else _formula_of(bias))
        order, [groups] = self._align([self._codes(x).reshape(-1, depth)])
        codes = np.empty((order.size, width), np.int64)
        for own, columns in zip(order.T, groups, strict=True):
            codes[own] = _codes_of(self.graph.add(LinearOp((factor,)), [columns], width))
        return codes

    def _look_up(self, arguments: dict[str, Any], meta: Tensor) -> RowTensor | None:
        """For rows of a weight, by tokens or by positions. None for any other indexing."""
        table = arguments["weight" if "weight" in arguments else "self"]
        indices = arguments.get("indices", arguments.get("index"))
        index, *others = indices if isinstance(indices, list | tuple) else [indices]
        if isinstance(table, RowTensor) or index is None or others or arguments.get("dim", 0):
            return None
        if isinstance(index, RowTensor):
            codes = self._codes(index)
        elif not isinstance(index, SymbolicTensor) and index.numel() == LENGTH == max(index.shape):
            codes = self._table(index, index.shape.index(LENGTH))
        else:
            return None
        if table.ndim == 1:
            gather = _torch_op(torch.ops.aten.gather.default, {"self": table, "dim": -1, "index": index.meta.long()})
            choices = codes.reshape(-1, codes.size // LENGTH)
            values = np.broadcast_to(self._constant(table), (LENGTH, len(table)))
            return _wrap(meta, self._emit(gather, [values, choices], choices.shape[1]))
        stored = table if isinstance(table, WeightTensor) and table.formula.name else getattr(table, "base", None)
        if stored is None or stored.ndim != 2 or (stored.shape, stored.stride()) != (table.shape, table.stride()):
            raise Untraceable("looks up rows of a table that is not one of its weights")
        if codes.size != LENGTH:
            raise Untraceable("looks up several rows of a table for each token")
        return _wrap(meta, self._emit(LookupOp(stored.formula.name, len(table)), [codes.ravel()], table.shape[1]))

    def _repeat_for_rows(self, x: Tensor) -> Codes | None:
        """For a weight that `expand` has repeated for each token."""
        axes = [axis for axis, size in enumerate(x.shape) if size == LENGTH and not x.stride(axis)]
        if len(axes) != 1:
            return None
        return self._constant(x) - _ANY_ROW + np.arange(LENGTH).reshape(-1, *[1] * (x.ndim - 1 - axes[0]))

    def _codes(self, x: Tensor) -> Codes:
        if isinstance(x, RowTensor):
            codes: Codes = x.codes.numpy()
            return codes
        if isinstance(x, WeightTensor) or LENGTH not in x.shape:
            return self._constant(x)
        if (x != x.flatten()[0]).any():
            raise Untraceable("uses positions in a way that cannot be tabulated")
        self._plain[id(x)] = PlainOperand(x.flatten()[0].clone(), is_filled=True)
        return np.full(x.shape, self._fill(x.flatten()[0].item()))

    def _constant(self, x: Tensor) -> Codes:
        if not isinstance(x, WeightTensor) and x.numel() == 1:
            return np.full(x.shape, self._fill(x.item()))
        distinct = tuple(slice(None if stride else 1) for stride in x.stride())  # of what `expand` has repeated
        shape = [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
        formula = _formula_of(x)
        if shape != list(x.shape):
            formula = Formula("", lambda whole: whole[distinct], (formula,))
        node = self.graph.add(ConstantOp(formula), [], math.prod(shape))
        return np.broadcast_to(node.columns.astype(np.int64).reshape(shape) * 8 + _ANY_ROW, x.shape)

    def _fill(self, value: float) -> int:
        if (key := repr(float(value))) not in self._known:
            formula = Formula("", torch.tensor, (float(value),), {"dtype": torch.float32})
            self._known[key] = self.graph.add(ConstantOp(formula, value), [], 1)
        return self._known[key].start * 8 + _ANY_ROW

    def _fill_like(self, x: Tensor, value: float) -> Codes:
        return self._fill(value) - _ANY_ROW + (self._codes(x) & 7)

    def _table(self, x: Tensor, axis: int) -> Codes:
        self._plain[id(x)] = PlainOperand(x.clone(), axis)
        self._tables.append((node := self.graph.add(TableOp(-1), [], x.numel() // LENGTH), id(x)))
        return np.moveaxis(_codes_of(node).reshape(x.movedim(axis, 0).shape), 0, axis)

    def _emit(self, op: RowOp, operands: Sequence[Codes], size: int) -> Codes:
        """Adds an op that takes groups of elements, [count, ...] of each operand, and gives [count, size]."""
        order, inputs = self._align(operands)
        key = (op, *((x.shape, x.tobytes()) for x in inputs)) if isinstance(op, TorchOp) else object()
        if key not in self._known:
            self._known[key] = self.graph.add(op, inputs, order.shape[1] * size)
        codes = np.empty((order.size, size), np.int64)
        codes[order] = _codes_of(self._known[key]).reshape(LENGTH, -1, size)
        return codes

    def _align(self, operands: Sequence[Codes]) -> tuple[NDArray[np.intp], list[Columns]]:
        """The groups of each row, [length, groups], and each operand's columns in them."""
        rows = [(x & 7).reshape(len(x), -1) for x in operands]
        owners = functools.reduce(np.minimum, (x.min(axis=1) for x in rows))
        if any(((x != owners[:, None]) & (x != _ANY_ROW)).any() for x in rows):
            raise Untraceable(_MIXES)
        if (np.bincount(owners, minlength=LENGTH)[:LENGTH] * LENGTH != len(owners)).any():
            raise Untraceable("does not treat all tokens alike")
        order = owners.astype(np.int8).argsort(kind="stable").reshape(LENGTH, -1)
        return order, self._in_order(x[order] for x in operands)

    def _in_order(self, operands: Iterable[Codes]) -> list[Columns]:
        """The columns of operands [length, ...], which must be the same in each row."""
        inputs = []
        for codes in operands:
            rows, columns = (codes & 7).reshape(LENGTH, -1), codes >> 3
            if len(codes) != LENGTH or ((rows != np.arange(LENGTH)[:, None]) & (rows != _ANY_ROW)).any():
                raise Untraceable(_MIXES)
            if (columns != columns[0]).any():
                raise Untraceable("does not treat all tokens alike")
            inputs.append(columns[0].astype(np.int32))
        return inputs


def _codes_of(node: RowNode) -> Codes:
    return node.columns.astype(np.int64) * 8 + np.arange(LENGTH)[:, None]


def _wrap(meta: Tensor, codes: Codes) -> RowTensor:
    x = RowTensor(meta)
    x.cells = torch.empty(meta.untyped_storage().nbytes() // meta.itemsize, dtype=torch.int64)
    x.codes.numpy()[...] = codes.reshape(meta.shape)
    return x


def _view_of(base: RowTensor, meta: Tensor) -> RowTensor:
    if meta.dtype != base.dtype:
        raise Untraceable("reads a tensor's bits as another type")
    view = RowTensor(meta)
    view.cells = base.cells
    return view


def _keeps_values(source: torch.dtype, target: torch.dtype) -> bool:
    """Roundings between floats are left to the back end."""
    return target.is_floating_point or source == target or (not source.is_floating_point and target is not torch.bool)


def _torch_op(function: Any, arguments: dict[str, Any]) -> TorchOp:
    numbers = iter(range(len(arguments)))
    kept = {key: value for key, value in arguments.items() if key not in ("device", "layout", "pin_memory")}
    return TorchOp(
        function,
        tuple((key, InputRef(next(numbers), x.dtype) if isinstance(x, Tensor) else x) for key, x in kept.items()),
    )


def _formula_of(x: Tensor) -> Formula:
    return x.formula if isinstance(x, WeightTensor) else Formula("", x.clone().clone)


def _factor(weight: Tensor, bias: Formula | None) -> Factor:
    """`weight` is [in, out], or a stack that repeats one such."""
    (depth, width), strides = weight.shape[-2:], weight.stride()[-2:]
    stored = weight if isinstance(weight, WeightTensor) and weight.formula.name else getattr(weight, "base", None)
    if stored is not None and stored.shape == (width, depth) and strides == stored.stride()[::-1]:
        return Factor(stored.formula, bias, width)
    if stored is not None and stored.shape == (depth, width) and strides == stored.stride():
        return Factor(stored.formula, bias, width, transposed=True)
    return Factor(Formula("", lambda x: (x[0] if x.ndim == 3 else x).T, (_formula_of(weight),)), bias, width)
