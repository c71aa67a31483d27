"""Updates waiting for the threads that will pull them."""

import threading
from collections.abc import Callable

from headlong.api.outputs import OutputBuilder
from headlong.types.errors import RequestError
from headlong.types.messages import Update
from headlong.types.outputs import RequestOutput


class Mailbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()  # guards both dicts; the engine takes it, so it is held only briefly
        self._builders: dict[int, OutputBuilder] = {}  # requests whose last output has not been pulled
        self._ready: dict[int, list[Update]] = {}
        self._building = threading.Lock()  # keeps a request's text in order between pulling threads

    def open(self, builder: OutputBuilder) -> None:
        with self._changed:
            self._builders[builder.engine_request.id] = builder

    def discard(self, request_id: int) -> None:
        """Forgets a request, and drops whatever still arrives for it."""
        with self._changed:
            self._builders.pop(request_id, None)
            self._ready.pop(request_id, None)
            self._changed.notify_all()

    def deliver(self, updates: list[Update]) -> None:
        with self._changed:
            for update in updates:
                if update.id in self._builders:
                    self._ready.setdefault(update.id, []).append(update)
            self._changed.notify_all()

    def count(self, request_id: int | None) -> int:
        with self._changed:
            return sum(map(len, self._ready.values())) if request_id is None else len(self._ready.get(request_id, ()))

    def require(self, request_ids: set[int]) -> None:
        with self._changed:
            for id in request_ids:
                if id not in self._builders:
                    raise RequestError("request_id", f"{id!r} is unknown, or its last output was already pulled")

    def take(self, request_ids: set[int] | None, timeout: float | None) -> list[RequestOutput]:
        """Waits for an update to one of these requests (None: any), and drains all of theirs.

        Its cost does not grow with the number of ids.
        """
        with self._changed:
            self._changed.wait_for(self._wait_is_over(request_ids, timeout), timeout)
        with self._building:
            with self._changed:
                ids = [id for id in self._ready if request_ids is None or id in request_ids]
                taken = [(self._builders[id], self._ready.pop(id)) for id in ids]
                for builder, updates in taken:
                    if updates[-1].finished:
                        del self._builders[builder.engine_request.id]
                self._changed.notify_all()
            return [builder.build(update) for builder, updates in taken for update in updates]

    def _wait_is_over(self, request_ids: set[int] | None, timeout: float | None) -> Callable[[], bool]:
        if request_ids is not None:
            ready, open = self._ready.keys(), self._builders.keys()
            return lambda: not ready.isdisjoint(request_ids) or open.isdisjoint(request_ids)
        # With a timeout, a consumer may wait for another thread's submit. Without one, that could hang for ever.
        return lambda: bool(self._ready) or (timeout is None and not self._builders)
