"""Launching kernels: compiling many at once, and chaining them by programmatic dependent launch (PDL).

Triton compiles a kernel when it is first launched, and builds its launcher with a C compiler. For all of a model's
kernels in turn, that would be most of a first start.

From Hopper on, a *chained* kernel may start while those before it still run. Until it has called `wait` it must write
nothing, and read only weights and the step's metadata. That metadata is complete by then, because a step's first
chained kernel calls `wait` before it lets the next one start.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headlong.kernels.cuda.card import card_of

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_collected: ContextVar[set[Any] | None] = ContextVar("collected", default=None)


class Kernel:
    def __init__(self, function: Callable[..., None], varying: Sequence[str] = (), *, is_gluon: bool = False) -> None:
        """No version is compiled for particular values of the `varying` arguments.

        A Gluon kernel states its layouts. The interpreter has none, and runs it as a Triton kernel.
        """
        self._function = (gluon.jit if is_gluon and not INTERPRETED else triton.jit)(
            function, do_not_specialize=varying
        )

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        if (collected := _collected.get()) is None:
            return self._function[grid]
        return lambda *args, **options: collected.add(self._function.warmup(*args, grid=grid, **options))


def varying(*names: str, is_gluon: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    return functools.partial(Kernel, varying=names, is_gluon=is_gluon)


@contextlib.contextmanager
def compile_only() -> Iterator[None]:
    """A compile-only pass: no kernel runs within it, and those that would are compiled in parallel."""
    collected: set[Any] = set()
    workers = min(16, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(
        workers, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)
    ) as pool:
        token = _collected.set(collected)
        try:
            with triton.AsyncCompileMode(pool):
                yield
        finally:
            _collected.reset(token)
        list(pool.map(_build_launcher, collected))


def _build_launcher(kernel: Any) -> None:
    """Only fills Triton's cache: all launcher modules share a name, so threads that load them could mix them up."""
    compiled = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def chained(x: Tensor) -> dict[str, bool]:
    """The launch option for a kernel on this tensor's device."""
    return {"launch_pdl": card_of(x.device).generation >= 9}


@triton.jit
def wait() -> None:
    """Waits for all earlier kernels."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def release() -> None:
    """Lets the next kernel start, once every program has come this far."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def wait_and_release() -> None:
    wait()
    release()
