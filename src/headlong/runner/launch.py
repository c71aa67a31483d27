"""Starts an engine's ranks, in one of two ways.

Alone, this process is the *orchestrator*: it spawns a worker for each rank, and holds no weights. Under torchrun or
mpirun, which have started a process for each rank, the first is the *leader* and the others follow it.
"""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from headlong.models.files import locate_model
from headlong.runner.fleet import Fleet
from headlong.runner.rendezvous import Launcher, find_launcher, gather_followers, reach_leader
from headlong.runner.worker import Worker
from headlong.types.options import EngineOptions
from headlong.types.ranks import Seat


@contextlib.contextmanager
def launch(folder: Path, options: EngineOptions, on_failure: Callable[[], None]) -> Iterator[Fleet]:
    """No rank outlives the block. `on_failure` is called from another thread."""
    launcher = find_launcher(options)
    with contextlib.ExitStack() as stack:
        connections = _lead(launcher, folder, options, stack) if launcher else _spawn(folder, options, stack)
        fleet = Fleet(connections, options.tensor_parallel_size, on_failure)
        fleet.start()
        yield fleet


def follow_if_launched(model: str | os.PathLike[str], options: EngineOptions) -> None:
    """In a launcher's other processes: serves the leader, and ends the process when that is done."""
    if (launcher := find_launcher(options)) is None or launcher.rank == 0:
        return
    has_weights = options.load_format != "dummy"
    folder = locate_model(model, options.revision, weights=has_weights)
    options = dataclasses.replace(options, draft_model=None)  # the leader holds it
    connection, seat, store = reach_leader(launcher, options)

    def leave() -> None:
        sys.stdout.flush()
        os._exit(0)  # the leader's status is the job's

    Worker(connection, leave).serve(folder, options, seat, lambda: store)
    threading.Event().wait()


def _spawn(folder: Path, options: EngineOptions, stack: contextlib.ExitStack) -> list[Connection]:
    """Workers run a module of ours, and never the caller's script, which thus needs no main guard."""
    store = Path(
        stack.enter_context(tempfile.TemporaryDirectory(prefix="headlong-", ignore_cleanup_errors=True)), "store"
    )
    connections, tensor_size, stages = [], options.tensor_parallel_size, options.pipeline_parallel_size
    for rank in range(options.num_ranks):
        seat = Seat(rank=rank, tensor_size=tensor_size, num_stages=stages, local_rank=rank, num_local=options.num_ranks)
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [
                str(theirs.fileno()),
                str(store),
                str(folder),
                *(msgspec.json.encode(x).decode() for x in (options, seat)),
            ]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "headlong.runner.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env={"OMP_NUM_THREADS": "1"} | dict(os.environ),  # PyTorch's threads would spin beside the kernels'
            )
        connections.append(_open(ours, stack))
        stack.callback(process.wait)
        stack.callback(process.kill)
    return connections


def _lead(launcher: Launcher, folder: Path, options: EngineOptions, stack: contextlib.ExitStack) -> list[Connection]:
    followers, seat, store = gather_followers(launcher, options)
    ours, theirs = socket.socketpair()
    worker = Worker(Connection(theirs.detach()), lambda: None)
    thread = threading.Thread(
        target=worker.serve, args=(folder, options, seat, lambda: store), name="headlong-worker", daemon=True
    )
    thread.start()
    stack.callback(thread.join, 5)
    return [_open(each, stack) for each in (ours, *followers)]


def _open(end: socket.socket, stack: contextlib.ExitStack) -> Connection:
    """Closing would neither wake the thread that reads it, nor tell the far end while that thread waits."""

    def hang_up() -> None:
        with end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    stack.callback(hang_up)
    return Connection(os.dup(end.fileno()))
