"""The stage of an embedder, a reranker or a classifier, whose steps end in pooling where others sample."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.models.base import Model
from headlong.parallel.collectives import PipelineLink
from headlong.runner.replay import Replayer
from headlong.runner.stage import Stage
from headlong.runner.transfers import download, to_device, upload
from headlong.types.limits import Limits
from headlong.types.pooling import PoolingMode
from headlong.types.steps import Entry, Guidance, PendingStep, PromptInputs, StepPlan, StepResult, Token

_PLAIN = PromptInputs()
_NOT_A_NUMBER = Token(0, math.nan)


class PoolingStage(Stage):
    """A text's last chunk is pooled. That is the whole text, unless only its last token counts and none sees ahead.

    The host knows a whole text as it is admitted. So for a bidirectional model it computes each row's position, token
    type and sight, in place of those that were gathered.
    """

    def __init__(
        self, model: Model, replayer: Replayer, limits: Limits, cache_dtype: torch.dtype, link: PipelineLink | None
    ) -> None:
        super().__init__(model, replayer, limits, cache_dtype, link)
        assert model.config.pooler is not None
        self._modes, rows = model.config.pooler.modes, limits.max_num_batched_tokens
        self._pools_here = model.is_last and model.tp_group.index == 0
        if self._pools_here:
            self._states = model.kernels.allocate(rows, model.config.hidden_size)
        self._staged = np.zeros((4, -(-rows // 16) * 16), np.int32)  # with aligned rows
        self._tables = torch.zeros(self._staged.shape, dtype=torch.int32, device=model.kernels.device)
        self._skipped: dict[int, int] = {}  # by slot, how many of its first tokens are not pooled
        self._vectors: Callable[[], NDArray[Any]] | None = None
        self._entries: list[Entry] = []

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        entries, wait, self._vectors = self._entries, self._vectors, None

        def read() -> StepResult:
            result = StepResult([[] for _ in entries])
            ended = [index for index, entry in enumerate(entries) if entry.samples]
            for index, vector in zip(ended, wait() if wait else (), strict=False):
                result.pooled[index] = vector.tobytes()
                if not np.isfinite(vector).all():
                    result.tokens[index].append(_NOT_A_NUMBER)
            return result

        return read

    def run_largest_step(self) -> None:
        super().run_largest_step()
        if self._pools_here:
            self._pool(np.array([[0, self.limits.max_num_batched_tokens]]), np.array([0]))

    def _prepare(self, plan: StepPlan) -> None:
        super()._prepare(plan)
        self._entries = plan.entries
        self._skipped = {each.slot: (each.inputs or _PLAIN).num_unpooled for each in plan.admissions}
        if self.model.config.is_bidirectional:
            self._stage_texts(plan)

    def _stage_texts(self, plan: StepPlan) -> None:
        config, admitted = self.model.config, {each.slot: each for each in plan.admissions}
        for entry, row in zip(plan.entries, self._shape.first_rows, strict=True):
            text, index = admitted[entry.slot], np.arange(entry.count)
            position, token_type, visible, visible_in_windows = self._staged[:, row : row + entry.count]
            position[:] = index + text.position_offset
            if (padding := config.padding_position) is not None:
                counts = np.array(text.tokens) != padding
                position[:] = padding + counts.cumsum() * counts
            token_type[:] = index >= ((text.inputs or _PLAIN).second_segment or entry.count)
            visible[:] = entry.count
            visible_in_windows[:] = np.minimum(index + 1 + config.window_radius, entry.count)
        upload(self._tables, self._staged)

    def _complete_batch(self, batch: Batch) -> Batch:
        if not self.model.config.is_bidirectional:
            return batch
        position, token_type, visible, in_windows = (self._tables[i, : len(batch.rows.slot)] for i in range(4))
        rows = batch.rows._replace(position=position, visible=visible)
        return batch._replace(rows=rows, token_types=token_type, visible_in_windows=in_windows)

    def _keep(self, states: Tensor, batch: Batch) -> None:
        if self._pools_here:
            self._kernels.add(states, None, self._states[: len(states)])

    def _make_outputs(self, entries: list[Entry]) -> None:
        if self._pools_here:
            ended = [(row, entry) for row, entry in zip(self._shape.first_rows, entries, strict=True) if entry.samples]
            spans = np.array([(row, row + entry.count) for row, entry in ended])
            skipped = np.array([min(self._skipped.get(entry.slot, 0), entry.count - 1) for _, entry in ended])
            self._vectors = download(self._pool(spans, skipped))

    def _pool(self, spans: NDArray[np.int64], skipped: NDArray[np.int64]) -> Tensor:
        """`spans` [texts, 2] has each text's first row and its end."""
        states = self._states[: spans[-1, 1]].float()
        x = torch.cat([_reduce(mode, states, spans, skipped) for mode in self._modes], dim=1)
        for layer in self.model.pooling_head:
            x = layer(x)
        return x.float()


def _reduce(mode: PoolingMode, states: Tensor, spans: NDArray[np.int64], skipped: NDArray[np.int64]) -> Tensor:
    """`segment_reduce` goes through a text's rows in order, so no bit depends on where the text lies in the step."""
    starts, ends, device = spans[:, 0] + skipped, spans[:, 1], states.device
    if mode in ("cls", "lasttoken"):
        return states.index_select(0, to_device(starts if mode == "cls" else ends - 1, device))
    totals = (ends - starts).astype(np.float32)
    if mode == "weightedmean":
        weights = np.zeros((len(states), 1), np.float32)
        for text, (first, end) in enumerate(spans):
            weights[first:end, 0] = np.arange(1, end - first + 1)
            totals[text] = weights[starts[text] : end].sum()
        states = states * to_device(weights, device)
    offsets = to_device(np.stack([starts, ends], axis=1).flatten(), device)  # every other segment lies between texts
    reduced = torch.segment_reduce(states, "max" if mode == "max" else "sum", offsets=offsets, unsafe=True)[::2]
    if mode == "max":
        return reduced
    return reduced / to_device(np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals, device)[:, None]
