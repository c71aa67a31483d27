"""Linear and embedding layers, column-parallel or row-parallel under tensor parallelism."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from headlong.kernels.data import PANEL, Batch
from headlong.layers.norm import RMSNorm
from headlong.layers.weights import Projection, WeightPart, Weights
from headlong.parallel.tensor_parallel import Cut, TensorParallelGroup
from headlong.types.adapters import Slice, Target
from headlong.types.errors import OptionError


class Picks(NamedTuple):
    """The runs of a stored width that this shard holds, in the order in which it wants them."""

    size: int
    runs: list[range]


Width: TypeAlias = int | Cut | list[Cut] | Picks
"""An unsharded width, this shard's part of one, its parts of several that a checkpoint has fused, or any parts."""


class Linear:
    """One or more projections of the same input, given by name and width, fused into one matrix multiplication.

    If `in_features` is a `Cut`, the layer is row-parallel: each shard computes a partial result, and they all-reduce.
    """

    def __init__(
        self,
        weights: Weights,
        in_features: int | Cut,
        outputs: Mapping[str, Width],
        *,
        bias: bool | Sequence[str] = False,
        transposed: bool = False,
        wide: bool = False,
    ) -> None:
        """`bias` may name the projections that have one. If `transposed`, weights are stored [in, out].

        If `wide`, the result is float32.
        """
        self.kernels, self.tp_group = weights.kernels, weights.tp_group
        self.is_row_parallel = isinstance(in_features, Cut)
        self.product = self.kernels.linear_wide if wide else self.kernels.linear
        depth, [inputs] = spans_of(in_features)
        spans = {name: spans_of(width) for name, width in outputs.items()}
        self.weight = weights.matrix(
            *(
                WeightPart(f"{name}.weight", (size, depth), own, inputs, transposed)
                for name, (size, runs) in spans.items()
                for own in runs
            )
        )
        self.first_target = len(weights.projections)
        self.widths = tuple(sum(map(len, runs)) for _, runs in spans.values())
        biases = torch.zeros(sum(self.widths) if bias else 0, dtype=self.kernels.dtype, device=self.kernels.device)
        self.bias = biases if bias and inputs.start == 0 else None  # the all-reduce must add it only once
        for (name, (size, runs)), (start, stop) in zip(
            spans.items(), pairwise(accumulate(self.widths, initial=0)), strict=True
        ):
            if bias is True or name in (bias or ()):
                weights.declare(biases[start:stop], {f"{name}.bias": (size,)}, functools.partial(take_runs, runs))
            target = Target(weights.prefix + name, depth, size)
            weights.projections.append(
                Projection(target, runs, inputs, self.weight, self.bias, start) if weights.held else Projection(target)
            )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self.partial(x, batch)
        return self.tp_group.all_reduce(out) if self.is_row_parallel else out

    def partial(self, x: Tensor, batch: Batch) -> Tensor:
        """This shard's result, before any all-reduce."""
        out = self.product(x, self.weight, self.bias)
        if batch.adapters:
            self.kernels.adapt(x, out, batch.adapters, self.first_target, self.widths)
        return out


class HeadLinear:
    """Multiplies each of this shard's heads by its own rows of one stored weight, or by their transpose."""

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, int], heads: list[range], *, transposed: bool
    ) -> None:
        self.kernels, own = weights.kernels, weights.tp_group.cut_heads(len(heads)).own
        whole = WeightPart(f"{name}.weight", shape[::-1] if transposed else shape, transposed=transposed)
        parts = [whole._replace(inputs=heads[i]) if transposed else whole._replace(outputs=heads[i]) for i in own]
        self.weight = weights.fine.stack([[part] for part in parts])
        self.first_target, self.widths = len(weights.projections) + own.start, (self.weight.out_features,) * len(own)
        for head, rows in enumerate(heads):
            target = Target(weights.prefix + name, shape[1], shape[0], Slice(rows.start, rows.stop, transposed))
            outputs, inputs = map(range, target.features)
            weights.projections.append(
                Projection(target, [outputs], inputs) if weights.held and head in own else Projection(target)
            )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """From [rows, heads, in] to [rows, heads * out]."""
        out = self.kernels.linear_heads(x, self.weight)
        if batch.adapters:
            self.kernels.adapt(x, out, batch.adapters, self.first_target, self.widths)
        return out


class Embedding:
    """A vocabulary-parallel table [vocab, hidden]. It also serves as an LM head, so tied weights are stored once."""

    def __init__(
        self, weights: Weights, vocab_size: int, hidden_size: int, scale: float = 1.0, norm: RMSNorm | None = None
    ) -> None:
        """`scale`, and then `norm`, apply to the rows that are looked up, and not to a soft prompt's."""
        self.kernels, self.tp_group, self.held = weights.kernels, weights.tp_group, weights.held
        self.name = weights.prefix[:-1]
        self.share = -(-vocab_size // (PANEL * self.tp_group.count)) * PANEL  # the last shard may have fewer
        if (self.tp_group.count - 1) * self.share >= vocab_size:
            raise OptionError(f"a vocabulary of {vocab_size} tokens is too small for {self.tp_group.count} shards")
        self.tokens = Cut(vocab_size, range(vocab_size)[self.tp_group.index * self.share :][: self.share])
        self.weight = weights.fine.matrix(WeightPart("weight", (vocab_size, hidden_size), self.tokens.own))
        self.scale = torch.tensor(scale, dtype=self.kernels.dtype).item()  # rounded as in training
        self.norm, self._weights = norm, weights
        self._zeros = torch.zeros(1, hidden_size, dtype=self.kernels.dtype, device=self.kernels.device)

    def whole(self) -> "Embedding":
        """The whole table: this one, or else an unsharded copy, which is filled with the model."""
        if self.held and self.tp_group.alone:
            return self
        weights = dataclasses.replace(self._weights, tp_group=TensorParallelGroup(), held=True)
        return Embedding(weights, self.tokens.size, self.weight.in_features, self.scale, self.norm)

    def __call__(self, tokens: Tensor, others: Tensor | None = None) -> Tensor:
        if self.norm is None:
            return self._rows(tokens, others)
        if others is None:
            return self.norm(self._rows(tokens, None))
        # A soft prompt's rows pass the norm as zeros. At a scale of 0 they are all that `embed` gives, on every shard.
        kernels, (rows, width) = self.kernels, others.shape
        zeros = kernels.add(self._zeros.expand(rows, -1), None, kernels.scratch(rows, width, kernels.dtype))
        x = self.norm(self._rows(tokens, zeros))
        return kernels.add(x, kernels.embed(tokens, self.weight, others, 0.0, (0, self.tokens.size)), x)

    def _rows(self, tokens: Tensor, others: Tensor | None) -> Tensor:
        part = self.tokens.own.start, self.tokens.size
        return self.tp_group.all_reduce(self.kernels.embed(tokens, self.weight, others, self.scale, part))

    def look_up(self, batch: Batch) -> Tensor:
        """The embeddings of a batch's tokens, with those that soft prompts and adapters give."""
        x = self(batch.rows.token, batch.embeddings)
        if batch.adapters and batch.adapters.embedded is not None and batch.embeddings is not None:
            self.kernels.scatter_rows(batch.embeddings, batch.adapters.embedded[: len(x)], x)
        return x

    def logits(self, states: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        """Computes logits into `out`. Only the first shard of the tensor-parallel group receives them."""
        if self.tp_group.alone:
            self.kernels.linear(states, self.weight, bias, out=out)
            return
        own, part = self.tokens.own, self.kernels.scratch(len(states), self.share)
        self.kernels.linear(
            states, self.weight, None if bias is None else bias[own.start : own.stop], out=part[:, : len(own)]
        )
        self.tp_group.gather(part, out)


def take_runs(runs: list[range], whole: Tensor) -> Tensor:
    return torch.cat([whole[own.start : own.stop] for own in runs])


def spans_of(width: Width) -> tuple[int, list[range]]:
    """The whole size, and the runs of it that this shard holds."""
    if isinstance(width, int):
        return width, [range(width)]
    if isinstance(width, Picks):
        return width
    cuts = [width] if isinstance(width, Cut) else width
    starts = list(accumulate((cut.size for cut in cuts), initial=0))
    return starts[-1], [
        range(start + cut.own.start, start + cut.own.stop) for cut, start in zip(cuts, starts, strict=False)
    ]
