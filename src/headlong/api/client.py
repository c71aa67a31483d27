"""The caller's side of an engine, shared by `Executor` and `AsyncLLM`."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeAlias

from headlong.api.hosts import Host, ProcessHost, ThreadHost
from headlong.api.outputs import OutputBuilder
from headlong.api.requests import JobMaker
from headlong.models.files import locate_model, read_eos_ids
from headlong.text.tokenizer import Tokenizer
from headlong.types import errors
from headlong.types.errors import EngineError, ModelError, QueueFullError
from headlong.types.messages import Cancel, EngineInfo, Event, Report, Started, Stopped, Submit, Update
from headlong.types.options import EngineOptions
from headlong.types.outputs import RequestMetrics, Stats
from headlong.types.requests import Request

Model: TypeAlias = str | os.PathLike[str]
Listener: TypeAlias = Callable[[list[Update]], None]


class Client:
    """Starts an engine, and sees to it that each submitted request ends exactly once, even if the engine dies.

    `listener` is called from a background thread, and must be quick.
    """

    def __init__(self, model: Model, keywords: Mapping[str, Any], listener: Listener, *, own_process: bool) -> None:
        began = time.monotonic()
        options = EngineOptions.parse(keywords)
        self.folder = locate_model(model, options.revision, weights=options.load_format != "dummy")
        self.tokenizer = Tokenizer.load(self.folder)
        eos_ids = read_eos_ids(self.folder)
        if self.tokenizer and self.tokenizer.eos_id is not None:
            eos_ids |= {self.tokenizer.eos_id}

        self.stats = Stats()
        self.failure: str | None = None  # why the engine no longer runs
        self._listener = listener
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._open: dict[int, float] = {}  # job id -> arrival time
        self._started: Future[EngineInfo] = Future()
        self._host: Host = (
            ProcessHost(self.folder, options, self._receive)
            if own_process
            else ThreadHost(self.folder, options, self.tokenizer, self._receive)
        )
        try:
            self.info = self._started.result()
        except BaseException:
            self._host.close()
            raise
        limits = self.info.limits
        self.capacity = limits.max_num_seqs + options.max_queued_requests
        self.jobs = JobMaker(self.tokenizer, self.info.vocab_size, limits.max_model_len, eos_ids)
        print(_describe(model, self.info, time.monotonic() - began), file=sys.stderr)

    def prepare(self, request: Request) -> OutputBuilder:
        """Checks and tokenizes a request."""
        return OutputBuilder(self.jobs.make(next(self._ids), request), request, self.tokenizer)

    def submit(self, prepared: Sequence[OutputBuilder]) -> None:
        """Queues all of these, to be scheduled together, or none of them."""
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            if len(self._open) + len(prepared) > self.capacity:
                raise QueueFullError(f"the queue is full: {len(self._open)} requests are open (max_queued_requests)")
            self._open.update((builder.job.id, builder.job.arrival_time) for builder in prepared)
            self._host.send(Submit([builder.job for builder in prepared]))

    def cancel(self, request_id: int) -> None:
        if request_id in self._open:
            self._host.send(Cancel(request_id))

    def close(self) -> None:
        self._host.close()

    def _receive(self, event: Event) -> None:
        match event:
            case Report(updates, stats):
                self.stats = stats
                self._deliver(updates)
            case Started(info):
                self.stats = Stats(total_pages=info.limits.num_pages)
                self._started.set_result(info)
            case Stopped(reason, error_type) if not self._started.done():
                self._started.set_exception(getattr(errors, error_type)(reason))
            case Stopped(reason):
                with self._lock:
                    self.failure = reason
                    metrics = {id: RequestMetrics(at, finished_time=time.monotonic()) for id, at in self._open.items()}
                self._deliver(
                    [
                        Update(id=id, tokens=[], metrics=m, finish_reason="error", error=reason)
                        for id, m in metrics.items()
                    ]
                )

    def _deliver(self, updates: list[Update]) -> None:
        if not updates:
            return
        with self._lock:
            for update in updates:
                if update.finish_reason:
                    del self._open[update.id]
        self._listener(updates)


class ClientOwner:
    """What the public classes have in common."""

    _client: Client

    @property
    def info(self) -> EngineInfo:
        """The device, precisions and limits that the engine settled on."""
        return self._client.info

    def stats(self) -> Stats:
        return self._client.stats

    def get_tokenizer(self) -> Tokenizer:
        if self._client.tokenizer is None:
            raise ModelError("this model has no tokenizer.json")
        return self._client.tokenizer

    def close(self) -> None:
        """Stops the engine and frees its memory. Open requests end with an error."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _describe(model: Model, info: EngineInfo, seconds: float) -> str:
    limits = info.limits
    return (
        f"Loaded {os.fspath(model)} ({info.weights_dtype}) on {info.hardware} in {seconds:.1f} s. "
        f"{limits.num_pages * limits.page_size:,} tokens fit in the cache ({info.cache_dtype}), "
        f"up to {limits.max_model_len:,} for one request."
    )
