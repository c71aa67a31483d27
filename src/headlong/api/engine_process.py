"""The far end of a `ProcessHost`. Usage: python -m headlong.api.engine_process SOCKET_FD FOLDER OPTIONS_JSON"""

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import msgspec

from headlong.api.assembly import Caller, run_engine
from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import EngineError
from headlong.types.messages import Advice, Command, Consult, Event, Shutdown, Started
from headlong.types.options import EngineOptions


def main(socket_fd: str, folder: str, options_json: str) -> None:
    # A service manager signals every process at once; the parent decides when this one ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(int(socket_fd))
    commands: SimpleQueue[Command] = SimpleQueue()
    answers: SimpleQueue[Advice | Shutdown] = SimpleQueue()
    started = threading.Event()

    def receive() -> None:
        decoder: msgspec.msgpack.Decoder[Command | Advice] = msgspec.msgpack.Decoder(Command | Advice)
        try:
            while not isinstance(command := decoder.decode(connection.recv_bytes()), Shutdown):
                if isinstance(command, Advice):
                    answers.put(command)
                else:
                    commands.put(command)
            if started.is_set():
                answers.put(command)
                commands.put(command)
                return
        except (EOFError, OSError):
            pass
        except Exception:
            traceback.print_exc()
            os._exit(1)  # or the parent's requests would wait for ever
        os._exit(0)  # the parent is gone or gave up on the start, so there is nobody to report to

    def emit(event: Event | Consult) -> None:
        if isinstance(event, Started):
            gc.freeze()  # a full collection over torch's objects would stall a step for tens of milliseconds
            started.set()
        with contextlib.suppress(OSError):
            connection.send_bytes(msgspec.msgpack.encode(event))

    def consult(question: Consult) -> Advice:
        emit(question)
        if isinstance(answer := answers.get(), Advice):
            return answer
        raise EngineError("the engine was closed")

    threading.Thread(target=receive, daemon=True).start()
    options = msgspec.json.decode(options_json, type=EngineOptions)
    run_engine(Path(folder), options, Tokenizer.load(Path(folder)), commands, Caller(emit, consult))


if __name__ == "__main__":
    main(*sys.argv[1:])
