"""Submit requests and pull their outputs, while the loop runs in the background."""

import math
import numbers
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from headlong.api import checks
from headlong.api.client import Client, ModelName
from headlong.api.frontend import Frontend
from headlong.api.outputs import OutputBuilder, make_state
from headlong.api.requests import Prepared
from headlong.types.errors import RequestError
from headlong.types.messages import Pause, Resume, SetPriority, Update
from headlong.types.outputs import RequestOutput, RequestState, Tensor
from headlong.types.requests import Request


class OutputCollector:
    """Holds updates until a thread pulls them."""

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


class ThreadedEngine(Frontend):
    """An engine in a background thread, whose updates wait in an `OutputCollector`."""

    def __init__(self, model: ModelName, **options: Any) -> None:
        """`model` is a Hugging Face id, a folder or a GGUF file. The keywords are the engine options."""
        self._collector = OutputCollector()
        self._client = Client(model, options, self._collector.deliver, own_process=False)
        weakref.finalize(self, self._client.close)

    def reset_prefix_cache(self) -> bool:
        """No later request reuses what an earlier one has cached. This always succeeds."""
        self._client.inputs.reset_prefix_cache()
        return True

    def _submit(self, prepared: Sequence[Prepared]) -> None:
        for each in prepared:
            self._collector.open(each.builder)
        try:
            self._client.submit(prepared)
        except BaseException:
            for each in prepared:
                self._collector.discard(each.engine_request.id)
            raise


class Executor(ThreadedEngine):
    """Every method may be called from any thread."""

    def submit(self, request: Request) -> int:
        """Queues a request and returns its id. Raises ValueError for a bad one, and QueueFullError."""
        prepared = self._client.accept(request, self._client.check(request))
        self._submit([prepared])
        return prepared.engine_request.id

    def pull(self, request_id: int | Iterable[int] | None = None, timeout: float | None = None) -> list[RequestOutput]:
        """Waits until an output is ready, and returns all that are: of one request, of several, or of any.

        The list is empty after `timeout` seconds or, with no timeout, as soon as there is nothing to wait for.
        """
        self._client.check_process()
        if timeout is not None:
            if not isinstance(timeout, numbers.Real) or math.isnan(timeout):
                raise RequestError("timeout", "must be a number of seconds, or None")
            timeout = min(float(timeout), threading.TIMEOUT_MAX)
        if request_id is None:
            return self._collector.take(None, timeout)
        self._collector.require(ids := set(request_id) if isinstance(request_id, Iterable) else {request_id})
        return self._collector.take(ids, timeout)

    def num_ready(self, request_id: int | None = None) -> int:
        """How many outputs `pull` would return now."""
        self._client.check_process()
        return self._collector.count(request_id)

    def cancel(self, request_id: int) -> None:
        """Ends a request before the next step; its last output says `cancelled`. Does nothing if it has ended."""
        self._client.cancel(request_id)

    def inspect(self, request_id: int) -> RequestState:
        """Where a request stands once the step in progress is done."""
        return make_state(self._client.inspect(self._known(request_id)))

    def pause(self, request_id: int) -> None:
        """Sets a request aside before the next step. It gives up its slot and pages, and keeps its output."""
        self._client.send_if_open(Pause(self._known(request_id)))

    def resume(self, request_id: int) -> None:
        self._client.send_if_open(Resume(self._known(request_id)))

    def set_priority(self, request_id: int, priority: float) -> None:
        self._client.send_if_open(SetPriority(self._known(request_id), checks.number("priority", priority, 0, 1)))

    def set_draft(self, request_id: int, tokens: Sequence[int], logits: Tensor | None = None) -> None:
        """Offers a guess at the tokens that come next. To know where that is, `pause` and `inspect` first."""
        self._client.set_draft(self._known(request_id), tokens, logits)

    def _known(self, request_id: int) -> int:
        """Checks that the id was issued. A finished request is no error, since it may finish at any moment."""
        if checks.integer("request_id", request_id, 0) > self._client.last_id:
            raise RequestError("request_id", f"{checks.brief(request_id)} is unknown")
        return int(request_id)
