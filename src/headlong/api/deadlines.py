"""Client-side request timeouts: the fallback for an engine that hangs and so cannot enforce them."""

import heapq
import threading
import time
from collections.abc import Callable, Container

_LEAST_GRACE = 1.0  # seconds


class Deadlines:
    """Expires requests a few steps late, so that a live engine can end them first, with their partial output."""

    def __init__(self, open_ids: Container[int], expire: Callable[[int], None]) -> None:
        """`expire` is called from a background thread, also for requests that have ended."""
        self._open_ids = open_ids
        self._expire = expire
        self._changed = threading.Condition()  # guards the rest
        self._heap: list[tuple[float, int]] = []
        self._most_entries = 0  # the heap size above which finished requests are dropped from it
        self._longest_step = 0.0  # a decaying maximum, in seconds
        self._is_watched = False

    def add(self, deadline: float, request_id: int) -> None:
        with self._changed:
            if len(self._heap) > self._most_entries:
                self._heap = sorted(entry for entry in self._heap if entry[1] in self._open_ids)
                self._most_entries = 2 * len(self._heap)
            heapq.heappush(self._heap, (deadline, request_id))
            self._changed.notify()
            if not self._is_watched:
                self._is_watched = True
                threading.Thread(target=self._watch, name="headlong-deadlines", daemon=True).start()

    def observe_step(self, seconds: float) -> None:
        self._longest_step = max(seconds, 0.999 * self._longest_step)

    def clear(self) -> None:
        with self._changed:
            self._heap.clear()
            self._changed.notify()

    def _watch(self) -> None:
        while (request_id := self._next_overdue()) is not None:
            self._expire(request_id)

    def _next_overdue(self) -> int | None:
        with self._changed:
            while self._heap:
                left = self._heap[0][0] + max(_LEAST_GRACE, 3 * self._longest_step) - time.monotonic()
                if left <= 0:
                    return heapq.heappop(self._heap)[1]
                self._changed.wait(min(left, 3600))
            self._is_watched = False
            return None
