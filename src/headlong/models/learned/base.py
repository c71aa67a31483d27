"""The interface between the model runner and a learned drafter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from headlong.kernels.data import BRANCHES, Batch, CacheSpec
from headlong.layers.linear import Embedding, Linear
from headlong.layers.weights import Weights
from headlong.models.base import FINAL, Config, Model
from headlong.types.errors import ModelError
from headlong.types.steps import MAX_EXPANSION_DEPTH


class DraftHead(ABC):
    """A learned drafter's network. Its *carry* is its hidden state at one node of the draft tree.

    It may use only `Kernels` ops and views, and is not sharded. Each row of a batch holds the next position's token.
    """

    config_type: ClassVar[type[Struct]]
    renames: ClassVar[Mapping[str, str]] = {}
    unused: ClassVar[list[str]] = []
    has_cache: ClassVar[bool] = False  # for the ranks that do not build it
    reads_target_cache: ClassVar[bool] = False  # every node, the root too, then runs at the last token's position

    caches: Sequence[CacheSpec] = ()  # they keep every token, even behind a window
    lm_head: Embedding
    max_depth = MAX_EXPANSION_DEPTH
    token_map: Tensor | None = None  # from the draft vocabulary's ids to the target's

    def __init__(self, config: Any, weights: Weights, target: Model) -> None:
        self.kernels = weights.kernels
        self.hidden_size = self.carry_width = target.config.hidden_size
        self.vocab_size, self.num_positions = target.config.vocab_size, target.lengths.table_rows

    @classmethod
    def aux_layers(cls, config: Any, target: Config) -> tuple[int, ...]:
        """The target's layers whose inputs are this drafter's auxiliary hidden states."""
        return (FINAL,)

    @classmethod
    def prepare(cls, target: Model) -> None:
        """Adapts the target on every shard, before its weights are filled."""
        return

    def observe(self, aux_states: Tensor, batch: Batch) -> Tensor:
        """Returns the carry after each row of a step, given the target's auxiliary hidden states for those rows.

        If it `reads_target_cache`, that is the first columns of the carry from which the root is to advance.
        """
        return self.advance(aux_states, batch)

    @abstractmethod
    def advance(self, carry: Tensor, batch: Batch) -> Tensor:
        """The carry of each node, from its parent's, which it may overwrite."""

    def logits(self, carry: Tensor, depth: int, out: Tensor) -> None:
        """Writes the logits for the children of nodes at `depth`, where the root is at depth 0."""
        self.lm_head.logits(carry, out)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        both = self.kernels.scratch(len(left), left.shape[1] + right.shape[1], self.kernels.dtype)
        self.kernels.add(left, None, both[:, : left.shape[1]])
        self.kernels.add(right, None, both[:, left.shape[1] :])
        return both

    def reduce_vocabulary(self, name: str, token_map: Tensor) -> None:
        if token_map.ndim != 1 or not len(token_map) or token_map.min() < 0 or token_map.max() >= self.vocab_size:
            raise ModelError(f"{name} names tokens outside the model's vocabulary of {self.vocab_size}")
        if len(token_map) < BRANCHES:
            raise ModelError(f"{name} names {len(token_map)} tokens, and drafting needs at least {BRANCHES}")
        self.token_map, self.vocab_size = token_map.to(self.kernels.device, torch.int32), len(token_map)


class Residual:
    """x + silu(Wx + b)"""

    def __init__(self, weights: Weights, size: int, *, bias: bool = True) -> None:
        self.kernels, self.linear = weights.kernels, Linear(weights, size, {"linear": size}, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.kernels.activate(self.kernels.linear(x, self.linear.weight, self.linear.bias), "silu", gated=False)
        return self.kernels.add(x, out, out)
