"""The engine loop: handles commands, launches a step, reads an earlier one (asynchronous scheduling), and reports."""

import functools
import heapq
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from headlong.engine.beams import BeamGroup
from headlong.engine.reports import make_snapshot, make_update
from headlong.engine.samples import SampleGroup
from headlong.engine.scheduler import Scheduler, Step
from headlong.engine.sequence import Group
from headlong.engine.stop_checker import Ending, Grammar, StopChecker, StopMatcher
from headlong.engine.structured_output import StructuredOutputManager
from headlong.engine.thinking import ThinkingBudget, ThoughtWatcher
from headlong.types import messages
from headlong.types.messages import Command, Edits, EngineRequest, ProcessorCall, Report, Snapshot, StepTiming, Update
from headlong.types.steps import PendingStep, StepPlan, StepRunner

_QUIET_SECONDS = 1.0  # after so long with no command, the engine is taken to have time for the disk


class Services(Protocol):
    """Injected into the engine, so that it needs to know nothing about text or about its callers."""

    def stop_matcher(self, request: EngineRequest) -> StopMatcher: ...

    def thought_watcher(self, request: EngineRequest) -> ThoughtWatcher: ...

    def grammar(self, request: EngineRequest) -> Grammar | None:
        """A copy of the request's compiled grammar. Only a request that has timed out can lack one."""

    def call_processors(self, calls: list[tuple[EngineRequest, ProcessorCall]]) -> list[Future[Edits]]:
        """Starts each request's logits processors."""


class Engine:
    def __init__(self, scheduler: Scheduler, runner: StepRunner, services: Services) -> None:
        self.scheduler = scheduler
        self.groups: dict[int, Group] = {}  # the unfinished requests, by id
        self._queues = scheduler.queues
        self._runner = runner
        self._services = services
        # Held weakly, or a cycle would keep a closed engine's model in memory until the next collection.
        delays_others = functools.partial(Engine._delays_others, weakref.proxy(self))
        self._structured_output = StructuredOutputManager(runner, services.call_processors, delays_others)
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._paused: set[int] = set()  # these are not in the request queues
        self._deadlines: list[tuple[float, int]] = []  # a heap, which may name requests that have ended
        self._in_flight: deque[tuple[Step, PendingStep]] = deque()
        self._updates: list[Update] = []
        self._snapshots: list[Snapshot] = []
        self._timings: list[StepTiming] = []
        self._unobserved: list[tuple[StepPlan, float]] = []  # steps and their seconds, for speculation's cost model
        self._oldest_since = 0.0  # when the oldest step in flight became the oldest
        self._owes_report = False
        self._is_blocked = False  # nothing can run until a command arrives or a mask or processor task ends

    @property
    def idle(self) -> bool:
        has_work = (self._queues.running or self._queues.waiting) and not self._is_blocked
        return not (has_work or self._in_flight or self._owes_report)

    def run(self, commands: SimpleQueue[Command], report: Callable[[Report], None]) -> None:
        """Serves until told to shut down."""
        self._commands = commands
        while True:
            while (self.idle or not commands.empty()) and (command := self._next_command()):
                if isinstance(command, messages.Shutdown):
                    self.scheduler.cache.pool.save_all()
                    return
                self.handle(command)
            report(self.step())

    def _next_command(self) -> Command | None:
        """Sleeps on the queue until a request's deadline, and in a pause writes the prefix cache to any disk."""
        pool, pause = self.scheduler.cache.pool, _QUIET_SECONDS
        while True:
            timeout = self._idle_timeout()
            saves = pool.has_unsaved and (timeout is None or timeout > pause)
            try:
                return self._commands.get(timeout=pause if saves else timeout)
            except Empty:
                if not saves:
                    return None
            pool.save_batch()
            pause = 0.0

    def handle(self, command: Command) -> None:
        self._owes_report = True
        match command:
            case messages.Submit(requests):
                for request in requests:
                    self._accept(request)
            case messages.AddAdapter(adapter):
                self._queues.adapters.in_host[adapter.key] = adapter
            case messages.DropAdapter(key):
                del self._queues.adapters.in_host[key]
            case messages.Inspect(id):
                self._snapshots.append(make_snapshot(self.groups.get(id), paused=id in self._paused))
            case messages.Cancel(id) if id in self.groups:
                self._close(self.groups[id], Ending("cancelled"))
            case messages.SetPriority(id, priority) if id in self.groups:
                self._queues.set_priority(self.groups[id], priority)
            case messages.Pause(id):
                self._drain()
                if id in self.groups:
                    self._paused.add(id)
                    self._queues.withdraw(self.groups[id])
            case messages.SetDraft(id, draft):
                self._drain()
                if group := self.groups.get(id):
                    group.set_draft(draft)
            case messages.Resume(id) if id in self._paused:
                self._paused.remove(id)
                self._queues.add(self.groups[id])

    def step(self) -> Report:
        """Launches a step if it can. Reads the oldest one if none was launched or the most are in flight."""
        if self._deadlines:
            self._expire()
        if self._queues.running and not self._in_flight and not self._is_blocked:
            self.scheduler.speculation.observe_wait(time.monotonic() - self._oldest_since)
        step = self.scheduler.schedule()
        self._is_blocked = not step and not self._in_flight and any(s.is_stalled for s in self._queues.running)
        if step:
            self._launch(step)
            while self._unobserved:  # after the launch, so that the device does not wait for this
                self.scheduler.speculation.observe_step(*self._unobserved.pop(0))
        if self._in_flight and (not step or len(self._in_flight) == self._runner.limits.max_steps_in_flight):
            self._read_oldest()
        stats = self.scheduler.stats(num_withdrawn=len(self._paused))
        self._owes_report = False
        report = Report(self._updates, stats, self._snapshots, self._timings, busy=not self.idle)
        self._updates, self._snapshots, self._timings = [], [], []
        return report

    def _launch(self, step: Step) -> None:
        if not self._in_flight:
            self._oldest_since = time.monotonic()
        if not step.guided:
            self._runner.forward(step.plan)
            self._in_flight.append((step, self._runner.sample()))
            return
        # Masks are computed while the model runs: on a CPU from its start, and on a GPU once the last step is read.
        launched, overlaps = time.monotonic(), bool(self._in_flight)
        if not overlaps:
            self._structured_output.start_masks(step)
        self._runner.forward(step.plan)
        if overlaps:
            self._drain()
            self._structured_output.start_masks(step)
        self._in_flight.append((step, self._runner.sample(self._structured_output.finish(step, launched))))
        for task in {step.sequences[entry].late_task for entry in step.late}:
            assert task is not None
            task.add_done_callback(self._wake)

    def _wake(self, _: Future[Any]) -> None:
        """Called from any thread."""
        self._commands.put(messages.Wake())

    def _delays_others(self, groups: Collection[Group]) -> bool:
        return len(self.groups) > len(groups) or not self._commands.empty() or self._idle_timeout() == 0

    def _read_oldest(self) -> None:
        step, pending = self._in_flight.popleft()
        result, now = pending(), time.monotonic()
        gaps: defaultdict[float, int] = defaultdict(int)
        self._timings.append(
            StepTiming(now - self._oldest_since, len(step.sequences), len(step.plan.admissions), step.has_prompts, gaps)
        )
        if not (step.has_prompts or step.plan.adapter_loads or step.late):
            self._unobserved.append((step.plan, now - self._oldest_since))
        self._oldest_since = now
        for group in self.scheduler.complete(step, result):
            if group.first_token_time is None:
                group.first_token_time = now
            else:
                gaps[now - group.last_token_time] += 1
            group.last_token_time = now
            if group.request.streaming or group.finished:
                self._report(group, now)

    def _drain(self) -> None:
        while self._in_flight:
            self._read_oldest()

    def _accept(self, request: EngineRequest) -> None:
        reads_text = request.stops.strings or (request.stops.words and request.stops.markup)
        stop_checker = StopChecker(request, self._services.stop_matcher(request) if reads_text else None)
        if request.thought_limit:
            stop_checker.budget = ThinkingBudget(request.thought_limit, self._services.thought_watcher(request))
        group = self.groups[request.id] = (BeamGroup if request.beams else SampleGroup)(request, stop_checker)
        if request.deadline is not None:
            if len(self._deadlines) > 2 * len(self.groups):
                self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self.groups)
            heapq.heappush(self._deadlines, (request.deadline, request.id))
        grammar = group.sequences[0].stop_checker.grammar = self._services.grammar(request) if request.grammar else None
        if request.grammar and grammar is None:
            self._close(group, Ending("timeout"))
        else:
            self._queues.add(group)

    def _expire(self) -> None:
        now = time.monotonic()
        while self._deadlines and self._deadlines[0][0] <= now:
            if group := self.groups.get(heapq.heappop(self._deadlines)[1]):
                self._close(group, Ending("timeout"))

    def _idle_timeout(self) -> float | None:
        """How long an idle engine may sleep."""
        return min(max(0.0, self._deadlines[0][0] - time.monotonic()), 3600) if self._deadlines else None

    def _close(self, group: Group, ending: Ending) -> None:
        group.close(ending, self._queues)
        self._report(group, time.monotonic())

    def _report(self, group: Group, now: float) -> None:
        if update := make_update(group, now):
            self._updates.append(update)
        if group.finished:
            id = group.request.id
            del self.groups[id]
            self._paused.discard(id)
