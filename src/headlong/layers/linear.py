"""Layers that are one matrix."""

from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.weights import Projection, Weights
from headlong.types.adapters import Target


class Linear:
    """One or more projections of the same input, named with their widths, run as one product."""

    def __init__(self, weights: Weights, in_features: int, outputs: Mapping[str, int], *, bias: bool = False) -> None:
        self.kernels = weights.kernels
        self.weight = weights.matrix({f"{name}.weight": size for name, size in outputs.items()}, in_features)
        self.bias = weights.vector({f"{name}.bias": size for name, size in outputs.items()}) if bias else None
        self.first_target, self.widths = len(weights.projections), tuple(outputs.values())
        for (name, width), start in zip(outputs.items(), accumulate(self.widths, initial=0), strict=False):
            target = Target(weights.prefix + name, in_features, width)
            weights.projections.append(Projection(target, self.weight, self.bias, start))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self.kernels.linear(x, self.weight, self.bias)
        if batch.adapters:
            self.kernels.adapt(x, out, batch.adapters, self.first_target, self.widths)
        return out


class Embedding:
    """A table [vocab, hidden], read in either direction, so that tied embeddings are stored once."""

    def __init__(self, weights: Weights, vocab_size: int, hidden_size: int) -> None:
        self.kernels = weights.kernels
        self.weight = weights.matrix({"weight": vocab_size}, hidden_size)

    def __call__(self, batch: Batch) -> Tensor:
        return self.kernels.embed(batch.rows.token, self.weight, batch.embeddings)

    def logits(self, states: Tensor, out: Tensor) -> None:
        self.kernels.linear(states, self.weight, out=out)
