"""A learned drafter on the device. It observes every step, and grows drafts into the slots when it is asked to.

It observes a step's own rows, each paired with the token that follows it. So its cache has the model's page numbers,
and is copied, shared and compacted as the model's is. Only a growing draft needs more: a few pages for each sequence.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from headlong.decoding.growth import Forest
from headlong.decoding.ranking import Ranker
from headlong.decoding.sampler import Sampler
from headlong.execution.arena import Arena, ints
from headlong.execution.graphs import Graphs
from headlong.execution.replay import Eager, Replayer
from headlong.execution.state import DeviceState
from headlong.execution.transfers import download, upload
from headlong.kernels.data import Batch, Entries, KVCache, LayerCache, Rows
from headlong.models.learned.base import Head
from headlong.types.steps import MAX_GROWTH_DEPTH, MAX_GROWTH_WIDTH, GrownTree, Growth, Limits

_MOST_CELLS = (MAX_GROWTH_DEPTH - 1) * MAX_GROWTH_WIDTH  # the last level's nodes are never run
_FEW_SEQUENCES = 8


class Drafting:
    def __init__(
        self,
        head: Head,
        replayer: Replayer,
        state: DeviceState,
        limits: Limits,
        tapped: Tensor,
        sampler: Sampler,
        cache_dtype: torch.dtype,
    ) -> None:
        kernels, seqs, size = head.kernels, limits.max_num_seqs, limits.page_size
        self._head, self._kernels, self._state, self._limits = head, kernels, state, limits
        self._tapped, self._accepted = tapped, sampler.accepted
        # A graph can hold the bookkeeping too, which is PyTorch's. A recording holds only the network.
        self._whole: Replayer = replayer if isinstance(replayer, Graphs) else Eager()
        self._network: Replayer = Eager() if isinstance(replayer, Graphs) else replayer
        self._capacity = rows = 2 * limits.max_growth_rows  # a graph's bucket at most doubles them
        self._own_pages = -(-_MOST_CELLS // size)
        self._nodes, self._entries = Arena(
            kernels.device,
            Rows(*[ints(rows)] * 9)._replace(ancestors=ints(rows, -(-(size + _MOST_CELLS) // 32))),
            Entries(ints(1), *[ints(seqs)] * 7),
        ).groups
        self._following, self._root_slots = kernels.allocate(2, limits.max_num_batched_tokens, torch.int32)
        self._slots = torch.zeros(seqs, dtype=torch.int32, device=kernels.device)  # of the growing sequences
        self._table = kernels.allocate(seqs, state.page_tables[0].shape[1] + self._own_pages, torch.int32)
        self._roots = kernels.allocate(seqs, head.carry_width)  # by slot, the carry after its last token
        self._parents, self._carries = (kernels.allocate(rows, head.carry_width) for _ in range(2))
        self._ranker = Ranker(kernels, rows, head.vocab_size, head.token_map, sampler.settings)
        self._logprobs = torch.zeros_like(state.slots.draft_tokens, dtype=torch.float32)  # by slot and node
        self.cache: KVCache | None = None
        if head.has_cache:
            self.cache = kernels.allocate_cache(
                1, limits.num_pages + seqs * self._own_pages, head.cache_shape, cache_dtype
            )
            # A draft skips the rest of its sequence's last page, which a GPU reads all the same.
            if kernels.device.type == "cuda":
                self.cache.values.zero_()

    def observe(self, num_rows: int, promises: tuple[bool, bool, bool], *, has_drafts: bool) -> None:
        """After the step's commit. `promises` are a `Batch`'s: of chunks, drafts and singles."""
        self._whole.run(self._observe, num_rows, self._limits.max_num_batched_tokens, promises)
        if self.cache and has_drafts:
            self._kernels.move_cells(self.cache, self._state.page_tables[0], self._state.entries, self._state.moves)

    def grow(self, growth: Growth) -> None:
        """Writes each slot's draft. Padding repeats a sequence, which is then written twice."""
        upload(self._slots, np.resize(np.array(growth.slots, np.int32), len(self._slots)))
        self._whole.run(self._grow, len(growth.slots), len(self._slots), growth.depth, growth.width)

    def fetch(self, growth: Growth) -> Callable[[], list[GrownTree]]:
        slots, count = self._state.slots, min(growth.num_nodes, self._logprobs.shape[1])
        members = self._slots[: len(growth.slots)]
        copies = [download(x[members, :count]) for x in (slots.draft_tokens, slots.draft_parents, self._logprobs)]
        return lambda: [GrownTree(*each) for each in zip(*(wait().tolist() for wait in copies), strict=True)]

    def warm_up(self, steps: Iterable[tuple[int, tuple[bool, bool, bool]]]) -> None:
        """For steps of these rows and promises, and for the drafts of a few sequences, where drafting pays most."""
        for num_rows, promises in steps:
            self.observe(num_rows, promises, has_drafts=False)
        for count in self._whole.sizes(_FEW_SEQUENCES, len(self._slots)):
            for nodes in 32, 16, 8, 4, 2, 1:
                self.grow(Growth.of([0] * count, nodes, self._limits))

    def run_largest(self) -> None:
        self._observe(self._limits.max_num_batched_tokens, (True, True, True))
        self._grow(len(self._slots), min(2, self._head.max_depth), 1)

    def _observe(self, num_rows: int, promises: tuple[bool, bool, bool]) -> None:
        state, rows = self._state, self._state.rows.first(num_rows)
        slot, tokens = rows.slot.clamp(min=0), state.slots.tokens
        following = tokens[slot, (rows.place + 1).clamp_(max=tokens.shape[1] - 1)]  # stale after a rejected node
        self._following[:num_rows] = following.where(following < self._limits.vocab_size, 0)  # not a soft prompt's id
        on_path = (rows.cell < rows.visible) | (self._accepted[rows.logit_row] == 1)
        self._root_slots[:num_rows] = rows.slot.where(on_path & (rows.place == state.slots.lengths[slot] - 2), -1)
        self._network.run(self._observe_rows, num_rows, self._limits.max_num_batched_tokens, promises)

    def _observe_rows(self, num_rows: int, promises: tuple[bool, bool, bool]) -> None:
        state, (chunks, drafts, singles) = self._state, promises
        rows = state.rows.first(num_rows)._replace(token=self._following[:num_rows])
        batch = Batch(rows, state.entries, self._caches(state.page_tables[0]), chunks, drafts, has_singles=singles)
        self._kernels.scatter_rows(
            self._head.observe(self._tapped[:num_rows], batch), self._root_slots[:num_rows], self._roots
        )

    def _grow(self, count: int, depth: int, width: int) -> None:
        slots, members, rows = self._state.slots, self._slots[:count], count * width
        forest, nodes = Forest(count, members.device), self._nodes.first(rows)
        self._carries[:count] = self._roots[members]
        generated = slots.lengths[members] - slots.prompt_lengths[members]
        self._ranker.aim(members, generated, 1)
        self._network.run(self._rank_roots, count, self._capacity)
        forest.add_level(*self._ranker.best(count, 1, width))
        if depth > 1:
            number = torch.arange(count, device=members.device)[:, None]
            first_cell = self._lay_out(members, number, width)
            bits = torch.arange(32 * nodes.ancestors.shape[1], device=members.device)
            paths = torch.zeros(count, 1, len(bits), dtype=torch.bool, device=members.device)
        for level in range(1, depth):
            tokens, parents = forest.advance(width)
            self._parents[:rows] = self._carries[(number * paths.shape[1] + parents).flatten()]
            nodes.token[:] = tokens.flatten()
            if self.cache:
                cells = first_cell + torch.arange((level - 1) * width, level * width, device=members.device)
                paths = paths[number, parents] | (bits == (cells - nodes.visible.view(count, width))[..., None])
                nodes.cell[:] = cells.flatten()
                nodes.ancestors[:] = (paths.view(rows, -1, 32) << bits[:32]).sum(-1)
                nodes.place.add_(1)
                nodes.position.add_(1).clamp_(max=self._head.num_positions - 1)
            else:
                paths = paths.expand(-1, width, -1)
            self._ranker.aim(members, generated + level, width)
            self._network.run(self._rank_nodes, rows, self._capacity, level)
            forest.add_level(*self._ranker.best(count, width, width))
        outputs = slots.draft_tokens, slots.draft_parents, self._logprobs
        for target, values in zip(outputs, forest.best(self._logprobs.shape[1]), strict=True):
            target[members, : values.shape[1]] = values

    def _lay_out(self, members: Tensor, number: Tensor, width: int) -> Tensor:
        """Sets what all levels' rows share. Returns each sequence's first cell in the pages that follow its last."""
        state, count, size = self._state, len(members), self._limits.page_size
        nodes = self._nodes.first(count * width)
        cached = (state.slots.lengths[members, None] - 1).clamp_(min=1)
        first_page, own = (cached + size - 1) // size, torch.arange(self._own_pages, device=members.device)
        self._table[:count, : -self._own_pages] = state.page_tables[0][members]
        self._table[number, first_page + own] = (self._limits.num_pages + number * self._own_pages + own).int()
        columns = (nodes.slot, number), (nodes.entry, number), (nodes.visible, cached), (nodes.place, cached - 1)
        for tensor, values in (*columns, (nodes.position, cached - 1 + state.slots.position_shifts[members, None])):
            tensor.view(count, width)[:] = values
        self._entries.size.fill_(count)
        self._entries.slot[:count], self._entries.first_row[:count] = number[:, 0], number[:, 0] * width
        self._entries.num_drafts.fill_(1 + width)  # more than one, as even a lone node is a tree
        return first_page * size

    def _rank_roots(self, count: int) -> None:
        self._rank(self._carries[:count], 0)

    def _rank_nodes(self, rows: int, level: int) -> None:
        batch = Batch(self._nodes.first(rows), self._entries, self._caches(self._table), True, True, has_singles=False)
        carries = self._kernels.add(self._head.advance(self._parents[:rows], batch), None, self._carries[:rows])
        self._rank(carries, level)

    def _rank(self, carries: Tensor, level: int) -> None:
        self._head.logits(carries, level, self._ranker.logits[: len(carries)])
        self._ranker.rank(len(carries))

    def _caches(self, page_table: Tensor) -> dict[int, LayerCache]:
        return {self._head.cache_layer: self.cache.layer(0, page_table)} if self.cache else {}
