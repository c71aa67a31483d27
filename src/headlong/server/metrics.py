"""Prometheus metrics: the engine's `stats()`, and the timings of requests and steps."""

import dataclasses
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headlong.server.tracing import Trace
from headlong.types.messages import StepTiming
from headlong.types.outputs import Stats

_SECONDS = [round(0.001 * 2 ** (power / 2), 4) for power in range(39)]  # from 1 ms to 9 minutes
_TOKENS = [2**power for power in range(19)]
_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}


class HttpMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._requests = Counter("headlong_http_requests", "HTTP requests.", ["route", "status"], registry=registry)
        self._abandoned = Counter("headlong_abandoned_requests", "Requests whose client left.", registry=registry)

    def observe(self, trace: Trace) -> None:
        self._requests.labels(trace.route or "other", trace.status or 499).inc()
        if trace.generates and not trace.delivered:
            self._abandoned.inc()


class Metrics(Collector):
    """Those of one model."""

    def __init__(self, registry: CollectorRegistry, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        registry.register(self)

        def histogram(name: str, help: str, buckets: list[float] | list[int] = _SECONDS) -> Histogram:
            return Histogram(f"headlong_{name}", help, buckets=buckets, registry=registry)

        self._queue = histogram("queue_seconds", "From a request's arrival to its first step.")
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self._per_token = histogram("time_per_output_token_seconds", "A request's mean time between tokens.")
        self._latency = histogram("request_seconds", "From a request's arrival to its last token.")
        self._prompt = histogram("request_prompt_tokens", "Tokens in a request's prompt.", _TOKENS)
        self._output = histogram("request_output_tokens", "Tokens returned for a request.", _TOKENS)
        self._step = histogram("step_seconds", "Time for one step of the engine.")

    def observe(self, trace: Trace) -> None:
        for outcome in trace.outcomes:
            times = outcome.metrics
            self._prompt.observe(outcome.prompt_tokens)
            self._output.observe(outcome.generated_tokens)
            if times.first_scheduled_time is None or times.first_token_time is None or times.finished_time is None:
                continue
            self._queue.observe(times.first_scheduled_time - times.arrival_time)
            self._first_token.observe(times.first_token_time - times.arrival_time)
            self._latency.observe(times.finished_time - times.arrival_time)
            if (gaps := outcome.generated_tokens / outcome.num_outputs - 1) > 0:
                self._per_token.observe((times.finished_time - times.first_token_time) / gaps)

    def observe_step(self, step: StepTiming) -> None:
        self._step.observe(step.seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for field in dataclasses.fields(stats):
            if family := _FAMILIES.get(field.metadata["kind"]):
                yield family(f"headlong_{field.name}", field.metadata["help"], value=getattr(stats, field.name))
