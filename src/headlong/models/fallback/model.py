"""A traced model of transformers, as the runner sees it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.block import Block
from headlong.layers.norm import RMSNorm
from headlong.layers.rotary import Context
from headlong.layers.weights import Weights
from headlong.models.base import FINAL, Config, Lengths, Model
from headlong.models.fallback.graph import ExpertsOp, LookupOp, RowGraph, TableOp, Untraceable
from headlong.models.fallback.patterns import TracedHead, find_activations, find_norms, fuse_projections
from headlong.models.fallback.program import RowProgram
from headlong.models.fallback.rotation import fuse_into_attention
from headlong.models.fallback.skeleton import Skeleton
from headlong.models.fallback.storage import TensorOrigin, TracedWeights
from headlong.models.fallback.tracer import TracedCall
from headlong.types.adapters import TableTargets
from headlong.types.errors import ModelError, OptionError
from headlong.types.messages import FallbackInfo

_MEASURED_TOKENS = 64


class ModelTrace(NamedTuple):
    """All that is known of a model before any weight is read."""

    refusal: str  # how a message starts that refuses it
    skeleton: Skeleton
    calls: Sequence[TracedCall]
    graph: RowGraph  # up to the head's input
    head: TracedHead
    embedding: LookupOp
    origins: Mapping[str, TensorOrigin]
    unused: list[str]
    renames: dict[str, str]  # from the checkpoint's names of modules to the model's
    context: Context
    traced_context: int  # over which its masks were measured
    code: str  # whose it is

    def __repr__(self) -> str:
        return self.code


class TracedConfig(Config, frozen=True, kw_only=True):
    is_traced: ClassVar[bool] = True

    trace: Any  # a ModelTrace

    @property
    def context(self) -> Context:
        return cast(ModelTrace, self.trace).context

    @property
    def has_experts(self) -> bool:
        return any(isinstance(node.op, ExpertsOp) for node in self.trace.graph.nodes)

    @property
    def unused(self) -> list[str]:
        return cast(ModelTrace, self.trace).unused


class TracedModel(Model):
    config_type = TracedConfig

    def __init__(self, config: TracedConfig, weights: Weights, lengths: Lengths) -> None:
        super().__init__(config, weights, lengths)
        trace: ModelTrace = config.trace
        self._trace, storage = trace, TracedWeights(weights, trace.skeleton.shapes, trace.origins)
        with refusing(trace.refusal):
            graph, tables = trace.graph.copy(), _tabulate(trace, lengths)
            _merge_tables(graph, tables)
            find_norms(graph)
            fuse_into_attention(graph, tables)
            graph.prune()
            find_activations(graph)
            graph.prune()
            fuse_projections(graph, lambda factor: storage.stored_module(factor) is not None)
            self._program = RowProgram(graph, tables, storage, weights)
            self.embed_tokens = storage.embedding(trace.embedding.name, trace.embedding.scale)
            self._load_head(weights, storage)
        self.norm = norm = cast(RMSNorm, lambda states, update, batch: states)  # the program ends with the final norm
        self.layers = [  # they never run, and only declare the KV caches
            Block(*((norm, attention) for attention in self._program.attentions if attention.layer == layer))
            for layer in range(config.num_hidden_layers)
        ]
        torch_ops = dict(self._program.torch_ops)
        self.fallback = FallbackInfo(trace.code, torch_ops, trace.embedding.embeds_tokens, trace.renames)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.embed_tokens.look_up(batch), None

    def __call__(
        self, batch: Batch, received: Tensor | None = None, aux_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        copies = {}
        if aux_states is not None:
            for layer, out in zip(self.aux_layers, aux_states.split(self.config.hidden_size, dim=1), strict=True):
                if layer != FINAL:
                    node = self._program.layer_inputs.get(layer)
                    if node is None or node.width != out.shape[1] or node in copies:
                        raise OptionError(
                            f"the drafter reads the input of layer {layer}, which this model's code hides"
                        )
                    copies[node] = out
        return self._program(batch, copies), None

    def measure_caches(self) -> None:
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.config.vocab_size, (_MEASURED_TOKENS,), generator=generator, dtype=torch.int32)
        self._program.run_alone(tokens.to(self.kernels.device))

    @property
    def tables(self) -> TableTargets | None:
        embedding, head = self._trace.embedding, self._trace.head.factor
        if not embedding.embeds_tokens:
            return None
        name = embedding.name.removesuffix(".weight")
        return TableTargets(
            modules={"embedding": name, "head": head.weight.name.removesuffix(".weight")},
            stored={"embedding": self.embed_tokens.name, "head": self.lm_head.name},
            input_module=name,
            tied=self.config.tie_word_embeddings,
        )

    def _load_head(self, weights: Weights, storage: TracedWeights) -> None:
        (weight, bias, width, transposed), self.logit_cap = self._trace.head
        if not weight.name or transposed:
            raise Untraceable("its LM head is computed from weights, and is not one of them")
        own, embedding = storage.stored_name(weight.name), f"{self.embed_tokens.name}.weight"
        name = weight.name if own == embedding else own
        if self.config.tie_word_embeddings and name and (name == embedding or weights.tie(name, embedding)):
            self.lm_head = self.embed_tokens
        else:
            self.lm_head = storage.embedding(weight.name)
        self.logits_bias = storage.tensor(bias, width, dtype=self.kernels.dtype) if bias else None


class InterleavedTracedModel(TracedModel):
    interleaves_experts = True


@contextlib.contextmanager
def refusing(start: str) -> Iterator[None]:
    try:
        yield
    except Untraceable as error:
        raise ModelError(f"{start}: {' '.join(str(error).split())}") from error


def _tabulate(trace: ModelTrace, lengths: Lengths) -> list[Tensor]:
    """Each table, as `Lengths` lays it out: for a long sequence, and then for a short one."""

    def run(length: int) -> list[Tensor]:
        own = int(min(length, trace.context.embeddable))  # a draft model is given the target's lengths
        stretches = 0 < trace.context.short < own
        tables = trace.skeleton.tabulate(trace.calls, own, trace.traced_context, stretches=stretches)
        for node in trace.graph.nodes:
            if isinstance(op := node.op, LookupOp) and isinstance(table := trace.graph.op_of(node.inputs[0]), TableOp):
                ids = tables[table.number]
                if ids.min() < 0 or ids.max() >= op.size:
                    raise Untraceable(f"{op.name} has too few rows for {own} positions")
        return tables if own == length else _once_each(lambda table: F.pad(table, (0, 0, 0, length - own)), tables)

    long = run(lengths.positions)
    if not lengths.short_context:
        return long
    return _once_each(lambda *parts: torch.cat(parts), long, run(lengths.short_context))


def _once_each(function: Callable[..., Tensor], *tables: Sequence[Tensor]) -> list[Tensor]:
    """As `map`, but what was one object stays one."""
    return list(map(functools.cache(function), *tables))  # tensors are hashed by identity


def _merge_tables(graph: RowGraph, tables: Sequence[Tensor]) -> None:
    """Layers that were given equal tables then read one node."""
    first: dict[int, int] = {}
    nodes = [(node, id(tables[node.op.number])) for node in graph.nodes if isinstance(node.op, TableOp)]
    graph.redirect({node: first.setdefault(key, node.start) for node, key in nodes})
