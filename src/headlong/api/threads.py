"""Runs the checking and tokenizing of a request off the event loop."""

import asyncio
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_LARGE = 2**16  # bytes, characters or tokens
# Large requests take turns on a few threads, and leave the event loop's own, and most cores, to short ones.
_threads = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 4), "headlong-large")  # started on demand


async def run_by_size(
    size: int, function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Like `asyncio.to_thread`. Work that is cancelled while it waits for its turn is never done."""
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(
        _threads if size >= _LARGE else None, lambda: context.run(function, *args, **kwargs)
    )
