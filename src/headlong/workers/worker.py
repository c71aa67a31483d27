"""One rank, at the far end of a `Fleet`'s connection.

Usage: python -m headlong.workers.worker SOCKET_FD STORE_FILE FOLDER OPTIONS_JSON SEAT_JSON
"""

import contextlib
import gc
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec

from headlong.types.errors import HeadlongError
from headlong.types.options import EngineOptions
from headlong.types.ranks import (
    Answer,
    Begin,
    Commit,
    Dismiss,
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
    Seat,
)
from headlong.types.steps import Limits, PendingStep
from headlong.workers.processes import set_child_signals

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 0.3


class Worker:
    def __init__(self, connection: Connection, end_process: Callable[[str | None], None] | None = None) -> None:
        """A worker that has a process to itself is given `end_process`, which takes the engine's failure, if any.

        That is called from another thread, as this one may be stuck in a collective with a dead rank.
        """
        self._connection, self._end_process = connection, end_process
        self._sending = threading.Lock()
        self._dismissed = threading.Event()
        self._instructions: SimpleQueue[Instruction | None] = SimpleQueue()
        self._pending: SimpleQueue[PendingStep | None] = SimpleQueue()
        threading.Thread(target=self._listen, name="headlong-plans", daemon=True).start()

    def serve(self, seat: Seat, prepare: Callable[[], tuple[Path, EngineOptions, Any]]) -> None:
        """Returns when dismissed, or after reporting a failure. `prepare` finds the files, and the store."""
        threading.Thread(
            target=self._guarded, args=(seat.rank, self._report), name="headlong-results", daemon=True
        ).start()
        try:
            self._guarded(seat.rank, lambda: self._serve(seat, *prepare()))
        finally:
            self._pending.put(None)

    def _serve(self, seat: Seat, folder: Path, options: EngineOptions, store: Any) -> None:
        from headlong.runner.startup import start_runner  # imports torch, which takes seconds

        runner, info, draft = start_runner(folder, options, seat, store, self._agree)
        if self._end_process:
            gc.freeze()  # a full collection over torch's objects would stall a step for tens of milliseconds
        self._send(Ready(info, draft.limits if draft else None))
        while (instruction := self._instructions.get()) and not self._dismissed.is_set():
            match instruction:
                case Forward(plan):
                    runner.forward(plan)
                case ReadLogits(nodes):
                    self._send(Answer(logits=runner.read_logits(nodes)))
                case Peek(guidance, nodes):
                    self._send(Answer(tokens=runner.peek(guidance, nodes)))
                case Grow(growth):
                    self._send(Answer(trees=runner.grow(growth)))
                case Sample(guidance):
                    pending = runner.sample(guidance)
                    if seat.tensor_index == 0:
                        self._pending.put(pending)
                case Commit(draws):
                    runner.commit(draws)
                case DraftStep(plan) if draft:
                    draft.forward(plan)
                    self._send(Drafted(draft.sample()()))

    def _agree(self, limits: Limits) -> Limits:
        self._send(Loaded(limits))
        if not isinstance(answer := self._instructions.get(), Begin):
            raise HeadlongError("the engine hung up")
        return answer.limits

    def _report(self) -> None:
        """Waits for the GPU in a thread of its own, so that the next step is launched meanwhile."""
        while pending := self._pending.get():
            self._send(Sampled(pending()))

    def _guarded(self, rank: int, work: Callable[[], None]) -> None:
        try:
            work()
        except HeadlongError as error:
            self._send(Failed(str(error), type(error).__name__))
        except Exception as error:
            if not self._dismissed.wait(_GRACE_SECONDS):  # or it only lost a peer, as the engine knows
                logger.exception("Rank %d failed", rank)
                self._send(Failed(f"rank {rank} failed: {type(error).__name__}: {error}"))

    def _send(self, reply: Reply) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(msgspec.msgpack.encode(reply))

    def _listen(self) -> None:
        decoder: msgspec.msgpack.Decoder[Instruction] = msgspec.msgpack.Decoder(Instruction)
        failure: str | None = "the leader has died, or cannot be reached"
        try:
            with contextlib.suppress(EOFError, OSError):
                while not isinstance(instruction := decoder.decode(self._connection.recv_bytes()), Dismiss):
                    self._instructions.put(instruction)
                failure = instruction.failure
        finally:
            self._dismissed.set()
            self._instructions.put(None)
            if self._end_process:
                self._end_process(failure)


def main(socket_fd: str, store_file: str, folder: str, options_json: str, seat_json: str) -> None:
    set_child_signals()
    options, seat = msgspec.json.decode(options_json, type=EngineOptions), msgspec.json.decode(seat_json, type=Seat)

    def prepare() -> tuple[Path, EngineOptions, Any]:
        import torch.distributed

        return Path(folder), options, torch.distributed.FileStore(store_file, seat.num_ranks)

    def leave(failure: str | None) -> None:
        shutil.rmtree(Path(store_file).parent, ignore_errors=True)  # the parent may have been killed
        os._exit(0)

    Worker(Connection(int(socket_fd)), leave).serve(seat, prepare)
    threading.Event().wait()  # for the hangup, so that the engine reads why this rank failed before it sees it die


if __name__ == "__main__":
    main(*sys.argv[1:])
