"""A `ProcessHost`'s child process. Usage: python -m headlong.api.engine_process SOCKET_FD FOLDER OPTIONS_JSON"""

import contextlib
import functools
import gc
import itertools
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

import msgspec

from headlong.api.assembly import Caller, EngineServices, run_engine
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.threads import ElasticPool
from headlong.types import messages
from headlong.types.messages import Command, Edits, FromEngine, ProcessorCall, ToEngine
from headlong.types.options import EngineOptions
from headlong.workers.processes import Channel, set_child_signals


class _Forwarding(logging.Handler):
    def __init__(self, send: Callable[[FromEngine], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(messages.Logged(record.name, record.levelno, self.format(record).encode(errors="replace").decode()))


def main(socket_fd: str, folder: str, options_json: str) -> None:
    set_child_signals()
    channel = Channel[FromEngine, ToEngine](int(socket_fd), ToEngine)
    commands: SimpleQueue[Command] = SimpleQueue()
    tickets, unanswered = itertools.count(), dict[int, Future[Edits]]()
    started, compilers = threading.Event(), ElasticPool("grammars", 2)

    def receive() -> None:
        try:
            while not isinstance(command := channel.receive(), messages.Shutdown):
                match command:
                    case messages.ProcessorReply(ticket, edits):
                        unanswered.pop(ticket).set_result(edits)
                    case messages.CompileGrammar(key):
                        task = compilers.submit(functools.partial(services.compile_grammar, command))
                        task.add_done_callback(functools.partial(report_grammar, key))
                    case messages.DropGrammar(key):
                        services.drop_grammar(key)
                    case _:
                        commands.put(command)
            if started.is_set():
                commands.put(command)
                return
        except (EOFError, OSError):
            pass
        except Exception:
            traceback.print_exc()
            os._exit(1)  # or the parent's requests would wait for ever
        os._exit(0)  # the parent is gone or gave up on the start, so there is nobody to report to

    def emit(event: FromEngine) -> None:
        if isinstance(event, messages.Started):
            gc.freeze()  # a full collection over torch's objects would stall a step for tens of milliseconds
            started.set()
        with contextlib.suppress(OSError):
            channel.send(event)

    def report_grammar(key: str, task: Future[None]) -> None:
        error = task.exception()
        message = str(error or "").encode(errors="replace").decode()  # it may quote a lone surrogate
        emit(messages.GrammarCompiled(key, type(error).__name__ if error else None, message))

    def call_processors(calls: list[ProcessorCall]) -> list[Future[Edits]]:
        numbered = {next(tickets): call for call in calls}
        tasks = [unanswered.setdefault(ticket, Future()) for ticket in numbered]
        emit(messages.ProcessorCalls(numbered))
        return tasks

    logger = logging.getLogger("headlong")
    logger.addHandler(_Forwarding(emit))
    logger.propagate = False
    threading.Thread(target=receive, daemon=True).start()
    options = msgspec.json.decode(options_json, type=EngineOptions)
    services = EngineServices(Tokenizer.load(Path(options.tokenizer or folder)), Caller(emit, call_processors))
    run_engine(Path(folder), options, commands, services)


if __name__ == "__main__":
    main(*sys.argv[1:])
