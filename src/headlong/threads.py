"""Threads whose stacks do not depend on the size that the process has set, and pools of them."""

import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_USUAL_STACK = 2**23  # bytes, as on Linux
_STALL_SECONDS = 0.002
_IDLE_SECONDS = 5.0  # an idle thread ends after this long, so a pool needs no closing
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


def join_thread(thread: threading.Thread) -> None:
    if thread is not threading.current_thread():  # the garbage collector may run a finalizer in any thread
        thread.join()


def run_in_thread(name: str, work: Callable[[], T], stack: int = _USUAL_STACK) -> T:
    """Runs `work` and waits for it. Unlike a `ThreadPoolExecutor`, this works after the main thread has returned."""
    outcome: Future[T] = Future()
    start_thread(name, functools.partial(_settle, outcome, work), stack).join()
    return outcome.result()


class FixedPool:
    """Its threads end when it is dropped. Unlike a `ThreadPoolExecutor`, it can serve an engine that closes at exit.

    Finalizers run at exit from the newest on: an engine closes, then its pools' threads are stopped, and then joined.
    One that freed a tensor any later would abort the process.
    """

    def __init__(self, name: str, width: int) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        for _ in range(width):
            thread = start_thread(name, functools.partial(self._work, self._tasks))
            weakref.finalize(self._tasks, join_thread, thread)
            self._stop = weakref.finalize(self, self._tasks.put, None)  # each time, as the next may fail to start

    def submit(self, task: Callable[[], T]) -> Future[T]:
        if not self._stop.alive:
            raise RuntimeError("the interpreter is exiting")
        self._tasks.put((future := Future[T](), task))
        return future

    @staticmethod
    def _work(tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]) -> None:
        while queued := tasks.get():
            _settle(*queued)
            del queued  # it may refer to the pool
        tasks.put(None)  # for the other threads


def _settle(future: Future[T], task: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)


class ElasticPool:
    """Starts tasks in order, `width` at a time. Whenever none has started for a moment, the next gets a new thread.

    So quick tasks cost few threads, and a slow one holds up no other, up to `limit` threads.
    """

    def __init__(self, name: str, width: int, limit: float = math.inf) -> None:
        self._name = name
        self._width = width
        self._limit = limit
        self._queued = threading.Condition()  # guards the rest
        self._tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._num_threads = self._num_idle = self._num_started = 0
        self._is_watched = False
        self._backlog = threading.Event()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._queued:
            self._tasks.append((future, task))
            if len(self._tasks) <= self._num_idle:
                self._queued.notify()
            elif self._num_threads < self._width:
                self._add_thread()
            elif not self._backlog.is_set():
                self._is_watched = self._is_watched or self._try_thread(self._watch)
                if self._is_watched:
                    self._backlog.set()
        return future

    def _add_thread(self) -> None:
        self._num_threads += self._try_thread(self._work)

    def _try_thread(self, target: Callable[[], None]) -> bool:
        """Returns False at the process's thread limit. Tasks then wait for the threads that the pool already has."""
        try:
            start_thread(self._name, target)
        except RuntimeError:
            if not self._num_threads:
                raise
            return False
        return True

    def _work(self) -> None:
        while self._run_next():
            with self._queued:
                if self._num_threads > self._width:
                    self._num_threads -= 1
                    return

    def _run_next(self) -> bool:
        with self._queued:
            self._num_idle += 1
            self._queued.wait_for(lambda: self._tasks, _IDLE_SECONDS)
            self._num_idle -= 1
            if not self._tasks:
                self._num_threads -= 1
                return False
            future, task = self._tasks.popleft()
            self._num_started += 1
        _settle(future, task)
        return True

    def _watch(self) -> None:
        while True:
            self._backlog.wait(_IDLE_SECONDS)
            num_started = self._num_started
            time.sleep(_STALL_SECONDS)
            with self._queued:
                if not self._backlog.is_set():
                    self._is_watched = False
                    return
                if not self._tasks:
                    self._backlog.clear()
                elif self._num_started == num_started and not self._num_idle and self._num_threads < self._limit:
                    self._add_thread()
