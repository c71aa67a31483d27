"""The running and waiting queues: admission, preemption, forking and retiring of sequences."""

import bisect
import itertools
import time
from collections import Counter
from collections.abc import Callable

from headlong.engine.adapters import AdapterSlots
from headlong.engine.cache.manager import Hit, KVCacheManager
from headlong.engine.capacity import Capacity, Room
from headlong.engine.sequence import Group, Sequence
from headlong.engine.token_budget import Chunking
from headlong.engine.waiting import WaitingQueue
from headlong.types.adapters import Adapter
from headlong.types.options import SchedulerPolicy


class RequestQueues:
    """A sequence keeps its slot, pages and adapter until every step that names it is done.

    `max_model_len` fits the pool, so the top-ranked sequence can always run, and every sequence ends.

    Within a priority, slots are shared equally among tenants: a request, or those with one `fairness_key` or API call.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        policy: SchedulerPolicy,
        on_vacate: Callable[[Sequence], None] = lambda _: None,
        adapters: dict[bytes, Adapter] | None = None,
    ) -> None:
        self.cache, limits = cache, cache.limits
        self.adapters = AdapterSlots(limits.max_loras, limits.max_table_values, {} if adapters is None else adapters)
        self.running: list[Sequence] = []  # by rank
        self.waiting = WaitingQueue()
        self.retiring: set[Sequence] = set()  # finished, but named by a step in flight
        self.counters: Counter[str] = Counter()
        self._policy = policy
        self._on_vacate = on_vacate
        self._capacity = Capacity(cache, policy)
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._turns = itertools.count()

    # Requests

    def add(self, group: Group) -> None:
        for sequence in group.sequences:
            self._enqueue(sequence)

    def withdraw(self, group: Group) -> None:
        """Undoes `add`; the sequences keep their tokens. No step in flight may name them."""
        for sequence in group.sequences:
            self._remove(sequence)

    def set_priority(self, group: Group, priority: float) -> None:
        group.priority = priority
        for sequence in group.sequences:
            was_queued = sequence.queued
            self._dequeue(sequence)
            sequence.rank = (-priority, *sequence.rank[1:])
            if was_queued:
                self._enqueue(sequence)
            elif sequence.slot is not None:
                self._add_running(sequence)

    # Forking and retiring

    def fork(self, child: Sequence, parent: Sequence, num_computed: int) -> None:
        """If there is no room or the parent has no slot, the child waits and later finds the shared pages by key."""
        if parent.slot is None:
            self._remove(child)
        elif child.slot is None and self._has_room_to_fork(child):
            self._assign_slot(child)
        child.short_rope = parent.short_rope
        child.page_keys = parent.page_keys[: num_computed // self.cache.page_size]
        child.backlog = len(child.tokens) - num_computed
        if child.slot is None:
            self._enqueue(child)
        else:
            child.rewrite_from = self.cache.fork(child, parent, num_computed)

    def extend(self, sequence: Sequence, start: int) -> None:
        sequence.num_computed = min(sequence.num_computed, start)
        sequence.backlog = len(sequence.tokens) - sequence.num_computed
        if start < len(sequence.tokens):
            sequence.rewrite_from = start if sequence.rewrite_from is None else min(start, sequence.rewrite_from)
        if sequence.slot is None:
            self._enqueue(sequence)

    def restart_as_long(self, sequence: Sequence) -> None:
        """Requeues a sequence that has outgrown short-context RoPE, to prefill again. No step in flight may name it."""
        self._remove(sequence)
        sequence.short_rope, sequence.page_keys = False, []
        self._enqueue(sequence)

    def retire(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._dequeue(sequence)
        if sequence.slot is not None and not sequence.group.error:
            self.cache.publish(sequence)
        if sequence.steps_in_flight:
            self.retiring.add(sequence)
        else:
            self.vacate(sequence)

    def vacate(self, sequence: Sequence) -> None:
        """Frees its slot, pages and adapter slot."""
        if sequence.slot is not None:
            self._on_vacate(sequence)
            self.cache.detach(sequence)
            self.adapters.release(sequence.request.adapter)
            self._free_slots.append(sequence.slot)
            sequence.slot = None

    # Preemption and admission

    def preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's slot and pages, and requeues it to be recomputed. No step may be in flight."""
        self._remove(sequence)
        self._enqueue(sequence)
        self.counters["preemptions"] += 1

    def find_victim(self) -> Sequence | None:
        """Under `max_utilization`, a running sequence to preempt for a waiting one, by priority or by fair share."""
        if self._policy != "max_utilization" or not self.running or not (first := self.waiting.first()):
            return None
        last = self.running[-1]
        if first.group.priority <= last.group.priority:
            return self._find_over_fair_share(last.group.priority)
        if not self.adapters.has_room(first.request.adapter):
            kept = {None} | {s.request.adapter for s in self.running if s.group.priority >= first.group.priority}
            return next((s for s in reversed(self.running) if s.request.adapter not in kept), None)
        hit = self.cache.look_up(first)
        return None if hit.pending or self._room().holds(self._to_start(first, hit)) else last

    def find_idle_beams(self) -> list[Sequence]:
        """The beams to preempt because they only wait for siblings that lack a slot. Beams take turns in this way."""
        if not self.waiting or self._policy == "static_batch":
            return []
        idle = []
        for group in dict.fromkeys(sequence.group for sequence in self.running if not sequence.backlog):
            running = [beam for beam in group.sequences if beam.slot is not None]
            if not any(beam.backlog or beam.steps_in_flight for beam in running):
                idle += running[::-1][: sum(beam.queued for beam in group.sequences)]
        return idle

    def _find_over_fair_share(self, priority: float) -> Sequence | None:
        """A sequence of the tenant with the most slots, if that has more than the next waiting tenant would get."""
        held, first = self.waiting.num_held, self.waiting.first()
        if first and not self.adapters.has_room(first.request.adapter):
            first = self.waiting.first(with_adapters=False)
        if first is None or first.group.priority < priority or len(held) == len(self.running):
            return None
        share = held[first.tenant] + (1 if first.output else self._capacity.least_slots(first))
        if max(held.values()) <= share:
            return None
        victim = max((s for s in self.running if s.group.priority == priority), key=lambda s: (held[s.tenant], s.rank))
        if held[victim.tenant] <= max(share, self._capacity.least_slots(victim)):
            return None
        hit = self.cache.look_up(first)
        room, needed = self._room(), self._to_start(first, hit)
        # Samples share their prompt's pages, so preempting many of them for one long prompt would shrink the batch.
        freed = self.cache.pool.num_held - self.cache.num_held_without([victim])
        return None if hit.pending or room.holds(needed) or needed.pages > room.pages + freed else victim

    def admit(self, prompts: list[Sequence], budget: int, chunking: Chunking) -> list[Sequence]:
        """Starts waiting sequences in order of rank, up to the first that lacks a slot, pages or tokens."""
        static = self._policy == "static_batch"
        if not self.waiting or not self._free_slots or (static and self.running):
            return []
        admitted: list[Sequence] = []
        deferred: list[Sequence] = []
        reserved, adapters_open = self._capacity.reserved(self.running), True
        # Each deferred sequence keeps a slot free, which bounds how far a step looks down the queue.
        while len(deferred) < len(self._free_slots) and (sequence := self.waiting.first(with_adapters=adapters_open)):
            # A static batch is admitted whole, as it has no later chance.
            if not static and budget <= sum(_claim(p, chunking) for p in prompts if p.rank[0] <= sequence.rank[0]):
                break
            # Only requests without adapters may pass one that waits for an adapter slot; others could starve it.
            if not self.adapters.has_room(sequence.request.adapter):
                adapters_open = False
                continue
            hit = self.cache.look_up(sequence)
            if hit.pending and not static:  # waiting for a shared page beats computing it twice
                self.waiting.remove(sequence)
                deferred.append(sequence)
                continue
            if not self._room(reserved).holds(self._to_start(sequence, hit)):
                break
            if self.cache.fetch(hit):
                if self.running and not static:  # they get a step between two batches of pages
                    break
                continue
            self._start(sequence, hit)
            admitted.append(sequence)
            more = self._capacity.reserved([sequence])
            reserved = Room(reserved.slots + more.slots, reserved.pages + more.pages)
            budget -= _claim(sequence, chunking)
        for sequence in deferred:
            self.waiting.add(sequence)
        return admitted

    def _room(self, reserved: Room | None = None) -> Room:
        free = Room(len(self._free_slots), self.cache.pool.num_available)
        return free.without(reserved or self._capacity.reserved(self.running))

    def _to_start(self, sequence: Sequence, hit: Hit) -> Room:
        is_first = sequence.tenant not in self.waiting.num_held
        return self._capacity.to_start(sequence, hit, alone=not self.running, is_first=is_first)

    def _has_room_to_fork(self, child: Sequence) -> bool:
        # The other beams would idle until this one has run, so a beam forks without reserving its later pages.
        return bool(self._free_slots) and (
            child.group.lockstep or self._room().pages >= self._capacity.to_fork(child).pages
        )

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        self.waiting.remove(sequence)
        self._assign_slot(sequence)
        self.cache.attach(sequence, hit)
        self.cache.grow(sequence, len(sequence.tokens) + sequence.num_caller_nodes)
        if (group := sequence.group).first_scheduled_time is None:
            group.first_scheduled_time = time.monotonic()
            group.num_cached_tokens = hit.num_tokens + sequence.source_length - sequence.num_to_encode
            self.counters["prompt_tokens"] += len(sequence.request.prompt) + sequence.source_length
            self.counters["prefix_hit_tokens"] += group.num_cached_tokens

    def _assign_slot(self, sequence: Sequence) -> None:
        sequence.slot, sequence.admitted, sequence.has_sampled = self._free_slots.pop(), False, False
        sequence.turn = next(self._turns)
        self.adapters.hold(sequence.request.adapter)
        self._add_running(sequence)

    def _add_running(self, sequence: Sequence) -> None:
        bisect.insort(self.running, sequence, key=_rank)
        self.waiting.count_held(sequence.tenant, 1)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.backlog:  # otherwise it has nothing to compute until `extend`
            self.waiting.add(sequence)

    def _remove(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        self.vacate(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence.queued:
            self.waiting.remove(sequence)
        elif sequence.slot is not None:
            del self.running[bisect.bisect_left(self.running, sequence.rank, key=_rank)]
            self.waiting.count_held(sequence.tenant, -1)


def _claim(sequence: Sequence, chunking: Chunking) -> int:
    return sequence.num_to_encode + chunking.claim(sequence.backlog)


def _rank(sequence: Sequence) -> tuple[float, int, int]:
    return sequence.rank
