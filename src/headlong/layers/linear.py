"""Layers that are one matrix, or one for each head."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.weights import Part, Projection, Weights
from headlong.types.adapters import Slice, Target


class Linear:
    """One or more projections of the same input, named with their widths, run as one product."""

    def __init__(
        self,
        weights: Weights,
        in_features: int,
        outputs: Mapping[str, int],
        *,
        bias: bool | Sequence[str] = False,
        transposed: bool = False,
        wide: bool = False,
    ) -> None:
        """`bias` may name the projections that have one. If `transposed`, weights are stored [in, out].

        If `wide`, the result is float32.
        """
        self.kernels = weights.kernels
        self.product = self.kernels.linear_wide if wide else self.kernels.linear
        shapes = {name: (in_features, size) if transposed else (size, in_features) for name, size in outputs.items()}
        self.weight = weights.matrix(*(Part(f"{name}.weight", shape, transposed) for name, shape in shapes.items()))
        self.bias = None
        if bias:
            biases = [
                weights.vector({f"{name}.bias": size})
                if bias is True or name in bias
                else self.kernels.allocate(1, size)[0]
                for name, size in outputs.items()
            ]
            self.bias = torch.cat(biases)
        self.first_target, self.widths = len(weights.projections), tuple(outputs.values())
        for (name, width), start in zip(outputs.items(), accumulate(self.widths, initial=0), strict=False):
            target = Target(weights.prefix + name, in_features, width)
            weights.projections.append(Projection(target, self.weight, self.bias, start))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self.product(x, self.weight, self.bias)
        if batch.adapters:
            self.kernels.adapt(x, out, batch.adapters, self.first_target, self.widths)
        return out


class HeadLinear:
    """Multiplies each head by its own rows of one stored weight, or by their transpose."""

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, int], heads: list[range], *, transposed: bool
    ) -> None:
        self.kernels = weights.kernels
        self.weight = weights.stack([[Part(f"{name}.weight", shape, transposed, rows)] for rows in heads])
        self.first_target, self.widths = len(weights.projections), (self.weight.out_features,) * len(heads)
        for index, rows in enumerate(heads):
            target = Target(weights.prefix + name, shape[1], shape[0], Slice(rows.start, rows.stop, transposed))
            weights.projections.append(Projection(target, self.weight.member(index), None, 0))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """From [rows, heads, in] to [rows, heads * out]."""
        out = self.kernels.linear_heads(x, self.weight)
        if batch.adapters:
            self.kernels.adapt(x, out, batch.adapters, self.first_target, self.widths)
        return out


class Embedding:
    """A table [vocab, hidden], read in either direction, so that tied embeddings are stored once."""

    def __init__(self, weights: Weights, vocab_size: int, hidden_size: int, scale: float = 1.0) -> None:
        """`scale` applies to the rows that are looked up, and not to a soft prompt's."""
        self.kernels = weights.kernels
        self.weight = weights.matrix(Part("weight", (vocab_size, hidden_size)))
        self.scale = torch.tensor(scale, dtype=self.kernels.dtype).item()  # rounded as in training

    def __call__(self, tokens: Tensor, others: Tensor | None = None) -> Tensor:
        return self.kernels.embed(tokens, self.weight, others, self.scale)

    def logits(self, states: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        self.kernels.linear(states, self.weight, bias, out=out)
