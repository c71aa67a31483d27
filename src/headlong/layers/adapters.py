"""Packing a LoRA adapter into the form that `kernels.data.Adapters` describes, and DoRA's arithmetic."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import PANEL
from headlong.kernels.interface import Kernels
from headlong.layers.weights import Projection
from headlong.types.adapters import Adapter, Slice, Target


class LowRank(NamedTuple):
    """An adapter's change to one target: W + B @ A, with each row then rescaled to its magnitude if there is one."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank], with the scaling in it
    magnitude: Tensor | None = None  # [out]

    def sliced(self, rows: Slice) -> "LowRank":
        b = self.b[rows.start : rows.stop]
        return LowRank(b.T, self.a.T) if rows.transposed else LowRank(self.a, b)


def whole_panels(size: int) -> int:
    return -(-size // PANEL) * PANEL


def packed_size(targets: Sequence[Target], rank: int) -> int:
    """The values in an adapter that changes and scales every target."""
    return sum(sum(_sizes(target, whole_panels(rank))) for target in targets)


def pack_adapter(changes: Mapping[str, LowRank], targets: Sequence[Target], dtype: torch.dtype) -> Adapter:
    table, blocks, magnitudes, offset = [], [], {}, 0
    for index, target in enumerate(targets):
        if (change := changes.get(target.name)) is None:
            table.append((0, 0, False))
            continue
        change = change.sliced(target.slice) if target.slice else change
        rank, out = whole_panels(len(change.a)), whole_panels(target.features[0])
        own = [_to_panels(change.a.to(dtype), rank, target.features[1]), _to_panels(change.b.to(dtype), out, rank)]
        if change.magnitude is not None:
            magnitudes[index] = change.magnitude.float().numpy().tobytes()
            own.append(torch.zeros(2 * out, dtype=dtype))  # for `Rescaler` to fill
        table.append((offset, rank, change.magnitude is not None))
        blocks += own
        offset += sum(map(len, own))
    weights = torch.cat(blocks).view(torch.uint8).numpy().tobytes()
    digest = hashlib.sha256(msgspec.msgpack.encode((table, magnitudes)))
    digest.update(weights)
    return Adapter(key=digest.digest(), table=table, weights=weights, magnitudes=magnitudes)


class Rescaler:
    """Finds DoRA's gains, which depend on the model's own weights, without ever forming W + B @ A."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._squared_norms: dict[str, Tensor] = {}  # of each target's rows

    def fill(self, projection: Projection, packed: Tensor, rank: int, magnitude: Tensor) -> None:
        """`packed` starts at the target's A."""
        target, matrix, bias, start = projection
        width, sizes = target.out_features, _sizes(target, rank)
        a, b, gain, shift = packed[: sum(sizes)].split(sizes)
        a, b = _from_panels(a, target.in_features), _from_panels(b, rank)[:width].float()
        overlap = self._kernels.linear(a, matrix)[:, start : start + width].T  # W @ A.T
        squares = self._own_squares(projection) + ((2 * overlap + b @ (a.float() @ a.float().T)) * b).sum(1)
        gain[:width] = excess = magnitude * squares.rsqrt() - 1  # kept apart from the 1, for 16-bit types
        if bias is not None:  # which is not rescaled
            shift[:width] = -excess * bias[start : start + width]

    def _own_squares(self, projection: Projection) -> Tensor:
        target, matrix, _, start = projection
        if target.name not in self._squared_norms:
            rows = torch.arange(start, start + target.out_features, dtype=torch.int32, device=self._kernels.device)
            squares = [self._kernels.embed(some, matrix).float().square().sum(1) for some in rows.split(1024)]
            self._squared_norms[target.name] = torch.cat(squares)
        return self._squared_norms[target.name]


def _sizes(target: Target, rank: int) -> list[int]:
    """Of A, B, the gain and the shift."""
    out = whole_panels(target.features[0])
    return [rank * target.features[1], out * rank, out, out]


def _to_panels(weight: Tensor, out: int, depth: int) -> Tensor:
    return F.pad(weight, (0, depth - weight.shape[1], 0, out - len(weight))).reshape(-1, PANEL, depth).mT.flatten()


def _from_panels(packed: Tensor, depth: int) -> Tensor:
    return packed.view(-1, depth, PANEL).mT.contiguous().view(-1, depth)
