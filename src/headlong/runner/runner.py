"""One step on one rank: gather from the slots, run the model, sample, and commit to the slots."""

import torch

from headlong.decoding.sampler import Sampler
from headlong.execution.replay import Replayer
from headlong.execution.state import DeviceState
from headlong.kernels.data import Batch, Moves
from headlong.kernels.interface import Kernels
from headlong.models.base import Model
from headlong.types.steps import Limits, PendingStep, StepPlan


class Runner:
    def __init__(
        self, model: Model, kernels: Kernels, replayer: Replayer, limits: Limits, cache_dtype: torch.dtype
    ) -> None:
        self.limits = limits
        self.cache = kernels.allocate_cache(
            model.config.num_hidden_layers, limits.num_pages, model.heads.key_values, model.heads.dim, cache_dtype
        )
        self._model = model
        self._kernels = kernels
        self._replayer = replayer
        self._state = DeviceState(limits, kernels.device)
        self._sampler = Sampler(kernels, self._state, self.cache)
        # The final states of the rows that need logits: all that passes from one stage to the next.
        self._states = torch.zeros(
            self._state.max_logits, model.config.hidden_size, dtype=kernels.dtype, device=kernels.device
        )

    def launch(self, plan: StepPlan) -> PendingStep:
        """Nothing here waits for a GPU, so the next step can be launched before this one is read."""
        state, run = self._state, self._replayer.run
        shape = state.apply(plan)
        if plan.page_copies:
            self._kernels.move_cells(self.cache, Moves(state.copies.source, state.copies.target), state.copies.size)
        run(self._forward, shape.num_rows, self.limits.max_num_batched_tokens, shape.has_chunks, shape.has_drafts)
        if shape.num_logits:
            run(
                self._decode, shape.num_logits, state.max_logits, shape.filtered, shape.wants_logprobs, shape.has_drafts
            )
        return self._sampler.fetch(plan.entries, shape)

    def warm_up(self) -> None:
        """Runs the common stages on nothing but padding, so that no request waits for a compiler or a capture."""
        max_rows, max_logits, replayer = self.limits.max_num_batched_tokens, self._state.max_logits, self._replayer
        for rows in replayer.sizes(max_rows):
            replayer.run(self._forward, rows, max_rows, True, False)
        for rows in replayer.sizes(max_logits):
            replayer.run(self._forward, rows, max_rows, False, False)
            for filtered, wants_logprobs in ((False, False), (True, False), (True, True)):
                replayer.run(self._decode, rows, max_logits, filtered, wants_logprobs, False)

    def run_largest_step(self) -> None:
        """Eagerly and on padding, to find how much memory a step needs."""
        has_drafts = self.limits.max_draft_nodes > 0
        self._forward(self.limits.max_num_batched_tokens, True, has_drafts)
        self._decode(self._state.max_logits, True, True, has_drafts)

    def _forward(self, num_rows: int, has_chunks: bool, has_drafts: bool) -> None:
        state = self._state
        rows = state.rows.first(num_rows)
        self._kernels.gather(state.slots, state.entries, rows, state.draws)
        batch = Batch(rows, state.entries, state.slots.page_table, has_chunks, has_drafts)
        self._kernels.scatter_rows(self._model(batch, self.cache), rows.logit_row, self._states)

    def _decode(self, num_logits: int, filtered: bool, wants_logprobs: bool, has_drafts: bool) -> None:
        logits = self._model.logits(self._states[:num_logits])
        self._sampler(logits, filtered=filtered, wants_logprobs=wants_logprobs, has_drafts=has_drafts)
