"""RMSNorm and LayerNorm, fused with the residual addition that comes before them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headlong.kernels.data import Batch, Norm, whole_panels
from headlong.kernels.interface import Kernels
from headlong.layers.weights import NamedNorm, Weights
from headlong.parallel.tensor_parallel import Cut


def register_norm(weights: Weights, name: str, norm: Norm, offset: float = 0.0, scale: float = 1.0) -> slice:
    """Lets adapters replace it. Returns its columns of `Adapters.norms`."""
    start = whole_panels(weights.norms[-1].columns.stop) if weights.norms else 0
    columns = slice(start, start + len(norm.weight) * (1 + (norm.bias is not None)))
    weights.norms.append(NamedNorm(name, norm, offset, scale, columns))
    return columns


def adapted_norm(norm: Norm, columns: slice, batch: Batch) -> Norm:
    if not (adapters := batch.adapters) or adapters.norms is None:
        return norm
    return norm._replace(adapted=adapters.norms[:, columns], adapter_slots=adapters.norm_slots)


class RMSNorm:
    centered = False

    def __init__(
        self, weights: Weights, size: int, eps: float, *, offset: float = 0.0, scale: float = 1.0, bias: bool = True
    ) -> None:
        """`offset` is added to the stored weight, and `scale` multiplies their sum. `bias` is for a centered one."""
        self.kernels = weights.kernels
        weight = weights.tensor("weight", size, dtype=torch.float32, transform=lambda x: (x.float() + offset) * scale)
        shift = weights.tensor("bias", size, dtype=torch.float32) if self.centered and bias else None
        self.norm = Norm(weight, shift, eps, self.centered)
        self._columns = register_norm(weights, weights.prefix[:-1], self.norm, offset, scale)

    def __call__(self, stream: Tensor, update: Tensor | None = None, batch: Batch | None = None) -> Tensor:
        """Adds `update` to `stream` in place, and returns the stream normalized."""
        return self.kernels.normalize(stream, update, self.norm if batch is None else self.for_batch(batch))

    def for_batch(self, batch: Batch) -> Norm:
        return adapted_norm(self.norm, self._columns, batch)


class LayerNorm(RMSNorm):
    centered = True


class UnitNorm(RMSNorm):
    """An RMSNorm without a weight."""

    def __init__(self, kernels: Kernels, size: int, eps: float) -> None:
        self.kernels, self.norm = kernels, Norm(torch.ones(size, dtype=torch.float32, device=kernels.device), None, eps)

    def for_batch(self, batch: Batch) -> Norm:
        return self.norm


class NoNorm(RMSNorm):
    """Stands before a layer that reads the residual stream as it is.

    The scales of an FP8 KV cache suppose that its mean square is 1, and leave room for several times that.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def __call__(self, stream: Tensor, update: Tensor | None = None, batch: Batch | None = None) -> Tensor:
        return stream if update is None else self.kernels.add(stream, update, stream)


class WholeRows:
    """Gives every shard all the columns of some widths that are cut among them, for a norm that spans shards."""

    def __init__(self, weights: Weights, cuts: Sequence[Cut]) -> None:
        self._kernels, self._tp_group, self._cuts = weights.kernels, weights.tp_group, cuts
        width = sum(cut.size for cut in cuts)
        self._zeros = torch.zeros(1, width, dtype=self._kernels.dtype, device=self._kernels.device)

    def __call__(self, *parts: Tensor) -> Sequence[Tensor]:
        kernels, tp_group, sizes = self._kernels, self._tp_group, [cut.size for cut in self._cuts]
        whole = kernels.scratch(len(parts[0]), sum(sizes), kernels.dtype)
        kernels.add(self._zeros.expand(len(whole), -1), None, whole)
        for part, out, (size, own) in zip(parts, whole.split(sizes, dim=1), self._cuts, strict=True):
            if tp_group.index % (len(own) * tp_group.count // size) == 0:  # a replicated head counts once
                kernels.add(part, None, out[:, own.start : own.stop])
        return torch.split(tp_group.all_reduce(whole), sizes, dim=1)


class WideNorms:
    """One RMSNorm across all of a row's query heads, and one across all its key heads."""

    def __init__(self, weights: Weights, queries: Cut, keys: Cut, eps: float) -> None:
        self.norms = RMSNorm(weights / "q_norm", queries.size, eps), RMSNorm(weights / "k_norm", keys.size, eps)
        self._kernels, self._cuts = weights.kernels, (queries, keys)
        self._whole = None if weights.tp_group.alone else WholeRows(weights, self._cuts)

    def __call__(self, qkv: Tensor, batch: Batch) -> None:
        """Normalizes the queries and keys in place."""
        queries, keys = (len(cut.own) for cut in self._cuts)
        parts = qkv[:, :queries], qkv[:, queries : queries + keys]
        if self._whole is None:
            for norm, part in zip(self.norms, parts, strict=True):
                self._kernels.normalize(part, None, norm.for_batch(batch), part)
            return
        for norm, part, whole, (_, own) in zip(self.norms, parts, self._whole(*parts), self._cuts, strict=True):
            self._kernels.add(norm(whole, None, batch)[:, own.start : own.stop], None, part)
