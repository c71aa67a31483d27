"""Soft prompts (prompt embeddings) and custom positions. The host uploads only the rows of each prefill chunk.

Nothing of them stays on the device, and so nothing limits their size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headlong.kernels.interface import Kernels
from headlong.models.base import Config
from headlong.runner.transfers import upload
from headlong.types.steps import Admission, StepPlan


def send_soft_rows(embeddings: Tensor, table: bytes, tokens: list[int], first_soft_id: int) -> None:
    """Fills the rows of `embeddings` whose tokens are soft ids, which lie beyond the vocabulary and index `table`."""
    selected = np.array(tokens) - first_soft_id
    [soft] = np.nonzero(selected >= 0)
    if len(soft):  # one copy spans the first soft row to the last; the model ignores the rows of ordinary tokens
        first, end = soft[0], soft[-1] + 1
        rows = np.frombuffer(table, np.float32).reshape(-1, embeddings.shape[1])
        upload(embeddings[first:end], rows[selected[first:end].clip(min=0)])


class Chunk(NamedTuple):
    """A step's part of a prompt that has `inputs`."""

    admission: Admission
    first_row: int
    indices: slice


class PromptFeed:
    def __init__(self, kernels: Kernels, config: Config, max_rows: int) -> None:
        self.embeddings = kernels.allocate(max_rows, config.hidden_size)
        self.positions = torch.full((max_rows,), -1, dtype=torch.int32, device=kernels.device)
        self._unfinished: dict[int, Admission] = {}  # by slot, until its prefill is complete
        self._has_positions = False

    def apply(self, plan: StepPlan, first_rows: Sequence[int], first_soft_id: Callable[[int], int]) -> list[Chunk]:
        """`first_soft_id` depends on the slot, since soft ids start after any tokens that its adapter adds."""
        for admission in plan.admissions:
            self._unfinished.pop(admission.slot, None)
            if admission.inputs:
                self._unfinished[admission.slot] = admission
        if not self._unfinished and not self._has_positions:
            return []
        positions, chunks = np.full(len(self.positions), -1, np.int32), []
        for entry, row in zip(plan.entries, first_rows, strict=True):
            if (source := self._unfinished.get(entry.slot)) is None:
                continue
            assert source.inputs is not None
            start = len(source.tokens) - entry.backlog
            chunks.append(Chunk(source, row, chunk := slice(start, start + entry.count)))
            if source.inputs.positions:
                given = source.inputs.positions[chunk]  # fewer than the rows if these include recomputed output tokens
                positions[row : row + len(given)] = np.array(given) + source.position_offset
            if source.inputs.embeddings:
                send_soft_rows(
                    self.embeddings[row:], source.inputs.embeddings, source.tokens[chunk], first_soft_id(entry.slot)
                )
            if entry.samples:
                del self._unfinished[entry.slot]
        upload(self.positions, positions)
        self._has_positions = bool(positions.max() >= 0)
        return chunks
