"""What a server has once, however many models it serves."""

from prometheus_client import CollectorRegistry

from headlong.server.logs import log_request
from headlong.server.metrics import HttpMetrics
from headlong.server.openai_responses.store import ResponseStore
from headlong.server.options import ServerOptions
from headlong.server.tracing import Observer, Trace, current_trace
from headlong.types.errors import QueueFullError


class ServerState:
    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.registry = CollectorRegistry()
        self.observers: list[Observer] = [log_request, HttpMetrics(self.registry).observe, self._release]
        self.responses = ResponseStore(options.max_stored_bytes)
        self._open: dict[int, Trace] = {}  # requests that generate, by identity: callers choose their ids

    def admit(self) -> None:
        """Counts the current request against `max_concurrent_requests` until it is over."""
        trace, limit = current_trace(), self.options.max_concurrent_requests
        trace.generates = True
        if id(trace) in self._open:
            return
        # A client that has its whole reply may be back before that request has been released.
        if len(self._open) >= limit and sum(not each.delivered for each in self._open.values()) >= limit:
            raise QueueFullError(f"{limit} requests are open (max_concurrent_requests)")
        self._open[id(trace)] = trace

    def _release(self, trace: Trace) -> None:
        self._open.pop(id(trace), None)
