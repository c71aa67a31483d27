"""The manager of recurrent layers' states (linear attention, Mamba), and prefix caching for them by checkpoints.

A state is updated in place, so no two sequences share one. The prefix cache holds *checkpoints* instead: copies of the
state at a page boundary, which a step makes as it passes there. States are large, so there are few: near the end of a
prompt, where it parts from an earlier one, at a wide stride, and at the last two multiples of `interval` in an answer.
Sequences hold a checkpoint that they share, as they hold its prefix's pages. Else a full pool would evict it first.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from headlong.engine.cache.keys import PageKeys
from headlong.engine.cache.kinds import KindManager
from headlong.engine.cache.pool import Key, PagePool
from headlong.engine.sequence import Sequence
from headlong.types.limits import Limits, RecurrentCache
from headlong.types.steps import Entry, StateWrite, StepPlan

_STRIDE = 128  # intervals between the checkpoints of a long prompt


@dataclass
class _Progress:
    """One sequence's checkpoints, by their numbers of tokens, and what the device has yet to be told."""

    latest: int  # checkpoint that it started from, or has armed
    num_folded: int | None  # to be written, when the pages of `sources` are copied to the start of its table
    sources: list[int]
    settings: tuple[int, int] | None = None  # the limit and the lag that the device has
    last_read: int = 0  # the tokens in its state after the last step that was read
    shared: int | None = None  # the checkpoint that it holds to its end
    wanted: list[int] = field(default_factory=list)  # in its prompt
    armed: dict[int, list[int]] = field(default_factory=dict)  # with the pages that a step is to fill
    unsent: int | None = 0  # the latest of those; 0 disarms the slot
    rolling: list[int] = field(default_factory=list)  # of its answer, which later ones replace


class RecurrentManager(KindManager):
    serves_shorter = False
    advances = plans = True
    _kind: RecurrentCache

    def __init__(self, number: int, pool: PagePool, keys: PageKeys, limits: Limits) -> None:
        super().__init__(number, pool, keys, limits)
        self._progress: dict[Sequence, _Progress] = {}
        self._changed: dict[Sequence, None] = {}  # those with something for the next plan
        self._planned: dict[bytes, Sequence] = {}  # who will make the checkpoint where several prompts part

    def longest_hit(self, sequence: Sequence, count: int) -> int:
        count = min(count, (len(sequence.tokens) - 1) // self._page_size)  # a folded token cannot run again
        while count and not all(map(self._pool.can_serve, self._checkpoint_keys(sequence, count))):
            count -= 1
        return count

    def find(self, sequence: Sequence, count: int, num_tokens: int) -> list[Key]:
        return list(self._checkpoint_keys(sequence, count)) if count else []

    def is_pending(self, sequence: Sequence, found: list[Key]) -> bool:
        shared = self._count_shared(sequence) if self._planned else 0
        return shared > 0 and sequence.may_wait_for(self._planned.get(sequence.page_keys[shared - 1]))

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        progress, num_folded = self._progress[sequence], min(num_computed, len(sequence.tokens) - 1)
        progress.last_read = num_folded
        for index in [index for index in progress.armed if index <= num_folded]:
            keys = self._checkpoint_keys(sequence, index // self._page_size)
            for page, key in zip(progress.armed[index], keys, strict=True):
                self._pool.publish(page, key)
            pages = progress.armed.pop(index)
            if index != progress.shared:
                sequence.tables[self.number].unpin(pages, self._pool)
            if index in progress.rolling[2:]:  # two, in case a template rewrites the end of the answer
                for key in self._checkpoint_keys(sequence, progress.rolling.pop(0) // self._page_size):
                    self._pool.discard(key)
        if 0 < sequence.chunk_end <= num_folded:
            self._forget_plan(sequence)

    def attach(self, sequence: Sequence, pages: list[int], num_tokens: int) -> None:
        is_in_use = any(self._pool.counts[page] for page in pages)
        progress = self._start(sequence, pages, num_tokens)
        size, stride, end = self._page_size, _STRIDE * self._kind.interval, self._last_in_prompt(sequence)
        progress.wanted = [index for index in (*range(stride, end, stride), end) if index > num_tokens]
        if shared := self._parting_index(sequence, num_tokens):
            progress.wanted.append(shared)
            progress.shared = sequence.chunk_end = shared  # a step makes one checkpoint for a sequence
            self._planned.setdefault(sequence.page_keys[shared // size - 1], sequence)
        elif is_in_use or 0 < num_tokens <= sequence.tables[0].num_borrowed * size:
            progress.shared = num_tokens

    def fork(self, child: Sequence, parent: Sequence, num_tokens: int) -> int:
        """The parent has folded all but its last token, and no step in flight may be running it."""
        self._stop(child)
        self._start(child, parent.tables[self.number].pages[: self._kind.pages_with(1)], len(parent.tokens) - 1)
        return 0

    def end_page(self, sequence: Sequence, num_computed: int, num_tokens: int) -> int:
        certain = min(len(sequence.tokens) + sequence.unconfirmed, sequence.num_final + 1)
        return self._kind.pages_with(1 + max(0, num_tokens - certain))

    def capacity(self, sequence: Sequence) -> float:
        kind, num_pages = self._kind, len(sequence.tables[self.number].pages)
        num_entries = (num_pages - kind.state_pages) * kind.page_width // kind.entry_size - kind.lag
        return min(len(sequence.tokens), sequence.num_final + 1) + num_entries - 1 if num_entries > 0 else 0

    def detach(self, sequence: Sequence) -> None:
        self._stop(sequence)
        super().detach(sequence)

    def finish_plan(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        """A fork's copies go in the next plan, even if it has no rows there, as its parent's state will change."""
        for sequence, entry in zip(sequences, plan.entries, strict=True):
            self._arm(sequence, entry)
        for sequence in self._changed:
            assert sequence.slot is not None
            progress, table = self._progress[sequence], sequence.tables[self.number]
            plan.page_copies.extend(zip(progress.sources, table.pages, strict=False))
            if progress.num_folded == progress.shared:
                for page in progress.sources:
                    self._pool.retain(page)  # for the plan
            else:
                table.unpin(progress.sources)  # the plan now holds them
            pages, settings = progress.armed.get(progress.unsent or 0, []), self._settings(sequence)
            plan.state_writes.append(StateWrite(sequence.slot, *settings, progress.num_folded, progress.unsent, pages))
            progress.sources, progress.num_folded, progress.unsent, progress.settings = [], None, None, settings
        self._changed.clear()

    def num_to_allocate(self, sequence: Sequence, found: list[Key], num_tokens: int) -> int:
        return self.end_page(sequence, num_tokens, len(sequence.tokens))

    def reserve_at_start(self, sequence: Sequence, found: list[Key], num_tokens: int, to_the_end: bool) -> int:
        """The checkpoint that it starts from is released after one step, so it can count towards the next one."""
        if not to_the_end:
            return self._kind.state_pages * bool(self._parting_index(sequence, num_tokens))
        taken = self.num_to_allocate(sequence, found, num_tokens) + sum(not self._pool.is_held(key) for key in found)
        return max(0, self._limits.fixed_pages - taken)

    def reserve(self, sequence: Sequence, to_the_end: bool) -> int:
        kind, table, progress = self._kind, sequence.tables[self.number], self._progress[sequence]
        if to_the_end:
            return max(0, self._limits.fixed_pages - len(table.held) + len(progress.sources))
        owes_checkpoint = sequence.chunk_end > progress.latest
        return max(0, kind.pages_with(1) - len(table.pages)) + kind.state_pages * owes_checkpoint

    def reserve_for_fork(self, sequence: Sequence, to_the_end: bool) -> int:
        return self._limits.fixed_pages if to_the_end else self._kind.pages_with(1)

    def _arm(self, sequence: Sequence, entry: Entry) -> None:
        progress = self._progress[sequence]
        index = self._choose_checkpoint(sequence, progress, entry)
        if index and self._pool.num_available >= self._kind.state_pages:
            progress.latest = progress.unsent = index
            progress.armed[index] = [self._pool.allocate() for _ in range(self._kind.state_pages)]
            sequence.tables[self.number].pinned += progress.armed[index]
            progress.rolling += [] if index in progress.wanted else [index]
        if progress.unsent is not None or progress.settings != self._settings(sequence):
            self._changed[sequence] = None

    def _settings(self, sequence: Sequence) -> tuple[int, int]:
        """A sequence that may fork has no lag, as the host must know how many tokens the copy of its state holds."""
        return sequence.num_final, 0 if sequence.num_forks or sequence.group.lockstep else self._kind.lag

    def _choose_checkpoint(self, sequence: Sequence, progress: _Progress, entry: Entry) -> int:
        """The checkpoint that this step should make, or 0."""
        added = 1 + entry.num_drafts if entry.samples and not sequence.group.lockstep else 0
        first = len(sequence.tokens) + sequence.unconfirmed - added - entry.backlog  # or less, with drafts in flight
        folded = first + entry.count - entry.samples
        if wanted := [index for index in progress.wanted if first < index <= folded]:
            return max(wanted)
        if not entry.samples or progress.armed or sequence.group.lockstep or not self._keys.has_keys(sequence):
            return 0
        passed = folded - folded % self._kind.interval  # perhaps by a draft, while the one before was still armed
        if sequence.steps_in_flight == 1 and entry.backlog == 1 and passed > max(progress.latest, progress.last_read):
            return passed
        index = -(-folded // self._kind.interval) * self._kind.interval
        # `advance` must not take an earlier step, which also ends at that index, for the one that made the copy.
        is_ambiguous = index < len(sequence.tokens) and sequence.steps_in_flight > 1
        return index if progress.latest < index <= folded + entry.num_drafts and not is_ambiguous else 0

    def _start(self, sequence: Sequence, sources: list[int], num_folded: int) -> _Progress:
        for page in sources:
            self._pool.retain(page)
        sequence.tables[self.number].pinned += sources
        self._changed[sequence] = None
        progress = self._progress[sequence] = _Progress(num_folded, num_folded, sources)
        return progress

    def _stop(self, sequence: Sequence) -> None:
        self._forget_plan(sequence)
        self._progress.pop(sequence, None)
        self._changed.pop(sequence, None)
        table = sequence.tables[self.number]
        table.unpin(table.pinned, self._pool)

    def _forget_plan(self, sequence: Sequence) -> None:
        if sequence.chunk_end:
            key, sequence.chunk_end = sequence.page_keys[sequence.chunk_end // self._page_size - 1], 0
            if self._planned.get(key) is sequence:
                del self._planned[key]

    def _last_in_prompt(self, sequence: Sequence) -> int:
        """The next turn may lack the prompt's last few tokens, such as those that opened a thought."""
        size = self._page_size
        return size * min(len(sequence.page_keys), (len(sequence.tokens) - 1 - self._kind.interval // 4) // size)

    def _parting_index(self, sequence: Sequence, num_tokens: int) -> int:
        """Where its prompt parts from an earlier one, if that is worth a checkpoint after a hit of `num_tokens`, or 0.

        Just after the hit, as in every turn of a chat, it is not worth the pages and the extra step.
        """
        shared = self._count_shared(sequence) * self._page_size
        is_near = num_tokens and shared < num_tokens + self._kind.interval
        return 0 if is_near or shared >= self._last_in_prompt(sequence) else shared

    def _count_shared(self, sequence: Sequence) -> int:
        """How many pages of its prefix an earlier sequence had too, going by the first table's."""
        keys = sequence.page_keys
        return next((index for index, key in enumerate(keys) if not self._pool.can_serve((0, key))), len(keys))

    def _checkpoint_keys(self, sequence: Sequence, count: int) -> Iterator[Key]:
        prefix = self._keys.extend(sequence)[count - 1]
        return ((self.number, prefix + page.to_bytes(4)) for page in range(self._kind.state_pages))
