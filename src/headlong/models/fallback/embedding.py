"""Finds a traced model's token embedding, and whether a soft prompt can take its place."""

from headlong.models.fallback.graph import AttentionOp, LookupOp, RowGraph, RowNode, TokensOp, TorchOp, Untraceable
from headlong.models.fallback.patterns import unscale
from headlong.models.fallback.skeleton import Skeleton


def find_embedding(graph: RowGraph, skeleton: Skeleton, context: int, vocab_size: int) -> LookupOp:
    """A soft prompt enters where transformers' `inputs_embeds` does: before or after any scale, as the model has it."""
    lookups = [node for node in graph.nodes if isinstance(node.op, LookupOp) and _depends_on_tokens(graph, node)]
    if not lookups:
        raise Untraceable("it has no table of token embeddings")
    node, op = lookups[0], lookups[0].op
    assert isinstance(op, LookupOp)
    [tokens] = (each for each in graph.nodes if isinstance(each.op, TokensOp))
    takers = _readers(graph, tokens)
    if small := [each.op for each in takers if isinstance(each.op, LookupOp) and each.op.size < vocab_size]:
        raise Untraceable(f"it can generate {vocab_size} tokens, and {small[0].name} has only {small[0].size}")
    if takers != [node] or op.size != vocab_size or node.width != graph.output.size:
        return op
    if not (direct := skeleton.trace_embeddings(context, node.width)):
        return op
    direct.prune()
    ours, theirs, readers = _opening(graph, [tokens, node]), _opening(direct, direct.nodes[:1]), _readers(graph, node)
    if ours == theirs:
        node.op = op = op._replace(embeds_tokens=True)
    elif len(readers) == 1 and _opening(graph, [tokens, node, *readers]) == theirs:
        [scaled], (columns, scale) = readers, unscale(graph, readers[0].columns)
        if graph.whole(columns) is node:
            op = op._replace(scale=scale, embeds_tokens=True)
            scaled.op, scaled.inputs = op, node.inputs
            graph.prune()
    return op


def _readers(graph: RowGraph, node: RowNode) -> list[RowNode]:
    return [each for each in graph.nodes if node in graph.parents(each)]


def _depends_on_tokens(graph: RowGraph, node: RowNode) -> bool:
    return isinstance(node.op, TokensOp) or any(_depends_on_tokens(graph, each) for each in graph.parents(node))


def _opening(graph: RowGraph, without: list[RowNode]) -> list[object]:
    """The ops that lead to the first attention."""
    first = next(node for node in graph.nodes if isinstance(node.op, AttentionOp))
    needed = {first}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(graph.parents(node))
    ops = [node.op for node in graph.nodes if node in needed and node not in without and node.inputs]
    return [op if isinstance(op, TorchOp) else type(op) for op in ops]
