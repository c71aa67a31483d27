"""Decides what each step runs, and books its result."""

import math
from dataclasses import dataclass, field

from headlong.engine.chunking import Chunking
from headlong.engine.referee import Ending
from headlong.engine.roster import Roster
from headlong.engine.sequence import NOT_A_NUMBER, Group, Sequence
from headlong.types.outputs import Stats
from headlong.types.steps import Admission, Draft, Entry, Limits, PageWrite, StepPlan, StepResult, Token, TokenWrite

# A beam cannot be in two steps at once. Where beams are at least this share of the batch, it is cheaper for all to wait
# for the host than for the beams to sit out every other step.
_LOCKSTEP_SHARE = 1 / 8


@dataclass
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each of the plan's entries
    guided: dict[int, Sequence] = field(default_factory=dict)  # by entry, those that need the host to sample
    num_in_lockstep: int = 0
    has_prompts: bool = False


class Scheduler:
    """Several steps may be in flight. Nothing is paused while one is."""

    def __init__(self, limits: Limits, roster: Roster, chunking: Chunking) -> None:
        self.limits = limits
        self.roster = roster
        self.cache = roster.cache
        self._chunking = chunking
        self._steps_in_flight = 0
        self._lockstep_in_flight = 0

    def schedule(self) -> Step | None:
        """Plans a step. None means that nothing can run, at least until a step in flight has been read."""
        roster = self.roster
        if self._lockstep_in_flight and self._lockstep_in_flight >= _LOCKSTEP_SHARE * len(roster.running):
            return None
        while self._make_room():
            if (step := self._plan()).sequences:
                self._steps_in_flight += 1
                self._lockstep_in_flight += step.num_in_lockstep
                return step
            # With nothing in flight, all that run are beams, waiting for siblings whose room they hold.
            if not (roster.waiting and roster.running and self._pause(roster.running[-1])):
                break
        return None

    def complete(self, step: Step, result: StepResult) -> list[Group]:
        """Books the oldest step in flight. Returns the requests that gained tokens or ended."""
        roster = self.roster
        self._steps_in_flight -= 1
        self._lockstep_in_flight -= step.num_in_lockstep
        roster.counters["steps"] += 1
        for source, _ in step.plan.page_copies:
            self.cache.pool.release(source)
        advanced: dict[Group, None] = {}
        for index, (sequence, entry) in enumerate(zip(step.sequences, step.plan.entries, strict=True)):
            sequence.steps_in_flight -= 1
            if sequence.finished:
                if not sequence.steps_in_flight:
                    roster.retiring.remove(sequence)
                    roster.vacate(sequence)
                continue
            if entry.scored:
                sequence.group.prompt_scores[sequence.num_computed :] = result.scores[index]
            sequence.num_computed += entry.count
            if not entry.samples:
                self.cache.publish(sequence)
            elif self._book(sequence, entry, result.tokens[index]):
                advanced[sequence.group] = None
        return list(advanced)

    def stats(self, *, num_withdrawn: int = 0) -> Stats:
        return Stats(
            **self.roster.counters,
            running=len(self.roster.running),
            waiting=len(self.roster.waiting) + num_withdrawn,
            used_pages=self.cache.num_held_without(self.roster.retiring),
            total_pages=self.limits.num_pages,
        )

    def _make_room(self) -> bool:
        """Gives each running sequence pages for its next token, and lets in higher priorities, by pausing others."""
        roster, page_size = self.roster, self.limits.page_size
        for sequence in roster.running:  # pausing shortens the list ahead of this loop
            length = len(sequence.tokens) + sequence.unconfirmed
            if length <= len(sequence.pages) * page_size or sequence.room <= 0:
                continue
            while sequence.slot is not None and not self.cache.grow(sequence, length):
                if not self._pause(roster.running[-1]):
                    return False
        while obstacle := roster.find_obstacle():
            if not self._pause(obstacle):
                return False
        return True

    def _pause(self, sequence: Sequence) -> bool:
        if not self._steps_in_flight:
            self.roster.pause(sequence)
        return not self._steps_in_flight

    def _plan(self) -> Step:
        step, running, budget = Step(), self.roster.running, self.limits.max_num_batched_tokens
        decoding = [s for s in running if s.backlog == 1 and s.room > 0][:budget]
        prompts = [s for s in running if s.backlog > 1]
        budget -= len(decoding)
        prompts = sorted(prompts + self.roster.admit(prompts, budget, self._chunking), key=lambda s: s.rank)

        spare_logits = max(0, self.limits.max_logit_rows - len(decoding) - len(prompts))
        wanted = []
        for sequence in prompts:
            wanted.append(min(sequence.backlog, 1 + spare_logits) if sequence.scoring else sequence.backlog)
            spare_logits -= wanted[-1] - 1 if sequence.scoring else 0
        counts = self._chunking.share(wanted, budget)
        budget = min(budget - sum(counts), spare_logits)

        for sequence in decoding:
            draft = self._take_draft(sequence, budget) if sequence.draft else None
            budget -= len(draft.tokens) if draft else 0
            self._enter(step, sequence, 1, draft)
        for sequence, count in zip(prompts, counts, strict=True):
            if count:
                step.has_prompts = True
                self._enter(step, sequence, count, None)
        return step

    def _take_draft(self, sequence: Sequence, budget: int) -> Draft | None:
        """As much of a sequence's draft as fits. Drafts come last: they never delay or pause anything."""
        draft, sequence.draft = sequence.draft, None
        if draft is None or sequence.unconfirmed:  # its root is no longer the last token
            return None
        if sequence.group.lockstep or sequence.group.guided:
            return None
        size = min(len(draft.tokens), budget, sequence.room - 1, self.limits.max_draft_nodes)
        if size <= 0 or not self.cache.grow(sequence, len(sequence.tokens) + size):
            return None
        return Draft(draft.tokens[:size], draft.parents[:size])

    def _enter(self, step: Step, sequence: Sequence, count: int, draft: Draft | None) -> None:
        assert sequence.slot is not None
        self._update_slot(step.plan, sequence, sequence.slot)
        entry = Entry(sequence.slot, sequence.backlog, count, draft, sequence.scoring)
        step.plan.entries.append(entry)
        step.sequences.append(sequence)
        sequence.steps_in_flight += 1
        sequence.backlog -= count
        if sequence.backlog:
            return
        sequence.scoring = False
        if sequence.group.guided:
            step.guided[len(step.sequences) - 1] = sequence
        if sequence.group.lockstep:
            step.num_in_lockstep += 1
        else:
            sequence.backlog = 1
            sequence.unconfirmed += 1 + entry.num_drafts

    def _update_slot(self, plan: StepPlan, sequence: Sequence, slot: int) -> None:
        """Tells the runner of changes only now, so that a plan holds none that were undone in the meantime."""
        if not sequence.admitted:
            job = sequence.job
            admission = Admission(
                slot=slot,
                tokens=list(sequence.tokens),
                prompt_length=len(job.prompt),
                sampling=job.sampling,
                choice=sequence.index,
                adapter=self.roster.adapters.send(job.adapter, plan.adapter_loads),
                inputs=job.inputs,
            )
            plan.admissions.append(admission)
        elif sequence.rewrite_from is not None:
            plan.token_writes.append(TokenWrite(slot, sequence.rewrite_from, sequence.tokens[sequence.rewrite_from :]))
        sequence.admitted, sequence.rewrite_from = True, None
        if (sent := sequence.num_pages_sent) < len(sequence.pages):
            plan.page_writes.append(PageWrite(slot, sent, sequence.pages[sent:]))
            sequence.num_pages_sent = len(sequence.pages)
        if sequence.page_to_copy is not None:
            plan.page_copies.append(
                (sequence.page_to_copy, sequence.pages[sequence.num_computed // self.limits.page_size])
            )
            sequence.page_to_copy = None

    def _book(self, sequence: Sequence, entry: Entry, tokens: list[Token]) -> bool:
        group, counters = sequence.group, self.roster.counters
        sequence.draft = None  # any draft hung from an earlier token
        if not group.lockstep:
            sequence.unconfirmed -= 1 + entry.num_drafts
        if tokens and math.isnan(tokens[0].logprob):
            group.fail(NOT_A_NUMBER, self.roster)
            return True
        self.cache.publish(sequence)
        if not group.job.max_tokens:
            group.close(Ending("length"), self.roster)
            return True
        gained = group.take(sequence, tokens, self.roster)
        counters["generated_tokens"] += gained
        if entry.draft:
            counters["draft_tokens"] += entry.num_drafts
            counters["accepted_tokens"] += max(gained - 1, 0)
        return gained > 0 or group.finished
