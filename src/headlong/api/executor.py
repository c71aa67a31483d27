"""Submit requests and pull their outputs, while the loop runs in the background."""

import math
import numbers
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from headlong.api.client import Client, ClientOwner, Model
from headlong.api.mailbox import Mailbox
from headlong.api.outputs import OutputBuilder
from headlong.types.errors import RequestError
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Request


class ThreadedEngine(ClientOwner):
    """An engine in a background thread, whose updates collect in a mailbox."""

    def __init__(self, model: Model, **options: Any) -> None:
        """`model` is a Hugging Face id or a folder. The keywords are the engine options."""
        self._mailbox = Mailbox()
        self._client = Client(model, options, self._mailbox.deliver, own_process=False)
        weakref.finalize(self, self._client.close)

    def _submit(self, prepared: Sequence[OutputBuilder]) -> None:
        for builder in prepared:
            self._mailbox.open(builder)
        try:
            self._client.submit(prepared)
        except BaseException:
            for builder in prepared:
                self._mailbox.discard(builder.job.id)
            raise


class Executor(ThreadedEngine):
    """Every method may be called from any thread."""

    def submit(self, request: Request) -> int:
        """Queues a request and returns its id. Raises ValueError for a bad one, and QueueFullError."""
        builder = self._client.prepare(request)
        self._submit([builder])
        return builder.job.id

    def pull(self, request_id: int | Iterable[int] | None = None, timeout: float | None = None) -> list[RequestOutput]:
        """Waits until an output is ready, and returns all that are: of one request, of several, or of any.

        The list is empty after `timeout` seconds or, with no timeout, as soon as there is nothing to wait for.
        """
        if timeout is not None:
            if not isinstance(timeout, numbers.Real) or math.isnan(timeout):
                raise RequestError("timeout", "must be a number of seconds, or None")
            timeout = min(float(timeout), threading.TIMEOUT_MAX)
        if request_id is None:
            return self._mailbox.take(None, timeout)
        return self._mailbox.take(set(request_id) if isinstance(request_id, Iterable) else {request_id}, timeout)

    def num_ready(self, request_id: int | None = None) -> int:
        """How many outputs `pull` would return now."""
        return self._mailbox.count(request_id)

    def cancel(self, request_id: int) -> None:
        """Ends a request before the next step; its last output says `cancelled`. Does nothing if it has ended."""
        self._client.cancel(request_id)
