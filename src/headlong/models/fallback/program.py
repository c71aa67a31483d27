"""Turns a traced graph into steps on the back end's ops, which can be recorded or captured as any model's are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import Batch, Entries, Routes, Rows
from headlong.layers.weights import Weights
from headlong.models.fallback.attention import TracedAttention
from headlong.models.fallback.graph import (
    ActivationOp,
    AddOp,
    AttentionOp,
    Columns,
    ConstantOp,
    ExpertsOp,
    GateOp,
    LinearOp,
    LookupOp,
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
from headlong.models.fallback.norms import NormLoader
from headlong.models.fallback.storage import TracedWeights
from headlong.models.fallback.torch_steps import (
    ColumnReader,
    bind,
    compute,
    is_batch_invariant,
    row_by_row,
    varies_on_gpu,
)
from headlong.types.errors import OptionError

Results: TypeAlias = dict[RowNode, Tensor]
Step: TypeAlias = Callable[[Results, Batch], Tensor]


class RowProgram:
    def __init__(self, graph: RowGraph, tables: Sequence[Tensor], storage: TracedWeights, weights: Weights) -> None:
        self._graph, self._tables, self._storage, self._kernels = graph, tables, storage, weights.kernels
        self._norms = NormLoader(graph, storage, weights)
        self.attentions: list[TracedAttention] = []
        self.torch_ops = Counter[str]()  # how many of each are left to PyTorch
        self._on_device: dict[int, Tensor] = {}  # by the id of the table on the host
        self._outputs = {node for node, _ in graph.sources(graph.output)}
        self._readers: defaultdict[RowNode, list[RowNode]] = defaultdict(list)
        for node in graph.nodes:
            for parent in graph.parents(node):
                self._readers[parent].append(node)
        self._sums = self._find_residual_sums()
        nodes = [node for node in graph.nodes if not isinstance(node.op, ConstantOp) and node not in self._sums]
        norms = {total: norm for norm, (total, _, _) in self._sums.items()}
        last_reads = defaultdict(list)
        for parent, readers in self._readers.items():
            if parent not in self._outputs and not isinstance(parent.op, ConstantOp):
                last_reads[next((each for each in reversed(readers) if each not in self._sums), parent)].append(parent)
        # A norm that takes over a sum runs in the sum's place. A result is dropped once read, so its memory is reused.
        self._steps = [(node, self._compile(norms.get(node, node)), last_reads[node]) for node in nodes]
        self._output = self._input(graph.output)
        wholes = {layer: graph.whole(columns) for layer, columns in graph.layer_inputs.items()}
        self.layer_inputs = {layer: whole for layer, whole in wholes.items() if whole and whole in nodes}
        del self._graph, self._norms, self._tables, self._on_device

    def __call__(self, batch: Batch, copies: Mapping[RowNode, Tensor]) -> Tensor:
        """The results of the nodes in `copies` are also written to those tensors."""
        results: Results = {}
        for node, step, finished in self._steps:
            results[node] = step(results, batch)
            if node in copies:
                self._kernels.add(results[node], None, copies[node])
            for each in finished:
                del results[each]
        return self._output(results, batch)

    def run_alone(self, tokens: Tensor) -> None:
        """Runs each token as a sequence of its own, with no KV cache, so that attention measures its inputs."""
        rows = Rows(tokens, *[torch.zeros_like(tokens)] * (len(Rows._fields) - 1))
        self(Batch(rows, cast(Entries, None), {}, has_chunks=False, has_drafts=False), {})

    def _find_residual_sums(self) -> dict[RowNode, tuple[RowNode, Columns, Columns]]:
        """For each norm that can add as it goes: the sum, the term that it may overwrite, and the other."""
        graph, sums = self._graph, {}
        for total in (node for node in graph.nodes if isinstance(node.op, AddOp)):
            norms = (each for each in self._readers[total] if isinstance(each.op, NormOp) and len(each.inputs[0]) == 1)
            if not (norm := next((each for each in norms if graph.whole(each.inputs[0])), None)):
                continue
            for stream, update in (total.inputs, total.inputs[::-1]):
                owner = graph.source(stream)
                is_last = owner and owner not in self._outputs and self._readers[owner][-1] is total
                if is_last and owner is not graph.source(update):
                    sums[norm] = total, stream, update
                    break
        return sums

    def _compile(self, node: RowNode) -> Step:
        kernels, op = self._kernels, node.op
        match op:
            case TokensOp():
                return lambda _, batch: batch.rows.token[:, None]
            case TableOp():
                table = self._to_device(self._tables[op.number])
                work = lambda positions: table.index_select(0, positions[:, 0])  # noqa: E731
                return lambda _, batch: compute(kernels, work, table.shape[1], [batch.rows.position[:, None]])
            case LookupOp():
                return self._lookup(op, node)
            case TorchOp():
                return self._torch_op(op, node)
            case NormOp():
                return self._norm(op, node)
            case AttentionOp():
                return self._attention(op, node)
            case ExpertsOp():
                return self._experts(op, node)
        x, *rest = (self._input(columns) for columns in node.inputs)
        match op:
            case LinearOp():
                linear = self._storage.linear(op, node.inputs[0].size)
                return lambda results, batch: linear(x(results, batch), batch)
            case ActivationOp(activation, gated):
                return lambda *step: kernels.activate(x(*step), activation, gated=gated)
            case GateOp(kind):
                return lambda *step: kernels.gate(x(*step), rest[0](*step), kind)
            case ScaleOp(factor):
                gain = torch.full((1, 1), factor, dtype=torch.float32, device=kernels.device)
                return lambda *step: kernels.gate(own := x(*step), gain.expand(len(own), 1), "identity")
        assert isinstance(op, AddOp)
        width = node.width
        return lambda results, batch: kernels.add(
            x(results, batch), rest[0](results, batch), kernels.scratch(len(batch.rows.token), width, kernels.dtype)
        )

    def _lookup(self, op: LookupOp, node: RowNode) -> Step:
        is_by_token = isinstance(self._graph.op_of(node.inputs[0]), TokensOp)
        embedding = self._storage.embedding(op.name, op.scale, exact=not is_by_token)
        if op.embeds_tokens:
            return lambda _, batch: embedding.look_up(batch)
        if is_by_token:
            return lambda _, batch: embedding(batch.rows.token)
        ids = self._in_torch(lambda x: x, node.inputs, 1, torch.int32)
        return lambda *step: embedding(ids(*step)[:, 0])

    def _torch_op(self, op: TorchOp, node: RowNode) -> Step:
        if is_batch_invariant(self._kernels) and varies_on_gpu(op):
            raise OptionError(f"deterministic is not supported on CUDA for this model, whose {op.name} runs in PyTorch")
        self.torch_ops[op.name] += 1
        # PyTorch computes one op in float32 anyway. So only a chain of them needs wider tensors.
        is_alone = node.inputs[0].ndim == 1 and not any(isinstance(each.op, TorchOp) for each in self._readers[node])
        function = bind(op, self._kernels, widens=not is_alone)
        try:  # now, and not in a request's step
            function(*(torch.zeros(2, *x.shape, dtype=torch.float32) for x in node.inputs)).reshape(2, node.width)
        except (RuntimeError, TypeError, IndexError) as error:
            raise Untraceable(f"it uses a form of {op.name} that is not supported: {error}") from error
        return self._in_torch(function, node.inputs, node.width)

    def _norm(self, op: NormOp, node: RowNode) -> Step:
        kernels, [groups] = self._kernels, node.inputs
        count, size = groups.shape
        if count > 1 and (op.centered or op.bias is not None):
            return self._norm_in_torch(op, node)
        norm = self._norms.load(op, size).for_batch
        if node in self._sums:
            stream, update = map(self._input, self._sums[node][1:])

            def add_and_normalize(results: Results, batch: Batch) -> Tensor:
                total = stream(results, batch)
                results[node] = kernels.normalize(total, update(results, batch), norm(batch))
                return total

            return add_and_normalize
        x = self._input(groups)
        if count == 1:
            return lambda results, batch: kernels.normalize(x(results, batch), None, norm(batch))
        return lambda results, batch: kernels.normalize_heads(
            x(results, batch).unflatten(1, (count, size)), norm(batch), None, "identity"
        )

    def _norm_in_torch(self, op: NormOp, node: RowNode) -> Step:
        norm, size = self._norms.load(op, node.width, by_group=False).norm, node.inputs[0].shape[1]
        function = F.layer_norm if op.centered else F.rms_norm

        def normalize(x: Tensor) -> Tensor:
            x = function(x.float(), [size], eps=norm.eps).flatten(1) * norm.weight
            return x if norm.bias is None else x + norm.bias

        self.torch_ops["layer_norm"] += 1
        return self._in_torch(row_by_row(normalize, self._kernels), node.inputs, node.width)

    def _attention(self, op: AttentionOp, node: RowNode) -> Step:
        dim, [columns] = op.shape.key_dim, node.inputs
        norms = op.norms and (self._norms.load(op.norms[0], dim), self._norms.load(op.norms[1], dim))
        rotations = None if op.rotations is None else self._to_device(op.rotations)
        sinks = self._storage.tensor(op.sinks, op.heads) if op.sinks else None
        self.attentions.append(attention := TracedAttention(op, self._kernels, rotations, norms, sinks))
        others = [x for parent in self._graph.parents(node) for x in self._readers[parent] if x is not node]
        is_shared = any(np.isin(x, columns).any() for other in others for x in other.inputs)
        qkv = self._input(columns, copies=is_shared)  # it is rotated in place
        return lambda results, batch: attention(qkv(results, batch), batch)

    def _experts(self, op: ExpertsOp, node: RowNode) -> Step:
        kernels, (columns, experts, shares) = self._kernels, node.inputs
        layer = self._storage.experts(op)
        x, weights = self._input(columns), self._in_torch(lambda x: x, [shares], shares.size, torch.float32)
        chosen, top_k = self._reader(experts), experts.size

        def choose(slots: Tensor, *slices: Tensor) -> Tensor:
            return chosen.read(len(slots), list(slices)).where(slots >= 0, -1)  # a padding row has no experts

        def run(results: Results, batch: Batch) -> Tensor:
            inputs = [batch.rows.slot[:, None], *(results[owner][:, own] for owner, own in chosen.slices)]
            routes = Routes(compute(kernels, choose, top_k, inputs, torch.int32), weights(results, batch))
            return layer(x(results, batch), routes, batch)

        return run

    def _input(self, columns: Columns, *, copies: bool = False) -> Step:
        """Gives the columns as [rows, width], in the activations' type. They are a view where they can be."""
        reader, dtype = self._reader(columns), self._kernels.dtype
        if copies or not reader.is_view or isinstance(reader.slices[0][0].op, TokensOp):
            self.torch_ops["copy"] += 1
            return self._in_torch(torch.clone if reader.is_view else lambda x: x, [columns], columns.size, dtype)
        [(node, own)] = reader.slices
        return lambda results, _: x if (x := results[node][:, own]).dtype is dtype else x.to(dtype)

    def _in_torch(
        self, function: Callable[..., Tensor], inputs: Sequence[Columns], width: int, dtype: torch.dtype | None = None
    ) -> Step:
        kernels, readers = self._kernels, [self._reader(columns) for columns in inputs]
        slices = [each for reader in readers for each in reader.slices]

        def work(tokens: Tensor, *tensors: Tensor) -> Tensor:
            unread = list(tensors)
            return function(*(reader.read(len(tokens), unread) for reader in readers))

        def step(results: Results, batch: Batch) -> Tensor:
            tensors = [batch.rows.token[:, None], *(results[node][:, own] for node, own in slices)]
            return compute(kernels, work, width, tensors, dtype)

        return step

    def _reader(self, columns: Columns) -> ColumnReader:
        flat, runs = columns.ravel(), list[tuple[RowNode, slice] | Tensor]()
        order, offset = np.empty(columns.size, np.int32), 0
        for node, own in self._graph.sources(flat):
            if isinstance(node.op, ConstantOp):
                runs.append(self._storage.constant(self._graph, flat[own]))
                places = np.arange(own.sum())
            else:
                first = int(flat[own].min())
                places = flat[own] - first
                runs.append((node, slice(first - node.start, int(flat[own].max()) + 1 - node.start)))
            order[own] = offset + places
            offset += int(places.max()) + 1
        is_in_order = offset == columns.size and is_run(order)
        indices = None if is_in_order else torch.from_numpy(order).long().to(self._kernels.device)
        return ColumnReader(runs, indices, columns.shape)

    def _to_device(self, table: Tensor) -> Tensor:
        if id(table) not in self._on_device:
            self._on_device[id(table)] = table.to(self._kernels.device)
        return self._on_device[id(table)]
