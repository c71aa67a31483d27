"""A measurement's figures, for programs and for people."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct

from headlong.bench.driver import Measurement
from headlong.bench.workload import Workload
from headlong.types.messages import EngineInfo
from headlong.types.steps import Limits


class Latency(Struct, frozen=True):
    """Milliseconds, over all requests."""

    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        milliseconds = [1000 * value for value in seconds]
        return cls(statistics.fmean(milliseconds), *np.percentile(milliseconds, [50, 90, 99]).tolist())


class Report(Struct, frozen=True, kw_only=True):
    """The JSON report, key for key. The decoding figures are None when no request has a second token."""

    version: int = 1
    model: str
    hardware: str
    device: str
    weights_dtype: str
    cache_dtype: str
    options: dict[str, Any]
    limits: Limits
    workload: Workload

    prefill_tokens_per_s: float
    decode_tokens_per_s: float | None
    output_tokens_per_s: float
    requests_per_s: float
    duration_s: float
    time_to_first_token_ms: Latency
    time_per_output_token_ms: Latency | None
    request_latency_ms: Latency
    preemptions: int
    prefix_hit_tokens: int
    draft_tokens: int
    accepted_tokens: int
    tokens_per_step: float | None  # that a request gains in a step after its first; 1 without drafts


def make_report(
    model: str, options: Mapping[str, Any], info: EngineInfo, workload: Workload, measurement: Measurement
) -> Report:
    timings, before, after = measurement.timings, measurement.stats_before, measurement.stats_after
    first_token = Latency.of([timing.first_token for timing in timings])
    accepted = after.accepted_tokens - before.accepted_tokens
    per_token = tokens_per_step = None
    if gaps := workload.output_len - 1:
        per_token = Latency.of([(timing.last_token - timing.first_token) / gaps for timing in timings])
        decoded = gaps * len(timings)
        tokens_per_step = decoded / (decoded - accepted)  # a step gives one token besides those that it accepts
    return Report(
        model=model,
        hardware=info.hardware,
        device=info.device,
        weights_dtype=info.weights_dtype,
        cache_dtype=info.cache_dtype,
        options=dict(options),
        limits=info.limits,
        workload=workload,
        prefill_tokens_per_s=1000 * workload.input_len / first_token.mean,
        decode_tokens_per_s=1000 / per_token.mean if per_token else None,
        output_tokens_per_s=len(timings) * workload.output_len / measurement.seconds,
        requests_per_s=len(timings) / measurement.seconds,
        duration_s=measurement.seconds,
        time_to_first_token_ms=first_token,
        time_per_output_token_ms=per_token,
        request_latency_ms=Latency.of([timing.last_token for timing in timings]),
        preemptions=after.preemptions - before.preemptions,
        prefix_hit_tokens=after.prefix_hit_tokens - before.prefix_hit_tokens,
        draft_tokens=after.draft_tokens - before.draft_tokens,
        accepted_tokens=accepted,
        tokens_per_step=tokens_per_step,
    )


def format_report(report: Report) -> str:
    workload = report.workload
    rates = {
        "prefill, per request": report.prefill_tokens_per_s,
        "decode, per request": report.decode_tokens_per_s,
        "output, all requests": report.output_tokens_per_s,
    }
    latencies = {
        "to the first token": report.time_to_first_token_ms,
        "each later token": report.time_per_output_token_ms,
        "whole request": report.request_latency_ms,
    }
    lines = [
        f"{report.model} ({report.weights_dtype}) on {report.hardware}",
        f"{workload.num_prompts:,} x ({workload.input_len:,} tokens in, {workload.output_len:,} out), "
        f"{workload.concurrency:,} at a time, in {report.duration_s:.2f} s",
        "",
        _heading("Throughput", "tokens/s"),
        *(_row(name, rate) for name, rate in rates.items() if rate),
        "",
        _heading("Latency, ms", "mean", "p50", "p90", "p99"),
        *(_row(name, ms.mean, ms.p50, ms.p90, ms.p99) for name, ms in latencies.items() if ms),
    ]
    if report.tokens_per_step:
        counts = f"{report.draft_tokens:,}", f"{report.accepted_tokens:,}", f"{report.tokens_per_step:.2f}"
        lines += ["", _heading("Speculation", "drafted", "accepted", "tokens/step"), _heading("  decode", *counts)]
    return "\n".join(lines)


def _heading(title: str, *columns: str) -> str:
    return f"{title:24}" + "".join(f"{column:>12}" for column in columns)


def _row(name: str, *values: float) -> str:
    return _heading(f"  {name}", *(f"{value:,.1f}" for value in values))
