"""What a start says while it takes its time."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

from headlong.threads import start_thread

logger = logging.getLogger(__name__)

REPORT_SECONDS = 10


def announce(text: str) -> None:
    """Goes to the log if the program has set a level for ours, and otherwise to standard error."""
    if logging.getLogger("headlong").level:
        logger.info("%s", text)
        return
    with contextlib.suppress(AttributeError, OSError, ValueError):  # the stream may be None, or closed
        sys.stderr.write(f"{text}\n")


@contextlib.contextmanager
def reporting(describe: Callable[[], str]) -> Iterator[None]:
    """Announces the state now and then, for as long as the block runs."""
    done = threading.Event()

    def report() -> None:
        while not done.wait(REPORT_SECONDS):
            announce(describe())

    thread = start_thread("progress", report)
    try:
        yield
    finally:
        done.set()
        thread.join()


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
