"""Submit requests and pull their outputs, while the loop runs in the background."""

import math
import numbers
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from headlong.api import checks
from headlong.api.client import Client, Model
from headlong.api.mailbox import Mailbox
from headlong.api.outputs import make_state
from headlong.api.owner import ClientOwner
from headlong.api.requests import Prepared
from headlong.types.errors import RequestError
from headlong.types.messages import Pause, Resume, SetPriority
from headlong.types.outputs import RequestOutput, RequestState, Tensor
from headlong.types.requests import Request


class ThreadedEngine(ClientOwner):
    """An engine in a background thread, whose updates collect in a mailbox."""

    def __init__(self, model: Model, **options: Any) -> None:
        """`model` is a Hugging Face id, a folder or a GGUF file. The keywords are the engine options."""
        self._mailbox = Mailbox()
        self._client = Client(model, options, self._mailbox.deliver, own_process=False)
        weakref.finalize(self, self._client.close)

    def _submit(self, prepared: Sequence[Prepared]) -> None:
        for each in prepared:
            self._mailbox.open(each.builder)
        try:
            self._client.submit(prepared)
        except BaseException:
            for each in prepared:
                self._mailbox.discard(each.engine_request.id)
            raise


class Executor(ThreadedEngine):
    """Every method may be called from any thread."""

    def submit(self, request: Request) -> int:
        """Queues a request and returns its id. Raises ValueError for a bad one, and QueueFullError."""
        prepared = self._client.prepare(request)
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
            return self._mailbox.take(None, timeout)
        self._mailbox.require(ids := set(request_id) if isinstance(request_id, Iterable) else {request_id})
        return self._mailbox.take(ids, timeout)

    def num_ready(self, request_id: int | None = None) -> int:
        """How many outputs `pull` would return now."""
        self._client.check_process()
        return self._mailbox.count(request_id)

    def cancel(self, request_id: int) -> None:
        """Ends a request before the next step; its last output says `cancelled`. Does nothing if it has ended."""
        self._client.cancel(request_id)

    def inspect(self, request_id: int) -> RequestState:
        """Where a request stands once the step in progress is done."""
        return make_state(self._client.inspect(self._known(request_id)))

    def pause(self, request_id: int) -> None:
        """Sets a request aside before the next step. It gives up its slot and pages, and keeps its output."""
        self._client.steer(Pause(self._known(request_id)))

    def resume(self, request_id: int) -> None:
        self._client.steer(Resume(self._known(request_id)))

    def set_priority(self, request_id: int, priority: float) -> None:
        self._client.steer(SetPriority(self._known(request_id), checks.number("priority", priority, 0, 1)))

    def set_draft(self, request_id: int, tokens: Sequence[int], logits: Tensor | None = None) -> None:
        """Offers a guess at the tokens that come next. To know where that is, `pause` and `inspect` first."""
        self._client.set_draft(self._known(request_id), tokens, logits)

    def _known(self, request_id: int) -> int:
        """Checks that the id was issued. A finished request is no error, since it may finish at any moment."""
        if checks.integer("request_id", request_id, 0) > self._client.last_id:
            raise RequestError("request_id", f"{checks.brief(request_id)} is unknown")
        return int(request_id)
