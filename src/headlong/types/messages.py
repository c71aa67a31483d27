"""What crosses between the interface and the engine loop, whether that runs in a thread or a process."""

from typing import TypeAlias

from msgspec import Struct

from headlong.types.outputs import FinishReason, RequestMetrics, Stats
from headlong.types.steps import Limits, Sampling, Token


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What the engine settled on at start-up."""

    device: str  # "cpu" or "cuda"
    hardware: str  # such as "NVIDIA H100 80GB HBM3"
    weights_dtype: str
    cache_dtype: str
    vocab_size: int
    limits: Limits


class Job(Struct, frozen=True, kw_only=True):
    """A request that has been checked and tokenized, with every default filled in."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    eos_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    priority: float = 0.5
    streaming: bool = False
    arrival_time: float = 0.0


class Submit(Struct, frozen=True, tag=True):
    jobs: list[Job]


class Cancel(Struct, frozen=True, tag=True):
    id: int


class Shutdown(Struct, frozen=True, tag=True):
    pass


Command: TypeAlias = Submit | Cancel | Shutdown


class Update(Struct, frozen=True, kw_only=True):
    """A job's news. Exactly one update of each job, its last, has a finish reason."""

    id: int
    tokens: list[Token]
    metrics: RequestMetrics
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: str | None = None


class Report(Struct, frozen=True, tag=True):
    updates: list[Update]
    stats: Stats


class Started(Struct, frozen=True, tag=True):
    info: EngineInfo


class Stopped(Struct, frozen=True, tag=True):
    """The engine's last word, also when it never started."""

    reason: str
    error_type: str = "EngineError"  # a class in types/errors.py


Event: TypeAlias = Started | Report | Stopped
