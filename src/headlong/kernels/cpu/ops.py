"""The CPU's ops. Each calls the kernel of its name in csrc/, which runs at once or joins a recording."""

import ctypes
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

import headlong.kernels.cpu._native as _native
from headlong.kernels.cpu.memory import Buffers, lazy_tensor
from headlong.kernels.cpu.recording import OnlyViews, Recording
from headlong.kernels.cpu.weights import CpuWeightStorage
from headlong.kernels.data import CacheShape, KVCache, Router, Routes, Rows, whole_panels
from headlong.kernels.interface import Kernels
from headlong.kernels.ops import register
from headlong.kernels.weights import Matrix

_PANEL: int = _native.PANEL

ShardBarrier: TypeAlias = _native.ShardBarrier
Merge: TypeAlias = Literal["sum", "first", "join"]

_instances: "weakref.WeakSet[CpuKernels]" = weakref.WeakSet()


def _keep_inherited_pools() -> None:
    """Leaks the thread pools in a forked child, where freeing one, even at exit, would join threads that it lacks."""
    for kernels in _instances:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kernels._context))


os.register_at_fork(after_in_child=_keep_inherited_pools)


def usable_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return list(_native.usable_isas())


class CpuKernels(CpuWeightStorage, Kernels):
    device = torch.device("cpu")
    dtype = torch.float32
    page_size = _PANEL

    def __init__(self, threads: int, isa: str | None = None, *, exact: bool = False) -> None:
        self.threads = threads
        self.isa = isa or usable_isas()[0]
        self._context = _native.Context(threads, self.isa)
        _instances.add(self)
        super().__init__(self._context, exact)
        self._buffers = Buffers()
        self._recording: Recording | None = None

    def record(self, work: Callable[[], object]) -> Recording:
        """Records the ops that `work` calls, without running them. They must all have the same rows."""
        recording = self._recording = Recording(self._context)
        try:
            with OnlyViews():
                work()
        finally:
            self._recording = None
        return recording

    def allocate_cache(self, layers: int, pages: int, shape: CacheShape, dtype: torch.dtype) -> KVCache:
        keys = lazy_tensor((layers, pages, shape.heads, shape.key_dim, _PANEL), dtype)
        values = lazy_tensor((layers, pages, shape.heads, _PANEL, whole_panels(shape.value_dim)), dtype)
        return KVCache(keys.transpose(-1, -2), values[..., : shape.value_dim])

    def allocate(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return lazy_tensor((rows, whole_panels(width)), dtype or self.dtype)[:, :width]

    def scratch(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._output(rows, width)

    def call(self, work: Callable[..., object], *tensors: Tensor) -> None:
        if self._recording is None:
            work(*tensors)
        else:
            self._recording.add_python_call(work, tensors)

    def collective(self, barrier: ShardBarrier, member: int, merge: Merge, part: Tensor, out: Tensor) -> Tensor:
        """All-reduces, broadcasts or gathers this shard's part with the other NUMA shards'; see csrc/barrier.h."""
        self.launch("collective", barrier=barrier, member=member, merge=merge, part=part, out=out)
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        shape = len(x), whole_panels(weight.out_features)
        panels = self._output(*shape) if out is None else out.as_strided(shape, out.stride())
        for own, piece in weight.pieces:
            target = panels[:, own.start : whole_panels(own.stop)]
            self.launch("linear", x=x, weight=piece, bias=None if bias is None else bias[own], out=target)
        return panels[:, : weight.out_features]

    def route(self, logits: Tensor, router: Router, rows: Rows) -> Routes:
        shape = len(logits), router.top_k
        routes = Routes(self._output(*shape).view(torch.int32), self._output(*shape))
        self.launch("route", logits=logits, router=router, rows=rows, out=routes)
        return routes

    def launch(self, name: str, /, **arguments: object) -> Any:
        """Runs or records a native op. Returns None, its output, or a tuple of several."""
        outputs = self._context.launch(
            name, arguments, self._output, self._recording and self._recording.last_program()
        )
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _output(self, rows: int, width: int) -> Tensor:
        return self._buffers.take(rows, width) if self._recording else torch.empty(rows, width, dtype=self.dtype)


def _native_op(name: str) -> Callable[..., Any]:
    """A method that passes its arguments to the native op, by the names and with the defaults that the op declares."""
    signature = inspect.signature(getattr(Kernels, name))

    def method(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments.pop("self").launch(name, **bound.arguments)

    return method


for _name in CpuKernels.__abstractmethods__.intersection(_native.op_names()):
    register(CpuKernels, _name, _native_op(_name))
