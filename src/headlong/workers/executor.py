"""The distributed executor, which presents several ranks to the engine as one runner."""

import contextlib
import functools
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from headlong.types import errors
from headlong.types.limits import Limits, least_of
from headlong.types.messages import EngineInfo, Stopped
from headlong.types.steps import GATHERED_METHODS, Guidance, PendingStep, StepPlan, StepResult
from headlong.workers.processes import describe_exit, encode
from headlong.workers.rpc import METHODS, Begin, Loaded, MethodCall, MethodResult, Ready, ToWorker, WorkerChannel

_DRAFTING_RANK = 0
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 0.2  # from a hangup to the exit status; less than other ranks wait before they report a lost peer


class DistributedExecutor:
    """A `StepRunner`. Every rank gets every plan; the last stage's first rank samples and answers most other calls.

    Once any rank fails, every call raises.
    """

    limits: Limits
    info: EngineInfo
    draft: "RemoteDraft | None"

    def __init__(
        self,
        channels: list[WorkerChannel],
        processes: Sequence[subprocess.Popen[bytes]],
        tensor_size: int,
        on_failure: Callable[[], None],
    ) -> None:
        """`processes` are the ranks' processes, or empty if a launcher started them."""
        self._channels, self._processes = channels, processes
        self._ranks, self._sampler = range(len(channels)), len(channels) - tensor_size
        self._on_failure = on_failure
        self._failure: Stopped | None = None
        self._lock = threading.Lock()
        kinds = [Loaded, Ready, *((method, on_draft_model) for method in METHODS for on_draft_model in (False, True))]
        self._replies: dict[object, SimpleQueue[Any]] = {kind: SimpleQueue() for kind in kinds}
        for rank in self._ranks:
            threading.Thread(target=self._listen, args=(rank,), name=f"headlong-rank-{rank}", daemon=True).start()

    def start(self, check_cancelled: Callable[[], None]) -> None:
        """Waits for the ranks to load, unless `check_cancelled` raises."""
        self.limits = least_of([each.limits for each in self._take_all(Loaded, check_cancelled)])
        send_to_all(self._channels, Begin(self.limits))
        answers = self._take_all(Ready, check_cancelled)
        ready = next((each for each in answers if each.draft_limits), answers[0])
        self.info, self.draft = ready.info, RemoteDraft(self, ready.draft_limits) if ready.draft_limits else None

    def collective_rpc(
        self,
        ranks: Iterable[int],
        method: str,
        *arguments: Any,
        on_draft_model: bool = False,
        wants_result: bool = False,
    ) -> Callable[[], Any]:
        """Starts a runner method on these ranks. With `wants_result`, the returned function waits for the result."""
        self.check()
        call = MethodCall(method, msgspec.Raw(encode(arguments)), on_draft_model, wants_result)
        send_to_all((self._channels[rank] for rank in ranks), call)
        return lambda: METHODS[method].result.decode(self._take((method, on_draft_model)).value)

    def forward(self, plan: StepPlan) -> None:
        self.collective_rpc(self._ranks, "forward", plan)

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        pending = self.collective_rpc([self._sampler], "sample", guidance, wants_result=True)
        self.collective_rpc(self._ranks[self._sampler + 1 :], "sample", None)
        return lambda: self._read_step(pending)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in METHODS:
            raise AttributeError(method)
        if method in GATHERED_METHODS:
            return functools.partial(self._gather, method)
        return lambda *arguments: self.collective_rpc([self._sampler], method, *arguments, wants_result=True)()

    def check(self) -> None:
        if self._failure:
            raise getattr(errors, self._failure.error_type)(self._failure.reason)

    def _gather(self, method: str, *arguments: Any) -> list[Any]:
        take = self.collective_rpc(self._ranks, method, *arguments, wants_result=True)
        return [item for _ in self._ranks for item in take()]

    def _take(self, kind: object, timeout: float | None = None) -> Any:
        self.check()
        reply = self._replies[kind].get(timeout=timeout)
        self.check()
        return reply

    def _take_all(self, kind: type, check_cancelled: Callable[[], None]) -> list[Any]:
        replies: list[Any] = []
        while len(replies) < len(self._ranks):
            try:
                replies.append(self._take(kind, _POLL_SECONDS))
            except Empty:
                try:
                    check_cancelled()
                finally:
                    self.check()  # a rank's failure also closes the engine, and is the more useful error
        return replies

    def _read_step(self, pending: PendingStep) -> StepResult:
        result = pending()
        self.collective_rpc(self._ranks[: self._sampler], "commit", result.draws)
        return result

    def _listen(self, rank: int) -> None:
        try:
            while not isinstance(reply := self._channels[rank].receive(), Stopped):
                kind = (reply.method, reply.on_draft_model) if isinstance(reply, MethodResult) else type(reply)
                self._replies[kind].put(reply)
        except (EOFError, OSError, msgspec.DecodeError):
            reply = Stopped(self._explain_loss(rank))
        with self._lock:
            self._failure = self._failure or reply
        for queue in self._replies.values():
            queue.put(None)
        self._on_failure()

    def _explain_loss(self, rank: int) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._processes:
                return f"rank {rank} has died: it {describe_exit(self._processes[rank].wait(_EXIT_SECONDS))}"
        return f"rank {rank} has died, or cannot be reached"


def send_to_all(channels: Iterable[WorkerChannel], message: ToWorker) -> None:
    for channel in channels:
        with contextlib.suppress(OSError):  # the rank is gone, and its listener reports it
            channel.send(message)


class RemoteDraft:
    """The draft model, which one rank holds whole."""

    def __init__(self, executor: DistributedExecutor, limits: Limits) -> None:
        self.limits, self._executor = limits, executor

    def forward(self, plan: StepPlan) -> None:
        self._executor.collective_rpc([_DRAFTING_RANK], "forward", plan, on_draft_model=True)

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        return self._executor.collective_rpc(
            [_DRAFTING_RANK], "sample", guidance, on_draft_model=True, wants_result=True
        )
