"""The continuous batching scheduler: plans each step's decodes, prefill chunks and drafts, and applies its result."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from headlong.engine.images import ImageScheduler
from headlong.engine.pacing import pace, prefill_rows
from headlong.engine.queues import RequestQueues
from headlong.engine.sequence import NOT_A_NUMBER, Group, Sequence
from headlong.engine.speculation import Speculation
from headlong.engine.stop_checker import Ending
from headlong.engine.token_budget import Chunking, TokenBudget
from headlong.types.messages import RequestFailure
from headlong.types.outputs import Stats
from headlong.types.steps import Draft, Entry, StepPlan, StepResult, Token

# A beam cannot be in two steps at once. Where beams are at least this share of the batch, it is cheaper for all to wait
# for the host than for the beams to sit out every other step.
_LOCKSTEP_SHARE = 1 / 8


class Failure(NamedTuple):
    num_tokens: int  # how many of the step's tokens came before the failure
    error: RequestFailure


@dataclass
class Step:
    plan: StepPlan
    has_prompts: bool
    sequences: list[Sequence] = field(default_factory=list)  # one for each of the plan's entries
    guided: dict[int, Sequence] = field(default_factory=dict)  # by entry, those that need masks or a logits processor
    num_in_lockstep: int = 0
    failures: dict[int, Failure] = field(default_factory=dict)  # by entry
    late: set[int] = field(default_factory=set)  # entries whose mask or processor was late; their tokens are discarded


class Scheduler:
    """Several steps may be in flight. No sequence is preempted while one is."""

    def __init__(self, queues: RequestQueues, chunking: Chunking, speculation: Speculation) -> None:
        self.limits = queues.cache.limits
        self.queues = queues
        self.cache = queues.cache
        self.speculation = speculation
        self._chunking = chunking
        self._accepted_by_depth = Counter[int]()  # its keys come in order
        self._images = ImageScheduler(self.limits.vision, self.limits) if self.limits.vision else None
        self._steps_in_flight = 0
        self._lockstep_in_flight = 0
        self._encoded_alone = False  # the last step was given to one source's encoder

    def schedule(self) -> Step | None:
        """Plans a step. None means that nothing can run, at least until a step in flight has been read."""
        queues = self.queues
        if self._runs_ahead and (
            self._lockstep_in_flight >= max(1, _LOCKSTEP_SHARE * len(queues.running))
            or self.speculation.should_wait(queues.running)
        ):
            return None
        while self._make_room():
            if (step := self._plan()).sequences:
                self.cache.finish_plan(step.plan, step.sequences)
                self._steps_in_flight += 1
                self._lockstep_in_flight += step.num_in_lockstep
                return step
            if any(sequence.late_task for sequence in queues.running):
                break
            # Running beams may hold the room that their queued siblings need.
            is_stuck = any(sibling.queued for sequence in queues.running for sibling in sequence.group.sequences)
            if not (is_stuck and self._preempt(queues.running[-1])):
                break
        return None

    def complete(self, step: Step, result: StepResult) -> list[Group]:
        """Applies the result of the oldest step in flight. Returns the requests that gained tokens or ended."""
        queues = self.queues
        self._steps_in_flight -= 1
        self._lockstep_in_flight -= step.num_in_lockstep
        queues.counters["steps"] += 1
        for source, _ in step.plan.page_copies:
            self.cache.pool.release(source)
        advanced: dict[Group, None] = {}
        for index, (sequence, entry) in enumerate(zip(step.sequences, step.plan.entries, strict=True)):
            sequence.steps_in_flight -= 1
            if sequence.finished:
                if not sequence.steps_in_flight:
                    queues.retiring.remove(sequence)
                    queues.vacate(sequence)
                continue
            if encoded := result.encoded.get(entry.slot):
                sequence.group.encoder_output, sequence.group.owes_encoder_output = encoded, False
            if entry.scored:
                sequence.group.prompt_scores[sequence.num_computed :] = result.scores[index]
            sequence.num_computed += entry.count
            if not entry.samples:
                self.cache.advance(sequence)
                continue
            if index in step.late:
                self._discard_sample(sequence, entry.draft)
                continue
            if result.pooled:
                sequence.group.pooled = result.pooled[index]
            sequence.probe_samples = result.samples.get(index)
            if self._append(sequence, entry, result.tokens[index], step.failures.get(index)):
                advanced[sequence.group] = None
        for group in advanced:
            for sequence in group.sequences if group.request.short_length else ():
                if sequence.short_rope and len(sequence.tokens) > group.request.short_length:
                    queues.restart_as_long(sequence)
        return list(advanced)

    def stats(self, *, num_withdrawn: int = 0) -> Stats:
        return Stats(
            **self.queues.counters,
            accepted_by_depth=tuple(self._accepted_by_depth.values()),
            running=len(self.queues.running),
            waiting=len(self.queues.waiting) + num_withdrawn,
            used_pages=self.cache.num_held_without(self.queues.retiring),
            total_pages=self.limits.num_pages,
        )

    @property
    def _runs_ahead(self) -> bool:
        """Whether the next step would go on from tokens that the host has not seen."""
        return self._steps_in_flight > 0 and self.limits.num_stages == 1

    def _make_room(self) -> bool:
        """Preempts to give running sequences pages for their next token, and to honour priorities and fair shares."""
        queues = self.queues
        for sequence in queues.running:  # preemption shortens the list ahead of this loop
            length = len(sequence.tokens) + sequence.unconfirmed
            if sequence.caller_draft and len(queues.running) > 1:
                length += sequence.num_caller_nodes
            if length <= sequence.capacity or sequence.tokens_left <= 0:
                continue
            while sequence.slot is not None and not self.cache.grow(sequence, length):
                if not self._preempt(queues.running[-1]):
                    return False
        if not all(map(self._preempt, queues.find_idle_beams())):
            return False
        while victim := queues.find_victim():
            if not self._preempt(victim):
                return False
        return True

    def _preempt(self, sequence: Sequence) -> bool:
        if not self._steps_in_flight:
            self.queues.preempt(sequence)
        return not self._steps_in_flight

    def _plan(self) -> Step:
        running, rows = self.queues.running, self.limits.max_num_batched_tokens
        decoding = [s for s in running if s.backlog == 1 and s.tokens_left > 0 and not s.num_to_encode]
        if any(s.late_task or s.num_forks for s in decoding):
            # A step in flight may be the one that was late, or the one whose state the sequence's siblings will copy.
            decoding = [
                s for s in decoding if not (s.is_stalled or ((s.late_task or s.num_forks) and s.steps_in_flight))
            ]
        if (stages := self.limits.num_stages) > 1:  # one micro-batch for each pipeline stage
            decoding = [s for s in decoding if not s.unconfirmed][: -(-len(running) // stages)]
        decoding, most = pace(decoding, self.queues, self.limits)
        del decoding[rows:]
        prompts, rows = [s for s in running if s.backlog > 1 or s.num_to_encode], rows - len(decoding)
        prompts += self.queues.admit(prompts, min(rows, most), self._chunking)
        prompts.sort(key=lambda s: (-s.group.priority, s.turn))
        if prompts or self._encoded_alone:
            decoding, prompts, rows = self._schedule_encoder(decoding, prompts, rows)
        most = prefill_rows(most, prompts, self.limits)
        budget = TokenBudget.share(decoding, prompts, rows, most, self._chunking, self.limits)
        if self._images:
            self._images.fit(budget, prompts, min(rows, most))
        has_prompts = sum(budget.rows.values()) > len(decoding)
        self.speculation.plan(budget, runs_ahead=self._runs_ahead, is_alone=len(running) == 1)
        step = Step(StepPlan(expansion=budget.expansion), has_prompts)
        # Decoding sequences go longest first, so that attention does not end on a long one.
        for sequence in sorted(budget.rows, key=lambda s: -len(s.tokens) if s.backlog == 1 else 0):
            if count := budget.rows[sequence]:
                self._add_entry(step, sequence, count, budget.drafts.get(sequence))
        return step

    def _schedule_encoder(
        self, decoding: list[Sequence], prompts: list[Sequence], budget: int
    ) -> tuple[list[Sequence], list[Sequence], int]:
        """Schedules the encoder. Returns the decoding and prefilling sequences that run, and the rows left for prefill.

        A source is encoded whole, in its prompt's first step. If the first in line does not fit, it gets a step to
        itself, but such steps never run back to back while other sequences have work.
        """
        placed, unclaimed = [], budget - sum(s.num_caller_nodes for s in decoding)
        for sequence in prompts:
            if not sequence.num_to_encode or sequence.num_to_encode + sequence.num_caller_nodes < unclaimed:
                placed.append(sequence)
                budget -= sequence.num_to_encode
                unclaimed -= sequence.num_to_encode + sequence.num_caller_nodes + self._chunking.claim(sequence.backlog)
        blocked = prompts[:1] if prompts[:1] != placed[:1] else []
        self._encoded_alone = bool(blocked) and not (self._encoded_alone and (decoding or placed))
        return ([], blocked, self.limits.max_num_batched_tokens) if self._encoded_alone else (decoding, placed, budget)

    def _add_entry(self, step: Step, sequence: Sequence, count: int, draft: Draft | None) -> None:
        adapter = (
            -1 if sequence.admitted else self.queues.adapters.send(sequence.request.adapter, step.plan.adapter_loads)
        )
        slot = sequence.update_slot(step.plan, self.limits.page_size, adapter)
        if self._images and sequence.backlog > 1:
            self._images.add_chunk(step.plan, sequence, count)
        entry = Entry(slot, sequence.backlog, count, draft, sequence.scoring)
        step.plan.entries.append(entry)
        step.sequences.append(sequence)
        sequence.steps_in_flight += 1
        sequence.backlog -= count
        if sequence.backlog:
            return
        sequence.scoring, sequence.has_sampled = False, True
        if sequence.is_guided(entry.num_drafts):
            step.guided[len(step.sequences) - 1] = sequence
        if sequence.group.lockstep:
            step.num_in_lockstep += 1
        else:
            sequence.backlog = 1
            sequence.unconfirmed += 1 + entry.num_drafts

    def _discard_sample(self, sequence: Sequence, draft: Draft | None) -> None:
        """Undoes a late entry's sampling. A caller's draft is verified again, and any other is dropped."""
        sequence.caller_draft, sequence.unconfirmed = draft if draft and draft.from_caller else None, 0
        sequence.rewind()
        self.cache.advance(sequence)

    def _append(self, sequence: Sequence, entry: Entry, tokens: list[Token], failure: Failure | None) -> bool:
        group, counters = sequence.group, self.queues.counters
        if not group.lockstep:
            sequence.unconfirmed -= 1 + entry.num_drafts
        if tokens and math.isnan(tokens[0].logprob):
            group.fail(NOT_A_NUMBER, self.queues)
            return True
        self.cache.advance(sequence)
        if not group.request.max_tokens:
            group.close(Ending("stop" if group.pooled else "length"), self.queues)
            return True
        valid = tokens[: failure.num_tokens] if failure else tokens
        gained = group.take(sequence, valid, self.queues) if valid or not failure else 0
        if failure and not sequence.finished:
            group.fail(failure.error, self.queues)
        counters["generated_tokens"] += gained
        if entry.draft:
            self.speculation.observe_draft(entry.draft, len(tokens) - 1)
            counters["drafts"] += 1
            counters["draft_tokens"] += entry.num_drafts
            counters["accepted_tokens"] += (accepted := min(gained, len(tokens) - 1))
            self._accepted_by_depth.update(range(accepted))
        return gained > 0 or group.finished
