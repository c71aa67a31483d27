"""The layers that only vision towers have. A tower runs eagerly, so it may use PyTorch beside the kernels' ops.

What it does use works element by element, so that no bit of an image depends on the others in its batch.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.layers.linear import Linear, Width
from headlong.layers.weights import Weights
from headlong.parallel.tensor_parallel import Cut


class Patches(NamedTuple):
    """Whole images, end to end. The patches of one token are adjacent, row by row."""

    pixels: Tensor  # [patches, frames * size * size * 3], normalized
    places: NDArray[np.int32]  # [patches, 2] each one's row and column
    grids: NDArray[np.int32]  # [patches, 2] the rows and columns of its image
    batch: Batch  # a row for each patch, which sees its whole image
    token_batch: Batch  # for layers that have a row for each token; only its adapters are valid


class PatchEmbedding:
    """A convolution whose stride is its size, as a matrix product."""

    def __init__(self, weights: Weights, width: int, kernel: Sequence[int], *, bias: bool) -> None:
        self._kernels, shapes = weights.kernels, {"weight": (width, 3, *kernel)}
        self._weight = self._kernels.allocate_matrix(width, range(3 * int(np.prod(kernel))), weights.dtype_for(shapes))
        weights.declare(self._weight, shapes, lambda x: x.movedim(1, -1).flatten(1))
        self._bias = weights.tensor("bias", width) if bias else None

    def __call__(self, pixels: Tensor) -> Tensor:
        return self._kernels.linear(pixels, self._weight, self._bias)


class ClippedLinear(Linear):
    """Projections whose inputs and outputs are each clamped to stored bounds."""

    def __init__(self, weights: Weights, in_features: int | Cut, outputs: Mapping[str, Width]) -> None:
        super().__init__(weights, in_features, {f"{name}.linear": width for name, width in outputs.items()})
        self._bounds = torch.zeros(len(outputs), 4, dtype=torch.float32, device="cpu")
        for name, own in zip(outputs, self._bounds, strict=True):
            shapes = {f"{name}.{side}_{end}": () for side in ("input", "output") for end in ("min", "max")}
            weights.declare(own, shapes, lambda *bounds: torch.stack(bounds))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Projections with the same bounds on their input share a product."""
        products, parts = dict[tuple[float, float], Tensor](), []
        for number, (low, high, *on_output) in enumerate(self._bounds.tolist()):
            if (low, high) not in products:
                products[low, high] = super().__call__(x.clamp(low, high), batch)
            parts.append(products[low, high].split(list(self.widths), dim=1)[number].clamp(*on_output))
        return torch.cat(parts, dim=1)


def axial_rotations(places: NDArray[np.int32], frequencies: Tensor, device: torch.device) -> Tensor:
    """RoPE in two dimensions, as `Batch.rotations`. `frequencies` [2, n] turn n pairs for each column of `places`."""
    angles = torch.arange(int(places.max()) + 1, dtype=torch.float32).numpy()[:, None, None] * frequencies.numpy()
    tables = np.cos(angles.astype(np.float64)), np.sin(angles.astype(np.float64))
    parts = [table[places[:, axis], axis] for table in tables for axis in range(2)]
    return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32)).to(device, non_blocking=True)


def pool(x: Tensor, count: int) -> Tensor:
    """The float32 mean of each run of so many rows."""
    first, *others = x.unflatten(0, (-1, count)).float().unbind(1)
    return torch.div(sum(others, first), count)


def look_up(table: Tensor, indices: NDArray[np.int32]) -> Tensor:
    return table.index_select(0, torch.from_numpy(np.ascontiguousarray(indices)).to(table.device, non_blocking=True))
