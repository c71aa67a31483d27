"""A report, for people."""

from collections.abc import Iterator

from headlong.bench.floors import Ceilings
from headlong.bench.report import BenchReport

_RATES = {
    "prefill_tokens_per_s": "prefill, per request",
    "decode_tokens_per_s": "decode, per request",
    "output_tokens_per_s": "output, all requests",
}
_LATENCIES = {
    "time_to_first_token_ms": "to the first token",
    "time_per_output_token_ms": "each later token",
    "time_between_chunks_ms": "between chunks",
    "request_latency_ms": "whole request",
}
_MOST_CAUSES = 5


def format_report(report: BenchReport) -> str:
    sections = _title, _throughput, _latency, _speculation, _failures, _notes
    return "\n\n".join(filter(None, ("\n".join(section(report)) for section in sections)))


def _title(report: BenchReport) -> Iterator[str]:
    workload, pace = report.workload, []
    if workload.request_rate:
        pace.append(f"{workload.request_rate:g} a second")
    if not pace or workload.concurrency < workload.num_prompts:
        pace.append(f"{workload.concurrency:,} at a time")
    if report.url:
        yield f"{report.model} at {report.url}, with seed {workload.seed}"
    else:
        yield f"{report.model} ({report.weights_dtype}) on {report.hardware}"
    yield (
        f"{workload.num_prompts:,} x ({workload.input_len:,} tokens in, {workload.output_len:,} out), "
        f"{', '.join(pace)}, in {report.duration_s:.2f} s"
    )


def _throughput(report: BenchReport) -> Iterator[str]:
    yield _row("Throughput", "tokens/s", *(("floor", "reached") if report.floors else ()))
    for key, name in _RATES.items():
        if rate := getattr(report, key):
            floor = getattr(report.floors, key, None)
            yield _row(f"  {name}", rate, *((floor, f"{rate / floor:.0%}") if floor else ()))


def _latency(report: BenchReport) -> Iterator[str]:
    yield _row("Latency, ms", "mean", "p50", "p90", "p99", *(("floor",) if report.floors else ()))
    for key, name in _LATENCIES.items():
        if ms := getattr(report, key):
            floor = getattr(report.floors, key, None)
            yield _row(f"  {name}", ms.mean, ms.p50, ms.p90, ms.p99, *((floor,) if floor else ()))


def _speculation(report: BenchReport) -> Iterator[str]:
    if report.tokens_per_step:
        counts = f"{report.draft_tokens:,}", f"{report.accepted_tokens:,}", f"{report.tokens_per_step:.2f}"
        yield _row("Speculation", "drafted", "accepted", "tokens/step")
        yield _row("  decode", *counts)


def _failures(report: BenchReport) -> Iterator[str]:
    if report.failed:
        yield f"{report.failed:,} of {report.workload.num_prompts:,} requests failed, and are not in the figures"
        causes = list(report.failures.items())
        yield from (f"  {count:,} x {cause}" for cause, count in causes[:_MOST_CAUSES])
        if others := sum(count for _, count in causes[_MOST_CAUSES:]):
            yield f"  {others:,} x other causes, which --json lists"


def _notes(report: BenchReport) -> Iterator[str]:
    if report.floors:
        yield _ceilings(report.floors.ceilings)
    yield from report.notes


def _ceilings(ceilings: Ceilings) -> str:
    rates = ", ".join(f"{rate / 1e9:,.0f} G/s in {format}" for format, rate in ceilings.multiplications_per_s.items())
    return f"The hardware reads {ceilings.read_bytes_per_s / 1e9:,.1f} GB/s, and multiplies {rates}."


def _row(title: str, *cells: str | float) -> str:
    return f"{title:24}" + "".join(f"{cell:>12}" if isinstance(cell, str) else f"{cell:12,.1f}" for cell in cells)
