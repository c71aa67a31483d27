"""Threads whose stacks do not depend on the size that the process has set."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_USUAL_STACK = 2**23  # bytes, as on Linux
_stack_size_lock = threading.Lock()

os.register_at_fork(
    before=_stack_size_lock.acquire, after_in_parent=_stack_size_lock.release, after_in_child=_stack_size_lock.release
)


@contextlib.contextmanager
def stack_size(size: int = _USUAL_STACK) -> Iterator[None]:
    """Sets the stack size of the threads that are started within the block."""
    with _stack_size_lock:
        previous = threading.stack_size(size)
        try:
            yield
        finally:
            threading.stack_size(previous)


def start_thread(name: str, target: Callable[[], object], stack: int = _USUAL_STACK) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"headlong-{name}", daemon=True)
    with stack_size(stack):
        thread.start()
    return thread


def run_in_thread(name: str, work: Callable[[], T], stack: int = _USUAL_STACK) -> T:
    """Runs `work` and waits for it. Unlike a `ThreadPoolExecutor`, this works after the main thread has returned."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    start_thread(name, run, stack).join()
    return outcome.result()
