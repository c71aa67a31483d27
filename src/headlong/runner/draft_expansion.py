"""Grows learned drafts for a batch of sequences, level by level, without the host's seeing any node.

A row's children are ranked with the sampler's own ops and the sampler's own noise, which is known before the model has
run. So a drafter guesses the token that will be drawn, and a perfect one would be right at any temperature.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headlong.kernels.data import BRANCHES, Draws, Entries, Forest, Rows, Scores, Settings, TopLogprobs
from headlong.kernels.interface import Kernels
from headlong.runner.arena import Arena, floats, ints
from headlong.runner.sampling.results import Results
from headlong.runner.sampling.tables import SamplingTables
from headlong.runner.state import DeviceState
from headlong.runner.transfers import download
from headlong.types.sampling import MAX_LOGPROBS, Sampling
from headlong.types.steps import MAX_GROWTH_DEPTH, Admission, GrownTree, Growth, Limits

_MOST_CELLS = (MAX_GROWTH_DEPTH - 1) * BRANCHES  # the last level's nodes are never run


class Grower:
    forest: Forest
    nodes: Rows  # of the level that runs next
    entries: Entries

    def __init__(
        self,
        kernels: Kernels,
        state: DeviceState,
        settings: Settings,
        limits: Limits,
        vocabulary: Tensor,
        positions: int,
    ) -> None:
        """`settings` are the sampler's, and `vocabulary` has the token for each of the drafter's logits."""
        seqs, size, vocab, device = limits.max_num_seqs, limits.page_size, len(vocabulary), kernels.device
        self.capacity = rows = 2 * limits.max_growth_rows  # a graph's bucket at most doubles them
        spare, levels = -(-_MOST_CELLS // size), MAX_GROWTH_DEPTH
        self.num_pages = limits.num_pages + seqs * spare
        self._kernels, self._state, self._settings = kernels, state, settings
        self._arena = Arena(
            device,
            Forest(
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
            Entries(ints(1), *[ints(seqs)] * 7),
            Draws(ints(1), ints(rows), ints(rows), ints(rows), ints(rows, 1)),
            Scores(ints(1), ints(rows, -(-vocab // 32)), floats(rows), floats(rows, 3)),
        )
        self.forest, self.nodes, self.entries, self._draws, scores = self._arena.groups
        self.forest.vocabulary.copy_(vocabulary)
        self.forest.spare_pages.copy_(torch.arange(limits.num_pages, self.num_pages).view(seqs, spare))
        self.entries.slot.copy_(torch.arange(seqs))
        self._logprobs = torch.zeros_like(state.slots.draft_tokens, dtype=torch.float32)
        # Once the noise is in the logits, they are ranked as a greedy request's would be, in a slot of its own.
        self.logits = kernels.allocate(rows, vocab, torch.float32)
        self._draws.size.fill_(rows)
        self._draws.given.fill_(-1)
        self._scores, self._results = scores._replace(values=self.logits), Results(self.logits)
        self._greedy = SamplingTables(1, vocab, device)
        self._greedy.admit([Admission(slot=0, tokens=[], prompt_length=0, sampling=Sampling(logprobs=BRANCHES))])

    def plant(self, growth: Growth) -> None:
        forest, entries, write, count = self.forest, self.entries, self._arena.write, len(growth.slots)
        for tensor in forest.members, forest.owner:
            write(tensor, growth.slots)
        for tensor in forest.size, entries.size:
            write(tensor, [count])
        write(entries.first_row, range(0, count * growth.width, growth.width))
        write(entries.num_drafts, [1 + growth.width] * count)  # more than one, as even a lone node is a tree
        self._arena.flush()

    def branch(self, rows: int, level: int, width: int) -> Rows:
        nodes = self.nodes.first(rows)
        self._kernels.branch(self.forest, self._state.slots, self._state.page_tables[0], nodes, level, width)
        return nodes

    def rank(self, rows: int, level: int) -> None:
        """The children of a level's rows, from `logits`."""
        kernels, forest, logits, samples = self._kernels, self.forest, self.logits[:rows], self._results.samples
        own = slice(level * self.capacity, (level + 1) * self.capacity)
        kernels.add_noise(logits, forest.vocabulary, forest.owner, level, self._state.slots, self._settings)
        kernels.sample(logits, self._draws, self._greedy.settings, self._scores, samples)
        ranked = TopLogprobs(self._results.top.rank, forest.token[own], forest.logprob[own])
        kernels.top_logprobs(logits, self._draws, self._greedy.settings, samples, ranked)

    def harvest(self, depth: int, width: int) -> None:
        self._kernels.harvest(self.forest, self._state.slots, self._logprobs, depth, width)

    def fetch(self, growth: Growth) -> Callable[[], list[GrownTree]]:
        slots, count = self._state.slots, growth.num_nodes
        copies = [download(x[:, :count]) for x in (slots.draft_tokens, slots.draft_parents, self._logprobs)]

        def read() -> list[GrownTree]:
            tokens, parents, logprobs = (wait() for wait in copies)
            return [
                GrownTree(tokens[slot].tolist(), parents[slot].tolist(), own.tolist())
                for slot, own in zip(growth.slots, logprobs, strict=False)
            ]

        return read
