"""The continuous batching scheduler: plans each step's decodes, prefill chunks and drafts, and applies its result."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from headlong.engine.chunking import Chunking
from headlong.engine.governor import Governor
from headlong.engine.pacing import pace, prefill_rows
from headlong.engine.queues import RequestQueues
from headlong.engine.sequence import NOT_A_NUMBER, Group, Sequence
from headlong.engine.stop_checker import Ending
from headlong.types.messages import RequestFailure
from headlong.types.outputs import Stats
from headlong.types.sampling import sample_seed
from headlong.types.steps import Draft, DraftExpansion, Entry, Limits, StepPlan, StepResult, Token

# A beam cannot be in two steps at once. Where beams are at least this share of the batch, it is cheaper for all to wait
# for the host than for the beams to sit out every other step.
_LOCKSTEP_SHARE = 1 / 8


class Failure(NamedTuple):
    num_tokens: int  # how many of the step's tokens came before the failure
    error: RequestFailure


@dataclass
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each of the plan's entries
    guided: dict[int, Sequence] = field(default_factory=dict)  # by entry, those with a grammar or logits processor
    num_in_lockstep: int = 0
    failures: dict[int, Failure] = field(default_factory=dict)  # by entry
    late: set[int] = field(default_factory=set)  # entries whose mask or processor was late; their tokens are discarded
    given: dict[Sequence, Draft] = field(default_factory=dict)  # the drafts that came from callers
    num_rows: int = 0
    has_prompts: bool = False


@dataclass
class _Shares:
    """A step's token budget: each sequence's rows and logit rows, without drafts, and how many are left."""

    rows: dict[Sequence, int]
    logit_rows: dict[Sequence, int]
    spare_rows: int
    spare_logits: int

    @property
    def room(self) -> int:
        """How many draft nodes fit. Each takes one row and one logit row."""
        return min(self.spare_rows, self.spare_logits)

    def room_without(self, sequences: list[Sequence]) -> int:
        rows, logit_rows = (sum(shares[s] for s in sequences) for shares in (self.rows, self.logit_rows))
        return min(self.spare_rows + rows, self.spare_logits + logit_rows)

    def give_up(self, sequence: Sequence, rows: int, logit_rows: int) -> None:
        self.rows[sequence] -= rows
        self.logit_rows[sequence] -= logit_rows
        self.spare_rows += rows
        self.spare_logits += logit_rows


class Scheduler:
    """Several steps may be in flight. No sequence is preempted while one is."""

    def __init__(self, limits: Limits, queues: RequestQueues, chunking: Chunking, governor: Governor) -> None:
        self.limits = limits
        self.queues = queues
        self.cache = queues.cache
        self.governor = governor
        self._chunking = chunking
        self._steps_in_flight = 0
        self._lockstep_in_flight = 0
        self._encoded_alone = False  # the last step was given to one source's encoder

    def schedule(self) -> Step | None:
        """Plans a step. None means that nothing can run, at least until a step in flight has been read."""
        queues = self.queues
        if self._runs_ahead and (
            self._lockstep_in_flight >= max(1, _LOCKSTEP_SHARE * len(queues.running))
            or self.governor.should_wait(queues.running)
        ):
            return None
        while self._make_room():
            if (step := self._plan()).sequences:
                step.plan.transfers.extend(self.cache.pool.spill.take_transfers())
                self._steps_in_flight += 1
                self._lockstep_in_flight += step.num_in_lockstep
                return step
            if any(sequence.awaited for sequence in queues.running):
                break
            # With nothing in flight, all running sequences are beams that hold the room their queued siblings need.
            if not (queues.waiting and queues.running and self._preempt(queues.running[-1])):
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
                self.cache.publish(sequence)
                continue
            if index in step.late:
                self._void(sequence, step.given.get(sequence))
                continue
            sequence.samples = result.samples.get(index)
            if self._book(sequence, entry, result.tokens[index], step.failures.get(index)):
                advanced[sequence.group] = None
        for group in advanced:
            for sequence in group.sequences if group.request.short_length else ():
                if sequence.is_short and len(sequence.tokens) > group.request.short_length:
                    queues.restart_as_long(sequence)
        return list(advanced)

    def stats(self, *, num_withdrawn: int = 0) -> Stats:
        return Stats(
            **self.queues.counters,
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
            if sequence.given and len(queues.running) > 1:
                length += sequence.num_given
            if length <= sequence.capacity or sequence.room <= 0:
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
        running, budget = self.queues.running, self.limits.max_num_batched_tokens
        decoding = [s for s in running if s.backlog == 1 and s.room > 0 and not s.num_to_encode]
        if any(s.awaited for s in decoding):  # on a GPU, a sequence that was late may be in the step in flight
            decoding = [s for s in decoding if not (s.awaited and (s.is_held or s.steps_in_flight))]
        if (stages := self.limits.num_stages) > 1:  # one micro-batch for each pipeline stage
            decoding = [s for s in decoding if not s.unconfirmed][: -(-len(running) // stages)]
        decoding, most = pace(decoding, self.queues, self.limits)
        del decoding[budget:]
        prompts, budget = [s for s in running if s.backlog > 1 or s.num_to_encode], budget - len(decoding)
        prompts += self.queues.admit(prompts, min(budget, most), self._chunking)
        prompts.sort(key=lambda s: (-s.group.priority, s.turn))
        if self.limits.max_source_len:
            decoding, prompts, budget = self._place_sources(decoding, prompts, budget)
        shares = self._share_rows(decoding, prompts, budget, prefill_rows(most, prompts, self.limits))
        step = Step(has_prompts=sum(shares.rows.values()) > len(decoding))
        step.given = self._place_given(shares)
        drafts = dict(step.given)
        budget = shares.room
        decoding = [sequence for sequence in decoding if shares.rows[sequence] and sequence not in drafts]
        decoding = [sequence for sequence in decoding if not sequence.awaited]  # a new draft would need new masks
        if decoding and not self._runs_ahead:
            self.governor.offer(decoding, sum(shares.rows.values()), budget)
        expanded = self._place_expansion(step, decoding, sum(shares.rows.values()), budget)
        for sequence in shares.rows:
            if sequence.draft and (draft := self._take_draft(sequence, budget - sum(expanded.values()))):
                drafts[sequence] = draft
                budget -= len(draft.tokens)
        # Decoding sequences go longest first, so that attention does not end on a long one.
        for sequence in sorted(shares.rows, key=lambda s: -len(s.tokens) if s.backlog == 1 else 0):
            if count := shares.rows[sequence]:
                self._enter(step, sequence, count, drafts.get(sequence), expanded.get(sequence, 0))
        return step

    def _place_expansion(self, step: Step, decoding: list[Sequence], num_rows: int, budget: int) -> dict[Sequence, int]:
        """Plans draft expansion on the device. Returns how many nodes of each sequence's tree are run."""
        if not self.limits.resident_drafts:
            return {}
        unoffered = [s for s in decoding if not s.draft and (self._runs_ahead or self.governor.leaves_to_device(s))]
        chosen, nodes = self.governor.plan_expansion(unoffered, num_rows, budget)
        if not nodes or not (nodes := min(nodes, budget // len(chosen), self.limits.max_draft_nodes)):
            return {}
        expansion, expanded = DraftExpansion.of([s.slot or 0 for s in chosen], nodes, self.limits), {}
        for sequence in chosen:
            size = min(nodes, expansion.num_nodes, sequence.room - 1)
            if self.cache.grow(sequence, len(sequence.tokens) + sequence.unconfirmed + size):
                expanded[sequence] = size
        step.plan = replace(step.plan, expansion=expansion) if expanded else step.plan
        return expanded

    def _place_sources(
        self, decoding: list[Sequence], prompts: list[Sequence], budget: int
    ) -> tuple[list[Sequence], list[Sequence], int]:
        """Schedules the encoder. Returns the decoding and prefilling sequences that run, and the rows left for prefill.

        A source is encoded whole, in its prompt's first step. If the first in line does not fit, it gets a step to
        itself, but such steps never run back to back while other sequences have work.
        """
        placed, unclaimed = [], budget - sum(s.num_given for s in decoding)
        for sequence in prompts:
            if not sequence.num_to_encode or sequence.num_to_encode + sequence.num_given < unclaimed:
                placed.append(sequence)
                budget -= sequence.num_to_encode
                unclaimed -= sequence.num_to_encode + sequence.num_given + self._chunking.claim(sequence.backlog)
        blocked = prompts[:1] if prompts[:1] != placed[:1] else []
        self._encoded_alone = bool(blocked) and not (self._encoded_alone and (decoding or placed))
        return ([], blocked, self.limits.max_num_batched_tokens) if self._encoded_alone else (decoding, placed, budget)

    def _share_rows(self, decoding: list[Sequence], prompts: list[Sequence], budget: int, most: int) -> _Shares:
        """Decoding goes first, and prefill shares the rest of the budget, up to `most` rows."""
        spare_logits = max(0, self.limits.max_logit_rows - len(decoding) - len(prompts))
        wanted = []
        for sequence in prompts:
            wanted.append(min(sequence.backlog, 1 + spare_logits) if sequence.scoring else sequence.backlog)
            spare_logits -= wanted[-1] - 1 if sequence.scoring else 0
        counts = self._chunking.share(wanted, min(budget, most))
        rows = dict.fromkeys(decoding, 1) | dict(zip(prompts, counts, strict=True))
        logit_rows = dict.fromkeys(rows, 1) | {s: most for s, most in zip(prompts, wanted, strict=True) if s.scoring}
        return _Shares(rows, logit_rows, budget - sum(counts), spare_logits)

    def _place_given(self, shares: _Shares) -> dict[Sequence, Draft]:
        """Finds rows for callers' drafts, in order of rank."""
        rows, drafts = shares.rows, {}
        for sequence in sorted((s for s in rows if s.given), key=lambda s: s.rank):
            if rows[sequence] != sequence.backlog:
                continue
            # Lower-ranked sequences skip this step, or the draft might wait for ever; but only if it then fits.
            size, lower = sequence.num_given, [s for s in rows if s.rank > sequence.rank]
            if size <= shares.room_without(lower) and self.cache.grow(sequence, len(sequence.tokens) + size):
                while size > shares.room:
                    other = lower.pop()
                    shares.give_up(other, rows[other], shares.logit_rows[other])
            if draft := self._take_given(sequence, shares.room):
                drafts[sequence] = draft
                shares.spare_rows -= len(draft.tokens)
                shares.spare_logits -= len(draft.tokens)
            elif sequence.given:  # its last token waits for a step with more room
                shares.give_up(sequence, 1, 1)
        return drafts

    def _take_given(self, sequence: Sequence, budget: int) -> Draft | None:
        """A caller's draft is verified whole, up to `max_tokens`, or it waits. Running alone, it is cut to the pool."""
        assert sequence.given is not None
        draft, size = sequence.given, sequence.num_given
        while len(self.queues.running) == 1 and size > 0 and not self.cache.grow(sequence, len(sequence.tokens) + size):
            size -= 1
        if size > budget or not self.cache.grow(sequence, len(sequence.tokens) + size):
            return None
        sequence.given = None
        seed = hash((sample_seed(sequence.request.sampling.seed, sequence.index), len(sequence.output))) % 2**63
        rejection = draft.rejection and replace(draft.rejection, seed=seed)
        return Draft(draft.tokens[:size], draft.parents[:size], rejection=rejection) if size > 0 else None

    def _take_draft(self, sequence: Sequence, budget: int) -> Draft | None:
        """As much of a sequence's draft as fits. Drafts come last: they take only rows and pages that are free."""
        draft, sequence.draft = sequence.draft, None
        if draft is None or sequence.unconfirmed or sequence.backlog != 1:  # its root is no longer the last token
            return None
        size = min(len(draft.tokens), budget, sequence.room - 1, self.limits.max_draft_nodes)
        if size <= 0 or not self.cache.grow(sequence, len(sequence.tokens) + size):
            return None
        return draft if size == len(draft.tokens) else Draft(draft.tokens[:size], draft.parents[:size])

    def _enter(self, step: Step, sequence: Sequence, count: int, draft: Draft | None, num_expanded: int) -> None:
        adapter = (
            -1 if sequence.admitted else self.queues.adapters.send(sequence.request.adapter, step.plan.adapter_loads)
        )
        slot = sequence.update_slot(step.plan, self.limits.page_size, adapter)
        entry = Entry(slot, sequence.backlog, count, draft, sequence.scoring, num_expanded)
        step.plan.entries.append(entry)
        step.sequences.append(sequence)
        step.num_rows += count + entry.num_drafts
        sequence.steps_in_flight += 1
        sequence.backlog -= count
        if sequence.backlog:
            return
        sequence.scoring, sequence.has_sampled = False, True
        if sequence.group.guided:
            step.guided[len(step.sequences) - 1] = sequence
        if sequence.group.lockstep:
            step.num_in_lockstep += 1
        else:
            sequence.backlog = 1
            sequence.unconfirmed += 1 + entry.num_drafts

    def _void(self, sequence: Sequence, given: Draft | None) -> None:
        """Undoes a late entry's sampling. A caller's draft is verified again, and any other is dropped."""
        sequence.draft, sequence.given, sequence.unconfirmed = None, given, 0
        sequence.rewind()
        self.cache.publish(sequence)

    def _book(self, sequence: Sequence, entry: Entry, tokens: list[Token], failure: Failure | None) -> bool:
        group, counters = sequence.group, self.queues.counters
        sequence.draft = None  # its root is no longer the last token
        if not group.lockstep:
            sequence.unconfirmed -= 1 + entry.num_drafts
        if tokens and math.isnan(tokens[0].logprob):
            group.fail(NOT_A_NUMBER, self.queues)
            return True
        self.cache.publish(sequence)
        self.cache.sources.publish(sequence)
        if not group.request.max_tokens:
            group.close(Ending("length"), self.queues)
            return True
        sound = tokens[: failure.num_tokens] if failure else tokens
        gained = group.take(sequence, sound, self.queues) if sound or not failure else 0
        if failure and not sequence.finished:
            group.fail(failure.error, self.queues)
        counters["generated_tokens"] += gained
        if entry.num_expanded:
            self.governor.resident.observe(entry.num_expanded, len(tokens) - 1)
        if entry.num_drafts:
            counters["draft_tokens"] += entry.num_drafts
            counters["accepted_tokens"] += min(gained, len(tokens) - 1)
        return gained > 0 or group.finished
