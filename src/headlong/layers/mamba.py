"""The Mamba-2 layer: linear attention whose queries and keys (C and B) are shared by groups of heads."""

import math
from typing import Annotated, Any, NamedTuple, TypeAlias

from msgspec import Meta
from torch import Tensor

from headlong.kernels.data import Batch, Recurrence
from headlong.layers.linear import Linear
from headlong.layers.norm import RMSNorm, WholeRows
from headlong.layers.recurrent import Convolution, LinearHeads, own_vector
from headlong.layers.weights import Weights

StepLimits: TypeAlias = tuple[Annotated[float, Meta(ge=0)], Annotated[float, Meta(gt=0)]]
NO_STEP_LIMITS = (0.0, math.inf)


def read_step_limits(stored: Any) -> Any:
    """A config's `time_step_limit`. transformers 5 saves infinity as {"__float__": "Infinity"}."""
    if not isinstance(stored, list):
        return NO_STEP_LIMITS if stored is None else stored
    return [math.inf if limit == {"__float__": "Infinity"} else limit for limit in stored]


class MambaSettings(NamedTuple):
    hidden_size: int
    heads: LinearHeads  # a key head is a group, and its size is that of the state
    taps: int
    eps: float
    step_limits: tuple[float, float]
    conv_bias: bool
    proj_bias: bool


class Mamba2:
    """`in_proj` gives output gates, values (x), keys (B), queries (C), and then a step for each head."""

    def __init__(self, weights: Weights, settings: MambaSettings) -> None:
        self.kernels, self.tp_group = weights.kernels, weights.tp_group
        hidden, heads, bias = settings.hidden_size, settings.heads, settings.proj_bias
        (queries, keys, values), each = heads.cut(self.tp_group), self.tp_group.cut_heads(heads.values)
        self.in_proj = Linear(weights, hidden, {"in_proj": [values, values, keys, queries, each]}, bias=bias)
        self.convolution = Convolution(
            weights, {"conv1d": [values, keys, queries]}, settings.taps, bias=settings.conv_bias
        )
        self.recurrence = Recurrence(
            own_vector(weights, "A_log", each, exponential=True),
            own_vector(weights, "dt_bias", each),
            own_vector(weights, "D", each),
            settings.step_limits,
        )
        self.norm = RMSNorm(weights / "norm", values.size, settings.eps)
        self.out_proj = Linear(weights, values, {"out_proj": hidden}, bias=bias)
        self.heads, self._columns = heads.own(self.tp_group), slice(values.own.start, values.own.stop)
        self._group_width = values.size // heads.keys
        self._whole = WholeRows(weights, [values])
        self._state = self.heads.state()
        self.states = [self.convolution.state, self._state]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, (groups, heads, key_dim, value_dim) = self.kernels, self.heads
        widths = [heads * value_dim, groups * key_dim, groups * key_dim]
        gates, mixed, steps = self.in_proj(x, batch).split([widths[0], sum(widths), heads], dim=1)
        values, keys, queries = self.convolution(mixed, batch).split(widths, dim=1)
        queries, keys = queries.unflatten(1, (groups, -1)), keys.unflatten(1, (groups, -1))
        values, state = values.unflatten(1, (heads, -1)), batch.states[self._state]
        out = kernels.recur(queries, keys, values, steps, None, self.recurrence, state, batch)
        return self.out_proj(self._normalize(kernels.gate(out, gates, "silu"), batch), batch)

    def _normalize(self, x: Tensor, batch: Batch) -> Tensor:
        """RMSNorm on each group of heads. Shards that hold parts of a group first exchange their columns."""
        kernels, norm, own = self.kernels, self.norm.for_batch(batch), self._columns
        if x.shape[1] >= self._group_width:
            adapted = None if norm.adapted is None else norm.adapted[:, own]
            norm = norm._replace(weight=norm.weight[own], adapted=adapted)
            return kernels.normalize_heads(x.unflatten(1, (-1, self._group_width)), norm, None, "identity")
        groups = self._whole(x)[0].unflatten(1, (-1, self._group_width))
        return kernels.normalize_heads(groups, norm, None, "identity")[:, own]
