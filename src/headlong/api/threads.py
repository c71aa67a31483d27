"""Runs the checking and tokenizing of a request off the event loop."""

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from headlong.types.requests import Request

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_LARGE = 2**16  # bytes, characters or tokens


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Large requests share a few threads, which leaves the default executor, and most cores, to short ones."""
    return ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 4), "headlong-large")


os.register_at_fork(after_in_child=_threads.cache_clear)  # a forked child has none of the pool's threads


def size_of(request: Request) -> int:
    """The total length of the fields that are tokenized or checked id by id. The request may be malformed."""
    params = getattr(request, "params", None)
    parts = [getattr(request, name, None) for name in ("prompt", "decoder_prompt", "draft_tokens", "prediction")]
    parts += [getattr(request, "pair", None), getattr(getattr(request, "pooling", None), "instruction", None)]
    parts += [getattr(params, name, None) for name in ("stop_token_ids", "logit_bias", "allowed_token_ids")]
    for words in (getattr(params, name, None) for name in ("bad_words", "stop_words")):
        parts += [words, *words[:_LARGE]] if isinstance(words, list | tuple) else []
    if isinstance(parts[0], Mapping):
        parts += parts[0].values()
    return sum(len(part) for part in parts if isinstance(part, str | list | tuple | Mapping))


async def run_by_size(
    size: int, function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Like `asyncio.to_thread`. Work that is cancelled while it waits for its turn is never done."""
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(
        _threads() if size >= _LARGE else None, lambda: context.run(function, *args, **kwargs)
    )
