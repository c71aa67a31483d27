"""Layers that are one matrix."""

from collections.abc import Mapping

from torch import Tensor

from headlong.layers.weights import Weights


class Linear:
    """One or more projections of the same input, named with their widths, run as one product."""

    def __init__(self, weights: Weights, in_features: int, outputs: Mapping[str, int], *, bias: bool = False) -> None:
        self.kernels = weights.kernels
        self.weight = weights.matrix({f"{name}.weight": size for name, size in outputs.items()}, in_features)
        self.bias = weights.vector({f"{name}.bias": size for name, size in outputs.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)


class Embedding:
    """A table [vocab, hidden], read in either direction, so that tied embeddings are stored once."""

    def __init__(self, weights: Weights, vocab_size: int, hidden_size: int) -> None:
        self.kernels = weights.kernels
        self.weight = weights.matrix({"weight": vocab_size}, hidden_size)

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.kernels.embed(tokens, self.weight)

    def logits(self, states: Tensor) -> Tensor:
        return self.kernels.linear(states, self.weight, float32=True)
