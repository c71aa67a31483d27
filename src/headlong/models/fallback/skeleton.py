"""A model of transformers with symbols for weights, and the runs of its forward pass."""

import contextlib
import copy
import functools
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import FastGELUActivation, NewGELUActivation

from headlong.models.fallback import interfaces
from headlong.models.fallback.graph import AttentionOp, Formula, RowGraph, Untraceable
from headlong.models.fallback.symbols import RowTensor, SymbolHandler, WeightTensor
from headlong.models.fallback.tables import Tabulator
from headlong.models.fallback.tracer import RowTracer, TracedCall

_IMPLEMENTATION = "headlong"
_LARGE = 1 << 24  # elements

AttentionInterface.register(_IMPLEMENTATION, interfaces.attend)
AttentionMaskInterface.register(_IMPLEMENTATION, interfaces.make_mask)


class Skeleton:
    def __init__(self, kind: Any, config: Any) -> None:
        """`kind` is the model's class, and `config` is transformers' own."""
        self._kind, self._config = kind, config
        self.module = self._build()
        state = self.module.state_dict(keep_vars=True)
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(x.shape) for name, x in state.items()}
        groups = defaultdict(list)
        for name, x in state.items():
            groups[id(x)].append(name)
        self.tied: dict[str, list[str]] = {name: groups[id(x)] for name, x in state.items()}  # with itself

    def trace(self, context: int) -> RowTracer:
        tracer, module = RowTracer(context), self._symbolic()

        def note_input(index: int, _: nn.Module, args: Sequence[Any]) -> None:
            tracer.layer = index
            with contextlib.suppress(Untraceable, IndexError):  # only a learned drafter needs these
                tracer.graph.layer_inputs[index] = tracer.columns_of(args[0])

        for index, layer in enumerate(_decoder_layers(module)):
            tracer.num_layers = index + 1
            layer.register_forward_pre_hook(functools.partial(note_input, index))
        logits = _run(module, tracer)
        with _blaming(module):
            tracer.graph.output = tracer.columns_of(logits)
            tracer.graph.prune()
            if not any(isinstance(node.op, AttentionOp) for node in tracer.graph.nodes):
                raise Untraceable("does not use transformers' attention interface")
        return tracer

    def trace_embeddings(self, context: int, width: int) -> RowGraph | None:
        """The graph from `inputs_embeds` up to the first attention. None if the model does not take them."""
        tracer = _UntilAttention(context)
        with contextlib.suppress(Untraceable):
            _run(self._symbolic(), tracer, width)
        return tracer.graph if tracer.graph.output.size else None

    def tabulate(self, calls: Sequence[TracedCall], length: int, context: int, *, stretches: bool) -> list[Tensor]:
        tabulator, module = Tabulator(calls, length, context, stretches=stretches), self._symbolic()
        _run(module, tabulator)
        with _blaming(module):
            tabulator.check_finished()
        return tabulator.tables

    def _build(self) -> Any:
        implementations = {"attn_implementation": _IMPLEMENTATION, "experts_implementation": "eager"}
        try:
            with _without_weights(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
                return self._kind._from_config(copy.deepcopy(self._config), dtype=torch.float32, **implementations)
        except Exception as error:
            if error.args == (_IMPLEMENTATION,):  # the key to a table of its own attention classes
                raise Untraceable("it does not use transformers' attention interface") from None
            raise Untraceable(f"transformers cannot build it: {type(error).__name__}: {error}") from error

    def _symbolic(self) -> Any:
        """A new one for each run, as some change their buffers with the sequence's length."""
        root = copy.deepcopy(self.module).eval()
        for path, module in root.named_modules():
            for held in (module._parameters, module._buffers):
                for leaf, x in held.items():
                    if (name := f"{path}.{leaf}".removeprefix(".")) in self.shapes:
                        held[leaf] = WeightTensor.of(torch.empty_like(x, device="meta"), Formula(name))
            if interfaces.has_experts_interface(module):
                module.forward = functools.partial(interfaces.run_experts, module)
            elif type(module) in (NewGELUActivation, FastGELUActivation):  # which spell out this function
                module.forward = functools.partial(F.gelu, approximate="tanh")
        return root


class _UntilAttention(RowTracer):
    def attend(self, op: AttentionOp, queries: Tensor, keys: Tensor, values: Tensor) -> RowTensor:
        super().attend(op, queries, keys, values)
        self.graph.output = self.graph.nodes[-1].columns
        raise Untraceable("has been traced far enough")


def _run(module: Any, handler: SymbolHandler, embedding_width: int = 0) -> Tensor:
    """The plain forward pass of one whole sequence, in which the model chooses its own positions."""
    shape = 1, handler.length
    with handler.activated(), _blaming(module):
        if embedding_width:
            meta = torch.empty(*shape, embedding_width, dtype=torch.float32, device="meta")
            inputs = {"inputs_embeds": handler.make_input(meta)}
        else:
            inputs = {"input_ids": handler.make_input(torch.empty(shape, dtype=torch.int64, device="meta"))}
        logits: Tensor = module(**inputs, attention_mask=torch.ones(shape, dtype=torch.int64), use_cache=False).logits
        return logits


def _decoder_layers(root: Any) -> Sequence[nn.Module]:
    count = getattr(root.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in root.get_decoder().children() if isinstance(module, nn.ModuleList)]
    return next((list(layers) for layers in lists if len(layers) == count), [])


@contextlib.contextmanager
def _blaming(root: nn.Module) -> Iterator[None]:
    """Gives an error its subject: the innermost of the model's own modules that was running."""
    try:
        yield
    except Exception as error:
        paths = {id(module): path for path, module in root.named_modules() if path}
        running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        subjects = [f"{paths[id(each)]} ({type(each).__name__})" for each in running if id(each) in paths]
        what = error if isinstance(error, Untraceable) else f"cannot be traced: {type(error).__name__}: {error}"
        raise Untraceable(f"{subjects[-1] if subjects else 'it'} {what}") from error


@contextlib.contextmanager
def _without_weights() -> Iterator[None]:
    """Parameters go to the meta device, in this thread. Buffers keep their values, which no checkpoint may have."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if threading.get_ident() != thread or parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeOnMeta():
        yield


class _LargeOnMeta(TorchFunctionMode):
    """So that a large parameter is not allocated before it is registered."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.empty, torch.zeros, torch.randn):
            meta = func(*args, **{**(kwargs or {}), "device": "meta"})
            if meta.numel() >= _LARGE:
                return meta
        return func(*args, **(kwargs or {}))
