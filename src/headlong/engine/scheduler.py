"""Decides what each step runs, and books its result."""

import bisect
import time
from dataclasses import dataclass, field

from headlong.engine.cache import Cache, Hit
from headlong.engine.chunking import Chunking
from headlong.engine.sequence import Sequence
from headlong.types.options import SchedulerPolicy
from headlong.types.outputs import FinishReason, Stats
from headlong.types.steps import Admission, Draft, Entry, Limits, PageWrite, StepPlan, StepResult


@dataclass
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each of the plan's entries


class Scheduler:
    """Several steps may be in flight. A sequence keeps its slot and pages until every step that names it is done.

    `max_model_len` fits the pool, so the first sequence in rank can always run, and every sequence ends.
    """

    def __init__(self, limits: Limits, cache: Cache, policy: SchedulerPolicy, chunking: Chunking) -> None:
        self.limits = limits
        self.cache = cache
        self._policy = policy
        self._chunking = chunking
        self._running: list[Sequence] = []  # by rank
        self._waiting: list[Sequence] = []  # by rank, last first, so that admitting pops
        self._retiring: set[Sequence] = set()  # finished, but named by a step in flight
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._steps_in_flight = 0
        self._counters = dict.fromkeys(
            ("steps", "preemptions", "prefix_hit_tokens", "generated_tokens", "draft_tokens", "accepted_tokens"), 0
        )

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._waiting, sequence, key=_reversed_rank)

    def abort(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        if sequence.slot is None:
            del self._waiting[bisect.bisect_left(self._waiting, _reversed_rank(sequence), key=_reversed_rank)]
        else:
            self._retire(sequence)

    def schedule(self) -> Step | None:
        """Plans a step. None means that nothing can run, at least until a step in flight has been read."""
        if not (self._grow_running() and self._yield_to_priority()):
            return None
        step = Step()
        budget = self.limits.max_num_batched_tokens
        decoding = [s for s in self._running if s.backlog == 1 and s.room > 0][:budget]
        prompts = [s for s in self._running if s.backlog > 1]
        budget -= len(decoding)

        prompts = sorted(prompts + self._admit(step.plan, prompts, budget), key=_rank)
        counts = self._chunking.share([sequence.backlog for sequence in prompts], budget)
        budget -= sum(counts)

        for sequence in decoding:
            draft = self._take_draft(sequence, budget) if sequence.draft else None
            budget -= len(draft.tokens) if draft else 0
            self._enter(step, sequence, 1, draft)
        for sequence, count in zip(prompts, counts, strict=True):
            if count:
                self._enter(step, sequence, count, None)
        if not step.sequences:
            return None
        self._steps_in_flight += 1
        return step

    def complete(self, step: Step, result: StepResult) -> list[Sequence]:
        """Books the oldest step in flight. Returns the sequences that gained tokens or ended."""
        self._steps_in_flight -= 1
        self._counters["steps"] += 1
        for source, _ in step.plan.page_copies:
            self.cache.pool.release(source)
        advanced = []
        for sequence, entry, tokens in zip(step.sequences, step.plan.entries, result.tokens, strict=True):
            sequence.steps_in_flight -= 1
            if sequence.finish_reason:
                if not sequence.steps_in_flight:
                    self._retiring.remove(sequence)
                    self._vacate(sequence)
                continue
            length = len(sequence.tokens)
            for token in tokens:
                sequence.append(token)
                if sequence.finish_reason:
                    break
            if not tokens:
                sequence.num_computed += entry.count
            else:
                self._book_tokens(sequence, entry, len(sequence.tokens) - length)
                advanced.append(sequence)
            if not sequence.error:
                self.cache.publish(sequence)
            if sequence.finish_reason:
                self._retire(sequence)
        return advanced

    def stats(self) -> Stats:
        return Stats(
            **self._counters,
            running=len(self._running),
            waiting=len(self._waiting),
            used_pages=self.cache.num_held_without(self._retiring),
            total_pages=self.limits.num_pages,
        )

    def _grow_running(self) -> bool:
        """Gives each running sequence pages for its next token, pausing others from the back when they run out."""
        page_size = self.limits.page_size
        for sequence in self._running:  # pausing shortens the list ahead of this loop
            length = len(sequence.tokens) + sequence.unconfirmed
            if length <= len(sequence.pages) * page_size or sequence.room <= 0:
                continue
            while sequence.slot is not None and not self.cache.grow(sequence, length):
                if not self._pause_last():
                    return False
        return True

    def _yield_to_priority(self) -> bool:
        """Under `max_utilization`, pauses sequences that keep one of higher priority waiting."""
        while self._policy == "max_utilization" and self._waiting and self._running:
            first = self._waiting[-1]
            if first.job.priority <= self._running[-1].job.priority:
                break
            hit = self.cache.look_up(first)
            if hit.grows or self._fits(first, hit, self._reserved_pages()):
                break
            if not self._pause_last():
                return False
        return True

    def _pause_last(self) -> bool:
        """Sends the last running sequence back to wait, with its tokens. Refuses while a step is in flight."""
        if self._steps_in_flight:
            return False
        sequence = self._running.pop()
        self._vacate(sequence)
        self.add(sequence)
        self._counters["preemptions"] += 1
        return True

    def _admit(self, plan: StepPlan, prompts: list[Sequence], budget: int) -> list[Sequence]:
        """Starts waiting sequences in order of rank, up to the first that lacks a slot, pages or tokens."""
        if not self._waiting or not self._free_slots or (self._policy == "static_batch" and self._running):
            return []
        admitted: list[Sequence] = []
        deferred: list[Sequence] = []
        reserved = self._reserved_pages()
        while self._waiting and len(deferred) < len(self._free_slots):
            sequence = self._waiting[-1]
            # A static batch is admitted whole, as it has no later chance.
            if self._policy != "static_batch" and budget <= sum(
                self._chunking.claim(prompt.backlog) for prompt in prompts if prompt.rank < sequence.rank
            ):
                break
            hit = self.cache.look_up(sequence)
            if hit.grows and self._policy != "static_batch":
                deferred.append(self._waiting.pop())  # waiting for a shared page beats computing it twice
                continue
            if not self._fits(sequence, hit, reserved):
                break
            self._start(plan, self._waiting.pop(), hit)
            admitted.append(sequence)
            reserved += self._headroom(sequence, len(sequence.pages))
            budget -= self._chunking.claim(sequence.backlog)
        self._waiting.extend(reversed(deferred))
        return admitted

    def _fits(self, sequence: Sequence, hit: Hit, reserved: int) -> bool:
        headroom = self._headroom(sequence, self.cache.pages_for(len(sequence.tokens)))
        # A copied page's source is let go after one step, so it can count towards the headroom.
        needed = hit.num_new_pages + headroom
        if headroom and hit.num_tokens % self.limits.page_size and self.cache.pool.counts[hit.pages[-1]] == 0:
            needed -= 1
        return bool(self._free_slots) and needed + reserved <= self.cache.pool.num_available

    def _headroom(self, sequence: Sequence, num_pages: int) -> int:
        """Pages kept free for a sequence that holds `num_pages`: all that it may need, or just its next one."""
        remaining = max(0, self.cache.pages_for(sequence.max_length - 1) - num_pages)
        return min(remaining, 1) if self._policy == "max_utilization" else remaining

    def _reserved_pages(self) -> int:
        return sum(self._headroom(sequence, len(sequence.pages)) for sequence in self._running)

    def _start(self, plan: StepPlan, sequence: Sequence, hit: Hit) -> None:
        job = sequence.job
        sequence.slot = self._free_slots.pop()
        if copy := self.cache.attach(sequence, hit):
            plan.page_copies.append(copy)
        plan.admissions.append(Admission(sequence.slot, list(sequence.tokens), len(job.prompt), job.sampling))
        bisect.insort(self._running, sequence, key=_rank)
        if sequence.first_scheduled_time is None:
            sequence.first_scheduled_time = time.monotonic()
            sequence.num_cached_tokens = hit.num_tokens
            self._counters["prefix_hit_tokens"] += hit.num_tokens

    def _take_draft(self, sequence: Sequence, budget: int) -> Draft | None:
        """As much of a sequence's draft as fits. Drafts come last: they never delay or pause anything."""
        draft, sequence.draft = sequence.draft, None
        if draft is None or sequence.unconfirmed:  # its root is no longer the last token
            return None
        size = min(len(draft.tokens), budget, sequence.room - 1, self.limits.max_draft_nodes)
        if size <= 0 or not self.cache.grow(sequence, len(sequence.tokens) + size):
            return None
        return Draft(draft.tokens[:size], draft.parents[:size])

    def _enter(self, step: Step, sequence: Sequence, count: int, draft: Draft | None) -> None:
        assert sequence.slot is not None
        if (sent := sequence.num_pages_sent) < len(sequence.pages):
            step.plan.page_writes.append(PageWrite(sequence.slot, sent, sequence.pages[sent:]))
            sequence.num_pages_sent = len(sequence.pages)
        entry = Entry(sequence.slot, sequence.backlog, count, draft)
        step.plan.entries.append(entry)
        step.sequences.append(sequence)
        sequence.steps_in_flight += 1
        if entry.samples:
            sequence.backlog = 1
            sequence.unconfirmed += 1 + entry.num_drafts
        else:
            sequence.backlog -= count

    def _book_tokens(self, sequence: Sequence, entry: Entry, num_new: int) -> None:
        sequence.num_computed = len(sequence.tokens) - 1
        sequence.unconfirmed -= 1 + entry.num_drafts
        sequence.draft = None  # any draft hung from an earlier token
        self._counters["generated_tokens"] += num_new
        if entry.draft:
            self._counters["draft_tokens"] += entry.num_drafts
            self._counters["accepted_tokens"] += max(num_new - 1, 0)

    def _retire(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        if sequence.steps_in_flight:
            self._retiring.add(sequence)
        else:
            self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.cache.detach(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None


def _rank(sequence: Sequence) -> tuple[float, int]:
    return sequence.rank


def _reversed_rank(sequence: Sequence) -> tuple[float, int]:
    return -sequence.rank[0], -sequence.rank[1]
