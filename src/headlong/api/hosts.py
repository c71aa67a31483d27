"""Where an engine runs: a thread of the caller's process, or a process of its own."""

import functools
import logging
import subprocess
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

import msgspec

from headlong.api.assembly import Caller, EngineServices, run_engine
from headlong.api.grammars import GrammarStore
from headlong.inputs.text.grammar import LeadInError, PrefixError
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.threads import join_thread, start_thread
from headlong.types import messages
from headlong.types.errors import EngineError
from headlong.types.messages import Command, Edits, FromEngine, ProcessorCalls, Shutdown, Stopped, ToEngine
from headlong.types.options import EngineOptions
from headlong.workers.processes import Channel, describe_exit, start_child

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 10  # how long a closed engine process may take before it is killed
_SLOW_DISK = 20e6  # bytes a second, for the further time that it gets to write kv_cache_dir
_GRAMMAR_ERRORS = {kind.__name__: kind for kind in (PrefixError, LeadInError, KeyError)}


class ThreadHost:
    """Runs an engine, and calls its `Caller` from a background thread. The last event is always `Stopped`."""

    def __init__(self, folder: Path, options: EngineOptions, tokenizer: Tokenizer | None, caller: Caller) -> None:
        self._commands: SimpleQueue[Command] = SimpleQueue()
        services = EngineServices(tokenizer, caller)
        self.grammars: GrammarStore = services
        self._thread = start_thread("engine", lambda: run_engine(folder, options, self._commands, services))

    def send(self, command: Command) -> None:
        """Never blocks."""
        self._commands.put(command)

    def close(self) -> None:
        """Stops the engine and waits for it."""
        self.send(Shutdown())
        join_thread(self._thread)

    def disown(self) -> None:
        """In a forked child, closes whatever would keep the parent's engine alive."""


class ProcessHost:
    """The same in a child process, which keeps the step loop off the caller's GIL."""

    def __init__(self, folder: Path, options: EngineOptions, caller: Caller) -> None:
        self._process, ours = start_child(
            "headlong.api.engine_process", str(folder), msgspec.json.encode(options).decode()
        )
        self._channel = Channel[ToEngine, FromEngine](ours.detach(), FromEngine)
        self._commands: SimpleQueue[ToEngine] = SimpleQueue()
        self.grammars: GrammarStore = self
        self._compiling: dict[str, SimpleQueue[messages.GrammarCompiled | Stopped]] = {}  # where each answer goes
        self._stopped: Stopped | None = None
        self._abort_reason: str | None = None
        self._exit_seconds = _EXIT_SECONDS + (options.kv_cache_dir_bytes / _SLOW_DISK if options.kv_cache_dir else 0)
        try:
            self._writer = start_thread("commands", self._write)
            self._reader = start_thread("events", lambda: self._read(caller))
        except RuntimeError:  # the limit on threads has been reached
            self.send(Shutdown())
            self._process.kill()
            self._process.wait()
            raise

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def compile_grammar(self, command: messages.CompileGrammar) -> None:
        answers = self._compiling[command.key] = SimpleQueue()
        self._commands.put(command)
        answer = self._stopped or answers.get()
        del self._compiling[command.key]
        if isinstance(answer, Stopped):
            raise EngineError(answer.reason)
        if answer.error_type:
            raise _GRAMMAR_ERRORS.get(answer.error_type, ValueError)(answer.message)

    def drop_grammar(self, key: str) -> None:
        self._commands.put(messages.DropGrammar(key))

    def close(self) -> None:
        self.send(Shutdown())
        try:
            self._process.wait(self._exit_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        join_thread(self._writer)
        join_thread(self._reader)
        self._channel.close()

    def disown(self) -> None:
        self._channel.close()

    def _write(self) -> None:
        try:
            while True:
                command = self._commands.get()
                self._channel.send(command)
                if isinstance(command, Shutdown):
                    return
        except OSError:
            pass  # the process is gone, and the reader reports it
        except Exception:
            self._abort("a command could not be sent to it")

    def _abort(self, reason: str) -> None:
        """Kills the engine process, or its requests would wait for ever."""
        self._abort_reason = f"was ended, as {reason}"
        logger.exception("The engine process %s", self._abort_reason)
        self._process.kill()

    def _reply(self, ticket: int, task: Future[Edits]) -> None:
        self._commands.put(messages.ProcessorReply(ticket, task.result()))

    def _read(self, caller: Caller) -> None:
        try:
            while not isinstance(event := self._channel.receive(), Stopped):
                if isinstance(event, ProcessorCalls):
                    tasks = caller.call_processors(list(event.calls.values()))
                    for ticket, task in zip(event.calls, tasks, strict=True):
                        task.add_done_callback(functools.partial(self._reply, ticket))
                elif isinstance(event, messages.GrammarCompiled):
                    self._compiling[event.key].put(event)
                elif isinstance(event, messages.Logged):
                    logging.getLogger(event.logger).log(event.level, "%s", event.message)
                else:
                    caller.emit(event)
        except Exception as error:
            if not isinstance(error, EOFError | OSError):
                self._abort("an event from it could not be handled")
            status = self._process.wait()
            event = Stopped(f"the engine process {self._abort_reason or describe_exit(status)}")
        self._stopped = event
        for answers in list(self._compiling.values()):
            answers.put(event)
        caller.emit(event)
