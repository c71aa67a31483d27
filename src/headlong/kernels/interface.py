"""The set of ops. `reference` defines what each computes, and the other back ends are tested against it."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from headlong.kernels.data import (
    Batch,
    Draws,
    Entries,
    KVCache,
    Matrix,
    Moves,
    Rows,
    Samples,
    Settings,
    Slots,
    TopLogprobs,
)


class Kernels(ABC):
    """Activations are [rows, width] with contiguous rows. No op waits for the device or reads a result on the host."""

    device: torch.device
    dtype: torch.dtype  # of activations, norm weights and biases
    page_size: int

    # Storage

    def pack(self, weight: Tensor, quantization: str | None = None) -> Matrix:
        """Takes a weight [out, in] onto the device. The caller may then drop its tensor."""
        if quantization:
            raise NotImplementedError(f"{type(self).__name__} has no {quantization} weights")
        return Matrix(weight.to(self.device, self.dtype).contiguous(), *weight.shape)

    def allocate_cache(self, layers: int, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        """Cells start with any bits at all, so no op may let an unwritten one reach a result."""
        return KVCache(*torch.empty(2, layers, pages, heads, self.page_size, head_dim, dtype=dtype, device=self.device))

    # Models

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """The table's row for each token."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, float32: bool = False) -> Tensor:
        """x @ weight.T + bias. With `float32` the result is not rounded to the activations' type."""

    @abstractmethod
    def rms_norm(self, stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to the residual stream in place, and returns the stream normalized."""

    @abstractmethod
    def gated_silu(self, x: Tensor) -> Tensor:
        """silu(first half of each row) * second half."""

    @abstractmethod
    def rotate_and_cache(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: KVCache) -> None:
        """Rotates each row's queries in place, and writes its rotated keys and its values to its cell.

        `rotations` is float32 [positions, head_dim]: cosines, then sines. Dimension i pairs with i + head_dim / 2.
        """

    @abstractmethod
    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        """Each row's heads attend to what the row may see, all of it read from the cache."""

    # Decoding

    @abstractmethod
    def gather(self, slots: Slots, entries: Entries, rows: Rows, draws: Draws) -> None:
        """Fills `rows` and `draws` for a step from the slots."""

    @abstractmethod
    def scatter_rows(self, x: Tensor, targets: Tensor, out: Tensor) -> None:
        """out[targets[i]] = x[i], except where the target is -1."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, settings: Settings, out: Samples, *, filtered: bool) -> None:
        """Draws a token for each row of float32 logits. `filtered=False` promises that none uses top-k or top-p."""

    @abstractmethod
    def top_logprobs(
        self, logits: Tensor, draws: Draws, settings: Settings, samples: Samples, out: TopLogprobs
    ) -> None:
        """Fills `out` for the rows whose slots ask for log-probs."""

    @abstractmethod
    def commit(self, slots: Slots, entries: Entries, samples: Samples, moves: Moves) -> None:
        """Appends each entry's sampled token to its slot, and goes on down its draft while a child holds that token.

        Sets `samples.accepted`, and fills `moves` [S, D] with what brings the accepted nodes' cells into line.
        """

    @abstractmethod
    def move_cells(self, cache: KVCache, moves: Moves, num_groups: Tensor) -> None:
        """Runs the first `num_groups[0]` groups of moves on every layer."""
