"""Decoder state in fixed slots on the device, kept up to date from step plans."""

import hashlib
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from headlong.execution.arena import Arena, floats, ints
from headlong.kernels.data import Draws, Entries, Moves, Rows, Settings, Slots
from headlong.types.steps import Admission, Entry, Limits, Sampling, StepPlan

_TINY, _HUGE = 1e-20, 1e20  # temperatures are held to this range, where float32 can divide by them


class StepShape(NamedTuple):
    """What the host knows of a step before it runs: enough to choose its graphs."""

    num_rows: int
    num_logits: int
    has_chunks: bool
    has_drafts: bool
    filtered: bool
    wants_logprobs: bool


class PageCopies(NamedTuple):
    size: Tensor  # [1]
    source: Tensor  # [S, page_size] cells
    target: Tensor


class DeviceState:
    slots: Slots
    settings: Settings
    entries: Entries
    copies: PageCopies
    rows: Rows
    draws: Draws
    moves: Moves

    def __init__(self, limits: Limits, device: torch.device) -> None:
        seqs, length, rows = limits.max_num_seqs, limits.max_model_len, limits.max_num_batched_tokens
        nodes = max(limits.max_draft_nodes, 1)  # kernels need not handle empty tensors
        self.max_logits = min(rows, seqs * (1 + limits.max_draft_nodes))
        self._page_size = size = limits.page_size
        self.sampling = [Sampling()] * seqs
        self._arena = Arena(
            device,
            Slots(
                tokens=ints(seqs, length),
                lengths=ints(seqs),
                prompt_lengths=ints(seqs),
                page_table=ints(seqs, -(-length // size)),
                draft_tokens=ints(seqs, nodes),
                draft_parents=ints(seqs, nodes),
            ),
            Settings(floats(seqs), ints(seqs), floats(seqs), noise_key=ints(seqs, 2), num_logprobs=ints(seqs)),
            Entries(ints(1), *[ints(seqs)] * 6),
            PageCopies(ints(1), ints(seqs, size), ints(seqs, size)),
            Rows(*[ints(rows)] * 7)._replace(ancestors=ints(rows, -(-nodes // 32))),
            Draws(ints(self.max_logits), ints(self.max_logits)),
            Moves(ints(seqs, nodes), ints(seqs, nodes)),
        )
        self.slots, self.settings, self.entries, self.copies, self.rows, self.draws, self.moves = self._arena.groups

    def apply(self, plan: StepPlan) -> StepShape:
        """Sends a plan to the device in one transfer."""
        for admission in plan.admissions:
            self._admit(admission)
        for change in plan.page_writes:
            self._arena.write(self.slots.page_table, change.pages, change.slot, change.start)
        if plan.page_copies:
            self._stage_copies(plan.page_copies)
        shape = self._stage_entries(plan.entries)
        self._arena.flush()
        return shape

    def _admit(self, admission: Admission) -> None:
        write, slot, sampling = self._arena.write, admission.slot, admission.sampling
        self.sampling[slot] = sampling
        write(self.slots.tokens, admission.tokens, slot)
        write(self.slots.lengths, [len(admission.tokens)], slot)
        write(self.slots.prompt_lengths, [admission.prompt_length], slot)
        write(self.settings.temperature, [sampling.temperature and min(max(sampling.temperature, _TINY), _HUGE)], slot)
        write(self.settings.top_k, [sampling.top_k], slot)
        write(self.settings.top_p, [max(sampling.top_p, _TINY)], slot)
        write(self.settings.noise_key, _noise_key(sampling.seed), slot)
        write(self.settings.num_logprobs, [-1 if sampling.logprobs is None else sampling.logprobs], slot)

    def _stage_copies(self, copies: list[tuple[int, int]]) -> None:
        size = self._page_size
        self._arena.write(self.copies.size, [len(copies)])
        for group, (source, target) in enumerate(copies):
            self._arena.write(self.copies.source, range(source * size, (source + 1) * size), group)
            self._arena.write(self.copies.target, range(target * size, (target + 1) * size), group)

    def _stage_entries(self, entries: list[Entry]) -> StepShape:
        table = []
        num_rows = num_logits = 0
        has_drafts = filtered = wants_logprobs = False
        for entry in entries:
            num_drafts, samples = entry.num_drafts, entry.samples
            table.append((entry.slot, entry.backlog, entry.count, num_drafts, num_rows, num_logits if samples else -1))
            num_rows += entry.count + num_drafts
            if samples:
                sampling = self.sampling[entry.slot]
                num_logits += 1 + num_drafts
                filtered |= sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)
                wants_logprobs |= sampling.logprobs is not None
            if entry.draft:
                has_drafts = True
                self._arena.write(self.slots.draft_tokens, entry.draft.tokens, entry.slot)
                self._arena.write(self.slots.draft_parents, entry.draft.parents, entry.slot)
        self._arena.write(self.entries.size, [len(entries)])
        for tensor, column in zip(self.entries[1:], zip(*table, strict=True), strict=False):
            self._arena.write(tensor, column)
        return StepShape(num_rows, num_logits, num_rows > len(entries), has_drafts, filtered, wants_logprobs)


def _noise_key(seed: int) -> tuple[int, ...]:
    """Two words, unrelated even for neighbouring seeds."""
    return struct.unpack("<ii", hashlib.blake2b(seed.to_bytes(8, "little"), digest_size=8).digest())
