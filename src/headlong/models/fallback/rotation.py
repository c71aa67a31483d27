"""Moves what comes just before attention into its op: a scale, RoPE, and the norms of queries and keys.

RoPE is recognized by what it computes, whichever dimensions it pairs. Reordering the dimensions of queries and keys
alike changes no score, so they are put in the order that the op rotates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headlong.models.fallback.graph import AttentionOp, Columns, NormOp, RowGraph, RowNode, TableOp
from headlong.models.fallback.patterns import either_order, operands, unscale


class _Turned(NamedTuple):
    """Heads before their rotation. Each pair (u, v) becomes (a u + b v, c u + d v)."""

    sources: Columns  # [heads, dim]: each u, each v, and the rest
    order: list[int]  # the dimension at which each of those ends up
    coefficients: Columns  # [4, pairs]: the columns of tables that hold a, b, c and d
    signs: Columns  # of those


def fuse_into_attention(graph: RowGraph, tables: Sequence[Tensor]) -> None:
    known: dict[bytes, Tensor | None] = {}

    def rotations_of(turned: _Turned) -> Tensor | None:
        if (key := turned.coefficients.tobytes() + turned.signs.tobytes()) not in known:
            a, b, c, d = (_values(graph, tables, *own) for own in zip(turned.coefficients, turned.signs, strict=True))
            known[key] = torch.cat([a, c], dim=1) if torch.equal(a, d) and torch.equal(b, -c) else None
        return known[key]

    for node in graph.nodes:
        if not isinstance(op := node.op, AttentionOp):
            continue
        (kv_heads, dim, _), [qkv] = op.shape, node.inputs
        queries, keys, values = np.split(qkv, [op.heads * dim, (op.heads + kv_heads) * dim])
        queries, scale = unscale(graph, queries)
        heads, rotations = [queries.reshape(-1, dim), keys.reshape(-1, dim)], None
        first, second = (_unrotate(graph, each) for each in heads)
        if first and second and first.order == second.order:
            own, other = rotations_of(first), rotations_of(second)
            if own is not None and other is not None and (own is other or torch.equal(own, other)):
                heads, rotations = [first.sources, second.sources], own
        query_norm, key_norm = (_unnormalize(graph, each) for each in heads)
        if query_norm and key_norm and query_norm[0].eps == key_norm[0].eps:
            heads, op = [query_norm[1], key_norm[1]], op._replace(norms=(query_norm[0], key_norm[0]))
        node.op = op._replace(scale=op.scale * scale, rotations=rotations)
        node.inputs = [np.concatenate([heads[0].ravel(), heads[1].ravel(), values])]


def _unrotate(graph: RowGraph, heads: Columns) -> _Turned | None:
    terms = np.zeros((2, 3, *heads.shape), np.int32)  # two for each column: a source, a coefficient, and a sign
    for _, own in graph.sources(heads):
        terms[:, :, own] = _two_terms(graph, heads[own])
    sources, factors = terms[:, 0], terms[:, 1:]
    if not factors[:, 1].any() or (factors != factors[:, :, :1]).any():  # every head must turn alike
        return None
    pairs: dict[frozenset[int], list[int]] = {}
    for place in np.flatnonzero(factors[0, 1, 0]).tolist():
        pairs.setdefault(frozenset(sources[:, 0, place].tolist()), []).append(place)
    if any(len(pair) != 2 or len(places) != 2 for pair, places in pairs.items()):
        return None
    low, high = np.array(list(pairs.values())).T
    u, v = sources[0][:, low], sources[1][:, low]
    with_u = (sources[1, 0, high] == u[0]).astype(int)  # which term of the second result has u
    if (u != sources[with_u, :, high].T).any() or (v != sources[1 - with_u, :, high].T).any():
        return None
    rest = np.flatnonzero(factors[0, 1, 0] == 0)
    chosen = [factors[term, :, 0, places] for term, places in ((0, low), (1, low), (with_u, high), (1 - with_u, high))]
    coefficients, signs = np.stack(chosen).transpose(2, 0, 1)
    return _Turned(np.hstack([u, v, heads[:, rest]]), [*low, *high, *rest], coefficients, signs)


def _two_terms(graph: RowGraph, columns: Columns) -> Columns:
    """[2, 3, columns], for a sum of two products with tables. Otherwise the signs are 0."""
    terms = np.zeros((2, 3, len(columns)), np.int32)
    total, difference = operands(graph, columns, "add"), operands(graph, columns, "sub")
    for term, product, sign in zip(terms, total or difference or (), (1, -1 if difference else 1), strict=False):
        for x, table in either_order(graph, product, "mul"):
            if isinstance(x, np.ndarray) and isinstance(table, np.ndarray) and isinstance(graph.op_of(table), TableOp):
                term[0], term[1], term[2] = x, table, sign
                for _, own in graph.sources(x):
                    if (negated := operands(graph, x[own], "neg")) and isinstance(negated[0], np.ndarray):
                        term[0, own], term[2, own] = negated[0], -sign
    return terms if terms[:, 2].all() else np.zeros_like(terms)


def _values(graph: RowGraph, tables: Sequence[Tensor], columns: Columns, signs: Columns) -> Tensor:
    values = torch.empty(len(tables[0]), len(columns), dtype=torch.float32)
    for node, own in graph.sources(columns):
        assert isinstance(node.op, TableOp)
        values[:, torch.from_numpy(own)] = tables[node.op.number][:, torch.from_numpy(columns[own] - node.start)]
    return values * torch.from_numpy(signs)


def _unnormalize(graph: RowGraph, heads: Columns) -> tuple[NormOp, Columns] | None:
    """For an RMSNorm of each head, with one weight for all: that norm, and its input in the order of `heads`."""
    node: RowNode | None = graph.source(heads)
    if not node or not isinstance(op := node.op, NormOp) or op.centered or op.bias is not None:
        return None
    [groups], places = node.inputs, heads - node.start
    if groups.shape != heads.shape or (np.sort(places).ravel() != np.arange(heads.size)).any():
        return None
    weight = None if op.weight is None else op.weight.ravel()[places]
    if weight is not None and (weight != weight[0]).any():
        return None
    return op._replace(weight=None if weight is None else weight[:1]), groups.ravel()[places]
