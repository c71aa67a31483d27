"""Finds this engine's ops in a traced graph. Every rewrite keeps the function, and changes at most its rounding."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from headlong.models.fallback.graph import (
    ActivationOp,
    AddOp,
    Columns,
    ConstantOp,
    Factor,
    GateOp,
    InputRef,
    LinearOp,
    NormOp,
    RowGraph,
    RowNode,
    ScaleOp,
    TableOp,
    TokensOp,
    TorchOp,
    Untraceable,
    is_run,
)

_CHOICES = {"topk", "sort", "argmax", "max"}


def operands(graph: RowGraph, columns: Any, name: str) -> list[Any] | None:
    """If this pointwise op made all the columns, its arguments for them: numbers, or columns in the same shape."""
    node = graph.source(columns) if isinstance(columns, np.ndarray) else None
    if node is None or not isinstance(node.op, TorchOp) or node.op.name != name:
        return None
    if any(key in ("alpha", "rounding_mode") for key, _ in node.op.arguments):  # a default is left out
        return None
    found = []
    for _, argument in node.op.arguments:
        if isinstance(argument, InputRef):
            argument = node.inputs[argument.number][columns - node.start]
            if isinstance(op := graph.op_of(argument), ConstantOp) and op.value is not None:
                argument = op.value
        found.append(argument)
    return found


def either_order(graph: RowGraph, columns: Any, name: str) -> Iterator[tuple[Any, Any]]:
    if found := operands(graph, columns, name):
        yield found[0], found[1]
        yield found[1], found[0]


def unscale(graph: RowGraph, columns: Columns) -> tuple[Columns, float]:
    """Takes off any multiplications and divisions by numbers, and returns their product."""
    choices = list(either_order(graph, columns, "mul"))
    if (quotient := operands(graph, columns, "div")) and _is_number(quotient[1]) and quotient[1]:
        choices.append((quotient[0], 1 / quotient[1]))
    for x, factor in choices:
        if _is_number(factor) and not _is_number(x):
            x, scale = unscale(graph, x)
            return x, scale * factor
    return columns, 1.0


class TracedHead(NamedTuple):
    factor: Factor
    soft_cap: float


def split_head(graph: RowGraph) -> TracedHead:
    """Takes the LM head off the graph, whose output is then the head's input. A scale moves to that side."""
    logits, outer = unscale(graph, graph.output)
    scale, cap = outer, 0.0
    if (capped := operands(graph, logits, "tanh")) and outer > 0:
        logits, inner = unscale(graph, capped[0])
        scale, cap = inner * outer, outer
    head, is_scaled = graph.whole(logits), abs(scale - 1) > 1e-9
    if not head or not isinstance(head.op, LinearOp) or (is_scaled and head.op.factors[0].bias):
        raise Untraceable("its logits are not one product with a weight, and at most a scale and a soft cap")
    graph.output = head.inputs[0]
    if is_scaled:
        op = TorchOp(torch.ops.aten.mul.Scalar, (("self", InputRef(0, torch.float32)), ("other", scale)))
        graph.output = graph.add(op, [graph.output], graph.output.size).columns
    graph.prune()
    return TracedHead(head.op.factors[0], cap)


def find_norms(graph: RowGraph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, TorchOp) and (found := _match_norm(graph, node) or _match_affine(graph, node)):
            node.op, node.inputs = found[0], [found[1]]


def _match_norm(graph: RowGraph, node: RowNode) -> tuple[NormOp, Columns] | None:
    """x / sqrt(mean(x^2) + eps), where x may have lost its mean."""
    choices = [(x, _power_base(graph, r, "rsqrt", -0.5)) for x, r in either_order(graph, node.columns, "mul")]
    if quotient := operands(graph, node.columns, "div"):
        choices.append((quotient[0], _power_base(graph, quotient[1], "sqrt", 0.5)))
    for x, variance in choices:
        for mean, eps in either_order(graph, variance, "add"):
            if not _is_number(eps) or (squares := _averaged(graph, mean)) is None:
                continue
            if not _same(_power_base(graph, squares.ravel(), "square", 2), x):
                continue
            difference = operands(graph, x, "sub")
            if difference and _same(_averaged(graph, difference[1]), difference[0], squares.shape):
                return NormOp(eps, centered=True), difference[0].reshape(squares.shape)
            return NormOp(eps), x.reshape(squares.shape)
    return None


def _match_affine(graph: RowGraph, node: RowNode) -> tuple[NormOp, Columns] | None:
    """A norm's weight, or its bias."""
    for name in ("mul", "add"):
        for x, other in either_order(graph, node.columns, name):
            if _is_number(x) or _is_number(other) or not isinstance(graph.op_of(other), ConstantOp):
                continue
            if (norm := graph.whole(x)) and isinstance(op := norm.op, NormOp) and op.bias is None:
                [groups] = norm.inputs
                if name == "add":
                    return op._replace(bias=other.reshape(groups.shape)), groups
                if op.weight is None:
                    return op._replace(weight=other.reshape(groups.shape)), groups
    return None


def _power_base(graph: RowGraph, columns: Any, name: str, exponent: float) -> Columns | None:
    if (power := operands(graph, columns, "pow")) and _is_number(power[1]) and power[1] == exponent:
        found = power
    elif exponent == 2 and (product := operands(graph, columns, "mul")) and _same(*product):
        found = product
    else:
        found = operands(graph, columns, name) or [None]
    return found[0] if isinstance(found[0], np.ndarray) else None


def _averaged(graph: RowGraph, columns: Any) -> Columns | None:
    """The groups [count, size] whose means these columns are, if each mean is repeated for its own group."""
    node = graph.source(columns) if isinstance(columns, np.ndarray) else None
    if node and isinstance(node.op, TorchOp) and node.op.name == "mean":
        [groups] = node.inputs
        if _same(columns, node.columns.repeat(groups.shape[1])):
            return groups
    return None


def find_activations(graph: RowGraph) -> None:
    """Also finds the sums and gates of hidden states. A router's arithmetic stays in PyTorch, in float32."""
    choosing = _mark_routers(graph)
    for node in graph.nodes:
        if isinstance(op := node.op, TorchOp) and node not in choosing:
            if op.name in ("silu", "relu"):
                node.op = ActivationOp("silu" if op.name == "silu" else "relu")
            elif op.name == "gelu":
                node.op = ActivationOp("gelu_tanh" if ("approximate", "tanh") in op.arguments else "gelu")
            elif found := _match_product(graph, node) or _match_sum(graph, node):
                node.op, node.inputs = found


def _mark_routers(graph: RowGraph) -> set[RowNode]:
    """The ops that lead to a choice, back to the products that they start from."""
    choosing = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, TorchOp) and (node in choosing or node.op.name in _CHOICES):
            choosing.update(graph.parents(node))
        elif isinstance(node.op, LinearOp) and node in choosing:
            node.op = node.op._replace(exact=True)
    return choosing


def _match_product(graph: RowGraph, node: RowNode) -> tuple[ActivationOp | GateOp | ScaleOp, list[Columns]] | None:
    def activated(columns: Any) -> tuple[ActivationOp, Columns] | None:
        source = graph.source(columns) if isinstance(columns, np.ndarray) else None
        if source and isinstance(source.op, ActivationOp) and not source.op.gated:
            return source.op, source.inputs[0][columns - source.start]
        return None

    if (squared := activated(_power_base(graph, node.columns, "square", 2))) and squared[0].activation == "relu":
        return ActivationOp("relu2"), [squared[1]]
    for gates, x in either_order(graph, node.columns, "mul"):
        if (found := activated(gates)) and _are_projections(graph, found[1], x):
            return found[0]._replace(gated=True), [np.concatenate([found[1], x])]
    for gates, x in either_order(graph, node.columns, "mul"):
        if _is_hidden(graph, x) and (opened := operands(graph, gates, "sigmoid")):
            run = int((opened[0] != opened[0][0]).argmax()) or x.size  # of values that share a gate
            if _same(opened[0][::run].repeat(run), opened[0]) and _is_hidden(graph, opened[0][::run]):
                return GateOp("sigmoid"), [x, opened[0][::run]]
    if (pair := operands(graph, node.columns, "mul")) and all(_is_hidden(graph, x) for x in pair):
        return GateOp("identity"), pair
    x, scale = unscale(graph, node.columns)
    return (ScaleOp(scale), [x]) if graph.source(x) is not node and _is_hidden(graph, x) else None


def _match_sum(graph: RowGraph, node: RowNode) -> tuple[AddOp, list[Columns]] | None:
    pair = operands(graph, node.columns, "add")
    is_residual = node.width == graph.output.size
    if pair and all(_is_row_slice(graph, x) if is_residual else _is_hidden(graph, x) for x in pair):
        return AddOp(), pair
    return None


def _is_row_slice(graph: RowGraph, columns: Any) -> bool:
    if not isinstance(columns, np.ndarray) or not is_run(columns):
        return False
    return not isinstance(graph.op_of(columns), ConstantOp | TableOp | None)


def _is_hidden(graph: RowGraph, columns: Any) -> bool:
    """Whether they are a slice of one of this engine's results, in the activations' type."""
    if not _is_row_slice(graph, columns):
        return False
    op = graph.op_of(columns)
    return not op.exact if isinstance(op, LinearOp) else not isinstance(op, TorchOp | TokensOp)


def _are_projections(graph: RowGraph, first: Any, second: Any) -> bool:
    """Whether both come from products with one input, so that fusing those can put them side by side."""
    nodes = [graph.source(x) if isinstance(x, np.ndarray) else None for x in (first, second)]
    inputs = [node.inputs[0] for node in nodes if node and isinstance(node.op, LinearOp)]
    return len(inputs) == 2 and _same(inputs[0], inputs[1])


def fuse_projections(graph: RowGraph, can_fuse: Callable[[Factor], bool]) -> None:
    """Joins the products that share an input, in the order in which they are read."""
    first_read = dict.fromkeys(parent for node in graph.nodes for parent in graph.parents(node))
    groups = defaultdict(list)
    for node in first_read:
        if isinstance(op := node.op, LinearOp) and not op.exact and can_fuse(op.factors[0]):
            groups[node.inputs[0].tobytes(), op.factors[0].transposed].append((node, op.factors[0]))
    starts: dict[RowNode, int] = {}
    for members in groups.values():
        factors = tuple(factor for _, factor in members)
        if len(members) > 1 and len({factor.weight.name for factor in factors}) == len(members):
            fused = graph.add(LinearOp(factors), members[0][0].inputs, sum(factor.width for factor in factors))
            graph.nodes.insert(min(graph.nodes.index(node) for node, _ in members), graph.nodes.pop())
            offsets = np.cumsum([0, *(factor.width for factor in factors)])
            starts |= {node: fused.start + int(offset) for (node, _), offset in zip(members, offsets, strict=False)}
    graph.redirect(starts)
    graph.prune()


def _is_number(x: object) -> bool:
    return isinstance(x, int | float)


def _same(a: Any, b: Any, shape: tuple[int, ...] | None = None) -> bool:
    """Whether both are the same columns, once `b` has any `shape`."""
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray) or a.size != b.size:
        return False
    return np.array_equal(a, b.reshape(shape or b.shape))
