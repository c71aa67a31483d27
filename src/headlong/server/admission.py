"""The limit on open requests, over all of the routes that generate."""

from headlong.server.tracing import Trace, current_trace
from headlong.types.errors import QueueFullError


class ConcurrencyLimit:
    """An `Observer`, which is how it learns that a request is over."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: dict[int, Trace] = {}  # by identity: callers choose their requests' ids

    def admit(self) -> None:
        trace = current_trace()
        trace.generates = True
        # A client that has its whole reply may be back before that request has been observed.
        if len(self._open) >= self._limit and sum(not each.delivered for each in self._open.values()) >= self._limit:
            raise QueueFullError(f"{self._limit} requests are open (max_concurrent_requests)")
        self._open[id(trace)] = trace

    def observe(self, trace: Trace) -> None:
        self._open.pop(id(trace), None)
