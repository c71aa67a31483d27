"""Starts an engine's ranks, in one of two ways.

Alone, this process is the *orchestrator*: it spawns a worker for each rank, and holds no weights. Under torchrun or
mpirun, which have started a process for each rank, the first is the *leader* and the others follow it.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from headlong.loader.resolve import resolve
from headlong.threads import start_thread
from headlong.types.errors import OptionError
from headlong.types.options import EngineOptions
from headlong.types.ranks import RankInfo
from headlong.workers.executor import DistributedExecutor, send_to_all
from headlong.workers.processes import Channel, duplicate, handling_signals, socket_pair, start_child
from headlong.workers.rendezvous import gather_followers, launched_rank, reach_leader
from headlong.workers.rpc import Dismiss, FromWorker, WorkerChannel
from headlong.workers.worker import Worker

Process: TypeAlias = subprocess.Popen[bytes]

_LEAVING_SECONDS = 2  # for the leader's own rank, which may be waiting for a host that is lost

_followers_taken = False


@contextlib.contextmanager
def launch(
    folder: Path, options: EngineOptions, on_failure: Callable[[], None], check_cancelled: Callable[[], None]
) -> Iterator[DistributedExecutor]:
    """No rank outlives the block. `on_failure` is called from another thread. `check_cancelled` raises to abort."""
    with contextlib.ExitStack() as stack:
        processes: list[Process]
        if launched := launched_rank(options):
            channels, processes = _lead(launched, folder, options, stack, check_cancelled), []
        else:
            channels, processes = _spawn(folder, options, stack)
        executor, failure = DistributedExecutor(channels, processes, options.tensor_parallel_size, on_failure), None
        try:
            executor.start(check_cancelled)
            yield executor
        except BaseException as error:
            failure = str(error) or type(error).__name__
            raise
        finally:
            send_to_all(channels, Dismiss(failure))


def follow_if_launched(model: str | os.PathLike[str], options: EngineOptions) -> None:
    """In a launcher's non-leader processes: runs a worker for the leader, and exits when it is dismissed."""
    if (launched := launched_rank(options)) is None or launched.rank == 0:
        return

    def leave(failure: str | None) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # a stream may be None, or closed
            if failure:
                print(f"headlong: rank {launched.rank} stops: {failure}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1 if failure else 0)

    def prepare() -> tuple[Path, EngineOptions, Any]:
        return *resolve(model, options), store

    # A launcher signals every rank at once. Once connected, the leader decides when this rank ends.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    with handling_signals(signal.SIG_DFL, *numbers):
        socket_fd, rank_info, store = reach_leader(launched)
    with handling_signals(signal.SIG_IGN, *numbers):
        start_thread("worker", lambda: Worker(socket_fd, leave).serve(rank_info, prepare))
        threading.Event().wait()


def take_followers(options: EngineOptions) -> None:
    """Claims the followers for an engine that is about to start, here or in a child process. They end with it."""
    global _followers_taken
    if launched_rank(options):
        if _followers_taken:
            raise OptionError("under torchrun or mpirun, a process can start only one engine of several ranks")
        _followers_taken = True


@contextlib.contextmanager
def as_leader(model: str, options: EngineOptions) -> Iterator[None]:
    """For a command: only the leader enters the block, to open ports and files. If it raises, the launcher ends all."""
    follow_if_launched(model, options)
    yield
    # If the leader never started an engine, the followers would go on waiting for one.
    if (launched := launched_rank(options)) and not _followers_taken:
        with contextlib.ExitStack() as stack:
            followers, _, _ = gather_followers(launched, lambda: None)
            send_to_all([_open(each, stack) for each in followers], Dismiss())


def _spawn(
    folder: Path, options: EngineOptions, stack: contextlib.ExitStack
) -> tuple[list[WorkerChannel], list[Process]]:
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="headlong-", ignore_cleanup_errors=True))
    channels, processes, tensor_size, stages = [], [], options.tensor_parallel_size, options.pipeline_parallel_size
    for rank in range(options.num_ranks):
        rank_info = RankInfo(rank, tensor_size, stages, local_rank=rank, num_local=options.num_ranks)
        arguments = [
            f"{directory}/store",
            str(folder),
            *(msgspec.json.encode(x).decode() for x in (options, rank_info)),
        ]
        # PyTorch's threads would spin beside the kernels'.
        process, ours = start_child("headlong.workers.worker", *arguments, defaults={"OMP_NUM_THREADS": "1"})
        channels.append(_open(ours, stack))
        processes.append(process)
        stack.callback(process.wait)
        stack.callback(process.kill)
    return channels, processes


def _lead(
    launched: RankInfo,
    folder: Path,
    options: EngineOptions,
    stack: contextlib.ExitStack,
    check_cancelled: Callable[[], None],
) -> list[WorkerChannel]:
    followers, rank_info, store = gather_followers(launched, check_cancelled)
    ours, theirs = socket_pair()
    worker = Worker(theirs.detach())
    thread = start_thread("worker", lambda: worker.serve(rank_info, lambda: (folder, options, store)))
    stack.callback(thread.join, _LEAVING_SECONDS)
    return [_open(each, stack) for each in (ours, *followers)]


def _open(end: socket.socket, stack: contextlib.ExitStack) -> WorkerChannel:
    """Opens a channel that `stack` shuts down. A mere close would wake neither its reader nor the far end."""

    def hang_up() -> None:
        with end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    stack.callback(hang_up)
    return Channel(duplicate(end), FromWorker)
