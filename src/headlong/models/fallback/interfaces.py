"""What transformers' interfaces for attention, masks and experts call during a trace.

A model's own version of each is probed with numbers, and must give what this engine's op would.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any, get_args

import torch
from torch import Tensor, nn

from headlong.kernels.data import Activation, CacheShape, ClampedSwiGLU, ExpertMLPs, Routes
from headlong.kernels.reference import ReferenceKernels
from headlong.models.fallback.graph import AttentionOp, ExpertsOp, Untraceable
from headlong.models.fallback.symbols import MaskReach, MaskTensor, RowTensor, WeightTensor, active
from headlong.models.fallback.tracer import RowTracer

# Arguments that only flash attention or the model's outer layers read. The mask decides what a token sees.
_HINTS = {"sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_PROBED_TOKENS = 6
_PROBED_WIDTH = 16


def make_mask(*, mask_function: Callable[..., Tensor], q_length: int, kv_length: int, **settings: Any) -> MaskTensor:
    handler, padding = active.get(), settings.get("attention_mask")
    mask = MaskTensor(torch.empty(1, 1, q_length, kv_length, dtype=torch.float32, device="meta"))
    mask.reach = None
    if q_length == kv_length == handler.length and (padding is None or padding.all()):
        with contextlib.suppress(IndexError):  # it holds data about each token of this sequence
            mask.reach = _measure_mask(mask_function, handler.context)
    return mask


def _measure_mask(function: Callable[..., Tensor], context: int) -> MaskReach | None:
    """Checks the edges of every row of the mask, and some rows whole."""
    places, zero = torch.arange(context), torch.tensor(0)

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return function(zero, zero, *torch.broadcast_tensors(queries, keys)).expand_as(queries + keys)

    def has_window(length: int, window: int) -> bool:
        own = places[:length]
        rows = torch.cat([own[:4], torch.linspace(0, length - 1, 9).long()])
        pairs = [(own, (own + step).clamp(0, length - 1)) for step in (1, 0, -1, 1 - window, -window)]
        pairs += [(row, own) for row in rows]
        return all(torch.equal(sees(q, k), (k <= q) & (k > q - window)) for q, k in pairs)

    reach = int(sees(places, zero).long().cumprod(0).sum())  # how many tokens see the first
    if reach and has_window(context, reach):
        return MaskReach(window=reach % context)
    return MaskReach(limit=reach) if reach > 1 and has_window(reach, reach) else None  # as for attention in chunks


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **settings: Any
) -> tuple[RowTensor, None]:
    handler = active.get()
    if not isinstance(attention_mask, MaskTensor):
        raise Untraceable("attends without a mask" if attention_mask is None else "builds its own attention mask")
    if (reach := attention_mask.reach) is None:
        raise Untraceable("has an attention mask that is neither causal nor a sliding window")
    if any(x.ndim != 4 or (len(x), x.shape[2]) != (1, handler.length) for x in (query, key, value)):
        raise Untraceable("attends to something other than the sequence's own tokens")
    if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1] or query.shape[3] != key.shape[3]:
        raise Untraceable("has queries, keys and values whose heads do not match")
    rest = dict(settings)
    scale, soft_cap, sinks = (rest.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
    for name, given in rest.items():
        if name not in _HINTS and (isinstance(given, Tensor) or given):
            raise Untraceable(f"passes {name} to attention")
    if sinks is not None and not (isinstance(sinks, WeightTensor) and sinks.numel() == query.shape[1]):
        raise Untraceable("has attention sinks that are not one weight for each head")
    op = AttentionOp(
        heads=query.shape[1],
        shape=CacheShape(key.shape[1], max(key.shape[3], value.shape[3]), value.shape[3]),  # a value is never wider
        scale=query.shape[3] ** -0.5 if scale is None else float(scale),
        window=reach.window,
        soft_cap=float(soft_cap or 0),
        sinks=None if sinks is None else sinks.formula,
    )
    if isinstance(handler, RowTracer):
        handler.context_limit = min(handler.context_limit, reach.limit or handler.context)
        _probe_attention(module, op, key.shape[3], settings)
    return handler.attend(op, query, key, value), None


def _probe_attention(module: nn.Module, op: AttentionOp, key_dim: int, settings: Mapping[str, Any]) -> None:
    """The eager function beside a model's code defines its attention, and may read more than its arguments."""
    if not (eager := getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)):
        return
    random, count, (kv_heads, _, value_dim) = _random(), _PROBED_TOKENS, op.shape
    queries, keys, values = (
        random(1, heads, count, dim) for heads, dim in ((op.heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim))
    )
    queries *= torch.logspace(0, 2, count)[:, None] / (op.scale * key_dim**0.5)  # large scores show any cap
    mask = torch.full((1, 1, count, count), torch.finfo(torch.float32).min).triu(1)
    keys_by_head, values_by_head = (x.repeat_interleave(op.heads // kv_heads, 1) for x in (keys, values))
    scores = queries @ keys_by_head.mT * op.scale
    scores = ((scores / op.soft_cap).tanh() * op.soft_cap if op.soft_cap else scores) + mask
    weights = {name: random(*x.shape) for name, x in module._parameters.items() if x is not None and x.ndim < 2}
    if op.sinks:
        own = {getattr(module, name).formula.name: x for name, x in weights.items()}
        sinks = op.sinks.evaluate(own) if set(op.sinks.names) <= set(own) else random(op.heads)
        settings = {**settings, "s_aux": sinks}
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(-1, -1, count, -1)], dim=-1)
    with _substituted(module, weights):
        theirs = eager(module, queries, keys, values, mask, **settings)[0]
    ours = (scores.softmax(-1)[..., :count] @ values_by_head).transpose(1, 2)
    if type(theirs) is not Tensor or theirs.shape != ours.shape or not torch.allclose(theirs, ours, atol=1e-3):
        raise Untraceable("computes attention in a way of its own")


def has_experts_interface(module: nn.Module) -> bool:
    """`use_experts_implementation` leaves these on the modules that it decorates."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> RowTensor:
    leaves = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    leaves += [f"{leaf}_bias" for leaf in leaves if module.has_bias]
    if extra := [name for name, _ in module.named_parameters() if name not in leaves]:
        raise Untraceable(f"has experts with a {extra[0]}")
    gate_up, down, *biases = (getattr(module, leaf).formula.name for leaf in leaves)
    layout = {"transposed": module.is_transposed, "interleaved": not getattr(module, "is_concatenated", True)}
    op = _probe_experts(module, leaves, ExpertsOp(gate_up, down, biases=tuple(biases), **layout))
    return active.get().run_experts(op, hidden_states, top_k_index, top_k_weights)


def _probe_experts(module: Any, leaves: list[str], op: ExpertsOp) -> ExpertsOp:
    """Finds their activation, by running narrow ones on rows of very different sizes, which show any clamp."""
    random, count, hidden = _random(), len(module.down_proj), module.down_proj.shape[1 + op.transposed]
    width = _PROBED_WIDTH * (1 + module.has_gate)
    ours = [random(width, hidden) * hidden**-0.5, random(hidden, _PROBED_WIDTH), random(width), random(hidden)]
    theirs = {}
    for leaf, x in zip(leaves, ours, strict=False):
        if op.interleaved and leaf.startswith("gate_up"):
            x = torch.stack(x.chunk(2), dim=1).flatten(0, 1)
        x = x.t() if op.transposed else x
        theirs[leaf] = x.expand(count, *x.shape)
    x = random(8, hidden) * torch.tensor([0.1, 1, 1, 2, 10, 100, 1e3, 1e5])[:, None]
    chosen, shares = torch.tensor([[0, count - 1]]).expand(len(x), -1), random(len(x), 2).abs()
    with _substituted(module, theirs):
        wanted = type(module).forward(module, x, chosen, shares)
    candidates = [op._replace(activation=activation) for activation in get_args(Activation)]
    numbers = [value for value in vars(module).values() if type(value) in (int, float) and module.has_gate]
    candidates += [op._replace(clamped=ClampedSwiGLU(*map(float, pair))) for pair in permutations(numbers, 2)]
    kernels, routes = ReferenceKernels(), Routes(torch.zeros(len(x), 1, dtype=torch.int32), shares.sum(1, keepdim=True))
    stacks, biases = [kernels.pack(own[None]) for own in ours[:2]], [own[None] for own in ours[2 : len(leaves)]]
    for candidate in candidates:
        mlps = ExpertMLPs(stacks[0], stacks[1], candidate.activation, candidate.clamped, *biases)
        error = kernels.apply_experts(x, routes, mlps, lambda: None) - wanted
        if (error.norm(dim=1) <= 2e-5 * wanted.norm(dim=1)).all():
            return candidate
    raise Untraceable("has experts that are not MLPs with a known activation")


def _random() -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


@contextlib.contextmanager
def _substituted(module: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    symbols = dict(module._parameters)
    module._parameters.update(weights)
    try:
        yield
    finally:
        module._parameters.update(symbols)
