"""The CPU's counterpart of a CUDA graph: a recorded list of native calls, and a guard against PyTorch ops in it."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import headlong.kernels.cpu._native as _native

# What may be done to a tensor without touching its values.
_VIEWS = frozenset({"__getitem__", "view", "unflatten", "split", "chunk", "transpose", "as_strided"})
_LOOKS = frozenset(
    {"__get__", "__len__", "__dlpack__", "__dlpack_device__", "size", "stride", "dim", "is_conj", "data_ptr"}
)


class Interlude:
    """A Python call between two native ones. Like them it holds addresses, not tensors, so buffers can be reused."""

    def __init__(self, work: Callable[..., object], tensors: Sequence[Tensor]) -> None:
        self._work = work
        self._layouts = [(x.data_ptr(), x.dtype, tuple(x.shape), x.stride()) for x in tensors]

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        tensors = []
        for address, dtype, (rows, width), strides in self._layouts:
            memory = (ctypes.c_byte * (dtype.itemsize * ((rows - 1) * strides[0] + width))).from_address(address)
            tensors.append(torch.frombuffer(memory, dtype=dtype).as_strided((rows, width), strides))
        return tensors

    def run(self, rows: int) -> None:
        self._work(*(x[:rows] for x in self._tensors))


class Recording:
    """Holds addresses, not tensors: whoever made it keeps the weights and inputs alive."""

    def __init__(self, machine: Any, calls: list[Any]) -> None:
        self._machine = machine
        self._pieces: list[Any] = []
        self._errands: dict[int, Any] = {}
        for in_python, group in itertools.groupby(calls, key=lambda call: isinstance(call, Interlude)):
            run = list(group)
            self._pieces += run if in_python else [_native.Program(run)]

    def run(self, rows: int) -> None:
        """Runs every call on the first `rows` rows of its tensors, the native ones with the GIL released."""
        for piece in self._pieces:
            if isinstance(piece, Interlude):
                piece.run(rows)
            else:
                self._machine.run(piece, rows)

    def errand(self, rows: int) -> tuple[int, int]:
        """The addresses of a C function and its argument that do `run(rows)`. They are valid while `self` lives."""
        if rows not in self._errands:
            [program] = self._pieces
            self._errands[rows] = _native.Errand(self._machine, program, rows)
        function, argument = self._errands[rows].addresses
        return function, argument


class OnlyViews(TorchFunctionMode):
    """Fails on any PyTorch operation that would run once, while recording, and be missing from each replay."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", repr(func))
        result = func(*args, **(kwargs or {}))
        copied = name == "__getitem__" and isinstance(result, Tensor) and result._base is None
        if copied or (name not in _VIEWS and name not in _LOOKS):
            raise RuntimeError(f"{name} is a PyTorch operation, which cannot be recorded; use the ops of Kernels")
        return result
