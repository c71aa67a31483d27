"""The engine's `Stats` under vLLM's names, for `get_metrics` and for the server's /metrics."""

import dataclasses
from dataclasses import dataclass, field

from headlong.types.outputs import Stats

_NAMES = {
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
    "preemptions": "num_preemptions",
    "prompt_tokens": "prompt_tokens",
    "generated_tokens": "generation_tokens",
    "prefix_hit_tokens": "prefix_cache_hits",
    "drafts": "spec_decode_num_drafts",
    "draft_tokens": "spec_decode_num_draft_tokens",
    "accepted_tokens": "spec_decode_num_accepted_tokens",
}


@dataclass(kw_only=True)
class Metric:
    name: str
    help: str = field(repr=False)
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class Counter(Metric):
    value: int


@dataclass(kw_only=True)
class Gauge(Metric):
    value: float


@dataclass(kw_only=True)
class Vector(Metric):
    values: list[int]


@dataclass(kw_only=True)
class Histogram(Metric):
    """Only the server keeps histograms. Programs import this to tell the kinds apart."""

    count: int
    sum: float
    buckets: dict[str, int]


def list_metrics(stats: Stats, max_depth: int) -> list[Counter | Gauge | Vector]:
    metrics = [
        (Counter if each.metadata["kind"] == "counter" else Gauge)(
            name=f"vllm:{_NAMES[each.name]}", help=each.metadata["help"], value=getattr(stats, each.name)
        )
        for each in dataclasses.fields(stats)
        if each.name in _NAMES
    ]
    usage = stats.used_pages / max(stats.total_pages, 1)
    return [
        *metrics,
        Counter(name="vllm:prefix_cache_queries", help="Prompt tokens that were looked up.", value=stats.prompt_tokens),
        Gauge(name="vllm:kv_cache_usage_perc", help="The share of the KV cache that is held, up to 1.", value=usage),
        Vector(
            name="vllm:spec_decode_num_accepted_tokens_per_pos",
            help="Draft tokens that were right, by their position in the draft.",
            values=list(stats.accepted_by_depth) + [0] * (max_depth - len(stats.accepted_by_depth)),
        ),
    ]
