"""The metrics that vLLM's dashboards and Kubernetes inference gateways read, with its names and labels."""

import bisect
import itertools
import time
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from headlong.api.metrics import Gauge, Vector
from headlong.server.service import Service
from headlong.server.tracing import Outcome, Trace
from headlong.types.messages import StepTiming

# A dashboard can sum the histograms of several servers only if their bounds agree, so these are vLLM's.
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)


class _Histogram:
    """Unlike the library's, it takes many equal values at once. One thread observes, and any may collect."""

    def __init__(self, name: str, help: str, bounds: Sequence[float]) -> None:
        self._name, self._help, self._bounds = f"vllm:{name}", help, bounds
        self._counts, self._sum = [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def collect(self, labels: dict[str, str]) -> Metric:
        family = HistogramMetricFamily(self._name, self._help, labels=list(labels))
        bounds = map(floatToGoString, (*self._bounds, float("inf")))
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        family.add_metric(list(labels.values()), buckets, self._sum)
        return family


class VllmMetrics(Collector):
    def __init__(self, service: Service) -> None:
        self._llm, self._labels = service.llm, {"model_name": service.model_name, "engine": "0"}
        self._finished = dict.fromkeys(("stop", "length", "abort"), 0)
        self._histograms: list[_Histogram] = []

        def histogram(name: str, help: str, bounds: Sequence[float] = _REQUEST) -> _Histogram:
            self._histograms.append(made := _Histogram(name, help, bounds))
            return made

        context = service.llm.info.limits.max_model_len
        tokens = [size for power in range(10) for lead in (1, 2, 5) if (size := lead * 10**power) <= context]
        self._prompt = histogram("request_prompt_tokens", "Tokens in a prompt.", tokens)
        self._output = histogram("request_generation_tokens", "Tokens in an output.", tokens)
        self._longest = histogram("request_max_num_generation_tokens", "Tokens in a request's longest output.", tokens)
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN)
        self._gaps = histogram(
            "inter_token_latency_seconds", "Between two steps that give a request tokens.", _PER_TOKEN
        )
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "A request's mean time a token.", _PER_TOKEN
        )
        self._latency = histogram("e2e_request_latency_seconds", "From a request's arrival to its last token.")
        self._queue = histogram("request_queue_time_seconds", "From its arrival to its first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From then to its first token.")
        self._decode = histogram("request_decode_time_seconds", "From then to its last token.")
        self._inference = histogram("request_inference_time_seconds", "Those two together.")
        service.registry.register(self)

    def observe(self, trace: Trace) -> None:
        for outcome in trace.outcomes:
            self._prompt.observe(outcome.prompt_tokens)
            self._longest.observe(longest := max((length for length, _ in outcome.endings), default=0))
            for length, reason in outcome.endings:
                self._output.observe(length)
                self._finished[reason if reason in self._finished else "abort"] += 1
            self._observe_times(outcome, longest)

    def observe_step(self, step: StepTiming) -> None:
        for seconds, count in step.token_gaps.items():
            self._gaps.observe(seconds, count)

    def collect(self) -> Iterator[Metric]:
        names, values = list(self._labels), list(self._labels.values())
        for metric in self._llm.get_metrics():
            kind = GaugeMetricFamily if isinstance(metric, Gauge) else CounterMetricFamily
            if isinstance(metric, Vector):
                family = kind(metric.name, metric.help, labels=[*names, "position"])
                for position, count in enumerate(metric.values):
                    family.add_metric([*values, str(position)], count)
            else:
                (family := kind(metric.name, metric.help, labels=names)).add_metric(values, metric.value)
            yield family
        finished = CounterMetricFamily(
            "vllm:request_success", "Outputs that ended.", labels=[*names, "finished_reason"]
        )
        for reason, count in self._finished.items():
            finished.add_metric([*values, reason], count)
        yield finished
        yield from (histogram.collect(self._labels) for histogram in self._histograms)
        limits, in_use = self._llm.info.limits, self._llm.list_loras(in_use=True)
        sizes = {"block_size": limits.page_size, "num_gpu_blocks": limits.cache_tokens // limits.page_size}
        yield self._info("cache_config_info", "The KV cache's pages.", 1, **sizes)
        if self._llm.list_loras():
            yield self._info(
                "lora_requests_info",
                "The adapters of open requests. Its value is the time.",
                time.time(),
                max_lora=limits.max_loras,
                running_lora_adapters=",".join(in_use[: limits.max_loras]),
                waiting_lora_adapters=",".join(in_use[limits.max_loras :]),
            )

    def _observe_times(self, outcome: Outcome, longest: int) -> None:
        times = outcome.metrics
        started, first, last = times.first_scheduled_time, times.first_token_time, times.finished_time
        if started is None or first is None or last is None:
            return
        self._queue.observe(started - times.arrival_time)
        self._first_token.observe(first - times.arrival_time)
        self._latency.observe(last - times.arrival_time)
        self._prefill.observe(first - started)
        self._decode.observe(last - first)
        self._inference.observe(last - started)
        if longest > 1:
            self._per_token.observe((last - first) / (longest - 1))

    def _info(self, name: str, help: str, value: float, **facts: object) -> Metric:
        labels = self._labels | {label: str(fact) for label, fact in facts.items()}
        (family := GaugeMetricFamily(f"vllm:{name}", help, labels=list(labels))).add_metric(
            list(labels.values()), value
        )
        return family
