"""Where a request's time went, in the stages that TGI's headers and metrics name."""

from typing import NamedTuple, Self

from headlong.server.tracing import Outcome, Trace


class Timings(NamedTuple):
    """In seconds."""

    total: float
    validation: float
    queue: float
    inference: float
    per_token: float

    @classmethod
    def of(cls, trace: Trace, outcome: Outcome) -> Self:
        times = outcome.metrics
        finished = times.finished_time or times.arrival_time
        started = times.first_scheduled_time or finished
        queued = min(trace.queued or started, started)  # the engine may have begun before the server noted it
        inference, length = finished - started, outcome.generated_tokens / outcome.num_outputs
        return cls(finished - trace.began, queued - trace.began, started - queued, inference, inference / (length or 1))
