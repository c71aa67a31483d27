"""Draft tree expansion for speculative decoding: level by level, for a batch of sequences, entirely on the device.

A row's children are ranked with the sampler's own ops and the sampler's own noise, which is known before the model has
run. So a drafter guesses the token that will be drawn, and a perfect one would be right at any temperature.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headlong.kernels.data import BRANCHES, Draws, Entries, ExpansionState, Rows, Scores, SlotSettings, TopLogprobs
from headlong.kernels.interface import Kernels
from headlong.runner.arena import Arena, floats, ints
from headlong.runner.sampling.results import Results
from headlong.runner.sampling.tables import SamplingTables
from headlong.runner.state import DeviceState
from headlong.runner.transfers import download
from headlong.types.limits import Limits
from headlong.types.sampling import MAX_LOGPROBS, Sampling
from headlong.types.steps import MAX_EXPANSION_DEPTH, Admission, DraftExpansion, DraftTree

_MOST_CELLS = (MAX_EXPANSION_DEPTH - 1) * BRANCHES  # KV cache entries per draft; the last level's nodes never run


class DraftExpander:
    tree_state: ExpansionState
    nodes: Rows  # of the level that runs next
    entries: Entries

    def __init__(
        self,
        kernels: Kernels,
        state: DeviceState,
        settings: SlotSettings,
        limits: Limits,
        vocabulary: Tensor,
        positions: int,
    ) -> None:
        """`settings` are the sampler's, and `vocabulary` has the token for each of the drafter's logits."""
        seqs, size, vocab, device = limits.max_num_seqs, limits.page_size, len(vocabulary), kernels.device
        self.capacity = rows = 2 * limits.max_expansion_rows  # padding to a CUDA graph's size at most doubles the rows
        spare, levels = -(-_MOST_CELLS // size), MAX_EXPANSION_DEPTH
        self.num_pages = limits.num_pages + seqs * spare
        self._kernels, self._state, self._settings, self._vocab_size = kernels, state, settings, limits.vocab_size
        self._arena = Arena(
            device,
            ExpansionState(
                size=ints(1),
                members=ints(seqs),
                token=ints(levels * rows, MAX_LOGPROBS),
                logprob=floats(levels * rows, MAX_LOGPROBS),
                score=floats(levels, rows),
                origin=ints(levels, rows),
                source=ints(rows),
                owner=ints(rows),
                vocabulary=ints(vocab),
                page_table=ints(seqs, state.page_tables[0].shape[1] + spare),
                spare_pages=ints(seqs, spare),
                num_positions=positions,
            ),
            Rows(*[ints(rows)] * 9)._replace(ancestors=ints(rows, -(-(size + _MOST_CELLS) // 32))),
            Rows(*[ints(rows)] * 9)._replace(ancestors=ints(rows, 1)),
            Entries(ints(1), *[ints(seqs)] * 7),
            Draws(ints(1), ints(rows), ints(rows), ints(rows), ints(rows, 1)),
            Scores(ints(1), ints(rows, -(-vocab // 32)), floats(rows), floats(rows, 3)),
        )
        self.tree_state, self.nodes, self._anchored, self.entries, self._draws, scores = self._arena.groups
        self.tree_state.vocabulary.copy_(vocabulary)
        self.tree_state.spare_pages.copy_(torch.arange(limits.num_pages, self.num_pages).view(seqs, spare))
        self.entries.slot.copy_(torch.arange(seqs))
        self._logprobs = torch.zeros_like(state.slots.draft_tokens, dtype=torch.float32)
        # With the noise added, the logits are ranked like a greedy request's, using a private one-slot table.
        self.logits = kernels.allocate(rows, vocab, torch.float32)
        self._draws.size.fill_(rows)
        self._draws.given.fill_(-1)
        self._scores, self._results = scores._replace(values=self.logits), Results(self.logits)
        self._greedy = SamplingTables(1, vocab, device)
        self._greedy.admit([Admission(slot=0, tokens=[], prompt_length=0, sampling=Sampling(logprobs=BRANCHES))])

    def start(self, expansion: DraftExpansion) -> None:
        tree_state, entries, write, count = self.tree_state, self.entries, self._arena.write, len(expansion.slots)
        for tensor in tree_state.members, tree_state.owner:
            write(tensor, expansion.slots)
        for tensor in tree_state.size, entries.size:
            write(tensor, [count])
        write(entries.first_row, range(0, count * expansion.width, expansion.width))
        write(entries.num_drafts, [1 + expansion.width] * count)  # more than one, as even a lone node is a tree
        self._arena.flush()

    def branch(self, rows: int, level: int, width: int) -> Rows:
        nodes = self.nodes.first(rows)
        self._kernels.branch(self.tree_state, self._state.slots, self._state.page_tables[0], nodes, level, width)
        return nodes

    def anchor(self, rows: int, level: int, width: int) -> tuple[Rows, Entries]:
        """A level's rows for a drafter that reads the target's KV cache, and so caches none of them."""
        anchored, tree_state, state = self._anchored.first(rows), self.tree_state, self._state
        self._kernels.anchor(tree_state, state.slots, anchored, width if level else 1, self._vocab_size)
        entries = self.entries._replace(slot=tree_state.members)
        if not level:  # one row for each member, as `entries.slot` counts them
            return anchored, entries._replace(first_row=self.entries.slot)
        return anchored._replace(token=self.branch(rows, level, width).token), entries

    def rank(self, rows: int, level: int) -> None:
        """Ranks `logits` to find the children of each of a level's rows."""
        kernels, tree_state, logits, samples = self._kernels, self.tree_state, self.logits[:rows], self._results.samples
        own = slice(level * self.capacity, (level + 1) * self.capacity)
        kernels.add_noise(logits, tree_state.vocabulary, tree_state.owner, level, self._state.slots, self._settings)
        kernels.sample(logits, self._draws, self._greedy.settings, self._scores, samples)
        ranked = TopLogprobs(self._results.top.rank, tree_state.token[own], tree_state.logprob[own])
        kernels.top_logprobs(logits, self._draws, self._greedy.settings, samples, ranked)

    def select_nodes(self, depth: int, width: int) -> None:
        self._kernels.select_nodes(self.tree_state, self._state.slots, self._logprobs, depth, width)

    def fetch(self, expansion: DraftExpansion) -> Callable[[], list[DraftTree]]:
        slots, count = self._state.slots, expansion.num_nodes
        copies = [download(x[:, :count]) for x in (slots.draft_tokens, slots.draft_parents, self._logprobs)]

        def read() -> list[DraftTree]:
            tokens, parents, logprobs = (wait() for wait in copies)
            return [
                DraftTree(tokens[slot].tolist(), parents[slot].tolist(), own.tolist())
                for slot, own in zip(expansion.slots, logprobs, strict=False)
            ]

        return read
