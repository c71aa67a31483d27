"""Speculative decoding with a learned drafter (EAGLE, Medusa, MTP), which writes its draft trees into the slots.

The drafter runs after every step on that step's rows, each paired with the token that follows it. So its KV cache has
the model's page numbers and is copied, shared and compacted alike. Expansion adds a few pages for each sequence.
Gemma 4's assistant has no KV cache: it runs only while it drafts, and reads the model's.
"""

from collections.abc import Callable, Iterable

import torch
from msgspec.structs import replace
from torch import Tensor

from headlong.kernels.data import Batch
from headlong.models.learned.base import DraftHead
from headlong.runner.cache_layout import PageLayout
from headlong.runner.draft_expansion import DraftExpander
from headlong.runner.kv_cache import PagedCache
from headlong.runner.replay import Replayer
from headlong.runner.sampling.sampler import Sampler
from headlong.runner.stage import BatchHints
from headlong.runner.state import DeviceState
from headlong.types.limits import Limits
from headlong.types.steps import DraftExpansion, DraftTree, StepPlan

_FEW_SEQUENCES = 8


class Drafting:
    def __init__(
        self,
        head: DraftHead,
        replayer: Replayer,
        state: DeviceState,
        limits: Limits,
        aux_states: Tensor,
        sampler: Sampler,
        target_cache: PagedCache,
        cache_dtype: torch.dtype,
    ) -> None:
        kernels, vocabulary = head.kernels, torch.arange(head.vocab_size) if head.token_map is None else head.token_map
        self._head, self._kernels, self._replayer, self._state, self._limits = head, kernels, replayer, state, limits
        self._aux_states, self._accepted = aux_states, sampler.accepted
        self._expander = DraftExpander(kernels, state, sampler.settings, limits, vocabulary, head.num_positions)
        self._following, self._ends = kernels.allocate(2, limits.max_num_batched_tokens, torch.int32)
        self._roots = kernels.allocate(limits.max_num_seqs, head.carry_width)  # by slot, the state after its last token
        self._parents, self._carries = (kernels.allocate(self._expander.capacity, head.carry_width) for _ in range(2))
        # A draft skips the rest of its sequence's last page, which a GPU still reads, so it relies on zeroed pages.
        layout = PageLayout(head.caches, limits.tables[:1], kernels, cache_dtype)
        self.cache = PagedCache(layout, kernels, state, replace(limits, num_pages=self._expander.num_pages))
        # The last token is not cached yet, and a window counts it.
        self._target_caches = {
            spec: cache._replace(window=max(1, cache.window - 1) if cache.window else 0)
            for spec, cache in target_cache.layers.items()
        }

    def prepare(self, plan: StepPlan) -> None:
        """Applies the plan's page transfers, page copies and draft expansion, before the step's forward pass."""
        if self._head.caches:
            self.cache.prepare(plan)
        if plan.expansion:
            self.expand_drafts(plan.expansion)

    def observe(self, num_rows: int, hints: BatchHints, *, has_drafts: bool) -> None:
        """Runs the drafter on the step's rows, after the step's commit."""
        self._replayer.run(self._observe, num_rows, self._limits.max_num_batched_tokens, hints)
        if self._head.caches and has_drafts:
            self._replayer.run(self._move_cells, 1, 1)

    def expand_drafts(self, expansion: DraftExpansion) -> None:
        """Expands a draft tree for each slot, and writes it into the slot."""
        self._expander.start(expansion)
        for level in range(expansion.depth):
            rows, is_last = len(expansion.slots) * (expansion.width if level else 1), level == expansion.depth - 1
            self._replayer.run(self._expand_level, rows, self._expander.capacity, level, expansion.width, is_last)

    def fetch(self, expansion: DraftExpansion) -> Callable[[], list[DraftTree]]:
        return self._expander.fetch(expansion)

    def warm_up(self, steps: Iterable[tuple[int, BatchHints]]) -> None:
        """Warms up for steps with these rows and hints, and for drafting at small batch sizes, where it pays most."""
        for num_rows, hints in steps:
            self._replayer.prepare(self._observe, num_rows, self._limits.max_num_batched_tokens, hints)
        for count in self._replayer.sizes(_FEW_SEQUENCES, self._limits.max_num_seqs):
            for nodes in 32, 16, 8, 4, 2, 1:
                self.expand_drafts(DraftExpansion.of(list(range(count)), nodes, self._limits))

    def run_largest(self) -> None:
        self._observe(self._limits.max_num_batched_tokens, BatchHints(True, True, True))
        self._expand_level(self._expander.capacity, min(1, self._head.max_depth - 1), 1, True)

    def _observe(self, num_rows: int, hints: BatchHints) -> None:
        kernels, state, (chunks, drafts, singles) = self._kernels, self._state, hints
        rows, following, ends = state.rows.first(num_rows), self._following[:num_rows], self._ends[:num_rows]
        kernels.follow(state.slots, rows, self._accepted, self._limits.vocab_size, following, ends)
        batch = Batch(
            rows._replace(token=following), state.entries, self.cache.layers, chunks, drafts, has_singles=singles
        )
        carries = self._head.observe(self._aux_states[:num_rows], batch)
        kernels.scatter_rows(carries, ends, self._roots[:, : carries.shape[1]])

    def _move_cells(self, _: int) -> None:
        self.cache.compact()

    def _expand_level(self, rows: int, level: int, width: int, is_last: bool) -> None:
        kernels, expander, carries = self._kernels, self._expander, self._carries[:rows]
        if level or self._head.reads_target_cache:
            batch, tree_state = self._batch_of_level(rows, level, width), expander.tree_state
            earlier, sources = (self._carries, tree_state.source) if level else (self._roots, tree_state.owner)
            kernels.gather_rows(earlier, sources[:rows], self._parents)
            kernels.add(self._head.advance(self._parents[:rows], batch), None, carries)
        else:
            kernels.gather_rows(self._roots, expander.tree_state.owner[:rows], self._carries)
        self._head.logits(carries, level, expander.logits[:rows])
        expander.rank(rows, level)
        if is_last:
            expander.select_nodes(level + 1, width)

    def _batch_of_level(self, rows: int, level: int, width: int) -> Batch:
        expander = self._expander
        if self._head.reads_target_cache:
            return Batch(*expander.anchor(rows, level, width), self._target_caches, True, False, has_singles=False)
        table = expander.tree_state.page_table
        caches = {spec: cache._replace(page_table=table) for spec, cache in self.cache.layers.items()}
        return Batch(expander.branch(rows, level, width), expander.entries, caches, True, True, has_singles=False)
