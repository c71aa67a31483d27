"""A LoRA adapter's changes to the embeddings and the LM head, on the device.

Their sizes run from a few rows to a whole matrix, so each has memory of its own and no graph or recording holds them:
they run eagerly, before and after the replayed parts of a step. Products go through the kernels, and the rest is
elementwise, so a row's bits do not depend on the other rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import PANEL
from headlong.kernels.interface import Kernels
from headlong.kernels.weights import Matrix
from headlong.layers.linear import Embedding
from headlong.types.adapters import PackedArray, SavedRows, TableChange


def to_array(tensor: Tensor) -> PackedArray:
    data = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return PackedArray(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def from_array(array: PackedArray) -> Tensor:
    return torch.frombuffer(bytearray(array.data), dtype=getattr(torch, array.dtype)).view(array.shape)


def indexable(x: Tensor) -> Any:
    """`x` for indexing: on a CPU a NumPy view, as PyTorch would wake its own threads to spin beside the kernels'."""
    return x.numpy() if x.is_cpu else x


class DeviceRows(NamedTuple):
    """`SavedRows` on the device."""

    ids: Tensor
    rows: Matrix

    @classmethod
    def load(cls, kernels: Kernels, saved: SavedRows) -> "DeviceRows":
        return cls(from_array(saved.ids).to(kernels.device), kernels.pack_freeable(from_array(saved.values)))


class _Change:
    def __init__(self, kernels: Kernels, change: TableChange, saved: DeviceRows | None, *, is_head: bool) -> None:
        self._kernels, self._saved = kernels, saved
        self._factors: Sequence[Matrix] = ()  # in the order in which they are applied
        if change.by_token and change.by_hidden:
            padding = -change.by_token.shape[1] % PANEL
            by_token = F.pad(from_array(change.by_token), (0, padding))
            by_hidden = F.pad(from_array(change.by_hidden), (0, 0, 0, padding))
            self._factors = [*map(kernels.pack_freeable, (by_hidden, by_token) if is_head else (by_token, by_hidden.T))]
        self._gain = None if change.gain is None else indexable(from_array(change.gain).to(kernels.device))


class EmbeddingChange(_Change):
    def __init__(self, base: Embedding, change: TableChange, saved: DeviceRows | None, first_soft_id: int) -> None:
        super().__init__(base.kernels, change, saved, is_head=False)
        self._base, self._first_soft_id = base, first_soft_id
        if saved:  # each token's saved row; the `embed` op leaves alone those that point beyond the last
            self._row_of = torch.full((first_soft_id + 1,), len(saved.ids), dtype=torch.int32, device=saved.ids.device)
            self._row_of[saved.ids] = torch.arange(len(saved.ids), dtype=torch.int32, device=saved.ids.device)

    def __call__(self, tokens: Tensor, embeddings: Tensor, rows: Any) -> None:
        """Fills these `rows` of `embeddings` for their tokens, except those that a soft prompt has filled."""
        kernels, scale, as_tensor = self._kernels, self._base.scale, torch.as_tensor
        own, soft = indexable(tokens)[rows], indexable(embeddings)[rows]
        x = self._base(as_tensor(own), as_tensor(soft))
        if self._saved:
            places = indexable(self._row_of)[own.clip(max=self._first_soft_id)]
            x = kernels.embed(as_tensor(places), self._saved.rows, x, scale)
            x = self._base.norm(x) if self._base.norm else x  # which leaves the base's rows as they are
        y = indexable(x)
        if self._factors:
            by_token, by_hidden = self._factors
            low = kernels.embed(as_tensor(own.clip(max=by_token.out_features - 1)), by_token, None, scale)
            y += indexable(kernels.linear(low, by_hidden))
        if self._gain is not None:
            y *= self._gain
        where = np.where if embeddings.is_cpu else torch.where
        indexable(embeddings)[rows] = where((own < self._first_soft_id)[:, None], y, soft)


class HeadChange(_Change):
    def __init__(
        self, kernels: Kernels, change: TableChange, saved: DeviceRows | None, vocab_size: int, bias: Tensor | None
    ) -> None:
        super().__init__(kernels, change, saved, is_head=True)
        self._size = vocab_size
        self._bias = None if bias is None else indexable(F.pad(bias.float(), (0, vocab_size - len(bias))))

    def __call__(self, states: Tensor, logits: Tensor, rows: Any) -> None:
        """Rewrites these `rows` of `logits`. Unless the whole head was saved, they must hold uncapped base logits."""
        kernels, x = self._kernels, torch.as_tensor(indexable(states)[rows])
        if self._saved and len(self._saved.ids) == self._size:
            y = indexable(kernels.linear_wide(x, self._saved.rows, None))
        else:
            y = indexable(logits)[rows, : self._size]
            if self._bias is not None:
                y -= self._bias
            if self._saved:
                y[:, indexable(self._saved.ids)] = indexable(kernels.linear_wide(x, self._saved.rows, None))
        if self._factors:
            by_hidden, by_token = self._factors
            y += indexable(kernels.linear_wide(kernels.linear(x, by_hidden), by_token, None))
        if self._gain is not None:
            y *= self._gain
        if self._bias is not None:
            y += self._bias
        indexable(logits)[rows, : self._size] = y
