"""Who runs and who waits: admitting, pausing, forking and retiring sequences."""

import bisect
import time
from collections import Counter
from collections.abc import Callable

from headlong.engine.adapters import AdapterPlaces
from headlong.engine.cache import Cache, Hit
from headlong.engine.capacity import Capacity, Room
from headlong.engine.chunking import Chunking
from headlong.engine.sequence import Group, Sequence
from headlong.engine.waiting import Waiting
from headlong.types.options import SchedulerPolicy
from headlong.types.steps import Limits


class Roster:
    """A sequence keeps its slot, pages and adapter until every step that names it is done.

    `max_model_len` fits the pool, so the first sequence in rank can always run, and every sequence ends.
    """

    def __init__(
        self, limits: Limits, cache: Cache, policy: SchedulerPolicy, on_vacate: Callable[[Sequence], None]
    ) -> None:
        self.cache = cache
        self.adapters = AdapterPlaces(limits.max_loras)
        self.running: list[Sequence] = []  # by rank
        self.waiting = Waiting()
        self.retiring: set[Sequence] = set()  # finished, but named by a step in flight
        self.counters: Counter[str] = Counter()
        self._policy = policy
        self._on_vacate = on_vacate
        self._capacity = Capacity(cache, policy)
        self._free_slots = list(reversed(range(limits.max_num_seqs)))

    # Requests

    def add(self, group: Group) -> None:
        for sequence in group.sequences:
            self._enqueue(sequence)

    def withdraw(self, group: Group) -> None:
        """Undoes `add`; the sequences keep their tokens. No step in flight may name them."""
        for sequence in group.sequences:
            self._unlist(sequence)
            self.vacate(sequence)

    def set_priority(self, group: Group, priority: float) -> None:
        group.priority = priority
        for sequence in group.sequences:
            was_queued = sequence.queued
            self._unlist(sequence)
            sequence.rank = (-priority, *sequence.rank[1:])
            if was_queued:
                self._enqueue(sequence)
            elif sequence.slot is not None:
                bisect.insort(self.running, sequence, key=_rank)

    # Branching

    def fork(self, child: Sequence, parent: Sequence, num_computed: int) -> None:
        """Without room, or if the parent is paused, the child waits and later finds the shared pages by their keys."""
        if parent.slot is None:
            self._unlist(child)
            self.vacate(child)
        elif child.slot is None and self._has_room_to_fork(child):
            self._seat(child)
        child.page_keys = parent.page_keys[: num_computed // self.cache.page_size]
        child.backlog = len(child.tokens) - num_computed
        if child.slot is None:
            self._enqueue(child)
        else:
            child.rewrite_from = self.cache.share(child, parent, num_computed)

    def extend(self, sequence: Sequence) -> None:
        sequence.backlog, sequence.rewrite_from = 1, len(sequence.tokens) - 1
        if sequence.slot is None:
            self._enqueue(sequence)

    def retire(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._unlist(sequence)
        if sequence.slot is not None and not sequence.group.error:
            self.cache.publish(sequence)
        if sequence.steps_in_flight:
            self.retiring.add(sequence)
        else:
            self.vacate(sequence)

    def vacate(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self._on_vacate(sequence)
            self.cache.detach(sequence)
            self.adapters.release(sequence.job.adapter)
            self._free_slots.append(sequence.slot)
            sequence.slot = None

    # Making room

    def pause(self, sequence: Sequence) -> None:
        """Sends a running sequence back to wait, with its tokens. No step may be in flight."""
        self._unlist(sequence)
        self.vacate(sequence)
        self._enqueue(sequence)
        self.counters["preemptions"] += 1

    def find_obstacle(self) -> Sequence | None:
        """Under `max_utilization`, a running sequence that keeps one of higher priority waiting."""
        if self._policy != "max_utilization" or not self.running or not (first := self.waiting.first()):
            return None
        last = self.running[-1]
        if first.group.priority <= last.group.priority:
            return None
        if not self.adapters.has_room(first.job.adapter):
            kept = {None} | {s.job.adapter for s in self.running if s.group.priority >= first.group.priority}
            return next((s for s in reversed(self.running) if s.job.adapter not in kept), None)
        hit = self.cache.look_up(first)
        return None if hit.grows or self._room().holds(self._capacity.to_start(first, hit, alone=False)) else last

    def admit(self, prompts: list[Sequence], budget: int, chunking: Chunking) -> list[Sequence]:
        """Starts waiting sequences in order of rank, up to the first that lacks a slot, pages or tokens."""
        static = self._policy == "static_batch"
        if not self.waiting or not self._free_slots or (static and self.running):
            return []
        admitted: list[Sequence] = []
        deferred: list[Sequence] = []
        reserved, adapters_open = self._capacity.reserved(self.running), True
        # Each that is deferred keeps a slot free, which bounds how many a step looks past.
        while len(deferred) < len(self._free_slots) and (sequence := self.waiting.first(with_adapters=adapters_open)):
            # A static batch is admitted whole, as it has no later chance.
            if not static and budget <= sum(_claim(p, chunking) for p in prompts if p.rank < sequence.rank):
                break
            # Requests without adapters may pass one that waits for a place. Others would keep the places taken.
            if not self.adapters.has_room(sequence.job.adapter):
                adapters_open = False
                continue
            hit = self.cache.look_up(sequence)
            if hit.grows and not static:  # waiting for a shared page beats computing it twice
                self.waiting.remove(sequence)
                deferred.append(sequence)
                continue
            if not self._room(reserved).holds(self._capacity.to_start(sequence, hit, alone=not self.running)):
                break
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

    def _has_room_to_fork(self, child: Sequence) -> bool:
        # The other beams would idle until this one has run, so a beam takes no thought for its later pages.
        return bool(self._free_slots) and (
            child.group.lockstep or self._room().pages >= self._capacity.to_fork(child).pages
        )

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        self.waiting.remove(sequence)
        self._seat(sequence)
        self.cache.attach(sequence, hit)
        self.cache.grow(sequence, len(sequence.tokens) + sequence.num_given)
        if (group := sequence.group).first_scheduled_time is None:
            group.first_scheduled_time = time.monotonic()
            source_length = sequence.job.source.length if sequence.job.source else 0
            group.num_cached_tokens = hit.num_tokens + source_length - sequence.num_to_encode
            self.counters["prompt_tokens"] += len(sequence.job.prompt) + source_length
            self.counters["prefix_hit_tokens"] += group.num_cached_tokens

    def _seat(self, sequence: Sequence) -> None:
        sequence.slot, sequence.admitted, sequence.has_sampled = self._free_slots.pop(), False, False
        self.adapters.hold(sequence.job.adapter)
        bisect.insort(self.running, sequence, key=_rank)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.backlog:  # otherwise it has nothing to compute until `extend`
            self.waiting.add(sequence)

    def _unlist(self, sequence: Sequence) -> None:
        if sequence.queued:
            self.waiting.remove(sequence)
        elif sequence.slot is not None:
            del self.running[bisect.bisect_left(self.running, sequence.rank, key=_rank)]


def _claim(sequence: Sequence, chunking: Chunking) -> int:
    return sequence.num_to_encode + chunking.claim(sequence.backlog)


def _rank(sequence: Sequence) -> tuple[float, int, int]:
    return sequence.rank
