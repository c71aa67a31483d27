"""Several ranks, as the engine sees them: one runner."""

import contextlib
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, get_args

import msgspec

from headlong.types import errors
from headlong.types.messages import EngineInfo
from headlong.types.ranks import (
    Answer,
    Begin,
    Commit,
    Drafted,
    DraftStep,
    Failed,
    Forward,
    Grow,
    Instruction,
    Loaded,
    Peek,
    ReadLogits,
    Ready,
    Reply,
    Sample,
    Sampled,
)
from headlong.types.steps import GrownTree, Growth, Guidance, Limits, Node, PendingStep, StepPlan, StepResult, least_of
from headlong.workers.processes import describe_exit

T = TypeVar("T")
_DRAFTING_RANK = 0
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 0.2  # from a hangup to the exit status; less than other ranks wait before they report a lost peer


class Fleet:
    """Every rank gets every plan, and the first of the last stage samples. Once any rank fails, every call raises."""

    limits: Limits
    info: EngineInfo
    draft: "RemoteDraft | None"

    def __init__(
        self,
        connections: list[Connection],
        processes: Sequence[subprocess.Popen[bytes]],
        tensor_size: int,
        on_failure: Callable[[], None],
    ) -> None:
        """`processes` are the ranks', or none if a launcher has started them."""
        self._connections, self._processes = connections, processes
        self._sampler = len(connections) - tensor_size
        self._on_failure = on_failure
        self._failure: Failed | None = None
        self._lock = threading.Lock()
        self._replies: dict[type, SimpleQueue[Any]] = {kind: SimpleQueue() for kind in get_args(Reply)}
        for rank in range(len(connections)):
            threading.Thread(target=self._listen, args=(rank,), name=f"headlong-rank-{rank}", daemon=True).start()

    def start(self, still_wanted: Callable[[], None]) -> None:
        """Waits for the ranks to load, unless `still_wanted` raises."""
        self.limits = least_of([each.limits for each in self._take_all(Loaded, still_wanted)])
        self.send(Begin(self.limits), range(len(self._connections)))
        answers = self._take_all(Ready, still_wanted)
        ready = next((each for each in answers if each.draft_limits), answers[0])
        self.info, self.draft = ready.info, RemoteDraft(self, ready.draft_limits) if ready.draft_limits else None

    def forward(self, plan: StepPlan) -> None:
        self.send(Forward(plan), range(len(self._connections)))

    def read_logits(self, nodes: list[Node]) -> list[bytes]:
        self.send(ReadLogits(nodes), [self._sampler])
        return self.take(Answer).logits

    def peek(self, guidance: Guidance, nodes: list[Node]) -> list[int | None]:
        self.send(Peek(guidance, nodes), [self._sampler])
        return self.take(Answer).tokens

    def grow(self, growth: Growth) -> list[GrownTree]:
        self.send(Grow(growth), [self._sampler])
        return self.take(Answer).trees

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        self.send(Sample(guidance), [self._sampler])
        self.send(Sample(), range(self._sampler + 1, len(self._connections)))
        return self._read_step

    def check(self) -> None:
        if self._failure:
            raise getattr(errors, self._failure.error_type)(self._failure.reason)

    def send(self, instruction: Instruction, ranks: Iterable[int]) -> None:
        self.check()
        tell((self._connections[rank] for rank in ranks), instruction)

    def take(self, kind: type[T], timeout: float | None = None) -> T:
        self.check()
        reply: T = self._replies[kind].get(timeout=timeout)
        self.check()
        return reply

    def _take_all(self, kind: type[T], still_wanted: Callable[[], None]) -> list[T]:
        replies: list[T] = []
        while len(replies) < len(self._connections):
            try:
                replies.append(self.take(kind, _POLL_SECONDS))
            except Empty:
                try:
                    still_wanted()
                finally:
                    self.check()  # a failure also closes the engine, and is the better thing to say
        return replies

    def _read_step(self) -> StepResult:
        result = self.take(Sampled).result
        self.send(Commit(result.draws), range(self._sampler))
        return result

    def _listen(self, rank: int) -> None:
        decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
        try:
            while not isinstance(reply := decoder.decode(self._connections[rank].recv_bytes()), Failed):
                self._replies[type(reply)].put(reply)
        except (EOFError, OSError, msgspec.DecodeError):
            reply = Failed(self._explain_loss(rank))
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


def tell(connections: Iterable[Connection], instruction: Instruction) -> None:
    message = msgspec.msgpack.encode(instruction)
    for connection in connections:
        with contextlib.suppress(OSError):  # the rank is gone, and its listener reports it
            connection.send_bytes(message)


class RemoteDraft:
    """The draft model, which one rank holds whole."""

    def __init__(self, fleet: Fleet, limits: Limits) -> None:
        self.limits, self._fleet = limits, fleet

    def forward(self, plan: StepPlan) -> None:
        self._fleet.send(DraftStep(plan), [_DRAFTING_RANK])

    def sample(self, guidance: Guidance | None = None) -> PendingStep:
        return lambda: self._fleet.take(Drafted).result
