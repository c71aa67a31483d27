"""The persistent batch: each running sequence's state in a fixed slot on the device, updated from step plans."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headlong.kernels.data import Draws, Entries, Folds, Moves, PageCopies, Rows, Slots
from headlong.runner.arena import Arena, ints
from headlong.types.limits import Limits
from headlong.types.steps import Admission, Entry, StateWrite, StepPlan


class StepShape(NamedTuple):
    """What the host knows of a step before it runs: enough to choose its CUDA graphs and find each entry's rows."""

    num_rows: int
    num_logits: int
    has_chunks: bool
    has_drafts: bool
    first_rows: Sequence[int]  # this and the next two are by entry, as in `Entries`
    first_logits: Sequence[int]
    first_scored: Sequence[int]


class _Paging(NamedTuple):
    tables: Tensor  # [tables, S, pages], each as wide as the widest
    source_lengths: Tensor  # [S]
    checkpoint_table: Tensor  # these two as in `LayerState`
    previous: Tensor


class DeviceState:
    slots: Slots
    entries: Entries
    copies: PageCopies
    rows: Rows
    draws: Draws
    moves: Moves
    folds: Folds

    def __init__(self, limits: Limits, device: torch.device) -> None:
        seqs, length, rows = limits.max_num_seqs, limits.max_model_len, limits.max_num_batched_tokens
        nodes = max(limits.max_draft_nodes, 1)  # kernels need not handle empty tensors
        widths = [kind.table_width(limits, length) for kind in limits.tables]
        tables, recurrent = len(widths), limits.recurrent
        copies = seqs * (tables + limits.least_state_pages)
        self._arena = Arena(
            device,
            Slots(
                tokens=ints(seqs, length),
                lengths=ints(seqs),
                prompt_lengths=ints(seqs),
                position_shifts=ints(seqs),
                draft_tokens=ints(seqs, nodes),
                draft_parents=ints(seqs, nodes),
            ),
            Entries(ints(1), *[ints(seqs)] * 7),
            PageCopies(ints(1), ints(copies), ints(copies)),
            Rows(*[ints(rows)] * 9)._replace(ancestors=ints(rows, -(-nodes // 32))),
            Draws(ints(1), *[ints(limits.max_logit_rows)] * 4)._replace(path=ints(limits.max_logit_rows, nodes)),
            Moves(ints(seqs, nodes), ints(seqs, nodes)),
            _Paging(
                ints(tables, seqs, max(widths)),
                ints(seqs),
                ints(seqs, recurrent.state_pages if recurrent else 1),
                ints(rows),
            ),
            Folds(*[ints(seqs)] * 6),
        )
        self.slots, self.entries, self.copies, self.rows, self.draws, self.moves, paging, self.folds = (
            self._arena.groups
        )
        self.page_tables: list[Tensor] = [table[:, :width] for table, width in zip(paging.tables, widths, strict=True)]
        _, self.source_lengths, self.checkpoint_table, self.previous = paging
        self._staged: tuple[list[Entry], StepShape] | None = None  # the entries now on the device

    def apply(self, plan: StepPlan) -> StepShape:
        """Sends a plan to the device in one transfer."""
        for admission in plan.admissions:
            self._admit(admission)
        for write in plan.token_writes:
            self._write_tokens(write.slot, write.start, write.tokens)
        for change in plan.page_writes:
            self._arena.write(self.page_tables[change.table], change.pages, change.slot, change.start)
        for state in plan.state_writes:
            self._write_state(state)
        if plan.page_copies:
            self._stage_copies(plan.page_copies)
        shape = self._stage_entries(plan.entries)
        self._arena.flush()
        return shape

    def restage(self, entries: list[Entry]) -> StepShape:
        """Uploads an earlier step's entries again, so that it can be committed."""
        shape = self._stage_entries(entries)
        self._arena.flush()
        return shape

    def _admit(self, admission: Admission) -> None:
        slot, positions = admission.slot, admission.inputs and admission.inputs.positions
        self._write_tokens(slot, 0, admission.tokens)
        self._arena.write(self.source_lengths, [admission.source_length], slot)
        self._arena.write(self.slots.prompt_lengths, [admission.prompt_length], slot)
        shift = positions[-1] + 1 - len(positions) if positions else 0
        self._arena.write(self.slots.position_shifts, [shift + admission.position_offset], slot)

    def _write_tokens(self, slot: int, start: int, tokens: list[int]) -> None:
        self._arena.write(self.slots.tokens, tokens, slot, start)
        self._arena.write(self.slots.lengths, [start + len(tokens)], slot)

    def _write_state(self, write: StateWrite) -> None:
        folds = self.folds
        for tensor, value in (
            (folds.limit, write.limit),
            (folds.lag, write.lag),
            (folds.stop, write.num_folded),
            (folds.armed, write.checkpoint),
        ):
            if value is not None:
                self._arena.write(tensor, [value], write.slot)
        self._arena.write(self.checkpoint_table, write.checkpoint_pages, write.slot)

    def _stage_copies(self, copies: list[tuple[int, int]]) -> None:
        for tensor, values in zip(self.copies, [[len(copies)], *zip(*copies, strict=True)], strict=True):
            self._arena.write(tensor, values)

    def _stage_entries(self, entries: list[Entry]) -> StepShape:
        if self._staged and self._staged[0] == entries:
            return self._staged[1]
        table = []
        num_rows = num_logits = 0
        has_drafts = False
        for entry in entries:
            num_drafts, samples, first_scored = entry.num_drafts, entry.samples, -1
            if entry.scored:
                first_scored = num_logits
                num_logits += entry.count - samples
            first_logit = num_logits if samples else -1
            table.append((entry.slot, entry.backlog, entry.count, num_drafts, num_rows, first_logit, first_scored))
            num_rows += entry.count + num_drafts
            num_logits += samples + num_drafts
            has_drafts |= num_drafts > 0
            if entry.draft and entry.draft.tokens:
                self._arena.write(self.slots.draft_tokens, entry.draft.tokens, entry.slot)
                self._arena.write(self.slots.draft_parents, entry.draft.parents, entry.slot)
        columns = list(zip(*table, strict=True)) or [()] * 7
        for tensor, column in zip(self.entries, [[len(entries)], *columns], strict=True):
            self._arena.write(tensor, column)
        self._arena.write(self.draws.size, [num_logits])
        shape = StepShape(num_rows, num_logits, num_rows > len(entries), has_drafts, *columns[-3:])
        self._staged = None if has_drafts else (entries, shape)  # a drafter on the device may overwrite drafts
        return shape
