"""The engine loop: take commands, launch a step, read an earlier one, report."""

import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from headlong.engine.scheduler import Scheduler, Step
from headlong.engine.sequence import Sequence, StopMatcher
from headlong.types.messages import Cancel, Command, Job, Report, Shutdown, Submit, Update
from headlong.types.outputs import RequestMetrics
from headlong.types.steps import PendingStep, StepRunner


class Engine:
    def __init__(
        self, scheduler: Scheduler, runner: StepRunner, make_stop_matcher: Callable[[Job], StopMatcher]
    ) -> None:
        self.scheduler = scheduler
        self.sequences: dict[int, Sequence] = {}  # the unfinished ones, by job id
        self._runner = runner
        self._make_stop_matcher = make_stop_matcher
        self._in_flight: deque[tuple[Step, PendingStep]] = deque()
        self._updates: list[Update] = []

    @property
    def idle(self) -> bool:
        return not (self.sequences or self._in_flight or self._updates)

    def run(self, commands: SimpleQueue[Command], report: Callable[[Report], None]) -> None:
        """Serves until told to shut down. An idle engine sleeps on the queue."""
        while True:
            while self.idle or not commands.empty():
                command = commands.get()
                if isinstance(command, Shutdown):
                    return
                self.handle(command)
            report(self.step())

    def handle(self, command: Submit | Cancel) -> None:
        if isinstance(command, Submit):
            for job in command.jobs:
                self.sequences[job.id] = Sequence(job, self._make_stop_matcher(job) if job.stop else None)
                self.scheduler.add(self.sequences[job.id])
        elif sequence := self.sequences.get(command.id):
            self.scheduler.abort(sequence, "cancelled")
            self._update(sequence, time.monotonic())

    def step(self) -> Report:
        """Launches a step if it can, and reads the oldest once no further one may or can be launched."""
        if step := self.scheduler.schedule():
            self._in_flight.append((step, self._runner.launch(step.plan)))
        if self._in_flight and (not step or len(self._in_flight) == self._runner.limits.max_steps_in_flight):
            step, pending = self._in_flight.popleft()
            advanced = self.scheduler.complete(step, pending())
            now = time.monotonic()
            for sequence in advanced:
                if sequence.first_token_time is None:
                    sequence.first_token_time = now
                if sequence.job.streaming or sequence.finish_reason:
                    self._update(sequence, now)
        updates, self._updates = self._updates, []
        return Report(updates, self.scheduler.stats())

    def _update(self, sequence: Sequence, now: float) -> None:
        job, finished = sequence.job, sequence.finish_reason is not None
        if finished:
            del self.sequences[job.id]
        metrics = RequestMetrics(
            job.arrival_time, sequence.first_scheduled_time, sequence.first_token_time, now if finished else None
        )
        self._updates.append(
            Update(
                id=job.id,
                tokens=sequence.unsent,
                metrics=metrics,
                num_cached_tokens=sequence.num_cached_tokens,
                finish_reason=sequence.finish_reason,
                stop_reason=sequence.stop_reason,
                error=sequence.error,
            )
        )
        sequence.unsent = []
