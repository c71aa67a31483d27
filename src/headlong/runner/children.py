"""Starting a module of ours in a child process, whatever state this process is in."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Blocking whatever the default timeout, and never in the place of a standard stream that has been closed."""
    ends = []
    for end in socket.socketpair():
        with end:
            ends.append(socket.socket(fileno=fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3)))
        ends[-1].setblocking(True)
    return ends[0], ends[1]


def start_child(
    module: str, *arguments: str, defaults: Mapping[str, str] = {}
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Returns the child and a socket to it, whose number is its first argument. `defaults` are for its environment.

    It never runs the caller's script, which thus needs no main guard. In a process group of its own, it outlives a
    Ctrl-C and lets the caller finish open requests.
    """
    ours, theirs = socket_pair()
    path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry))
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
            env={**defaults, **os.environ, "PYTHONPATH": path},  # it finds the packages that this process found
        )
    return process, ours


def describe_exit(status: int) -> str:
    if status >= 0 or -status not in list(signal.Signals):
        return f"ended with status {status}"
    hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
