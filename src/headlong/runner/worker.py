"""One rank, at the far end of a `Fleet`'s connection.

Usage: python -m headlong.runner.worker SOCKET_FD STORE_FILE FOLDER OPTIONS_JSON SEAT_JSON
"""

import contextlib
import gc
import logging
import os
import shutil
import signal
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
    Drafted,
    DraftStep,
    Failed,
    Forward,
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

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, connection: Connection, on_hangup: Callable[[], None]) -> None:
        """`on_hangup` is called from another thread, as this one may be stuck in a collective with a dead rank."""
        self._connection = connection
        self._sending = threading.Lock()
        self._instructions: SimpleQueue[Instruction | None] = SimpleQueue()
        self._pending: SimpleQueue[PendingStep | None] = SimpleQueue()
        threading.Thread(target=self._listen, args=(on_hangup,), name="headlong-plans", daemon=True).start()

    def serve(self, folder: Path, options: EngineOptions, seat: Seat, open_store: Callable[[], Any]) -> None:
        """Returns when the engine hangs up, or once it has been told of a failure."""
        threading.Thread(target=self._report, name="headlong-results", daemon=True).start()
        try:
            self._guarded(lambda: self._serve(folder, options, seat, open_store()))
        finally:
            self._pending.put(None)

    def _serve(self, folder: Path, options: EngineOptions, seat: Seat, store: Any) -> None:
        from headlong.runner.startup import start_runner  # imports torch, which takes seconds

        runner, info, draft = start_runner(folder, options, seat, store, self._agree)
        gc.freeze()  # a full collection over torch's objects would stall a step for tens of milliseconds
        self._send(Ready(info, draft.limits if draft else None))
        while instruction := self._instructions.get():
            match instruction:
                case Forward(plan):
                    runner.forward(plan)
                case ReadLogits(nodes):
                    self._send(Answer(logits=runner.read_logits(nodes)))
                case Peek(guidance, nodes):
                    self._send(Answer(tokens=runner.peek(guidance, nodes)))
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

        def report() -> None:
            while pending := self._pending.get():
                self._send(Sampled(pending()))

        self._guarded(report)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except HeadlongError as error:
            self._send(Failed(str(error), type(error).__name__))
        except Exception as error:
            logger.exception("A rank failed")
            self._send(Failed(f"a rank failed: {type(error).__name__}: {error}"))

    def _send(self, reply: Reply) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(msgspec.msgpack.encode(reply))

    def _listen(self, on_hangup: Callable[[], None]) -> None:
        decoder: msgspec.msgpack.Decoder[Instruction] = msgspec.msgpack.Decoder(Instruction)
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._instructions.put(decoder.decode(self._connection.recv_bytes()))
        finally:
            self._instructions.put(None)
            on_hangup()


def main(socket_fd: str, store_file: str, folder: str, options_json: str, seat_json: str) -> None:
    # A service manager signals every process at once; the parent decides when this one ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    options, seat = msgspec.json.decode(options_json, type=EngineOptions), msgspec.json.decode(seat_json, type=Seat)

    def open_store() -> Any:
        import torch.distributed

        return torch.distributed.FileStore(store_file, seat.num_ranks)

    def leave() -> None:
        shutil.rmtree(Path(store_file).parent, ignore_errors=True)  # the parent may have been killed
        os._exit(0)

    Worker(Connection(int(socket_fd)), leave).serve(Path(folder), options, seat, open_store)
    threading.Event().wait()  # for the hangup, so that the engine reads why this rank failed before it sees it die


if __name__ == "__main__":
    main(*sys.argv[1:])
