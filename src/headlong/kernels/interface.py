"""The set of ops. `reference` defines what each computes, and the other back ends are tested against it."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from headlong.kernels.data import (
    Adapters,
    Batch,
    Candidates,
    Draws,
    Entries,
    KVCache,
    Matrix,
    Moves,
    Rows,
    Rules,
    Samples,
    Scores,
    Settings,
    Slots,
    TopLogprobs,
)


class Kernels(ABC):
    """Activations are [rows, width] with contiguous rows. No op waits for the device or reads a result on the host."""

    device: torch.device
    dtype: torch.dtype  # of activations, norm weights and biases
    page_size: int
    uses_promises = False  # whether it gains by those of a `Batch`; if not, one recording serves all steps

    # Storage

    def pack(self, weight: Tensor, quantization: str | None = None) -> Matrix:
        """Takes a weight [out, in] onto the device. The caller may then drop its tensor."""
        if quantization:
            raise NotImplementedError(f"{type(self).__name__} has no {quantization} weights")
        return Matrix(weight.to(self.device, self.dtype).contiguous(), *weight.shape)

    def allocate_cache(self, layers: int, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        """Cells start with any bits at all, so no op may let an unwritten one reach a result."""
        return KVCache(*torch.empty(2, layers, pages, heads, self.page_size, head_dim, dtype=dtype, device=self.device))

    def allocate(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros that outlive a step, by default of the activations' type. `linear` can write to them."""
        return torch.zeros(rows, width, dtype=dtype or self.dtype, device=self.device)

    # Models

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, others: Tensor | None = None) -> Tensor:
        """The table's row for each token. Token i, if it lies beyond the table, gets `others[i]`."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias. `out` is float32, and takes the result without rounding it to the activations' type."""

    @abstractmethod
    def adapt(self, x: Tensor, out: Tensor, adapters: Adapters, first_target: int, widths: tuple[int, ...]) -> None:
        """Adds x @ A.T @ B.T to the rows of `out` that have an adapter; then, if it is scaled, out * gain + shift.

        `out` holds consecutive targets side by side, with these widths.
        """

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

        A head whose values are not all finite in the cache's type gets NaN keys and zero values. A row that sees it
        still fails, and one that masks it can multiply it by 0.
        """

    @abstractmethod
    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        """Each row's heads attend to what the row may see, all of it read from the cache."""

    # Decoding

    @abstractmethod
    def gather(self, slots: Slots, entries: Entries, positions: Tensor, rows: Rows, draws: Draws) -> None:
        """Fills `rows` and `draws` for a step from the slots. `positions` [T] overrides, except where it is -1."""

    @abstractmethod
    def scatter_rows(self, x: Tensor, targets: Tensor, out: Tensor) -> None:
        """out[targets[i]] = x[i], except where the target is -1."""

    @abstractmethod
    def apply_rules(
        self, logits: Tensor, slots: Slots, draws: Draws, settings: Settings, rules: Rules, scores: Scores
    ) -> None:
        """Fills `scores.values` and `scores.top_p` for the rows that sample under rules. Logits are float32."""

    @abstractmethod
    def find_bands(self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores) -> None:
        """Fills `scores.band` for the rows that sample under filters."""

    @abstractmethod
    def expose_scores(self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores) -> None:
        """Overwrites the logits of exposed slots with their scores, filtered and divided by any temperature."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores, out: Samples) -> None:
        """Draws a token for each row, or takes the one that is given."""

    @abstractmethod
    def list_candidates(
        self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores, samples: Samples, out: Candidates
    ) -> None:
        """Fills `out` for the rows that sample for a beam, which always has rules."""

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
