"""What a driver observes, of an engine or of a server."""

from collections import Counter
from dataclasses import dataclass, field

from headlong.types.outputs import Stats


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Of a request that succeeded, in seconds."""

    arrival: float  # on the `time.monotonic()` clock; at a request rate, the planned one
    first_token: float  # from its arrival
    last_token: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None  # None if a server does not say
    gaps: list[float] | None = None  # between its chunks, if it was streamed

    @property
    def per_token(self) -> float | None:
        """None unless a token came later than the first."""
        if self.output_tokens < 2 or self.gaps == [] or self.last_token == self.first_token:
            return None
        return (self.last_token - self.first_token) / (self.output_tokens - 1)


@dataclass(frozen=True)
class Measurement:
    seconds: float
    timings: list[Timing]
    stats_before: Stats | None = None  # None for a server
    stats_after: Stats | None = None
    failures: Counter[str] = field(default_factory=Counter)  # requests, by cause
    notes: list[str] = field(default_factory=list)
